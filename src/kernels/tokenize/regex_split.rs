//! `RegexSplitWithOffsets`: splits strings at the matches of a regular expression.

use smallvec::smallvec;

use super::tokens::Tokens;
use crate::error::{Result, ensure};
use crate::graph::TextRule;
use crate::kernels::base::{Args, Context, Outputs, Registry, dims, kernel_with_outputs};
use crate::kernels::text::strings::{excerpt, read, scalar};
use crate::kernels::text::{PatternCache, Unicode, later_than};
use crate::tensor::DType;

/// The version of Unicode in the RE2 of tensorflow-text.
static UNICODE: Unicode = Unicode::new(|| later_than("15.0"));

pub fn register(ops: &mut Registry) {
    ops.add("RegexSplitWithOffsets", 3, |_| {
        let patterns = [&UNICODE; 2].map(PatternCache::new);
        kernel_with_outputs(move |args, cx| split(args, cx, &patterns))
    })
    .outputs(&["tokens", "begin_offsets", "end_offsets", "row_splits"])
    .keeps_text_rows_apart(TextRule::Tokenize { partition: 3 })
    .data_dependent_shape();
}

/// The delimiter is the first group of a match. Each search starts a new text, so `^` matches there.
fn split(args: &Args, cx: &Context, patterns: &[PatternCache; 2]) -> Result<Outputs> {
    dims::<0>(&args[1]).and(dims::<0>(&args[2]))?;
    let delimiter = patterns[0].compile(cx, &args[1], false)?;
    let kept = patterns[1].compile(cx, &args[2], true)?;
    let (mut finder, mut keeper) =
        (delimiter.searcher(cx.progress()), kept.searcher(cx.progress()));
    let (has_group, keeps_any) =
        (delimiter.regex.captures_len() > 1, !scalar(&args[2])?.is_empty());
    let group = usize::from(!delimiter.is_one_group());
    let tokens = Tokens::of_each(cx, read(cx, &args[0], 16)?, &mut |tokens, text, _| {
        // tensorflow-text reads the string as C does.
        let (text, mut at) = (&text[..memchr::memchr(0, text).unwrap_or(text.len())], 0);
        while has_group && let Some(whole) = finder.find(&text[at..], 0, group)? {
            ensure!(
                whole.end > 0,
                "the delimiter {} matches an empty string, so splitting would never end",
                excerpt(scalar(&args[1])?)
            );
            let found = if group == 0 { whole.clone() } else { finder.group(1) };
            let found = at + found.start..at + found.end;
            if at < found.start {
                tokens.push_slice(text, at..found.start)?;
            }
            if keeps_any && keeper.is_match(&text[found.clone()])? {
                tokens.push_slice(text, found)?;
            }
            cx.spend(64)?;
            at += whole.end;
        }
        if at < text.len() { tokens.push_slice(text, at..text.len()) } else { Ok(()) }
    })?;
    let [starts, ends] = tokens.offsets(DType::I64)?;
    Ok(smallvec![tokens.texts()?, starts, ends, tokens.row_splits()?])
}
