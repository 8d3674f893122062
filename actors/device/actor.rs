//! The device actor. It owns a backend and the programs compiled for it.

use std::collections::HashMap;
use std::sync::Arc;

use actix::{Actor, ActorContext, AsyncContext, Context, Handler};
use uuid::Uuid;

use super::messages::{CheckHealth, Compile, Compiled, Deliver, Execute, Release, Stop};
use super::shared::DeviceShared;
use crate::actors::run::{Part, Programs, RecvOutcome};
use crate::backend::Backend;
use crate::error::catch_panic;
use crate::tensor::Tensor;

pub struct DeviceActor {
    shared: Arc<DeviceShared>,
    /// The programs are declared before the backend, since they may need it as they are dropped.
    programs: HashMap<Uuid, Box<Programs>>,
    backend: Arc<dyn Backend>,
}

impl DeviceActor {
    pub fn new(shared: Arc<DeviceShared>, backend: Arc<dyn Backend>) -> Self {
        Self { shared, programs: HashMap::new(), backend }
    }

    fn proceed(&self, part: Box<Part>, arrived: Option<Tensor>) {
        // The run holds the `CompiledPart`, so the programs have not been released.
        let programs = &self.programs[&part.compiled().id];
        part.proceed(arrived, Some(programs));
    }
}

impl Actor for DeviceActor {
    type Context = Context<Self>;
}

impl Handler<Execute> for DeviceActor {
    type Result = ();

    fn handle(&mut self, Execute(part): Execute, _: &mut Context<Self>) {
        self.proceed(part, None);
    }
}

impl Handler<Deliver> for DeviceActor {
    type Result = ();

    fn handle(&mut self, Deliver { run, to, channel, tensor }: Deliver, _: &mut Context<Self>) {
        if let RecvOutcome::Arrived(part, tensor) = run.deliver(to, channel, tensor) {
            self.proceed(part, Some(tensor));
        }
    }
}

impl Handler<Compile> for DeviceActor {
    type Result = ();

    fn handle(
        &mut self,
        Compile { id, segments, reply, permit }: Compile,
        context: &mut Context<Self>,
    ) {
        let (shared, backend, address) =
            (self.shared.clone(), self.backend.clone(), context.address());
        self.shared.host().spawn_blocking(move || {
            let compile = || segments.into_iter().map(|segment| backend.compile(segment)).collect();
            // A panic over one graph fails that load, and is no reason to end others' runs.
            let programs = shared.guard(|| catch_panic(compile).flatten());
            drop(backend);
            address.do_send(Compiled { id, programs, reply, permit });
        });
    }
}

impl Handler<Compiled> for DeviceActor {
    type Result = ();

    fn handle(
        &mut self,
        Compiled { id, programs, reply, permit }: Compiled,
        _: &mut Context<Self>,
    ) {
        let kept = programs.map(|programs| drop(self.programs.insert(id, programs)));
        drop(permit);
        // A caller that gave up may have sent its `Release` already, so nothing is kept for it.
        if !reply.send(kept.map_err(|error| error.within(self.shared.device.name()))) {
            self.programs.remove(&id);
        }
    }
}

impl Handler<Release> for DeviceActor {
    type Result = ();

    fn handle(&mut self, Release(id): Release, _: &mut Context<Self>) {
        self.programs.remove(&id);
    }
}

impl Handler<CheckHealth> for DeviceActor {
    type Result = ();

    fn handle(&mut self, CheckHealth(_answered): CheckHealth, _: &mut Context<Self>) {
        if let Err(cause) = self.backend.check_health() {
            self.shared.crash(&cause.within("its health check failed"));
        }
    }
}

impl Handler<Stop> for DeviceActor {
    type Result = ();

    fn handle(&mut self, _: Stop, context: &mut Context<Self>) {
        context.stop();
    }
}
