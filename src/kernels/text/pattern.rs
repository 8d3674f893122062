//! Ops that match and replace regular expressions.

use std::sync::Arc;

use parking_lot::Mutex;

use super::re2::{UNICODE, Unicode, compile, compile_for};
use super::search::Pattern;
use super::strings::{OutputBudget, Text, map, scalar};
use crate::error::Result;
use crate::graph::RowRule;
use crate::kernels::base::{Context, Registry, kernel};
use crate::tensor::Tensor;

pub fn register(ops: &mut Registry) {
    ops.add("StaticRegexFullMatch", 1, |setup| {
        let regex = compile(&setup.get::<Text>("pattern")?.0, true)?;
        kernel(move |args, cx| matches(cx, &args[0], &regex))
    })
    .elementwise();
    ops.add("RegexFullMatch", 2, |_| {
        let latest = PatternCache::new(&UNICODE);
        kernel(move |args, cx| matches(cx, &args[0], &*latest.compile(cx, &args[1], true)?))
    })
    .keeps_rows_apart(RowRule::EachElement);
    ops.add("StaticRegexReplace", 1, |setup| {
        let regex = compile(&setup.get::<Text>("pattern")?.0, false)?;
        let (Text(rewrite), all) = (setup.get("rewrite")?, setup.get_or("replace_global", true)?);
        kernel(move |args, cx| replace(cx, &args[0], &regex, &rewrite, all))
    })
    .elementwise();
    ops.add("RegexReplace", 3, |setup| {
        let (latest, all) = (PatternCache::new(&UNICODE), setup.get_or("replace_global", true)?);
        kernel(move |args, cx| {
            replace(cx, &args[0], &*latest.compile(cx, &args[1], false)?, scalar(&args[2])?, all)
        })
    })
    .keeps_rows_apart(RowRule::EachElement);
}

/// The last pattern that an input held, which the next run is likely to bring again.
pub struct PatternCache {
    unicode: &'static Unicode,
    latest: Mutex<Option<(Vec<u8>, Arc<Pattern>)>>,
}

impl PatternCache {
    /// The patterns will know the characters of this version of Unicode.
    pub fn new(unicode: &'static Unicode) -> Self {
        Self { unicode, latest: Mutex::default() }
    }

    pub fn compile(&self, cx: &Context, pattern: &Tensor, whole: bool) -> Result<Arc<Pattern>> {
        let pattern = scalar(pattern)?;
        if let Some((_, regex)) = self.latest.lock().as_ref().filter(|(known, _)| known == pattern)
        {
            return Ok(regex.clone());
        }
        cx.spend(pattern.len().saturating_add(100).saturating_mul(10_000))?;
        let regex = Arc::new(compile_for(self.unicode, pattern, whole)?);
        *self.latest.lock() = Some((pattern.to_vec(), regex.clone()));
        Ok(regex)
    }
}

fn work_per_byte(pattern: &Pattern) -> usize {
    16 + pattern.regex.as_str().len() / 8
}

fn matches(cx: &Context, input: &Tensor, pattern: &Pattern) -> Result<Tensor> {
    let mut searcher = pattern.searcher(cx.progress());
    map(cx, input, work_per_byte(pattern), |text| searcher.is_match(text))
}

enum Piece<'a> {
    Literal(&'a [u8]),
    Group(usize),
}

/// The pieces of a rewrite up to any bad escape, and whether there was none.
fn pieces(mut rewrite: &[u8]) -> (Vec<Piece<'_>>, bool) {
    let mut pieces = Vec::new();
    loop {
        let (piece, len) = match rewrite {
            [] => return (pieces, true),
            [b'\\', digit @ b'0'..=b'9', ..] => (Piece::Group(usize::from(digit - b'0')), 2),
            [b'\\', b'\\', ..] => (Piece::Literal(b"\\"), 2),
            [b'\\', ..] => return (pieces, false),
            _ => {
                let len = rewrite.iter().take_while(|&&byte| byte != b'\\').count();
                (Piece::Literal(&rewrite[..len]), len)
            }
        };
        pieces.push(piece);
        rewrite = &rewrite[len..];
    }
}

fn replace(
    cx: &Context,
    input: &Tensor,
    pattern: &Pattern,
    rewrite: &[u8],
    all: bool,
) -> Result<Tensor> {
    cx.spend(rewrite.len())?;
    let (pieces, complete) = pieces(rewrite);
    let last_group = pieces.iter().fold(0, |last, piece| match piece {
        Piece::Group(group) => last.max(*group),
        Piece::Literal(_) => last,
    });
    // RE2 reports these by replacing nothing, which TensorFlow does not take for an error.
    if last_group >= pattern.regex.captures_len() || !(complete || all) {
        return map(cx, input, 1, |text| Ok(text.to_vec()));
    }
    let (mut budget, mut searcher) = (OutputBudget::new(cx), pattern.searcher(cx.progress()));
    map(cx, input, work_per_byte(pattern), |text| {
        let (mut out, mut copied, mut from, mut last_end) = (Vec::new(), 0, 0, None);
        while from <= text.len() {
            let Some(found) = searcher.find(text, from, last_group)? else { break };
            cx.spend(32 + pieces.len())?;
            if found.is_empty() && last_end == Some(found.start) {
                from += first_symbol_len(&text[from..]);
                continue;
            }
            budget.append(&mut out, &text[copied..found.start])?;
            for piece in &pieces {
                let bytes = match *piece {
                    Piece::Literal(bytes) => bytes,
                    Piece::Group(0) => &text[found.clone()],
                    Piece::Group(group) => &text[searcher.group(group)],
                };
                budget.append(&mut out, bytes)?;
            }
            (copied, from, last_end) = (found.end, found.end, Some(found.end));
            if !all {
                break;
            }
        }
        budget.append(&mut out, &text[copied..])?;
        Ok(out)
    })
}

fn first_symbol_len(text: &[u8]) -> usize {
    let chunk = text[..text.len().min(4)].utf8_chunks().next();
    chunk.and_then(|chunk| chunk.valid().chars().next()).map_or(1, char::len_utf8)
}
