//! A function as a tower service.

use std::task::{Context, Poll};

use tower_service::Service;

use super::call::Call;
use super::function::Function;
use super::outputs::Outputs;
use crate::actors::Bell;
use crate::error::{Error, Result};
use crate::tensor::Tensor;

/// A [`Function`] as a `tower::Service`, from inputs by name to [`Outputs`].
///
/// It is ready when a call would get a place on a device, or in the next batch, without queueing.
/// Readiness reserves nothing: if another caller takes the place first, the call queues. A call
/// starts at once, and dropping its future cancels it.
#[derive(Debug)]
pub struct FunctionService {
    function: Function,
    bell: Bell,
}

impl Function {
    /// This function as a `tower::Service`.
    pub fn service(&self) -> FunctionService {
        FunctionService { function: self.clone(), bell: Bell::default() }
    }
}

impl Clone for FunctionService {
    fn clone(&self) -> Self {
        self.function.service()
    }
}

impl Service<Vec<(String, Tensor)>> for FunctionService {
    type Response = Outputs;
    type Error = Error;
    type Future = Call;

    /// Fails only once the runtime has shut down.
    fn poll_ready(&mut self, context: &mut Context<'_>) -> Poll<Result<()>> {
        self.bell.register(context.waker());
        self.function.with_route(|route| {
            route.routine.fleet().check()?;
            if route.router.has_room(&self.bell) { Poll::Ready(Ok(())) } else { Poll::Pending }
        })
    }

    fn call(&mut self, inputs: Vec<(String, Tensor)>) -> Call {
        let mut call = self.function.call(inputs);
        // Or calls that had not been polled would not count against readiness.
        call.begin();
        call
    }
}
