//! A forest's files: protobufs, and sequences of records that may be compressed.

use std::io::{BufRead, BufReader, ErrorKind, Read};

use bytes::Bytes;
use flate2::read::GzDecoder;
use prost::Message;

use crate::error::{Error, Result, bail, ensure, error};
use crate::kernels::base::Context;
use crate::tensor::Reservation;

const MAX_HEADER: u64 = 256 << 20;
const MAX_RECORD: usize = 16 << 20;
/// How many times its size a header can take once it is decoded.
const DECODED_GROWTH: usize = 1 + size_of::<Bytes>() / 2;

/// Takes a file's length and contents.
pub type Reader<'a> = dyn FnMut(u64, &mut dyn Read) -> Result<()> + 'a;
/// Passes the file of a name to a reader, and adds the file's path to any error.
pub type Folder<'a> = dyn Fn(&str, &mut Reader) -> Result<()> + 'a;

pub fn damaged(what: impl std::fmt::Display) -> Error {
    error!(DataLoss, "the forest is damaged: {what}; export the model again")
}

/// Fails with [`damaged`] unless the condition holds.
macro_rules! ensure_sound {
    ($holds:expr, $($what:tt)+) => {
        if !$holds {
            return Err($crate::kernels::forest::files::damaged(format_args!($($what)+)));
        }
    };
}
pub(super) use ensure_sound;

/// Decodes a whole file. The reservation covers the message.
pub fn read_message<M: Message + Default>(
    folder: &Folder,
    name: &str,
    cx: &Context,
) -> Result<(M, Reservation)> {
    let (mut message, charge) = (M::default(), cx.reserve(0)?);
    folder(name, &mut |len, reader| {
        ensure!(len <= MAX_HEADER, "the file is larger than the limit of 256 MiB");
        charge.grow(len * DECODED_GROWTH as u64)?;
        let mut bytes = vec![0; len as usize];
        reader.read_exact(&mut bytes).map_err(read_error)?;
        message.merge(Bytes::from(bytes)).map_err(damaged)
    })?;
    Ok((message, charge))
}

/// Visits each record of what YDF calls a blob sequence.
pub fn read_records(file: &mut dyn Read, visit: &mut dyn FnMut(&[u8]) -> Result<()>) -> Result<()> {
    let mut header = [0; 8];
    file.read_exact(&mut header).map_err(read_error)?;
    let contents: &mut dyn Read = match header {
        [b'B', b'S', 0, 0, ..] | [b'B', b'S', 1, 0, 0, ..] => file,
        [b'B', b'S', 1, 0, 1, ..] => &mut GzDecoder::new(file),
        [b'B', b'S', ..] => bail!(Unimplemented, "this version of the format is not supported"),
        _ => return Err(damaged("the file is not a sequence of nodes")),
    };
    let (mut reader, mut record) = (BufReader::with_capacity(1 << 16, contents), Vec::new());
    while !reader.fill_buf().map_err(read_error)?.is_empty() {
        let mut len = [0; 4];
        reader.read_exact(&mut len).map_err(read_error)?;
        let len = u32::from_le_bytes(len) as usize;
        ensure_sound!(len <= MAX_RECORD, "a node is larger than the limit of 16 MiB");
        record.resize(len, 0);
        reader.read_exact(&mut record).map_err(read_error)?;
        visit(&record)?;
    }
    Ok(())
}

fn read_error(error: std::io::Error) -> Error {
    match error.kind() {
        ErrorKind::UnexpectedEof => damaged("the file is cut short"),
        ErrorKind::InvalidInput | ErrorKind::InvalidData => damaged(error),
        _ => Error::from_io(error),
    }
}
