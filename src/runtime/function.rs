//! A handle to a compiled function.

use std::fmt;
use std::sync::Arc;
use std::time::Instant;

use super::call::Call;
use super::info::SignatureInfo;
use super::interface::Interface;
use super::live::Versions;
use super::outputs::Outputs;
use super::recovery::Recording;
use super::replicas::ReplicaSet;
use crate::actors::{CallHandle, CallOptions, CallOutput, Meters, Router};
use crate::device::Argument;
use crate::error::{Code, Error, Result};
use crate::place::Placement;
use crate::tensor::Tensor;

/// A compiled function. Clone it freely: any number of tasks can call it at once, with no lock.
///
/// It follows the devices as they join, leave and crash. Its kernels are freed when the last clone
/// has been dropped and its last call has ended. Clones are equal.
///
/// ```
/// use tensorcast::Tensor;
///
/// # futures::executor::block_on(async {
/// # let runtime = tensorcast::Runtime::builder().start().await?;
/// let classify = runtime.load("examples/digits/model").await?.default_signature()?;
/// let one = Tensor::from_vec([1, 8, 8], [0f32, 0., 0., 14., 16., 2., 0., 0.].repeat(8))?;
/// let outputs = classify.call([("pixels", one)]).await?;
/// assert_eq!(outputs["digit"].as_slice::<i64>()?, [1]);
/// # Ok::<(), tensorcast::Error>(())
/// # }).unwrap();
/// ```
#[derive(Clone)]
pub struct Function(pub(super) Arc<FunctionInner>);

pub(super) struct FunctionInner {
    pub interface: Arc<Interface>,
    pub target: Target,
}

pub(super) enum Target {
    Fixed(Route),
    Live {
        versions: Arc<Versions>,
        /// The position of the route in each version.
        index: usize,
    },
}

/// Where a function's calls go.
#[derive(Clone)]
pub(super) struct Route {
    /// The interface of the version that runs the calls.
    pub interface: Arc<Interface>,
    pub output_order: Option<Arc<OutputOrder>>,
    pub replica_set: Arc<ReplicaSet>,
    /// The replica set, or a batcher in front of it.
    pub router: Arc<dyn Router>,
    pub meters: Option<Arc<Meters>>,
}

/// Keeps each output of a live model's first version in its place, when a later version has more.
pub(super) struct OutputOrder {
    /// The version's interface, with the outputs in the order that callers see.
    pub interface: Arc<Interface>,
    /// For each of those outputs, its position among the version's results.
    pub sources: Vec<usize>,
}

impl Function {
    /// Makes a function whose calls the metrics leave out.
    pub(super) fn new(interface: Arc<Interface>, replica_set: Arc<ReplicaSet>) -> Self {
        Self::with_meters(interface, replica_set, None)
    }

    pub(super) fn of_model(interface: Arc<Interface>, replica_set: Arc<ReplicaSet>) -> Self {
        let meters =
            Meters::new(&replica_set.model().name, interface.version, interface.info.name());
        Self::with_meters(interface, replica_set, meters)
    }

    fn with_meters(
        interface: Arc<Interface>,
        replica_set: Arc<ReplicaSet>,
        meters: Option<Arc<Meters>>,
    ) -> Self {
        let router = replica_set.clone();
        let route =
            Route { interface: interface.clone(), output_order: None, replica_set, router, meters };
        Self::with_target(interface, Target::Fixed(route))
    }

    pub(super) fn with_target(interface: Arc<Interface>, target: Target) -> Self {
        Self(Arc::new(FunctionInner { interface, target }))
    }

    pub(super) fn with_route<T>(&self, then: impl FnOnce(&Route) -> T) -> T {
        match &self.0.target {
            Target::Fixed(route) => then(route),
            Target::Live { versions, index } => then(&versions.current.load().routes[*index]),
        }
    }

    /// The function's inputs and outputs.
    pub fn info(&self) -> &SignatureInfo {
        &self.0.interface.info
    }

    /// Whether the function writes no state and has no stateful op, so that a call may be repeated
    /// without effect.
    pub fn is_pure(&self) -> bool {
        self.with_route(|route| route.replica_set.prepared().ensure_pure().is_ok())
    }

    /// Whether a call would find the function compiled on devices that answer, with its variables in
    /// place. If not, and it can be made so, that is begun. This suits a readiness probe.
    pub fn is_ready(&self) -> bool {
        self.with_route(|route| route.replica_set.is_ready())
    }

    /// Waits until the function is compiled with its variables in place, for as long as it lacks a
    /// device. It fails if a call would for another reason, such as a variable that is lost.
    pub async fn ready(&self) -> Result<()> {
        self.clone().until_placed().await;
        self.with_route(|route| route.replica_set.system().check())?;
        self.placement().await.map(drop)
    }

    /// Prepares a call with the given inputs, by name. Await it, or give it a callback.
    pub fn call<K: AsRef<str>>(&self, inputs: impl IntoIterator<Item = (K, Tensor)>) -> Call {
        self.call_with(inputs.into_iter().map(|(name, tensor)| (name, tensor.into())))
    }

    /// Like [`call`](Self::call), with any mix of tensors and handles.
    pub fn call_with<K: AsRef<str>>(
        &self,
        inputs: impl IntoIterator<Item = (K, Argument)>,
    ) -> Call {
        self.prepare(self.0.interface.bind(inputs))
    }

    /// Calls the function as TensorFlow's sessions do, which take tensors whose shapes are not the
    /// declared ones. If such a call fails, its shapes are the likely cause, and are the error.
    pub(crate) async fn call_with_any_shapes(
        &self,
        inputs: Vec<(String, Tensor)>,
        deadline: Option<Instant>,
    ) -> Result<Outputs> {
        let (interface, mut misfit) = (&self.0.interface, None);
        let arguments = inputs.into_iter().map(|(name, tensor)| (name, tensor.into()));
        let call = self.prepare(interface.bind_any_shapes(arguments, &mut misfit));
        let outputs = deadline.into_iter().fold(call, Call::deadline).await;
        outputs.map_err(|error| match misfit {
            Some(misfit) if error.code() == Code::InvalidArgument => interface.locate(misfit),
            _ => error,
        })
    }

    /// Prepares a call with tensors or handles in the order of [`SignatureInfo::inputs`].
    pub fn call_positional<A: Into<Argument>>(&self, inputs: impl IntoIterator<Item = A>) -> Call {
        self.prepare(self.0.interface.bind_in_order(inputs.into_iter().map(Into::into).collect()))
    }

    fn prepare(&self, arguments: Result<Vec<Argument>>) -> Call {
        let refuse = |error: Error| {
            self.with_route(|route| {
                _ = route.meters.as_ref().map(|it| it.count_refusal(error.code()))
            });
            self.0.interface.locate(error)
        };
        Call::new(self.clone(), arguments.map_err(refuse))
    }

    /// Where the function's nodes run now, once every change of devices so far has been taken into
    /// account. A function with several replicas has other placements too:
    /// [`Outputs::placement`](crate::Outputs::placement) gives the placement of each call.
    pub async fn placement(&self) -> Result<Placement> {
        let replica_set = self.with_route(|route| route.replica_set.clone());
        replica_set.placement().await.map_err(|error| self.0.interface.locate(error))
    }

    pub(super) fn now(&self) -> Instant {
        self.with_route(|route| route.replica_set.system().host.now())
    }

    pub(super) fn start(
        &self,
        arguments: Vec<Argument>,
        options: CallOptions,
        done: impl FnOnce(Arc<Interface>, Result<CallOutput>) + Send + 'static,
    ) -> CallHandle {
        let name = self.info().name();
        let call = NewCall { name, arguments, options };
        match &self.0.target {
            Target::Fixed(route) => route.start(call, done),
            Target::Live { versions, index } => versions.current.load().start(*index, call, done),
        }
    }
}

/// A call that is about to start.
pub(super) struct NewCall<'a> {
    name: &'a str,
    arguments: Vec<Argument>,
    options: CallOptions,
}

impl OutputOrder {
    pub fn apply(&self, CallOutput { results, placement }: CallOutput) -> CallOutput {
        CallOutput {
            results: self.sources.iter().map(|&at| results[at].clone()).collect(),
            placement,
        }
    }
}

impl Route {
    pub fn start(
        &self,
        call: NewCall,
        done: impl FnOnce(Arc<Interface>, Result<CallOutput>) + Send + 'static,
    ) -> CallHandle {
        let (interface, order) = (self.interface.clone(), self.output_order.clone());
        self.start_on(self.router.clone(), call, |result| match order {
            None => done(interface, result),
            Some(order) => done(order.interface.clone(), result.map(|output| order.apply(output))),
        })
    }

    /// Starts a call on any router. `done` gets the results in the order of the function that ran.
    pub fn start_on(
        &self,
        router: Arc<dyn Router>,
        NewCall { name, arguments, options }: NewCall,
        done: impl FnOnce(Result<CallOutput>) + Send + 'static,
    ) -> CallHandle {
        let recording =
            options.keeps_results.then(|| Recording::begin(&self.replica_set, &arguments));
        let callback: Box<dyn FnOnce(_) + Send> = match recording.flatten() {
            None => Box::new(done),
            Some(recording) => Box::new(|result: Result<CallOutput>| {
                match &result {
                    Ok(output) => recording.finish(&output.results),
                    Err(_) => drop(recording),
                }
                done(result)
            }),
        };
        self.replica_set.system().call(
            name,
            arguments,
            options,
            callback,
            router,
            self.meters.clone(),
        )
    }
}

impl PartialEq for Function {
    fn eq(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.0, &other.0)
    }
}

impl Eq for Function {}

impl fmt::Debug for Function {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Function").field(&self.info().name()).finish()
    }
}
