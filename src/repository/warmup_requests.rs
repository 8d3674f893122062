//! `tf_serving_warmup_requests`: a TFRecord file of logged requests, to run before a version serves.

use std::io::ErrorKind;
use std::path::Path;
use std::time::{Duration, Instant};

use bytes::Bytes;
use prost::Message;

use super::ServedModel;
use super::inference::{self, Prediction};
use crate::error::{Error, Result, bail, ensure, error};
use crate::proto::serving::{ExamplesRequest, PredictionLog, RequestLog};
use crate::saved_model::matches_stored;

/// TensorFlow Serving's limit.
const MAX_RECORDS: usize = 1000;
/// A request that never ended would keep every later version from loading.
const TIME_LIMIT: Duration = Duration::from_secs(300);

/// Returns no requests if there is no such file.
pub fn read(file: &Path) -> Result<Vec<PredictionLog>> {
    let bytes = match std::fs::read(file) {
        Err(cause) if matches!(cause.kind(), ErrorKind::NotFound | ErrorKind::NotADirectory) => {
            Vec::new()
        }
        bytes => bytes.map_err(Error::from_io)?,
    };
    let (mut rest, mut logs) = (Bytes::from(bytes), Vec::new());
    while !rest.is_empty() {
        ensure!(logs.len() < MAX_RECORDS, "there are over {MAX_RECORDS} warm-up requests");
        let record = next_record(&mut rest).ok_or_else(|| {
            error!(
                DataLoss,
                "record {} is truncated or damaged, or the file is compressed",
                logs.len()
            )
        })?;
        logs.push(decode(record).map_err(|it| it.within(format_args!("record {}", logs.len())))?);
    }
    Ok(logs)
}

/// A record is its length and then its data, each followed by a checksum.
fn next_record(rest: &mut Bytes) -> Option<Bytes> {
    let mut checked = |len: usize| {
        let (data, after) = rest.split_at_checked(len)?;
        let is_intact =
            matches_stored(crc32c::crc32c(data), u32::from_le_bytes(*after.first_chunk()?));
        is_intact.then(|| rest.split_to(len + 4).split_to(len))
    };
    let len = u64::from_le_bytes(checked(8)?[..].try_into().ok()?);
    checked(len.try_into().ok()?)
}

fn decode<M: Message + Default>(bytes: Bytes) -> Result<M> {
    M::decode(bytes).map_err(|cause| error!(InvalidArgument, "it is not a PredictionLog: {cause}"))
}

pub async fn replay(
    model: &ServedModel,
    logs: &[PredictionLog],
    now: &(dyn Fn() -> Instant + Sync),
) -> Result<()> {
    for (index, log) in logs.iter().enumerate() {
        let outcome = run(model, log, Some(now() + TIME_LIMIT)).await;
        outcome.map_err(|error| error.within(format_args!("record {index}")))?;
    }
    Ok(())
}

async fn run(model: &ServedModel, log: &PredictionLog, deadline: Option<Instant>) -> Result<()> {
    let examples = |log: &RequestLog| {
        let ExamplesRequest { model_spec, input } = decode(log.request.clone())?;
        let function = inference::function(model, &model_spec.unwrap_or_default().signature_name)?;
        Ok::<_, Error>((function, inference::examples(input)?))
    };
    if let Some(log) = &log.predict_log {
        Prediction::new(model, decode(log.request.clone())?)?.run(deadline).await.map(drop)
    } else if let Some(log) = &log.classify_log {
        let (function, examples) = examples(log)?;
        inference::classify(&function, examples, deadline).await.map(drop)
    } else if let Some(log) = &log.regress_log {
        let (function, examples) = examples(log)?;
        inference::regress(&function, examples, deadline).await.map(drop)
    } else if let Some(log) = &log.multi_inference_log {
        inference::run_tasks(model, decode(log.request.clone())?, deadline).await.map(drop)
    } else {
        bail!(Unimplemented, "only predict, classify, regress and multi-inference logs can be run")
    }
}
