//! A window that slides in three dimensions. Images are volumes of depth one.

use super::window::{Axis, DataFormat, MAX_ATTRIBUTE, Padding, Window};
use crate::error::{Result, bail, ensure};
use crate::kernels::array::{pad_with_zeros, transpose};
use crate::kernels::base::{Context, Setup, dims, strides_of};
use crate::tensor::{DType, Shape, Tensor, element_count};

#[derive(Clone, Copy)]
pub struct Volume {
    /// The rank of the op's tensors: 4 for images, and otherwise 5.
    pub rank: usize,
    data_format: DataFormat,
    pub padding: Padding,
    pub strides: [usize; 3],
    pub dilations: [usize; 3],
}

impl Volume {
    pub fn parse(setup: &Setup, rank: usize) -> Result<Self> {
        let (data_format, padding) = if rank == 4 {
            Window::parse(setup).map(|window| (window.data_format, window.padding))?
        } else {
            let paddings = [("SAME", Padding::Same), ("VALID", Padding::Explicit([[0; 2]; 2]))];
            (
                setup.choice(
                    "data_format",
                    &[("NDHWC", DataFormat::Nhwc), ("NCDHW", DataFormat::Nchw)],
                )?,
                setup.choice("padding", &paddings)?,
            )
        };
        let plain = Self { rank, data_format, padding, strides: [1; 3], dilations: [1; 3] };
        let (strides, dilations) =
            (plain.attribute(setup, "strides")?, plain.attribute(setup, "dilations")?);
        Ok(Self { strides, dilations, ..plain })
    }

    pub fn attribute(&self, setup: &Setup, name: &'static str) -> Result<[usize; 3]> {
        self.spatial(name, &setup.get_or(name, vec![1; self.rank])?)
    }

    /// The depth, height and width of a setting that has a value for each axis.
    pub fn spatial(&self, name: &str, values: &[usize]) -> Result<[usize; 3]> {
        let valid = values.iter().all(|value| (1..MAX_ATTRIBUTE).contains(value));
        ensure!(valid, "{name}={values:?} is out of range");
        match self.channels_last(values)? {
            [1, depth, height, width, 1] => Ok([depth, height, width]),
            _ => bail!(Unimplemented, "{name}={values:?} across the batch or the channels"),
        }
    }

    /// The batch, depth, height, width and channels of a shape in the op's own layout.
    pub fn channels_last(&self, shape: &[usize]) -> Result<[usize; 5]> {
        match (self.rank, self.data_format, shape) {
            (4, DataFormat::Nhwc, &[n, h, w, c]) | (4, DataFormat::Nchw, &[n, c, h, w]) => {
                Ok([n, 1, h, w, c])
            }
            (5, DataFormat::Nhwc, &[n, d, h, w, c]) | (5, DataFormat::Nchw, &[n, c, d, h, w]) => {
                Ok([n, d, h, w, c])
            }
            _ => bail!(InvalidArgument, "expected {} dimensions, got {shape:?}", self.rank),
        }
    }

    /// The taps, input channels and output channels of a filter's shape.
    pub fn filter(&self, shape: &[usize]) -> Result<([usize; 3], usize, usize)> {
        match (self.rank, shape) {
            (4, &[h, w, inputs, outputs]) => Ok(([1, h, w], inputs, outputs)),
            (5, &[d, h, w, inputs, outputs]) => Ok(([d, h, w], inputs, outputs)),
            _ => bail!(InvalidArgument, "expected a filter of rank {}, got {shape:?}", self.rank),
        }
    }

    /// An input as NDHWC, in its wide dtype.
    pub fn enter(&self, cx: &Context, x: &Tensor) -> Result<Tensor> {
        let (shape, mut x) = (self.channels_last(x.shape())?, cx.widen_owned(x.clone())?);
        if self.data_format == DataFormat::Nchw {
            let order: Shape = [0].into_iter().chain(2..self.rank).chain([1]).collect();
            x = transpose(cx, &x, &order)?;
        }
        x.reshape(shape)
    }

    /// Undoes [`Self::enter`].
    pub fn leave(&self, cx: &Context, y: Tensor, dtype: DType) -> Result<Tensor> {
        let [n, _, h, w, c] = dims(&y)?;
        let mut y = if self.rank == 4 { y.reshape([n, h, w, c])? } else { y };
        if self.data_format == DataFormat::Nchw {
            let order: Shape = [0, self.rank - 1].into_iter().chain(1..self.rank - 1).collect();
            y = transpose(cx, &y, &order)?;
        }
        cx.cast(y, dtype)
    }

    /// How a window of `taps` covers an NDHWC shape.
    pub fn windows(&self, shape: [usize; 5], taps: [usize; 3]) -> Result<Windows> {
        element_count(&shape)?;
        let [batch, depth, height, width, channels] = shape;
        let window = |padding, [a, b]: [usize; 2]| Window {
            data_format: self.data_format,
            padding,
            strides: [self.strides[a], self.strides[b]],
            dilations: [self.dilations[a], self.dilations[b]],
        };
        let in_depth = match self.padding {
            Padding::Same => Padding::Same,
            Padding::Explicit(_) => Padding::Explicit([[0; 2]; 2]),
        };
        let [deep, _] = window(in_depth, [0, 0]).axes([depth; 2], [taps[0]; 2])?;
        let [down, across] =
            window(self.padding, [1, 2]).axes([height, width], [taps[1], taps[2]])?;
        let windows = Windows { batch, axes: [deep, down, across], channels };
        element_count(&windows.output(channels))?;
        Ok(windows)
    }
}

/// All the windows over one NDHWC input.
#[derive(Clone, Copy)]
pub struct Windows {
    pub batch: usize,
    pub axes: [Axis; 3],
    pub channels: usize,
}

impl Windows {
    pub fn input(&self) -> [usize; 5] {
        let [depth, height, width] = self.axes.map(|axis| axis.input);
        [self.batch, depth, height, width, self.channels]
    }

    pub fn output(&self, channels: usize) -> [usize; 5] {
        let [depth, height, width] = self.axes.map(|axis| axis.output);
        [self.batch, depth, height, width, channels]
    }

    pub fn check_output(&self, y: &Tensor, channels: usize) -> Result<()> {
        let (got, expected) = (y.shape(), self.output(channels));
        ensure!(got == expected, "expected an output of NDHWC shape {expected:?}, got {got:?}");
        Ok(())
    }

    /// The most input pixels in one window.
    pub fn span(&self) -> usize {
        self.axes.iter().map(|axis| axis.taps.min(axis.input)).product()
    }

    /// Each tap's place in the window, in row-major order.
    pub fn taps(&self) -> impl Iterator<Item = [usize; 3]> {
        let [deep, down, across] = self.axes.map(|axis| axis.taps);
        (0..deep)
            .flat_map(move |z| (0..down).flat_map(move |y| (0..across).map(move |x| [z, y, x])))
    }

    /// Visits the taps of one output pixel that miss the padding, with where each starts to read.
    pub fn visit(&self, pixel: usize, mut visit: impl FnMut([usize; 3], usize)) {
        let [deep, down, across] = self.axes;
        let (line, x) = (pixel / across.output, pixel % across.output);
        let (plane, y) = (line / down.output, line % down.output);
        let (image, z) = (plane / deep.output, plane % deep.output);
        for front in deep.taps_inside(z) {
            let plane = image * deep.input + deep.position(z, front);
            for row in down.taps_inside(y) {
                let line = plane * down.input + down.position(y, row);
                for column in across.taps_inside(x) {
                    let pixel = line * across.input + across.position(x, column);
                    visit([front, row, column], pixel * self.channels);
                }
            }
        }
    }

    pub fn pad(&self, cx: &Context, x: &Tensor) -> Result<Padded> {
        let [deep, down, across] = self.axes.map(|axis| axis.margins());
        let data = pad_with_zeros(cx, x, &[[0, 0], deep, down, across, [0, 0]])?;
        let own = strides_of(data.shape());
        // A step that is never taken may be of any size.
        let step =
            |index: usize, by: usize| own[index + 1] * by.min(data.shape()[index + 1]) as isize;
        Ok(Padded {
            per_image: own[0],
            per_output: std::array::from_fn(|index| step(index, self.axes[index].stride)),
            per_tap: std::array::from_fn(|index| step(index, self.axes[index].dilation)),
            data,
        })
    }
}

/// An input with zeros around it, and the steps that windows take through it.
pub struct Padded {
    pub data: Tensor,
    pub per_image: isize,
    pub per_output: [isize; 3],
    pub per_tap: [isize; 3],
}

impl Padded {
    pub fn offset(&self, tap: [usize; 3]) -> usize {
        tap.iter().zip(self.per_tap).map(|(tap, step)| tap * step as usize).sum()
    }
}
