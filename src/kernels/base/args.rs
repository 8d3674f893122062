//! A kernel's view of its inputs.

use std::ops::Index;

use crate::tensor::Tensor;

/// Where an input lives during a run.
#[derive(Clone)]
pub enum Operand {
    Constant(Tensor),
    Slot(usize),
    /// A slot that nothing reads afterwards.
    LastUse(usize),
}

impl Operand {
    pub fn slot(&self) -> Option<usize> {
        if let Self::Slot(slot) | Self::LastUse(slot) = self { Some(*slot) } else { None }
    }

    #[inline]
    pub fn get<'a>(&'a self, slots: &'a [Tensor]) -> &'a Tensor {
        match self {
            Self::Constant(tensor) => tensor,
            Self::Slot(slot) | Self::LastUse(slot) => &slots[*slot],
        }
    }

    /// Moves the value out on its last use, and otherwise shares it.
    #[inline]
    pub fn take(&self, slots: &mut [Tensor]) -> Tensor {
        match self {
            Self::LastUse(slot) => std::mem::take(&mut slots[*slot]),
            _ => self.get(slots).clone(),
        }
    }
}

/// The inputs of one kernel call. Their number was checked when the kernel was built.
pub struct Args<'a> {
    operands: &'a [Operand],
    slots: &'a mut [Tensor],
    keep_inputs: bool,
}

impl<'a> Args<'a> {
    /// With `keep_inputs` the slots stay intact, so that the call can be abandoned and repeated.
    #[inline]
    pub fn new(operands: &'a [Operand], slots: &'a mut [Tensor], keep_inputs: bool) -> Self {
        Self { operands, slots, keep_inputs }
    }

    #[inline]
    pub fn len(&self) -> usize {
        self.operands.len()
    }

    pub fn iter(&self) -> impl ExactSizeIterator<Item = &Tensor> + Clone {
        self.operands.iter().map(|operand| operand.get(self.slots))
    }

    /// An input by value, unshared if possible. Do not read that input again.
    #[inline]
    pub fn take(&mut self, index: usize) -> Tensor {
        if self.keep_inputs { self[index].clone() } else { self.operands[index].take(self.slots) }
    }
}

impl Index<usize> for Args<'_> {
    type Output = Tensor;

    #[inline]
    fn index(&self, index: usize) -> &Tensor {
        self.operands[index].get(self.slots)
    }
}
