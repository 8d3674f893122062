//! Sets a graph up for a dry run: fused as the CPU backend would fuse it, with a task for each
//! node.

use std::collections::{BTreeMap, HashMap};

use crate::cpu::{CpuContext, Fused, bypass_identities, fuse, mark_custom, widen_halves};
use crate::error::{Result, bail};
use crate::graph::{Flow, Graph, Node, NodeId, Port};
use crate::kernels::{Context, DryRun, Kernel, Table, Variables, list_footprint};
use crate::plan::workload::{Frame, Role, Task, TaskId, Weight, Workload};
use crate::tensor::{Arena, Tensor};

/// A graph after fusion. Each list has an entry for every node.
pub struct Stage {
    pub graph: Graph,
    pub steps: Vec<Option<StagedNode>>,
    pub tasks: Vec<TaskId>,
    /// The task of each node that the graph had before any was added.
    original_tasks: Vec<TaskId>,
    pub reads: HashMap<Port, usize>,
}

pub struct StagedNode {
    /// A fused kernel's work is charged to the task of its matrix multiplication or convolution.
    pub task: TaskId,
    pub action: NodeAction,
}

pub enum NodeAction {
    Call {
        kernel: Result<Kernel>,
        /// The bytes of weights that are packed inside the kernel.
        packed: Option<usize>,
    },
    Flow(Flow, Vec<Stage>),
}

pub struct Stager<'a> {
    pub cpu: &'a CpuContext,
    pub fuses: bool,
    pub variables: &'a Variables<'a>,
    pub variable_bytes: BTreeMap<String, u64>,
    pub workload: Workload,
    pub weights: HashMap<WeightKey, usize>,
}

/// What makes two weights the same one.
#[derive(PartialEq, Eq, Hash)]
pub enum WeightKey {
    Address { address: usize, is_packed: bool },
    Task { task: TaskId, is_packed: bool },
    Variable(String),
}

/// The bytes that a value holds on to, in a list or a table too.
pub fn bytes_of(tensor: &Tensor) -> u64 {
    let inside = list_footprint(tensor).or(tensor.opaque().map(Table::footprint));
    inside.unwrap_or_else(|| tensor.footprint()) as u64
}

impl Stager<'_> {
    pub fn stage(&mut self, original: &Graph) -> (Stage, Frame) {
        let (original_tasks, mut bodies) = self.add_tasks(original);
        let (unfused, origins) = &self.widen(original);
        let tasks = Vec::from_iter(origins.iter().map(|&origin| original_tasks[origin]));
        let (mut graph, mut fused) = self.fuse(unfused);
        let mut steps = Vec::new();
        for (id, node) in graph.nodes.iter().enumerate() {
            let step = match (fused.remove(&id), Flow::of(&node.op)) {
                (Some(fused), _) => Some(self.absorb(unfused, &tasks, fused, node.label())),
                _ if node.is_plumbing() => None,
                (_, Some(flow)) => {
                    let action =
                        NodeAction::Flow(flow, bodies.remove(&origins[id]).unwrap_or_default());
                    Some(StagedNode { task: tasks[id], action })
                }
                (_, None) => {
                    let action = NodeAction::Call {
                        kernel: self.kernel(&unfused.nodes[id], tasks[id]),
                        packed: None,
                    };
                    Some(StagedNode { task: tasks[id], action })
                }
            };
            if let Some(StagedNode { task, .. }) = step {
                for input in &node.inputs {
                    self.hold(unfused, &tasks, input.node, task, None);
                }
                if let Some(name) = node.variable() {
                    let bytes = self.variable_bytes.get(&name).copied().unwrap_or(0);
                    self.add_weight(WeightKey::Variable(name), bytes, task);
                }
            }
            steps.push(step);
        }
        let mut reads = HashMap::new();
        for &port in graph.nodes.iter().flat_map(|node| &node.inputs).chain(&graph.results) {
            *reads.entry(port).or_default() += 1;
        }
        graph.nodes.iter_mut().for_each(|node| node.bodies.clear());
        let is_scheduled = |&task: &TaskId| self.workload.tasks[task].is_scheduled();
        let frame = Frame {
            tasks: original_tasks.iter().copied().filter(is_scheduled).collect(),
            results: values(original, &original_tasks, &original.results).collect(),
            runs: 0.0,
        };
        (Stage { graph, steps, tasks, original_tasks, reads }, frame)
    }

    fn add_tasks(&mut self, graph: &Graph) -> (Vec<TaskId>, HashMap<NodeId, Vec<Stage>>) {
        let (mut tasks, mut stages) = (Vec::<TaskId>::new(), HashMap::new());
        for (position, node) in graph.nodes.iter().enumerate() {
            let id = self.workload.tasks.len();
            let role = match node.op.as_str() {
                Node::PARAMETER => Role::Parameter,
                "Const" => Role::Constant,
                _ if node.is_plumbing() => Role::Plumbing,
                _ => Role::Step,
            };
            let waits = node.after.iter().map(|&source| tasks[source]);
            self.workload.tasks.push(Task {
                name: node.name.clone(),
                op: node.op.clone(),
                role,
                inputs: values(graph, &tasks, &node.inputs).collect(),
                after: waits.filter(|&task| self.workload.tasks[task].is_scheduled()).collect(),
                borrows: values(graph, &tasks, &node.inputs).next().filter(|_| node.is_plumbing()),
                ..Task::default()
            });
            tasks.push(id);
            let (inner, frames): (Vec<_>, _) =
                node.bodies.iter().map(|body| self.stage(body)).unzip();
            if Flow::of(&node.op) == Some(Flow::While) {
                self.workload.tasks[id].carried = carried(&node.bodies, &inner);
            }
            self.workload.tasks[id].inside = id + 1..self.workload.tasks.len();
            self.workload.tasks[id].bodies = frames;
            stages.extend((!inner.is_empty()).then_some((position, inner)));
        }
        (tasks, stages)
    }

    /// Returns the graph as the backend would fuse it, and the original of each node.
    fn widen(&self, original: &Graph) -> (Graph, Vec<NodeId>) {
        let (mut graph, is_builtin) =
            (original.clone(), |node: &Node| !self.cpu.custom.has_any(node));
        match self.fuses.then(|| widen_halves(&mut graph, &is_builtin)) {
            Some(Ok(origins)) => (graph, origins),
            _ => (original.clone(), Vec::from_iter(0..original.nodes.len())),
        }
    }

    /// Fuses the graph without packing its weights. A graph that cannot be fused cannot be compiled
    /// either, and its kernels will say why.
    fn fuse(&self, original: &Graph) -> (Graph, HashMap<NodeId, Fused>) {
        let CpuContext { ops, simd, pool, custom, .. } = self.cpu;
        let mut graph = original.clone();
        for node in graph.nodes.iter_mut().filter(|node| custom.has_any(node)) {
            mark_custom(node);
        }
        bypass_identities(&mut graph);
        let (mut fused, arena, dry) = (graph.clone(), &mut Arena::default(), DryRun::new(true));
        let cx = Context::new(*simd, pool, arena).with_dry_run(&dry);
        match self.fuses.then(|| fuse(&cx, ops, &mut fused, &mut Ok)) {
            Some(Ok(kernels)) => (fused, kernels),
            _ => (graph, HashMap::new()),
        }
    }

    fn absorb(&mut self, original: &Graph, tasks: &[TaskId], fused: Fused, op: &str) -> StagedNode {
        let Fused { kernel, product, absorbed, weights, .. } = fused;
        let (task, mut latest) = (tasks[product], tasks[product]);
        self.workload.tasks[task].op = op.to_owned();
        for member in absorbed.into_iter().map(|node| tasks[node]).filter(|&it| it != task) {
            let own = &mut self.workload.tasks[member];
            // Only a sum has two inputs to choose from, and it follows the chain directly.
            let along = own.inputs.iter().find(|input| input.node == latest).or(own.inputs.first());
            (own.role, own.borrows, latest) = (Role::Absorbed(task), along.copied(), member);
        }
        if let Some((constant, bytes)) = weights {
            self.hold(original, tasks, constant, task, Some(bytes as u64));
        }
        let packed = weights.map(|(_, bytes)| bytes);
        StagedNode { task, action: NodeAction::Call { kernel: Ok(kernel), packed } }
    }

    fn kernel(&mut self, node: &Node, task: TaskId) -> Result<Kernel> {
        if node.op == Node::RECURSE {
            bail!(Unimplemented, "the depth of a recursion is not known");
        }
        if self.cpu.custom.has_any(node) || node.lacks_kernel {
            self.workload.tasks[task].gap = Some("it has a kernel of your own".to_owned());
        }
        self.cpu.ops.build(node, self.variables)
    }

    /// Notes that a task reads a node, if the node is a constant.
    fn hold(
        &mut self,
        graph: &Graph,
        tasks: &[TaskId],
        id: NodeId,
        by: TaskId,
        packed: Option<u64>,
    ) {
        let Some(value) = graph.nodes[id].value() else { return };
        // A constant that loops share is a node in each of them.
        let identity = match value.raw() {
            Ok(bytes) if bytes.len() > 1024 => {
                WeightKey::Address { address: bytes.as_ptr().addr(), is_packed: packed.is_some() }
            }
            _ => WeightKey::Task { task: tasks[id], is_packed: packed.is_some() },
        };
        self.add_weight(identity, packed.unwrap_or_else(|| bytes_of(value)), by);
    }

    fn add_weight(&mut self, identity: WeightKey, bytes: u64, reader: TaskId) {
        let (weights, is_variable) =
            (&mut self.workload.weights, matches!(identity, WeightKey::Variable(_)));
        let index = *self.weights.entry(identity).or_insert_with(|| {
            weights.push(Weight { is_variable, ..Weight::default() });
            weights.len() - 1
        });
        weights[index].bytes = weights[index].bytes.max(bytes);
        weights[index].readers.push(reader);
    }
}

/// The ports that are not constants, as outputs of tasks.
fn values(graph: &Graph, tasks: &[TaskId], ports: &[Port]) -> impl Iterator<Item = Port> {
    let computed = ports.iter().filter(|&&port| graph.constant(port).is_none());
    computed.map(|port| Port { node: tasks[port.node], ..*port })
}

fn carried(bodies: &[Graph], stages: &[Stage]) -> Vec<(Port, TaskId)> {
    let (loop_body, mut edges) = (&bodies[1], Vec::new());
    for (body, stage) in bodies.iter().zip(stages) {
        let variables: HashMap<_, _> = body.parameters.iter().zip(0..).collect();
        for (node, &reader) in body.nodes.iter().zip(&stage.original_tasks) {
            let read = node.inputs.iter().filter_map(|input| variables.get(&input.node));
            for &index in read.filter(|&&index| !loop_body.passes_through(index)) {
                let made =
                    values(loop_body, &stages[1].original_tasks, &loop_body.results[index..=index]);
                edges.extend(made.map(|port| (port, reader)));
            }
        }
    }
    edges
}
