//! Per-channel arithmetic with constants, in the form that the epilogue of a matrix multiplication
//! applies.

use super::normalize::{DEFAULT_EPSILON, channel_axis};
use crate::error::Result;
use crate::kernels::base::Setup;
use crate::tensor::Tensor;

/// This many rows hold a bias, a batch normalisation and one more scaling.
const MAX_ROWS: usize = 7;

/// A chain of additions and multiplications by constants.
///
/// The steps stay apart, and out of the weights. Combining any would round differently, which
/// `floor` or a comparison turns into another answer, and could overflow.
#[derive(Clone, Default)]
pub struct Affine {
    /// Alternating terms and factors, each with a value for every channel or one for all.
    rows: Vec<Vec<f32>>,
}

impl Affine {
    /// This chain, followed by what the node does to its input number `operand`: a tensor of at
    /// least `rank` dimensions with `channels` in the last. `constants` has its constant inputs.
    pub fn then(
        &self,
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
            tensor.as_slice::<f32>().ok().filter(|_| fits).map(<[f32]>::to_vec)
        };
        let other = || values(1usize.checked_sub(operand)?, true);
        let negated = |values: Vec<f32>| values.into_iter().map(|value| -value).collect();
        let chain = self.clone();
        let chain = match (setup.node.op.as_str(), operand) {
            ("Add" | "AddV2", _) => chain.plus(other()?),
            ("Mul", _) => chain.times(other()?),
            ("Sub", 0) => chain.plus(negated(other()?)),
            ("Sub", _) => chain.times(vec![-1.0]).plus(other()?),
            ("BiasAdd", 0) if channel_axis(setup).ok()? == -1 => chain.plus(values(1, false)?),
            ("FusedBatchNorm" | "FusedBatchNormV2" | "FusedBatchNormV3", 0)
                if channel_axis(setup).ok()? == -1
                    && !setup.get_or("is_training", true).ok()? =>
            {
                let epsilon = setup.get_or("epsilon", DEFAULT_EPSILON).ok()?;
                let factors = std::iter::zip(values(1, false)?, values(4, false)?)
                    .map(|(scale, variance)| scale / (variance + epsilon).sqrt());
                let centred = chain.plus(negated(values(3, false)?));
                centred.times(factors.collect()).plus(values(2, false)?)
            }
            _ => return None,
        };
        (chain.rows.len() <= MAX_ROWS).then_some(chain)
    }

    fn plus(mut self, terms: Vec<f32>) -> Self {
        if self.rows.len() % 2 == 1 {
            self.rows.push(vec![1.0]);
        }
        self.rows.push(terms);
        self
    }

    fn times(mut self, factors: Vec<f32>) -> Self {
        if self.rows.len().is_multiple_of(2) {
            // Adding a negative zero changes nothing, not even a zero's sign.
            self.rows.push(vec![-0.0]);
        }
        self.rows.push(factors);
        self
    }

    /// The matrix of its [`ChannelTerms`](crate::kernels::linalg::ChannelTerms).
    pub(super) fn into_matrix(mut self, channels: usize) -> Result<Tensor> {
        if !self.rows.is_empty() && self.rows.len().is_multiple_of(2) {
            self = self.plus(vec![-0.0]);
        }
        let values = self.rows.iter().flat_map(|row| row.iter().cycle().take(channels).copied());
        Tensor::from_vec([self.rows.len(), channels], values.collect())
    }
}
