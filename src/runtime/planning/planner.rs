//! Asking what a call would cost, without making it.

use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::fmt;
use std::sync::Arc;

use futures::future::BoxFuture;

use super::sample::{Examples, examples};
use crate::device::{Device, DeviceInfo, DeviceName};
use crate::error::{Result, choices, ensure};
use crate::graph::{Graph, Node};
use crate::place::{Placer, Policy};
use crate::plan::{Cluster, Plan, Predictor, Value, Workload};
use crate::runtime::device_snapshot::DeviceSnapshot;
use crate::runtime::function::Function;
use crate::runtime::interface::Interface;
use crate::runtime::model_context::ModelContext;
use crate::runtime::replicas::PreparedFunction;
use crate::runtime::variable_store::VariableStore;
use crate::tensor::Tensor;

/// The function to plan for.
struct PlannedFunction {
    interface: Arc<Interface>,
    /// The graph, with its weights.
    graph: Graph,
    fuses: bool,
}

/// A [`Plan`] that is about to be made. Set any options, then await it.
#[must_use = "nothing is planned until this is awaited"]
pub struct Planner {
    variable_store: Arc<VariableStore>,
    /// Reads the function with its weights. It may block.
    read_function: Box<dyn FnOnce() -> Result<PlannedFunction> + Send>,
    policy: Result<Policy>,
    inputs: Examples,
    cluster: Option<Cluster>,
    is_automatic: bool,
}

impl Planner {
    fn new(
        variable_store: &Arc<VariableStore>,
        policy: &Policy,
        read_function: impl FnOnce() -> Result<PlannedFunction> + Send + 'static,
    ) -> Self {
        Self {
            is_automatic: variable_store.runtime.hardware.places_automatically,
            variable_store: variable_store.clone(),
            read_function: Box::new(read_function),
            policy: Ok(policy.clone()),
            inputs: Examples::default(),
            cluster: None,
        }
    }

    /// `check` says whether the model has such a signature.
    pub(in crate::runtime) fn of_signature(
        context: &ModelContext,
        name: &str,
        check: Result<()>,
    ) -> Self {
        let (source, name) = (context.source.clone(), name.to_owned());
        Self::new(&context.variable_store, &context.policy, move || {
            let (interface, imported) = check.and_then(|()| source.import_signature(&name))?;
            let graph = source.freeze(imported, source.optimizer)?;
            Ok(PlannedFunction {
                interface: Arc::new(interface),
                graph,
                fuses: source.optimizer.fuses,
            })
        })
    }

    /// Sample inputs, by name. Their shapes count, and so do integers and text that decide other
    /// shapes or the iterations of a loop. For any other input, each size that its signature leaves
    /// open counts as 1.
    pub fn inputs<K: AsRef<str>>(self, inputs: impl IntoIterator<Item = (K, Tensor)>) -> Self {
        Self { inputs: examples(inputs), ..self }
    }

    /// The devices to plan for, instead of the runtime's own, which would be
    /// [calibrated](crate::Devices::calibrate).
    pub fn cluster(self, cluster: Cluster) -> Self {
        Self { cluster: Some(cluster), ..self }
    }

    /// Whether nodes are placed by the cost model. The default is the runtime's
    /// [setting](crate::RuntimeBuilder::auto_place).
    pub fn auto_place(self, on: bool) -> Self {
        Self { is_automatic: on, ..self }
    }

    /// As [`Load::device`](crate::Load::device), among the devices that are planned for.
    pub fn device(self, pattern: &str) -> Self {
        let policy = self.policy.and_then(|it| Ok(Policy { pattern: pattern.parse()?, ..it }));
        Self { policy, ..self }
    }

    /// As [`Load::soft_placement`](crate::Load::soft_placement).
    pub fn soft_placement(self, on: bool) -> Self {
        Self { policy: self.policy.map(|policy| Policy { is_soft: on, ..policy }), ..self }
    }

    async fn run(self) -> Result<Plan> {
        let Self { variable_store, read_function, policy, inputs, cluster, is_automatic } = self;
        let (policy, runtime) = (policy?, variable_store.runtime.clone());
        let dry_run = move || {
            let PlannedFunction { interface, graph, fuses } = read_function()?;
            let (arguments, notes) =
                interface.sample(&inputs).map_err(|it| interface.locate(it))?;
            Ok((variable_store.workload(&graph, fuses, arguments), graph, notes))
        };
        let (workload, graph, notes) = runtime.system.blocking(dry_run).await?;
        let cluster = match cluster {
            Some(cluster) => cluster,
            None => runtime.calibrate().await,
        };
        let (snapshot, types) =
            (DeviceSnapshot::of(&runtime), BTreeMap::from_iter(runtime.factories.types()));
        let forecast = move || {
            let devices_to_plan = virtual_devices(&cluster, &types, &policy.pattern)?;
            let kernels = &|node: &Node, device_type: &str| match types.contains_key(device_type) {
                true => snapshot.support(node, device_type),
                false => snapshot.support_without_factory(node, device_type),
            };
            let variables = &BTreeMap::new();
            let placer = Placer { devices: &devices_to_plan, kernels, policy: &policy, variables };
            Predictor::new(placer, &graph, &workload, &cluster)?.plan(is_automatic)
        };
        let mut plan = runtime.system.blocking(forecast).await?;
        plan.assumptions.splice(..0, notes);
        Ok(plan)
    }
}

/// A cluster's devices, in the order in which a runtime would prefer them.
fn virtual_devices(
    cluster: &Cluster,
    priorities: &BTreeMap<String, i32>,
    target: &DeviceName,
) -> Result<Vec<Device>> {
    const PLUGGABLE: i32 = 220;
    let mut names = Vec::from_iter(cluster.resolve()?.into_keys());
    ensure!(!names.is_empty(), "the cluster has no devices");
    let known = choices(cluster.devices().map(|(name, _)| name));
    let is_listed = names.iter().any(|name| target.matches(name));
    ensure!(is_listed, "no device matches {target:?}; the cluster's devices are {known}");
    names.sort_by_cached_key(|name| {
        let device_type = name.device_type().unwrap_or_default().to_owned();
        let priority = priorities.get(&device_type).copied().unwrap_or(PLUGGABLE);
        (Reverse(priority), device_type, !DeviceName::localhost().matches(name), name.clone())
    });
    names.into_iter().map(|name| DeviceInfo::new(name).map(Device::new)).collect()
}

impl Function {
    /// Predicts where a call would run and what it would cost, without making one. See
    /// [`plan`](crate::plan).
    pub fn plan(&self) -> Planner {
        let (interface, prepared) = (self.0.interface.clone(), self.prepared());
        let (variable_store, policy) = (prepared.variable_store.clone(), prepared.policy.clone());
        Planner::new(&variable_store, &policy, move || {
            Ok(PlannedFunction { interface, graph: prepared.graph()?, fuses: prepared.fuses })
        })
    }

    fn prepared(&self) -> Arc<PreparedFunction> {
        self.with_route(|route| route.replica_set.prepared().clone())
    }

    /// The workload of a function with one input. This may block.
    pub(in crate::runtime) fn workload(&self, input: Tensor) -> Result<Workload> {
        let prepared = self.prepared();
        Ok(prepared.variable_store.workload(
            &prepared.graph()?,
            prepared.fuses,
            vec![Value::ShapeOnly(input)],
        ))
    }
}

impl IntoFuture for Planner {
    type Output = Result<Plan>;
    type IntoFuture = BoxFuture<'static, Result<Plan>>;

    fn into_future(self) -> Self::IntoFuture {
        Box::pin(self.run())
    }
}

impl fmt::Debug for Planner {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Planner").field("cluster", &self.cluster).finish_non_exhaustive()
    }
}
