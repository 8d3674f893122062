//! Householder reflections and Givens rotations, from which the orthogonal decompositions are made.

use super::matrix::{Matrix, dot, subtract};
use crate::error::Result;
use crate::kernels::base::Progress;
use crate::kernels::simd::Simd;

/// What the loops of a decomposition run with.
#[derive(Clone, Copy)]
pub struct Loops<'a> {
    pub simd: Simd,
    pub progress: &'a Progress<'a>,
}

impl Loops<'_> {
    /// Runs a loop of that much work, compiled for the instruction set.
    #[inline(always)]
    pub fn run(self, work: usize, body: impl FnOnce()) -> Result<()> {
        self.progress.advance(work / 4 + 20)?;
        self.simd.vectorize::<f32>(body);
        Ok(())
    }
}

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
        if tail <= f64::MIN_POSITIVE {
            return (None, head);
        }
        let length = (head * head + tail).sqrt();
        let image = if head < 0.0 { length } else { -length };
        normal[0] -= image;
        let scale = 2.0 / (normal[0] * normal[0] + tail);
        (Some(Self { first, normal, scale }), image)
    }

    /// Reflects each row from `top` on.
    pub fn of_rows(&self, loops: Loops, matrix: &mut Matrix, top: usize) -> Result<()> {
        let (Self { first, normal, scale }, width) = (self, matrix.columns);
        loops.run(
            2 * (matrix.rows - top) * normal.len(),
            #[inline(always)]
            || {
                for row in matrix.values[top * width..].chunks_exact_mut(width) {
                    let row = &mut row[*first..];
                    subtract(row, scale * dot(row, normal), normal);
                }
            },
        )
    }

    /// Reflects each column from `left` on.
    pub fn of_columns(&self, loops: Loops, matrix: &mut Matrix, left: usize) -> Result<()> {
        let (Self { first, normal, scale }, width) = (self, matrix.columns);
        let (rows, mut sums) = (&mut matrix.values[first * width..], vec![0.0; width - left]);
        loops.run(
            2 * rows.len(),
            #[inline(always)]
            || {
                for (row, weight) in rows.chunks_exact(width).zip(normal) {
                    subtract(&mut sums, -weight, &row[left..]);
                }
                for (row, weight) in rows.chunks_exact_mut(width).zip(normal) {
                    subtract(&mut row[left..], scale * weight, &sums);
                }
            },
        )
    }

    /// The first `count` columns of the product of some reflections, as rows of that length. Each
    /// reflection must begin later than the one before.
    pub fn product(loops: Loops, all: &[Self], count: usize, len: usize) -> Result<Matrix> {
        let mut rows = Matrix::identity(count, len);
        all.iter().rev().try_for_each(|it| it.of_rows(loops, &mut rows, it.first.min(count)))?;
        Ok(rows)
    }
}

#[derive(Clone, Copy)]
pub struct Rotation {
    pub cos: f64,
    pub sin: f64,
}

impl Rotation {
    /// The rotation that leaves a pair only its first element, and that element.
    pub fn onto_first(x: f64, y: f64) -> (Self, f64) {
        match (x * x + y * y).sqrt() {
            0.0 => (Self { cos: 1.0, sin: 0.0 }, x),
            length => (Self { cos: x / length, sin: y / length }, length),
        }
    }

    #[inline(always)]
    pub fn of(self, x: f64, y: f64) -> (f64, f64) {
        (self.cos * x + self.sin * y, self.cos * y - self.sin * x)
    }

    /// Rotates two rows, if there are vectors to keep.
    pub fn of_rows(
        self,
        loops: Loops,
        vectors: &mut Option<Matrix>,
        rows: [usize; 2],
    ) -> Result<()> {
        let Some(vectors) = vectors else { return loops.progress.advance(20) };
        let [first, second] = vectors.rows_mut(rows);
        loops.run(
            2 * first.len(),
            #[inline(always)]
            move || {
                for (x, y) in first.iter_mut().zip(second) {
                    (*x, *y) = self.of(*x, *y);
                }
            },
        )
    }
}
