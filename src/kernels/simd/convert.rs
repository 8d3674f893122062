//! Conversions between `f32` and the 16-bit floats, a vector at a time.

use rten_simd::ops::{BitOps, Extend, NarrowSaturate};
use rten_simd::{Isa, Simd as _, SimdOp};

use super::{Simd, load_first, store_first};

/// Rounds to the nearest `bfloat16`, with ties to even. The result is in the upper half.
#[inline(always)]
fn round_to_bf16(x: f32) -> u32 {
    let bits = x.to_bits();
    let rounded = bits.wrapping_add(0x7fff + (bits >> 16 & 1));
    (if x.is_nan() { bits | 0x40_0000 } else { rounded }) & 0xffff_0000
}

impl Simd {
    /// The slices have the same length, here and below.
    pub fn to_bf16(self, from: &[f32], to: &mut [u16]) {
        self.vectorize::<f32>(
            #[inline(always)]
            || {
                for (to, &from) in to.iter_mut().zip(from) {
                    *to = (round_to_bf16(from) >> 16) as u16;
                }
            },
        );
    }

    /// Like [`Self::to_bf16`], for a dot product, which may take denormals for zero.
    pub fn to_flushed_bf16(self, from: &[f32], to: &mut [u16]) {
        #[cfg(target_arch = "x86_64")]
        if matches!(self, Self::Avx512(_)) && is_x86_feature_detected!("avx512bf16") {
            // SAFETY: the features have been detected.
            return unsafe { super::x86::to_bf16(from, to) };
        }
        self.to_bf16(from, to)
    }

    pub fn widen_bf16(self, from: &[u16], to: &mut [f32]) {
        self.vectorize::<f32>(
            #[inline(always)]
            || {
                for (to, &from) in to.iter_mut().zip(from) {
                    *to = f32::from_bits(u32::from(from) << 16);
                }
            },
        );
    }

    /// Gives each value that of the nearest `bfloat16`.
    pub fn round_to_bf16(self, values: &mut [f32]) {
        self.vectorize::<f32>(
            #[inline(always)]
            || {
                for value in values {
                    *value = f32::from_bits(round_to_bf16(*value));
                }
            },
        );
    }

    /// Gives each value that of the nearest `float16`.
    pub fn round_to_f16(self, values: &mut [f32]) {
        self.run(RoundToF16(values))
    }
}

struct RoundToF16<'a>(&'a mut [f32]);

impl SimdOp for RoundToF16<'_> {
    type Output = ();

    #[inline(always)]
    fn eval<I: Isa>(self, isa: I) {
        let lanes = isa.f32().len();
        macro_rules! round {
            ($vector:expr, $count:expr) => {
                // SAFETY: only the slice's own lanes are touched.
                unsafe {
                    let x = load_first(isa, $vector.as_ptr(), $count);
                    let halves = isa.f32().narrow_saturate(x, x);
                    let rounded = isa.f16().extend_low(halves.same_cast());
                    store_first(isa, rounded, $vector.as_mut_ptr(), $count);
                }
            };
        }
        let mut vectors = self.0.chunks_exact_mut(lanes);
        for vector in &mut vectors {
            round!(vector, lanes);
        }
        let rest = vectors.into_remainder();
        if !rest.is_empty() {
            round!(rest, rest.len());
        }
    }
}

#[cfg(test)]
mod tests {
    use half::{bf16, f16};

    use super::*;

    #[test]
    fn every_instruction_set_rounds_as_the_formats_define() {
        let mut rng = fastrand::Rng::with_seed(3);
        let edges = [0.0, -0.0, 65504.0, 65519.9, 65520.0, 3e-8, 6e-8, f32::MAX, f32::INFINITY];
        // Short mantissas make ties.
        let random =
            (0..3000).map(|at| f32::from_bits(rng.u32(..) & [!0, !0xfff, !0x7fff][at % 3]));
        let values = Vec::from_iter(random.chain(edges).filter(|x| !x.is_subnormal()));
        let bits = |x: f32| if x.is_nan() { u32::MAX } else { x.to_bits() };
        for simd in Simd::available() {
            let (mut halves, mut brains, mut widened) =
                (values.clone(), values.clone(), values.clone());
            simd.round_to_f16(&mut halves);
            simd.round_to_bf16(&mut brains);
            let mut narrow = vec![0; values.len()];
            simd.to_flushed_bf16(&values, &mut narrow);
            simd.widen_bf16(&narrow, &mut widened);
            for (at, &x) in values.iter().enumerate() {
                let (half, brain) = (f16::from_f32(x).to_f32(), bf16::from_f32(x).to_f32());
                assert_eq!(
                    [halves[at], brains[at], widened[at]].map(bits),
                    [half, brain, brain].map(bits),
                    "{x:e} with {}",
                    simd.name()
                );
            }
        }
    }
}
