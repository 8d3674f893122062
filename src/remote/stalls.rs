//! Detects a worker that has stopped answering. Giving a worker up takes seconds of silence, since
//! its state is lost too, but calls that have a choice avoid a stalled worker after milliseconds.
//! Any byte from the worker clears the suspicion.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, AtomicUsize, Ordering::Relaxed};
use std::time::Duration;

use tokio::select;
use tokio::sync::Notify;
use tokio::time::{Instant, sleep, timeout};

use super::Session;

/// A worker with calls in flight is pinged after this much silence, and has as long again to
/// answer.
const PING_INTERVAL: Duration = Duration::from_millis(20);
/// A distant worker gets this many times its shortest round trip instead.
const ROUND_TRIPS: u32 = 4;

#[derive(Default)]
pub struct StallDetector {
    /// The link's count of signs of life when the worker fell under suspicion. The count is never 0
    /// by then.
    suspected_at: AtomicU64,
    unanswered: AtomicUsize,
    asked: Notify,
    abandoned: Notify,
}

/// A request that awaits its answer. If it is dropped without one, the worker is suspected before the
/// caller can make its next call.
struct PendingRequest<'a> {
    session: &'a Session,
    is_answered: bool,
}

impl Drop for PendingRequest<'_> {
    fn drop(&mut self) {
        let Session { stalls, link, .. } = self.session;
        stalls.unanswered.fetch_sub(1, Relaxed);
        if !self.is_answered {
            stalls.suspected_at.store(link.signs_of_life(), Relaxed);
            stalls.asked.notify_one();
            stalls.abandoned.notify_one();
        }
    }
}

impl Session {
    pub(super) fn is_stalled(&self) -> bool {
        self.stalls.suspected_at.load(Relaxed) == self.link.signs_of_life()
    }

    /// Waits for the answer to a request, and has the worker watched meanwhile.
    pub(super) async fn watched<T>(&self, answer: impl Future<Output = T>) -> T {
        let mut request = PendingRequest { session: self, is_answered: false };
        self.stalls.unanswered.fetch_add(1, Relaxed);
        self.stalls.asked.notify_one();
        let answer = answer.await;
        request.is_answered = true;
        answer
    }
}

/// Tells a worker that is frozen from one that is busy with long calls, which still answers a ping.
pub async fn watch(session: Arc<Session>) {
    let (Session { stalls, link, .. }, mut round_trip) = (&*session, None::<Duration>);
    loop {
        stalls.asked.notified().await;
        let interval = PING_INTERVAL.max(ROUND_TRIPS * round_trip.unwrap_or_default());
        let is_silent = loop {
            let signs = link.signs_of_life();
            drop(timeout(interval, stalls.abandoned.notified()).await);
            let is_awaited = stalls.unanswered.load(Relaxed) > 0;
            let is_silent = session.is_stalled() || (is_awaited && signs == link.signs_of_life());
            if is_silent || !is_awaited {
                break is_silent;
            }
        };
        if !is_silent {
            continue;
        }
        let (pinged_at, signs) = (Instant::now(), link.signs_of_life());
        let suspect = async {
            sleep(interval).await;
            stalls.suspected_at.fetch_max(signs, Relaxed);
            std::future::pending().await
        };
        select! {
            () = link.ping() => {}
            () = suspect => {}
        }
        // The first ping may have waited out a freeze.
        let longest = round_trip.unwrap_or(ROUND_TRIPS * PING_INTERVAL);
        round_trip = Some(pinged_at.elapsed().min(longest));
    }
}
