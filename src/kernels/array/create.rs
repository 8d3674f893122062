//! Ops that make a tensor from a description of it.

use num_traits::Float;

use super::list_parts::zeroed_list;
use super::rows::zeros;
use super::strided::strided;
use crate::error::{Result, bail, ensure};
use crate::graph::{RaggedRule, RowRule, SizeInputs};
use crate::kernels::base::{
    Args, Context, Kernel, Number, Registry, Setup, kernel, resolve_axis, same_dtype, size, sizes,
    with_wide,
};
use crate::tensor::{DType, Shape, Tensor, with_word};

pub fn register(ops: &mut Registry) {
    ops.add("Const", 0, |setup| {
        let value = setup.get::<&Tensor>("value")?.clone();
        kernel(move |_, _| Ok(value.clone()))
    });
    ops.add_plain("Fill", 2, |args, cx| filled(cx, &sizes(&args[0])?, &args[1]))
        .keeps_rows_apart(RowRule::Fill)
        .takes_sizes(SizeInputs::At(0));
    ops.add_plain("ZerosLike", 1, |args, cx| match args[0].dtype() {
        DType::Variant => zeroed_list(cx, &args[0], 0),
        dtype => zeros(cx, dtype, args[0].shape()),
    })
    .elementwise();
    ops.add("Empty", 1, |setup| {
        let dtype = setup.get("dtype")?;
        kernel(move |args, cx| zeros(cx, dtype, &sizes(&args[0])?))
    })
    .hints(&["init"])
    .keeps_rows_apart(RowRule::Fill)
    .takes_sizes(SizeInputs::At(0));
    ops.add_plain("LinSpace", 3, evenly_spaced);
    ops.add_plain("OnesLike", 1, |args, cx| {
        filled(cx, args[0].shape(), &cx.cast(Tensor::scalar(1), args[0].dtype())?)
    })
    .elementwise();
    ops.add_plain("Range", 3, range)
        .keeps_ragged_rows_apart(RaggedRule::Range)
        .takes_sizes(SizeInputs::From(0));
    ops.add("OneHot", 4, one_hot).keeps_rows_apart(RowRule::OneHot).takes_sizes(SizeInputs::At(1));
    ops.add_plain("MatrixBandPart", 3, band_part)
        .keeps_rows_apart(RowRule::MATRICES)
        .takes_sizes(SizeInputs::From(1));
}

pub fn filled(cx: &Context, shape: &[usize], value: &Tensor) -> Result<Tensor> {
    ensure!(value.len() == 1, "the value to fill with must be a scalar");
    strided(cx, value, 0, shape, &vec![0; shape.len()])
}

fn range(args: &mut Args, cx: &Context) -> Result<Tensor> {
    fn typed<T: Number>(
        cx: &Context,
        len: usize,
        start: &Tensor,
        delta: &Tensor,
        index: fn(usize) -> T,
    ) -> Result<Tensor> {
        let (start, delta) = (start.words::<T>()[0], delta.words::<T>()[0]);
        cx.collect(&[len], (0..).map(|step| start.plus(index(step).times(delta))))
    }
    ensure!(
        args.iter().all(|x| x.len() == 1 && x.dtype() == args[0].dtype()),
        "expected three scalars of one dtype"
    );
    let [start, limit, delta] = [cx.widen(&args[0])?, cx.widen(&args[1])?, cx.widen(&args[2])?];
    macro_rules! steps {
        ($type:ty, |$span:ident, $delta:ident| $count:expr, $convert:expr) => {{
            let [start, limit, $delta] =
                [&start, &limit, &delta].map(|x| $convert(x.words::<$type>()[0]));
            let ($span, zero) = (limit - start, Default::default());
            let approaches = ($delta > zero && $span >= zero) || ($delta < zero && $span <= zero);
            ensure!(approaches, "steps of {} never lead from {start} to {limit}", $delta);
            $count
        }};
    }
    let whole_steps =
        |span: i128, delta: i128| span.unsigned_abs().div_ceil(delta.unsigned_abs()) as usize;
    let len = match start.dtype() {
        DType::F32 => steps!(f32, |span, delta| (span / delta).ceil() as usize, f32::from),
        DType::F64 => steps!(f64, |span, delta| (span / delta).ceil() as usize, f64::from),
        DType::I32 => steps!(i32, |span, delta| whole_steps(span, delta), i128::from),
        DType::I64 => steps!(i64, |span, delta| whole_steps(span, delta), i128::from),
        DType::U64 => steps!(u64, |span, delta| whole_steps(span, delta), i128::from),
        _ => bail!(InvalidArgument, "expected numbers"),
    };
    let values =
        with_wide!(start.dtype(), T => typed::<T>(cx, len, &start, &delta, |step| step as T))?;
    cx.cast(values, args[0].dtype())
}

fn evenly_spaced(args: &mut Args, cx: &Context) -> Result<Tensor> {
    fn typed<T: Number + Float>(
        cx: &Context,
        ends: [&Tensor; 2],
        len: usize,
        index: fn(usize) -> T,
    ) -> Result<Tensor> {
        let [start, stop] = ends.map(|end| end.words::<T>()[0]);
        let step = (stop - start) / index(len - 1);
        let value = |at| match at {
            0 => start,
            _ if at == len - 1 => stop,
            _ => start + step * index(at),
        };
        cx.collect(&[len], (0..).map(value))
    }
    same_dtype(&args[0], &args[1])?;
    let (start, stop, len) = (cx.widen(&args[0])?, cx.widen(&args[1])?, size(&args[2])?);
    ensure!(
        start.rank() + stop.rank() == 0 && len > 0,
        "expected two scalars and a positive count"
    );
    let values = match start.dtype() {
        DType::F32 => typed(cx, [&*start, &*stop], len, |at| at as f32),
        DType::F64 => typed(cx, [&*start, &*stop], len, |at| at as f64),
        _ => bail!(InvalidArgument, "expected floats"),
    };
    cx.cast(values?, args[0].dtype())
}

/// A negative width keeps the whole of that triangle.
fn band_part(args: &mut Args, cx: &Context) -> Result<Tensor> {
    let (x, below, above) = (&args[0], args[1].integer()?, args[2].integer()?);
    let Some(&[rows, columns]) = x.shape().last_chunk() else {
        bail!(InvalidArgument, "the input must have at least two dimensions")
    };
    ensure!(below <= rows as i64 && above <= columns as i64, "the band is wider than the matrix");
    let band = |row: usize| {
        let start = usize::try_from(below).map_or(0, |below| row.saturating_sub(below));
        let end = usize::try_from(above).map_or(columns, |above| row + above + 1);
        start.min(columns)..end.min(columns)
    };
    let mut out = cx.allocate(x.dtype(), x.shape())?;
    with_word!(x.dtype(), T => cx.fill(out.words_mut::<T>(), columns, 1, &|start, out| {
        for (out, line) in out.chunks_mut(columns).zip(start / columns..) {
            out.fill(T::default());
            let kept = band(line % rows);
            out[kept.clone()].clone_from_slice(&x.words()[line * columns..][kept]);
        }
    }))?;
    Ok(out)
}

fn one_hot(setup: &Setup) -> Result<Kernel> {
    let axis = setup.get_or("axis", -1)?;
    kernel(move |args, cx| {
        let (indices, depth, on, off) =
            (cx.cast(args[0].clone(), DType::I64)?, size(&args[1])?, &args[2], &args[3]);
        same_dtype(on, off)?;
        ensure!(on.len() == 1, "the on value must be a scalar");
        let axis = resolve_axis(axis, indices.rank() + 1)?;
        let inner: usize = indices.shape()[axis..].iter().product();
        let mut shape = Shape::from_slice(indices.shape());
        shape.insert(axis, depth);
        let mut out = cx.allocate(on.dtype(), &shape)?;
        ensure!(off.len() == 1, "the off value must be a scalar");
        cx.afford_repeats(off, out.len())?;
        cx.afford_repeats(on, indices.len())?;
        let indices = indices.words::<i64>().iter().enumerate();
        let hot = indices.filter(|(_, index)| (0..depth as i64).contains(index));
        let hot =
            hot.map(|(at, &index)| (at / inner * depth + index as usize) * inner + at % inner);
        with_word!(on.dtype(), T => {
            let out = out.words_mut::<T>();
            out.fill(off.words::<T>()[0].to_owned());
            hot.for_each(|at| out[at].clone_from(&on.words()[0]));
        });
        Ok(out)
    })
}
