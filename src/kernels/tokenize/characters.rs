//! Characters and their properties, as the ICU inside tensorflow-text has them.

use std::ops::Range;
use std::sync::LazyLock;

use regex_syntax::hir::{Class, ClassUnicode, HirKind};

/// The characters of ICU 77's version of Unicode. Later ones have no properties.
pub static ASSIGNED: LazyLock<CharSet> = LazyLock::new(|| CharSet::new(r"\p{Age=16.0}"));

pub struct CharSet(ClassUnicode);

impl CharSet {
    /// The members of a class in the syntax of the `regex` crate.
    pub fn new(class: &str) -> Self {
        match regex_syntax::parse(class).map(|hir| hir.into_kind()) {
            Ok(HirKind::Class(Class::Unicode(class))) => Self(class),
            _ => unreachable!("{class} is a class"),
        }
    }

    pub fn contains(&self, symbol: char) -> bool {
        self.has_any(symbol.into(), symbol.into())
    }

    /// Whether any code point from `first` to `last` is a member.
    pub fn has_any(&self, first: u32, last: u32) -> bool {
        let runs = self.0.ranges();
        let run = runs.get(runs.partition_point(|run| u32::from(run.end()) < first));
        run.is_some_and(|run| u32::from(run.start()) <= last)
    }
}

/// The character that starts at `at`, and where it ends. `None` stands for a malformed sequence,
/// which ends before the first byte that cannot continue it.
#[inline]
pub fn decode(text: &[u8], at: usize) -> (Option<char>, usize) {
    let (len, mut allowed) = match text[at] {
        byte @ ..0x80 => return (Some(byte.into()), at + 1),
        0xc2..=0xdf => (2, 0x80..=0xbf),
        0xe0 => (3, 0xa0..=0xbf),
        0xed => (3, 0x80..=0x9f),
        0xe1..=0xef => (3, 0x80..=0xbf),
        0xf0 => (4, 0x90..=0xbf),
        0xf1..=0xf3 => (4, 0x80..=0xbf),
        0xf4 => (4, 0x80..=0x8f),
        _ => return (None, at + 1),
    };
    let mut point = u32::from(text[at] & (0x7f >> len));
    for next in at + 1..at + len {
        let Some(byte) = text.get(next).filter(|&byte| allowed.contains(byte)) else {
            return (None, next);
        };
        (point, allowed) = (point << 6 | u32::from(byte & 0x3f), 0x80..=0xbf);
    }
    (char::from_u32(point), at + len)
}

/// Each character or malformed sequence, with its bytes' positions.
#[inline]
pub fn characters(text: &[u8]) -> impl Iterator<Item = (Option<char>, Range<usize>)> {
    let mut at = 0;
    std::iter::from_fn(move || {
        let (symbol, end) = (at < text.len()).then(|| decode(text, at))?;
        Some((symbol, std::mem::replace(&mut at, end)..end))
    })
}

#[cfg(test)]
#[test]
fn malformed_sequences_have_the_standard_lengths() {
    let mut rng = fastrand::Rng::with_seed(1);
    let edges = b"a\x80\x8f\x90\x9f\xa0\xbf\xc1\xc2\xdf\xe0\xe1\xed\xef\xf0\xf3\xf4\xf5";
    for _ in 0..20_000 {
        let text = Vec::from_iter((0..6).map(|_| *rng.choice(edges).unwrap()));
        let decoded = characters(&text).map(|(symbol, _)| symbol.unwrap_or('\u{fffd}'));
        assert_eq!(String::from_iter(decoded), String::from_utf8_lossy(&text));
    }
}
