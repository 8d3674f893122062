//! `SentenceFragmentsV2`: ends a fragment after punctuation, an acronym or an emoticon.

use std::ops::Range;
use std::sync::LazyLock;

use unicode_linebreak::{BreakClass, break_property};

use super::characters::{CharSet, decode};
use crate::error::Result;
use crate::graph::TextRule;
use crate::kernels::base::{Args, Context, Outputs, Registry, dims, kernel_with_outputs};
use crate::kernels::text::strings::{OutputBudget, read};

pub const HAS_TERMINAL: i64 = 1;
pub const HAS_SEVERAL_TERMINALS: i64 = 2;
pub const HAS_CLOSING_BRACKET: i64 = 4;

pub const OUTPUTS: &[&str] = &[
    "fragment_start",
    "fragment_end",
    "fragment_properties",
    "terminal_punc_token",
    "output_row_lengths",
];

/// The emoticons that tensorflow-text knows, in order.
const EMOTICONS: &str = r"
    #-) (=^..^=) (=^.^=) (]:{ *) *-) -<@% -_- 0:) 0:-) 0;^) 3:-) 8'( 8-) :# :$ :& :'( :') :'-(
    :'-) :( :(:) :) :* :-# :-& :-( :-) :-)) :-))) :-)))) :-))))) :-* :-, :-. :-/ :-< :-D :-J :-O
    :-P :-S :-[ :-\ :-c :-o :-p :-s :-| :-|| :/ :3 :< :> :@ :D :O :P :S :X) :[ :\ :] :^) :^* :c
    :o :o) :p :s :{ :| :} ;( ;) ;* ;-) ;-*=( ;-P ;-] ;-p ;P ;] ;^) ;_; ;p <3 <\3 ='( =) =/ =D =O
    =P =\ =] =^_^= =o =p =| >.< >:( >:) >:-( >:-) >:/ >:O >:P >:[ >:\ >;) >=( >_< >_>^ B) B-) D:
    D:< DX O.O O:-) O=) T_T X( X-( X-O X-o XD ^<_< ^_^ o.o o_o; u_u x_x |-O |;-) }:) }:-) }=)
    ~@~";

static TERMINAL: LazyLock<CharSet> = LazyLock::new(|| {
    CharSet::new(r"[\p{sb=ATerm}\p{sb=STerm}\x{37e}\x{55c}\x{55e}\x{17d4}…&&\p{Age=16.0}]")
});
pub static PUNCTUATION: LazyLock<CharSet> =
    LazyLock::new(|| CharSet::new(r"[\p{P}\p{Dash}\p{Hyphen}`<>~\x{166d}&&\p{Age=16.0}]"));

pub fn register(ops: &mut Registry) {
    ops.add("SentenceFragmentsV2", 1, |_| kernel_with_outputs(fragments))
        .outputs(OUTPUTS)
        .keeps_text_rows_apart(TextRule::Tokenize { partition: 4 })
        .data_dependent_shape();
}

// Each of these functions gives the length of its kind of mark, if the text starts with one.

pub fn symbol_that(text: &[u8], holds: impl Fn(char) -> bool) -> Option<usize> {
    let (symbol, len) = (!text.is_empty()).then(|| decode(text, 0))?;
    holds(symbol?).then_some(len)
}

pub fn ellipsis(text: &[u8]) -> Option<usize> {
    (text.starts_with(b"...") || text.starts_with("…".as_bytes())).then_some(3)
}

pub fn terminal(text: &[u8]) -> Option<usize> {
    ellipsis(text)
        .or_else(|| symbol_that(text, |it| !it.is_ascii_alphabetic() && TERMINAL.contains(it)))
}

pub fn closing_bracket(text: &[u8]) -> Option<usize> {
    use BreakClass::{CloseParenthesis, ClosePunctuation};
    symbol_that(text, |symbol| {
        matches!(symbol, '>' | '\u{fd3f}')
            || matches!(break_property(symbol.into()), ClosePunctuation | CloseParenthesis)
    })
}

fn closing(text: &[u8]) -> Option<usize> {
    let is_quote = |symbol: char| {
        matches!(symbol, '`' | '＂' | '＇')
            || break_property(symbol.into()) == BreakClass::Quotation
    };
    let pair = text.starts_with(b"''").then_some(2);
    pair.or_else(|| closing_bracket(text)).or_else(|| symbol_that(text, is_quote))
}

fn acronym(text: &[u8]) -> Option<usize> {
    let letters = text.chunks(2).take_while(|pair| matches!(pair, [b'A'..=b'Z', b'.'])).count();
    (letters > 1).then_some(2 * letters)
}

fn emoticon(text: &[u8]) -> Option<usize> {
    static ALL: LazyLock<Vec<&[u8]>> =
        LazyLock::new(|| EMOTICONS.split_whitespace().map(str::as_bytes).collect());
    let start = text.get(..2)?;
    let candidates = ALL[ALL.partition_point(|it| it[..2] < *start)..].iter();
    let candidates = candidates.take_while(|it| it.starts_with(start));
    candidates.filter(|it| text.starts_with(it)).map(|it| it.len()).max()
}

/// A fragment's end, and the run of terminal marks in it, which closing marks may follow.
fn next_fragment(text: &[u8], mut at: usize) -> (usize, Option<Range<usize>>) {
    let mut terminals = loop {
        let rest = &text[at..];
        if rest.is_empty() {
            return (at, None);
        }
        match emoticon(rest).or_else(|| acronym(rest)).or_else(|| terminal(rest)) {
            Some(len) => break at..at + len,
            None => at += closing(rest).unwrap_or(1),
        }
    };
    while let Some(len) = emoticon(&text[terminals.end..]).or(terminal(&text[terminals.end..])) {
        terminals.end += len;
    }
    let mut end = terminals.end;
    let trailing = |rest| emoticon(rest).or(closing_bracket(rest)).or(ellipsis(rest));
    while let Some(len) = trailing(&text[end..]) {
        end += len;
    }
    (end, Some(terminals))
}

/// A fragment's properties, and the position of the mark that ends it.
fn describe(text: &[u8], terminals: Range<usize>, end: usize) -> [i64; 2] {
    let soft = |at: usize| ellipsis(&text[at..]).or_else(|| emoticon(&text[at..]));
    let mut properties = HAS_TERMINAL;
    let mut at = terminals.start + soft(terminals.start).unwrap_or(1);
    while at < terminals.end {
        if soft(at).is_none() && symbol_that(&text[at..], |it| PUNCTUATION.contains(it)).is_some() {
            properties |= HAS_SEVERAL_TERMINALS;
        }
        at += soft(at).unwrap_or(1);
    }
    if (terminals.end..end).any(|at| closing_bracket(&text[at..]).is_some()) {
        properties |= HAS_CLOSING_BRACKET;
    }
    let last_soft = (terminals.start + 1..=terminals.end).rfind(|&at| soft(at).is_some());
    [properties, last_soft.filter(|&at| at < terminals.end).unwrap_or(terminals.start) as i64]
}

fn fragments(args: &mut Args, cx: &Context) -> Result<Outputs> {
    let ([_], texts) = (dims(&args[0])?, read(cx, &args[0], 40)?);
    let (mut found, mut counts, mut budget) = (Vec::new(), Vec::new(), OutputBudget::new(cx));
    for text in texts {
        let (before, mut start) = (found.len(), 0);
        while start < text.len() {
            // tensorflow-text skips only the first byte of a space.
            if symbol_that(&text[start..], char::is_whitespace).is_some() {
                start += 1;
                continue;
            }
            let (end, terminals) = next_fragment(text, start);
            let [properties, mark] = terminals.map_or([0, -1], |it| describe(text, it, end));
            budget.add(size_of::<[i64; 4]>())?;
            found.push([start as i64, end as i64, properties, mark]);
            start = end;
        }
        counts.push((found.len() - before) as i64);
    }
    fragment_outputs(cx, &found, counts)
}

/// Makes the outputs from the fragments, and from how many each row has.
pub fn fragment_outputs(cx: &Context, found: &[[i64; 4]], counts: Vec<i64>) -> Result<Outputs> {
    let column = |column| cx.collect(&[found.len()], found.iter().map(|it: &[i64; 4]| it[column]));
    (0..4).map(column).chain([cx.collect(&[counts.len()], counts)]).collect()
}
