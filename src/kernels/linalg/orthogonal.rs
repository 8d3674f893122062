//! Decompositions with orthogonal factors: QR, singular values and symmetric eigenvalues.

use super::batched::{for_each_matrix, matrices, side};
use super::matrix::{Matrix, dot, subtract};
use crate::error::{Result, ensure};
use crate::graph::RowRule;
use crate::kernels::base::{COMPLEX, Kernel, Progress, Registry, Setup, kernel_with_outputs};
use crate::tensor::Tensor;

/// Jacobi's method takes about ten sweeps, and passes this often over a matrix for each row.
pub const JACOBI_PASSES: usize = 20;
const MAX_SWEEPS: usize = 60;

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
            2 * rank,
            &|[a], progress| {
                Ok(householder(a.transposed(), inner, progress)?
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
        let mut outputs =
            for_each_matrix(cx, [&args[0]], shapes, rank * JACOBI_PASSES, &|[a], progress| {
                if !a.is_finite() {
                    let unknown = |shape: &&[usize]| {
                        Matrix::from_fn(1, shape.iter().product(), |_, _| f64::NAN)
                    };
                    return Ok(shapes.iter().map(unknown).collect());
                }
                let Svd { values, left, right } = Svd::of(&a, full && with_vectors, progress)?;
                Ok(vec![Matrix::vector(values), left.transposed(), right.transposed()])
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
        let mut outputs =
            for_each_matrix(cx, [&args[0]], shapes, n * JACOBI_PASSES, &|[a], progress| {
                let a = Matrix::from_fn(n, n, |row, column| a[(row.max(column), row.min(column))]);
                ensure!(a.is_finite(), "the matrix holds NaN or infinity");
                // Once the matrix is shifted until no eigenvalue is negative, its singular vectors
                // are its eigenvectors.
                let (mut shifted, _) = normalized(a.clone());
                let shift = dot(&shifted.values, &shifted.values).sqrt();
                (0..n).for_each(|at| shifted[(at, at)] += shift);
                let vectors = orthogonalize(&mut shifted, progress)?;
                let images = vectors.times(&a, progress)?;
                let values = Vec::from_iter((0..n).map(|at| dot(vectors.row(at), images.row(at))));
                let order = ascending(&values);
                Ok(vec![
                    Matrix::vector(order.iter().map(|&at| values[at])),
                    vectors.with_rows(&order).transposed(),
                ])
            })?;
        outputs.resize(2, Tensor::zeros(args[0].dtype(), [])?);
        Ok(outputs)
    })
}

/// The shortest of the best solutions. Singular values below `cutoff` of the largest count as zero.
pub fn shortest_solution(
    a: &Matrix,
    b: &Matrix,
    cutoff: f64,
    progress: &Progress,
) -> Result<Matrix> {
    if !a.is_finite() {
        return Ok(Matrix::from_fn(a.columns, b.columns, |_, _| f64::NAN));
    }
    let Svd { values, left, right } = Svd::of(a, false, progress)?;
    let mut weights = left.times(b, progress)?;
    for (row, &value) in values.iter().enumerate() {
        let inverse = if value > cutoff * values[0] { value.recip() } else { 0.0 };
        weights.row_mut(row).iter_mut().for_each(|weight| *weight *= inverse);
    }
    right.transposed().times(&weights, progress)
}

/// The first `count` columns of Q and rows of R. Both results and `a` are transposed.
fn householder(mut a: Matrix, count: usize, progress: &Progress) -> Result<[Matrix; 2]> {
    let reflect = |matrix: &mut Matrix, step: usize, normal: &[f64]| -> Result<()> {
        let scale = 2.0 / dot(normal, normal);
        for row in step..matrix.rows {
            progress.advance(2 * normal.len())?;
            let row = &mut matrix.row_mut(row)[step..];
            subtract(row, scale * dot(row, normal), normal);
        }
        Ok(())
    };
    let mut normals = Vec::new();
    for step in 0..a.rows.min(a.columns) {
        let mut normal = a.row(step)[step..].to_vec();
        if dot(&normal[1..], &normal[1..]) <= f64::MIN_POSITIVE {
            continue;
        }
        let length = dot(&normal, &normal).sqrt();
        normal[0] += if normal[0] < 0.0 { -length } else { length };
        reflect(&mut a, step, &normal)?;
        normals.push((step, normal));
    }
    let mut q = Matrix::identity(count, a.columns);
    normals.iter().rev().try_for_each(|(step, normal)| reflect(&mut q, *step, normal))?;
    Ok([
        q,
        Matrix::from_fn(
            a.rows,
            count,
            |row, column| if column > row { 0.0 } else { a[(row, column)] },
        ),
    ])
}

/// The singular values from the largest down, with their vectors as rows.
struct Svd {
    values: Vec<f64>,
    left: Matrix,
    right: Matrix,
}

impl Svd {
    fn of(a: &Matrix, full: bool, progress: &Progress) -> Result<Self> {
        let is_tall = a.rows > a.columns;
        let (mut wide, scale) = normalized(a.transposed_if(is_tall));
        let rotation = orthogonalize(&mut wide, progress)?;
        let lengths =
            Vec::from_iter((0..wide.rows).map(|at| dot(wide.row(at), wide.row(at)).sqrt()));
        let mut order = ascending(&lengths);
        order.reverse();
        // Reflections find unit vectors even for the rows that vanished, and those beyond them.
        let count = if full { wide.columns } else { wide.rows };
        let [mut long, r] = householder(wide.with_rows(&order), count, progress)?;
        for at in (0..wide.rows).filter(|&at| r[(at, at)] < 0.0) {
            long.row_mut(at).iter_mut().for_each(|value| *value = -*value);
        }
        let short = rotation.with_rows(&order);
        let (left, right) = if is_tall { (long, short) } else { (short, long) };
        Ok(Self { values: order.iter().map(|&at| lengths[at] * scale).collect(), left, right })
    }
}

/// The matrix divided by its largest magnitude, which keeps squares in range, and that divisor.
fn normalized(mut a: Matrix) -> (Matrix, f64) {
    let scale = a.values.iter().fold(f64::MIN_POSITIVE, |most, value| most.max(value.abs()));
    a.values.iter_mut().for_each(|value| *value /= scale);
    (a, scale)
}

fn ascending(values: &[f64]) -> Vec<usize> {
    let mut order = Vec::from_iter(0..values.len());
    order.sort_by(|&a, &b| values[a].total_cmp(&values[b]));
    order
}

/// Jacobi's method: rotates pairs of rows until all are orthogonal, and gives the whole rotation.
fn orthogonalize(a: &mut Matrix, progress: &Progress) -> Result<Matrix> {
    let (n, tolerance) = (a.rows, f64::EPSILON * (a.columns as f64).sqrt());
    let mut rotation = Matrix::identity(n, n);
    for _ in 0..MAX_SWEEPS {
        let mut settled = true;
        for pair in (0..n).flat_map(|first| (first + 1..n).map(move |second| [first, second])) {
            progress.advance(4 * a.columns + 50)?;
            let [x, y] = pair.map(|row| a.row(row));
            let (xx, yy, xy) = (dot(x, x), dot(y, y), dot(x, y));
            if xy.abs() <= tolerance * (xx * yy).sqrt() || xx * yy < f64::MIN_POSITIVE {
                continue;
            }
            settled = false;
            let (sin, cos) = ((2.0 * xy / (yy - xx)).atan() / 2.0).sin_cos();
            for [x, y] in [a.rows_mut(pair), rotation.rows_mut(pair)] {
                for (x, y) in x.iter_mut().zip(y) {
                    (*x, *y) = (cos * *x - sin * *y, sin * *x + cos * *y);
                }
            }
        }
        if settled {
            break;
        }
    }
    Ok(rotation)
}
