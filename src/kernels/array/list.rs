//! Tensor lists, which loops use to read and collect one value in each iteration.

use std::sync::Arc;

use super::items::{ITEM_WORK, Items};
use super::read_ahead::Source;
use crate::error::{Result, bail, ensure, error};
use crate::graph::{ListRule, SizeInputs};
use crate::kernels::array::{stack, zeros};
use crate::kernels::base::{
    Args, Context, Kernel, Registry, Setup, kernel, kernel_with_outputs, size,
};
use crate::tensor::{DType, PartialShape, Tensor};

pub struct List {
    pub dtype: DType,
    pub element_shape: PartialShape,
    /// An item that was never set reads as zeros.
    pub items: Items,
    pub max_len: usize,
    pub(super) source: Option<Box<Source>>,
}

pub fn register(ops: &mut Registry) {
    ops.add("TensorListReserve", 2, |setup| {
        let dtype = setup.get("element_dtype")?;
        kernel(move |args, cx| {
            let mut list = List::new(dtype, &args[0])?;
            list.items.resize(cx, size(&args[1])?)?;
            Ok(list.into_tensor())
        })
    })
    .keeps_list_rows_apart(ListRule::Reserve)
    .takes_sizes(SizeInputs::From(0));
    ops.add("EmptyTensorList", 2, |setup| {
        let dtype = setup.get("element_dtype")?;
        kernel(move |args, _| {
            let max_len = usize::try_from(args[1].integer()?).unwrap_or(usize::MAX);
            let mut list = List::new(dtype, &args[0])?;
            list.max_len = max_len;
            Ok(list.into_tensor())
        })
    });
    ops.add_plain("TensorListFromTensor", 2, from_tensor)
        .keeps_list_rows_apart(ListRule::FromTensor);
    ops.add_plain("TensorListLength", 1, |args, _| {
        Ok(Tensor::scalar(list(&args[0])?.items.len() as i32))
    })
    .reads_only_shapes();
    ops.add_plain("TensorListGetItem", 3, |args, cx| {
        let list = list(&args[0])?;
        list.item_or_zeros(cx, list.index(&args[1])?, &args[2])
    })
    .output_types(&[(0, "element_dtype")])
    .keeps_list_rows_apart(ListRule::GetItem);
    ops.add("TensorListSetItem", 3, set_item).keeps_list_rows_apart(ListRule::SetItem);
    ops.add_plain("TensorListPushBack", 2, |args, cx| {
        let item = args[1].clone();
        update(args.take(0), |list| {
            list.check(&item)?;
            ensure!(list.items.len() < list.max_len, "the list is full at {} items", list.max_len);
            let last = list.items.len();
            list.items.resize(cx, last + 1)?;
            list.items.set(cx, last, Some(item))
        })
    })
    .data_dependent_shape()
    .appends();
    ops.add("TensorListPopBack", 2, |_| {
        kernel_with_outputs(|args, cx| {
            let source = list(&args[0])?;
            ensure!(!source.items.is_empty(), "the list is empty");
            let last = source.items.len() - 1;
            let item = source.item_or_zeros(cx, last, &args[1])?;
            Ok([update(args.take(0), |list| list.items.resize(cx, last))?, item]
                .into_iter()
                .collect())
        })
    })
    .output_types(&[(1, "element_dtype")])
    .outputs(&["output_handle", "tensor"]);
    ops.add_plain("TensorListResize", 2, |args, cx| {
        let len = size(&args[1])?;
        update(args.take(0), |list| list.items.resize(cx, len))
    });
    ops.add("TensorListStack", 2, |setup| {
        let expected = usize::try_from(setup.get_or("num_elements", -1i64)?).ok();
        kernel(move |args, cx| {
            let list = list(&args[0])?;
            let len = list.items.len();
            ensure!(
                expected.is_none_or(|expected| expected == len),
                "the list has {len} items, not {}",
                expected.unwrap_or(0)
            );
            list.stack(cx, &mut (0..len).map(Ok), &args[1])
        })
    })
    .output_types(&[(0, "element_dtype")])
    .keeps_list_rows_apart(ListRule::Stack);
    ops.add_plain("TensorListGather", 3, |args, cx| {
        let list = list(&args[0])?;
        list.stack(
            cx,
            &mut args[1].integers()?.into_iter().map(|index| list.index(&Tensor::scalar(index))),
            &args[2],
        )
    })
    .output_types(&[(0, "element_dtype")]);
}

pub fn list(handle: &Tensor) -> Result<&List> {
    handle
        .opaque()
        .ok_or_else(|| error!(InvalidArgument, "expected a tensor list, got {}", handle.summary()))
}

/// Returns the bytes of the items, if `handle` is a list.
pub fn list_footprint(handle: &Tensor) -> Option<usize> {
    Some(handle.opaque::<List>()?.items.iter().flatten().map(Tensor::footprint).sum())
}

/// Changes a list in place if nothing else holds it, and otherwise makes a new version of it.
pub fn update(mut handle: Tensor, change: impl FnOnce(&mut List) -> Result<()>) -> Result<Tensor> {
    if let Some(list) = handle.opaque_mut::<List>() {
        list.source = None;
        return change(list).map(|()| handle);
    }
    let shared = list(&handle)?;
    let mut copy = List {
        element_shape: shared.element_shape.clone(),
        items: shared.items.clone(),
        source: None,
        ..*shared
    };
    change(&mut copy).map(|()| copy.into_tensor())
}

/// A scalar stands for an unknown rank.
pub fn partial_shape(sizes: &Tensor) -> Result<PartialShape> {
    Ok(if sizes.rank() == 0 {
        PartialShape::default()
    } else {
        PartialShape::from_sizes(sizes.integers()?)
    })
}

impl List {
    pub fn new(dtype: DType, element_shape: &Tensor) -> Result<Self> {
        Ok(Self {
            dtype,
            element_shape: partial_shape(element_shape)?,
            items: Items::default(),
            max_len: usize::MAX,
            source: None,
        })
    }

    pub fn into_tensor(self) -> Tensor {
        Tensor::from_opaque(DType::Variant, Arc::new(self))
    }

    fn index(&self, index: &Tensor) -> Result<usize> {
        let index = index.integer()?;
        ensure!(
            (index as u64) < self.items.len() as u64,
            "index {index} is outside a list of {} items",
            self.items.len()
        );
        Ok(index as usize)
    }

    pub fn check(&self, item: &Tensor) -> Result<()> {
        let fits = item.dtype() == self.dtype && self.element_shape.accepts(item.shape());
        ensure!(
            fits,
            "a list of {} {} cannot hold {}",
            self.dtype,
            self.element_shape,
            item.summary()
        );
        Ok(())
    }

    /// Makes the value that an unset item reads as. Its shape comes from the list, the reader or
    /// the other items.
    fn zeros(&self, cx: &Context, hint: &Tensor) -> Result<Tensor> {
        let mut shape = self.element_shape.merge(&partial_shape(hint)?)?;
        if shape.known().is_none() {
            shape = self
                .items
                .iter()
                .flatten()
                .try_fold(shape, |shape, item| shape.merge(&item.shape().into()))?;
        }
        let Some(known) = shape.known() else {
            bail!(InvalidArgument, "an item that was never set has the incomplete shape {shape}")
        };
        zeros(cx, self.dtype, &known)
    }

    fn item_or_zeros(&self, cx: &Context, index: usize, hint: &Tensor) -> Result<Tensor> {
        self.items[index].clone().map_or_else(|| self.zeros(cx, hint), Ok)
    }

    fn stack(
        &self,
        cx: &Context,
        indices: &mut dyn Iterator<Item = Result<usize>>,
        hint: &Tensor,
    ) -> Result<Tensor> {
        cx.spend(indices.size_hint().0 * ITEM_WORK)?;
        let items =
            indices.map(|index| Ok(self.items[index?].as_ref())).collect::<Result<Vec<_>>>()?;
        if items.is_empty() && self.dtype == DType::Variant {
            return Tensor::from_variants(&[0], Vec::new());
        }
        let zeros = if items.is_empty() || items.iter().any(Option::is_none) {
            self.zeros(cx, hint)?
        } else {
            Tensor::default()
        };
        if items.is_empty() {
            return cx.allocate(self.dtype, &[&[0], zeros.shape()].concat());
        }
        stack(cx, &items.into_iter().map(|item| item.unwrap_or(&zeros)).collect::<Vec<_>>(), 0)
    }
}

/// Dropping does not recurse, since a loop can nest lists to any depth.
impl Drop for List {
    fn drop(&mut self) {
        if self.dtype != DType::Variant {
            return;
        }
        let mut pending = Vec::new();
        self.items.drain_into(&mut pending);
        while let Some(mut item) = pending.pop() {
            pending.extend(item.take_variants());
            if let Some(inner) = item.opaque_mut::<Self>() {
                inner.items.drain_into(&mut pending);
            }
        }
    }
}

fn from_tensor(args: &mut Args, cx: &Context) -> Result<Tensor> {
    let (x, mut list) = (&args[0], List::new(args[0].dtype(), &args[1])?);
    let Some((&len, shape)) =
        x.shape().split_first().filter(|(_, shape)| list.element_shape.accepts(shape))
    else {
        bail!(
            InvalidArgument,
            "the tensor's rows do not have the element shape {}",
            list.element_shape
        )
    };
    list.items.resize(cx, len)?;
    list.items.fill(cx, &mut |index| x.view(index * (x.len() / len), shape).map(Some))?;
    list.source = Some(Box::new(Source::new(x.clone())));
    Ok(list.into_tensor())
}

fn set_item(setup: &Setup) -> Result<Kernel> {
    let grow = setup.get_or("resize_if_index_out_of_bounds", false)?;
    kernel(move |args, cx| {
        let (index, item) = (args[1].clone(), args[2].clone());
        update(args.take(0), |list| {
            list.check(&item)?;
            if grow {
                list.items.resize(cx, list.items.len().max(size(&index)? + 1))?;
            }
            let index = list.index(&index)?;
            list.items.set(cx, index, Some(item))
        })
    })
}
