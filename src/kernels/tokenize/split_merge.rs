//! The tokenizers that are told, for each character, whether it starts a token or continues one.

use smallvec::smallvec;

use super::characters::decode;
use super::tokens::Tokens;
use crate::error::{Result, ensure};
use crate::graph::TextRule;
use crate::kernels::base::{Context, Outputs, Registry, dims, kernel_with_outputs};
use crate::kernels::text::strings::{excerpt, ragged_rows, read};
use crate::tensor::{DType, Tensor};

pub fn register(ops: &mut Registry) {
    ops.add("SplitMergeTokenizeWithOffsets", 3, |setup| {
        let splits_at_spaces = setup.get_or("force_split_at_break_character", true)?;
        kernel_with_outputs(move |args, cx| {
            let labels = args[1].as_slice::<i32>()?;
            let rows = ragged_rows(cx, &args[2], labels.len())?;
            split(cx, &args[0], rows.len(), splits_at_spaces, &|row, at| {
                Some(*labels[rows[row].clone()].get(at)? == 0)
            })
        })
    })
    .outputs(&["output_values", "output_row_splits", "start_values", "limit_values"])
    .keeps_text_rows_apart(TextRule::TokenizeAsMarked)
    .data_dependent_shape();
    ops.add("TokenizerFromLogits", 3, |_| {
        kernel_with_outputs(|args, cx| {
            let (logits, [rows, width, choices]) = (args[1].as_slice::<f32>()?, dims(&args[1])?);
            ensure!(choices == 2, "each character must have two logits, not {choices}");
            dims::<0>(&args[2])?;
            split(cx, &args[0], rows, args[2].as_slice()?[0], &|row, at| {
                let pair = (at < width).then(|| &logits[2 * (row * width + at)..])?;
                Some(pair[0] > pair[1])
            })
        })
    })
    .outputs(&["output_values", "row_splits", "start_values", "limit_values"])
    .keeps_text_rows_apart(TextRule::TokenizeByRow)
    .data_dependent_shape();
}

/// `starts_token` is given a row and the index of a character, and has no answer past its labels.
fn split(
    cx: &Context,
    input: &Tensor,
    rows: usize,
    splits_at_spaces: bool,
    starts_token: &dyn Fn(usize, usize) -> Option<bool>,
) -> Result<Outputs> {
    let [count] = dims(input)?;
    ensure!(count == rows, "there are {rows} rows of labels for {count} strings");
    let tokens = Tokens::of_each(cx, read(cx, input, 8)?, &mut |tokens, text, row| {
        let (mut at, mut index, mut may_continue) = (0, 0, false);
        while at < text.len() {
            // The first byte alone decides how long a character is.
            let len = (text[at].leading_ones() as usize).clamp(1, 4);
            ensure!(at + len <= text.len(), "{} ends inside a character", excerpt(text));
            let starts = starts_token(row, index);
            ensure!(starts.is_some(), "{} has more characters than labels", excerpt(text));
            if decode(&text[..at + len], at).0.is_some_and(char::is_whitespace) {
                may_continue &= !splits_at_spaces;
            } else if std::mem::replace(&mut may_continue, true) && starts == Some(false) {
                tokens.extend_last(text, at..at + len)?;
            } else {
                tokens.push_slice(text, at..at + len)?;
            }
            (at, index) = (at + len, index + 1);
        }
        Ok(())
    })?;
    let [starts, ends] = tokens.offsets(DType::I64)?;
    Ok(smallvec![tokens.texts()?, tokens.row_splits()?, starts, ends])
}
