//! `CombinedNonMaxSuppression`: suppression within each class, for a batch of images.

use super::suppress::Suppression;
use crate::error::{Error, Result, ensure};
use crate::graph::RowRule;
use crate::kernels::base::{Kernel, Registry, Setup, dims, kernel_with_outputs, size};
use crate::kernels::nn::float_scalar;
use crate::tensor::DType;

pub fn register(ops: &mut Registry) {
    ops.add("CombinedNonMaxSuppression", 6, combined)
        .outputs(&["nmsed_boxes", "nmsed_scores", "nmsed_classes", "valid_detections"])
        .keeps_rows_apart(RowRule::batch_of(2));
}

fn combined(setup: &Setup) -> Result<Kernel> {
    let (pad_per_class, clip) =
        (setup.get_or("pad_per_class", false)?, setup.get_or("clip_boxes", true)?);
    kernel_with_outputs(move |args, cx| {
        let ([batch, count, classes], shape @ [_, _, variants, _]) =
            (dims(&args[1])?, dims(&args[0])?);
        ensure!(
            shape == [batch, count, 1, 4] || shape == [batch, count, classes, 4],
            "boxes of shape {shape:?} do not fit scores of shape {:?}",
            args[1].shape()
        );
        let (per_class, total) = (size(&args[2])?, size(&args[3])?);
        ensure!(per_class > 0 && total > 0, "the limits on boxes must be positive");
        let rule =
            Suppression::new(per_class, float_scalar(&args[4])?, float_scalar(&args[5])?, 0.0)?;
        let room = if pad_per_class { total.min(per_class.saturating_mul(classes)) } else { total };
        let (boxes, scores) =
            (args[0].as_slice::<f32>()?.as_chunks().0, args[1].as_slice::<f32>()?);

        let zeros = |shape: &[usize]| {
            let mut zeros = cx.allocate(DType::F32, shape)?;
            zeros.words_mut().fill(0.0f32);
            Ok::<_, Error>(zeros)
        };
        let mut best_boxes = zeros(&[batch, room, 4])?;
        let (mut best_scores, mut best_classes) = (zeros(&[batch, room])?, zeros(&[batch, room])?);
        let mut found = cx.allocate(DType::I32, &[batch])?;
        let most = classes * per_class.min(count);
        let _scratch = cx.reserve(2 * most * size_of::<(f32, usize, usize)>())?;
        for (image, found) in found.words_mut::<i32>().iter_mut().enumerate() {
            let corners =
                |index, class| boxes[(image * count + index) * variants + class % variants];
            let mut kept = Vec::new();
            for class in 0..classes.min(most) {
                let scores =
                    (0..count).map(|index| scores[(image * count + index) * classes + class]);
                let chosen = rule.choose(cx, scores, &|index| corners(index, class))?;
                kept.extend(chosen.iter().map(|chosen| (chosen.score, chosen.index, class)));
            }
            kept.sort_by(|a, b| b.0.total_cmp(&a.0));
            kept.truncate(room);
            *found = kept.len() as i32;
            for ((score, index, class), at) in kept.into_iter().zip(image * room..) {
                best_boxes.words_mut::<f32>().as_chunks_mut().0[at] = corners(index, class)
                    .map(|edge| if clip { edge.clamp(0.0, 1.0) } else { edge });
                best_scores.words_mut()[at] = score;
                best_classes.words_mut()[at] = class as f32;
            }
        }
        Ok([best_boxes, best_scores, best_classes, found].into_iter().collect())
    })
}
