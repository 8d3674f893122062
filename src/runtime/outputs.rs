//! The results of a call.

use std::fmt;
use std::ops::Index;
use std::sync::Arc;

use super::info::TensorSpec;
use super::interface::{Interface, position};
use crate::error::{Result, choices, error};
use crate::tensor::Tensor;

/// The results of a call, by name: `outputs["scores"]`.
#[derive(Clone)]
pub struct Outputs {
    interface: Arc<Interface>,
    values: Vec<Tensor>,
}

impl Outputs {
    pub(super) fn new(interface: Arc<Interface>, result: Result<Vec<Tensor>>) -> Result<Self> {
        let wanted = interface.info.outputs().len();
        match result {
            Ok(values) if values.len() == wanted => Ok(Self { interface, values }),
            Ok(values) => Err(interface.locate(error!(
                Internal,
                "the backend returned {} results, not {wanted}",
                values.len()
            ))),
            Err(error) => Err(interface.locate(error)),
        }
    }

    /// The output of that name, if there is one.
    pub fn get(&self, name: &str) -> Option<&Tensor> {
        position(self.interface.info.outputs(), name).map(|index| &self.values[index])
    }

    /// Every output with its name, in the order of
    /// [`SignatureInfo::outputs`](super::SignatureInfo::outputs).
    pub fn iter(&self) -> impl ExactSizeIterator<Item = (&str, &Tensor)> {
        self.interface.info.outputs().iter().map(TensorSpec::name).zip(&self.values)
    }
}

/// Panics if there is no such output. [`Outputs::get`] does not.
impl Index<&str> for Outputs {
    type Output = Tensor;

    #[track_caller]
    fn index(&self, name: &str) -> &Tensor {
        match self.get(name) {
            Some(tensor) => tensor,
            None => panic!(
                "there is no output {name:?}; the outputs are {}",
                choices(self.iter().map(|(name, _)| name))
            ),
        }
    }
}

impl fmt::Debug for Outputs {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_map().entries(self.iter()).finish()
    }
}
