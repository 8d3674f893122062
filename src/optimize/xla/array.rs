//! A module's values, as views of the graph's tensors.

use super::size::Size;
use crate::optimize::writer::Value;
use crate::tensor::DType;

/// For each axis of a tensor, the axis of an [`Array`] that it is, or `None` for one of size 1.
pub type Layout = Vec<Option<usize>>;

/// A view of a tensor. Broadcasts, transposes and axes of size 1 change only the view, and elements
/// move only when an op needs them in another order.
#[derive(Clone)]
pub struct Array {
    pub value: Value,
    pub dtype: DType,
    pub dims: Vec<Size>,
    /// The array repeats along any axis that is missing here.
    pub layout: Layout,
}

impl Array {
    pub fn new(value: Value, dtype: DType, dims: Vec<Size>, mut layout: Layout) -> Self {
        let is_long = |axis: &usize| dims.get(*axis).is_some_and(|size| !size.is(1));
        layout.iter_mut().for_each(|axis| *axis = axis.filter(is_long));
        Self { value, dtype, dims, layout }
    }

    /// The array that is the tensor itself.
    pub fn plain(value: Value, dtype: DType, dims: Vec<Size>) -> Self {
        let layout = row_major(dims.len());
        Self::new(value, dtype, dims, layout)
    }

    pub fn rank(&self) -> usize {
        self.dims.len()
    }

    pub fn is_empty(&self) -> bool {
        self.dims.iter().any(|size| size.is(0))
    }

    /// The axes that the tensor has, in its order.
    pub fn stored(&self) -> impl DoubleEndedIterator<Item = usize> {
        self.layout.iter().flatten().copied()
    }

    /// Which of the tensor's axes this one is.
    pub fn position(&self, axis: usize) -> Option<usize> {
        self.layout.iter().position(|&it| it == Some(axis))
    }

    /// The shape of a tensor that has these axes.
    pub fn shape_in(&self, layout: &[Option<usize>]) -> Vec<Size> {
        layout.iter().map(|axis| axis.map_or(1.into(), |axis| self.dims[axis].clone())).collect()
    }

    pub fn sizes_of(&self, axes: &[usize]) -> Vec<Size> {
        axes.iter().map(|&axis| self.dims[axis].clone()).collect()
    }

    /// The axes that are not among these, in order.
    pub fn other_axes(&self, axes: &[usize]) -> Vec<usize> {
        (0..self.rank()).filter(|axis| !axes.contains(axis)).collect()
    }

    /// Another tensor in the same layout.
    pub fn with(&self, value: Value, dtype: DType) -> Self {
        Self { value, dtype, ..self.clone() }
    }

    /// The view in which each axis is where `place` says. It repeats along the other axes of `dims`,
    /// and along those that had size 1.
    pub fn moved(&self, dims: Vec<Size>, place: impl Fn(usize) -> Option<usize>) -> Self {
        let layout = self.layout.iter().map(|axis| axis.and_then(&place)).collect();
        Self::new(self.value, self.dtype, dims, layout)
    }

    /// Repeats a scalar, or the axes of size 1 of an array of the same rank.
    pub fn broadcast(&self, dims: &[Size]) -> Self {
        self.moved(dims.into(), Some)
    }

    /// The view with these axes, in this order. Any other axis must have size 1.
    pub fn transposed(&self, axes: &[usize]) -> Self {
        self.moved(self.sizes_of(axes), |axis| axes.iter().position(|&it| it == axis))
    }

    /// The view with a new axis here, along which it repeats.
    pub fn with_axis(&self, at: usize, size: Size) -> Self {
        let mut dims = self.dims.clone();
        dims.insert(at, size);
        self.moved(dims, |axis| Some(axis + usize::from(axis >= at)))
    }

    /// The view without some axes of size 1.
    pub fn without_axes(&self, axes: &[usize]) -> Self {
        self.transposed(&self.other_axes(axes))
    }
}

pub fn row_major(rank: usize) -> Layout {
    (0..rank).map(Some).collect()
}

pub fn layout_of(axes: &[usize]) -> Layout {
    axes.iter().copied().map(Some).collect()
}

pub fn known(sizes: &[Size]) -> Option<Vec<i64>> {
    sizes.iter().map(Size::known).collect()
}

pub fn sizes(numbers: &[i64]) -> Vec<Size> {
    numbers.iter().map(|&number| number.into()).collect()
}

/// Where an axis is in a layout that has it.
pub fn position_in(layout: &[Option<usize>], axis: usize) -> usize {
    layout.iter().position(|&it| it == Some(axis)).unwrap_or(axis)
}
