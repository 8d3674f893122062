//! Fifty versions are copied in slowly under load, with the server's default settings.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use tensorcast::Tensor;
use tensorcast::bench::Benchmark;

use super::client::{Process, predict_request};
use super::{Result, ensure, ensure_no_failure, shop};

const VERSIONS: u64 = 50;
const BROKEN: u64 = 23;
/// The longest pause after each half of a file.
const PAUSE_MS: u64 = 600;

pub async fn run() -> Result {
    let (base, mut random) = (tempfile::tempdir()?, fastrand::Rng::with_seed(0));
    shop::pieces(base.path(), 0, false, &mut random)
        .iter()
        .for_each(|(path, it)| shop::append(path, it));
    let (_server, rest, grpc) =
        Process::serve(&[&format!("--model_base_path={}", base.path().display())]).await;

    let pieces = (1..=VERSIONS)
        .flat_map(|version| shop::pieces(base.path(), version, version == BROKEN, &mut random));
    let pieces = Vec::from_iter(pieces);
    let pauses =
        Vec::from_iter(pieces.iter().map(|_| Duration::from_millis(random.u64(..PAUSE_MS))));
    let length = pauses.iter().sum::<Duration>() + Duration::from_secs(15);
    let copy = async {
        for ((path, bytes), pause) in pieces.iter().zip(pauses) {
            shop::append(path, bytes);
            tokio::time::sleep(pause).await;
        }
    };

    let answers = Arc::new(Mutex::new(BTreeMap::<i64, u64>::new()));
    let counts = answers.clone();
    let call = move || {
        let (rest, grpc, counts) = (rest.clone(), grpc.clone(), counts.clone());
        async move {
            let (version, id) = if fastrand::bool() {
                let good = Tensor::from_strings([1], [shop::LAST_GOOD])?;
                let (version, outputs) =
                    grpc.predict(&predict_request("default", "", &[("good", good)])).await?;
                (Some(version), Some(outputs["id"].as_slice::<i64>()?[0]))
            } else {
                let reply = rest
                    .send("/v1/models/default:predict", format!("[{:?}]", shop::LAST_GOOD))
                    .await?;
                ensure(reply.status() == 200, &reply)?;
                let body: serde_json::Value =
                    serde_json::from_str(reply.body()).unwrap_or_default();
                let version = reply.headers()["tensorcast-model-version"].to_str().ok();
                (version.and_then(|it| it.parse().ok()), body["outputs"]["id"][0].as_i64())
            };
            *counts.lock().expect("no panic").entry(version.unwrap_or(-1)).or_default() += 1;
            ensure(id == version && version != Some(BROKEN as i64), (version, id))
        }
    };
    let benchmark = Benchmark::lasting(length).warm_up(Duration::ZERO);
    let ((), report) = tokio::join!(copy, benchmark.open_loop(1000.0, call));
    let (report, answers) = (ensure_no_failure(report?)?, answers.lock().expect("no panic"));
    let [p50, p99] = [0.5, 0.99].map(|quantile| report.latency(quantile));
    println!(
        "{} requests in {length:.0?}, none failed or wrong, answered by {} versions, p50 {p50:.2?}, p99 {p99:.2?}",
        report.calls(),
        answers.len()
    );
    Ok(ensure(answers.contains_key(&(VERSIONS as i64)), &answers)?)
}
