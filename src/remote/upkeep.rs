//! A session's work in the background: checking on the worker, and freeing what we have dropped.

use std::sync::Arc;
use std::time::Duration;

use tokio::select;
use tokio::sync::mpsc::{UnboundedReceiver, UnboundedSender, unbounded_channel};
use tokio::time::sleep;

use super::Session;
use super::link::BEATS;
use crate::error::Result;
use crate::proto::eager::Item;

/// However patient we are, we must keep our context alive, and hear in time that the worker is leaving.
const LONGEST_PAUSE: Duration = Duration::from_millis(500);

/// Releases wait this long for others to share their request.
const BATCHING: Duration = Duration::from_millis(2);
const MAX_BATCH: usize = 4096;
/// For a batch whose connection breaks.
const ATTEMPTS: usize = 3;
/// By then a request that was abandoned has had its effect, if it has any.
const SETTLING: Duration = Duration::from_millis(500);

pub async fn watch_health(session: Arc<Session>, patience: Duration) {
    let ask = async {
        loop {
            sleep(LONGEST_PAUSE.min(patience / BEATS)).await;
            if session.watched(session.keep_alive()).await.is_err() {
                session.examine().await;
            }
        }
    };
    select! {
        () = ask => {}
        silence = session.link.silence(patience) => session.lose(silence.message()),
    }
}

/// Takes items that nobody waits for.
pub struct Chores(UnboundedSender<Item>);

impl Chores {
    pub fn new() -> (Self, UnboundedReceiver<Item>) {
        let (sender, backlog) = unbounded_channel();
        (Self(sender), backlog)
    }
}

impl Session {
    /// For an item that cannot fail.
    pub(super) fn tidy(&self, item: Item) {
        // An error means that the session has ended, and the context with it.
        let _ = self.chores.0.send(item);
    }

    /// For things that may never have been made. They get a request of their own, since a stock
    /// worker skips all that follows a failure.
    pub(super) fn tidy_if_there(self: &Arc<Self>, items: Vec<Item>) {
        let session = self.clone();
        self.attend(async move {
            sleep(SETTLING).await;
            drop(session.free(items).await);
        });
    }

    /// Sending these twice does no harm, since no name or id is ever used again.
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

pub async fn do_chores(session: Arc<Session>, mut backlog: UnboundedReceiver<Item>) {
    while let Some(first) = backlog.recv().await {
        if backlog.len() < MAX_BATCH {
            sleep(BATCHING).await;
        }
        let others = std::iter::from_fn(|| backlog.try_recv().ok()).take(MAX_BATCH);
        if let Err(error) = session.free([first].into_iter().chain(others).collect()).await {
            tracing::debug!(%error, task = %session.task, "some handles stay until the context ends");
        }
    }
}
