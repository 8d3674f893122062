//! The tensor bundle: a checkpoint's index and data shards.

use std::collections::HashMap;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use prost::Message;
use prost::encoding::decode_varint;

use super::slices::{self, Region};
use super::table::{self, matches_stored};
use crate::error::{Error, Result, bail, ensure, error};
use crate::files::{OpenFile, read_bytes};
use crate::graph::{decode_carrier, decode_shape};
use crate::proto::{BundleEntryProto, BundleHeaderProto, TensorSliceProto};
use crate::tensor::{DType, Memory, Shape, Tensor, element_count};

/// The version of the format, which TensorFlow has never changed.
pub const VERSION: i32 = 1;

/// Some or all of a tensor in a checkpoint.
pub struct Part {
    pub key: Vec<u8>,
    /// `RestoreV2`'s shape-and-slice text, which is empty for the whole tensor.
    pub slice: String,
}

pub fn with_suffix(prefix: &Path, suffix: &str) -> PathBuf {
    let mut path = prefix.as_os_str().to_owned();
    path.push(suffix);
    path.into()
}

pub fn shard_path(prefix: &Path, id: i32, count: i32) -> PathBuf {
    with_suffix(prefix, &format!(".data-{id:05}-of-{count:05}"))
}

/// An open checkpoint. Tensors are read when asked for, so a bundle holds no copy of the weights.
pub struct Bundle {
    index_path: PathBuf,
    entries: HashMap<Vec<u8>, BundleEntryProto>,
    shards: Vec<Arc<OpenFile>>,
}

impl Bundle {
    pub fn open(prefix: &Path) -> Result<Self> {
        Self::open_by(prefix, OpenFile::open)
    }

    /// Reads `PREFIX.index`, and checks that every shard is there and long enough.
    pub(super) fn open_by(
        prefix: &Path,
        mut open: impl FnMut(PathBuf) -> Result<Arc<OpenFile>>,
    ) -> Result<Self> {
        let index = open(with_suffix(prefix, ".index"))?;
        let (header, entries) =
            read_index(&index.read_all()?).map_err(|error| error.within(index.path.display()))?;
        let count = header.num_shards;
        let shards = (0..count).map(|id| open(shard_path(prefix, id, count)));
        let bundle = Self {
            index_path: index.path.clone(),
            entries,
            shards: shards.collect::<Result<_>>()?,
        };
        for entry in bundle.entries.values().filter(|entry| entry.slices.is_empty()) {
            let (shard, end) = (bundle.shard(entry)?, entry.offset.saturating_add(entry.size));
            ensure!(
                end <= shard.len,
                DataLoss,
                "{}: the file is truncated: it has {} bytes, fewer than its \
                 index describes; copy or save it again",
                shard.path.display(),
                shard.len
            );
        }
        Ok(bundle)
    }

    /// Opens a checkpoint by its prefix, its index file, or the SavedModel that holds it.
    pub fn find(path: &Path) -> Result<Self> {
        Self::open(&Self::prefix_of(path)?)
    }

    pub(super) fn prefix_of(path: &Path) -> Result<PathBuf> {
        Ok(match path {
            _ if with_suffix(path, ".index").exists() => path.to_owned(),
            _ if path.is_dir() => {
                let prefix = path.join("variables").join("variables");
                ensure!(
                    with_suffix(&prefix, ".index").exists(),
                    NotFound,
                    "{} is a folder; give the prefix of a checkpoint's files in it",
                    path.display()
                );
                prefix
            }
            _ if path.extension().is_some_and(|extension| extension == "index") => {
                path.with_extension("")
            }
            _ => path.to_owned(),
        })
    }

    pub fn shard_count(&self) -> i32 {
        self.shards.len() as i32
    }

    /// Returns the keys of whole tensors. A slice's key starts with a zero.
    pub fn keys(&self) -> impl Iterator<Item = &[u8]> {
        self.entries.keys().map(Vec::as_slice).filter(|key| !key.starts_with(&[0]))
    }

    /// Returns the slices that a tensor is stored in, or none unless they make up `shape`.
    pub(super) fn slices_of(
        &self,
        key: &[u8],
        shape: &[usize],
    ) -> Vec<(&TensorSliceProto, Region)> {
        let slices = self.entries.get(key).into_iter().flat_map(|entry| &entry.slices);
        let regions = slices.map(|slice| Some((slice, Region::of_slice(slice, shape).ok()?)));
        let regions = regions.collect::<Option<Vec<_>>>().unwrap_or_default();
        let count = |shape: &[usize]| shape.iter().product::<usize>();
        let sizes = regions.iter().map(|(_, region)| count(&region.shape));
        if sizes.fold(0, usize::saturating_add) == count(shape) { regions } else { Vec::new() }
    }

    /// Reads a whole tensor, with new values for some slices of it.
    pub fn read_with(
        &self,
        key: &[u8],
        changes: &[(&str, Tensor)],
        budget: &Memory,
    ) -> Result<Tensor> {
        let mut whole = self.read(key, "", budget)?;
        let all = Region::whole(whole.shape());
        for (slice, value) in changes {
            slices::copy_overlap(value, &Region::parse(slice, &all.shape)?, &mut whole, &all)?;
        }
        Ok(whole)
    }

    /// Reads a [`Part`] and verifies its checksum. The tensor counts against the budget while it
    /// lives.
    pub fn read(&self, key: &[u8], part: &str, budget: &Memory) -> Result<Tensor> {
        let read = || {
            let entry = self.entry(key)?;
            if entry.slices.is_empty() && part.is_empty() {
                return self.read_entry(entry, budget);
            }
            let shape = shape_of(entry)?;
            let (count, stored) =
                (element_count(&shape)?, self.shards.iter().map(|shard| shard.len));
            ensure!(
                count as u64 <= stored.sum(),
                DataLoss,
                "{} gives it shape {shape:?}, which is more than the data could hold",
                self.index_path.display()
            );
            let wanted = Region::parse(part, &shape)?;
            let mut tensor =
                Tensor::zeroed_weights(decode_carrier(entry.dtype)?, &wanted.shape, budget)?;
            let mut filled = 0;
            if entry.slices.is_empty() {
                filled = slices::copy_overlap(
                    &self.read_entry(entry, budget)?,
                    &Region::whole(&shape),
                    &mut tensor,
                    &wanted,
                )?;
            }
            for slice in &entry.slices {
                let region = Region::of_slice(slice, &shape)?;
                if region.meets(&wanted) && filled <= tensor.len() {
                    let stored = self.read_entry(self.entry(&slices::key(key, slice))?, budget)?;
                    filled += slices::copy_overlap(&stored, &region, &mut tensor, &wanted)?;
                }
            }
            ensure!(
                filled == tensor.len(),
                DataLoss,
                "its slices in {} do not cover it",
                self.index_path.display()
            );
            Ok(tensor)
        };
        read().and_then(|tensor| tensor.counted_as_weights(budget)).map_err(|error| {
            error.within(format_args!("tensor {:?}", String::from_utf8_lossy(key)))
        })
    }

    /// The `DataType` of an entry whose values this dtype holds.
    pub(super) fn type_carried_by(&self, key: &[u8], dtype: DType) -> Option<i32> {
        let number = self.entries.get(key)?.dtype;
        (decode_carrier(number).ok()? == dtype).then_some(number)
    }

    fn entry(&self, key: &[u8]) -> Result<&BundleEntryProto> {
        self.entries.get(key).ok_or_else(|| {
            error!(
                NotFound,
                "not in {}; do the graph and variables come from one export?",
                self.index_path.display()
            )
        })
    }

    fn shard(&self, entry: &BundleEntryProto) -> Result<&Arc<OpenFile>> {
        let shard = self.shards.get(entry.shard_id as usize);
        shard.ok_or_else(|| {
            error!(DataLoss, "{} names a shard that it does not have", self.index_path.display())
        })
    }

    fn read_entry(&self, entry: &BundleEntryProto, budget: &Memory) -> Result<Tensor> {
        let (dtype, shape) = (decode_carrier(entry.dtype)?, shape_of(entry)?);
        let count = element_count(&shape)? as u64;
        self.shard(entry)?.read_at(entry.offset, entry.size, |reader| {
            let (tensor, checksum) = match dtype.size() {
                Some(size) if count * size as u64 == entry.size => {
                    // The checksum is of the bytes as stored, and `true` may be any byte but zero.
                    let stored = if dtype == DType::Bool { DType::U8 } else { dtype };
                    let mut stored = Tensor::zeroed_weights(stored, &shape, budget)?;
                    reader.read_exact(stored.raw_mut()?).map_err(Error::from_io)?;
                    (stored.cast(dtype)?, crc32c::crc32c(stored.raw()?))
                }
                None if dtype == DType::String && count <= entry.size => {
                    let _reservation =
                        budget.reserve(2 * entry.size + count * dtype.footprint() as u64)?;
                    decode_strings(&read_bytes(reader, entry.size)?, &shape)?
                }
                None if dtype != DType::String => {
                    bail!(Unimplemented, "saved {dtype} tensors are not supported")
                }
                _ => bail!(DataLoss, "{} bytes cannot hold {dtype}{shape:?}", entry.size),
            };
            ensure!(
                matches_stored(checksum, entry.crc32c),
                DataLoss,
                "the data fails its checksum; copy or save it again"
            );
            Ok(tensor)
        })
    }
}

fn read_index(bytes: &[u8]) -> Result<(BundleHeaderProto, HashMap<Vec<u8>, BundleEntryProto>)> {
    let damaged = |cause| error!(DataLoss, "an entry is damaged: {cause}");
    let (mut header, mut entries) = (None, HashMap::new());
    table::for_each_entry(bytes, |key, value| {
        if key.is_empty() {
            header = Some(BundleHeaderProto::decode(value).map_err(damaged)?);
        } else {
            entries.insert(key.to_vec(), BundleEntryProto::decode(value).map_err(damaged)?);
        }
        Ok(())
    })?;
    let header = header.ok_or_else(|| error!(DataLoss, "the index has no header"))?;
    ensure!(header.endianness == 0, Unimplemented, "big-endian checkpoints are not supported");
    let version = header.version.clone().unwrap_or_default();
    ensure!(
        version.min_consumer <= VERSION && !version.bad_consumers.contains(&VERSION),
        Unimplemented,
        "the checkpoint has format {}, which a reader of format {VERSION} must not read",
        version.producer
    );
    Ok((header, entries))
}

fn shape_of(entry: &BundleEntryProto) -> Result<Shape> {
    let shape =
        entry.shape.as_ref().map_or(Some(Shape::new()), |shape| decode_shape(Some(shape)).known());
    shape.ok_or_else(|| error!(DataLoss, "its saved shape is incomplete"))
}

/// Decodes varint lengths, their checksum, then the strings. Also returns the entry's checksum,
/// which takes each length as four bytes rather than as it is stored.
fn decode_strings(mut bytes: &[u8], shape: &[usize]) -> Result<(Tensor, u32)> {
    let damaged = || error!(DataLoss, "the lengths of its strings are damaged");
    let mut tensor = Tensor::zeros(DType::String, shape)?;
    let lengths = (0..tensor.len()).map(|_| decode_varint(&mut bytes).ok()?.try_into().ok());
    let lengths: Vec<u32> = lengths.collect::<Option<_>>().ok_or_else(damaged)?;
    let checksum = crc32c::crc32c_append(crc32c::crc32c(bytemuck::cast_slice(&lengths)), bytes);
    bytes.split_off(..4).ok_or_else(damaged)?;
    for (string, len) in tensor.words_mut().iter_mut().zip(lengths) {
        *string = bytes.split_off(..len as usize).ok_or_else(damaged)?.to_vec();
    }
    Ok((tensor, checksum))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::graph::{encode_dtype, encode_shape};
    use crate::proto::BundleVersion;
    use crate::saved_model::write_bundle;

    #[test]
    fn a_copy_has_tensorflows_entries_slice_for_slice() {
        let model = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/fixtures/models/sharded");
        let (original, folder) =
            (Bundle::find(model.as_ref()).unwrap(), tempfile::tempdir().unwrap());
        let read = |bundle: &Bundle, key| bundle.read(key, "", &Memory::budget(u64::MAX));
        let tensors = original.keys().map(|key| Ok((key.to_vec(), read(&original, key)?)));
        let prefix = folder.path().join("copy");
        write_bundle(&prefix, Some(&original), tensors).unwrap();
        let copy = Bundle::open(&prefix).unwrap();

        assert!(original.entries.len() > original.keys().count());
        assert_eq!(copy.entries.len(), original.entries.len());
        let unplaced =
            |entry: &BundleEntryProto| BundleEntryProto { shard_id: 0, offset: 0, ..entry.clone() };
        for (key, entry) in &original.entries {
            assert_eq!(unplaced(&copy.entries[key]), unplaced(entry));
        }
        for key in original.keys() {
            assert_eq!(read(&copy, key).unwrap(), read(&original, key).unwrap());
            assert!(original.slices_of(key, &[13, 10]).is_empty());
        }
    }

    #[test]
    fn a_format_that_bars_this_reader_is_refused() {
        let opens = |min_consumer, bad_consumers| {
            let version = Some(BundleVersion { producer: 2, min_consumer, bad_consumers });
            let header = BundleHeaderProto { version, ..Default::default() };
            read_index(&table::encode(&[(Vec::new(), header.encode_to_vec())])).is_ok()
        };
        assert_eq!([opens(1, vec![0]), opens(2, vec![]), opens(0, vec![1])], [true, false, false]);
    }

    #[test]
    fn any_byte_but_zero_is_true_and_passes_its_checksum() {
        let (folder, bytes) = (tempfile::tempdir().unwrap(), [0, 1, 2, 255]);
        let path = folder.path().join("shard");
        std::fs::write(&path, bytes).unwrap();
        let entry = BundleEntryProto {
            dtype: encode_dtype(DType::Bool),
            shape: Some(encode_shape(&[4][..].into())),
            size: 4,
            crc32c: table::mask(crc32c::crc32c(&bytes)),
            ..Default::default()
        };
        let (entries, shard) = (HashMap::from([(b"x".to_vec(), entry)]), OpenFile::open(path));
        let bundle = Bundle { index_path: "c.index".into(), entries, shards: vec![shard.unwrap()] };
        assert_eq!(
            bundle.read(b"x", "", &Memory::budget(u64::MAX)).unwrap(),
            Tensor::from(vec![false, true, true, true])
        );
    }

    #[test]
    fn a_sliced_tensor_larger_than_the_data_is_refused_before_it_is_allocated() {
        let entry = BundleEntryProto {
            dtype: encode_dtype(DType::String),
            shape: Some(encode_shape(&[1 << 28][..].into())),
            slices: vec![Default::default()],
            ..Default::default()
        };
        let entries = HashMap::from([(b"x".to_vec(), entry)]);
        let bundle = Bundle { index_path: "c.index".into(), entries, shards: Vec::new() };
        let error = bundle.read(b"x", "", &Memory::budget(u64::MAX)).unwrap_err();
        assert!(error.message().contains("more than the data could hold"), "{error}");
    }
}
