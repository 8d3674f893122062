//! What is known of a value while a graph is lowered.

use std::rc::Rc;
use std::sync::Arc;

use super::array::Array;
use super::lists::Stack;
use crate::graph::Port;
use crate::pjrt::engine::{Datum, Resident};
use crate::tensor::{DType, Tensor};

/// The most elements of an integer tensor that may be a shape, or part of one.
const MAX_SIZES: usize = 16;

pub fn is_size_like(dtype: DType, shape: &[usize]) -> bool {
    dtype.is_integer() && shape.iter().product::<usize>() <= MAX_SIZES
}

#[derive(Clone)]
pub enum Value<'m> {
    /// The same in every run that the program is for.
    Known(Tensor),
    Weight(Arc<Resident>),
    /// One from before the stretch. Each look at it adds a guard.
    Live(Port),
    Array(Array<'m>, Option<Rc<Example>>),
    List(Stack<'m>),
}

/// What a few integers are in the run at hand. If a shape turns out to depend on them, the program is
/// made for these values of their sources alone.
pub struct Example {
    pub value: Tensor,
    pub sources: Vec<Port>,
}

impl<'m> From<Array<'m>> for Value<'m> {
    fn from(array: Array<'m>) -> Self {
        Self::Array(array, None)
    }
}

impl From<Datum> for Value<'_> {
    fn from(constant: Datum) -> Self {
        match constant {
            Datum::Host(tensor) => Self::Known(tensor),
            Datum::Device(weight) => Self::Weight(weight),
        }
    }
}
