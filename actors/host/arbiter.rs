//! Where actors run: on a thread of ours, on the caller's `LocalSet`, or in a simulation.
//!
//! Our thread is a plain one with a `LocalSet`, because actix's `Arbiter` needs actix's `System`,
//! cannot be started from inside tokio, and leaves no room for the spin.

use std::panic::AssertUnwindSafe;
use std::sync::Arc;
use std::thread::{self, JoinHandle};
use std::time::Duration;

use actix::{Actor, Addr, Context};
use futures::FutureExt;
use tokio::runtime::Builder;
use tokio::sync::{mpsc, oneshot};
use tokio::task::{LocalSet, spawn_local};

use super::Host;
use super::spin::{Spinner, with_yielding};
use crate::actors::simulator::LocalTask;
use crate::error::{Error, Result, catch_panic, error};
use crate::pool::mark_runtime_thread;

/// Declares messages that have no reply of actix's kind.
macro_rules! one_way {
    ($($message:ty),+) => {$(
        impl actix::Message for $message {
            type Result = ();
        }
    )+};
}

pub(crate) use one_way;

/// A thread that hosts actors. Dropping it drops them and joins the thread.
pub struct Arbiter {
    spawner: Spawner,
    stop: Option<oneshot::Sender<()>>,
    thread: Option<JoinHandle<()>>,
}

/// Starts actors from any thread.
#[derive(Clone)]
pub struct Spawner {
    /// The queue to the actors' thread. A simulation has none, and spawns the tasks itself.
    tasks: Option<mpsc::UnboundedSender<LocalTask>>,
    pub spinner: Arc<Spinner>,
    /// Provides the actors' timers, and runs their blocking work.
    pub host: Host,
}

async fn serve(mut tasks: mpsc::UnboundedReceiver<LocalTask>) {
    while let Some(task) = tasks.recv().await {
        spawn_local(task());
    }
}

impl Arbiter {
    pub fn start(name: &str) -> Result<Self> {
        Self::start_with(name, Spinner::default())
    }

    pub(super) fn start_with(name: &str, spinner: Spinner) -> Result<Self> {
        let failed = |cause| error!(ResourceExhausted, "cannot start the thread {name}: {cause}");
        let mut builder = Builder::new_current_thread();
        builder.enable_time().thread_name("tc-loader").on_thread_start(mark_runtime_thread);
        let runtime =
            builder.thread_keep_alive(Duration::from_millis(100)).build().map_err(failed)?;
        let ((tasks, queue), (stop, stopped)) = (mpsc::unbounded_channel(), oneshot::channel());
        let spawner = Spawner {
            tasks: Some(tasks),
            spinner: Arc::new(spinner),
            host: Host::Real(runtime.handle().clone()),
        };
        let spinner = spawner.spinner.clone();
        let host = move || {
            mark_runtime_thread();
            let local = LocalSet::new();
            local.spawn_local(serve(queue));
            runtime.block_on(spinner.drive(local.run_until(stopped.map(drop))));
            // Actors' timers must be dropped inside their runtime.
            let _inside = runtime.enter();
            drop(local);
        };
        let thread = thread::Builder::new().name(name.to_owned()).spawn(host).map_err(failed)?;
        Ok(Self { spawner, stop: Some(stop), thread: Some(thread) })
    }

    pub fn spawner(&self) -> &Spawner {
        &self.spawner
    }
}

impl Drop for Arbiter {
    fn drop(&mut self) {
        self.stop.take();
        if let Some(Err(payload)) = self.thread.take().map(JoinHandle::join) {
            tracing::error!(error = %Error::from_panic(&*payload), "an actor thread failed");
        }
    }
}

impl Spawner {
    /// Starts actors on the `LocalSet` that is running the caller. The spinner is never awake, so
    /// nobody spins.
    pub(super) fn on_current_local_set(host: Host) -> Result<Self> {
        let (tasks, queue) = mpsc::unbounded_channel();
        // tokio has no way to ask whether a `LocalSet` is running, other than to panic.
        let spawned = catch_panic(|| spawn_local(serve(queue)));
        spawned.map_err(|_| {
            error!(FailedPrecondition, "start_local must be awaited inside a tokio LocalSet")
        })?;
        Ok(Self { tasks: Some(tasks), spinner: Arc::default(), host })
    }

    pub(super) fn simulated(host: Host) -> Self {
        Self { tasks: None, spinner: Arc::default(), host }
    }

    /// Starts an actor, to which messages can be sent at once.
    ///
    /// actix's own `Supervisor` does not survive a panic, so the actor is polled under a guard.
    /// `on_panic` is called after a panic. That closure is dropped last, however the actor ends,
    /// and also if the actor never starts.
    pub fn start<A: Actor<Context = Context<A>> + Send>(
        &self,
        actor: A,
        on_panic: impl Fn(Error) + Send + 'static,
    ) -> Addr<A> {
        // A capacity would bound nothing, since messages go by `do_send`. Gates bound the runs.
        let (sender, mailbox) = actix::dev::channel::channel(0);
        let guarded = move || async move {
            let mut running = Box::pin(Context::with_receiver(mailbox).into_future(actor));
            if let Err(payload) = AssertUnwindSafe(with_yielding(&mut running)).catch_unwind().await
            {
                on_panic(Error::from_panic(&*payload));
            }
            catch_panic(|| drop(running)).unwrap_or_else(on_panic);
        };
        // If the host is gone the task is dropped here, and with it every message to the actor.
        let task: LocalTask = Box::new(move || guarded().boxed_local());
        match &self.host {
            Host::Simulated { simulator, owner } => simulator.spawn(owner.as_ref(), task),
            Host::Real(_) => drop(self.tasks.as_ref().map(|tasks| tasks.send(task))),
        }
        Addr::new(sender)
    }
}

#[cfg(test)]
mod tests {
    use std::time::Instant;

    use actix::{AsyncContext, Handler};

    use super::*;

    /// How many messages actix handles before it yields.
    const MAILBOX_BATCH: usize = 256;

    struct JobRunner;

    type Job = Box<dyn FnOnce(&mut Context<JobRunner>) + Send>;

    struct Do(Job);

    one_way!(Do);

    impl Actor for JobRunner {
        type Context = Context<Self>;
    }

    impl Handler<Do> for JobRunner {
        type Result = ();

        fn handle(&mut self, Do(job): Do, context: &mut Context<Self>) {
            job(context);
        }
    }

    /// Keeps the mailbox from running empty, as a gate with a queue does, until the alarm has rung
    /// or too many messages have gone by. Then it reports how many have.
    fn flood(count: usize, mut alarm: oneshot::Receiver<()>, report: oneshot::Sender<usize>) -> Do {
        Do(Box::new(move |context| {
            let start = Instant::now();
            while start.elapsed() < Duration::from_micros(20) {}
            if alarm.try_recv().is_ok() || count == 100 * MAILBOX_BATCH {
                return report.send(count).unwrap();
            }
            context.address().do_send(flood(count + 1, alarm, report));
        }))
    }

    #[test]
    fn a_mailbox_that_is_never_empty_does_not_hold_up_the_threads_timers() {
        let arbiter = Arbiter::start("flooded").unwrap();
        let (actor, host) =
            (arbiter.spawner().start(JobRunner, drop), arbiter.spawner().host.clone());
        let ((fire, alarm), (report, reported)) = (oneshot::channel(), oneshot::channel());
        actor.do_send(Do(Box::new(move |context| {
            host.clone().spawn(async move {
                host.sleep(Duration::from_millis(1)).await;
                let _ = fire.send(());
            });
            context.address().do_send(flood(0, alarm, report));
        })));
        // Each batch takes longer than the sleep, and a slow machine only makes that more so.
        let handled = reported.blocking_recv().unwrap();
        assert!(handled < 8 * MAILBOX_BATCH, "the timer waited for {handled} messages");
    }

    #[test]
    fn an_actor_that_has_panicked_handles_no_more_messages() {
        let arbiter = Arbiter::start("panicking").unwrap();
        let (panics, reports) = crossbeam_channel::unbounded();
        let actor = arbiter.spawner().start(JobRunner, move |error| panics.send(error).unwrap());
        let (handled, outcome) = oneshot::channel();
        actor.do_send(Do(Box::new(|context| {
            context.address().do_send(Do(Box::new(|_| handled.send(()).unwrap())));
            panic!("a drill");
        })));
        assert!(outcome.blocking_recv().is_err(), "the next message was handled");
        let reports = Vec::from_iter(reports);
        assert!(
            matches!(&reports[..], [only] if only.message().contains("a drill")),
            "{reports:?}"
        );
    }
}
