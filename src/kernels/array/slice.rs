//! Ops that cut parts out of a tensor, or write over them.

use smallvec::SmallVec;

use super::rows::zeros;
use super::strided::{broadcast_to, strided};
use crate::error::{Result, bail, ensure};
use crate::graph::{BufferUse, RowRule, SizeInputs};
use crate::kernels::base::{
    Args, Context, Kernel, Outputs, Registry, Setup, Walk, kernel, kernel_with_outputs,
    resolve_axis, same_dtype, sizes, strides_of,
};
use crate::tensor::{DType, Element, Shape, Tensor, with_word};

pub fn register(ops: &mut Registry) {
    ops.add_plain("Slice", 3, slice)
        .keeps_rows_apart(RowRule::Slice)
        .takes_sizes(SizeInputs::Last)
        .uses_buffer(BufferUse::Slices);
    ops.add("StridedSlice", 4, |setup| {
        let select = selector(setup)?;
        kernel(move |args, cx| {
            let part = select(cx, args[0].shape(), args)?;
            strided(cx, &args[0], part.start, &part.shape, &part.strides)
        })
    })
    .keeps_rows_apart(RowRule::StridedSlice)
    .takes_sizes(SizeInputs::SliceBounds)
    .uses_buffer(BufferUse::Slices);
    ops.add("TensorStridedSliceUpdate", 5, |setup| {
        let prepare = slice_updater(setup)?;
        kernel(move |args, cx| {
            let (update, mut base) = (prepare(cx, args[0].shape(), args)?, args.take(0));
            update.apply(cx, &mut base).map(|()| base)
        })
    })
    .uses_buffer(BufferUse::Updates);
    ops.add("StridedSliceGrad", 5, |setup| {
        let select = selector(setup)?;
        kernel(move |args, cx| {
            let mut base = zeros(cx, args[4].dtype(), &sizes(&args[0])?)?;
            let part = select(cx, base.shape(), args)?;
            ensure!(
                args[4].shape() == &part.shape[..],
                "the gradient must have shape {:?}",
                part.shape
            );
            SliceUpdate { part, values: args[4].clone() }.apply(cx, &mut base).map(|()| base)
        })
    });
    ops.add("Split", 2, |setup| {
        let parts: usize = setup.get("num_split")?;
        kernel_with_outputs(move |args, cx| {
            let axis = resolve_axis(args[0].integer()?, args[1].rank())?;
            let len = args[1].shape()[axis];
            ensure!(
                parts > 0 && len.is_multiple_of(parts),
                "an axis of {len} does not split into {parts} equal parts"
            );
            split(cx, &args[1], axis, std::iter::repeat_n(len / parts, parts))
        })
    })
    .outputs_counted_by("num_split")
    .keeps_rows_apart(RowRule::Split)
    .takes_sizes(SizeInputs::At(0));
    ops.add("SplitV", 3, split_by_sizes)
        .outputs_counted_by("num_split")
        .keeps_rows_apart(RowRule::AlongAxes { input: 2 })
        .takes_sizes(SizeInputs::From(1));
    ops.add("Unpack", 1, |setup| {
        let (parts, axis): (usize, i64) = (setup.get("num")?, setup.get_or("axis", 0)?);
        kernel_with_outputs(move |args, cx| {
            let axis = resolve_axis(axis, args[0].rank())?;
            let mut shape = Shape::from_slice(args[0].shape());
            ensure!(shape.remove(axis) == parts, "axis {axis} must have size {parts}");
            split(cx, &args[0], axis, std::iter::repeat_n(1, parts))?
                .into_iter()
                .map(|part| part.reshape(&shape))
                .collect()
        })
    })
    .outputs_counted_by("num")
    .keeps_rows_apart(RowRule::Unpack);
}

/// The box of the given shape whose first corner is `begin`.
pub fn crop(cx: &Context, x: &Tensor, begin: &[usize], shape: &[usize]) -> Result<Tensor> {
    let strides = strides_of(x.shape());
    strided(cx, x, offset_of(begin, &strides), shape, &strides)
}

fn offset_of(index: &[usize], strides: &[isize]) -> usize {
    index.iter().zip(strides).map(|(&index, &stride)| index * stride as usize).sum()
}

fn slice(args: &mut Args, cx: &Context) -> Result<Tensor> {
    let (x, begin, wanted) = (&args[0], sizes(&args[1])?, args[2].integers()?);
    let size = |axis: usize| {
        let left = x.shape()[axis].checked_sub(begin[axis])?;
        if wanted[axis] == -1 {
            Some(left)
        } else {
            usize::try_from(wanted[axis]).ok().filter(|&size| size <= left)
        }
    };
    let ranks_match = begin.len() == x.rank() && wanted.len() == x.rank();
    let Some(shape) =
        ranks_match.then(|| (0..x.rank()).map(size).collect::<Option<Shape>>()).flatten()
    else {
        bail!(InvalidArgument, "a slice of size {wanted:?} at {begin:?} does not fit the input")
    };
    crop(cx, x, &begin, &shape)
}

pub fn split(
    cx: &Context,
    x: &Tensor,
    axis: usize,
    lengths: impl Iterator<Item = usize>,
) -> Result<Outputs> {
    let (mut shape, strides, mut start) = (Shape::from_slice(x.shape()), strides_of(x.shape()), 0);
    let mut parts = Outputs::with_capacity(lengths.size_hint().0);
    for len in lengths {
        cx.spend(50)?;
        shape[axis] = len;
        parts.push(strided(cx, x, start, &shape, &strides)?);
        start += len * strides[axis] as usize;
    }
    Ok(parts)
}

fn split_by_sizes(setup: &Setup) -> Result<Kernel> {
    let parts: usize = setup.get("num_split")?;
    kernel_with_outputs(move |args, cx| {
        let (x, wanted) = (&args[0], cx.widen(&args[1])?.integers()?);
        let axis = resolve_axis(args[2].integer()?, x.rank())?;
        let given: i128 =
            wanted.iter().filter(|&&size| size >= 0).map(|&size| i128::from(size)).sum();
        let rest = x.shape()[axis] as i128 - given;
        let fits = match wanted.iter().filter(|&&size| size < 0).collect::<SmallVec<[_; 2]>>()[..] {
            [] => rest == 0,
            [-1] => rest >= 0,
            _ => false,
        };
        ensure!(
            fits && wanted.len() == parts,
            "axis {axis} does not split into {parts} parts of sizes {wanted:?}"
        );
        split(
            cx,
            x,
            axis,
            wanted.iter().map(|&size| if size < 0 { rest as usize } else { size as usize }),
        )
    })
}

/// The elements that a strided slice names.
struct Selection {
    start: usize,
    shape: Shape,
    strides: SmallVec<[isize; 6]>,
}

/// New values for the elements that a strided slice names.
pub struct SliceUpdate {
    part: Selection,
    values: Tensor,
}

impl SliceUpdate {
    /// Values for the box at `corner`, which must lie inside a tensor of shape `whole`.
    pub fn of_box(whole: &[usize], corner: &[usize], values: Tensor) -> Self {
        let strides = strides_of(whole);
        let start = offset_of(corner, &strides);
        Self { part: Selection { start, shape: values.shape().into(), strides }, values }
    }

    /// The number of elements that it writes.
    pub fn len(&self) -> usize {
        self.values.len()
    }

    /// Overwrites the selected elements, in a copy if `base` is shared. After a failure, `base` has
    /// its old elements.
    pub fn apply(&self, cx: &Context, base: &mut Tensor) -> Result<()> {
        let values = &self.values;
        if values.is_empty() {
            return Ok(());
        }
        same_dtype(base, values)?;
        cx.spend(values.footprint())?;
        if !base.is_unique() {
            *base = cx.copy(base)?;
        }
        if base.dtype() == DType::String {
            let (old, new) = (base.words::<Vec<u8>>(), values.words::<Vec<u8>>());
            let (mut removed, mut added) = (0, 0);
            self.for_each(|to, from| {
                (removed, added) = (removed + old[to].len(), added + new[from].len())
            });
            base.exchange_strings(removed, added)?;
        }
        with_word!(base.dtype(), T => self.write::<T>(base.words_mut(), values.words()));
        Ok(())
    }

    fn write<T: Element>(&self, out: &mut [T], values: &[T]) {
        self.for_each(|to, from| out[to] = values[from].clone());
    }

    /// Visits each element's index in the whole tensor, with the index of its new value.
    #[inline]
    fn for_each(&self, mut visit: impl FnMut(usize, usize)) {
        let Selection { start, shape, strides } = &self.part;
        let walk = Walk::new(shape.iter().zip(strides).map(|(&size, &stride)| (size, [stride])));
        walk.for_each_run(0, self.values.len(), |[offset], place| {
            for (from, step) in place.zip(0..) {
                visit(start.wrapping_add_signed(offset + step * walk.inner.1[0]), from);
            }
        });
    }
}

/// Like [`selector`], with input 4 broadcast to the slice.
pub fn slice_updater(
    setup: &Setup,
) -> Result<impl Fn(&Context, &[usize], &Args) -> Result<SliceUpdate> + use<>> {
    let select = selector(setup)?;
    Ok(move |cx: &Context, shape: &[usize], args: &Args| {
        let (part, value) = (select(cx, shape, args)?, &args[4]);
        if part.shape.contains(&0) {
            return Ok(SliceUpdate { part, values: Tensor::default() });
        }
        // As in numpy, the value may have extra leading axes of size 1.
        let extra = value.rank().saturating_sub(part.shape.len());
        let values = broadcast_to(cx, value, &[&vec![1; extra], &part.shape[..]].concat())?;
        Ok(SliceUpdate { part, values })
    })
}

/// Reads the masks. The result applies inputs 1 to 3, the begin, end and strides, to a shape.
fn selector(
    setup: &Setup,
) -> Result<impl Fn(&Context, &[usize], &Args) -> Result<Selection> + use<>> {
    let mask = |name| setup.get_or(name, 0i64);
    let (open_begin, open_end) = (mask("begin_mask")?, mask("end_mask")?);
    let (ellipsis, new_axis, shrink) =
        (mask("ellipsis_mask")?, mask("new_axis_mask")?, mask("shrink_axis_mask")?);
    ensure!(ellipsis.count_ones() <= 1, "a slice can have only one ellipsis");
    Ok(move |cx: &Context, from: &[usize], args: &Args| {
        let read = |input: usize| cx.widen(&args[input])?.integers();
        let (begin, end, steps) = (read(1)?, read(2)?, read(3)?);
        let terms = begin.len();
        ensure!(
            end.len() == terms && steps.len() == terms && terms <= 32,
            "begin, end and strides must have one length"
        );
        let has = |mask: i64, term: usize| mask >> term & 1 == 1;
        let indexed = (0..terms).filter(|&term| !has(ellipsis | new_axis, term)).count();
        ensure!(indexed <= from.len(), "{indexed} indices are too many for rank {}", from.len());

        let own = strides_of(from);
        let mut axes = from.iter().copied().zip(own.iter().copied());
        let mut kept = SmallVec::<[(usize, isize); 6]>::new();
        let mut start = 0;
        for term in 0..terms {
            if has(ellipsis, term) {
                kept.extend(axes.by_ref().take(from.len() - indexed));
            } else if has(new_axis, term) {
                kept.push((1, 0));
            } else if let Some((size, stride)) = axes.next() {
                let step = steps[term];
                ensure!(step != 0, "a stride is 0");
                let first = if has(shrink, term) {
                    let index =
                        if begin[term] < 0 { begin[term] + size as i64 } else { begin[term] };
                    ensure!(
                        step > 0 && (0..size as i64).contains(&index),
                        "index {} is out of range for size {size}",
                        begin[term]
                    );
                    index as usize
                } else {
                    let bounds = [(open_begin, begin[term]), (open_end, end[term])];
                    let (first, count) = python_slice(
                        size,
                        bounds.map(|(open, at)| (!has(open, term)).then_some(at)),
                        step,
                    );
                    kept.push((count, if count > 1 { stride * step as isize } else { 0 }));
                    first
                };
                start += first * stride as usize;
            }
        }
        let (shape, strides) = kept.into_iter().chain(axes).unzip();
        Ok(Selection { start, shape, strides })
    })
}

/// The first index and the length of `[begin:end:step]` on an axis of `size`.
pub fn python_slice(size: usize, [begin, end]: [Option<i64>; 2], step: i64) -> (usize, usize) {
    let size = size as i64;
    let (from, to) = if step > 0 { (0, size) } else { (size - 1, -1) };
    let resolve = |at: i64| if at < 0 { at + size } else { at }.clamp(from.min(to), from.max(to));
    let (begin, end) = (begin.map_or(from, resolve), end.map_or(to, resolve));
    let span = ((end - begin) * step.signum()).max(0);
    (begin.max(0) as usize, span.unsigned_abs().div_ceil(step.unsigned_abs()) as usize)
}
