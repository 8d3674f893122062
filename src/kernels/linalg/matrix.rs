//! One dense matrix of `f64`, for the solvers and decompositions.

use std::ops::{Index, IndexMut};

use super::lanes::LANES;
use crate::error::Result;
use crate::kernels::base::{Number, Progress};

/// A sum of squares that is no larger may have lost terms to underflow. In a
/// [normalized](Matrix::normalized) matrix it is negligible.
pub const TINY_SQUARES: f64 = 1e-280;

#[derive(Clone)]
pub struct Matrix {
    pub rows: usize,
    pub columns: usize,
    /// The elements are in row-major order.
    pub values: Vec<f64>,
}

impl Matrix {
    pub fn from_fn(rows: usize, columns: usize, f: impl Fn(usize, usize) -> f64) -> Self {
        let mut values = Vec::with_capacity(rows * columns);
        (0..rows).for_each(|row| values.extend((0..columns).map(|column| f(row, column))));
        Self { rows, columns, values }
    }

    pub fn zeros(rows: usize, columns: usize) -> Self {
        Self { rows, columns, values: vec![0.0; rows * columns] }
    }

    pub fn identity(rows: usize, columns: usize) -> Self {
        Self::from_fn(rows, columns, |row, column| f64::from(row == column))
    }

    pub fn vector(values: impl IntoIterator<Item = f64>) -> Self {
        let values = Vec::from_iter(values);
        Self { rows: 1, columns: values.len(), values }
    }

    pub fn row(&self, row: usize) -> &[f64] {
        &self.values[row * self.columns..][..self.columns]
    }

    pub fn row_mut(&mut self, row: usize) -> &mut [f64] {
        &mut self.values[row * self.columns..][..self.columns]
    }

    /// Borrows different rows at once.
    pub fn rows_mut<const N: usize>(&mut self, rows: [usize; N]) -> [&mut [f64]; N] {
        let ranges = rows.map(|row| row * self.columns..(row + 1) * self.columns);
        self.values.get_disjoint_mut(ranges).expect("the rows differ")
    }

    pub fn with_rows(&self, order: &[usize]) -> Self {
        Self::from_fn(order.len(), self.columns, |row, column| self[(order[row], column)])
    }

    /// The same elements at the top left of a matrix of zeros that is at least as large.
    pub fn resized(&self, rows: usize, columns: usize) -> Self {
        let mut larger = Self::zeros(rows, columns);
        for row in 0..self.rows {
            larger.row_mut(row)[..self.columns].copy_from_slice(self.row(row));
        }
        larger
    }

    /// The matrix divided by its largest finite magnitude, which keeps squares in range, and that divisor.
    pub fn normalized(mut self) -> (Self, f64) {
        // Magnitudes are ordered as their bits are, and integers are quicker to compare.
        let sizes = self.values.iter().map(|value| value.abs().to_bits());
        let finite = sizes.map(|size| if size < f64::INFINITY.to_bits() { size } else { 0 });
        let scale = f64::from_bits(finite.fold(f64::MIN_POSITIVE.to_bits(), u64::max));
        self.values.iter_mut().for_each(|value| *value /= scale);
        (self, scale)
    }

    /// Adds columns of zeros, up to a whole number of [`LANES`].
    pub fn padded(self) -> Self {
        match self.columns.next_multiple_of(LANES) {
            columns if columns == self.columns => self,
            columns => self.resized(self.rows, columns),
        }
    }

    pub fn transposed(&self) -> Self {
        // Going by squares uses each cache line of both matrices whole.
        const SIDE: usize = 8;
        let (rows, columns) = (self.columns, self.rows);
        let mut values = vec![0.0; self.values.len()];
        for first in (0..columns).step_by(SIDE) {
            for (row, to) in values.chunks_exact_mut(columns).enumerate() {
                let from = self.values[first * rows + row..].iter().step_by(rows);
                to[first..].iter_mut().take(SIDE).zip(from).for_each(|(to, from)| *to = *from);
            }
        }
        Self { rows, columns, values }
    }

    pub fn transposed_if(&self, transpose: bool) -> Self {
        if transpose { self.transposed() } else { self.clone() }
    }

    pub fn times(&self, other: &Self, progress: &Progress) -> Result<Self> {
        let other = other.transposed();
        let mut values = Vec::with_capacity(self.rows * other.rows);
        for row in 0..self.rows {
            progress.advance(other.values.len())?;
            values.extend((0..other.rows).map(|column| dot(self.row(row), other.row(column))));
        }
        Ok(Self { rows: self.rows, columns: other.rows, values })
    }

    pub fn is_finite(&self) -> bool {
        self.values.iter().all(|value| value.is_finite())
    }
}

impl Index<(usize, usize)> for Matrix {
    type Output = f64;

    fn index(&self, (row, column): (usize, usize)) -> &f64 {
        &self.values[row * self.columns + column]
    }
}

impl IndexMut<(usize, usize)> for Matrix {
    fn index_mut(&mut self, (row, column): (usize, usize)) -> &mut f64 {
        &mut self.values[row * self.columns + column]
    }
}

/// Keeps several sums, so that the loop can be vectorized.
#[inline(always)]
pub fn dot<T: Number>(left: &[T], right: &[T]) -> T {
    const WAYS: usize = 16;
    let len = left.len().min(right.len());
    let ((left, left_rest), (right, right_rest)) =
        (left[..len].as_chunks::<WAYS>(), right[..len].as_chunks::<WAYS>());
    let rest = left_rest.iter().zip(right_rest).fold(T::ZERO, |sum, (a, b)| sum.plus(a.times(*b)));
    if left.is_empty() {
        return rest;
    }
    let mut sums = [T::ZERO; WAYS];
    for (a, b) in left.iter().zip(right) {
        for (way, sum) in sums.iter_mut().enumerate() {
            *sum = sum.plus(a[way].times(b[way]));
        }
    }
    sums.into_iter().fold(rest, T::plus)
}

/// `target -= factor * source`
#[inline(always)]
pub fn subtract(target: &mut [f64], factor: f64, source: &[f64]) {
    target.iter_mut().zip(source).for_each(|(target, source)| *target -= factor * source);
}
