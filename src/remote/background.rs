//! A session's background tasks: checking the worker's health, and freeing what we have dropped.

use std::sync::Arc;
use std::time::Duration;

use tokio::select;
use tokio::sync::mpsc::{UnboundedReceiver, UnboundedSender, unbounded_channel};
use tokio::time::sleep;

use super::Session;
use super::link::SILENCE_INTERVALS;
use crate::error::Result;
use crate::proto::eager::Item;

/// The longest pause between keep-alives. However long the silence timeout is, we must keep our
/// context alive, and hear in time that the worker is shutting down.
const LONGEST_PAUSE: Duration = Duration::from_millis(500);

/// Releases wait this long for others to share their request.
const BATCH_DELAY: Duration = Duration::from_millis(2);
const MAX_BATCH: usize = 4096;
/// How often a batch is sent if its connection breaks.
const ATTEMPTS: usize = 3;
/// After this long, an abandoned request has had its effect, if it has any.
const SETTLE_DELAY: Duration = Duration::from_millis(500);

pub async fn watch_health(session: Arc<Session>, silence_timeout: Duration) {
    let ask = async {
        loop {
            sleep(LONGEST_PAUSE.min(silence_timeout / SILENCE_INTERVALS)).await;
            if session.watched(session.keep_alive()).await.is_err() {
                session.probe_context().await;
            }
        }
    };
    select! {
        () = ask => {}
        silence = session.link.silence(silence_timeout) => session.mark_lost(silence.message()),
    }
}

/// The queue of cleanup items, whose results nobody waits for.
pub struct CleanupQueue(UnboundedSender<Item>);

impl CleanupQueue {
    pub fn new() -> (Self, UnboundedReceiver<Item>) {
        let (sender, backlog) = unbounded_channel();
        (Self(sender), backlog)
    }
}

impl Session {
    /// Queues a cleanup item that cannot fail.
    pub(super) fn clean_up(&self, item: Item) {
        // An error means that the session has ended, and the context with it.
        let _ = self.cleanup_queue.0.send(item);
    }

    /// Cleans up things that may never have been made. The items get a request of their own, since
    /// a stock worker skips every item after a failure.
    pub(super) fn clean_up_if_present(self: &Arc<Self>, items: Vec<Item>) {
        let session = self.clone();
        self.spawn(async move {
            sleep(SETTLE_DELAY).await;
            drop(session.free(items).await);
        });
    }

    /// Sends cleanup items, with retries. Sending one twice does no harm, since no name or id is
    /// ever reused.
    async fn free(self: &Arc<Self>, items: Vec<Item>) -> Result<()> {
        for _ in 1..ATTEMPTS {
            match self.enqueue(items.clone()).await {
                Err(error) if error.is_interruption() => {}
                outcome => return outcome.map(drop),
            }
        }
        self.enqueue(items).await.map(drop)
    }
}

pub async fn run_cleanup(session: Arc<Session>, mut backlog: UnboundedReceiver<Item>) {
    while let Some(first) = backlog.recv().await {
        if backlog.len() < MAX_BATCH {
            sleep(BATCH_DELAY).await;
        }
        let others = std::iter::from_fn(|| backlog.try_recv().ok()).take(MAX_BATCH);
        if let Err(error) = session.free([first].into_iter().chain(others).collect()).await {
            tracing::debug!(%error, task = %session.task, "some handles stay until the context ends");
        }
    }
}
