//! What the targets share.

use std::path::{Path, PathBuf};

pub fn in_fuzz(path: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join(path)
}

/// An empty folder for this process.
pub fn scratch() -> PathBuf {
    let folder = in_fuzz(&format!("target/scratch/{}", std::process::id()));
    let _ = std::fs::remove_dir_all(&folder);
    std::fs::create_dir_all(&folder).unwrap();
    folder
}
