//! What a device actor can be asked.

use std::sync::Arc;

use tokio::sync::oneshot;
use uuid::Uuid;

use super::run::Run;
use crate::backend::{Partition, Program};
use crate::error::Result;

/// Compile a partition and keep it under `id`. It travels as a run without results, so that it is
/// drained, cancelled and answered like one.
pub struct Compile {
    pub id: Uuid,
    pub partition: Partition,
    pub run: Run,
}

/// From the device to itself, when the backend has finished with a [`Compile`].
pub struct Compiled {
    pub id: Uuid,
    pub program: Result<Arc<dyn Program>>,
    pub run: Run,
}

/// Free a program, once the runs already started have ended.
pub struct Release(pub Uuid);

/// Run a program. The answer goes to the run's done-callback.
pub struct Execute {
    pub id: Uuid,
    pub run: Run,
}

/// Ask the backend how it is. The sender is dropped when that is done.
pub struct CheckHealth(pub oneshot::Sender<()>);

/// End the actor, and drop its backend and programs.
pub struct Stop;

/// Declares messages that have no reply of actix's kind.
macro_rules! one_way {
    ($($message:ty),+) => {$(
        impl actix::Message for $message {
            type Result = ();
        }
    )+};
}

pub(super) use one_way;

one_way!(Compile, Compiled, Release, Execute, CheckHealth, Stop);
