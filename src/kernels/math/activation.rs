//! Functions that can be applied to the results of a matrix multiplication while they are still in
//! cache.

use super::unary::{Unary, map};
use crate::error::{Result, bail};
use crate::graph::Node;
use crate::kernels::base::{Context, Registry, kernel};
use crate::kernels::simd::Simd;
use crate::tensor::{DType, Tensor};

pub const DEFAULT_LEAK: f32 = 0.2;

#[derive(Clone, Copy)]
pub enum Activation {
    /// Clamping is cheap enough to apply in registers.
    Clamp(f32, f32),
    Leaky(f32),
    Function(fn(Simd, &mut [f32])),
}

impl Activation {
    /// What the node does to `f32` values, if it is an elementwise function of one input.
    pub fn of(node: &Node) -> Option<Self> {
        match node.op.as_str() {
            "Relu" => Some(Self::Clamp(0.0, f32::INFINITY)),
            "Relu6" => Some(Self::Clamp(0.0, 6.0)),
            "LeakyRelu" => {
                Some(Self::Leaky(node.attrs.optional("alpha").ok()?.unwrap_or(DEFAULT_LEAK)))
            }
            "Cast" => match node.attrs.get(Node::THROUGH).ok()? {
                DType::F16 => Some(Self::Function(Simd::round_to_f16)),
                _ => Some(Self::Function(Simd::round_to_bf16)),
            },
            op => Unary::named(op).map(|function| Self::Function(function.single)),
        }
    }

    pub(in crate::kernels) fn apply(self, simd: Simd, values: &mut [f32]) {
        match self {
            Self::Clamp(low, high) => simd.vectorize::<f32>(
                #[inline(always)]
                move || {
                    // `f32::clamp` has an assertion that keeps the loop from being vectorized.
                    for x in values {
                        let raised = if *x < low { low } else { *x };
                        *x = if raised > high { high } else { raised };
                    }
                },
            ),
            Self::Leaky(alpha) => simd.vectorize::<f32>(
                #[inline(always)]
                || {
                    for x in values {
                        *x = if *x > 0.0 { *x } else { *x * alpha };
                    }
                },
            ),
            Self::Function(function) => function(simd, values),
        }
    }

    pub(in crate::kernels) fn apply_to(self, cx: &Context, x: Tensor) -> Result<Tensor> {
        let simd = cx.simd;
        map(cx, x, 2, &|values| self.apply(simd, values))
    }
}

pub fn register(ops: &mut Registry) {
    ops.add("LeakyRelu", 1, |setup| {
        let alpha = setup.get_or("alpha", DEFAULT_LEAK)?;
        kernel(move |args, cx| {
            let (dtype, x) = (args[0].dtype(), cx.widen_owned(args.take(0))?);
            let leak = |x: &mut f64| *x = if *x > 0.0 { *x } else { *x * f64::from(alpha) };
            match x.dtype() {
                DType::F32 => cx.cast(Activation::Leaky(alpha).apply_to(cx, x)?, dtype),
                DType::F64 => map(cx, x, 2, &|values: &mut [f64]| values.iter_mut().for_each(leak)),
                _ => bail!(InvalidArgument, "expected floats"),
            }
        })
    })
    .elementwise();
}
