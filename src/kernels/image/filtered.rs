//! Resizing with a filter of many taps, one axis after the other.

use std::f32::consts::PI;

use super::resize::{ResizeGrid, axes};
use super::resize_grad::{AxisResampling, gradient};
use crate::error::{Result, bail, ensure};
use crate::graph::RowRule;
use crate::kernels::base::{Args, Context, Kernel, Registry, Setup, kernel};
use crate::kernels::nn::Resampling;
use crate::tensor::{DType, Tensor};

/// `ResizeBicubic` rounds positions to this many steps between two pixels.
const CUBIC_STEPS: f32 = 1024.0;

pub fn register(ops: &mut Registry) {
    let directions: [(_, _, Direction, _); 2] = [
        ("ResizeBicubic", "ScaleAndTranslate", resize, RowRule::BATCH),
        ("ResizeBicubicGrad", "ScaleAndTranslateGrad", gradient, RowRule::batch_of(2)),
    ];
    for (cubic, scaled, run, rule) in directions {
        ops.add(cubic, 2, move |setup| {
            let grid = ResizeGrid::parse(setup)?;
            kernel(move |args, cx| run(cx, args, &|_, sizes| bicubic(cx, grid, sizes)))
        })
        .keeps_rows_apart(rule)
        .fixed_shape();
        ops.add(scaled, 4, move |setup| scale_and_translate(setup, run))
            .keeps_rows_apart(rule)
            .fixed_shape();
    }
    ops.add("ResizeArea", 2, |setup| {
        let grid = ResizeGrid::parse(setup)?;
        kernel(move |args, cx| resize(cx, args, &|_, sizes| area(cx, grid, sizes)))
    })
    .keeps_rows_apart(RowRule::BATCH)
    .fixed_shape();
}

type Direction = fn(&Context, &Args, &AxisResampling) -> Result<Tensor>;

fn resize(cx: &Context, args: &Args, resampling: &AxisResampling) -> Result<Tensor> {
    let (sizes, mut x) = (axes(args)?, cx.cast(args[0].clone(), DType::F32)?);
    // This order keeps the image in between no larger than the input or the result.
    for axis in if sizes[0].1 <= sizes[0].0 { [0, 1] } else { [1, 0] } {
        x = resampling(axis, sizes[axis])?.apply(cx, x, axis + 1)?;
    }
    Ok(x)
}

/// Keys' cubic, whose slope at a distance of one is `slope`.
fn cubic(slope: f32, x: f32) -> f32 {
    let (a, x) = (f64::from(slope), f64::from(x));
    (match x {
        ..1.0 => ((a + 2.0) * x - (a + 3.0)) * x * x + 1.0,
        ..2.0 => a * (x - 1.0) * (x - 2.0) * (x - 2.0),
        _ => 0.0,
    }) as f32
}

fn normalise(terms: &mut [(usize, f64)]) {
    let total: f64 = terms.iter().map(|(_, weight)| weight).sum();
    let factor = if total.abs() < 1e-35 { 0.0 } else { total.recip() };
    terms.iter_mut().for_each(|(_, weight)| *weight *= factor);
}

fn bicubic(cx: &Context, grid: ResizeGrid, (from, to): (usize, usize)) -> Result<Resampling> {
    Resampling::new(cx, (from, to), 4, &|index, terms| {
        let position = grid.position(from, to, index) - grid.half();
        let fraction =
            ((position - position.floor()) * CUBIC_STEPS).round_ties_even() / CUBIC_STEPS;
        for offset in -1..=2 {
            let (pixel, distance) =
                (position.floor() as i64 + offset, (offset as f32 - fraction).abs());
            let inside = pixel.clamp(0, from as i64 - 1);
            // The old convention repeats the border, and the new one gives it no weight there.
            if !grid.half_pixel_centers {
                terms.push((inside as usize, cubic(-0.75, distance).into()));
            } else {
                let weight = if inside == pixel { cubic(-0.5, distance) } else { 0.0 };
                terms.push((inside as usize, weight.into()));
            }
        }
        normalise(terms);
    })
}

fn area(cx: &Context, grid: ResizeGrid, (from, to): (usize, usize)) -> Result<Resampling> {
    // With aligned corners a single pixel has no width, but is still all there is to read.
    let step = if from == 1 && grid.step(from, to) == 0.0 { 1.0 } else { grid.step(from, to) };
    Resampling::new(cx, (from, to), step as usize + 2, &|index, terms| {
        let (start, end) = (index as f32 * step, (index + 1) as f32 * step);
        for pixel in start as usize..end.ceil() as usize {
            let (low, high) = (pixel as f32, pixel as f32 + 1.0);
            let covered =
                if low < start && high > end { step } else { high.min(end) - low.max(start) };
            terms.push((pixel.min(from - 1), (covered / step).into()));
        }
    })
}

fn lanczos(radius: f32, x: f32) -> f32 {
    match x {
        ..=1e-3 => 1.0,
        _ if x > radius => 0.0,
        _ => radius * (PI * x).sin() * (PI * x / radius).sin() / (PI * PI * x * x),
    }
}

/// A filter's radius, and the function that gives its weight at a distance.
type Filter = (f32, fn(f32) -> f32);

fn filter(name: &str) -> Result<Filter> {
    Ok(match &*name.to_ascii_lowercase() {
        "lanczos1" => (1.0, |x| lanczos(1.0, x)),
        "lanczos3" => (3.0, |x| lanczos(3.0, x)),
        "lanczos5" => (5.0, |x| lanczos(5.0, x)),
        "gaussian" => (1.5, |x| if x < 1.5 { (-2.0 * x * x).exp() } else { 0.0 }),
        "box" => (1.0, |x| if x == 0.5 { 0.5 } else { f32::from(x < 0.5) }),
        "triangle" => (1.0, |x| (1.0 - x).max(0.0)),
        "keyscubic" => (2.0, |x| cubic(-0.5, x)),
        "mitchellcubic" => (2.0, |x| match x {
            ..1.0 => ((21.0 * x - 36.0) * x * x + 16.0) / 18.0,
            ..2.0 => (x - 2.0) * (x - 2.0) * (8.0 - 7.0 * x) / 18.0,
            _ => 0.0,
        }),
        _ => bail!(InvalidArgument, "there is no kernel_type {name:?}"),
    })
}

fn scale_and_translate(setup: &Setup, run: Direction) -> Result<Kernel> {
    let (radius, weight) = filter(setup.get_or("kernel_type", "lanczos3")?)?;
    let antialias = setup.get_or("antialias", true)?;
    kernel(move |args, cx| {
        let (scales, shifts) = (args[2].as_slice::<f32>()?, args[3].as_slice::<f32>()?);
        ensure!([scales.len(), shifts.len()] == [2; 2], "expected two scales and two translations");
        ensure!(scales.iter().all(|&scale| scale > 0.0), "the scales {scales:?} must be positive");
        run(cx, args, &|axis, (from, to)| {
            let step = scales[axis].recip();
            let stretch = if antialias { step.max(1.0) } else { 1.0 };
            let reach = radius * stretch;
            let span = ((2.0 * reach + 2.0) as usize).min(from);
            Resampling::new(cx, (from, to), span, &|index, terms| {
                let centre = (index as f32 + 0.5) * step - step * shifts[axis];
                if (0.0..=from as f32).contains(&centre) {
                    let [first, last] =
                        [(centre - reach - 0.5).ceil(), (centre + reach - 0.5).floor()]
                            .map(|pixel| (pixel as usize).min(from - 1));
                    let distance = |pixel| ((pixel as f32 + 0.5 - centre) * stretch.recip()).abs();
                    terms.extend(
                        (first..=last).map(|pixel| (pixel, weight(distance(pixel)).into())),
                    );
                    normalise(terms);
                }
            })
        })
    })
}
