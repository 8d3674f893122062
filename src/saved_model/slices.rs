//! Tensors that a checkpoint stores in slices, as sharding policies and partitioned variables do.

use crate::error::{Result, ensure, error};
use crate::proto::TensorSliceProto;
use crate::tensor::{Shape, Tensor, with_word};

/// A box within a tensor.
pub struct Region {
    start: Shape,
    pub shape: Shape,
}

impl Region {
    pub fn whole(shape: &[usize]) -> Self {
        Self { start: Shape::from_elem(0, shape.len()), shape: shape.into() }
    }

    /// Makes a region from each dimension's start and length, where no length means the whole
    /// dimension.
    fn from_extents(extents: &[(i64, Option<i64>)], full: &[usize]) -> Option<Self> {
        let mut region = Self::whole(full);
        for (axis, &(start, length)) in extents.iter().enumerate().take(full.len()) {
            if let Some(length) = length {
                (region.start[axis], region.shape[axis]) =
                    (start.try_into().ok()?, length.try_into().ok()?);
            }
        }
        let inside = (0..full.len()).all(|axis| region.end(axis) <= full[axis]);
        (inside && extents.len() == full.len()).then_some(region)
    }

    fn end(&self, axis: usize) -> usize {
        self.start[axis] + self.shape[axis]
    }

    pub fn meets(&self, other: &Self) -> bool {
        (0..self.shape.len()).all(|axis| {
            self.start[axis].max(other.start[axis]) < self.end(axis).min(other.end(axis))
        })
    }

    pub fn of_slice(slice: &TensorSliceProto, full: &[usize]) -> Result<Self> {
        let extents: Vec<_> =
            slice.extent.iter().map(|extent| (extent.start, extent.length)).collect();
        Self::from_extents(&extents, full)
            .ok_or_else(|| error!(DataLoss, "a slice lies outside shape {full:?}"))
    }

    /// Parses `23 6 8,8:-`: the full shape, then `start,length` or `-` for each dimension.
    pub fn parse(text: &str, full: &[usize]) -> Result<Self> {
        if text.is_empty() {
            return Ok(Self::whole(full));
        }
        let extent = |extent: &str| match extent.split_once(',') {
            Some((start, length)) => Some((start.parse().ok()?, Some(length.parse().ok()?))),
            None => (extent == "-").then_some((0, None)),
        };
        let parse = || {
            let (shape, extents) = text.rsplit_once(' ')?;
            let shape: Vec<usize> =
                shape.split(' ').map(|dim| dim.parse().ok()).collect::<Option<_>>()?;
            let extents: Vec<_> = extents.split(':').map(extent).collect::<Option<_>>()?;
            Self::from_extents(&extents, full).filter(|_| shape == full)
        };
        parse().ok_or_else(|| {
            error!(InvalidArgument, "slice {text:?} does not fit its saved shape {full:?}")
        })
    }
}

/// The index key of one slice of the tensor `name`, in TensorFlow's order-preserving encoding.
pub fn key(name: &[u8], slice: &TensorSliceProto) -> Vec<u8> {
    let mut key = vec![0];
    for &byte in name {
        key.push(byte);
        if matches!(byte, 0x00 | 0xff) {
            key.push(!byte);
        }
    }
    key.extend([0, 1]);
    match slice.extent.len() {
        0 => key.push(0),
        rank => key.extend([1, rank as u8]),
    }
    for extent in &slice.extent {
        push_signed(&mut key, extent.start);
        push_signed(&mut key, extent.length.unwrap_or(-1));
    }
    key
}

/// Appends `n` big-endian bytes that start with `n` one bits and a zero bit, all inverted if
/// negative.
fn push_signed(key: &mut Vec<u8>, value: i64) {
    let magnitude = if value < 0 { !value } else { value };
    let bytes = (64 - magnitude.leading_zeros() as usize) / 7 + 1;
    let header = ((1i128 << bytes) - 1) << (7 * bytes);
    key.extend_from_slice(&(i128::from(value) ^ header).to_be_bytes()[16 - bytes..]);
}

/// Copies what two regions have in common, and returns how many elements that was.
pub fn copy_overlap(
    from: &Tensor,
    source: &Region,
    to: &mut Tensor,
    target: &Region,
) -> Result<usize> {
    let consistent = from.shape() == &source.shape[..] && from.dtype() == to.dtype();
    ensure!(consistent, DataLoss, "a slice is {}, which the index contradicts", from.summary());
    let axes = 0..from.rank();
    let start: Shape =
        axes.clone().map(|axis| source.start[axis].max(target.start[axis])).collect();

    let shape: Shape = axes
        .clone()
        .map(|axis| source.end(axis).min(target.end(axis)).saturating_sub(start[axis]))
        .collect();
    let (count, row) = (shape.iter().product(), shape.last().map_or(1, |&row| row.max(1)));
    let offset_in = |region: &Region, mut element: usize| {
        let (mut offset, mut stride) = (0, 1);
        for axis in axes.clone().rev() {
            offset += (start[axis] - region.start[axis] + element % shape[axis]) * stride;
            (element, stride) = (element / shape[axis], stride * region.shape[axis]);
        }
        offset
    };
    with_word!(from.dtype(), T => {
        let (from, to) = (from.words::<T>(), to.words_mut::<T>());
        for element in (0..count).step_by(row) {
            let from = &from[offset_in(source, element)..][..row];
            to[offset_in(target, element)..][..row].clone_from_slice(from);
        }
    });
    Ok(count)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn signed_numbers_take_the_fewest_bytes() {
        let cases: [(i64, &[u8]); 6] = [
            (8, &[0x88]),
            (63, &[0xbf]),
            (64, &[0xc0, 0x40]),
            (75, &[0xc0, 0x4b]),
            (8192, &[0xe0, 0x20, 0]),
            (-1, &[0x7f]),
        ];
        for (value, expected) in cases {
            let mut key = Vec::new();
            push_signed(&mut key, value);
            assert_eq!(key, expected, "{value}");
        }
    }

    #[test]
    fn a_requested_part_is_cut_from_a_whole_tensor() {
        let stored = Tensor::from_vec([3, 4], (0..12).collect::<Vec<i32>>()).unwrap();
        let wanted = Region::parse("3 4 -:1,2", &[3, 4]).unwrap();
        let mut part = Tensor::zeros(stored.dtype(), &wanted.shape).unwrap();
        assert_eq!(copy_overlap(&stored, &Region::whole(&[3, 4]), &mut part, &wanted).unwrap(), 6);
        assert_eq!(part.as_slice::<i32>().unwrap(), [1, 2, 5, 6, 9, 10]);
        assert!(Region::parse("3 4 2,2:-", &[3, 4]).is_err());
    }
}
