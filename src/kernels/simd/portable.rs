//! The multiply-adds of doubles and of bytes, for a processor with no known instruction set.

use bytemuck::{Pod, cast};
use rten_simd::isa::GenericIsa;
use rten_simd::ops::BitOps;
use rten_simd::{Isa, Simd as _};

use super::dot::{Dot, DotOp, Method, Sums, widen_bytes};

type Words = <GenericIsa as Isa>::F32;

#[inline(always)]
fn lanes<T: Pod>(words: Words) -> T {
    cast(words.to_array())
}

#[inline(always)]
fn words<T: Pod>(lanes: T) -> Words {
    GenericIsa::new().f32().load(&cast::<T, [f32; 4]>(lanes))
}

#[derive(Clone, Copy)]
struct WidenedI8;

impl Dot for WidenedI8 {
    type Isa = GenericIsa;
    const PARTS: usize = 2;
    const SUMS: Sums = Sums::Integers;

    #[inline(always)]
    fn isa(self) -> GenericIsa {
        GenericIsa::new()
    }

    #[inline(always)]
    fn right(self, words: Words, part: usize) -> Words {
        widen_bytes(self.isa(), words, part)
    }

    // Every tile would have dozens of copies, which take longer to compile than they are worth.
    #[inline(never)]
    fn mul_add(self, a: Words, b: Words, sum: Words) -> Words {
        let (a, b, mut sums): ([i16; 8], [i16; 8], [i32; 4]) = (lanes(a), lanes(b), lanes(sum));
        for at in 0..8 {
            sums[at / 2] = sums[at / 2].wrapping_add(i32::from(a[at]) * i32::from(b[at]));
        }
        words(sums)
    }
}

#[derive(Clone, Copy)]
struct F64;

impl Dot for F64 {
    type Isa = GenericIsa;
    const LEFT_WORDS: usize = 2;
    const SUMS: Sums = Sums::Doubles;

    #[inline(always)]
    fn isa(self) -> GenericIsa {
        GenericIsa::new()
    }

    #[inline(always)]
    unsafe fn left(self, from: *const f32, _: usize) -> Words {
        // SAFETY: the caller's promise.
        words([unsafe { from.cast::<f64>().read_unaligned() }; 2])
    }

    #[inline]
    fn mul_add(self, a: Words, b: Words, sum: Words) -> Words {
        let (a, b): ([f64; 2], [f64; 2]) = (lanes(a), lanes(b));
        self.add(words([a[0] * b[0], a[1] * b[1]]), sum)
    }

    #[inline]
    fn add(self, a: Words, b: Words) -> Words {
        let (a, b): ([f64; 2], [f64; 2]) = (lanes(a), lanes(b));
        words([a[0] + b[0], a[1] + b[1]])
    }
}

#[inline(never)]
pub fn run(method: Method, op: impl DotOp) {
    if method == Method::F64 { op.eval(F64) } else { op.eval(WidenedI8) }
}
