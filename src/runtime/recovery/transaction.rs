//! Admits a call that writes, and commits it to the journal when it has ended.

use std::sync::Arc;
use std::time::{Duration, Instant};

use super::lineage;
use crate::actors::{CallOutput, CallRequest, Claim, Executable, Protection, Transaction};
use crate::device::{Argument, TensorHandle, VariableLease};
use crate::error::{Code, Error, Result};
use crate::runtime::function_source::{FunctionSource, Redo};
use crate::runtime::replicas::PreparedFunction;
use crate::runtime::variable_store::VariableStore;
use crate::runtime::variable_store::journal::{Entry, Gap, Journal};
use crate::tensor::{DType, Reservation, Tensor};

/// The least time for which a run may go on after its caller has given up.
const MIN_GRACE: Duration = Duration::from_millis(250);
/// A call that fails is journaled if a snapshot, which is more exact, would take longer than this.
const CHEAP_SNAPSHOT: Duration = Duration::from_millis(10);

/// How one attempt's writes are kept safe.
enum Mode {
    Journaled,
    /// The variables are in the host's memory, and nothing can cut the run short.
    InProcess,
    /// They are not kept safe, because the call has this.
    Unrecoverable(Arc<str>),
}

impl PreparedFunction {
    /// Returns the request if it may run on the executable now. Otherwise the request goes back to its
    /// router later, or fails.
    #[inline]
    pub fn protect(&self, request: CallRequest, executable: &Executable) -> Option<CallRequest> {
        match &self.variable_store.journal {
            Some(journal) if self.writes() => self.admit(journal, request, executable),
            _ => Some(request),
        }
    }

    fn admit(
        &self,
        journal: &Journal,
        mut request: CallRequest,
        executable: &Executable,
    ) -> Option<CallRequest> {
        // The mode is found again under the lock, since a snapshot may have changed it.
        let mode = loop {
            let mode = self.mode(journal, &request, executable);
            let is_ordered = matches!(mode, Mode::Journaled);
            if request.write_lock.as_ref().is_some_and(|lock| lock.claim.is_ordered == is_ordered) {
                break mode;
            }
            let claim = Claim { footprint: self.footprint.clone(), is_ordered };
            request = self.system().lock_for(&journal.locks, claim, request)?;
        };
        request.protection = match mode {
            Mode::Journaled => return self.begin(journal, request, executable),
            Mode::InProcess => Protection::OutlivesCrash,
            Mode::Unrecoverable(obstacle) => {
                let (name, mut log) = (&self.name, journal.log());
                let is_known = |name: &String| matches!(log.gap(name), Some(Gap::Unrecoverable(_)));
                if !self.usage.written.iter().all(is_known) {
                    let reason = format!(
                        "a call of {name:?} that wrote it cannot be replayed: it has {obstacle}"
                    );
                    log.add_gap(&self.usage.written, &Gap::Unrecoverable(reason.into()));
                }
                Protection::None
            }
        };
        Some(request)
    }

    fn mode(&self, journal: &Journal, request: &CallRequest, executable: &Executable) -> Mode {
        let is_untracked = || {
            let log = journal.log();
            !self.usage.written.iter().any(|name| log.tracks(name))
        };
        let is_opaque =
            |it: &Argument| matches!(it.dtype_and_shape().0, DType::Variant | DType::Resource);
        match &self.redo {
            _ if self.is_builtin && executable.can_outlive_crash() && is_untracked() => {
                Mode::InProcess
            }
            Redo::Never(obstacle) => Mode::Unrecoverable(obstacle.clone()),
            _ if request.arguments.iter().any(is_opaque) => {
                Mode::Unrecoverable("a variant or a resource as an input".into())
            }
            Redo::ByReplay | Redo::ByValue => Mode::Journaled,
        }
    }

    /// Gives the request its transaction, once the journal is ready for the call.
    fn begin(
        &self,
        journal: &Journal,
        mut request: CallRequest,
        executable: &Executable,
    ) -> Option<CallRequest> {
        let (store, system) = (&self.variable_store, self.system());
        let inputs = request.arguments.iter().filter(|_| self.redo == Redo::ByReplay);
        let Some(inputs) = inputs.map(lineage::value_on_host).collect::<Option<Vec<_>>>() else {
            let fetched = lineage::copy_to_host(&store.runtime, &request.arguments);
            system.defer(request, |request| async { resume(request, fetched.await) });
            return None;
        };
        let log = journal.log();
        let (can_take, is_empty) = (log.can_take(&self.footprint), log.is_empty());
        let fetch_time = log.fetch_time(&self.footprint);
        drop(log);
        let charge = match store.budget().reserve(Entry::bytes_for(&inputs)) {
            Ok(charge) if can_take => charge,
            Err(error) if is_empty => {
                request.fail(error.within("the call's inputs cannot be journaled"));
                return None;
            }
            charged => {
                // The snapshot needs the call's own variables.
                request.write_lock = None;
                let taken = store.take_snapshot(self.footprint.clone(), charged.is_err());
                system.defer(request, |request| async { resume(request, taken.await) });
                return None;
            }
        };
        request.protection = Protection::Journaled(Box::new(CallTransaction {
            store: store.clone(),
            function: self.source.clone(),
            inputs: Some((inputs, charge)),
            leases: if self.redo == Redo::ByValue { executable.uses.clone() } else { Vec::new() },
            is_on_one_device: executable.parts.len() == 1,
            fetch_time,
            began: system.host.now(),
        }));
        Some(request)
    }
}

fn resume(request: CallRequest, outcome: Result<()>) {
    match outcome {
        Ok(()) => request.reroute(),
        Err(error) => request.fail(error),
    }
}

struct CallTransaction {
    store: Arc<VariableStore>,
    function: Arc<FunctionSource>,
    /// The commit takes these.
    inputs: Option<(Vec<Tensor>, Reservation)>,
    /// A call that is journaled by value checks these once more when it has the values.
    leases: Vec<Arc<VariableLease>>,
    is_on_one_device: bool,
    /// How long it takes to copy what the call writes, and so about how long to undo the call.
    fetch_time: Duration,
    began: Instant,
}

impl CallTransaction {
    /// Journals the values that the call has written, or else undoes it. This blocks.
    fn commit_values(&self, results: &[Argument]) -> Result<()> {
        let written = &self.function.usage.written;
        let copied = self.store.copy_off_devices(written);
        // Once the call has been committed, nothing could make its results again.
        let has_lost_result =
            results.iter().filter_map(Argument::handle).any(TensorHandle::is_lost);
        let mut log = self.store.own_journal().log();
        let error = match copied {
            _ if has_lost_result || self.leases.iter().any(|lease| lease.is_over()) => {
                Error::recovery_needed()
            }
            Ok(values) => {
                log.set(values);
                return Ok(());
            }
            Err(error) => error,
        };
        drop(log);
        self.store.roll_back(written);
        Err(error)
    }
}

impl Transaction for CallTransaction {
    fn grace(&self) -> Duration {
        MIN_GRACE.max(self.fetch_time)
    }

    fn commit(&mut self, failure: Option<&Error>, is_intact: &dyn Fn() -> bool) -> bool {
        let (inputs, took) =
            (self.inputs.take(), self.store.runtime.system.host.now() - self.began);
        // Otherwise a stream of bad inputs would have a large table fetched over and over.
        let is_worth_replaying = |error: &Error| {
            error.code() == Code::InvalidArgument
                && self.is_on_one_device
                && self.fetch_time > CHEAP_SNAPSHOT
        };
        let mut log = self.store.own_journal().log();
        if !is_intact() {
            return false;
        }
        match inputs.filter(|_| self.function.redo == Redo::ByReplay) {
            Some(inputs) if failure.is_none_or(is_worth_replaying) => {
                log.push(Entry::call(self.function.clone(), inputs, failure.is_some(), took));
            }
            _ if failure.is_some() => log.add_gap(&self.function.usage.written, &Gap::FailedCall),
            _ => {}
        }
        drop(log);
        self.store.keep_up();
        true
    }

    fn acknowledge(self: Box<Self>, request: CallRequest, output: CallOutput) {
        if self.function.redo == Redo::ByReplay {
            drop(self);
            return request.finish(Ok(output));
        }
        self.store.runtime.system.host.clone().spawn_blocking(move || {
            let outcome = self.commit_values(&output.results);
            drop(self);
            match outcome {
                Ok(()) => request.finish(Ok(output)),
                Err(error) if error.needs_recovery() || error.is_interruption() => {
                    let cause = "a device went before the call's writes had been copied";
                    request.retry(Error::new(Code::Unavailable, cause));
                }
                Err(error) => request.fail(error),
            }
        });
    }
}
