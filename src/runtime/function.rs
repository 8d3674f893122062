//! A handle to a compiled function.

use std::fmt;
use std::sync::Arc;
use std::time::Instant;

use super::call::Call;
use super::info::SignatureInfo;
use super::interface::Interface;
use super::outputs::Outputs;
use crate::actors::{Partition, Ticket};
use crate::error::Result;
use crate::tensor::Tensor;

/// A compiled function. Clone it freely: any number of tasks can call it at once, with no lock.
#[derive(Clone)]
pub struct Function(Arc<Compiled>);

struct Compiled {
    interface: Arc<Interface>,
    partition: Partition,
}

impl Function {
    pub(super) fn new(interface: Interface, partition: Partition) -> Self {
        Self(Arc::new(Compiled { interface: Arc::new(interface), partition }))
    }

    /// The function's inputs and outputs.
    pub fn info(&self) -> &SignatureInfo {
        &self.0.interface.info
    }

    /// Prepares a call with the given inputs, by name. Await it, or give it a callback.
    pub fn call<K: AsRef<str>>(&self, inputs: impl IntoIterator<Item = (K, Tensor)>) -> Call {
        let arguments = self.0.interface.bind(inputs);
        Call::new(
            self.clone(),
            arguments.map_err(|error| error.within(format_args!("{:?}", self.info().name()))),
        )
    }

    pub(super) fn start(
        &self,
        arguments: Vec<Tensor>,
        deadline: Option<Instant>,
        done: impl FnOnce(Result<Outputs>) + Send + 'static,
    ) -> Ticket {
        let interface = self.0.interface.clone();
        self.0.partition.run(
            arguments,
            deadline,
            Box::new(|result| done(result.map(|values| Outputs::new(interface, values)))),
        )
    }
}

impl fmt::Debug for Function {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Function").field(&self.info().name()).finish()
    }
}
