//! Operations on sets, each of which is a row of a dense or sparse tensor.

use std::cmp::Ordering;

use super::entries::{SORT_WORK, Sparse};
use crate::error::{Result, bail, ensure};
use crate::kernels::array::{flat_index, tally};
use crate::kernels::base::{
    Args, Context, Registry, kernel, kernel_with_outputs, same_dtype, sort_by,
};
use crate::tensor::{DType, Element, Shape, Tensor, element_count};

/// Whether a value is kept, given whether each of the two sets has it.
type Rule = fn([bool; 2]) -> bool;

const RULES: [(&str, Rule); 4] = [
    ("a-b", |[a, b]| a && !b),
    ("b-a", |[a, b]| b && !a),
    ("intersection", |[a, b]| a && b),
    ("union", |_| true),
];

pub fn register(ops: &mut Registry) {
    for (name, first, second) in [
        ("DenseToDenseSetOperation", 1, 1),
        ("DenseToSparseSetOperation", 1, 3),
        ("SparseToSparseSetOperation", 3, 3),
    ] {
        ops.add(name, first + second, move |setup| {
            let rule = setup.choice("set_operation", &RULES)?;
            let validates = setup.get_or("validate_indices", true)?;
            kernel_with_outputs(move |args, cx| {
                let side = |at, inputs| match inputs {
                    1 => Sets::dense(cx, &args[at]),
                    _ => Sets::sparse(cx, args, at, validates),
                };
                combine(cx, [&side(0, first)?, &side(first, second)?], rule)?.into_outputs(cx)
            })
        })
        .outputs(&["result_indices", "result_values", "result_shape"])
        .data_dependent_shape();
    }
    ops.add("SetSize", 3, |setup| {
        let validates = setup.get_or("validate_indices", true)?;
        kernel(move |args, cx| {
            let sets = Sets::sparse(cx, args, 0, validates)?;
            let distinct = Sets::of(cx, combine(cx, [&sets; 2], |_| true)?)?;
            let sizes = tally(cx, distinct.rows.words(), element_count(&sets.shape)?)?;
            cx.cast(sizes.reshape(&sets.shape)?, DType::I32)
        })
    })
    .data_dependent_shape();
}

struct Sets {
    /// The tensor's shape, without the last axis.
    shape: Shape,
    /// For each value, which set it is in.
    rows: Tensor,
    values: Tensor,
}

fn outer(shape: &[usize]) -> Result<Shape> {
    ensure!(shape.len() >= 2, "the sets must have two or more axes");
    element_count(&shape[..shape.len() - 1]).map(|_| shape[..shape.len() - 1].into())
}

impl Sets {
    fn dense(cx: &Context, x: &Tensor) -> Result<Self> {
        let shape = outer(x.shape())?;
        let mut rows = cx.allocate(DType::I64, &[x.len()])?;
        let sets = rows.words_mut::<i64>().chunks_mut(x.shape()[shape.len()].max(1));
        sets.zip(0..).for_each(|(set, row)| set.fill(row));
        Ok(Self { rows, shape, values: x.clone() })
    }

    fn sparse(cx: &Context, args: &Args, first: usize, validates: bool) -> Result<Self> {
        let x = Sparse::at(cx, args, first)?;
        x.check_bounds()?;
        let is_valid = !validates || x.each_index().is_sorted_by(|a, b| a < b);
        ensure!(is_valid, "the indices must be in row-major order, without repeats");
        Self::of(cx, x)
    }

    fn of(cx: &Context, x: Sparse) -> Result<Self> {
        let shape = outer(&x.shape)?;
        let rows = cx.collect(&[x.len()], x.each_index().flat_map(|at| flat_index(at, &shape)))?;
        Ok(Self { shape, rows, values: x.values })
    }
}

fn combine(cx: &Context, sets @ [a, b]: [&Sets; 2], rule: Rule) -> Result<Sparse> {
    same_dtype(&a.values, &b.values)?;
    ensure!(a.shape == b.shape, "the sets must differ in the last axis alone");
    let result = match a.values.dtype() {
        DType::String => {
            let values = sets.map(|set| set.values.words::<Vec<u8>>());
            typed(cx, sets, &|side, at| &values[side][at], &Vec::clone, &|_| None, rule)?
        }
        dtype if dtype.is_integer() && dtype != DType::U64 => {
            let [left, right] = sets.map(|set| cx.cast(set.values.clone(), DType::I64));
            let wide = [left?, right?];
            let values = wide.each_ref().map(Tensor::words::<i64>);
            typed(cx, sets, &|side, at| values[side][at], &|key| key, &|key| Some(key as u8), rule)?
        }
        dtype => bail!(Unimplemented, "dtype {dtype} is not supported by this op"),
    };
    Ok(Sparse { values: cx.cast(result.values, a.values.dtype())?, ..result })
}

/// Sorts each set by the `key` of each side's values, and merges the two sides. A key with a cheap
/// `hash` is mostly sorted only once, however often it is repeated.
fn typed<K: Copy + Ord, T: Element>(
    cx: &Context,
    sets: [&Sets; 2],
    key: &impl Fn(usize, usize) -> K,
    value: &impl Fn(K) -> T,
    hash: &impl Fn(K) -> Option<u8>,
    rule: Rule,
) -> Result<Sparse> {
    let (last, total) = (sets[0].shape.len(), sets[0].rows.len() + sets[1].rows.len());
    cx.spend(total.saturating_mul(SORT_WORK))?;
    let _scratch = cx.reserve(total.saturating_mul(3 * size_of::<(i64, K)>()))?;
    let (progress, mut sides) = (cx.progress(), [Vec::new(), Vec::new()]);
    for (side, sorted) in sides.iter_mut().enumerate() {
        let rows = sets[side].rows.words::<i64>();
        if !rows.is_sorted() {
            sorted.extend(rows.iter().enumerate().map(|(at, &row)| (row, key(side, at))));
            sort_by(&progress, sorted, &Ord::cmp)?;
            sorted.dedup();
            continue;
        }
        let (mut keys, mut first) = (Vec::new(), 0);
        for set in rows.chunk_by(i64::eq) {
            let all = (first..first + set.len()).map(|at| key(side, at));
            if set.len() < 256 {
                keys.extend(all);
            } else {
                let mut latest = [None; 256];
                keys.extend(all.filter(|&key| {
                    hash(key).is_none_or(|at| latest[usize::from(at)].replace(key) != Some(key))
                }));
            }
            sort_by(&progress, &mut keys, &Ord::cmp)?;
            keys.dedup();
            sorted.extend(keys.drain(..).map(|key| (set[0], key)));
            first += set.len();
        }
    }
    let ([a, b], [mut i, mut j], mut members) = (sides, [0; 2], Vec::new());
    let [keeps_first, keeps_both, keeps_second] =
        [[true, false], [true; 2], [false, true]].map(rule);
    while i < a.len() && j < b.len() {
        let order = a[i].cmp(&b[j]);
        match order {
            Ordering::Less if keeps_first => members.push(a[i]),
            Ordering::Equal if keeps_both => members.push(a[i]),
            Ordering::Greater if keeps_second => members.push(b[j]),
            _ => {}
        }
        (i, j) = (i + usize::from(order.is_le()), j + usize::from(order.is_ge()));
    }
    members.extend(
        a[i..].iter().filter(|_| keeps_first).chain(b[j..].iter().filter(|_| keeps_second)),
    );

    let mut shape: Shape = sets[0].shape.iter().copied().chain([0]).collect();
    let mut indices = cx.allocate(DType::I64, &[members.len(), shape.len()])?;
    let (mut places, mut index) =
        (indices.words_mut::<i64>().chunks_mut(last + 1), vec![0; last + 1]);
    for set in members.chunk_by(|a, b| a.0 == b.0) {
        let mut row = set[0].0 as usize;
        for axis in (0..last).rev() {
            (row, index[axis]) = (row / shape[axis], (row % shape[axis]) as i64);
        }
        for (at, place) in (0..set.len()).zip(&mut places) {
            index[last] = at as i64;
            place.iter_mut().zip(&index).for_each(|(to, from)| *to = *from);
        }
        shape[last] = shape[last].max(set.len());
    }
    let values = cx.collect(&[members.len()], members.iter().map(|&(_, key)| value(key)))?;
    Ok(Sparse { indices, values, shape })
}
