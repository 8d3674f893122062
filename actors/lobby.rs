//! Where calls wait while their function has no device.

use std::sync::Arc;
use std::task::{Wake, Waker};

use futures::FutureExt;
use futures::future::{AbortHandle, abortable};
use parking_lot::Mutex;
use uuid::Uuid;

use super::admission::{Patience, Permit, Refusal};
use super::fleet::Fleet;
use super::host::shut_down;
use super::request::Request;
use crate::error::error;

impl Fleet {
    /// Holds a request that has no device while `deliver` finds it one, or until its caller gives
    /// up.
    pub fn defer<F: Future<Output = ()> + Send + 'static>(
        &self,
        mut request: Request,
        deliver: impl FnOnce(Request) -> F,
    ) {
        let is_new = request.patience != Patience::Assured;
        let permit = match self.lobby.enter(Arc::new(request.ticket()), 0, is_new.then(Uuid::nil)) {
            Ok(permit) => permit,
            Err(Refusal::Closed(reason)) => return request.fail(reason.unwrap_or_else(shut_down)),
            Err(Refusal::Full) => {
                return request.fail(error!(
                    ResourceExhausted,
                    "too many calls are waiting for a device; retry later, or raise max_queued"
                ));
            }
        };
        request.set_alarm(&self.host);
        let (ticket, (delivery, abort)) = (request.ticket(), abortable(deliver(request)));
        let seat = Arc::new(LobbySeat(Mutex::new(Some(permit)), abort));
        ticket.on_cancel(&Waker::from(seat.clone()));
        if ticket.is_cancelled() {
            seat.wake_by_ref();
        }
        self.host.spawn(delivery.map(|_| seat.wake()));
    }
}

/// Is given up the moment that its call is cancelled, so that the next call finds room.
struct LobbySeat(Mutex<Option<Permit>>, AbortHandle);

impl Wake for LobbySeat {
    fn wake(self: Arc<Self>) {
        let _permit = self.0.lock().take();
        self.1.abort();
    }
}
