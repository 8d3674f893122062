//! Small calls to one of our own workers share a stream, which costs far less than a request each.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use futures::{FutureExt, stream};
use parking_lot::Mutex;
use prost::Message;
use tokio::sync::mpsc::{UnboundedSender, unbounded_channel};
use tokio::sync::oneshot;

use super::Session;
use super::thread::disconnected;
use super::wire::{MAX_CALLS, MAX_SHARED_BYTES, from_status};
use crate::device::Pending;
use crate::error::{Code, Error, Result, error};
use crate::proto::eager::{
    ExchangeRequest, ExchangeResponse, Results, RunComponentRequest, method,
};

/// At both ends, a stream keeps a buffer as large as its largest message. After a reply of this
/// size, the stream is replaced as soon as it is idle.
const MAX_KEPT_BYTES: usize = 32 << 20;
/// How long calls go without a stream after it has broken.
const REOPEN_DELAY: Duration = Duration::from_millis(100);

/// A session's shared stream, or `None` while no stream is open.
#[derive(Default)]
pub struct Exchange(Mutex<Option<OpenStream>>);

struct OpenStream {
    requests: UnboundedSender<ExchangeRequest>,
    waiting: HashMap<u64, oneshot::Sender<Result<Results>>>,
}

/// Cancels a call that is dropped before its answer.
struct CancelOnDrop {
    session: Arc<Session>,
    tag: u64,
}

impl Drop for CancelOnDrop {
    fn drop(&mut self) {
        let Self { session, tag } = self;
        let _answer = session.exchange.0.lock().as_mut().and_then(|open| {
            let answer = open.waiting.remove(tag)?;
            drop(open.requests.send(ExchangeRequest { tag: *tag, request: None }));
            Some(answer)
        });
    }
}

impl Session {
    pub(super) fn run_component(
        self: &Arc<Self>,
        request: RunComponentRequest,
    ) -> Pending<Results> {
        let is_small = request.encoded_len() <= MAX_SHARED_BYTES;
        let mut exchange = self.exchange.0.lock();
        let open = exchange.as_mut().filter(|open| is_small && open.waiting.len() + 1 < MAX_CALLS);
        let Some(OpenStream { requests, waiting }) = open else {
            drop(exchange);
            return self.request(method::RUN_COMPONENT, request);
        };
        let (tag, (sender, answer)) = (self.cluster.new_id() as u64, oneshot::channel());
        waiting.insert(tag, sender);
        let requests = requests.clone();
        drop(exchange);
        // If the stream has broken, every waiting call is about to be failed.
        drop(requests.send(ExchangeRequest { tag, request: Some(request) }));
        let guard = CancelOnDrop { session: self.clone(), tag };
        let finish = move |answer: Result<_, _>| {
            drop(guard);
            answer.unwrap_or_else(|_| Err(disconnected()))
        };
        answer.map(finish).boxed()
    }
}

impl Exchange {
    /// Keeps a stream open, unless the worker has none.
    pub async fn serve(session: Arc<Session>) {
        loop {
            let Err(error) = Self::carry(&session).await else { continue };
            let error = session.diagnose(error).await;
            session.exchange.interrupt(&error);
            if error.code() == Code::Unimplemented {
                return;
            }
            tokio::time::sleep(REOPEN_DELAY).await;
        }
    }

    async fn carry(session: &Arc<Session>) -> Result<()> {
        let (requests, mut queue) = unbounded_channel();
        let queue = stream::poll_fn(move |context| queue.poll_recv(context));
        let mut replies = session.link.stream(method::EXCHANGE, queue).await?;
        *session.exchange.0.lock() = Some(OpenStream { requests, waiting: HashMap::new() });
        let mut is_bloated = false;
        loop {
            let reply = replies.message().await.map_err(|status| from_status(&status))?;
            let ExchangeResponse { tag, results, code, message } =
                reply.ok_or_else(|| error!(Unavailable, "the worker has closed the stream"))?;
            is_bloated |= results.as_ref().is_some_and(|all| all.encoded_len() > MAX_KEPT_BYTES);
            let answer =
                session.exchange.0.lock().as_mut().and_then(|open| open.waiting.remove(&tag));
            match (answer, results) {
                (None, _) => {}
                (Some(answer), Some(results)) => drop(answer.send(Ok(results))),
                (Some(answer), None) => {
                    let (error, failed) =
                        (Error::new(Code::from_number(code), message), session.clone());
                    session
                        .spawn(async move { drop(answer.send(Err(failed.diagnose(error).await))) });
                }
            }
            let is_idle = |open: &mut OpenStream| open.waiting.is_empty();
            if is_bloated && session.exchange.0.lock().take_if(is_idle).is_some() {
                return Ok(());
            }
        }
    }

    /// Fails every call on the stream, and sends later ones another way.
    pub fn interrupt(&self, error: &Error) {
        let open = self.0.lock().take();
        let answers = open.into_iter().flat_map(|open| open.waiting.into_values());
        answers.for_each(|answer| drop(answer.send(Err(error.clone()))));
    }
}
