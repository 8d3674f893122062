//! Stable sorts with any comparator, and the largest elements of an axis.

use std::collections::HashMap;

use super::Translator;
use super::array::{Array, layout_of};
use super::instruction::{Instruction, first_of_one_rank};
use super::size::Size;
use crate::error::{Result, ensure};
use crate::stablehlo::{Op, Region, ValueId};
use crate::tensor::DType;

/// A comparator, with what each of its values depends on.
struct Comparator<'a> {
    ops: HashMap<ValueId, &'a Op>,
    /// Bit 0 is set for a value that depends on the left element, and bit 1 for the right one.
    sides: HashMap<ValueId, u8>,
}

impl<'a> Comparator<'a> {
    fn new(body: &'a Region) -> Self {
        let mut sides: HashMap<_, _> = body
            .arguments
            .iter()
            .zip([1, 2].into_iter().cycle())
            .map(|(&id, side)| (id, side))
            .collect();
        let mut ops = HashMap::new();
        for op in &body.ops {
            let used =
                op.operands.iter().filter_map(|id| sides.get(id)).fold(0, |all, side| all | side);
            for &result in &op.results {
                sides.insert(result, if op.regions.is_empty() { used } else { 3 });
                ops.insert(result, op);
            }
        }
        Self { ops, sides }
    }

    fn operands(&self, value: ValueId, name: &str) -> Option<[ValueId; 2]> {
        self.ops.get(&value).filter(|op| &*op.name == name)?.operands[..].try_into().ok()
    }
}

impl<'a> Translator<'a> {
    pub fn sort_op(&mut self, it: &Instruction<'a>) -> Result<Vec<Array>> {
        let ([body], x) = (it.regions()?, first_of_one_rank(&it.operands)?);
        let axis = it.axis("dimension", x.rank())?;
        if x.dims[axis].is(1) {
            return Ok(it.operands.clone());
        }
        let keys = match self.sort_keys(body, &it.operands)? {
            Some(keys) => keys,
            None => vec![self.negated_ranks(body, &it.operands, axis)?],
        };
        let mut order: Option<Array> = None;
        for key in keys.iter().rev() {
            let key = order.as_ref().map_or(key.clone(), |order| self.take_along(key, axis, order));
            let next = self.largest(&key, axis, &x.dims[axis]);
            order = Some(order.map_or(next.clone(), |order| self.take_along(&order, axis, &next)));
        }
        let order = order.unwrap_or_else(|| self.iota(DType::I32, &x.dims, axis));
        Ok(it.operands.iter().map(|x| self.take_along(x, axis, &order)).collect())
    }

    /// Integers that fall in the sorted order, if the comparator compares keys as JAX's do. Ties go to
    /// the next key.
    fn sort_keys(&mut self, body: &'a Region, operands: &[Array]) -> Result<Option<Vec<Array>>> {
        // With the same arrays on both sides, the two sides of a comparison become the same nodes.
        self.apply(body, operands.iter().flat_map(|x| [x.clone(), x.clone()]).collect())?;
        let (comparator, mut keys) = (Comparator::new(body), Vec::new());
        let mut rest = body.results.first().copied();
        while let Some(value) = rest.take() {
            let mut first = value;
            let tie = comparator.operands(value, "or").and_then(|[before, later]| {
                let [tie, next] = comparator.operands(later, "and")?;
                (first, rest) = (before, Some(next));
                Some(tie)
            });
            let Some((direction @ ("LT" | "GT"), key)) = self.compared_key(&comparator, first)
            else {
                return Ok(None);
            };
            if let Some(tie) = tie {
                let tested = self.compared_key(&comparator, tie);
                if !tested
                    .is_some_and(|(direction, same)| direction == "EQ" && same.value == key.value)
                {
                    return Ok(None);
                }
            }
            let key = if direction == "LT" { self.map("Invert", &[&key]) } else { key };
            keys.push(key.broadcast(&operands[0].dims));
        }
        Ok(Some(keys))
    }

    /// If a value compares one key of the two elements, the direction and that key as integers.
    fn compared_key(
        &mut self,
        comparator: &Comparator<'a>,
        value: ValueId,
    ) -> Option<(&'a str, Array)> {
        let sides @ [left, right] = comparator.operands(value, "compare")?;
        let (key, other, attrs) =
            (self.value(left).ok()?, self.value(right).ok()?, &comparator.ops[&value].attrs);
        let is_key = sides.map(|id| comparator.sides.get(&id).copied()) == [Some(1), Some(2)]
            && key.value == other.value;
        let key = match key.dtype {
            dtype if !is_key || dtype.is_complex() => return None,
            DType::Bool => self.convert(&key, DType::I32),
            // Adding zero makes the two zeros one.
            dtype if dtype.is_float() && attrs.text("compare_type").ok() != Some("TOTALORDER") => {
                self.with_int("AddV2", &key, 0)
            }
            _ => key,
        };
        Some((attrs.text("comparison_direction").ok()?, self.total_order(&key)))
    }

    /// Minus the number of elements that come before each. This compares every pair.
    fn negated_ranks(
        &mut self,
        body: &'a Region,
        operands: &[Array],
        axis: usize,
    ) -> Result<Array> {
        let length = &operands[0].dims[axis];
        let pairs = operands.iter().flat_map(|x| {
            [x.with_axis(axis + 1, length.clone()), x.with_axis(axis, length.clone())]
        });
        let is_before = self.apply(body, pairs.collect())?;
        ensure!(is_before.len() == 1, "its comparator must give one result");
        let ones = self.convert(&is_before[0], DType::I32);
        let ranks = self.reduce("Sum", &ones, &[axis]);
        Ok(self.map("Neg", &[&ranks]))
    }

    /// The positions of the `count` largest integers along an axis. Ties keep their order.
    fn largest(&mut self, keys: &Array, axis: usize, count: &Size) -> Array {
        let order = Vec::from_iter(keys.stored().filter(|&it| it != axis).chain([axis]));
        let (layout, mut dims) = (layout_of(&order), keys.dims.clone());
        dims[axis] = count.clone();
        let inputs = [self.arrange(keys, &layout), self.evaluate(count, DType::I32).value];
        Array::new(
            self.emit_all("TopKV2", keys.dtype, &inputs, &[], 2)[1],
            DType::I32,
            dims,
            layout,
        )
    }

    /// The positions of the `count` largest or smallest elements along an axis, in their total order.
    pub fn top_positions(
        &mut self,
        x: &Array,
        axis: usize,
        count: &Size,
        wants_largest: bool,
    ) -> Result<Array> {
        ensure!(axis < x.rank() && !x.dtype.is_complex(), "it needs an axis of real numbers");
        let keys =
            if x.dtype == DType::Bool { self.convert(x, DType::I32) } else { self.total_order(x) };
        let keys = if wants_largest { keys } else { self.map("Invert", &[&keys]) };
        Ok(self.largest(&keys, axis, count))
    }

    /// The largest elements of the last axis, and their positions.
    pub fn top_k(&mut self, x: &Array, count: &Size) -> Result<Vec<Array>> {
        let axis = x.rank().wrapping_sub(1);
        let positions = self.top_positions(x, axis, count, true)?;
        Ok(vec![self.take_along(x, axis, &positions), positions])
    }
}
