//! Writes a tensor bundle in such a way that the previous bundle stays whole until the new one is
//! complete.
//!
//! A bundle is several files, and only one file can be replaced atomically. The names of the data
//! files include the number of shards, which the index gives. So a new bundle gets a different
//! number of shards than the old bundle, and replacing the index switches from the old to the new.

use std::fs::{self, File};
use std::io::{BufWriter, Write};
use std::path::Path;

use prost::Message;
use prost::encoding::encode_varint;

use super::bundle::{Bundle, VERSION, shard_path, with_suffix};
use super::slices::{self, Region};
use super::table::{self, mask};
use crate::error::{Error, Result, ensure};
use crate::graph::{encode_dtype, encode_shape};
use crate::proto::{BundleEntryProto, BundleHeaderProto, BundleVersion};
use crate::tensor::{DType, Tensor};

/// Writes a bundle, holding only one tensor at a time. Each tensor is cut into the slices that it
/// has in `original`, since for some dtypes TensorFlow restores a partitioned variable from no
/// other slices.
pub fn write_bundle(
    prefix: &Path,
    original: Option<&Bundle>,
    tensors: impl Iterator<Item = Result<(Vec<u8>, Tensor)>>,
) -> Result<()> {
    let is_folder = prefix.is_dir() || prefix.as_os_str().as_encoded_bytes().ends_with(b"/");
    ensure!(
        !is_folder,
        "{} is a folder; give a prefix for the files, such as {}",
        prefix.display(),
        prefix.join("checkpoint").display()
    );
    let folder =
        prefix.parent().filter(|folder| !folder.as_os_str().is_empty()).unwrap_or(Path::new("."));
    fs::create_dir_all(folder).map_err(|error| Error::in_file(folder, error))?;
    // A lock on the folder keeps two savers apart. Not every system can open or lock a folder.
    let lock = File::open(folder).inspect(|folder| drop(folder.lock()));
    let sync = || lock.iter().for_each(|folder| drop(folder.sync_all()));

    let old_count = Bundle::open(prefix).map_or(0, |old| old.shard_count());
    let count = if old_count == 1 { 2 } else { 1 };
    let header = BundleHeaderProto {
        num_shards: count,
        endianness: 0,
        version: Some(BundleVersion { producer: VERSION, ..BundleVersion::default() }),
    };
    let mut index = vec![(Vec::new(), header.encode_to_vec())];
    replace(&shard_path(prefix, 0, count), |writer| {
        let mut offset = 0;
        let mut append = |tensor: &Tensor| {
            write_tensor(writer, tensor, offset).inspect(|entry| offset += entry.size)
        };
        for tensor in tensors {
            let (key, tensor) = tensor?;
            let layout = original.map_or(Vec::new(), |it| it.slices_of(&key, tensor.shape()));
            let mut entry = if layout.is_empty() { append(&tensor)? } else { describe(&tensor) };
            // A quantized variable is held as plain integers, which TensorFlow would not restore.
            let stored = original.and_then(|it| it.type_carried_by(&key, tensor.dtype()));
            entry.dtype = stored.unwrap_or(entry.dtype);
            for (slice, region) in layout {
                let mut part = Tensor::zeros(tensor.dtype(), &region.shape)?;
                slices::copy_overlap(&tensor, &Region::whole(tensor.shape()), &mut part, &region)?;
                let part = BundleEntryProto { dtype: entry.dtype, ..append(&part)? };
                index.push((slices::key(&key, slice), part.encode_to_vec()));
                entry.slices.push(slice.clone());
            }
            index.push((key, entry.encode_to_vec()));
        }
        Ok(())
    })?;
    index.sort();
    (1..count).try_for_each(|id| replace(&shard_path(prefix, id, count), |_| Ok(())))?;
    sync();
    replace(&with_suffix(prefix, ".index"), |writer| {
        writer.write_all(&table::encode(&index)).map_err(Error::from_io)
    })?;
    sync();
    (0..old_count).for_each(|id| drop(fs::remove_file(shard_path(prefix, id, old_count))));
    Ok(())
}

/// The temporary file has a fixed name, so that the next save clears what a killed save left.
fn replace(path: &Path, write: impl FnOnce(&mut dyn Write) -> Result<()>) -> Result<()> {
    let temporary = with_suffix(path, ".partial");
    let fill = || {
        drop(fs::remove_file(&temporary));
        let mut writer = BufWriter::new(File::create_new(&temporary).map_err(Error::from_io)?);
        write(&mut writer)?;
        writer
            .flush()
            .and_then(|()| writer.get_ref().sync_all())
            .and_then(|()| fs::rename(&temporary, path))
            .map_err(Error::from_io)
    };
    fill()
        .inspect_err(|_| drop(fs::remove_file(&temporary)))
        .map_err(|error| error.within(path.display()))
}

fn write_tensor(writer: &mut dyn Write, tensor: &Tensor, offset: u64) -> Result<BundleEntryProto> {
    let strings =
        (tensor.dtype() == DType::String).then(|| encode_strings(tensor.words())).transpose()?;
    let (bytes, checksum) = match &strings {
        Some((bytes, checksum)) => (&bytes[..], *checksum),
        None => (tensor.raw()?, crc32c::crc32c(tensor.raw()?)),
    };
    writer.write_all(bytes).map_err(Error::from_io)?;
    let (size, crc32c) = (bytes.len() as u64, mask(checksum));
    Ok(BundleEntryProto { offset, size, crc32c, ..describe(tensor) })
}

fn describe(tensor: &Tensor) -> BundleEntryProto {
    BundleEntryProto {
        dtype: encode_dtype(tensor.dtype()),
        shape: Some(encode_shape(&tensor.shape().into())),
        ..BundleEntryProto::default()
    }
}

/// Encodes the lengths, their checksum and the strings. Also returns the checksum of the entry.
fn encode_strings(strings: &[Vec<u8>]) -> Result<(Vec<u8>, u32)> {
    let (mut bytes, mut of_lengths) = (Vec::new(), 0);
    for string in strings {
        ensure!(string.len() <= u32::MAX as usize, Unimplemented, "a string is longer than 4 GiB");
        encode_varint(string.len() as u64, &mut bytes);
        of_lengths = crc32c::crc32c_append(of_lengths, &(string.len() as u32).to_le_bytes());
    }
    let start = bytes.len();
    bytes.extend(mask(of_lengths).to_le_bytes());
    strings.iter().for_each(|string| bytes.extend_from_slice(string));
    let checksum = crc32c::crc32c_append(of_lengths, &bytes[start..]);
    Ok((bytes, checksum))
}
