//! A plugin's events, as futures.

use std::sync::Arc;

use tokio::sync::oneshot;

use super::abi::{EventDestroy, EventOnReady, Object};
use super::{Api, Client};
use crate::error::{Result, error};

pub struct Event {
    client: Arc<Client>,
    raw: Object,
}

// SAFETY: PJRT's objects may be used from any thread.
unsafe impl Send for Event {}

/// The state that an event's callback owns. It must not hold the client, which cannot be destroyed
/// on one of the plugin's own threads.
struct EventCallback<T> {
    api: Api,
    lent: T,
    outcome: oneshot::Sender<Result<T>>,
}

impl Event {
    /// # Safety
    /// `raw` must be null, or one of this client's events that nothing else owns.
    pub(super) unsafe fn own(client: &Arc<Client>, raw: Object) -> Self {
        Self { client: client.clone(), raw }
    }

    /// Gives `lent` back once the event is ready. The plugin may use the memory of `lent` until
    /// then, even if the future is dropped.
    pub(super) fn ready<T: Send + 'static>(self, lent: T) -> impl Future<Output = Result<T>> {
        unsafe extern "C" fn wake<T>(error: Object, context: Object) {
            // SAFETY: this is called once, with the box from below.
            let EventCallback { api, lent, outcome } =
                *unsafe { Box::<EventCallback<T>>::from_raw(context.cast()) };
            // SAFETY: the callback owns its error.
            drop(outcome.send(unsafe { api.take_error(error) }.map(|()| lent)));
        }
        let (api, (outcome, received)) = (self.client.api, oneshot::channel());
        // The box is leaked if the plugin refuses the callback, since the plugin may still be
        // writing to `lent`.
        let context = Box::into_raw(Box::new(EventCallback { api, lent, outcome })).cast();
        let registered = if self.raw.is_null() {
            // SAFETY: there is nothing to wait for, so nobody else will call `wake`.
            unsafe { wake::<T>(self.raw, context) };
            Ok(())
        } else {
            let request = EventOnReady { event: self.raw, callback: Some(wake::<T>), context };
            // SAFETY: the event is alive. The callback may run on any thread, even before this returns.
            unsafe { api.call(request) }.map(drop)
        };
        async move {
            registered?;
            let outcome = received.await;
            drop(self);
            outcome.unwrap_or_else(|_| Err(error!(Internal, "the plugin lost an event")))
        }
    }
}

impl Drop for Event {
    fn drop(&mut self) {
        // SAFETY: the event is ours, and null is allowed.
        unsafe { self.client.api.destroy(EventDestroy { event: self.raw }) }
    }
}
