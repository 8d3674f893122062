//! What a device actor can be asked.

use std::sync::Arc;

use actix::Message;
use tokio::sync::oneshot;
use uuid::Uuid;

use super::gate::Permit;
use super::run::Run;
use crate::backend::Program;
use crate::error::Result;
use crate::graph::Graph;
use crate::tensor::Tensor;

/// The permit makes a shutdown wait for the reply to be sent.
pub type Reply = (oneshot::Sender<Result<()>>, Permit);

/// Compile a graph, and keep it under the id `partition`.
pub struct Compile {
    pub partition: Uuid,
    pub model: Uuid,
    pub graph: Graph,
    pub reply: Reply,
}

/// From the device to itself, when the backend has finished with a [`Compile`].
pub struct Compiled {
    pub partition: Uuid,
    pub program: Result<Arc<dyn Program>>,
    pub reply: Reply,
}

/// Free a partition, once the runs already started have ended.
pub struct Release(pub Uuid);

/// Run a partition. The answer goes to the run's done-callback.
pub struct Execute {
    pub partition: Uuid,
    pub arguments: Vec<Tensor>,
    pub run: Run,
}

macro_rules! without_reply {
    ($($message:ty),+) => {$(
        impl Message for $message {
            type Result = ();
        }
    )+};
}

without_reply!(Compile, Compiled, Release, Execute);
