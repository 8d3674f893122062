//! What the tests share.

use std::collections::HashMap;
use std::fs::{self, File};
use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::Duration;

use tensorcast::{Call, Code, Complex, DType, Function, Model, Result, Runtime, Tensor, npy};

pub fn in_project(path: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join(path)
}

pub fn fixture(path: &str) -> PathBuf {
    in_project("tests/fixtures").join(path)
}

pub fn arrays(path: PathBuf) -> HashMap<String, Tensor> {
    npy::read_npz(File::open(path).unwrap()).unwrap().into_iter().collect()
}

pub async fn runtime() -> Runtime {
    Runtime::builder().threads(2).start().await.unwrap()
}

/// The model of `toolbox` in `make_models.py`, on a runtime of its own.
pub async fn toolbox() -> (Runtime, Model) {
    let runtime = runtime().await;
    let model = runtime.load(fixture("models/toolbox")).await.unwrap();
    (runtime, model)
}

/// A loop that adds up the numbers below `turns`, and never ends if that is negative.
pub fn spin(function: &Function, turns: i64) -> Call {
    function.call([("turns", Tensor::scalar(turns))])
}

pub fn scalar(tensor: &Tensor) -> i64 {
    tensor.as_slice().unwrap()[0]
}

pub fn copy_folder(from: &Path, to: &Path) {
    fs::create_dir_all(to).unwrap();
    for entry in fs::read_dir(from).unwrap().map(|entry| entry.unwrap()) {
        let target = to.join(entry.file_name());
        if entry.path().is_dir() {
            copy_folder(&entry.path(), &target);
        } else {
            fs::write(target, fs::read(entry.path()).unwrap()).unwrap();
        }
    }
}

#[track_caller]
pub fn assert_fails<T>(result: Result<T>, code: Code, mentions: &[&str]) {
    let Err(error) = result else { panic!("expected {code}, but it succeeded") };
    assert_eq!(error.code(), code, "{error}");
    for text in mentions {
        assert!(error.message().contains(text), "{text:?} is missing from: {error}");
    }
}

/// Floats may differ by `atol` and a few roundings of their dtype. All else must be equal.
pub fn compare(got: &Tensor, want: &Tensor, atol: f64) -> Result<(), String> {
    let (rtol, atol) = match want.dtype() {
        DType::F64 | DType::Complex128 => (1e-12, atol * 1e-6),
        DType::F32 | DType::Complex64 => (1e-5, atol),
        DType::F16 => (4e-3, 1e-3),
        DType::BF16 => (2e-2, 1e-2),
        _ if got == want => return Ok(()),
        _ => return Err(format!("got {got:?}, want {want:?}")),
    };
    if (got.dtype(), got.shape()) != (want.dtype(), want.shape()) {
        return Err(format!("got {got:?}, want {want:?}"));
    }
    let [got, want] = [got, want].map(|tensor| tensor.cast(DType::Complex128).unwrap());
    let pairs = got.as_slice().unwrap().iter().zip(want.as_slice().unwrap());
    let close = |a: Complex<f64>, b: Complex<f64>| {
        a == b
            || (a.is_nan() && b.is_nan())
            || (b.is_finite() && (a - b).norm() <= atol + rtol * b.norm())
    };
    let wrong: Vec<_> = pairs
        .enumerate()
        .filter(|(_, (a, b))| !close(**a, **b))
        .take(5)
        .map(|(at, (a, b))| format!("{at}: got {a:e}, want {b:e}"))
        .collect();
    if wrong.is_empty() { Ok(()) } else { Err(wrong.join("; ").replace("+0e0i", "")) }
}

/// Runs one test in a process of its own, for what belongs to a whole process.
pub fn run_alone(test: &str, variable: (&str, &str)) {
    let mut command = Command::new(std::env::current_exe().unwrap());
    let output = command.args([test, "--exact", "--ignored"]).envs([variable]).output().unwrap();
    let report = String::from_utf8_lossy(&output.stdout);
    assert!(
        output.status.success() && report.contains(" 1 passed"),
        "with {variable:?}:\n{report}"
    );
}

#[cfg(target_os = "linux")]
pub fn threads_and_descriptors() -> [usize; 2] {
    ["/proc/self/task", "/proc/self/fd"].map(|folder| fs::read_dir(folder).unwrap().count())
}

/// For what is freed in the background, of which no event tells.
pub async fn until(what: &str, is_done: impl Fn() -> bool) {
    let wait = async {
        while !is_done() {
            tokio::time::sleep(Duration::from_millis(1)).await;
        }
    };
    tokio::time::timeout(Duration::from_secs(120), wait).await.expect(what);
}
