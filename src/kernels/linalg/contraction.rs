//! The `Einsum`s whose constant weights can be packed once.

use super::{Batch, ElementRun, Epilogue, Matrices, Packed, Rows, multiply};
use crate::error::{Result, error};
use crate::kernels::base::Context;
use crate::tensor::Tensor;

/// An equation that is a plain matrix multiplication once its axes are flattened, as dense layers
/// write: the left operand's last axes against the right one's first.
#[derive(Clone, Copy)]
pub struct Contraction {
    /// How many axes are summed over.
    pub depth: usize,
    /// The least number of the left operand's axes that are kept.
    pub kept_axes: usize,
    /// Whether an ellipsis lets the left operand keep more axes than `kept_axes`.
    has_ellipsis: bool,
}

impl Contraction {
    pub fn of(equation: &str, right_rank: usize) -> Option<Self> {
        let (inputs, output) = equation.split_once("->")?;
        let (left, right) = inputs.split_once(',')?;
        let (left, output, has_ellipsis) = match left.strip_prefix("...") {
            Some(left) => (left, output.strip_prefix("...")?, true),
            None => (left, output, false),
        };
        let depth = (left.len() + right.len()).checked_sub(output.len())? / 2;
        let ((rows, shared), (same, columns)) = (
            left.split_at_checked(left.len().checked_sub(depth)?)?,
            right.split_at_checked(depth)?,
        );
        let labels = [left, columns].concat();
        let distinct = labels
            .chars()
            .all(|label| label.is_ascii_alphabetic() && labels.matches(label).count() == 1);
        let fits = distinct
            && shared == same
            && output == [rows, columns].concat()
            && right.len() == right_rank;
        fits.then_some(Self { depth, kept_axes: rows.len(), has_ellipsis })
    }

    /// Multiplies by the packed form of a right operand of shape `right`.
    pub fn apply(
        &self,
        cx: &Context,
        left: &Tensor,
        right: &[usize],
        packed: &Packed,
        epilogue: Epilogue,
    ) -> Result<Tensor> {
        let (shared, columns) = right.split_at(self.depth);
        let rows = left.shape().strip_suffix(shared).filter(|rows| {
            rows.len() == self.kept_axes || (self.has_ellipsis && rows.len() > self.kept_axes)
        });
        let rows =
            rows.ok_or_else(|| error!(InvalidArgument, "the equation does not fit these shapes"))?;
        epilogue.produce(
            cx,
            packed.result_dtype(left)?,
            &[rows, columns].concat(),
            |out, epilogue| {
                let run = [ElementRun { offset: 0, len: shared.iter().product() }];
                let left = Rows::matrix(left, rows.iter().product(), &run);
                multiply(cx, &left, packed, Batch::SINGLE, out, epilogue)
            },
        )
    }

    pub fn pack(&self, cx: &Context, right: &Tensor) -> Result<Packed> {
        let depth = right.shape()[..self.depth].iter().product();
        Packed::new(cx, right, Matrices::stacked(1, depth, right.len() / depth, false), depth)
    }
}
