//! Updates to some rows of a variable, in place.

use indexmap::IndexSet;

use super::variable::{rows, update_in_place};
use crate::error::{Result, bail, ensure, error};
use crate::kernels::base::{
    Context, Number, Outputs, Registry, kernel_with_outputs, same_dtype, strides_of, with_wide,
};
use crate::tensor::{Tensor, with_word};

#[derive(Clone, Copy, PartialEq)]
enum Combine {
    Replace,
    Add,
    Sub,
    Mul,
    Div,
    Min,
    Max,
}

/// Where each part of the updates goes, and the elements in one.
type Parts = (Vec<usize>, usize);

pub fn register(ops: &mut Registry) {
    for (name, combine) in [
        ("ResourceScatterUpdate", Combine::Replace),
        ("ResourceScatterAdd", Combine::Add),
        ("ResourceScatterSub", Combine::Sub),
        ("ResourceScatterMul", Combine::Mul),
        ("ResourceScatterDiv", Combine::Div),
        ("ResourceScatterMin", Combine::Min),
        ("ResourceScatterMax", Combine::Max),
        ("ResourceScatterNdUpdate", Combine::Replace),
        ("ResourceScatterNdAdd", Combine::Add),
        ("ResourceScatterNdSub", Combine::Sub),
        ("ResourceScatterNdMin", Combine::Min),
        ("ResourceScatterNdMax", Combine::Max),
    ] {
        let is_nd = name.contains("Nd");
        ops.add(name, 3, move |setup| {
            let skips_bad = setup.choice(
                "bad_indices_policy",
                &[("", false), ("DEFAULT", false), ("ERROR", false), ("IGNORE", true)],
            )?;
            kernel_with_outputs(move |args, cx| {
                let (indices, updates) = (&args[1], &args[2]);
                cx.spend(indices.len() * 20)?;
                update_in_place(cx, &[&args[0]], |values| {
                    let value = &mut *values[0];
                    same_dtype(value, updates)?;
                    let parts = if is_nd {
                        slices(value, indices, updates, skips_bad)?
                    } else {
                        rows(value, indices, Some(updates).filter(|updates| updates.rank() > 0))?
                    };
                    scatter(cx, value, parts, updates, combine)
                })?;
                Ok(Outputs::new())
            })
        })
        .hints(&["use_locking"])
        .outputs(&[])
        .writes_variables(1);
    }
}

/// Stands for the place of an index that is out of range and ignored.
const NOWHERE: usize = usize::MAX;

fn slices(value: &Tensor, indices: &Tensor, updates: &Tensor, skips_bad: bool) -> Result<Parts> {
    let (depth, outer) = match indices.shape() {
        [_] => (1, indices.shape()),
        [outer @ .., depth] => (*depth, outer),
        [] => bail!(InvalidArgument, "the indices must not be a scalar"),
    };
    ensure!(
        (1..=value.rank()).contains(&depth),
        "an index cannot have {depth} parts for rank {}",
        value.rank()
    );
    let (indexed, inner) = value.shape().split_at(depth);
    ensure!(
        updates.shape() == [outer, inner].concat(),
        "the updates must have shape {:?}",
        [outer, inner].concat()
    );
    let strides = strides_of(value.shape());
    let start = |index: &[i64]| {
        if index.iter().zip(indexed).all(|(&at, &len)| (at as u64) < len as u64) {
            return Ok(index
                .iter()
                .zip(&strides)
                .map(|(&at, &stride)| at as usize * stride as usize)
                .sum());
        }
        ensure!(skips_bad, "index {index:?} is outside shape {:?}", value.shape());
        Ok(NOWHERE)
    };
    Ok((
        indices.integers()?.chunks(depth).map(start).collect::<Result<_>>()?,
        inner.iter().product(),
    ))
}

/// Works on a copy of the rows that change, so that the variable is whole if it fails.
fn scatter(
    cx: &Context,
    value: &mut Tensor,
    (starts, len): Parts,
    updates: &Tensor,
    combine: Combine,
) -> Result<()> {
    cx.spend(starts.len().saturating_mul(len))?;
    let touched: IndexSet<usize> =
        starts.iter().copied().filter(|&start| start != NOWHERE).collect();
    let mut copy = cx.allocate(value.dtype(), &[touched.len(), len])?;
    // A scalar update serves every element.
    let step = usize::from(updates.rank() > 0);
    let pairs = starts
        .iter()
        .enumerate()
        .filter_map(|(part, start)| Some((touched.get_index_of(start)?, part)));
    let pairs = pairs
        .flat_map(|(row, part)| (0..len).map(move |at| (row * len + at, (part * len + at) * step)));
    if combine == Combine::Replace {
        with_word!(value.dtype(), T => {
            let (copy, updates) = (copy.words_mut::<T>(), updates.words::<T>());
            pairs.for_each(|(to, from)| copy[to].clone_from(&updates[from]));
        });
    } else {
        with_word!(value.dtype(), T => {
            for (row, &start) in copy.words_mut::<T>().chunks_mut(len.max(1)).zip(&touched) {
                row.clone_from_slice(&value.words()[start..][..len]);
            }
        });
        let (mut wide, updates) = (cx.widen_owned(copy)?, cx.widen(updates)?);
        with_wide!(wide.dtype(), T => {
            let (wide, updates) = (wide.words_mut::<T>(), updates.words::<T>());
            for (to, from) in pairs {
                wide[to] = wide[to].combined(combine, updates[from])?;
            }
            Ok(())
        })?;
        copy = cx.cast(wide, value.dtype())?;
    }
    with_word!(value.dtype(), T => {
        let value = value.words_mut::<T>();
        for (row, &start) in copy.words::<T>().chunks(len.max(1)).zip(&touched) {
            value[start..][..len].clone_from_slice(row);
        }
    });
    Ok(())
}

trait Combined: Number {
    fn minus(self, other: Self) -> Self;
    fn over(self, other: Self) -> Option<Self>;

    #[inline]
    fn combined(self, combine: Combine, other: Self) -> Result<Self> {
        Ok(match combine {
            Combine::Replace => other,
            Combine::Add => self.plus(other),
            Combine::Sub => self.minus(other),
            Combine::Mul => self.times(other),
            Combine::Div => self
                .over(other)
                .ok_or_else(|| error!(InvalidArgument, "integer division by zero"))?,
            Combine::Min => self.smaller(other),
            Combine::Max => self.larger(other),
        })
    }
}

macro_rules! combined {
    ($($type:ty),+: $minus:expr, $over:expr) => {$(
        impl Combined for $type {
            fn minus(self, other: Self) -> Self {
                $minus(self, other)
            }

            fn over(self, other: Self) -> Option<Self> {
                $over(self, other)
            }
        }
    )+};
}

combined!(f32, f64: |a, b| a - b, |a, b| Some(a / b));
combined!(i32, i64, u64: Self::wrapping_sub, Self::checked_div);
