//! Updates to some rows of a variable, in place.

use std::cell::RefCell;

use super::update::{Places, update_rows};
use super::variable::rows;
use crate::error::Result;
use crate::kernels::array::{Merge, filled, ignores_bad_indices, nd_places};
use crate::kernels::base::{Context, Outputs, Registry, kernel_with_outputs, same_dtype};
use crate::kernels::math::DIV;
use crate::tensor::Tensor;

pub fn register(ops: &mut Registry) {
    for (name, merge) in [
        ("ResourceScatterUpdate", Some(Merge::Replace)),
        ("ResourceScatterAdd", Some(Merge::Add)),
        ("ResourceScatterSub", Some(Merge::Subtract)),
        ("ResourceScatterMul", Some(Merge::Multiply)),
        ("ResourceScatterDiv", None),
        ("ResourceScatterMin", Some(Merge::Lower)),
        ("ResourceScatterMax", Some(Merge::Raise)),
        ("ResourceScatterNdUpdate", Some(Merge::Replace)),
        ("ResourceScatterNdAdd", Some(Merge::Add)),
        ("ResourceScatterNdSub", Some(Merge::Subtract)),
        ("ResourceScatterNdMin", Some(Merge::Lower)),
        ("ResourceScatterNdMax", Some(Merge::Raise)),
    ] {
        let is_nd = name.contains("Nd");
        ops.add(name, 3, move |setup| {
            let lenient = is_nd && ignores_bad_indices(setup)?;
            kernel_with_outputs(move |args, cx| {
                let (indices, updates) = (&args[1], RefCell::new(args[2].clone()));
                cx.spend(indices.len() * 20)?;
                let find = &mut |values: &[&Tensor]| {
                    let (value, mut updates) = (values[0], updates.borrow_mut());
                    same_dtype(value, &updates)?;
                    if !is_nd && updates.rank() == 0 && value.rank() > 0 {
                        *updates =
                            filled(cx, &[indices.shape(), &value.shape()[1..]].concat(), &updates)?;
                    }
                    let rows = if is_nd {
                        nd_places(cx, value, indices, &updates, lenient)?.words().to_vec()
                    } else {
                        rows(cx, value, indices, &updates)?
                    };
                    Ok(Places { width: updates.len() / rows.len().max(1), rows })
                };
                update_rows(cx, &[&args[0]], find, &|copies, places| {
                    let merged = |copy| scatter(cx, copy, places, &updates.borrow(), merge);
                    copies.into_iter().map(merged).collect()
                })?;
                Ok(Outputs::new())
            })
        })
        .hints(&["use_locking"])
        .outputs(&[])
        .writes_variables(1)
        .writes_sparsely(true)
        .adds_to_variable(matches!(merge, Some(Merge::Add | Merge::Subtract)))
        .fixed_shape();
    }
}

/// Merges updates into some rows, or divides the rows if there is no `merge`.
fn scatter(
    cx: &Context,
    rows: Tensor,
    places: &[i64],
    updates: &Tensor,
    merge: Option<Merge>,
) -> Result<Tensor> {
    if let Some(merge) = merge {
        return merge.rows(cx, rows, places, updates);
    }
    let width = updates.len() / places.len();
    places.iter().enumerate().try_fold(rows, |rows, (part, &place)| {
        let (row, divisor) =
            (rows.view(place as usize * width, &[width])?, updates.view(part * width, &[width])?);
        let quotient = DIV.apply(cx, &row, &divisor)?;
        drop(row);
        Merge::Replace.rows(cx, rows, &[place], &quotient)
    })
}
