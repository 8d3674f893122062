//! `CTCBeamSearchDecoder`: the likeliest labellings, each summed over its alignments.

use std::cmp::Reverse;
use std::collections::{BinaryHeap, HashMap};

use super::ctc::sequences;
use super::floats::doubles;
use crate::error::{Result, ensure};
use crate::kernels::base::{Context, Kernel, Registry, Setup, kernel_with_outputs};
use crate::kernels::text::sparse_layout;
use crate::tensor::{DType, Reservation};

const NEVER: f64 = f64::NEG_INFINITY;
const ROOT: usize = 0;

pub fn register(ops: &mut Registry) {
    ops.add("CTCBeamSearchDecoder", 2, decoder)
        .output_lists(&[
            ("decoded_indices", "top_paths"),
            ("decoded_values", "top_paths"),
            ("decoded_shape", "top_paths"),
            ("log_probability", ""),
        ])
        .data_dependent_shape();
}

fn decoder(setup: &Setup) -> Result<Kernel> {
    let (width, top): (usize, usize) = (setup.get("beam_width")?, setup.get("top_paths")?);
    ensure!((1..=width).contains(&top), "a beam of {width} cannot give {top} paths");
    let merges = setup.get_or("merge_repeated", true)?;
    kernel_with_outputs(move |args, cx| {
        let ([steps, batch, classes], lengths) = sequences(args)?;
        ensure!(classes > 0, "there must be a class for the blank");
        let (logits, mut scores) =
            (doubles(cx, &args[0])?, cx.allocate(DType::F64, &[batch, top])?);
        let _paths = cx.reserve(scores.len().saturating_mul(8 * (steps + 1)))?;
        let mut ranks = vec![(Vec::new(), Vec::new()); top];
        for (row, len) in lengths.into_iter().enumerate() {
            let mut search = Search::new(cx, width)?;
            for step in 0..len {
                search.step(cx, &logits.words()[(step * batch + row) * classes..][..classes])?;
            }
            ensure!(search.beam.len() >= top, "sequence {row} has fewer than {top} paths");
            for (rank, ((labels, lengths), &id)) in ranks.iter_mut().zip(&search.beam).enumerate() {
                let mut path = search.labels(id);
                path.dedup_by(|a, b| merges && a == b);
                scores.words_mut()[row * top + rank] = search.prefixes[id].now.total;
                lengths.push(path.len());
                labels.extend(path);
            }
        }
        let mut parts = [const { Vec::new() }; 3];
        for (labels, lengths) in ranks {
            let (indices, shape) = sparse_layout(cx, &lengths)?;
            let sparse = [indices, cx.collect(&[labels.len()], labels)?, shape];
            parts.iter_mut().zip(sparse).for_each(|(part, tensor)| part.push(tensor));
        }
        Ok(parts.into_iter().flatten().chain([cx.cast(scores, args[0].dtype())?]).collect())
    })
}

/// The log-probabilities of a prefix, by how its alignment ends.
#[derive(Clone, Copy)]
struct LogProbs {
    blank: f64,
    label: f64,
    total: f64,
}

impl LogProbs {
    const NONE: Self = Self { blank: NEVER, label: NEVER, total: NEVER };

    fn new(blank: f64, label: f64) -> Self {
        Self { blank, label, total: log_sum(blank, label) }
    }
}

fn log_sum(a: f64, b: f64) -> f64 {
    if a == NEVER { b } else { a.max(b) + (-(a - b).abs()).exp().ln_1p() }
}

struct Prefix {
    parent: usize,
    label: usize,
    before: LogProbs,
    /// This is [`LogProbs::NONE`] unless the prefix is in the beam.
    now: LogProbs,
}

impl Prefix {
    /// Returns the log-probability of the alignments up to the last step that `label` would extend.
    fn open_to(&self, label: usize) -> f64 {
        if label == self.label { self.before.blank } else { self.before.total }
    }
}

struct Search {
    width: usize,
    prefixes: Vec<Prefix>,
    children: HashMap<(usize, usize), usize>,
    /// The prefixes in the beam, the likeliest first.
    beam: Vec<usize>,
    charge: Reservation,
}

/// Orders floats as integers, the least likely on top of a heap.
fn rank(log_prob: f64) -> Reverse<i64> {
    let bits = log_prob.to_bits() as i64;
    Reverse(if bits < 0 { bits ^ i64::MAX } else { bits })
}

impl Search {
    fn new(cx: &Context, width: usize) -> Result<Self> {
        let now = LogProbs::new(0.0, NEVER);
        let prefixes = vec![Prefix { parent: ROOT, label: usize::MAX, before: now, now }];
        let (children, charge) = (HashMap::new(), cx.reserve(0)?);
        Ok(Self { width, prefixes, children, beam: vec![ROOT], charge })
    }

    /// Advances the search by one time step. The last class is the blank.
    fn step(&mut self, cx: &Context, logits: &[f64]) -> Result<()> {
        cx.spend(40 * (self.beam.len() + 1) * logits.len())?;
        let (norm, blank) = (logits.iter().copied().fold(NEVER, log_sum), logits.len() - 1);
        for &id in &self.beam {
            self.prefixes[id].before = self.prefixes[id].now;
        }
        let mut kept = BinaryHeap::new();
        for &id in &self.beam {
            let Prefix { parent, label, before, .. } = self.prefixes[id];
            let (parent, mut ending) = (&self.prefixes[parent], before.label);
            if id != ROOT {
                let is_live = parent.now.total != NEVER;
                ending = log_sum(ending, if is_live { parent.open_to(label) } else { NEVER });
                ending += logits[label] - norm;
            }
            self.prefixes[id].now = LogProbs::new(before.total + logits[blank] - norm, ending);
            kept.push((rank(self.prefixes[id].now.total), id));
        }
        let progress = cx.progress();
        for id in std::mem::take(&mut self.beam) {
            progress.advance(40 * logits.len())?;
            if self.has_room(&kept, self.prefixes[id].before.total) {
                for (label, logit) in logits[..blank].iter().enumerate() {
                    self.extend(&mut kept, id, label, logit - norm)?;
                }
            }
        }
        self.beam = kept.into_sorted_vec().into_iter().map(|(_, id)| id).collect();
        Ok(())
    }

    fn has_room(&self, kept: &Kept, log_prob: f64) -> bool {
        let beats_last = || kept.peek().is_some_and(|(last, _)| rank(log_prob) < *last);
        log_prob > NEVER && (kept.len() < self.width || beats_last())
    }

    fn extend(&mut self, kept: &mut Kept, parent: usize, label: usize, step: f64) -> Result<()> {
        let known = self.children.get(&(parent, label)).copied();
        if known.is_some_and(|id| self.prefixes[id].now.total != NEVER) {
            return Ok(());
        }
        let now = LogProbs::new(NEVER, self.prefixes[parent].open_to(label) + step);
        if !self.has_room(kept, now.total) {
            known.inspect(|&id| self.prefixes[id].before = LogProbs::NONE);
            return Ok(());
        }
        if kept.len() == self.width {
            kept.pop().inspect(|&(_, id)| self.prefixes[id].now = LogProbs::NONE);
        }
        let id = known.unwrap_or(self.prefixes.len());
        if known.is_none() {
            self.charge.grow(3 * size_of::<Prefix>() as u64)?;
            self.prefixes.push(Prefix { parent, label, before: LogProbs::NONE, now });
            self.children.insert((parent, label), id);
        }
        self.prefixes[id].now = now;
        kept.push((rank(now.total), id));
        Ok(())
    }

    fn labels(&self, last: usize) -> Vec<i64> {
        let ids = std::iter::successors(Some(last), |&id| Some(self.prefixes[id].parent));
        let labels = ids.take_while(|&id| id != ROOT).map(|id| self.prefixes[id].label as i64);
        let mut labels = Vec::from_iter(labels);
        labels.reverse();
        labels
    }
}

type Kept = BinaryHeap<(Reverse<i64>, usize)>;
