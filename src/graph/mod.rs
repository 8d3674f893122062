//! The graph that the compile pipeline works on: TensorFlow ops in an order that can be run.

mod attr;
mod decode;
mod library;
mod prune;

use std::sync::Arc;

pub use attr::{Attr, Attrs, FromAttr, FunctionRef};
pub use decode::{decode_dtype, decode_shape, decode_tensor, dtype_name};
pub use library::{Library, split_tensor_name};
use smallvec::SmallVec;

use crate::tensor::Tensor;

/// The name that TensorFlow gives to every anonymous resource.
const ANONYMOUS: &str = "cd2c89b7-88b7-44c8-ad83-06c2a9158347";

/// A node's position in [`Graph::nodes`].
pub type NodeId = usize;

/// One output of a node.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub struct Port {
    /// The node's position in its graph.
    pub node: usize,
    /// Which of its outputs.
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
    pub inputs: Ports,
    /// Nodes that must have run before this one.
    pub after: Vec<NodeId>,
    pub outputs: usize,
    pub attrs: Attrs,
    /// Whether running it matters even if no one reads its outputs.
    pub has_effects: bool,
    /// The graphs of a [`Flow`] node.
    pub bodies: Vec<Graph>,
}

/// The functional control-flow ops, stateless or not.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Flow {
    /// Bodies: the condition, then the loop body. Both take the node's inputs.
    While,
    /// Bodies: then, else. Input 0 is the condition, and the bodies take the rest.
    If,
    /// Bodies: the branches. Input 0 is the index, and the bodies take the rest.
    Case,
}

impl Flow {
    pub fn of(op: &str) -> Option<Self> {
        match op.strip_prefix("Stateless").unwrap_or(op) {
            "While" => Some(Self::While),
            "If" => Some(Self::If),
            "Case" => Some(Self::Case),
            _ => None,
        }
    }

    /// The first of the node's inputs that its bodies take.
    pub fn first_argument(self) -> usize {
        usize::from(self != Self::While)
    }
}

impl Node {
    /// The op of a graph's parameters.
    pub const PARAMETER: &str = "_Arg";

    /// A node with one output and no attributes.
    pub fn new(name: impl Into<String>, op: &str, inputs: &[Port]) -> Self {
        Self {
            name: name.into(),
            function: None,
            op: op.to_owned(),
            inputs: inputs.into(),
            after: Vec::new(),
            outputs: 1,
            attrs: Attrs::default(),
            has_effects: false,
            bodies: Vec::new(),
        }
    }

    pub fn constant(name: impl Into<String>, value: Tensor) -> Self {
        let mut node = Self::new(name, "Const", &[]);
        node.attrs.set("value", Attr::Tensor(value));
        node
    }

    /// A `NoOp` that follows all of `after`.
    pub fn join(name: impl Into<String>, after: Vec<NodeId>) -> Self {
        Self { after, outputs: 0, ..Self::new(name, "NoOp", &[]) }
    }

    /// The value of a `Const`.
    pub fn value(&self) -> Option<&Tensor> {
        match self.attrs.raw("value") {
            Some(Attr::Tensor(value)) if self.op == "Const" => Some(value),
            _ => None,
        }
    }

    /// The name that identifies the variable of a `VarHandleOp` within its model.
    pub fn variable(&self) -> Option<String> {
        if self.op != "VarHandleOp" {
            return None;
        }
        let name = self.shared_name().unwrap_or(&self.name);
        Some(
            self.text("container")
                .map_or_else(|| name.to_owned(), |container| format!("{container}:{name}")),
        )
    }

    /// `None` for an anonymous resource, which is one of its own whatever other nodes there are.
    pub fn shared_name(&self) -> Option<&str> {
        self.text("shared_name").filter(|name| *name != ANONYMOUS)
    }

    fn text(&self, attr: &str) -> Option<&str> {
        self.attrs.get::<&str>(attr).ok().filter(|text| !text.is_empty())
    }

    /// Names the node for an error message.
    pub fn describe(&self) -> String {
        match &self.function {
            Some(function) => {
                format!("node {:?} ({}) in function {function:?}", self.name, self.op)
            }
            None => format!("node {:?} ({})", self.name, self.op),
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
}
