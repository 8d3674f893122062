//! Which calls may share a batch.

use smallvec::SmallVec;

use crate::device::Argument;
use crate::tensor::DType;

/// A call with a larger argument that has no rows is not worth comparing with others.
const MAX_SHARED_BYTES: usize = 4096;

/// What the calls of a batch must have in common: the dtypes, the shapes of a row, and the values
/// of the arguments that have no rows.
#[derive(Clone, PartialEq, Eq, Hash)]
pub struct BatchKey {
    pub has_rows: SmallVec<[bool; 16]>,
    bytes: Vec<u8>,
}

impl BatchKey {
    /// Returns a call's key and its number of rows, or `None` if the call can only run by itself.
    pub fn of(arguments: &[Argument], open_inputs: &[bool]) -> Option<(Self, usize)> {
        let mut key = Self { has_rows: Default::default(), bytes: Vec::with_capacity(128) };
        let mut rows = None;
        for (argument, &is_open) in arguments.iter().zip(open_inputs) {
            let tensor = argument.tensor()?;
            let (dtype, has_rows) = (tensor.dtype(), is_open && tensor.rank() > 0);
            let is_plain = dtype.size().is_some() || dtype == DType::String;
            let fits = match has_rows {
                true => *rows.get_or_insert(tensor.shape()[0]) == tensor.shape()[0],
                false => is_plain && tensor.footprint() <= MAX_SHARED_BYTES,
            };
            if !is_plain || !fits {
                return None;
            }
            key.has_rows.push(has_rows);
            key.bytes.extend([dtype as u8, tensor.rank() as u8]);
            let sizes = &tensor.shape()[usize::from(has_rows)..];
            key.bytes.extend(sizes.iter().flat_map(|size| size.to_le_bytes()));
            match dtype {
                _ if has_rows => {}
                DType::String => tensor.words::<Vec<u8>>().iter().for_each(|string| {
                    key.bytes.extend(string.len().to_le_bytes().iter().chain(string))
                }),
                _ => key.bytes.extend(tensor.raw().ok()?),
            }
        }
        Some((key, rows.filter(|&rows| rows > 0)?))
    }
}
