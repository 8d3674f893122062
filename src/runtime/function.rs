//! A handle to a compiled function.

use std::fmt;
use std::sync::Arc;
use std::time::Instant;

use super::call::Call;
use super::info::SignatureInfo;
use super::interface::Interface;
use super::outputs::Outputs;
use super::routine::Routine;
use crate::actors::{Request, Ticket};
use crate::error::Result;
use crate::tensor::Tensor;

/// A compiled function. Clone it freely: any number of tasks can call it at once, with no lock.
///
/// If its device crashes or is removed, the next call compiles it again where it can run.
#[derive(Clone)]
pub struct Function {
    interface: Arc<Interface>,
    routine: Arc<Routine>,
}

impl Function {
    pub(super) fn new(interface: Arc<Interface>, routine: Arc<Routine>) -> Self {
        Self { interface, routine }
    }

    /// The function's inputs and outputs.
    pub fn info(&self) -> &SignatureInfo {
        &self.interface.info
    }

    /// Prepares a call with the given inputs, by name. Await it, or give it a callback.
    pub fn call<K: AsRef<str>>(&self, inputs: impl IntoIterator<Item = (K, Tensor)>) -> Call {
        Call::new(
            self.clone(),
            self.interface.bind(inputs).map_err(|error| self.interface.locate(error)),
        )
    }

    pub(super) fn start(
        &self,
        arguments: Vec<Tensor>,
        deadline: Option<Instant>,
        done: impl FnOnce(Result<Outputs>) + Send + 'static,
    ) -> Ticket {
        let interface = self.interface.clone();
        let callback = Box::new(|result| done(Outputs::new(interface, result)));
        let request = Request::new(self.info().name(), arguments, deadline, callback);
        let ticket = request.ticket();
        self.routine.start(request);
        ticket
    }
}

impl fmt::Debug for Function {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Function").field(&self.info().name()).finish()
    }
}
