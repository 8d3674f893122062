//! Hue, saturation and contrast.

use crate::error::{Result, ensure};
use crate::graph::RowRule;
use crate::kernels::base::{Args, Context, Registry};
use crate::kernels::math::{ADD, MUL, Reduction, SUB, map_rows};
use crate::kernels::nn::{doubles, float_scalar};
use crate::tensor::Tensor;

type Pixel = [f64; 3];

pub fn register(ops: &mut Registry) {
    ops.add_plain("RGBToHSV", 1, |args, cx| map_pixels(cx, &args[0], 1, &to_hsv))
        .keeps_rows_apart(RowRule::LAST_AXIS);
    ops.add_plain("HSVToRGB", 1, |args, cx| map_pixels(cx, &args[0], 1, &to_rgb))
        .keeps_rows_apart(RowRule::LAST_AXIS);
    ops.add_plain("AdjustHue", 2, |args, cx| {
        let turn = f64::from(float_scalar(&args[1])?);
        map_pixels(cx, &args[0], 3, &|pixel| {
            let (hue, low, high) = hue_and_range(pixel);
            pure((hue + turn).rem_euclid(1.0)).map(|share| low + (high - low) * share)
        })
    })
    .keeps_rows_apart(RowRule::LAST_AXIS);
    ops.add_plain("AdjustSaturation", 2, |args, cx| {
        let factor = f64::from(float_scalar(&args[1])?);
        map_pixels(cx, &args[0], 3, &|pixel| {
            let [hue, saturation, value] = to_hsv(pixel);
            to_rgb([hue, (saturation * factor).clamp(0.0, 1.0), value])
        })
    })
    .keeps_rows_apart(RowRule::LAST_AXIS);
    ops.add_plain("AdjustContrastv2", 2, contrast)
        .keeps_rows_apart(RowRule::InnerAxes { inputs: 1, axes: 3 });
}

fn map_pixels(
    cx: &Context,
    x: &Tensor,
    least_rank: usize,
    map: &(dyn Fn(Pixel) -> Pixel + Sync),
) -> Result<Tensor> {
    ensure!(
        x.rank() >= least_rank && x.shape().last() == Some(&3),
        "expected three channels and a rank of at least {least_rank}, got {}",
        x.summary()
    );
    let mapped = map_rows(cx, doubles(cx, x)?, 3, 8, &|values: &mut [f64]| {
        values.as_chunks_mut().0.iter_mut().for_each(|pixel| *pixel = map(*pixel));
    });
    cx.cast(mapped?, x.dtype())
}

/// The hue in turns, and the lowest and highest channel.
fn hue_and_range([red, green, blue]: Pixel) -> (f64, f64, f64) {
    let (low, high) = (red.min(green).min(blue), red.max(green).max(blue));
    let sixths = match high - low {
        0.0 => 0.0,
        range if red == high => (green - blue) / range,
        range if green == high => (blue - red) / range + 2.0,
        range => (red - green) / range + 4.0,
    };
    (sixths / 6.0 + f64::from(sixths < 0.0), low, high)
}

/// The brightest and most saturated colour of a hue.
fn pure(hue: f64) -> Pixel {
    let from = |sixths: f64| (hue * 6.0 - sixths).abs();
    [from(3.0) - 1.0, 2.0 - from(2.0), 2.0 - from(4.0)].map(|share| share.clamp(0.0, 1.0))
}

fn to_hsv(pixel: Pixel) -> Pixel {
    let (hue, low, high) = hue_and_range(pixel);
    [hue, if high > 0.0 { (high - low) / high } else { 0.0 }, high]
}

fn to_rgb([hue, saturation, value]: Pixel) -> Pixel {
    pure(hue).map(|share| (1.0 - saturation + saturation * share) * value)
}

fn contrast(args: &mut Args, cx: &Context) -> Result<Tensor> {
    let (x, rank) = (&*cx.widen(&args[0])?, args[0].rank());
    ensure!(rank >= 3, "expected images, got {}", x.summary());
    let factor = Tensor::scalar(float_scalar(&args[1])?);
    let spatial: Vec<bool> = (0..rank).map(|axis| matches!(rank - axis, 2 | 3)).collect();
    let mean = Reduction::Mean.apply(cx, x, &spatial)?;
    let stretched = MUL.apply(cx, &SUB.apply(cx, x, &mean)?, &factor)?;
    cx.cast(ADD.apply(cx, &stretched, &mean)?, args[0].dtype())
}
