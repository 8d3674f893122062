//! The geometry of a window that slides over images.

use std::borrow::Cow;
use std::ops::Range;

use crate::error::{Result, bail, ensure};
use crate::kernels::array::transpose;
use crate::kernels::base::{Context, Setup};
use crate::kernels::linalg::ElementRun;
use crate::tensor::Tensor;

/// Keeps the arithmetic on sizes far from overflow.
pub const MAX_ATTRIBUTE: usize = i32::MAX as usize;

#[derive(Clone, Copy, PartialEq)]
pub enum DataFormat {
    Nhwc,
    Nchw,
}

impl DataFormat {
    pub fn parse(setup: &Setup) -> Result<Self> {
        setup.choice("data_format", &[("NHWC", Self::Nhwc), ("NCHW", Self::Nchw)])
    }

    /// The values for batch, height, width and channels, in that order.
    pub fn channels_last<T: Copy>(self, [a, b, c, d]: [T; 4]) -> [T; 4] {
        if self == Self::Nhwc { [a, b, c, d] } else { [a, c, d, b] }
    }

    /// Runs an NHWC kernel on images in this layout.
    pub fn run(
        self,
        cx: &Context,
        x: &Tensor,
        kernel: impl FnOnce(&Tensor) -> Result<Tensor>,
    ) -> Result<Tensor> {
        let x = if self == Self::Nhwc {
            Cow::Borrowed(x)
        } else {
            Cow::Owned(transpose(cx, x, &[0, 2, 3, 1])?)
        };
        let y = kernel(&x)?;
        if self == Self::Nhwc { Ok(y) } else { transpose(cx, &y, &[0, 3, 1, 2]) }
    }

    /// The height and width of a setting that has a value for each axis.
    pub fn spatial(self, name: &str, values: &[usize]) -> Result<[usize; 2]> {
        match values.try_into().map(|values| self.channels_last(values)) {
            Ok([1, height @ 1..MAX_ATTRIBUTE, width @ 1..MAX_ATTRIBUTE, 1]) => Ok([height, width]),
            _ => bail!(
                Unimplemented,
                "{name}={values:?} is not supported: batch and \
                 channels must be 1, the others positive"
            ),
        }
    }
}

#[derive(Clone, Copy, PartialEq)]
pub enum Padding {
    Same,
    /// The padding before and after the height, then the width. `VALID` is all zeros.
    Explicit([[usize; 2]; 2]),
}

#[derive(Clone, Copy)]
pub struct Window {
    pub data_format: DataFormat,
    pub padding: Padding,
    pub strides: [usize; 2],
    pub dilations: [usize; 2],
}

impl Padding {
    pub fn parse(setup: &Setup, data_format: DataFormat) -> Result<Self> {
        let explicit: Vec<usize> = setup.get_or("explicit_paddings", Vec::new())?;
        Ok(
            match (
                setup.get("padding")?,
                explicit
                    .as_chunks::<2>()
                    .0
                    .try_into()
                    .map(|pairs| data_format.channels_last(pairs)),
            ) {
                ("SAME", _) => Self::Same,
                ("VALID", _) => Self::Explicit([[0; 2]; 2]),
                ("EXPLICIT", Ok([[0, 0], height, width, [0, 0]]))
                    if explicit.iter().all(|&size| size < MAX_ATTRIBUTE) =>
                {
                    Self::Explicit([height, width])
                }
                (padding, _) => bail!(
                    InvalidArgument,
                    "padding {padding:?} with explicit_paddings {explicit:?} is not valid"
                ),
            },
        )
    }

    /// Checks that every window of a pool has some of the image in it.
    pub fn check_pool(self, taps: [usize; 2]) -> Result<()> {
        if let Self::Explicit(margins) = self {
            let touches_image =
                margins.iter().zip(taps).all(|(&[before, after], taps)| before.max(after) < taps);
            ensure!(touches_image, "the padding must be smaller than the window");
        }
        Ok(())
    }
}

impl Window {
    pub fn parse(setup: &Setup) -> Result<Self> {
        let data_format = DataFormat::parse(setup)?;
        let spatial = |name| data_format.spatial(name, &setup.get_or(name, vec![1; 4])?);
        Ok(Self {
            data_format,
            padding: Padding::parse(setup, data_format)?,
            strides: spatial("strides")?,
            dilations: spatial("dilations")?,
        })
    }

    /// How a window of `taps` covers an image of size `input`, down and across.
    pub fn axes(&self, input: [usize; 2], taps: [usize; 2]) -> Result<[Axis; 2]> {
        ensure!(
            taps.iter().all(|taps| (1..MAX_ATTRIBUTE).contains(taps)),
            "a window of {taps:?} is out of range"
        );
        let axis = |index: usize| {
            let (input, taps, stride, dilation) =
                (input[index], taps[index], self.strides[index], self.dilations[index]);
            let span = (taps - 1) * dilation + 1;
            let (output, before) = match self.padding {
                Padding::Same => {
                    let output = input.div_ceil(stride);
                    (output, (output.saturating_sub(1) * stride + span).saturating_sub(input) / 2)
                }
                Padding::Explicit(margins) => {
                    let [before, after] = margins[index];
                    let output =
                        ((input + before + after + stride) as i64 - span as i64) / stride as i64;
                    ensure!(
                        output >= 0,
                        "a window that spans {span} does not fit an input of {input}"
                    );
                    (output as usize, before)
                }
            };
            Ok(Axis { input, output, taps, stride, dilation, before })
        };
        Ok([axis(0)?, axis(1)?])
    }
}

/// Tap `t` of output `o` reads input `o * stride + t * dilation - before`.
#[derive(Clone, Copy)]
pub struct Axis {
    pub input: usize,
    pub output: usize,
    pub taps: usize,
    pub stride: usize,
    pub dilation: usize,
    pub before: usize,
}

impl Axis {
    /// The padding that the windows reach into, before and after the input.
    pub fn margins(&self) -> [usize; 2] {
        let reach =
            self.output.saturating_sub(1) * self.stride + (self.taps - 1) * self.dilation + 1;
        [self.before, reach.saturating_sub(self.before + self.input)]
    }

    /// The taps of one output that fall on the input rather than on padding.
    #[inline]
    pub fn taps_inside(&self, output: usize) -> Range<usize> {
        let taps_before = |position: usize| {
            let distance = position.saturating_sub(output * self.stride);
            if self.dilation == 1 { distance } else { distance.div_ceil(self.dilation) }
                .min(self.taps)
        };
        taps_before(self.before)..taps_before(self.before + self.input)
    }

    /// What a window reads of a row of pixels at `start`: `len` of each one's `channels`.
    pub fn runs(
        &self,
        start: usize,
        channels: usize,
        len: usize,
    ) -> impl Iterator<Item = ElementRun> + use<> {
        let step = self.dilation * channels;
        let (count, len) = if step == len { (1, self.taps * len) } else { (self.taps, len) };
        (0..count).map(move |tap| ElementRun { offset: start + tap * step, len })
    }

    /// The output whose given tap reads an input, if there is one.
    pub fn reader(&self, input: usize, tap: usize) -> Option<usize> {
        let at = (input + self.before).checked_sub(tap * self.dilation)?;
        (at.is_multiple_of(self.stride) && at / self.stride < self.output).then(|| at / self.stride)
    }

    /// Returns the input that a tap reads. The tap must not fall on padding.
    #[inline]
    pub fn position(&self, output: usize, tap: usize) -> usize {
        output * self.stride + tap * self.dilation - self.before
    }
}
