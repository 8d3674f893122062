//! A lookup table's contents. A tensor holds one, so that it is kept and moved as any variable is.

use std::ops::Range;
use std::sync::Arc;

use indexmap::IndexSet;

use super::buckets::Buckets;
use super::cells::{Cell, cells, entry_bytes, from_cells};
use crate::error::{Result, bail, ensure};
use crate::graph::Node;
use crate::tensor::{Arena, DType, PartialShape, Reservation, Shape, Tensor, element_count};

pub struct Table {
    pub key_dtype: DType,
    pub value_dtype: DType,
    pub(super) value_shape: Shape,
    pub(super) buckets: Option<Buckets>,
    /// A table that is not mutable is filled once.
    pub is_mutable: bool,
    pub is_filled: bool,
    pub(super) keys: IndexSet<Cell>,
    /// No key has had more bytes.
    longest_key: usize,
    /// For each key in order, a cell for each of its strings or one for all its numbers.
    pub(super) values: Vec<Cell>,
    /// The charge is never lowered, as the room of removed entries is not given back.
    charge: Option<Reservation>,
    /// The bytes of the charge that removed entries have left for new ones.
    spare: usize,
}

/// Entries to insert into a table, or keys to remove from it.
pub struct TablePatch {
    keys: IndexSet<Cell>,
    /// The cells of each key's value, unless the keys are removed.
    values: Option<Vec<Cell>>,
    /// The length of the table with the patch.
    pub len: usize,
    /// The charge for the entries, which the table must [prepay](Table::prepay) as well.
    pub charge: Option<Reservation>,
}

impl TablePatch {
    pub fn keys(&self) -> usize {
        self.keys.len()
    }

    /// The key at a position, and its value unless it is removed.
    fn entry(&self, at: usize, width: usize) -> (&Cell, Option<&[Cell]>) {
        (&self.keys[at], self.values.as_ref().map(|values| &values[at * width..][..width]))
    }
}

impl Table {
    /// The empty table that a node declares.
    pub fn of(node: &Node) -> Result<Self> {
        let (key_dtype, value_dtype) =
            (node.attrs.get("key_dtype")?, node.attrs.get("value_dtype")?);
        let is_key = matches!(key_dtype, DType::I32 | DType::I64 | DType::String);
        ensure!(is_key, Unimplemented, "{key_dtype} keys are not supported");
        let is_value = !matches!(value_dtype, DType::Resource | DType::Variant);
        ensure!(is_value, Unimplemented, "{value_dtype} values are not supported");
        let shape = node.attrs.optional::<&PartialShape>("value_shape")?;
        let value_shape = shape
            .map_or(Some(Shape::new()), PartialShape::known)
            .unwrap_or([0].into_iter().collect());
        ensure!(
            element_count(&value_shape)? > 0,
            "the shape of the values must be known, and not empty"
        );
        let is_mutable = node.op.starts_with("Mutable");
        let is_dense = node.op == "MutableDenseHashTableV2";
        let buckets = is_dense.then(|| Buckets::of(node, key_dtype)).transpose()?;
        let (keys, values) = Default::default();
        Ok(Self {
            buckets,
            key_dtype,
            value_dtype,
            value_shape,
            is_mutable,
            is_filled: is_mutable,
            keys,
            longest_key: 0,
            values,
            charge: None,
            spare: 0,
        })
    }

    /// Whether the two tables could hold each other's entries.
    pub fn is_of_the_kind_of(&self, other: &Self) -> bool {
        let kind = |it: &Self| (it.key_dtype, it.value_dtype, it.is_mutable, it.buckets.is_some());
        kind(self) == kind(other) && self.value_shape == other.value_shape
    }

    pub fn emptied(&self) -> Self {
        let (keys, values) = Default::default();
        let (value_shape, buckets) = (self.value_shape.clone(), self.buckets.clone());
        Self { value_shape, buckets, keys, longest_key: 0, values, charge: None, spare: 0, ..*self }
    }

    #[cfg(feature = "remote")]
    pub fn value_shape(&self) -> &[usize] {
        &self.value_shape
    }

    pub fn into_tensor(self) -> Tensor {
        Tensor::from_opaque(DType::Resource, Arc::new(self))
    }

    /// The same value in memory of its own, whether it is a table or an ordinary tensor.
    pub fn copy_value(value: &Tensor, arena: &mut Arena) -> Result<Tensor> {
        match value.opaque::<Self>() {
            Some(table) => Ok(table.copy(arena.reserve(table.footprint())?).into_tensor()),
            None => arena.copy(value),
        }
    }

    pub fn copy(&self, charge: Reservation) -> Self {
        Self {
            keys: self.keys.clone(),
            longest_key: self.longest_key,
            values: self.values.clone(),
            charge: Some(charge),
            ..self.emptied()
        }
    }

    /// Whether this many new keys fit without moving the others.
    pub fn has_room_for(&self, keys: usize) -> bool {
        self.len() + keys <= self.keys.capacity()
    }

    /// Makes room for this many new keys, and as many again as it then has.
    pub fn grow(&mut self, keys: usize) {
        let more = self.len() + 2 * keys;
        self.keys.reserve(more);
        self.values.reserve(more * self.width());
    }

    pub fn footprint(&self) -> usize {
        let entries = self.keys.iter().zip(self.values.chunks(self.width()));
        entries.map(|(key, value)| entry_bytes(key, value)).sum()
    }

    pub fn len(&self) -> usize {
        self.keys.len()
    }

    #[cfg(feature = "text")]
    pub fn longest_key(&self) -> usize {
        self.longest_key
    }

    /// The first cell of a key's value.
    #[cfg(feature = "text")]
    pub fn get(&self, key: &[u8]) -> Option<&[u8]> {
        self.keys.get_index_of(key).map(|at| &self.values[at * self.width()][..])
    }

    /// The elements of one value.
    pub(super) fn run(&self) -> usize {
        self.value_shape.iter().product()
    }

    /// The cells of one value.
    pub(super) fn width(&self) -> usize {
        if self.value_dtype == DType::String { self.run() } else { 1 }
    }

    fn key_cells<'a>(&self, keys: &'a Tensor) -> Result<Vec<&'a [u8]>> {
        ensure!(
            keys.dtype() == self.key_dtype,
            "the keys must be {}, not {}",
            self.key_dtype,
            keys.dtype()
        );
        let Some(buckets) = &self.buckets else { return cells(keys, 1) };
        self.shape_for(keys)?;
        let cells = cells(keys, buckets.key_shape.iter().product())?;
        let is_reserved = cells.iter().any(|key| buckets.is_reserved(key));
        ensure!(!is_reserved, "the table's empty key and deleted key cannot be used");
        Ok(cells)
    }

    fn key_shape(&self) -> &[usize] {
        self.buckets.as_ref().map_or(&[], |buckets| &buckets.key_shape)
    }

    fn shape_for(&self, keys: &Tensor) -> Result<Shape> {
        let Some(outer) = keys.shape().strip_suffix(self.key_shape()) else {
            bail!(InvalidArgument, "each key must have shape {:?}", self.key_shape())
        };
        Ok(outer.iter().chain(&self.value_shape).copied().collect())
    }

    /// `default` is one value, or in a mutable table one for each key.
    pub fn find(
        &self,
        keys: &Tensor,
        default: &Tensor,
        patch: Option<&TablePatch>,
        afford: impl Fn(usize) -> Result<()>,
    ) -> Result<Tensor> {
        let (shape, width) = (self.shape_for(keys)?, self.width());
        let is_each = self.is_mutable && self.buckets.is_none() && default.shape() == &shape[..];
        ensure!(
            default.dtype() == self.value_dtype
                && (is_each || default.shape() == &self.value_shape[..]),
            "the default must be {}{:?}, not {}",
            self.value_dtype,
            self.value_shape,
            default.summary()
        );
        let (keys, defaults) = (self.key_cells(keys)?, cells(default, self.run())?);
        afford(element_count(&shape)?.saturating_mul(size_of::<Cell>()))?;
        let mut found = Vec::with_capacity(keys.len() * width);
        for (position, key) in keys.into_iter().enumerate() {
            let patched =
                patch.and_then(|patch| Some(patch.entry(patch.keys.get_index_of(key)?, width).1));
            let own = || self.keys.get_index_of(key).map(|at| &self.values[at * width..][..width]);
            match patched.unwrap_or_else(own) {
                Some(value) => found.extend(value.iter().map(Cell::as_slice)),
                None => found.extend(&defaults[usize::from(is_each) * position * width..][..width]),
            }
        }
        afford(found.iter().map(|cell| cell.len()).sum())?;
        from_cells(self.value_dtype, &shape, found.into_iter())
    }

    pub fn insert(
        &mut self,
        keys: &Tensor,
        values: &Tensor,
        reserve: &dyn Fn(usize) -> Result<Reservation>,
    ) -> Result<()> {
        let shape = self.shape_for(keys)?;
        ensure!(
            values.dtype() == self.value_dtype && values.shape() == &shape[..],
            "the values must be {}{shape:?}, not {}",
            self.value_dtype,
            values.summary()
        );
        let values = cells(values, self.run())?;
        for (key, value) in self.key_cells(keys)?.into_iter().zip(values.chunks(self.width())) {
            self.insert_cells(key, value, reserve)?;
        }
        Ok(())
    }

    pub fn insert_cells(
        &mut self,
        key: &[u8],
        value: &[&[u8]],
        reserve: &dyn Fn(usize) -> Result<Reservation>,
    ) -> Result<()> {
        let Some(at) = self.keys.get_index_of(key) else {
            self.pay(entry_bytes(key, value), reserve)?;
            self.keys.insert(key.into());
            self.longest_key = self.longest_key.max(key.len());
            self.values.extend(value.iter().map(|&cell| Cell::from_slice(cell)));
            return Ok(());
        };
        for (at, &new) in (at * value.len()..).zip(value) {
            ensure!(
                self.is_mutable || self.values[at][..] == *new,
                FailedPrecondition,
                "the key {} is given two different values",
                from_cells(self.key_dtype, &[], [key].into_iter())?
            );
            self.pay(new.len().saturating_sub(self.values[at].capacity()), reserve)?;
            self.values[at].clear();
            self.values[at].extend_from_slice(new);
        }
        Ok(())
    }

    fn pay(&mut self, bytes: usize, reserve: &dyn Fn(usize) -> Result<Reservation>) -> Result<()> {
        let more = bytes.saturating_sub(self.spare);
        match &self.charge {
            Some(_) if more == 0 => {}
            Some(charge) => charge.grow(more as u64)?,
            None => self.charge = Some(reserve(more)?),
        }
        self.spare -= bytes - more;
        Ok(())
    }

    pub fn remove(&mut self, keys: &Tensor) -> Result<()> {
        self.key_cells(keys)?.into_iter().for_each(|key| self.remove_cell(key));
        Ok(())
    }

    fn remove_cell(&mut self, key: &[u8]) {
        let width = self.width();
        if let Some((at, _)) = self.keys.swap_remove_full(key) {
            self.spare += entry_bytes(key, &self.values[at * width..][..width]);
            (0..width).rev().for_each(|cell| drop(self.values.swap_remove(at * width + cell)));
        }
    }

    /// The patch that inserts the values, or with none removes the keys.
    pub fn patch(
        &self,
        keys: &Tensor,
        values: Option<&Tensor>,
        reserve: &dyn Fn(usize) -> Result<Reservation>,
    ) -> Result<TablePatch> {
        let mut new = self.emptied();
        match values {
            Some(values) => new.insert(keys, values, reserve)?,
            None => new.keys = self.key_cells(keys)?.into_iter().map(Cell::from_slice).collect(),
        }
        let known = new.keys.iter().filter(|key| self.keys.contains(*key)).count();
        let len = self.len() - known + values.map_or(0, |_| new.len());
        Ok(TablePatch {
            values: values.and(Some(new.values)),
            keys: new.keys,
            len,
            charge: new.charge,
        })
    }

    /// Pays for this many bytes of entries, so that inserting them cannot fail.
    pub fn prepay(
        &mut self,
        bytes: usize,
        reserve: &dyn Fn(usize) -> Result<Reservation>,
    ) -> Result<()> {
        self.pay(bytes, reserve).map(|()| self.spare += bytes)
    }

    /// Applies some entries of a patch.
    pub fn apply(
        &mut self,
        patch: &TablePatch,
        part: Range<usize>,
        reserve: &dyn Fn(usize) -> Result<Reservation>,
    ) -> Result<()> {
        let (width, mut cells) = (self.width(), Vec::new());
        for (key, value) in part.map(|at| patch.entry(at, width)) {
            let Some(value) = value else {
                self.remove_cell(key);
                continue;
            };
            cells.clear();
            cells.extend(value.iter().map(Cell::as_slice));
            self.insert_cells(key, &cells, reserve)?;
        }
        Ok(())
    }

    /// The keys and the values, in no particular order.
    pub fn export(&self) -> Result<[Tensor; 2]> {
        let shape = [&[self.len()], self.key_shape()].concat();
        let keys = from_cells(self.key_dtype, &shape, self.keys.iter().map(Cell::as_slice))?;
        let values = self.values.iter().map(Cell::as_slice);
        let values = from_cells(self.value_dtype, &self.shape_for(&keys)?, values)?;
        Ok([keys, values])
    }

    pub fn has_the_entries_of(&self, other: &Self) -> bool {
        let width = self.width();
        let mut entries = other.keys.iter().zip(other.values.chunks(width));
        self.len() == other.len()
            && entries.all(|(key, value)| {
                self.keys
                    .get_index_of(key)
                    .is_some_and(|at| self.values[at * width..][..width] == *value)
            })
    }
}
