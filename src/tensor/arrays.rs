//! Conversions to and from `ndarray`'s arrays.

use ndarray::{Array, ArrayView, Dimension, IxDyn};

use super::{Element, Tensor};
use crate::error::{Error, Result, error};

/// An array in row-major order is taken over without a copy.
impl<T: Element, D: Dimension> TryFrom<Array<T, D>> for Tensor {
    type Error = Error;

    fn try_from(array: Array<T, D>) -> Result<Self> {
        if !array.is_standard_layout() {
            return array.view().try_into();
        }
        let (shape, len) = (array.shape().to_vec(), array.len());
        // An array that was sliced in place still owns the elements around it.
        let (mut values, start) = array.into_raw_vec_and_offset();
        values.drain(..start.unwrap_or(0));
        values.truncate(len);
        Self::from_vec(shape, values)
    }
}

/// Copies the elements, whatever the view's strides.
impl<T: Element, D: Dimension> TryFrom<ArrayView<'_, T, D>> for Tensor {
    type Error = Error;

    fn try_from(view: ArrayView<'_, T, D>) -> Result<Self> {
        Self::from_vec(view.shape(), view.iter().cloned().collect())
    }
}

/// Borrows the elements. The dtype must match, and so must the rank unless it is `IxDyn`.
impl<'a, T: Element, D: Dimension> TryFrom<&'a Tensor> for ArrayView<'a, T, D> {
    type Error = Error;

    fn try_from(tensor: &'a Tensor) -> Result<Self> {
        let view = ArrayView::from_shape(IxDyn(tensor.shape()), tensor.as_slice()?);
        view.and_then(ArrayView::into_dimensionality).map_err(|_| {
            let rank = D::NDIM.unwrap_or(tensor.rank());
            error!(InvalidArgument, "expected a tensor of rank {rank}, got {}", tensor.summary())
        })
    }
}

#[cfg(test)]
mod tests {
    use ndarray::{ArrayView1, ArrayView2, ArrayViewD, array, s};

    use super::*;

    #[test]
    fn arrays_of_any_layout_become_row_major_tensors() {
        let matrix = || array![[1, 2], [3, 4], [5, 6]];
        let tensor = |shape: [usize; 2], values: &[i32]| Tensor::from_vec(shape, values.to_vec());
        for (array, expected) in [
            (matrix(), tensor([3, 2], &[1, 2, 3, 4, 5, 6])),
            (matrix().reversed_axes(), tensor([2, 3], &[1, 3, 5, 2, 4, 6])),
            (matrix().slice_move(s![1..2, ..]), tensor([1, 2], &[3, 4])),
            (matrix().slice_move(s![..;-2, ..]), tensor([2, 2], &[5, 6, 1, 2])),
            (matrix().slice_move(s![1..1, ..]), tensor([0, 2], &[])),
        ] {
            assert_eq!(Tensor::try_from(array).unwrap(), expected.unwrap());
        }
    }

    #[test]
    fn a_view_needs_the_right_dtype_and_rank() {
        let tensor = Tensor::from_vec([1, 2], vec![1f32, 2.0]).unwrap();
        assert_eq!(ArrayView2::<f32>::try_from(&tensor).unwrap(), array![[1.0, 2.0]]);
        assert_eq!(ArrayViewD::<f32>::try_from(&tensor).unwrap().shape(), [1, 2]);
        assert!(ArrayView1::<f32>::try_from(&tensor).unwrap_err().message().contains("rank 1"));
        assert!(ArrayView2::<i32>::try_from(&tensor).unwrap_err().message().contains("int32"));
    }
}
