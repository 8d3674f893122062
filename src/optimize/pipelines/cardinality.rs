//! Counts a dataset's elements without making them, wherever TensorFlow does.

use super::dataset::Dataset;
use super::writer::{Value, Writer};
use crate::error::Result;
use crate::graph::Stage;
use crate::tensor::{DType, PartialShape};

pub const INFINITE: i64 = -1;
const UNKNOWN: i64 = -2;

impl Writer<'_> {
    pub fn cardinality(&mut self, dataset: &Dataset) -> Result<Value> {
        let counts = dataset.sources.iter().map(|source| self.cardinality(source));
        let (counts, settings) = (counts.collect::<Result<Vec<_>>>()?, &dataset.settings);
        let (zero, infinite, unknown) =
            (self.scalar(0i64), self.scalar(INFINITE), self.scalar(UNKNOWN));
        let count = match dataset.stage {
            Stage::Tensors => self.scalar(1i64),
            Stage::Slices => {
                let shape = self.typed("Shape", ("out_type", DType::I64), &settings[..1]);
                self.op("GatherV2", &[shape, zero, zero])
            }
            Stage::Listed => self.list_length(settings[0]),
            Stage::Window => {
                let (span, shift) =
                    (self.window_span(dataset), self.with("Maximum", settings[1], 1));
                let spare = self.op("Sub", &[counts[0], span]);
                let starts = self.with("AddV2", spare, 1);
                let starts = self.select(settings[3], starts, counts[0]);
                let starts = self.with("Maximum", starts, 0);
                let count = self.divide_up(starts, shift);
                self.if_finite(counts[0], count)
            }
            Stage::Range => {
                // A step of zero is refused when the range starts.
                let (span, is_still) = (
                    self.op("Sub", &[settings[1], settings[0]]),
                    self.with("Equal", settings[2], 0),
                );
                let step = self.select(is_still, infinite, settings[2]);
                let steps = self.divide_up(span, step);
                let (count, is_endless) =
                    (self.with("Maximum", steps, 0), self.with("Equal", settings[1], i64::MAX));
                self.select(is_endless, infinite, count)
            }
            Stage::Map | Stage::Scan
                if dataset.node.attrs.get("preserve_cardinality").unwrap_or(false) =>
            {
                counts[0]
            }
            Stage::Map | Stage::Scan | Stage::Filter | Stage::TakeWhile | Stage::FlatMap => unknown,
            Stage::Unbatch => {
                let shapes: Vec<&PartialShape> =
                    dataset.source().node.attrs.get("output_shapes").unwrap_or_default();
                let count = match shapes.into_iter().find_map(|shape| *shape.dims()?.first()?) {
                    Some(size @ 1..) => self.with("Mul", counts[0], size as i64),
                    _ => unknown,
                };
                self.if_finite(counts[0], count)
            }
            Stage::Batch | Stage::PaddedBatch => {
                let size = self.with("Maximum", settings[0], 1);
                let (full, all) =
                    (self.op("FloorDiv", &[counts[0], size]), self.divide_up(counts[0], size));
                let drops = self.drops_remainder(dataset);
                let count = self.select(drops, full, all);
                self.if_finite(counts[0], count)
            }
            Stage::Shard => {
                let (rest, shards) = (
                    self.op("Sub", &[counts[0], settings[1]]),
                    self.with("Maximum", settings[0], 1),
                );
                let count = self.divide_up(rest, shards);
                self.if_finite(counts[0], count)
            }
            Stage::Take => {
                let takes_all = self.with("Less", settings[0], 0);
                let limit = self.select(takes_all, infinite, settings[0]);
                self.shorter(counts[0], limit)
            }
            Stage::Skip => {
                let (rest, skips_all) =
                    (self.op("Sub", &[counts[0], settings[0]]), self.with("Less", settings[0], 0));
                let rest = self.with("Maximum", rest, 0);
                let count = self.select(skips_all, zero, rest);
                self.if_finite(counts[0], count)
            }
            Stage::Repeat => {
                let (product, is_endless) =
                    (self.op("Mul", &[counts[0], settings[0]]), self.with("Less", settings[0], 0));
                let (is_empty, count) =
                    (self.with("Equal", product, 0), self.if_finite(counts[0], product));
                let count = self.select(is_endless, infinite, count);
                self.select(is_empty, zero, count)
            }
            Stage::Zip => counts.iter().fold(infinite, |least, &count| self.shorter(least, count)),
            Stage::Concatenate => {
                let (sum, least) = (self.op("AddV2", &counts), self.op("Minimum", &counts));
                let [first, second] = [0, 1].map(|at| self.with("Equal", counts[at], INFINITE));
                let (is_endless, count) = (self.or(first, second), self.if_finite(least, sum));
                self.select(is_endless, infinite, count)
            }
        };
        self.check().map(|()| count)
    }

    /// `derived`, unless `count` is infinite or unknown.
    fn if_finite(&mut self, count: Value, derived: Value) -> Value {
        let is_special = self.with("Less", count, 0);
        self.select(is_special, count, derived)
    }

    fn shorter(&mut self, left: Value, right: Value) -> Value {
        let least = self.op("Minimum", &[left, right]);
        let (is_endless, most) =
            (self.with("Equal", least, INFINITE), self.op("Maximum", &[left, right]));
        self.select(is_endless, most, least)
    }

    fn divide_up(&mut self, dividend: Value, divisor: Value) -> Value {
        let negated = self.op("Neg", &[dividend]);
        let quotient = self.op("FloorDiv", &[negated, divisor]);
        self.op("Neg", &[quotient])
    }
}
