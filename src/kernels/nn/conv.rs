//! Two-dimensional convolutions: dense, grouped, depthwise and transposed.

use super::channelwise::{Combine, slide};
use super::dense::{Dense, DenseFilter};
use super::depthwise::Depthwise;
use super::transposed;
use super::window::Window;
use crate::error::{Result, ensure};
use crate::graph::{RowRule, SizeInputs};
use crate::kernels::array::strided;
use crate::kernels::base::{Args, Context, Registry, Setup, dims, kernel, same_dtype};
use crate::kernels::linalg::{Epilogue, Matrices, Packed};
use crate::tensor::Tensor;

#[derive(Clone, Copy, PartialEq)]
pub enum Kind {
    Dense,
    Depthwise,
    Transposed,
}

const OPS: [(&str, usize, Kind); 3] = [
    ("Conv2D", 2, Kind::Dense),
    ("DepthwiseConv2dNative", 2, Kind::Depthwise),
    ("Conv2DBackpropInput", 3, Kind::Transposed),
];

pub fn register(ops: &mut Registry) {
    for (name, inputs, kind) in OPS {
        let op = ops
            .add(name, inputs, move |setup| {
                let conv = Conv { kind, window: Window::parse(setup)? };
                kernel(move |args, cx| {
                    let shape = dims(&args[1])?;
                    same_dtype(conv.images(args), &args[1])?;
                    let filter =
                        conv.prepare(cx, &*cx.widen(&args[1])?, conv.groups(args, shape)?)?;
                    cx.cast(
                        conv.apply(cx, args, shape, &filter, Epilogue::default())?,
                        args[1].dtype(),
                    )
                })
            })
            .hints(&["use_cudnn_on_gpu"])
            .heavy();
        match kind {
            Kind::Transposed => {
                op.keeps_rows_apart(RowRule::TransposedConvolution).takes_sizes(SizeInputs::At(0))
            }
            _ => op.keeps_rows_apart(RowRule::Convolution),
        };
    }
}

#[derive(Clone, Copy)]
pub struct Conv {
    pub kind: Kind,
    pub window: Window,
}

/// A filter in the form that its kernel reads.
#[expect(clippy::large_enum_variant, reason = "a kernel has one, and seldom moves it")]
pub enum Filter {
    Dense(DenseFilter),
    /// The filter as it was given. Each output channel reads one input channel.
    Channelwise(Tensor),
}

impl Filter {
    fn check_dtype(&self, x: &Tensor) -> Result<()> {
        match self {
            Self::Dense(filter) => filter.packed.result_dtype(x).map(drop),
            Self::Channelwise(data) => same_dtype(x, data),
        }
    }
}

impl Conv {
    pub fn parse(setup: &Setup) -> Option<Self> {
        let &(_, _, kind) = OPS.iter().find(|(name, ..)| *name == setup.node.op)?;
        Some(Self { kind, window: Window::parse(setup).ok()? })
    }

    fn images<'a>(&self, args: &'a Args) -> &'a Tensor {
        &args[if self.kind == Kind::Transposed { 2 } else { 0 }]
    }

    /// A dense convolution is grouped if its filter is shallower than its input. No attribute says
    /// so.
    pub fn groups(&self, args: &Args, filter: [usize; 4]) -> Result<usize> {
        let [.., channels] = self.window.data_format.channels_last(dims(self.images(args))?);
        let [.., inputs, outputs] = filter;
        let groups = match self.kind {
            Kind::Dense => channels.checked_div(inputs).filter(|&groups| {
                groups > 0 && groups * inputs == channels && outputs.is_multiple_of(groups)
            }),
            Kind::Depthwise => (channels == inputs).then_some(1),
            Kind::Transposed => (channels == outputs).then_some(1),
        };
        ensure!(groups.is_some(), "a filter of shape {filter:?} does not fit {channels} channels");
        Ok(groups.unwrap_or(1))
    }

    pub fn prepare(&self, cx: &Context, filter: &Tensor, groups: usize) -> Result<Filter> {
        let [height, width, inputs, outputs] = dims(filter)?;
        let depth = height * width * inputs;
        let (matrices, run) = match self.kind {
            Kind::Depthwise => return Ok(Filter::Channelwise(filter.clone())),
            Kind::Dense if inputs == 1 && groups > 1 => {
                return Ok(Filter::Channelwise(filter.clone()));
            }
            Kind::Dense => {
                let columns = outputs / groups;
                let run = if groups == 1 && self.window.dilations[1] == 1 {
                    width * inputs
                } else {
                    inputs
                };
                (Matrices { count: groups, depth, columns, strides: [columns, outputs, 1] }, run)
            }
            Kind::Transposed => (Matrices::stacked(1, outputs, depth, true), outputs),
        };
        Packed::new(cx, filter, matrices, run).map(|packed| Filter::Dense(packed.into()))
    }

    /// Gives a result in the widened dtype. `shape` is that of the original filter.
    pub fn apply(
        &self,
        cx: &Context,
        args: &Args,
        shape: [usize; 4],
        filter: &Filter,
        epilogue: Epilogue,
    ) -> Result<Tensor> {
        self.window.data_format.run(cx, &*cx.widen(self.images(args))?, |x| {
            filter.check_dtype(x)?;
            if let (Kind::Transposed, Filter::Dense(DenseFilter { packed, .. })) =
                (self.kind, filter)
            {
                return transposed::apply(cx, &self.window, &args[0], x, shape, packed, epilogue);
            }
            let ([batch, height, width, _], [rows, columns, inputs, outputs]) = (dims(x)?, shape);
            let axes = self.window.axes([height, width], [rows, columns])?;
            let channels = if self.kind == Kind::Depthwise { inputs * outputs } else { outputs };
            epilogue.produce(
                cx,
                x.dtype(),
                &[batch, axes[0].output, axes[1].output, channels],
                |out, epilogue| match filter {
                    Filter::Dense(filter) => {
                        Dense { x, axes, inputs, filter }.apply(cx, out, epilogue)
                    }
                    Filter::Channelwise(weights) => {
                        // Repeating each channel by the multiplier pairs inputs and outputs one to
                        // one.
                        let repeated =
                            strided(cx, x, 0, &[x.len(), channels / x.shape()[3]], &[1, 0])?;
                        let x = repeated.reshape([batch, height, width, channels])?;
                        match Depthwise::new(cx.simd, &x, axes, weights) {
                            Some(fast) => fast.apply(cx, out, epilogue),
                            None => slide(cx, &x, axes, Combine::Weighted(weights), out, epilogue),
                        }
                    }
                },
            )
        })
    }
}
