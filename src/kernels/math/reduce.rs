//! Reductions over any set of axes.

use smallvec::SmallVec;

use super::broadcast::in_doubles;
use super::{MUL, complex};
use crate::error::{Result, ensure};
use crate::graph::{RowRule, SizeInputs};
use crate::kernels::base::{
    COMPLEX, Context, Kernel, Number, Registry, Setup, kernel, resolve_axis, with_wide,
};
use crate::kernels::simd::Simd;
use crate::tensor::{DType, Shape, Tensor};

/// A long axis is reduced in blocks, and then the blocks' results are. That bounds the rounding
/// error and lets threads share the axis, with a result that does not depend on their number.
const BLOCK: usize = 1024;
const LANES: usize = 16;

#[derive(Clone, Copy, PartialEq)]
pub enum Reduction {
    Sum,
    Mean,
    Prod,
    Max,
    Min,
}

const OPS: [(&str, Reduction); 7] = {
    use Reduction::*;
    [
        ("Sum", Sum),
        ("Mean", Mean),
        ("Prod", Prod),
        ("Max", Max),
        ("Min", Min),
        ("Any", Max),
        ("All", Min),
    ]
};

pub fn register(ops: &mut Registry) {
    for (name, reduction) in OPS {
        let op = ops
            .add(name, 2, move |setup| {
                over_axes(setup, move |cx, x, reduced| reduction.apply(cx, x, reduced))
            })
            .keeps_rows_apart(RowRule::Reduce)
            .takes_sizes(SizeInputs::At(1));
        // The others also do arithmetic on shapes, which does not vary with the data.
        if matches!(reduction, Reduction::Sum | Reduction::Max | Reduction::Min) {
            op.statistic();
        }
    }
    ops.add("EuclideanNorm", 2, |setup| over_axes(setup, euclidean_norm))
        .keeps_rows_apart(RowRule::Reduce);
    ops.add_plain("L2Loss", 1, |args, cx| {
        let sum = sum_of_squares(cx, &args[0], &vec![true; args[0].rank()])?;
        cx.cast(in_doubles(cx, [&sum.reshape([])?], 1, &|[sum]| sum / 2.0)?, args[0].dtype())
    });
    ops.lack_dtypes(COMPLEX, &["Prod"]);
}

fn over_axes(
    setup: &Setup,
    reduce: impl Fn(&Context, &Tensor, &[bool]) -> Result<Tensor> + Send + Sync + 'static,
) -> Result<Kernel> {
    let keep_dims = setup.get_or("keep_dims", false)?;
    kernel(move |args, cx| {
        let x = &args[0];
        let mut reduced = SmallVec::<[bool; 8]>::from_elem(false, x.rank());
        for axis in args[1].integers()? {
            let repeated = std::mem::replace(&mut reduced[resolve_axis(axis, x.rank())?], true);
            ensure!(!repeated, "axis {axis} is given twice");
        }
        let kept = x.shape().iter().zip(&reduced).filter(|(_, reduced)| !**reduced);
        let y = reduce(cx, x, &reduced)?;
        if keep_dims { Ok(y) } else { y.reshape(kept.map(|(size, _)| *size).collect::<Shape>()) }
    })
}

fn sum_of_squares(cx: &Context, x: &Tensor, reduced: &[bool]) -> Result<Tensor> {
    let x = cx.widen(x)?;
    Reduction::Sum.apply(cx, &MUL.apply(cx, &x, &complex::conjugate(cx, &x)?)?, reduced)
}

fn euclidean_norm(cx: &Context, x: &Tensor, reduced: &[bool]) -> Result<Tensor> {
    let sum = cx.cast(complex::real(cx, &sum_of_squares(cx, x, reduced)?)?, DType::F64)?;
    cx.cast(in_doubles(cx, [&sum], 4, &|[sum]| sum.sqrt())?, x.dtype())
}

impl Reduction {
    pub fn named(op: &str) -> Option<Self> {
        OPS.iter().find(|(name, _)| *name == op).map(|&(_, reduction)| reduction)
    }

    /// Reduces as many equal rows as `out` has elements.
    pub fn of_rows(self, simd: Simd, values: &[f32], out: &mut [f32]) {
        fn each(
            simd: Simd,
            values: &[f32],
            out: &mut [f32],
            start: f32,
            f: impl Fn(f32, f32) -> f32,
        ) {
            simd.vectorize::<f32>(
                #[inline(always)]
                || {
                    for (row, out) in values.chunks_exact(values.len() / out.len()).zip(out) {
                        *out = start;
                        for block in row.chunks(BLOCK) {
                            *out = f(*out, reduce_row(block, start, &f));
                        }
                    }
                },
            );
        }
        match self {
            Self::Sum | Self::Mean => each(simd, values, out, 0.0, f32::plus),
            Self::Prod => each(simd, values, out, 1.0, f32::times),
            Self::Max => each(simd, values, out, f32::LOWEST, f32::larger),
            Self::Min => each(simd, values, out, f32::HIGHEST, f32::smaller),
        }
        if let (Self::Mean, count) = (self, values.len() / out.len()) {
            out.iter_mut().for_each(|sum| *sum = sum.per(count));
        }
    }

    /// Reduces the marked axes to size 1.
    pub fn apply(self, cx: &Context, x: &Tensor, reduced: &[bool]) -> Result<Tensor> {
        let dtype = x.dtype();
        if dtype.is_complex() && matches!(self, Self::Sum | Self::Mean) {
            // TensorFlow's complex mean of nothing is 0, though its real one is NaN.
            let reduction = if x.is_empty() { Self::Sum } else { self };
            let [real, imaginary] =
                complex::split(cx, x)?.map(|part| reduction.apply(cx, &part, reduced));
            return complex::join(cx, &real?, &imaginary?);
        }
        let shape: Shape = x
            .shape()
            .iter()
            .zip(reduced)
            .map(|(&size, &reduced)| if reduced { 1 } else { size })
            .collect();
        let wide = match dtype {
            DType::Bool => cx.cast(x.clone(), DType::I32)?,
            DType::I32 if self == Self::Mean => cx.cast(x.clone(), DType::I64)?,
            _ => cx.widen_owned(x.clone())?,
        };
        ensure!(!dtype.is_complex(), Unimplemented, "dtype {dtype} is not supported by this op");
        if x.is_empty() {
            return self.of_nothing(cx, dtype, wide.dtype(), &shape);
        }
        let y = with_wide!(wide.dtype(), T => self.typed::<T>(cx, wide, reduced))?;
        cx.cast(y.reshape(shape)?, dtype)
    }

    fn of_nothing(
        self,
        cx: &Context,
        dtype: DType,
        wide: DType,
        shape: &[usize],
    ) -> Result<Tensor> {
        // The extremes must be those of the narrow type, which a saturating cast finds.
        let (value, through) = match self {
            Self::Max if dtype == DType::Bool => (0.0, dtype),
            Self::Max => (f64::NEG_INFINITY, dtype),
            Self::Min => (f64::INFINITY, dtype),
            Self::Mean => (f64::NAN, wide),
            Self::Sum => (0.0, dtype),
            Self::Prod => (1.0, dtype),
        };
        cx.cast(cx.cast(cx.collect(shape, std::iter::repeat(value))?, through)?, dtype)
    }

    fn typed<T: Number>(self, cx: &Context, mut x: Tensor, reduced: &[bool]) -> Result<Tensor> {
        let (shape, total) = (Shape::from_slice(x.shape()), x.len());
        let (mut inner, mut len) = (1, 1);
        // From the last axis on, consecutive reduced axes are merged into one.
        for axis in (0..shape.len()).rev() {
            if !reduced[axis] {
                inner *= shape[axis];
                continue;
            }
            len *= shape[axis];
            while len > 1 && (axis == 0 || !reduced[axis - 1]) {
                let y = match self {
                    Self::Sum | Self::Mean => pass(cx, &x, len, inner, T::ZERO, T::plus),
                    Self::Prod => pass(cx, &x, len, inner, T::ONE, T::times),
                    Self::Max => pass(cx, &x, len, inner, T::LOWEST, T::larger),
                    Self::Min => pass(cx, &x, len, inner, T::HIGHEST, T::smaller),
                };
                cx.release(std::mem::replace(&mut x, y?));
                len = len.div_ceil(BLOCK);
            }
        }
        if let (Self::Mean, count @ 2..) = (self, total / x.len()) {
            x.words_mut::<T>().iter_mut().for_each(|sum| *sum = sum.per(count));
        }
        Ok(x)
    }
}

/// Views `x` as `[outer, len, inner]`, and reduces each block of the middle axis.
fn pass<T: Number>(
    cx: &Context,
    x: &Tensor,
    len: usize,
    inner: usize,
    start: T,
    f: impl Fn(T, T) -> T + Sync,
) -> Result<Tensor> {
    let (simd, values, blocks) = (cx.simd, x.words::<T>(), len.div_ceil(BLOCK));
    let mut y = cx.allocate(T::DTYPE, &[x.len() / len * blocks])?;
    // Threads take whole rows if there are enough to go round, and otherwise long parts of them.
    let unit = match cx.threads().div_ceil(y.len() / inner) {
        1 => inner,
        parts => inner.div_ceil(parts).next_multiple_of(LANES),
    };
    let block = |index: usize| {
        let (outer, first) =
            if blocks == 1 { (index, 0) } else { (index / blocks, index % blocks * BLOCK) };
        &values[(outer * len + first) * inner..][..(len - first).min(BLOCK) * inner]
    };
    cx.fill(y.words_mut(), unit, len.min(BLOCK), &|first, mut out| {
        simd.vectorize::<T>(
            #[inline(always)]
            || {
                // Pairs are the parts of complex numbers, and too short for a loop of their own.
                if (inner, len) == (1, 2) {
                    for (out, &[a, b]) in out.iter_mut().zip(values[2 * first..].as_chunks().0) {
                        *out = f(f(start, a), b);
                    }
                    return;
                }
                if inner == 1 {
                    for (out, index) in out.iter_mut().zip(first..) {
                        *out = reduce_row(block(index), start, &f);
                    }
                    return;
                }
                let (mut index, mut column) = (first / inner, first % inner);
                while let Some(part @ [_, ..]) = out.split_off_mut(..out.len().min(inner - column))
                {
                    part.fill(start);
                    let mut fours = block(index).chunks_exact(4 * inner);
                    for rows in &mut fours {
                        let row = |at: usize| &rows[at * inner + column..][..part.len()];
                        let (a, b, c, d) = (row(0), row(1), row(2), row(3));
                        for (at, out) in part.iter_mut().enumerate() {
                            *out = f(*out, f(f(a[at], b[at]), f(c[at], d[at])));
                        }
                    }
                    for row in fours.remainder().chunks_exact(inner) {
                        for (out, &value) in part.iter_mut().zip(&row[column..]) {
                            *out = f(*out, value);
                        }
                    }
                    (index, column) = (index + 1, 0);
                }
            },
        );
    })?;
    Ok(y)
}

#[inline(always)]
fn reduce_row<T: Copy>(row: &[T], mut result: T, f: &impl Fn(T, T) -> T) -> T {
    let (vectors, tail) = row.as_chunks::<LANES>();
    if let Some((&(mut lanes), rest)) = vectors.split_first() {
        for vector in rest {
            for (lane, &value) in lanes.iter_mut().zip(vector) {
                *lane = f(*lane, value);
            }
        }
        for lane in lanes {
            result = f(result, lane);
        }
    }
    for &value in tail {
        result = f(result, value);
    }
    result
}
