//! Comparisons, logic and selection.

use super::binary::{MAXIMUM, SUB};
use super::broadcast::{broadcast, zip};
use super::complex::{self, Double};
use crate::error::{Result, bail, ensure};
use crate::graph::RowRule;
use crate::kernels::base::{
    Args, Context, Kernel, Number, Registry, Setup, Walk, broadcast_shape, kernel, same_dtype,
    with_wide,
};
use crate::tensor::{DType, Element, Tensor, with_word};

pub fn register(ops: &mut Registry) {
    ops.add_plain("Less", 2, |args, cx| ordered::<false>(cx, &args[0], &args[1])).elementwise();
    ops.add_plain("LessEqual", 2, |args, cx| ordered::<true>(cx, &args[0], &args[1])).elementwise();
    ops.add_plain("Greater", 2, |args, cx| ordered::<false>(cx, &args[1], &args[0])).elementwise();
    ops.add_plain("GreaterEqual", 2, |args, cx| ordered::<true>(cx, &args[1], &args[0]))
        .elementwise();
    ops.add("Equal", 2, equality::<true>).elementwise();
    ops.add("NotEqual", 2, equality::<false>).elementwise();
    ops.add("ApproximateEqual", 2, |setup| {
        let tolerance = Tensor::scalar(setup.get_or("tolerance", 1e-5f32)?);
        kernel(move |args, cx| {
            let (a, b) = (&args[0], &args[1]);
            ensure!(a.shape() == b.shape(), "both inputs must have the same shape");
            let distance = MAXIMUM.apply(cx, &SUB.apply(cx, a, b)?, &SUB.apply(cx, b, a)?)?;
            ordered::<true>(cx, &distance, &cx.cast(tolerance.clone(), a.dtype())?)
        })
    })
    .keeps_rows_apart(RowRule::SameShape);
    ops.add_plain("LogicalAnd", 2, logical::<true>).elementwise();
    ops.add_plain("LogicalOr", 2, logical::<false>).elementwise();
    ops.add_plain("LogicalNot", 1, |args, cx| {
        cx.collect(args[0].shape(), args[0].as_slice::<bool>()?.iter().map(|x| !x))
    })
    .elementwise();
    ops.add_plain("IsNan", 1, |args, cx| classify(cx, &args[0], f64::is_nan)).elementwise();
    ops.add_plain("IsInf", 1, |args, cx| classify(cx, &args[0], f64::is_infinite)).elementwise();
    ops.add_plain("IsFinite", 1, |args, cx| classify(cx, &args[0], f64::is_finite)).elementwise();
    ops.add("CheckNumerics", 1, |setup| {
        let message = setup.get::<&str>("message")?.to_owned();
        kernel(move |args, cx| {
            let finite = classify(cx, &args[0], f64::is_finite)?;
            ensure!(
                !finite.words().contains(&false),
                "{message}: the tensor holds NaN or infinity"
            );
            Ok(args.take(0))
        })
    })
    .with_effects()
    .elementwise();
    ops.add_plain("SelectV2", 3, |args, cx| select(cx, &args[0], &args[1], &args[2])).elementwise();
    ops.add_plain("Select", 3, |args, cx| {
        // This older form broadcasts only its condition, and along the first axis.
        let (condition, shape) = (&args[0], args[1].shape());
        let fits = condition.shape() == shape
            || (condition.rank() <= 1 && shape.starts_with(condition.shape()));
        ensure!(
            fits && shape == args[2].shape(),
            "the shapes of the condition and the two choices do not match"
        );
        let padded: Vec<_> = (0..shape.len())
            .map(|axis| condition.shape().get(axis).copied().unwrap_or(1))
            .collect();
        select(cx, &condition.clone().reshape(padded)?, &args[1], &args[2])
    })
    .keeps_rows_apart(RowRule::Select);
}

fn ordered<const OR_EQUAL: bool>(cx: &Context, a: &Tensor, b: &Tensor) -> Result<Tensor> {
    fn typed<T: Number, const OR_EQUAL: bool>(
        cx: &Context,
        a: &Tensor,
        b: &Tensor,
    ) -> Result<Tensor> {
        broadcast::<T, bool>(cx, a, b, 1, |simd, a, b, out| {
            zip(simd, a, b, out, |a, b| if OR_EQUAL { a <= b } else { a < b })
        })
    }
    same_dtype(a, b)?;
    let (a, b) = (cx.widen(a)?, cx.widen(b)?);
    with_wide!(a.dtype(), T => typed::<T, OR_EQUAL>(cx, &a, &b))
}

fn equality<const EQUAL: bool>(setup: &Setup) -> Result<Kernel> {
    fn typed<T: Element, const EQUAL: bool>(
        cx: &Context,
        a: &Tensor,
        b: &Tensor,
    ) -> Result<Tensor> {
        broadcast::<T, bool>(cx, a, b, 1, |simd, a, b, out| {
            zip(simd, a, b, out, |a, b| (a == b) == EQUAL)
        })
    }
    let must_broadcast = setup.get_or("incompatible_shape_error", true)?;
    kernel(move |args, cx| {
        same_dtype(&args[0], &args[1])?;
        if !must_broadcast && broadcast_shape(args[0].shape(), args[1].shape()).is_err() {
            return Ok(Tensor::scalar(!EQUAL));
        }
        let (a, b) = (cx.widen(&args[0])?, cx.widen(&args[1])?);
        match a.dtype() {
            DType::Bool => typed::<bool, EQUAL>(cx, &a, &b),
            DType::String => typed::<Vec<u8>, EQUAL>(cx, &a, &b),
            dtype if dtype.is_complex() => {
                typed::<Double, EQUAL>(cx, &complex::doubles(cx, &a)?, &complex::doubles(cx, &b)?)
            }
            dtype => with_wide!(dtype, T => typed::<T, EQUAL>(cx, &a, &b)),
        }
    })
}

fn logical<const AND: bool>(args: &mut Args, cx: &Context) -> Result<Tensor> {
    ensure!(args.iter().all(|input| input.dtype() == DType::Bool), "both inputs must be boolean");
    broadcast::<bool, bool>(cx, &args[0], &args[1], 1, |simd, a, b, out| {
        zip(simd, a, b, out, |a, b| if AND { a & b } else { a | b })
    })
}

fn classify(cx: &Context, x: &Tensor, test: fn(f64) -> bool) -> Result<Tensor> {
    let x = cx.widen(x)?;
    match x.dtype() {
        DType::F32 => cx.collect(x.shape(), x.words::<f32>().iter().map(|&x| test(x.into()))),
        DType::F64 => cx.collect(x.shape(), x.words().iter().map(|&x| test(x))),
        _ => bail!(InvalidArgument, "expected floats"),
    }
}

fn select(cx: &Context, condition: &Tensor, then: &Tensor, otherwise: &Tensor) -> Result<Tensor> {
    fn typed<T: Element>(
        cx: &Context,
        walk: &Walk<3>,
        mask: &[bool],
        choices: [&[T]; 2],
        out: &mut [T],
    ) -> Result<()> {
        let steps = walk.inner.1.map(|stride| stride as usize);
        cx.fill(out, 1, 2, &|start, out| {
            walk.for_each_run(start, out.len(), |offsets, place| {
                // A mask that keeps some values and replaces the others with one is the usual case.
                if let ([1, 1, 0], 4) = (steps, size_of::<T>()) {
                    let [flags, kept, other] = offsets.map(|offset| offset as usize);
                    let (pairs, other) =
                        (mask[flags..].iter().zip(&choices[0][kept..]), choices[1][other].clone());
                    for (out, (&flag, kept)) in out[place].iter_mut().zip(pairs) {
                        *out = std::hint::select_unpredictable(flag, kept.clone(), other.clone());
                    }
                    return;
                }
                for (index, out) in out[place].iter_mut().enumerate() {
                    let at = |input: usize| offsets[input] as usize + index * steps[input];
                    let (then, otherwise) = (&choices[0][at(1)], &choices[1][at(2)]);
                    out.clone_from(std::hint::select_unpredictable(mask[at(0)], then, otherwise));
                }
            });
        })
    }
    same_dtype(then, otherwise)?;
    let mask = condition.as_slice()?;
    let shape =
        broadcast_shape(condition.shape(), &broadcast_shape(then.shape(), otherwise.shape())?)?;
    let mut out = cx.allocate(then.dtype(), &shape)?;
    [then, otherwise].into_iter().try_for_each(|side| cx.afford_repeats(side, out.len()))?;
    let walk = Walk::broadcast(&shape, [condition.shape(), then.shape(), otherwise.shape()]);
    with_word!(then.dtype(), T => {
        typed::<T>(cx, &walk, mask, [then.words(), otherwise.words()], out.words_mut())
    })?;
    Ok(out)
}
