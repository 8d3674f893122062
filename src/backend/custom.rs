//! Users' ops and kernels.

use std::sync::Arc;

use super::Node;
use crate::device::Device;
use crate::error::{Result, ensure};
use crate::graph::{self, Flow};
use crate::kernels::Registry;
use crate::tensor::Tensor;

/// Computes one node. Any closure of this signature is one.
///
/// It runs on a compute thread, for any number of calls at once. An error or a panic fails only
/// that call, but a [fatal](crate::Error::fatal) error crashes the device.
pub trait Kernel: Send + Sync + 'static {
    /// Returns a value for each of the node's outputs.
    fn compute(&self, inputs: &[Tensor]) -> Result<Vec<Tensor>>;
}

impl<F: Fn(&[Tensor]) -> Result<Vec<Tensor>> + Send + Sync + 'static> Kernel for F {
    fn compute(&self, inputs: &[Tensor]) -> Result<Vec<Tensor>> {
        self(inputs)
    }
}

/// Makes kernels for one type of device, and is asked before that type's backend. Give it to
/// [`RuntimeBuilder::kernel_creator`](crate::RuntimeBuilder::kernel_creator).
///
/// A node that it takes is never folded or fused. It is not asked about calls, loops, branches,
/// `Const`, `Identity`, `NoOp`, or the ops on variables.
pub trait KernelCreator: Send + Sync + 'static {
    /// Whether it takes the node. The answer for a node must always be the same.
    fn can_create(&self, node: Node<'_>) -> bool;

    /// Makes the kernel, once for each device that the node is compiled on. An error is final: no
    /// other kernel is tried.
    fn create(&self, node: Node<'_>, device: &Device) -> Result<Box<dyn Kernel>>;

    /// A node that cannot run on its function's target goes to the type with the highest
    /// priority for it. Built-in kernels and backends have 0.
    fn priority(&self) -> i32 {
        0
    }
}

/// An op that tensorcast does not have. Give it to
/// [`RuntimeBuilder::op`](crate::RuntimeBuilder::op), along with a kernel or a backend for it.
#[derive(Clone, Debug)]
#[must_use]
pub struct OpDef {
    name: String,
    outputs: Option<Vec<String>>,
    is_stateful: bool,
}

impl OpDef {
    /// An op with one output, which depends on its inputs and attributes alone.
    pub fn new(name: impl Into<String>) -> Self {
        Self { name: name.into(), outputs: None, is_stateful: false }
    }

    /// Its outputs, by the names that TensorFlow's definition of the op gives them.
    pub fn outputs<S: Into<String>>(self, names: impl IntoIterator<Item = S>) -> Self {
        Self { outputs: Some(names.into_iter().map(Into::into).collect()), ..self }
    }

    /// It has effects, or remembers. It then always runs, and a function that uses it is neither
    /// spread nor retried. Its kernel is made again if any device of the function goes.
    pub fn stateful(self) -> Self {
        Self { is_stateful: true, ..self }
    }
}

/// One kernel for every node of an op.
struct ForOp<K>(String, Arc<K>);

impl<K: Kernel> KernelCreator for ForOp<K> {
    fn can_create(&self, node: Node<'_>) -> bool {
        node.op() == self.0
    }

    fn create(&self, _: Node<'_>, _: &Device) -> Result<Box<dyn Kernel>> {
        let kernel = self.1.clone();
        Ok(Box::new(move |inputs: &[Tensor]| kernel.compute(inputs)))
    }
}

/// All that users have added to a runtime.
#[derive(Clone, Default)]
pub(crate) struct CustomKernels {
    pub ops: Vec<OpDef>,
    /// With their device types. The last that takes a node gets it.
    pub creators: Vec<(String, Arc<dyn KernelCreator>)>,
    /// The ops that were given kernels by name.
    named: Vec<String>,
}

impl CustomKernels {
    pub fn add(&mut self, device_type: &str, op: &str, kernel: impl Kernel) {
        self.named.push(op.to_owned());
        self.creators
            .push((device_type.to_owned(), Arc::new(ForOp(op.to_owned(), Arc::new(kernel)))));
    }

    pub fn declare_in(&self, registry: &mut Registry) -> Result<()> {
        for OpDef { name, outputs, is_stateful } in &self.ops {
            let is_new =
                registry.get(name).is_none() && is_replaceable(&graph::Node::new("", name, &[]));
            ensure!(
                is_new,
                AlreadyExists,
                "op {name:?} exists already; a kernel alone replaces it"
            );
            let op = registry.declare(name);
            (op.stateful, op.has_effects, op.has_hidden_state) =
                (*is_stateful, *is_stateful, *is_stateful);
            if let Some(outputs) = outputs {
                op.outputs(&outputs.iter().map(String::as_str).collect::<Vec<_>>());
            }
        }
        for name in &self.named {
            let is_replaceable = is_replaceable(&graph::Node::new("", name, &[]));
            ensure!(is_replaceable, "the runtime runs {name:?} itself, so it cannot have a kernel");
            let is_known = registry.get(name).is_some();
            ensure!(
                is_known,
                NotFound,
                "there is a kernel for {name:?}, but no such op; declare it too"
            );
        }
        Ok(())
    }

    pub fn find(&self, device_type: &str, node: &graph::Node) -> Option<&dyn KernelCreator> {
        let mut creators = self.creators.iter().rev().filter(|(served, _)| served == device_type);
        creators.find(|(_, creator)| takes(&**creator, node)).map(|(_, creator)| &**creator)
    }

    /// Whether it has a kernel for the node on any type of device.
    pub fn has_any(&self, node: &graph::Node) -> bool {
        self.creators.iter().any(|(_, creator)| takes(&**creator, node))
    }
}

fn takes(creator: &dyn KernelCreator, node: &graph::Node) -> bool {
    is_replaceable(node) && creator.can_create(Node::alone(node))
}

fn is_replaceable(node: &graph::Node) -> bool {
    let op = node.op.as_str();
    let is_structure = Flow::of(op).is_some()
        || matches!(op, "StatefulPartitionedCall" | "Placeholder" | graph::Node::RECURSE);
    let takes_variable = op.ends_with("VariableOp")
        || node.is_handle()
        || matches!(op, "VarIsInitializedOp" | "VariableShape" | "RngReadAndSkip")
        || ["Resource", "LookupTable", "InitializeTable", "TensorArray"]
            .iter()
            .any(|start| op.starts_with(start));
    !node.is_plumbing() && !is_structure && !takes_variable
}
