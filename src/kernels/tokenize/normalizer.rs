//! Normalizes a string, one segment at a time.
//!
//! A segment runs from one boundary to the next, and is replaced as a whole. The segments are those
//! that ICU makes, because they decide how offsets map back. Malformed bytes stay as they are.

use std::ops::Range;

use super::characters::decode;
use super::forms::{Classed, Form, Table};
use crate::error::Result;
use crate::kernels::base::{Context, Progress};
use crate::kernels::text::strings::OutputBudget;

/// The work of decomposing, sorting and composing one character.
const SEGMENT_WORK: usize = 64;

/// A segment that normalizing changed.
pub struct Change {
    pub source: Range<usize>,
    pub result: Range<usize>,
}

pub struct Normalizer<'a, 'c> {
    table: &'static Table,
    budget: OutputBudget<'a, 'c>,
    progress: Progress<'a>,
    /// The characters of the current segment, and the most that have been paid for.
    parts: Vec<Classed>,
    paid_parts: usize,
    encoded: String,
}

impl<'a, 'c> Normalizer<'a, 'c> {
    pub fn new(cx: &'a Context<'c>, form: Form) -> Self {
        let (table, budget, progress) = (Table::of(form), OutputBudget::new(cx), cx.progress());
        Self { table, budget, progress, parts: Vec::new(), paid_parts: 64, encoded: String::new() }
    }

    /// Also lists the changes if asked, other than folded ASCII.
    pub fn normalize(
        &mut self,
        text: &[u8],
        mut changes: Option<&mut Vec<Change>>,
    ) -> Result<Vec<u8>> {
        let table = self.table;
        let (mut out, mut copied, mut at) = (Vec::new(), 0, 0);
        // The character before `at` and its position, if it is not yet part of a segment.
        let mut previous = None;
        while at < text.len() {
            if text[at].is_ascii() {
                at += ascii_len(&text[at..]);
                previous = Some((char::from(text[at - 1]), at - 1));
                continue;
            }
            let (symbol, end) = decode(text, at);
            let entry = symbol.map(|symbol| table.get(symbol));
            let entry = entry.filter(|entry| !(entry.is_normal && entry.has_boundary_before));
            let Some((symbol, entry)) = symbol.zip(entry) else {
                (previous, at) = (symbol.map(|symbol| (symbol, at)), end);
                continue;
            };
            let base = previous
                .take()
                .filter(|&(base, _)| !entry.has_boundary_before && !table.has_boundary_after(base));
            let source =
                base.map_or(at, |base| base.1)..self.end_of_segment(text, base, symbol, end);
            let normalized = match &entry.mapping {
                _ if source != (at..end) => {
                    self.normalize_segment(text, source.clone())?;
                    self.encoded.as_bytes()
                }
                Some(mapping) => mapping.normalized.as_bytes(),
                None => &text[at..end],
            };
            at = source.end;
            if *normalized == text[source.clone()] {
                continue;
            }
            if copied == 0 {
                out.reserve(text.len() + text.len() / 4);
            }
            self.budget.append(&mut out, &text[copied..source.start])?;
            self.budget.append(&mut out, normalized)?;
            copied = at;
            if let Some(changes) = &mut changes {
                self.budget.add(size_of::<Change>())?;
                changes.push(Change { source, result: out.len() - normalized.len()..out.len() });
            }
        }
        self.budget.append(&mut out, &text[copied..])?;
        if table.form == Form::NfkcCasefold {
            out.make_ascii_lowercase();
        }
        Ok(out)
    }

    /// The end of the segment that has `symbol`, which ends at `end`, and perhaps `base` before it.
    #[inline]
    fn end_of_segment(
        &self,
        text: &[u8],
        base: Option<(char, usize)>,
        symbol: char,
        mut end: usize,
    ) -> usize {
        let (table, mut before, mut last) = (self.table, base.map(|base| base.0), symbol);
        let first_end = end;
        while text.get(end).is_some_and(|byte| !byte.is_ascii()) {
            let (Some(next), next_end) = decode(text, end) else { break };
            if table.get(next).has_boundary_before {
                break;
            }
            let is_first = end == first_end;
            let is_closed = match (table.composes(), before, last) {
                // A Hangul syllable is complete with its final consonant.
                (true, Some(before), '\u{11a8}'..='\u{11c2}') => {
                    let is_vowel = matches!(before, '\u{1161}'..='\u{1175}');
                    base.is_some_and(|(base, start)| match u32::from(base) {
                        0x1100..=0x1112 => is_vowel && end == start + 9,
                        0xac00..=0xd7a3 => is_first,
                        _ => false,
                    })
                }
                // ICU looks past the first character if it has to compose that one's parts.
                (true, ..) if is_first => {
                    let entry = table.get(last);
                    entry.is_plain && entry.has_boundary_before && table.has_boundary_after(last)
                }
                (true, ..) => table.has_boundary_after(last),
                (false, ..) => is_first && table.has_boundary_after(last),
            };
            if is_closed {
                break;
            }
            (before, last, end) = (Some(last), next, next_end);
        }
        end
    }

    /// Leaves the segment's normal form in `encoded`.
    fn normalize_segment(&mut self, text: &[u8], mut span: Range<usize>) -> Result<()> {
        self.parts.clear();
        while !span.is_empty() {
            let (Some(symbol), end) = decode(text, span.start) else { break };
            self.progress.advance(SEGMENT_WORK)?;
            self.table.get(symbol).decompose(symbol, &mut self.parts);
            if self.parts.len() > self.paid_parts {
                // Sorting takes a copy of the parts, and encoding another.
                self.budget.add(3 * self.paid_parts * size_of::<Classed>())?;
                self.paid_parts *= 2;
            }
            span.start = end;
        }
        self.table.arrange(&mut self.parts);
        self.encoded.clear();
        self.encoded.extend(self.parts.iter().map(|part| part.0));
        Ok(())
    }
}

/// How many bytes at the start are ASCII.
#[inline]
fn ascii_len(text: &[u8]) -> usize {
    let words = text.as_chunks::<8>().0.iter().take_while(|word| word.is_ascii()).count();
    8 * words + text[8 * words..].iter().take_while(|byte| byte.is_ascii()).count()
}
