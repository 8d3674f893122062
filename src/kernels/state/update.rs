//! The two ways to change a variable's elements: wherever a kernel likes, or in some rows.

use std::ops::Range;

use indexmap::IndexSet;

use super::access::{Each, Reading, SHORT_WORK, Write, has_room_for};
use crate::error::{Error, Result, ensure, error};
use crate::kernels::base::Context;
use crate::kernels::simd::prefetch;
use crate::tensor::{DType, Tensor, Variable, with_word};

/// A long write gets a copy of the value if the value is at most this many times its work. A smaller
/// write is a plain copy of some elements, which readers can better wait for.
const MAX_COPY_RATIO: usize = 8;
/// The work of finding a row, besides that of its elements.
const ROW_WORK: usize = 50;
const CACHE_LINE: usize = 64;
/// The processor fetches the rest of a longer row by itself.
const MAX_PREFETCH: usize = 512;

pub fn variable(handle: &Tensor) -> Result<&Variable> {
    handle
        .opaque()
        .ok_or_else(|| error!(InvalidArgument, "expected a variable, got {}", handle.summary()))
}

/// TensorFlow gives this code for a read, and for the other ops one of three.
pub fn unset(name: &str) -> Error {
    error!(FailedPrecondition, "variable {name:?} has no value")
}

fn begin<'a>(cx: &Context, handles: &[&'a Tensor]) -> Result<Write<'a>> {
    let all = handles.iter().map(|handle| variable(handle)).collect::<Result<Each<_>>>()?;
    let is_repeated = |at: usize| all[..at].iter().any(|other| std::ptr::eq(*other, all[at]));
    ensure!(!(0..all.len()).any(is_repeated), "it takes one variable twice");
    Write::begin(cx, &all)
}

fn values<'a>(write: &Write, contents: &'a [Reading]) -> Result<Each<&'a Tensor>> {
    let value = |(variable, contents): (&&Variable, &'a Reading)| {
        let (name, dtypes) = (&variable.name, [DType::Resource, DType::Variant]);
        let value = contents.value.as_ref().ok_or_else(|| unset(name))?;
        ensure!(!dtypes.contains(&value.dtype()), "variable {name:?} holds {}", value.dtype());
        Ok(value)
    };
    write.variables.iter().zip(contents).map(value).collect()
}

/// Lends `change` the values of some variables. `prepare` sees them first, while others can still read
/// them, and returns the work of the change with whatever `change` needs. `change` must not fail once it
/// has changed anything, so it must neither spend nor poll then.
pub fn update<P, T>(
    cx: &Context,
    handles: &[&Tensor],
    prepare: impl FnOnce(&[&Tensor]) -> Result<(usize, P)>,
    change: impl FnOnce(P, &mut [&mut Tensor]) -> Result<T>,
) -> Result<T> {
    let write = begin(cx, handles)?;
    let contents = write.read();
    let old = values(&write, &contents)?;
    let (work, prepared) = prepare(&old)?;
    let len: usize = old.iter().map(|value| value.len()).sum();
    let is_copied = work > SHORT_WORK
        && len / MAX_COPY_RATIO <= work
        && has_room_for(cx, old.iter().map(|value| value.footprint()).sum());
    let copies = old.into_iter().filter(|_| is_copied).map(|value| cx.copy(value));
    let mut copies = copies.collect::<Result<Each<_>>>()?;
    drop(contents);
    if is_copied {
        let outcome = change(prepared, &mut Each::from_iter(&mut copies))?;
        return write.replace(cx, copies).map(|()| outcome);
    }
    let mut locked = write.lock_unshared(cx, &|value| cx.copy(value))?;
    change(prepared, &mut Each::from_iter(locked.iter_mut().flat_map(|it| &mut it.value)))
}

/// New contents for some rows of a variable. A row is any `width` elements that start at a multiple of
/// that width.
pub struct RowPatch {
    pub(super) rows: IndexSet<usize>,
    pub(super) width: usize,
    pub(super) values: Tensor,
}

impl RowPatch {
    /// Copies some of the patch's rows into the variable's value.
    fn apply(&self, part: Range<usize>, value: &mut Tensor) -> Result<()> {
        let (width, rows) = (self.width, &self.rows[part.clone()]);
        with_word!(value.dtype(), T => {
            let (from, to) = (&self.values.words::<T>()[part.start * width..], value.words_mut());
            for (from, row) in from.chunks(width).zip(rows) {
                to[row * width..][..width].clone_from_slice(from);
            }
        });
        if value.dtype() == DType::String {
            // A short string has kept the room of the one before, which is no longer charged for.
            for row in rows {
                let strings = &mut value.words_mut::<Vec<u8>>()[row * width..][..width];
                strings.iter_mut().for_each(Vec::shrink_to_fit);
            }
        }
        Ok(())
    }

    /// Whether [`Self::overlay`] can mend what is gathered along the first axis of this value.
    pub fn can_overlay(&self, value: &Tensor) -> bool {
        value.shape().iter().skip(1).product::<usize>().is_multiple_of(self.width)
    }

    /// Brings up to date the slices that were gathered from the variable by these indices.
    pub fn overlay(&self, indices: &[i64], gathered: &mut Tensor) -> Result<()> {
        let (width, each) = (self.width, gathered.len() / indices.len().max(1) / self.width);
        let rows = indices.iter().flat_map(|&index| (index as usize * each..).take(each));
        with_word!(gathered.dtype(), T => {
            for (to, row) in gathered.words_mut::<T>().chunks_mut(width).zip(rows) {
                if let Some(at) = self.rows.get_index_of(&row) {
                    to.clone_from_slice(&self.values.words()[at * width..][..width]);
                }
            }
        });
        Ok(())
    }
}

/// The rows that an update is for. A negative place stands for none.
pub struct Places {
    pub rows: Vec<i64>,
    pub width: usize,
}

type ChangeRows<'a> = dyn Fn(Each<Tensor>, &[i64]) -> Result<Each<Tensor>> + 'a;

/// Changes some rows of some variables that are alike. `find` checks the values, and gives the places.
/// `change` is given a copy of just those rows of each variable, and the places within the copies, so a
/// failure leaves the variables as they were.
pub fn update_rows(
    cx: &Context,
    handles: &[&Tensor],
    find: &mut dyn FnMut(&[&Tensor]) -> Result<Places>,
    change: &ChangeRows,
) -> Result<()> {
    let write = begin(cx, handles)?;
    let contents = write.read();
    let old = values(&write, &contents)?;
    let Places { rows: mut places, width } = find(&old)?;
    if places.is_empty() || width == 0 {
        return Ok(());
    }
    let mut rows = IndexSet::with_capacity(places.len().min(old[0].len() / width));
    for place in &mut places {
        // The rows of a large table are far apart, and their cache misses overlap the hashing.
        old.iter().for_each(|value| prefetch_row(value, *place, width));
        *place = usize::try_from(*place).map_or(-1, |row| rows.insert_full(row).0 as i64);
    }
    let copies = old.into_iter().map(|value| copy_rows(cx, value, &rows, width));
    let copies = copies.collect::<Result<Each<_>>>()?;
    drop(contents);
    let bytes_before: Each<_> = copies.iter().map(Tensor::footprint).collect();
    let changed = change(copies, &places)?;

    let (count, per_piece) = (rows.len(), (SHORT_WORK / (width + ROW_WORK)).max(1));
    let pieces = count.div_ceil(per_piece);
    if pieces > 1 {
        cx.may_block()?;
    }
    let mut locked = write.lock_unshared(cx, &|value| cx.copy(value))?;
    for ((contents, new), before) in locked.iter().zip(&changed).zip(bytes_before) {
        if let Some(value) = contents.value.as_ref().filter(|it| it.dtype() == DType::String) {
            value.exchange_strings(before, new.footprint())?;
        }
    }
    let rows = std::iter::repeat_n(rows, changed.len());
    let patches = rows.zip(changed).map(|(rows, values)| RowPatch { rows, width, values });
    if pieces > 1 {
        write.patch(locked, patches, pieces, &|patch, piece, value| {
            patch.apply(piece * per_piece..count.min((piece + 1) * per_piece), value)
        })
    } else {
        let values = locked.iter_mut().flat_map(|contents| &mut contents.value);
        patches.zip(values).try_for_each(|(patch, value)| patch.apply(0..count, value))
    }
}

fn prefetch_row(value: &Tensor, row: i64, width: usize) {
    let (Some(size), Ok(row)) = (value.dtype().size(), usize::try_from(row)) else { return };
    let (Ok(bytes), len) = (value.raw(), width * size) else { return };
    let start = bytes.as_ptr().wrapping_add(row * len);
    let offsets = (0..len.min(MAX_PREFETCH)).step_by(CACHE_LINE).chain([len.min(MAX_PREFETCH) - 1]);
    offsets.for_each(|offset| prefetch(start.wrapping_add(offset)));
}

fn copy_rows(cx: &Context, value: &Tensor, rows: &IndexSet<usize>, width: usize) -> Result<Tensor> {
    let mut copy = cx.allocate(value.dtype(), &[rows.len(), width])?;
    with_word!(value.dtype(), T => {
        for (to, row) in copy.words_mut::<T>().chunks_mut(width).zip(rows) {
            to.clone_from_slice(&value.words()[row * width..][..width]);
        }
    });
    Ok(copy)
}
