//! Tensors as the runs of bytes that a table keeps.

use smallvec::SmallVec;

use crate::error::Result;
use crate::tensor::{DType, Tensor};

/// A string, or the bytes of some numbers.
pub type Cell = SmallVec<[u8; 16]>;

/// What a key takes besides its bytes: its cell, its hash and its place in the index.
const KEY_BYTES: usize = size_of::<Cell>() + 2 * size_of::<usize>();

pub fn entry_bytes(key: &[u8], value: &[impl AsRef<[u8]>]) -> usize {
    let lengths = value.iter().map(|cell| cell.as_ref().len()).chain([key.len()]);
    let spilled: usize = lengths.filter(|&len| len > Cell::new().inline_size()).sum();
    KEY_BYTES + value.len() * size_of::<Cell>() + spilled
}

/// The elements of a tensor as cells, `run` numbers to each.
pub fn cells(tensor: &Tensor, run: usize) -> Result<Vec<&[u8]>> {
    Ok(match tensor.dtype() {
        DType::String => tensor.words::<Vec<u8>>().iter().map(Vec::as_slice).collect(),
        dtype => tensor.raw()?.chunks((run * dtype.footprint()).max(1)).collect(),
    })
}

pub fn from_cells<'a>(
    dtype: DType,
    shape: &[usize],
    cells: impl Iterator<Item = &'a [u8]>,
) -> Result<Tensor> {
    if dtype == DType::String {
        return Tensor::from_strings(shape, cells);
    }
    let mut bytes = Vec::new();
    cells.for_each(|cell| bytes.extend_from_slice(cell));
    Tensor::read_raw(dtype, shape, &mut &bytes[..])
}
