//! WordPiece in one pass, by a trie with failure links (Song et al., "Fast WordPiece Tokenization").
//!
//! Where no edge continues a word, a node's failure link gives the tokens that are now certain, and
//! the node that stands for the rest of what has been read.

use std::sync::LazyLock;

use smallvec::smallvec;

use super::characters::{CharSet, decode};
use super::flatbuffer::{FlatTable, damaged};
use super::tokens::Tokens;
use super::trie::{Trie, TrieNode};
use crate::error::{Result, ensure};
use crate::graph::{RaggedRule, TextRule};
use crate::kernels::base::{Args, Context, Outputs, Registry, dims, kernel_with_outputs};
use crate::kernels::text::strings::{OutputBudget, generate, ragged_rows, read};
use crate::tensor::{DType, Tensor};

/// A packed token has this flag, then its id, and then a byte of its length less one.
const IS_SUFFIX: u32 = 1 << 30;
const NO_LINK: u32 = u32::MAX;

/// Punctuation and Chinese characters beyond ASCII, each of which is a word by itself.
static LONE: LazyLock<CharSet> = LazyLock::new(|| {
    CharSet::new(concat!(
        r"[[\p{P}&&\p{Age=16.0}]\x{3400}-\x{4dbf}\x{4e00}-\x{9fff}\x{f900}-\x{faff}",
        r"\x{20000}-\x{2a6df}\x{2a700}-\x{2ceaf}\x{2f800}-\x{2fa1f}]"
    ))
});

pub fn register(ops: &mut Registry) {
    ops.add("FastWordpieceTokenizeWithOffsets", 2, |_| kernel_with_outputs(tokenize))
        .outputs(&[
            "output_subwords",
            "output_ids",
            "output_row_splits",
            "start_values",
            "end_values",
        ])
        .keeps_text_rows_apart(TextRule::Tokenize { partition: 2 })
        .data_dependent_shape();
    ops.add_plain("TFText>FastWordpieceDetokenize", 3, detokenize)
        .keeps_ragged_rows_apart(RaggedRule::JoinRows);
}

#[inline]
fn stands_alone(symbol: Option<char>) -> bool {
    symbol
        .is_some_and(|it| if it.is_ascii() { it.is_ascii_punctuation() } else { LONE.contains(it) })
}

struct Model<'a> {
    table: FlatTable<'a>,
    trie: Trie<'a>,
    /// For each node, its failure link, and then which tokens of `pool` following the link gives.
    failures: &'a [[u8; 8]],
    pool: &'a [[u8; 4]],
    /// The nodes at which nothing is pending: after a piece of a word, and after punctuation.
    suffix_root: u32,
    punctuation_root: u32,
    max_bytes_per_word: usize,
    suffix_indicator: &'a [u8],
    /// The tokens of a word that is just the suffix indicator.
    indicator_tokens: &'a [[u8; 4]],
    unknown: &'a [u8],
    unknown_id: i32,
    splits_words: bool,
}

impl<'a> Model<'a> {
    fn new(bytes: &'a Tensor) -> Result<Self> {
        let table = FlatTable::root(bytes.as_slice()?)?;
        let (trie, failures) = (Trie::new(table.vector(0)?)?, table.vector(1)?);
        if failures.len() != trie.len() {
            return Err(damaged("its failure links do not match its trie"));
        }
        Ok(Self {
            table,
            trie,
            failures,
            pool: table.vector(2)?,
            suffix_root: table.int(3)? as u32,
            max_bytes_per_word: usize::try_from(table.int(4)?)
                .map_err(|_| damaged("its longest word is negative"))?,
            suffix_indicator: table.bytes(5)?,
            unknown: table.bytes(6)?,
            unknown_id: table.int(7)?,
            indicator_tokens: table.vector(8)?,
            punctuation_root: table.int(9)? as u32,
            splits_words: table.flag(10)?,
        })
    }
}

fn id_of(packed: u32) -> i32 {
    ((packed % IS_SUFFIX) >> 8) as i32
}

/// The state of tokenizing one string.
struct Scan<'s, 'a, 'c> {
    model: &'s Model<'s>,
    text: &'s [u8],
    tokens: &'s mut Tokens<'a, 'c>,
    /// How many tokens there were before those that an unknown word would take back.
    settled: usize,
    /// Where the word starts, where its tokens so far end, and how far the trie has read.
    word: usize,
    covered: usize,
    read: usize,
    node: TrieNode,
}

impl Scan<'_, '_, '_> {
    fn emit(&mut self, packed: u32) -> Result<()> {
        let (model, id, is_first) = (self.model, id_of(packed), self.covered == self.word);
        // A word may itself begin with the suffix indicator.
        let has_indicator = is_first && packed >= IS_SUFFIX;
        let len = usize::from(packed as u8) + 1;
        let end = self.covered + len + if has_indicator { model.suffix_indicator.len() } else { 0 };
        // This also ends any cycle of links, since each token covers a byte or more.
        if end > self.read {
            return Err(damaged("a token is longer than its text"));
        }
        let span = std::mem::replace(&mut self.covered, end)..end;
        let text = if id == model.unknown_id { model.unknown } else { &self.text[span.clone()] };
        self.tokens.push(id, if is_first { b"" } else { model.suffix_indicator }, text, span)
    }

    /// Follows the node's failure link, if it has one.
    fn fall_back(&mut self) -> Result<bool> {
        let model = self.model;
        let failure = u64::from_le_bytes(model.failures[self.node.id as usize]);
        let (link, first, count) = (failure as u32, failure >> 40, (failure >> 32 & 0xff) + 1);
        if let Some(token) = model.trie.value(self.node)? {
            self.emit(token)?;
        } else if link == NO_LINK {
            return Ok(false);
        } else {
            let tokens = model.pool.get(first as usize..(first + count) as usize);
            for &token in tokens.ok_or_else(|| damaged("a link's tokens lie outside it"))? {
                self.emit(u32::from_le_bytes(token))?;
            }
        }
        self.node = model.trie.node(link)?;
        Ok(true)
    }

    /// Reads up to `end`, unless no token can cover those bytes.
    #[inline]
    fn advance(&mut self, end: usize) -> Result<bool> {
        loop {
            if let Some(node) = self.model.trie.descend(self.node, &self.text[self.read..end])? {
                (self.node, self.read) = (node, end);
                return Ok(true);
            }
            if !self.fall_back()? {
                return Ok(false);
            }
        }
    }

    /// Makes one unknown token of the word up to `end`.
    fn give_up(&mut self, end: usize) -> Result<()> {
        self.tokens.truncate(self.settled);
        self.settled += 1;
        self.tokens.push(self.model.unknown_id, b"", self.model.unknown, self.word..end)
    }

    /// Ends the word at what has been read.
    fn finish(&mut self) -> Result<()> {
        let model = self.model;
        if self.node.id == model.trie.root().id {
            return Ok(());
        }
        if self.node.id == model.suffix_root && self.tokens.len() == self.settled {
            let tokens = model.indicator_tokens.iter().copied().map(u32::from_le_bytes);
            if tokens.clone().map(id_of).eq([model.unknown_id]) {
                return self.give_up(self.read);
            }
            tokens.clone().try_for_each(|token| self.emit(token))?;
        }
        while ![model.suffix_root, model.punctuation_root].contains(&self.node.id) {
            if !self.fall_back()? {
                return self.give_up(self.read);
            }
        }
        self.settled = self.tokens.len();
        Ok(())
    }

    fn one_word(&mut self) -> Result<()> {
        let len = self.text.len();
        if len > self.model.max_bytes_per_word {
            return self.give_up(len);
        }
        for end in 1..=len {
            if !self.advance(end)? {
                return self.give_up(len);
            }
        }
        self.finish()
    }

    /// The trie has no edge from one word into the next, so words end where it stops.
    fn all_words(&mut self) -> Result<()> {
        let (text, mut at, mut symbol) = (self.text, 0, None);
        while at < text.len() {
            (self.word, self.covered, self.read, self.node) = (at, at, at, self.model.trie.root());
            let mut previous;
            loop {
                previous = symbol;
                (symbol, at) = decode(text, self.read);
                if at - self.word > self.model.max_bytes_per_word || !self.advance(at)? {
                    break;
                }
                if at == text.len() {
                    return self.finish();
                }
            }
            if symbol.is_some_and(char::is_whitespace) {
                self.finish()?;
            } else if !stands_alone(symbol) && !stands_alone(previous) {
                at = end_of_word(text, at);
                self.give_up(at)?;
                // The space after an unknown word is passed over with it.
                let space = (at < text.len()).then(|| decode(text, at));
                at = space.filter(|it| it.0.is_some_and(char::is_whitespace)).map_or(at, |it| it.1);
            } else if self.read == self.word {
                self.give_up(at)?;
            } else {
                self.finish()?;
                at = self.read;
            }
        }
        Ok(())
    }
}

fn end_of_word(text: &[u8], mut at: usize) -> usize {
    while at < text.len() {
        match decode(text, at) {
            (symbol, _) if symbol.is_some_and(char::is_whitespace) || stands_alone(symbol) => break,
            (_, end) => at = end,
        }
    }
    at
}

fn tokenize(args: &mut Args, cx: &Context) -> Result<Outputs> {
    dims::<1>(&args[0])?;
    let model = &Model::new(&args[1])?;
    let tokens = Tokens::of_each(cx, read(cx, &args[0], 6)?, &mut |tokens, text, _| {
        let (settled, node) = (tokens.len(), model.trie.root());
        let mut scan = Scan { model, text, tokens, settled, word: 0, covered: 0, read: 0, node };
        if model.splits_words { scan.all_words() } else { scan.one_word() }
    })?;
    let [starts, ends] = tokens.offsets(DType::I64)?;
    Ok(smallvec![tokens.texts()?, tokens.ids()?, tokens.row_splits()?, starts, ends])
}

fn detokenize(args: &mut Args, cx: &Context) -> Result<Tensor> {
    let (ids, [len], model) = (args[0].as_slice::<i32>()?, dims(&args[0])?, Model::new(&args[2])?);
    ensure!(
        model.table.flag(11)?,
        FailedPrecondition,
        "the tokenizer cannot detokenize; build it with support_detokenization=True"
    );
    let (pieces, is_suffix) = (model.table.strings(12)?, model.table.bytes(13)?);
    if pieces.len() != is_suffix.len() {
        return Err(damaged("its lists of tokens differ in length"));
    }
    let (rows, mut budget) = (ragged_rows(cx, &args[1], len)?, OutputBudget::new(cx));
    cx.spend(16 * len)?;
    // Finding all the pieces first lets their cache misses overlap.
    budget.add(len * size_of::<&[u8]>())?;
    let found = ids.iter().map(|&id| pieces.get(id)).collect::<Result<Vec<_>>>()?;
    generate(cx, &[rows.len()], |row| {
        let (ids, found) = (&ids[rows[row].clone()], &found[rows[row].clone()]);
        let gap = |position: usize| match (position, is_suffix[ids[position] as usize] != 0) {
            (0, true) => model.suffix_indicator,
            (1.., false) => b" ",
            _ => b"",
        };
        let parts = found.iter().enumerate().flat_map(|(position, &piece)| [gap(position), piece]);
        budget.join(parts, b"")
    })
}
