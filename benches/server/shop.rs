//! Versions of the `shop` fixture, and a slow way to copy them. The tests use them too.

use std::fs::{self, File};
use std::io::Write;
use std::path::{Path, PathBuf};

pub const VOCABULARY: &str = "assets/goods.txt";
pub const WEIGHTS: &str = "variables/variables.data-00000-of-00001";
pub const WARM_UP: &str = "assets.extra/tf_serving_warmup_requests";
/// The last word of every version's vocabulary, which a partial one lacks.
pub const LAST_GOOD: &str = "quince";

/// A version's files by their paths. The id of [`LAST_GOOD`] is the version's number.
pub fn files(version: u64) -> Vec<(&'static str, Vec<u8>)> {
    let fixture = Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/fixtures/models/shop");
    let read = |name| (name, fs::read(fixture.join(name)).expect("the fixture is there"));
    let goods = String::from_iter((0..version).map(|id| format!("good number {id}\n")));
    let mut files =
        Vec::from(["saved_model.pb", "variables/variables.index", WEIGHTS, WARM_UP].map(read));
    files.push((VOCABULARY, format!("{goods}{LAST_GOOD}\n").into()));
    files
}

/// Adds to a file, which is closed again at once.
pub fn append(path: &Path, bytes: &[u8]) {
    fs::create_dir_all(path.parent().expect("it is in a version")).expect("the folder is writable");
    let file = File::options().create(true).append(true).open(path);
    file.and_then(|mut file| file.write_all(bytes)).expect("the file is writable");
}

/// The pieces to [`append`] for a copy that takes the files in random order, each in two halves.
/// A broken version has the right lengths and the wrong weights.
pub fn pieces(
    base: &Path,
    version: u64,
    is_broken: bool,
    random: &mut fastrand::Rng,
) -> Vec<(PathBuf, Vec<u8>)> {
    let mut files = files(version);
    random.shuffle(&mut files);
    let halves = |(name, mut bytes): (&str, Vec<u8>)| {
        if is_broken && name == WEIGHTS {
            bytes.fill(0xff);
        }
        let (path, second) =
            (base.join(version.to_string()).join(name), bytes.split_off(bytes.len() / 2));
        [(path.clone(), bytes), (path, second)]
    };
    files.into_iter().flat_map(halves).collect()
}
