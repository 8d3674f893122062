//! The file operations that differ between operating systems.

use std::fs::{File, Metadata};
use std::io::{self, Read};
use std::time::SystemTime;

pub use calls::*;

/// Reads from an offset of its own, so that threads can share the file.
pub struct ReadAt<'a>(pub &'a File, pub u64);

impl Read for ReadAt<'_> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        #[cfg(unix)]
        let count = std::os::unix::fs::FileExt::read_at(self.0, buffer, self.1)?;
        #[cfg(windows)]
        let count = std::os::windows::fs::FileExt::seek_read(self.0, buffer, self.1)?;
        self.1 += count as u64;
        Ok(count)
    }
}

/// Writes at an offset of its own, so that threads can share the file.
pub struct WriteAt<'a>(pub &'a File, pub u64);

impl io::Write for WriteAt<'_> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        #[cfg(unix)]
        let count = std::os::unix::fs::FileExt::write_at(self.0, bytes, self.1)?;
        #[cfg(windows)]
        let count = std::os::windows::fs::FileExt::seek_write(self.0, bytes, self.1)?;
        self.1 += count as u64;
        Ok(count)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

/// What tells one version of a file from another.
#[derive(Clone, Copy, PartialEq)]
pub struct Version {
    /// The length and the time of the last write, which survive a rename or a deletion.
    pub contents: (u64, Option<SystemTime>),
    /// A copy may be given the old time of writing, but not the old inode and time of change.
    #[cfg(unix)]
    inode: (u64, i64, i64),
}

impl From<Metadata> for Version {
    fn from(metadata: Metadata) -> Self {
        #[cfg(unix)]
        use std::os::unix::fs::MetadataExt;
        Self {
            contents: (metadata.len(), metadata.modified().ok()),
            #[cfg(unix)]
            inode: (metadata.ino(), metadata.ctime(), metadata.ctime_nsec()),
        }
    }
}

/// Whether anyone may put a file in the folder, as in `/tmp`.
#[cfg(unix)]
pub fn is_public(folder: &Metadata) -> bool {
    const STICKY_AND_WRITABLE: u32 = 0o1002;
    std::os::unix::fs::MetadataExt::mode(folder) & STICKY_AND_WRITABLE == STICKY_AND_WRITABLE
}

#[cfg(not(unix))]
pub fn is_public(_: &Metadata) -> bool {
    false
}

#[cfg(target_os = "linux")]
mod calls {
    use std::fs::File;
    use std::io;
    use std::ops::Range;
    use std::path::Path;

    use rustix::fs::{self, FallocateFlags, Mode, OFlags, ResolveFlags};
    use rustix::io::Errno;
    use rustix::process::{Resource, getrlimit};

    /// Opens a path that had no links when it was checked, and fails if it has gained one.
    pub fn open_without_links(path: &Path) -> io::Result<File> {
        let flags = OFlags::RDONLY | OFlags::CLOEXEC | OFlags::NONBLOCK | OFlags::NOFOLLOW;
        let opened =
            match fs::openat2(fs::CWD, path, flags, Mode::empty(), ResolveFlags::NO_SYMLINKS) {
                // Old kernels and some sandboxes lack the call.
                Err(Errno::NOSYS | Errno::PERM) => fs::open(path, flags, Mode::empty()),
                opened => opened,
            };
        Ok(opened?.into())
    }

    /// Whether the folder's files take memory rather than disk.
    pub fn is_in_memory(folder: &Path) -> bool {
        const TMPFS_AND_RAMFS: [u32; 2] = [0x0102_1994, 0x8584_58f6];
        fs::statfs(folder).is_ok_and(|system| TMPFS_AND_RAMFS.contains(&(system.f_type as u32)))
    }

    pub fn free_space(file: &File) -> Option<u64> {
        let system = fs::fstatvfs(file).ok().filter(|system| system.f_blocks > 0)?;
        Some(system.f_bavail.saturating_mul(system.f_frsize))
    }

    /// Returns the process's limit on a file's size. A write past the limit would end the process
    /// by a signal.
    pub fn file_size_limit() -> Option<u64> {
        getrlimit(Resource::Fsize).current
    }

    /// Copies as much of a range as the kernel will to `offset` in another file, and returns the
    /// number of bytes. Some file systems then share the blocks.
    pub fn copy_in_kernel(from: &File, range: Range<u64>, to: &File, mut offset: u64) -> u64 {
        let (mut start, len) = (range.start, (range.end - range.start) as usize);
        let count = fs::copy_file_range(from, Some(&mut start), to, Some(&mut offset), len);
        count.unwrap_or(0) as u64
    }

    /// Frees the blocks of a range, if the file system can.
    pub fn punch_hole(file: &File, range: Range<u64>) {
        let flags = FallocateFlags::PUNCH_HOLE | FallocateFlags::KEEP_SIZE;
        fs::fallocate(file, flags, range.start, range.end - range.start).ok();
    }
}

#[cfg(not(target_os = "linux"))]
mod calls {
    use std::fs::File;
    use std::io;
    use std::ops::Range;
    use std::path::Path;

    pub fn open_without_links(path: &Path) -> io::Result<File> {
        File::open(path)
    }

    pub fn is_in_memory(_: &Path) -> bool {
        false
    }

    pub fn free_space(_: &File) -> Option<u64> {
        None
    }

    pub fn file_size_limit() -> Option<u64> {
        None
    }

    pub fn copy_in_kernel(_: &File, _: Range<u64>, _: &File, _: u64) -> u64 {
        0
    }

    pub fn punch_hole(_: &File, _: Range<u64>) {}
}
