//! A graph compiled on its model's device, and compiled again whenever the model moves.

use std::sync::Arc;

use arc_swap::ArcSwapOption;
use futures::FutureExt;
use parking_lot::Mutex;

use super::home::{Home, Resident};
use super::interface::Interface;
use crate::actors::{Instance, Job, Request};
use crate::error::Result;
use crate::graph::Graph;
use crate::optimize::Usage;

pub struct Routine {
    resident: Arc<Resident>,
    /// To draft the graph again. Keeping the graph itself would keep a frozen model's weights
    /// twice.
    interface: Arc<Interface>,
    uses_state: bool,
    writes: bool,
    binding: ArcSwapOption<Binding>,
    /// The latest search for a device. All the calls that need one share it, and it outlives
    /// their deadlines, or calls with short ones would never see it finish.
    rebinding: Mutex<Option<Job>>,
}

struct Binding {
    home: Arc<Home>,
    instance: Instance,
}

impl Routine {
    pub async fn compile(
        resident: Arc<Resident>,
        interface: Arc<Interface>,
        graph: Graph,
    ) -> Result<Arc<Self>> {
        let Usage { used, written } = Usage::of(&graph);
        let uses_state = used.iter().any(|name| !resident.source.is_frozen(name));
        let routine = Self {
            resident,
            interface,
            uses_state,
            writes: !written.is_empty(),
            binding: ArcSwapOption::empty(),
            rebinding: Mutex::new(None),
        };
        routine.bind(Some(graph)).await?;
        Ok(Arc::new(routine))
    }

    /// Sends the request straight to the device, or else by way of finding one.
    pub fn start(self: &Arc<Self>, request: Request) {
        if let Some(request) = self.submit(request) {
            let routine = self.clone();
            self.resident.fleet().defer(request, |request| routine.rebind_and_submit(request));
        }
    }

    /// Hands the request back if the device takes no more runs.
    fn submit(&self, request: Request) -> Option<Request> {
        let Some(binding) = &*self.binding.load() else { return Some(request) };
        binding.instance.submit(request, || {
            if self.writes {
                binding.home.note_write();
            }
        })
    }

    async fn rebind_and_submit(self: Arc<Self>, mut request: Request) {
        // A search that began before this call may have missed a device that has joined since.
        let mut may_be_stale = true;
        loop {
            let (search, is_new) = self.search();
            match search.await {
                Err(_) if std::mem::take(&mut may_be_stale) && !is_new => {}
                Err(error) => return request.finish(Err(error)),
                Ok(()) => match self.submit(request) {
                    Some(refused) => request = refused,
                    None => return,
                },
            }
        }
    }

    /// The search in progress, or else a new one.
    fn search(self: &Arc<Self>) -> (Job, bool) {
        let mut latest = self.rebinding.lock();
        if let Some(search) =
            latest.clone().filter(|search| search.clone().now_or_never().is_none())
        {
            return (search, false);
        }
        let routine = self.clone();
        let search = self.resident.fleet().spawn(async move { routine.bind(None).await });
        (latest.insert(search).clone(), true)
    }

    /// Makes sure of a binding to a device that is serving.
    async fn bind(&self, mut drafted: Option<Graph>) -> Result<()> {
        loop {
            let home = self.resident.home().await?;
            if self.binding.load().as_ref().is_some_and(|binding| Arc::ptr_eq(&binding.home, &home))
            {
                return Ok(());
            }
            if let Some(loss) = home.lost.as_ref().filter(|_| self.uses_state) {
                return Err(loss.clone());
            }
            let (source, interface) = (self.resident.source.clone(), self.interface.clone());
            let graph = match drafted.take() {
                Some(graph) => graph,
                None => {
                    self.resident.fleet().blocking(move || source.draft_again(&interface)).await?
                }
            };
            match self.resident.compile(&home, self.interface.info.name(), graph).await {
                Ok(instance) => self.binding.store(Some(Arc::new(Binding { home, instance }))),
                Err(_) if home.was_withdrawn() => {}
                Err(error) => return Err(error),
            }
        }
    }
}
