//! Searching for a regular expression, in a way that can be cancelled.
//!
//! A search can take the product of the text's length and the automaton's size, and the `regex`
//! crate cannot be stopped. So where that product is large, its automata are stepped from here.

use std::ops::Range;
use std::sync::OnceLock;

use parking_lot::Mutex;
use regex::bytes::{CaptureLocations, Regex};
use regex_automata::hybrid::dfa::{Cache, DFA};
use regex_automata::nfa::thompson::{self, NFA, State, WhichCaptures};
use regex_automata::util::primitives::StateID;
use regex_automata::util::{start, syntax};
use regex_automata::{Anchored, MatchKind};

use crate::error::{Error, Result, error};
use crate::kernels::base::Progress;

/// The most that the `regex` crate is given at once, in bytes times states.
const MAX_WHOLE_WORK: usize = 1 << 24;
/// A rewrite can name the groups from 0 to 9.
const GROUPS: usize = 10;

/// Where each group starts and ends.
type Slots = [Option<usize>; 2 * GROUPS];

/// The caches of the forward and the reverse automaton.
type Caches = [Option<Cache>; 2];

fn failure(cause: impl ToString) -> Error {
    error!(Internal, "a pattern's automaton has failed: {}", cause.to_string())
}

/// A compiled expression.
pub struct Pattern {
    pub regex: Regex,
    forward: DFA,
    /// The reverse automaton is built when a long search first needs the start of a match.
    reverse: OnceLock<Result<DFA>>,
    /// The states that the last long search built, which the next is likely to need again.
    spare_caches: Mutex<Caches>,
    #[cfg(feature = "text")]
    is_one_group: OnceLock<bool>,
}

impl Pattern {
    pub fn new(regex: Regex) -> Result<Self> {
        Ok(Self {
            forward: automaton(&regex, false)?,
            regex,
            reverse: OnceLock::new(),
            spare_caches: Mutex::default(),
            #[cfg(feature = "text")]
            is_one_group: OnceLock::new(),
        })
    }

    /// Whether the first group is the whole expression, and so needs no search of its own.
    #[cfg(feature = "text")]
    pub fn is_one_group(&self) -> bool {
        *self.is_one_group.get_or_init(|| {
            let hir = syntax::parse_with(self.regex.as_str(), &syntax::Config::new().utf8(false));
            hir.is_ok_and(|hir| matches!(hir.kind(), regex_syntax::hir::HirKind::Capture(_)))
        })
    }

    fn take_caches(&self) -> Caches {
        std::mem::take(&mut self.spare_caches.lock())
    }

    /// Makes a searcher, which reports the work of all its searches to `progress`.
    pub fn searcher<'a>(&'a self, progress: Progress<'a>) -> Searcher<'a> {
        Searcher {
            pattern: self,
            progress,
            max_whole_work: MAX_WHOLE_WORK,
            caches: None,
            locations: None,
            slots: Slots::default(),
        }
    }
}

/// Builds a lazy DFA with the same settings as [`Regex`].
fn automaton(regex: &Regex, is_reverse: bool) -> Result<DFA> {
    let (captures, kind) = match is_reverse {
        true => (WhichCaptures::None, MatchKind::All),
        false => (WhichCaptures::All, MatchKind::LeftmostFirst),
    };
    let nfa = thompson::Compiler::new()
        .syntax(syntax::Config::new().utf8(false))
        .configure(NFA::config().utf8(false).reverse(is_reverse).which_captures(captures))
        .build(regex.as_str())
        .map_err(failure)?;
    let config = DFA::config().match_kind(kind).skip_cache_capacity_check(true);
    DFA::builder().configure(config).build_from_nfa(nfa).map_err(failure)
}

pub struct Searcher<'a> {
    pattern: &'a Pattern,
    progress: Progress<'a>,
    max_whole_work: usize,
    caches: Option<Caches>,
    locations: Option<CaptureLocations>,
    slots: Slots,
}

impl Drop for Searcher<'_> {
    fn drop(&mut self) {
        if let Some(caches) = self.caches.take() {
            *self.pattern.spare_caches.lock() = caches;
        }
    }
}

impl Searcher<'_> {
    pub fn is_match(&mut self, text: &[u8]) -> Result<bool> {
        match self.is_short(text.len())? {
            true => Ok(self.pattern.regex.is_match(text)),
            false => Ok(self.end_of_match(text, 0)?.is_some()),
        }
    }

    /// The first match from `from` on. It notes the groups up to `last_group`.
    pub fn find(
        &mut self,
        text: &[u8],
        from: usize,
        last_group: usize,
    ) -> Result<Option<Range<usize>>> {
        let regex = &self.pattern.regex;
        if self.is_short(text.len() - from)? {
            if last_group == 0 {
                return Ok(regex.find_at(text, from).map(|found| found.range()));
            }
            let locations = self.locations.get_or_insert_with(|| regex.capture_locations());
            let found = regex.captures_read_at(locations, text, from);
            for group in 1..=last_group {
                (self.slots[2 * group], self.slots[2 * group + 1]) = locations.get(group).unzip();
            }
            return Ok(found.map(|found| found.range()));
        }
        let Some(end) = self.end_of_match(text, from)? else { return Ok(None) };
        let found = self.start_of_match(text, from..end)?..end;
        if last_group > 0 {
            self.slots = groups(self.pattern.forward.get_nfa(), text, &found, &self.progress)?;
        }
        Ok(Some(found))
    }

    /// A group of the last match, which is empty if it took no part.
    pub fn group(&self, group: usize) -> Range<usize> {
        self.slots[2 * group].zip(self.slots[2 * group + 1]).map_or(0..0, |(from, to)| from..to)
    }

    /// Whether so many bytes may be searched in one step, which it then counts.
    fn is_short(&self, len: usize) -> Result<bool> {
        let work = (len + 1).saturating_mul(self.pattern.forward.get_nfa().states().len());
        if work > self.max_whole_work {
            return Ok(false);
        }
        // Hardly any search has more than a few of the states in play at once.
        self.progress.advance(work / 4).map(|()| true)
    }

    fn end_of_match(&mut self, text: &[u8], from: usize) -> Result<Option<usize>> {
        let (dfa, before) = (&self.pattern.forward, text[..from].last().copied());
        let cache = self.caches.get_or_insert_with(|| self.pattern.take_caches())[0]
            .get_or_insert_with(|| dfa.create_cache());
        let (start, bytes) = (start::Config::new().look_behind(before), text[from..].iter());
        Ok(scan(dfa, cache, &start, bytes, None, &self.progress)?.map(|len| from + len))
    }

    /// Returns the start of the longest match within `span` that ends where `span` ends.
    fn start_of_match(&mut self, text: &[u8], span: Range<usize>) -> Result<usize> {
        let dfa = self.pattern.reverse.get_or_init(|| automaton(&self.pattern.regex, true));
        let dfa = dfa.as_ref().map_err(Error::clone)?;
        let cache = self.caches.get_or_insert_with(|| self.pattern.take_caches())[1]
            .get_or_insert_with(|| dfa.create_cache());
        let (before, after) = (text[..span.start].last().copied(), text.get(span.end).copied());
        let start = start::Config::new().look_behind(after).anchored(Anchored::Yes);
        let len = scan(dfa, cache, &start, text[span.clone()].iter().rev(), before, &self.progress);
        Ok(span.end - len?.ok_or_else(|| failure("a match has no start"))?)
    }
}

/// How many of the bytes had been read at the last match. `beyond` is the one that follows them.
fn scan<'t>(
    dfa: &DFA,
    cache: &mut Cache,
    start: &start::Config,
    bytes: impl ExactSizeIterator<Item = &'t u8>,
    beyond: Option<u8>,
    progress: &Progress,
) -> Result<Option<usize>> {
    // A byte that leads to a new state of the DFA takes a pass over those of the NFA.
    let (len, work) = (bytes.len(), 2 + dfa.get_nfa().states().len() / 4);
    let (mut state, mut found) = (dfa.start_state(cache, start).map_err(failure)?, None);
    for (read, &byte) in bytes.enumerate() {
        progress.advance(work)?;
        state = dfa.next_state(cache, state, byte).map_err(failure)?;
        // A match shows one byte late.
        if state.is_match() {
            found = Some(read);
        } else if state.is_dead() {
            return Ok(found);
        }
    }
    let state = match beyond {
        Some(byte) => dfa.next_state(cache, state, byte),
        None => dfa.next_eoi_state(cache, state),
    };
    Ok(if state.map_err(failure)?.is_match() { Some(len) } else { found })
}

/// The groups of a match, by Pike's method: it follows all paths at once, the preferred ones first.
fn groups(nfa: &NFA, text: &[u8], found: &Range<usize>, progress: &Progress) -> Result<Slots> {
    let mut visited_at = vec![usize::MAX; nfa.states().len()];
    progress.advance(visited_at.len())?;
    let mut paths = vec![(nfa.start_anchored(), Slots::default())];
    let mut extended = Vec::<(StateID, Slots)>::new();
    for at in found.start..=found.end {
        paths.reverse();
        while let Some((id, mut slots)) = paths.pop() {
            progress.advance(16)?;
            if std::mem::replace(&mut visited_at[id.as_usize()], at) == at {
                continue;
            }
            let mut read = |next: Option<StateID>| extended.extend(next.map(|next| (next, slots)));
            match nfa.state(id) {
                State::ByteRange { trans } => read(trans.matches(text, at).then_some(trans.next)),
                State::Sparse(transitions) => read(transitions.matches(text, at)),
                State::Dense(transitions) => read(transitions.matches(text, at)),
                State::Look { look, next } if nfa.look_matcher().matches(*look, text, at) => {
                    paths.push((*next, slots));
                }
                State::Union { alternates } => {
                    paths.extend(alternates.iter().rev().map(|&next| (next, slots)));
                }
                State::BinaryUnion { alt1, alt2 } => paths.extend([(*alt2, slots), (*alt1, slots)]),
                State::Capture { next, slot, .. } => {
                    slots.get_mut(slot.as_usize()).into_iter().for_each(|slot| *slot = Some(at));
                    paths.push((*next, slots));
                }
                State::Match { .. } if at == found.end => return Ok(slots),
                // A match outranks the paths that are still to be followed here.
                State::Match { .. } => paths.clear(),
                State::Look { .. } | State::Fail => {}
            }
        }
        std::mem::swap(&mut paths, &mut extended);
    }
    Err(failure("a match has no path"))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::kernels::base::Cancellation;
    use crate::kernels::text::re2::compile;

    fn expression(rng: &mut fastrand::Rng, depth: usize) -> String {
        let atoms = ["a", "b", "é", ".", " ", "[ab]", r"\w", r"\b", r"\B", "^", "$", "(?m:$)", ""];
        let [left, right] = [(); 2].map(|()| match depth {
            0 => rng.choice(atoms).unwrap().to_owned(),
            _ => expression(rng, depth - 1),
        });
        let repeat = rng.choice(["", "*", "+", "?", "*?", "+?", "{1,2}"]).unwrap();
        match rng.u8(..4) {
            0 => format!("{left}{right}"),
            1 => format!("(?:{left}|{right}){repeat}"),
            2 => format!("({left}){repeat}{right}"),
            _ => left,
        }
    }

    #[test]
    fn a_search_in_steps_finds_what_a_whole_one_does() {
        let (mut rng, cancellation) = (fastrand::Rng::with_seed(1), Cancellation::default());
        for _ in 0..1000 {
            let source = expression(&mut rng, 2);
            let pattern = compile(source.as_bytes(), rng.u8(..8) == 0).unwrap();
            let last_group = (pattern.regex.captures_len() - 1).min(GROUPS - 1);
            let mut searchers = [0, usize::MAX].map(|max_whole_work| {
                let mut searcher = pattern.searcher(cancellation.progress());
                searcher.max_whole_work = max_whole_work;
                searcher
            });
            for _ in 0..10 {
                let symbols: [&[u8]; 7] = [b"a", b"a", b"b", b" ", b"\n", b"\xff", "é".as_bytes()];
                let text = (0..rng.usize(..8)).flat_map(|_| rng.choice(symbols).unwrap());
                let text = Vec::from_iter(text.copied());
                let from = rng.usize(..=text.len());
                let [stepped, whole] = searchers.each_mut().map(|searcher| {
                    let found = searcher.find(&text, from, last_group).unwrap();
                    let groups = (1..=last_group).map(|group| searcher.group(group));
                    let found = found.map(|found| (found, Vec::from_iter(groups)));
                    (found, searcher.is_match(&text).unwrap())
                });
                assert_eq!(stepped, whole, "{source} in {} from {from}", text.escape_ascii());
            }
        }
    }
}
