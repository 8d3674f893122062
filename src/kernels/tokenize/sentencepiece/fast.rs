//! The fast forms of the ops, whose models are FlatBuffers that are read in place.
//!
//! They are not the same as the others: every model is searched as a unigram one, byte by byte, and
//! spaces are handled after the rules rather than with them.

use super::budget::{Budget, in_chunks};
use super::normalize::{Rules, SPACE, for_each_prefix};
use super::{BYTE_WORK, PIECE_WORK, flag, strings_of};
use crate::error::{Result, ensure};
use crate::graph::TextRule;
use crate::kernels::base::{Args, Context, Registry, dims, kernel_with_outputs};
use crate::kernels::text::strings::{ragged_rows, row_splits, total};
use crate::kernels::tokenize::flatbuffer::{FlatTable, damaged};
use crate::kernels::tokenize::trie::Trie;
use crate::tensor::{DType, Tensor};

pub fn register(ops: &mut Registry) {
    ops.add("TFText>FastSentencepieceTokenize", 7, |setup| {
        let out_type = setup.get_or("out_type", DType::I32)?;
        ensure!(out_type == DType::I32, Unimplemented, "out_type={out_type} is not supported");
        let splits_type = setup.get_or("Tsplits", DType::I32)?;
        kernel_with_outputs(move |args, cx| {
            let (ids, lengths) = tokenize(args, cx)?;
            Ok([ids, row_splits(cx, &lengths, splits_type)?].into_iter().collect())
        })
    })
    .outputs(&["output_values", "output_splits"])
    .data_dependent_shape()
    .keeps_text_rows_apart(TextRule::ToPieces);
    ops.add_plain("TFText>FastSentencepieceDetokenize", 3, detokenize)
        .keeps_text_rows_apart(TextRule::FromPieces);
}

fn root(model: &Tensor) -> Result<FlatTable<'_>> {
    let table = FlatTable::root(model.as_slice()?)?;
    ensure!(!table.flag(0)?, Unimplemented, "this version of the model is not supported");
    Ok(table)
}

struct FastModel<'a> {
    bos: i32,
    eos: i32,
    /// This is negative if the model has no piece for unknown text.
    unknown: i32,
    unknown_score: f32,
    /// What is added to the id of every other piece.
    id_offset: i32,
    pieces: Trie<'a>,
    scores: &'a [[u8; 4]],
    removes_extra_spaces: bool,
    adds_space: bool,
    escapes_spaces: bool,
    rules: Rules<'a>,
}

/// The best way to a position.
#[derive(Clone, Copy)]
struct Step {
    score: f32,
    id: i32,
    /// Where the last piece starts, or -1 if there is no way.
    start: i32,
}

#[derive(Default)]
struct Buffers {
    original: Vec<u8>,
    replaced: Vec<u8>,
    text: Vec<u8>,
    steps: Vec<Step>,
}

impl<'a> FastModel<'a> {
    fn new(table: FlatTable<'a>) -> Result<Self> {
        let rules = if table.has(11) { table.table(11)?.vector(0)? } else { &[] };
        Ok(Self {
            bos: table.int(1)?,
            eos: table.int(2)?,
            unknown: if table.has(3) { table.int(3)? } else { -1 },
            unknown_score: f32::from_le_bytes(table.scalar(4)?),
            id_offset: table.int(5)?,
            pieces: Trie::new(table.table(6)?.vector(0)?)?,
            scores: table.vector(7)?,
            removes_extra_spaces: table.flag(8)?,
            adds_space: table.flag(9)?,
            escapes_spaces: table.flag(10)?,
            rules: Rules::new(rules, table.bytes(12)?),
        })
    }

    fn normalize(&self, input: &[u8], buffers: &mut Buffers, budget: &Budget) -> Result<()> {
        let Buffers { original, replaced, text, .. } = buffers;
        [&mut *original, replaced, text].into_iter().for_each(Vec::clear);
        if self.adds_space && !input.is_empty() {
            budget.push(original, b' ')?;
        }
        budget.append(original, input)?;
        // Text that stays as it is gets copied a run at a time.
        let (mut copied, mut at) = (0, 0);
        while at < original.len() {
            let Some((len, part)) = self.rules.longest(&original[at..], budget)? else {
                at += 1;
                continue;
            };
            budget.append(replaced, &original[copied..at])?;
            budget.append(replaced, part)?;
            (copied, at) = (at + len, at + len);
        }
        budget.append(replaced, &original[copied..])?;
        let is_space = |byte: &u8| matches!(byte, b' ' | b'\t' | b'\r' | b'\n');
        let mut rest = &replaced[..];
        while let Some(first) = rest.iter().position(is_space) {
            let (word, gap) = rest.split_at(first);
            let most = if self.removes_extra_spaces { gap.len() } else { 1 };
            let spaces = gap[..most].iter().take_while(|byte| is_space(byte)).count();
            budget.append(text, word)?;
            rest = &gap[spaces..];
            match spaces {
                _ if self.removes_extra_spaces && rest.is_empty() => {}
                _ if self.escapes_spaces => budget.append(text, SPACE)?,
                1 => budget.push(text, gap[0])?,
                _ => budget.push(text, b' ')?,
            }
        }
        budget.append(text, rest)
    }

    /// Adds the ids of the normalized text's best division, from last to first.
    fn divide(&self, buffers: &mut Buffers, ids: &mut Vec<i32>, budget: &Budget) -> Result<()> {
        let Buffers { text, steps, .. } = buffers;
        budget.reset(steps, text.len() + 1, Step { score: 0.0, id: -1, start: -1 })?;
        let mut has_scores = true;
        for at in 0..text.len() {
            let before = steps[at];
            if at > 0 && before.start < 0 {
                continue;
            }
            let mut offer = |len: usize, step: Step| {
                let best = &mut steps[at + len];
                if best.start < 0 || step.score > best.score {
                    *best = step;
                }
            };
            if self.unknown >= 0 {
                // Unknown bytes in a row make one token.
                let start = if before.id == self.unknown { before.start } else { at as i32 };
                offer(
                    1,
                    Step { score: before.score + self.unknown_score, id: self.unknown, start },
                );
            }
            for_each_prefix(self.pieces, &text[at..], budget, |len, id| {
                let Some(&score) = self.scores.get(id as usize) else { return has_scores = false };
                let score = before.score + f32::from_le_bytes(score);
                offer(len, Step { score, id: id as i32, start: at as i32 });
            })?;
        }
        if !has_scores {
            return Err(damaged("a piece has no score"));
        }
        let mut last = steps[text.len()];
        while last.start >= 0 {
            let offset = if last.id == self.unknown { 0 } else { self.id_offset };
            budget.push(ids, last.id.wrapping_add(offset))?;
            last = steps[last.start as usize];
        }
        Ok(())
    }
}

/// The ids, and how many each string has.
fn tokenize(args: &Args, cx: &Context) -> Result<(Tensor, Vec<usize>)> {
    let (model, [count]) = (FastModel::new(root(&args[0])?)?, dims(&args[1])?);
    let texts = args[1].as_slice::<Vec<u8>>()?;
    let [adds_bos, adds_eos, reverses] = [flag(&args[4])?, flag(&args[5])?, flag(&args[6])?];
    let (bos, eos) = (adds_bos.then_some(model.bos), adds_eos.then_some(model.eos));
    let work = args[1].footprint().saturating_mul(BYTE_WORK);
    let (chunks, _charge) = in_chunks(cx, count, work, &|rows, budget| {
        let (mut ids, mut lengths, mut buffers) = (Vec::new(), Vec::new(), Buffers::default());
        for text in &texts[rows] {
            let first = ids.len();
            model.normalize(text, &mut buffers, budget)?;
            eos.map(|id| budget.push(&mut ids, id)).transpose()?;
            model.divide(&mut buffers, &mut ids, budget)?;
            bos.map(|id| budget.push(&mut ids, id)).transpose()?;
            if !reverses {
                ids[first..].reverse();
            }
            budget.push(&mut lengths, ids.len() - first)?;
        }
        Ok((ids, lengths))
    })?;
    let lengths = Vec::from_iter(chunks.iter().flat_map(|(_, lengths)| lengths).copied());
    let ids = cx.collect(&[total(&lengths)], chunks.into_iter().flat_map(|(ids, _)| ids))?;
    Ok((ids, lengths))
}

fn detokenize(args: &mut Args, cx: &Context) -> Result<Tensor> {
    let (table, [count]) = (root(&args[0])?, dims(&args[1])?);
    let (id_offset, pieces, strips_space) = (table.int(1)?, table.strings(2)?, table.flag(5)?);
    let (ids, rows) = (args[1].as_slice::<i32>()?, ragged_rows(cx, &args[2], count)?);
    strings_of(cx, rows.len(), count * PIECE_WORK, &|chunk, out, budget| {
        let mut text = Vec::new();
        for row in &rows[chunk] {
            text.clear();
            for (at, id) in ids[row.clone()].iter().enumerate() {
                let piece = pieces.get(id.wrapping_sub(id_offset))?;
                let stripped = piece.strip_prefix(b" ").filter(|_| strips_space && at == 0);
                budget.progress.advance(PIECE_WORK + piece.len())?;
                budget.append(&mut text, stripped.unwrap_or(piece))?;
            }
            out(&text)?;
        }
        Ok(())
    })
}
