//! The graph that a backend is given, as outsiders may see it.

use std::fmt;

use uuid::Uuid;

use crate::error::Result;
use crate::graph::{self, FunctionRef, Graph, Port};
use crate::tensor::{DType, PartialShape, Tensor};

/// TensorFlow ops for one device, with weights as `Const` nodes.
///
/// It holds the nodes that the device's factory [supports](super::DeviceFactory::supports), and
/// `_Arg`, `Const`, `Identity` and `NoOp`. A function that spans devices is cut wherever it waits
/// for another, so a partition never sends or receives: it takes arguments and gives results.
///
/// Each node comes after all that it depends on, so running them in order is always right.
#[derive(Clone)]
pub struct Partition {
    pub(crate) graph: Graph,
    /// Partitions of one model share its variables.
    pub(crate) model: Uuid,
    pub(crate) fuses: bool,
    /// Its nodes have users' kernels, which the host runs in the device's name.
    pub(crate) on_host: bool,
}

impl Partition {
    /// The nodes. A [`Port`] refers to one by its position here.
    pub fn nodes(&self) -> impl ExactSizeIterator<Item = Node<'_>> {
        self.graph.nodes.iter().map(|node| Node { node, model: self.model, fuses: self.fuses })
    }

    /// For each argument of a run, the position of the node that stands for it. Its op is `_Arg`.
    pub fn parameters(&self) -> &[usize] {
        &self.graph.parameters
    }

    /// The values that a run returns.
    pub fn results(&self) -> &[Port] {
        &self.graph.results
    }
}

impl fmt::Debug for Partition {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_list().entries(self.nodes()).finish()
    }
}

/// One op of a [`Partition`].
///
/// TensorFlow leaves out attributes that have their default value, so the getters give `None` for
/// those, and an error for one of another type.
#[derive(Clone, Copy)]
pub struct Node<'a> {
    node: &'a graph::Node,
    model: Uuid,
    fuses: bool,
}

impl<'a> Node<'a> {
    /// A node that is in no partition yet.
    pub(crate) fn alone(node: &'a graph::Node) -> Self {
        Self { node, model: Uuid::nil(), fuses: true }
    }

    #[cfg(feature = "pjrt")]
    pub(crate) fn inner(&self) -> &'a graph::Node {
        self.node
    }

    /// Whether the [host backend](super::DeviceContext::host_backend) has a built-in kernel for it.
    pub fn has_host_kernel(&self) -> bool {
        !self.node.lacks_kernel
    }

    /// Its name in the model.
    pub fn name(&self) -> &'a str {
        &self.node.name
    }

    /// TensorFlow's name for the op, such as `MatMul`.
    pub fn op(&self) -> &'a str {
        &self.node.op
    }

    /// Where its inputs come from.
    pub fn inputs(&self) -> &'a [Port] {
        &self.node.inputs
    }

    /// The number of its outputs.
    pub fn outputs(&self) -> usize {
        self.node.outputs
    }

    /// The value of a `Const`.
    pub fn constant(&self) -> Option<&'a Tensor> {
        self.node.value()
    }

    /// The condition and body of a `While`, the branches of an `If` or a `Case`, or the body of a
    /// `PartitionedCall`.
    pub fn bodies(&self) -> Vec<Partition> {
        self.node
            .bodies
            .iter()
            .map(|body| Partition {
                graph: body.clone(),
                model: self.model,
                fuses: self.fuses,
                on_host: false,
            })
            .collect()
    }

    /// The names of its attributes, so that a backend can refuse those that it does not know.
    pub fn attribute_names(&self) -> impl Iterator<Item = &'a str> {
        self.node.attrs.iter().map(|(name, _)| name)
    }

    /// An integer attribute.
    pub fn int(&self, name: &str) -> Result<Option<i64>> {
        self.node.attrs.optional(name)
    }

    /// An attribute that is a list of integers.
    pub fn ints(&self, name: &str) -> Result<Option<Vec<i64>>> {
        self.node.attrs.optional(name)
    }

    /// A float attribute.
    pub fn float(&self, name: &str) -> Result<Option<f32>> {
        self.node.attrs.optional(name)
    }

    /// A boolean attribute.
    pub fn bool(&self, name: &str) -> Result<Option<bool>> {
        self.node.attrs.optional(name)
    }

    /// A string attribute.
    pub fn string(&self, name: &str) -> Result<Option<&'a str>> {
        self.node.attrs.optional(name)
    }

    /// A type attribute.
    pub fn dtype(&self, name: &str) -> Result<Option<DType>> {
        self.node.attrs.optional(name)
    }

    /// An attribute that is a list of floats.
    pub fn floats(&self, name: &str) -> Result<Option<Vec<f32>>> {
        self.node.attrs.optional(name)
    }

    /// An attribute that is a list of booleans.
    pub fn bools(&self, name: &str) -> Result<Option<Vec<bool>>> {
        self.node.attrs.optional(name)
    }

    /// An attribute that is a list of strings.
    pub fn strings(&self, name: &str) -> Result<Option<Vec<&'a str>>> {
        self.node.attrs.optional(name)
    }

    /// A string attribute that need not be UTF-8.
    pub fn bytes(&self, name: &str) -> Result<Option<&'a [u8]>> {
        self.node.attrs.optional(name)
    }

    /// An attribute that is a list of strings, which need not be UTF-8.
    pub fn byte_strings(&self, name: &str) -> Result<Option<Vec<&'a [u8]>>> {
        self.node.attrs.optional(name)
    }

    /// An attribute that is a list of types.
    pub fn dtypes(&self, name: &str) -> Result<Option<Vec<DType>>> {
        self.node.attrs.optional(name)
    }

    /// A shape attribute.
    pub fn shape(&self, name: &str) -> Result<Option<&'a PartialShape>> {
        self.node.attrs.optional(name)
    }

    /// An attribute that is a list of shapes.
    pub fn shapes(&self, name: &str) -> Result<Option<Vec<&'a PartialShape>>> {
        self.node.attrs.optional(name)
    }

    /// A tensor attribute.
    pub fn tensor(&self, name: &str) -> Result<Option<&'a Tensor>> {
        self.node.attrs.optional(name)
    }

    /// An attribute that is a list of tensors.
    pub fn tensors(&self, name: &str) -> Result<Option<Vec<&'a Tensor>>> {
        self.node.attrs.optional(name)
    }

    /// The name of the function that an attribute refers to.
    pub fn function(&self, name: &str) -> Result<Option<&'a str>> {
        Ok(self.node.attrs.optional::<&FunctionRef>(name)?.map(|function| &*function.name))
    }

    /// The names of the functions in an attribute that is a list of them.
    pub fn functions(&self, name: &str) -> Result<Option<Vec<&'a str>>> {
        let functions = self.node.attrs.optional::<Vec<&FunctionRef>>(name)?;
        Ok(functions.map(|all| all.into_iter().map(|function| &*function.name).collect()))
    }
}

impl fmt::Debug for Node<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.node.describe())
    }
}
