//! Rewrites each op of a pipeline. Only those that consume a dataset become nodes.

use std::rc::Rc;

use super::cardinality::INFINITE;
use super::copy::Cursor;
use super::dataset::{Dataset, Item, check_attributes, items, length, tensors};
use super::steps::Step;
use super::writer::{Value, Writer};
use crate::error::{Result, bail, ensure};
use crate::graph::{Node, PipelineOp};
use crate::tensor::{DType, Tensor};

impl<'a> Writer<'a> {
    pub fn pipeline_op(
        &mut self,
        op: PipelineOp,
        node: &'a Node,
        inputs: &[Item<'a>],
    ) -> Result<Vec<Item<'a>>> {
        check_attributes(node)?;
        let outer = self.origin.replace(node);
        let outputs = match (op, inputs) {
            (PipelineOp::Dataset(stage), _) => {
                vec![Item::Dataset(Rc::new(Dataset::new(self, stage, node, inputs)?))]
            }
            (PipelineOp::Tuning, [input, ..]) => vec![Item::Dataset(self.dataset(input)?)],
            (PipelineOp::Cache, [input, rest @ ..]) => {
                self.check_cache(&*self.dataset(input)?, rest.first())?;
                vec![input.clone()]
            }
            (PipelineOp::Reduce, [input, rest @ ..]) if rest.len() >= length(node, "Tstate") => {
                let (initial, captured) = rest.split_at(length(node, "Tstate"));
                let initial = tensors(initial, "a state that is")?;
                items(&self.reduce(node, &*self.dataset(input)?, &initial, captured)?)
            }
            (PipelineOp::SingleElement, [input]) => {
                items(&self.single_element(&*self.dataset(input)?)?)
            }
            (PipelineOp::Cardinality, [input]) => {
                items(&[self.cardinality(&*self.dataset(input)?)?])
            }
            (PipelineOp::InitializeTable, [Item::Tensor(table), input]) => {
                self.initialize_table(*table, &*self.dataset(input)?)?;
                Vec::new()
            }
            (PipelineOp::NewIterator, []) => {
                let frame = self.frame_number();
                self.state.iterators.push(Cursor { frame, dataset: None, state: Vec::new() });
                vec![Item::Iterator(self.state.iterators.len() - 1); node.outputs]
            }
            (PipelineOp::MakeIterator, [input, Item::Iterator(id)]) => {
                let (dataset, frame) = (self.dataset(input)?, self.frame_number());
                let is_local = self.state.iterators[*id].frame == frame;
                ensure!(
                    is_local,
                    Unimplemented,
                    "a loop or a branch cannot restart an outer iterator"
                );
                self.state.iterators[*id] =
                    Cursor { frame, state: self.start(&dataset)?, dataset: Some(dataset) };
                Vec::new()
            }
            (PipelineOp::Next, [Item::Iterator(id)]) => {
                let step = self.advance(*id)?;
                self.require(step.found, "the iterator has no more elements");
                step.element.iter().map(|&value| Item::Tensor(self.after_effects(value))).collect()
            }
            (PipelineOp::NextAsOptional, [Item::Iterator(id)]) => {
                let (step, none) = (self.advance(*id)?, self.op("OptionalNone", &[]));
                let some = &mut |writer: &mut Self| {
                    Ok(vec![writer.op("OptionalFromValue", &step.element)])
                };
                items(&self.branch(step.found, &[none], some)?)
            }
            (PipelineOp::Housekeeping, _) => vec![Item::Tensor(self.scalar(false)); node.outputs],
            (PipelineOp::MakeIterator | PipelineOp::Next | PipelineOp::NextAsOptional, _) => {
                bail!(Unimplemented, "an iterator must be made in the function that uses it")
            }
            _ => bail!(InvalidArgument, "{} cannot take those inputs", node.describe()),
        };
        self.origin = outer;
        Ok(outputs)
    }

    fn advance(&mut self, iterator: usize) -> Result<Step> {
        let Cursor { dataset: Some(dataset), state, .. } = &self.state.iterators[iterator] else {
            bail!(Unimplemented, "an iterator must be made in the function that uses it")
        };
        let step = self.next(&dataset.clone(), &state.clone())?;
        self.state.iterators[iterator].state.clone_from(&step.state);
        Ok(step)
    }

    /// Starts a dataset that will be read to its end.
    fn start_finite(&mut self, dataset: &Dataset<'a>) -> Result<Vec<Value>> {
        let (state, count) = (self.start(dataset)?, self.cardinality(dataset)?);
        let ends = self.with("NotEqual", count, INFINITE);
        self.require(ends, "the dataset is infinite; cut it short, as with take");
        Ok(state)
    }

    fn reduce(
        &mut self,
        node: &'a Node,
        dataset: &Dataset<'a>,
        initial: &[Value],
        captured: &[Item<'a>],
    ) -> Result<Vec<Value>> {
        ensure!(
            !captured.iter().any(|item| matches!(item, Item::Iterator(_))),
            Unimplemented,
            "a loop over a dataset cannot use an iterator from outside"
        );
        let (starts, state) = (self.scalar(true), self.start_finite(dataset)?);
        let values = self.repeat(starts, &[initial, &state].concat(), &mut |writer, values| {
            let (so_far, state) = values.split_at(initial.len());
            let step = writer.next(dataset, state)?;
            let reduced = writer.branch(step.found, so_far, &mut |writer| {
                let arguments = [&items(so_far)[..], &dataset.items(&step.element), captured];
                writer.compute(node, &arguments, so_far.len())
            })?;
            Ok((step.found, [reduced, step.state].concat()))
        })?;
        Ok(values[..initial.len()].to_vec())
    }

    fn single_element(&mut self, dataset: &Dataset<'a>) -> Result<Vec<Value>> {
        let (starts, two, state) = (self.scalar(true), self.scalar(2i64), self.start(dataset)?);
        let nothing = self.nothing_collected(dataset, starts, &state);
        let collected = self.collect(dataset, nothing, two)?;
        let is_single = self.with("Equal", collected.count, 1);
        self.require(is_single, "the dataset must have exactly one element");
        let (first, any_shape) = (self.scalar(0), self.scalar(-1));
        let first = self.after_effects(first);
        let item =
            |(&list, &dtype)| self.list_op("TensorListGetItem", dtype, &[list, first, any_shape]);
        Ok(collected.lists.iter().zip(&dataset.types).map(item).collect())
    }

    fn initialize_table(&mut self, table: Value, dataset: &Dataset<'a>) -> Result<()> {
        ensure!(dataset.types.len() == 2, "a table's dataset must have keys and values");
        let (starts, all, state) =
            (self.scalar(true), self.scalar(i64::MAX), self.start_finite(dataset)?);
        let nothing = self.nothing_collected(dataset, starts, &state);
        let collected = self.collect(dataset, nothing, all)?;
        let scalars = self.constant(Tensor::zeros(DType::I32, [0])?);
        let [keys, values] = [0, 1].map(|at| {
            self.list_op("TensorListStack", dataset.types[at], &[collected.lists[at], scalars])
        });
        self.effect("InitializeTableV2", &[table, keys, values]);
        Ok(())
    }
}
