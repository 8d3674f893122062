//! What is done to a product's results before they leave the cache.

use crate::error::{Result, ensure};
use crate::kernels::base::Context;
use crate::kernels::math::{ADD, Activation};
use crate::kernels::simd::Simd;
use crate::tensor::{DType, Tensor};

/// `activation(product + bias + residual)`, in `f32`. The bias runs along the last axis.
#[derive(Clone, Copy, Default)]
pub struct Epilogue<'a> {
    pub bias: Option<&'a [f32]>,
    pub residual: Option<&'a Tensor>,
    pub activation: Option<Activation>,
}

impl<'a> Epilogue<'a> {
    /// Allocates a product and has `compute` fill it, under an epilogue that fits its shape.
    pub fn produce(
        self,
        cx: &Context,
        dtype: DType,
        shape: &[usize],
        compute: impl FnOnce(&mut Tensor, Epilogue<'a>) -> Result<()>,
    ) -> Result<Tensor> {
        let fits = self.bias.is_none_or(|bias| shape.last() == Some(&bias.len()));
        ensure!(fits, "the bias does not match a result of shape {shape:?}");
        let mut out = cx.allocate(dtype, shape)?;
        // Shapes are known only now, and a residual that broadcasts has to be added separately.
        let apart =
            self.residual.filter(|residual| residual.shape() != shape || residual.dtype() != dtype);
        if !out.is_empty() {
            compute(
                &mut out,
                if apart.is_some() { Self { bias: self.bias, ..Self::default() } } else { self },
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

    /// The bounds of an activation that kernels apply in registers.
    pub fn clamp(&self) -> Option<(f32, f32)> {
        match self.activation {
            Some(Activation::Clamp(low, high)) => Some((low, high)),
            _ => None,
        }
    }

    /// Finishes the results from flat index `start` on.
    pub fn apply(&self, simd: Simd, start: usize, values: &mut [f32]) {
        let add = |to: &mut [f32], from: &[f32]| {
            to.iter_mut().zip(from).for_each(|(to, from)| *to += from)
        };
        if let Some(bias) = self.bias {
            let column = start % bias.len();
            let (first, rest) = values.split_at_mut(values.len().min(bias.len() - column));
            add(first, &bias[column..]);
            rest.chunks_mut(bias.len()).for_each(|row| add(row, bias));
        }
        if let Some(residual) = self.residual {
            add(values, &residual.words()[start..]);
        }
        if let Some(activation) = self.activation {
            activation.apply(simd, values);
        }
    }
}
