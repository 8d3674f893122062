//! Applies a function of matrices to each member of a batch.

use super::matrix::Matrix;
use crate::error::{Result, bail, ensure};
use crate::kernels::base::{Context, Outputs, Progress, Walk, broadcast_shape, same_dtype};
use crate::tensor::{DType, Shape, Tensor};

/// How many copies of its inputs and results a function may hold at once.
const COPIES: usize = 6;

type Function<'a, const N: usize> = dyn Fn([Matrix; N], &Progress) -> Result<Vec<Matrix>> + 'a;

/// The batch shape, and the rows and columns.
pub fn matrices(x: &Tensor) -> Result<(&[usize], [usize; 2])> {
    match x.shape().split_last_chunk() {
        Some((batch, &size)) => Ok((batch, size)),
        None => bail!(InvalidArgument, "expected matrices, got {}", x.summary()),
    }
}

/// The number of rows and columns of square matrices.
pub fn side(x: &Tensor) -> Result<usize> {
    let (_, [rows, columns]) = matrices(x)?;
    ensure!(rows == columns, "expected square matrices, got {}", x.summary());
    Ok(rows)
}

/// Computes in `f64`, and broadcasts the batches. `f` gives the elements of each of `shapes`, and
/// passes over its inputs and results about `passes` times, reporting its progress if that is many.
pub fn for_each_matrix<const N: usize>(
    cx: &Context,
    inputs: [&Tensor; N],
    shapes: &[&[usize]],
    passes: usize,
    f: &Function<N>,
) -> Result<Outputs> {
    let dtype = inputs[0].dtype();
    ensure!(dtype.is_float(), Unimplemented, "dtype {dtype} is not supported by this op");
    let (mut batch, mut layouts) = (Shape::new(), [(&[][..], [0; 2]); N]);
    for (input, layout) in inputs.iter().zip(&mut layouts) {
        same_dtype(inputs[0], input)?;
        *layout = matrices(input)?;
        batch = broadcast_shape(&batch, layout.0)?;
    }
    let allocate = |shape: &&[usize]| cx.allocate(DType::F64, &[&batch[..], shape].concat());
    let mut outputs = shapes.iter().map(allocate).collect::<Result<Outputs>>()?;
    if outputs.iter().any(|output| !output.is_empty()) {
        let count: usize = batch.iter().product();
        let all = layouts.iter().map(|(_, size)| &size[..]).chain(shapes.iter().copied());
        let elements: usize = all.map(|shape| shape.iter().product::<usize>()).sum();
        cx.spend(
            count.saturating_mul(elements.saturating_mul(passes + COPIES).saturating_add(200)),
        )?;
        let _scratch = cx.reserve(elements.saturating_mul(COPIES * size_of::<f64>()))?;
        let doubles = inputs.map(|input| cx.cast(input.clone(), DType::F64));
        let doubles = doubles.into_iter().collect::<Result<Vec<_>>>()?;
        let walk = Walk::broadcast(&batch, layouts.map(|(batch, _)| batch));
        let progress = cx.progress();
        for index in 0..count {
            progress.advance(elements * COPIES + 200)?;
            let mut members = [0; N];
            walk.for_each_run(index, 1, |offsets, _| members = offsets);
            let operands = std::array::from_fn(|input| {
                let [rows, columns] = layouts[input].1;
                let start = members[input] as usize * rows * columns;
                Matrix {
                    rows,
                    columns,
                    values: doubles[input].words()[start..][..rows * columns].into(),
                }
            });
            let results = f(operands, &progress)?;
            for (output, Matrix { values, .. }) in outputs.iter_mut().zip(results) {
                let len = output.len() / count;
                output.words_mut()[index * len..][..len].copy_from_slice(&values);
            }
        }
    }
    outputs.into_iter().map(|output| cx.cast(output, dtype)).collect()
}
