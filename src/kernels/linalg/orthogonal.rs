//! Decompositions with orthogonal factors: QR, singular values and symmetric eigenvalues.

use super::batched::{Loops, for_each_matrix, matrices, side};
use super::matrix::Matrix;
use super::reflect::Reflection;
use super::spectral::{PASSES, Svd, eigen};
use crate::error::{Result, ensure};
use crate::graph::RowRule;
use crate::kernels::base::{COMPLEX, Kernel, Registry, Setup, kernel_with_outputs};
use crate::tensor::Tensor;

pub fn register(ops: &mut Registry) {
    ops.add("Qr", 1, qr).outputs(&["q", "r"]).keeps_rows_apart(RowRule::MATRICES);
    ops.add("Svd", 1, svd).outputs(&["s", "u", "v"]).keeps_rows_apart(RowRule::MATRICES);
    ops.add("SelfAdjointEigV2", 1, eigenvalues)
        .outputs(&["e", "v"])
        .keeps_rows_apart(RowRule::MATRICES);
    ops.lack_dtypes(COMPLEX, &["Qr", "SelfAdjointEigV2", "Svd"]);
}

fn qr(setup: &Setup) -> Result<Kernel> {
    let full = setup.get_or("full_matrices", false)?;
    kernel_with_outputs(move |args, cx| {
        let (_, [rows, columns]) = matrices(&args[0])?;
        let rank = rows.min(columns);
        let inner = if full { rows } else { rank };
        for_each_matrix(
            cx,
            [&args[0]],
            &[&[rows, inner], &[inner, columns]],
            rank / 2,
            &|[a], loops| {
                Ok(householder(loops, a.transposed(), inner)?
                    .map(|factor| factor.transposed())
                    .into())
            },
        )
    })
}

fn svd(setup: &Setup) -> Result<Kernel> {
    let (with_vectors, full) =
        (setup.get_or("compute_uv", true)?, setup.get_or("full_matrices", false)?);
    kernel_with_outputs(move |args, cx| {
        let (_, [rows, columns]) = matrices(&args[0])?;
        let rank = rows.min(columns);
        let [left, right] = [rows, columns].map(|len| [len, if full { len } else { rank }]);
        let shapes: &[&[usize]] = if with_vectors { &[&[rank], &left, &right] } else { &[&[rank]] };
        let mut outputs = for_each_matrix(cx, [&args[0]], shapes, rank * PASSES, &|[a], loops| {
            if !a.is_finite() {
                let unknown =
                    |shape: &&[usize]| Matrix::from_fn(1, shape.iter().product(), |_, _| f64::NAN);
                return Ok(shapes.iter().map(unknown).collect());
            }
            let Svd { values, vectors } = Svd::of(loops, &a, with_vectors, full)?;
            let vectors = vectors.iter().flatten().map(Matrix::transposed);
            Ok([Matrix::vector(values)].into_iter().chain(vectors).collect())
        })?;
        outputs.resize(3, Tensor::zeros(args[0].dtype(), [])?);
        Ok(outputs)
    })
}

fn eigenvalues(setup: &Setup) -> Result<Kernel> {
    let with_vectors = setup.get_or("compute_v", true)?;
    kernel_with_outputs(move |args, cx| {
        let n = side(&args[0])?;
        let shapes: &[&[usize]] = if with_vectors { &[&[n], &[n, n]] } else { &[&[n]] };
        let mut outputs = for_each_matrix(cx, [&args[0]], shapes, n * PASSES, &|[a], loops| {
            let a = Matrix::from_fn(n, n, |row, column| a[(row.max(column), row.min(column))]);
            ensure!(a.is_finite(), "the matrix holds NaN or infinity");
            let (values, vectors) = eigen(loops, a, with_vectors)?;
            Ok([Matrix::vector(values)]
                .into_iter()
                .chain(vectors.map(|it| it.transposed()))
                .collect())
        })?;
        outputs.resize(2, Tensor::zeros(args[0].dtype(), [])?);
        Ok(outputs)
    })
}

/// The shortest of the best solutions. Singular values below `cutoff` of the largest count as zero.
pub fn shortest_solution(loops: Loops, a: &Matrix, b: &Matrix, cutoff: f64) -> Result<Matrix> {
    let decomposition = a.is_finite().then(|| Svd::of(loops, a, true, false)).transpose()?;
    let Some(Svd { values, vectors: Some([left, right]) }) = decomposition else {
        return Ok(Matrix::from_fn(a.columns, b.columns, |_, _| f64::NAN));
    };
    let mut weights = left.times(b, loops.progress)?;
    for (row, &value) in values.iter().enumerate() {
        let inverse = if value > cutoff * values[0] { value.recip() } else { 0.0 };
        weights.row_mut(row).iter_mut().for_each(|weight| *weight *= inverse);
    }
    right.transposed().times(&weights, loops.progress)
}

/// The first `count` columns of Q and rows of R. Both results and `a` are transposed.
fn householder(loops: Loops, a: Matrix, count: usize) -> Result<[Matrix; 2]> {
    let (mut a, scale) = a.normalized();
    let reflections = Reflection::triangulate(loops, &mut a)?;
    let upper = |row, column| if column > row { 0.0 } else { a[(row, column)] * scale };
    let q = Reflection::product(loops, &reflections, count, a.columns)?;
    Ok([q, Matrix::from_fn(a.rows, count, upper)])
}
