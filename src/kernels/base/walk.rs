//! Walking an output in order while following strided or broadcast inputs.

use smallvec::SmallVec;

use crate::error::{Result, ensure};
use crate::tensor::Shape;

/// Row-major strides, in elements.
pub fn strides_of(shape: &[usize]) -> SmallVec<[isize; 6]> {
    let mut strides = SmallVec::from_elem(1, shape.len());
    for axis in (1..shape.len()).rev() {
        strides[axis - 1] = strides[axis] * shape[axis] as isize;
    }
    strides
}

/// The shape that NumPy's broadcasting gives to an operation on these two shapes.
pub fn broadcast_shape(left: &[usize], right: &[usize]) -> Result<Shape> {
    let (longer, shorter) = if left.len() < right.len() { (right, left) } else { (left, right) };
    let mut shape = Shape::from_slice(longer);
    for (size, &other) in shape.iter_mut().rev().zip(shorter.iter().rev()) {
        ensure!(
            *size == other || *size == 1 || other == 1,
            "shapes {left:?} and {right:?} do not broadcast"
        );
        *size = if *size == 1 { other } else { *size };
    }
    Ok(shape)
}

/// The axes of an output that is not empty, each with its stride in `N` inputs. Axes that all the
/// inputs cross in one stride are merged, so that the last is as long as it can be.
pub struct Walk<const N: usize> {
    pub outer: SmallVec<[(usize, [isize; N]); 4]>,
    pub inner: (usize, [isize; N]),
}

impl<const N: usize> Walk<N> {
    pub fn new(axes: impl IntoIterator<Item = (usize, [isize; N])>) -> Self {
        let mut merged = SmallVec::<[(usize, [isize; N]); 4]>::new();
        for (size, strides) in axes.into_iter().filter(|(size, _)| *size != 1) {
            match merged.last_mut() {
                Some(last) if last.1 == strides.map(|stride| stride * size as isize) => {
                    *last = (last.0 * size, strides)
                }
                _ => merged.push((size, strides)),
            }
        }
        Self { inner: merged.pop().unwrap_or((1, [1; N])), outer: merged }
    }

    /// Inputs of the given shapes, broadcast to `shape`. Inner strides are then 0 or 1.
    pub fn broadcast(shape: &[usize], inputs: [&[usize]; N]) -> Self {
        let strides = inputs.map(strides_of);
        let stride = |input: usize, axis: usize| match (axis + inputs[input].len())
            .checked_sub(shape.len())
        {
            Some(own) if inputs[input][own] != 1 => strides[input][own],
            _ => 0,
        };
        Self::new(
            shape
                .iter()
                .enumerate()
                .map(|(axis, &size)| (size, std::array::from_fn(|input| stride(input, axis)))),
        )
    }

    /// Covers `len` output elements from `start` on with runs along the inner axis. `run` gets each
    /// run's offsets in the inputs, and its place counted from `start`.
    #[inline]
    pub fn for_each_run(
        &self,
        start: usize,
        len: usize,
        mut run: impl FnMut([isize; N], std::ops::Range<usize>),
    ) {
        let advance = |offsets: [isize; N], strides: [isize; N], steps: isize| -> [isize; N] {
            std::array::from_fn(|input| offsets[input] + strides[input] * steps)
        };
        let (mut rest, mut column) = (start / self.inner.0, start % self.inner.0);
        let mut index = SmallVec::<[usize; 4]>::from_elem(0, self.outer.len());
        let mut row = [0; N];
        for (position, &(size, strides)) in index.iter_mut().zip(&self.outer).rev() {
            (rest, *position) = (rest / size, rest % size);
            row = advance(row, strides, *position as isize);
        }
        let mut done = 0;
        while done < len {
            let count = (self.inner.0 - column).min(len - done);
            run(advance(row, self.inner.1, column as isize), done..done + count);
            (done, column) = (done + count, 0);
            for (position, &(size, strides)) in index.iter_mut().zip(&self.outer).rev() {
                *position += 1;
                row = advance(row, strides, 1);
                if *position < size {
                    break;
                }
                *position = 0;
                row = advance(row, strides, -(size as isize));
            }
        }
    }
}
