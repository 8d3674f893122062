//! A function as a tower service.

use std::pin::pin;
use std::sync::Arc;
use std::task::{Context, Poll, ready};

use futures::future::{BoxFuture, Either, Shared, pending, select};
use futures::{FutureExt, StreamExt};
use tower_service::Service;

use super::call::Call;
use super::function::{Function, Target};
use super::outputs::Outputs;
use crate::actors::CapacityWaker;
use crate::error::{Code, Error, Result};
use crate::tensor::Tensor;

/// A [`Function`] as a `tower::Service`, from inputs by name to [`Outputs`].
///
/// The service is ready when a call would get a place on a device, or in the next batch, without
/// queueing, and so not while no device can run the function. Readiness reserves nothing: if
/// another caller takes the place first, the call queues. A call starts at once, and dropping its
/// future cancels it.
#[derive(Debug)]
pub struct FunctionService {
    function: Function,
    waker: CapacityWaker,
    /// Waits for the function to have a device. The future is `Shared` only to be `Sync`.
    placing: Option<Shared<BoxFuture<'static, ()>>>,
}

impl Function {
    /// This function as a `tower::Service`.
    pub fn service(&self) -> FunctionService {
        FunctionService { function: self.clone(), waker: CapacityWaker::default(), placing: None }
    }

    /// Ends once the function has a device, or once a call would fail for another reason than the
    /// lack of one.
    pub(super) async fn until_placed(self) {
        loop {
            let replica_set = self.with_route(|route| route.replica_set.clone());
            let mut changes = replica_set.system().events();
            let swapped = match &self.0.target {
                Target::Live { versions, .. } => versions.swapped.notified().left_future(),
                Target::Fixed(_) => pending().right_future(),
            };
            if !replica_set.placement().await.is_err_and(|error| error.code() == Code::Unavailable)
            {
                return;
            }
            let is_current = self.with_route(|route| Arc::ptr_eq(&route.replica_set, &replica_set));
            if is_current
                && let Either::Left((None, _)) = select(changes.next(), pin!(swapped)).await
            {
                return;
            }
        }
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
        if !self.function.with_route(|route| route.replica_set.has_usable_replica()) {
            let start = || self.function.clone().until_placed().boxed().shared();
            ready!(self.placing.get_or_insert_with(start).poll_unpin(context));
        }
        self.placing = None;
        self.waker.register(context.waker());
        self.function.with_route(|route| {
            route.replica_set.system().check()?;
            if route.router.has_room(&self.waker) { Poll::Ready(Ok(())) } else { Poll::Pending }
        })
    }

    fn call(&mut self, inputs: Vec<(String, Tensor)>) -> Call {
        let mut call = self.function.call(inputs);
        // The call starts now, since calls that had not been polled would not count against
        // readiness.
        call.begin();
        call
    }
}
