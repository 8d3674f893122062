//! The ops that split strings into bytes, into given spans of bytes, and into their characters' bits.

use smallvec::smallvec;

use super::characters::characters;
use super::tokens::Tokens;
use crate::error::{Result, bail, ensure};
use crate::graph::{RowRule, TextRule};
use crate::kernels::base::{
    Args, Context, Kernel, Outputs, Registry, Setup, dims, kernel, kernel_with_outputs,
};
use crate::kernels::text::strings::{ragged_rows, read, row_splits, total};
use crate::tensor::DType;

pub fn register(ops: &mut Registry) {
    ops.add("TFText>ByteSplitWithOffsets", 1, |_| kernel_with_outputs(split))
        .outputs(&[
            "output_bytes",
            "output_row_splits",
            "output_start_offsets",
            "output_end_offsets",
        ])
        .keeps_text_rows_apart(TextRule::Tokenize { partition: 1 })
        .data_dependent_shape();
    ops.add("TFText>ByteSplitByOffsets", 4, |_| kernel_with_outputs(split_by_offsets))
        .outputs(&["output_values", "output_row_splits"])
        .keeps_text_rows_apart(TextRule::TokenizeAsMarked)
        .data_dependent_shape();
    ops.add("TFText>Utf8Binarize", 1, binarize).keeps_rows_apart(RowRule::BATCH);
}

fn split(args: &mut Args, cx: &Context) -> Result<Outputs> {
    let (_, texts) = (dims::<1>(&args[0])?, read(cx, &args[0], 1)?);
    let lengths = Vec::from_iter(texts.iter().map(Vec::len));
    let shape = [total(&lengths)];
    let offsets =
        |shift: i32| cx.collect(&shape, lengths.iter().flat_map(|&len| (shift..).take(len)));
    ensure!(lengths.iter().all(|&len| len < i32::MAX as usize), "a string is over 2 GiB long");
    let bytes = cx.collect(&shape, texts.iter().flatten().copied())?;
    Ok(smallvec![bytes, row_splits(cx, &lengths, DType::I64)?, offsets(0)?, offsets(1)?])
}

fn split_by_offsets(args: &mut Args, cx: &Context) -> Result<Outputs> {
    let (starts, ends) = (args[1].as_slice::<i32>()?, args[2].as_slice::<i32>()?);
    ensure!(starts.len() == ends.len(), "the starts and the ends differ in number");
    let ([count], rows) = (dims(&args[0])?, ragged_rows(cx, &args[3], starts.len())?);
    ensure!(count == rows.len(), "there are {} rows of offsets for {count} strings", rows.len());
    let tokens = Tokens::of_each(cx, read(cx, &args[0], 0)?, &mut |tokens, text, row| {
        rows[row].clone().map(|at| (starts[at], ends[at])).try_for_each(|(start, end)| {
            let len = text.len() as i32;
            ensure!([0, start, end, len].is_sorted(), "{start}..{end} is not within {len} bytes");
            tokens.push_slice(text, start as usize..end as usize)
        })
    })?;
    Ok(smallvec![tokens.texts()?, tokens.row_splits()?])
}

fn binarize(setup: &Setup) -> Result<Kernel> {
    let (length, bits): (usize, usize) = (setup.get("word_length")?, setup.get("bits_per_char")?);
    let replacement = setup.get::<i64>("replacement_char")? as i32;
    let Some(width) = length.checked_mul(bits) else {
        bail!(InvalidArgument, "{length} characters of {bits} bits are too many")
    };
    kernel(move |args, cx| {
        let ([count], texts) = (dims(&args[0])?, read(cx, &args[0], 0)?);
        let mut out = cx.allocate(DType::F32, &[count, width])?;
        out.words_mut().fill(0f32);
        for (row, text) in out.words_mut::<f32>().chunks_mut(width.max(1)).zip(texts) {
            for (slots, (symbol, _)) in row.chunks_mut(bits).zip(characters(text)) {
                let point = symbol.map_or(replacement, |symbol| symbol as i32);
                for (bit, slot) in slots.iter_mut().enumerate() {
                    *slot = (point >> bit.min(31) & 1) as f32;
                }
            }
        }
        Ok(out)
    })
}
