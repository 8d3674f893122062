//! Which calls may share a batch.

use smallvec::SmallVec;

use super::padding::Padding;
use crate::device::Argument;
use crate::tensor::DType;

/// A call with a larger argument that has no rows is not worth comparing with others.
const MAX_SHARED_BYTES: usize = 4096;
/// This much padding costs less than a further batch.
const MIN_GROUP_STEP: usize = 8;

/// What the calls of a batch must have in common: the dtypes, the shapes of a row, and the values
/// of the arguments that have no rows.
#[derive(Clone, PartialEq, Eq, Hash)]
pub struct BatchKey {
    pub has_rows: SmallVec<[bool; 16]>,
    /// The size that the padded inputs' second axis counts as, if they can be padded.
    pub length: Option<usize>,
    bytes: Vec<u8>,
}

impl BatchKey {
    /// Returns a call's key and its number of rows, or `None` if the call can only run by itself.
    pub fn of(
        arguments: &[Argument],
        open_inputs: &[bool],
        padding: &Padding,
    ) -> Option<(Self, usize)> {
        let length = padding.length_of(arguments);
        let mut key = Self { has_rows: Default::default(), length, bytes: Vec::with_capacity(128) };
        let mut rows = None;
        for (input, (argument, &is_open)) in arguments.iter().zip(open_inputs).enumerate() {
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
            let is_padded = length.is_some() && padding.value_of(input).is_some();
            let sizes = &tensor.shape()[usize::from(has_rows) + usize::from(is_padded)..];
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

    /// The key of all the calls whose lengths are near enough to share a batch.
    pub fn into_group(self) -> Self {
        // Past the least step, padding adds at most a quarter.
        let step = |length: usize| (length.next_power_of_two() / 8).max(MIN_GROUP_STEP);
        let length = self.length.map(|length| length.next_multiple_of(step(length)));
        Self { length, ..self }
    }
}
