//! The device actor. It owns a backend and the programs compiled for it.

use std::collections::HashMap;
use std::sync::Arc;

use actix::{Actor, ActorContext, AsyncContext, Context, Handler};
use uuid::Uuid;

use super::messages::{CheckHealth, Compile, Compiled, Execute, Release, Stop};
use super::site::Site;
use crate::backend::{Backend, Program};
use crate::error::{catch_panic, error};

pub struct DeviceActor {
    site: Arc<Site>,
    /// Before the backend, since they may need it as they are dropped.
    programs: HashMap<Uuid, Arc<dyn Program>>,
    backend: Arc<dyn Backend>,
}

impl DeviceActor {
    pub fn new(site: Arc<Site>, backend: Arc<dyn Backend>) -> Self {
        Self { site, programs: HashMap::new(), backend }
    }
}

impl Actor for DeviceActor {
    type Context = Context<Self>;
}

impl Handler<Execute> for DeviceActor {
    type Result = ();

    fn handle(&mut self, Execute { id, run }: Execute, _: &mut Context<Self>) {
        match self.programs.get(&id) {
            Some(program) => run.start(program.clone()),
            None => run.finish(Err(error!(NotFound, "the function is no longer on the device"))),
        }
    }
}

impl Handler<Compile> for DeviceActor {
    type Result = ();

    fn handle(&mut self, Compile { id, partition, run }: Compile, context: &mut Context<Self>) {
        let (backend, address) = (self.backend.clone(), context.address());
        self.site.host.tokio.spawn_blocking(move || {
            // A panic over one graph fails that load, and is no reason to end others' runs.
            let program =
                run.site.guard(move || catch_panic(|| backend.compile(partition)).flatten());
            address.do_send(Compiled { id, program, run });
        });
    }
}

impl Handler<Compiled> for DeviceActor {
    type Result = ();

    fn handle(&mut self, Compiled { id, program, run }: Compiled, _: &mut Context<Self>) {
        // A caller that gave up may have sent its `Release` already, so nothing is kept for it.
        let wanted = !run.request.is_abandoned();
        let kept = program.map(|program| self.programs.extend(wanted.then_some((id, program))));
        run.finish(kept.map(|()| Vec::new()));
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
            self.site.crash(&cause.within("its health check failed"));
        }
    }
}

impl Handler<Stop> for DeviceActor {
    type Result = ();

    fn handle(&mut self, _: Stop, context: &mut Context<Self>) {
        context.stop();
    }
}
