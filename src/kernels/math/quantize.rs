//! Rounding floats to the values that a quantized model could hold.

use super::unary::map_rows;
use crate::error::{Result, ensure};
use crate::graph::RowRule;
use crate::kernels::base::{Context, Kernel, Number, Registry, Setup, kernel, resolve_axis};
use crate::tensor::Tensor;

pub fn register(ops: &mut Registry) {
    ops.add("FakeQuantWithMinMaxArgs", 1, |setup| {
        let (levels, min, max) =
            (levels(setup)?, setup.get_or("min", -6.0)?, setup.get_or("max", 6.0)?);
        let is_range = min < max;
        ensure!(is_range, "min is {min}, which is not below max, {max}");
        kernel(move |args, cx| round(cx, args.take(0), levels, &[min], &[max], false))
    })
    .elementwise();
    ops.add("FakeQuantWithMinMaxVars", 3, |setup| with_ranges(setup, false))
        .keeps_rows_apart(RowRule::EachElement);
    ops.add("FakeQuantWithMinMaxVarsPerChannel", 3, |setup| with_ranges(setup, true))
        .keeps_rows_apart(RowRule::LAST_AXIS);
}

/// The lowest and highest quantized values.
fn levels(setup: &Setup) -> Result<[f32; 2]> {
    let bits: i64 = setup.get_or("num_bits", 8)?;
    ensure!((2..=16).contains(&bits), "num_bits is {bits}, but must be from 2 to 16");
    Ok([setup.get_or("narrow_range", false)?.into(), ((1 << bits) - 1) as f32])
}

fn with_ranges(setup: &Setup, per_channel: bool) -> Result<Kernel> {
    let levels = levels(setup)?;
    kernel(move |args, cx| {
        let (x, min, max) = (args.take(0), &args[1], &args[2]);
        let first = if per_channel { resolve_axis(-1, x.rank())? } else { x.rank() };
        let shape = &x.shape()[first..];
        ensure!(
            min.shape() == shape && max.shape() == shape,
            "min and max must have shape {shape:?}"
        );
        round(cx, x, levels, min.as_slice()?, max.as_slice()?, !per_channel)
    })
}

/// TensorFlow divides by the step in one op and multiplies by its inverse in the others, which
/// decides where values near a midpoint go.
fn round(
    cx: &Context,
    x: Tensor,
    levels: [f32; 2],
    min: &[f32],
    max: &[f32],
    divides: bool,
) -> Result<Tensor> {
    x.as_slice::<f32>()?;
    let _scratch = cx.reserve(min.len() * size_of::<Grid>())?;
    let grids: Vec<_> =
        min.iter().zip(max).map(|(&min, &max)| Grid::new(levels, min, max)).collect();
    map_rows(cx, x, grids.len(), 4, &|values: &mut [f32]| {
        values
            .iter_mut()
            .zip(grids.iter().cycle())
            .for_each(|(x, grid)| *x = grid.nearest(*x, divides));
    })
}

/// Evenly spaced values over a range that is moved until one of them is zero.
struct Grid {
    low: f32,
    high: f32,
    step: f32,
    per_unit: f32,
}

impl Grid {
    fn new([first, last]: [f32; 2], min: f32, max: f32) -> Self {
        let (step, per_unit) = ((max - min) / (last - first), (last - first) / (max - min));
        let zero = (first - min / step).clamp(first, last).round();
        Self { low: (first - zero) * step, high: (last - zero) * step, step, per_unit }
    }

    fn nearest(&self, x: f32, divides: bool) -> f32 {
        // Zero is then the whole range, as it is in a model that has yet to be trained.
        if self.step == 0.0 && self.low.is_nan() {
            return 0.0;
        }
        let offset = x.smaller(self.high).larger(self.low) - self.low;
        let steps = if divides { offset / self.step } else { offset * self.per_unit };
        (steps - (0.5 - self.low * self.per_unit).floor() + 0.5).floor() * self.step
    }
}
