//! The conversions that reduced precision needs between its ops, by vectors and on all threads.

use half::f16;
use half::slice::HalfFloatSliceExt;

use super::Context;
use crate::error::Result;
use crate::tensor::{DType, Element, Tensor};

/// A shorter tensor may be a size or an index, which a dry run has to convert too.
const MIN_LEN: usize = 64;

impl Context<'_> {
    /// Returns whether there is such a loop for these tensors.
    pub(super) fn convert_vectors(&self, from: &Tensor, to: &mut Tensor) -> Result<bool> {
        let simd = self.simd;
        macro_rules! each {
            (|$x:ident: $source:ty| -> $target:ty $body:block) => {
                self.convert_by(from, to, &|from: &[$source], to: &mut [$target]| {
                    simd.vectorize::<f32>(
                        #[inline(always)]
                        || {
                            for (to, &$x) in to.iter_mut().zip(from) {
                                *to = $body;
                            }
                        },
                    )
                })
            };
        }
        match (from.dtype(), to.dtype()) {
            _ if from.len() < MIN_LEN => Ok(false),
            (DType::F32, DType::BF16) => {
                self.convert_by(from, to, &|from, to| simd.to_bf16(from, to))
            }
            (DType::BF16, DType::F32) => {
                self.convert_by(from, to, &|from, to| simd.widen_bf16(from, to))
            }
            (DType::F32, DType::F16) => {
                self.convert_by(from, to, &|from, to: &mut [f16]| to.convert_from_f32_slice(from))
            }
            (DType::F16, DType::F32) => {
                self.convert_by(from, to, &|from: &[f16], to| from.convert_to_f32_slice(to))
            }
            (DType::I32, DType::F32) if !self.is_dry_run() => each!(|x: i32| -> f32 { x as f32 }),
            (DType::I8, DType::F32) if !self.is_dry_run() => each!(|x: i8| -> f32 { x.into() }),
            // The compiler does not vectorize `as`, which saturates and takes NaN for 0 as this does.
            (DType::F32, DType::I8) if !self.is_dry_run() => each!(|x: f32| -> i8 {
                let whole = if x.is_nan() { 0.0 } else { x.clamp(-128.0, 127.0).trunc() };
                (whole + (3 << 22) as f32).to_bits() as i8
            }),
            _ => Ok(false),
        }
    }

    fn convert_by<S: Element, T: Element>(
        &self,
        from: &Tensor,
        to: &mut Tensor,
        convert: &(dyn Fn(&[S], &mut [T]) + Sync),
    ) -> Result<bool> {
        let from = from.words();
        self.fill(to.words_mut(), MIN_LEN, 1, &|start, to| {
            convert(&from[start..][..to.len()], to)
        })?;
        Ok(true)
    }
}
