//! Tensor lists of a fixed length, which a program holds as one array with a row for each item.

use super::array::Array;
use super::module::{Module, ensure_numeric};
use super::rules::check_indices;
use super::trace::{Feed, Guard};
use super::tracer::Tracer;
use super::value::Value;
use crate::error::{Result, bail, ensure, error};
use crate::graph::{Attr, Node, Port, encode_dtype};
use crate::kernels::{List, partial_shape, size};
use crate::pjrt::engine::RunValue;
use crate::pjrt::ffi::Type;
use crate::tensor::{DType, PartialShape, Shape, Tensor, element_count};

pub const OPS: [&str; 6] = [
    "TensorListReserve",
    "TensorListFromTensor",
    "TensorListGetItem",
    "TensorListSetItem",
    "TensorListStack",
    "TensorListLength",
];

#[derive(Clone, PartialEq)]
pub struct ListType {
    dtype: DType,
    len: usize,
    declared: PartialShape,
    /// The shape of the items, or `None` until an item has been set.
    item: Option<Shape>,
}

impl ListType {
    /// Returns `None` unless the value is a list whose items all have one shape.
    pub fn of(operand: &RunValue) -> Option<Self> {
        let list = operand.on_host()?.opaque::<List>()?;
        let mut shapes = list.items.iter().flatten().map(Tensor::shape);
        let (item, declared) = (shapes.next(), list.element_shape.clone());
        let is_even = shapes.all(|shape| Some(shape) == item) && list.max_len == usize::MAX;
        is_even.then(|| Self {
            dtype: list.dtype,
            len: list.items.len(),
            declared,
            item: item.map(Shape::from),
        })
    }

    fn stacked(&self) -> Option<Type> {
        Some(Type::new(self.dtype, &[&[self.len], &self.item.as_ref()?[..]].concat()))
    }
}

/// Stacks the items of a list on the host, with zeros for the items that were never set.
pub fn stack_items(operand: &RunValue) -> Result<Tensor> {
    let found = ListType::of(operand).and_then(|list| list.stacked());
    let (Some(Type { dtype, shape }), Some(list)) =
        (found, operand.on_host().and_then(Tensor::opaque::<List>))
    else {
        bail!(Internal, "a list does not fit its guard")
    };
    let (mut bytes, size) = (Vec::new(), element_count(&shape[1..])? * dtype.footprint());
    for (index, item) in list.items.iter().enumerate() {
        bytes.extend(item.as_ref().map_or(Ok(&[][..]), Tensor::raw)?);
        bytes.resize((index + 1) * size, 0);
    }
    Tensor::read_raw(dtype, &shape, &mut &bytes[..])
}

/// How to make a list on the host, for the nodes that come after a program.
pub struct ListRecipe {
    list: ListType,
    /// The index of the program's result that holds the list's items, if the list has any.
    pub items: Option<usize>,
}

impl ListRecipe {
    /// Returns a node that makes the list, and the node's inputs.
    pub fn instructions(&self, items: Option<Tensor>) -> (Node, Vec<Tensor>) {
        let ListType { dtype, len, declared, .. } = &self.list;
        let size = |size: &Option<usize>| size.map_or(-1, |size| size as i64);
        let declared = declared
            .dims()
            .map_or(Tensor::scalar(-1), |dims| Vec::from_iter(dims.iter().map(size)).into());
        let (op, inputs) = match items {
            Some(items) => ("TensorListFromTensor", vec![items, declared]),
            None => ("TensorListReserve", vec![declared, Tensor::scalar(*len as i64)]),
        };
        let mut node = Node::new("list", op, &[Port::first(0); 2]);
        node.attrs.set("element_dtype", Attr::Type(encode_dtype(*dtype)));
        (node, inputs)
    }
}

#[derive(Clone)]
pub struct Stack<'m> {
    pub list: ListType,
    pub items: Option<Array<'m>>,
}

impl<'m> Stack<'m> {
    fn new(list: ListType, items: Option<Array<'m>>) -> Result<Self> {
        ensure_numeric(list.dtype)?;
        ensure!(
            list.len > 0 && items.is_none_or(|items| items.count() > 0),
            Unimplemented,
            "it is empty"
        );
        Ok(Self { list, items })
    }

    pub fn recipe(self, result: impl FnOnce(Array<'m>) -> usize) -> ListRecipe {
        ListRecipe { list: self.list, items: self.items.map(result) }
    }

    /// Returns the same list, with zeros of this shape if it has no items yet.
    fn shaped(self, module: &'m Module, item: &[usize]) -> Result<Self> {
        let is_right = self.list.item.as_ref().is_none_or(|own| own[..] == *item);
        ensure!(is_right && self.list.declared.accepts(item), "the items differ in shape");
        let (list, shape) =
            (ListType { item: Some(item.into()), ..self.list }, [&[self.list.len], item].concat());
        element_count(&shape)?;
        let items = self.items.unwrap_or_else(|| module.scalar(list.dtype, 0.0).broadcast(&shape));
        Self::new(list, Some(items))
    }

    /// Returns the same list, with the item shape that it has after an iteration of a loop.
    pub fn shaped_like(self, module: &'m Module, later: &Self) -> Result<Self> {
        later.list.item.iter().try_fold(self, |list, item| list.shaped(module, item))
    }
}

impl<'m> Tracer<'m> {
    /// A list from the host is brought into the program only inside a loop. Elsewhere the host's
    /// list kernels are cheaper.
    pub fn list(&self, value: &Value<'m>) -> Result<Stack<'m>> {
        match value {
            Value::List(list) => Ok(list.clone()),
            &Value::Live(port) if self.depth.get() > 0 => {
                let list = ListType::of(&self.frame[&port]);
                self.guard(port, Guard::List(list.clone()));
                let list =
                    list.ok_or_else(|| error!(Unimplemented, "the items differ in shape"))?;
                ensure_numeric(list.dtype)?;
                let items = list
                    .stacked()
                    .map(|stacked| self.parameter(Ok(port), Feed::Items(port), stacked));
                Stack::new(list, items)
            }
            _ => bail!(Unimplemented, "the list is on the host"),
        }
    }

    pub fn list_op(&self, node: &Node, inputs: &[Value<'m>]) -> Result<Value<'m>> {
        let declared = |index: usize| partial_shape(&self.known(&inputs[index])?);
        let index = |list: &Stack| {
            let index = self.array(&inputs[1])?;
            ensure!(index.count() == 1 && index.dtype().is_integer(), "the index is no scalar");
            check_indices(self, node, index, list.list.len);
            Ok(index.reshape(&[]))
        };
        // An item that was never set reads as zeros, of the shape that the list or the reader gives.
        let readable = |hint: usize| -> Result<_> {
            let list = self.list(&inputs[0])?;
            let item = match list.list.item.clone() {
                None => list.list.declared.merge(&declared(hint)?)?.known(),
                item => item,
            };
            let item = item.ok_or_else(|| error!(Unimplemented, "the items have no shape"))?;
            let list = list.shaped(self.module, &item)?;
            Ok((list.items.expect("it has been shaped"), item, list))
        };
        Ok(match &node.op[..] {
            "TensorListReserve" => {
                let (dtype, len) =
                    (node.attrs.get("element_dtype")?, size(&self.known(&inputs[1])?)?);
                Value::List(Stack::new(
                    ListType { dtype, len, declared: declared(0)?, item: None },
                    None,
                )?)
            }
            "TensorListFromTensor" => {
                let items = self.array(&inputs[0])?;
                let Type { dtype, shape } = items.array_type();
                let Some((&len, item)) = shape.split_first() else {
                    bail!(InvalidArgument, "it is a scalar")
                };
                let list = ListType { dtype, len, declared: declared(1)?, item: None };
                Value::List(Stack::new(list, Some(items))?.shaped(self.module, item)?)
            }
            "TensorListLength" => {
                Value::Known(Tensor::scalar(self.list(&inputs[0])?.list.len as i32))
            }
            "TensorListGetItem" => {
                let (items, item, list) = readable(2)?;
                items.slice_at(0, index(&list)?, 1).reshape(&item).into()
            }
            "TensorListStack" => {
                let ((items, _, list), expected) =
                    (readable(1)?, node.attrs.optional("num_elements")?);
                ensure!(
                    expected.is_none_or(|len: i64| len < 0 || len as usize == list.list.len),
                    "its length is wrong"
                );
                items.into()
            }
            "TensorListSetItem"
                if node.attrs.optional("resize_if_index_out_of_bounds")? != Some(true) =>
            {
                let (list, item) = (self.list(&inputs[0])?, self.array(&inputs[2])?);
                ensure!(item.dtype() == list.list.dtype, "the item has another dtype");
                let list = list.shaped(self.module, &item.shape())?;
                let (at, row) = (index(&list)?, item.reshape(&[&[1], &item.shape()[..]].concat()));
                Value::List(Stack {
                    items: list.items.map(|items| items.update_at(0, at, row)),
                    ..list
                })
            }
            _ => bail!(Unimplemented, "the list may change in length"),
        })
    }
}
