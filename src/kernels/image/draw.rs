//! `DrawBoundingBoxes`: outlines one pixel wide.

use crate::error::{Result, ensure};
use crate::graph::RowRule;
use crate::kernels::base::{Args, Context, Registry, dims};
use crate::tensor::Tensor;

/// TensorFlow's default colours, in RGBA.
const PALETTE: [[f32; 4]; 10] = [
    [1.0, 1.0, 0.0, 1.0],
    [0.0, 0.0, 1.0, 1.0],
    [1.0, 0.0, 0.0, 1.0],
    [0.0, 1.0, 0.0, 1.0],
    [0.5, 0.0, 0.5, 1.0],
    [0.5, 0.5, 0.0, 1.0],
    [0.5, 0.0, 0.0, 1.0],
    [0.0, 0.0, 0.5, 1.0],
    [0.0, 1.0, 1.0, 1.0],
    [1.0, 0.0, 1.0, 1.0],
];

pub fn register(ops: &mut Registry) {
    ops.add_plain("DrawBoundingBoxes", 2, draw).keeps_rows_apart(RowRule::batch_of(2));
    ops.add_plain("DrawBoundingBoxesV2", 3, draw).keeps_rows_apart(RowRule::batch_of(2));
}

fn draw(args: &mut Args, cx: &Context) -> Result<Tensor> {
    let ([batch, height, width, depth], [images, count, edges]) =
        (dims(&args[0])?, dims(&args[1])?);
    ensure!(matches!(depth, 1 | 3 | 4), "an image cannot have {depth} channels");
    ensure!((images, edges) == (batch, 4), "expected boxes of four edges for each image");
    let (colours, stride) = match args.iter().nth(2).filter(|colours| !colours.is_empty()) {
        Some(colours) => (colours.as_slice::<f32>()?, dims::<2>(colours)?[1]),
        None if depth == 1 => (&[1.0][..], 1),
        None => (PALETTE.as_flattened(), 4),
    };
    ensure!(stride >= depth, "each colour must have {depth} channels");
    let (boxes, x) = (args[1].as_slice::<f32>()?.as_chunks::<4>().0, cx.widen(&args[0])?);
    cx.spend(boxes.len().saturating_mul(8 * (height + width)))?;
    let mut out = cx.collect(x.shape(), x.as_slice::<f32>()?.iter().copied())?;
    let progress = cx.progress();
    for (at, &[top, left, bottom, right]) in boxes.iter().enumerate().filter(|_| !x.is_empty()) {
        progress.advance(8 * (height + width))?;
        let colour = &colours[at % count * stride % colours.len()..][..depth];
        let span = |ends: [f32; 2], size: usize| {
            let ends = ends.map(|end| (end * (size - 1) as f32) as i64);
            (ends, ends[0].max(0)..=ends[1].min(size as i64 - 1))
        };
        let (([top, bottom], rows), ([left, right], columns)) =
            (span([top, bottom], height), span([left, right], width));
        let level = columns.clone().flat_map(|column| [(top, column), (bottom, column)]);
        let upright = rows.clone().flat_map(|row| [(row, left), (row, right)]);
        for (row, column) in level.chain(upright) {
            if rows.contains(&row) && columns.contains(&column) {
                let pixel = (at / count * height + row as usize) * width + column as usize;
                out.words_mut()[pixel * depth..][..depth].copy_from_slice(colour);
            }
        }
    }
    cx.cast(out, args[0].dtype())
}
