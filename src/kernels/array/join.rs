//! Ops that join tensors.

use smallvec::SmallVec;

use super::items::ITEM_WORK;
use crate::error::{Result, ensure};
use crate::graph::{RowRule, SizeInputs};
use crate::kernels::base::{ANY, Context, Registry, kernel, resolve_axis, same_dtype};
use crate::tensor::{DType, Element, Shape, Tensor, element_count, with_word};

type Parts<'a> = SmallVec<[&'a Tensor; 8]>;

pub fn register(ops: &mut Registry) {
    ops.add_plain("ConcatV2", 2..=ANY, |args, cx| {
        let count = args.len() - 1;
        concat(cx, &args.iter().take(count).collect::<Parts>(), args[count].integer()?)
    })
    .keeps_rows_apart(RowRule::Concat { is_axis_first: false })
    .takes_sizes(SizeInputs::Last)
    .appends();
    ops.add_plain("Concat", 2..=ANY, |args, cx| {
        concat(cx, &args.iter().skip(1).collect::<Parts>(), args[0].integer()?)
    })
    .keeps_rows_apart(RowRule::Concat { is_axis_first: true })
    .takes_sizes(SizeInputs::At(0))
    .appends();
    ops.add("Pack", 1..=ANY, |setup| {
        let axis = setup.get_or("axis", 0)?;
        kernel(move |args, cx| stack(cx, &args.iter().collect::<Parts>(), axis))
    })
    .keeps_rows_apart(RowRule::Pack);
}

pub fn concat(cx: &Context, parts: &[&Tensor], axis: i64) -> Result<Tensor> {
    let first = parts[0].shape();
    let axis = resolve_axis(axis, first.len())?;
    let mut shape = Shape::from_slice(first);
    for part in &parts[1..] {
        let fits = part.rank() == first.len()
            && (0..first.len()).all(|at| at == axis || part.shape()[at] == first[at]);
        ensure!(fits, "shapes {first:?} and {:?} differ off axis {axis}", part.shape());
        shape[axis] = shape[axis].saturating_add(part.shape()[axis]);
    }
    interleave(cx, parts, &shape, axis)
}

/// Joins one or more tensors of one shape along a new axis.
pub fn stack(cx: &Context, parts: &[&Tensor], axis: i64) -> Result<Tensor> {
    let mut shape = Shape::from_slice(parts[0].shape());
    for part in parts {
        ensure!(part.shape() == &shape[..], "cannot stack shapes {shape:?} and {:?}", part.shape());
    }
    let axis = resolve_axis(axis, shape.len() + 1)?;
    shape.insert(axis, parts.len());
    if let [only] = parts
        && only.dtype() != DType::Variant
    {
        return Tensor::clone(only).reshape(shape);
    }
    interleave(cx, parts, &shape, axis)
}

/// Makes each row of the output, from `axis` on, by joining one row of every part.
fn interleave(cx: &Context, parts: &[&Tensor], shape: &[usize], axis: usize) -> Result<Tensor> {
    fn typed<T: Element>(
        cx: &Context,
        parts: &[&Tensor],
        rows: usize,
        out: &mut [T],
    ) -> Result<()> {
        let width = out.len() / rows;
        // Narrow rows are filled a cache-sized band at a time, one part after another.
        let band = (4096 / width).max(1);
        cx.fill(out, width, 1, &|start, out| {
            for (out, first) in out.chunks_mut(band * width).zip((start / width..).step_by(band)) {
                let mut column = 0;
                for part in parts.iter().filter(|part| !part.is_empty()) {
                    let len = part.len() / rows;
                    let pairs = out
                        .chunks_exact_mut(width)
                        .zip(part.words::<T>()[first * len..].chunks_exact(len));
                    match len {
                        1 => pairs.for_each(|(to, from)| to[column].clone_from(&from[0])),
                        _ => pairs
                            .for_each(|(to, from)| to[column..column + len].clone_from_slice(from)),
                    }
                    column += len;
                }
            }
        })
    }
    parts.iter().try_for_each(|part| same_dtype(parts[0], part))?;
    if parts[0].dtype() == DType::Variant {
        return interleave_variants(cx, parts, shape, axis);
    }
    let mut out = cx.allocate(parts[0].dtype(), shape)?;
    if out.dtype() == DType::String {
        cx.afford(parts.iter().map(|part| part.footprint()).fold(0, usize::saturating_add))?;
    }
    if !out.is_empty() {
        with_word!(out.dtype(), T => {
            typed::<T>(cx, parts, shape[..axis].iter().product(), out.words_mut())
        })?;
    }
    Ok(out)
}

fn interleave_variants(
    cx: &Context,
    parts: &[&Tensor],
    shape: &[usize],
    axis: usize,
) -> Result<Tensor> {
    let len = element_count(shape)?;
    cx.spend(len * ITEM_WORK)?;
    let _handles = cx.reserve(len.saturating_mul(size_of::<Tensor>()))?;
    let rows = if len == 0 { 0 } else { shape[..axis].iter().product() };
    let mut scalars = Vec::new();
    for row in 0..rows {
        for part in parts {
            let width = part.len() / rows;
            scalars.extend((row * width..).take(width).map(|index| part.variant(index)));
        }
    }
    Tensor::from_variants(shape, scalars)
}
