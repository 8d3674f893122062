//! Each mistake gets one clear error.

use std::fs;
use std::path::Path;

use tensorcast::{Code, DType, Runtime, Tensor};

use crate::support::*;

const DATA: &str = "variables/variables.data-00000-of-00001";

#[tokio::test]
async fn wrong_inputs_are_refused_with_the_right_ones() {
    let (_runtime, model) = toolbox().await;
    let function = model.default_signature().unwrap();
    let (x, shift) =
        (Tensor::zeros(DType::F32, [2, 3]).unwrap(), ("shift", Tensor::scalar(0.0f32)));
    let valid = "shift: float32 [], x: float32 [?, 3]";
    let cases: [(_, &[&str]); 6] = [
        (vec![shift.clone(), ("X", x.clone())], &["serving_default", "no input \"X\"", valid]),
        (vec![shift.clone()], &["no value was given for \"x\"", valid]),
        (vec![shift.clone(), shift.clone()], &["\"shift\" is given twice"]),
        (
            vec![shift.clone(), ("x", x.cast(DType::F64).unwrap())],
            &["\"x\"", "float32, not float64"],
        ),
        (
            vec![shift.clone(), ("x", x.clone().reshape([3, 2]).unwrap())],
            &["\"x\"", "[?, 3], not [3, 2]"],
        ),
        (vec![shift, ("x", x.reshape([6]).unwrap())], &["[?, 3], not [6]"]),
    ];
    for (inputs, mentions) in cases {
        assert_fails(function.call(inputs).await, Code::InvalidArgument, mentions);
    }
}

#[tokio::test]
async fn an_unknown_signature_or_tag_lists_the_known_ones() {
    let (runtime, model) = toolbox().await;
    let (load, mentions) = (
        || runtime.load(fixture("models/toolbox")),
        ["\"predict\"", "\"add\", \"count\"", "\"spin\""],
    );
    assert_fails(model.signature("predict"), Code::NotFound, &mentions);
    assert_fails(load().signatures(["predict"]).await, Code::NotFound, &mentions);
    assert_fails(model.signature("__saved_model_init_op"), Code::NotFound, &[]);
    assert_fails(
        load().tags(["serve", "gpu"]).await,
        Code::NotFound,
        &["\"gpu,serve\"", "are \"serve\""],
    );
}

#[tokio::test]
async fn all_that_is_unsupported_is_named_at_once_and_only_where_it_is_reached() {
    let (_runtime, model) = toolbox().await;
    assert_fails(
        model.signature("unsupported"),
        Code::Unimplemented,
        &["Dawsn", "MatrixSquareRoot", "MaxPool (ksize=[1, 1, 1, 2]"],
    );
    for signature in model.info().signatures() {
        assert_eq!(
            signature.unsupported().len(),
            if signature.name() == "unsupported" { 3 } else { 0 }
        );
    }
}

#[tokio::test]
async fn a_failing_kernel_is_located_and_the_device_goes_on() {
    let (_runtime, model) = toolbox().await;
    let pick =
        |index: i32| model.signature("pick").unwrap().call([("index", Tensor::scalar(index))]);
    let mentions = [
        "\"pick\"",
        "/device:CPU:0",
        "\"lookup\" (GatherV2)",
        "float32[3], int32[]",
        "index 3 is not in [0, 3)",
    ];
    assert_fails(pick(3).await, Code::InvalidArgument, &mentions);
    let total =
        model.signature("total").unwrap().call([("size", vec![1i64 << 25, 1 << 25].into())]);
    assert_fails(total.await, Code::ResourceExhausted, &["Fill", "[33554432, 33554432]"]);
    assert_eq!(pick(2).await.unwrap()["value"], Tensor::scalar(3.0f32));
}

/// Loads a copy of a model after `damage` has been done to it.
async fn load_damaged(
    runtime: &Runtime,
    damage: impl FnOnce(&Path),
) -> tensorcast::Result<tensorcast::Model> {
    let folder = tempfile::tempdir().unwrap();
    copy_folder(&fixture("models/toolbox"), folder.path());
    damage(folder.path());
    runtime.load(folder.path()).await
}

fn edit(path: &Path, change: impl FnOnce(&mut Vec<u8>)) {
    let mut bytes = fs::read(path).unwrap();
    change(&mut bytes);
    fs::write(path, bytes).unwrap();
}

#[tokio::test]
async fn a_missing_or_truncated_file_is_named() {
    let runtime = runtime().await;
    assert_fails(runtime.load("no/such/model").await, Code::NotFound, &["no/such/model"]);
    for file in ["saved_model.pb", "variables/variables.index", DATA] {
        let missing = load_damaged(&runtime, |model| fs::remove_file(model.join(file)).unwrap());
        assert_fails(missing.await, Code::NotFound, &[file]);
        for keep in [|_| 0, |len| len / 2, |len| len - 1] as [fn(usize) -> usize; 3] {
            let truncated = load_damaged(&runtime, |model| {
                edit(&model.join(file), |bytes| bytes.truncate(keep(bytes.len())))
            });
            assert_fails(truncated.await, Code::DataLoss, &[file, "truncated"]);
        }
    }
}

#[tokio::test]
async fn a_flipped_bit_in_the_checkpoint_fails_its_checksum() {
    let runtime = runtime().await;
    for file in ["variables/variables.index", DATA] {
        let flipped =
            load_damaged(&runtime, |model| edit(&model.join(file), |bytes| bytes[5] ^= 1));
        assert_fails(flipped.await, Code::DataLoss, &[file, "checksum"]);
    }
}

#[tokio::test]
async fn a_damaged_graph_is_never_an_internal_error() {
    let (runtime, mut rng) = (runtime().await, fastrand::Rng::with_seed(2));
    let inputs =
        [("x", Tensor::zeros(DType::F32, [2, 3]).unwrap()), ("shift", Tensor::scalar(0.0f32))];
    for _ in 0..150 {
        let flip = |bytes: &mut Vec<u8>| {
            let at = rng.usize(..bytes.len());
            bytes[at] ^= 1 << rng.u8(..3);
        };
        let model = load_damaged(&runtime, |model| edit(&model.join("saved_model.pb"), flip)).await;
        let outcome = async { model?.default_signature()?.call(inputs.clone()).await }.await;
        assert!(!matches!(&outcome, Err(error) if error.code() == Code::Internal), "{outcome:?}");
    }
}

#[tokio::test]
async fn a_runtime_needs_a_device_and_a_thread() {
    assert_fails(Runtime::builder().cpus(0).start().await, Code::InvalidArgument, &["cpus"]);
    assert_fails(Runtime::builder().threads(0).start().await, Code::InvalidArgument, &["threads"]);
}

#[tokio::test]
async fn a_small_graph_that_asks_for_terabytes_loads_and_then_meets_the_limit() {
    let runtime = Runtime::builder().memory_limit(128 << 20).start().await.unwrap();
    let model = runtime.load(fixture("models/hazards.pb")).no_signatures().await.unwrap();
    for fetch in ["doubled_numbers", "doubled_text"] {
        let function = model.subgraph([""; 0], [fetch]).await.unwrap();
        assert_fails(function.call::<&str>([]).await, Code::ResourceExhausted, &["memory limit"]);
    }
    assert_fails(model.subgraph(["x"], ["scratch"]).await, Code::Unimplemented, &["made anew"]);
}

#[tokio::test]
async fn a_call_whose_result_is_fed_still_runs_for_those_that_wait_for_it() {
    let runtime = runtime().await;
    let model = runtime.load(fixture("models/hazards.pb")).no_signatures().await.unwrap();
    let feeds = ["x", "StatefulPartitionedCall_1"];
    let function = model.subgraph(feeds, ["after_call"]).await.unwrap();
    let outcome = function.call(feeds.map(|name| (name, Tensor::scalar(-1.0f32)))).await;
    assert_fails(outcome, Code::InvalidArgument, &["not positive"]);
}
