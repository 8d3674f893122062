//! Windows, whose elements are datasets. Each component of a window travels as a list of its items.

use super::batches::Collected;
use super::dataset::{Dataset, Item, items};
use super::steps::Step;
use super::writer::{Value, Writer};
use crate::error::Result;
use crate::graph::Stage;
use crate::tensor::DType;

impl<'a> Dataset<'a> {
    /// One of this dataset's elements, as a function takes it. A window that has been through a stage
    /// that changes elements stays a list, and is refused where it is used as a dataset.
    pub fn items(&self, element: &[Value]) -> Vec<Item<'a>> {
        use Stage::*;
        let listed = |(&list, &dtype)| Item::Dataset(self.parts(Listed, vec![list], vec![dtype]));
        match self.stage {
            Window => element.iter().zip(&self.source().types).map(listed).collect(),
            Filter | TakeWhile | Take | Skip | Shard | Repeat => self.source().items(element),
            _ => items(element),
        }
    }
}

impl<'a> Writer<'a> {
    /// How many of the source's elements a full window reaches across.
    pub fn window_span(&mut self, dataset: &Dataset) -> Value {
        let gaps = self.with("Sub", dataset.settings[0], 1);
        let reach = self.op("Mul", &[gaps, dataset.settings[2]]);
        self.with("AddV2", reach, 1)
    }

    /// The state is whether the source may have more, how many elements come before the next window,
    /// and a list for each component of those that have been read already.
    pub fn start_windows(&mut self, dataset: &Dataset) -> Vec<Value> {
        let least = self.op("Minimum", &dataset.settings[..2]);
        let least = self.op("Minimum", &[least, dataset.settings[2]]);
        let is_positive = self.with("Greater", least, 0);
        self.require(is_positive, "the size, shift and stride of a window must be positive");
        let empty = self.nothing_collected(dataset.source(), is_positive, &[]);
        [vec![is_positive, empty.count], empty.lists].concat()
    }

    pub fn next_window(
        &mut self,
        dataset: &Dataset<'a>,
        own: &[Value],
        rest: &[Value],
    ) -> Result<Step> {
        let (source, settings, first) = (dataset.source(), &dataset.settings, own[1]);
        let (span, count) = (self.window_span(dataset), self.list_length(own[2]));
        let held =
            Collected { is_open: own[0], count, lists: own[2..].to_vec(), state: rest.to_vec() };
        let end = self.op("AddV2", &[first, span]);
        let held = self.collect(source, held, end)?;
        let has_any = self.op("Greater", &[held.count, first]);
        let found = self.select(settings[3], held.is_open, has_any);

        let (following, one) = (self.op("AddV2", &[first, settings[1]]), self.scalar(1i64));
        let unread = self.op("Sub", &[following, held.count]);
        let (mut element, mut own) =
            (Vec::new(), vec![held.is_open, self.with("Maximum", unread, 0)]);
        for (&list, &dtype) in held.lists.iter().zip(&source.types) {
            element.push(self.pick(list, dtype, [first, held.count, settings[2]])?);
            own.push(self.pick(list, dtype, [following, held.count, one])?);
        }
        Ok(Step { found, element, state: held.state }.under(&own))
    }

    /// A list of the items in a range of indices.
    fn pick(&mut self, list: Value, dtype: DType, [first, end, step]: [Value; 3]) -> Result<Value> {
        let (starts, empty) = (self.op("Less", &[first, end]), self.empty_list(dtype));
        let values = self.repeat(starts, &[first, empty], &mut |writer, values| {
            let (index, any_shape) =
                (writer.cast(values[0], DType::I64, DType::I32), writer.scalar(-1));
            let item = writer.list_op("TensorListGetItem", dtype, &[list, index, any_shape]);
            let following = writer.op("AddV2", &[values[0], step]);
            let picked = writer.op("TensorListPushBack", &[values[1], item]);
            Ok((writer.op("Less", &[following, end]), vec![following, picked]))
        })?;
        Ok(values[1])
    }
}
