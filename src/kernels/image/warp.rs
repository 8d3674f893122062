//! Projective transforms of images.

use crate::error::{Result, bail, ensure};
use crate::graph::RowRule;
use crate::kernels::base::{Kernel, Registry, Setup, dims, kernel, sizes};
use crate::kernels::nn::float_scalar;
use crate::tensor::{DType, Tensor};

pub fn register(ops: &mut Registry) {
    ops.add("ImageProjectiveTransformV2", 3, transform).keeps_rows_apart(RowRule::batch_of(2));
    ops.add("ImageProjectiveTransformV3", 4, transform).keeps_rows_apart(RowRule::batch_of(2));
}

/// What lies beyond an image's edges.
#[derive(Clone, Copy)]
enum Border {
    Constant,
    Nearest,
    Reflect,
    Wrap,
}

impl Border {
    fn bring_inside(self, position: f32, size: usize) -> f32 {
        let (size, last) = (size as f32, (size as f32 - 1.0).max(0.0));
        let moved = match self {
            Self::Constant => return position,
            _ if size <= 1.0 => 0.0,
            _ if (0.0..=last).contains(&position) => position,
            Self::Nearest => position,
            Self::Reflect => match position % (2.0 * size) {
                rest if rest < -size => rest + 2.0 * size,
                rest if position < 0.0 => -rest - 1.0,
                rest if rest < size => rest,
                rest => 2.0 * size - rest - 1.0,
            },
            // TensorFlow counts the laps in one pixel fewer than it moves for each.
            Self::Wrap => position - size * ((position / last).trunc() - f32::from(position < 0.0)),
        };
        moved.clamp(0.0, last)
    }
}

fn transform(setup: &Setup) -> Result<Kernel> {
    use Border::*;
    let bilinear = setup.choice("interpolation", &[("NEAREST", false), ("BILINEAR", true)])?;
    let borders =
        [("CONSTANT", Constant), ("NEAREST", Nearest), ("REFLECT", Reflect), ("WRAP", Wrap)];
    let border = setup.choice("fill_mode", &borders)?;
    kernel(move |args, cx| {
        let ([batch, height, width, channels], dtype) = (dims(&args[0])?, args[0].dtype());
        let (matrices, [count, values]) = (args[1].as_slice::<f32>()?, dims(&args[1])?);
        ensure!(
            values == 8 && (count == 1 || count == batch),
            "expected 1 or {batch} transforms of 8 values"
        );
        let [rows @ (1..), columns @ (1..)] = sizes(&args[2])?[..] else {
            bail!(InvalidArgument, "output_shape must be a positive height and width");
        };
        let fill = if args.len() == 4 { float_scalar(&args[3])? } else { 0.0 };
        let fill = Tensor::scalar(fill).cast(dtype)?.cast(DType::F64)?.words::<f64>()[0];
        let source = cx.cast(args[0].clone(), DType::F64)?;
        let mut out = cx.allocate(DType::F64, &[batch, rows, columns, channels])?;
        let source = source.words::<f64>();
        cx.fill(out.words_mut::<f64>(), channels, 24, &|start, out| {
            for (out, pixel) in out.chunks_mut(channels).zip(start / channels..) {
                let (image, row, column) =
                    (pixel / columns / rows, pixel / columns % rows, pixel % columns);
                let [a, b, c, d, e, f, g, h] = matrices.as_chunks().0[image % count];
                let project = |p: f32, q: f32, r: f32| p * column as f32 + q * row as f32 + r;
                let depth = project(g, h, 1.0);
                let x = border.bring_inside(project(a, b, c) / depth, width);
                let y = border.bring_inside(project(d, e, f) / depth, height);
                let find =
                    |y: f32, x: f32| {
                        (y >= 0.0 && x >= 0.0 && (y as usize) < height && (x as usize) < width)
                            .then(|| {
                                &source[((image * height + y as usize) * width + x as usize)
                                    * channels..][..channels]
                            })
                    };
                if depth == 0.0 {
                    out.fill(fill);
                } else if bilinear {
                    let (ys, xs) = ([y.floor(), y.floor() + 1.0], [x.floor(), x.floor() + 1.0]);
                    let corners = ys.map(|y| xs.map(|x| find(y, x)));
                    for (at, out) in out.iter_mut().enumerate() {
                        let [upper, lower] = corners.map(|pair| {
                            let [left, right] =
                                pair.map(|pixel| pixel.map_or(fill, |pixel| pixel[at]) as f32);
                            (xs[1] - x) * left + (x - xs[0]) * right
                        });
                        *out = f64::from((ys[1] - y) * upper + (y - ys[0]) * lower);
                    }
                } else {
                    match find(y.round(), x.round()) {
                        Some(pixel) => out.copy_from_slice(pixel),
                        None => out.fill(fill),
                    }
                }
            }
        })?;
        cx.cast(out, dtype)
    })
}
