//! Updates to some rows of a variable, in place.

use indexmap::IndexSet;

use super::variable::{rows, update_in_place};
use crate::error::Result;
use crate::kernels::array::{Merge, filled, ignores_bad_indices, nd_places};
use crate::kernels::base::{Context, Outputs, Registry, kernel_with_outputs, same_dtype};
use crate::kernels::math::DIV;
use crate::tensor::{DType, Tensor, with_word};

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
                let (indices, mut updates) = (&args[1], args[2].clone());
                cx.spend(indices.len() * 20)?;
                update_in_place(cx, &[&args[0]], |values| {
                    let value = &mut *values[0];
                    same_dtype(value, &updates)?;
                    if !is_nd && updates.rank() == 0 && value.rank() > 0 {
                        updates =
                            filled(cx, &[indices.shape(), &value.shape()[1..]].concat(), &updates)?;
                    }
                    let places = if is_nd {
                        nd_places(cx, value, indices, &updates, lenient)?
                    } else {
                        rows(cx, value, indices, &updates)?.into()
                    };
                    scatter(cx, value, places.words(), &updates, merge)
                })?;
                Ok(Outputs::new())
            })
        })
        .hints(&["use_locking"])
        .outputs(&[])
        .writes_variables(1)
        .fixed_shape();
    }
}

/// Merges updates into some rows, or divides the rows if there is no `merge`. It works on a copy of
/// the rows that change, so that a failure leaves the variable as it was.
fn scatter(
    cx: &Context,
    value: &mut Tensor,
    places: &[i64],
    updates: &Tensor,
    merge: Option<Merge>,
) -> Result<()> {
    if updates.is_empty() {
        return Ok(());
    }
    let (width, mut touched) = (updates.len() / places.len(), IndexSet::new());
    let in_copy =
        |&place: &i64| usize::try_from(place).map_or(-1, |row| touched.insert_full(row).0 as i64);
    let places = Vec::from_iter(places.iter().map(in_copy));
    let mut copy = cx.allocate(value.dtype(), &[touched.len(), width])?;
    with_word!(value.dtype(), T => {
        for (to, row) in copy.words_mut::<T>().chunks_mut(width).zip(&touched) {
            to.clone_from_slice(&value.words()[row * width..][..width]);
        }
    });
    let bytes_before = copy.footprint();
    let copy = match merge {
        Some(merge) => merge.rows(cx, copy, &places, updates)?,
        None => places.iter().enumerate().try_fold(copy, |copy, (part, &place)| {
            let (row, divisor) = (
                copy.view(place as usize * width, &[width])?,
                updates.view(part * width, &[width])?,
            );
            let quotient = DIV.apply(cx, &row, &divisor)?;
            drop(row);
            Merge::Replace.rows(cx, copy, &[place], &quotient)
        })?,
    };
    if value.dtype() == DType::String {
        value.exchange_strings(bytes_before, copy.footprint())?;
    }
    with_word!(value.dtype(), T => {
        for (from, row) in copy.words::<T>().chunks(width).zip(&touched) {
            value.words_mut()[row * width..][..width].clone_from_slice(from);
        }
    });
    if value.dtype() == DType::String {
        // A short string has kept the room of the one before, which is no longer charged for.
        for row in &touched {
            value.words_mut::<Vec<u8>>()[row * width..][..width]
                .iter_mut()
                .for_each(Vec::shrink_to_fit);
        }
    }
    Ok(())
}
