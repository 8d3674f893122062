//! TF1's tensor arrays. Each lives for one run, and its `flow` scalar orders the ops on it.

use std::collections::HashMap;
use std::sync::Arc;

use parking_lot::{Mutex, MutexGuard};

use crate::error::{Result, bail, ensure, error};
use crate::graph::ResourceUse;
use crate::kernels::array::{concat, stack, zeros};
use crate::kernels::base::{
    Args, Context, Kernel, Outputs, Registry, Setup, kernel, kernel_with_outputs, size, sizes,
};
use crate::kernels::math::ADD;
use crate::tensor::{DType, PartialShape, Reservation, Shape, Tensor};

/// The work of storing or finding one item.
const ITEM_WORK: usize = 20;
/// Each array holds its gradients, and dropping them recurses.
const MAX_ORDER: usize = 16;

#[derive(Clone)]
enum Item {
    Unwritten,
    Written(Tensor),
    /// An item that was read and cleared. It keeps its shape, which its gradient has too.
    Cleared(Shape),
    /// A gradient that nothing has been added to.
    Zero(Shape),
}

struct Array {
    dtype: DType,
    element_shape: PartialShape,
    grows: bool,
    clears: bool,
    has_one_shape: bool,
    items: Vec<Item>,
    /// The order of the gradient that the array holds, or 0 for the original. In a gradient, writes
    /// to one item add up.
    order: usize,
    /// The handle of each gradient array, by its `source`.
    gradients: HashMap<String, Tensor>,
    charge: Reservation,
}

pub fn register(ops: &mut Registry) {
    ops.add("TensorArrayV3", 1, create)
        .outputs(&["handle", "flow"])
        .hints(&["tensor_array_name"])
        .uses_resource(ResourceUse::Other);
    ops.add("TensorArrayGradV3", 2, gradient)
        .outputs(&["grad_handle", "flow_out"])
        .uses_resource(ResourceUse::Other);
    ops.add_plain("TensorArraySizeV3", 2, |args, _| {
        Ok(Tensor::scalar(array(args)?.items.len() as i32))
    })
    .uses_resource(ResourceUse::Other);
    ops.add_plain("TensorArrayWriteV3", 4, |args, cx| {
        array(args)?.write(cx, vec![(size(&args[1])?, args[2].clone())]).map(|()| args[3].clone())
    })
    .uses_resource(ResourceUse::Other);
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
    .uses_resource(ResourceUse::Other);
    ops.add_plain("TensorArraySplitV3", 4, split).uses_resource(ResourceUse::Other);
    ops.add_plain("TensorArrayReadV3", 3, |args, cx| {
        array(args)?.read(cx, &[size(&args[1])?], |items| Ok(items[0].clone()))
    })
    .output_types(&[(0, "dtype")])
    .uses_resource(ResourceUse::Other);
    ops.add("TensorArrayGatherV3", 3, gather)
        .output_types(&[(0, "dtype")])
        .uses_resource(ResourceUse::Other);
    ops.add("TensorArrayConcatV3", 2, join)
        .output_types(&[(0, "dtype")])
        .outputs(&["value", "lengths"])
        .uses_resource(ResourceUse::Other);
    ops.add("TensorArrayCloseV3", 1, |_| {
        kernel_with_outputs(|args, _| {
            array(args).map(|mut array| array.items.clear()).map(|()| Outputs::new())
        })
    })
    .outputs(&[])
    .uses_resource(ResourceUse::Other);
}

fn array<'a>(args: &'a Args) -> Result<MutexGuard<'a, Array>> {
    let array = args[0].opaque().map(Mutex::lock);
    array.ok_or_else(|| {
        error!(InvalidArgument, "expected a tensor array, got {}", args[0].summary())
    })
}

fn create(setup: &Setup) -> Result<Kernel> {
    let (dtype, element_shape) = (setup.get("dtype")?, shape_attr(setup, "element_shape")?);
    ensure!(dtype != DType::Resource, Unimplemented, "arrays of resources are not supported");
    let (grows, clears) =
        (setup.get_or("dynamic_size", false)?, setup.get_or("clear_after_read", true)?);
    let has_one_shape = setup.get_or("identical_element_shapes", false)?;
    kernel_with_outputs(move |args, cx| {
        let plain = Array::new(cx, dtype, &element_shape, size(&args[0])?)?;
        let array = Array { grows, clears, has_one_shape, ..plain };
        Ok([array.into_handle(), Tensor::scalar(0f32)].into_iter().collect())
    })
}

/// The array that collects the gradient of another, which then grows no more.
fn gradient(setup: &Setup) -> Result<Kernel> {
    let source = setup.get::<&str>("source")?.to_owned();
    kernel_with_outputs(move |args, cx| {
        let mut forward = array(args)?;
        ensure!(forward.order < MAX_ORDER, Unimplemented, "it is a gradient of too high an order");
        if !forward.gradients.contains_key(&source) {
            let mut array =
                Array::new(cx, forward.dtype, &forward.element_shape, forward.items.len())?;
            for (item, original) in array.items.iter_mut().zip(&forward.items) {
                *item = match original {
                    Item::Unwritten => Item::Unwritten,
                    Item::Written(value) => Item::Zero(value.shape().into()),
                    Item::Cleared(shape) | Item::Zero(shape) => Item::Zero(shape.clone()),
                };
            }
            (array.order, forward.grows) = (forward.order + 1, false);
            forward.gradients.insert(source.clone(), array.into_handle());
        }
        Ok([forward.gradients[&source].clone(), args[1].clone()].into_iter().collect())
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
    fn new(cx: &Context, dtype: DType, element_shape: &PartialShape, len: usize) -> Result<Self> {
        let mut array = Self {
            dtype,
            element_shape: element_shape.clone(),
            grows: false,
            clears: true,
            has_one_shape: false,
            items: Vec::new(),
            order: 0,
            gradients: HashMap::new(),
            charge: cx.reserve(0)?,
        };
        array.grow(cx, len).map(|()| array)
    }

    fn into_handle(self) -> Tensor {
        Tensor::from_opaque(DType::Resource, Arc::new(Mutex::new(self)))
    }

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

    /// For a gradient: each value plus what its item holds. Nothing changes yet, since a kernel
    /// that runs out of allowance is run again.
    fn sums(&mut self, cx: &Context, values: Vec<(usize, Tensor)>) -> Result<Vec<(usize, Tensor)>> {
        let mut sums = HashMap::new();
        for (index, value) in values {
            let sum = match (sums.get(&index), &*self.item(index)?) {
                (Some(held), _) | (_, Item::Written(held)) => {
                    ensure!(held.shape() == value.shape(), "item {index} is {}", held.summary());
                    ADD.apply(cx, held, &value)?
                }
                _ => value,
            };
            sums.insert(index, sum);
        }
        Ok(sums.into_iter().collect())
    }

    fn write(&mut self, cx: &Context, values: Vec<(usize, Tensor)>) -> Result<()> {
        cx.spend(values.len() * ITEM_WORK)?;
        let adds = self.order > 0;
        let values = if adds { self.sums(cx, values)? } else { values };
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
            let is_open = match item {
                Item::Unwritten | Item::Zero(_) => true,
                Item::Written(_) => adds,
                Item::Cleared(_) => false,
            };
            ensure!(is_open, "item {index} has been written already");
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
                Item::Zero(shape) => zeros(cx, self.dtype, &shape)?,
                Item::Cleared(_) => bail!(
                    InvalidArgument,
                    "item {index} was cleared when it was read; set clear_after_read=False"
                ),
            });
        }
        let combined = combine(&Vec::from_iter(&values))?;
        for (&index, value) in indices.iter().zip(values) {
            self.items[index] = if self.clears {
                Item::Cleared(value.shape().into())
            } else {
                Item::Written(value)
            };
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
