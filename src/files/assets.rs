//! A model's `assets` folder as it was at the load, which is all that its ops can read.

use std::collections::HashMap;
use std::path::{Component, Path, PathBuf};
use std::sync::Arc;

use super::{Links, OpenFile, Snapshot};
use crate::error::{Code, Error, Result, bail, error};

pub struct Assets {
    path: PathBuf,
    root: Result<AssetEntry>,
    /// The entries of each folder. Links may make a cycle of folders.
    folders: Vec<HashMap<String, Result<AssetEntry>>>,
}

enum AssetEntry {
    File(Arc<OpenFile>),
    Folder(usize),
}

/// Returns the rest of a path that descends from `assets`. Only the path's text is checked.
pub fn ensure_asset<'a>(path: &'a Path, assets: &Path) -> Result<&'a Path> {
    let descends = |rest: &&Path| rest.components().all(|it| matches!(it, Component::Normal(_)));
    let Some(rest) = path.strip_prefix(assets).ok().filter(descends) else {
        bail!(
            PermissionDenied,
            "{path:?} lies outside {}, and a model may read only its own assets",
            assets.display()
        )
    };
    Ok(rest)
}

impl Assets {
    /// Opens the folder. An entry that cannot be read is an error only once an op asks for it.
    pub fn open(path: &Path, links: &Links, snapshot: &mut Snapshot) -> Result<Self> {
        let (mut numbers, mut folders) = (HashMap::new(), Vec::new());
        let mut entry = |path: PathBuf, found: &mut Vec<(PathBuf, PathBuf)>| {
            let entry = match links.resolve(&path) {
                Ok(real) if real.is_dir() => {
                    Ok(AssetEntry::Folder(*numbers.entry(real.clone()).or_insert_with(|| {
                        found.push((path, real));
                        found.len() - 1
                    })))
                }
                real => real.and_then(|_| snapshot.open(path, links)).map(AssetEntry::File),
            };
            match entry {
                // These errors are the load's fault rather than the file's.
                Err(error) if matches!(error.code(), Code::Aborted | Code::ResourceExhausted) => {
                    Err(error)
                }
                entry => Ok(entry),
            }
        };
        let mut found = Vec::new();
        let mut root = entry(path.to_owned(), &mut found)?;
        while let Some((folder, real)) = found.get(folders.len()).cloned() {
            let mut entries = HashMap::new();
            match real.read_dir() {
                Ok(listing) => {
                    for name in listing.flatten().map(|it| it.file_name()) {
                        let entry = entry(folder.join(&name), &mut found)?;
                        entries.insert(name.to_string_lossy().into_owned(), entry);
                    }
                }
                Err(error) if folders.is_empty() => root = Err(Error::in_file(&folder, error)),
                Err(error) => tracing::warn!(?folder, %error, "these assets cannot be listed"),
            }
            folders.push(entries);
        }
        Ok(Self { path: path.to_string_lossy().into_owned().into(), root, folders })
    }

    /// Returns the file at a path that the graph gives.
    pub fn get(&self, path: &[u8]) -> Result<&OpenFile> {
        let path = PathBuf::from(String::from_utf8_lossy(path).into_owned());
        let rest = ensure_asset(&path, &self.path)?;
        let mut entry = self.root.as_ref().map_err(Clone::clone)?;
        for name in rest {
            let inner = match entry {
                AssetEntry::Folder(number) => self.folders[*number].get(&*name.to_string_lossy()),
                AssetEntry::File(_) => None,
            };
            let Some(inner) = inner else {
                bail!(NotFound, "{} was not there when the model was loaded", path.display())
            };
            entry = inner.as_ref().map_err(Clone::clone)?;
        }
        match entry {
            AssetEntry::File(file) => Ok(file),
            AssetEntry::Folder(_) => {
                let error = error!(InvalidArgument, "{} is not a regular file", path.display());
                Err(error.with_reason("the asset is not a regular file"))
            }
        }
    }
}
