//! gRPC's framing of replies. tonic would copy each into a buffer of its own, which nothing counts. Here
//! the elements of a large tensor are sent from where they are.

use std::collections::VecDeque;
use std::mem::take;
use std::task::{Context, Poll};

use bytes::{BufMut, Bytes, BytesMut};
use futures::{Stream, StreamExt, stream};
use http::HeaderMap;
use http_body_util::StreamBody;
use hyper::body::Frame;
use prost::Message;
use prost::encoding::{WireType, encode_key, encode_varint};
use tonic::Status;
use tonic::body::Body;

use crate::error::Result;
use crate::proto::TensorProto;
use crate::proto::eager::*;
use crate::remote::wire::{ensure_fits, to_status};

/// Smaller pieces are gathered into frames of about this size.
const FRAME_BYTES: usize = 32 << 10;

pub type Response = http::Response<Body>;

pub trait Reply: Message + Sized + 'static {
    /// Takes out the fields that may be large, each encoded in pieces and with its number.
    fn take_fields(&mut self) -> Vec<(u32, Vec<Bytes>)> {
        Vec::new()
    }

    /// Encodes the message in pieces, which works because protobuf's fields may come in any order.
    fn into_pieces(mut self) -> Vec<Bytes> {
        let fields = self.take_fields();
        let mut pieces = vec![Bytes::from(self.encode_to_vec())];
        for (number, contents) in fields {
            let mut head = Vec::new();
            encode_key(number, WireType::LengthDelimited, &mut head);
            encode_varint(length_of(&contents) as u64, &mut head);
            pieces.extend([head.into()].into_iter().chain(contents));
        }
        pieces
    }
}

fn length_of(pieces: &[Bytes]) -> usize {
    pieces.iter().map(Bytes::len).sum()
}

fn fields(number: u32, values: impl IntoIterator<Item = impl Reply>) -> Vec<(u32, Vec<Bytes>)> {
    values.into_iter().map(|value| (number, value.into_pieces())).collect()
}

impl Reply for Empty {}
impl Reply for DeviceList {}
impl Reply for CreateContextResponse {}
impl Reply for KeepAliveResponse {}

impl Reply for TensorProto {
    fn take_fields(&mut self) -> Vec<(u32, Vec<Bytes>)> {
        let content = Some(take(&mut self.tensor_content)).filter(|content| !content.is_empty());
        Vec::from_iter(content.map(|content| (4, vec![content])))
    }
}

impl Reply for Results {
    fn take_fields(&mut self) -> Vec<(u32, Vec<Bytes>)> {
        fields(2, take(&mut self.tensor))
    }
}

impl Reply for EnqueueResponse {
    fn take_fields(&mut self) -> Vec<(u32, Vec<Bytes>)> {
        fields(1, take(&mut self.queue_response))
    }
}

impl Reply for ExchangeResponse {
    fn take_fields(&mut self) -> Vec<(u32, Vec<Bytes>)> {
        fields(2, self.results.take())
    }
}

impl Reply for RecvTensorResponse {
    fn take_fields(&mut self) -> Vec<(u32, Vec<Bytes>)> {
        fields(1, self.tensor.take())
    }
}

pub fn reply(reply: impl Reply) -> Response {
    replies(stream::iter([Ok(reply)]))
}

/// Streams the replies. An error ends the stream.
pub fn replies<A: Reply>(
    replies: impl Stream<Item = Result<A>> + Send + Unpin + 'static,
) -> Response {
    let (mut replies, mut frames) = (Some(replies), FrameEncoder::default());
    let frames = stream::poll_fn(move |context| frames.poll_next(&mut replies, context));
    let response = http::Response::builder().header(http::header::CONTENT_TYPE, "application/grpc");
    let body = Body::new(StreamBody::new(frames.map(Ok::<_, Status>)));
    response.body(body).expect("the header is valid")
}

#[derive(Default)]
struct FrameEncoder {
    ready: VecDeque<Frame<Bytes>>,
    gathered: BytesMut,
}

impl FrameEncoder {
    /// Replies that are ready together share a frame.
    fn poll_next<A: Reply>(
        &mut self,
        replies: &mut Option<impl Stream<Item = Result<A>> + Unpin>,
        context: &mut Context<'_>,
    ) -> Poll<Option<Frame<Bytes>>> {
        while self.ready.is_empty()
            && let Some(open) = replies
        {
            let status = match open.poll_next_unpin(context) {
                Poll::Pending if self.gathered.is_empty() => return Poll::Pending,
                Poll::Pending => {
                    self.flush();
                    break;
                }
                Poll::Ready(Some(reply)) => match reply.and_then(|reply| self.add(reply)) {
                    Ok(()) => continue,
                    Err(error) => to_status(&error),
                },
                Poll::Ready(None) => Status::ok(""),
            };
            let mut trailers = HeaderMap::new();
            status.add_header(&mut trailers).expect("its message is escaped");
            self.flush();
            self.ready.push_back(Frame::trailers(trailers));
            *replies = None;
        }
        Poll::Ready(self.ready.pop_front())
    }

    fn add(&mut self, reply: impl Reply) -> Result<()> {
        let length = reply.encoded_len();
        ensure_fits("a reply", length)?;
        self.gathered.reserve(5 + length.min(FRAME_BYTES));
        self.gathered.put_u8(0);
        self.gathered.put_u32(length as u32);
        if length < FRAME_BYTES {
            reply.encode(&mut self.gathered).expect("the buffer grows");
        } else {
            reply.into_pieces().into_iter().for_each(|piece| self.add_piece(piece));
        }
        if self.gathered.len() >= FRAME_BYTES {
            self.flush();
        }
        Ok(())
    }

    fn add_piece(&mut self, piece: Bytes) {
        if piece.len() < FRAME_BYTES {
            return self.gathered.extend_from_slice(&piece);
        }
        self.flush();
        self.ready.push_back(Frame::data(piece));
    }

    fn flush(&mut self) {
        if !self.gathered.is_empty() {
            self.ready.push_back(Frame::data(self.gathered.split().freeze()));
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::remote::wire::encode;
    use crate::tensor::Tensor;

    #[test]
    fn the_pieces_are_the_message_and_share_its_tensors() {
        let strings = Tensor::from_strings([2], ["a", "b"]).unwrap();
        let tensors = [vec![7u8; 1 << 16].into(), Tensor::from(vec![0f32; 0]), strings];
        let tensor = Vec::from_iter(tensors.iter().map(|tensor| encode(tensor).unwrap()));
        let results = Results { shape: vec![Default::default()], tensor };
        let reply = EnqueueResponse { queue_response: vec![Results::default(), results] };
        let pieces = reply.clone().into_pieces();
        assert_eq!(length_of(&pieces), reply.encoded_len());
        assert!(EnqueueResponse::decode(&pieces.concat()[..]).unwrap() == reply);
        assert!(pieces.iter().any(|piece| piece.as_ptr() == tensors[0].words::<u8>().as_ptr()));
    }
}
