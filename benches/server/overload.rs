//! Three times the server's capacity, half by each protocol, while its memory is watched.

use std::time::Duration;

use tensorcast::bench::Benchmark;
use tensorcast::{Code, Error, Tensor};

use super::client::{Grpc, Process, Rest, predict_request};
use super::{Result, ensure, ensure_no_failure};

/// Returns its input, by way of a matrix product that takes a few milliseconds.
const GRAPH: &str = r#"
    node { name: "x" op: "Placeholder" attr { key: "dtype" value { type: DT_FLOAT } } }
    node { name: "shape" op: "Const" attr { key: "value" value { tensor {
        dtype: DT_INT32 tensor_shape { dim { size: 2 } } int_val: [64, 1024] } } } }
    node { name: "w" op: "Const" attr { key: "value" value { tensor {
        dtype: DT_FLOAT tensor_shape { dim { size: 1024 } dim { size: 1024 } } float_val: 0.0009765625 } } } }
    node { name: "axes" op: "Const" attr { key: "value" value { tensor {
        dtype: DT_INT32 tensor_shape { dim { size: 2 } } int_val: [0, 1] } } } }
    node { name: "rows" op: "BroadcastTo" input: ["x", "shape"] }
    node { name: "product" op: "MatMul" input: ["rows", "w"] }
    node { name: "y" op: "Max" input: ["product", "axes"] }"#;

async fn call(rest: Rest, grpc: Grpc) -> tensorcast::Result<()> {
    let x = f32::from(fastrand::u8(..));
    if fastrand::bool() {
        let (_, outputs) =
            grpc.predict(&predict_request("m", "", &[("x", Tensor::scalar(x))])).await?;
        return ensure(outputs["y:0"] == Tensor::scalar(x), outputs);
    }
    let reply = rest.send("/v1/models/m:predict", format!(r#"{{"inputs": {x}}}"#)).await?;
    if reply.status() == 429 {
        return Err(Error::new(Code::ResourceExhausted, "shed"));
    }
    ensure(*reply.body() == format!(r#"{{"outputs":{x:?}}}"#), reply)
}

fn resident_mib(server: &Process) -> Option<f64> {
    let status = std::fs::read_to_string(format!("/proc/{}/status", server.child.id())).ok()?;
    let line = status.lines().find_map(|line| line.strip_prefix("VmRSS:"))?;
    Some(line.split_whitespace().next()?.parse::<f64>().ok()? / 1024.0)
}

pub async fn run(seconds: u64) -> Result {
    let file = tempfile::Builder::new().suffix(".pbtxt").tempfile()?.into_temp_path();
    std::fs::write(&file, GRAPH)?;
    let (server, rest, grpc) =
        Process::serve(&[&file.to_string_lossy(), "--model_name=m", "--threads=1"]).await;
    let call = move || call(rest.clone(), grpc.clone());
    let capacity = Benchmark::lasting(Duration::from_secs(5)).closed_loop(8, call.clone()).await?;
    let capacity = ensure_no_failure(capacity)?.calls_per_second();
    println!("capacity {capacity:.0} requests/s");

    let length = Duration::from_secs(seconds);
    let watch = async {
        let mut samples = Vec::new();
        for _ in 0..20 {
            tokio::time::sleep(length / 20).await;
            samples.extend(resident_mib(&server));
        }
        samples
    };
    let benchmark = Benchmark::lasting(length).warm_up(Duration::ZERO);
    let (samples, report) = tokio::join!(watch, benchmark.open_loop(3.0 * capacity, call));
    let report = report?;
    println!(
        "{} requests, {} shed, {:.0} answered a second",
        report.calls(),
        report.errors(),
        report.calls_per_second()
    );
    println!("resident MiB: {samples:.1?}");
    let other = report.failures().find(|(error, _)| error.code() != Code::ResourceExhausted);
    other.map_or(Ok(()), |(error, _)| Err(error.clone().into()))
}
