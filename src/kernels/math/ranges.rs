//! The ranges that the quantizing ops take: one for a tensor, or one for each index along an axis.

use num_traits::Float;

use crate::error::{Result, ensure};
use crate::kernels::base::{Context, Setup, around_axis, resolve_axis};
use crate::tensor::{Element, Tensor};

/// The attribute `axis`, for which -1 means the whole tensor.
pub fn range_axis(setup: &Setup) -> Result<Option<i64>> {
    let axis: i64 = setup.get_or("axis", -1)?;
    ensure!(axis >= -1, "axis is {axis}, but must be at least -1");
    Ok((axis >= 0).then_some(axis))
}

/// How a tensor's elements divide among its ranges.
#[derive(Clone, Copy)]
pub struct Channels {
    pub axis: Option<usize>,
    pub count: usize,
    /// How many consecutive elements share a range.
    run: usize,
}

impl Channels {
    pub fn of(x: &Tensor, axis: Option<i64>) -> Result<Self> {
        let axis = axis.map(|axis| resolve_axis(axis, x.rank())).transpose()?;
        let (_, count, run) = axis.map_or((1, 1, x.len()), |axis| around_axis(x.shape(), axis));
        Ok(Self { axis, count, run })
    }

    /// Checks that there is a lower and an upper bound for each range.
    pub fn check(self, min: &Tensor, max: &Tensor) -> Result<()> {
        let fits = |x: &Tensor| x.len() == self.count && (self.axis.is_none() || x.rank() == 1);
        ensure!(
            fits(min) && fits(max),
            "expected {} of each bound, got {} and {}",
            self.count,
            min.summary(),
            max.summary()
        );
        Ok(())
    }

    /// Computes each element of a new tensor from that of `x` and from its range's entry in `ranges`.
    pub fn map<A: Element + Copy, B: Element, R: Sync>(
        self,
        cx: &Context,
        x: &Tensor,
        ranges: &[R],
        f: impl Fn(&R, A) -> B + Sync,
    ) -> Result<Tensor> {
        let (from, mut y) = (x.as_slice::<A>()?, cx.allocate(B::DTYPE, x.shape())?);
        cx.fill(y.words_mut::<B>(), 1, 6, &|mut at, mut out| {
            let (mut channel, mut len) = (at / self.run % self.count, self.run - at % self.run);
            while let Some(run) =
                out.split_off_mut(..len.min(out.len())).filter(|it| !it.is_empty())
            {
                let range = &ranges[channel];
                run.iter_mut().zip(&from[at..]).for_each(|(to, &x)| *to = f(range, x));
                channel = if channel + 1 == self.count { 0 } else { channel + 1 };
                (at, len) = (at + len, self.run);
            }
        })?;
        Ok(y)
    }
}

/// Keeps NaN, and does not panic on bounds that are out of order.
#[inline(always)]
pub fn clamp<T: Float>(x: T, low: T, high: T) -> T {
    let x = if x > high { high } else { x };
    if x < low { low } else { x }
}

/// Needs no library call, and so vectorizes on any instruction set.
#[inline(always)]
pub fn round_to_even<T: Float>(x: T) -> T {
    let whole = T::epsilon().recip();
    if x.abs() < whole { (x.abs() + whole - whole).copysign(x) } else { x }
}
