//! Constant folding, and the simplifications that expose constants to it.

use std::collections::{HashMap, HashSet};

use super::Optimizer;
use super::merge::CseTable;
use crate::error::Result;
use crate::graph::{Attr, Flow, Graph, Node, NodeId, Port, Ports, ResourceUse};
use crate::kernels::{Evaluator, Registry, Simd};
use crate::pool::Pool;
use crate::tensor::{Arena, DType, Memory, Tensor};

/// The work that one fold, and all the folds of a graph, may take beyond a few passes over their
/// inputs. What would take more is left to the run, so a small file cannot demand huge constants.
const WORK_PER_NODE: usize = 4 << 20;
const WORK_PER_GRAPH: usize = 64 << 20;
const PASSES: usize = 8;
/// Bytes may each hold two weights, which take many ops to unpack and to scale.
const PASSES_OVER_BYTES: usize = 192;

/// Gives the value of a variable that nothing writes, or `None` for any other.
pub type Frozen<'a> = dyn Fn(&str) -> Result<Option<Tensor>> + 'a;

pub struct Folder<'a> {
    ops: &'a Registry,
    simd: Simd,
    pool: &'a Pool,
    budget: &'a Memory,
    frozen: &'a Frozen<'a>,
    options: Optimizer,
    /// The built-in kernel must not stand in for a user's.
    has_custom_kernel: &'a dyn Fn(&Node) -> bool,
    values: HashMap<String, Option<Tensor>>,
    work_left: usize,
    /// The most elements that a fold may make from fewer.
    most_made: usize,
}

/// What became of a node.
struct Moved {
    /// The node to wait for instead, if anything still needs waiting for.
    wait: Option<NodeId>,
    outputs: Outputs,
}

enum Outputs {
    OfNode(NodeId),
    Replaced(Ports),
}

/// Frees a constant once all its readers have been folded, so that a chain of folds over a model's
/// weights does not keep every step.
struct Unread {
    /// The reads of each value of the old graph.
    old: HashMap<Port, usize>,
    /// For each node of the new graph, its readers there and those still to come.
    new: Vec<usize>,
}

impl Unread {
    fn of(graph: &Graph) -> Self {
        let mut old = HashMap::new();
        for &port in graph.nodes.iter().flat_map(|node| &node.inputs).chain(&graph.results) {
            *old.entry(port).or_default() += 1;
        }
        Self { old, new: Vec::new() }
    }

    /// Notes that a node with these inputs and outputs has become the nodes from `first` on.
    fn pass(
        &mut self,
        graph: &mut Graph,
        first: NodeId,
        inputs: &[Port],
        outputs: impl Iterator<Item = Port>,
        moved: &dyn Fn(Port) -> Port,
    ) {
        self.new.resize(graph.nodes.len(), 0);
        graph.nodes[first..]
            .iter()
            .flat_map(|node| &node.inputs)
            .for_each(|it| self.new[it.node] += 1);
        for (output, reads) in outputs.filter_map(|output| self.old.remove_entry(&output)) {
            self.new[moved(output).node] += reads;
        }
        for input in inputs {
            self.new[input.node] -= 1;
            let node = &mut graph.nodes[input.node];
            if self.new[input.node] == 0 && node.value().is_some_and(|it| it.len() >= 1 << 12) {
                node.attrs.set("value", Attr::Tensor(Tensor::default()));
            }
        }
    }
}

impl<'a> Folder<'a> {
    pub fn new(
        ops: &'a Registry,
        simd: Simd,
        pool: &'a Pool,
        budget: &'a Memory,
        frozen: &'a Frozen<'a>,
        options: Optimizer,
        has_custom_kernel: &'a dyn Fn(&Node) -> bool,
    ) -> Self {
        let (values, work_left) = (HashMap::new(), WORK_PER_GRAPH);
        let most_made = WORK_PER_NODE;
        Self {
            ops,
            simd,
            pool,
            budget,
            frozen,
            options,
            has_custom_kernel,
            values,
            work_left,
            most_made,
        }
    }

    /// Returns an equivalent graph, pruned. This fails only if a variable cannot be read.
    pub fn fold(&mut self, mut old: Graph) -> Result<Graph> {
        old.prune();
        let (mut graph, mut cse) = (Graph::default(), CseTable::default());
        let mut moved = Vec::<Moved>::with_capacity(old.nodes.len());
        let port = |moved: &[Moved], port: Port| match moved[port.node].outputs {
            Outputs::OfNode(node) => Port { node, ..port },
            Outputs::Replaced(ref outputs) => outputs[port.index],
        };
        let waits = |moved: &[Moved], nodes: &[NodeId]| {
            nodes.iter().filter_map(|&node| moved[node].wait).collect()
        };
        let mut unread = Unread::of(&old);
        for (id, mut node) in old.nodes.into_iter().enumerate() {
            node.inputs.iter_mut().for_each(|input| *input = port(&moved, *input));
            node.after = waits(&moved, &node.after);
            let (inputs, outputs, known) = (node.inputs.clone(), node.outputs, graph.nodes.len());
            moved.push(self.rewrite(&mut graph, &mut cse, node)?);
            let outputs = (0..outputs).map(|index| Port { node: id, index });
            unread.pass(&mut graph, known, &inputs, outputs, &|old| port(&moved, old));
        }
        graph.parameters =
            old.parameters.iter().map(|&node| port(&moved, Port::first(node)).node).collect();
        graph.results = old.results.iter().map(|&result| port(&moved, result)).collect();
        graph.targets = waits(&moved, &old.targets);
        graph.prune();
        Ok(graph)
    }

    /// Adds a node whose edges already lead into `graph`, or something simpler in its place.
    fn rewrite(&mut self, graph: &mut Graph, cse: &mut CseTable, mut node: Node) -> Result<Moved> {
        if let Some(flow) = Flow::of(&node.op) {
            return self.rewrite_flow(graph, node, flow);
        }
        // Folding follows every pass that makes nodes, so new nodes get their traits here.
        self.ops.resolve(&mut node);
        self.work_left += PASSES * node.value().map_or(0, Tensor::len);
        self.freeze(graph, cse, &mut node)?;
        if node.traits.forwards_inputs
            && node.after.is_empty()
            && node.inputs.len() == node.outputs
            && !moves_its_input(graph, &node)
            && !(self.has_custom_kernel)(&node)
        {
            return Ok(replaced_by(graph, node.inputs));
        }
        if let Some(chosen) = chosen_input(graph, &node)
            && self.options.folds
            && !(self.has_custom_kernel)(&node)
        {
            return Ok(replaced_by(graph, [chosen][..].into()));
        }
        if let Some(values) = self.evaluate(graph, &node) {
            // The constants inherit the order that the node had to keep.
            let mut after = node.after;
            after.extend(node.inputs.iter().filter_map(|&input| wait_for(graph, input)));
            let constant = |value| {
                let (after, constraint) = (after.clone(), node.constraint.clone());
                let constant = Node { after, constraint, ..Node::constant(&node.name, value) };
                Port::first(self.add(graph, cse, constant))
            };
            let outputs: Ports = values.into_iter().map(constant).collect();
            return Ok(replaced_by(graph, outputs));
        }
        let id = self.add(graph, cse, node);
        Ok(Moved { wait: wait_for(graph, Port::first(id)), outputs: Outputs::OfNode(id) })
    }

    fn add(&self, graph: &mut Graph, cse: &mut CseTable, node: Node) -> NodeId {
        let is_stateless = self.ops.get(&node.op).is_some_and(|op| !op.stateful && !op.has_effects);
        if self.options.merges && is_stateless { cse.add(graph, node) } else { graph.add(node) }
    }

    /// Rewrites a read of a variable that nothing writes to use a constant.
    fn freeze(&mut self, graph: &mut Graph, cse: &mut CseTable, node: &mut Node) -> Result<()> {
        let Some((mut on_value, axis)) = node.on_value() else { return Ok(()) };
        let ResourceUse::Reads { input, .. } = node.traits.resource_use else { return Ok(()) };
        let handle = node.inputs.get(usize::from(input));
        let handle = handle.map(|&handle| &graph.nodes[graph.source(handle).node]);
        let Some((handle, name)) = handle.zip(handle.and_then(Node::variable)) else {
            return Ok(());
        };
        if !self.values.contains_key(&name) {
            let value = (self.frozen)(&name)?;
            let len = value.as_ref().map_or(0, Tensor::len);
            if value.as_ref().is_some_and(|value| matches!(value.dtype(), DType::I8 | DType::U8)) {
                self.work_left += PASSES_OVER_BYTES * len;
                self.most_made = self.most_made.max(2 * len);
            }
            self.work_left += PASSES * len;
            self.values.insert(name.clone(), value);
        }
        let Some(value) = self.values[&name].clone().filter(|value| {
            node.attrs.get("dtype").ok().is_none_or(|dtype| value.dtype() == dtype)
        }) else {
            return Ok(());
        };
        // The node still runs where the variable is.
        on_value.constraint.device =
            handle.constraint.device.clone().or(node.constraint.device.take());
        let mut constant =
            |name, value| Port::first(self.add(graph, cse, Node::constant(name, value)));
        on_value.inputs[usize::from(input)] = constant(&name, value);
        on_value.inputs.extend(axis.map(|axis| constant(&node.name, axis)));
        self.ops.resolve(&mut on_value);
        if on_value.traits.forwards_inputs {
            // Nothing writes the variable, so the read has no order to keep.
            (on_value.attrs, on_value.after) = Default::default();
        }
        *node = on_value;
        Ok(())
    }

    /// Computes a node whose inputs are constants. A node that fails is left to fail when it runs,
    /// if it ever does.
    fn evaluate(&mut self, graph: &Graph, node: &Node) -> Option<Vec<Tensor>> {
        let is_computed = !node.inputs.is_empty() || node.traits.holds_constant;
        self.ops.get(&node.op).filter(|op| !op.stateful && is_computed)?;
        let inputs =
            node.inputs.iter().map(|&input| graph.constant(input)).collect::<Option<Vec<_>>>()?;
        // A string can be of any size, which the count of work does not see.
        if inputs.iter().any(|input| input.dtype() == DType::String) {
            return None;
        }
        if !self.options.folds || node.is_narrow_weights() || (self.has_custom_kernel)(node) {
            return None;
        }
        let distinct: HashSet<_> =
            node.inputs.iter().copied().zip(inputs.iter().map(|input| input.len())).collect();
        let given: usize = distinct.into_iter().map(|(_, len)| len).sum();
        let allowance = WORK_PER_NODE + PASSES * (given + self.most_made - WORK_PER_NODE);
        let arena = || Arena::for_weights(self.budget.clone());
        let mut evaluator = Evaluator::new(self.ops, self.simd, self.pool, arena())
            .with_allowance(allowance.min(self.work_left));
        let mut outputs = evaluator.evaluate(node, inputs.into_iter().cloned().collect()).ok()?;
        for output in outputs.iter_mut().filter(|output| output.pins_larger_buffer()) {
            *output = arena().copy(output).ok()?;
        }
        self.work_left -= evaluator.spent();
        let made: usize = outputs.iter().map(Tensor::len).sum();
        // A tensor list is no constant that another backend could take.
        let is_plain = outputs.iter().all(|output| output.dtype() != DType::Variant);
        (is_plain && made <= given.max(self.most_made)).then_some(outputs)
    }

    /// Moves constants and variable handles into the bodies, where they can be folded and packed.
    fn rewrite_flow(&mut self, graph: &mut Graph, mut node: Node, flow: Flow) -> Result<Moved> {
        let first = flow.first_argument();
        let sunk: Vec<Option<Port>> = (node.inputs.iter().skip(first).enumerate())
            .map(|(index, &input)| {
                let source = graph.source(input);
                let movable = is_fixed(&graph.nodes[source.node]) && node.callee().is_none();
                (movable && (flow != Flow::While || node.bodies[1].passes_through(index)))
                    .then_some(source)
            })
            .collect();
        for (input, _) in node.inputs[first..].iter().zip(&sunk).filter(|(_, sunk)| sunk.is_some())
        {
            node.after.extend(wait_for(graph, *input));
        }
        let arguments = without_sunk(&node.inputs[first..], &sunk);
        node.inputs.truncate(first);
        node.inputs.extend(arguments);
        let types = if flow == Flow::While { "T" } else { "Tin" };
        if let Some(Attr::List(all)) = node.attrs.remove(types) {
            node.attrs.set(types, Attr::List(without_sunk(&all, &sunk)));
        }

        for (index, mut body) in std::mem::take(&mut node.bodies).into_iter().enumerate() {
            for (&parameter, source) in body.parameters.iter().zip(&sunk) {
                if let Some(source) = source {
                    body.nodes[parameter] =
                        Node { after: Vec::new(), ..graph.nodes[source.node].clone() };
                }
            }
            body.parameters = without_sunk(&body.parameters, &sunk);
            if (flow, index) == (Flow::While, 1) {
                body.results = without_sunk(&body.results, &sunk);
                node.outputs = body.results.len();
                node.attrs.remove("output_shapes");
            }
            node.bodies.push(self.fold(body)?);
        }
        node.has_effects = node.bodies.iter().any(Graph::has_effects);

        let id = graph.add(node);
        let mut kept = (0..).map(|index| Port { node: id, index });
        let outputs = match flow {
            Flow::While => Outputs::Replaced(
                sunk.iter().filter_map(|source| source.or_else(|| kept.next())).collect(),
            ),
            Flow::If | Flow::Case | Flow::Call => Outputs::OfNode(id),
        };
        Ok(Moved { wait: Some(id), outputs })
    }
}

/// The input that a selection passes on as it is, if its other two are constant scalars.
fn chosen_input(graph: &Graph, node: &Node) -> Option<Port> {
    let ("SelectV2", &[condition, then, otherwise], []) =
        (&*node.op, &node.inputs[..], &node.after[..])
    else {
        return None;
    };
    let scalar =
        |port| graph.constant(port).filter(|it| it.rank() == 0 && wait_for(graph, port).is_none());
    let holds = scalar(condition)?.as_slice::<bool>().ok()?[0];
    let (chosen, other) = if holds { (then, otherwise) } else { (otherwise, then) };
    scalar(other).map(|_| chosen)
}

fn is_fixed(node: &Node) -> bool {
    node.inputs.is_empty() && (node.op == "Const" || node.is_handle())
}

/// Whether the node's value is there before anything runs.
fn is_source(node: &Node) -> bool {
    is_fixed(node) || node.op == Node::PARAMETER
}

/// Whether a node that only forwards a value is there to bring it to another device.
fn moves_its_input(graph: &Graph, node: &Node) -> bool {
    let [input] = node.inputs[..] else { return false };
    let (source, constraint) = (&graph.nodes[input.node], &node.constraint);
    !is_fixed(source)
        && (!constraint.groups.is_empty()
            || (constraint.device.is_some() && constraint.device != source.constraint.device))
}

/// What has to have run for this value to be ready.
fn wait_for(graph: &Graph, port: Port) -> Option<NodeId> {
    let node = &graph.nodes[port.node];
    (!is_source(node) || !node.after.is_empty()).then_some(port.node)
}

fn replaced_by(graph: &mut Graph, outputs: Ports) -> Moved {
    let after: Vec<_> = outputs.iter().filter_map(|&port| wait_for(graph, port)).collect();
    let wait = if after.len() > 1 {
        Some(graph.add(Node::join("", after)))
    } else {
        after.first().copied()
    };
    Moved { wait, outputs: Outputs::Replaced(outputs) }
}

fn without_sunk<T: Clone>(items: &[T], sunk: &[Option<Port>]) -> Vec<T> {
    items
        .iter()
        .zip(sunk)
        .filter(|(_, sunk)| sunk.is_none())
        .map(|(item, _)| item.clone())
        .collect()
}
