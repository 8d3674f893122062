//! The samples of one component, and how they are upsampled to the size of the image.

use std::ops::Range;

use super::view::View;
use crate::error::{Result, ensure};
use crate::kernels::base::Context;
use crate::kernels::image::jpeg::blocks::LANES;
use crate::kernels::image::jpeg::frame::Frame;
use crate::tensor::{DType, Tensor};

pub struct Plane {
    pub samples: Tensor,
    pub stride: usize,
    /// The side of one block of the plane.
    pub side: usize,
    height: usize,
    /// The samples under the view.
    columns: Range<usize>,
    /// Pixels for each sample, down and across.
    upsampling: [usize; 2],
    /// Whether to interpolate between samples instead of repeating them.
    is_fancy: bool,
}

/// Room for one line of a plane.
pub struct Scratch {
    sums: Vec<u16>,
    line: Vec<u8>,
}

impl Plane {
    pub fn new(cx: &Context, frame: &Frame, component: usize, view: &View) -> Result<Self> {
        let (own, most) = (frame.components[component].sampling, frame.max_sampling());
        let pixels = most.map(|factor| factor * view.side);
        let divides = |side: usize| (0..2).all(|axis| pixels[axis] % (own[axis] * side) == 0);
        ensure!(divides(view.side), "the JPEG image's sampling factors do not divide each other");
        // In an image that is scaled down, a larger transform saves upsampling.
        let side = [8, 4, 2].into_iter().find(|&side| divides(side)).unwrap_or(1);
        let upsampling = [0, 1].map(|axis| pixels[axis] / (own[axis] * side));
        let columns = view.columns.start / upsampling[1]..view.columns.end.div_ceil(upsampling[1]);
        let [height, width] = frame.samples(component, side);
        let is_fancy = view.is_fancy
            && match upsampling {
                [2, 1] => true,
                [1 | 2, 2] => (if view.is_sliver { columns.len() } else { width }) > 2,
                _ => false,
            };
        let blocks = frame.blocks(component);
        let stride = blocks[1].next_multiple_of(LANES) * side;
        let samples = cx.allocate(DType::U8, &[blocks[0] * side, stride])?;
        Ok(Self { samples, stride, side, height, columns, upsampling, is_fancy })
    }

    /// The columns of blocks under the view.
    pub fn blocks(&self) -> Range<usize> {
        self.columns.start / self.side..self.columns.end.div_ceil(self.side)
    }

    /// Whether a line of pixels can depend on the next line of samples.
    pub fn looks_down(&self) -> bool {
        self.is_fancy && self.upsampling[0] == 2
    }

    pub fn scratch(&self) -> Scratch {
        let width = self.columns.len();
        Scratch { sums: vec![0; width + 2], line: vec![0; width * self.upsampling[1]] }
    }

    /// The samples for the view's pixels in row `y`, and perhaps a few more.
    #[inline(always)]
    pub fn line<'a>(&'a self, y: usize, Scratch { sums, line }: &'a mut Scratch) -> &'a [u8] {
        let samples = self.samples.words::<u8>();
        let at = |row: usize| &samples[row * self.stride..][self.columns.clone()];
        let (row, is_upper) = (y / self.upsampling[0], y.is_multiple_of(2));
        let other = if is_upper { row.saturating_sub(1) } else { (row + 1).min(self.height - 1) };
        let near = at(row);
        match (self.is_fancy, self.upsampling) {
            (true, [1, _]) => interpolate(near, near, [4, 8], sums, line),
            (true, [_, 2]) => interpolate(near, at(other), [8, 7], sums, line),
            (true, _) => {
                let bias = if is_upper { 1 } else { 2 };
                for ((out, &near), &far) in line.iter_mut().zip(near).zip(at(other)) {
                    *out = ((3 * u16::from(near) + u16::from(far) + bias) >> 2) as u8;
                }
            }
            (false, [_, 1]) => return near,
            (false, [_, 2]) => repeat::<2>(near, line),
            (false, [_, 3]) => repeat::<3>(near, line),
            (false, _) => repeat::<4>(near, line),
        }
        line
    }
}

#[inline(always)]
fn repeat<const N: usize>(samples: &[u8], line: &mut [u8]) {
    for (out, &sample) in line.as_chunks_mut().0.iter_mut().zip(samples) {
        *out = [sample; N];
    }
}

/// Doubles a line, with weights of 3 and 1 in each direction. Even and odd pixels round by their
/// own `biases`, so that the errors cancel.
#[inline(always)]
fn interpolate(near: &[u8], far: &[u8], biases: [u16; 2], sums: &mut [u16], line: &mut [u8]) {
    for ((sum, &near), &far) in sums[1..].iter_mut().zip(near).zip(far) {
        *sum = 3 * u16::from(near) + u16::from(far);
    }
    (sums[0], sums[near.len() + 1]) = (sums[1], sums[near.len()]);
    for (out, &[left, middle, right]) in line.as_chunks_mut().0.iter_mut().zip(sums.array_windows())
    {
        let [even, odd] = [3 * middle + left + biases[0], 3 * middle + right + biases[1]];
        *out = (even >> 4 | odd >> 4 << 8).to_le_bytes();
    }
}
