//! What is done to the results of a matrix multiplication or convolution before they leave the
//! cache.

use super::ChannelTerms;
use crate::error::{Result, ensure};
use crate::kernels::base::Context;
use crate::kernels::math::{ADD, Activation};
use crate::kernels::simd::Simd;
use crate::tensor::{DType, Tensor};

/// `activation(terms(result) + residual)`, in `f32`. The channels are the last axis.
#[derive(Clone, Copy, Default)]
pub struct Epilogue<'a> {
    pub terms: ChannelTerms<'a>,
    pub residual: Option<&'a Tensor>,
    pub activation: Option<Activation>,
}

impl<'a> Epilogue<'a> {
    /// Allocates a result and has `compute` fill it, under an epilogue that fits its shape.
    pub fn produce(
        self,
        cx: &Context,
        dtype: DType,
        shape: &[usize],
        compute: impl FnOnce(&mut Tensor, Epilogue<'a>) -> Result<()>,
    ) -> Result<Tensor> {
        let fits = self.terms.fits(shape.last().copied().unwrap_or(1));
        ensure!(fits, "the bias does not match a result of shape {shape:?}");
        let mut out = cx.allocate(dtype, shape)?;
        // Shapes are known only now, and a residual that broadcasts has to be added separately.
        let apart =
            self.residual.filter(|residual| residual.shape() != shape || residual.dtype() != dtype);
        if !out.is_empty() {
            compute(
                &mut out,
                if apart.is_some() { Self { terms: self.terms, ..Self::default() } } else { self },
            )?;
        }
        let Some(residual) = apart else {
            return Ok(out);
        };
        let sum = ADD.apply(cx, &out, residual)?;
        cx.release(out);
        match self.activation {
            Some(activation) => activation.apply_to(cx, sum),
            None => Ok(sum),
        }
    }

    /// Returns the rest of the epilogue, for a kernel that has applied the terms itself.
    pub fn after_terms(self) -> Self {
        Self { terms: ChannelTerms::default(), ..self }
    }

    /// The bounds of an activation that kernels apply in registers.
    pub fn clamp(&self) -> Option<(f32, f32)> {
        match self.activation {
            Some(Activation::Clamp(low, high)) => Some((low, high)),
            _ => None,
        }
    }

    /// Finishes the results from flat index `start` on.
    pub fn apply(&self, simd: Simd, start: usize, values: &mut [f32]) {
        simd.vectorize::<f32>(
            #[inline(always)]
            || {
                self.terms.apply(start, values);
                let residual = self.residual.map_or(&[][..], |it| &it.words::<f32>()[start..]);
                values.iter_mut().zip(residual).for_each(|(value, term)| *value += term);
            },
        );
        if let Some(activation) = self.activation {
            activation.apply(simd, values);
        }
    }
}
