//! The device actor. It owns a backend and the partitions compiled for it.

use std::collections::HashMap;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;

use actix::{Actor, AsyncContext, Context, Handler};
use uuid::Uuid;

use super::messages::{Compile, Compiled, Execute, Release};
use crate::backend::{Backend, Program};
use crate::device::DeviceInfo;
use crate::error::{Error, error};
use crate::pool::Pool;

pub struct DeviceActor {
    info: DeviceInfo,
    backend: Arc<dyn Backend>,
    pool: Pool,
    partitions: HashMap<Uuid, Arc<dyn Program>>,
}

impl DeviceActor {
    pub fn new(info: DeviceInfo, backend: Arc<dyn Backend>, pool: Pool) -> Self {
        Self { info, backend, pool, partitions: HashMap::new() }
    }
}

impl Actor for DeviceActor {
    type Context = Context<Self>;
}

impl Handler<Execute> for DeviceActor {
    type Result = ();

    fn handle(&mut self, Execute { partition, arguments, run }: Execute, _: &mut Context<Self>) {
        let Some(program) = self.partitions.get(&partition) else {
            return run.finish(Err(error!(NotFound, "the function is no longer on the device")));
        };
        let span = tracing::info_span!(parent: &run.span, "partition", device = self.info.name());
        run.start(program.clone().start(arguments), span, &self.pool);
    }
}

impl Handler<Compile> for DeviceActor {
    type Result = ();

    fn handle(
        &mut self,
        Compile { partition, model, graph, reply }: Compile,
        context: &mut Context<Self>,
    ) {
        let (backend, address) = (self.backend.clone(), context.address());
        tokio::task::spawn_blocking(move || {
            let program = catch_unwind(AssertUnwindSafe(|| backend.compile(graph, model)));
            let program = program.unwrap_or_else(|payload| Err(Error::from_panic(&*payload)));
            address.do_send(Compiled { partition, program, reply });
        });
    }
}

impl Handler<Compiled> for DeviceActor {
    type Result = ();

    fn handle(
        &mut self,
        Compiled { partition, program, reply: (reply, permit) }: Compiled,
        _: &mut Context<Self>,
    ) {
        drop(permit);
        // A caller that gave up has already sent its `Release`, so nothing may be kept for it.
        if reply.send(program.as_ref().map(drop).map_err(Error::clone)).is_ok() {
            self.partitions.extend(program.map(|program| (partition, program)));
        }
    }
}

impl Handler<Release> for DeviceActor {
    type Result = ();

    fn handle(&mut self, Release(partition): Release, _: &mut Context<Self>) {
        self.partitions.remove(&partition);
    }
}
