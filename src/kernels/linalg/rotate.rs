//! Givens rotations.

use parking_lot::Mutex;

use super::batched::Loops;
use super::matrix::{Matrix, TINY_SQUARES};
use crate::error::Result;

/// The columns that a sequence of rotations goes through at a time, in registers.
const STRIP: usize = 32;
/// How many rotations are put off for each row.
const PENDING: usize = 16;

#[derive(Clone, Copy)]
pub struct Rotation {
    pub cos: f64,
    pub sin: f64,
}

impl Rotation {
    /// The rotation that leaves a pair only its first element, and that element.
    pub fn onto_first(x: f64, y: f64) -> (Self, f64) {
        let squares = x * x + y * y;
        match if squares > TINY_SQUARES { squares.sqrt() } else { x.hypot(y) } {
            0.0 => (Self { cos: 1.0, sin: 0.0 }, x),
            length => (Self { cos: x / length, sin: y / length }, length),
        }
    }

    #[inline(always)]
    pub fn of(self, x: f64, y: f64) -> (f64, f64) {
        (self.cos * x + self.sin * y, self.cos * y - self.sin * x)
    }
}

/// A row's part of a strip. It is aligned, so that no load spans two cache lines.
#[derive(Clone, Copy)]
#[repr(align(64))]
struct Part([f64; STRIP]);

/// A matrix whose rows are being rotated. Rotations are put off, so that many can go through a strip of
/// columns while that is in the cache.
pub struct Rotated {
    /// The matrix itself, if it is too narrow to have strips.
    whole: Matrix,
    strips: Vec<Mutex<Vec<Part>>>,
    pending: Vec<(Rotation, [usize; 2])>,
}

impl Rotated {
    pub fn new(matrix: Matrix) -> Self {
        if matrix.columns <= STRIP / 2 {
            return Self { whole: matrix, strips: Vec::new(), pending: Vec::new() };
        }
        let strip = |first: usize| {
            let part = |row: usize| {
                let (mut part, len) = ([0.0; STRIP], STRIP.min(matrix.columns - first));
                part[..len].copy_from_slice(&matrix.row(row)[first..][..len]);
                Part(part)
            };
            Mutex::new((0..matrix.rows).map(part).collect())
        };
        let strips = (0..matrix.columns).step_by(STRIP).map(strip).collect();
        let pending = Vec::with_capacity(PENDING * matrix.rows);
        Self { whole: Matrix { values: Vec::new(), ..matrix }, strips, pending }
    }

    /// Rotates two rows, if there are vectors to keep.
    pub fn rotate(
        vectors: &mut Option<Self>,
        loops: Loops,
        rotation: Rotation,
        rows: [usize; 2],
    ) -> Result<()> {
        loops.progress.advance(20)?;
        let Some(vectors) = vectors else { return Ok(()) };
        if vectors.strips.is_empty() {
            let [first, second] = vectors.whole.rows_mut(rows);
            first.iter_mut().zip(second).for_each(|(x, y)| (*x, *y) = rotation.of(*x, *y));
            return Ok(());
        }
        vectors.pending.push((rotation, rows));
        if vectors.pending.len() < vectors.pending.capacity() {
            Ok(())
        } else {
            vectors.flush(loops)
        }
    }

    fn flush(&mut self, loops: Loops) -> Result<()> {
        let (Self { strips, pending, .. }, simd) = (&*self, loops.simd);
        loops.for_each(strips.len(), strips.len() * pending.len() * STRIP / 8, &|strip| {
            let strip = &mut strips[strip].lock()[..];
            simd.vectorize::<f32>(
                #[inline(always)]
                || {
                    // In a sweep, the second row of one rotation is the first of the next.
                    let (mut held, mut x) = (0, strip[0]);
                    for &(rotation, [first, second]) in pending {
                        if first != held {
                            strip[held] = x;
                            x = strip[first];
                        }
                        let (y, mut done) = (strip[second], [0.0; STRIP]);
                        for (at, done) in done.iter_mut().enumerate() {
                            (*done, x.0[at]) = rotation.of(x.0[at], y.0[at]);
                        }
                        (strip[first], held) = (Part(done), second);
                    }
                    strip[held] = x;
                },
            )
        })?;
        self.pending.clear();
        Ok(())
    }

    /// The matrix, with its rows in this order.
    pub fn finish(mut self, loops: Loops, order: &[usize]) -> Result<Matrix> {
        if self.strips.is_empty() {
            return Ok(self.whole.with_rows(order));
        }
        self.flush(loops)?;
        let columns = self.whole.columns;
        let mut values = Vec::with_capacity(order.len() * columns);
        for &row in order {
            for (strip, first) in self.strips.iter_mut().zip((0..).step_by(STRIP)) {
                values.extend_from_slice(&strip.get_mut()[row].0[..STRIP.min(columns - first)]);
            }
        }
        Ok(Matrix { rows: order.len(), columns, values })
    }
}
