//! The REST API.

use std::convert::Infallible;
use std::sync::Arc;
use std::task::{Context, Poll};
use std::time::Instant;

use bytes::Buf;
use flate2::bufread::MultiGzDecoder;
use futures::future::BoxFuture;
use http::header::{self, HeaderValue};
use http::{Method, Request, Response};
use serde_json::json;

use super::exchange::{Exchange, Failure, convert, deadline_after, size_of_outputs};
use super::rest_path::{Action, RestPath};
use super::{Api, Body, metadata};
use crate::error::{Result, ensure, error};
use crate::json::{self, Reply};
use crate::repository::{ServedModel, inference};
use crate::runtime::Function;
use crate::tensor::Tensor;

/// The header that says which version answered.
const VERSION_HEADER: &str = "tensorcast-model-version";

/// TensorFlow Serving's REST API, as a `tower::Service` that is always ready. Dropping a request's
/// future cancels its call.
#[derive(Clone, Debug)]
pub struct RestService(pub(super) Arc<Api>);

impl<B: http_body::Body<Data: Send, Error: Send> + Send + 'static>
    tower_service::Service<Request<B>> for RestService
{
    type Response = Response<Body>;
    type Error = Infallible;
    type Future = BoxFuture<'static, Result<Response<Body>, Infallible>>;

    fn poll_ready(&mut self, _: &mut Context<'_>) -> Poll<Result<(), Infallible>> {
        Poll::Ready(Ok(()))
    }

    fn call(&mut self, request: Request<B>) -> Self::Future {
        let api = self.0.clone();
        Box::pin(async move {
            let mut exchange = Exchange::begin(&api, "REST");
            let outcome = answer(&mut exchange, request).await;
            exchange.end(&outcome);
            Ok(respond(&exchange, outcome))
        })
    }
}

fn respond(exchange: &Exchange<'_>, outcome: Result<Vec<u8>, Failure>) -> Response<Body> {
    let mut response = Response::builder()
        .header(header::CONTENT_TYPE, HeaderValue::from_static("application/json"));
    if let Some(version) = exchange.version {
        response = response.header(VERSION_HEADER, version);
    }
    if exchange.api.allows_any_origin {
        response = response
            .header(header::ACCESS_CONTROL_ALLOW_ORIGIN, "*")
            .header(header::ACCESS_CONTROL_ALLOW_METHODS, "POST, GET")
            .header(header::ACCESS_CONTROL_ALLOW_HEADERS, "Content-Type");
    }
    let text = match outcome {
        Ok(text) => text,
        Err(Failure { error, status }) => {
            response = response.status(status);
            if error.is_overload() {
                response = response.header(header::RETRY_AFTER, 1);
            }
            json!({"error": error.reason()}).to_string().into_bytes()
        }
    };
    response.body(Body::whole(text)).expect("the headers are valid")
}

async fn answer(
    exchange: &mut Exchange<'_>,
    request: Request<impl http_body::Body>,
) -> Result<Vec<u8>, Failure> {
    let (api, (head, body)) = (exchange.api, request.into_parts());
    // A client that is still sending when it is answered sees a broken connection, not the answer.
    let (mut body, mut reservation) = api.limits.read(body, |_| 0).await?;
    if head.method == Method::OPTIONS {
        return Ok(Vec::new());
    }
    let (method, path) = (&head.method, head.uri.path());
    let Some(RestPath { model, version, action }) = RestPath::parse(method, path) else {
        return Err(error!(InvalidArgument, "Malformed request: {method} {path}").into());
    };
    exchange.method = action.name();
    let text = match action {
        Action::Status => {
            metadata::status_json(&metadata::statuses(&api.repository, &model, &version)?)
        }
        Action::Metadata => metadata::metadata_json(&exchange.find(&model, &version)?)?,
        Action::Predict | Action::Classify | Action::Regress => {
            let model = exchange.find(&model, &version)?;
            if let Some(encoding) =
                head.headers.get(header::CONTENT_ENCODING).filter(|it| *it != "identity")
            {
                if !encoding.as_bytes().eq_ignore_ascii_case(b"gzip") {
                    return Err(error!(
                        InvalidArgument,
                        "the Content-Encoding is {encoding:?}, not gzip"
                    )
                    .into());
                }
                (body, reservation) =
                    reservation.inflate(MultiGzDecoder::new(body.reader())).await?;
            }
            let deadline = deadline_after(api.rest_timeout);
            let call = convert(body.len(), move || RestCall::read(&model, action, &body)).await?;
            reservation.grow(call.inputs.iter().map(|(_, tensor)| tensor.footprint()).sum())?;
            infer(call, action, deadline).await?
        }
    };
    Ok(text)
}

/// A request's body once it has been read.
struct RestCall {
    function: Function,
    inputs: Vec<(String, Tensor)>,
    is_by_rows: bool,
}

impl RestCall {
    fn read(model: &ServedModel, action: Action, body: &[u8]) -> Result<Self> {
        let request = json::Request::parse(body)?;
        let function = inference::function(model, request.signature_name().unwrap_or_default())?;
        ensure!(
            action == Action::Predict || request.has_examples(),
            r#"a request to {} must have "examples""#,
            action.name()
        );
        let inputs = request.inputs(function.info().inputs())?;
        Ok(Self { function, inputs, is_by_rows: request.has_instances() })
    }
}

async fn infer(call: RestCall, action: Action, deadline: Option<Instant>) -> Result<Vec<u8>> {
    let RestCall { function, mut inputs, is_by_rows } = call;
    let mut examples = || inputs.pop().map(|(_, examples)| examples).unwrap_or_default();
    match action {
        Action::Classify => json::serving::classifications(
            &inference::classify(&function, examples(), deadline).await?,
        ),
        Action::Regress => {
            json::serving::regressions(&inference::regress(&function, examples(), deadline).await?)
        }
        _ => {
            let outputs = function.call_with_any_shapes(inputs, deadline).await?;
            let write = if is_by_rows { json::serving::rows } else { json::serving::columns };
            let bytes = size_of_outputs(outputs.iter().map(|(_, tensor)| tensor));
            convert(bytes, move || write(&Reply::new(outputs.iter())?)).await
        }
    }
}
