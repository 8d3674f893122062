//! Matrix multiplications and convolutions whose weights are constant: packed once, with the
//! arithmetic after them in their epilogue.

use std::sync::OnceLock;

use super::affine::Affine;
use super::conv::{Conv, Filter, Kind};
use super::dense::DenseFilter;
use super::window::{DataFormat, Padding};
use crate::error::Result;
use crate::kernels::array::read_ahead;
use crate::kernels::base::{Args, Context, Kernel, Setup, dims, kernel};
use crate::kernels::linalg::{ChannelTerms, Contraction, Epilogue, MatMul};
use crate::kernels::math::Activation;
use crate::tensor::{DType, Tensor};

/// A matrix multiplication or convolution with constant `f32` weights.
pub struct FusedContraction {
    op: Operation,
    /// The size of the result's last axis.
    pub channels: usize,
    /// The least rank that the result can have.
    pub rank: usize,
}

enum Operation {
    MatMul {
        matmul: MatMul,
        /// Whether the weights have no batch axes.
        is_one_matrix: bool,
    },
    Einsum {
        contraction: Contraction,
        /// Whether the weights give the result exactly one axis.
        has_one_axis: bool,
    },
    Conv(Conv),
}

/// The ops that follow a matrix multiplication or convolution, in this order.
#[derive(Default)]
pub struct Fusion {
    pub affine: Affine,
    /// Whether the kernel has one more input, which is added to its result.
    pub residual: bool,
    pub activation: Option<Activation>,
}

impl FusedContraction {
    /// Which input holds the weights. The fused kernel does not read it.
    pub const WEIGHTS: usize = 1;

    pub fn parse(setup: &Setup, weights: &Tensor) -> Option<Self> {
        let plain = |name| {
            setup
                .node
                .attrs
                .optional(name)
                .is_ok_and(|dtype| dtype.is_none_or(|dtype: DType| dtype == DType::F32))
        };
        if weights.dtype() != DType::F32
            || weights.is_empty()
            || !["Ta", "Tout"].into_iter().all(plain)
        {
            return None;
        }
        if setup.node.op == "Einsum" {
            let contraction = Contraction::of(setup.get("equation").ok()?, weights.rank())?;
            let columns = &weights.shape()[contraction.depth..];
            let (op, channels) = (
                Operation::Einsum { contraction, has_one_axis: columns.len() == 1 },
                columns.iter().product(),
            );
            return Some(Self { op, channels, rank: contraction.kept_axes + columns.len() });
        }
        if MatMul::implements(&setup.node.op) {
            let matmul = MatMul::parse(setup).ok()?;
            let (.., channels) = matmul.split(weights.shape(), matmul.transpose_right).ok()?;
            let op = Operation::MatMul { matmul, is_one_matrix: weights.rank() == 2 };
            return Some(Self { op, channels, rank: weights.rank() });
        }
        let (conv, [.., inputs, outputs]) = (Conv::parse(setup)?, dims::<4>(weights).ok()?);
        let channels = match conv.kind {
            Kind::Dense => outputs,
            Kind::Depthwise => inputs * outputs,
            Kind::Transposed => inputs,
        };
        Some(Self { op: Operation::Conv(conv), channels, rank: 4 })
    }

    /// Whether [`Self::channels`] is the last axis, as any [`Fusion`] needs.
    pub fn has_channels_last(&self) -> bool {
        match self.op {
            Operation::MatMul { .. } => true,
            Operation::Einsum { has_one_axis, .. } => has_one_axis,
            Operation::Conv(conv) => conv.window.data_format == DataFormat::Nhwc,
        }
    }

    /// Whether the op treats each row of its first input by itself. Such a kernel, if it has no
    /// residual, can take two more inputs: the list that the first input is an item of, and that
    /// item's index.
    pub fn keeps_rows_apart(&self) -> bool {
        matches!(self.op, Operation::MatMul { matmul, is_one_matrix: true } if !matmul.transpose_left)
    }

    /// Takes over the zero padding of its first input, if it can.
    pub fn absorb_padding(&mut self, paddings: &Tensor) -> bool {
        let (Operation::Conv(conv), Ok(sizes)) = (&mut self.op, paddings.integers()) else {
            return false;
        };
        let sizes: Vec<_> =
            sizes.iter().filter_map(|&size| u16::try_from(size).ok()).map(usize::from).collect();
        let pairs = sizes
            .as_chunks::<2>()
            .0
            .try_into()
            .map(|pairs| conv.window.data_format.channels_last(pairs));
        match (conv.kind, conv.window.padding, paddings.shape(), pairs) {
            (
                Kind::Dense | Kind::Depthwise,
                Padding::Explicit([[0, 0], [0, 0]]),
                [4, 2],
                Ok([[0, 0], height, width, [0, 0]]),
            ) => {
                conv.window.padding = Padding::Explicit([height, width]);
                true
            }
            _ => false,
        }
    }

    /// Builds the kernel. `adopt` gets the final weights, and returns the copy of them to keep.
    pub fn fuse(
        self,
        cx: &Context,
        weights: Tensor,
        fusion: Fusion,
        adopt: &mut dyn FnMut(Tensor) -> Result<Tensor>,
    ) -> Result<Kernel> {
        let terms = adopt(fusion.affine.into_matrix(self.channels)?)?;
        let tail =
            EpilogueParts { terms, residual: fusion.residual, activation: fusion.activation };
        match self.op {
            Operation::MatMul { matmul, .. } => {
                let (shape, mut packed) = (weights.shape().to_vec(), matmul.pack(cx, &weights)?);
                packed.data = adopt(packed.data)?;
                kernel(move |args, cx| {
                    let apply = |x: &Tensor| {
                        matmul.apply_packed(cx, x, &shape, &packed, tail.epilogue(args))
                    };
                    let reader = (&raw const packed).addr();
                    let known = (args.len() == 4).then(|| [&args[2], &args[3]]);
                    let known = known.and_then(|item| read_ahead(cx, item, reader, &apply));
                    known.map_or_else(|| apply(&args[0]), Ok)
                })
            }
            Operation::Einsum { contraction, .. } => {
                let (shape, mut packed) =
                    (weights.shape().to_vec(), contraction.pack(cx, &weights)?);
                packed.data = adopt(packed.data)?;
                kernel(move |args, cx| {
                    contraction.apply(cx, &args[0], &shape, &packed, tail.epilogue(args))
                })
            }
            Operation::Conv(conv) => {
                let (shape, mut filter) = (dims(&weights)?, conv.prepare(cx, &weights, 1)?);
                let data = filter.data_mut();
                *data = adopt(std::mem::take(data))?;
                // Only an input shows that a convolution is grouped, so its first run packs again.
                let grouped = OnceLock::new();
                kernel(move |args, cx| {
                    let apply =
                        |filter: &Filter| conv.apply(cx, args, shape, filter, tail.epilogue(args));
                    match (conv.groups(args, shape)?, &filter, grouped.get()) {
                        (groups, _, Some((known, filter))) if *known == groups => apply(filter),
                        (groups @ 2.., Filter::Dense(DenseFilter { packed, .. }), _) => {
                            let filter =
                                conv.prepare(cx, &packed.unpack(cx)?.reshape(shape)?, groups)?;
                            apply(&filter).inspect(|_| drop(grouped.set((groups, filter))))
                        }
                        _ => apply(&filter),
                    }
                })
            }
        }
    }
}

/// What a fused kernel keeps to make its [`Epilogue`] from.
struct EpilogueParts {
    terms: Tensor,
    residual: bool,
    activation: Option<Activation>,
}

impl EpilogueParts {
    fn epilogue<'a>(&'a self, args: &'a Args) -> Epilogue<'a> {
        let residual = self.residual.then(|| &args[args.len() - 1]);
        Epilogue { terms: ChannelTerms::new(&self.terms), residual, activation: self.activation }
    }
}
