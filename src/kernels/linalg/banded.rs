//! Reduces a matrix to two diagonals by reflections, with one pass over it for each row.

use super::batched::Loops;
use super::lanes::{Lanes, lanes, lanes_mut};
use super::matrix::{Matrix, dot, subtract};
use super::reflect::Reflection;
use crate::error::Result;

pub struct Reduced {
    pub diagonal: Vec<f64>,
    pub beside: Vec<f64>,
    /// The reflections of the rows, and those of the columns if they differ.
    pub reflections: [Vec<Reflection>; 2],
}

impl Reduced {
    fn with_capacity(n: usize) -> Self {
        let reflections = [(); 2].map(|()| Vec::with_capacity(n));
        Self { diagonal: Vec::with_capacity(n), beside: Vec::with_capacity(n), reflections }
    }
}

/// Writes the normal among zeros, and returns the scale.
fn spread(reflection: &Option<Reflection>, all: &mut [f64]) -> f64 {
    all.fill(0.0);
    let Some(Reflection { first, normal, scale }) = reflection else { return 0.0 };
    all[*first..][..normal.len()].copy_from_slice(normal);
    *scale
}

/// Only the upper triangle is kept up to date. Each step's update, `a - v w' - w v'`, is made as the
/// next step reads the rows.
pub fn tridiagonal(loops: Loops, a: Matrix) -> Result<Reduced> {
    let (n, mut a) = (a.rows, a.padded());
    let (mut reduced, mut vectors) = (Reduced::with_capacity(n), Matrix::zeros(4, a.columns));
    let [mut v, mut w, mut normal, mut image] = vectors.rows_mut([0, 1, 2, 3]);
    for step in 0..n {
        let row = &mut a.row_mut(step)[step..n];
        subtract(row, v[step], &w[step..]);
        subtract(row, w[step], &v[step..]);
        reduced.diagonal.push(row[0]);
        if step + 1 == n {
            break;
        }
        let (reflection, beside) = Reflection::onto_first(step + 1, row[1..].to_vec());
        let scale = spread(&reflection, normal);
        loops.run(
            2 * (n - step).pow(2),
            #[inline(always)]
            || {
                image.fill(0.0);
                for at in step + 1..n {
                    let (own, mut sums) = ([v[at], w[at]], Lanes::ZERO);
                    let vectors = lanes(v, at).iter().zip(lanes(w, at)).zip(lanes(normal, at));
                    let targets = lanes_mut(a.row_mut(at), at).iter_mut().zip(lanes_mut(image, at));
                    // The lanes on the diagonal have both triangles, so they stand for no other row.
                    let (mut mirrored, factor) = (0.0, -normal[at]);
                    for ((row, image), ((&v, &w), &u)) in targets.zip(vectors) {
                        let x = row.less(own[0], w).less(own[1], v);
                        (*row, *image) = (x, image.less(mirrored, x));
                        (sums, mirrored) = (sums.plus(x, u), factor);
                    }
                    image[at] += sums.total();
                }
                image.iter_mut().for_each(|value| *value *= scale);
                let along = scale / 2.0 * dot(image, normal);
                subtract(image, along, normal);
            },
        )?;
        (v, w, normal, image) = (normal, image, v, w);
        reduced.beside.push(beside);
        reduced.reflections[0].extend(reflection);
    }
    Ok(reduced)
}

/// The matrix is square. Each step's update of the columns, `a - v w'`, is made as the next step reads
/// the rows.
pub fn bidiagonal(loops: Loops, a: Matrix) -> Result<Reduced> {
    let (n, mut a) = (a.rows, a.padded());
    let (mut reduced, mut vectors) = (Reduced::with_capacity(n), Matrix::zeros(4, a.columns));
    let [v, mut w, normal, mut image] = vectors.rows_mut([0, 1, 2, 3]);
    for step in 0..n {
        let row = &mut a.row_mut(step)[step..n];
        subtract(row, v[step], &w[step..]);
        let (across, diagonal) = Reflection::onto_first(step, row.to_vec());
        let scale = spread(&across, normal);
        reduced.diagonal.push(diagonal);
        reduced.reflections[0].extend(across);
        if step + 1 == n {
            break;
        }
        loops.run(
            4 * (n - step).pow(2),
            #[inline(always)]
            || {
                // The image is the sum of the rows below, each times its element in the step's column.
                image.fill(0.0);
                for (at, &own) in (step + 1..n).zip(&v[step + 1..]) {
                    let (row, mut sums) = (a.row_mut(at), Lanes::ZERO);
                    let vectors = lanes(w, step).iter().zip(lanes(normal, step));
                    for (row, (&w, &u)) in lanes_mut(row, step).iter_mut().zip(vectors) {
                        *row = row.less(own, w);
                        sums = sums.plus(*row, u);
                    }
                    let along = scale * sums.total();
                    let weight = along * normal[step] - row[step];
                    let targets = lanes_mut(row, step).iter_mut().zip(lanes_mut(image, step));
                    for ((row, image), &u) in targets.zip(lanes(normal, step)) {
                        let x = row.less(along, u);
                        (*row, *image) = (x, image.less(weight, x));
                    }
                }
            },
        )?;
        let column = (step + 1..n).map(|row| a[(row, step)]);
        let (down, beside) = Reflection::onto_first(step + 1, column.collect());
        let scale = spread(&down, v);
        // The normal is the column, but for its first element.
        subtract(image, beside, a.row(step + 1));
        image[..=step].fill(0.0);
        image.iter_mut().for_each(|value| *value *= scale);
        (w, image) = (image, w);
        reduced.beside.push(beside);
        reduced.reflections[1].extend(down);
    }
    Ok(reduced)
}
