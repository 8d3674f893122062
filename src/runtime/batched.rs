//! Putting a batcher in front of a function.

use std::sync::Arc;

use super::function::{Function, Route, Target};
use super::info::TensorSpec;
use super::interface::Interface;
use super::padding::verified_padding;
use super::replicas::MakeUp;
use crate::actors::{BatchedFunction, Batcher, Batching, Prover, RowIndependence};
use crate::cpu::user_kernel;
use crate::device::DeviceManager;
use crate::error::{Code, Error, Result, ensure};
use crate::graph::Node;
use crate::rows::WeightlessGraph;
use crate::tensor::Tensor;

impl Function {
    /// A handle to the same function, which joins concurrent calls into batches along the first axis
    /// of their inputs. Each caller still gets its own result, or its own error. Clones share the
    /// batches, so make one and hand it out.
    ///
    /// This fails with [`Code::FailedPrecondition`] for a function that writes state, or that cannot
    /// be proved to treat each row by itself. The proof reads the weights once more. On a plugin's device,
    /// this also compiles each [size](Batching::allowed_sizes) of batch.
    pub async fn batched(&self, batching: Batching) -> Result<Self> {
        let interface = self.0.interface.clone();
        let target = match &self.0.target {
            Target::Fixed(route) => Target::Fixed(route.batched(batching).await?),
            Target::Live { versions, .. } => {
                let index = versions.add(&interface, batching).await?;
                Target::Live { versions: versions.clone(), index }
            }
        };
        Ok(Self::with_target(interface, target))
    }
}

fn is_open(input: &TensorSpec) -> bool {
    input.shape.dims().is_none_or(|dims| dims.first() == Some(&None))
}

fn unproved(error: Error) -> Error {
    let advice = "if each row depends on no other, use Batching::assume_independent_rows";
    Error::new(error.code(), format!("{}; {advice}", error.message()))
}

impl Route {
    pub async fn batched(&self, batching: Batching) -> Result<Self> {
        let interface = &self.interface;
        let function = self.for_batcher(interface.clone(), &batching).await;
        let function =
            function.map_err(|it| interface.locate(it.within("the function cannot be batched")))?;
        // The sizes of any other open axis cannot be foreseen.
        let is_foreseen = |input: &TensorSpec| {
            input.shape.dims().is_some_and(|dims| dims.iter().skip(1).all(Option::is_some))
        };
        if interface.info.inputs.iter().all(is_foreseen) {
            let next = |&rows: &usize| {
                (rows < batching.max_rows).then(|| batching.rows_to_run(rows + 1, true))
            };
            let (sizes, interface) = (std::iter::successors(next(&0), next), interface.clone());
            let inputs: Arc<MakeUp> = Arc::new(move |rows| interface.make_up(rows));
            self.replica_set.compile_ahead(sizes.collect(), inputs).await;
        }
        Ok(Self {
            router: Batcher::start(self.replica_set.system(), batching, function),
            ..self.clone()
        })
    }

    async fn for_batcher(
        &self,
        interface: Arc<Interface>,
        batching: &Batching,
    ) -> Result<BatchedFunction> {
        ensure!(batching.max_rows > 0, "a batch must have at least 1 row");
        let (prepared, target) = (self.replica_set.prepared().clone(), self.replica_set.clone());
        prepared.ensure_pure()?;
        let (name, info) = (interface.info.name.clone(), &interface.info);
        let open_inputs = Vec::from_iter(info.inputs.iter().map(is_open));
        ensure!(
            open_inputs.contains(&true),
            FailedPrecondition,
            "no input has a first axis of any size"
        );
        let unmetered = Function::new(interface.clone(), target.clone());
        let padding = verified_padding(&unmetered, batching).await?;
        if batching.assumes_independence {
            let independence =
                RowIndependence::Assumed(Arc::new(vec![Some(1); info.outputs.len()]));
            return Ok(BatchedFunction {
                name,
                target,
                open_inputs,
                padding,
                independence,
                proved: None,
            });
        }
        let prove = move || {
            let (runtime, model) =
                (prepared.variable_store.runtime.clone(), prepared.variable_store.id);
            let skeleton = WeightlessGraph::new(prepared.graph()?);
            let prover: Arc<Prover> = Arc::new(move |arguments| {
                let (cpu, devices) = (&runtime.cpu, runtime.system.snapshot());
                let user_kernels =
                    |node: &Node| user_kernel(cpu, &devices.host_cpu()?, model, node);
                skeleton.prove(cpu, &user_kernels, arguments).map_err(unproved)
            });
            // If the signature does not say enough, the proof waits for the first calls.
            let mut proved = None;
            if let Ok(inputs) = interface.make_up(1) {
                let mark = |(it, &open): (&Tensor, &bool)| (it.clone(), open && it.rank() > 0);
                let arguments = Vec::from_iter(inputs.iter().zip(&open_inputs).map(mark));
                proved = match prover(&arguments) {
                    Err(error) if error.code() == Code::Aborted => None,
                    proof => Some((inputs, proof?)),
                };
            }
            Ok(BatchedFunction {
                name,
                target,
                open_inputs,
                padding,
                independence: RowIndependence::Proof(prover),
                proved,
            })
        };
        self.replica_set.system().blocking(prove).await
    }
}
