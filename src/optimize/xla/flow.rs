//! Loops and branches.

use super::Translator;
use super::array::Array;
use super::instruction::{Instruction, ensure_rank};
use super::size::{Size, Symbol};
use crate::error::{Result, ensure};
use crate::optimize::writer::Value;
use crate::stablehlo::Region;
use crate::tensor::DType;

/// The most iterations of a loop over layers that is written out.
const MAX_LAYERS: i64 = 128;

/// Writes a loop's condition or body, given the values that the loop carries.
type Step<'b, 'a> = dyn FnMut(&mut Translator<'a>, Vec<Array>) -> Result<Vec<Array>> + 'b;
/// Writes the body of a loop that counts, given the count and the other values.
type Iteration<'b, 'a> =
    dyn FnMut(&mut Translator<'a>, &Size, Vec<Array>) -> Result<Vec<Array>> + 'b;

impl<'a> Translator<'a> {
    pub fn while_op(&mut self, it: &Instruction<'a>) -> Result<Vec<Array>> {
        let ([condition, body], count) = (it.regions()?, it.operands.len());
        ensure!(
            body.arguments.len() == count && body.results.len() == count,
            "a loop's body does not fit its operands"
        );
        // What the body passes on unchanged stays outside, where it remains a view or a constant.
        let carried =
            Vec::from_iter((0..count).filter(|&at| body.arguments[at] != body.results[at]));
        let all = |values: Vec<Array>| {
            let mut all = it.operands.clone();
            carried.iter().zip(values).for_each(|(&at, value)| all[at] = value);
            all
        };
        let only_carried =
            |all: &[Array]| Vec::from_iter(carried.iter().map(|&at| all[at].clone()));
        let mut values = only_carried(&it.operands);
        // A loop over stacked layers is written out, so that each layer's weights are a constant of
        // their own, and are packed once.
        let fixed = (0..count).filter(|at| !carried.contains(at)).map(|at| &it.operands[at]);
        let stacks =
            fixed.filter(|x| x.stored().count() > 2 && self.state.weights.contains(&x.value));
        let layers =
            Vec::from_iter(stacks.filter_map(|x| x.dims[0].known()).filter(|&it| it <= MAX_LAYERS));
        if !layers.is_empty()
            && let Some(count) = self.iterations_left(condition, all(values.clone()))?
            && layers.contains(&count)
        {
            for left in (0..count).rev() {
                values = only_carried(&self.region(body, all(values))?);
                match self.iterations_left(condition, all(values.clone()))? {
                    Some(..=0) => return Ok(all(values)),
                    found if found == Some(left) => {}
                    _ => break,
                }
            }
        }
        let results = self.repeat_while(
            values,
            &mut |this, values| this.region(condition, all(values)),
            &mut |this, values| Ok(only_carried(&this.region(body, all(values))?)),
        );
        results.map(all)
    }

    /// How far a counter is below its limit, if that is a loop's condition and both are known.
    fn iterations_left(
        &mut self,
        condition: &'a Region,
        values: Vec<Array>,
    ) -> Result<Option<i64>> {
        let results = self.region(condition, values)?;
        let sides = results.first().and_then(|holds| self.inputs_of::<2>(holds.value, "Less"));
        let number = |value| self.literal_of(value)?.integer().ok();
        Ok(sides.and_then(|[counter, limit]| number(limit)?.checked_sub(number(counter)?)))
    }

    /// XLA requires that the values keep their shapes from one iteration to the next.
    fn repeat_while(
        &mut self,
        initial: Vec<Array>,
        condition: &mut Step<'_, 'a>,
        body: &mut Step<'_, 'a>,
    ) -> Result<Vec<Array>> {
        let like_initial = |values: &[Value]| {
            Vec::from_iter(
                values
                    .iter()
                    .zip(&initial)
                    .map(|(&value, x)| Array::plain(value, x.dtype, x.dims.clone())),
            )
        };
        let inputs = self.tensors(&initial);
        let outputs =
            self.flow(self.named_node("While"), &inputs, 2, &mut |this, index, parameters| {
                let values = like_initial(parameters);
                let results =
                    if index == 0 { condition(this, values)? } else { body(this, values)? };
                let types =
                    |arrays: &[Array]| Vec::from_iter(arrays.iter().map(|x| (x.dtype, x.rank())));
                let expected = if index == 0 { vec![(DType::Bool, 0)] } else { types(&initial) };
                ensure!(
                    types(&results) == expected,
                    Unimplemented,
                    "a loop whose values change their types"
                );
                Ok(this.tensors(&results))
            })?;
        Ok(like_initial(&outputs))
    }

    fn tensors(&mut self, arrays: &[Array]) -> Vec<Value> {
        arrays.iter().map(|x| self.tensor(x)).collect()
    }

    /// Writes a loop of `count` iterations.
    pub fn count_up(
        &mut self,
        count: &Size,
        mut values: Vec<Array>,
        body: &mut Iteration<'_, 'a>,
    ) -> Result<Vec<Array>> {
        let count = self.evaluate(count, DType::I32);
        values.insert(0, self.int(DType::I32, 0));
        let condition = &mut |this: &mut Self, values: Vec<Array>| {
            Ok(vec![this.test("Less", &[&values[0], &count])])
        };
        let mut results = self.repeat_while(values, condition, &mut |this, mut values| {
            let counter = values.remove(0);
            let at = Symbol { value: counter.value, dtype: DType::I32, is_dimension: false };
            let mut values = body(this, &at.into(), values)?;
            values.insert(0, this.with_int("AddV2", &counter, 1));
            Ok(values)
        })?;
        Ok(results.split_off(1))
    }

    pub fn branch_op(&mut self, it: &Instruction<'a>) -> Result<Vec<Array>> {
        let ([selector], branches, is_if) = (it.operands()?, &it.op.regions, it.name() == "if");
        ensure_rank(selector, 0)?;
        ensure!(
            if is_if { branches.len() == 2 } else { !branches.is_empty() },
            "it has the wrong number of branches"
        );
        // The branches for other platforms are never looked at, so they may hold anything.
        if let Some(number) =
            self.number_of(selector.value).or((branches.len() == 1).then_some(0.0))
        {
            let index = if is_if { usize::from(number == 0.0) } else { number as i64 as usize };
            return self.region(&branches[index.min(branches.len() - 1)], Vec::new());
        }
        let (node, selector) =
            (self.named_node(if is_if { "If" } else { "Case" }), self.tensor(selector));
        let mut shapes = Vec::new();
        let outputs = self.flow(node, &[selector], branches.len(), &mut |this, index, _| {
            let results = this.region(&branches[index], Vec::new())?;
            shapes.push(Vec::from_iter(results.iter().map(|x| x.dims.clone())));
            Ok(this.tensors(&results))
        })?;
        // Sizes on which all the branches agree come from outside them.
        let result = |(at, (value, &(dtype, shape)))| match shapes
            .iter()
            .all(|it: &Vec<_>| it[at] == shapes[0][at])
        {
            true => Array::plain(value, dtype, Vec::clone(&shapes[0][at])),
            false => self.measured(value, dtype, shape),
        };
        Ok(outputs.into_iter().zip(&it.results).enumerate().map(result).collect())
    }
}
