//! Imports the part of a `GraphDef` that some tensors need, with every call inlined.

use std::collections::HashMap;
use std::sync::Arc;

use super::scope::{Imported, Input, Scope};
use crate::error::{Result, bail, ensure, error};
use crate::graph::{
    Attrs, Flow, FunctionRef, Graph, Library, Node, NodeId, Port, Ports, split_tensor_name,
};
use crate::kernels::Registry;
use crate::proto::{GraphDef, NodeDef};

/// Calls, loops and branches inside one another. Recursion ends here too.
const MAX_DEPTH: usize = 64;
/// Nodes after inlining, which can multiply a small file without bound.
const MAX_NODES: usize = 2_000_000;

/// How the names of TensorFlow's ops that write state begin.
const WRITERS: [&str; 7] = [
    "Assign",
    "ResourceApply",
    "ResourceScatter",
    "ResourceSparseApply",
    "ResourceStridedSliceAssign",
    "LookupTableI",
    "LookupTableRemove",
];

/// Where a computation starts and ends within a graph.
#[derive(Default)]
pub struct Boundary<'a> {
    /// Tensors that become the parameters. What is above them is cut off.
    pub feeds: Vec<&'a str>,
    pub fetches: Vec<&'a str>,
    /// Nodes to run for their effects.
    pub targets: Vec<&'a str>,
}

/// Ops that the registry lacks are kept as they are, so that all of them can be reported at once.
pub fn inline(
    ops: &Registry,
    def: &GraphDef,
    library: &Library,
    boundary: &Boundary,
) -> Result<Graph> {
    let (mut graph, no_attrs) = (Graph::default(), Attrs::default());
    let mut scope = Scope::new(&def.node, None, &no_attrs)?;
    for &feed in &boundary.feeds {
        let (node, index) = split_tensor_name(feed);
        scope.definition(node)?;
        ensure!(
            scope.given.insert((node, index), graph.add_parameter(feed)).is_none(),
            "{feed:?} is fed twice"
        );
    }
    let mut inliner = Inliner { ops, library, depth: 0, nodes: 0, constants: HashMap::new() };
    for &fetch in &boundary.fetches {
        let port = inliner.value(&mut graph, &mut scope, fetch)?;
        graph.results.push(port);
    }
    for &target in &boundary.targets {
        let node = inliner.completion(&mut graph, &mut scope, split_tensor_name(target).0)?;
        graph.targets.extend(node);
    }
    Ok(graph)
}

struct Inliner<'a> {
    ops: &'a Registry,
    library: &'a Library,
    depth: usize,
    nodes: usize,
    /// By function and node, so that all the calls of a function share its constants.
    constants: HashMap<(Arc<str>, String), Attrs>,
}

impl Inliner<'_> {
    /// Imports one tensor and all that it needs.
    fn value<'s>(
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
    fn completion<'s>(
        &mut self,
        graph: &mut Graph,
        scope: &mut Scope<'s>,
        name: &'s str,
    ) -> Result<Option<NodeId>> {
        self.import(graph, scope, name)?;
        Ok(scope.imported[name].as_ref().map(|imported| imported.node))
    }

    /// Depth first with a stack of its own, since a chain of nodes can be very long.
    fn import<'s>(
        &mut self,
        graph: &mut Graph,
        scope: &mut Scope<'s>,
        root: &'s str,
    ) -> Result<()> {
        let mut stack = vec![(scope.definition(root)?, false)];
        while let Some((def, inputs_ready)) = stack.pop() {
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
                    stack.push((input, false));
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
            // The back edge of a TF1 loop. Its ops are reported as unsupported, which says more.
            let in_loop = scope.definitions.values().any(|def| def.op.ends_with("NextIteration"));
            ensure!(in_loop, "it depends on itself through {name:?}");
            if let Input::Data { .. } = parsed {
                node.inputs.push(Port::first(graph.add(Node::new(name, "NextIteration", &[]))));
            }
            return Ok(());
        };
        let Input::Data { output, index, .. } = parsed else {
            node.after.push(producer.node);
            return Ok(());
        };

        let op = &scope.definitions[name].op;
        let count = match &producer.call_results {
            Some(results) => results.len(),
            None if self.ops.get(op).is_none() && Flow::of(op).is_none() => {
                index.map_or(1, |index| index.saturating_add(1))
            }
            None => graph.nodes[producer.node].outputs,
        };
        let flat = |index: usize| match (output, self.ops.get(op)) {
            (Some(output), _) if self.library.contains(op) => self
                .library
                .get(op)
                .ok()?
                .signature
                .as_ref()?
                .output_arg
                .iter()
                .position(|arg| arg.name == output),
            (Some(output), Some(op)) => op.output_index(output, index),
            _ => Some(index),
        };
        let indices: Vec<usize> = match index {
            Some(index) => flat(index).filter(|&index| index < count).into_iter().collect(),
            None if self.library.contains(op) => flat(0).into_iter().collect(),
            None => (0..count).filter_map(flat).collect(),
        };
        ensure!(!indices.is_empty(), "{input:?} is not one of the {count} outputs of {name:?}");
        let port = |index: usize| {
            producer
                .call_results
                .as_ref()
                .map_or(Port { node: producer.node, index }, |results| results[index])
        };
        node.inputs.extend(indices.into_iter().map(port));
        Ok(())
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
        ensure!(def.op != Node::PARAMETER, "its op {:?} is internal to TensorFlow", def.op);
        let mut node = Node::new(&def.name, &def.op, &[]);
        (node.function, node.attrs) = (scope.function.clone(), self.attrs(scope, def));
        for input in &def.input {
            self.connect(graph, scope, input, &mut node)?;
        }
        let op = self.ops.get(&def.op);
        if op.is_none_or(|op| op.stateful || op.has_effects) {
            node.after.extend(scope.entry);
        }

        if self.library.contains(&def.op) {
            let function = FunctionRef { name: def.op.clone(), attrs: node.attrs.clone() };
            return self.call(graph, &function, &node.inputs, node.after);
        }
        if matches!(def.op.as_str(), "PartitionedCall" | "StatefulPartitionedCall") {
            return self.call(graph, node.attrs.get("f")?, &node.inputs, node.after);
        }
        if let Some(flow) = Flow::of(&def.op) {
            self.add_bodies(&mut node, flow)?;
        } else if let Some(op) = op {
            (node.outputs, node.has_effects) =
                (op.output_count(&node.attrs, node.inputs.len())?, op.has_effects);
        }
        Ok(Imported { node: graph.add(node), call_results: None })
    }

    fn attrs(&mut self, scope: &Scope, def: &NodeDef) -> Attrs {
        let decode = || Attrs::decode(&def.attr, scope.attrs);
        match &scope.function {
            Some(function) if def.op == "Const" && scope.attrs.iter().next().is_none() => self
                .constants
                .entry((function.clone(), def.name.clone()))
                .or_insert_with(decode)
                .clone(),
            _ => decode(),
        }
    }

    fn add_bodies(&mut self, node: &mut Node, flow: Flow) -> Result<()> {
        let functions: Vec<&FunctionRef> = match flow {
            Flow::While => vec![node.attrs.get("cond")?, node.attrs.get("body")?],
            Flow::If => vec![node.attrs.get("then_branch")?, node.attrs.get("else_branch")?],
            Flow::Case => node.attrs.get("branches")?,
        };
        let arguments = node
            .inputs
            .len()
            .checked_sub(flow.first_argument())
            .ok_or_else(|| error!(InvalidArgument, "it has no inputs"))?;
        for function in functions {
            let mut body = Graph::default();
            let parameters: Ports = (0..arguments).map(|_| body.add_parameter("")).collect();
            body.results = self
                .call(&mut body, function, &parameters, Vec::new())?
                .call_results
                .unwrap_or_default();
            node.bodies.push(body);
        }
        let counts: Vec<_> = node.bodies.iter().map(|body| body.results.len()).collect();
        node.outputs = match (flow, &counts[..]) {
            (Flow::While, &[1, count]) if count == arguments => count,
            (Flow::If | Flow::Case, [count, rest @ ..])
                if rest.iter().all(|other| other == count) =>
            {
                *count
            }
            _ => {
                bail!(InvalidArgument, "its functions return {counts:?} values, which do not match")
            }
        };
        node.has_effects = node.bodies.iter().any(Graph::has_effects);
        Ok(())
    }

    fn call(
        &mut self,
        graph: &mut Graph,
        function: &FunctionRef,
        arguments: &[Port],
        after: Vec<NodeId>,
    ) -> Result<Imported> {
        let (name, def) = (&function.name, self.library.get(&function.name)?);
        ensure!(
            self.depth < MAX_DEPTH,
            Unimplemented,
            "function {name:?} is recursive, or is nested more than {MAX_DEPTH} deep"
        );
        // An error ends the whole import, so only success has to count this down again.
        self.depth += 1;
        let (inputs, outputs) = def
            .signature
            .as_ref()
            .map_or((&[][..], &[][..]), |signature| (&signature.input_arg, &signature.output_arg));
        let has_lists = inputs
            .iter()
            .chain(outputs)
            .any(|arg| !arg.number_attr.is_empty() || !arg.type_list_attr.is_empty());
        ensure!(
            !has_lists,
            Unimplemented,
            "function {name:?} has list arguments, which are not supported"
        );
        ensure!(
            inputs.len() == arguments.len(),
            "function {name:?} takes {} arguments, not {}",
            inputs.len(),
            arguments.len()
        );

        let mut scope = Scope::new(&def.node_def, Some(name.as_str().into()), &function.attrs)?;
        scope.given.extend(
            inputs.iter().zip(arguments).map(|(arg, &port)| ((arg.name.as_str(), 0), port)),
        );
        scope.entry = (!after.is_empty()).then(|| graph.add(Node::join(name, after)));
        let mut results = Vec::new();
        for output in outputs {
            let source = def.ret.get(&output.name).ok_or_else(|| {
                error!(InvalidArgument, "function {name:?} does not return {:?}", output.name)
            })?;
            results.push(self.value(graph, &mut scope, source)?);
        }
        let mut finished: Vec<NodeId> = scope.entry.into_iter().collect();
        for target in def.control_ret.values() {
            let node = self.completion(graph, &mut scope, target)?;
            graph.targets.extend(node);
            finished.extend(node);
        }
        for node in &def.node_def {
            let may_have_effects =
                matches!(node.op.as_str(), "StatefulPartitionedCall" | "While" | "If" | "Case")
                    || self.library.contains(&node.op);
            let op = self.ops.get(&node.op);
            // One that we lack must be reported, not pruned.
            let is_unknown_writer =
                op.is_none() && WRITERS.iter().any(|prefix| node.op.starts_with(prefix));
            if may_have_effects || is_unknown_writer || op.is_some_and(|op| op.has_effects) {
                let node = self.completion(graph, &mut scope, &node.name)?;
                graph.targets.extend(node.filter(|_| is_unknown_writer));
                finished.extend(node);
            }
        }
        self.depth -= 1;
        Ok(Imported { node: graph.add(Node::join(name, finished)), call_results: Some(results) })
    }
}
