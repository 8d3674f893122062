//! Loading and running models that TensorFlow saved.

use std::fs;

use tensorcast::{Code, DType, Model, Tensor};

use crate::support::*;

#[tokio::test]
async fn the_digit_classifier_agrees_with_tensorflow() {
    let (runtime, held_out) = (runtime().await, arrays(in_project("examples/digits/held_out.npz")));
    let model = runtime.load(in_project("examples/digits/model")).await.unwrap();
    let outputs = model
        .default_signature()
        .unwrap()
        .call([("pixels", held_out["pixels"].clone())])
        .await
        .unwrap();
    assert_eq!(outputs["digit"], held_out["digit"]);
    compare(&outputs["confidence"], &held_out["confidence"], 1e-6).unwrap();
}

#[tokio::test]
async fn both_signatures_of_a_keras_export_agree_with_tensorflow() {
    let (runtime, case) = (runtime().await, arrays(fixture("models/layers.npz")));
    let model = runtime.load(fixture("models/layers")).await.unwrap();
    for name in ["serve", "serving_default"] {
        let outputs =
            model.signature(name).unwrap().call([("image", case["image"].clone())]).await.unwrap();
        compare(&outputs["scores"], &case["scores"], 1e-6).unwrap();
    }
}

#[tokio::test]
async fn sliced_and_sharded_variables_of_every_dtype_are_restored() {
    let runtime = runtime().await;
    let model = runtime.load(fixture("models/sharded")).await.unwrap();
    let outputs = model.default_signature().unwrap().call::<&str>([]).await.unwrap();
    assert_eq!(outputs.iter().len(), 14);
    for (name, value) in outputs.iter() {
        let expected = match value.dtype() {
            DType::String => Tensor::from_strings([3], [&b""[..], b"\xff\0", &[b'x'; 200]]),
            dtype => Tensor::from_vec([12, 10], (0..120).collect()).unwrap().cast(dtype),
        };
        assert_eq!((name, value), (&*value.dtype().to_string(), &expected.unwrap()));
    }
}

async fn count(model: &Model) -> i64 {
    scalar(&model.signature("count").unwrap().call::<&str>([]).await.unwrap()["count"])
}

#[tokio::test]
async fn written_variables_are_shared_by_signatures_but_not_by_models() {
    let (runtime, model) = toolbox().await;
    let other = runtime.load(fixture("models/toolbox")).await.unwrap();
    let outputs =
        model.signature("add").unwrap().call([("amount", Tensor::scalar(5i64))]).await.unwrap();
    assert_eq!((scalar(&outputs["before"]), scalar(&outputs["after"])), (10, 15));
    // Long enough to move to a compute thread midway, which must not repeat a write.
    spin(&model.signature("count_up").unwrap(), 2000).await.unwrap();
    assert_eq!((count(&model).await, count(&other).await), (1015, 10));

    let outputs =
        model.signature("set_row").unwrap().call([("row", vec![7, 8].into())]).await.unwrap();
    assert_eq!(
        (&outputs["last"], &outputs["ready"]),
        (&vec![14, 16].into(), &Tensor::scalar(true))
    );
    let roles: Vec<_> =
        model.info().variables().iter().map(|v| (v.spec().name(), v.is_written())).collect();
    assert_eq!(roles, [("count", true), ("scale", false), ("table", true)]);
}

#[tokio::test]
async fn a_variable_that_only_another_signature_writes_is_still_not_a_constant() {
    let runtime = runtime().await;
    let model = runtime.load(fixture("models/toolbox")).signatures(["count"]).await.unwrap();
    assert_eq!(count(&model).await, 10);
    assert!(model.info().variables()[0].is_written());
    assert_fails(model.signature("add"), Code::FailedPrecondition, &["left out"]);
}

#[tokio::test]
async fn a_frozen_graph_runs_whole_or_between_any_tensors() {
    let runtime = runtime().await;
    let model = runtime.load(fixture("models/frozen.pb")).await.unwrap();
    let row = |a: f32, b: f32| Tensor::from_vec([1, 2], vec![a, b]).unwrap();
    let whole = model.default_signature().unwrap().call([("x", row(3.0, 1.0))]).await.unwrap();
    assert_eq!(whole["y:0"], row(15.0, 10.0));

    let middle = model
        .subgraph(["x:0"], ["hidden:0", "x:0"])
        .await
        .unwrap()
        .call([("x:0", row(3.0, 1.0))])
        .await
        .unwrap();
    assert_eq!((&middle["hidden:0"], &middle["x:0"]), (&row(5.0, 0.0), &row(3.0, 1.0)));
    let below = model
        .subgraph(["hidden"], ["y"])
        .await
        .unwrap()
        .call([("hidden", row(-1.0, 2.0))])
        .await
        .unwrap();
    assert_eq!(below["y"], row(9.0, 12.0));

    assert_fails(model.subgraph([""; 0], ["y"]).await, Code::InvalidArgument, &["x:0", "feed"]);
    assert_fails(
        model.subgraph(["x"], ["hiden"]).await,
        Code::NotFound,
        &["\"hiden\"", "are \"hidden\""],
    );
    assert_fails(model.subgraph(["x"], ["hidden:1"]).await, Code::InvalidArgument, &["hidden:1"]);
}

#[tokio::test]
async fn a_model_is_found_by_its_file_or_among_numbered_versions() {
    let (runtime, folder) = (runtime().await, tempfile::tempdir().unwrap());
    copy_folder(&fixture("models/sharded"), &folder.path().join("9"));
    copy_folder(&fixture("models/toolbox"), &folder.path().join("10"));
    for path in [
        folder.path().to_owned(),
        folder.path().join("10/"),
        folder.path().join("10/saved_model.pb"),
    ] {
        assert_eq!(count(&runtime.load(path).await.unwrap()).await, 10);
    }
}

#[tokio::test]
async fn weights_stay_obtainable_after_the_folder_is_gone() {
    let (runtime, folder) = (runtime().await, tempfile::tempdir().unwrap());
    copy_folder(&fixture("models/toolbox"), folder.path());
    let model = runtime.load(folder.path()).no_signatures().await.unwrap();
    fs::remove_dir_all(folder.path()).unwrap();
    let read = "scale/Read/ReadVariableOp";
    let outputs = model.subgraph([""; 0], [read]).await.unwrap().call::<&str>([]).await.unwrap();
    assert_eq!(outputs[read], vec![1.0f32, 2.0, 3.0].into());
}

#[tokio::test]
async fn a_model_in_text_form_runs() {
    let runtime = runtime().await;
    let function = runtime.load(fixture("models/text")).await.unwrap().default_signature().unwrap();
    let outputs = function.call([("x", vec![2.0f32, -4.0].into())]).await.unwrap();
    assert_eq!(outputs["y"], vec![6.0f32, -3.0].into());
    assert_eq!(outputs["packed"], vec![f32::NEG_INFINITY, 0.1, 2e-30].into());
    assert_eq!(outputs["text"], Tensor::scalar(b"\"\\\xff\0\n".to_vec()));
    for dtype in [DType::F16, DType::F64, DType::I8, DType::I64, DType::U32, DType::U64] {
        assert_eq!(outputs[&dtype.to_string()], Tensor::scalar(100).cast(dtype).unwrap());
    }
}

#[tokio::test]
async fn an_input_with_a_default_may_be_left_out() {
    let (runtime, folder) = (runtime().await, tempfile::tempdir().unwrap());
    copy_folder(&fixture("models/text"), folder.path());
    let file = folder.path().join("saved_model.pbtxt");
    let default = "defaults { key: 'x' value {
        dtype: DT_FLOAT tensor_shape { dim { size: 1 } } float_val: 5 } }";
    let before = "method_name: \"tensorflow/serving/predict\"";
    let text = fs::read_to_string(&file).unwrap().replace(before, &format!("{default} {before}"));
    fs::write(file, text).unwrap();
    let function = runtime.load(folder.path()).await.unwrap().default_signature().unwrap();
    assert_eq!(function.call::<&str>([]).await.unwrap()["y"], vec![15.0f32].into());
    let given = function.call([("x", vec![1.0f32].into())]).await.unwrap();
    assert_eq!(given["y"], vec![3.0f32].into());
}
