//! Householder reflections and Givens rotations, from which the orthogonal decompositions are made.

use parking_lot::Mutex;

use super::batched::Loops;
use super::matrix::{Matrix, dot, subtract};
use crate::error::Result;

/// The elements of the reflections that are applied to a row in one go. They stay in L2.
const BLOCK: usize = 1 << 15;
/// The rows in one task.
const GROUP: usize = 8;
/// The columns that a sequence of rotations goes through at a time, in registers.
const STRIP: usize = 32;
/// How many rotations are put off for each row.
const PENDING: usize = 16;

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

    /// Reflects each row of `width` by each of some reflections in turn. With `is_upper`, the rows are
    /// those of the identity after some later reflections, so a reflection leaves those above its first.
    fn of_rows(
        loops: Loops,
        all: &[&Self],
        (rows, width): (&mut [f64], usize),
        is_upper: bool,
    ) -> Result<()> {
        let (simd, len) = (loops.simd, rows.len());
        let groups = Vec::from_iter(rows.chunks_mut(GROUP * width).map(Mutex::new));
        all.chunks(BLOCK.div_ceil(width)).try_for_each(|block| {
            loops.for_each(groups.len(), len * block.len() / 4, &|task| {
                // The rows at the two ends differ most in their work.
                let group = if task % 2 == 0 { task / 2 } else { groups.len() - 1 - task / 2 };
                let rows = &mut **groups[group].lock();
                simd.vectorize::<f32>(
                    #[inline(always)]
                    || {
                        for (row, at) in rows.chunks_exact_mut(width).zip(group * GROUP..) {
                            for Self { first, normal, scale } in block {
                                if !is_upper || at >= *first {
                                    let row = &mut row[*first..][..normal.len()];
                                    subtract(row, scale * dot(row, normal), normal);
                                }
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
        let (mut all, width, steps) = (Vec::new(), a.columns, a.rows.min(a.columns));
        let panel = BLOCK.div_ceil(width.max(1)).min(2 * GROUP);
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
}

/// A matrix whose rows are being rotated. Rotations are put off, so that many can go through a strip of
/// columns while that is in the cache.
pub struct Rotated {
    strips: Vec<Mutex<Vec<[f64; STRIP]>>>,
    size: [usize; 2],
    pending: Vec<(Rotation, [usize; 2])>,
}

impl Rotated {
    pub fn new(matrix: Matrix) -> Self {
        let strip = |first: usize| {
            let part = |row: usize| {
                let (mut part, len) = ([0.0; STRIP], STRIP.min(matrix.columns - first));
                part[..len].copy_from_slice(&matrix.row(row)[first..][..len]);
                part
            };
            Mutex::new((0..matrix.rows).map(part).collect())
        };
        let strips = (0..matrix.columns).step_by(STRIP).map(strip).collect();
        Self { strips, size: [matrix.rows, matrix.columns], pending: Vec::new() }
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
        vectors.pending.push((rotation, rows));
        if vectors.pending.len() < PENDING * vectors.size[0] {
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
                        for at in 0..STRIP {
                            (done[at], x[at]) = rotation.of(x[at], y[at]);
                        }
                        (strip[first], held) = (done, second);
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
        self.flush(loops)?;
        let (columns, mut values) = (self.size[1], Vec::with_capacity(self.size.iter().product()));
        for &row in order {
            for (strip, first) in self.strips.iter_mut().zip((0..).step_by(STRIP)) {
                values.extend_from_slice(&strip.get_mut()[row][..STRIP.min(columns - first)]);
            }
        }
        Ok(Matrix { rows: order.len(), columns, values })
    }
}
