//! The phrase tokenizer, whose tokens are runs of whole words from a vocabulary.

use smallvec::smallvec;

use super::flatbuffer::FlatTable;
use super::tokens::Tokens;
use super::trie::Trie;
use super::whitespace::words;
use crate::error::{Result, bail, ensure};
use crate::graph::{RaggedRule, TextRule};
use crate::kernels::base::{Args, Context, Outputs, Registry, dims, kernel_with_outputs};
use crate::kernels::text::strings::{OutputBudget, generate, ragged_rows, read};
use crate::tensor::Tensor;

/// With `split_end_punctuation`, these endings are words of their own.
const ENDINGS: [&[u8]; 11] =
    [b".", b",", b"!", b"?", b"'d", b"'ll", b"'m", b"'re", b"'s", b"'t", b"'ve"];
const SPLITS_ENDINGS: usize = 7;

pub fn register(ops: &mut Registry) {
    ops.add("PhraseTokenize", 2, |_| kernel_with_outputs(tokenize))
        .outputs(&["output_subwords", "output_ids", "output_row_splits"])
        .keeps_text_rows_apart(TextRule::Tokenize { partition: 2 })
        .data_dependent_shape();
    ops.add_plain("TFText>PhraseDetokenize", 3, detokenize)
        .keeps_ragged_rows_apart(RaggedRule::JoinRows);
}

fn tokenize(args: &mut Args, cx: &Context) -> Result<Outputs> {
    let (_, model) = (dims::<1>(&args[0])?, FlatTable::root(args[1].as_slice()?)?);
    // The percentage of times that a match is taken although a longer one may follow.
    let takes_shortest = match model.int(0)? {
        ..=0 => false,
        100.. => true,
        prob => bail!(Unimplemented, "prob={prob} samples phrases; export it with prob=0"),
    };
    let (unknown, unknown_id) = (model.bytes(1)?, model.int(2)?);
    let (trie, spaces) = (Trie::new(model.table(5)?.vector(0)?)?, model.bytes(6)?);
    let endings = if model.flag(SPLITS_ENDINGS)? { &ENDINGS[..] } else { &[] };
    let (mut budget, mut spaced) = (OutputBudget::new(cx), Vec::new());
    let tokens = Tokens::of_each(cx, read(cx, &args[0], 8)?, &mut |tokens, text, _| {
        spaced.clear();
        for word in words(text, spaces).map(|span| &text[span]) {
            let ending = endings.iter().find(|ending| word.ends_with(ending));
            let stem = &word[..word.len() - ending.map_or(0, |ending| ending.len())];
            for part in [stem].iter().chain(ending) {
                budget.append(&mut spaced, part)?;
                budget.append(&mut spaced, b" ")?;
            }
        }
        let mut rest = &spaced[..spaced.len().saturating_sub(1)];
        while !rest.is_empty() {
            let len = match first_phrase(cx, trie, rest, takes_shortest)? {
                Some((id, len)) => tokens.push(id, b"", &rest[..len], 0..0).map(|()| len)?,
                None => {
                    tokens.push(unknown_id, b"", unknown, 0..0)?;
                    memchr::memchr(b' ', rest).unwrap_or(rest.len())
                }
            };
            rest = rest.get(len + 1..).unwrap_or_default();
        }
        Ok(())
    })?;
    Ok(smallvec![tokens.texts()?, tokens.ids()?, tokens.row_splits()?])
}

/// The id and the length of the phrase that the text starts with.
fn first_phrase(
    cx: &Context,
    trie: Trie,
    text: &[u8],
    takes_shortest: bool,
) -> Result<Option<(i32, usize)>> {
    let (mut node, mut found, mut len) = (trie.root(), None, 0);
    while len < text.len() && !(takes_shortest && found.is_some()) {
        let Some(child) = trie.descend(node, &text[len..=len])? else { break };
        (node, len) = (child, len + 1);
        if text.get(len).is_none_or(|&next| next == b' ') {
            found = trie.value(node)?.map(|id| (id as i32, len)).or(found);
        }
    }
    cx.spend(4 * len).map(|()| found)
}

fn detokenize(args: &mut Args, cx: &Context) -> Result<Tensor> {
    let (ids, [len]) = (args[0].as_slice::<i32>()?, dims(&args[0])?);
    let model = FlatTable::root(args[2].as_slice()?)?;
    ensure!(
        model.flag(3)?,
        FailedPrecondition,
        "the tokenizer cannot detokenize; build it with support_detokenization=True"
    );
    let (phrases, joins_endings) = (model.strings(4)?, model.flag(SPLITS_ENDINGS)?);
    let (rows, mut budget) = (ragged_rows(cx, &args[1], len)?, OutputBudget::new(cx));
    cx.spend(32 * len)?;
    generate(cx, &[rows.len()], |row| {
        let mut text = Vec::new();
        for (position, &id) in ids[rows[row].clone()].iter().enumerate() {
            let phrase = phrases.get(id)?;
            let is_attached = joins_endings && (text.is_empty() || ENDINGS.contains(&phrase));
            if position > 0 && !is_attached {
                budget.append(&mut text, b" ")?;
            }
            budget.append(&mut text, phrase)?;
        }
        Ok(text)
    })
}
