//! What a request goes through by either protocol: finding its model, failing and being counted.

use std::time::{Duration, Instant};

use http::StatusCode;

use super::Api;
use crate::error::{Code, Error, Result, error};
use crate::repository::{ServedModel, Version};
use crate::tensor::Tensor;

/// Reading or writing more than this would hold up the thread's other connections.
const MAX_INLINE_BYTES: usize = 64 << 10;

/// An error, with the status that it has in HTTP.
pub struct Failure {
    pub error: Error,
    pub status: StatusCode,
}

impl From<Error> for Failure {
    fn from(error: Error) -> Self {
        let status = match error.code() {
            // Clients and proxies retry after 429, which does not help a call that is too large.
            Code::ResourceExhausted if !error.is_overload() => StatusCode::INSUFFICIENT_STORAGE,
            code => StatusCode::from_u16(code.http_status()).expect("it is a status"),
        };
        Self { error, status }
    }
}

/// One request, which is counted in the metrics when this is dropped. The metrics have TensorFlow
/// Serving's names, which dashboards know.
pub struct Exchange<'a> {
    pub api: &'a Api,
    pub method: &'static str,
    protocol: &'static str,
    started: Instant,
    /// This stays empty for a name that is not served, or clients could make any number of series.
    model: String,
    pub version: Option<u64>,
    /// A request that is dropped has been cancelled.
    code: Option<Code>,
}

impl<'a> Exchange<'a> {
    pub fn begin(api: &'a Api, protocol: &'static str) -> Self {
        let (started, code) = (Instant::now(), Some(Code::Cancelled));
        Self { api, method: "", protocol, started, model: String::new(), version: None, code }
    }

    pub fn find(&mut self, name: &str, version: &Version) -> Result<ServedModel> {
        let model = self.api.repository.get(name, version)?;
        (self.model, self.version) = (name.to_owned(), Some(model.version()));
        Ok(model)
    }

    /// Notes the outcome. The log has what the client is not told.
    pub fn end<T>(&mut self, outcome: &Result<T, Failure>) {
        self.code = outcome.as_ref().err().map(|failure| failure.error.code());
        let Err(Failure { error, status }) = outcome else { return };
        let (model, version) = (&self.model, self.version);
        if status.is_server_error()
            && !matches!(error.code(), Code::DeadlineExceeded | Code::Unimplemented)
        {
            tracing::warn!(?model, version, error = ?error.to_string(), "a request failed");
        } else {
            tracing::debug!(?model, version, error = ?error.to_string(), "a request was refused");
        }
    }
}

impl Drop for Exchange<'_> {
    fn drop(&mut self) {
        let (model, status) = (std::mem::take(&mut self.model), self.code.map_or("OK", Code::name));
        if self.code.is_none() {
            let labels = [
                ("model_name", model.clone().into()),
                ("API", self.method.into()),
                ("entrypoint", self.protocol.into()),
            ];
            let labels: [(_, metrics::SharedString); 3] = labels;
            let micros = self.started.elapsed().as_secs_f64() * 1e6;
            metrics::histogram!(":tensorflow:serving:request_latency", &labels).record(micros);
        }
        metrics::counter!(":tensorflow:serving:request_count", "model_name" => model, "status" => status).increment(1);
    }
}

pub fn deadline_after(timeout: Option<Duration>) -> Option<Instant> {
    Instant::now().checked_add(timeout?)
}

/// Converts between tensors and a message of about this many bytes, on another thread if it is large.
pub async fn convert<T: Send + 'static, E: From<Error> + Send + 'static>(
    bytes: usize,
    work: impl FnOnce() -> Result<T, E> + Send + 'static,
) -> Result<T, E> {
    if bytes <= MAX_INLINE_BYTES {
        return work();
    }
    tokio::task::spawn_blocking(work).await.map_err(|cause| error!(Internal, "{cause}"))?
}

/// About how long tensors are once they are written. One without elements may be many arrays.
pub fn size_of_outputs<'t>(tensors: impl Iterator<Item = &'t Tensor>) -> usize {
    tensors
        .map(|it| if it.is_empty() { it.shape().iter().sum() } else { it.footprint() })
        .fold(0, usize::saturating_add)
}
