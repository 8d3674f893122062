//! Requests of 4 to 64 tokens from 64 callers: one by one, batched, and batched with padding.

use std::sync::Arc;
use std::time::Duration;

use tensorcast::bench::Benchmark;
use tensorcast::{Runtime, Tensor};

use super::client::{Process, predict_request};
use super::{Result, ensure, ensure_no_failure};

const CALLERS: usize = 64;

/// Each request, with the scores that it gets by itself in this process.
async fn cases(model: &str) -> Result<Vec<(Vec<u8>, Tensor)>> {
    let runtime = Runtime::builder().start().await?;
    let function = runtime.load(model).await?.default_signature()?;
    let (mut cases, mut random) = (Vec::new(), fastrand::Rng::with_seed(0));
    for length in (4..=64).cycle().take(61 * 4) {
        let inputs = [(
            "ids",
            Tensor::from_vec([1, length], (0..length).map(|_| random.i32(1..1000)).collect())?,
        )];
        cases.push((predict_request("m", "", &inputs), function.call(inputs).await?[0].clone()));
    }
    Ok(cases)
}

pub async fn run(model: &str) -> Result {
    let (cases, mut unbatched) = (Arc::new(cases(model).await?), None);
    for flags in [&[][..], &["--enable_batching"], &["--enable_batching", "--pad=ids=0"]] {
        let (_server, _, grpc) =
            Process::serve(&[&[model, "--model_name=m"], flags].concat()).await;
        let cases = cases.clone();
        let call = move || {
            let (grpc, cases) = (grpc.clone(), cases.clone());
            async move {
                let (request, expected) = &cases[fastrand::usize(..cases.len())];
                let (_, outputs) = grpc.predict(request).await?;
                let (got, expected) =
                    (outputs["scores"].as_slice::<f32>()?, expected.as_slice::<f32>()?);
                ensure(
                    got.len() == expected.len()
                        && got.iter().zip(expected).all(|(a, b)| (a - b).abs() < 1e-4),
                    got,
                )
            }
        };
        let benchmark = Benchmark::lasting(Duration::from_secs(6)).warm_up(Duration::from_secs(3));
        let report = ensure_no_failure(benchmark.closed_loop(CALLERS, call).await?)?;
        let (rate, p50, p99) =
            (report.calls_per_second(), report.latency(0.5), report.latency(0.99));
        let gain = rate / *unbatched.get_or_insert(rate);
        println!(
            "{flags:?}: {rate:.0} requests/s, {gain:.2} times unbatched, p50 {p50:.1?}, p99 {p99:.1?}"
        );
    }
    Ok(())
}
