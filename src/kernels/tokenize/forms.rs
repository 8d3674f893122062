//! What each of Unicode's normalization forms makes of one character, in tables that are filled
//! as the characters are met.

use std::iter::once;
use std::sync::{LazyLock, OnceLock};

use caseless::Caseless;
use unicode_normalization::char::{canonical_combining_class, compose};
use unicode_normalization::{IsNormalized, UnicodeNormalization, is_nfc_quick};

use super::characters::{ASSIGNED, CharSet};

const BLOCK: u32 = 128;
/// No character from here on combines with the one before it.
const END_OF_COMBINING: char = '\u{17000}';

static IGNORABLE: LazyLock<CharSet> =
    LazyLock::new(|| CharSet::new(r"\p{Default_Ignorable_Code_Point}"));
static COMBINING_BACK: LazyLock<Vec<Classed>> = LazyLock::new(|| {
    let all = ('\0'..END_OF_COMBINING).filter(|&it| combines_back(it) && ASSIGNED.contains(it));
    all.map(classed).collect()
});

#[derive(Clone, Copy, PartialEq)]
pub enum Form {
    Nfc,
    Nfd,
    Nfkc,
    Nfkd,
    /// NFKC that also folds case, and removes the characters that are ignorable by default.
    NfkcCasefold,
}

/// A character with its canonical combining class, which is zero for a starter.
pub type Classed = (char, u8);

fn classed(symbol: char) -> Classed {
    (symbol, canonical_combining_class(symbol))
}

fn combines_back(symbol: char) -> bool {
    is_nfc_quick(once(symbol)) == IsNormalized::Maybe
}

/// What one form makes of one character.
pub struct Entry {
    /// The character is its own normal form.
    pub is_normal: bool,
    /// Nothing before the character affects it, or is affected by it.
    pub has_boundary_before: bool,
    /// The character's decomposition is already its normal form.
    pub is_plain: bool,
    pub class: u8,
    pub mapping: Option<Box<Mapping>>,
    has_boundary_after: OnceLock<bool>,
}

/// The replacements for a character that decomposes, or is removed.
pub struct Mapping {
    pub decomposed: Vec<Classed>,
    /// The character's normal form when it stands alone.
    pub normalized: String,
}

impl Entry {
    const fn inert() -> Self {
        let (is_normal, has_boundary_before, is_plain) = (true, true, true);
        let has_boundary_after = OnceLock::new();
        Self {
            is_normal,
            has_boundary_before,
            is_plain,
            class: 0,
            mapping: None,
            has_boundary_after,
        }
    }

    /// Appends the decomposition of the character that this entry is for.
    #[inline]
    pub fn decompose(&self, symbol: char, to: &mut Vec<Classed>) {
        match &self.mapping {
            Some(mapping) => to.extend_from_slice(&mapping.decomposed),
            None => to.push((symbol, self.class)),
        }
    }
}

pub struct Table {
    pub form: Form,
    /// A block in which no character is assigned stays empty.
    blocks: Vec<OnceLock<Box<[Entry]>>>,
}

impl Table {
    pub fn of(form: Form) -> &'static Self {
        static TABLES: [OnceLock<Table>; 5] = [const { OnceLock::new() }; 5];
        let blocks = || (0..=u32::from(char::MAX) / BLOCK).map(|_| OnceLock::new()).collect();
        TABLES[form as usize].get_or_init(|| Self { form, blocks: blocks() })
    }

    pub fn composes(&self) -> bool {
        !matches!(self.form, Form::Nfd | Form::Nfkd)
    }

    #[inline]
    pub fn get(&self, symbol: char) -> &Entry {
        static INERT: Entry = Entry::inert();
        let (index, offset) = (u32::from(symbol) / BLOCK, u32::from(symbol) % BLOCK);
        let block = self.blocks[index as usize].get_or_init(|| self.block(index * BLOCK));
        block.get(offset as usize).unwrap_or(&INERT)
    }

    #[cold]
    fn block(&self, first: u32) -> Box<[Entry]> {
        let last = first + BLOCK - 1;
        if !ASSIGNED.has_any(first, last) && !IGNORABLE.has_any(first, last) {
            return Box::default();
        }
        (first..=last).filter_map(char::from_u32).map(|symbol| self.entry(symbol)).collect()
    }

    fn entry(&self, symbol: char) -> Entry {
        let decomposed: Vec<Classed> = match self.form {
            Form::NfkcCasefold if IGNORABLE.contains(symbol) => Vec::new(),
            _ if !ASSIGNED.contains(symbol) => return Entry::inert(),
            Form::Nfc | Form::Nfd => once(symbol).nfd().map(classed).collect(),
            Form::Nfkc | Form::Nfkd => once(symbol).nfkd().map(classed).collect(),
            // Decomposing can uncover a capital, as in ℃, and folding can give what decomposes.
            Form::NfkcCasefold => {
                let folded = once(symbol).nfkd().default_case_fold().nfkd();
                folded.filter(|&part| !IGNORABLE.contains(part)).map(classed).collect()
            }
        };
        let mut normal = decomposed.clone();
        self.arrange(&mut normal);
        let has_boundary_before = decomposed.first().is_some_and(|&(first, class)| {
            class == 0 && !(self.composes() && combines_back(first))
        });
        let (own, normalized) = ([classed(symbol)], normal.iter().map(|part| part.0).collect());
        Entry {
            is_normal: normal == own,
            has_boundary_before,
            is_plain: normal == decomposed,
            class: own[0].1,
            mapping: (decomposed != own).then(|| Box::new(Mapping { decomposed, normalized })),
            has_boundary_after: OnceLock::new(),
        }
    }

    /// Whether nothing after the character affects it, or is affected by it.
    #[inline]
    pub fn has_boundary_after(&self, symbol: char) -> bool {
        let entry = self.get(symbol);
        *entry.has_boundary_after.get_or_init(|| self.find_boundary_after(symbol, entry))
    }

    #[cold]
    fn find_boundary_after(&self, symbol: char, entry: &Entry) -> bool {
        let mut parts = Vec::new();
        entry.decompose(symbol, &mut parts);
        // No mark sorts before one of class 1.
        let is_last_in_place = parts.last().is_some_and(|last| last.1 <= 1);
        if !self.composes() {
            return is_last_in_place;
        }
        let may_be_absorbed = match parts.iter().rposition(|part| part.1 == 0) {
            Some(starter) => starter == 0 && combines_back(parts[0].0),
            None => true,
        };
        let mut alone = parts.clone();
        self.arrange(&mut alone);
        let is_unaffected_by = |&next: &Classed| {
            let mut joined = [&parts[..], &[next]].concat();
            self.arrange(&mut joined);
            joined.split_last() == Some((&next, &alone[..]))
        };
        !may_be_absorbed
            && (entry.is_normal || is_last_in_place)
            && COMBINING_BACK.iter().all(is_unaffected_by)
    }

    /// Puts decomposed characters in canonical order, and composes them if the form does.
    pub fn arrange(&self, parts: &mut Vec<Classed>) {
        for marks in parts.split_mut(|part| part.1 == 0).filter(|marks| marks.len() > 1) {
            marks.sort_by_key(|mark| mark.1);
        }
        if !self.composes() {
            return;
        }
        let (mut kept, mut starter) = (0usize, None::<usize>);
        for at in 0..parts.len() {
            let (symbol, class) = parts[at];
            let reached = starter.filter(|&at| at + 1 == kept || parts[kept - 1].1 < class);
            match reached.and_then(|at| Some((at, compose(parts[at].0, symbol)?))) {
                Some((at, composite)) => parts[at].0 = composite,
                None => {
                    starter = if class == 0 { Some(kept) } else { starter };
                    (parts[kept], kept) = ((symbol, class), kept + 1);
                }
            }
        }
        parts.truncate(kept);
    }
}

#[cfg(test)]
#[test]
fn no_late_character_combines_back() {
    assert!(!(END_OF_COMBINING..=char::MAX).any(|it| ASSIGNED.contains(it) && combines_back(it)));
}
