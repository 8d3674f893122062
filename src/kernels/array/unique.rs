//! Ops that tell equal elements from distinct ones.

use std::collections::HashMap;
use std::hash::Hash;

use super::gather::gather;
use super::join::concat;
use super::rows::{indices_where, tally};
use super::strided::transpose;
use crate::error::{Result, bail};
use crate::graph::RaggedRule;
use crate::kernels::base::{
    Context, Kernel, Outputs, Registry, Setup, dims, kernel_with_outputs, resolve_axis,
};
use crate::tensor::{DType, Shape, Tensor};

/// The work of finding one row in a hash table.
const LOOKUP_WORK: usize = 50;

pub fn register(ops: &mut Registry) {
    for (name, inputs) in [("Unique", 1), ("UniqueV2", 2)] {
        ops.add(name, inputs, |setup| unique(setup, false))
            .outputs(&["y", "idx"])
            .data_dependent_shape()
            .keeps_ragged_rows_apart(RaggedRule::Unique);
    }
    for (name, inputs) in [("UniqueWithCounts", 1), ("UniqueWithCountsV2", 2)] {
        ops.add(name, inputs, |setup| unique(setup, true))
            .outputs(&["y", "idx", "count"])
            .data_dependent_shape();
    }
    ops.add("ListDiff", 2, |setup| {
        let index_type = setup.get_or("out_idx", DType::I32)?;
        kernel_with_outputs(move |args, cx| {
            let ([len], [unwanted]) = (dims(&args[0])?, dims(&args[1])?);
            let (ids, _) = number_rows(cx, &concat(cx, &[&args[1], &args[0]], 0)?)?;
            let (unwanted, ids) = ids.words::<i64>().split_at(unwanted);
            let last_unwanted = unwanted.iter().max().map_or(-1, |&id| id);
            let kept = indices_where(cx, len, &|at| ids[at] > last_unwanted)?;
            Ok(Outputs::from_iter([gather(cx, &args[0], &kept, 0, 0)?, cx.cast(kept, index_type)?]))
        })
    })
    .outputs(&["out", "idx"])
    .data_dependent_shape();
}

fn unique(setup: &Setup, with_counts: bool) -> Result<Kernel> {
    let index_type = setup.get_or("out_idx", DType::I32)?;
    kernel_with_outputs(move |args, cx| {
        let x = &args[0];
        let axis = match args.iter().nth(1).filter(|axis| !axis.is_empty()) {
            Some(axis) => resolve_axis(axis.integer()?, x.rank())?,
            None => dims::<1>(x).map(|_| 0)?,
        };
        let order: Shape =
            [axis].into_iter().chain((0..x.rank()).filter(|&at| at != axis)).collect();
        let (ids, firsts) = number_rows(cx, &transpose(cx, x, &order)?)?;
        let counts = with_counts.then(|| tally(cx, ids.words(), firsts.len())).transpose()?;
        let indices = [ids].into_iter().chain(counts).map(|x| cx.cast(x, index_type));
        [gather(cx, x, &firsts, axis as i64, 0)].into_iter().chain(indices).collect()
    })
}

/// Numbers the distinct rows as they first appear. Gives each row's number, and each number's
/// first row.
fn number_rows(cx: &Context, x: &Tensor) -> Result<(Tensor, Tensor)> {
    fn typed<T: Hash + Eq>(cx: &Context, keys: &[T], len: usize) -> Result<(Tensor, Tensor)> {
        let (width, mut seen) = (keys.len() / len.max(1), HashMap::new());
        let _table = cx.reserve(len.saturating_mul(4 * size_of::<(&[T], i64)>()))?;
        let mut firsts = Vec::new();
        let ids = (0..len).map(|row| {
            *seen.entry(&keys[row * width..][..width]).or_insert_with(|| {
                firsts.push(row as i64);
                firsts.len() as i64 - 1
            })
        });
        Ok((cx.collect(&[len], ids)?, cx.collect(&[firsts.len()], firsts)?))
    }
    let len = x.shape()[0];
    cx.spend(len.saturating_mul(LOOKUP_WORK).saturating_add(x.footprint()))?;
    let keys = match x.dtype() {
        DType::String => return typed::<Vec<u8>>(cx, x.words(), len),
        dtype if dtype.is_float() => {
            // The two zeros are equal, and each NaN differs from every other.
            let key = |(&value, at): (&f64, u64)| match value.is_nan() {
                true => f64::NAN.to_bits() | at,
                false => (value + 0.0).to_bits(),
            };
            let values = cx.cast(x.clone(), DType::F64)?;
            cx.collect(x.shape(), values.words().iter().zip(0..).map(key))?
        }
        dtype if dtype.is_integer() || dtype == DType::Bool => cx.cast(x.clone(), DType::U64)?,
        dtype => bail!(Unimplemented, "dtype {dtype} is not supported by this op"),
    };
    typed::<u64>(cx, keys.words(), len)
}
