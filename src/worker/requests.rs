//! gRPC's framing of requests. tonic would buffer a message before we knew its length.

use std::sync::Arc;
use std::time::Duration;

use bytes::{Buf, Bytes};
use futures::StreamExt;
use futures::stream::{self, BoxStream};
use http_body_util::BodyExt;
use hyper::body::Incoming;
use prost::Message;
use tokio::time::timeout;

use super::admission::{RequestPermit, SMALL_BYTES};
use super::service::Service;
use crate::error::{Error, Result, ensure, error};

/// A client that stops in the middle of a message loses its reservation after this long.
const SILENCE: Duration = Duration::from_secs(60);

pub type Messages<T> = BoxStream<'static, Result<T>>;

/// A call's requests that have not been read.
pub struct Requests {
    service: Arc<Service>,
    body: Incoming,
    /// What is left of the body's latest frame.
    rest: Bytes,
    /// The size limit for each message.
    pub limit: usize,
    /// The permit of a unary call's only message.
    permit: RequestPermit,
}

pub fn too_large(limit: usize) -> Error {
    error!(
        ResourceExhausted,
        "the request is over the worker's limit of {limit} bytes (--max-message-size)"
    )
}

impl Requests {
    pub fn new(service: Arc<Service>, request: http::Request<Incoming>) -> Result<Self> {
        ensure!(
            request.headers().get("grpc-encoding").is_none_or(|encoding| encoding == "identity"),
            Unimplemented,
            "a tensorcast worker takes no compressed requests"
        );
        let (limit, body) = (service.limits.message_bytes, request.into_body());
        Ok(Self { service, body, rest: Bytes::new(), limit, permit: RequestPermit::default() })
    }

    pub fn stream<Q: Message + Default + 'static>(self) -> Messages<(Q, RequestPermit)> {
        let next = |mut requests: Self| async move {
            Ok(requests.next().await?.map(|request| (request, requests)))
        };
        stream::try_unfold(self, next).boxed()
    }

    /// Reads a unary call's message. The message's permit is held for as long as `self` lives.
    pub async fn only<Q: Message + Default>(&mut self) -> Result<Q> {
        let message;
        (message, self.permit) =
            self.next().await?.ok_or_else(|| error!(Internal, "the request is missing"))?;
        // Replying before the request has ended would reset its stream.
        ensure!(!self.goes_on().await?, "the method takes only one request");
        self.permit.release_tensor_memory();
        Ok(message)
    }

    async fn next<Q: Message + Default>(&mut self) -> Result<Option<(Q, RequestPermit)>> {
        if !self.has_more().await? {
            return Ok(None);
        }
        let mut head = [0; 5];
        self.fill(&mut head).await?;
        let [is_compressed, length @ ..] = head;
        let length = u32::from_be_bytes(length) as usize;
        ensure!(is_compressed == 0, Internal, "the request is marked as compressed");
        if length > self.limit {
            return Err(too_large(self.limit));
        }
        let (bytes, permit) = self.read(length).await?;
        let message = Q::decode(bytes);
        Ok(Some((message.map_err(|cause| error!(Internal, "{cause}"))?, permit)))
    }

    async fn read(&mut self, length: usize) -> Result<(Bytes, RequestPermit)> {
        if length <= self.rest.len().min(SMALL_BYTES) {
            return Ok((self.rest.split_to(length), RequestPermit::default()));
        }
        let (service, env) = (&self.service, &self.service.env);
        let (mut buffer, permit) = if length <= SMALL_BYTES {
            (env.admission.small(length)?, RequestPermit::default())
        } else {
            let devices = env.served();
            Box::pin(env.admission.large(length, &devices, || service.is_busy())).await?
        };
        self.fill(buffer.as_mut()).await?;
        Ok((buffer.freeze(), permit))
    }

    async fn fill(&mut self, mut unfilled: &mut [u8]) -> Result<()> {
        while !unfilled.is_empty() {
            ensure!(self.goes_on().await?, Internal, "the request ends in the middle of a message");
            let part;
            (part, unfilled) = unfilled.split_at_mut(unfilled.len().min(self.rest.len()));
            self.rest.copy_to_slice(part);
        }
        Ok(())
    }

    /// Like [`has_more`](Self::has_more), but with a timeout, for places where the client has no
    /// reason to pause.
    async fn goes_on(&mut self) -> Result<bool> {
        if !self.rest.is_empty() {
            return Ok(true);
        }
        let more = timeout(SILENCE, self.has_more()).await;
        more.map_err(|_| error!(Unavailable, "the request has not gone on for {SILENCE:?}"))?
    }

    async fn has_more(&mut self) -> Result<bool> {
        while self.rest.is_empty() {
            let Some(frame) = self.body.frame().await else { return Ok(false) };
            let frame =
                frame.map_err(|cause| error!(Unavailable, "the connection failed: {cause}"))?;
            self.rest = frame.into_data().unwrap_or_default();
        }
        Ok(true)
    }
}
