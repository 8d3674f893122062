//! Set operations between the rows of two tensors.

use std::collections::BTreeMap;

use super::entries::{SORT_WORK, Sparse};
use crate::error::{Result, bail, ensure};
use crate::kernels::base::{Context, Registry, kernel_with_outputs, same_dtype};
use crate::tensor::{DType, Element, Shape, Tensor};

/// Whether a value is kept, given whether each of the two sets has it.
type Rule = fn([bool; 2]) -> bool;

const RULES: [(&str, Rule); 4] = [
    ("a-b", |[a, b]| a && !b),
    ("b-a", |[a, b]| b && !a),
    ("intersection", |[a, b]| a && b),
    ("union", |_| true),
];

pub fn register(ops: &mut Registry) {
    ops.add("DenseToDenseSetOperation", 2, |setup| {
        let rule = setup.choice("set_operation", &RULES)?;
        kernel_with_outputs(move |args, cx| {
            let (a, b) = (&args[0], &args[1]);
            same_dtype(a, b)?;
            ensure!(
                a.rank() >= 2
                    && a.rank() == b.rank()
                    && b.shape().starts_with(&a.shape()[..a.rank() - 1]),
                "the sets must have two or more axes, and differ in the last alone"
            );
            let result = match a.dtype() {
                DType::String => combine::<Vec<u8>>(cx, [a, b], rule)?,
                dtype if dtype.is_integer() && dtype != DType::U64 => {
                    let wide = [cx.cast(a.clone(), DType::I64)?, cx.cast(b.clone(), DType::I64)?];
                    combine::<i64>(cx, wide.each_ref(), rule)?
                }
                dtype => bail!(Unimplemented, "dtype {dtype} is not supported by this op"),
            };
            Sparse { values: cx.cast(result.values, a.dtype())?, ..result }.into_outputs(cx)
        })
    })
    .outputs(&["result_indices", "result_values", "result_shape"])
    .hints(&["validate_indices"]);
}

fn combine<T: Element + Ord>(cx: &Context, sets: [&Tensor; 2], rule: Rule) -> Result<Sparse> {
    let (last, total) = (sets[0].rank() - 1, sets[0].len() + sets[1].len());
    cx.spend(total.saturating_mul(SORT_WORK))?;
    let _scratch = cx.reserve(total.saturating_mul(96))?;
    let mut members = BTreeMap::<(usize, &T), [bool; 2]>::new();
    for (side, set) in sets.into_iter().enumerate() {
        for (at, value) in set.words().iter().enumerate() {
            members.entry((at / set.shape()[last], value)).or_default()[side] = true;
        }
    }
    members.retain(|_, sides| rule(*sides));
    let mut shape = Shape::from_slice(sets[0].shape());
    shape[last] = 0;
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
