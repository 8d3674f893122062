//! Image resizing, bilinear and by nearest neighbour.

use super::bilinear::bilinear;
use crate::error::{Result, bail, ensure};
use crate::graph::{RowRule, SizeInputs};
use crate::kernels::array::gather;
use crate::kernels::base::{Args, Registry, Setup, dims, kernel, sizes};

pub fn register(ops: &mut Registry) {
    ops.add("ResizeNearestNeighbor", 2, |setup| {
        let grid = ResizeGrid::parse(setup)?;
        kernel(move |args, cx| {
            let [down, across] = axes(args)?.map(|(from, to)| {
                cx.collect(&[to], (0..to).map(|index| grid.nearest(from, to, index) as i64))
            });
            gather(cx, &gather(cx, &args[0], &across?, 2, 0)?, &down?, 1, 0)
        })
    })
    .keeps_rows_apart(RowRule::BATCH)
    .takes_sizes(SizeInputs::At(1))
    .fixed_shape();
    ops.add("ResizeBilinear", 2, |setup| {
        let grid = ResizeGrid::parse(setup)?;
        kernel(move |args, cx| bilinear(cx, &args[0], grid, axes(args)?))
    })
    .keeps_rows_apart(RowRule::BATCH)
    .takes_sizes(SizeInputs::At(1))
    .fixed_shape();
}

#[inline(always)]
pub fn blend(from: f32, to: f32, fraction: f32) -> f32 {
    from + (to - from) * fraction
}

/// The input and output size of the height, then of the width.
pub fn axes(args: &Args) -> Result<[(usize, usize); 2]> {
    match (dims(&args[0])?, &sizes(&args[1])?[..]) {
        ([_, height, width, _], &[rows, columns])
            if ![height, width, rows, columns].contains(&0) =>
        {
            Ok([(height, rows), (width, columns)])
        }
        _ => bail!(
            InvalidArgument,
            "the image and the new size must each have a positive height and width"
        ),
    }
}

/// How output pixels map onto the input. The arithmetic is in `f32`, to round as TensorFlow does.
#[derive(Clone, Copy)]
pub struct ResizeGrid {
    align_corners: bool,
    pub half_pixel_centers: bool,
}

impl ResizeGrid {
    pub fn parse(setup: &Setup) -> Result<Self> {
        let (align_corners, half_pixel_centers) =
            (setup.get_or("align_corners", false)?, setup.get_or("half_pixel_centers", false)?);
        ensure!(
            !(align_corners && half_pixel_centers),
            "align_corners and half_pixel_centers exclude each other"
        );
        Ok(Self { align_corners, half_pixel_centers })
    }

    /// The grid of the ops that are older than `half_pixel_centers`.
    pub fn by_corners(align_corners: bool) -> Self {
        Self { align_corners, half_pixel_centers: false }
    }

    /// The input position of an output pixel, in coordinates whose whole numbers are pixel edges
    /// if `half_pixel_centers` is set.
    pub fn position(self, from: usize, to: usize, index: usize) -> f32 {
        (index as f32 + self.half()) * self.step(from, to)
    }

    /// The input pixels from one output pixel to the next.
    pub fn step(self, from: usize, to: usize) -> f32 {
        let corners = usize::from(self.align_corners && to > 1);
        (from - corners) as f32 / (to - corners) as f32
    }

    pub fn half(self) -> f32 {
        if self.half_pixel_centers { 0.5 } else { 0.0 }
    }

    pub fn nearest(self, from: usize, to: usize, index: usize) -> usize {
        let position = self.position(from, to, index);
        (if self.align_corners { position.round() } else { position } as usize).min(from - 1)
    }

    /// The two input pixels around an output pixel, and how far it lies towards the second.
    pub fn neighbours(self, from: usize, to: usize, index: usize) -> ([usize; 2], f32) {
        let position = self.position(from, to, index) - self.half();
        (
            [position.floor(), position.ceil()].map(|pixel| (pixel as usize).min(from - 1)),
            position - position.floor(),
        )
    }
}
