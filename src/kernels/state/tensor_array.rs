//! TF1's tensor arrays. Each lives for one run, and its `flow` scalar orders the ops on it.

use std::sync::Arc;

use parking_lot::{Mutex, MutexGuard};

use crate::error::{Result, bail, ensure, error};
use crate::kernels::array::{concat, stack, zeros};
use crate::kernels::base::{
    Args, Context, Kernel, Outputs, Registry, Setup, kernel, kernel_with_outputs, size, sizes,
};
use crate::tensor::{DType, PartialShape, Reservation, Tensor};

/// The work of storing or finding one item.
const ITEM_WORK: usize = 20;

#[derive(Clone)]
enum Item {
    Unwritten,
    Written(Tensor),
    Cleared,
}

struct Array {
    dtype: DType,
    element_shape: PartialShape,
    grows: bool,
    clears: bool,
    has_one_shape: bool,
    items: Vec<Item>,
    charge: Reservation,
}

pub fn register(ops: &mut Registry) {
    ops.add("TensorArrayV3", 1, create)
        .outputs(&["handle", "flow"])
        .hints(&["tensor_array_name"])
        .reads_state();
    ops.add_plain("TensorArraySizeV3", 2, |args, _| {
        Ok(Tensor::scalar(array(args)?.items.len() as i32))
    })
    .reads_state();
    ops.add_plain("TensorArrayWriteV3", 4, |args, cx| {
        array(args)?.write(cx, vec![(size(&args[1])?, args[2].clone())]).map(|()| args[3].clone())
    })
    .reads_state();
    ops.add_plain("TensorArrayScatterV3", 4, |args, cx| {
        let (indices, value) = (sizes(&args[1])?, &args[2]);
        ensure!(
            args[1].rank() == 1 && value.shape().first() == Some(&indices.len()),
            "there must be one index for each row"
        );
        let row = |(row, &index): (usize, _)| {
            Ok((index, value.view(row * (value.len() / indices.len()), &value.shape()[1..])?))
        };
        let rows = indices.iter().enumerate().map(row).collect::<Result<_>>()?;
        array(args)?.write(cx, rows).map(|()| args[3].clone())
    })
    .reads_state();
    ops.add_plain("TensorArraySplitV3", 4, split).reads_state();
    ops.add_plain("TensorArrayReadV3", 3, |args, cx| {
        array(args)?.read(cx, &[size(&args[1])?], |items| Ok(items[0].clone()))
    })
    .reads_state();
    ops.add("TensorArrayGatherV3", 3, gather).reads_state();
    ops.add("TensorArrayConcatV3", 2, join).outputs(&["value", "lengths"]).reads_state();
    ops.add("TensorArrayCloseV3", 1, |_| {
        kernel_with_outputs(|args, _| {
            array(args).map(|mut array| array.items.clear()).map(|()| Outputs::new())
        })
    })
    .outputs(&[])
    .reads_state();
}

fn array<'a>(args: &'a Args) -> Result<MutexGuard<'a, Array>> {
    let array = args[0].opaque().map(Mutex::lock);
    array.ok_or_else(|| {
        error!(InvalidArgument, "expected a tensor array, got {}", args[0].summary())
    })
}

fn create(setup: &Setup) -> Result<Kernel> {
    let (dtype, element_shape) = (setup.get("dtype")?, shape_attr(setup, "element_shape")?);
    let (grows, clears) =
        (setup.get_or("dynamic_size", false)?, setup.get_or("clear_after_read", true)?);
    let has_one_shape = setup.get_or("identical_element_shapes", false)?;
    kernel_with_outputs(move |args, cx| {
        let (element_shape, items, charge) = (element_shape.clone(), Vec::new(), cx.reserve(0)?);
        let mut array = Array { dtype, element_shape, grows, clears, has_one_shape, items, charge };
        array.grow(cx, size(&args[0])?)?;
        let handle = Tensor::from_opaque(DType::Resource, Arc::new(Mutex::new(array)));
        Ok([handle, Tensor::scalar(0f32)].into_iter().collect())
    })
}

fn shape_attr(setup: &Setup, name: &'static str) -> Result<PartialShape> {
    setup
        .node
        .attrs
        .raw(name)
        .map_or(Ok(PartialShape::default()), |_| setup.get::<&PartialShape>(name).cloned())
}

impl Array {
    fn grow(&mut self, cx: &Context, len: usize) -> Result<()> {
        let more = len.saturating_sub(self.items.len());
        cx.spend(more.saturating_mul(ITEM_WORK))?;
        self.charge.grow(more.saturating_mul(size_of::<Item>()) as u64)?;
        self.items
            .try_reserve(more)
            .map_err(|_| error!(ResourceExhausted, "cannot allocate an array of {len} items"))?;
        self.items.resize(self.items.len() + more, Item::Unwritten);
        Ok(())
    }

    fn item(&mut self, index: usize) -> Result<&mut Item> {
        let len = self.items.len();
        self.items.get_mut(index).ok_or_else(|| {
            error!(InvalidArgument, "index {index} is outside an array of {len} items")
        })
    }

    fn write(&mut self, cx: &Context, values: Vec<(usize, Tensor)>) -> Result<()> {
        cx.spend(values.len() * ITEM_WORK)?;
        if self.grows {
            self.grow(cx, values.iter().map(|(index, _)| index + 1).max().unwrap_or(0))?;
        }
        for (index, value) in values {
            let fits = value.dtype() == self.dtype && self.element_shape.accepts(value.shape());
            ensure!(
                fits,
                "an array of {} {} cannot hold {}",
                self.dtype,
                self.element_shape,
                value.summary()
            );
            if self.has_one_shape && self.element_shape.known().is_none() {
                self.element_shape = value.shape().into();
            }
            let item = self.item(index)?;
            ensure!(matches!(item, Item::Unwritten), "item {index} has been written already");
            *item = Item::Written(value);
        }
        Ok(())
    }

    /// The items are cleared last, since a kernel that runs out of allowance is run again.
    fn read<T>(
        &mut self,
        cx: &Context,
        indices: &[usize],
        combine: impl FnOnce(&[&Tensor]) -> Result<T>,
    ) -> Result<T> {
        cx.spend(indices.len() * ITEM_WORK)?;
        let mut values = Vec::new();
        for &index in indices {
            values.push(match self.item(index)?.clone() {
                Item::Written(value) => value,
                Item::Unwritten => self.zeros(cx, &[], &self.element_shape)?,
                Item::Cleared => bail!(
                    InvalidArgument,
                    "item {index} was cleared when it was read; set clear_after_read=False"
                ),
            });
        }
        let combined = combine(&Vec::from_iter(&values))?;
        for (&index, value) in indices.iter().zip(values) {
            self.items[index] = if self.clears { Item::Cleared } else { Item::Written(value) };
        }
        Ok(combined)
    }

    fn zeros(&self, cx: &Context, outer: &[usize], shape: &PartialShape) -> Result<Tensor> {
        let Some(known) = shape.known() else {
            bail!(
                InvalidArgument,
                "an item that was never written has the incomplete shape {shape}"
            )
        };
        zeros(cx, self.dtype, &[outer, &known].concat())
    }
}

fn gather(setup: &Setup) -> Result<Kernel> {
    let element_shape = shape_attr(setup, "element_shape")?;
    kernel(move |args, cx| {
        ensure!(args[1].rank() == 1, "the indices must be a vector");
        let mut array = array(args)?;
        array.element_shape = array.element_shape.merge(&element_shape)?;
        if args[1].is_empty() {
            return array.zeros(cx, &[0], &array.element_shape);
        }
        array.read(cx, &sizes(&args[1])?, |items| stack(cx, items, 0))
    })
}

fn join(setup: &Setup) -> Result<Kernel> {
    let row_shape = shape_attr(setup, "element_shape_except0")?;
    kernel_with_outputs(move |args, cx| {
        let mut array = array(args)?;
        if array.items.is_empty() {
            return Ok([array.zeros(cx, &[0], &row_shape)?, Vec::<i64>::new().into()]
                .into_iter()
                .collect());
        }
        let all = Vec::from_iter(0..array.items.len());
        array.read(cx, &all, |items| {
            let fits = |item: &&Tensor| item.rank() > 0 && row_shape.accepts(&item.shape()[1..]);
            ensure!(items.iter().all(fits), "each item must have rows of shape {row_shape}");
            let lengths =
                cx.collect(&[items.len()], items.iter().map(|item| item.shape()[0] as i64))?;
            Ok([concat(cx, items, 0)?, lengths].into_iter().collect())
        })
    })
}

fn split(args: &mut Args, cx: &Context) -> Result<Tensor> {
    let (mut array, value, lengths) = (array(args)?, &args[1], sizes(&args[2])?);
    let total = lengths.iter().try_fold(0usize, |total, &length| total.checked_add(length));
    ensure!(
        args[2].rank() == 1 && total.is_some() && value.shape().first().copied() == total,
        "the lengths must add up to the rows"
    );
    let len = array.items.len();
    ensure!(
        lengths.len() == len || (array.grows && lengths.len() > len),
        "there must be {len} lengths"
    );
    let (row, mut start, mut parts) = (&value.shape()[1..], 0, Vec::new());
    for (index, &length) in lengths.iter().enumerate() {
        let part = value.view(start, &[&[length], row].concat())?;
        start += part.len();
        parts.push((index, part));
    }
    array.write(cx, parts).map(|()| args[3].clone())
}
