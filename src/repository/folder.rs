//! What is in a model's folder. Everything here blocks.

use std::collections::BTreeMap;
use std::fs::{self, Metadata};
use std::io;
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime};

use crate::error::{Error, Result};
use crate::saved_model::version_number;

/// How the names of a SavedModel's own files and folders begin.
const MODEL_ENTRIES: [&str; 5] =
    ["saved_model.", "variables", "assets", "fingerprint.", "keras_metadata."];

/// The path of each version of a model.
pub fn versions(base_path: &Path) -> Result<BTreeMap<u64, PathBuf>> {
    let list = || {
        let entries = if base_path.metadata()?.is_dir() { Some(entries(base_path)?) } else { None };
        let is_graph = |path: &PathBuf| {
            path.file_stem().is_some_and(|stem| stem == "saved_model") && path.is_file()
        };
        let Some(entries) = entries.filter(|entries| !entries.iter().any(is_graph)) else {
            return Ok(BTreeMap::from([(
                version_number(base_path).unwrap_or(1),
                base_path.to_owned(),
            )]));
        };
        let numbered = entries.into_iter().filter_map(|path| Some((version_number(&path)?, path)));
        Ok(numbered.filter(|(_, path)| path.is_dir()).collect())
    };
    list().map_err(|cause| Error::in_file(base_path, cause))
}

/// The paths in a folder, in order.
fn entries(folder: &Path) -> io::Result<Vec<PathBuf>> {
    let paths = fs::read_dir(folder)?.map(|entry| Ok(entry?.path()));
    let mut paths = paths.collect::<io::Result<Vec<_>>>()?;
    paths.sort();
    Ok(paths)
}

/// The files of a version at one moment. Listings differ if any file has been written in between.
#[derive(Clone, Default)]
pub struct Listing {
    /// Each file's length and time of writing.
    files: BTreeMap<PathBuf, (u64, Option<SystemTime>)>,
    /// When a file or a folder last changed in any way.
    changed: Option<SystemTime>,
    pub has_assets: bool,
    /// Whether the folder itself has changed since all that is in it, as a rename or a `touch` does.
    pub is_sealed: bool,
}

impl PartialEq for Listing {
    fn eq(&self, other: &Self) -> bool {
        self.files == other.files
    }
}

impl Listing {
    /// Leaves out what cannot be read, of which a load gives the better account.
    pub fn of(version: &Path) -> Self {
        let is_of_model = |path: &PathBuf| {
            let name = path.file_name().unwrap_or_default().to_string_lossy();
            MODEL_ENTRIES.iter().any(|start| name.starts_with(start))
        };
        let (mut listing, mut pending) = (Self::default(), vec![version.to_owned()]);
        let (mut of_folder, mut of_contents) = (None, None);
        while let Some(path) = pending.pop() {
            let Ok(metadata) = path.metadata() else { continue };
            let changed = if path == version { &mut of_folder } else { &mut of_contents };
            *changed = time_of_change(&metadata).max(*changed);
            if !metadata.is_dir() {
                listing.has_assets |= path.starts_with(version.join("assets"));
                listing.files.insert(path, (metadata.len(), metadata.modified().ok()));
            } else if path == version {
                pending.extend(entries(&path).into_iter().flatten().filter(is_of_model));
            } else if path.parent() == Some(version) || !path.is_symlink() {
                // Deeper links to folders are not followed, since they may make a cycle.
                pending.extend(entries(&path).into_iter().flatten());
            }
        }
        Self { changed: of_folder.max(of_contents), is_sealed: of_folder > of_contents, ..listing }
    }

    /// The paths of the assets within the version, with their lengths.
    pub fn assets<'a>(&'a self, version: &'a Path) -> impl Iterator<Item = (&'a Path, u64)> {
        let files = self
            .files
            .iter()
            .filter_map(move |(path, it)| Some((path.strip_prefix(version).ok()?, it.0)));
        files.filter(|(path, _)| path.starts_with("assets"))
    }

    /// The time since anything changed, by the file system's clock.
    pub fn age(&self) -> Duration {
        self.changed.and_then(|changed| changed.elapsed().ok()).unwrap_or_default()
    }

    /// One of the files that a process has open for writing. Only the processes that `/proc` shows
    /// are seen.
    #[cfg(target_os = "linux")]
    pub fn open_for_writing(&self) -> Option<PathBuf> {
        use std::os::unix::fs::MetadataExt;
        let inode = |path: &Path| path.metadata().ok().map(|it| (it.dev(), it.ino()));
        let own = BTreeMap::from_iter(self.files.keys().filter_map(|it| Some((inode(it)?, it))));
        let list = |folder: &Path| {
            fs::read_dir(folder).into_iter().flatten().flatten().map(|it| it.path())
        };
        let descriptors = list(Path::new("/proc")).flat_map(|process| list(&process.join("fd")));
        // A link's own permissions say how its file was opened.
        let mut writable = descriptors
            .filter(|it| it.symlink_metadata().is_ok_and(|link| link.mode() & 0o200 != 0));
        writable.find_map(|descriptor| Some(own.get(&inode(&descriptor)?)?.to_path_buf()))
    }

    #[cfg(not(target_os = "linux"))]
    pub fn open_for_writing(&self) -> Option<PathBuf> {
        None
    }
}

/// A copy may be given the original's time of writing, but not its time of change.
#[cfg(unix)]
fn time_of_change(metadata: &Metadata) -> Option<SystemTime> {
    use std::os::unix::fs::MetadataExt;
    let since_epoch =
        Duration::new(metadata.ctime().try_into().ok()?, metadata.ctime_nsec() as u32);
    SystemTime::UNIX_EPOCH.checked_add(since_epoch)
}

#[cfg(not(unix))]
fn time_of_change(metadata: &Metadata) -> Option<SystemTime> {
    metadata.modified().ok().max(metadata.created().ok())
}
