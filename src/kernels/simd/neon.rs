//! The multiply-adds that only NEON has. Stable Rust has no intrinsics for its dot products.

use std::arch::aarch64::*;
use std::arch::asm;

use bytemuck::cast;
use rten_simd::isa::ArmNeonIsa;

use super::dot::{Dot, DotOp, Method, Sums, widen_bytes};

/// Defines a [`Dot`] of one instruction, and the one function that makes a value of it.
macro_rules! dot {
    ($name:ident, $run:ident, $step:ident, $feature:literal, $instruction:literal, $sums:expr) => {
        #[derive(Clone, Copy)]
        struct $name(ArmNeonIsa);

        #[target_feature(enable = $feature)]
        fn $run(isa: ArmNeonIsa, op: impl DotOp) {
            op.eval($name(isa))
        }

        #[inline]
        #[target_feature(enable = $feature)]
        fn $step(a: float32x4_t, b: float32x4_t, mut sum: float32x4_t) -> float32x4_t {
            // SAFETY: the instruction touches only these registers.
            unsafe {
                asm!(
                    $instruction,
                    inout(vreg) sum,
                    in(vreg) a,
                    in(vreg) b,
                    options(pure, nomem, nostack, preserves_flags)
                )
            };
            sum
        }

        impl Dot for $name {
            type Isa = ArmNeonIsa;
            const SUMS: Sums = $sums;

            #[inline(always)]
            fn isa(self) -> ArmNeonIsa {
                self.0
            }

            #[inline(always)]
            fn mul_add(self, a: float32x4_t, b: float32x4_t, sum: float32x4_t) -> float32x4_t {
                // SAFETY: a value of this type exists only within a function that has the feature.
                unsafe { $step(a, b, sum) }
            }
        }
    };
}

dot!(Bf16, with_bf16, bfdot, "bf16", "bfdot {0:v}.4s, {1:v}.8h, {2:v}.8h", Sums::Floats);
dot!(Sdot, with_sdot, sdot, "dotprod", "sdot {0:v}.4s, {1:v}.16b, {2:v}.16b", Sums::Integers);

#[derive(Clone, Copy)]
struct WidenedI8(ArmNeonIsa);

impl Dot for WidenedI8 {
    type Isa = ArmNeonIsa;
    const PARTS: usize = 2;
    const SUMS: Sums = Sums::Integers;

    #[inline(always)]
    fn isa(self) -> ArmNeonIsa {
        self.0
    }

    #[inline(always)]
    fn right(self, words: float32x4_t, part: usize) -> float32x4_t {
        widen_bytes(self.0, words, part)
    }

    #[inline(always)]
    fn mul_add(self, a: float32x4_t, b: float32x4_t, sum: float32x4_t) -> float32x4_t {
        // SAFETY: `self` is the proof of NEON. A product of two bytes fits in an `i16`.
        cast(unsafe { vpadalq_s16(cast(sum), vmulq_s16(cast(a), cast(b))) })
    }
}

#[derive(Clone, Copy)]
struct F64(ArmNeonIsa);

impl Dot for F64 {
    type Isa = ArmNeonIsa;
    const LEFT_WORDS: usize = 2;
    const SUMS: Sums = Sums::Doubles;

    #[inline(always)]
    fn isa(self) -> ArmNeonIsa {
        self.0
    }

    #[inline(always)]
    unsafe fn left(self, words: *const f32, _: usize) -> float32x4_t {
        // SAFETY: the caller's promise, and `self` is the proof of NEON.
        cast(unsafe { vdupq_n_f64(words.cast::<f64>().read_unaligned()) })
    }

    #[inline(always)]
    fn mul_add(self, a: float32x4_t, b: float32x4_t, sum: float32x4_t) -> float32x4_t {
        // SAFETY: `self` is the proof of NEON.
        cast(unsafe { vfmaq_f64(cast(sum), cast(a), cast(b)) })
    }

    #[inline(always)]
    fn add(self, a: float32x4_t, b: float32x4_t) -> float32x4_t {
        // SAFETY: `self` is the proof of NEON.
        cast(unsafe { vaddq_f64(cast(a), cast(b)) })
    }
}

/// # Safety
/// The method must be available.
#[inline(always)]
pub unsafe fn run(method: Method, isa: ArmNeonIsa, op: impl DotOp) {
    match method {
        // SAFETY: the caller's promise.
        Method::Bf16 => unsafe { with_bf16(isa, op) },
        // SAFETY: the caller's promise.
        Method::Sdot => unsafe { with_sdot(isa, op) },
        Method::F64 => op.eval(F64(isa)),
        _ => op.eval(WidenedI8(isa)),
    }
}
