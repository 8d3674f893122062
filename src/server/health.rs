//! gRPC's standard health service.

use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use futures::Stream;
use prost::Message;

use super::Api;
use super::rpcs::decode;
use crate::error::{Result, ensure, error};
use crate::proto::serving::{HealthCheckRequest, HealthCheckResponse};
use crate::repository::Version;

pub const CHECK: &str = "/grpc.health.v1.Health/Check";
pub const WATCH: &str = "/grpc.health.v1.Health/Watch";

const SERVING: i32 = 1;
const NOT_SERVING: i32 = 2;
const SERVICE_UNKNOWN: i32 = 3;

const WATCH_INTERVAL: Duration = Duration::from_millis(250);

/// A service is the whole server, one of its gRPC services, or a model.
fn status(api: &Api, service: &str) -> i32 {
    let is_serving = match service.strip_prefix("tensorflow.serving.").unwrap_or(service) {
        "" | "PredictionService" | "ModelService" => api.is_ready(),
        _ if api.repository.names().iter().any(|name| name == service) => {
            !api.draining.is_cancelled() && api.repository.get(service, &Version::Latest).is_ok()
        }
        _ => return SERVICE_UNKNOWN,
    };
    if is_serving { SERVING } else { NOT_SERVING }
}

pub fn check(api: &Api, request: Bytes) -> Result<Vec<u8>> {
    let HealthCheckRequest { service } = decode(request)?;
    match status(api, &service) {
        SERVICE_UNKNOWN => {
            Err(error!(NotFound, "there is no service or model {service:?}").disclosed())
        }
        status => Ok(HealthCheckResponse { status }.encode_to_vec()),
    }
}

/// Gives the status and then each change, until the server drains.
pub fn watch(api: Arc<Api>, request: Bytes) -> Result<impl Stream<Item = Vec<u8>> + use<>> {
    let HealthCheckRequest { service } = decode(request)?;
    // The stream keeps the name after the memory of the request has stopped being counted.
    ensure!(service.len() <= 4096, "the service's name is over 4096 bytes");
    Ok(futures::stream::unfold((api, service, None), |(api, service, told)| async move {
        loop {
            let (is_last, status) = (api.draining.is_cancelled(), status(&api, &service));
            if told != Some(status) {
                return Some((
                    HealthCheckResponse { status }.encode_to_vec(),
                    (api, service, Some(status)),
                ));
            }
            if is_last {
                return None;
            }
            api.draining.run_until_cancelled(tokio::time::sleep(WATCH_INTERVAL)).await;
        }
    }))
}
