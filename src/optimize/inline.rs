//! Imports a function, or the part of a `GraphDef` that some tensors need, with the calls in it.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;

use super::legacy::{BACK_EDGE, has_dataflow_control, modernize};
use super::scope::{Imported, Input, Scope};
use super::wishes::Around;
use crate::error::{Result, bail, ensure, error};
use crate::graph::{
    Attr, Attrs, Flow, FunctionRef, Graph, Library, Node, NodeId, Port, Ports, Signature,
    split_tensor_name,
};
use crate::kernels::Registry;
use crate::proto::{GraphDef, NodeDef, OpDef};

/// Calls, loops and branches inside one another.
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
pub struct Inliner<'a> {
    ops: &'a Registry,
    library: &'a Library,
    /// If not, each call stays a node with a body.
    inlines: bool,
    /// The calls being imported, the outermost first.
    active: Vec<FunctionRef>,
    /// Functions that were found to call themselves. These are never inlined.
    recursive: HashSet<String>,
    nodes: usize,
    /// The nodes and arguments of every call so far, imported or not.
    looked_at: usize,
    groups: usize,
    /// By function and node, so that all the calls of a function share its constants.
    constants: HashMap<(Arc<str>, String), Attrs>,
}

fn is_back_edge(reader: &NodeDef, source: &NodeDef) -> bool {
    matches!(reader.op.as_str(), "Merge" | "RefMerge") && source.op.ends_with("NextIteration")
}

/// One use of a function.
struct Call<'a> {
    function: &'a FunctionRef,
    arguments: &'a [Port],
    after: Vec<NodeId>,
    around: Around,
}

impl<'a> Inliner<'a> {
    pub fn new(ops: &'a Registry, library: &'a Library, inlines: bool) -> Self {
        let (active, recursive, constants) = Default::default();
        Self {
            ops,
            library,
            inlines,
            active,
            recursive,
            nodes: 0,
            looked_at: 0,
            groups: 0,
            constants,
        }
    }

    pub fn subgraph(self, def: &GraphDef, boundary: &Boundary) -> Result<Graph> {
        self.build(|inliner, graph| {
            let (no_attrs, around) = (Attrs::default(), Around::default());
            let mut scope = Scope::new(&def.node, None, &no_attrs, around, &mut inliner.groups)?;
            for &feed in &boundary.feeds {
                let (node, index) = split_tensor_name(feed);
                scope.definition(node)?;
                let is_new = scope.given.insert((node, index), graph.add_parameter(feed)).is_none();
                ensure!(is_new, "{feed:?} is fed twice");
            }
            for &fetch in &boundary.fetches {
                let port = inliner.value(graph, &mut scope, fetch)?;
                graph.results.push(port);
            }
            for &target in &boundary.targets {
                let node = inliner.completion(graph, &mut scope, split_tensor_name(target).0)?;
                graph.targets.extend(node);
            }
            Ok(())
        })
    }

    /// `arguments` has a node without inputs for each of the function's: a parameter, or a
    /// variable's handle.
    pub fn function(self, function: &FunctionRef, arguments: &[Node]) -> Result<Graph> {
        self.build(|inliner, graph| {
            let add = |node: &Node| match node.op.as_str() {
                Node::PARAMETER => graph.add_parameter(&node.name),
                _ => Port::first(graph.add(node.clone())),
            };
            let arguments: Ports = arguments.iter().map(add).collect();
            inliner.fill(graph, function, &arguments, Around::default())
        })
    }

    /// Begins again whenever a function that was being inlined turns out to be recursive.
    fn build(mut self, import: impl Fn(&mut Self, &mut Graph) -> Result<()>) -> Result<Graph> {
        loop {
            let (mut graph, known) = (Graph::default(), self.recursive.len());
            match import(&mut self, &mut graph) {
                Err(_) if self.recursive.len() > known => {
                    (self.active, self.nodes) = (Vec::new(), 0)
                }
                outcome => return outcome.and_then(|()| modernize(self.ops, graph)),
            }
        }
    }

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
            None if self.ops.get(op).is_none()
                && Flow::of(op).is_none()
                && Signature::of(op).is_none() =>
            {
                index.map_or(1, |index| index.saturating_add(1))
            }
            None => graph.nodes[producer.node].outputs,
        };
        let named = match (output, self.ops.get(op)) {
            (Some(output), _) if self.library.contains(op) => {
                let mut outputs = self.library.signature(op)?.output_arg.iter();
                outputs.position(|arg| arg.name == output).map(|at| at..at + 1)
            }
            (Some(output), Some(op)) => op.outputs_named(output, &graph.nodes[producer.node]),
            (Some(output), None) if let Some(signature) = Signature::of(op) => {
                signature.outputs_named(output, &graph.nodes[producer.node].attrs)
            }
            _ => Some(0..count),
        };
        let indices = match index {
            Some(index) => named.and_then(|mut named| named.nth(index)).map(|at| at..at + 1),
            None => named,
        };
        let Some(indices) = indices else {
            bail!(InvalidArgument, "{input:?} is not one of the {count} outputs of {name:?}")
        };
        if producer.call_results.is_none() {
            // An op that we know nothing of has as many outputs as are read.
            let outputs = &mut graph.nodes[producer.node].outputs;
            ensure!(
                indices.end <= count.min(1 << 20),
                "{input:?} is not one of the outputs of {name:?}"
            );
            *outputs = indices.end.max(*outputs);
        }
        let port = |index: usize| {
            producer
                .call_results
                .as_ref()
                .map_or(Port { node: producer.node, index }, |results| results[index])
        };
        node.inputs.extend(indices.map(port));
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
        let is_internal = matches!(def.op.as_str(), Node::PARAMETER | Node::RECURSE);
        ensure!(!is_internal, "its op {:?} is internal to the runtime", def.op);
        let mut node = Node::new(&def.name, self.ops.current_name(&def.op), &[]);
        (node.function, node.attrs) = (scope.function.clone(), self.attrs(scope, def));
        node.wish = scope.wishes.of(def);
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
        let op = self.ops.get(&def.op);
        if op.is_none_or(|op| op.stateful || op.has_effects) {
            node.after.extend(scope.entry);
        }

        let function = match def.op.as_str() {
            name if self.library.contains(name) => {
                Some(FunctionRef { name: name.to_owned(), attrs: node.attrs.clone() })
            }
            "PartitionedCall" | "StatefulPartitionedCall" => {
                Some(node.attrs.get::<&FunctionRef>("f")?.clone())
            }
            _ => None,
        };
        if let Some(function) = &function {
            let (arguments, after, around) = (&node.inputs, node.after, scope.wishes.inside(def));
            let may_inline = self.inlines
                && !scope.has_dataflow_control
                && !has_dataflow_control(&self.library.get(&function.name)?.node_def);
            return self.call(graph, Call { function, arguments, after, around }, may_inline);
        }
        if let Some(flow) = Flow::of(&def.op) {
            self.add_bodies(&mut node, flow, &scope.wishes.inside(def))?;
        } else if let Some(op) = op {
            (node.outputs, node.has_effects) =
                (op.output_count(&node.attrs, node.inputs.len())?, op.has_effects);
        } else if let Some(signature) = Signature::of(&def.op) {
            node.outputs = signature.output_count(&node.attrs)?;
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

    fn add_bodies(&mut self, node: &mut Node, flow: Flow, around: &Around) -> Result<()> {
        let functions: Vec<&FunctionRef> = match flow {
            Flow::While => vec![node.attrs.get("cond")?, node.attrs.get("body")?],
            Flow::If => vec![node.attrs.get("then_branch")?, node.attrs.get("else_branch")?],
            Flow::Case | Flow::Call => node.attrs.get("branches")?,
        };
        let arguments = node
            .inputs
            .len()
            .checked_sub(flow.first_argument())
            .ok_or_else(|| error!(InvalidArgument, "it has no inputs"))?;
        for function in functions {
            let mut body = Graph::default();
            let parameters: Ports = (0..arguments).map(|_| body.add_parameter("")).collect();
            self.fill(&mut body, function, &parameters, around.clone())?;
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

    /// Makes a function the whole of a graph.
    fn fill(
        &mut self,
        graph: &mut Graph,
        function: &FunctionRef,
        arguments: &[Port],
        around: Around,
    ) -> Result<()> {
        let call = Call { function, arguments, after: Vec::new(), around };
        graph.results = self.call(graph, call, true)?.call_results.unwrap_or_default();
        Ok(())
    }

    fn call(&mut self, graph: &mut Graph, call: Call, may_inline: bool) -> Result<Imported> {
        let (name, outer) =
            (&call.function.name, self.active.iter().position(|active| active == call.function));
        // This error is never seen: it has the import begin again.
        ensure!(outer.is_none() || !self.recursive.insert(name.clone()), "{name:?} is recursive");
        let is_recursive = self.recursive.contains(name);
        if may_inline && !is_recursive {
            return self.expand(graph, call);
        }
        let mut node = Node {
            after: call.after,
            wish: call.around.wish(),
            ..Node::new(name, "PartitionedCall", call.arguments)
        };
        if is_recursive {
            node.attrs.set("_callee", Attr::Int(outer.unwrap_or(self.active.len()) as i64));
        }
        if outer.is_some() {
            let outputs = self.signature(name, call.arguments.len())?.output_arg.len();
            (node.op, node.outputs, node.has_effects) = (Node::RECURSE.to_owned(), outputs, true);
        } else {
            let mut body = Graph::default();
            let arguments: &Ports =
                &call.arguments.iter().map(|_| body.add_parameter("")).collect();
            let call = Call { arguments, after: Vec::new(), ..call };
            body.results = self.expand(&mut body, call)?.call_results.unwrap_or_default();
            (node.outputs, node.has_effects) = (body.results.len(), body.has_effects());
            node.bodies.push(body);
        }
        let (outputs, node) = (0..node.outputs, graph.add(node));
        Ok(Imported {
            node,
            call_results: Some(outputs.map(|index| Port { node, index }).collect()),
        })
    }

    fn signature(&self, name: &str, arguments: usize) -> Result<&'a OpDef> {
        let signature = self.library.signature(name)?;
        let expected = signature.input_arg.len();
        ensure!(
            expected == arguments,
            "function {name:?} takes {expected} arguments, not {arguments}"
        );
        Ok(signature)
    }

    /// Adds the nodes of a function's body.
    fn expand(&mut self, graph: &mut Graph, call: Call) -> Result<Imported> {
        let Call { function, arguments, after, around } = call;
        let (name, def) = (&function.name, self.library.get(&function.name)?);
        ensure!(
            self.active.len() < MAX_DEPTH,
            Unimplemented,
            "function {name:?} is nested more than {MAX_DEPTH} deep"
        );
        self.looked_at += 1 + def.node_def.len() + arguments.len();
        ensure!(
            self.looked_at <= 8 * MAX_NODES,
            ResourceExhausted,
            "the graph has far more than {MAX_NODES} nodes and arguments once calls are inlined"
        );
        // An error ends the whole import, so only success has to undo this.
        self.active.push(function.clone());
        let OpDef { input_arg: inputs, output_arg: outputs, .. } =
            self.signature(name, arguments.len())?;
        let mut scope = Scope::new(
            &def.node_def,
            Some(name.as_str().into()),
            &function.attrs,
            around,
            &mut self.groups,
        )?;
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
        self.active.pop();
        // Such a function is a graph of its own, and a node cannot wait for one inside a loop.
        finished.retain(|_| !scope.has_dataflow_control);
        Ok(Imported { node: graph.add(Node::join(name, finished)), call_results: Some(results) })
    }
}
