//! Reading a model's files: only its own, and as they were when it was loaded.

mod assets;
mod links;
mod open;
mod snapshot;
mod spool;
mod system;

use std::fs::File;
use std::io::{BufRead, BufReader};

pub use assets::{Assets, ensure_asset};
pub use links::Links;
pub use open::{OpenFile, read_bytes};
pub use snapshot::Snapshot;
pub use spool::Spool;

/// Returns the value of the first `name: value` line of a file in `/proc`. Reading stops there,
/// since `cpuinfo` is slow on many cores.
pub fn system_field(path: &str, name: &str) -> Option<String> {
    BufReader::new(File::open(path).ok()?).lines().map_while(Result::ok).find_map(|line| {
        let (key, value) = line.split_once(':')?;
        (key.trim() == name).then(|| value.trim().to_owned())
    })
}
