//! Imports one node after another, each after all that it reads.

use std::ops::Range;

use super::modules::CALL_MODULE;
use super::scope::{Imported, Input, Scope};
use super::{Inliner, MAX_NODES};
use crate::error::{Code, Error, Result, bail, ensure};
use crate::graph::{
    Attr, Attrs, Flow, Graph, Node, NodeId, PipelineOp, Port, Signature, decode_weights,
};
use crate::optimize::legacy::BACK_EDGE;
use crate::proto::NodeDef;

fn is_back_edge(reader: &NodeDef, source: &NodeDef) -> bool {
    matches!(reader.op.as_str(), "Merge" | "RefMerge") && source.op.ends_with("NextIteration")
}

impl Inliner<'_> {
    /// Imports one tensor and all that it needs.
    pub(super) fn value<'s>(
        &mut self,
        graph: &mut Graph,
        scope: &mut Scope<'s>,
        name: &'s str,
    ) -> Result<Port> {
        if let Some(node) = scope.dependency(name) {
            self.import(graph, scope, node)?;
        }
        let mut node = Node::new("", "", &[]);
        self.connect(graph, scope, name, &mut node)?;
        match node.inputs[..] {
            [port] => Ok(port),
            _ => bail!(InvalidArgument, "{name:?} does not name one tensor"),
        }
    }

    /// Imports a node, and returns what to wait for to know that it has run.
    pub(super) fn completion<'s>(
        &mut self,
        graph: &mut Graph,
        scope: &mut Scope<'s>,
        name: &'s str,
    ) -> Result<Option<NodeId>> {
        self.import(graph, scope, name)?;
        Ok(scope.imported[name].as_ref().map(|imported| imported.node))
    }

    /// Imports `root` and its inputs depth first, with an explicit stack since a chain of nodes can
    /// be very long.
    fn import<'s>(
        &mut self,
        graph: &mut Graph,
        scope: &mut Scope<'s>,
        root: &'s str,
    ) -> Result<()> {
        let (mut stack, mut back_edges) = (vec![(scope.definition(root)?, false)], Vec::new());
        while let Some((def, inputs_ready)) = stack.pop().or_else(|| back_edges.pop()) {
            if inputs_ready {
                let imported = self
                    .add(graph, scope, def)
                    .map_err(|error| error.within(format_args!("node {:?}", def.name)))?;
                scope.imported.insert(&def.name, Some(imported));
            } else if !scope.imported.contains_key(def.name.as_str()) {
                scope.imported.insert(&def.name, None);
                stack.push((def, true));
                for name in def.input.iter().rev().filter_map(|input| scope.dependency(input)) {
                    let input = scope
                        .definition(name)
                        .map_err(|error| error.within(format_args!("node {:?}", def.name)))?;
                    if is_back_edge(def, input) { &mut back_edges } else { &mut stack }
                        .push((input, false));
                }
            }
        }
        Ok(())
    }

    /// Gives `node` an input whose producer has been imported.
    fn connect<'s>(
        &self,
        graph: &mut Graph,
        scope: &Scope<'s>,
        input: &'s str,
        node: &mut Node,
    ) -> Result<()> {
        let parsed = scope.parse(input);
        let Some(name) = scope.dependency(input) else {
            if let Input::Data { node: name, index: Some(index), .. } = parsed {
                node.inputs.push(scope.given[&(name, index)]);
            }
            return Ok(());
        };
        let Some(producer) = &scope.imported[name] else {
            bail!(InvalidArgument, "it depends on itself through {name:?}")
        };
        let Input::Data { output, index, .. } = parsed else {
            node.after.push(producer.node);
            return Ok(());
        };

        let op = &scope.definitions[name].op;
        let count = match &producer.call_results {
            Some(results) => results.len(),
            // An op that we know nothing of has as many outputs as are read.
            None if self.is_unknown(op) => index.map_or(1, |index| index.saturating_add(1)),
            None => graph.nodes[producer.node].outputs,
        };
        let named = match output {
            Some(output) => self.outputs_named(op, &graph.nodes[producer.node], output, count)?,
            None => Some(0..count),
        };
        let indices = match index {
            Some(index) => named.and_then(|mut named| named.nth(index)).map(|at| at..at + 1),
            None => named,
        };
        let Some(indices) = indices else {
            bail!(InvalidArgument, "{input:?} is not one of the {count} outputs of {name:?}")
        };
        if let Some(results) = &producer.call_results {
            node.inputs.extend(indices.map(|index| results[index]));
            return Ok(());
        }
        ensure!(
            indices.end <= count.min(1 << 20),
            "{input:?} is not one of the outputs of {name:?}"
        );
        let outputs = &mut graph.nodes[producer.node].outputs;
        *outputs = indices.end.max(*outputs);
        node.inputs.extend(indices.map(|index| Port { node: producer.node, index }));
        Ok(())
    }

    fn is_unknown(&self, op: &str) -> bool {
        self.ops.get(op).is_none() && Flow::of(op).is_none() && Signature::of(op).is_none()
    }

    /// Returns which of a node's `count` outputs have the name. All of them do if the op does not
    /// name its outputs.
    fn outputs_named(
        &self,
        op: &str,
        node: &Node,
        name: &str,
        count: usize,
    ) -> Result<Option<Range<usize>>> {
        Ok(if self.library.contains(op) {
            let mut outputs = self.library.signature(op)?.output_arg.iter();
            outputs.position(|arg| arg.name == name).map(|at| at..at + 1)
        } else if let Some(op) = self.ops.get(op) {
            op.outputs_named(name, node)
        } else if let Some(signature) = Signature::of(op) {
            signature.outputs_named(name, &node.attrs)
        } else {
            Some(0..count)
        })
    }

    fn add<'s>(
        &mut self,
        graph: &mut Graph,
        scope: &Scope<'s>,
        def: &'s NodeDef,
    ) -> Result<Imported> {
        self.nodes += 1;
        ensure!(
            self.nodes <= MAX_NODES,
            ResourceExhausted,
            "the graph has more than {MAX_NODES} nodes once calls are inlined"
        );
        let is_internal = matches!(def.op.as_str(), Node::PARAMETER | Node::RECURSE);
        ensure!(!is_internal, "its op {:?} is internal to the runtime", def.op);
        let mut node = Node::new(&def.name, self.ops.current_name(&def.op), &[]);
        (node.function, node.attrs) = (scope.function.clone(), self.attrs(scope, def));
        if let Some(Attr::Unreadable(code @ Code::ResourceExhausted, why)) = node.attrs.raw("value")
        {
            return Err(Error::new(*code, why));
        }
        node.constraint = scope.constraints.of(def);
        for input in &def.input {
            let source =
                scope.has_dataflow_control.then(|| scope.definitions.get(scope.dependency(input)?));
            match source.flatten().filter(|source| is_back_edge(def, source)) {
                Some(next) => {
                    ensure!(node.attrs.raw(BACK_EDGE).is_none(), "it takes two NextIterations");
                    node.attrs.set(BACK_EDGE, Attr::Bytes(next.name.clone().into()));
                }
                None => self.connect(graph, scope, input, &mut node)?,
            }
        }
        if def.op == CALL_MODULE {
            node.after.extend(scope.entry);
            return self.add_module(graph, node);
        }
        self.reservation.grow(node.loading_footprint())?;
        let op = self.ops.get(&def.op);
        self.ops.resolve(&mut node);
        if self.is_under_xla && op.is_some_and(|op| op.differs_under_xla) {
            node.attrs.set(Node::UNDER_XLA, Attr::Bool(true));
        }
        if op.is_none_or(|op| op.stateful || op.has_effects) {
            node.after.extend(scope.entry);
        }

        if let Some(function) = self.callee(def, &node)? {
            return self.add_call(graph, scope, def, &function, node);
        }
        if let Some(flow) = Flow::of(&def.op) {
            self.add_bodies(&mut node, flow, &scope.constraints.inside(def))?;
        } else if let Some(op) = op {
            (node.outputs, node.has_effects) =
                (op.output_count(&node.attrs, node.inputs.len())?, op.has_effects);
            if let Some(attr) = op.traits.pipeline.and_then(PipelineOp::function) {
                self.add_function(&mut node, attr, scope.constraints.inside(def))?;
            }
        } else if let Some(signature) = Signature::of(&def.op) {
            node.outputs = signature.output_count(&node.attrs)?;
        }
        Ok(Imported { node: graph.add(node), call_results: None })
    }

    fn attrs(&mut self, scope: &Scope, def: &NodeDef) -> Attrs {
        let budget = self.budget;
        let decode =
            || Attrs::decode_with(&def.attr, scope.attrs, &|it| decode_weights(it, budget));
        match &scope.function {
            Some(function) if def.op == "Const" && scope.attrs.iter().next().is_none() => self
                .constants
                .entry((function.clone(), def.name.clone()))
                .or_insert_with(decode)
                .clone(),
            _ => decode(),
        }
    }
}
