//! A file that is read at offsets: at first the original, and then perhaps a private copy.

use std::fs::File;
use std::io::{self, Read};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use arc_swap::ArcSwap;

use super::spool::{PrivateCopy, Spool};
use super::system::{ReadAt, Version, open_without_links};
use crate::error::{Error, Result, ensure, error};
use crate::tensor::{Memory, Reservation};

const LFS_POINTER: &[u8; 24] = b"version https://git-lfs.";
/// Protobuf's own limit on a message.
const MAX_WHOLE_FILE: u64 = 2 << 30;

/// A regular file that has its real contents, and is not a Git LFS pointer. The file stays readable
/// if it is unlinked or replaced.
pub struct OpenFile {
    pub path: PathBuf,
    pub len: u64,
    version: Version,
    contents: ArcSwap<Contents>,
}

enum Contents {
    Original(File),
    Copy(PrivateCopy),
}

pub(super) fn changed(path: &Path) -> Error {
    error!(
        Aborted,
        "{} changed while the model was loading; load it again once its files are all in place",
        path.display()
    )
}

impl OpenFile {
    /// Opens a path that the user gave, wherever it leads.
    pub fn open(path: PathBuf) -> Result<Arc<Self>> {
        Self::open_by(path, |path| File::open(path))
    }

    /// Opens `real`, which is `path` without its links.
    pub(super) fn open_resolved(path: PathBuf, real: &Path) -> Result<Arc<Self>> {
        Self::open_by(path, |_| open_without_links(real))
    }

    fn open_by(path: PathBuf, open: impl FnOnce(&Path) -> io::Result<File>) -> Result<Arc<Self>> {
        let failed = |error| Error::in_file(&path, error);
        // Checked first, because opening a pipe would block.
        let is_file = path.metadata().map_err(failed)?.is_file();
        ensure!(is_file, "{} is not a regular file", path.display());
        let (file, mut start) = (open(&path).map_err(failed)?, [0; LFS_POINTER.len()]);
        let metadata = file.metadata().map_err(failed)?;
        ensure!(
            ReadAt(&file, 0).read_exact(&mut start).is_err() || start != *LFS_POINTER,
            DataLoss,
            "{} is only a Git LFS pointer; fetch the file with `git lfs pull`",
            path.display()
        );
        let contents = ArcSwap::from_pointee(Contents::Original(file));
        Ok(Arc::new(Self { path, len: metadata.len(), version: metadata.into(), contents }))
    }

    /// Switches to a private copy, and closes the original. Copying stops once no one else holds
    /// the file.
    pub(super) fn copy_to(self: &Arc<Self>, spool: &Spool, budget: &Memory) -> Result<()> {
        let Contents::Original(file) = &*self.contents.load_full() else { return Ok(()) };
        let copy = spool.store(file, self.len, budget, &|| Arc::strong_count(self) > 1);
        self.ensure_unwritten()?;
        let copy = copy.map_err(|error| error.within(self.path.display()))?;
        self.contents.store(Arc::new(Contents::Copy(copy)));
        Ok(())
    }

    /// Fails if reads go to an original that has been written since it was opened.
    pub(super) fn ensure_unwritten(&self) -> Result<()> {
        let Contents::Original(file) = &**self.contents.load() else { return Ok(()) };
        let now = file.metadata().map_err(|error| Error::in_file(&self.path, error))?;
        let is_same = Version::from(now).contents == self.version.contents;
        if is_same { Ok(()) } else { Err(changed(&self.path)) }
    }

    /// Passes `read` the `len` bytes at `offset`, and adds the file's path to any error.
    pub fn read_at<T>(
        &self,
        offset: u64,
        len: u64,
        read: impl FnOnce(&mut dyn Read) -> Result<T>,
    ) -> Result<T> {
        // Reads are clamped, since the bytes after a copy belong to another model.
        let (offset, len) = (offset.min(self.len), len.min(self.len.saturating_sub(offset)));
        let outcome = match &*self.contents.load_full() {
            Contents::Original(file) => read(&mut ReadAt(file, offset).take(len)),
            Contents::Copy(copy) => read(&mut copy.reader(offset).take(len)),
        };
        outcome.map_err(|error| error.within(self.path.display()))
    }

    pub fn read_all(&self) -> Result<Vec<u8>> {
        self.read_at(0, self.len, |reader| {
            ensure!(self.len <= MAX_WHOLE_FILE, "the file is larger than the limit of 2 GiB");
            read_bytes(reader, self.len)
        })
    }

    /// Reads the whole file, if the budget has room for it.
    pub fn read_counted(&self, budget: &Memory) -> Result<(Vec<u8>, Reservation)> {
        let charge = budget.reserve(if self.len <= MAX_WHOLE_FILE { self.len } else { 0 });
        let charge = charge.map_err(|error| error.within(self.path.display()))?;
        Ok((self.read_all()?, charge))
    }
}

pub fn read_bytes(reader: &mut dyn Read, len: u64) -> Result<Vec<u8>> {
    let mut bytes = bytemuck::allocation::try_zeroed_vec(len as usize)
        .map_err(|()| error!(ResourceExhausted, "cannot allocate {len} bytes"))?;
    reader.read_exact(&mut bytes).map_err(Error::from_io)?;
    Ok(bytes)
}
