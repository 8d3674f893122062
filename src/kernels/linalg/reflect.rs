//! Householder reflections.
// Constant indices are what lets the compiler keep the arrays in registers.
#![allow(clippy::needless_range_loop)]

use std::array::from_fn;

use parking_lot::Mutex;

use super::batched::Loops;
use super::lanes::{LANES, Lanes, lanes, lanes_mut};
use super::matrix::{Matrix, TINY_SQUARES, dot, subtract};
use crate::error::Result;

/// The elements of the reflections that are applied to a row in one go. They stay in L2.
const CACHED: usize = 1 << 16;
/// The rows that are reflected together, and the reflections of a [`Block`].
const TILE: usize = 4;

/// `x - scale * normal * (normal · x)`, on the elements from `first` on.
pub struct Reflection {
    pub first: usize,
    pub normal: Vec<f64>,
    pub scale: f64,
}

impl Reflection {
    /// The reflection that leaves a vector only its first element, unless none is needed, and that
    /// element.
    pub fn onto_first(first: usize, mut normal: Vec<f64>) -> (Option<Self>, f64) {
        let (head, tail) = (normal[0], dot(&normal[1..], &normal[1..]));
        if tail <= TINY_SQUARES {
            return (None, head);
        }
        let length = (head * head + tail).sqrt();
        let image = if head < 0.0 { length } else { -length };
        normal[0] -= image;
        let scale = 2.0 / (normal[0] * normal[0] + tail);
        (Some(Self { first, normal, scale }), image)
    }

    /// Reflects each row of `width` by each of some reflections in turn. With `is_upper`, the rows are
    /// those of the identity after some later reflections, so a reflection leaves those above its first.
    fn of_rows(
        loops: Loops,
        all: &[&Self],
        (rows, width): (&mut [f64], usize),
        is_upper: bool,
    ) -> Result<()> {
        if rows.len() <= width || width < 4 * LANES {
            return loops.run(
                2 * rows.len() * all.len(),
                #[inline(always)]
                || {
                    for row in rows.chunks_exact_mut(width) {
                        for Self { first, normal, scale } in all {
                            let row = &mut row[*first..];
                            subtract(row, scale * dot(row, normal), normal);
                        }
                    }
                },
            );
        }
        let (simd, len) = (loops.simd, rows.len());
        let tiles = Vec::from_iter(rows.chunks_mut(TILE * width).map(Mutex::new));
        all.chunks(CACHED.div_ceil(width).next_multiple_of(TILE)).try_for_each(|some| {
            let blocks = Vec::from_iter(some.chunks(TILE).map(|few| Block::new(few, width)));
            let top = blocks.iter().map(|it| it.first / TILE).min().filter(|_| is_upper);
            let tiles = &tiles[top.unwrap_or(0).min(tiles.len())..];
            loops.for_each(tiles.len(), len * some.len() / 8, &|tile| {
                let rows = &mut **tiles[tile].lock();
                simd.vectorize::<f32>(
                    #[inline(always)]
                    || {
                        for block in &blocks {
                            if rows.len() == TILE * width {
                                block.reflect::<TILE>(rows);
                                continue;
                            }
                            for row in rows.chunks_exact_mut(width) {
                                block.reflect::<1>(row);
                            }
                        }
                    },
                )
            })
        })
    }

    /// Reflects the rows of a matrix until it is lower triangular, and returns the reflections. What is
    /// left above the diagonal means nothing.
    pub fn triangulate(loops: Loops, a: &mut Matrix) -> Result<Vec<Self>> {
        let (width, steps) = (a.columns, a.rows.min(a.columns));
        let mut all = Vec::with_capacity(steps);
        let panel = if steps <= 32 * TILE { TILE } else { 2 * TILE };
        for top in (0..steps).step_by(panel) {
            let (earlier, end) = (all.len(), steps.min(top + panel));
            for step in top..end {
                let own = Vec::from_iter(&all[earlier..]);
                Self::of_rows(loops, &own, (a.row_mut(step), width), false)?;
                let reflection;
                (reflection, a[(step, step)]) = Self::onto_first(step, a.row(step)[step..].into());
                all.extend(reflection);
            }
            let below = (&mut a.values[end * width..], width);
            Self::of_rows(loops, &Vec::from_iter(&all[earlier..]), below, false)?;
        }
        Ok(all)
    }

    /// The first `count` columns of the product of some reflections, as rows of that length. Each
    /// reflection must begin later than the one before.
    pub fn product(loops: Loops, all: &[Self], count: usize, len: usize) -> Result<Matrix> {
        let (mut rows, all) = (Matrix::identity(count, len), Vec::from_iter(all.iter().rev()));
        Self::of_rows(loops, &all, (&mut rows.values, len.max(1)), true).map(|()| rows)
    }

    /// Multiplies each row by the product of some reflections.
    pub fn undo(loops: Loops, all: &[Self], rows: &mut Matrix) -> Result<()> {
        let all = Vec::from_iter(all.iter().rev());
        Self::of_rows(loops, &all, (&mut rows.values, rows.columns), false)
    }
}

/// A few reflections that rows go through in two passes, instead of two for each.
struct Block {
    /// The normals as rows, from the column `first` on. Zeros stand for any that the block lacks.
    normals: Matrix,
    first: usize,
    scales: [f64; TILE],
    /// The product of each normal with each earlier one.
    overlaps: [[f64; TILE]; TILE],
}

impl Block {
    fn new(all: &[&Reflection], width: usize) -> Self {
        let first = all.iter().map(|it| it.first).min().unwrap_or(0);
        let (mut normals, mut scales) = (Matrix::zeros(TILE, width - first), [0.0; TILE]);
        for (at, it) in all.iter().enumerate() {
            normals.row_mut(at)[it.first - first..].copy_from_slice(&it.normal);
            scales[at] = it.scale;
        }
        let overlap = |i, j| if j < i { dot(normals.row(i), normals.row(j)) } else { 0.0 };
        Self { overlaps: from_fn(|i| from_fn(|j| overlap(i, j))), normals, first, scales }
    }

    #[inline(always)]
    fn reflect<const ROWS: usize>(&self, rows: &mut [f64]) {
        let (odd, mut rows) =
            (self.normals.columns % LANES, rows.chunks_exact_mut(rows.len() / ROWS));
        let mut rows: [_; ROWS] =
            from_fn(|_| rows.next().expect("there are so many")[self.first..].split_at_mut(odd));
        let heads: [_; TILE] = from_fn(|at| &self.normals.row(at)[..odd]);
        let count = self.normals.columns / LANES;
        let normals: [_; TILE] = from_fn(|at| &lanes(&self.normals.row(at)[odd..], 0)[..count]);
        let mut sums = [[Lanes::ZERO; TILE]; ROWS];
        let bodies: [_; ROWS] = from_fn(|row| &lanes(rows[row].1, 0)[..count]);
        for group in 0..count {
            let normals: [_; TILE] = from_fn(|at| normals[at][group]);
            for row in 0..ROWS {
                let x = bodies[row][group];
                sums[row] = from_fn(|at| sums[row][at].plus(x, normals[at]));
            }
        }
        // Each reflection meets the row as the earlier ones have left it.
        let mut factors = [[0.0; TILE]; ROWS];
        for (((head, _), sums), factors) in rows.iter_mut().zip(sums).zip(&mut factors) {
            for at in 0..TILE {
                let earlier = dot(&factors[..at], &self.overlaps[at]);
                factors[at] = self.scales[at] * (sums[at].total() + dot(head, heads[at]) - earlier);
            }
            (0..TILE).for_each(|at| subtract(head, factors[at], heads[at]));
        }
        let bodies = rows.map(|(_, body)| &mut lanes_mut(body, 0)[..count]);
        for group in 0..count {
            let normals: [_; TILE] = from_fn(|at| normals[at][group]);
            for row in 0..ROWS {
                let mut x = bodies[row][group];
                for at in 0..TILE {
                    x = x.less(factors[row][at], normals[at]);
                }
                bodies[row][group] = x;
            }
        }
    }
}
