//! Non-maximum suppression: the best boxes that do not overlap better ones too much.

use std::cmp::Ordering;
use std::collections::BinaryHeap;
use std::iter::repeat;

use crate::error::{Result, ensure};
use crate::kernels::base::{
    Context, Kernel, Outputs, Registry, Setup, dims, kernel_with_outputs, size,
};
use crate::kernels::nn::float_scalar;
use crate::tensor::Tensor;

pub fn register(ops: &mut Registry) {
    ops.add("NonMaxSuppression", 3, suppress).data_dependent_shape();
    ops.add("NonMaxSuppressionV2", 4, suppress).data_dependent_shape();
    ops.add("NonMaxSuppressionV3", 5, suppress).data_dependent_shape();
    ops.add("NonMaxSuppressionV4", 5, suppress)
        .outputs(&["selected_indices", "valid_outputs"])
        .data_dependent_shape();
    ops.add("NonMaxSuppressionV5", 6, suppress)
        .outputs(&["selected_indices", "selected_scores", "valid_outputs"])
        .data_dependent_shape();
}

/// Two opposite corners, each as y and x.
pub type Corners = [f32; 4];

fn intersection_over_union(first: Corners, second: Corners) -> f32 {
    let [a, b] = [first, second].map(|[y, x, v, u]| [y.min(v), x.min(u), y.max(v), x.max(u)]);
    let area =
        |[top, left, bottom, right]: Corners| (bottom - top).max(0.0) * (right - left).max(0.0);
    let shared = area([a[0].max(b[0]), a[1].max(b[1]), a[2].min(b[2]), a[3].min(b[3])]);
    if shared > 0.0 { shared / (area(a) + area(b) - shared) } else { 0.0 }
}

#[derive(PartialEq)]
pub struct Candidate {
    pub index: usize,
    /// The score is never NaN.
    pub score: f32,
    /// How many of the chosen boxes the score already allows for.
    compared: usize,
}

impl Eq for Candidate {}

impl Ord for Candidate {
    fn cmp(&self, other: &Self) -> Ordering {
        let by_score = self.score.partial_cmp(&other.score).unwrap_or(Ordering::Equal);
        by_score.then(other.index.cmp(&self.index))
    }
}

impl PartialOrd for Candidate {
    fn partial_cmp(&self, other: &Self) -> Option<Ordering> {
        Some(self.cmp(other))
    }
}

pub struct Suppression {
    limit: usize,
    most_overlap: f32,
    least_score: f32,
    /// If positive, overlap lowers a box's score instead of ruling it out.
    softness: f32,
}

impl Suppression {
    pub fn new(limit: usize, most_overlap: f32, least_score: f32, softness: f32) -> Result<Self> {
        ensure!((0.0..=1.0).contains(&most_overlap), "iou_threshold must be between 0 and 1");
        ensure!((0.0..).contains(&softness), "soft_nms_sigma must not be negative");
        Ok(Self { limit, most_overlap, least_score, softness })
    }

    /// The chosen boxes, best first.
    pub fn choose(
        &self,
        cx: &Context,
        scores: impl ExactSizeIterator<Item = f32>,
        corners: &dyn Fn(usize) -> Corners,
    ) -> Result<Vec<Candidate>> {
        cx.spend(4 * scores.len() + 64)?;
        let _scratch = cx.reserve(2 * scores.len() * size_of::<Candidate>())?;
        let mut waiting: BinaryHeap<_> = scores
            .enumerate()
            .filter(|&(_, score)| score > self.least_score)
            .map(|(index, score)| Candidate { index, score, compared: 0 })
            .collect();
        let mut chosen = Vec::<Candidate>::new();
        while chosen.len() < self.limit
            && let Some(next) = waiting.pop()
        {
            let (own, rivals) = (corners(next.index), &chosen[next.compared..]);
            cx.spend(64 + 16 * rivals.len())?;
            let mut overlaps =
                rivals.iter().rev().map(|rival| intersection_over_union(own, corners(rival.index)));
            let score = if self.softness > 0.0 {
                overlaps.try_fold(next.score, |score, overlap| {
                    let lowered = score * (-0.5 / self.softness * overlap * overlap).exp();
                    (lowered > self.least_score).then_some(lowered)
                })
            } else {
                (!overlaps.any(|overlap| overlap > self.most_overlap)).then_some(next.score)
            };
            match score {
                Some(score) if score == next.score => chosen.push(next),
                Some(score) => waiting.push(Candidate { score, compared: chosen.len(), ..next }),
                None => {}
            }
        }
        Ok(chosen)
    }
}

/// Each version adds inputs and outputs to the one before.
fn suppress(setup: &Setup) -> Result<Kernel> {
    let (most_overlap, outputs) = (setup.get_or("iou_threshold", 0.5f32)?, setup.node.outputs);
    let pad = setup.get_or("pad_to_max_output_size", false)?;
    kernel_with_outputs(move |args, cx| {
        let [count, edges] = dims(&args[0])?;
        ensure!(
            edges == 4 && args[1].shape() == [count],
            "expected four edges and a score for each box"
        );
        ensure!(args[2].rank() == 0, "max_output_size must be a scalar");
        let setting = |index, default| args.iter().nth(index).map_or(Ok(default), float_scalar);
        let rule = Suppression::new(
            size(&args[2])?,
            setting(3, most_overlap)?,
            setting(4, f32::MIN)?,
            setting(5, 0.0)?,
        )?;
        let (boxes, scores) = (cx.widen(&args[0])?, cx.widen(&args[1])?);
        let (boxes, scores) = (boxes.as_slice::<f32>()?.as_chunks().0, scores.as_slice::<f32>()?);
        let chosen = rule.choose(cx, scores.iter().copied(), &|index| boxes[index])?;
        let shape = [if pad { rule.limit } else { chosen.len() }];
        let mut results = Outputs::new();
        results.push(cx.collect(&shape, chosen.iter().map(|it| it.index as i32).chain(repeat(0)))?);
        if outputs == 3 {
            let scores = cx.collect(&shape, chosen.iter().map(|it| it.score).chain(repeat(0.0)))?;
            results.push(cx.cast(scores, args[1].dtype())?);
        }
        if outputs > 1 {
            results.push(Tensor::scalar(chosen.len() as i32));
        }
        Ok(results)
    })
}
