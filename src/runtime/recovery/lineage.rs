//! Computes a handle's tensor again after a crash, from the calls that gave it.
//!
//! A lineage holds no memory on any device. It is bounded: when it has grown long, the handle's value
//! is copied to the host in the background, and takes the lineage's place.

use std::collections::BTreeMap;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, OnceLock, Weak};

use futures::FutureExt;
use futures::future::try_join_all;
use parking_lot::Mutex;

use crate::device::{Argument, Lineage, Pending, TensorHandle, WeakHandle};
use crate::error::{Code, Error, Result, ensure, error};
use crate::runtime::context::RuntimeContext;
use crate::runtime::replicas::ReplicaSet;
use crate::tensor::{Reservation, Tensor};

/// The most calls in a row that stand between a handle and a copy.
const MAX_DEPTH: usize = 64;
/// The most bytes of inputs that those calls hold, unless a copy would be larger.
const MAX_INPUT_BYTES: u64 = 16 << 20;
/// A tensor up to this size that cannot be computed again is copied at once.
const SMALL_BYTES: u64 = 64 << 10;
/// How often a restoration is begun again because a crash took what it had computed.
const MAX_ATTEMPTS: usize = 4;

const NO_ROOM: &str = "half of the memory budget was in use, so its lineage was not kept";

/// Orders the calls, each after those that gave its inputs.
static CALLS: AtomicU64 = AtomicU64::new(0);

/// The origin of one handle's value. It outlives the handle if later handles come from it.
struct Origin {
    runtime: Arc<RuntimeContext>,
    handle: WeakHandle,
    source: Mutex<Source>,
    is_being_copied: AtomicBool,
    restoring: tokio::sync::Mutex<()>,
}

#[derive(Clone)]
enum Source {
    /// The value cannot be had again, for this reason.
    Unknown(&'static str),
    Copy(Tensor, #[expect(dead_code, reason = "it counts the tensor")] Arc<Reservation>),
    Call(Arc<RecordedCall>, usize),
}

struct RecordedCall {
    number: u64,
    function: Arc<ReplicaSet>,
    inputs: Vec<Input>,
    /// The version of the variables that the call read, if it read any.
    version: Option<u64>,
    outputs: OnceLock<Vec<Weak<Origin>>>,
    /// The calls, and their bytes of inputs, on the longest way back to a copy.
    depth: usize,
    bytes: u64,
    _charge: Reservation,
}

enum Input {
    Tensor(Tensor),
    Handle(Arc<Origin>),
}

fn bytes_of(handle: &TensorHandle) -> u64 {
    (handle.shape().iter().product::<usize>() * handle.dtype().footprint()) as u64
}

/// Lineages leave half of the budget to the calls, since they can do without.
fn reserve_spare(runtime: &RuntimeContext, bytes: u64) -> Option<Reservation> {
    let budget = &runtime.cpu.budget;
    let is_spare =
        budget.limit().is_none_or(|limit| budget.used().saturating_add(bytes) <= limit / 2);
    is_spare.then(|| budget.reserve(bytes).ok()).flatten()
}

impl Origin {
    /// The handle's origin. One that has none is given this source.
    fn of(runtime: &Arc<RuntimeContext>, handle: &TensorHandle, source: Source) -> Arc<Self> {
        if handle.lineage().is_none() {
            let (is_being_copied, restoring) = Default::default();
            let (runtime, weak, source) = (runtime.clone(), handle.downgrade(), source.into());
            handle.set_lineage(Arc::new(Self {
                runtime,
                handle: weak,
                source,
                is_being_copied,
                restoring,
            }));
        }
        Self::of_protected(handle).expect("it has just been given one")
    }

    fn of_input(runtime: &Arc<RuntimeContext>, handle: &TensorHandle) -> Arc<Self> {
        Self::of(runtime, handle, Source::Unknown("the model that made it has recovery off"))
    }

    fn of_protected(handle: &TensorHandle) -> Option<Arc<Self>> {
        let lineage: Arc<dyn std::any::Any + Send + Sync> = handle.lineage()?.clone();
        lineage.downcast().ok()
    }

    fn source(&self) -> Source {
        self.source.lock().clone()
    }

    fn set_source(&self, source: Source) {
        let _dropped_unlocked = std::mem::replace(&mut *self.source.lock(), source);
    }

    /// Cuts the lineage short, without making any caller wait.
    fn copy_in_background(self: Arc<Self>, handle: &TensorHandle) {
        let Ok(value) = handle.value() else { return };
        if value.device_buffer().is_none() {
            return self.keep_copy(&value);
        }
        self.is_being_copied.store(true, Relaxed);
        self.runtime.system.host.clone().spawn(async move {
            match value.fetch_to_host().await {
                Ok(tensor) => self.keep_copy(&tensor),
                // The lineage is needed now more than ever.
                Err(error) if error.code() == Code::Unavailable => {}
                Err(_) => self.set_source(Source::Unknown(
                    "its lineage grew too long, and it cannot be copied",
                )),
            }
            self.is_being_copied.store(false, Relaxed);
        });
    }

    async fn bring_back(self: Arc<Self>) -> Result<()> {
        let _only_one = self.restoring.lock().await;
        let mut attempts = 0;
        while let Some(handle) = self.handle.upgrade().filter(TensorHandle::is_lost) {
            let Err(loss) = handle.value() else { break };
            let outcome = match self.source() {
                Source::Unknown(reason) => Err(unknown(reason)),
                Source::Copy(tensor, _) => {
                    handle.replace_with(self.put_back(&handle, tensor).await);
                    Ok(())
                }
                Source::Call(call, _) => recompute(call).await,
            };
            attempts += 1;
            match outcome {
                Err(error) if error.code() == Code::FailedPrecondition => {
                    return Err(error!(DataLoss, "{}, and {}", loss.message(), error.message()));
                }
                Err(error) if error.code() != Code::DataLoss || attempts >= MAX_ATTEMPTS => {
                    return Err(error.within("a handle's tensor cannot be computed again"));
                }
                _ => {}
            }
        }
        Ok(())
    }

    /// Puts the value on the successor of the handle's device, or else leaves it on the host.
    async fn put_back(&self, handle: &TensorHandle, tensor: Tensor) -> Argument {
        let devices = self.runtime.system.snapshot();
        let Some(device) = devices.named(handle.device().name()).filter(|it| it.is_serving())
        else {
            return tensor.into();
        };
        let uploaded = device.upload(tensor.clone()).await;
        uploaded
            .and_then(|it| TensorHandle::new(device, it, false))
            .map_or(tensor.into(), Argument::Handle)
    }
}

impl Lineage for Origin {
    fn restore(self: Arc<Self>) -> Pending<()> {
        self.runtime.system.detached(self.clone().bring_back())
    }

    fn keep_copy(&self, tensor: &Tensor) {
        if !matches!(self.source(), Source::Copy(..)) {
            let charge = reserve_spare(&self.runtime, tensor.footprint() as u64);
            let copy = charge.map(|charge| Source::Copy(tensor.clone(), charge.into()));
            self.set_source(copy.unwrap_or(Source::Unknown(NO_ROOM)));
        }
    }
}

/// An error for a lineage that cannot give the value, however often it is tried.
fn unknown(reason: &str) -> Error {
    Error::new(Code::FailedPrecondition, reason)
}

/// Where an argument of a call that is made again comes from.
enum Operand {
    Ready(Argument),
    Output { call: u64, index: usize },
}

/// Makes a call again, after the calls that gave those of its inputs that are gone too.
async fn recompute(last: Arc<RecordedCall>) -> Result<()> {
    let (mut steps, mut last_readers) = (BTreeMap::new(), BTreeMap::new());
    // The latest call is taken first, so its inputs' last reader is the first to name them.
    let mut unseen = BTreeMap::from([(last.number, last)]);
    while let Some((number, call)) = unseen.pop_last() {
        let mut operands = Vec::new();
        for input in &call.inputs {
            let origin = match input {
                Input::Handle(origin) => origin,
                Input::Tensor(tensor) => {
                    operands.push(Operand::Ready(tensor.clone().into()));
                    continue;
                }
            };
            operands.push(
                match (origin.handle.upgrade().filter(|it| it.value().is_ok()), origin.source()) {
                    (Some(handle), _) => Operand::Ready(handle.into()),
                    (None, Source::Copy(tensor, _)) => Operand::Ready(tensor.into()),
                    (None, Source::Unknown(reason)) => {
                        return Err(unknown(&format!(
                            "so is a tensor that it came from ({reason})"
                        )));
                    }
                    (None, Source::Call(earlier, index)) => {
                        let call = earlier.number;
                        last_readers.entry(call).or_insert(number);
                        unseen.insert(call, earlier);
                        Operand::Output { call, index }
                    }
                },
            );
        }
        steps.insert(number, (call, operands));
    }
    let mut results = BTreeMap::<u64, Vec<Argument>>::new();
    for (number, (call, operands)) in steps {
        let argument = |operand| match operand {
            Operand::Ready(argument) => argument,
            Operand::Output { call, index } => results[&call][index].clone(),
        };
        let outputs = call.make_again(operands.into_iter().map(argument).collect()).await?;
        results.retain(|call, _| last_readers.get(call) > Some(&number));
        results.insert(number, outputs);
    }
    Ok(())
}

impl RecordedCall {
    /// Also gives the results to those of the call's handles that have lost theirs.
    async fn make_again(&self, arguments: Vec<Argument>) -> Result<Vec<Argument>> {
        let prepared = self.function.prepared();
        let ensure_unwritten = || {
            ensure!(
                self.version.is_none() || self.version == prepared.variable_store.barrier.version(),
                FailedPrecondition,
                "the variables that {:?} read for it may have been written since",
                prepared.name
            );
            Ok(())
        };
        ensure_unwritten()?;
        let results = prepared
            .system()
            .replay(&prepared.name, arguments, true, self.function.clone())
            .await?;
        ensure_unwritten()?;
        for (origin, result) in self.outputs.get().into_iter().flatten().zip(&results) {
            let handle = origin.upgrade().and_then(|origin| origin.handle.upgrade());
            handle
                .filter(TensorHandle::is_lost)
                .inspect(|handle| handle.replace_with(result.clone()));
        }
        Ok(results)
    }
}

/// A call in progress whose results stay on their devices.
pub struct Recording {
    function: Arc<ReplicaSet>,
    inputs: Vec<Input>,
    version: Option<u64>,
}

impl Recording {
    /// Returns `None` if the function's model has recovery off.
    pub fn begin(function: &Arc<ReplicaSet>, arguments: &[Argument]) -> Option<Self> {
        let store = &function.prepared().variable_store;
        store.journal.as_ref()?;
        let input = |argument: &Argument| match argument {
            Argument::Tensor(tensor) => Input::Tensor(tensor.clone()),
            Argument::Handle(handle) => match handle.value() {
                Ok(tensor) if handle.device().is_in_process() => Input::Tensor(tensor),
                _ => Input::Handle(Origin::of_input(&store.runtime, handle)),
            },
        };
        let reads = !function.prepared().usage.used.is_empty();
        let version = reads.then(|| store.barrier.version()).flatten();
        Some(Self {
            function: function.clone(),
            inputs: arguments.iter().map(input).collect(),
            version,
        })
    }

    /// Gives each result its lineage.
    pub fn finish(self, results: &[Argument]) {
        let handles = Vec::from_iter(results.iter().filter_map(Argument::handle));
        let prepared = self.function.prepared().clone();
        let (runtime, reads) = (&prepared.variable_store.runtime, !prepared.usage.used.is_empty());
        let call = if handles.iter().all(|handle| handle.device().is_in_process()) {
            Err(NO_ROOM)
        } else if prepared.writes() || prepared.has_hidden_state {
            Err("the call that made it was not pure")
        } else if reads
            && (self.version.is_none() || self.version != prepared.variable_store.barrier.version())
        {
            Err("the variables that it came from were being written")
        } else {
            self.record()
        };
        let own_bytes: u64 = handles.iter().copied().map(bytes_of).sum();
        let is_long = call
            .as_ref()
            .is_ok_and(|it| it.depth >= MAX_DEPTH || it.bytes >= MAX_INPUT_BYTES.max(own_bytes));
        let mut outputs = Vec::new();
        for (index, handle) in handles.into_iter().enumerate() {
            let source = match &call {
                Ok(call) if prepared.is_deterministic[index] => Source::Call(call.clone(), index),
                Ok(_) => Source::Unknown("it came from a random op or a clock"),
                Err(reason) => Source::Unknown(reason),
            };
            let is_repeatable = matches!(source, Source::Call(..));
            let origin = Origin::of(runtime, handle, source);
            outputs.push(if is_repeatable { Arc::downgrade(&origin) } else { Weak::new() });
            let is_at_risk = (reads || !is_repeatable) && bytes_of(handle) <= SMALL_BYTES;
            if (is_long || is_at_risk) && !handle.device().is_in_process() {
                origin.copy_in_background(handle);
            }
        }
        _ = call.map(|call| call.outputs.set(outputs));
    }

    fn record(self) -> Result<Arc<RecordedCall>, &'static str> {
        let Self { function, inputs, version } = self;
        let (mut own_bytes, mut depth, mut bytes) =
            (size_of::<(RecordedCall, Origin)>() as u64, 0, 0);
        for input in &inputs {
            match input {
                Input::Tensor(tensor) => own_bytes += tensor.footprint() as u64,
                Input::Handle(origin) if origin.is_being_copied.load(Relaxed) => {}
                Input::Handle(origin) => {
                    if let Source::Call(earlier, _) = origin.source() {
                        (depth, bytes) = (earlier.depth.max(depth), earlier.bytes.max(bytes));
                    }
                }
            }
        }
        let _charge =
            reserve_spare(&function.prepared().variable_store.runtime, own_bytes).ok_or(NO_ROOM)?;
        let (number, depth, bytes) = (CALLS.fetch_add(1, Relaxed), depth + 1, bytes + own_bytes);
        Ok(Arc::new(RecordedCall {
            number,
            function,
            inputs,
            version,
            outputs: OnceLock::new(),
            depth,
            bytes,
            _charge,
        }))
    }
}

/// Keeps the tensor that a handle was made from, unless the device has it in the host's memory.
pub fn protect_upload(runtime: &Arc<RuntimeContext>, handle: &TensorHandle, tensor: &Tensor) {
    let origin = Origin::of(runtime, handle, Source::Unknown(NO_ROOM));
    if !handle.device().is_in_process() {
        origin.keep_copy(tensor);
    }
}

/// An argument's value, unless it has to be [fetched](copy_to_host).
pub(super) fn value_on_host(argument: &Argument) -> Option<Tensor> {
    argument.value().ok().filter(|value| value.device_buffer().is_none()).or_else(|| {
        match Origin::of_protected(argument.handle()?)?.source() {
            Source::Copy(tensor, _) => Some(tensor),
            _ => None,
        }
    })
}

/// Gives each handle among the arguments a copy on the host.
pub(super) fn copy_to_host(runtime: &Arc<RuntimeContext>, arguments: &[Argument]) -> Pending<()> {
    let far =
        arguments.iter().filter(|it| value_on_host(it).is_none()).filter_map(Argument::handle);
    let copy = |handle: &TensorHandle| {
        let (origin, handle) = (Origin::of_input(runtime, handle), handle.clone());
        async move {
            let tensor = handle.fetch().await?;
            let charge = origin.runtime.cpu.budget.reserve(tensor.footprint() as u64)?;
            origin.set_source(Source::Copy(tensor, charge.into()));
            Ok(())
        }
    };
    runtime.system.detached(try_join_all(far.map(copy)).map(|copied| copied.map(drop)))
}
