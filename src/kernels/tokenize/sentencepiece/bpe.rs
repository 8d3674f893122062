//! Byte-pair encoding: neighbours are merged for as long as they make a piece, best score first.

use std::collections::{BinaryHeap, HashMap};

use super::budget::Budget;
use super::encode::Segment;
use super::model::{Entry, Model, char_len};
use super::proto::Kind;
use crate::error::Result;

const NONE: u32 = u32::MAX;

#[derive(Clone, Copy)]
struct Symbol {
    start: u32,
    end: u32,
    previous: u32,
    /// This is [`NONE`] for the last symbol, and for one that another has absorbed.
    next: u32,
    is_user_defined: bool,
}

/// A merge's rank, which puts high scores and then early symbols first, and where its piece ends.
type Merge = (u64, u32);

#[derive(Default)]
pub struct Merger {
    /// Each piece in the text with its start, ordered by its end and then by its start.
    found: Vec<(u32, Entry)>,
    /// For each position, the number of pieces that end before it.
    found_before: Vec<u32>,
    /// The positions that no piece spans. The parts between those are merged one at a time, which
    /// keeps the queue short however long the text is.
    cuts: Vec<u32>,
    symbols: Vec<Symbol>,
    queue: BinaryHeap<Merge>,
    /// The most merges that the budget has been charged for.
    counted: usize,
    /// For each unused piece, the length of the first part that it was last seen to have.
    first_parts: HashMap<u32, u32>,
    unsplit: Vec<(u32, u32)>,
}

impl Merger {
    /// `drops` says whether to leave out a merge.
    pub fn divide(
        &mut self,
        model: &Model,
        text: &[u8],
        drops: &mut dyn FnMut() -> bool,
        out: &mut Vec<Segment>,
        budget: &Budget,
    ) -> Result<()> {
        self.find_pieces(model, text, budget)?;
        self.first_parts.clear();
        self.symbols.clear();
        let (mut user_defined, mut at, mut cut) = (model.user_defined_in(text), 0, 0);
        while at < text.len() {
            let (start, len) = (at as u32, user_defined.at(at));
            at += len.unwrap_or_else(|| char_len(&text[at..]));
            let index = self.symbols.len() as u32;
            let (end, previous, next) = (at as u32, index.wrapping_sub(1), index + 1);
            let symbol = Symbol { start, end, previous, next, is_user_defined: len.is_some() };
            budget.push(&mut self.symbols, symbol)?;
            while self.cuts[cut] < end {
                cut += 1;
            }
            // How an unused piece is split again depends on merges anywhere in the text.
            if at == text.len() || (self.cuts[cut] == end && !model.has_unused) {
                self.symbols[index as usize].next = NONE;
                self.merge(drops, budget)?;
                self.write(model, out, budget)?;
                self.symbols.clear();
            }
        }
        Ok(())
    }

    fn find_pieces(&mut self, model: &Model, text: &[u8], budget: &Budget) -> Result<()> {
        let mut stepper = model.pieces.find_overlapping_stepper();
        budget.reset(&mut self.found_before, text.len() + 2, 0)?;
        self.found.clear();
        self.cuts.clear();
        for (end, &byte) in (1..).zip(text) {
            stepper.consume(byte);
            let first = self.found.len();
            for piece in stepper.matches() {
                budget.push(&mut self.found, (piece.start() as u32, piece.value()))?;
            }
            if let Some(&(start, _)) = self.found.get(first) {
                while self.cuts.pop_if(|cut| *cut > start).is_some() {}
            }
            budget.push(&mut self.cuts, end)?;
            self.found_before[end as usize + 1] = self.found.len() as u32;
            budget.progress.advance(8 + 4 * (self.found.len() - first))?;
        }
        Ok(())
    }

    fn piece(&self, start: u32, end: u32) -> Option<Entry> {
        let [first, limit] = [end, end + 1].map(|at| self.found_before[at as usize] as usize);
        let ending = &self.found[first..limit];
        ending.binary_search_by_key(&start, |piece| piece.0).ok().map(|at| ending[at].1)
    }

    /// Queues the merge of a symbol with the next, if the two make a piece.
    fn offer(&mut self, index: u32) {
        let Some(left) = self.symbols.get(index as usize) else { return };
        let Some(right) = self.symbols.get(left.next as usize) else { return };
        if !left.is_user_defined
            && !right.is_user_defined
            && let Some(piece) = self.piece(left.start, right.end)
            && matches!(piece.kind, Kind::Normal | Kind::UserDefined | Kind::Unused)
        {
            // The sum has no negative zero, and the bits are then made to sort as the scores do.
            let bits = (piece.score + 0.0).to_bits();
            let score = if bits >> 31 == 0 { bits | 1 << 31 } else { !bits };
            self.queue.push((u64::from(score) << 32 | u64::from(!index), right.end));
            if piece.kind == Kind::Unused {
                self.first_parts.insert(piece.id, left.end - left.start);
            }
        }
    }

    fn merge(&mut self, drops: &mut dyn FnMut() -> bool, budget: &Budget) -> Result<()> {
        // Each merge takes one entry from the queue and adds at most two.
        let most = 2 * self.symbols.len();
        if most > self.counted {
            budget.charge((most - self.counted) * size_of::<Merge>())?;
            self.counted = most;
            self.queue.reserve_exact(most);
        }
        for index in 0..self.symbols.len() as u32 {
            budget.progress.advance(16)?;
            self.offer(index);
        }
        while let Some((rank, end)) = self.queue.pop() {
            budget.progress.advance(40)?;
            let index = !(rank as u32);
            let left = self.symbols[index as usize];
            let Some(right) = self.symbols.get_mut(left.next as usize) else { continue };
            if right.end != end || drops() {
                continue;
            }
            let next = std::mem::replace(&mut right.next, NONE);
            self.symbols[index as usize] = Symbol { end, next, ..left };
            if let Some(after) = self.symbols.get_mut(next as usize) {
                after.previous = index;
            }
            self.offer(left.previous);
            self.offer(index);
        }
        Ok(())
    }

    /// Adds the symbols to `out`. Any that is an unused piece is split again.
    fn write(&mut self, model: &Model, out: &mut Vec<Segment>, budget: &Budget) -> Result<()> {
        let mut index = 0;
        while let Some(&Symbol { start, end, next, .. }) = self.symbols.get(index) {
            budget.push(&mut self.unsplit, (start, end))?;
            while let Some((start, end)) = self.unsplit.pop() {
                let piece = self.piece(start, end).unwrap_or(model.unknown_entry());
                match self.first_parts.get(&piece.id) {
                    Some(len) => self.unsplit.extend([(start + len, end), (start, start + len)]),
                    None => budget.push(out, Segment { id: piece.id, end })?,
                }
            }
            index = next as usize;
        }
        Ok(())
    }
}
