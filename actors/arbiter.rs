//! A thread that hosts actors.
//!
//! It is a plain thread with a `LocalSet`, not an actix `Arbiter`: that needs a `System`, cannot
//! be started from inside tokio, and leaves no room for the spin.

use std::sync::Arc;
use std::thread::{self, JoinHandle, ThreadId};
use std::time::Duration;

use tokio::runtime::{Builder, Handle};
use tokio::sync::{mpsc, oneshot};
use tokio::task::LocalSet;

use super::spin::Vigil;
use crate::error::{Error, Result, error};

type Task = Box<dyn FnOnce() + Send>;

/// Dropping it drops its actors and joins its thread.
pub struct Arbiter {
    spawner: Spawner,
    stop: Option<oneshot::Sender<()>>,
    thread: Option<JoinHandle<()>>,
}

/// Starts things on an [`Arbiter`] from any thread.
#[derive(Clone)]
pub struct Spawner {
    tasks: mpsc::UnboundedSender<Task>,
    pub vigil: Arc<Vigil>,
    pub tokio: Handle,
}

impl Arbiter {
    pub fn start(name: &str) -> Result<Self> {
        let failed = |cause| error!(ResourceExhausted, "cannot start the thread {name}: {cause}");
        let mut builder = Builder::new_current_thread();
        let runtime = builder
            .enable_time()
            .thread_name("tc-loader")
            .thread_keep_alive(Duration::from_millis(100))
            .build()
            .map_err(failed)?;
        let ((tasks, mut queue), (stop, stopped)) =
            (mpsc::unbounded_channel::<Task>(), oneshot::channel());
        let spawner = Spawner { tasks, vigil: Arc::default(), tokio: runtime.handle().clone() };
        let vigil = spawner.vigil.clone();
        let serve = move || {
            let local = LocalSet::new();
            local.spawn_local(async move {
                while let Some(task) = queue.recv().await {
                    task();
                }
            });
            runtime.block_on(vigil.keep(local.run_until(async { stopped.await.unwrap_or(()) })));
            // Actors' timers must be dropped inside their runtime.
            let _inside = runtime.enter();
            drop(local);
        };
        let thread = thread::Builder::new().name(name.to_owned()).spawn(serve).map_err(failed)?;
        Ok(Self { spawner, stop: Some(stop), thread: Some(thread) })
    }

    pub fn spawner(&self) -> &Spawner {
        &self.spawner
    }

    pub fn thread_id(&self) -> Option<ThreadId> {
        self.thread.as_ref().map(|thread| thread.thread().id())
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
    /// Starts an actor on the arbiter's thread. Messages can be sent to it at once.
    pub fn start<A: actix::Actor<Context = actix::Context<A>>>(
        &self,
        create: impl FnOnce() -> A + Send + 'static,
    ) -> actix::Addr<A> {
        // The capacity bounds nothing, since messages go by `do_send`. The gate bounds runs.
        let (sender, receiver) = actix::dev::channel::channel(0);
        let start = move || drop(actix::Context::with_receiver(receiver).run(create()));
        // If the arbiter is gone, the mailbox is dropped here, and so is every message sent to it.
        let _ = self.tasks.send(Box::new(start));
        actix::Addr::new(sender)
    }
}
