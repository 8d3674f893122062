//! A loaded model does not depend on its folder.

use std::fs::{self, File};
use std::path::Path;

use tensorcast::{Batching, Code, Tensor};

use crate::state::{look_up, seen, train};
use crate::support::*;

const DATA: &str = "variables/variables.data-00000-of-00001";

/// Makes the data large enough to be copied in the background.
fn pad(model: &Path) {
    File::options().write(true).open(model.join(DATA)).unwrap().set_len(3 << 19).unwrap();
}

fn overwrite(model: &Path) {
    copy_folder(&fixture("models/composite"), model);
}

fn truncate(folder: &Path) {
    for path in fs::read_dir(folder).unwrap().map(|entry| entry.unwrap().path()) {
        if path.is_dir() { truncate(&path) } else { fs::write(path, "").unwrap() }
    }
}

fn remove(model: &Path) {
    fs::remove_dir_all(model).unwrap();
}

#[tokio::test]
async fn all_that_reads_a_model_again_gets_the_version_that_was_loaded() {
    for (is_large, change) in [overwrite, truncate, remove]
        .into_iter()
        .flat_map(|change| [(false, change), (true, change)])
    {
        let (runtime, folder) = (runtime().await, tempfile::tempdir().unwrap());
        let (path, prefix) = (folder.path().join("model"), folder.path().join("saved"));
        copy_folder(&fixture("models/learner"), &path);
        if is_large {
            pad(&path);
        }
        let model = runtime.load(&path).await.unwrap();
        change(&path);

        train(&model.signature("train").unwrap(), 2).await;
        model.variables().save(&prefix).await.unwrap();
        model.variables().reset().await.unwrap();
        assert_eq!(seen(&model).await, [7, 0]);
        model.variables().restore(&prefix).await.unwrap();
        assert_eq!(seen(&model).await, [7, 2]);
        assert_eq!(model.variables().get("rate").await.unwrap(), Tensor::scalar(0.1f32));
        assert!(model.library().await.unwrap().names().iter().any(|name| name.contains("train")));

        copy_folder(&fixture("models/toolbox"), &path);
        let model = runtime.load(&path).await.unwrap();
        change(&path);
        runtime.devices().crash("CPU:0", "test").unwrap();
        let x = Tensor::from_vec([1, 3], vec![2f32; 3]).unwrap();
        let inputs = [("x", x), ("shift", Tensor::scalar(1f32))];
        let batched = model.default_signature().unwrap().batched(Batching::up_to(4)).await.unwrap();
        assert_eq!(
            batched.call(inputs).await.unwrap()["y"].as_slice::<f32>().unwrap(),
            [3.0, 5.0, 7.0]
        );
    }
}

#[tokio::test]
async fn a_subgraph_gets_the_weights_and_tables_that_were_loaded() {
    let (runtime, folder) = (runtime().await, tempfile::tempdir().unwrap());
    copy_folder(&fixture("models/classic"), folder.path());
    let model = runtime.load(folder.path()).await.unwrap();
    truncate(folder.path());
    let rows = model.subgraph([""; 0], ["rows/part_1:0"]).await.unwrap();
    let rows = rows.call::<&str>([]).await.unwrap();
    assert_eq!(rows["rows/part_1:0"].as_slice::<f32>().unwrap(), [6.0, 7.0, 8.0, 9.0]);
    assert_eq!(look_up(&model, &["one"]).await["ids"], Tensor::from(vec![2i64]));
}

/// A frozen graph whose every call reads the file that `path` names, and gives its first line.
pub const READER: &str = r#"
    node { name: "path" op: "Placeholder" attr { key: "dtype" value { type: DT_STRING } } }
    node { name: "table" op: "HashTableV2"
        attr { key: "key_dtype" value { type: DT_INT64 } }
        attr { key: "value_dtype" value { type: DT_STRING } } }
    node { name: "fill" op: "InitializeTableFromTextFileV2" input: ["table", "path"]
        attr { key: "key_index" value { i: -1 } }
        attr { key: "value_index" value { i: -2 } } }
    node { name: "zero" op: "Const"
        attr { key: "value" value { tensor { dtype: DT_INT64 tensor_shape {} int64_val: 0 } } } }
    node { name: "line" op: "LookupTableFindV2" input: ["table", "zero", "path", "^fill"] }"#;

pub async fn first_line(model: &tensorcast::Model, path: &Path) -> tensorcast::Result<String> {
    let path = Tensor::scalar(path.as_os_str().as_encoded_bytes().to_vec());
    let outputs = model.default_signature()?.call([("path", path)]).await?;
    Ok(String::from_utf8(outputs["line"].as_slice::<Vec<u8>>()?[0].clone()).unwrap())
}

#[tokio::test]
async fn a_call_reads_the_assets_that_were_there_at_the_load() {
    let (runtime, folder) = (runtime().await, tempfile::tempdir().unwrap());
    let (graph, assets) = (folder.path().join("reader.pbtxt"), folder.path().join("assets/deep"));
    fs::create_dir_all(&assets).unwrap();
    fs::write(&graph, READER).unwrap();
    fs::write(assets.join("words"), "old\n").unwrap();
    let model = runtime.load(&graph).await.unwrap();
    fs::write(assets.join("words"), "new\n").unwrap();
    fs::write(assets.join("late"), "late\n").unwrap();
    assert_fails(first_line(&model, &assets.join("late")).await, Code::NotFound, &["late"]);
    assert_fails(first_line(&model, &assets).await, Code::InvalidArgument, &["regular file"]);
    assert_eq!(first_line(&model, &assets.join("words")).await.unwrap(), "old");
}

#[tokio::test]
async fn without_a_copy_a_large_file_may_be_deleted_but_not_written() {
    let (runtime, folder) = (runtime().await, tempfile::tempdir().unwrap());
    let (path, prefix) = (folder.path().join("model"), folder.path().join("saved"));
    let mut codes = Vec::new();
    for change in [remove, overwrite] {
        copy_folder(&fixture("models/learner"), &path);
        pad(&path);
        let model = runtime.load(&path).copy_files(false).await.unwrap();
        change(&path);
        codes.push(model.variables().save(&prefix).await.err().map(|error| error.code()));
    }
    assert_eq!(codes, [None, Some(Code::DataLoss)]);
}

#[cfg(target_os = "linux")]
#[tokio::test]
#[ignore = "lowers the process's limits, so the next test runs it alone"]
async fn load_under_limits() {
    use rustix::process::{Resource, Rlimit, setrlimit};

    let (runtime, folder) = (runtime().await, tempfile::tempdir_in(env!("CARGO_TARGET_TMPDIR")));
    let folder = folder.unwrap();
    copy_folder(&fixture("models/classic"), folder.path());
    pad(folder.path());
    let limit = |count| Rlimit { current: Some(count), maximum: Some(count) };
    setrlimit(Resource::Nofile, limit(threads_and_descriptors()[1] as u64 + 8)).unwrap();
    // The first few copies fit in a file, and the others have to be kept in memory.
    setrlimit(Resource::Fsize, limit(8 << 20)).unwrap();
    let mut models = Vec::new();
    for _ in 0..24 {
        models.push(runtime.load(folder.path()).await.unwrap());
    }
    truncate(folder.path());
    for model in &models {
        model.variables().save(folder.path().join("saved")).await.unwrap();
        assert_eq!(model.variables().get("calls").await.unwrap(), Tensor::scalar(40));
    }
}

#[cfg(target_os = "linux")]
#[test]
fn models_need_neither_a_descriptor_each_nor_room_in_the_temporary_folder() {
    for folder in [env!("CARGO_TARGET_TMPDIR"), "/no/such/folder"] {
        run_alone("files::load_under_limits", ("TMPDIR", folder));
    }
}
