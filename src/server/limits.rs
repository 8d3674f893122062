//! Reads a request within the limits on its size, on its pace and on all requests together.

use std::io::Read;
use std::pin::pin;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::time::Duration;

use bytes::{Buf, BufMut, Bytes};
use http::StatusCode;
use http_body_util::BodyExt;
use tokio::time::{Instant, timeout_at};

use super::exchange::{Failure, convert};
use crate::error::error;

/// The bytes a second at which a body must come.
const MIN_RATE: f64 = 16384.0;
const INFLATE_STEP: u64 = 1 << 20;
const MIN_TOTAL_BYTES: usize = 64 << 20;
/// About what a request in progress takes besides its body.
const OVERHEAD_BYTES: usize = 4096;

#[derive(Clone, Debug)]
pub struct Limits {
    pub request_bytes: usize,
    pub read_timeout: Duration,
    /// The bytes of all the requests in progress.
    used: Arc<AtomicUsize>,
}

impl Default for Limits {
    fn default() -> Self {
        Self {
            request_bytes: 256 << 20,
            read_timeout: Duration::from_secs(10),
            used: Arc::default(),
        }
    }
}

/// Counts a request's memory until it is dropped.
pub struct Reservation {
    limits: Limits,
    bytes: usize,
}

impl Reservation {
    /// Counts more memory, or sheds the request.
    pub fn grow(&mut self, bytes: usize) -> Result<(), Failure> {
        let total = self.limits.request_bytes.saturating_mul(4).max(MIN_TOTAL_BYTES);
        if self.bytes.saturating_add(bytes) > total {
            return Err(too_large(format_args!(
                "would take over {total} bytes once it is decoded"
            )));
        }
        let fits = |used: usize| used.checked_add(bytes).filter(|&sum| sum <= total);
        if self.limits.used.fetch_update(Relaxed, Relaxed, fits).is_err() {
            let error = error!(ResourceExhausted, "the requests in progress have {total} bytes");
            return Err(error.into_overload().into());
        }
        self.bytes += bytes;
        Ok(())
    }

    /// Decompresses a request, and counts the memory as it fills.
    pub async fn inflate(
        mut self,
        mut decoder: impl Read + Send + 'static,
    ) -> Result<(Bytes, Self), Failure> {
        // Even a short request may be long once it is decompressed.
        convert(usize::MAX, move || {
            let mut bytes = Vec::new();
            loop {
                let read = decoder.by_ref().take(INFLATE_STEP).read_to_end(&mut bytes);
                match read.map_err(|cause| {
                    error!(InvalidArgument, "the request cannot be decompressed: {cause}")
                })? {
                    0 => return Ok((bytes.into(), self)),
                    count => {
                        self.limits.ensure_fits(bytes.len()).and_then(|()| self.grow(count))?
                    }
                }
            }
        })
        .await
    }

    pub fn bytes(&self) -> usize {
        self.bytes
    }
}

impl Drop for Reservation {
    fn drop(&mut self) {
        self.limits.used.fetch_sub(self.bytes, Relaxed);
    }
}

fn too_large(fault: std::fmt::Arguments<'_>) -> Failure {
    let error = error!(ResourceExhausted, "the request {fault}; send less at once");
    Failure { error: error.disclosed(), status: StatusCode::PAYLOAD_TOO_LARGE }
}

impl Limits {
    pub fn ensure_fits(&self, bytes: usize) -> Result<(), Failure> {
        let limit = self.request_bytes;
        if bytes > limit {
            Err(too_large(format_args!("is over the limit of {limit} bytes")))
        } else {
            Ok(())
        }
    }

    /// Reads a whole body. `announced` gives the length that the start of the body says it has.
    ///
    /// Memory is counted as it fills, so a client that only announces a large body keeps none from
    /// other clients.
    pub async fn read(
        &self,
        body: impl http_body::Body,
        announced: fn(&[u8]) -> usize,
    ) -> Result<(Bytes, Reservation), Failure> {
        self.ensure_fits(body.size_hint().lower().try_into().unwrap_or(usize::MAX))?;
        let mut reservation = Reservation { limits: self.clone(), bytes: 0 };
        reservation.grow(OVERHEAD_BYTES)?;
        let (mut body, mut bytes, start) = (pin!(body), Vec::new(), Instant::now());
        // A time-out of centuries would overflow.
        let patience = self.read_timeout.min(Duration::from_hours(24 * 365));
        while !body.is_end_stream() {
            let earned = start + Duration::from_secs_f64(bytes.len() as f64 / MIN_RATE);
            let frame = match timeout_at(earned.min(Instant::now()) + patience, body.frame()).await
            {
                Ok(Some(Ok(frame))) => frame,
                Ok(Some(Err(_))) => {
                    return Err(error!(InvalidArgument, "the request's body is cut short").into());
                }
                Ok(None) => break,
                Err(_) => {
                    let error = error!(DeadlineExceeded, "the request's body came too slowly");
                    return Err(Failure {
                        error: error.disclosed(),
                        status: StatusCode::REQUEST_TIMEOUT,
                    });
                }
            };
            if let Ok(data) = frame.into_data() {
                self.ensure_fits(bytes.len() + data.remaining())?;
                reservation.grow(data.remaining())?;
                bytes.put(data);
                self.ensure_fits(announced(&bytes))?;
            }
        }
        Ok((bytes.into(), reservation))
    }
}
