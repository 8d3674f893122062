//! The checks that come before any of a model's files is read.

use std::fs::File;
use std::io::{BufRead, BufReader};
use std::io::{Read, Seek};
use std::path::{Component, Path};

use crate::error::{Error, Result, ensure};

const LFS_POINTER: &[u8; 24] = b"version https://git-lfs.";

/// Opens a regular file that has its real contents, and gives its length too.
pub fn open(path: &Path) -> Result<(File, u64)> {
    let failed = |error| Error::in_file(path, error);
    // Checked first, because opening a pipe would block.
    let metadata = path.metadata().map_err(failed)?;
    ensure!(metadata.is_file(), "{} is not a regular file", path.display());
    let (mut file, mut start) = (File::open(path).map_err(failed)?, [0; LFS_POINTER.len()]);
    ensure!(
        file.read_exact(&mut start).is_err() || start != *LFS_POINTER,
        DataLoss,
        "{} is only a Git LFS pointer; fetch the file with `git lfs pull`",
        path.display()
    );
    file.rewind().map_err(failed)?;
    Ok((file, metadata.len()))
}

/// Goes by the path alone, so an asset may be a symbolic link.
pub fn ensure_asset(path: &Path, assets: &Path) -> Result<()> {
    let descends = |rest: &Path| rest.components().all(|part| matches!(part, Component::Normal(_)));
    ensure!(
        path.strip_prefix(assets).is_ok_and(descends),
        PermissionDenied,
        "{path:?} lies outside {}, and a model may read only its own assets",
        assets.display()
    );
    Ok(())
}

/// The first `name: value` line of a file in `/proc`. It reads no further, since `cpuinfo` is slow on
/// many cores.
pub fn system_field(path: &str, name: &str) -> Option<String> {
    BufReader::new(File::open(path).ok()?).lines().map_while(Result::ok).find_map(|line| {
        let (key, value) = line.split_once(':')?;
        (key.trim() == name).then(|| value.trim().to_owned())
    })
}
