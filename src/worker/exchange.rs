//! The stream on which our own clients make their small calls.

use std::collections::HashMap;
use std::sync::Arc;
use std::task::{Context, Poll};

use futures::future::{AbortHandle, Abortable, BoxFuture, abortable, poll_fn};
use futures::stream::{self, FuturesUnordered};
use futures::{FutureExt, StreamExt};
use prost::Message;
use tokio::select;
use tokio::sync::mpsc;

use super::admission::RequestPermit;
use super::queue::run_component;
use super::requests::{Messages, too_large};
use super::service::Service;
use crate::error::{Result, error};
use crate::proto::eager::{ExchangeRequest, ExchangeResponse};
use crate::remote::wire::MAX_CALLS;

struct Exchange {
    service: Arc<Service>,
    requests: Messages<(ExchangeRequest, RequestPermit)>,
    running: FuturesUnordered<Abortable<BoxFuture<'static, ExchangeResponse>>>,
    by_tag: HashMap<u64, AbortHandle>,
}

/// Serves the calls on one stream. The calls stop if the stream does.
pub fn serve(
    service: Arc<Service>,
    requests: Messages<(ExchangeRequest, RequestPermit)>,
) -> Messages<ExchangeResponse> {
    let (stopped, (sender, mut queue)) = (service.stopped.clone(), mpsc::channel(MAX_CALLS));
    let mut exchange =
        Exchange { service, requests, running: FuturesUnordered::new(), by_tag: HashMap::new() };
    // A task of its own keeps the calls going while a large reply is being sent, so that the
    // results behind that reply are counted.
    tokio::spawn(async move {
        let forward = async {
            while let Some(reply) = poll_fn(|context| exchange.poll_reply(context)).await
                && sender.send(reply).await.is_ok()
            {}
        };
        select! {
            biased;
            () = forward => {}
            () = sender.closed() => {}
            () = stopped.cancelled() => {}
        }
    });
    stream::poll_fn(move |context| queue.poll_recv(context)).boxed()
}

impl Exchange {
    fn poll_reply(&mut self, context: &mut Context<'_>) -> Poll<Option<Result<ExchangeResponse>>> {
        loop {
            while self.running.len() < MAX_CALLS
                && let Poll::Ready(request) = self.requests.poll_next_unpin(context)
            {
                match request.map(|request| self.take(request?.0)) {
                    Some(Ok(())) => {}
                    ending => return Poll::Ready(ending.and_then(Result::err).map(Err)),
                }
            }
            match self.running.poll_next_unpin(context) {
                Poll::Ready(Some(Ok(reply))) => {
                    self.by_tag.remove(&reply.tag);
                    return Poll::Ready(Some(Ok(reply)));
                }
                Poll::Ready(Some(Err(_cancelled))) => {}
                Poll::Ready(None) | Poll::Pending => return Poll::Pending,
            }
        }
    }

    fn take(&mut self, ExchangeRequest { tag, request }: ExchangeRequest) -> Result<()> {
        let Some(request) = request else {
            self.by_tag.remove(&tag).inspect(AbortHandle::abort);
            return Ok(());
        };
        let service = self.service.clone();
        let call = async move {
            let limit = service.limits.message_bytes;
            let outcome = match request.encoded_len() <= limit {
                true => run_component(&service, request).await,
                false => Err(too_large(limit)),
            };
            match outcome {
                Ok(results) => {
                    ExchangeResponse { tag, results: Some(results), ..ExchangeResponse::default() }
                }
                Err(error) => ExchangeResponse {
                    tag,
                    results: None,
                    code: error.code() as i32,
                    message: error.message().to_owned(),
                },
            }
        };
        let (call, handle) = abortable(call.boxed());
        self.running.push(call);
        self.by_tag
            .insert(tag, handle)
            .map_or(Ok(()), |_| Err(error!(InvalidArgument, "tag {tag} is in use")))
    }
}
