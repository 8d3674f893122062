//! A sparse tensor, as the three tensors that graphs pass for one.

use crate::error::{Result, bail, ensure};
use crate::kernels::array::{flat_index, gather, wide_indices};
use crate::kernels::base::{Args, Context, Outputs, dims, sizes, sort_by};
use crate::tensor::{DType, Shape, Tensor, element_count};

/// The work of sorting, for each element.
pub const SORT_WORK: usize = 100;

pub const OUTPUT_NAMES: [&str; 3] = ["output_indices", "output_values", "output_shape"];

#[derive(Clone)]
pub struct Sparse {
    /// An `int64` row for each value. The indices need not lie inside the shape.
    pub indices: Tensor,
    pub values: Tensor,
    /// The shape may have more elements than any dense tensor could.
    pub shape: Shape,
}

impl Sparse {
    pub fn new(cx: &Context, indices: &Tensor, values: &Tensor, shape: &Tensor) -> Result<Self> {
        let ([len], [rank]) = (dims(values)?, dims(shape)?);
        ensure!(
            indices.shape() == [len, rank],
            "{len} values of rank {rank} cannot have indices of shape {:?}",
            indices.shape()
        );
        cx.spend(4 * (indices.len() + len + rank))?;
        Ok(Self {
            indices: wide_indices(cx, indices)?,
            values: values.clone(),
            shape: sizes(shape)?,
        })
    }

    /// Reads a sparse tensor from three consecutive inputs.
    pub fn at(cx: &Context, args: &Args, first: usize) -> Result<Self> {
        Self::new(cx, &args[first], &args[first + 1], &args[first + 2])
    }

    pub fn len(&self) -> usize {
        self.indices.shape()[0]
    }

    pub fn index(&self, entry: usize) -> &[i64] {
        &self.indices.words()[entry * self.shape.len()..][..self.shape.len()]
    }

    pub fn each_index(&self) -> impl Iterator<Item = &[i64]> + Clone {
        (0..self.len()).map(|entry| self.index(entry))
    }

    pub fn check_bounds(&self) -> Result<()> {
        for index in self.each_index() {
            let inside =
                index.iter().zip(&self.shape).all(|(&at, &size)| (at as u64) < size as u64);
            ensure!(inside, "index {index:?} is not inside shape {:?}", self.shape);
        }
        Ok(())
    }

    /// Each entry's place in the dense tensor.
    pub fn places(&self, cx: &Context) -> Result<Tensor> {
        element_count(&self.shape)?;
        let mut places = cx.allocate(DType::I64, &[self.len()])?;
        for (place, index) in places.words_mut().iter_mut().zip(self.each_index()) {
            let Some(flat) = flat_index(index, &self.shape) else {
                bail!(InvalidArgument, "index {index:?} is not inside shape {:?}", self.shape)
            };
            *place = flat;
        }
        Ok(places)
    }

    pub fn select(self, cx: &Context, entries: &Tensor) -> Result<Self> {
        let indices = gather(cx, &self.indices, entries, 0, 0)?;
        Ok(Self { indices, values: gather(cx, &self.values, entries, 0, 0)?, ..self })
    }

    /// Sorts the entries into row-major order. Entries with the same index keep their order.
    pub fn sorted(self, cx: &Context) -> Result<Self> {
        if self.each_index().is_sorted() {
            return Ok(self);
        }
        cx.spend(self.indices.len().saturating_mul(SORT_WORK))?;
        let mut order = cx.collect(&[self.len()], 0i64..)?;
        let key = |&at: &i64| (self.index(at as usize), at);
        sort_by(&cx.progress(), order.words_mut(), &|a, b| key(a).cmp(&key(b)))?;
        self.select(cx, &order)
    }

    pub fn into_outputs(self, cx: &Context) -> Result<Outputs> {
        Ok(Outputs::from_iter([self.indices, self.values, shape_tensor(cx, &self.shape)?]))
    }
}

pub fn shape_tensor(cx: &Context, shape: &[usize]) -> Result<Tensor> {
    cx.collect(&[shape.len()], shape.iter().map(|&size| size as i64))
}
