//! Collects elements in lists, and stacks them.

use super::dataset::Dataset;
use super::steps::Step;
use super::writer::{Value, Writer};
use crate::error::Result;
use crate::graph::{Attr, Stage};
use crate::tensor::{DType, Tensor};

/// The elements that a loop has taken from a dataset.
pub struct Collected {
    /// Whether the loop stopped at its limit, and not at the dataset's end.
    pub is_open: Value,
    pub count: Value,
    /// A list for each component.
    pub lists: Vec<Value>,
    pub state: Vec<Value>,
}

impl<'a> Writer<'a> {
    pub fn empty_list(&mut self, dtype: DType) -> Value {
        let open = self.scalar(-1);
        self.list_op("EmptyTensorList", dtype, &[open, open])
    }

    /// The length of a list, as an `int64`.
    pub fn list_length(&mut self, list: Value) -> Value {
        let len = self.op("TensorListLength", &[list]);
        self.cast(len, DType::I32, DType::I64)
    }

    pub fn nothing_collected(
        &mut self,
        dataset: &Dataset,
        is_open: Value,
        state: &[Value],
    ) -> Collected {
        let lists = dataset.types.iter().map(|&dtype| self.empty_list(dtype)).collect();
        Collected { is_open, count: self.scalar(0i64), lists, state: state.to_vec() }
    }

    /// Takes more elements until there are `limit`, unless the dataset has ended.
    pub fn collect(
        &mut self,
        dataset: &Dataset<'a>,
        so_far: Collected,
        limit: Value,
    ) -> Result<Collected> {
        let Collected { is_open, count, lists, state } = so_far;
        let initial = [vec![is_open, count], lists].concat();
        let end = initial.len();
        let values = self.repeat(is_open, &[initial, state].concat(), &mut |writer, values| {
            let step = writer.next(dataset, &values[end..])?;
            let grown = writer.branch(step.found, &values[1..end], &mut |writer| {
                let count = writer.with("AddV2", values[1], 1);
                let push = |(&list, &item)| writer.op("TensorListPushBack", &[list, item]);
                Ok([count]
                    .into_iter()
                    .chain(values[2..end].iter().zip(&step.element).map(push))
                    .collect())
            })?;
            let has_room = writer.op("Less", &[grown[0], limit]);
            Ok((writer.and(step.found, has_room), [vec![step.found], grown, step.state].concat()))
        })?;
        let (lists, state) = (values[2..end].to_vec(), values[end..].to_vec());
        Ok(Collected { is_open: values[0], count: values[1], lists, state })
    }

    /// The flag that drops a last batch that is not full, in the versions that have one.
    pub fn drops_remainder(&mut self, dataset: &Dataset) -> Value {
        let plain = if dataset.stage == Stage::Batch { 1 } else { 1 + 2 * dataset.types.len() };
        dataset.settings[plain..].last().copied().unwrap_or_else(|| self.scalar(false))
    }

    pub fn next_batch(
        &mut self,
        dataset: &Dataset<'a>,
        is_open: Value,
        rest: &[Value],
    ) -> Result<Step> {
        let (settings, types) = (&dataset.settings, &dataset.types);
        let batch = self.nothing_collected(dataset, is_open, rest);
        let batch = self.collect(dataset.source(), batch, settings[0])?;
        let (drops, has_any) =
            (self.drops_remainder(dataset), self.with("Greater", batch.count, 0));
        let (found, stand_ins) =
            (self.select(drops, batch.is_open, has_any), self.stand_ins(types)?);
        let element = self.branch(found, &stand_ins, &mut |writer| {
            let any_shape = writer.scalar(-1);
            let stack = |(at, (&list, &dtype)): (usize, (&Value, &DType))| {
                let list = match dataset.stage {
                    Stage::Batch => list,
                    _ => {
                        let (shapes, values) = settings[1..].split_at(types.len());
                        writer.pad_items(list, dtype, shapes[at], values[at])?
                    }
                };
                Ok(writer.list_op("TensorListStack", dtype, &[list, any_shape]))
            };
            batch.lists.iter().zip(types).enumerate().map(stack).collect()
        })?;
        Ok(Step { found, element, state: batch.state }.under(&[batch.is_open]))
    }

    /// Pads a list's items to a shape, in which -1 stands for the size of the largest.
    fn pad_items(
        &mut self,
        list: Value,
        dtype: DType,
        shape: Value,
        value: Value,
    ) -> Result<Value> {
        let largest = self.fold_items(list, dtype, shape, &mut |writer, largest, _, own| {
            writer.op("Maximum", &[largest, own])
        })?;
        let (is_open, empty) = (self.with("Less", shape, 0), self.empty_list(dtype));
        let (shape, zeros) = (self.select(is_open, largest, shape), self.op("ZerosLike", &[shape]));
        self.fold_items(list, dtype, empty, &mut |writer, padded, item, own| {
            let (missing, mut pack) = (writer.op("Sub", &[shape, own]), writer.node("Pack"));
            let fits = writer.with("GreaterEqual", missing, 0);
            let axes = writer.constant(Tensor::from(vec![0]));
            let fits = writer.op("All", &[fits, axes]);
            writer.require(fits, "an element is larger than the shape that it is padded to");
            pack.attrs.set("axis", Attr::Int(1));
            let margins = writer.add(pack, &[zeros, missing]).1[0];
            let item = writer.op("PadV2", &[item, margins, value]);
            writer.op("TensorListPushBack", &[padded, item])
        })
    }

    /// Folds a list that is not empty. `f` takes the value so far, an item and the item's shape.
    fn fold_items(
        &mut self,
        list: Value,
        dtype: DType,
        initial: Value,
        f: &mut dyn FnMut(&mut Self, Value, Value, Value) -> Value,
    ) -> Result<Value> {
        let (starts, first, len) =
            (self.scalar(true), self.scalar(0), self.op("TensorListLength", &[list]));
        let values = self.repeat(starts, &[first, initial], &mut |writer, values| {
            let (any_shape, one) = (writer.scalar(-1), writer.scalar(1));
            let item = writer.list_op("TensorListGetItem", dtype, &[list, values[0], any_shape]);
            let shape = writer.typed("Shape", ("out_type", DType::I64), &[item]);
            let following = writer.op("AddV2", &[values[0], one]);
            Ok((
                writer.op("Less", &[following, len]),
                vec![following, f(writer, values[1], item, shape)],
            ))
        })?;
        Ok(values[1])
    }
}
