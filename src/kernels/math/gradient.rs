//! The gradients of elementwise functions that have an op of their own.

use super::activation::DEFAULT_LEAK;
use super::binary::{Binary, both, floats, integers, run};
use super::broadcast::in_doubles;
use super::unary::{SELU_ALPHA, SELU_SCALE};
use crate::error::{Result, ensure};
use crate::graph::RowRule;
use crate::kernels::base::{Args, COMPLEX, Number, Registry, kernel};

pub fn register(ops: &mut Registry) {
    // These ops take the gradient, and then the function's input `x` or output `y`.
    let activations = [
        (
            "ReluGrad",
            both(floats!(|dy, x| masked(dy, x > 0.0)), integers!(|dy, x| masked(dy, x > 0))),
        ),
        (
            "Relu6Grad",
            both(
                floats!(|dy, x| masked(dy, x > 0.0 && x < 6.0)),
                integers!(|dy, x| masked(dy, x > 0 && x < 6)),
            ),
        ),
        ("EluGrad", floats!(|dy, y| if y < 0.0 { dy * (y + 1.0) } else { dy })),
        (
            "SeluGrad",
            floats!(|dy, y| match y >= 0.0 {
                true => dy.times(SELU_SCALE as _),
                false => dy * y.plus((SELU_SCALE * SELU_ALPHA) as _),
            }),
        ),
        ("SoftplusGrad", floats!(|dy, x| dy / (1.0 + (-x).exp())).costing(16)),
        ("SoftsignGrad", floats!(|dy, x| dy / ((1.0 + x.abs()) * (1.0 + x.abs())))),
    ];
    for (name, op) in activations {
        ops.add(name, 2, move |_| {
            kernel(move |args, cx| {
                same_shapes(args)?;
                op.apply(cx, &args[0], &args[1])
            })
        })
        .keeps_rows_apart(RowRule::SameShape);
    }
    ops.add("LeakyReluGrad", 2, |setup| {
        let alpha = f64::from(setup.get_or("alpha", DEFAULT_LEAK)?);
        kernel(move |args, cx| {
            same_shapes(args)?;
            let slope = |[dy, x]: [f64; 2]| if x > 0.0 { dy } else { dy * alpha };
            in_doubles(cx, [&args[0], &args[1]], 4, &slope)
        })
    })
    .keeps_rows_apart(RowRule::SameShape);

    // These ops take the function's output, and then as many gradients in any shape.
    let reciprocal = floats!(|y, dy| if dy == 0.0 { 0.0 } else { -dy * y * y });
    let functions = [
        ("TanhGrad", floats!(|y, dy| dy * (1.0 - y * y))),
        ("SigmoidGrad", floats!(|y, dy| dy * y * (1.0 - y))),
        ("SqrtGrad", floats!(|y, dy| if dy == 0.0 { 0.0 } else { 0.5 * dy / y })),
        ("RsqrtGrad", floats!(|y, dy| if dy == 0.0 { 0.0 } else { -0.5 * (dy * y) * (y * y) })),
        ("ReciprocalGrad", reciprocal),
        ("InvGrad", reciprocal),
    ];
    for (name, op) in functions {
        ops.add(name, 2, move |_| {
            kernel(move |args, cx| {
                op.apply(cx, &args[0], &args[1].clone().reshape(args[0].shape())?)
            })
        })
        .keeps_rows_apart(RowRule::SameShape);
    }
    ops.lack_dtypes(
        COMPLEX,
        &["InvGrad", "ReciprocalGrad", "RsqrtGrad", "SigmoidGrad", "SqrtGrad", "TanhGrad"],
    );
}

/// Masks by multiplying, so that a gradient that is not finite gives NaN where it is masked.
#[inline(always)]
fn masked<T: Number>(gradient: T, keep: bool) -> T {
    gradient.times(if keep { T::ONE } else { T::ZERO })
}

fn same_shapes(args: &Args) -> Result<()> {
    let (gradient, values) = (args[0].shape(), args[1].shape());
    ensure!(gradient == values, "the gradient has shape {gradient:?} rather than {values:?}");
    Ok(())
}
