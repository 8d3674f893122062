//! Dependencies between modules point one way.

use std::fs;
use std::path::{Path, PathBuf};

use crate::support::in_project;

/// A module may name only those in earlier rows.
const LAYERS: &[&[&str]] = &[
    &["error", "sync"],
    &["tensor", "proto", "pool"],
    &["files"],
    &["graph"],
    &["saved_model", "stablehlo", "kernels", "device"],
    &["builder", "optimize", "place", "trace"],
    &["partition"],
    &["backend"],
    &["cpu", "pjrt", "remote"],
    &["plan", "rows"],
    &["actors"],
    &["runtime"],
    &["bench", "json", "repository", "testkit", "worker"],
    &["server"],
    &["cli"],
];

fn sources(path: &Path) -> Vec<PathBuf> {
    match fs::read_dir(path) {
        Ok(entries) => entries.flat_map(|entry| sources(&entry.unwrap().path())).collect(),
        Err(_) => vec![path.to_owned()],
    }
}

#[test]
fn modules_import_only_from_lower_layers() {
    let layer = |module: &str| LAYERS.iter().position(|layer| layer.contains(&module));
    for file in [sources(&in_project("src")), sources(&in_project("actors"))].concat() {
        let relative = file.strip_prefix(in_project("")).unwrap();
        let own = relative
            .iter()
            .find(|part| *part != "src")
            .unwrap()
            .to_str()
            .unwrap()
            .trim_end_matches(".rs");
        let text = fs::read_to_string(&file).unwrap();
        let code: String =
            text.lines().filter(|line| !line.trim_start().starts_with("//")).collect();
        assert!(own == "lib" || layer(own).is_some(), "{relative:?} is in no layer");
        assert!(own == "actors" || !code.contains("actix"), "{relative:?} names actix");
        assert!(
            own == "kernels"
                || relative == Path::new("src/pjrt/ffi/mod.rs")
                || !code.contains("unsafe_code"),
            "{relative:?} allows unsafe code"
        );
        for path in code.split("crate::").skip(1) {
            let used = path.split(|c: char| !c.is_alphanumeric() && c != '_').next().unwrap();
            assert!(
                used == own
                    || own == "cli"
                    || layer(used).is_some_and(|used| Some(used) < layer(own)),
                "{relative:?} uses {used}"
            );
        }
    }
}
