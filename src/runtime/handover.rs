//! Holds a live model's writing calls while its state is carried to the next version.

use std::sync::{Arc, Weak};

use tokio::sync::SetOnce;
use tokio_util::sync::{CancellationToken, DropGuard};

use super::function::{NewCall, Route};
use super::interface::Interface;
use crate::actors::simulator::ModelLabel;
use crate::actors::{CallHandle, CallOutput, CallRequest, CapacityWaker, LatencyEstimator, Router};
use crate::error::Result;

/// Counts the writing calls of one version: each holds a clone until it has been answered.
#[derive(Clone)]
pub struct Writers(Arc<(CancellationToken, DropGuard)>);

impl Default for Writers {
    fn default() -> Self {
        let ended = CancellationToken::new();
        Self(Arc::new((ended.clone(), ended.drop_guard())))
    }
}

/// Waits for a version's writing calls without counting as one.
pub struct WritersWatch(CancellationToken, Weak<(CancellationToken, DropGuard)>);

impl Writers {
    pub fn watch(&self) -> WritersWatch {
        WritersWatch(self.0.0.clone(), Arc::downgrade(&self.0))
    }
}

impl WritersWatch {
    pub fn ended(&self) -> impl Future<Output = ()> + use<> {
        self.0.clone().cancelled_owned()
    }

    /// A count that goes on from the calls that are left.
    pub fn resume(&self) -> Writers {
        self.1.upgrade().map(Writers).unwrap_or_default()
    }
}

/// The routes that the held calls take: the next version's, or after a failure the old one's.
pub type Handover = Arc<SetOnce<(Vec<Route>, Writers)>>;

/// What becomes of a version's writing calls.
#[derive(Clone)]
pub enum WriteRouting {
    Open(Writers),
    Held(Handover),
}

impl WriteRouting {
    /// Starts a call of the version's route at `index`, whose function writes.
    pub fn start(
        &self,
        (route, index): (&Route, usize),
        call: NewCall,
        done: impl FnOnce(Arc<Interface>, Result<CallOutput>) + Send + 'static,
    ) -> CallHandle {
        let handover = match self.clone() {
            Self::Held(handover) => handover,
            Self::Open(writers) => {
                return route.start(call, move |interface, result| {
                    drop(writers);
                    done(interface, result)
                });
            }
        };
        let held = Arc::new(HeldRoute { old: route.clone(), index, handover });
        route.start_on(held.clone(), call, move |result| {
            let Route { interface, output_order, .. } = held.chosen().unwrap_or(&held.old).clone();
            drop(held);
            match output_order {
                None => done(interface, result),
                Some(order) => done(order.interface.clone(), result.map(|it| order.apply(it))),
            }
        })
    }
}

struct HeldRoute {
    old: Route,
    index: usize,
    handover: Handover,
}

impl HeldRoute {
    fn chosen(&self) -> Option<&Route> {
        self.handover.get().map(|(routes, _)| &routes[self.index])
    }
}

impl Router for HeldRoute {
    fn route(self: Arc<Self>, request: CallRequest) {
        if let Some(route) = self.chosen() {
            return route.router.clone().route(request);
        }
        let handover = self.handover.clone();
        self.old.replica_set.system().defer(request, |request| async move {
            handover.wait().await;
            request.reroute();
        });
    }

    fn model(&self) -> &ModelLabel {
        self.old.router.model()
    }

    fn latency_estimator(&self) -> &Arc<LatencyEstimator> {
        self.old.router.latency_estimator()
    }

    fn has_room(&self, waker: &CapacityWaker) -> bool {
        self.old.router.has_room(waker)
    }

    fn avoids_a_replica(&self) -> bool {
        false
    }
}
