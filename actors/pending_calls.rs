//! Where calls wait while their function has no device, or for a recovery or a snapshot.

use std::sync::Arc;
use std::task::{Wake, Waker};

use futures::FutureExt;
use futures::future::{AbortHandle, abortable};
use parking_lot::Mutex;
use uuid::Uuid;

use super::admission::{Permit, QueuePolicy, Refusal};
use super::host::shut_down;
use super::request::CallRequest;
use super::system_handle::SystemHandle;
use crate::error::error;

impl SystemHandle {
    /// Holds a request that has no device while `deliver` finds it one, or until its caller gives
    /// up.
    pub fn defer<F: Future<Output = ()> + Send + 'static>(
        &self,
        mut request: CallRequest,
        deliver: impl FnOnce(CallRequest) -> F,
    ) {
        // A call that comes back from one wait for another may still hold its first place.
        let has_waited = std::mem::replace(&mut request.has_been_deferred, true);
        let is_new = request.queue_policy != QueuePolicy::Unbounded && !has_waited;
        let permit = match self.pending_calls.enter(
            Arc::new(request.call_handle()),
            0,
            is_new.then(Uuid::nil),
        ) {
            Ok(permit) => permit,
            Err(Refusal::Closed(reason)) => return request.fail(reason.unwrap_or_else(shut_down)),
            Err(Refusal::Full) => {
                return request.fail(
                    error!(
                        ResourceExhausted,
                        "too many calls are waiting for a device; retry later, or raise max_queued"
                    )
                    .into_overload(),
                );
            }
        };
        request.set_alarm(&self.host);
        let (call, (delivery, abort)) = (request.call_handle(), abortable(deliver(request)));
        let pending = Arc::new(PendingCall { permit: Mutex::new(Some(permit)), delivery: abort });
        call.on_cancel(&Waker::from(pending.clone()));
        if call.is_cancelled() {
            pending.wake_by_ref();
        }
        self.host.spawn(delivery.map(|_| pending.wake()));
    }
}

/// A pending call's cancellation waker. It frees the permit at once, so that the next call finds
/// room.
struct PendingCall {
    permit: Mutex<Option<Permit>>,
    delivery: AbortHandle,
}

impl Wake for PendingCall {
    fn wake(self: Arc<Self>) {
        let _permit = self.permit.lock().take();
        self.delivery.abort();
    }
}
