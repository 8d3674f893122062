//! The loops under the elementwise ops of several inputs.

use crate::error::{Result, ensure};
use crate::kernels::base::{Context, Walk, broadcast_shape, same_dtype};
use crate::kernels::simd::Simd;
use crate::tensor::{DType, Element, Shape, Tensor};

/// Computes a run of outputs. Each input is as long as the run, or is one element.
pub type SliceFn<T, U> = fn(Simd, &[T], &[T], &mut [U]);

/// Runs shorter than this are dominated by the cost of starting one.
const SHORT_RUN: usize = 64;

/// The body of a [`SliceFn`].
#[inline(always)]
pub fn zip<T: Element, U>(
    simd: Simd,
    left: &[T],
    right: &[T],
    out: &mut [U],
    f: impl Fn(&T, &T) -> U,
) {
    simd.vectorize::<T>(
        #[inline(always)]
        || match (left, right) {
            (_, [b]) if left.len() == out.len() => {
                let b = b.clone();
                for (out, a) in out.iter_mut().zip(left) {
                    *out = f(a, &b);
                }
            }
            ([a], _) => {
                let a = a.clone();
                for (out, b) in out.iter_mut().zip(right) {
                    *out = f(&a, b);
                }
            }
            _ => {
                for ((out, a), b) in out.iter_mut().zip(left).zip(right) {
                    *out = f(a, b);
                }
            }
        },
    );
}

/// Applies `run` to two tensors of `T` with broadcasting. `work` is that of one element.
pub fn broadcast<T: Element, U: Element>(
    cx: &Context,
    a: &Tensor,
    b: &Tensor,
    work: usize,
    run: SliceFn<T, U>,
) -> Result<Tensor> {
    let (simd, left, right) = (cx.simd, a.words::<T>(), b.words::<T>());
    let whole = if a.rank() == 0 { b } else { a };
    if a.rank() == 0 || b.rank() == 0 || a.shape() == b.shape() {
        let mut out = cx.allocate(U::DTYPE, whole.shape())?;
        cx.fill(out.words_mut(), SHORT_RUN, work, &|start, out| {
            let part = |len: usize| if len == 1 { 0..1 } else { start..start + out.len() };
            run(simd, &left[part(left.len())], &right[part(right.len())], out);
        })?;
        return Ok(out);
    }

    let shape = broadcast_shape(a.shape(), b.shape())?;
    let mut out = cx.allocate(U::DTYPE, &shape)?;
    if out.is_empty() {
        return Ok(out);
    }
    let mut walk = Walk::broadcast(&shape, [a.shape(), b.shape()]);
    let (mut left, mut right) = (left, right);
    // A short row against many, such as a bias, is repeated into a longer one.
    let repeated: Vec<T>;
    if let (&[(rows @ SHORT_RUN.., strides)], (len @ ..SHORT_RUN, [1, 1])) =
        (&walk.outer[..], walk.inner)
        && let Some(side) = strides.iter().position(|&stride| stride == 0)
    {
        let times = 8 * SHORT_RUN / len;
        let short = if side == 0 { &mut left } else { &mut right };
        repeated = short.iter().cycle().take(times * len).cloned().collect();
        *short = &repeated;
        walk.outer[0] = (rows.div_ceil(times), strides.map(|stride| stride * times as isize));
        walk.inner.0 = times * len;
    }
    cx.fill(out.words_mut(), SHORT_RUN, work, &|start, out| {
        walk.for_each_run(start, out.len(), |[a, b], place| {
            let [a_len, b_len] =
                walk.inner.1.map(|stride| if stride == 0 { 1 } else { place.len() });
            run(simd, &left[a as usize..][..a_len], &right[b as usize..][..b_len], &mut out[place]);
        });
    })?;
    Ok(out)
}

/// Applies a function to floats of any one dtype, with broadcasting, by way of `f64`. It suits
/// functions that cost far more than the call.
pub fn in_doubles<const N: usize>(
    cx: &Context,
    inputs: [&Tensor; N],
    work: usize,
    f: &(dyn Fn([f64; N]) -> f64 + Sync),
) -> Result<Tensor> {
    let dtype = inputs[0].dtype();
    ensure!(dtype.is_float(), Unimplemented, "dtype {dtype} is not supported by this op");
    let (mut shape, mut doubles) = (Shape::new(), inputs.map(Tensor::clone));
    for (input, double) in inputs.iter().zip(&mut doubles) {
        same_dtype(inputs[0], input)?;
        shape = broadcast_shape(&shape, input.shape())?;
        *double = cx.cast(std::mem::take(double), DType::F64)?;
    }
    let mut out = cx.allocate(DType::F64, &shape)?;
    let walk = Walk::broadcast(&shape, inputs.map(Tensor::shape));
    let values = doubles.each_ref().map(Tensor::words::<f64>);
    cx.fill(out.words_mut(), 1, work, &|start, out: &mut [f64]| {
        walk.for_each_run(start, out.len(), |offsets, place| {
            for (out, step) in out[place].iter_mut().zip(0..) {
                let at = |input: usize| (offsets[input] + step * walk.inner.1[input]) as usize;
                *out = f(std::array::from_fn(|input| values[input][at(input)]));
            }
        });
    })?;
    cx.cast(out, dtype)
}
