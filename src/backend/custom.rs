//! Users' ops and kernels.

use std::sync::Arc;

use super::{KernelContext, Node, OpDef};
use crate::device::Device;
use crate::error::{Result, bail, ensure};
use crate::graph::{self, Flow, ResourceUse};
use crate::kernels::Registry;
use crate::tensor::Tensor;

/// Computes one node. Any closure from inputs to outputs is one, and [`with_context`] makes one of a
/// closure that needs a [`KernelContext`]. A type of your own implements either of the two methods.
///
/// A kernel runs on a compute thread, for any number of calls at once. An error or a panic fails only
/// that call, but a [fatal](crate::Error::fatal) error crashes the device. Nodes of a pure op may
/// also run at once within one call.
pub trait Kernel: Send + Sync + 'static {
    /// Returns a value for each of the node's outputs.
    fn compute(&self, _inputs: &[Tensor]) -> Result<Vec<Tensor>> {
        bail!(Unimplemented, "the kernel implements neither `compute` nor `compute_in`")
    }

    /// Like [`compute`](Self::compute), which it calls by default, but with a context. This is the
    /// method that the runtime calls.
    fn compute_in(&self, _context: &KernelContext, inputs: &[Tensor]) -> Result<Vec<Tensor>> {
        self.compute(inputs)
    }

    /// Whether the kernel never blocks, and takes a few microseconds at most. It then runs wherever a
    /// small built-in kernel would, which spares a short call the move to a compute thread.
    fn is_brief(&self) -> bool {
        false
    }
}

/// Makes a kernel of a closure that takes a [`KernelContext`] before its inputs.
pub fn with_context<F>(compute: F) -> impl Kernel
where
    F: Fn(&KernelContext, &[Tensor]) -> Result<Vec<Tensor>> + Send + Sync + 'static,
{
    struct WithContext<F>(F);

    impl<F> Kernel for WithContext<F>
    where
        F: Fn(&KernelContext, &[Tensor]) -> Result<Vec<Tensor>> + Send + Sync + 'static,
    {
        fn compute_in(&self, context: &KernelContext, inputs: &[Tensor]) -> Result<Vec<Tensor>> {
            (self.0)(context, inputs)
        }
    }

    WithContext(compute)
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
/// `Const`, `Identity`, `NoOp`, or the built-in ops on variables, tables and tensor arrays.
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

/// One kernel for every node of an op.
struct ForOp<K>(String, Arc<K>);

impl<K: Kernel> KernelCreator for ForOp<K> {
    fn can_create(&self, node: Node<'_>) -> bool {
        node.op() == self.0
    }

    fn create(&self, _: Node<'_>, _: &Device) -> Result<Box<dyn Kernel>> {
        let kernel = self.1.clone();
        Ok(Box::new(with_context(move |context, inputs| kernel.compute_in(context, inputs))))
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
        let can_have_kernel = |registry: &Registry, op: &str| {
            let mut node = graph::Node::new("", op, &[]);
            registry.resolve(&mut node);
            is_replaceable(&node)
        };
        for op @ OpDef { name, .. } in &self.ops {
            ensure!(
                registry.get(name).is_none() && can_have_kernel(registry, name),
                AlreadyExists,
                "op {name:?} exists already; a kernel alone replaces it"
            );
            op.declare_in(registry);
        }
        for name in &self.named {
            let is_replaceable = can_have_kernel(registry, name);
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
    !node.is_plumbing() && !is_structure && node.traits.resource_use == ResourceUse::None
}
