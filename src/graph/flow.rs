//! The ops that hold graphs of their own.

use crate::error::{Result, ensure};
use crate::tensor::{DType, Tensor};

/// The functional control-flow ops, stateless or not.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Flow {
    /// Bodies: the condition, then the loop body. Both take the node's inputs.
    While,
    /// Bodies: then, else. Input 0 is the condition, and the bodies take the rest.
    If,
    /// Bodies: the branches. Input 0 is the index, and the bodies take the rest.
    Case,
    /// A call that was not inlined. Its one body takes the node's inputs.
    Call,
}

impl Flow {
    pub fn of(op: &str) -> Option<Self> {
        match op.strip_prefix("Stateless").unwrap_or(op) {
            "While" => Some(Self::While),
            "If" => Some(Self::If),
            "Case" => Some(Self::Case),
            "PartitionedCall" => Some(Self::Call),
            _ => None,
        }
    }

    /// The first of the node's inputs that its bodies take.
    pub fn first_argument(self) -> usize {
        usize::from(matches!(self, Self::If | Self::Case))
    }

    /// Which of `count` branches a value selects. A true condition selects the first branch, and an
    /// index out of range selects the last.
    pub fn choose(self, selector: &Tensor, count: usize) -> Result<usize> {
        if self != Self::Case {
            return is_true(selector).map(|holds| usize::from(!holds));
        }
        ensure!(selector.rank() == 0, "the branch index must be a scalar");
        Ok((selector.integer()? as u64).min(count as u64 - 1) as usize)
    }
}

/// A scalar is true unless it is zero or an empty string. Anything else is true unless it is empty.
#[inline]
pub fn is_true(condition: &Tensor) -> Result<bool> {
    Ok(match condition.dtype() {
        _ if condition.rank() > 0 => !condition.is_empty(),
        DType::Bool => condition.words()[0],
        DType::String => !condition.words::<Vec<u8>>()[0].is_empty(),
        _ => condition.cast(DType::Bool)?.words()[0],
    })
}
