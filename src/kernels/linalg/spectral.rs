//! Symmetric eigenvalues and singular values: reflections reduce the matrix to two diagonals, and the
//! implicit QR method with Wilkinson's shift reduces those to one.

use super::banded::{Reduced, bidiagonal, tridiagonal};
use super::batched::Loops;
use super::matrix::Matrix;
use super::reflect::Reflection;
use super::rotate::{Rotated, Rotation};
use crate::error::{Result, ensure};

/// About how often either method passes over a matrix for each of its rows.
pub const PASSES: usize = 2;
/// A value takes about two sweeps.
const MAX_SWEEPS_PER_VALUE: usize = 60;

/// The eigenvalues from the least up, and perhaps their vectors as rows.
pub fn eigen(loops: Loops, a: Matrix, with_vectors: bool) -> Result<(Vec<f64>, Option<Matrix>)> {
    let (n, (a, scale)) = (a.rows, a.normalized());
    let Reduced { diagonal, beside, reflections: [reflections, _] } = tridiagonal(loops, a)?;
    let vectors = with_vectors.then(|| Reflection::product(loops, &reflections, n, n));
    let (mut vectors, mut bands) =
        (vectors.transpose()?.map(Rotated::new), Bands::new(diagonal, beside));
    while let Some([low, high]) = bands.unreduced()? {
        let Bands { diagonal: d, beside: e, .. } = &mut bands;
        let (mut x, mut bulge) = (d[low] - nearer_root(d[high - 1], e[high - 1], d[high]), e[low]);
        for at in low..high {
            let (rotation, length) = Rotation::onto_first(x, bulge);
            if at > low {
                e[at - 1] = length;
            }
            let ((p, r), (q, s)) = (rotation.of(d[at], e[at]), rotation.of(e[at], d[at + 1]));
            ((d[at], e[at]), d[at + 1]) = (rotation.of(p, q), rotation.of(r, s).1);
            if at + 1 < high {
                (bulge, e[at + 1]) = rotation.of(0.0, e[at + 1]);
            }
            x = e[at];
            Rotated::rotate(&mut vectors, loops, rotation, [at, at + 1])?;
        }
    }
    let order = ascending(&bands.diagonal);
    let values = order.iter().map(|&at| bands.diagonal[at] * scale).collect();
    Ok((values, vectors.map(|vectors| vectors.finish(loops, &order)).transpose()?))
}

/// The singular values from the largest down, with their vectors as rows.
pub struct Svd {
    pub values: Vec<f64>,
    /// The left and the right ones.
    pub vectors: Option<[Matrix; 2]>,
}

impl Svd {
    /// With `full`, the longer vectors are completed to a basis.
    pub fn of(loops: Loops, a: &Matrix, with_vectors: bool, full: bool) -> Result<Self> {
        let is_tall = a.rows > a.columns;
        let (mut wide, scale) = a.transposed_if(is_tall).normalized();
        let (n, len) = (wide.rows, wide.columns);
        // The short side is rotated many times over, so the long side is reflected away first.
        let narrowing = (len > n).then(|| Reflection::triangulate(loops, &mut wide)).transpose()?;
        if narrowing.is_some() {
            wide = Matrix::from_fn(n, n, |i, j| if j > i { 0.0 } else { wide[(i, j)] });
        }
        let Reduced { diagonal, beside, reflections } = bidiagonal(loops, wide)?;
        let [long, short] = reflections.map(|all| {
            with_vectors.then(|| Reflection::product(loops, &all, n, n).map(Rotated::new))
        });
        let (mut long, mut short) = (long.transpose()?, short.transpose()?);
        let mut bands = Bands::new(diagonal, beside);
        while let Some(block) = bands.unreduced()? {
            bands.sweep_bidiagonal(loops, block, &mut long, &mut short)?;
        }

        let magnitudes = Vec::from_iter(bands.diagonal.iter().map(|value| -value.abs()));
        let order = ascending(&magnitudes);
        let finish = |(long, short): (Rotated, Rotated)| -> Result<_> {
            let (mut long, short) = (long.finish(loops, &order)?, short.finish(loops, &order)?);
            for row in (0..n).filter(|&row| bands.diagonal[order[row]] < 0.0) {
                long.row_mut(row).iter_mut().for_each(|value| *value = -*value);
            }
            if let Some(narrowing) = narrowing {
                long = long.resized(if full { len } else { n }, len);
                (n..long.rows).for_each(|at| long[(at, at)] = 1.0);
                Reflection::undo(loops, &narrowing, &mut long)?;
            }
            Ok(if is_tall { [long, short] } else { [short, long] })
        };
        let vectors = long.zip(short).map(finish).transpose()?;
        Ok(Self { values: order.iter().map(|&at| -magnitudes[at] * scale).collect(), vectors })
    }
}

/// A symmetric tridiagonal matrix, or an upper bidiagonal one.
struct Bands {
    diagonal: Vec<f64>,
    beside: Vec<f64>,
    /// A magnitude that is lost in the rounding of the whole matrix.
    negligible: f64,
    sweeps_left: usize,
}

impl Bands {
    fn new(diagonal: Vec<f64>, beside: Vec<f64>) -> Self {
        let largest = diagonal.iter().chain(&beside).fold(0.0, |most, value| value.abs().max(most));
        let (negligible, sweeps_left) =
            (f64::EPSILON * largest, MAX_SWEEPS_PER_VALUE * diagonal.len());
        Self { diagonal, beside, negligible, sweeps_left }
    }

    /// The first and the last row of the lowest block that is not yet diagonal.
    fn unreduced(&mut self) -> Result<Option<[usize; 2]>> {
        let Self { diagonal: d, beside: e, negligible, sweeps_left } = self;
        let is_cut =
            |at: usize| e[at].abs() <= f64::EPSILON * (d[at].abs() + d[at + 1].abs() + *negligible);
        let high = (0..e.len()).rfind(|&at| !is_cut(at)).map_or(0, |at| at + 1);
        let low = (0..high).rfind(|&at| is_cut(at)).map_or(0, |at| at + 1);
        e.truncate(high);
        low.checked_sub(1).into_iter().for_each(|above| e[above] = 0.0);
        ensure!(high == 0 || *sweeps_left > 0, "the decomposition does not converge");
        *sweeps_left = sweeps_left.saturating_sub(1);
        Ok((high > 0).then_some([low, high]))
    }

    fn sweep_bidiagonal(
        &mut self,
        loops: Loops,
        [low, high]: [usize; 2],
        left: &mut Option<Rotated>,
        right: &mut Option<Rotated>,
    ) -> Result<()> {
        let Self { diagonal: d, beside: e, negligible, .. } = self;
        // A zero on the diagonal would stop the sweep, so its row or column is cleared instead.
        if let Some(zero) = (low..=high).find(|&at| d[at].abs() <= *negligible) {
            let mut stray = std::mem::take(&mut e[zero.min(high - 1)]);
            d[zero] = 0.0;
            let (others, vectors): (Vec<_>, _) = match zero < high {
                true => {
                    ((zero + 1..=high).map(|at| (at, (at < high).then_some(at))).collect(), left)
                }
                false => {
                    ((low..high).rev().map(|at| (at, (at > low).then(|| at - 1))).collect(), right)
                }
            };
            for (at, next) in others {
                let rotation;
                (rotation, d[at]) = Rotation::onto_first(d[at], stray);
                next.into_iter().for_each(|next| (e[next], stray) = rotation.of(e[next], 0.0));
                Rotated::rotate(vectors, loops, rotation, [at, zero])?;
            }
            return Ok(());
        }
        let (above, last) = (if high - 1 > low { e[high - 2] } else { 0.0 }, e[high - 1]);
        let corner = [d[high - 1].powi(2) + above * above, d[high].powi(2) + last * last];
        let shift = nearer_root(corner[0], d[high - 1] * last, corner[1]);
        let (mut x, mut bulge) = (d[low] * d[low] - shift, d[low] * e[low]);
        for at in low..high {
            let (mut rotation, length) = Rotation::onto_first(x, bulge);
            if at > low {
                e[at - 1] = length;
            }
            ((x, e[at]), (bulge, d[at + 1])) =
                (rotation.of(d[at], e[at]), rotation.of(0.0, d[at + 1]));
            Rotated::rotate(right, loops, rotation, [at, at + 1])?;
            (rotation, d[at]) = Rotation::onto_first(x, bulge);
            (x, d[at + 1]) = rotation.of(e[at], d[at + 1]);
            if at + 1 < high {
                (bulge, e[at + 1]) = rotation.of(0.0, e[at + 1]);
            }
            Rotated::rotate(left, loops, rotation, [at, at + 1])?;
        }
        e[high - 1] = x;
        Ok(())
    }
}

/// The eigenvalue of `[[a, b], [b, c]]` that is nearer to `c`. `b` is not 0.
fn nearer_root(a: f64, b: f64, c: f64) -> f64 {
    let half = (a - c) / 2.0;
    c - b * b / (half + (half * half + b * b).sqrt().copysign(half))
}

fn ascending(values: &[f64]) -> Vec<usize> {
    let mut order = Vec::from_iter(0..values.len());
    order.sort_by(|&a, &b| values[a].total_cmp(&values[b]));
    order
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::kernels::base::for_each_context;
    use crate::kernels::linalg::matrix::dot;

    /// Full, sparse, graded and of low rank by turns, so that blocks split and diagonals have zeros.
    fn matrix(rng: &mut fastrand::Rng, case: usize, rows: usize, columns: usize) -> Matrix {
        let noise = Vec::from_iter((0..rows * columns + rows + columns).map(|_| rng.f64() - 0.5));
        Matrix::from_fn(rows, columns, |row, column| {
            match (case % 5, noise[row * columns + column]) {
                (0, x) => x * 1e150,
                (1, x) => (x * 2.5).trunc(),
                (2, x) => x * 0.01f64.powi((row + column) as i32),
                (3, _) => noise[row] * noise[rows + column],
                _ => f64::from(row.abs_diff(column) == 1),
            }
        })
    }

    /// Checks that both sets of vectors are orthonormal, and with the values make up the matrix.
    fn assert_decomposes(a: &Matrix, values: &[f64], [left, right]: [&Matrix; 2]) {
        for vectors in [left, right] {
            for (i, j) in (0..vectors.rows).flat_map(|i| (0..=i).map(move |j| (i, j))) {
                assert!((dot(vectors.row(i), vectors.row(j)) - f64::from(i == j)).abs() < 1e-13);
            }
        }
        let largest = values.iter().fold(0.0, |most, value| value.abs().max(most));
        for (at, value) in a.values.iter().enumerate() {
            let term =
                |k: usize| left[(k, at / a.columns)] * values[k] * right[(k, at % a.columns)];
            assert!(((0..values.len()).map(term).sum::<f64>() - value).abs() <= 1e-13 * largest);
        }
    }

    #[test]
    fn the_factors_are_orthonormal_and_make_up_the_matrix() {
        for_each_context(|cx| {
            let (rng, progress) = (&mut fastrand::Rng::with_seed(5), &cx.progress());
            let loops = Loops { simd: cx.simd, progress, share: None };
            for case in 0..60 {
                let (rows, columns) = (rng.usize(1..24 + case / 2), rng.usize(1..24 + case / 2));
                let a = matrix(rng, case, rows, columns);
                let Svd { values, vectors } = Svd::of(loops, &a, true, case % 2 == 0).unwrap();
                assert!(values.is_sorted_by(|a, b| a >= b && *b >= 0.0));
                assert_decomposes(&a, &values, vectors.unwrap().each_ref());
                assert_eq!(Svd::of(loops, &a, false, false).unwrap().values, values);

                let a = matrix(rng, case, rows, rows);
                let a = Matrix::from_fn(rows, rows, |i, j| a[(i.max(j), i.min(j))]);
                let (values, vectors) = eigen(loops, a.clone(), true).unwrap();
                assert!(values.is_sorted());
                assert_decomposes(&a, &values, [&vectors.unwrap(); 2]);
            }
        });
    }
}
