//! The multiply-adds that only x86 has.

use std::arch::x86_64::*;

use bytemuck::cast;
use rten_simd::isa::{Avx2Isa, Avx512Isa};

use super::dot::{Dot, DotOp, Method, Sums, Vector, widen_bytes};

/// Defines a [`Dot`], and the one function that makes a value of it, which has its features.
macro_rules! dot {
    ($name:ident, $run:ident, $isa:ty, $features:literal, |$a:ident, $b:ident, $sum:ident| $mul_add:expr, { $($items:tt)* }) => {
        #[derive(Clone, Copy)]
        struct $name($isa);

        #[target_feature(enable = $features)]
        fn $run(isa: $isa, op: impl DotOp) {
            op.eval($name(isa))
        }

        impl Dot for $name {
            type Isa = $isa;

            #[inline(always)]
            fn isa(self) -> $isa {
                self.0
            }

            #[inline(always)]
            fn mul_add(self, a: Vector<Self>, b: Vector<Self>, sum: Vector<Self>) -> Vector<Self> {
                let ($a, $b, $sum) = (cast(a.0), cast(b.0), cast(sum.0));
                let mut result = sum;
                // SAFETY: a value of this type exists only within a function that has the features.
                result.0 = cast(unsafe { $mul_add });
                result
            }

            $($items)*
        }
    };
}

macro_rules! doubles {
    ($splat:ident, $add:ident) => {
        const LEFT_WORDS: usize = 2;
        const SUMS: Sums = Sums::Doubles;

        #[inline(always)]
        unsafe fn left(self, words: *const f32, _: usize) -> Vector<Self> {
            let mut result = rten_simd::ops::BitOps::zero(rten_simd::Isa::f32(self.0));
            // SAFETY: the caller's promise, and `self` is the proof of the instruction set.
            result.0 = cast(unsafe { $splat(words.cast::<f64>().read_unaligned()) });
            result
        }

        #[inline(always)]
        fn add(self, mut a: Vector<Self>, b: Vector<Self>) -> Vector<Self> {
            // SAFETY: `self` is the proof of the instruction set.
            a.0 = cast(unsafe { $add(cast(a.0), cast(b.0)) });
            a
        }
    };
}

macro_rules! widened_bytes {
    () => {
        const PARTS: usize = 2;
        const SUMS: Sums = Sums::Integers;

        #[inline(always)]
        fn right(self, words: Vector<Self>, part: usize) -> Vector<Self> {
            widen_bytes(self.0, words, part)
        }
    };
}

dot!(
    Bf16x16,
    bf16_x16,
    Avx512Isa,
    "avx512f,avx512vl,avx512bw,avx512dq,avx512bf16",
    |a, b, sum| _mm512_dpbf16_ps(sum, a, b),
    {
        const HAS_NARROW_TILES: bool = true;
    }
);
dot!(
    VnniX16,
    vnni_x16,
    Avx512Isa,
    "avx512f,avx512vl,avx512bw,avx512dq,avx512vnni",
    |a, b, sum| _mm512_dpbusd_epi32(sum, a, b),
    {
        const SUMS: Sums = Sums::Integers;
        const HAS_NARROW_TILES: bool = true;
    }
);
dot!(
    WidenedI8x16,
    widened_i8_x16,
    Avx512Isa,
    "avx512f,avx512vl,avx512bw,avx512dq",
    |a, b, sum| _mm512_add_epi32(sum, _mm512_madd_epi16(a, b)),
    {
        widened_bytes!();
    }
);
dot!(
    F64x8,
    f64_x8,
    Avx512Isa,
    "avx512f,avx512vl,avx512bw,avx512dq",
    |a, b, sum| _mm512_fmadd_pd(a, b, sum),
    {
        doubles!(_mm512_set1_pd, _mm512_add_pd);
    }
);
dot!(
    VnniX8,
    vnni_x8,
    Avx2Isa,
    "avx2,fma,avxvnni",
    |a, b, sum| _mm256_dpbusd_avx_epi32(sum, a, b),
    {
        const SUMS: Sums = Sums::Integers;
    }
);
dot!(
    WidenedI8x8,
    widened_i8_x8,
    Avx2Isa,
    "avx2,fma",
    |a, b, sum| _mm256_add_epi32(sum, _mm256_madd_epi16(a, b)),
    {
        widened_bytes!();
    }
);
dot!(F64x4, f64_x4, Avx2Isa, "avx2,fma", |a, b, sum| _mm256_fmadd_pd(a, b, sum), {
    doubles!(_mm256_set1_pd, _mm256_add_pd);
});

/// # Safety
/// The method must be available.
#[inline(always)]
pub unsafe fn with_avx512(method: Method, isa: Avx512Isa, op: impl DotOp) {
    // SAFETY: the caller's promise covers the features beyond those that `isa` proves.
    unsafe {
        match method {
            Method::Bf16 => bf16_x16(isa, op),
            Method::Vnni => vnni_x16(isa, op),
            Method::F64 => f64_x8(isa, op),
            _ => widened_i8_x16(isa, op),
        }
    }
}

/// # Safety
/// The method must be available.
#[inline(always)]
pub unsafe fn with_avx2(method: Method, isa: Avx2Isa, op: impl DotOp) {
    // SAFETY: the caller's promise covers the features beyond those that `isa` proves.
    unsafe {
        match method {
            Method::Vnni => vnni_x8(isa, op),
            Method::F64 => f64_x4(isa, op),
            _ => widened_i8_x8(isa, op),
        }
    }
}

/// Rounds to the nearest `bfloat16`, and flushes denormals. The slices have the same length.
#[target_feature(enable = "avx512f,avx512vl,avx512bw,avx512bf16")]
pub fn to_bf16(from: &[f32], to: &mut [u16]) {
    let whole = from.len() / 32 * 32;
    for (from, to) in from.as_chunks::<32>().0.iter().zip(to.as_chunks_mut::<32>().0) {
        let [low, high]: [__m512; 2] = cast(*from);
        *to = cast(_mm512_cvtne2ps_pbh(high, low));
    }
    for (from, to) in from[whole..].chunks(16).zip(to[whole..from.len()].chunks_mut(16)) {
        let mask = u16::MAX >> (16 - from.len());
        // SAFETY: the mask covers only the elements that both slices have.
        unsafe {
            let halves = _mm512_cvtneps_pbh(_mm512_maskz_loadu_ps(mask, from.as_ptr()));
            _mm256_mask_storeu_epi16(to.as_mut_ptr().cast(), mask, cast(halves));
        }
    }
}
