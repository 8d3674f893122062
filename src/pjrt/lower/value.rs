//! What is known of a value while a graph is lowered.

use std::rc::Rc;
use std::sync::Arc;

use super::array::Array;
use super::lists::Stack;
use crate::graph::Port;
use crate::pjrt::engine::{DeviceArray, RunValue};
use crate::tensor::{DType, Tensor};

/// The most elements of an integer tensor that may be a shape, or part of one.
const MAX_SIZES: usize = 16;

pub fn is_size_like(dtype: DType, shape: &[usize]) -> bool {
    dtype.is_integer() && shape.iter().product::<usize>() <= MAX_SIZES
}

#[derive(Clone)]
pub enum Value<'m> {
    /// A value that is the same in every run of the program.
    Known(Tensor),
    Weight(Arc<DeviceArray>),
    /// A value from before the cluster. Each inspection of it adds a guard.
    Live(Port),
    Array(Array<'m>, Option<Rc<Example>>),
    List(Stack<'m>),
}

/// The values that a few integers have in the current run. If a shape turns out to depend on the
/// integers, the program is specialized to the current values of their sources.
pub struct Example {
    pub value: Tensor,
    pub sources: Vec<Port>,
}

impl<'m> From<Array<'m>> for Value<'m> {
    fn from(array: Array<'m>) -> Self {
        Self::Array(array, None)
    }
}

impl From<RunValue> for Value<'_> {
    fn from(constant: RunValue) -> Self {
        match constant {
            RunValue::Host(tensor) => Self::Known(tensor),
            RunValue::Device(weight) => Self::Weight(weight),
        }
    }
}
