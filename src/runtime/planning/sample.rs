//! What the cost model starts from: sample inputs, or else what the signature says.

use std::sync::Arc;

use crate::error::Result;
use crate::graph::Graph;
use crate::optimize::{Usage, is_generator};
use crate::plan::{Sample, Value, Workload};
use crate::runtime::info::TensorSpec;
use crate::runtime::interface::{Interface, position};
use crate::runtime::replicas::PreparedFunction;
use crate::runtime::variable_store::VariableStore;
use crate::tensor::{DType, Tensor};

/// Inputs by name.
pub type Examples = Arc<[(String, Tensor)]>;

/// More empty strings than this would take real memory.
const MAX_STRINGS: usize = 1 << 20;

pub fn examples<K: AsRef<str>>(inputs: impl IntoIterator<Item = (K, Tensor)>) -> Examples {
    inputs.into_iter().map(|(name, tensor)| (name.as_ref().to_owned(), tensor)).collect()
}

/// A stand-in for an input, and what had to be assumed for it.
fn placeholder(spec: &TensorSpec) -> (Value, Option<String>) {
    let shape = spec.shape.dims().map(|dims| Vec::from_iter(dims.iter().map(|it| it.unwrap_or(1))));
    let make = |(dtype, shape): (DType, Vec<usize>)| {
        let len = shape.iter().fold(1, |len: usize, &size| len.saturating_mul(size));
        Some(shape)
            .filter(|_| dtype != DType::String || len <= MAX_STRINGS)
            .and_then(|shape| Tensor::zeros(dtype, shape).ok())
    };
    match spec.dtype.zip(shape).and_then(make) {
        Some(zeros) if spec.shape.known().is_some() => (Value::ShapeOnly(zeros), None),
        Some(zeros) => {
            let note = format!("input {spec} has no sample, so it counts as {:?}", zeros.shape());
            (Value::ShapeOnly(zeros), Some(note))
        }
        None => (Value::Unknown, Some(format!("input {spec} needs a sample"))),
    }
}

impl Interface {
    /// A value for each input, and what had to be assumed for those that are not given.
    pub fn sample(&self, given: &[(String, Tensor)]) -> Result<(Vec<Value>, Vec<String>)> {
        let each = |(spec, given): (_, Option<Tensor>)| {
            given.map_or_else(|| placeholder(spec), |tensor| (Value::Exact(tensor), None))
        };
        let (values, notes): (_, Vec<_>) =
            self.info.inputs.iter().zip(self.bind_some(given)?).map(each).unzip();
        Ok((values, notes.into_iter().flatten().collect()))
    }

    /// The examples of a model that fit this function's inputs.
    pub fn own_examples(&self, examples: &[(String, Tensor)]) -> Vec<(String, Tensor)> {
        let fits = |(name, tensor): &&(String, Tensor)| {
            position(&self.info.inputs, name).map(|index| &self.info.inputs[index]).is_some_and(
                |spec| {
                    spec.dtype.is_none_or(|it| it == tensor.dtype())
                        && spec.shape.accepts(tensor.shape())
                },
            )
        };
        examples.iter().filter(fits).cloned().collect()
    }
}

impl PreparedFunction {
    /// Gives the function its workload, unless the rules alone are to place it. This may block.
    pub fn plan_for(
        &mut self,
        graph: &Graph,
        interface: &Interface,
        examples: &[(String, Tensor)],
    ) -> Result<()> {
        let store = &self.variable_store;
        if store.runtime.hardware.places_automatically && !self.policy.is_single_device {
            let (arguments, _assumptions) = interface.sample(examples)?;
            self.workload = Some(store.workload(graph, self.fuses, arguments));
        }
        Ok(())
    }
}

impl VariableStore {
    /// Makes a dry run of a graph that has its weights. This may block.
    pub fn workload(&self, graph: &Graph, fuses: bool, arguments: Vec<Value>) -> Workload {
        let used = Usage::of(graph).used;
        // A variable that has been lost has no shape, and the nodes that read it are then gaps.
        let values = || self.with_initial_values(self.snapshot()?);
        let mut variables = if used.is_empty() { Vec::new() } else { values().unwrap_or_default() };
        variables.retain(|(name, _)| used.contains(name));
        let generators = used.iter().filter(|name| is_generator(name));
        variables
            .extend(generators.filter_map(|it| Some((it.clone(), self.read_initial(it).ok()??))));
        Workload::of(&self.runtime.cpu, graph, fuses, Sample { arguments, variables })
    }
}
