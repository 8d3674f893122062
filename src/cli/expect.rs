//! `run --expect`: compares a call's outputs with those in a file.

use std::path::PathBuf;

use clap::Args;
use tensorcast::{Code, Complex, DType, Error, Outputs, Result, SignatureInfo, Tensor};

use crate::inputs::{InputFile, NamedTensors};
use crate::table::Table;

/// How many elements are listed.
const WORST: usize = 10;

#[derive(Args)]
pub struct ExpectOptions {
    /// Compare the results with those in this .npz, .npy or JSON file, and fail if they differ
    #[arg(long, value_name = "FILE", conflicts_with = "json")]
    expect: Option<PathBuf>,
    /// A float may differ by this share of the expected value, plus --atol
    #[arg(long, value_name = "X", default_value = "1e-4", requires = "expect", value_parser = tolerance)]
    rtol: f64,
    /// A float may differ by this much, plus --rtol's share
    #[arg(long, value_name = "X", default_value = "1e-5", requires = "expect", value_parser = tolerance)]
    atol: f64,
}

fn tolerance(text: &str) -> Result<f64, &'static str> {
    text.parse().ok().filter(|it: &f64| *it >= 0.0).ok_or("expected a number from 0 up")
}

/// One element that is not as expected.
struct Difference<'a> {
    output: &'a str,
    tensors: [&'a Tensor; 2],
    at: usize,
    /// The distance, or infinity where there is none to measure.
    gap: f64,
    /// The gap in units of the tolerance.
    excess: f64,
}

impl ExpectOptions {
    /// Reads the file, if there is one. That is done before the call, which may write state.
    pub fn read(&self, signature: &SignatureInfo) -> Result<Option<NamedTensors>> {
        let read = |path: &PathBuf| InputFile::read(path)?.into_outputs(signature);
        self.expect.as_ref().map(read).transpose()
    }

    /// Returns a report, and an error too if any element differs by more than it may.
    pub fn compare(
        &self,
        outputs: &Outputs,
        expected: &NamedTensors,
    ) -> Result<(String, Option<Error>)> {
        let (mut rows, mut worst, mut failed) = (Vec::new(), Vec::new(), Vec::new());
        for (name, want) in expected {
            let got = &outputs[name.as_str()];
            let kinds = [got, want].map(|it| it.dtype() == DType::String);
            if got.shape() != want.shape() || kinds[0] != kinds[1] {
                let [got, want] = [got, want].map(|it| format!("{} {:?}", it.dtype(), it.shape()));
                let verdict = format!("is {got}, not {want}");
                rows.push(vec![name.clone(), String::new(), String::new(), String::new(), verdict]);
                failed.push(name);
                continue;
            }
            let (mut wrong, mut largest) = (0, 0f64);
            self.for_each_gap(got, want, &mut |at, gap, excess| {
                (wrong, largest) = (wrong + usize::from(excess > 1.0), largest.max(gap));
                let place = worst.partition_point(|it: &Difference| it.excess >= excess);
                if excess > 1.0 && place < WORST {
                    worst.insert(
                        place,
                        Difference { output: name, tensors: [got, want], at, gap, excess },
                    );
                    worst.truncate(WORST);
                }
            })?;
            let verdict = if wrong == 0 { "matches" } else { "differs" };
            let counts = [got.len(), wrong].map(|count| count.to_string());
            rows.push(
                [&[name.clone()][..], &counts, &[distance(largest), verdict.into()]].concat(),
            );
            failed.extend((wrong > 0).then_some(name));
        }
        let title = format!(
            "Against the expected outputs, with rtol {:e} and atol {:e}",
            self.rtol, self.atol
        );
        let headings = &["output", ">elements", ">wrong", ">largest difference", ""];
        let mut report = Table { title, headings, rows }.to_text();
        let headings = &["output", "index", ">got", ">expected", ">difference"];
        let rows = worst.iter().map(Difference::row).collect::<Result<_>>()?;
        report += &Table { title: "The worst differences".to_owned(), headings, rows }.to_text();
        let cause = format!("the outputs {failed:?} are not as expected");
        let error = (!failed.is_empty()).then(|| Error::new(Code::FailedPrecondition, cause));
        Ok((report.trim_start().to_owned(), error))
    }

    /// Visits each element that is not equal, with its index, its gap and its excess. Only floats have
    /// a tolerance, and NaN equals NaN.
    fn for_each_gap(
        &self,
        got: &Tensor,
        want: &Tensor,
        visit: &mut dyn FnMut(usize, f64, f64),
    ) -> Result<()> {
        fn unequal<T: PartialEq>(a: &[T], b: &[T]) -> impl Iterator<Item = usize> {
            (0..a.len()).filter(|&at| a[at] != b[at])
        }
        if got.dtype() == DType::String {
            unequal::<Vec<u8>>(got.as_slice()?, want.as_slice()?)
                .for_each(|at| visit(at, f64::INFINITY, f64::INFINITY));
        } else if got.dtype().is_integer() && want.dtype().is_integer() {
            let (got, want) = (got.cast(DType::I64)?, want.cast(DType::I64)?);
            let (got, want) = (got.as_slice::<i64>()?, want.as_slice::<i64>()?);
            unequal(got, want)
                .for_each(|at| visit(at, got[at].abs_diff(want[at]) as f64, f64::INFINITY));
        } else {
            let (got, want) = (got.cast(DType::Complex128)?, want.cast(DType::Complex128)?);
            let (got, want) = (got.as_slice::<Complex<f64>>()?, want.as_slice::<Complex<f64>>()?);
            for at in unequal(got, want).filter(|&at| !(got[at].is_nan() && want[at].is_nan())) {
                let gap = (got[at] - want[at]).norm();
                match gap.is_finite() {
                    true => visit(at, gap, gap / (self.atol + self.rtol * want[at].norm())),
                    false => visit(at, f64::INFINITY, f64::INFINITY),
                }
            }
        }
        Ok(())
    }
}

fn distance(gap: f64) -> String {
    match gap {
        0.0 => "0".to_owned(),
        f64::INFINITY => "-".to_owned(),
        _ => format!("{gap:.1e}"),
    }
}

impl Difference<'_> {
    fn row(&self) -> Result<Vec<String>> {
        let (mut index, mut rest) = (self.tensors[0].shape().to_vec(), self.at);
        index.iter_mut().rev().for_each(|size| (*size, rest) = (rest % *size, rest / *size));
        let element = |tensor: &Tensor| -> Result<String> {
            Ok(match tensor.dtype() {
                DType::String => {
                    format!(
                        "{:?}",
                        String::from_utf8_lossy(&tensor.as_slice::<Vec<u8>>()?[self.at])
                    )
                }
                DType::F64 => tensor.as_slice::<f64>()?[self.at].to_string(),
                dtype if dtype.is_float() => {
                    tensor.cast(DType::F32)?.as_slice::<f32>()?[self.at].to_string()
                }
                dtype if dtype.is_complex() => {
                    tensor.cast(DType::Complex128)?.as_slice::<Complex<f64>>()?[self.at].to_string()
                }
                DType::U64 => tensor.as_slice::<u64>()?[self.at].to_string(),
                _ => tensor.cast(DType::I64)?.as_slice::<i64>()?[self.at].to_string(),
            })
        };
        let [got, want] = self.tensors.map(element);
        Ok(vec![self.output.to_owned(), format!("{index:?}"), got?, want?, distance(self.gap)])
    }
}
