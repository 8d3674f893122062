//! Normalizes text by a model's rules, and marks its spaces.

use super::budget::Budget;
use super::model::{UserDefined, char_len};
use super::proto::{MAX_PIECE_BYTES, NormalizerSpec};
use crate::error::{Result, ensure};
use crate::kernels::tokenize::flatbuffer::damaged;
use crate::kernels::tokenize::trie::Trie;

/// What stands for a space in a piece.
pub const SPACE: &[u8] = "\u{2581}".as_bytes();
pub const REPLACEMENT: &[u8] = "\u{fffd}".as_bytes();

/// Calls `visit` with the length and value of each key that the text starts with, shortest first.
#[inline(always)]
pub fn for_each_prefix(
    trie: Trie,
    text: &[u8],
    budget: &Budget,
    mut visit: impl FnMut(usize, u32),
) -> Result<()> {
    let (mut node, mut len) = (trie.root(), 0);
    // A damaged trie may have a cycle.
    for &byte in &text[..text.len().min(MAX_PIECE_BYTES)] {
        let Some(child) = trie.descend(node, &[byte])? else { break };
        (node, len) = (child, len + 1);
        if let Some(value) = trie.value(node)? {
            visit(len, value);
        }
    }
    budget.progress.advance(8 + 2 * len)
}

/// A trie of texts, whose values point to replacements that end with a zero.
#[derive(Clone, Copy)]
pub struct Rules<'a> {
    trie: Option<Trie<'a>>,
    replacements: &'a [u8],
}

impl<'a> Rules<'a> {
    pub fn new(units: &'a [[u8; 4]], replacements: &'a [u8]) -> Self {
        Self { trie: Trie::new(units).ok(), replacements }
    }

    /// The length and replacement of the longest rule that the text starts with.
    #[inline(always)]
    pub fn longest(&self, text: &[u8], budget: &Budget) -> Result<Option<(usize, &'a [u8])>> {
        let mut longest = None;
        match self.trie {
            Some(trie) => for_each_prefix(trie, text, budget, |len, at| longest = Some((len, at)))?,
            None => budget.progress.advance(8)?,
        }
        let Some((len, at)) = longest else { return Ok(None) };
        let rest = self.replacements.get(at as usize..).unwrap_or_default();
        let end = memchr::memchr(0, rest).ok_or_else(|| damaged("a rule has no replacement"))?;
        budget.progress.advance(8 * end)?;
        Ok(Some((len, &rest[..end])))
    }
}

#[derive(Default)]
pub struct Normalized {
    pub text: Vec<u8>,
    /// For each byte, and then for the end, its position in the original text.
    pub sources: Vec<u32>,
}

impl Normalized {
    #[inline]
    fn push(&mut self, bytes: &[u8], source: usize, budget: &Budget) -> Result<()> {
        budget.reserve(&mut self.text, bytes.len())?;
        budget.reserve(&mut self.sources, bytes.len())?;
        for &byte in bytes {
            self.text.push(byte);
            self.sources.push(source as u32);
        }
        Ok(())
    }
}

pub struct Normalizer<'a> {
    rules: Rules<'a>,
    space: &'static [u8],
    removes_extra_spaces: bool,
    adds_prefix: bool,
    adds_suffix: bool,
}

impl<'a> Normalizer<'a> {
    pub fn new(spec: &'a NormalizerSpec, space_is_suffix: bool) -> Result<Self> {
        let (units, replacements) = spec.parts()?;
        Ok(Self {
            rules: Rules::new(units, replacements),
            space: if spec.escapes_spaces() { SPACE } else { b" " },
            removes_extra_spaces: spec.removes_extra_spaces(),
            adds_prefix: spec.adds_space() && !space_is_suffix,
            adds_suffix: spec.adds_space() && space_is_suffix,
        })
    }

    /// The `kept` pieces are left as they are, apart from their spaces.
    pub fn apply(
        &self,
        text: &[u8],
        mut kept: UserDefined,
        out: &mut Normalized,
        budget: &Budget,
    ) -> Result<()> {
        ensure!(i32::try_from(text.len()).is_ok(), "a string is over the limit of 2 GiB");
        out.text.clear();
        out.sources.clear();
        let (mut at, mut has_begun, mut skips_spaces) = (0, false, self.removes_extra_spaces);
        while at < text.len() {
            let rest = &text[at..];
            let (len, mut part) = match kept.at(at) {
                Some(len) => (len, &rest[..len]),
                None => self.rules.longest(rest, budget)?.unwrap_or_else(|| first_char(rest)),
            };
            if !has_begun && (part != b" " || !self.removes_extra_spaces) {
                has_begun = true;
                out.push(if self.adds_prefix { self.space } else { b"" }, at, budget)?;
            }
            while skips_spaces && let [b' ', after @ ..] = part {
                part = after;
            }
            for &byte in part {
                match byte {
                    b' ' => out.push(self.space, at, budget)?,
                    _ => out.push(&[byte], at, budget)?,
                }
                skips_spaces = self.removes_extra_spaces && byte == b' ';
            }
            at += len;
        }
        while self.removes_extra_spaces && out.text.ends_with(self.space) {
            let len = out.text.len() - self.space.len();
            at = out.sources[len] as usize;
            out.text.truncate(len);
            out.sources.truncate(len);
        }
        if has_begun && self.adds_suffix {
            out.push(self.space, at, budget)?;
        }
        budget.push(&mut out.sources, at as u32)
    }
}

/// The length of the first character, and that character. A byte that begins none is replaced.
#[inline]
fn first_char(text: &[u8]) -> (usize, &[u8]) {
    let first = &text[..char_len(text)];
    if text[0].is_ascii() || str::from_utf8(first).is_ok() {
        (first.len(), first)
    } else {
        (1, REPLACEMENT)
    }
}
