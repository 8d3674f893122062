//! A model reads only its own files, wherever its links lead.

use std::fs;
use std::os::unix::fs::{PermissionsExt, symlink};
use std::path::{Path, PathBuf};

use tempfile::TempDir;
use tensorcast::{Code, Load, Tensor};

use crate::files::{READER, first_line};
use crate::state::look_up;
use crate::support::*;

const FILES: [&str; 5] = [
    "saved_model.pb",
    "variables/variables.index",
    "variables/variables.data-00000-of-00001",
    "assets/prices.csv",
    WORDS,
];
const WORDS: &str = "assets/words.txt";

struct Tree(TempDir);

impl Tree {
    fn new() -> Self {
        Self(tempfile::tempdir().unwrap())
    }

    fn at(&self, path: &str) -> PathBuf {
        self.0.path().join(path)
    }

    /// A path whose folder exists.
    fn make(&self, path: &str) -> PathBuf {
        fs::create_dir_all(self.at(path).parent().unwrap()).unwrap();
        self.at(path)
    }

    fn model(&self, path: &str) -> PathBuf {
        copy_folder(&fixture("models/classic"), &self.at(path));
        self.at(path)
    }

    fn link(&self, path: &str, target: impl AsRef<Path>) {
        fs::remove_file(self.at(path)).ok();
        symlink(target, self.make(path)).unwrap();
    }

    /// Moves a file or folder, and leaves a link to it.
    fn displace(&self, path: &str, to: &str) {
        fs::rename(self.at(path), self.make(to)).unwrap();
        self.link(path, self.at(to));
    }

    /// A model whose every file is a link to where `place` says, from the file's number and name.
    fn linked_model(&self, path: &str, place: impl Fn(usize, &str) -> String) -> PathBuf {
        let model = self.model(path);
        for (number, name) in FILES.into_iter().enumerate() {
            self.displace(&format!("{path}/{name}"), &place(number, name));
        }
        model
    }
}

async fn assert_loads(load: Load) {
    let found = look_up(&load.await.unwrap(), &["one"]).await;
    assert_eq!(found["ids"], Tensor::from(vec![2i64]));
    assert_eq!(found["rows"].as_slice::<f32>().unwrap(), [4.0, 5.0]);
}

async fn assert_refused(load: Load, link: &str) {
    let mentions = [&format!("{link} leads outside"), "allow_links_into", "--allow-links-into"];
    assert_fails(load.await, Code::PermissionDenied, &mentions);
}

#[tokio::test]
async fn a_link_to_anywhere_else_takes_leave() {
    let runtime = runtime().await;
    for name in FILES.into_iter().chain(["assets", "variables"]) {
        let tree = Tree::new();
        let (model, link) = (tree.model("model"), format!("model/{name}"));
        // A neighbour whose name starts with the model's, and a link that leads on to it.
        tree.displace(&link, "model/inner");
        tree.displace("model/inner", "model-private/file");
        assert_refused(runtime.load(&model), &link).await;
        assert_refused(runtime.load(model.join("saved_model.pb")), &link).await;
        assert_refused(runtime.load(&model).allow_links_into(tree.model("other")), &link).await;
        assert_loads(runtime.load(&model).allow_links_into(tree.at("model-private"))).await;
    }
}

#[tokio::test]
async fn the_layouts_of_caches_and_volumes_load() {
    let (runtime, tree) = (runtime().await, Tree::new());
    let hub = tree.linked_model("hub/snapshots/main/sub", |n, _| format!("hub/blobs/{n}"));
    let dvc = tree.linked_model("dvc/model", |n, _| format!("dvc/cache/{n:02}/{n:030}"));
    let farm = tree.linked_model("farm", |_, name| format!("store/{name}"));

    tree.model("volume/..2030_01_01");
    tree.link("volume/..data", "..2030_01_01");
    for name in ["saved_model.pb", "variables", "assets"] {
        tree.link(&format!("volume/{name}"), format!("..data/{name}"));
    }
    tree.model("export");
    tree.displace("export/assets/words.txt", "export/assets/real.txt");
    tree.link("current", "export");
    tree.link("versions/7", "../export");
    tree.link("cached/7", &hub);
    let others = ["volume", "current", "versions", "cached"].map(|path| tree.at(path));
    for model in [hub.join("saved_model.pb"), hub, dvc, farm].into_iter().chain(others) {
        assert_loads(runtime.load(model)).await;
    }
}

#[tokio::test]
async fn a_model_cannot_make_up_a_store() {
    let runtime = runtime().await;
    // Where the other files are, and where the vocabulary is.
    for (store, secret, link) in [
        ("models/blobs/", "secret", WORDS),
        ("models/blobs/", "models/secret", WORDS),
        ("models/blobs/", "models/blobs/private/secret", WORDS),
        ("models/m/blobs/", "models/secret", WORDS),
        ("models/", "models/secret", "saved_model.pb"),
        ("", "secret", "saved_model.pb"),
        ("public/", "public/secret", "saved_model.pb"),
    ] {
        let tree = Tree::new();
        fs::create_dir(tree.at("public")).unwrap();
        fs::set_permissions(tree.at("public"), fs::Permissions::from_mode(0o1777)).unwrap();
        let place =
            |n, name: &str| if name == WORDS { secret.into() } else { format!("{store}{n}") };
        assert_refused(runtime.load(tree.linked_model("models/m", place)), link).await;
    }

    // Another model is a store only of its own files.
    let tree = Tree::new();
    let place = |_, name: &str| format!("other/{}", if name == WORDS { "token" } else { name });
    assert_refused(runtime.load(tree.linked_model("model", place)), WORDS).await;

    // A version does not own the folder above it.
    tree.model("versions/2");
    tree.displace("versions/2/assets/words.txt", "versions/secret");
    assert_refused(runtime.load(tree.at("versions")), WORDS).await;
}

#[tokio::test]
async fn a_file_that_is_no_graph_is_not_quoted() {
    let (runtime, tree) = (runtime().await, Tree::new());
    fs::write(tree.make("private/key"), "hidden words").unwrap();
    for (link, path) in [("model/saved_model.pbtxt", "model"), ("f/g.pbtxt", "f/g.pbtxt")] {
        tree.link(link, tree.at("private/key"));
        let error = runtime.load(tree.at(path)).await.unwrap_err();
        assert_eq!(error.code(), Code::PermissionDenied);
        assert!(!error.message().contains("hidden"), "{error}");
    }
}

#[tokio::test]
async fn a_call_cannot_follow_a_link_out_of_a_frozen_graphs_assets() {
    let (runtime, tree) = (runtime().await, Tree::new());
    for (path, text) in [("g.pbtxt", READER), ("secret", "hidden"), ("assets/own", "own")] {
        fs::write(tree.make(path), text).unwrap();
    }
    for (link, target) in [("file", "../secret"), ("up", ".."), ("here", "."), ("none", "none")] {
        tree.link(&format!("assets/{link}"), target);
    }
    let model = runtime.load(tree.at("g.pbtxt")).await.unwrap();
    tree.link("assets/own", "../secret");
    for (path, link) in
        [("assets/file", "assets/file leads"), ("assets/up/secret", "assets/up leads")]
    {
        assert_fails(first_line(&model, &tree.at(path)).await, Code::PermissionDenied, &[link]);
    }
    assert_eq!(first_line(&model, &tree.at("assets/here/here/own")).await.unwrap(), "own");
}

#[tokio::test]
async fn a_frozen_graph_loads_from_a_store_with_its_assets() {
    let (runtime, tree) = (runtime().await, Tree::new());
    for (path, text, blob) in [("m/g.pbtxt", READER, "blobs/0"), ("m/assets/a", "one", "blobs/1")] {
        fs::write(tree.make(path), text).unwrap();
        tree.displace(path, blob);
    }
    let model = runtime.load(tree.at("m/g.pbtxt")).await.unwrap();
    assert_eq!(first_line(&model, &tree.at("m/assets/a")).await.unwrap(), "one");
}

#[cfg(feature = "cli")]
#[test]
fn each_command_takes_leave_and_none_takes_the_home_folder_for_a_store() {
    let (shell, tree) = (crate::cli::Shell::new(), Tree::new());
    shell.write("in.json", r#"["one"]"#);
    let model = tree.model("model");
    tree.displace("model/assets/words.txt", "shared/words");
    for command in
        ["inspect", "run --inputs in.json", "plan", "bench --inputs in.json --seconds 0.01"]
    {
        let line = format!("{command} {}", model.display());
        assert!(shell.run(&line, 1).contains("words.txt leads outside"));
        shell.run(&format!("{line} --allow-links-into {}", tree.at("shared").display()), 0);
    }

    let model = tree.linked_model("linked", |n, _| format!("store/{n}"));
    let loads = ["shared", "store"].map(|home| {
        let mut command = std::process::Command::new(env!("CARGO_BIN_EXE_tensorcast"));
        command.arg("inspect").arg(&model).env("HOME", tree.at(home));
        command.output().unwrap().status.success()
    });
    assert_eq!(loads, [true, false]);
}
