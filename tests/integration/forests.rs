//! Decision forests, against the answers of YDF's ops that `make_forests.py` recorded.

use std::fs;

use tensorcast::{Batching, Code, Tensor};

use crate::support::*;

#[tokio::test]
async fn every_kind_of_forest_gives_ydfs_predictions_and_leaves() {
    let (runtime, case) = (runtime().await, arrays(fixture("models/forests.npz")));
    let model = runtime.load(fixture("models/forests")).await.unwrap();
    assert_eq!(model.info().signatures().len(), 12);
    for info in model.info().signatures() {
        let inputs = info.inputs().iter().map(|input| (input.name(), case[input.name()].clone()));
        let outputs = model.signature(info.name()).unwrap().call(inputs).await.unwrap();
        for (output, got) in outputs.iter() {
            let name = format!("{}.{output}", info.name());
            compare(got, &case[&name], 1e-6).unwrap_or_else(|wrong| panic!("{name}: {wrong}"));
        }
    }
}

#[tokio::test]
async fn an_exported_forest_is_proved_batchable() {
    let (runtime, case) = (runtime().await, arrays(fixture("models/exported_forest.npz")));
    let model = runtime.load(fixture("models/exported_forest")).await.unwrap();
    let batched = model.default_signature().unwrap().batched(Batching::up_to(64)).await.unwrap();
    let outputs = batched.call(["a", "small"].map(|name| (name, case[name].clone()))).await;
    compare(&outputs.unwrap()["output"], &case["output"], 1e-6).unwrap();
}

#[tokio::test]
async fn features_that_do_not_suit_the_forest_are_refused() {
    let (runtime, case) = (runtime().await, arrays(fixture("models/forests.npz")));
    let model = runtime.load(fixture("models/forests")).await.unwrap();
    let function = model.signature("binary").unwrap();
    let names = ["numerical", "boolean", "categorical", "items", "set_splits", "row_splits"];
    for (changed, value, mention) in [
        ("boolean", Tensor::from_vec([1, 1], vec![0f32]).unwrap(), "have 1 rows"),
        ("items", vec![1].into(), "do not fit their values"),
        ("set_splits", vec![0i64].into(), "each row must have 1 categorical sets"),
        ("row_splits", vec![0i64; 41].into(), "each row must have 1 categorical sets"),
    ] {
        let input = |name| (name, if name == changed { value.clone() } else { case[name].clone() });
        assert_fails(function.call(names.map(input)).await, Code::InvalidArgument, &[mention]);
    }
}

#[tokio::test]
async fn a_damaged_or_missing_file_fails_the_load_by_name() {
    let (runtime, folder) = (runtime().await, tempfile::tempdir().unwrap());
    copy_folder(&fixture("models/forests"), folder.path());
    let name = "shards.nodes-00001-of-00002";
    let file = folder.path().join("assets").join(name);
    let bytes = fs::read(&file).unwrap();
    fs::write(&file, &bytes[..bytes.len() / 2]).unwrap();
    assert_fails(runtime.load(folder.path()).await, Code::DataLoss, &[name, "forest is damaged"]);
    fs::remove_file(&file).unwrap();
    assert_fails(runtime.load(folder.path()).await, Code::NotFound, &[name]);
}

#[tokio::test]
async fn a_file_prefix_cannot_lead_out_of_the_assets() {
    let (runtime, folder) = (runtime().await, tempfile::tempdir().unwrap());
    copy_folder(&fixture("models/forests"), folder.path());
    let file = folder.path().join("saved_model.pb");
    let mut bytes = fs::read(&file).unwrap();
    let at = bytes.windows(6).position(|it| it == b"votes.").unwrap();
    bytes[at..at + 3].copy_from_slice(b"../");
    fs::write(file, bytes).unwrap();
    assert_fails(runtime.load(folder.path()).await, Code::PermissionDenied, &["its own assets"]);
}
