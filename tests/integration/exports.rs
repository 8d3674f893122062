//! Models that are saved in unusual ways, or that hold ops which people leave in. They come from
//! `make_exports.py`.

use std::fs;
use std::time::{SystemTime, UNIX_EPOCH};

use tensorcast::{Batching, Code, Model, Tensor};

use crate::support::*;

fn row(values: &[f32]) -> Tensor {
    Tensor::from_vec([1, values.len()], values.to_vec()).unwrap()
}

async fn predict(model: &Model, x: Tensor) -> Tensor {
    model.default_signature().unwrap().call([("x", x)]).await.unwrap()["y"].clone()
}

#[tokio::test]
async fn a_keras_model_inside_a_module_is_restored_through_the_object_graph() {
    let (runtime, folder) = (runtime().await, tempfile::tempdir().unwrap());
    let load = || runtime.load(fixture("models/leftovers")).constant_variables(false);
    let model = load().await.unwrap();
    assert_eq!(predict(&model, row(&[1.0, 2.0])).await, row(&[6.5, 9.5, 12.5]));
    let names = Vec::from_iter(model.info().variables().iter().map(|it| it.spec().name()));
    assert_eq!(names, ["sequential/dense/bias", "sequential/dense/kernel"]);

    model.variables().set(names[0], Tensor::from(vec![0f32; 3])).await.unwrap();
    model.variables().save(folder.path().join("saved")).await.unwrap();
    let model = load().checkpoint(folder.path().join("saved")).await.unwrap();
    assert_eq!(predict(&model, row(&[1.0, 2.0])).await, row(&[6.0, 9.0, 12.0]));
}

#[tokio::test]
async fn a_function_that_prints_is_still_batched_and_writes_no_file() {
    let runtime = runtime().await;
    let model = runtime.load(fixture("models/leftovers")).await.unwrap();
    let batched = model.default_signature().unwrap().batched(Batching::up_to(2)).await.unwrap();
    let call = |x: f32| batched.call([("x", row(&[x, 0.0]))]);
    let (first, second) = tokio::join!(call(1.0), call(2.0));
    assert_eq!(first.unwrap()["y"], row(&[0.5, 1.5, 2.5]));
    assert_eq!(second.unwrap()["y"], row(&[0.5, 2.5, 4.5]));
    assert!(!fs::exists("printed.txt").unwrap());
}

#[cfg(feature = "cli")]
#[test]
fn what_a_model_prints_goes_to_the_log_on_one_line() {
    let mut command = std::process::Command::new(env!("CARGO_BIN_EXE_tensorcast"));
    let folder = tempfile::tempdir().unwrap();
    let inputs = folder.path().join("x.json");
    fs::write(&inputs, "[[1, 2]]").unwrap();
    command.args(["run", "-v", "--inputs"]).args([inputs, fixture("models/leftovers")]);
    let log = String::from_utf8(command.output().unwrap().stderr).unwrap();
    let printed = Vec::from_iter(log.lines().filter(|line| line.contains("tensorcast::print")));
    assert_eq!(printed.len(), 2, "{log}");
    assert!(log.contains(r#""x is [[1 2]]""#) && log.contains(r#""rows\n[1, 2]""#), "{log}");
}

#[tokio::test]
async fn a_model_reads_its_own_assets_and_no_other_file() {
    let runtime = runtime().await;
    let model = runtime.load(fixture("models/leftovers")).await.unwrap();
    let outputs = model.signature("labels").unwrap().call::<&str>([]).await.unwrap();
    assert_eq!(outputs["text"], Tensor::scalar(b"cat\ndog".to_vec()));
    for path in ["models/leftovers/saved_model.pb", "models/leftovers/assets/../saved_model.pb"] {
        let path = Tensor::scalar(fixture(path).into_os_string().into_encoded_bytes());
        let outcome = model.signature("read").unwrap().call([("path", path)]).await;
        assert_fails(outcome, Code::PermissionDenied, &["only its own assets"]);
    }
}

#[tokio::test]
async fn a_timestamp_is_taken_during_each_call() {
    let runtime = runtime().await;
    let model = runtime.load(fixture("models/leftovers")).await.unwrap();
    let now = || SystemTime::now().duration_since(UNIX_EPOCH).unwrap().as_secs_f64();
    let before = now();
    let outputs = model.signature("now").unwrap().call::<&str>([]).await.unwrap();
    assert!((before..=now()).contains(&outputs["seconds"].as_slice().unwrap()[0]));
}

#[tokio::test]
async fn a_registered_saver_computes_its_variables_and_cannot_store_them() {
    let (runtime, folder) = (runtime().await, tempfile::tempdir().unwrap());
    let model = runtime.load(fixture("models/stacked")).constant_variables(false).await.unwrap();
    assert_eq!(predict(&model, vec![5f32, 6.0].into()).await, vec![35f32, 52.0].into());
    let outcome = model.variables().save(folder.path().join("saved")).await;
    assert_fails(outcome, Code::Unimplemented, &["computes it from its checkpoint"]);
}

#[tokio::test]
async fn a_restore_may_reshape_and_two_inputs_may_be_one_tensor() {
    let runtime = runtime().await;
    let model = runtime.load(fixture("models/reshaped")).await.unwrap();
    let (function, x) = (model.default_signature().unwrap(), row(&[1.0, 2.0]));
    for names in [&["x"][..], &["same"], &["x", "same"]] {
        let outputs = function.call(names.iter().map(|name| (name, x.clone()))).await.unwrap();
        assert_eq!(outputs["y"], row(&[6.0, 9.0, 12.0]));
    }
    let outcome = function.call([("x", x), ("same", row(&[1.0, 3.0]))]).await;
    assert_fails(outcome, Code::InvalidArgument, &["\"same\" and \"x\" are both the tensor"]);
}

#[tokio::test]
async fn a_chunked_model_is_joined_and_a_damaged_one_is_refused() {
    let (runtime, folder) = (runtime().await, tempfile::tempdir().unwrap());
    for (compression, total) in [("brotli", 9000), ("snappy", 20), ("uncompressed", 20)] {
        let model = runtime.load(fixture(&format!("models/chunked_{compression}"))).await.unwrap();
        let outputs = model.default_signature().unwrap().call([("x", vec![7, 7, 7].into())]).await;
        let outputs = outputs.unwrap();
        assert_eq!((&outputs["y"], scalar(&outputs["total"])), (&vec![7, 14, 21].into(), total));
    }

    let whole = fs::read(fixture("models/chunked_brotli/saved_model.cpb")).unwrap();
    let mut flipped = whole.clone();
    flipped[30_000] ^= 1;
    for damaged in [&flipped[..], &whole[..whole.len() - 1], &whole[..64], &whole[1..], &[]] {
        fs::write(folder.path().join("saved_model.cpb"), damaged).unwrap();
        let outcome = runtime.load(folder.path()).await;
        assert_fails(outcome, Code::DataLoss, &["saved_model.cpb", "export it again"]);
    }
}

#[tokio::test]
async fn what_would_fail_for_its_dtype_or_its_library_is_named_before_any_call() {
    let (runtime, folder) = (runtime().await, tempfile::tempdir().unwrap());
    let graph = r#"
        node { name: "x" op: "Placeholder" attr { key: "dtype" value { type: DT_COMPLEX64 } } }
        node { name: "a" op: "Tanh" input: "x" attr { key: "T" value { type: DT_COMPLEX64 } } }
        node { name: "b" op: "IO>DecodeDICOMImage" input: "a" }
        node { name: "c" op: "Mine>Own" input: "b" }"#;
    fs::write(folder.path().join("graph.pbtxt"), graph).unwrap();
    let model = runtime.load(folder.path().join("graph.pbtxt")).await.unwrap();
    let expected = [
        "IO>DecodeDICOMImage (an op of the add-on library tensorflow-io)",
        "Mine>Own (an op of an add-on library)",
        "Tanh (dtype complex64 is not supported by this op)",
    ];
    assert_eq!(model.info().signatures()[0].unsupported(), expected);
}
