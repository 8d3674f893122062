//! `QuantizeAndDequantize`, which rounds floats to a grid that is symmetric about zero.

use half::{bf16, f16};
use num_traits::Float;

use super::Reduction;
use super::ranges::{Channels, clamp, range_axis, round_to_even};
use crate::error::{Result, ensure};
use crate::graph::RowRule;
use crate::kernels::array::zeros;
use crate::kernels::base::{
    Args, Context, Outputs, Registry, Setup, kernel, kernel_with_outputs, same_dtype,
};
use crate::kernels::math::MUL;
use crate::tensor::{DType, Element, Tensor};

pub fn register(ops: &mut Registry) {
    let rule = |are_given| RowRule::Ranges { are_given };
    ops.add("QuantizeAndDequantize", 1, |setup| {
        let (trip, bits) = (RoundTrip::parse(setup, false)?, setup.get_or("num_bits", 8)?);
        let bounds = [setup.get_or("input_min", 0.0f32)?, setup.get_or("input_max", 0.0f32)?];
        let levels = trip.levels(bits)?;
        kernel(move |args, cx| {
            let [min, max] = bounds.map(|bound| cx.cast(Tensor::scalar(bound), args[0].dtype()));
            trip.apply(cx, &args[0], [&min?, &max?], levels)
        })
    })
    .keeps_rows_apart(rule(false));
    for name in ["QuantizeAndDequantizeV2", "QuantizeAndDequantizeV4"] {
        ops.add(name, 3, |setup| {
            let trip = RoundTrip::parse(setup, false)?;
            let levels = trip.levels(setup.get_or("num_bits", 8)?)?;
            kernel(move |args, cx| trip.apply(cx, &args[0], [&args[1], &args[2]], levels))
        })
        .keeps_rows_apart(rule(false));
    }
    ops.add("QuantizeAndDequantizeV3", 4, |setup| {
        let trip = RoundTrip::parse(setup, true)?;
        kernel(move |args, cx| {
            trip.apply(cx, &args[0], [&args[1], &args[2]], trip.levels(args[3].integer()?)?)
        })
    })
    .keeps_rows_apart(rule(true));
    ops.add("QuantizeAndDequantizeV4Grad", 4, |setup| {
        let axis = range_axis(setup)?;
        kernel_with_outputs(move |args, cx| gradient(args, cx, axis))
    })
    .outputs(&["input_backprop", "input_min_backprop", "input_max_backprop"]);
}

#[derive(Clone, Copy)]
struct RoundTrip {
    is_signed: bool,
    is_narrow: bool,
    is_range_given: bool,
    rounds_up: bool,
    axis: Option<i64>,
}

/// The values that one range is rounded to.
struct Grid<T> {
    low: T,
    high: T,
    per_unit: T,
    step: T,
}

impl RoundTrip {
    fn parse(setup: &Setup, is_range_given: bool) -> Result<Self> {
        Ok(Self {
            is_signed: setup.get_or("signed_input", true)?,
            is_narrow: setup.get_or("narrow_range", false)?,
            is_range_given: setup.get_or("range_given", is_range_given)?,
            rounds_up: setup.choice("round_mode", &[("HALF_TO_EVEN", false), ("HALF_UP", true)])?,
            axis: range_axis(setup)?,
        })
    }

    /// The lowest and highest quantized values.
    fn levels(self, bits: i64) -> Result<[i64; 2]> {
        let most = if self.is_signed { 61 } else { 62 };
        ensure!((1..=most).contains(&bits), "num_bits is {bits}, but must be from 1 to {most}");
        let half = 1 << (bits - 1);
        Ok(match self.is_signed {
            true => [i64::from(self.is_narrow) - half, half - 1],
            false => [0, 2 * half - 1],
        })
    }

    fn apply(
        self,
        cx: &Context,
        x: &Tensor,
        given: [&Tensor; 2],
        levels: [i64; 2],
    ) -> Result<Tensor> {
        let (dtype, channels, wide) = (x.dtype(), Channels::of(x, self.axis)?, cx.widen(x)?);
        ensure!(dtype.is_float(), "expected floats, got {}", x.summary());
        let [min, max] = if self.is_range_given {
            channels.check(given[0], given[1])?;
            given.map(|bound| same_dtype(x, bound).and_then(|()| cx.widen_owned(bound.clone())))
        } else {
            let reduced = Vec::from_iter((0..x.rank()).map(|axis| Some(axis) != channels.axis));
            [Reduction::Min, Reduction::Max].map(|extreme| extreme.apply(cx, &wide, &reduced))
        };
        let job = (&*wide, &min?, &max?, channels, levels);
        // TensorFlow rounds a 16-bit float after each step, which decides its level.
        let y = match dtype {
            DType::F32 => self.typed(cx, job, f32::MAX, |x| x),
            DType::F64 => self.typed(cx, job, f64::MAX, |x| x),
            DType::F16 => self.typed(cx, job, f16::MAX.into(), through_f16 as fn(f32) -> f32),
            _ => self.typed(cx, job, bf16::MAX.into(), through_bf16 as fn(f32) -> f32),
        };
        cx.cast(y?, dtype)
    }

    fn typed<T: Element + Float>(
        self,
        cx: &Context,
        (x, min, max, channels, levels): (&Tensor, &Tensor, &Tensor, Channels, [i64; 2]),
        largest: T,
        narrow: impl Fn(T) -> T + Sync,
    ) -> Result<Tensor> {
        let number = |value: f64| T::from(value).unwrap_or_else(T::nan);
        let ([first, last], half) = (levels.map(|level| number(level as f64)), number(0.5));
        let grid = |(&min, &max): (&T, &T)| {
            ensure!(!self.is_range_given || min <= max, "the range has its bounds out of order");
            let [below, above] = [(first, min), (last, max)].map(|(level, bound)| {
                if level * bound > T::zero() { narrow(level / bound) } else { largest }
            });
            // The side that needs the wider step sets it, and the other side grows to match.
            let step = narrow(if below < above { min / first } else { max / last });
            let (low, high) = match below < above {
                _ if !self.is_range_given => (T::neg_infinity(), T::infinity()),
                true => (min, narrow(last * step)),
                false => (narrow(first * step), max),
            };
            Ok(Grid { low, high, per_unit: below.min(above), step })
        };
        cx.spend(20 * min.len())?;
        let _scratch = cx.reserve(min.len() * size_of::<Grid<T>>())?;
        let grids = min.words().iter().zip(max.words()).map(grid).collect::<Result<Vec<_>>>()?;
        channels.map(cx, x, &grids, |grid, x: T| {
            let steps = narrow(clamp(x, grid.low, grid.high) * grid.per_unit);
            let level =
                if self.rounds_up { narrow(steps + half).floor() } else { round_to_even(steps) };
            level * grid.step
        })
    }
}

fn through_f16(x: f32) -> f32 {
    f16::from_f32(x).into()
}

fn through_bf16(x: f32) -> f32 {
    bf16::from_f32(x).into()
}

/// The gradient passes wherever the input was inside its range. The bounds get none.
fn gradient(args: &Args, cx: &Context, axis: Option<i64>) -> Result<Outputs> {
    let (dtype, channels) = (args[0].dtype(), Channels::of(&args[1], axis)?);
    ensure!(dtype.is_float(), "expected floats, got {}", args[0].summary());
    ensure!(args[0].shape() == args[1].shape(), "the gradient must have the shape of the input");
    channels.check(&args[2], &args[3])?;
    let [x, min, max] = [1, 2, 3].map(|input| cx.cast(args[input].clone(), DType::F64));
    let (min, max) = (min?, max?);
    let _scratch = cx.reserve(2 * min.footprint())?;
    let ranges = Vec::from_iter(min.words::<f64>().iter().zip(max.words()).map(|(&a, &b)| a..=b));
    let inside = channels.map(cx, &x?, &ranges, |range, x: f64| range.contains(&x))?;
    let none = || zeros(cx, dtype, channels.axis.map(|_| channels.count).as_slice());
    Ok(Outputs::from_iter([MUL.apply(cx, &args[0], &cx.cast(inside, dtype)?)?, none()?, none()?]))
}
