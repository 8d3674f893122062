//! What is known of a value for every number of rows.

use std::rc::Rc;

use crate::error::Result;
use crate::tensor::{DType, Tensor};

/// Larger values are not sizes or axes, so only their shapes are kept.
const MAX_KNOWN: usize = 1024;

/// A value as it is for one row, and how it follows from that for any other number.
#[derive(Clone)]
pub struct Fact {
    pub dtype: DType,
    pub shape: Vec<usize>,
    pub value: Option<Tensor>,
    pub form: Form,
}

#[derive(Clone)]
pub enum Form {
    /// It is the same whatever the rows.
    Shared,
    /// It is the values that the rows give by themselves, joined in order along this axis.
    Rows(usize),
    /// Each integer is its value for one row, times the number of rows to the power in this tensor.
    Sizes(Tensor),
    /// The first axis is this many blocks that each have the rows, as inside a dilated convolution.
    Blocks(usize),
    /// A tensor list, with the items that have been set.
    List(Vec<Option<Rc<Fact>>>),
}

impl Fact {
    pub fn is_small(tensor: &Tensor) -> bool {
        tensor.len() <= MAX_KNOWN
    }

    pub fn new(dtype: DType, shape: &[usize], form: Form) -> Rc<Self> {
        Rc::new(Self { dtype, shape: shape.to_vec(), value: None, form })
    }

    pub fn known(tensor: Tensor) -> Rc<Self> {
        let (dtype, shape) = (tensor.dtype(), tensor.shape().to_vec());
        Rc::new(Self {
            dtype,
            shape,
            value: Some(tensor).filter(Self::is_small),
            form: Form::Shared,
        })
    }

    /// Integers with their powers of the number of rows. `None` if they are too many to follow.
    pub fn sizes(value: Tensor, powers: Tensor) -> Option<Rc<Self>> {
        let is_shared = powers.integers().ok()?.iter().all(|&power| power == 0);
        let mut fact = Rc::unwrap_or_clone(Self::known(value));
        fact.form = if is_shared { Form::Shared } else { Form::Sizes(powers) };
        (is_shared || fact.value.is_some()).then(|| Rc::new(fact))
    }

    pub fn rank(&self) -> usize {
        self.shape.len()
    }

    pub fn is_shared(&self) -> bool {
        matches!(self.form, Form::Shared)
    }

    /// The axis with the rows.
    pub fn axis(&self) -> Option<usize> {
        if let Form::Rows(axis) = self.form { Some(axis) } else { None }
    }

    /// Whether it is a tensor that has the rows on an axis, or has nothing to do with them.
    pub fn is_data(&self) -> bool {
        matches!(self.form, Form::Shared | Form::Rows(_))
    }

    /// Its value, if that is known and has nothing to do with the rows.
    pub fn constant(&self) -> Option<&Tensor> {
        self.value.as_ref().filter(|_| self.is_shared())
    }

    /// For a list of sizes, the only one that grows with the rows, if it grows in step with them.
    pub fn scaled_size(&self) -> Option<usize> {
        let Form::Sizes(powers) = &self.form else { return None };
        let (powers, sizes) = (powers.integers().ok()?, self.value.as_ref()?.integers().ok()?);
        let at = powers.iter().position(|&power| power != 0)?;
        (powers[at] == 1 && sizes[at] > 0 && powers[at + 1..].iter().all(|&it| it == 0))
            .then_some(at)
    }

    /// What a kernel is given for it. An unknown string is "0", which parses as any number.
    pub fn stand_in(&self) -> Result<Tensor> {
        if let Some(value) = &self.value {
            return Ok(value.clone());
        }
        let mut zeros = Tensor::zeros(self.dtype, &self.shape)?;
        if self.dtype == DType::String {
            zeros.words_mut().fill(b"0".to_vec());
        }
        Ok(zeros)
    }
}
