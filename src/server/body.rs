//! The body of a reply.

use std::pin::Pin;
use std::task::{Context, Poll};

use bytes::Bytes;
use http_body::{Frame, SizeHint};
use http_body_util::Full;

use crate::error::{Error, error};

/// The `http_body::Body` of the services' replies.
#[derive(Debug, Default)]
pub struct Body(pub(super) tonic::body::Body);

impl Body {
    pub(super) fn whole(bytes: Vec<u8>) -> Self {
        Self(tonic::body::Body::new(Full::new(Bytes::from(bytes))))
    }
}

impl http_body::Body for Body {
    type Data = Bytes;
    type Error = Error;

    fn poll_frame(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
    ) -> Poll<Option<Result<Frame<Bytes>, Error>>> {
        Pin::new(&mut self.0).poll_frame(context).map_err(|status| error!(Internal, "{status}"))
    }

    fn is_end_stream(&self) -> bool {
        self.0.is_end_stream()
    }

    fn size_hint(&self) -> SizeHint {
        self.0.size_hint()
    }
}
