//! `WordpieceTokenizeWithOffsets`: splits words into the longest pieces that a lookup table has.

use smallvec::smallvec;

use super::characters::characters;
use super::tokens::Tokens;
use crate::error::{Result, ensure};
use crate::graph::TextRule;
use crate::kernels::base::{Context, Kernel, Registry, Setup, kernel_with_outputs};
use crate::kernels::state::{Table, read_table};
use crate::kernels::text::strings::{Text, read};
use crate::tensor::DType;

const NAME: &str = "WordpieceTokenizeWithOffsets";

pub fn register(ops: &mut Registry) {
    ops.add(NAME, 2, build)
        .outputs(&["output_values", "output_row_lengths", "start_values", "limit_values"])
        .reads_resource_at(1, NAME)
        .keeps_text_rows_apart(TextRule::Tokenize { partition: 1 })
        .data_dependent_shape();
}

struct Wordpiece {
    suffix_indicator: Vec<u8>,
    max_bytes_per_word: i64,
    max_chars_per_token: usize,
    /// Without this token, unknown text stands for itself.
    unknown: Option<Vec<u8>>,
    splits_unknown_characters: bool,
}

fn build(setup: &Setup) -> Result<Kernel> {
    let max_chars = usize::try_from(setup.get_or("max_chars_per_token", 0i64)?);
    let Text(unknown) = setup.get("unknown_token")?;
    let wordpiece = Wordpiece {
        suffix_indicator: setup.get::<Text>("suffix_indicator")?.0,
        max_bytes_per_word: setup.get("max_bytes_per_word")?,
        max_chars_per_token: max_chars.ok().filter(|&max| max > 0).unwrap_or(usize::MAX),
        unknown: setup.get::<bool>("use_unknown_token")?.then_some(unknown),
        splits_unknown_characters: setup.get_or("split_unknown_characters", false)?,
    };
    let partitions = [("row_lengths", false), ("row_splits", true)];
    let gives_splits = setup.choice("output_row_partition_type", &partitions)?;
    kernel_with_outputs(move |args, cx| {
        let words = read(cx, &args[0], 4)?;
        let tokens = read_table(cx, &args[1], |table| {
            let dtypes = (table.key_dtype, table.value_dtype);
            ensure!(dtypes == (DType::String, DType::I64), "the table must map string to int64");
            ensure!(table.is_filled, FailedPrecondition, "the table has not been initialized");
            let mut vocabulary = Vocabulary { cx, table, key: Vec::new(), ends: Vec::new() };
            Tokens::of_each(cx, words, &mut |tokens, word, _| {
                wordpiece.split(word, &mut vocabulary, tokens)
            })
        })?;
        let partition = if gives_splits { tokens.row_splits() } else { tokens.row_lengths() }?;
        let [starts, ends] = tokens.offsets(DType::I64)?;
        Ok(smallvec![tokens.texts()?, partition, starts, ends])
    })
}

impl Wordpiece {
    fn split(&self, word: &[u8], vocabulary: &mut Vocabulary, tokens: &mut Tokens) -> Result<()> {
        let unknown = self.unknown.as_deref();
        if word.len() as i64 > self.max_bytes_per_word {
            // tensorflow-text ends this token at the length of its text, not of the word.
            let text = unknown.unwrap_or(word);
            return tokens.push(0, b"", text, 0..text.len());
        }
        let (before, mut start) = (tokens.len(), 0);
        while start < word.len() {
            let prefix = if start > 0 { &self.suffix_indicator[..] } else { b"" };
            let rest = &word[start..];
            let (text, len) = match vocabulary.longest(prefix, rest, self.max_chars_per_token)? {
                Some(len) => (&rest[..len], len),
                None if self.splits_unknown_characters => {
                    let len = characters(rest).next().map_or(1, |(_, span)| span.end);
                    (unknown.unwrap_or(&rest[..len]), len)
                }
                None => {
                    tokens.truncate(before);
                    return tokens.push(0, b"", unknown.unwrap_or(word), 0..word.len());
                }
            };
            tokens.push(0, prefix, text, start..start + len)?;
            start += len;
        }
        Ok(())
    }
}

struct Vocabulary<'a, 'c> {
    cx: &'a Context<'c>,
    table: &'a Table,
    key: Vec<u8>,
    ends: Vec<usize>,
}

impl Vocabulary<'_, '_> {
    /// The length of the longest start of `text` that is in the table, after `prefix`.
    fn longest(&mut self, prefix: &[u8], text: &[u8], max_chars: usize) -> Result<Option<usize>> {
        let room = self.table.longest_key().saturating_sub(prefix.len());
        let ends = characters(text).map(|(_, span)| span.end).take(max_chars);
        self.ends.clear();
        self.ends.extend(ends.take_while(|&end| end <= room));
        self.key.clear();
        self.key.extend_from_slice(prefix);
        self.key.extend_from_slice(&text[..self.ends.last().copied().unwrap_or(0)]);
        for &end in self.ends.iter().rev() {
            self.cx.spend(30 + end)?;
            // tensorflow-text takes an id of -1 for a miss.
            let id = self.table.get(&self.key[..prefix.len() + end]);
            if id.is_some_and(|id| id != (-1i64).to_ne_bytes()) {
                return Ok(Some(end));
            }
        }
        Ok(None)
    }
}
