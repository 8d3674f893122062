//! A checkpoint's index and data, with checksums ignored.
#![no_main]

use std::path::PathBuf;
use std::sync::LazyLock;

use tensorcast_fuzz::scratch;

const ONLY_SHARD: &str = "c.data-00000-of-00001";

/// The sharded seed has nine shards, which are all the same file here.
static FOLDER: LazyLock<PathBuf> = LazyLock::new(|| {
    let folder = scratch();
    std::fs::write(folder.join(ONLY_SHARD), []).unwrap();
    for id in 0..9 {
        let shard = folder.join(format!("c.data-0000{id}-of-00009"));
        std::fs::hard_link(folder.join(ONLY_SHARD), shard).unwrap();
    }
    folder
});

/// An input is the length of the data, the data and the index.
fn split(input: &[u8]) -> Option<(&[u8], &[u8])> {
    let (len, rest) = input.split_first_chunk()?;
    rest.split_at_checked(u16::from_le_bytes(*len).into())
}

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    if let Some((data, index)) = split(input) {
        std::fs::write(FOLDER.join(ONLY_SHARD), data).unwrap();
        std::fs::write(FOLDER.join("c.index"), index).unwrap();
        tensorcast::fuzzing::read_checkpoint(&FOLDER.join("c"));
    }
});
