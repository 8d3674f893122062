//! The results of a call.

use std::fmt;
use std::ops::Index;
use std::sync::Arc;

use super::info::TensorSpec;
use super::interface::{Interface, position};
use crate::actors::CallOutput;
use crate::device::Argument;
use crate::error::{Result, choices};
use crate::place::Placement;
use crate::tensor::Tensor;

/// Takes a result as the kind that the caller asked for.
pub(super) type Unwrap<T> = fn(Argument) -> Option<T>;

/// The results of a call, by name or by position: `outputs["scores"]`, `outputs[0]`. They are
/// tensors, or handles if the call [kept them on their devices](crate::Call::keep_on_device).
#[derive(Clone)]
pub struct Outputs<T = Tensor> {
    interface: Arc<Interface>,
    values: Vec<T>,
    placement: Placement,
}

impl<T> Outputs<T> {
    pub(super) fn new(
        interface: Arc<Interface>,
        answer: Result<CallOutput>,
        unwrap: Unwrap<T>,
    ) -> Result<Self> {
        let CallOutput { results, placement } = answer.map_err(|error| interface.locate(error))?;
        Ok(Self { interface, values: results.into_iter().filter_map(unwrap).collect(), placement })
    }

    /// The output of that name, if there is one.
    pub fn get(&self, name: &str) -> Option<&T> {
        position(self.interface.info.outputs(), name).map(|index| &self.values[index])
    }

    /// Every output with its name, in the order of
    /// [`SignatureInfo::outputs`](super::SignatureInfo::outputs).
    pub fn iter(&self) -> impl ExactSizeIterator<Item = (&str, &T)> {
        self.interface.info.outputs().iter().map(TensorSpec::name).zip(&self.values)
    }

    /// The outputs, in the order of [`iter`](Self::iter).
    pub fn into_vec(self) -> Vec<T> {
        self.values
    }

    /// The [version](crate::ModelInfo::version) of the model that answered the call.
    pub fn version(&self) -> Option<u64> {
        self.interface.version
    }

    /// Where this call's nodes ran.
    pub fn placement(&self) -> &Placement {
        &self.placement
    }
}

/// Panics if there is no such output. [`Outputs::get`] does not.
impl<T> Index<&str> for Outputs<T> {
    type Output = T;

    #[track_caller]
    fn index(&self, name: &str) -> &T {
        match self.get(name) {
            Some(value) => value,
            None => panic!(
                "there is no output {name:?}; the outputs are {}",
                choices(self.iter().map(|(name, _)| name))
            ),
        }
    }
}

impl<T> Index<&String> for Outputs<T> {
    type Output = T;

    #[track_caller]
    fn index(&self, name: &String) -> &T {
        &self[name.as_str()]
    }
}

impl<T> Index<usize> for Outputs<T> {
    type Output = T;

    #[track_caller]
    fn index(&self, position: usize) -> &T {
        &self.values[position]
    }
}

impl<T: fmt::Debug> fmt::Debug for Outputs<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_map().entries(self.iter()).finish()
    }
}
