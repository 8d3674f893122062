//! Tables, TF1 models and checkpoints, on the models of `make_stateful.py`.

use std::fs;
use std::path::Path;

use tensorcast::{Code, Function, Model, Runtime, Tensor};

use crate::support::{arrays, assert_fails, compare, copy_folder, fixture, runtime, scalar};

fn strings(words: &[&str]) -> Tensor {
    Tensor::from_strings([words.len()], words).unwrap()
}

pub async fn look_up(model: &Model, words: &[&str]) -> tensorcast::Outputs {
    model.default_signature().unwrap().call([("words", strings(words))]).await.unwrap()
}

pub async fn train(step: &Function, steps: usize) -> Tensor {
    let (data, mut losses) = (arrays(fixture("models/learner.npz")), Vec::<f32>::new());
    for _ in 0..steps {
        let label = Tensor::scalar(b"new".to_vec());
        let inputs = [("x", data["x"].clone()), ("y", data["y"].clone()), ("label", label)];
        losses.extend(step.call(inputs).await.unwrap()["loss"].as_slice::<f32>().unwrap());
    }
    losses.into()
}

pub async fn seen(model: &Model) -> Vec<i64> {
    let call = model.signature("seen").unwrap().call([("labels", strings(&["old", "new"]))]);
    call.await.unwrap()["counts"].as_slice().unwrap().to_vec()
}

fn files(folder: &Path) -> Vec<String> {
    let names =
        fs::read_dir(folder).unwrap().map(|file| file.unwrap().file_name().into_string().unwrap());
    let mut names = Vec::from_iter(names);
    names.sort();
    names
}

#[tokio::test]
async fn a_tf1_model_has_its_variables_and_the_tables_of_its_assets() {
    let runtime = runtime().await;
    let model = runtime.load(fixture("models/classic")).await.unwrap();
    let found = look_up(&model, &["three", "what", "one", "two words"]).await;
    assert_eq!(found["ids"], Tensor::from(vec![4i64, 0, 2, 3]));
    assert_eq!(found["prices"], Tensor::from(vec![-20f32, -1.0, 0.5, -1.0]));
    assert_eq!(found["rows"].as_slice::<f32>().unwrap(), [8.0, 9.0, 0.0, 1.0, 4.0, 5.0, 6.0, 7.0]);
}

#[tokio::test]
async fn tables_that_never_change_survive_a_crash_without_their_files() {
    let (runtime, folder) = (runtime().await, tempfile::tempdir().unwrap());
    copy_folder(&fixture("models/classic"), folder.path());
    let model = runtime.load(folder.path()).await.unwrap();
    fs::remove_dir_all(folder.path().join("assets")).unwrap();
    runtime.devices().crash("CPU:0", "test").unwrap();
    assert_eq!(look_up(&model, &["one"]).await["ids"], Tensor::from(vec![2i64]));
}

#[tokio::test]
async fn a_bad_asset_is_refused_by_file_and_line() {
    let (runtime, folder) = (runtime().await, tempfile::tempdir().unwrap());
    copy_folder(&fixture("models/classic"), folder.path());
    let prices = folder.path().join("assets/prices.csv");
    for (text, code, mention) in [
        ("1,x,one\ncheap,y,two\n", Code::InvalidArgument, "line 2: \"cheap\" is not"),
        ("1,x,one\n2\n", Code::InvalidArgument, "line 2: it has no column 2"),
        ("1,x,one\n\n", Code::InvalidArgument, "line 2: it is empty"),
        ("1,x,one\n2,y,one\n", Code::FailedPrecondition, "two different values"),
        ("1,x,one\n", Code::InvalidArgument, "expects 2"),
        ("", Code::InvalidArgument, "the file is empty"),
        ("version https://git-lfs.github.com/spec/v1\n", Code::DataLoss, "git lfs pull"),
    ] {
        fs::write(&prices, text).unwrap();
        assert_fails(runtime.load(folder.path()).await, code, &["prices.csv", mention]);
    }
    fs::remove_file(prices).unwrap();
    assert_fails(runtime.load(folder.path()).await, Code::NotFound, &["prices.csv"]);
}

#[tokio::test]
async fn a_graph_cannot_read_outside_its_assets() {
    let (runtime, folder) = (runtime().await, tempfile::tempdir().unwrap());
    let (secret, graph) = (folder.path().join("secret.txt"), folder.path().join("graph.pbtxt"));
    fs::write(&secret, "hidden\n").unwrap();
    fs::create_dir(folder.path().join("assets")).unwrap();
    for path in [secret, folder.path().join("assets/../secret.txt")] {
        let text = format!(
            r#"node {{ name: "table" op: "HashTableV2"
                attr {{ key: "key_dtype" value {{ type: DT_INT64 }} }}
                attr {{ key: "value_dtype" value {{ type: DT_STRING }} }} }}
            node {{ name: "path" op: "Const"
                attr {{ key: "value" value {{ tensor {{
                    dtype: DT_STRING tensor_shape {{}} string_val: {path:?} }} }} }} }}
            node {{ name: "init_all_tables" op: "InitializeTableFromTextFileV2"
                input: "table" input: "path"
                attr {{ key: "_assets" value {{ s: "/" }} }}
                attr {{ key: "key_index" value {{ i: -1 }} }}
                attr {{ key: "value_index" value {{ i: -2 }} }} }}"#
        );
        fs::write(&graph, text).unwrap();
        assert_fails(runtime.load(&graph).await, Code::PermissionDenied, &["secret.txt"]);
    }
}

#[tokio::test]
pub async fn training_follows_tensorflow_across_a_move_and_a_checkpoint() {
    let (folder, wanted) = (tempfile::tempdir().unwrap(), arrays(fixture("models/learner.npz")));
    let runtime = Runtime::builder().threads(2).cpus(3).start().await.unwrap();
    let (path, prefix) = (fixture("models/learner"), folder.path().join("new/model.ckpt-12"));
    let model = runtime.load(&path).device("CPU:1").await.unwrap();
    let step = model.signature("train").unwrap();
    let first = train(&step, 5).await;
    runtime.devices().remove("CPU:1").await.unwrap();
    let second = train(&step, 7).await;
    assert_eq!(seen(&model).await, [7, 12]);
    model.variables().save(&prefix).await.unwrap();

    let resumed = runtime.load(&path).checkpoint(&prefix).await.unwrap();
    let third = train(&resumed.signature("train").unwrap(), 8).await;
    let losses = [first, second, third].map(|losses| losses.as_slice::<f32>().unwrap().to_vec());
    compare(&losses.concat().into(), &wanted["losses"], 1e-5).unwrap();
    compare(&resumed.variables().get("weights").await.unwrap(), &wanted["weights"], 1e-5).unwrap();
    assert_eq!(resumed.variables().get("note").await.unwrap(), strings(&["", "naïve"]));
    assert_eq!(seen(&resumed).await, [7, 20]);

    resumed.variables().restore(&prefix).await.unwrap();
    assert_eq!(seen(&resumed).await, [7, 12]);
    resumed.variables().reset().await.unwrap();
    model.variables().reset().await.unwrap();
    assert_eq!([seen(&resumed).await, seen(&model).await], [[7, 12], [7, 0]]);
}

#[tokio::test]
async fn a_restore_that_would_change_a_constant_changes_nothing() {
    let (runtime, trained) = (runtime().await, fixture("models/learner_trained/model.ckpt-20"));
    let model = runtime.load(fixture("models/learner")).await.unwrap();
    let mentions = ["\"rate\"", "constant_variables(false)"];
    assert_fails(model.variables().restore(&trained).await, Code::FailedPrecondition, &mentions);
    assert_eq!(model.variables().get("mean").await.unwrap(), Tensor::from(vec![0f32; 2]));

    let model = runtime.load(fixture("models/learner")).constant_variables(false).await.unwrap();
    model.variables().restore(&trained).await.unwrap();
    assert_eq!(model.variables().get("rate").await.unwrap(), Tensor::scalar(0.5f32));
    assert_eq!(seen(&model).await, [7, 20]);
    assert_fails(
        model.variables().set("note", Tensor::scalar(1)).await,
        Code::InvalidArgument,
        &["string"],
    );
}

#[tokio::test]
async fn one_part_of_a_partitioned_variable_is_saved_into_the_whole() {
    let (runtime, folder) = (runtime().await, tempfile::tempdir().unwrap());
    let (load, prefix) = (|| runtime.load(fixture("models/classic")), folder.path().join("bumped"));
    let model = load().tags(["train"]).await.unwrap();
    let bumped = model.signature("bump").unwrap().call::<&str>([]).await.unwrap();
    assert_eq!(scalar(&bumped["calls"].cast(tensorcast::DType::I64).unwrap()), 41);
    model.variables().save(&prefix).await.unwrap();
    let served = load().checkpoint(prefix).await.unwrap();
    let found = look_up(&served, &["one", "three"]).await;
    assert_eq!(found["rows"].as_slice::<f32>().unwrap(), [4.0, 5.0, 9.0, 10.0]);
}

#[tokio::test]
async fn a_save_that_stops_at_any_file_leaves_the_earlier_checkpoint() {
    let (runtime, folder) = (runtime().await, tempfile::tempdir().unwrap());
    let (model, prefix) =
        (runtime.load(fixture("models/learner")).await.unwrap(), folder.path().join("c"));
    model.variables().save(&prefix).await.unwrap();
    for blocked in ["c.data-00000-of-00002", "c.data-00001-of-00002", "c.index"] {
        let obstacle = folder.path().join(format!("{blocked}.partial"));
        fs::create_dir(&obstacle).unwrap();
        train(&model.signature("train").unwrap(), 1).await;
        assert!(model.variables().save(&prefix).await.is_err());
        fs::remove_dir(obstacle).unwrap();
        model.variables().restore(&prefix).await.unwrap();
        assert_eq!(seen(&model).await, [7, 0]);
    }
    model.variables().save(&prefix).await.unwrap();
    model.variables().save(&prefix).await.unwrap();
    assert_eq!(files(folder.path()), ["c.data-00000-of-00001", "c.index"]);
}

#[tokio::test]
async fn a_dense_table_is_read_from_its_buckets_and_saved_as_buckets() {
    let (runtime, folder) = (runtime().await, tempfile::tempdir().unwrap());
    let (load, prefix) = (|| runtime.load(fixture("models/composite")), folder.path().join("c"));
    let model = load().await.unwrap();
    let (words, ids) = (strings(&["d", "e", "f", "g", "a", "h"]), Vec::from_iter(4..10i64));
    let learn = model.signature("learn").unwrap().call([("words", words), ("ids", ids.into())]);
    assert_eq!(scalar(&learn.await.unwrap()["size"]), 7);
    model.variables().save(&prefix).await.unwrap();
    let resumed = load().checkpoint(prefix).await.unwrap().default_signature().unwrap();
    let found = resumed.call([("lines", strings(&["a b c h"]))]).await.unwrap();
    assert_eq!(found["ragged.values"], Tensor::from(vec![8i64, -1, 3, 9]));
}

#[tokio::test]
async fn sparse_and_ragged_results_come_as_their_parts() {
    let runtime = runtime().await;
    let function = runtime.load(fixture("models/composite")).await.unwrap().default_signature();
    let found = function.unwrap().call([("lines", strings(&["c b", "", "a"]))]).await.unwrap();
    let parts: [(_, &[i64]); 5] = [
        ("ragged.row_splits_0", &[0, 2, 2, 3]),
        ("ragged.values", &[3, -1, 1]),
        ("sparse.dense_shape", &[3, 2]),
        ("sparse.indices", &[0, 0, 0, 1, 2, 0]),
        ("sparse.values", &[3, -1, 1]),
    ];
    let found = found.iter().map(|(name, part)| (name, part.as_slice().unwrap()));
    assert_eq!(Vec::from_iter(found), parts);
}

#[tokio::test]
async fn a_tf1_loop_with_a_sparse_input_runs_across_two_devices() {
    let runtime = Runtime::builder().threads(2).cpus(2).start().await.unwrap();
    let model = runtime.load(fixture("models/classic_split")).soft_placement(false).await.unwrap();
    let inputs = [
        ("x.indices", Tensor::from_vec([1, 2], vec![0i64, 1]).unwrap()),
        ("x.values", vec![2f32].into()),
        ("x.dense_shape", vec![1i64, 2].into()),
    ];
    let outputs = model.default_signature().unwrap().call(inputs).await.unwrap();
    assert_eq!(outputs["y"].as_slice::<f32>().unwrap(), [-9.0, -49.0]);
    let device_of = |op| {
        let mut nodes = outputs.placement().nodes();
        nodes.find(|node| node.op == op).unwrap().device.name().id()
    };
    assert_eq!(["Square", "Sub", "Neg"].map(device_of), [Some(1), Some(1), Some(0)]);
}

#[tokio::test]
async fn a_program_that_only_drops_its_runtime_keeps_the_state_that_persists() {
    let (folder, never) = (tempfile::tempdir().unwrap(), std::time::Duration::from_secs(1 << 20));
    for steps in [3, 6, 9] {
        let runtime = Runtime::builder().threads(1).start().await.unwrap();
        let load = runtime.load(fixture("models/learner")).persist(folder.path(), never);
        let model = load.await.unwrap();
        train(&model.signature("train").unwrap(), 3).await;
        assert_eq!(seen(&model).await, [7, steps]);
        if steps == 6 {
            drop(runtime);
        }
    }
}
