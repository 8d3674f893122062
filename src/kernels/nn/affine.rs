//! Per-channel arithmetic with constants, in the form in which it folds into a product.

use super::normalize::{DEFAULT_EPSILON, channel_axis};
use crate::kernels::base::Setup;
use crate::tensor::Tensor;

/// `x * scale + shift`, with values for each channel or one for all. A chain of constant
/// arithmetic, batch normalisation included, comes to one of these.
#[derive(Clone)]
pub struct Affine {
    scale: Vec<f64>,
    shift: Vec<f64>,
}

impl Default for Affine {
    fn default() -> Self {
        Self { scale: vec![1.0], shift: vec![0.0] }
    }
}

impl Affine {
    /// What the node does to its input number `operand`, a tensor of at least `rank` dimensions
    /// with `channels` in the last. `constants` has the values of its constant inputs.
    pub fn of(
        setup: &Setup,
        operand: usize,
        constants: &[Option<&Tensor>],
        channels: usize,
        rank: usize,
    ) -> Option<Self> {
        let values = |index: usize, broadcasts: bool| {
            let tensor = (*constants.get(index)?)?;
            let along_last = tensor.shape().last() == Some(&channels) && tensor.len() == channels;
            let fits = if broadcasts {
                tensor.rank() <= rank && (along_last || tensor.len() == 1)
            } else {
                along_last && tensor.rank() == 1
            };
            Some(
                tensor
                    .as_slice::<f32>()
                    .ok()
                    .filter(|_| fits)?
                    .iter()
                    .map(|&value| f64::from(value))
                    .collect::<Vec<_>>(),
            )
        };
        let other = || values(1usize.checked_sub(operand)?, true);
        let each = |values: Vec<f64>, f: fn(f64) -> f64| values.into_iter().map(f).collect();
        let none = Self::default();
        Some(match (setup.node.op.as_str(), operand) {
            ("Add" | "AddV2", _) => Self { shift: other()?, ..none },
            ("Mul", _) => Self { scale: other()?, ..none },
            ("Sub", 0) => Self { shift: each(other()?, |value| -value), ..none },
            ("Sub", _) => Self { scale: vec![-1.0], shift: other()? },
            ("RealDiv", 0) => Self { scale: each(other()?, f64::recip), ..none },
            ("BiasAdd", 0) if channel_axis(setup).ok()? == -1 => {
                Self { shift: values(1, false)?, ..none }
            }
            ("FusedBatchNorm" | "FusedBatchNormV2" | "FusedBatchNormV3", 0)
                if channel_axis(setup).ok()? == -1
                    && !setup.get_or("is_training", true).ok()? =>
            {
                let epsilon = f64::from(setup.get_or("epsilon", DEFAULT_EPSILON).ok()?);
                let scale = values(1, false)?
                    .iter()
                    .zip(values(4, false)?)
                    .map(|(scale, variance)| scale / (variance + epsilon).sqrt())
                    .collect();
                Self { shift: each(values(3, false)?, |mean| -mean), ..none }
                    .then(&Self { scale, shift: values(2, false)? })?
            }
            _ => return None,
        })
    }

    /// This, followed by `next`. Infinities do not distribute over a sum, so they are not folded.
    pub fn then(&self, next: &Self) -> Option<Self> {
        let len = [self, next].iter().map(|step| step.scale.len().max(step.shift.len())).max()?;
        let at = |values: &[f64], index: usize| values[index % values.len()];
        let scale: Vec<_> =
            (0..len).map(|index| at(&self.scale, index) * at(&next.scale, index)).collect();
        let shift: Vec<_> = (0..len)
            .map(|index| at(&self.shift, index) * at(&next.scale, index) + at(&next.shift, index))
            .collect();
        scale
            .iter()
            .chain(&shift)
            .all(|&value| (value as f32).is_finite())
            .then_some(Self { scale, shift })
    }

    /// The scale of each channel, unless all are 1.
    pub(super) fn scale(&self, channels: usize) -> Option<Vec<f32>> {
        per_channel(&self.scale, channels, 1.0)
    }

    /// The shift of each channel, unless all are 0.
    pub(super) fn shift(&self, channels: usize) -> Option<Vec<f32>> {
        per_channel(&self.shift, channels, 0.0)
    }
}

fn per_channel(values: &[f64], channels: usize, neutral: f64) -> Option<Vec<f32>> {
    let matters = values.iter().any(|&value| value != neutral);
    matters.then(|| values.iter().cycle().take(channels).map(|&value| value as f32).collect())
}
