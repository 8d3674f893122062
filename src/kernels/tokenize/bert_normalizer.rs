//! `FastBertNormalize`: replaces each character as the trie in its model says.

use smallvec::smallvec;

use super::characters::characters;
use super::flatbuffer::{FlatTable, damaged};
use super::trie::Trie;
use crate::error::Result;
use crate::graph::TextRule;
use crate::kernels::base::{Args, Context, Outputs, Registry, dims, kernel_with_outputs};
use crate::kernels::text::strings::{OutputBudget, map, row_splits};
use crate::tensor::DType;

/// A value of the trie has this flag, then a position in the pool, and then six bits of length.
const IS_REPLACED: u32 = 1 << 30;
const LENGTH_BITS: u32 = 6;

pub fn register(ops: &mut Registry) {
    ops.add("FastBertNormalize", 2, |setup| {
        let has_offsets = setup.get_or("get_offsets", false)?;
        kernel_with_outputs(move |args, cx| normalize(args, cx, has_offsets))
    })
    .outputs(&["output_values", "output_offsets", "output_row_splits"])
    .keeps_text_rows_apart(TextRule::MapWithOffsets)
    .data_dependent_shape();
}

struct Model<'a> {
    trie: Trie<'a>,
    /// The trie cannot hold a key with a zero byte.
    value_of_zero: u32,
    pool: &'a [u8],
}

impl<'a> Model<'a> {
    fn new(bytes: &'a [u8]) -> Result<Self> {
        let table = FlatTable::root(bytes)?;
        let trie = Trie::new(table.vector(1)?)?;
        Ok(Self { trie, value_of_zero: table.int(2)? as u32, pool: table.bytes(3)? })
    }

    #[inline]
    fn replacement(&self, symbol: &[u8]) -> Result<Option<&'a [u8]>> {
        let value = match symbol {
            [0] => Some(self.value_of_zero),
            _ => match self.trie.descend(self.trie.root(), symbol)? {
                Some(node) => self.trie.value(node)?,
                None => None,
            },
        };
        let Some(value) = value.filter(|value| value & IS_REPLACED != 0) else { return Ok(None) };
        let (start, len) = ((value % IS_REPLACED) >> LENGTH_BITS, value % (1 << LENGTH_BITS));
        let found = self.pool.get(start as usize..(start + len) as usize);
        found.map(Some).ok_or_else(|| damaged("a replacement lies outside its pool"))
    }
}

fn normalize(args: &Args, cx: &Context, has_offsets: bool) -> Result<Outputs> {
    let ([rows], model) = (dims(&args[0])?, Model::new(args[1].as_slice()?)?);
    let (mut budget, mut offsets, mut lengths) = (OutputBudget::new(cx), Vec::new(), Vec::new());
    budget.add(rows * size_of::<usize>())?;
    let normalized = map(cx, &args[0], 6, |text| {
        budget.add(text.len())?;
        let (mut out, mut copied) = (Vec::with_capacity(text.len()), 0);
        for (_, span) in characters(text) {
            let Some(replacement) = model.replacement(&text[span.clone()])? else { continue };
            if has_offsets {
                budget.add((span.start - copied + replacement.len()) * size_of::<usize>())?;
                offsets.extend((copied..span.start).chain(replacement.iter().map(|_| span.start)));
            }
            budget.add(replacement.len().saturating_sub(span.len()))?;
            out.extend_from_slice(&text[copied..span.start]);
            out.extend_from_slice(replacement);
            copied = span.end;
        }
        out.extend_from_slice(&text[copied..]);
        if has_offsets {
            budget.add((text.len() - copied + 1) * size_of::<usize>())?;
            offsets.extend(copied..=text.len());
        }
        lengths.push(if has_offsets { out.len() + 1 } else { 0 });
        Ok(out)
    })?;
    let offsets = cx.collect(&[offsets.len()], offsets.iter().map(|&offset| offset as i64))?;
    Ok(smallvec![normalized, offsets, row_splits(cx, &lengths, DType::I64)?])
}
