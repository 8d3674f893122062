//! gRPC's framing: messages out of a request's body, and into a response's.

use futures::stream::{self, BoxStream};
use futures::{Stream, StreamExt, TryStreamExt};
use http_body_util::StreamBody;
use hyper::body::{Frame, Incoming};
use prost::encoding::{WireType, encode_key, encode_varint, key_len};
use prost::{Message, length_delimiter_len};
use tonic::body::Body;
use tonic::codec::EncodeBody;
use tonic::{Status, Streaming};
use tonic_prost::{ProstDecoder, ProstEncoder};

use crate::error::{Error, Result, ensure, error};
use crate::proto::eager::RecvTensorResponse;
use crate::remote::wire::{ensure_fits, from_status, to_status};

pub type Messages<T> = BoxStream<'static, Result<T>>;
pub type Response = http::Response<Body>;

/// A request that has not been read.
pub struct Call {
    pub request: http::Request<Incoming>,
    /// For each of its messages.
    pub limit: usize,
}

pub fn too_large(limit: usize) -> Error {
    error!(
        ResourceExhausted,
        "the request is over the worker's limit of {limit} bytes (--max-message-size)"
    )
}

impl Call {
    pub fn messages<Q: Message + Default + 'static>(self) -> Result<Messages<Q>> {
        let Self { request, limit } = self;
        ensure!(
            request.headers().get("grpc-encoding").is_none_or(|encoding| encoding == "identity"),
            Unimplemented,
            "a tensorcast worker takes no compressed requests"
        );
        let decoder = ProstDecoder::new(Default::default());
        let messages = Streaming::new_request(decoder, request.into_body(), None, Some(limit));
        let explain = move |status: Status| match status.code() {
            // That is tonic's word for it, which Python would take for the end of its data.
            tonic::Code::OutOfRange => too_large(limit),
            _ => from_status(&status),
        };
        Ok(messages.map_err(explain).boxed())
    }

    pub async fn message<Q: Message + Default + 'static>(self) -> Result<Q> {
        let mut messages = self.messages()?;
        let message = messages.try_next().await?;
        // Replying before the request has ended would reset its stream.
        ensure!(messages.try_next().await?.is_none(), "the method takes only one request");
        message.ok_or_else(|| error!(Internal, "the request is missing"))
    }
}

pub fn reply<A: Message + 'static>(reply: A) -> Response {
    replies(stream::iter([Ok(reply)]))
}

pub fn replies<A: Message + 'static>(
    replies: impl Stream<Item = Result<A>> + Send + 'static,
) -> Response {
    let check = |reply: A| ensure_fits("a reply", reply.encoded_len()).map(|()| reply);
    let replies =
        replies.map(move |reply| reply.and_then(check).map_err(|error| to_status(&error)));
    let encoder = ProstEncoder::new(Default::default());
    response(Body::new(EncodeBody::new_server(encoder, replies, None, Default::default(), None)))
}

/// tonic would copy the tensor into a buffer of its own. Here its elements follow the rest of the reply
/// as they are, in a second value of the same field, which protobuf merges with the first.
pub fn tensor_reply(mut reply: RecvTensorResponse) -> Response {
    let elements = reply.tensor.as_mut().map(|tensor| std::mem::take(&mut tensor.tensor_content));
    let (elements, mut rest) = (elements.unwrap_or_default(), reply.encode_to_vec());
    if !elements.is_empty() {
        let (tensor, content, length) = (1, 4, elements.len());
        for (field, length) in
            [(tensor, key_len(content) + length_delimiter_len(length) + length), (content, length)]
        {
            encode_key(field, WireType::LengthDelimited, &mut rest);
            encode_varint(length as u64, &mut rest);
        }
    }
    let head = [&[0][..], &((rest.len() + elements.len()) as u32).to_be_bytes(), &rest].concat();
    let mut trailers = http::HeaderMap::new();
    trailers.insert("grpc-status", 0.into());
    let data =
        [head.into(), elements].into_iter().filter(|bytes| !bytes.is_empty()).map(Frame::data);
    let frames = stream::iter(data.chain([Frame::trailers(trailers)]).map(Ok::<_, Status>));
    response(Body::new(StreamBody::new(frames)))
}

fn response(body: Body) -> Response {
    let response = http::Response::builder().header(http::header::CONTENT_TYPE, "application/grpc");
    response.body(body).expect("the header is valid")
}
