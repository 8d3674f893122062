//! Reads the records of a Riegeli file, which is the container of `saved_model.cpb`.
//!
//! The file is a sequence of chunks, interrupted by a block header at every 64 KiB.

use std::io::Read;

use bytes::{Buf, Bytes};
use highway::{HighwayHash, Key, PortableHash};
use prost::encoding::decode_varint;

use crate::error::{Error, Result, bail, ensure, error};
use crate::tensor::Reservation;

const BLOCK: usize = 1 << 16;
const BLOCK_HEADER: usize = 24;
const CHUNK_HEADER: usize = 40;

const SIGNATURE: u8 = b's';
const METADATA: u8 = b'm';
const PADDING: u8 = b'p';
const SIMPLE: u8 = b'r';

/// All that is decompressed counts against `charge`.
pub fn records(file: &[u8], charge: &Reservation) -> Result<Vec<Bytes>> {
    let (mut reader, mut records) = (Reader { file, position: 0 }, Vec::new());
    while reader.position < file.len() {
        let start = reader.position;
        let mut header = reader.read(CHUNK_HEADER as u64)?;
        verify(header.get_u64_le(), &header, start)?;
        let (size, hash) = (header.get_u64_le(), header.get_u64_le());
        let (kind, count) = (header.get_u8(), header.get_uint_le(7));
        ensure!(start > 0 || kind == SIGNATURE, DataLoss, "it has no Riegeli signature");
        let data = reader.read(size)?;
        verify(hash, &data, start)?;
        match kind {
            SIGNATURE | METADATA | PADDING => {}
            SIMPLE => split_simple(data, count, charge, &mut records)?,
            _ => {
                bail!(Unimplemented, "Riegeli chunks of type {:?} are not supported", kind as char)
            }
        }
        // A chunk is padded to a byte for each record, and never ends in or just after a header.
        let end = reader.position.max(start.saturating_add(count as usize));
        let offset = end % BLOCK;
        reader.position =
            end + if offset > 0 { (BLOCK_HEADER + 1).saturating_sub(offset) } else { 0 };
    }
    Ok(records)
}

struct Reader<'a> {
    file: &'a [u8],
    position: usize,
}

impl Reader<'_> {
    /// The next `len` bytes, without the block headers among them.
    fn read(&mut self, len: u64) -> Result<Bytes> {
        let len = usize::try_from(len).ok().filter(|&len| len <= self.file.len());
        let len = len.ok_or_else(truncated)?;
        let mut bytes = Vec::with_capacity(len);
        while bytes.len() < len {
            if self.position.is_multiple_of(BLOCK) {
                self.position += BLOCK_HEADER;
            }
            let end =
                (self.position + len - bytes.len()).min(self.position.next_multiple_of(BLOCK));
            bytes.extend_from_slice(self.file.get(self.position..end).ok_or_else(truncated)?);
            self.position = end;
        }
        Ok(bytes.into())
    }
}

fn truncated() -> Error {
    error!(DataLoss, "a chunk is cut short")
}

fn verify(expected: u64, bytes: &[u8], position: usize) -> Result<()> {
    let key =
        Key([*b"Riegeli/", *b"records\n", *b"Riegeli/", *b"records\n"].map(u64::from_le_bytes));
    let is_intact = cfg!(fuzzing) || PortableHash::new(key).hash64(bytes) == expected;
    ensure!(is_intact, DataLoss, "the chunk at byte {position} has a wrong checksum");
    Ok(())
}

fn length(bytes: &mut Bytes) -> Result<u64> {
    decode_varint(bytes).map_err(|_| truncated())
}

fn take(len: u64, bytes: &mut Bytes) -> Result<Bytes> {
    if len > bytes.len() as u64 { Err(truncated()) } else { Ok(bytes.split_to(len as usize)) }
}

/// A simple chunk has the records' lengths and then their contents, each compressed as a whole.
fn split_simple(
    mut data: Bytes,
    count: u64,
    charge: &Reservation,
    records: &mut Vec<Bytes>,
) -> Result<()> {
    let compression = data.try_get_u8().map_err(|_| truncated())?;
    let mut lengths = decompress(compression, take(length(&mut data)?, &mut data)?, charge)?;
    let mut contents = decompress(compression, data, charge)?;
    ensure!(count <= lengths.len() as u64, DataLoss, "a chunk has fewer records than it declares");
    charge.grow(count * size_of::<Bytes>() as u64)?;
    for _ in 0..count {
        records.push(take(length(&mut lengths)?, &mut contents)?);
    }
    Ok(())
}

fn decompress(compression: u8, mut data: Bytes, charge: &Reservation) -> Result<Bytes> {
    let size = if compression == 0 { data.len() as u64 } else { length(&mut data)? };
    charge.grow(size)?;
    let mut plain = Vec::new();
    let outcome = match compression {
        0 => return Ok(data),
        b'b' => {
            let decoder = brotli_decompressor::Decompressor::new(&data[..], 1 << 12);
            decoder.take(size).read_to_end(&mut plain)
        }
        b's' if snap::raw::decompress_len(&data).is_ok_and(|len| len as u64 == size) => {
            plain.resize(size as usize, 0);
            snap::raw::Decoder::new().decompress(&data, &mut plain).map_err(Into::into)
        }
        b's' => return Err(truncated()),
        b'z' => bail!(Unimplemented, "Zstandard compression is not supported; use Brotli"),
        _ => bail!(DataLoss, "a chunk has the unknown compression {compression}"),
    };
    let len = outcome.map_err(|cause| error!(DataLoss, "a chunk does not decompress: {cause}"))?;
    if len as u64 == size { Ok(plain.into()) } else { Err(truncated()) }
}
