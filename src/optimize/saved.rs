//! Where a model's checkpoint keeps each variable and table.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::sync::Arc;

use crate::error::{Result, bail, ensure, error};
use crate::graph::{Graph, Node, NodeId, Port};
use crate::kernels::{Evaluator, Registry, Table};
use crate::saved_model::{Bundle, Part};
use crate::tensor::{Memory, PartialShape, Tensor};

const RESTORE: &str = "RestoreV2";

/// Where a variable's value comes from.
pub struct Saved {
    /// The node that declares the dtype and shape.
    pub handle: Node,
    /// Where a new value is stored: one part for a variable, or the keys and the values for a table.
    /// There are none if the restore op does more than reshape what it reads.
    parts: Option<Vec<Part>>,
    /// The restore op and its values for the parts, if it does not take them as they are.
    computed: Option<(Arc<Graph>, Vec<Port>)>,
}

impl Saved {
    /// A variable that is the whole of one tensor.
    pub fn whole(handle: Node, key: Vec<u8>) -> Self {
        Self { handle, parts: Some(vec![Part { key, slice: String::new() }]), computed: None }
    }

    /// The key of the first part.
    pub fn key(&self) -> Option<&[u8]> {
        Some(&self.parts.as_ref()?.first()?.key)
    }

    fn name(&self) -> String {
        self.handle.variable().unwrap_or_default()
    }

    /// Names an op that computes the value, and that cannot run as the model loads.
    pub fn obstacle(&self, ops: &Registry) -> Option<String> {
        let (graph, ports) = self.computed.as_ref()?;
        let can_run = |node: &Node| {
            let is_pure = ops.get(&node.op).is_some_and(|op| !op.stateful) && !node.lacks_kernel;
            is_pure || node.op == RESTORE
        };
        let mut nodes = needed(graph, ports).into_iter().map(|id| &graph.nodes[id]);
        let op = &nodes.find(|node| !can_run(node))?.op;
        Some(format!("{op} (as the restore op computes variable {:?})", self.name()))
    }

    pub fn read(&self, bundle: &Bundle, budget: &Memory, evaluator: Evaluator) -> Result<Tensor> {
        let read = |part: &Part| bundle.read(&part.key, &part.slice, budget);
        let mut values: Vec<Tensor> = match &self.computed {
            Some((graph, ports)) => compute(graph, ports, &read, evaluator)
                .map_err(|error| error.within(format_args!("variable {:?}", self.name())))?,
            None => self.parts.iter().flatten().map(read).collect::<Result<_>>()?,
        };
        if let [keys, values] = &values[..] {
            let mut table = Table::of(&self.handle)?;
            table
                .import(keys, values, &|bytes| budget.reserve(bytes as u64))
                .map_err(|error| error.within(self.name()))?;
            table.is_filled = true;
            return Ok(table.into_tensor());
        }
        let (value, attrs) = (values.remove(0), &self.handle.attrs);
        let fits = attrs.get("dtype").is_ok_and(|dtype| value.dtype() == dtype)
            && attrs
                .optional::<&PartialShape>("shape")?
                .is_none_or(|shape| shape.accepts(value.shape()));
        ensure!(
            fits,
            "the checkpoint has {} for variable {:?}; do the graph and variables come from one export?",
            value.summary(),
            self.name()
        );
        Ok(value)
    }

    /// The opposite of [`Self::read`]: returns what to store of a value, part by part.
    pub fn stored(&self, value: Tensor) -> Result<Vec<(&Part, Tensor)>> {
        let Some(parts) = &self.parts else {
            bail!(
                Unimplemented,
                "variable {:?} cannot be saved, since the model computes it from its checkpoint",
                self.name()
            )
        };
        let tensors = match value.opaque::<Table>() {
            Some(table) => table.export_as_saved(|_| Ok(()))?.into(),
            None => vec![value],
        };
        Ok(parts.iter().zip(tensors).collect())
    }
}

/// The nodes that the values need, in order. The checkpoint's file name is not among them.
fn needed(graph: &Graph, ports: &[Port]) -> BTreeSet<NodeId> {
    let (mut needed, mut unvisited) = (BTreeSet::new(), ports.to_vec());
    while let Some(Port { node: id, .. }) = unvisited.pop() {
        let node = &graph.nodes[id];
        if needed.insert(id) {
            unvisited.extend(node.inputs.iter().skip((node.op == RESTORE).into()));
        }
    }
    needed
}

/// Runs the part of the restore op that gives `ports`, and reads only the tensors that it uses.
fn compute(
    graph: &Graph,
    ports: &[Port],
    read: &dyn Fn(&Part) -> Result<Tensor>,
    mut evaluator: Evaluator,
) -> Result<Vec<Tensor>> {
    let mut values = HashMap::<Port, Tensor>::new();
    let value = |values: &HashMap<Port, Tensor>, port: &Port| {
        let node = &graph.nodes[port.node];
        let found = match node.op.as_str() {
            RESTORE => part_of(node, port.index, &|input| values.get(&input)).as_ref().map(read),
            _ => values.get(port).cloned().map(Ok),
        };
        found.ok_or_else(|| error!(InvalidArgument, "{} is malformed", node.describe()))?
    };
    for id in needed(graph, ports).into_iter().filter(|&id| graph.nodes[id].op != RESTORE) {
        let node = &graph.nodes[id];
        let inputs = node.inputs.iter().map(|port| value(&values, port)).collect::<Result<_>>()?;
        let outputs = evaluator.evaluate(node, inputs).map_err(|it| it.within(node.describe()))?;
        values.extend((0..).map(|index| Port { node: id, index }).zip(outputs));
    }
    ports.iter().map(|port| value(&values, port)).collect()
}

/// The part that an output of `RestoreV2` reads.
fn part_of<'a>(
    node: &Node,
    index: usize,
    value: &dyn Fn(Port) -> Option<&'a Tensor>,
) -> Option<Part> {
    let text = |input: usize| {
        value(*node.inputs.get(input)?)?.as_slice::<Vec<u8>>().ok()?.get(index).cloned()
    };
    let part = Part { key: text(1)?, slice: String::from_utf8(text(2)?).ok()? };
    (node.op == RESTORE).then_some(part)
}

/// Reads the folded restore function rather than running it. Each value then stays in the
/// checkpoint until a function needs it, and only that function's packed form stays in memory.
pub fn saved_variables(restore: Graph) -> BTreeMap<String, Saved> {
    let restore = Arc::new(restore);
    let part = |&port: &Port| {
        let Port { node, index } = restore.source(port);
        part_of(&restore.nodes[node], index, &|input| restore.constant(input))
    };
    let part_or_reshaped = |port: &Port| match &restore.nodes[restore.source(*port).node] {
        node if node.op == "Reshape" => part(node.inputs.first()?).filter(|it| it.slice.is_empty()),
        _ => part(port),
    };
    let assignment = |node: &Node| {
        let handle = restore.nodes[restore.source(*node.inputs.first()?).node].clone();
        let is_restored = match (node.op.as_str(), node.inputs.len()) {
            ("AssignVariableOp", 2) => !handle.is_table(),
            ("LookupTableImportV2", 3) => handle.is_table(),
            _ => false,
        };
        let (name, ports) = (handle.variable().filter(|_| is_restored)?, &node.inputs[1..]);
        let is_computed = ports.iter().any(|port| part(port).is_none());
        let computed = is_computed.then(|| (restore.clone(), ports.to_vec()));
        Some((
            name,
            Saved { handle, parts: ports.iter().map(part_or_reshaped).collect(), computed },
        ))
    };
    restore.nodes.iter().filter_map(assignment).collect()
}
