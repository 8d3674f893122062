//! `SentenceFragments`: like its successor in `sentences`, for text that is already in tokens.

use std::ops::Range;

use unicode_linebreak::{BreakClass, break_property};

use super::sentences::{
    HAS_CLOSING_BRACKET, HAS_SEVERAL_TERMINALS, HAS_TERMINAL, OUTPUTS, PUNCTUATION,
    closing_bracket, ellipsis, fragment_outputs, symbol_that, terminal,
};
use crate::error::{Result, ensure};
use crate::kernels::base::{Kernel, Registry, Setup, dims, kernel_with_outputs, sizes};
use crate::kernels::text::strings::{read, total};

/// The brackets hold the whole sentence.
const HAS_SENTENTIAL_BRACKET: i64 = 8;
const IS_EMOTICON: i64 = 0x80;
const IS_ACRONYM: i64 = 0x100;

pub fn register(ops: &mut Registry) {
    ops.add("SentenceFragments", 5, build)
        .hints(&["errors", "replacement_char", "replace_control_characters"])
        .outputs(OUTPUTS)
        .data_dependent_shape();
}

fn build(setup: &Setup) -> Result<Kernel> {
    let encoding: &str = setup.get("input_encoding")?;
    let is_utf8 = ["UTF-8", "UTF8"].iter().any(|name| name.eq_ignore_ascii_case(encoding));
    ensure!(is_utf8, Unimplemented, "the encoding {encoding:?} is not supported");
    kernel_with_outputs(|args, cx| {
        let ([_], lengths) = (dims(&args[0])?, sizes(&args[0])?);
        let count = total(&lengths);
        ensure!(
            (1..5).all(|input| args[input].shape() == [count]),
            "the rows have {count} tokens, and so must each input"
        );
        let (words, properties) = (read(cx, &args[3], 200)?, args[4].as_slice::<i64>()?);
        let _room = cx.reserve(count * (size_of::<Token>() + size_of::<[i64; 4]>()))?;
        let tokens = Vec::from_iter(
            words.iter().zip(properties).map(|(word, &properties)| Token { word, properties }),
        );
        let (mut rest, mut found, mut counts) = (&tokens[..], Vec::new(), Vec::new());
        for length in lengths {
            let (row, before) = (rest.split_off(..length).unwrap_or_default(), found.len());
            found.extend(fragments(row));
            counts.push((found.len() - before) as i64);
        }
        fragment_outputs(cx, &found, counts)
    })
}

struct Token<'a> {
    word: &'a [u8],
    properties: i64,
}

impl Token<'_> {
    /// Whether the whole word is one mark of this kind.
    fn is(&self, mark: impl Fn(&[u8]) -> Option<usize>) -> bool {
        mark(self.word) == Some(self.word.len())
    }

    /// Whether it may end a sentence or stand within one.
    fn is_soft(&self) -> bool {
        self.properties & IS_EMOTICON != 0 || self.is(ellipsis)
    }

    fn is_terminal(&self) -> bool {
        self.is_soft() || self.is(terminal)
    }

    fn opens(&self) -> bool {
        let opens = |symbol| {
            matches!(symbol, '<' | '\u{fd3e}')
                || break_property(symbol as u32) == BreakClass::OpenPunctuation
        };
        self.is(|word| symbol_that(word, opens))
    }
}

/// Each fragment's start, end, properties and terminal token.
fn fragments(row: &[Token<'_>]) -> impl Iterator<Item = [i64; 4]> {
    let (mut start, mut opened_a_sentence) = (0, false);
    let first = |from: usize, holds: &dyn Fn(&Token<'_>) -> bool| {
        (from..row.len()).find(|&at| holds(&row[at])).unwrap_or(row.len())
    };
    std::iter::from_fn(move || {
        row.get(start)?;
        let mark = first(start, &|it| {
            it.is_terminal() || (it.properties & IS_ACRONYM != 0 && it.word.ends_with(b"."))
        });
        let terminals = mark..first(mark + 1, &|it| !it.is_terminal());
        let end = first(terminals.end, &|it| !it.is_soft() && !it.is(closing_bracket));
        if let Some(opening) = row[start..end].iter().rposition(Token::opens) {
            opened_a_sentence = opening == 0;
        }
        let [properties, mark] = describe(row, terminals, end, opened_a_sentence);
        Some([std::mem::replace(&mut start, end) as i64, end as i64, properties, mark])
    })
}

fn describe(
    row: &[Token<'_>],
    terminals: Range<usize>,
    end: usize,
    opened_a_sentence: bool,
) -> [i64; 2] {
    if terminals.is_empty() {
        return [0, -1];
    }
    let is_hard = |it: &Token<'_>| {
        !it.is_soft() && it.is(|word| symbol_that(word, |symbol| PUNCTUATION.contains(symbol)))
    };
    let mut properties = HAS_TERMINAL;
    if row[terminals.start + 1..terminals.end].iter().any(is_hard) {
        properties |= HAS_SEVERAL_TERMINALS;
    }
    if row[terminals.end..end].iter().any(|it| it.is(closing_bracket)) {
        properties |=
            HAS_CLOSING_BRACKET | if opened_a_sentence { HAS_SENTENTIAL_BRACKET } else { 0 };
    }
    let after_soft = terminals.clone().rfind(|&at| row[at].is_soft()).map(|at| at + 1);
    [properties, after_soft.filter(|&at| at < terminals.end).unwrap_or(terminals.start) as i64]
}
