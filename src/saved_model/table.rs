//! The sorted table, in LevelDB's format, that indexes a tensor bundle.

use std::borrow::Cow;

use prost::encoding::{decode_varint, encode_varint};

use crate::error::{Error, Result, bail, ensure, error};

const FOOTER_LEN: usize = 48;
const MAGIC: u64 = 0xdb47_7524_8b80_fb57;
/// The limit on an index's decoded size, far above any real index. Shared key prefixes and Snappy
/// let a small file claim much more.
const MAX_DECODED: usize = 1 << 30;
/// Snappy's longest copy takes three bytes, and gives 64.
const MAX_SNAPPY_RATIO: usize = 22;

/// Checksums are stored scrambled, so that a checksum of data that holds checksums stays strong.
pub fn mask(crc: u32) -> u32 {
    crc.rotate_right(15).wrapping_add(0xa282_ead8)
}

/// Checks a stored checksum. Fuzzing skips the check, since a fuzzer could not guess a checksum and
/// would never reach the code behind it.
pub fn matches_stored(crc: u32, stored: u32) -> bool {
    cfg!(fuzzing) || mask(crc) == stored
}

/// Visits every key and value in order, verifying each block's checksum.
pub fn for_each_entry(
    file: &[u8],
    mut visit: impl FnMut(&[u8], &[u8]) -> Result<()>,
) -> Result<()> {
    let footer =
        file.last_chunk::<FOOTER_LEN>().filter(|footer| footer.ends_with(&MAGIC.to_le_bytes()));
    let Some(footer) = footer else {
        bail!(DataLoss, "the file is truncated or is not a checkpoint index")
    };
    let mut handles = &footer[..];
    let _metaindex = (varint(&mut handles)?, varint(&mut handles)?);
    let mut decoded = 0;
    let mut count = |bytes: usize| {
        decoded += bytes;
        ensure!(decoded <= MAX_DECODED, DataLoss, "the index is larger than the limit of 1 GiB");
        Ok(())
    };
    for_each_in_block(&block(file, &mut handles)?, |_, mut handle| {
        let entries = block(file, &mut handle)?;
        count(entries.len())?;
        for_each_in_block(&entries, |key, value| count(key.len()).and_then(|()| visit(key, value)))
    })
}

/// Encodes a table of entries that are in the order of their keys.
pub fn encode(entries: &[(Vec<u8>, Vec<u8>)]) -> Vec<u8> {
    const ENTRIES_PER_BLOCK: usize = 256;
    let mut file = Vec::new();
    let handle_of = |block: &[(Vec<u8>, Vec<u8>)]| {
        (block[block.len() - 1].0.clone(), append_block(&mut file, block))
    };
    let index = Vec::from_iter(entries.chunks(ENTRIES_PER_BLOCK).map(handle_of));
    let mut footer = [append_block(&mut file, &[]), append_block(&mut file, &index)].concat();
    footer.resize(FOOTER_LEN - size_of_val(&MAGIC), 0);
    [file, footer, MAGIC.to_le_bytes().into()].concat()
}

/// Writes each key in full, so each is a restart point. Returns the block's handle.
fn append_block(file: &mut Vec<u8>, entries: &[(Vec<u8>, Vec<u8>)]) -> Vec<u8> {
    let (start, mut restarts) = (file.len(), vec![0u32]);
    for (key, value) in entries {
        restarts.extend(Some((file.len() - start) as u32).filter(|&offset| offset > 0));
        [0, key.len(), value.len()]
            .into_iter()
            .for_each(|number| encode_varint(number as u64, file));
        file.extend(key.iter().chain(value));
    }
    restarts.push(restarts.len() as u32);
    file.extend_from_slice(bytemuck::cast_slice(&restarts));
    let mut handle = Vec::new();
    [start, file.len() - start]
        .into_iter()
        .for_each(|number| encode_varint(number as u64, &mut handle));
    file.push(0);
    file.extend(mask(crc32c::crc32c(&file[start..])).to_le_bytes());
    handle
}

fn malformed() -> Error {
    error!(DataLoss, "a block of the index is malformed")
}

fn varint(bytes: &mut &[u8]) -> Result<usize> {
    decode_varint(bytes).ok().and_then(|value| value.try_into().ok()).ok_or_else(malformed)
}

/// The block that `handle` points at, decompressed.
fn block<'a>(file: &'a [u8], handle: &mut &[u8]) -> Result<Cow<'a, [u8]>> {
    let (offset, size) = (varint(handle)?, varint(handle)?);
    let (stored, rest) =
        file.get(offset..).and_then(|rest| rest.split_at_checked(size)).ok_or_else(malformed)?;
    let &[compression, ref checksum @ ..] = rest.first_chunk::<5>().ok_or_else(malformed)?;
    let computed = crc32c::crc32c_append(crc32c::crc32c(stored), &[compression]);
    ensure!(
        matches_stored(computed, u32::from_le_bytes(*checksum)),
        DataLoss,
        "a block of the index fails its checksum"
    );
    let is_possible = |len: usize| len <= MAX_DECODED.min(MAX_SNAPPY_RATIO * stored.len());
    match compression {
        0 => Ok(stored.into()),
        1 if snap::raw::decompress_len(stored).is_ok_and(is_possible) => snap::raw::Decoder::new()
            .decompress_vec(stored)
            .map(Cow::Owned)
            .map_err(|_| malformed()),
        _ => Err(malformed()),
    }
}

fn for_each_in_block(
    block: &[u8],
    mut visit: impl FnMut(&[u8], &[u8]) -> Result<()>,
) -> Result<()> {
    let (rest, restarts) = block.split_last_chunk::<4>().ok_or_else(malformed)?;
    let restart_bytes = (u32::from_le_bytes(*restarts) as usize).saturating_mul(4);
    let mut entries = &rest[..rest.len().checked_sub(restart_bytes).ok_or_else(malformed)?];
    let mut key = Vec::new();
    while !entries.is_empty() {
        let (shared, fresh, value_len) =
            (varint(&mut entries)?, varint(&mut entries)?, varint(&mut entries)?);
        if shared > key.len() {
            return Err(malformed());
        }
        key.truncate(shared);
        key.extend_from_slice(entries.split_off(..fresh).ok_or_else(malformed)?);
        visit(&key, entries.split_off(..value_len).ok_or_else(malformed)?)?;
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Appends a Snappy block with one restart point, and returns its handle.
    fn append_block(file: &mut Vec<u8>, entries: &[u8]) -> [u8; 2] {
        let block = [entries, &[0, 0, 0, 0, 1, 0, 0, 0]].concat();
        let mut stored = snap::raw::Encoder::new().compress_vec(&block).unwrap();
        let handle = [file.len() as u8, stored.len() as u8];
        stored.push(1);
        file.extend([&stored[..], &mask(crc32c::crc32c(&stored)).to_le_bytes()].concat());
        handle
    }

    #[test]
    fn reads_compressed_blocks_and_shared_prefixes() {
        let mut file = Vec::new();
        let data = append_block(&mut file, b"\x00\x04\x01biasA\x02\x01\x02nBC");
        let index = append_block(&mut file, &[&b"\x00\x01\x02c"[..], &data].concat());
        file.extend([&[0, 0][..], &index, &[0; 36], &MAGIC.to_le_bytes()].concat());

        let mut entries = Vec::new();
        let record = |key: &[u8], value: &[u8]| {
            entries.push(format!("{}={}", key.escape_ascii(), value.escape_ascii()));
            Ok(())
        };
        for_each_entry(&file, record).unwrap();
        assert_eq!(entries, ["bias=A", "bin=BC"]);
    }
}
