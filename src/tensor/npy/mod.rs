//! numpy's `.npy` and `.npz` files.
//!
//! Reading covers what numpy writes for numbers, booleans and strings: either byte order, C or
//! Fortran order, and stored or compressed archives. `S` strings lose their padding, and `U`
//! strings become UTF-8. Pickled objects are refused.
//!
//! ```
//! use std::io::Cursor;
//! use tensorcast::{Tensor, npy};
//!
//! let ids = Tensor::from(vec![3i64, 1, 4]);
//! let mut file = Cursor::new(Vec::new());
//! npy::write_npz(&mut file, [("ids", &ids)])?;
//! assert_eq!(npy::read_npz(file)?, [("ids".to_owned(), ids)]);
//! # Ok::<(), tensorcast::Error>(())
//! ```

mod array;
mod header;

use std::collections::HashSet;
use std::io::{self, Read, Seek, Write};

pub use array::{read_npy, write_npy};
use zip::result::ZipError;
use zip::write::SimpleFileOptions;
use zip::{CompressionMethod, ZipArchive, ZipWriter};

use super::Tensor;
use crate::error::{Error, Result, ensure, error};

/// With its extension, a name is well within the 64 KiB of an entry in a zip file's directory.
const MAX_NAME: usize = 65_000;

/// Reads every array of an `.npz` archive, with its name, and verifies the checksums.
pub fn read_npz(reader: impl Read + Seek) -> Result<Vec<(String, Tensor)>> {
    let mut archive = ZipArchive::new(reader).map_err(zip_error)?;
    let mut arrays = Vec::new();
    for index in 0..archive.len() {
        let mut entry = archive.by_index(index).map_err(zip_error)?;
        let name = String::from_utf8_lossy(entry.name_raw()).into_owned();
        let name = name.strip_suffix(".npy").unwrap_or(&name).to_owned();
        let method = entry.compression();
        ensure!(
            matches!(method, CompressionMethod::Stored | CompressionMethod::Deflated),
            Unimplemented,
            "array {name:?} is compressed in a way that numpy never uses; write it with numpy.savez"
        );
        let tensor = read_npy(&mut entry).and_then(|tensor| {
            // The checksum is compared only at the end of the entry.
            io::copy(&mut entry, &mut io::sink()).map_err(|cause| error!(DataLoss, "{cause}"))?;
            Ok(tensor)
        });
        let tensor = tensor.map_err(|error| error.within(format_args!("array {name:?}")))?;
        arrays.push((name, tensor));
    }
    Ok(arrays)
}

/// Writes named arrays as `numpy.savez` does. See [`write_npy`] for the dtypes.
///
/// If an array or its name is refused, nothing has been written.
pub fn write_npz<'a>(
    writer: impl Write + Seek,
    arrays: impl IntoIterator<Item = (&'a str, &'a Tensor)>,
) -> Result<()> {
    let locate = |name: &str, error: Error| error.within(format_args!("array {name:?}"));
    // Everything is checked first. A `ZipWriter` that is dropped finishes its archive, which would
    // then pass for a whole one.
    let mut names = HashSet::new();
    let mut check = |name: &'a str, tensor| {
        ensure!(names.insert(name), "another array has that name");
        ensure!(!name.contains('\0'), "numpy would cut its name short at the NUL");
        ensure!(name.len() <= MAX_NAME, "its name is longer than the limit of {MAX_NAME} bytes");
        array::header_of(tensor)
    };
    let checked = arrays.into_iter().map(|(name, tensor)| {
        Ok((name, check(name, tensor).map_err(|error| locate(name, error))?, tensor))
    });
    let checked = checked.collect::<Result<Vec<_>>>()?;

    let mut archive = ZipWriter::new(writer);
    let options =
        SimpleFileOptions::default().compression_method(CompressionMethod::Stored).large_file(true);
    for (name, header, tensor) in checked {
        archive.start_file(format!("{name}.npy"), options).map_err(zip_error)?;
        array::write(&mut archive, &header, tensor).map_err(|error| locate(name, error))?;
    }
    archive.finish().map_err(zip_error)?.flush().map_err(Error::from_io)
}

fn zip_error(error: ZipError) -> Error {
    match error {
        ZipError::Io(error) => Error::from_io(error),
        ZipError::UnsupportedArchive(_) => error!(
            Unimplemented,
            "the archive is of a kind that numpy does not write ({error}); use numpy.savez"
        ),
        other => error!(DataLoss, "not a whole .npz archive ({other})"),
    }
}
