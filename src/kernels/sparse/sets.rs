//! Operations on sets, each of which is a row of a dense or sparse tensor.

use std::collections::BTreeMap;

use super::entries::{SORT_WORK, Sparse};
use crate::error::{Result, bail, ensure};
use crate::kernels::array::{flat_index, tally};
use crate::kernels::base::{Args, Context, Registry, kernel, kernel_with_outputs, same_dtype};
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
        let rows = (0..x.len()).map(|at| (at / x.shape()[shape.len()]) as i64);
        Ok(Self { rows: cx.collect(&[x.len()], rows)?, shape, values: x.clone() })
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
        DType::String => typed(cx, sets, sets.map(|set| set.values.words::<Vec<u8>>()), rule)?,
        dtype if dtype.is_integer() && dtype != DType::U64 => {
            let [left, right] = sets.map(|set| cx.cast(set.values.clone(), DType::I64));
            typed::<i64>(cx, sets, [left?.words(), right?.words()], rule)?
        }
        dtype => bail!(Unimplemented, "dtype {dtype} is not supported by this op"),
    };
    Ok(Sparse { values: cx.cast(result.values, a.values.dtype())?, ..result })
}

fn typed<T: Element + Ord>(
    cx: &Context,
    sets: [&Sets; 2],
    values: [&[T]; 2],
    rule: Rule,
) -> Result<Sparse> {
    let (last, total) = (sets[0].shape.len(), values[0].len() + values[1].len());
    cx.spend(total.saturating_mul(SORT_WORK))?;
    let _scratch = cx.reserve(total.saturating_mul(96))?;
    let mut members = BTreeMap::<(usize, &T), [bool; 2]>::new();
    let progress = cx.progress();
    for side in 0..2 {
        for (&row, value) in sets[side].rows.words::<i64>().iter().zip(values[side]) {
            progress.advance(SORT_WORK)?;
            members.entry((row as usize, value)).or_default()[side] = true;
        }
    }
    members.retain(|_, sides| rule(*sides));
    let mut shape: Shape = sets[0].shape.iter().copied().chain([0]).collect();
    let mut indices = cx.allocate(DType::I64, &[members.len(), shape.len()])?;
    let (mut previous, mut count) = (0, 0);
    for (index, &(mut row, _)) in
        indices.words_mut::<i64>().chunks_mut(last + 1).zip(members.keys())
    {
        (previous, count) = (row, if row == previous { count + 1 } else { 1 });
        (index[last], shape[last]) = (count as i64 - 1, shape[last].max(count));
        for axis in (0..last).rev() {
            (row, index[axis]) = (row / shape[axis], (row % shape[axis]) as i64);
        }
    }
    let values = cx.collect(&[members.len()], members.keys().map(|&(_, value)| value.clone()))?;
    Ok(Sparse { indices, values, shape })
}
