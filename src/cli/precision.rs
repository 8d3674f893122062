//! `tensorcast precision`: what a reduced precision costs and gains on the user's own inputs.

use std::time::{Duration, Instant};

use clap::Args;
use serde_json::{Value, json};
use tensorcast::{DType, Outputs, Precision, Result, Runtime, Tensor};

use crate::choice::FunctionOptions;
use crate::options::RuntimeOptions;
use crate::table::{self, Table};

/// How often and for how long each precision is timed, after its first call.
const ROUNDS: usize = 4;
const ROUND: Duration = Duration::from_millis(100);

#[derive(Args)]
#[command(mut_arg("precision", |it| it.help("Compare only this format with f32 [default: both bf16 and int8]").hide_default_value(true)))]
pub struct PrecisionCommand {
    #[command(flatten)]
    function: FunctionOptions,
    /// Print JSON
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    runtime: RuntimeOptions,
}

/// A model's first outputs at one precision, the median time of its best round, and the memory that it holds.
struct Trial {
    precision: Precision,
    outputs: Outputs,
    time: Duration,
    bytes: u64,
}

/// How an output differs from that of `float32`. A figure is `None` where it has no meaning.
#[derive(Default)]
struct Difference {
    /// The Euclidean distance, over the length of the `float32` output.
    relative: Option<f64>,
    largest: Option<f64>,
    /// The share of rows with the same largest element, or of elements that are equal if not floats.
    agreement: Option<f64>,
}

impl Difference {
    fn between(exact: &Tensor, other: &Tensor) -> Result<Self> {
        if exact.shape() != other.shape() || exact.is_empty() {
            let agreement = Some(f64::from(exact.shape() == other.shape()));
            return Ok(Self { agreement, ..Self::default() });
        }
        if exact.dtype() == DType::String {
            let agreement = equal_share(exact.as_slice::<Vec<u8>>()?, other.as_slice()?);
            return Ok(Self { agreement, ..Self::default() });
        }
        let (Ok(a), Ok(b)) = (exact.cast(DType::F64), other.cast(DType::F64)) else {
            return Ok(Self::default());
        };
        let (a, b) = (a.as_slice::<f64>()?, b.as_slice::<f64>()?);
        if exact.dtype().is_integer() || exact.dtype() == DType::Bool {
            return Ok(Self { agreement: equal_share(a, b), ..Self::default() });
        }
        // Masked scores are often infinite in both.
        let is_same = |a: f64, b: f64| a == b || (a.is_nan() && b.is_nan());
        let gaps = a.iter().zip(b).map(|(&a, &b)| if is_same(a, b) { 0.0 } else { (a - b).abs() });
        let length = a.iter().filter(|x| x.is_finite()).map(|x| x * x).sum::<f64>().sqrt();
        let distance = gaps.clone().map(|gap| gap * gap).sum::<f64>().sqrt();
        let best = |values: &[f64], width: usize| {
            let place = |row: &[f64]| (0..width).max_by(|&i, &j| row[i].total_cmp(&row[j]));
            Vec::from_iter(values.chunks(width).map(place))
        };
        let width = exact.shape().last().filter(|&&width| width > 1);
        Ok(Self {
            relative: Some(if distance == 0.0 { 0.0 } else { distance / length }),
            largest: gaps.max_by(f64::total_cmp),
            agreement: width.and_then(|&width| equal_share(&best(a, width), &best(b, width))),
        })
    }
}

fn equal_share<T: PartialEq>(a: &[T], b: &[T]) -> Option<f64> {
    Some(a.iter().zip(b).filter(|(a, b)| a == b).count() as f64 / a.len() as f64)
}

impl PrecisionCommand {
    pub async fn execute(self) -> Result<String> {
        let file = self.function.read_inputs()?;
        let reduced = match self.function.model.precision {
            Precision::Float32 => vec![Precision::Bfloat16, Precision::Int8],
            chosen => vec![chosen],
        };
        let (mut trials, mut calls) = (Vec::new(), Vec::new());
        for precision in [Precision::Float32].into_iter().chain(reduced) {
            // In one runtime, the models would share the weights that they leave alone.
            let (runtime, inputs) = (self.runtime.start().await?, file.parse()?);
            let load = self.function.load(&runtime, &inputs)?.precision(precision);
            let model = load.await.map_err(|error| inputs.blame(error))?;
            let chosen = self.function.choose(&model, &inputs).await?;
            let (tensors, function) = (chosen.tensors(&model, &inputs)?, chosen.function(&model)?);
            let (bytes, call) = (memory_used(&runtime), move || function.call(tensors.clone()));
            trials.push(Trial { precision, outputs: call().await?, time: Duration::MAX, bytes });
            calls.push((call, runtime));
        }
        // The precisions take turns, so that other work on the machine does not slow one alone.
        for _ in 0..ROUNDS {
            for (trial, (call, _)) in trials.iter_mut().zip(&calls) {
                let (mut times, end) = (Vec::new(), Instant::now() + ROUND);
                while times.is_empty() || Instant::now() < end {
                    let start = Instant::now();
                    call().await?;
                    times.push(start.elapsed());
                }
                times.sort();
                trial.time = trial.time.min(times[times.len() / 2]);
            }
        }
        if self.json { as_json(&trials).map(|it| format!("{it:#}\n")) } else { as_text(&trials) }
    }
}

fn memory_used(runtime: &Runtime) -> u64 {
    runtime.devices().list().iter().map(|device| device.memory().used()).sum()
}

fn differences<'a>(exact: &'a Trial, trial: &Trial) -> Result<Vec<(&'a str, Difference)>> {
    let pairs = exact.outputs.iter().zip(trial.outputs.iter());
    pairs.map(|((name, a), (_, b))| Ok((name, Difference::between(a, b)?))).collect()
}

fn as_text(trials: &[Trial]) -> Result<String> {
    let (exact, mut rows) = (&trials[0], Vec::new());
    for trial in &trials[1..] {
        for (name, Difference { relative, largest, agreement }) in differences(exact, trial)? {
            let [relative, largest] =
                [relative, largest].map(|it| it.map(|it| format!("{it:.1e}")));
            let figures =
                [relative, largest, agreement.map(|share| format!("{:.1}%", 100.0 * share))];
            let names = [trial.precision.to_string(), name.to_owned()];
            rows.push(names.into_iter().chain(figures.map(Option::unwrap_or_default)).collect());
        }
    }
    let headings =
        &["precision", "output", ">relative error", ">largest difference", ">same answer"];
    let errors = Table { title: "Against f32".to_owned(), headings, rows };
    let row = |trial: &Trial| {
        let speed_up = format!("{:.2}x", exact.time.div_duration_f64(trial.time));
        vec![
            trial.precision.to_string(),
            table::time(trial.time),
            speed_up,
            table::bytes(trial.bytes as f64),
        ]
    };
    let headings = &["precision", ">time", ">speed-up", ">weights"];
    let costs =
        Table { title: "One call".to_owned(), headings, rows: trials.iter().map(row).collect() };
    Ok(format!("{}{}", errors.to_text(), costs.to_text()).trim_start().to_owned())
}

fn as_json(trials: &[Trial]) -> Result<Value> {
    let entry = |trial: &Trial| {
        let output = |(name, Difference { relative, largest, agreement })| {
            (
                name,
                json!({ "relative_error": relative, "largest_difference": largest, "same_answer": agreement }),
            )
        };
        let outputs = Value::from_iter(differences(&trials[0], trial)?.into_iter().map(output));
        let figures = json!({ "p50_us": table::microseconds(trial.time), "weight_bytes": trial.bytes, "outputs": outputs });
        Ok((trial.precision.to_string(), figures))
    };
    trials.iter().map(entry).collect()
}
