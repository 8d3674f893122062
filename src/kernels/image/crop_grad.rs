//! The gradients of `CropAndResize`.

use super::crop::{boxes, position};
use super::resize::blend;
use crate::error::{Result, bail, ensure};
use crate::kernels::array::zeros;
use crate::kernels::base::{Args, Context, Registry, dims, kernel, sizes};
use crate::tensor::{DType, Tensor};

pub fn register(ops: &mut Registry) {
    ops.add("CropAndResizeGradImage", 4, |setup| {
        let nearest = setup.choice("method", &[("bilinear", false), ("nearest", true)])?;
        let dtype = setup.get("T")?;
        kernel(move |args, cx| cx.cast(of_image(args, cx, nearest)?, dtype))
    })
    .fixed_shape();
    ops.add("CropAndResizeGradBoxes", 4, |setup| {
        setup.choice("method", &[("bilinear", ())])?;
        kernel(of_boxes)
    });
}

/// One pixel of a crop that lies inside its image.
struct Sample<'a> {
    crop: usize,
    /// How far through the crop the pixel lies, from 0 to 1, down and across.
    progress: [f32; 2],
    /// Where the surrounding pixels start in the image, by row and column.
    corners: [[usize; 2]; 2],
    fractions: [f32; 2],
    gradient: &'a [f32],
}

fn for_each_sample(
    cx: &Context,
    [dy, edges, indices]: [&Tensor; 3],
    [batch, height, width, channels]: [usize; 4],
    mut visit: impl FnMut(Sample),
) -> Result<()> {
    let ((edges, images), [crops, rows, columns, depth]) =
        (boxes(edges, indices, batch)?, dims(dy)?);
    ensure!((crops, depth) == (images.len(), channels), "the gradient does not fit the crops");
    ensure!(![height, width, rows, columns].contains(&0), "heights and widths must be positive");
    cx.spend(32 * dy.len())?;
    for (pixel, gradient) in dy.as_slice::<f32>()?.chunks(channels.max(1)).enumerate() {
        let (crop, row, column) = (pixel / columns / rows, pixel / columns % rows, pixel % columns);
        let [top, left, bottom, right] = edges[crop];
        let y = position([top, bottom], height, rows, row);
        let Some((y, x)) = y.zip(position([left, right], width, columns, column)) else { continue };
        let start = |y: f32, x: f32| {
            let row = images[crop] as usize * height + (y as usize).min(height - 1);
            (row * width + (x as usize).min(width - 1)) * channels
        };
        let progress = [(row, rows), (column, columns)]
            .map(|(at, count)| if count == 1 { 0.5 } else { at as f32 / (count - 1) as f32 });
        let corners = [y, y.ceil()].map(|y| [x, x.ceil()].map(|x| start(y, x)));
        visit(Sample { crop, progress, corners, fractions: [y.fract(), x.fract()], gradient });
    }
    Ok(())
}

fn of_image(args: &Args, cx: &Context, nearest: bool) -> Result<Tensor> {
    let Ok(shape) = <[usize; 4]>::try_from(&sizes(&args[3])?[..]) else {
        bail!(InvalidArgument, "image_size must have four elements")
    };
    let mut dx = zeros(cx, DType::F32, &shape)?;
    let sums = dx.words_mut::<f32>();
    for_each_sample(cx, [&args[0], &args[1], &args[2]], shape, |sample| {
        let [down, across] = sample.fractions.map(|far| if nearest { far.round() } else { far });
        for (starts, row_share) in sample.corners.into_iter().zip([1.0 - down, down]) {
            for (start, share) in starts.into_iter().zip([1.0 - across, across]) {
                let terms = sums[start..].iter_mut().zip(sample.gradient);
                terms.for_each(|(sum, gradient)| *sum += row_share * share * gradient);
            }
        }
    })?;
    Ok(dx)
}

fn of_boxes(args: &mut Args, cx: &Context) -> Result<Tensor> {
    let (x, shape) = (cx.cast(args[1].clone(), DType::F32)?, dims::<4>(&args[1])?);
    let (x, mut out) = (x.words::<f32>(), zeros(cx, DType::F32, &[args[3].len(), 4])?);
    let sums = out.words_mut::<f32>().as_chunks_mut::<4>().0;
    for_each_sample(cx, [&args[0], &args[2], &args[3]], shape, |sample| {
        for (channel, gradient) in sample.gradient.iter().enumerate() {
            let [[a, b], [c, d]] = sample.corners.map(|row| row.map(|start| x[start + channel]));
            let [down, across] = sample.fractions;
            let slopes = [blend(c - a, d - b, across), blend(b - a, d - c, down)];
            for (axis, (slope, progress)) in slopes.into_iter().zip(sample.progress).enumerate() {
                let whole = gradient * slope * (shape[axis + 1] - 1) as f32;
                sums[sample.crop][axis] += whole * (1.0 - progress);
                sums[sample.crop][axis + 2] += whole * progress;
            }
        }
    })?;
    Ok(out)
}
