//! Which calls may share a batch, and how their tensors are joined and parted.

use smallvec::SmallVec;

use crate::device::Argument;
use crate::error::{Result, ensure};
use crate::tensor::{DType, Tensor, with_word};

/// A call with a larger argument that has no rows is not worth comparing with others.
const MAX_SHARED_BYTES: usize = 4096;

/// All that must be equal: the dtypes, the shapes of a row, and the arguments that have no rows.
#[derive(Clone, PartialEq, Eq, Hash)]
pub struct Class {
    pub has_rows: SmallVec<[bool; 16]>,
    key: Vec<u8>,
}

impl Class {
    /// With the call's number of rows. `None` is for a call that can only run by itself.
    pub fn of(arguments: &[Argument], open_inputs: &[bool]) -> Option<(Self, usize)> {
        let mut class = Self { has_rows: Default::default(), key: Vec::with_capacity(128) };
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
            class.has_rows.push(has_rows);
            class.key.extend([dtype as u8, tensor.rank() as u8]);
            let sizes = &tensor.shape()[usize::from(has_rows)..];
            class.key.extend(sizes.iter().flat_map(|size| size.to_le_bytes()));
            match dtype {
                _ if has_rows => {}
                DType::String => tensor.words::<Vec<u8>>().iter().for_each(|string| {
                    class.key.extend(string.len().to_le_bytes().iter().chain(string))
                }),
                _ => class.key.extend(tensor.raw().ok()?),
            }
        }
        Some((class, rows.filter(|&rows| rows > 0)?))
    }
}

/// One after another along the first axis, which then has `rows`.
pub fn join(parts: &[&Tensor], rows: usize) -> Result<Tensor> {
    let mut whole = Tensor::zeros(parts[0].dtype(), [&[rows], &parts[0].shape()[1..]].concat())?;
    with_word!(whole.dtype(), T => {
        let mut rest = whole.words_mut::<T>();
        for part in parts {
            let (room, after) = rest.split_at_mut(part.len());
            room.clone_from_slice(part.words());
            rest = after;
        }
    });
    Ok(whole)
}

/// The reverse. Each part is a copy, since a view would keep the other callers' results alive.
pub fn part(whole: &Tensor, sizes: impl Iterator<Item = usize> + Clone) -> Result<Vec<Tensor>> {
    let rows = sizes.clone().sum();
    ensure!(
        whole.shape().first() == Some(&rows),
        FailedPrecondition,
        "an output has shape {:?} for {rows} rows",
        whole.shape()
    );
    let (mut shape, mut start) = (whole.shape().to_vec(), 0);
    let cut = |size| {
        shape[0] = size;
        let mut part = Tensor::zeros(whole.dtype(), &shape)?;
        let end = start + part.len();
        with_word!(whole.dtype(), T => {
            part.words_mut::<T>().clone_from_slice(&whole.words()[start..end])
        });
        start = end;
        Ok(part)
    };
    sizes.map(cut).collect()
}
