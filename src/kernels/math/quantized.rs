//! `QuantizeV2` and `Dequantize`, which convert between floats and the quantized dtypes.
//!
//! The order and precision of the arithmetic are TensorFlow's, since they decide the level of a
//! value near a midpoint.

use super::ranges::{Channels, clamp, range_axis, round_to_even};
use crate::error::{Result, bail, ensure};
use crate::graph::{CodedType, RowRule};
use crate::kernels::base::{Kernel, Outputs, Registry, Setup, kernel, kernel_with_outputs};
use crate::tensor::DType;

pub fn register(ops: &mut Registry) {
    let rule = RowRule::Ranges { are_given: true };
    ops.add("QuantizeV2", 3, quantize)
        .outputs(&["output", "output_min", "output_max"])
        .keeps_rows_apart(rule);
    ops.add("Dequantize", 3, dequantize).keeps_rows_apart(rule);
}

#[derive(Clone, Copy, PartialEq)]
enum Mode {
    /// The range's ends are the lowest and highest levels.
    MinCombined,
    /// The same, moved until zero is a level.
    MinFirst,
    /// Level 0 is zero.
    Scaled,
}

#[derive(Clone, Copy)]
struct Scheme {
    mode: Mode,
    integers: DType,
    lowest: i32,
    highest: i32,
    is_narrow: bool,
    axis: Option<i64>,
}

/// How the floats of one range become levels.
struct Scale {
    low: f32,
    high: f32,
    per_unit: f32,
}

impl Scheme {
    fn parse(setup: &Setup) -> Result<Self> {
        let Some(CodedType::Quantized(integers)) = setup.coded_type("T") else {
            bail!(InvalidArgument, "T must be a quantized dtype")
        };
        let (lowest, highest) = match integers {
            DType::I8 => (i8::MIN.into(), i8::MAX.into()),
            DType::U8 => (0, u8::MAX.into()),
            DType::I16 => (i16::MIN.into(), i16::MAX.into()),
            DType::U16 => (0, u16::MAX.into()),
            _ => (i32::MIN, i32::MAX),
        };
        let modes = [
            ("MIN_COMBINED", Mode::MinCombined),
            ("MIN_FIRST", Mode::MinFirst),
            ("SCALED", Mode::Scaled),
        ];
        let (mode, axis) = (setup.choice("mode", &modes)?, range_axis(setup)?);
        let has_kernel = mode != Mode::MinFirst || axis.is_none();
        ensure!(has_kernel, Unimplemented, "mode=\"MIN_FIRST\" with an axis is not supported");
        let is_narrow = setup.get_or("narrow_range", false)?;
        Ok(Self { mode, integers, lowest, highest, is_narrow, axis })
    }

    /// The number of steps from the lowest level to the highest.
    fn span(self) -> f64 {
        f64::from(self.highest) - f64::from(self.lowest)
    }

    /// The lowest and highest levels of the scaled mode.
    fn scaled_levels(self) -> [f32; 2] {
        [(self.lowest + i32::from(self.is_narrow)) as f32, self.highest as f32]
    }

    /// The range is first widened to hold zero, and to be at least `least` of its own magnitude.
    fn scale(self, min: f32, max: f32, least: f32) -> Scale {
        let low = min.min(0.0);
        let high = max.max(low + min.abs().max(max.abs()).max(1.0) * least).max(0.0);
        if self.mode == Mode::Scaled {
            let [first, last] = self.scaled_levels();
            let [below, above] = [(first, low), (last, high)]
                .map(|(level, bound)| if level * bound > 0.0 { level / bound } else { f32::MAX });
            let per_unit = below.min(above);
            return Scale { low: first / per_unit, high: last / per_unit, per_unit };
        }
        let is_point = self.mode == Mode::MinFirst && high == low;
        let per_unit = if is_point { 0.0 } else { self.span() / f64::from(high - low) };
        Scale { low, high, per_unit: per_unit as f32 }
    }

    #[inline]
    fn level(self, scale: &Scale, x: f32, rounds_to_even: bool) -> i32 {
        let (&Scale { low, high, per_unit }, lowest) = (scale, self.lowest as f32);
        let inside = clamp(x, low, high);
        let level = match self.mode {
            Mode::MinCombined if self.lowest == 0 => (inside - low) * per_unit + 0.5,
            Mode::MinCombined => ((inside - low) * per_unit + lowest).round(),
            Mode::MinFirst => {
                // The largest float below 2^31 stands in for the highest `qint32`.
                let highest = (self.highest as f32).min(2_147_483_520.0);
                clamp((x * per_unit).round() - ((low * per_unit).round() - lowest), lowest, highest)
            }
            Mode::Scaled if rounds_to_even => round_to_even(inside * per_unit),
            Mode::Scaled => (inside * per_unit).round(),
        };
        level as i32
    }

    /// A level stands for `(level + shift) * step + base`. Returns those three.
    fn meaning(self, min: f32, max: f32) -> [f32; 3] {
        let lowest = self.lowest as f32;
        match self.mode {
            Mode::MinCombined => [-lowest, (max - min) / self.span() as f32, min],
            Mode::MinFirst => {
                let step = (f64::from(max - min) / self.span()) as f32;
                let start = if max == min { min } else { (min / step).round() * step };
                [0.0, step, start - lowest * step]
            }
            Mode::Scaled => {
                let [first, last] = self.scaled_levels();
                let step =
                    if self.lowest == 0 { max / last } else { (min / first).max(max / last) };
                [0.0, step, 0.0]
            }
        }
    }
}

fn quantize(setup: &Setup) -> Result<Kernel> {
    let (scheme, least) = (Scheme::parse(setup)?, setup.get_or("ensure_minimum_range", 0.01f32)?);
    let to_even =
        setup.choice("round_mode", &[("HALF_AWAY_FROM_ZERO", false), ("HALF_TO_EVEN", true)])?;
    ensure!(!to_even || scheme.mode == Mode::Scaled, "only mode=\"SCALED\" can round to even");
    kernel_with_outputs(move |args, cx| {
        let channels = Channels::of(&args[0], scheme.axis)?;
        channels.check(&args[1], &args[2])?;
        let ranges = args[1].as_slice::<f32>()?.iter().zip(args[2].as_slice::<f32>()?);
        ensure!(
            !ranges.clone().any(|(min, max)| max < min),
            "the range has its bounds out of order"
        );
        cx.spend(20 * channels.count)?;
        let _scratch = cx.reserve(channels.count * size_of::<Scale>())?;
        let scales = Vec::from_iter(ranges.map(|(&min, &max)| scheme.scale(min, max, least)));
        let levels =
            channels.map(cx, &args[0], &scales, |scale, x| scheme.level(scale, x, to_even))?;
        let shape = channels.axis.map(|_| channels.count);
        Ok(Outputs::from_iter([
            cx.cast(levels, scheme.integers)?,
            cx.collect(shape.as_slice(), scales.iter().map(|scale| scale.low))?,
            cx.collect(shape.as_slice(), scales.iter().map(|scale| scale.high))?,
        ]))
    })
}

fn dequantize(setup: &Setup) -> Result<Kernel> {
    let (scheme, dtype) = (Scheme::parse(setup)?, setup.get_or("dtype", DType::F32)?);
    ensure!(matches!(dtype, DType::F32 | DType::BF16), "dtype must be float32 or bfloat16");
    kernel(move |args, cx| {
        ensure!(args[0].dtype() == scheme.integers, "it cannot take {}", args[0].summary());
        let channels = Channels::of(&args[0], scheme.axis)?;
        channels.check(&args[1], &args[2])?;
        let ranges = args[1].as_slice::<f32>()?.iter().zip(args[2].as_slice::<f32>()?);
        cx.spend(20 * channels.count)?;
        let _scratch = cx.reserve(channels.count * size_of::<[f32; 3]>())?;
        let meanings = Vec::from_iter(ranges.map(|(&min, &max)| scheme.meaning(min, max)));
        let levels = cx.widen(&args[0])?;
        let value =
            |&[shift, step, base]: &[f32; 3], level: i32| (level as f32 + shift) * step + base;
        cx.cast(channels.map(cx, &levels, &meanings, value)?, dtype)
    })
}
