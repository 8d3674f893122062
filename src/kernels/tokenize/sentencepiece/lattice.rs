//! All the divisions of a text under a unigram model, to rank them or to draw one.

use std::cmp::Ordering;
use std::collections::BinaryHeap;
use std::ops::Range;

use fastrand::Rng;

use super::budget::Budget;
use super::encode::Segment;
use super::model::Model;
use super::proto::Kind;
use super::unigram::for_each_candidate;
use crate::error::Result;

/// When this many partial divisions wait, SentencePiece keeps only ten for each that is wanted, and
/// at most [`MAX_KEPT`].
const MAX_WAITING: usize = 100_000;
const MAX_KEPT: usize = 512;

#[derive(Clone, Copy, Default)]
struct Edge {
    start: u32,
    segment: Segment,
    score: f32,
    /// The score of the best division that ends with this piece.
    best: f32,
}

/// The first edge is the start of the text, and no piece.
#[derive(Default)]
pub struct Lattice {
    edges: Vec<Edge>,
    /// The edges that end at each position.
    ending: Vec<Range<u32>>,
    /// The ends of divisions that are being tried: an edge, and the entry with what follows that.
    tails: Vec<(u32, u32)>,
    waiting: Vec<Tail>,
    best_at: Vec<f32>,
    totals: Vec<f64>,
}

/// The last pieces of a division. Only the estimate orders these.
struct Tail {
    /// The score of the best division that ends in this way.
    estimate: f32,
    score: f32,
    entry: u32,
}

impl Ord for Tail {
    fn cmp(&self, other: &Self) -> Ordering {
        self.estimate.total_cmp(&other.estimate)
    }
}

impl PartialOrd for Tail {
    fn partial_cmp(&self, other: &Self) -> Option<Ordering> {
        Some(self.cmp(other))
    }
}

impl PartialEq for Tail {
    fn eq(&self, other: &Self) -> bool {
        self.cmp(other).is_eq()
    }
}

impl Eq for Tail {}

impl Lattice {
    pub fn fill(&mut self, model: &Model, text: &[u8], budget: &Budget) -> Result<()> {
        budget.reset(&mut self.edges, 1, Edge::default())?;
        budget.reset(&mut self.ending, text.len() + 1, 0..0)?;
        self.ending[0] = 0..1;
        budget.reset(&mut self.best_at, text.len() + 1, f32::NEG_INFINITY)?;
        self.best_at[0] = 0.0;
        for_each_candidate(model, text, budget, |piece, start, end| {
            if self.ending[start].is_empty() {
                return Ok(());
            }
            let chars = || text[start..end].iter().filter(|byte| byte.leading_ones() != 1).count();
            let score = match piece.kind {
                Kind::UserDefined => model.user_defined_score(chars()) as f32,
                _ => piece.score,
            };
            let (best, next) = (self.best_at[start] + score, self.edges.len() as u32);
            self.best_at[end] = self.best_at[end].max(best);
            let range = &mut self.ending[end];
            *range = if range.end == 0 { next } else { range.start }..next + 1;
            let segment = Segment { id: piece.id, end: end as u32 };
            budget.push(&mut self.edges, Edge { start: start as u32, segment, score, best })
        })
    }

    fn edges_to(&self, end: u32) -> &[Edge] {
        let Range { start, end } = self.ending[end as usize];
        &self.edges[start as usize..end as usize]
    }

    /// Follows edges back from the end. `choose` picks among those that may come before an edge.
    fn trace(
        &self,
        out: &mut Vec<Segment>,
        budget: &Budget,
        choose: &mut dyn FnMut(&[Edge], &Edge) -> usize,
    ) -> Result<()> {
        let mut next = Edge { start: self.ending.len() as u32 - 1, ..Edge::default() };
        while next.start > 0 {
            let edges = self.edges_to(next.start);
            budget.progress.advance(16 * edges.len())?;
            next = edges[choose(edges, &next)];
            budget.push(out, next.segment)?;
        }
        out.reverse();
        Ok(())
    }

    /// The best division. Ties are not broken quite as in [`super::unigram::divide`].
    pub fn best(&self, out: &mut Vec<Segment>, budget: &Budget) -> Result<()> {
        self.trace(out, budget, &mut |edges, next| {
            let total = |at: usize| edges[at].best + next.score;
            (1..edges.len()).fold(0, |best, at| if total(at) > total(best) { at } else { best })
        })
    }

    /// Draws a division with odds in proportion to its probability to the power `alpha`.
    pub fn draw(
        &mut self,
        (alpha, rng): (f32, &mut Rng),
        out: &mut Vec<Segment>,
        budget: &Budget,
    ) -> Result<()> {
        // For each position, the logarithm of the weight of all the ways to it.
        let mut totals = std::mem::take(&mut self.totals);
        budget.reset(&mut totals, self.ending.len(), 0.0)?;
        let weight = |totals: &[f64], edge: &Edge| {
            totals[edge.start as usize] + f64::from(alpha) * f64::from(edge.score)
        };
        for end in 1..totals.len() {
            let edges = self.edges_to(end as u32);
            budget.progress.advance(16 * edges.len())?;
            totals[end] = log_sum(edges.iter().map(|edge| weight(&totals, edge)));
        }
        self.trace(out, budget, &mut |edges, _| {
            pick(edges.iter().map(|edge| weight(&totals, edge)), rng)
        })?;
        self.totals = totals;
        Ok(())
    }

    /// Finds the `count` best divisions by an A* search from the end. Each comes as its score and a
    /// number for [`Self::write`].
    pub fn rank(&mut self, count: usize, budget: &Budget) -> Result<Vec<(f32, u32)>> {
        let (mut found, len) = (Vec::new(), self.ending.len() as u32 - 1);
        // The first entry is the end of the text.
        budget.reset(&mut self.tails, 1, (u32::MAX, 0))?;
        let mut waiting = std::mem::take(&mut self.waiting);
        waiting.clear();
        let (mut waiting, mut counted) = (BinaryHeap::from(waiting), 0);
        waiting.push(Tail { estimate: 0.0, score: 0.0, entry: 0 });
        while found.len() < count
            && let Some(tail) = waiting.pop()
        {
            let start = match self.tails[tail.entry as usize].0 {
                0 => {
                    found.push((tail.estimate, tail.entry));
                    continue;
                }
                edge => self.edges.get(edge as usize).map_or(len, |edge| edge.start),
            };
            counted = counted.max(waiting.capacity());
            for index in self.ending[start as usize].clone() {
                let (edge, entry) = (self.edges[index as usize], self.tails.len() as u32);
                let (estimate, score) = (edge.best + tail.score, edge.score + tail.score);
                budget.progress.advance(50)?;
                budget.push(&mut self.tails, (index, tail.entry))?;
                waiting.push(Tail { estimate, score, entry });
            }
            if waiting.capacity() > counted {
                budget.charge((waiting.capacity() - counted) * size_of::<Tail>())?;
            }
            if waiting.len() >= MAX_WAITING {
                let kept =
                    Vec::from_iter((0..MAX_KEPT.min(10 * count)).flat_map(|_| waiting.pop()));
                waiting.clear();
                kept.into_iter().for_each(|tail| waiting.push(tail));
            }
        }
        self.waiting = waiting.into_vec();
        Ok(found)
    }

    pub fn write(&self, division: u32, out: &mut Vec<Segment>, budget: &Budget) -> Result<()> {
        let mut entry = self.tails[division as usize].1;
        while entry != 0 {
            let (edge, next) = self.tails[entry as usize];
            budget.push(out, self.edges[edge as usize].segment)?;
            entry = next;
        }
        Ok(())
    }
}

fn log_sum(logarithms: impl Iterator<Item = f64> + Clone) -> f64 {
    let largest = logarithms.clone().fold(f64::NEG_INFINITY, f64::max);
    largest + logarithms.map(|it| (it - largest).exp()).sum::<f64>().ln()
}

/// Draws a position, given the logarithms of the weights.
pub fn pick(logarithms: impl Iterator<Item = f64> + Clone, rng: &mut Rng) -> usize {
    let (total, mut left) = (log_sum(logarithms.clone()), rng.f64());
    let is_drawn = |logarithm: f64| {
        left -= (logarithm - total).exp();
        left < 0.0
    };
    logarithms.into_iter().position(is_drawn).unwrap_or(0)
}
