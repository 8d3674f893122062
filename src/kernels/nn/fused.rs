//! Matrix multiplications and convolutions whose weights are constant: packed once, with the
//! arithmetic after them in their epilogue.

use std::ops::Range;
use std::sync::OnceLock;

use super::affine::Affine;
use super::conv::{Conv, Filter, Kind};
use super::dense::DenseFilter;
use super::window::{DataFormat, Padding};
use crate::error::Result;
use crate::kernels::array::read_ahead;
use crate::kernels::base::{Args, Context, Kernel, Setup, dims, kernel};
use crate::kernels::linalg::{ChannelTerms, Contraction, Epilogue, MatMul, Packed};
use crate::kernels::math::{Activation, MUL};
use crate::kernels::simd::Method;
use crate::tensor::{DType, Shape, Tensor};

/// Weights of `float16` that are fewer than this stay in the cache as `f32` too, and are quicker so.
const MIN_HALF_WEIGHTS: usize = 1 << 15;

/// Constant weights. Values of 16 bits, and values with scales, stand for weights of `f32`.
#[derive(Clone)]
pub struct Weights {
    pub values: Tensor,
    /// The factor of each output channel of values of `i8`, in a shape that broadcasts against them.
    pub scales: Option<Tensor>,
}

impl Weights {
    fn widen(self, cx: &Context) -> Result<Self> {
        let values = cx.cast(self.values, DType::F32)?;
        let scaled = self.scales.map(|scales| MUL.apply(cx, &values, &scales));
        Ok(Self { values: scaled.unwrap_or(Ok(values))?, scales: None })
    }

    fn scale(&self, cx: &Context, packed: Packed) -> Result<Packed> {
        match &self.scales {
            Some(scales) => packed.with_scales(cx, scales.words()),
            None => Ok(packed),
        }
    }
}

/// A matrix multiplication or convolution with constant weights.
pub struct FusedContraction {
    op: Operation,
    dtype: DType,
    shape: Shape,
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

    /// Parses a node whose right operand has this dtype and shape.
    pub fn parse(setup: &Setup, dtype: DType, shape: &[usize]) -> Option<Self> {
        let is = |name, wanted: DType| {
            setup.node.attrs.optional(name).is_ok_and(|dtype| dtype.unwrap_or(wanted) == wanted)
        };
        let is_supported = match dtype {
            DType::F32 | DType::F64 => is("Ta", dtype) && is("Tout", dtype),
            DType::I8 => {
                setup.node.op == "BatchMatMulV3"
                    && shape.len() == 2
                    && is("Ta", dtype)
                    && is("Tout", DType::I32)
            }
            _ => false,
        };
        if !is_supported || shape.contains(&0) {
            return None;
        }
        let (op, channels, rank) = Self::parse_operation(setup, shape)?;
        // Only the first run of a convolution can pack it by groups, which it does from `f32`.
        let is_packable = dtype == DType::F32 || !matches!(op, Operation::Conv(_));
        is_packable.then(|| Self { op, dtype, shape: shape.into(), channels, rank })
    }

    fn parse_operation(setup: &Setup, shape: &[usize]) -> Option<(Operation, usize, usize)> {
        if setup.node.op == "Einsum" {
            let contraction = Contraction::of(setup.get("equation").ok()?, shape.len())?;
            let columns = &shape[contraction.depth..];
            let (op, channels) = (
                Operation::Einsum { contraction, has_one_axis: columns.len() == 1 },
                columns.iter().product(),
            );
            return Some((op, channels, contraction.kept_axes + columns.len()));
        }
        if MatMul::implements(&setup.node.op) {
            let matmul = MatMul::parse(setup).ok()?;
            let (.., channels) = matmul.split(shape, matmul.transpose_right).ok()?;
            let op = Operation::MatMul { matmul, is_one_matrix: shape.len() == 2 };
            return Some((op, channels, shape.len()));
        }
        let (conv, [.., inputs, outputs]) =
            (Conv::parse(setup)?, <[usize; 4]>::try_from(shape).ok()?);
        let channels = match conv.kind {
            Kind::Dense => outputs,
            Kind::Depthwise => inputs * outputs,
            Kind::Transposed => inputs,
        };
        Some((Operation::Conv(conv), channels, 4))
    }

    /// The axes of the weights that number the output channels, if narrower weights would be worth
    /// their error. They are the first or the last.
    pub fn narrowable_axes(&self) -> Option<Range<usize>> {
        let (rank, depth) = (self.shape.len(), self.depth());
        let axes = match self.op {
            Operation::MatMul { matmul, .. }
                if self.shape[..rank - 2].iter().all(|&size| size == 1) =>
            {
                if matmul.transpose_right { 0..rank - 1 } else { rank - 1..rank }
            }
            Operation::Einsum { contraction, .. } => contraction.depth..rank,
            // A window's runs must be of whole words. This also spares the layer that reads the image.
            Operation::Conv(Conv { kind: Kind::Dense, .. }) if self.shape[2].is_multiple_of(4) => {
                3..4
            }
            _ => return None,
        };
        (self.dtype == DType::F32 && depth >= 16 && self.channels >= 16).then_some(axes)
    }

    /// How many terms each result has.
    pub fn depth(&self) -> usize {
        self.shape.iter().product::<usize>() / self.channels
    }

    /// Whether the weights should be packed as narrow as they are.
    fn stays_narrow(&self, cx: &Context, Weights { values, scales }: &Weights) -> bool {
        // Winograd's method gains more than widening in registers does.
        let has_window = matches!(self.op, Operation::Conv(_)) && self.shape[..2] != [1, 1];
        let has_dot_product = Method::available(cx.simd, DType::BF16).next() == Some(Method::Bf16);
        self.narrowable_axes().is_some_and(|axes| match (values.dtype(), scales) {
            (DType::I8, Some(scales)) => {
                let mut sizes = scales.shape().iter().rev().chain(std::iter::repeat(&1));
                let is_per_channel = |axis: usize| {
                    sizes.next() == Some(if axes.contains(&axis) { &self.shape[axis] } else { &1 })
                };
                (0..self.shape.len()).rev().all(is_per_channel)
            }
            (DType::BF16, None) if has_dot_product => true,
            (DType::BF16 | DType::F16, None) => !has_window && values.len() >= MIN_HALF_WEIGHTS,
            _ => false,
        })
    }

    /// Whether the results are `f32` and [`Self::channels`] is their last axis, as any [`Fusion`] needs.
    pub fn takes_epilogue(&self) -> bool {
        self.dtype == DType::F32
            && match self.op {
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
        weights: Weights,
        fusion: Fusion,
        adopt: &mut dyn FnMut(Tensor) -> Result<Tensor>,
    ) -> Result<Kernel> {
        let stored = weights.values.dtype();
        let is_as_stored = self.dtype != DType::F32 || self.stays_narrow(cx, &weights);
        let (weights, shape) =
            (if is_as_stored { weights } else { weights.widen(cx)? }, self.shape);
        let terms = adopt(fusion.affine.into_matrix(self.channels)?)?;
        let tail =
            EpilogueParts { terms, residual: fusion.residual, activation: fusion.activation };
        match self.op {
            Operation::MatMul { matmul, .. } => {
                let mut packed = weights.scale(cx, matmul.pack(cx, &weights.values)?)?;
                packed.share(adopt)?;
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
                let mut packed = weights.scale(cx, contraction.pack(cx, &weights.values)?)?;
                packed.share(adopt)?;
                kernel(move |args, cx| {
                    contraction.apply(cx, &args[0], &shape, &packed, tail.epilogue(args))
                })
            }
            Operation::Conv(conv) => {
                let shape = dims(&weights.values)?;
                let filter = match conv.prepare(cx, &weights.values, 1)? {
                    Filter::Channelwise(data) => Filter::Channelwise(adopt(data)?),
                    Filter::Dense(DenseFilter { packed, .. }) => {
                        let mut packed = weights.scale(cx, packed)?;
                        packed.share(adopt)?;
                        Filter::Dense(DenseFilter { stored, ..packed.into() })
                    }
                };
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
