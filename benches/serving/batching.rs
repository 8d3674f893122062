//! What batching gains for 64 callers of one row each.

use std::fs::File;
use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::time::Duration;

use tensorcast::bench::Benchmark;
use tensorcast::{Batching, Code, DType, Error, Function, Runtime, Tensor, npy};

use super::{Result, mlp, show};

const CALLERS: usize = 64;

async fn compare<F: Future<Output = tensorcast::Result<()>> + Send + 'static>(
    plain: Function,
    call: impl Fn(&Function) -> F + Clone + Send + Sync + 'static,
) -> Result {
    let (batched, mut rates) = (plain.batched(Batching::up_to(CALLERS)).await?, Vec::new());
    for (name, function) in [("unbatched", plain), ("batched", batched)] {
        let (benchmark, call) = (Benchmark::lasting(Duration::from_secs(3)), call.clone());
        let report = benchmark.closed_loop(CALLERS, move || call(&function)).await?;
        show(name, &report)?;
        rates.push(report.calls_per_second());
    }
    println!("batching gives {:.1} times the throughput", rates[1] / rates[0]);
    Ok(())
}

pub async fn of_mlp() -> Result {
    let runtime = Runtime::builder().start().await?;
    compare(mlp::load(&runtime, 1).await?.default_signature()?, mlp::checked_call).await
}

type Row = Vec<(String, Tensor)>;

fn rows_of(file: &Path) -> Result<Vec<Row>> {
    let mut rows = Vec::<Row>::new();
    for (name, whole) in npy::read_npz(File::open(file)?)? {
        let (&count, row) = whole.shape().split_first().ok_or("a scalar has no rows")?;
        rows.resize(count, Row::new());
        let wide = whole.cast(DType::F64)?;
        for (own, values) in
            rows.iter_mut().zip(wide.as_slice::<f64>()?.chunks(whole.len() / count))
        {
            let part = Tensor::from_vec([&[1], row].concat(), values.to_vec())?;
            own.push((name.clone(), part.cast(whole.dtype())?));
        }
    }
    Ok(rows)
}

/// Each call takes the next row of the case's inputs, and must get that row of TensorFlow's results.
pub async fn of_case(case: &Path) -> Result {
    let runtime = Runtime::builder().start().await?;
    let function = runtime.load(case.join("model")).await?.default_signature()?;
    let (inputs, expected) =
        (rows_of(&case.join("inputs.npz"))?, rows_of(&case.join("expected.npz"))?);
    let shared = Arc::new((inputs, expected, AtomicUsize::new(0)));
    let call = move |function: &Function| {
        let (row, shared) = (shared.2.fetch_add(1, Relaxed) % shared.0.len(), shared.clone());
        let call = function.call(shared.0[row].iter().map(|(name, it)| (name, it.clone())));
        async move {
            let outputs = call.await?;
            for (name, want) in &shared.1[row] {
                let [got, want] = [outputs[name].cast(DType::F32)?, want.cast(DType::F32)?];
                let mut pairs = got.as_slice::<f32>()?.iter().zip(want.as_slice::<f32>()?);
                let is_close =
                    |(got, want): (&f32, &f32)| (got - want).abs() <= 1e-4 * (1.0 + want.abs());
                if got.shape() != want.shape() || !pairs.all(is_close) {
                    return Err(Error::new(
                        Code::Internal,
                        format!("row {row} of {name} is wrong"),
                    ));
                }
            }
            Ok(())
        }
    };
    compare(function, call).await
}
