//! Ops that go along one axis in order: running totals and arg-extrema.

use std::cmp::Ordering;

use crate::error::{Result, ensure};
use crate::graph::{RowRule, SizeInputs};
use crate::kernels::base::{
    COMPLEX, Context, Kernel, Number, Registry, Setup, around_axis, kernel, resolve_axis, with_wide,
};
use crate::kernels::simd::Simd;
use crate::tensor::{DType, Shape, Tensor};

pub fn register(ops: &mut Registry) {
    ops.add("Cumsum", 2, |setup| cumulative(setup, Total::Sum))
        .keeps_rows_apart(RowRule::AlongAxes { input: 1 })
        .takes_sizes(SizeInputs::At(1));
    ops.add("Cumprod", 2, |setup| cumulative(setup, Total::Product))
        .keeps_rows_apart(RowRule::AlongAxes { input: 1 })
        .takes_sizes(SizeInputs::At(1));
    ops.add("CumulativeLogsumexp", 2, |setup| cumulative(setup, Total::LogSumExp))
        .keeps_rows_apart(RowRule::AlongAxes { input: 1 })
        .takes_sizes(SizeInputs::At(1));
    ops.add("ArgMax", 2, |setup| arg_extreme(setup, Ordering::Greater))
        .keeps_rows_apart(RowRule::Reduce)
        .takes_sizes(SizeInputs::At(1))
        .statistic();
    ops.add("ArgMin", 2, |setup| arg_extreme(setup, Ordering::Less))
        .keeps_rows_apart(RowRule::Reduce)
        .takes_sizes(SizeInputs::At(1))
        .statistic();
    ops.lack_dtypes(COMPLEX, &["Cumprod", "Cumsum"]);
}

#[derive(Clone, Copy)]
enum Total {
    Sum,
    Product,
    LogSumExp,
}

fn cumulative(setup: &Setup, total: Total) -> Result<Kernel> {
    fn scan<T: Number>(
        x: &Tensor,
        y: &mut Tensor,
        (len, inner, exclusive, reverse): (usize, usize, bool, bool),
        start: T,
        f: impl Fn(T, T) -> T,
    ) {
        for (x, y) in x.words::<T>().chunks(len * inner).zip(y.words_mut().chunks_mut(len * inner))
        {
            for column in 0..inner {
                let mut total = start;
                for step in 0..len {
                    let at = if reverse { len - 1 - step } else { step } * inner + column;
                    let next = f(total, x[at]);
                    (y[at], total) = (if exclusive { total } else { next }, next);
                }
            }
        }
    }
    let (exclusive, reverse) = (setup.get_or("exclusive", false)?, setup.get_or("reverse", false)?);
    kernel(move |args, cx| {
        let x = match total {
            Total::LogSumExp => {
                ensure!(args[0].dtype().is_float(), "expected floats");
                cx.spend(32 * args[0].len())?;
                cx.cast(args[0].clone(), DType::F64)?
            }
            _ => cx.widen_owned(args[0].clone())?,
        };
        let (_, len, inner) = around_axis(x.shape(), resolve_axis(args[1].integer()?, x.rank())?);
        let (mut y, way) = (cx.allocate(x.dtype(), x.shape())?, (len, inner, exclusive, reverse));
        match total {
            _ if x.is_empty() => {}
            Total::Sum => with_wide!(x.dtype(), T => scan(&x, &mut y, way, T::ZERO, T::plus)),
            Total::Product => with_wide!(x.dtype(), T => scan(&x, &mut y, way, T::ONE, T::times)),
            Total::LogSumExp => scan(&x, &mut y, way, f64::NEG_INFINITY, log_add_exp),
        }
        cx.cast(y, args[0].dtype())
    })
}

fn log_add_exp(a: f64, b: f64) -> f64 {
    let (low, high) = (a.smaller(b), a.larger(b));
    if high.is_infinite() { high } else { high + (low - high).exp().ln_1p() }
}

const LANES: usize = 64;

/// Finds the best value a vector at a time, and then where it first is. NaN is never the best.
fn first_extreme<T: Number>(simd: Simd, row: &[T], worst: T, better: Ordering) -> usize {
    let (blocks, rest) = row.as_chunks::<LANES>();
    let (mut lanes, mut skipped) = ([worst; LANES], 0);
    let keep =
        |best: T, value: T| if value.partial_cmp(&best) == Some(better) { value } else { best };
    let mut best = worst;
    simd.vectorize::<T>(
        #[inline(always)]
        || {
            for block in blocks {
                let pairs = lanes.iter_mut().zip(block);
                match better {
                    Ordering::Greater => pairs.for_each(|(a, &b)| *a = if b > *a { b } else { *a }),
                    _ => pairs.for_each(|(a, &b)| *a = if b < *a { b } else { *a }),
                }
            }
            best = lanes.iter().chain(rest).copied().fold(worst, keep);
            let lacks =
                |block: &&[T; LANES]| block.iter().fold(true, |all, &it| all & (it != best));
            skipped = LANES * blocks.iter().take_while(lacks).count();
        },
    );
    let place = row[skipped..].iter().position(|&value| value == best && value != worst);
    place.map_or(0, |place| skipped + place)
}

fn arg_extreme(setup: &Setup, better: Ordering) -> Result<Kernel> {
    fn typed<T: Number>(
        cx: &Context,
        x: &[T],
        y: &mut [i64],
        len: usize,
        inner: usize,
        better: Ordering,
    ) -> Result<()> {
        let worst = if better == Ordering::Greater { T::LOWEST } else { T::HIGHEST };
        let simd = cx.simd;
        cx.fill(y, 1, len, &|start, y| {
            for (y, at) in y.iter_mut().zip(start..) {
                if inner == 1 && len >= 4 * LANES {
                    *y = first_extreme(simd, &x[at * len..][..len], worst, better) as i64;
                    continue;
                }
                let values =
                    x[at / inner * len * inner + at % inner..].iter().step_by(inner).take(len);
                let keep_best = |best: (T, i64), (&value, index): (&T, i64)| {
                    if value.partial_cmp(&best.0) == Some(better) { (value, index) } else { best }
                };
                *y = values.zip(0..).fold((worst, 0), keep_best).1;
            }
        })
    }
    let dtype = setup.get_or("output_type", DType::I64)?;
    kernel(move |args, cx| {
        let x = if args[0].dtype() == DType::Bool {
            cx.cast(args[0].clone(), DType::I32)?
        } else {
            cx.widen_owned(args[0].clone())?
        };
        let axis = resolve_axis(args[1].integer()?, x.rank())?;
        let (_, len, inner) = around_axis(x.shape(), axis);
        ensure!(len > 0, "axis {axis} is empty");
        let mut shape = Shape::from_slice(x.shape());
        shape.remove(axis);
        let mut y = cx.allocate(DType::I64, &shape)?;
        with_wide!(x.dtype(), T => typed::<T>(cx, x.words(), y.words_mut(), len, inner, better))?;
        cx.cast(y, dtype)
    })
}
