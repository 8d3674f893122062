//! Copies a graph, following its datasets and iterators into loops, branches and calls.

use std::collections::{BTreeSet, HashMap};
use std::rc::Rc;

use super::dataset::{Dataset, Item, items, tensors};
use super::is_pipeline_op;
use super::writer::{Value, Writer};
use crate::error::{Result, ensure};
use crate::graph::{Flow, Graph, Node, NodeId};

/// An iterator, at the point of the graph that is being written.
pub struct Cursor<'a> {
    /// The frame that created the iterator.
    pub frame: usize,
    /// There is no dataset until `MakeIterator` gives one.
    pub dataset: Option<Rc<Dataset<'a>>>,
    pub state: Vec<Value>,
}

impl<'a> Writer<'a> {
    /// Adds a graph's nodes to the current frame, and returns its results.
    pub fn copy(&mut self, graph: &'a Graph, arguments: Vec<Item<'a>>) -> Result<Vec<Item<'a>>> {
        let (expected, given) = (graph.parameters.len(), arguments.len());
        ensure!(expected == given, "a dataset's function takes {expected} arguments, not {given}");
        let mut arguments: HashMap<_, _> = graph.parameters.iter().zip(arguments).collect();
        // A node that has no single copy needs no edge: the writer keeps all effects in order.
        let (mut outputs, mut copies) = (Vec::<Vec<Item>>::new(), Vec::<Option<NodeId>>::new());
        for (id, node) in graph.nodes.iter().enumerate() {
            self.check()?;
            let inputs =
                Vec::from_iter(node.inputs.iter().map(|it| outputs[it.node][it.index].clone()));
            let is_plain = inputs.iter().all(|item| item.tensor().is_some());
            let holds_pipeline = || node.bodies.iter().any(|body| body.any(&is_pipeline_op));
            let mut copy = None;
            let own = match (node.traits.pipeline, Flow::of(&node.op)) {
                _ if let Some(argument) = arguments.remove(&id) => vec![argument],
                (Some(op), _) => self.pipeline_op(op, node, &inputs)?,
                (_, Some(flow)) if !is_plain || holds_pipeline() => {
                    self.copy_flow(node, flow, inputs)?
                }
                _ if !is_plain && node.traits.forwards_inputs => inputs,
                _ => {
                    let inputs =
                        tensors(&inputs, &format!("applying {} to", node.op.escape_debug()))?;
                    let after = node.after.iter().filter_map(|&id| copies[id]).collect();
                    // The name says which stage a node belongs to. A handle's name identifies it.
                    let name = match self.origin.filter(|_| !node.is_handle()) {
                        Some(stage) => format!("{}/{}", stage.name, node.name),
                        None => node.name.clone(),
                    };
                    let (id, outputs) = self.add(Node { name, after, ..node.clone() }, &inputs);
                    copy = Some(id);
                    items(&outputs)
                }
            };
            ensure!(own.len() == node.outputs, "{} gives {} values", node.describe(), own.len());
            outputs.push(own);
            copies.push(copy);
        }
        graph.targets.iter().filter_map(|&id| copies[id]).for_each(|id| self.add_target(id));
        Ok(graph.results.iter().map(|port| outputs[port.node][port.index].clone()).collect())
    }

    /// Calls the function of a pipeline's op, which must give `count` tensors.
    pub fn compute(
        &mut self,
        node: &'a Node,
        arguments: &[&[Item<'a>]],
        count: usize,
    ) -> Result<Vec<Value>> {
        let results =
            tensors(&self.copy(&node.bodies[0], arguments.concat())?, "an element that is")?;
        let found = results.len();
        ensure!(
            found == count,
            "the function of {} gives {found} tensors, not {count}",
            node.describe()
        );
        Ok(results)
    }

    /// The bodies capture what a dataset is made of, and carry the state of an iterator.
    fn copy_flow(
        &mut self,
        node: &'a Node,
        flow: Flow,
        inputs: Vec<Item<'a>>,
    ) -> Result<Vec<Item<'a>>> {
        ensure!(
            node.callee().is_none(),
            Unimplemented,
            "a recursive function cannot use a dataset"
        );
        if flow == Flow::Call {
            return self.copy(&node.bodies[0], inputs);
        }
        let (selector, given) = inputs.split_at(flow.first_argument());
        let iterator = |item: &Item| if let Item::Iterator(id) = item { Some(*id) } else { None };
        let iterators = BTreeSet::from_iter(given.iter().filter_map(iterator));
        let plain = |items: &[Item]| Vec::from_iter(items.iter().filter_map(Item::tensor));
        let with_tensors = |values: &[Value]| {
            let mut values = items(values).into_iter();
            let replace =
                |item: &Item<'a>| item.tensor().and_then(|_| values.next()).unwrap_or(item.clone());
            Vec::from_iter(given.iter().map(replace))
        };
        let arguments =
            [tensors(selector, "choosing by")?, plain(given), self.states(&iterators)].concat();
        let mut head = Node::new(&node.name, &node.op, &[]);
        (head.function, head.constraint) = (node.function.clone(), node.constraint.clone());
        let outputs =
            self.flow(head, &arguments, node.bodies.len(), &mut |writer, index, parameters| {
                let own = writer.set_states(&iterators, parameters);
                let results = writer.copy(&node.bodies[index], with_tensors(own))?;
                let states = writer.states(&iterators);
                if flow != Flow::While {
                    return Ok([tensors(&results, "a branch that gives")?, states].concat());
                }
                if index == 0 {
                    let is_still = parameters.ends_with(&states);
                    ensure!(
                        is_still,
                        Unimplemented,
                        "a loop's condition cannot advance an iterator"
                    );
                    return tensors(&results, "a condition that is");
                }
                let is_kept =
                    |(a, b): (&Item, &Item)| a.tensor().and(b.tensor()).is_some() || a.is(b);
                let are_kept = given.iter().zip(&results).all(is_kept);
                ensure!(are_kept, Unimplemented, "a loop cannot replace a dataset or an iterator");
                Ok([plain(&results), states].concat())
            })?;
        let own = self.set_states(&iterators, &outputs);
        Ok(if flow == Flow::While { with_tensors(own) } else { items(own) })
    }

    fn states(&self, iterators: &BTreeSet<usize>) -> Vec<Value> {
        iterators.iter().flat_map(|&id| &self.state.iterators[id].state).copied().collect()
    }

    /// Gives the iterators the last of the values, and returns the others.
    fn set_states<'v>(
        &mut self,
        iterators: &BTreeSet<usize>,
        mut values: &'v [Value],
    ) -> &'v [Value] {
        for &id in iterators.iter().rev() {
            let (state, own) = (&mut self.state.iterators[id].state, values);
            values = &own[..own.len() - state.len()];
            state.copy_from_slice(&own[values.len()..]);
        }
        values
    }
}
