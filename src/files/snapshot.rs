//! Takes a model's files as they are at one moment, or fails if there was no such moment.

use std::collections::HashMap;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Weak};
use std::thread::{self, JoinHandle};

use tokio::sync::OwnedSemaphorePermit;

use super::links::Links;
use super::open::{OpenFile, changed};
use super::spool::Spool;
use super::system::Version;
use crate::error::{Error, Result};
use crate::tensor::Memory;

/// A file up to this long is copied as it is opened. A larger one is copied while the model compiles.
const SMALL: u64 = 1 << 20;

/// The files of one load.
pub struct Snapshot {
    spool: Arc<Spool>,
    budget: Memory,
    copies_large_files: bool,
    /// The version of the file that each of the model's own paths led to before it was opened.
    versions: Vec<(PathBuf, Version)>,
    /// The open files, keyed by their real paths so that many links to one file make one copy.
    files: HashMap<PathBuf, Weak<OpenFile>>,
    waiting: Vec<(Weak<OpenFile>, OwnedSemaphorePermit)>,
    copier: Option<JoinHandle<Result<()>>>,
}

impl Snapshot {
    pub fn new(spool: Arc<Spool>, budget: Memory, copies_large_files: bool) -> Self {
        let (versions, files, waiting, copier) = Default::default();
        Self { spool, budget, copies_large_files, versions, files, waiting, copier }
    }

    pub fn budget(&self) -> &Memory {
        &self.budget
    }

    /// Opens one of the model's own files.
    pub fn open(&mut self, path: PathBuf, links: &Links) -> Result<Arc<OpenFile>> {
        let version = path.metadata().map_err(|error| Error::in_file(&path, error))?.into();
        let real = links.resolve(&path)?;
        self.versions.push((path.clone(), version));
        match self.files.get(&real).and_then(Weak::upgrade) {
            Some(file) => Ok(file),
            None => self.add(OpenFile::open_resolved(path, &real)?, real),
        }
    }

    /// Opens a file of a checkpoint that the user named. A later save may replace the file
    /// meanwhile.
    pub fn open_given(&mut self, path: PathBuf) -> Result<Arc<OpenFile>> {
        self.add(OpenFile::open(path.clone())?, path)
    }

    fn add(&mut self, file: Arc<OpenFile>, key: PathBuf) -> Result<Arc<OpenFile>> {
        self.files.insert(key, Arc::downgrade(&file));
        if file.len > SMALL {
            if !self.copies_large_files {
                return Ok(file);
            }
            if let Ok(permit) = self.spool.descriptors.clone().try_acquire_owned() {
                self.waiting.push((Arc::downgrade(&file), permit));
                return Ok(file);
            }
        }
        // The second reference tells `copy_to` that the file is still wanted.
        file.clone().copy_to(&self.spool, &self.budget).map(|()| file)
    }

    /// Starts to copy the large files, once all are open.
    pub fn start_copying(&mut self) -> Result<()> {
        if self.waiting.is_empty() {
            return Ok(());
        }
        let (waiting, spool, budget) =
            (std::mem::take(&mut self.waiting), self.spool.clone(), self.budget.clone());
        let copy = move || {
            waiting.into_iter().try_for_each(|(file, _permit)| {
                file.upgrade().map_or(Ok(()), |file| file.copy_to(&spool, &budget))
            })
        };
        let copier = thread::Builder::new().name("tc-copier".to_owned()).spawn(copy);
        self.copier = Some(copier.map_err(Error::from_io)?);
        Ok(())
    }

    /// Waits for the copies. If a file has changed, the change is the error, whatever the outcome
    /// of the load.
    pub fn finish<T>(mut self, loaded: Result<T>) -> Result<T> {
        let copied = self.copier.take().map_or(Ok(()), |copier| {
            copier.join().unwrap_or_else(|payload| Err(Error::from_panic(&*payload)))
        });
        let is_at = |path: &Path, version: Version| {
            path.metadata().is_ok_and(|now| Version::from(now) == version)
        };
        if let Some((path, _)) = self.versions.iter().find(|(path, then)| !is_at(path, *then)) {
            return Err(changed(path));
        }
        self.files.values().filter_map(Weak::upgrade).try_for_each(|it| it.ensure_unwritten())?;
        loaded.and_then(|loaded| copied.map(|()| loaded))
    }
}

#[cfg(test)]
mod tests {
    use std::fs;

    use super::*;
    use crate::error::Code;

    fn snapshot() -> Snapshot {
        Snapshot::new(Arc::default(), Memory::budget(u64::MAX), true)
    }

    fn replace(path: &Path) {
        fs::copy(path, path.with_extension("new")).unwrap();
        fs::rename(path.with_extension("new"), path).unwrap();
    }

    fn overwrite(path: &Path) {
        let file = fs::File::options().write(true).open(path).unwrap();
        file.set_modified(std::time::UNIX_EPOCH).unwrap();
    }

    fn truncate(path: &Path) {
        fs::write(path, "").unwrap();
    }

    fn remove(path: &Path) {
        fs::remove_file(path).unwrap();
    }

    #[test]
    fn a_file_that_changes_during_the_load_is_named_and_one_that_changes_later_is_kept() {
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("saved_model.pb");
        for len in [10, SMALL as usize + 1] {
            for (change, is_during) in [replace, overwrite, truncate, remove]
                .into_iter()
                .flat_map(|change| [(change, true), (change, false)])
            {
                fs::write(&path, vec![7; len]).unwrap();
                let links = Links::of_saved_model(&path, folder.path(), &[]).unwrap();
                let mut snapshot = snapshot();
                let file = snapshot.open(path.clone(), &links).unwrap();
                if is_during {
                    change(&path);
                }
                snapshot.start_copying().unwrap();
                let outcome = snapshot.finish(Ok(file));
                if is_during {
                    let error = outcome.err().unwrap();
                    assert_eq!(error.code(), Code::Aborted, "{error}");
                    assert!(error.message().contains("saved_model.pb changed"), "{error}");
                } else {
                    change(&path);
                    assert!(outcome.unwrap().read_all().unwrap() == vec![7; len]);
                }
            }
        }
    }

    #[test]
    fn a_given_checkpoint_may_be_replaced_during_the_load_but_not_written() {
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("shard");
        let changes = [replace, remove, overwrite, truncate];
        let codes = changes.map(|change| {
            fs::write(&path, vec![7; SMALL as usize + 1]).unwrap();
            let mut snapshot = snapshot();
            let file = snapshot.open_given(path.clone()).unwrap();
            change(&path);
            snapshot.start_copying().unwrap();
            snapshot.finish(Ok(file)).err().map(|error| error.code())
        });
        assert_eq!(codes, [None, None, Some(Code::Aborted), Some(Code::Aborted)]);
    }
}
