//! The graph that the compile pipeline works on: TensorFlow ops in an order that can be run.

mod attr;
mod coded;
mod constraint;
mod decode;
mod encode;
mod flow;
mod library;
mod pipeline;
mod prune;
mod row_rule;
mod signature;
mod tensor_proto;
mod traits;

use std::collections::HashMap;
use std::sync::Arc;

pub use attr::{Attr, Attrs, FromAttr, FunctionRef};
pub use coded::{CodedType, decode_carrier};
pub use constraint::{Group, PlacementConstraint};
pub use decode::{decode_dtype, decode_shape, decode_tensor, decode_weights, dtype_name};
pub use encode::{encode_dtype, encode_shape, encode_tensor};
pub use flow::{Flow, is_true};
pub use library::{Library, split_tensor_name};
pub use pipeline::{PipelineOp, Stage};
pub use row_rule::{ListRule, RaggedRule, RowRule, TextRule};
pub use signature::{Signature, limit_outputs};
use smallvec::SmallVec;
pub use tensor_proto::decode_exactly;
#[cfg(any(feature = "remote", feature = "server"))]
pub use tensor_proto::decoded_bytes;
#[cfg(feature = "server")]
pub use tensor_proto::encode_as_values;
pub use traits::{BufferUse, Monotonic, OpTraits, OutputShape, ResourceUse, SizeInputs};

use crate::tensor::{DType, Tensor};

/// A node's position in [`Graph::nodes`].
pub type NodeId = usize;

/// One output of a node.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub struct Port {
    /// The node's position in its graph.
    pub node: usize,
    /// The index of the output among the node's outputs.
    pub index: usize,
}

impl Port {
    pub(crate) fn first(node: NodeId) -> Self {
        Self { node, index: 0 }
    }
}

pub type Ports = SmallVec<[Port; 2]>;

#[derive(Clone, Debug)]
pub struct Node {
    pub name: String,
    /// The library function that the node came from, if any.
    pub function: Option<Arc<str>>,
    pub op: String,
    /// A backend sets this once the node runs another kernel than its op's, as in `MatMul+Relu`.
    pub label: Option<String>,
    pub traits: OpTraits,
    pub inputs: Ports,
    /// Nodes that must have run before this one.
    pub after: Vec<NodeId>,
    pub outputs: usize,
    pub attrs: Attrs,
    /// Whether the node must run even if nothing reads its outputs.
    pub has_effects: bool,
    /// The graphs of a [`Flow`] node.
    pub bodies: Vec<Graph>,
    pub constraint: PlacementConstraint,
    /// No built-in kernel takes the node, so it needs a user's kernel or backend.
    pub lacks_kernel: bool,
    /// The node is part of a JAX export's module, which TensorFlow leaves to XLA's optimizer.
    pub is_from_xla: bool,
}

impl Node {
    /// The op of a graph's parameters.
    pub const PARAMETER: &str = "_Arg";
    /// The op that runs an enclosing call again: the one with the same [`callee`](Self::callee).
    pub const RECURSE: &str = "_Recurse";
    /// The name that TensorFlow gives to every anonymous resource.
    pub const ANONYMOUS: &str = "cd2c89b7-88b7-44c8-ad83-06c2a9158347";
    /// The attribute that holds the only files that a node may read. No file can set it.
    pub const ASSETS: &str = "_assets";
    /// The attribute of a node that must give XLA's result, since its function has `jit_compile`.
    pub const UNDER_XLA: &str = "_under_xla";
    /// The attribute that says why import could not rewrite a node into ops that run. No file can
    /// set it.
    pub const REFUSAL: &str = "_refusal";
    /// The attribute of the `Cast` and the `Mul` that widen a product's constant weights. They are not
    /// folded, and the product may round its other operand to the weights' dtype. No file can set it.
    pub const NARROW_WEIGHTS: &str = "_narrow_weights";
    /// The attribute of a product whose `f32` operands a plugin may round, to `bf16` or to `tf32`.
    pub const PRECISION: &str = "_precision";
    /// The attribute of a `Cast` from `f32` to `f32`, with the dtype that it rounds to on the way.
    pub const THROUGH: &str = "_through";
    /// The attributes that a dense table's two inputs become.
    pub const RESERVED_KEYS: [&'static str; 2] = ["_empty_key", "_deleted_key"];

    /// About how many bytes the node takes while it is compiled, in all the forms that it then has.
    pub fn loading_footprint(&self) -> u64 {
        const COPIES: usize = 5;
        let edges = size_of::<Port>() * (self.inputs.len() + self.after.len());
        (COPIES * (size_of::<Self>() + self.name.len() + edges + self.attrs.footprint())) as u64
    }

    /// A node with one output, no attributes, and the default traits until they are resolved.
    pub fn new(name: impl Into<String>, op: &str, inputs: &[Port]) -> Self {
        Self {
            name: name.into(),
            function: None,
            op: op.to_owned(),
            label: None,
            traits: OpTraits::default(),
            inputs: inputs.into(),
            after: Vec::new(),
            outputs: 1,
            attrs: Attrs::default(),
            has_effects: false,
            bodies: Vec::new(),
            constraint: PlacementConstraint::default(),
            lacks_kernel: false,
            is_from_xla: false,
        }
    }

    pub fn constant(name: impl Into<String>, value: Tensor) -> Self {
        let mut node = Self::new(name, "Const", &[]);
        node.attrs.set("value", Attr::Tensor(value));
        node
    }

    pub fn cast(name: impl Into<String>, input: Port, from: DType, to: DType) -> Self {
        let mut node = Self::new(name, "Cast", &[input]);
        node.attrs.set("SrcT", Attr::Type(encode_dtype(from)));
        node.attrs.set("DstT", Attr::Type(encode_dtype(to)));
        node
    }

    /// A `NoOp` that follows all of `after`.
    pub fn join(name: impl Into<String>, after: Vec<NodeId>) -> Self {
        let traits = OpTraits { forwards_inputs: true, ..OpTraits::default() };
        Self { after, outputs: 0, traits, ..Self::new(name, "NoOp", &[]) }
    }

    /// A `VarHandleOp` for the variable of that name.
    pub fn handle(name: &str) -> Self {
        let mut node = Self::new(name, "VarHandleOp", &[]);
        node.traits.resource_use = ResourceUse::DeclaresVariable;
        node.attrs.set("shared_name", Attr::Bytes(name.into()));
        node
    }

    /// Notes that the node runs another kernel than its op's, of which no trait is known.
    pub fn set_label(&mut self, label: String) {
        (self.label, self.traits) = (Some(label), OpTraits::default());
    }

    /// What the node runs, for messages, traces and plans.
    pub fn label(&self) -> &str {
        self.label.as_ref().unwrap_or(&self.op)
    }

    /// Whether the node runs the built-in kernel of that op.
    pub fn runs(&self, op: &str) -> bool {
        self.label.is_none() && self.op == op
    }

    /// The nodes that this node reads, then the nodes that it waits for.
    pub fn sources(&self) -> impl Iterator<Item = &NodeId> {
        self.inputs.iter().map(|port| &port.node).chain(&self.after)
    }

    pub fn sources_mut(&mut self) -> impl Iterator<Item = &mut NodeId> {
        self.inputs.iter_mut().map(|port| &mut port.node).chain(&mut self.after)
    }

    /// Whether the node only holds, names or orders values. Every backend takes such nodes.
    pub fn is_plumbing(&self) -> bool {
        matches!(self.op.as_str(), "Const" | "Identity" | "NoOp" | Self::PARAMETER)
    }

    /// The number that ties a recursive call to the [`RECURSE`](Self::RECURSE) nodes inside it.
    pub fn callee(&self) -> Option<usize> {
        self.attrs.raw("_callee").and_then(|number| usize::from_attr(number).ok())
    }

    /// The container of a handle. The default one has the empty name.
    pub fn container(&self) -> &str {
        self.text("container").unwrap_or_default()
    }

    /// The value of a `Const`.
    pub fn value(&self) -> Option<&Tensor> {
        match self.attrs.raw("value") {
            Some(Attr::Tensor(value)) if self.op == "Const" => Some(value),
            _ => None,
        }
    }

    pub fn is_narrow_weights(&self) -> bool {
        self.attrs.raw(Self::NARROW_WEIGHTS).is_some()
    }

    pub fn is_table(&self) -> bool {
        self.traits.resource_use == ResourceUse::DeclaresTable
    }

    /// Whether the node gives the handle of a variable. A table counts as a variable.
    pub fn is_handle(&self) -> bool {
        self.traits.is_handle()
    }

    /// The name that identifies a handle's variable within its model.
    pub fn variable(&self) -> Option<String> {
        self.is_handle().then(|| {
            let parts = [
                self.is_table().then_some("table"),
                self.text("container"),
                self.shared_name().or(Some(&self.name)),
            ];
            Vec::from_iter(parts.into_iter().flatten()).join(":")
        })
    }

    /// The name of the node's resource. An anonymous resource has none, and belongs to its node
    /// alone.
    pub fn shared_name(&self) -> Option<&str> {
        self.text("shared_name").filter(|name| *name != Self::ANONYMOUS)
    }

    /// Whether other nodes and later calls can find the node's resource by name.
    pub fn is_shared(&self) -> bool {
        self.shared_name().is_some() || self.attrs.get("use_node_name_sharing").unwrap_or(false)
    }

    fn text(&self, attr: &str) -> Option<&str> {
        self.attrs.get::<&str>(attr).ok().filter(|text| !text.is_empty())
    }

    /// Names the node for an error message.
    pub fn describe(&self) -> String {
        match &self.function {
            Some(function) => {
                format!("node {:?} ({}) in function {function:?}", self.name, self.label())
            }
            None => format!("node {:?} ({})", self.name, self.label()),
        }
    }
}

/// Nodes come after everything that they depend on, and running them in order is always right.
#[derive(Clone, Debug, Default)]
pub struct Graph {
    pub nodes: Vec<Node>,
    pub parameters: Vec<NodeId>,
    pub results: Vec<Port>,
    /// Nodes that must run although no result needs them.
    pub targets: Vec<NodeId>,
}

impl Graph {
    pub fn add(&mut self, node: Node) -> NodeId {
        self.nodes.push(node);
        self.nodes.len() - 1
    }

    pub fn add_parameter(&mut self, name: &str) -> Port {
        let node = self.add(Node::new(name, Node::PARAMETER, &[]));
        self.parameters.push(node);
        Port::first(node)
    }

    /// Where a value really comes from, looking through `Identity`.
    pub fn source(&self, mut port: Port) -> Port {
        while let Node { op, inputs, .. } = &self.nodes[port.node]
            && let ("Identity", &[input]) = (op.as_str(), &inputs[..])
        {
            port = input;
        }
        port
    }

    pub fn constant(&self, port: Port) -> Option<&Tensor> {
        self.nodes[port.node].value()
    }

    /// The last node to read each value. The last reader of a result is `NodeId::MAX`.
    pub fn last_readers(&self) -> HashMap<Port, NodeId> {
        let inputs = self.nodes.iter().enumerate();
        let inputs = inputs.flat_map(|(id, node)| node.inputs.iter().map(move |&port| (port, id)));
        inputs.chain(self.results.iter().map(|&port| (port, NodeId::MAX))).collect()
    }

    /// Whether this loop body returns its `index`th parameter unchanged.
    pub fn passes_through(&self, index: usize) -> bool {
        self.source(self.results[index]).node == self.parameters[index]
    }

    pub fn has_effects(&self) -> bool {
        !self.targets.is_empty() || self.nodes.iter().any(|node| node.has_effects)
    }

    /// Whether two graphs differ only in names.
    pub fn computes_same(&self, other: &Self) -> bool {
        // Equal values are not enough: zero has a sign.
        fn bits(node: &Node) -> Option<&[u8]> {
            node.value()?.raw().ok()
        }
        let same = |(a, b): (&Node, &Node)| {
            bits(a) == bits(b)
                && a.constraint == b.constraint
                && (&a.op, &a.inputs, &a.after, &a.attrs, a.variable(), a.bodies.len())
                    == (&b.op, &b.inputs, &b.after, &b.attrs, b.variable(), b.bodies.len())
                && a.bodies.iter().zip(&b.bodies).all(|(a, b)| a.computes_same(b))
        };
        (&self.parameters, &self.results, &self.targets)
            == (&other.parameters, &other.results, &other.targets)
            && self.nodes.len() == other.nodes.len()
            && self.nodes.iter().zip(&other.nodes).all(same)
    }

    /// Visits every node, those in loop bodies and branches included.
    pub fn visit(&self, visitor: &mut impl FnMut(&Graph, &Node)) {
        for node in &self.nodes {
            visitor(self, node);
            node.bodies.iter().for_each(|body| body.visit(visitor));
        }
    }

    pub fn visit_mut(&mut self, visitor: &mut impl FnMut(&mut Node)) {
        for node in &mut self.nodes {
            visitor(node);
            node.bodies.iter_mut().for_each(|body| body.visit_mut(visitor));
        }
    }

    /// Whether any node passes the test, in loop bodies and branches too.
    pub fn any(&self, test: &impl Fn(&Node) -> bool) -> bool {
        self.nodes.iter().any(|node| test(node) || node.bodies.iter().any(|body| body.any(test)))
    }
}
