//! What has been decoded of a module so far.

use super::container::Container;
use super::ir::Attr;
use super::limits::{MAX_ENTRY_DEPTH, MAX_FOOTPRINT};
use super::types::DecodedType;
use crate::error::{Result, ensure};
use crate::tensor::Memory;

/// Decodes each attribute and type once, when an op first names it. Locations are never decoded.
pub struct Reader<'a> {
    pub container: &'a Container<'a>,
    pub budget: &'a Memory,
    pub attributes: Vec<Option<Box<Nested<Attr>>>>,
    pub types: Vec<Option<Box<Nested<DecodedType>>>>,
    footprint: usize,
}

/// A decoded entry, with the number of levels of entries within it.
pub struct Nested<T> {
    pub value: T,
    pub levels: usize,
}

/// Tracks the nesting of the entry that is being decoded.
#[derive(Default)]
pub struct Nesting {
    /// The levels around the entry. A cycle passes the limit too.
    outer: usize,
    /// The levels within the entry, which may have been decoded earlier.
    pub inner: usize,
}

impl Nesting {
    pub fn child(&self) -> Result<Self> {
        Self::check(self.outer + 1).map(|()| Self { outer: self.outer + 1, inner: 0 })
    }

    pub fn include(&mut self, levels: usize) -> Result<()> {
        self.inner = self.inner.max(levels + 1);
        Self::check(self.outer + self.inner)
    }

    fn check(levels: usize) -> Result<()> {
        ensure!(
            levels <= MAX_ENTRY_DEPTH,
            ResourceExhausted,
            "the StableHLO module nests attributes or types deeper than the limit of \
             {MAX_ENTRY_DEPTH}"
        );
        Ok(())
    }
}

impl<'a> Reader<'a> {
    pub fn new(container: &'a Container<'a>, budget: &'a Memory) -> Result<Self> {
        let attributes = container.attributes.iter().map(|_| None).collect();
        let types = container.types.iter().map(|_| None).collect();
        let mut reader = Self { container, budget, attributes, types, footprint: 0 };
        reader.count::<usize>(container.attributes.len() + container.types.len())?;
        Ok(reader)
    }

    /// Counts the memory of `len` items that are about to be made, and returns `len`.
    pub fn count<T>(&mut self, len: usize) -> Result<usize> {
        self.footprint = self.footprint.saturating_add(len.saturating_mul(size_of::<T>()));
        ensure!(
            self.footprint <= MAX_FOOTPRINT,
            ResourceExhausted,
            "the StableHLO module would take more than the limit of {} MiB, constants aside",
            MAX_FOOTPRINT >> 20
        );
        Ok(len)
    }
}
