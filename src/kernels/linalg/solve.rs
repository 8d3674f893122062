//! Triangular factors, and the solutions, inverses and determinants that they give.

use super::batched::{Loops, for_each_matrix, matrices, side};
use super::matrix::{Matrix, dot, subtract};
use super::orthogonal::shortest_solution;
use super::spectral::PASSES;
use crate::error::{Result, bail, ensure, error};
use crate::graph::RowRule;
use crate::kernels::base::{
    Args, COMPLEX, Context, Kernel, Outputs, Progress, Registry, Setup, kernel_with_outputs,
};
use crate::tensor::DType;

pub fn register(ops: &mut Registry) {
    ops.add("Cholesky", 1, |_| {
        kernel_with_outputs(|args, cx| {
            let n = side(&args[0])?;
            let failed =
                || Matrix::from_fn(n, n, |row, column| if column > row { 0.0 } else { f64::NAN });
            for_each_matrix(cx, [&args[0]], &[&[n, n]], n / 8, &|[a], Loops { progress, .. }| {
                Ok(vec![cholesky(a, progress)?.unwrap_or_else(failed)])
            })
        })
    })
    .keeps_rows_apart(RowRule::MATRICES);
    ops.add("Lu", 1, lu).outputs(&["lu", "p"]).keeps_rows_apart(RowRule::MATRICES);
    ops.add("MatrixDeterminant", 1, |_| {
        kernel_with_outputs(|args, cx| {
            for_each_matrix(
                cx,
                [&args[0]],
                &[&[]],
                side(&args[0])? / 2,
                &|[a], Loops { progress, .. }| {
                    let [sign, log] = Lu::of(a, progress)?.log_determinant();
                    Ok(vec![Matrix::vector([sign * log.exp()])])
                },
            )
        })
    })
    .keeps_rows_apart(RowRule::MATRICES);
    ops.add("LogMatrixDeterminant", 1, |_| {
        kernel_with_outputs(|args, cx| {
            for_each_matrix(
                cx,
                [&args[0]],
                &[&[], &[]],
                side(&args[0])? / 2,
                &|[a], Loops { progress, .. }| {
                    Ok(Lu::of(a, progress)?
                        .log_determinant()
                        .map(|value| Matrix::vector([value]))
                        .into())
                },
            )
        })
    })
    .outputs(&["sign", "log_abs_determinant"])
    .keeps_rows_apart(RowRule::MATRICES);
    ops.add("MatrixInverse", 1, |setup| {
        let adjoint = setup.get_or("adjoint", false)?;
        kernel_with_outputs(move |args, cx| {
            let n = side(&args[0])?;
            for_each_matrix(cx, [&args[0]], &[&[n, n]], n, &|[a], Loops { progress, .. }| {
                let lu = Lu::invertible(a.transposed_if(adjoint), progress)?;
                Ok(vec![lu.solve(&Matrix::identity(n, n), progress)?])
            })
        })
    })
    .keeps_rows_apart(RowRule::MATRICES);
    ops.add("MatrixSolve", 2, |setup| {
        let adjoint = setup.get_or("adjoint", false)?;
        kernel_with_outputs(move |args, cx| {
            same_batches(args)?;
            solve_each(cx, args, side(&args[0])?, &|a, b, Loops { progress, .. }| {
                Lu::invertible(a.transposed_if(adjoint), progress)?.solve(&b, progress)
            })
        })
    })
    .keeps_rows_apart(RowRule::InnerAxes { inputs: 2, axes: 2 });
    ops.add("MatrixTriangularSolve", 2, |setup| {
        let (lower, adjoint) = (setup.get_or("lower", true)?, setup.get_or("adjoint", false)?);
        let triangle = if lower == adjoint { Triangle::Upper } else { Triangle::Lower };
        kernel_with_outputs(move |args, cx| {
            solve_each(cx, args, side(&args[0])?, &|a, b, Loops { progress, .. }| {
                triangle.solve(&a.transposed_if(adjoint), b, progress)
            })
        })
    })
    .keeps_rows_apart(RowRule::InnerAxes { inputs: 2, axes: 2 });
    ops.add("MatrixSolveLs", 3, least_squares)
        .keeps_rows_apart(RowRule::InnerAxes { inputs: 2, axes: 2 });
    ops.lack_dtypes(
        COMPLEX,
        &[
            "Cholesky",
            "LogMatrixDeterminant",
            "Lu",
            "MatrixDeterminant",
            "MatrixInverse",
            "MatrixSolve",
            "MatrixSolveLs",
            "MatrixTriangularSolve",
        ],
    );
}

fn same_batches(args: &Args) -> Result<()> {
    let (left, right) = (matrices(&args[0])?.0, matrices(&args[1])?.0);
    ensure!(left == right, "the batch shapes {left:?} and {right:?} differ");
    Ok(())
}

fn solve_each(
    cx: &Context,
    args: &Args,
    passes: usize,
    solve: &(dyn Fn(Matrix, Matrix, Loops) -> Result<Matrix> + Sync),
) -> Result<Outputs> {
    let ([equations, unknowns], [rows, columns]) = (matrices(&args[0])?.1, matrices(&args[1])?.1);
    ensure!(equations == rows, "the matrix has {equations} rows, but the right side has {rows}");
    for_each_matrix(cx, [&args[0], &args[1]], &[&[unknowns, columns]], passes, &|[a, b], loops| {
        Ok(vec![solve(a, b, loops)?])
    })
}

fn lu(setup: &Setup) -> Result<Kernel> {
    let index_type = setup.get_or("output_idx_type", DType::I32)?;
    kernel_with_outputs(move |args, cx| {
        // The input is cast to doubles, so that the indices are not rounded on their way out.
        let (x, n) = (cx.cast(args[0].clone(), DType::F64)?, side(&args[0])?);
        let outputs =
            for_each_matrix(cx, [&x], &[&[n, n], &[n]], n / 4, &|[a], Loops { progress, .. }| {
                let Lu { factors, order, .. } = Lu::invertible(a, progress)?;
                Ok(vec![factors, Matrix::vector(order.into_iter().map(|row| row as f64))])
            })?;
        outputs
            .into_iter()
            .zip([args[0].dtype(), index_type])
            .map(|(x, dtype)| cx.cast(x, dtype))
            .collect()
    })
}

fn least_squares(setup: &Setup) -> Result<Kernel> {
    let fast = setup.get_or("fast", true)?;
    kernel_with_outputs(move |args, cx| {
        same_batches(args)?;
        let &[penalty @ (0.0..)] = args[2].as_slice::<f64>()? else {
            bail!(InvalidArgument, "l2_regularizer must be a scalar that is not negative")
        };
        let (_, [rows, columns]) = matrices(&args[0])?;
        let rank = rows.min(columns);
        if fast {
            return solve_each(cx, args, rank, &|a, b, Loops { progress, .. }| {
                normal_equations(&a, b, penalty, progress)
            });
        }
        // As in TensorFlow, this method ignores the regularizer.
        let epsilon =
            if args[0].dtype() == DType::F64 { f64::EPSILON } else { f32::EPSILON.into() };
        solve_each(cx, args, rank * PASSES, &|a, b, loops| {
            shortest_solution(loops, &a, &b, epsilon * rank as f64)
        })
    })
}

fn normal_equations(a: &Matrix, b: Matrix, penalty: f64, progress: &Progress) -> Result<Matrix> {
    let (transposed, is_tall) = (a.transposed(), a.rows >= a.columns);
    let mut gram =
        if is_tall { transposed.times(a, progress)? } else { a.times(&transposed, progress)? };
    (0..gram.rows).for_each(|at| gram[(at, at)] += penalty);
    let factor = cholesky(gram, progress)?.ok_or_else(|| {
        error!(InvalidArgument, "the matrix lacks full rank; set l2_regularizer, or fast=False")
    })?;
    let solve = |b| {
        let halfway = Triangle::Lower.solve(&factor, b, progress)?;
        Triangle::Upper.solve(&factor.transposed(), halfway, progress)
    };
    match is_tall {
        true => solve(transposed.times(&b, progress)?),
        false => transposed.times(&solve(b)?, progress),
    }
}

/// Reads the lower triangle, and gives nothing unless the matrix is positive definite.
fn cholesky(mut a: Matrix, progress: &Progress) -> Result<Option<Matrix>> {
    for row in 0..a.rows {
        progress.advance(row * row / 2)?;
        for column in 0..=row {
            let rest = a[(row, column)] - dot(&a.row(row)[..column], a.row(column));
            a[(row, column)] = match column == row {
                true if rest <= 0.0 => return Ok(None),
                true => rest.sqrt(),
                false => rest / a[(column, column)],
            };
        }
        a.row_mut(row)[row + 1..].fill(0.0);
    }
    Ok(Some(a))
}

#[derive(Clone, Copy, PartialEq)]
enum Triangle {
    Lower,
    /// The lower triangle, with ones in place of the diagonal.
    UnitLower,
    Upper,
}

impl Triangle {
    /// Reads only this triangle of `a`.
    fn solve(self, a: &Matrix, mut b: Matrix, progress: &Progress) -> Result<Matrix> {
        let n = a.rows;
        for step in 0..n {
            let (row, solved) =
                if self == Self::Upper { (n - 1 - step, n - step..n) } else { (step, 0..step) };
            progress.advance(step * (b.columns + 4))?;
            for other in solved {
                let [target, source] = b.rows_mut([row, other]);
                subtract(target, a[(row, other)], source);
            }
            if self != Self::UnitLower {
                b.row_mut(row).iter_mut().for_each(|value| *value /= a[(row, row)]);
            }
        }
        Ok(b)
    }
}

/// The result of elimination with partial pivoting.
struct Lu {
    /// The lower and the upper factor, in one matrix.
    factors: Matrix,
    /// For each row of `L × U`, the row of the original matrix that it equals.
    order: Vec<usize>,
    swaps: usize,
}

impl Lu {
    fn of(mut a: Matrix, progress: &Progress) -> Result<Self> {
        let (n, mut order, mut swaps) = (a.rows, Vec::from_iter(0..a.rows), 0);
        for step in 0..n {
            progress.advance((n - step).pow(2))?;
            let larger =
                |best, row| if a[(row, step)].abs() > a[(best, step)].abs() { row } else { best };
            let pivot = (step..n).fold(step, larger);
            if pivot != step {
                let [upper, lower] = a.rows_mut([step, pivot]);
                upper.swap_with_slice(lower);
                order.swap(step, pivot);
                swaps += 1;
            }
            if a[(step, step)] == 0.0 {
                continue;
            }
            for row in step + 1..n {
                let [target, source] = a.rows_mut([row, step]);
                let factor = target[step] / source[step];
                target[step] = factor;
                subtract(&mut target[step + 1..], factor, &source[step + 1..]);
            }
        }
        Ok(Self { factors: a, order, swaps })
    }

    fn invertible(a: Matrix, progress: &Progress) -> Result<Self> {
        let lu = Self::of(a, progress)?;
        ensure!(lu.pivots().all(|pivot| pivot.abs() > 0.0), "the matrix is not invertible");
        Ok(lu)
    }

    fn pivots(&self) -> impl Iterator<Item = f64> {
        (0..self.factors.rows).map(|at| self.factors[(at, at)])
    }

    fn solve(&self, b: &Matrix, progress: &Progress) -> Result<Matrix> {
        let halfway =
            Triangle::UnitLower.solve(&self.factors, b.with_rows(&self.order), progress)?;
        Triangle::Upper.solve(&self.factors, halfway, progress)
    }

    /// The sign, and the logarithm of the magnitude.
    fn log_determinant(&self) -> [f64; 2] {
        let start = [if self.swaps % 2 == 1 { -1.0 } else { 1.0 }, 0.0];
        self.pivots().fold(start, |[sign, log], pivot| {
            [if pivot == 0.0 { 0.0 } else { sign * pivot.signum() }, log + pivot.abs().ln()]
        })
    }
}
