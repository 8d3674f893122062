//! Reduces a matrix to two diagonals by reflections, with one pass over it for each row.
// Constant indices are what lets the compiler make vectors of the arrays.
#![allow(clippy::needless_range_loop)]

use super::batched::Loops;
use super::matrix::{Matrix, dot, subtract};
use super::reflect::Reflection;
use crate::error::Result;

/// Rows are padded to whole groups of this many, so that no loop has a remainder.
const LANES: usize = 8;

#[derive(Default)]
pub struct Reduced {
    pub diagonal: Vec<f64>,
    pub beside: Vec<f64>,
    /// The reflections of the rows, and those of the columns if they differ.
    pub reflections: [Vec<Reflection>; 2],
}

fn padded(a: Matrix) -> Matrix {
    a.resized(a.rows, a.columns.next_multiple_of(LANES))
}

/// The normal among zeros, and the scale.
fn spread(reflection: &Option<Reflection>, len: usize) -> (Vec<f64>, f64) {
    let mut all = vec![0.0; len];
    let Some(Reflection { first, normal, scale }) = reflection else { return (all, 0.0) };
    all[*first..][..normal.len()].copy_from_slice(normal);
    (all, *scale)
}

/// The groups from that of one element on.
#[inline(always)]
fn groups(values: &[f64], from: usize) -> &[[f64; LANES]] {
    &values.as_chunks().0[from / LANES..]
}

#[inline(always)]
fn groups_mut(values: &mut [f64], from: usize) -> &mut [[f64; LANES]] {
    &mut values.as_chunks_mut().0[from / LANES..]
}

#[inline(always)]
fn total(sums: [f64; LANES]) -> f64 {
    ((sums[0] + sums[4]) + (sums[2] + sums[6])) + ((sums[1] + sums[5]) + (sums[3] + sums[7]))
}

/// Only the upper triangle is kept up to date. Each step's update, `a - v w' - w v'`, is made as the
/// next step reads the rows.
pub fn tridiagonal(loops: Loops, a: Matrix) -> Result<Reduced> {
    let (n, mut a, mut reduced) = (a.rows, padded(a), Reduced::default());
    let (width, mut v, mut w) = (a.columns, vec![0.0; a.columns], vec![0.0; a.columns]);
    for step in 0..n {
        let row = &mut a.row_mut(step)[step..n];
        subtract(row, v[step], &w[step..]);
        subtract(row, w[step], &v[step..]);
        reduced.diagonal.push(row[0]);
        if step + 1 == n {
            break;
        }
        let (reflection, beside) = Reflection::onto_first(step + 1, row[1..].to_vec());
        let ((normal, scale), mut image) = (spread(&reflection, width), vec![0.0; width]);
        loops.run(
            2 * (n - step).pow(2),
            #[inline(always)]
            || {
                for at in step + 1..n {
                    let (own, mut sums) = ([v[at], w[at]], [0.0; LANES]);
                    let vectors =
                        groups(&v, at).iter().zip(groups(&w, at)).zip(groups(&normal, at));
                    let targets = groups_mut(a.row_mut(at), at).iter_mut();
                    // The group on the diagonal has both triangles, so it stands for no other row.
                    let mut mirrored = 0.0;
                    for ((row, image), ((&v, &w), &u)) in
                        targets.zip(groups_mut(&mut image, at)).zip(vectors)
                    {
                        let (mut x, mut y) = (*row, *image);
                        for lane in 0..LANES {
                            x[lane] -= own[0] * w[lane] + own[1] * v[lane];
                            sums[lane] += x[lane] * u[lane];
                            y[lane] += mirrored * x[lane];
                        }
                        (*row, *image, mirrored) = (x, y, normal[at]);
                    }
                    image[at] += total(sums);
                }
                image.iter_mut().for_each(|value| *value *= scale);
                let along = scale / 2.0 * dot(&image, &normal);
                subtract(&mut image, along, &normal);
            },
        )?;
        (v, w) = (normal, image);
        reduced.beside.push(beside);
        reduced.reflections[0].extend(reflection);
    }
    Ok(reduced)
}

/// The matrix has no more rows than columns. Each step's update of the columns, `a - v w'`, is made as
/// the next step reads the rows.
pub fn bidiagonal(loops: Loops, a: Matrix) -> Result<Reduced> {
    let (n, len, mut a, mut reduced) = (a.rows, a.columns, padded(a), Reduced::default());
    let (width, mut v, mut w) = (a.columns, vec![0.0; n], vec![0.0; a.columns]);
    for step in 0..n {
        let row = &mut a.row_mut(step)[step..len];
        subtract(row, v[step], &w[step..]);
        let (across, diagonal) = Reflection::onto_first(step, row.to_vec());
        let (normal, scale) = spread(&across, width);
        reduced.diagonal.push(diagonal);
        reduced.reflections[0].extend(across);
        if step + 1 == n {
            break;
        }
        // The sum of the rows below, each times its element in the step's column.
        let mut image = vec![0.0; width];
        loops.run(
            4 * (n - step) * (width - step),
            #[inline(always)]
            || {
                for at in step + 1..n {
                    let (row, own, mut sums) = (a.row_mut(at), v[at], [0.0; LANES]);
                    let vectors = groups(&w, step).iter().zip(groups(&normal, step));
                    for (row, (&w, &u)) in groups_mut(row, step).iter_mut().zip(vectors) {
                        let mut x = *row;
                        for lane in 0..LANES {
                            x[lane] -= own * w[lane];
                            sums[lane] += x[lane] * u[lane];
                        }
                        *row = x;
                    }
                    let along = scale * total(sums);
                    let weight = row[step] - along * normal[step];
                    let targets =
                        groups_mut(row, step).iter_mut().zip(groups_mut(&mut image, step));
                    for ((row, image), &u) in targets.zip(groups(&normal, step)) {
                        let (mut x, mut y) = (*row, *image);
                        for lane in 0..LANES {
                            x[lane] -= along * u[lane];
                            y[lane] += weight * x[lane];
                        }
                        (*row, *image) = (x, y);
                    }
                }
            },
        )?;
        let column = (step + 1..n).map(|row| a[(row, step)]);
        let (down, beside) = Reflection::onto_first(step + 1, column.collect());
        let (normal, scale) = spread(&down, n);
        // The normal is the column, but for its first element.
        subtract(&mut image, beside, a.row(step + 1));
        image[..=step].fill(0.0);
        image.iter_mut().for_each(|value| *value *= scale);
        (v, w) = (normal, image);
        reduced.beside.push(beside);
        reduced.reflections[1].extend(down);
    }
    Ok(reduced)
}
