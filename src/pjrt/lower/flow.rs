//! Loops, branches and calls inside a program.

use std::sync::Arc;

use super::array::Array;
use super::lists::Stack;
use super::module::Region;
use super::tracer::{Tracer, Values, read};
use super::value::Value;
use crate::error::{Result, bail, ensure};
use crate::graph::{Flow, Graph, Port};
use crate::pjrt::block::Block;
use crate::pjrt::ffi::Type;
use crate::tensor::DType;

/// A program cannot be cancelled, so a loop that might take more iterations than this is run one
/// iteration at a time.
const MAX_ITERATIONS: i64 = 1 << 16;

/// Returns the array that represents a loop variable. A list without items has no array.
fn array_of<'m>(value: &Value<'m>) -> Option<Array<'m>> {
    match value {
        Value::Array(array, _) => Some(*array),
        Value::List(list) => list.items,
        _ => None,
    }
}

/// Returns the same values, with `arrays` representing the ones that change.
fn with_arrays<'m>(
    values: &[Value<'m>],
    changing: &[usize],
    arrays: &[Array<'m>],
) -> Vec<Value<'m>> {
    let (mut values, mut arrays) = (values.to_vec(), arrays.iter().copied());
    for &index in changing {
        match &mut values[index] {
            Value::List(Stack { items, .. }) => *items = items.and_then(|_| arrays.next()),
            value => *value = arrays.next().expect("there is one for each").into(),
        }
    }
    values
}

impl<'m> Tracer<'m> {
    pub fn flow(
        &self,
        flow: Flow,
        bodies: &[Arc<Block>],
        inputs: Vec<Value<'m>>,
    ) -> Result<Vec<Value<'m>>> {
        match (flow, &inputs[..]) {
            (Flow::While, _) => {
                self.depth.update(|depth| depth + 1);
                let outputs = self.while_loop(&bodies[0], &bodies[1], inputs);
                self.depth.update(|depth| depth - 1);
                outputs
            }
            (Flow::Call, _) => self.call(&bodies[0], &inputs),
            (_, [Value::Known(selector), arguments @ ..]) => {
                self.call(&bodies[flow.choose(selector, bodies.len())?], arguments)
            }
            _ => self.branch(flow, bodies, self.array(&inputs[0])?, &inputs[1..]),
        }
    }

    fn call(&self, body: &Block, arguments: &[Value<'m>]) -> Result<Vec<Value<'m>>> {
        let values = self.walk(body, arguments)?;
        body.graph.results.iter().map(|&port| read(body, &values, port)).collect()
    }

    fn branch(
        &self,
        flow: Flow,
        bodies: &[Arc<Block>],
        selector: Array<'m>,
        arguments: &[Value<'m>],
    ) -> Result<Vec<Value<'m>>> {
        ensure!(selector.rank() == 0, Unimplemented, "the selector is no scalar");
        let index = if flow == Flow::If {
            (!selector.convert(DType::Bool)).convert(DType::I32)
        } else {
            selector
        };
        ensure!(index.dtype() == DType::I32, Unimplemented, "the index is not int32");
        let before = self.fault_so_far();
        let region = |body: &Arc<Block>| {
            self.fault.set(Some(before));
            self.module.region(&[], |_| {
                let results = self.call(body, arguments)?;
                results
                    .iter()
                    .map(|result| self.array(result))
                    .chain([Ok(self.fault_so_far())])
                    .collect()
            })
        };
        let regions = bodies.iter().map(region).collect::<Result<Vec<_>>>()?;
        let types = &regions[0].results;
        ensure!(
            regions.iter().all(|it| it.results == *types),
            Unimplemented,
            "the branches differ in shape"
        );
        let mut outputs = self.module.emit("case", &[index], &regions, "", types);
        self.fault.set(outputs.pop());
        Ok(outputs.into_iter().map(Value::from).collect())
    }

    fn while_loop(
        &self,
        condition: &Block,
        body: &Block,
        inputs: Vec<Value<'m>>,
    ) -> Result<Vec<Value<'m>>> {
        let changing =
            Vec::from_iter((0..inputs.len()).filter(|&index| !body.graph.passes_through(index)));
        let (mut values, before) = (inputs.clone(), self.fault_so_far());
        for &index in &changing {
            values[index] = self.carried(&inputs[index])?;
        }
        // The first walk may only find the shapes of lists' items.
        for _ in 0..2 {
            let state = Vec::from_iter(
                changing.iter().filter_map(|&index| array_of(&values[index])).chain([before]),
            );
            let types = Vec::from_iter(state.iter().map(|array| array.array_type()));
            let loop_condition = self.module.region(&types, |arrays| {
                self.loop_condition(
                    condition,
                    &body.graph,
                    &inputs,
                    &with_arrays(&values, &changing, arrays),
                )
            })?;
            let (loop_body, after) = self.loop_body(body, &types, &values, &changing)?;
            let mut is_settled = loop_body.results == types;
            for (&index, after) in changing.iter().zip(&after) {
                match (&mut values[index], after) {
                    (Value::List(list), Value::List(after)) if list.list != after.list => {
                        (*list, is_settled) =
                            (list.clone().shaped_like(self.module, after)?, false);
                    }
                    (Value::List(_), Value::List(_)) | (Value::Array(..), Value::Array(..)) => {}
                    _ => bail!(InvalidArgument, "a list becomes a tensor"),
                }
            }
            if is_settled {
                let mut outputs =
                    self.module.emit("while", &state, &[loop_condition, loop_body], "", &types);
                self.fault.set(outputs.pop());
                return Ok(with_arrays(&values, &changing, &outputs));
            }
        }
        bail!(Unimplemented, "a shape changes from one iteration to the next")
    }

    fn carried(&self, value: &Value<'m>) -> Result<Value<'m>> {
        let is_list =
            matches!(value, Value::List(_)) || self.type_of(value)?.dtype == DType::Variant;
        if is_list { self.list(value).map(Value::List) } else { self.array(value).map(Value::from) }
    }

    /// Returns the body's region, and the next value of each loop variable that changes.
    fn loop_body(
        &self,
        body: &Block,
        types: &[Type],
        values: &[Value<'m>],
        changing: &[usize],
    ) -> Result<(Region, Vec<Value<'m>>)> {
        let mut after = Vec::new();
        let region = self.module.region(types, |arrays| {
            self.fault.set(arrays.last().copied());
            let results = self.call(body, &with_arrays(values, changing, arrays))?;
            after = changing
                .iter()
                .map(|&index| self.carried(&results[index]))
                .collect::<Result<_>>()?;
            Ok(after.iter().filter_map(array_of).chain([self.fault_so_far()]).collect())
        })?;
        Ok((region, after))
    }

    fn loop_condition(
        &self,
        condition: &Block,
        body: &Graph,
        initial: &[Value<'m>],
        current: &[Value<'m>],
    ) -> Result<Vec<Array<'m>>> {
        let checks = self.trace.borrow().checks.len();
        self.fault.set(None);
        let (values, predicate) = (self.walk(condition, current)?, condition.graph.results[0]);
        ensure!(
            self.trace.borrow().checks.len() == checks,
            Unimplemented,
            "its condition may fail"
        );
        ensure!(
            self.is_counted(condition, &values, predicate, body, initial),
            Unimplemented,
            "it has no fixed bound"
        );
        let predicate = self.array(&read(condition, &values, predicate)?)?;
        ensure!(predicate.rank() == 0, Unimplemented, "its condition is no scalar");
        Ok(vec![predicate])
    }

    /// Returns whether a condition holds only while a counter is below a limit that is at most
    /// `MAX_ITERATIONS` away.
    fn is_counted(
        &self,
        condition: &Block,
        values: &Values<'m>,
        predicate: Port,
        body: &Graph,
        initial: &[Value<'m>],
    ) -> bool {
        let graph = &condition.graph;
        let iterations = |counter: Port, limit: Port| {
            let index =
                graph.parameters.iter().position(|&node| node == graph.source(counter).node)?;
            let next = &body.nodes[body.source(body.results[index]).node];
            let [from, step] = next.inputs[..] else { return None };
            let counts = matches!(&next.op[..], "Add" | "AddV2")
                && body.source(from).node == body.parameters[index]
                && body.constant(body.source(step))?.integer().ok()? == 1;
            let number = |value: &Value<'m>| self.known(value).ok()?.integer().ok();
            let limit = read(condition, values, limit).ok().filter(|_| counts)?;
            number(&limit)?.checked_sub(number(&initial[index])?)
        };
        let mut terms = vec![predicate];
        // Conjunctions can share their terms, so the search has a limit of its own.
        for _ in 0..graph.nodes.len() {
            let Some(term) = terms.pop() else { break };
            let node = &graph.nodes[graph.source(term).node];
            match (&node.op[..], &node.inputs[..]) {
                ("LogicalAnd", both) => terms.extend(both),
                ("Less", &[counter, limit])
                    if iterations(counter, limit).is_some_and(|it| it <= MAX_ITERATIONS) =>
                {
                    return true;
                }
                _ => {}
            }
        }
        false
    }
}
