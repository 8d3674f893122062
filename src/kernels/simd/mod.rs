//! Instruction sets, chosen at run time.
#![allow(unsafe_code)]

mod convert;
mod denormals;
mod dot;
#[cfg(target_arch = "aarch64")]
mod neon;
mod portable;
mod transpose;
mod wide;
#[cfg(target_arch = "x86_64")]
mod x86;

pub use denormals::{Denormals, DenormalsGuard};
pub use dot::{Dot, DotOp, Method, Sums, Vector};
#[cfg(target_arch = "aarch64")]
use rten_simd::isa::ArmNeonIsa;
use rten_simd::isa::GenericIsa;
#[cfg(target_arch = "x86_64")]
use rten_simd::isa::{Avx2Isa, Avx512Isa};
use rten_simd::ops::{BitOps, NumOps};
use rten_simd::{Isa, SimdOp, SimdUnaryOp};
pub use wide::Wide;

use crate::error::{Result, choices, error};
use crate::tensor::{DType, Element};

/// An instruction set that this machine has. Each variant holds the proof of that.
#[derive(Clone, Copy)]
pub enum Simd {
    #[cfg(target_arch = "x86_64")]
    Avx512(Avx512Isa),
    #[cfg(target_arch = "x86_64")]
    Avx2(Avx2Isa),
    #[cfg(target_arch = "aarch64")]
    Neon(ArmNeonIsa),
    Portable,
}

impl Simd {
    /// The fastest comes first.
    pub fn available() -> Vec<Self> {
        let detected = [
            #[cfg(target_arch = "x86_64")]
            Avx512Isa::new().map(Self::Avx512),
            #[cfg(target_arch = "x86_64")]
            Avx2Isa::new().map(Self::Avx2),
            #[cfg(target_arch = "aarch64")]
            ArmNeonIsa::new().map(Self::Neon),
            Some(Self::Portable),
        ];
        detected.into_iter().flatten().collect()
    }

    /// The one that `TENSORCAST_SIMD` names, or else the fastest.
    pub fn from_environment() -> Result<Self> {
        let available = Self::available();
        let Some(name) = std::env::var_os("TENSORCAST_SIMD").filter(|name| !name.is_empty()) else {
            return Ok(available[0]);
        };
        available.iter().copied().find(|simd| name == simd.name()).ok_or_else(|| {
            let names = choices(available.iter().map(|simd| simd.name()));
            error!(InvalidArgument, "TENSORCAST_SIMD is {name:?}, but this machine has {names}")
        })
    }

    pub fn name(self) -> &'static str {
        match self {
            #[cfg(target_arch = "x86_64")]
            Self::Avx512(_) => "avx512",
            #[cfg(target_arch = "x86_64")]
            Self::Avx2(_) => "avx2",
            #[cfg(target_arch = "aarch64")]
            Self::Neon(_) => "neon",
            Self::Portable => "portable",
        }
    }

    /// `f32`s in one vector.
    #[inline]
    pub fn lanes(self) -> usize {
        match self {
            #[cfg(target_arch = "x86_64")]
            Self::Avx512(isa) => isa.f32().len(),
            #[cfg(target_arch = "x86_64")]
            Self::Avx2(isa) => isa.f32().len(),
            #[cfg(target_arch = "aarch64")]
            Self::Neon(isa) => isa.f32().len(),
            Self::Portable => GenericIsa::new().f32().len(),
        }
    }

    /// The vectors across the widest matrix tile, whose six rows take three quarters of the registers.
    #[inline]
    pub fn tile_vectors(self) -> usize {
        widest_tile(self.lanes())
    }

    /// Runs `op` compiled for this instruction set. Its `eval` must be `#[inline(always)]`.
    #[inline(always)]
    pub fn run<Op: SimdOp>(self, op: Op) -> Op::Output {
        #[cfg(target_arch = "x86_64")]
        #[target_feature(enable = "avx512f,avx512vl,avx512bw,avx512dq,f16c")]
        fn with_avx512<Op: SimdOp>(isa: Avx512Isa, op: Op) -> Op::Output {
            op.eval(isa)
        }
        #[cfg(target_arch = "x86_64")]
        #[target_feature(enable = "avx2,fma,f16c")]
        fn with_avx2<Op: SimdOp>(isa: Avx2Isa, op: Op) -> Op::Output {
            op.eval(isa)
        }
        // Inlined, this would make each caller of many tiles one function that takes long to compile.
        #[inline(never)]
        fn portably<Op: SimdOp>(op: Op) -> Op::Output {
            op.eval(GenericIsa::new())
        }
        match self {
            // SAFETY: an `Avx512Isa` exists only on a machine with these features.
            #[cfg(target_arch = "x86_64")]
            Self::Avx512(isa) => unsafe { with_avx512(isa, op) },
            // SAFETY: an `Avx2Isa` exists only on a machine with these features.
            #[cfg(target_arch = "x86_64")]
            Self::Avx2(isa) => unsafe { with_avx2(isa, op) },
            #[cfg(target_arch = "aarch64")]
            Self::Neon(isa) => op.eval(isa),
            Self::Portable => portably(op),
        }
    }

    /// Lets the compiler vectorize a plain loop over `T` for this instruction set. Only `f32` is
    /// worth the extra copies. The closure must be `#[inline(always)]`.
    #[inline(always)]
    pub fn vectorize<T: Element>(self, body: impl FnOnce()) {
        struct Plain<F>(F);
        impl<F: FnOnce()> SimdOp for Plain<F> {
            type Output = ();
            #[inline(always)]
            fn eval<I: Isa>(self, _: I) {
                self.0();
            }
        }
        if const { matches!(T::DTYPE, DType::F32) } { self.run(Plain(body)) } else { body() }
    }

    /// Applies a vector function in place.
    pub fn map(self, function: impl SimdUnaryOp<f32>, values: &mut [f32]) {
        struct Map<'a, F>(F, &'a mut [f32]);
        impl<F: SimdUnaryOp<f32>> SimdOp for Map<'_, F> {
            type Output = ();
            #[inline(always)]
            fn eval<I: Isa>(self, isa: I) {
                rten_simd::functional::simd_map(
                    isa.f32(),
                    self.1,
                    #[inline(always)]
                    |x| self.0.eval(isa, x),
                );
            }
        }
        self.run(Map(function, values));
    }
}

/// As [`Simd::tile_vectors`]. AVX-512 and NEON have 32 registers, and the others 16.
pub const fn widest_tile(lanes: usize) -> usize {
    if lanes == 16 || cfg!(target_arch = "aarch64") { 4 } else { 2 }
}

/// Asks for a cache line, which need not exist.
#[inline(always)]
pub fn prefetch<T>(at: *const T) {
    #[cfg(target_arch = "x86_64")]
    // SAFETY: every such processor has SSE, and nothing is read.
    unsafe {
        std::arch::x86_64::_mm_prefetch::<{ std::arch::x86_64::_MM_HINT_T0 }>(at.cast())
    };
    let _ = at;
}

/// Clamps a vector and keeps NaN, which the instruction sets' own `min` and `max` disagree on.
#[inline(always)]
pub fn clamp<I: Isa>(isa: I, x: I::F32, (low, high): (f32, f32)) -> I::F32 {
    let ops = isa.f32();
    let (low, high) = (ops.splat(low), ops.splat(high));
    // Only x86 has vectors this long, and it gives the second operand if either is NaN.
    if cfg!(target_arch = "x86_64") && ops.len() >= 8 {
        return ops.min(high, ops.max(low, x));
    }
    let x = ops.select(low, x, ops.lt(x, low));
    ops.select(high, x, ops.gt(x, high))
}

/// Loads the first `count` lanes and zeroes the others.
///
/// # Safety
/// `from` must be readable for `count` elements or a whole vector, whichever is less.
#[inline(always)]
pub unsafe fn load_first<I: Isa>(isa: I, from: *const f32, count: usize) -> I::F32 {
    let ops = isa.f32();
    // SAFETY: the caller's promise covers exactly the lanes that are read.
    unsafe {
        if count >= ops.len() {
            ops.load_ptr(from)
        } else {
            ops.load_ptr_mask(from, ops.first_n_mask(count))
        }
    }
}

/// Stores the first `count` lanes.
///
/// # Safety
/// `to` must be writable for `count` elements or a whole vector, whichever is less.
#[inline(always)]
pub unsafe fn store_first<I: Isa>(isa: I, x: I::F32, to: *mut f32, count: usize) {
    let ops = isa.f32();
    // SAFETY: the caller's promise covers exactly the lanes that are written.
    unsafe {
        if count >= ops.len() {
            ops.store_ptr(x, to)
        } else {
            ops.store_ptr_mask(x, to, ops.first_n_mask(count))
        }
    }
}
