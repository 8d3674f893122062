//! The multiply-adds that a matrix tile can be made of, one for each dtype and instruction set.
//!
//! All of them work on 32-bit words. A word holds one `f32`, two 16-bit floats or four bytes, which are
//! neighbours along the depth, and each lane of a vector sums one column. So one tile serves them all.

use std::ops::Range;

use rten_simd::ops::{BitOps, Extend, IntOps, NumOps};
use rten_simd::{Isa, Simd as _, SimdOp};

use super::Simd;
use crate::tensor::DType;

pub type Vector<D> = <<D as Dot>::Isa as Isa>::F32;

/// Vectors are typed as floats, whatever their bits mean.
pub trait Dot: Copy {
    type Isa: Isa;
    /// How many multiply-adds a row of a panel takes.
    const PARTS: usize = 1;
    /// How many words of a left row go with a row of a panel.
    const LEFT_WORDS: usize = Self::PARTS;
    const SUMS: Sums = Sums::Floats;
    /// Whether tiles narrower than the widest are compiled too.
    const HAS_NARROW_TILES: bool = false;

    fn isa(self) -> Self::Isa;

    /// Repeats the left operand of one part in every lane.
    ///
    /// # Safety
    /// `words` must be readable for [`Self::LEFT_WORDS`].
    #[inline(always)]
    unsafe fn left(self, words: *const f32, part: usize) -> Vector<Self> {
        // SAFETY: the caller's promise.
        self.isa().f32().splat(unsafe { *words.add(part) })
    }

    /// Takes the right operand of one part from a vector of a panel.
    #[inline(always)]
    fn right(self, words: Vector<Self>, _part: usize) -> Vector<Self> {
        words
    }

    #[inline(always)]
    fn mul_add(self, left: Vector<Self>, right: Vector<Self>, sum: Vector<Self>) -> Vector<Self> {
        self.isa().f32().mul_add(left, right, sum)
    }

    #[inline(always)]
    fn add(self, a: Vector<Self>, b: Vector<Self>) -> Vector<Self> {
        match Self::SUMS {
            Sums::Integers => {
                self.isa().i32().add(a.reinterpret_cast(), b.reinterpret_cast()).reinterpret_cast()
            }
            _ => self.isa().f32().add(a, b),
        }
    }
}

#[derive(Clone, Copy)]
pub enum Sums {
    Floats,
    Integers,
    /// Each takes two lanes.
    Doubles,
}

/// Like [`SimdOp`], for a loop of multiply-adds. Its `eval` must be `#[inline(always)]`.
pub trait DotOp {
    fn eval<D: Dot>(self, dot: D);
}

/// How a matrix multiplication is computed, which decides how both operands are stored.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Method {
    F32,
    F64,
    /// Weights of `float16`, widened in registers. A vector's first half is one row of the matrix,
    /// and its second half the next.
    WidenedF16,
    /// Weights of `bfloat16`, widened in registers.
    WidenedBf16,
    /// Pairs of `bfloat16`, by AVX-512's `vdpbf16ps` or NEON's `bfdot`.
    Bf16,
    /// Unsigned bytes times signed ones, by VNNI's `vpdpbusd`.
    Vnni,
    /// Signed bytes, by NEON's `sdot`.
    Sdot,
    /// Signed bytes, widened to meet pairs of `i16`, as `vpmaddwd` takes them. A word's middle bytes
    /// change places, so that its even bytes are one pair and its odd bytes the next.
    WidenedI8,
}

impl Method {
    /// The methods that this machine has for a right operand of that dtype, from the fastest down.
    pub fn available(simd: Simd, dtype: DType) -> impl Iterator<Item = Self> {
        let all: &[Self] = match dtype {
            DType::F32 => &[Self::F32],
            DType::F64 => &[Self::F64],
            DType::F16 => &[Self::WidenedF16],
            DType::BF16 => &[Self::Bf16, Self::WidenedBf16],
            DType::I8 => &[Self::Vnni, Self::Sdot, Self::WidenedI8],
            _ => &[],
        };
        all.iter().copied().filter(move |method| method.is_available(simd))
    }

    #[inline]
    fn is_available(self, simd: Simd) -> bool {
        match (self, simd) {
            #[cfg(target_arch = "x86_64")]
            (Self::Bf16, Simd::Avx512(_)) => is_x86_feature_detected!("avx512bf16"),
            #[cfg(target_arch = "x86_64")]
            (Self::Vnni, Simd::Avx512(_)) => is_x86_feature_detected!("avx512vnni"),
            #[cfg(target_arch = "x86_64")]
            (Self::Vnni, Simd::Avx2(_)) => is_x86_feature_detected!("avxvnni"),
            #[cfg(target_arch = "aarch64")]
            (Self::Bf16, Simd::Neon(_)) => std::arch::is_aarch64_feature_detected!("bf16"),
            #[cfg(target_arch = "aarch64")]
            (Self::Sdot, Simd::Neon(_)) => std::arch::is_aarch64_feature_detected!("dotprod"),
            (Self::Bf16 | Self::Vnni | Self::Sdot, _) => false,
            _ => true,
        }
    }

    /// How many rows of the right matrix share a word.
    pub fn rows_per_word(self) -> usize {
        match self {
            Self::F32 | Self::F64 => 1,
            Self::WidenedF16 | Self::WidenedBf16 | Self::Bf16 => 2,
            Self::Vnni | Self::Sdot | Self::WidenedI8 => 4,
        }
    }

    /// The rows of a panel for so many of the matrix.
    #[inline]
    pub fn steps(self, depth: usize) -> usize {
        (depth + self.rows_per_word() - 1) >> self.rows_per_word().trailing_zeros()
    }

    /// As [`Dot::LEFT_WORDS`].
    pub fn left_words(self) -> usize {
        match self {
            Self::F32 | Self::Bf16 | Self::Vnni | Self::Sdot => 1,
            Self::F64 | Self::WidenedF16 | Self::WidenedBf16 | Self::WidenedI8 => 2,
        }
    }

    pub fn is_integer(self) -> bool {
        self.rows_per_word() == 4
    }

    /// As [`Dot::HAS_NARROW_TILES`].
    pub fn has_narrow_tiles(self, lanes: usize) -> bool {
        self == Self::F32 || (matches!(self, Self::Bf16 | Self::Vnni) && lanes == 16)
    }

    /// The values of a quantized left operand.
    pub fn levels(self) -> Range<i32> {
        if self == Self::Vnni { 0..256 } else { -128..128 }
    }

    /// Runs `op` compiled for this method, which must be [available](Self::available).
    #[inline(always)]
    pub fn run(self, simd: Simd, op: impl DotOp) {
        macro_rules! everywhere {
            ($dot:ident) => {{
                struct With<Op>(Op);
                impl<Op: DotOp> SimdOp for With<Op> {
                    type Output = ();
                    #[inline(always)]
                    fn eval<I: Isa>(self, isa: I) {
                        self.0.eval($dot(isa))
                    }
                }
                simd.run(With(op))
            }};
        }
        assert!(self.is_available(simd));
        match (self, simd) {
            (Self::F32, _) => everywhere!(Floats),
            (Self::WidenedF16, _) => everywhere!(WidenedF16),
            (Self::WidenedBf16, _) => everywhere!(WidenedBf16),
            // SAFETY: the method is available, as asserted above.
            #[cfg(target_arch = "x86_64")]
            (_, Simd::Avx512(isa)) => unsafe { super::x86::with_avx512(self, isa, op) },
            // SAFETY: the same.
            #[cfg(target_arch = "x86_64")]
            (_, Simd::Avx2(isa)) => unsafe { super::x86::with_avx2(self, isa, op) },
            // SAFETY: the same.
            #[cfg(target_arch = "aarch64")]
            (_, Simd::Neon(isa)) => unsafe { super::neon::run(self, isa, op) },
            (_, Simd::Portable) => super::portable::run(self, op),
        }
    }
}

#[derive(Clone, Copy)]
struct Floats<I>(I);

impl<I: Isa> Dot for Floats<I> {
    type Isa = I;
    const HAS_NARROW_TILES: bool = true;

    #[inline(always)]
    fn isa(self) -> I {
        self.0
    }
}

#[derive(Clone, Copy)]
struct WidenedF16<I>(I);

impl<I: Isa> Dot for WidenedF16<I> {
    type Isa = I;
    const PARTS: usize = 2;

    #[inline(always)]
    fn isa(self) -> I {
        self.0
    }

    #[inline(always)]
    fn right(self, words: I::F32, part: usize) -> I::F32 {
        let (ops, halves) = (self.0.f16(), words.reinterpret_cast());
        if part == 0 { ops.extend_low(halves) } else { ops.extend_high(halves) }
    }
}

#[derive(Clone, Copy)]
struct WidenedBf16<I>(I);

impl<I: Isa> Dot for WidenedBf16<I> {
    type Isa = I;
    const PARTS: usize = 2;

    #[inline(always)]
    fn isa(self) -> I {
        self.0
    }

    #[inline(always)]
    fn right(self, words: I::F32, part: usize) -> I::F32 {
        let (ops, words) = (self.0.i32(), words.reinterpret_cast());
        let bits =
            if part == 0 { ops.shift_left::<16>(words) } else { ops.and(words, ops.splat(-65536)) };
        bits.reinterpret_cast()
    }
}

/// The even or the odd bytes of each word, as a pair of `i16`.
#[inline(always)]
pub(super) fn widen_bytes<I: Isa>(isa: I, words: I::F32, part: usize) -> I::F32 {
    let (ops, pairs) = (isa.i16(), words.reinterpret_cast());
    ops.shift_right::<8>(if part == 0 { ops.shift_left::<8>(pairs) } else { pairs })
        .reinterpret_cast()
}
