//! A model that can be replaced while it is being called.

use std::collections::BTreeSet;
use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use arc_swap::ArcSwap;
use tokio::sync::{Mutex, Notify};
use tracing::Instrument;

use super::function::{Function, NewCall, OutputOrder, Route, Target};
use super::handover::{Handover, WriteRouting, Writers, WritersWatch};
use super::interface::Interface;
use super::model::Model;
use crate::actors::simulator::ModelEvent;
use crate::actors::{Batching, CallHandle, CallOutput};
use crate::error::{Result, ensure, error};

/// How long a swap holds back the calls that write.
const CARRY_LIMIT: Duration = Duration::from_secs(30);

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
    writes: WriteRouting,
}

impl ModelVersion {
    fn new(model: Model, routes: Vec<Route>, writers: Writers) -> Arc<Self> {
        Arc::new(Self { model, routes, writes: WriteRouting::Open(writers) })
    }

    pub fn start(
        &self,
        index: usize,
        call: NewCall,
        done: impl FnOnce(Arc<Interface>, Result<CallOutput>) + Send + 'static,
    ) -> CallHandle {
        let route = &self.routes[index];
        match route.replica_set.prepared().writes() {
            true => self.writes.start((route, index), call, done),
            false => route.start(call, done),
        }
    }
}

/// Holds back a version's writing calls. If it is dropped before it is released, they go on on that
/// version.
struct WriteHold<'a> {
    versions: &'a Versions,
    handover: Handover,
    earlier: WritersWatch,
}

impl<'a> WriteHold<'a> {
    fn new(versions: &'a Versions) -> Self {
        let (old, handover) = (versions.current.load_full(), Handover::default());
        let WriteRouting::Open(writers) = &old.writes else { unreachable!("swaps take turns") };
        let (model, routes) = (old.model.clone(), old.routes.clone());
        let writes = WriteRouting::Held(handover.clone());
        versions.current.store(Arc::new(ModelVersion { model, routes, writes }));
        Self { versions, handover, earlier: writers.watch() }
    }

    fn release(&self, model: Model, routes: Vec<Route>, writers: Writers) {
        // The version is published first, so that a caller who has an answer from it reads from it.
        self.versions.current.store(ModelVersion::new(model, routes.clone(), writers.clone()));
        // Only this method sets it.
        let _ = self.handover.set((routes, writers));
    }
}

impl Drop for WriteHold<'_> {
    fn drop(&mut self) {
        if !self.handover.initialized() {
            let old = self.versions.current.load_full();
            self.release(old.model.clone(), old.routes.clone(), self.earlier.resume());
        }
    }
}

impl LiveModel {
    /// Serves `model` until it is swapped. Its signatures are the ones that later versions must have.
    pub fn new(model: Model) -> Self {
        let signatures = model.info().signatures().iter();
        let functions = Vec::from_iter(signatures.flat_map(|it| model.signature(it.name())));
        let routes = functions.iter().map(|function| function.with_route(Route::clone)).collect();
        Self(Arc::new(Versions {
            current: ArcSwap::new(ModelVersion::new(model, routes, Writers::default())),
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
        self.swap_carrying::<String>(next, []).await
    }

    /// Like [`swap`](Self::swap), and gives `next` the values of these variables and tables of the
    /// version that is serving, which [`Variables::names`](crate::Variables::names) lists. Each goes to the variable of the same name, or else to the one with
    /// the same key in its checkpoint.
    ///
    /// No write of this live model's functions is lost: new calls that write wait while the earlier
    /// ones end and the values are copied. The swap fails if that takes 30 s. If the old version
    /// [persists](crate::Variables::persist) its state and `next` does not, `next` takes over the folder.
    pub async fn swap_carrying<S: Into<String>>(
        &self,
        next: Model,
        variables: impl IntoIterator<Item = S>,
    ) -> Result<()> {
        let (path, names) =
            (next.info().path().to_owned(), variables.into_iter().map(Into::into).collect());
        let swapped = self.0.swap(next, names).instrument(tracing::info_span!("swap", ?path)).await;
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
        let (model, writes) = (current.model.clone(), current.writes.clone());
        self.current.store(Arc::new(ModelVersion { model, routes, writes }));
        batched.push(wanted);
        Ok(current.routes.len())
    }

    async fn swap(&self, model: Model, carried: BTreeSet<String>) -> Result<()> {
        let (batched, mut routes) = (self.batched.lock().await, Vec::new());
        let functions = self.signatures.iter().map(|interface| counterpart(interface, &model));
        let functions = functions.collect::<Result<Vec<_>>>()?;
        let (old, new_variables) = (self.current.load().model.clone(), model.variables());
        let (old_variables, new_store) = (old.variables(), new_variables.0.clone());
        let carried =
            old_variables.0.blocking(move |store| store.counterparts(carried, &new_store)).await?;
        for ((function, output_order), first) in functions.into_iter().zip(&self.signatures) {
            function.replicate_like(&old.signature(first.info.name())?).await;
            function.warm_up(&model).await?;
            routes.push(Route { output_order, ..function.with_route(Route::clone) });
        }
        for BatchedRoute { index, batching } in batched.iter().cloned() {
            routes.push(routes[index].batched(batching).await?);
        }
        let system = model.context().runtime().system.clone();
        let (old_routes, label) =
            (self.current.load().routes.clone(), new_variables.0.label.clone());
        let is_carrying = !carried.is_empty();
        if is_carrying {
            let hold = WriteHold::new(self);
            let (ended, host) = (hold.earlier.ended(), system.host.clone());
            let (from, to) = (old_variables.clone(), new_variables.clone());
            let carry = async move {
                let carry = async {
                    ended.await;
                    from.carry(&to, carried).await
                };
                host.timeout(CARRY_LIMIT, carry).await.unwrap_or_else(|| {
                    Err(error!(
                        DeadlineExceeded,
                        "the state was still being written or copied after {CARRY_LIMIT:?}"
                    ))
                })
            };
            system.attached(carry).await?;
            hold.release(model, routes, Writers::default());
        } else {
            self.current.store(ModelVersion::new(model, routes, Writers::default()));
        }
        system.host.record_model(&label, ModelEvent::Swapped);
        self.swapped.notify_waiters();
        if is_carrying {
            // The folder must follow the state even if this future is dropped.
            let (old, runtime) = (old_variables.clone(), old_variables.0.runtime.clone());
            let hand_over = async move {
                runtime.checkpointers.hand_over(&old, &new_variables).await;
                Ok(())
            };
            let _ = system.detached(hand_over).await;
        }
        // Freeing the old version takes time, so a loader thread does it. If the runtime has shut
        // down, it happens here instead.
        let free = move || {
            drop((old, old_routes, old_variables));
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
