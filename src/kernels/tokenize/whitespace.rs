//! The tokenizers that split at white space, and where the script changes.

use std::ops::Range;

use smallvec::smallvec;

use super::characters::characters;
use super::tokens::Tokens;
use crate::error::Result;
use crate::graph::TextRule;
use crate::kernels::base::{Args, Context, Outputs, Registry, dims, kernel_with_outputs};
use crate::kernels::text::script;
use crate::kernels::text::strings::{ragged_rows, read, row_splits, scalar};
use crate::tensor::DType;

const GROUP_OUTPUTS: &[&str] = &[
    "output_values",
    "output_values_inner_splits",
    "output_offset_starts",
    "output_offset_limits",
    "output_outer_splits",
];

pub fn register(ops: &mut Registry) {
    ops.add("TFText>WhitespaceTokenizeWithOffsetsV2", 2, |_| kernel_with_outputs(split_strings))
        .outputs(&[
            "output_tokens",
            "output_row_splits",
            "output_start_offsets",
            "output_end_offsets",
        ])
        .keeps_text_rows_apart(TextRule::Tokenize { partition: 1 })
        .data_dependent_shape();
    ops.add("WhitespaceTokenizeWithOffsets", 2, |_| {
        kernel_with_outputs(|args, cx| group(args, cx, false, |_, is_space| is_space.into()))
    })
    .outputs(GROUP_OUTPUTS)
    .keeps_text_rows_apart(TextRule::GroupValues)
    .data_dependent_shape();
    ops.add("UnicodeScriptTokenizeWithOffsets", 2, |setup| {
        let keeps_spaces = setup.get_or("keep_whitespace", false)?;
        kernel_with_outputs(move |args, cx| match keeps_spaces {
            true => {
                group(args, cx, true, |point, is_space| 2 * script(point) + i32::from(is_space))
            }
            false => group(args, cx, false, |point, _| script(point)),
        })
    })
    .outputs(GROUP_OUTPUTS)
    .keeps_text_rows_apart(TextRule::GroupValues)
    .data_dependent_shape();
}

/// The words of a text. `spaces` has a bit for each code point.
///
/// As in tensorflow-text, a word keeps all but the last byte of the space that ends it.
#[inline]
pub fn words(text: &[u8], spaces: &[u8]) -> impl Iterator<Item = Range<usize>> {
    let is_space = |symbol: Option<char>| {
        let bit = |point: usize| spaces.get(point / 8).is_some_and(|it| it >> (point % 8) & 1 == 1);
        symbol.is_some_and(|symbol| bit(symbol as usize))
    };
    let mut symbols = characters(text);
    std::iter::from_fn(move || {
        let start = symbols.find(|it| !is_space(it.0))?.1.start;
        Some(start..symbols.find(|it| is_space(it.0)).map_or(text.len(), |it| it.1.end - 1))
    })
}

fn split_strings(args: &mut Args, cx: &Context) -> Result<Outputs> {
    let (_, spaces) = (dims::<1>(&args[0])?, scalar(&args[1])?);
    let tokens = Tokens::of_each(cx, read(cx, &args[0], 3)?, &mut |tokens, text, _| {
        words(text, spaces).try_for_each(|word| tokens.push_slice(text, word))
    })?;
    let [starts, ends] = tokens.offsets(DType::I32)?;
    Ok(smallvec![tokens.texts()?, tokens.row_splits()?, starts, ends])
}

/// Makes a token of each run of code points of one kind. `kind_of` is told if one is a space.
fn group(
    args: &Args,
    cx: &Context,
    keeps_spaces: bool,
    kind_of: fn(i32, bool) -> i32,
) -> Result<Outputs> {
    let (points, dtype) = (args[0].as_slice::<i32>()?, args[1].dtype());
    let rows = ragged_rows(cx, &args[1], points.len())?;
    cx.spend(16 * points.len())?;
    let _room = cx.reserve(points.len() * size_of::<(i32, [usize; 3])>())?;
    let (mut kept, mut lengths, mut spans) = (Vec::new(), Vec::<usize>::new(), Vec::new());
    let mut counts = Vec::with_capacity(rows.len());
    for row in rows {
        let (before, mut open_kind) = (spans.len(), None);
        for (at, &point) in (0i64..).zip(&points[row]) {
            let is_space = char::from_u32(point as u32).is_some_and(char::is_whitespace);
            let kind = kind_of(point, is_space);
            open_kind = open_kind.filter(|&open| open == kind);
            if is_space && !keeps_spaces {
                continue;
            }
            if open_kind.replace(kind).is_none() {
                lengths.push(0);
                spans.push([at, at]);
            }
            let last = spans.len() - 1;
            (lengths[last], spans[last][1]) = (lengths[last] + 1, at + 1);
            kept.push(point);
        }
        counts.push(spans.len() - before);
    }
    let side = |side: usize| cx.collect(&[spans.len()], spans.iter().map(|span| span[side]));
    let (inner, outer) = (row_splits(cx, &lengths, dtype)?, row_splits(cx, &counts, dtype)?);
    Ok(smallvec![cx.collect(&[kept.len()], kept)?, inner, side(0)?, side(1)?, outer])
}
