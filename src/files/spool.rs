//! Private copies of files, in one unlinked temporary file for all the models of a runtime.

use std::collections::BTreeMap;
use std::fs::File;
use std::io::{self, Read, Write};
use std::ops::Range;
use std::path::PathBuf;
use std::sync::{Arc, OnceLock, Weak};

use parking_lot::Mutex;
use tokio::sync::Semaphore;

use super::open::read_bytes;
use super::system::{self, ReadAt, WriteAt};
use crate::error::{Error, Result, ensure};
use crate::tensor::{Memory, Reservation};

/// Copies start at multiples of this, since only whole blocks can be shared or freed.
const BLOCK: u64 = 4096;
const KERNEL_CHUNK: u64 = 16 << 20;
const BUFFER: u64 = 256 << 10;
const MAX_BACKGROUND_COPIES: usize = 32;

pub struct Spool {
    /// The temporary folders, in the order in which they are tried.
    folders: OnceLock<Vec<TempFolder>>,
    /// A permit for each original that stays open until its copy is made.
    pub(super) descriptors: Arc<Semaphore>,
}

struct TempFolder {
    path: PathBuf,
    is_in_memory: bool,
    /// The folder's temporary file, which is closed when its last copy is dropped.
    file: Mutex<Weak<TempFile>>,
}

struct TempFile {
    file: File,
    space: Mutex<FreeList>,
}

#[derive(Default)]
struct FreeList {
    end: u64,
    /// The end of each unused range, keyed by its start. No gap touches another gap or the end of
    /// the file.
    gaps: BTreeMap<u64, u64>,
}

/// A range of a temporary file, which is freed when the extent is dropped.
struct Extent {
    file: Arc<TempFile>,
    range: Range<u64>,
}

/// The copy of one file.
pub struct PrivateCopy {
    location: CopyLocation,
    /// The reservation for a copy that takes memory rather than disk.
    _reservation: Option<Reservation>,
}

enum CopyLocation {
    File(Extent),
    Heap(Vec<u8>),
}

impl Default for Spool {
    fn default() -> Self {
        let descriptors = Arc::new(Semaphore::new(MAX_BACKGROUND_COPIES));
        Self { folders: OnceLock::new(), descriptors }
    }
}

impl Spool {
    fn folders(&self) -> &[TempFolder] {
        self.folders.get_or_init(|| {
            let paths = [std::env::temp_dir()].into_iter();
            let paths = paths.chain(cfg!(unix).then(|| "/var/tmp".into()));
            let mut folders = Vec::from_iter(paths.map(TempFolder::new));
            folders.sort_by_key(|folder| folder.is_in_memory);
            folders
        })
    }

    /// Copies the file to the first folder that has room for it, or else to the heap.
    pub(super) fn store(
        &self,
        from: &File,
        len: u64,
        budget: &Memory,
        is_wanted: &dyn Fn() -> bool,
    ) -> Result<PrivateCopy> {
        let reserve = || {
            budget.reserve(len).map_err(|error| {
                error.within(
                    "no temporary folder on a disk has room for the model's copy of it, so set \
                     TMPDIR to one that has, or load with `copy_files(false)`",
                )
            })
        };
        for folder in self.folders() {
            let reservation = folder.is_in_memory.then(reserve).transpose()?;
            match folder.allocate(len).and_then(|to| to.fill(from, len, is_wanted).map(|()| to)) {
                Ok(extent) => {
                    return Ok(PrivateCopy {
                        location: CopyLocation::File(extent),
                        _reservation: reservation,
                    });
                }
                Err(error) => tracing::debug!(folder = ?folder.path, %error, "no copy was made"),
            }
            ensure!(is_wanted(), Cancelled, "the load was given up");
        }
        let reservation = Some(reserve()?);
        Ok(PrivateCopy {
            location: CopyLocation::Heap(read_bytes(&mut ReadAt(from, 0), len)?),
            _reservation: reservation,
        })
    }
}

impl TempFolder {
    fn new(path: PathBuf) -> Self {
        Self { is_in_memory: system::is_in_memory(&path), path, file: Mutex::default() }
    }

    fn file(&self) -> io::Result<Arc<TempFile>> {
        let mut known = self.file.lock();
        if let Some(file) = known.upgrade() {
            return Ok(file);
        }
        let file = tempfile::tempfile_in(&self.path)?;
        let file = Arc::new(TempFile { file, space: Mutex::default() });
        *known = Arc::downgrade(&file);
        Ok(file)
    }

    fn allocate(&self, len: u64) -> Result<Extent> {
        let file = self.file().map_err(Error::from_io)?;
        // Other programs need the disk too.
        let fits = system::free_space(&file.file).is_none_or(|free| len <= free - free / 8);
        ensure!(fits, ResourceExhausted, "{len} bytes would all but fill it");
        let range = file.space.lock().take(len.max(1).next_multiple_of(BLOCK));
        let extent = Extent { file, range };
        let is_allowed = system::file_size_limit().is_none_or(|limit| extent.range.end <= limit);
        ensure!(is_allowed, ResourceExhausted, "the process may not write so large a file");
        Ok(extent)
    }
}

impl FreeList {
    fn take(&mut self, len: u64) -> Range<u64> {
        let Some((&start, &end)) = self.gaps.iter().find(|&(start, end)| end - start >= len) else {
            self.end += len;
            return self.end - len..self.end;
        };
        self.gaps.remove(&start);
        self.gaps.extend((start + len < end).then_some((start + len, end)));
        start..start + len
    }

    fn give_back(&mut self, Range { start, end }: Range<u64>) {
        let before = self.gaps.range(..start).next_back().filter(|(_, end)| **end == start);
        let start = before.map_or(start, |(&start, _)| start);
        let end = self.gaps.remove(&end).unwrap_or(end);
        if end == self.end {
            self.gaps.remove(&start);
            self.end = start;
        } else {
            self.gaps.insert(start, end);
        }
    }
}

impl Extent {
    fn fill(&self, from: &File, len: u64, is_wanted: &dyn Fn() -> bool) -> Result<()> {
        let (to, mut done, mut buffer) = (&self.file.file, 0, Vec::new());
        while done < len {
            ensure!(is_wanted(), Cancelled, "the load was given up");
            let (chunk, offset) = (done..len.min(done + KERNEL_CHUNK), self.range.start + done);
            // A buffer is allocated only once the kernel has declined to copy.
            let mut count =
                if buffer.is_empty() { system::copy_in_kernel(from, chunk, to, offset) } else { 0 };
            if count == 0 {
                count = BUFFER.min(len - done);
                buffer.resize(count as usize, 0);
                ReadAt(from, done).read_exact(&mut buffer).map_err(Error::from_io)?;
                WriteAt(to, offset).write_all(&buffer).map_err(Error::from_io)?;
            }
            done += count;
        }
        Ok(())
    }
}

impl Drop for Extent {
    fn drop(&mut self) {
        system::punch_hole(&self.file.file, self.range.clone());
        self.file.space.lock().give_back(self.range.clone());
    }
}

impl PrivateCopy {
    /// Returns a reader of the copy. The offset must lie within the copy, and the caller must stop
    /// at the copy's end.
    pub(super) fn reader(&self, offset: u64) -> Box<dyn Read + '_> {
        match &self.location {
            CopyLocation::File(Extent { file, range }) => {
                Box::new(ReadAt(&file.file, range.start + offset))
            }
            CopyLocation::Heap(bytes) => Box::new(&bytes[offset as usize..]),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::error::Code;

    fn spool(folders: impl IntoIterator<Item = (PathBuf, bool)>) -> Spool {
        let folder = |(path, is_in_memory)| TempFolder { is_in_memory, ..TempFolder::new(path) };
        Spool {
            folders: Vec::from_iter(folders.into_iter().map(folder)).into(),
            ..Spool::default()
        }
    }

    fn store(spool: &Spool, bytes: &[u8], budget: &Memory) -> Result<PrivateCopy> {
        let mut file = tempfile::tempfile().unwrap();
        file.write_all(bytes).unwrap();
        spool.store(&file, bytes.len() as u64, budget, &|| true)
    }

    #[test]
    fn copies_that_come_and_go_keep_their_bytes_and_reuse_the_space() {
        let (spool, budget) = (spool([(std::env::temp_dir(), false)]), Memory::budget(0));
        let (mut rng, mut kept) = (fastrand::Rng::with_seed(1), Vec::new());
        let file = spool.folders()[0].file().unwrap();
        for _ in 0..400 {
            let mut bytes = vec![0; rng.usize(..4 * BLOCK as usize)];
            rng.fill(&mut bytes);
            kept.push((store(&spool, &bytes, &budget).unwrap(), bytes));
            if kept.len() > 8 {
                let (copy, bytes) = kept.swap_remove(rng.usize(..kept.len()));
                assert_eq!(read_bytes(&mut copy.reader(0), bytes.len() as u64).unwrap(), bytes);
            }
        }
        // The bound allows for nine copies and the gaps before them, each of at most four blocks
        // when the file last grew.
        assert!(file.file.metadata().unwrap().len() <= 18 * 4 * BLOCK);
        drop(kept);
        let space = file.space.lock();
        assert_eq!((space.end, space.gaps.len()), (0, 0));
    }

    #[test]
    fn a_copy_counts_against_the_budget_unless_it_is_on_a_disk() {
        let (good, missing) = (std::env::temp_dir(), PathBuf::from("/no/such/folder"));
        for (folders, used) in [
            (vec![(missing.clone(), false), (good.clone(), false)], 0),
            (vec![(missing.clone(), false), (good, true)], 6),
            (vec![(missing, true)], 6),
        ] {
            let (spool, budget) = (spool(folders), Memory::budget(10));
            let copy = store(&spool, b"abcdef", &budget).unwrap();
            assert_eq!(read_bytes(&mut copy.reader(2), 4).unwrap(), b"cdef");
            assert_eq!(budget.used(), used);
            let refusal = store(&spool, b"abcdef", &budget).err();
            let refusal = refusal.map(|error| (error.code(), error.message().contains("TMPDIR")));
            assert_eq!(refusal, (used > 0).then_some((Code::ResourceExhausted, true)));
            drop(copy);
            assert_eq!(budget.used(), 0);
        }
    }
}
