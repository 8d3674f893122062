//! `CropAndResize`.

use super::resize::blend;
use crate::error::{Result, bail, ensure};
use crate::kernels::base::{Kernel, Registry, Setup, dims, kernel, sizes};
use crate::tensor::{DType, Tensor};

pub fn register(ops: &mut Registry) {
    ops.add("CropAndResize", 4, crop_and_resize).fixed_shape();
}

/// Where sample `index` of `count` lies in an image of `size`, unless that is outside it.
pub fn position([start, end]: [f32; 2], size: usize, count: usize, index: usize) -> Option<f32> {
    let last = (size - 1) as f32;
    let position = match count {
        1 => 0.5 * (start + end) * last,
        _ => start * last + index as f32 * ((end - start) * last / (count - 1) as f32),
    };
    (0.0..=last).contains(&position).then_some(position)
}

/// The edges of each box, and which image of the batch it is in.
pub fn boxes<'a>(
    edges: &'a Tensor,
    indices: &'a Tensor,
    batch: usize,
) -> Result<(&'a [[f32; 4]], &'a [i32])> {
    let (boxes, images) = (edges.as_slice::<f32>()?, indices.as_slice::<i32>()?);
    let matched = edges.shape() == [images.len(), 4] && indices.rank() == 1;
    ensure!(
        matched || (boxes.is_empty() && images.is_empty()),
        "expected four edges and an index for each box"
    );
    ensure!(boxes.iter().all(|edge| edge.is_finite()), "the boxes must be finite");
    if let Some(image) = images.iter().find(|&&image| image < 0 || image as usize >= batch) {
        bail!(InvalidArgument, "a box is in image {image}, but there are {batch}");
    }
    Ok((boxes.as_chunks().0, images))
}

fn crop_and_resize(setup: &Setup) -> Result<Kernel> {
    let nearest = setup.choice("method", &[("bilinear", false), ("nearest", true)])?;
    let outside = setup.get_or("extrapolation_value", 0.0f32)?;
    kernel(move |args, cx| {
        let [batch, height, width, channels] = dims(&args[0])?;
        let [rows @ (1..), columns @ (1..)] = sizes(&args[3])?[..] else {
            bail!(InvalidArgument, "crop_size must be a positive height and width");
        };
        ensure!(height > 0 && width > 0, "the image must have a positive height and width");
        let (boxes, images) = boxes(&args[1], &args[2], batch)?;
        let x = cx.cast(args[0].clone(), DType::F32)?;
        let mut out = cx.allocate(DType::F32, &[images.len(), rows, columns, channels])?;
        let (pixels, len) = (x.words::<f32>(), columns * channels);
        cx.fill(out.words_mut::<f32>(), len, 8, &|start, out| {
            for (out, line) in out.chunks_mut(len).zip(start / len..) {
                let [top, left, bottom, right] = boxes[line / rows];
                let y = position([top, bottom], height, rows, line % rows);
                let pixel = |y: f32, x: f32| {
                    let row = images[line / rows] as usize * height + (y as usize).min(height - 1);
                    &pixels[(row * width + (x as usize).min(width - 1)) * channels..][..channels]
                };
                for (column, out) in out.chunks_mut(channels).enumerate() {
                    match y.zip(position([left, right], width, columns, column)) {
                        None => out.fill(outside),
                        Some((y, x)) if nearest => out.copy_from_slice(pixel(y.round(), x.round())),
                        Some((y, x)) => {
                            let [[a, b], [c, d]] =
                                [y, y.ceil()].map(|y| [x, x.ceil()].map(|x| pixel(y, x)));
                            let (down, across) = (y.fract(), x.fract());
                            for (at, out) in out.iter_mut().enumerate() {
                                *out = blend(
                                    blend(a[at], b[at], across),
                                    blend(c[at], d[at], across),
                                    down,
                                );
                            }
                        }
                    }
                }
            }
        })?;
        Ok(out)
    })
}
