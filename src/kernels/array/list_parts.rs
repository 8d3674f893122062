//! Ops on many items of a tensor list at once: scattering, splitting, joining and adding.

use super::items::ITEM_WORK;
use super::join::concat;
use super::list::{List, list, partial_shape, update};
use super::rows::{check_indices, zeros};
use super::slice::split;
use crate::error::{Result, bail, ensure};
use crate::kernels::base::{
    Args, Context, Outputs, Registry, dims, kernel, kernel_with_outputs, sizes,
};
use crate::kernels::math::ADD;
use crate::tensor::{DType, PartialShape, Tensor};

/// Zeroing and adding recurse into nested lists, so the depth of nesting is limited.
const MAX_DEPTH: usize = 64;

pub fn register(ops: &mut Registry) {
    ops.add_plain("TensorListScatter", 3, scatter_into_new).fixed_shape();
    ops.add_plain("TensorListScatterV2", 4, scatter_into_new).fixed_shape();
    ops.add_plain("TensorListScatterIntoExistingList", 3, |args, cx| {
        let (rows, indices) = (args[1].clone(), args[2].clone());
        update(args.take(0), |list| scatter(cx, list, &rows, &indices))
    })
    .fixed_shape();
    ops.add_plain("TensorListSplit", 3, split_into_new);
    ops.add("TensorListConcat", 1, |setup| {
        let any = PartialShape::default();
        let shape = setup.node.attrs.optional("element_shape")?.unwrap_or(&any).clone();
        kernel_with_outputs(move |args, cx| join(cx, list(&args[0])?, &shape, &[]))
    })
    .output_types(&[(0, "element_dtype")])
    .hints(&["element_shape"])
    .outputs(&["tensor", "lengths"]);
    ops.add("TensorListConcatV2", 3, |_| {
        kernel_with_outputs(|args, cx| {
            join(cx, list(&args[0])?, &partial_shape(&args[1])?, &sizes(&args[2])?)
        })
    })
    .output_types(&[(0, "element_dtype")])
    .outputs(&["tensor", "lengths"]);
    ops.add("TensorListElementShape", 1, |setup| {
        let dtype: DType = setup.get("shape_type")?;
        kernel(move |args, cx| {
            let shape = match list(&args[0])?.element_shape.dims() {
                Some(dims) => cx.collect(&[dims.len()], dims.iter().map(written_size))?,
                None => Tensor::scalar(-1),
            };
            cx.cast(shape, dtype)
        })
    })
    .reads_only_shapes();
}

fn written_size(size: &Option<usize>) -> i64 {
    size.map_or(-1, |size| size as i64)
}

fn deeper(depth: usize) -> Result<usize> {
    ensure!(depth < MAX_DEPTH, Unimplemented, "lists are nested more than {MAX_DEPTH} deep");
    Ok(depth + 1)
}

/// A list like this one, with zeros for its items. `depth` counts the lists around it.
pub fn zeroed_list(cx: &Context, handle: &Tensor, depth: usize) -> Result<Tensor> {
    let items = &list(handle)?.items;
    cx.spend(items.len() * ITEM_WORK)?;
    let zeroed = |item: &Tensor| match item.dtype() {
        DType::Variant => zeroed_list(cx, item, deeper(depth)?),
        dtype => zeros(cx, dtype, item.shape()),
    };
    update(handle.clone(), |list| {
        list.items.fill(cx, &mut |index| items[index].as_ref().map(zeroed).transpose())
    })
}

/// The sum of two lists, item by item. An item that was never set adds nothing.
pub fn add_lists(cx: &Context, left: &Tensor, right: &Tensor, depth: usize) -> Result<Tensor> {
    let (first, terms) = (list(left)?, list(right)?);
    update(left.clone(), |sums| {
        let alike = sums.dtype == terms.dtype && sums.items.len() == terms.items.len();
        ensure!(alike, "the lists must have one dtype and one length");
        sums.element_shape = sums.element_shape.merge(&terms.element_shape)?;
        cx.spend(terms.items.len() * ITEM_WORK)?;
        sums.items.fill(cx, &mut |index| match (&first.items[index], &terms.items[index]) {
            (Some(a), Some(b)) if a.dtype() == DType::Variant => {
                add_lists(cx, a, b, deeper(depth)?).map(Some)
            }
            (Some(a), Some(b)) => {
                ensure!(a.shape() == b.shape(), "items that are added must have one shape");
                ADD.apply(cx, a, b).map(Some)
            }
            (a, b) => Ok(a.as_ref().or(b.as_ref()).cloned()),
        })
    })
}

fn scatter_into_new(args: &mut Args, cx: &Context) -> Result<Tensor> {
    let mut list = List::new(args[0].dtype(), &args[2])?;
    let len = args.iter().nth(3).map_or(Ok(-1), Tensor::integer)?;
    ensure!(len >= -1, "a list cannot have {len} items");
    if let Ok(len) = usize::try_from(len) {
        check_indices(cx, &args[1].integers()?, len)?;
        list.items.resize(cx, len)?;
    }
    scatter(cx, &mut list, &args[0], &args[1])?;
    Ok(list.into_tensor())
}

fn scatter(cx: &Context, list: &mut List, rows: &Tensor, indices: &Tensor) -> Result<()> {
    let [count] = dims(indices)?;
    ensure!(rows.shape().first() == Some(&count), "expected a row for each of {count} indices");
    cx.spend(count * ITEM_WORK)?;
    let (indices, shape) = (sizes(indices)?, &rows.shape()[1..]);
    let Some(highest) = indices.iter().max() else { return Ok(()) };
    let row = |at: usize| rows.view(at * (rows.len() / count), shape);
    list.check(&row(0)?)?;
    list.items.resize(cx, list.items.len().max(highest + 1))?;
    for (at, &index) in indices.iter().enumerate() {
        list.items.set(cx, index, Some(row(at)?))?;
    }
    Ok(())
}

/// Returns `shape` without its first axis.
fn after_first(shape: &PartialShape) -> Result<PartialShape> {
    Ok(match shape.dims() {
        None => PartialShape::default(),
        Some([]) => bail!(InvalidArgument, "the items must have at least one dimension"),
        Some([_, rest @ ..]) => PartialShape::from_sizes(rest.iter().map(written_size)),
    })
}

fn split_into_new(args: &mut Args, cx: &Context) -> Result<Tensor> {
    let (x, mut list, lengths) =
        (&args[0], List::new(args[0].dtype(), &args[1])?, sizes(&args[2])?);
    after_first(&list.element_shape)?.merge(&after_first(&x.shape().into())?)?;
    let total = lengths.iter().try_fold(0usize, |total, &len| total.checked_add(len));
    ensure!(total == Some(x.shape()[0]), "the lengths must add up to {}", x.shape()[0]);
    list.items.resize(cx, lengths.len())?;
    let mut parts = split(cx, x, 0, lengths.into_iter())?.into_iter();
    list.items.fill(cx, &mut |_| Ok(parts.next()))?;
    Ok(list.into_tensor())
}

/// Concatenates the items. An item that was never set is zeros, whose length comes from the list's
/// element shape, or else from `lengths`.
fn join(cx: &Context, list: &List, hint: &PartialShape, lengths: &[usize]) -> Result<Outputs> {
    cx.spend(list.items.len() * 4 * ITEM_WORK)?;
    let _handles = cx.reserve(list.items.len() * 2 * size_of::<Tensor>())?;
    let mut row = after_first(hint)?.merge(&after_first(&list.element_shape)?)?;
    let mut common = list.element_shape.dims().and_then(|dims| dims[0]);
    if row.known().is_none() {
        for item in list.items.iter().flatten() {
            row = row.merge(&after_first(&item.shape().into())?)?;
        }
        let mut set = list.items.iter().flatten().map(|item| item.shape()[0]);
        common = common.or_else(|| set.next().filter(|&first| set.all(|len| len == first)));
    }
    let Some(row) = row.known() else {
        bail!(InvalidArgument, "no item is set, and the rows have the incomplete shape {row}")
    };
    let blank = |len: usize| zeros(cx, list.dtype, &[&[len], &row[..]].concat());
    let item =
        |(at, item): (usize, &Option<Tensor>)| match (item, common.or(lengths.get(at).copied())) {
            (Some(item), _) => Ok(item.clone()),
            (None, Some(len)) => blank(len),
            (None, None) => {
                bail!(InvalidArgument, "item {at} was never set, and has no known length")
            }
        };
    let (none, items) =
        (blank(0)?, list.items.iter().enumerate().map(item).collect::<Result<Vec<_>>>()?);
    let joined = concat(cx, &[&none].into_iter().chain(&items).collect::<Vec<_>>(), 0)?;
    let lengths = cx.collect(&[items.len()], items.iter().map(|item| item.shape()[0] as i64))?;
    Ok(Outputs::from_iter([joined, lengths]))
}
