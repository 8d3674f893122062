//! What is known of a value, when the function is given one row and when it is given two.

use std::rc::Rc;

use crate::error::Result;
use crate::tensor::{DType, Tensor};

/// Larger values are not sizes or axes, so only their shapes are kept.
const MAX_KNOWN: usize = 1024;

/// If the shapes differ, one axis has the rows in order, and each row's part of the value depends
/// on that row alone. If only the values differ, they are sizes: each is a constant times a power
/// of the number of rows. Otherwise the value has nothing to do with the rows.
#[derive(Clone)]
pub struct Fact {
    pub dtype: DType,
    pub shapes: [Vec<usize>; 2],
    pub values: Option<[Tensor; 2]>,
    pub form: Form,
}

#[derive(Clone)]
pub enum Form {
    Tensor,
    /// The first axis has all the rows, this many times over, as inside a dilated convolution.
    Blocks(usize),
    /// A tensor list, with the items that have been set.
    List(Vec<Option<Rc<Fact>>>),
}

/// The only position at which the two differ, if the second is twice the first there.
pub fn doubled<T: Copy + PartialOrd + std::ops::Add<Output = T>>(
    one: &[T],
    two: &[T],
) -> Option<usize> {
    let mut differing = (0..one.len()).filter(|&at| one.len() == two.len() && one[at] != two[at]);
    let at = differing.next().filter(|&at| one[at] < two[at] && one[at] + one[at] == two[at]);
    at.filter(|_| differing.next().is_none())
}

impl Fact {
    pub fn is_small(tensor: &Tensor) -> bool {
        tensor.len() <= MAX_KNOWN
    }

    pub fn shaped(dtype: DType, shapes: [Vec<usize>; 2]) -> Rc<Self> {
        Rc::new(Self { dtype, shapes, values: None, form: Form::Tensor })
    }

    /// Unless `is_real`, the tensors' elements mean nothing.
    pub fn of(tensors: [Tensor; 2], is_real: bool) -> Rc<Self> {
        let (dtype, shapes) = (tensors[0].dtype(), [0, 1].map(|it| tensors[it].shape().to_vec()));
        let is_known = is_real && shapes[0] == shapes[1] && Self::is_small(&tensors[0]);
        Rc::new(Self { dtype, shapes, values: is_known.then_some(tensors), form: Form::Tensor })
    }

    pub fn in_form(self: Rc<Self>, form: Form) -> Rc<Self> {
        Rc::new(Self { form, ..Rc::unwrap_or_clone(self) })
    }

    pub fn is_tensor(&self) -> bool {
        matches!(self.form, Form::Tensor)
    }

    pub fn rank(&self) -> usize {
        self.shapes[0].len()
    }

    /// The axis with the rows.
    pub fn axis(&self) -> Option<usize> {
        doubled(&self.shapes[0], &self.shapes[1])
    }

    pub fn counts_rows(&self) -> bool {
        self.dtype.is_integer() && self.values.as_ref().is_some_and(|[one, two]| one != two)
    }

    /// For a list of sizes, the one that is a multiple of the number of rows.
    pub fn scaled_size(&self) -> Option<usize> {
        let [one, two] = self.values.as_ref()?.each_ref().map(|it| it.integers().ok());
        let wide = |sizes: &[i64]| Vec::from_iter(sizes.iter().map(|&size| i128::from(size)));
        doubled(&wide(&one?), &wide(&two?))
    }

    pub fn is_shared(&self) -> bool {
        self.is_tensor() && self.shapes[0] == self.shapes[1] && !self.counts_rows()
    }

    /// Its value, if that is known and has nothing to do with the rows.
    pub fn constant(&self) -> Option<&Tensor> {
        self.values.as_ref().filter(|_| self.is_shared()).map(|[value, _]| value)
    }

    /// What a kernel is given for it, in the walk with one row (0) or with two (1).
    pub fn stand_in(&self, walk: usize) -> Result<Tensor> {
        match &self.values {
            Some(values) => Ok(values[walk].clone()),
            None => Tensor::zeros(self.dtype, &self.shapes[walk]),
        }
    }
}
