//! A model that can be replaced while it is being called.

use std::fmt;
use std::sync::Arc;

use arc_swap::ArcSwap;
use tokio::sync::{Mutex, Notify};
use tracing::Instrument;

use super::function::{Function, OutputOrder, Route, Target};
use super::interface::Interface;
use super::model::Model;
use crate::actors::Batching;
use crate::error::{Result, ensure, error};

/// A model whose version can be swapped under load. Clones share it.
///
/// The functions that it hands out always call the current version. Each call runs on one version
/// from start to end. A [`Repository`](crate::repository::Repository) finds new versions by itself.
///
/// ```
/// use tensorcast::LiveModel;
///
/// # futures::executor::block_on(async {
/// # let runtime = tensorcast::Runtime::builder().start().await?;
/// let live = LiveModel::new(runtime.load("examples/digits/model").await?);
/// let classify = live.default_signature()?;
/// live.swap(runtime.load("examples/digits/model").await?).await?;
/// classify.call(classify.made_up_inputs(1)?).await?; // On the second version.
/// # Ok::<(), tensorcast::Error>(())
/// # }).unwrap();
/// ```
#[derive(Clone)]
pub struct LiveModel(Arc<Versions>);

pub(super) struct Versions {
    pub current: ArcSwap<ModelVersion>,
    pub swapped: Notify,
    /// The signatures that every version has. Their routes come first, in this order.
    signatures: Vec<Arc<Interface>>,
    /// Describes the routes that follow the signatures' own. It is locked while a version is being
    /// made.
    batched: Mutex<Vec<BatchedRoute>>,
}

#[derive(Clone, PartialEq)]
struct BatchedRoute {
    /// The position of the signature.
    index: usize,
    batching: Batching,
}

/// One pointer switches all the routes, so no caller sees a new signature and then an old one.
pub(super) struct ModelVersion {
    model: Model,
    pub routes: Vec<Route>,
}

impl LiveModel {
    /// Serves `model` until it is swapped. Its signatures are the ones that later versions must have.
    pub fn new(model: Model) -> Self {
        let signatures = model.info().signatures().iter();
        let functions = Vec::from_iter(signatures.flat_map(|it| model.signature(it.name())));
        let routes = functions.iter().map(|function| function.with_route(Route::clone)).collect();
        Self(Arc::new(Versions {
            current: ArcSwap::from_pointee(ModelVersion { model, routes }),
            swapped: Notify::new(),
            signatures: functions.iter().map(|function| function.0.interface.clone()).collect(),
            batched: Mutex::default(),
        }))
    }

    /// The version that is serving now. It stays in memory for as long as you keep it.
    pub fn current(&self) -> Model {
        self.0.current.load().model.clone()
    }

    /// Like [`Model::signature`], for whichever version is current at each call.
    pub fn signature(&self, name: &str) -> Result<Function> {
        self.follow(&self.current().signature(name)?)
    }

    /// Like [`Model::default_signature`].
    pub fn default_signature(&self) -> Result<Function> {
        match &self.0.signatures[..] {
            [only] => self.signature(only.info.name()),
            _ => self.follow(&self.current().default_signature()?),
        }
    }

    fn follow(&self, function: &Function) -> Result<Function> {
        let index = self.0.position(function.info().name())?;
        let interface = self.0.signatures[index].clone();
        Ok(Function::with_target(interface, Target::Live { versions: self.0.clone(), index }))
    }

    /// Warms `next` up, then sends every new call to it. Calls that have started finish on the old
    /// version, which is freed after the last of them. If this fails or is dropped, the old version
    /// serves on.
    ///
    /// `next` must have each of the first version's signatures, with the same inputs and at
    /// least the same outputs. Outputs that it adds come after the others in a call's results.
    /// Each signature that writes no state is called once: on its
    /// [sample inputs](crate::Load::sample_inputs), which must then succeed, or else on
    /// [made-up ones](Function::made_up_inputs). No variable is carried over.
    pub async fn swap(&self, next: Model) -> Result<()> {
        let path = next.info().path().to_owned();
        let swapped = self.0.swap(next).instrument(tracing::info_span!("swap", ?path)).await;
        swapped.map_err(|error| error.within(format_args!("cannot swap in {}", path.display())))
    }
}

impl Versions {
    fn position(&self, name: &str) -> Result<usize> {
        let index = self.signatures.iter().position(|known| known.info.name == name);
        index.ok_or_else(|| error!(NotFound, "the first version had no signature {name:?}"))
    }

    /// Adds a batched route to this and every later version, and returns its position.
    pub async fn add(&self, interface: &Arc<Interface>, batching: Batching) -> Result<usize> {
        let wanted = BatchedRoute { index: self.position(interface.info.name())?, batching };
        let mut batched = self.batched.lock().await;
        if let Some(known) = batched.iter().position(|known| *known == wanted) {
            return Ok(self.signatures.len() + known);
        }
        let current = self.current.load_full();
        let route = current.routes[wanted.index].batched(wanted.batching.clone()).await?;
        let routes = [&current.routes[..], &[route]].concat();
        self.current.store(Arc::new(ModelVersion { model: current.model.clone(), routes }));
        batched.push(wanted);
        Ok(current.routes.len())
    }

    async fn swap(&self, model: Model) -> Result<()> {
        let (batched, mut routes) = (self.batched.lock().await, Vec::new());
        let functions = self.signatures.iter().map(|interface| counterpart(interface, &model));
        let functions = functions.collect::<Result<Vec<_>>>()?;
        let old = self.current.load_full();
        for ((function, output_order), first) in functions.into_iter().zip(&self.signatures) {
            function.replicate_like(&old.model.signature(first.info.name())?).await;
            function.warm_up(&model).await?;
            routes.push(Route { output_order, ..function.with_route(Route::clone) });
        }
        for BatchedRoute { index, batching } in batched.iter().cloned() {
            routes.push(routes[index].batched(batching).await?);
        }
        let system = model.context().runtime().system.clone();
        self.current.store(Arc::new(ModelVersion { model, routes }));
        self.swapped.notify_waiters();
        // Freeing the old version takes time, so a loader thread does it. If the runtime has shut
        // down, it happens here instead.
        let free = move || {
            drop(old);
            Ok(())
        };
        let _ = system.blocking(free).await;
        Ok(())
    }
}

/// The function of `model` that can take the calls of an earlier version's, and the order of its
/// outputs if it has more.
fn counterpart(
    interface: &Interface,
    model: &Model,
) -> Result<(Function, Option<Arc<OutputOrder>>)> {
    let (old, function) = (&interface.info, model.signature(interface.info.name())?);
    let new = function.info();
    let kept = old.outputs.iter().filter_map(|spec| new.outputs.iter().position(|it| it == spec));
    let mut sources = Vec::from_iter(kept);
    for (side, fits, old, new) in [
        ("inputs", old.inputs == new.inputs, &old.inputs, &new.inputs),
        ("outputs", sources.len() == old.outputs.len(), &old.outputs, &new.outputs),
    ] {
        let list = |specs: &[_]| Vec::from_iter(specs.iter().map(ToString::to_string)).join(", ");
        ensure!(
            fits,
            FailedPrecondition,
            "the {side} of {:?} are {}, and callers expect {}",
            interface.info.name,
            list(new),
            list(old)
        );
    }
    ensure!(
        interface.defaults == function.0.interface.defaults,
        FailedPrecondition,
        "the inputs of {:?} have other defaults than callers expect",
        old.name
    );
    if old.outputs == new.outputs {
        return Ok((function, None));
    }
    sources.extend((0..new.outputs.len()).filter(|&at| !old.outputs.contains(&new.outputs[at])));
    let mut reordered = Interface::clone(&function.0.interface);
    reordered.info.outputs = sources.iter().map(|&at| new.outputs[at].clone()).collect();
    Ok((function, Some(Arc::new(OutputOrder { interface: Arc::new(reordered), sources }))))
}

impl fmt::Debug for LiveModel {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("LiveModel").field(&self.current()).finish()
    }
}
