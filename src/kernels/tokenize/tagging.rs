//! `ConstrainedSequence`: the best state for each step, given which state may follow which.

use smallvec::smallvec;

use crate::error::{Result, bail, ensure};
use crate::graph::TextRule;
use crate::kernels::base::{Context, Kernel, Registry, Setup, kernel_with_outputs, sizes};
use crate::kernels::text::strings::{row_splits, total};
use crate::tensor::{DType, Element, Tensor};

/// Stands for the state of a step that no allowed path reaches.
const UNREACHABLE: i32 = -1;

pub fn register(ops: &mut Registry) {
    ops.add("ConstrainedSequence", 4, build)
        .outputs(&["states", "states_splits"])
        .keeps_text_rows_apart(TextRule::Tag)
        .data_dependent_shape();
}

fn build(setup: &Setup) -> Result<Kernel> {
    let (is_viterbi, adds): (bool, bool) = (setup.get("use_viterbi")?, setup.get("use_log_space")?);
    let has_ends: bool = setup.get("use_start_and_end_states")?;
    let dtype = setup.get_or("Tsplits", DType::I64)?;
    kernel_with_outputs(move |args, cx| {
        let (rows, steps, states) = match *args[0].shape() {
            [steps, states] => (1, steps, states),
            [rows, steps, states] => (rows, steps, states),
            _ => bail!(InvalidArgument, "the scores must have rank 2 or 3"),
        };
        let (scores, lengths) = (args[0].as_slice::<f32>()?, sizes(&args[1])?);
        ensure!(lengths.len() == rows, "there are {} lengths for {rows} rows", lengths.len());
        ensure!(lengths.iter().all(|&len| len <= steps), "a length is over the {steps} steps");
        let side = states.saturating_add(has_ends.into());
        let (allowed, weights) = (square(&args[2], side)?, square::<f32>(&args[3], side)?);
        let is_valid = adds || weights.iter().all(|&weight| weight >= 0.0);
        ensure!(is_valid, "weights that multiply must not be negative");
        let transitions = Transitions { allowed, weights, side, states, adds, has_ends };
        cx.spend(total(&lengths).saturating_mul(states).saturating_mul(4))?;
        let mut found = cx.allocate(DType::I32, &[total(&lengths)])?;
        let mut rest = found.words_mut::<i32>();
        rest.fill(UNREACHABLE);
        for (row, &len) in lengths.iter().enumerate().filter(|(_, len)| **len > 0 && states > 0) {
            let (scores, path) =
                (&scores[row * steps * states..][..len * states], &mut rest[..len]);
            match is_viterbi {
                true => transitions.viterbi(cx, scores, path)?,
                false => transitions.greedy(scores, path),
            }
            rest = &mut rest[len..];
        }
        Ok(smallvec![found, row_splits(cx, &lengths, dtype)?])
    })
}

fn square<T: Element>(matrix: &Tensor, side: usize) -> Result<&[T]> {
    let fits = matrix.is_empty() || matrix.shape() == [side, side];
    ensure!(fits, "the transitions must be {side} by {side}, not {}", matrix.summary());
    matrix.as_slice()
}

/// The last state with the highest score, among those that have one, and that score.
fn best(states: usize, score: impl Fn(usize) -> Option<f32>) -> Option<(usize, f32)> {
    (0..states).fold(None, |best, state| {
        let floor = best.map_or(f32::MIN, |(_, score)| score);
        score(state).filter(|&score| score >= floor).map(|score| (state, score)).or(best)
    })
}

/// Either matrix may be empty. With `has_ends`, one more state comes before and after each sequence.
struct Transitions<'a> {
    allowed: &'a [bool],
    weights: &'a [f32],
    side: usize,
    states: usize,
    adds: bool,
    has_ends: bool,
}

impl Transitions<'_> {
    fn combine(&self, score: f32, other: f64) -> f32 {
        (if self.adds { f64::from(score) + other } else { f64::from(score) * other }) as f32
    }

    /// The score after a transition, if that is allowed.
    fn step(&self, score: f32, from: usize, to: usize) -> Option<f32> {
        if !self.has_ends && from.max(to) == self.states {
            return Some(score);
        }
        let at = from * self.side + to;
        let weighted = self.weights.get(at).map(|&weight| self.combine(score, weight.into()));
        (self.allowed.get(at) != Some(&false)).then_some(weighted.unwrap_or(score))
    }

    fn greedy(&self, scores: &[f32], path: &mut [i32]) {
        let (mut previous, last) = (self.states, path.len() - 1);
        for (at, scores) in scores.chunks(self.states).enumerate() {
            let score = |state: usize| {
                let score = self.step(scores[state], previous, state)?;
                if at == last { self.step(score, state, self.states) } else { Some(score) }
            };
            let Some((state, _)) = best(self.states, score) else { return };
            (previous, path[at]) = (state, state as i32);
        }
    }

    fn viterbi(&self, cx: &Context, scores: &[f32], path: &mut [i32]) -> Result<()> {
        let states = self.states;
        let _room = cx.reserve((scores.len() + 4 * states) * size_of::<usize>())?;
        // For each step and state, the state before it on the best path.
        let mut sources = Vec::with_capacity(scores.len());
        let mut totals = Vec::<Option<f64>>::new();
        for scores in scores.chunks(states) {
            let mut next = Vec::with_capacity(states);
            for (to, &score) in scores.iter().enumerate() {
                cx.spend(4 * states)?;
                let from = |from: usize| self.step(self.combine(score, totals[from]?), from, to);
                let reached = match totals.is_empty() {
                    true => self.step(score, states, to).map(|score| (states, score)),
                    false => best(states, from),
                };
                sources.push(reached.map_or(0, |(from, _)| from));
                next.push(reached.map(|(_, total)| f64::from(total)));
            }
            // Products would soon underflow.
            let most = next.iter().flatten().copied().fold(0.0, f64::max);
            if !self.adds && most > 0.0 {
                next.iter_mut().flatten().for_each(|total| *total /= most);
            }
            totals = next;
        }
        let last = best(states, |from| self.step(totals[from]? as f32, from, states));
        if let Some((mut state, _)) = last {
            for (slot, sources) in path.iter_mut().zip(sources.chunks(states)).rev() {
                (*slot, state) = (state as i32, sources[state]);
            }
        }
        Ok(())
    }
}
