//! Matrices that are given by their three middle diagonals.

use super::batched::{for_each_matrix, matrices};
use super::matrix::{Matrix, subtract};
use crate::error::{Result, ensure};
use crate::graph::RowRule;
use crate::kernels::base::{Args, COMPLEX, Registry, kernel_with_outputs};

pub fn register(ops: &mut Registry) {
    ops.add("TridiagonalSolve", 2, |setup| {
        let pivots = setup.get_or("partial_pivoting", true)?;
        let perturbs = setup.get_or("perturb_singular", false)?;
        ensure!(!perturbs, Unimplemented, "perturb_singular is not supported");
        kernel_with_outputs(move |args, cx| {
            for_each_matrix(cx, [&args[0], &args[1]], &[&size(args, 3)?], 4, &|[bands, b], _| {
                let failed = Matrix::from_fn(b.rows, b.columns, |_, _| f64::NAN);
                Ok(vec![solve(&bands, b, pivots).unwrap_or(failed)])
            })
        })
    })
    .keeps_rows_apart(RowRule::InnerAxes { inputs: 2, axes: 2 });
    ops.add("TridiagonalMatMul", 4, |_| {
        kernel_with_outputs(|args, cx| {
            let inputs = [0, 1, 2, 3].map(|input| &args[input]);
            for_each_matrix(cx, inputs, &[&size(args, 1)?], 4, &|[above, main, below, b], _| {
                Ok(vec![Matrix::from_fn(b.rows, b.columns, |row, column| {
                    let terms = [(&below, row.wrapping_sub(1)), (&main, row), (&above, row + 1)];
                    let terms = terms.into_iter().filter(|(_, from)| *from < b.rows);
                    terms.map(|(band, from)| band.values[row] * b[(from, column)]).sum()
                })])
            })
        })
    })
    .keeps_rows_apart(RowRule::InnerAxes { inputs: 4, axes: 2 });
    ops.lack_dtypes(COMPLEX, &["TridiagonalMatMul", "TridiagonalSolve"]);
}

/// Returns the size of the last input's matrices, and checks that each other input has `bands`
/// diagonals for them.
fn size(args: &Args, bands: usize) -> Result<[usize; 2]> {
    let (batch, size) = matrices(&args[args.len() - 1])?;
    let shape = [batch, &[bands, size[0]]].concat();
    let fit = args.iter().take(args.len() - 1).all(|diagonals| diagonals.shape() == shape);
    ensure!(fit, "the diagonals must have shape {shape:?}");
    Ok(size)
}

/// Solves by elimination, and returns `None` if a pivot is zero.
fn solve(bands: &Matrix, mut b: Matrix, pivots: bool) -> Option<Matrix> {
    let (len, above) = (b.rows, |row| if row + 1 < bands.columns { bands[(0, row)] } else { 0.0 });
    // Each row of the triangle, from its diagonal on. A swap of rows fills the third place.
    let mut upper = vec![[bands[(1, 0)], above(0), 0.0]];
    for row in 1..len {
        let (mut kept, mut next) = (upper[row - 1], [bands[(2, row)], bands[(1, row)], above(row)]);
        let [kept_side, next_side] = b.rows_mut([row - 1, row]);
        if pivots && next[0].abs() > kept[0].abs() {
            (kept, next) = (next, kept);
            kept_side.swap_with_slice(next_side);
        }
        let factor = next[0] / kept[0];
        subtract(next_side, factor, kept_side);
        upper[row - 1] = kept;
        upper.push([next[1] - factor * kept[1], next[2] - factor * kept[2], 0.0]);
    }
    for (row, [pivot, rest @ ..]) in upper.into_iter().enumerate().rev() {
        for (later, factor) in (row + 1..len).zip(rest) {
            let [side, solved] = b.rows_mut([row, later]);
            subtract(side, factor, solved);
        }
        let pivot = Some(pivot).filter(|&pivot| pivot != 0.0)?;
        b.row_mut(row).iter_mut().for_each(|x| *x /= pivot);
    }
    Some(b)
}
