//! What a dense table adds to a mutable one: keys that may be vectors, two that are reserved, and
//! the buckets that it is exported as. TensorFlow probes the exported buckets as they are, so their
//! order matters.

use super::cells::{Cell, cells, from_cells};
use super::table::Table;
use crate::error::{Result, bail, ensure};
use crate::graph::Node;
use crate::kernels::text::{combine_hashes, murmur};
use crate::tensor::{DType, Reservation, Shape, Tensor, element_count};

/// The most buckets that an export has for few keys, whatever the attributes ask for.
const MAX_SPARE_BUCKETS: usize = 1 << 26;

#[derive(Clone)]
pub struct Buckets {
    dtype: DType,
    pub key_shape: Shape,
    /// Marks a bucket that was never used.
    empty: Cell,
    deleted: Cell,
    least: usize,
    max_load: f64,
}

impl Buckets {
    pub fn of(node: &Node, dtype: DType) -> Result<Self> {
        let [Ok(empty), Ok(deleted)] =
            Node::RESERVED_KEYS.map(|key| node.attrs.get::<&Tensor>(key))
        else {
            bail!(Unimplemented, "its empty and deleted keys must be constants")
        };
        let is_key = |key: &Tensor| key.dtype() == dtype && key.shape() == empty.shape();
        ensure!(
            is_key(empty) && is_key(deleted) && empty.rank() <= 1 && !empty.is_empty(),
            "its empty and deleted keys must be {dtype} scalars, or vectors of one length"
        );
        ensure!(empty != deleted, "its empty and deleted keys must differ");
        let is_one_cell = dtype != DType::String || empty.len() == 1;
        ensure!(is_one_cell, Unimplemented, "keys of several strings are not supported");
        let least: usize = node.attrs.optional("initial_num_buckets")?.unwrap_or(1 << 17);
        ensure!(least >= 4 && least.is_power_of_two(), "it cannot have {least} buckets");
        let max_load = f64::from(node.attrs.optional("max_load_factor")?.unwrap_or(0.8f32));
        ensure!(max_load > 0.0 && max_load < 1.0, "max_load_factor must be between 0 and 1");
        let cell = |key: &Tensor| cells(key, key.len()).map(|cells| Cell::from_slice(cells[0]));
        let key_shape = empty.shape().into();
        Ok(Self { dtype, key_shape, empty: cell(empty)?, deleted: cell(deleted)?, least, max_load })
    }

    pub fn is_reserved(&self, key: &[u8]) -> bool {
        self.empty[..] == *key || self.deleted[..] == *key
    }

    fn count_for(&self, entries: usize) -> usize {
        let needed = (entries as f64 / self.max_load).ceil() as usize;
        needed.checked_next_power_of_two().unwrap_or(usize::MAX).max(self.least)
    }

    /// For each bucket, the position of its key if it has one.
    fn arrange<'a>(&self, keys: impl ExactSizeIterator<Item = &'a Cell>) -> Vec<Option<usize>> {
        let mut buckets = vec![None; self.count_for(keys.len())];
        let mask = buckets.len() - 1;
        for (position, key) in keys.enumerate() {
            let (mut at, mut probes) = (self.hash(key) as usize & mask, 0);
            while buckets[at].is_some() {
                probes += 1;
                at = (at + probes) & mask;
            }
            buckets[at] = Some(position);
        }
        buckets
    }

    fn hash(&self, key: &[u8]) -> u64 {
        let numbers: Vec<i64> = match self.dtype {
            DType::String => return murmur(key),
            DType::I32 => key.as_chunks().0.iter().map(|&b| i32::from_le_bytes(b).into()).collect(),
            _ => key.as_chunks().0.iter().map(|&bytes| i64::from_le_bytes(bytes)).collect(),
        };
        let combine = |all, &next: &i64| combine_hashes(all, next as u64);
        if let [only] = numbers[..] { only as u64 } else { numbers.iter().fold(0, combine) }
    }
}

impl Table {
    /// For a dense table: its empty and deleted keys, its least buckets and its greatest load.
    #[cfg(feature = "remote")]
    pub fn dense_options(&self) -> Result<Option<([Tensor; 2], usize, f32)>> {
        let Some(Buckets { dtype, key_shape, empty, deleted, least, max_load }) = &self.buckets
        else {
            return Ok(None);
        };
        let tensor = |key: &Cell| from_cells(*dtype, key_shape, [&key[..]].into_iter());
        Ok(Some(([tensor(empty)?, tensor(deleted)?], *least, *max_load as f32)))
    }

    /// The keys and values in the form that checkpoints and `LookupTableExportV2` have.
    pub fn export_as_saved(&self, afford: impl Fn(usize) -> Result<()>) -> Result<[Tensor; 2]> {
        afford(self.footprint())?;
        let Some(buckets) = &self.buckets else { return self.export() };
        let (count, width) = (buckets.count_for(self.len()), self.width());
        let bytes = buckets.empty.len() + self.run().saturating_add(2).saturating_mul(32);
        let limit = MAX_SPARE_BUCKETS.max(64 * self.len());
        ensure!(count <= limit, ResourceExhausted, "{count} buckets for {} keys", self.len());
        afford(element_count(&[count, bytes])?)?;

        let (places, zero) = (buckets.arrange(self.keys.iter()), self.value_dtype.size());
        let zero = Cell::from_elem(0, zero.unwrap_or(0) * self.run());
        let keys = places.iter().map(|at| &at.map_or(&buckets.empty, |at| &self.keys[at])[..]);
        let value =
            |at: Option<usize>, cell| at.map_or(&zero, |at| &self.values[at * width + cell]);
        let values = places.iter().flat_map(|&at| (0..width).map(move |cell| &value(at, cell)[..]));
        Ok([
            from_cells(self.key_dtype, &[count, buckets.key_shape.iter().product()], keys)?,
            from_cells(self.value_dtype, &[count, self.run()], values)?,
        ])
    }

    /// Adds what [`Self::export_as_saved`] gives.
    pub fn import(
        &mut self,
        keys: &Tensor,
        values: &Tensor,
        reserve: &dyn Fn(usize) -> Result<Reservation>,
    ) -> Result<()> {
        let Some(buckets) = self.buckets.clone() else { return self.insert(keys, values, reserve) };
        let (count, run) =
            (*keys.shape().first().unwrap_or(&0), buckets.key_shape.iter().product());
        ensure!(
            (keys.dtype(), keys.shape()) == (self.key_dtype, &[count, run])
                && (values.dtype(), values.shape()) == (self.value_dtype, &[count, self.run()]),
            "{} and {} are not the buckets of this table",
            keys.summary(),
            values.summary()
        );
        let values = cells(values, self.run())?;
        let entries = cells(keys, run)?.into_iter().zip(values.chunks(self.width()));
        let mut used = entries.filter(|(key, _)| !buckets.is_reserved(key));
        used.try_for_each(|(key, value)| self.insert_cells(key, value, reserve))
    }
}
