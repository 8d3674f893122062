//! What a device actor can be asked.

use std::sync::Arc;

use tokio::sync::oneshot;
use uuid::Uuid;

use super::handle::CompileReply;
use crate::actors::admission::Permit;
use crate::actors::host::one_way;
use crate::actors::run::{Part, Programs, Run};
use crate::backend::Partition;
use crate::error::Result;
use crate::tensor::Tensor;

/// Compile a function's segments and keep them under `id`. The permit makes a drain wait for that.
pub struct Compile {
    pub id: Uuid,
    pub segments: Vec<Partition>,
    pub reply: Arc<CompileReply>,
    pub permit: Permit,
}

/// The device sends this to itself when the backend has finished with a [`Compile`].
pub struct Compiled {
    pub id: Uuid,
    pub programs: Result<Box<Programs>>,
    pub reply: Arc<CompileReply>,
    pub permit: Permit,
}

/// Free a function's programs, once their last run has ended.
pub struct Release(pub Uuid);

/// Start this device's part of a run, or go on with it.
pub struct Execute(pub Box<Part>);

/// A tensor from another device of a run. It is shared, not copied.
pub struct Deliver {
    pub run: Arc<Run>,
    pub to: usize,
    pub channel: usize,
    pub tensor: Tensor,
}

/// Ask the backend for its health. The actor drops the sender when the backend has answered.
pub struct CheckHealth(pub oneshot::Sender<()>);

/// End the actor, and drop its backend and programs.
pub struct Stop;

one_way!(Compile, Compiled, Release, Execute, Deliver, CheckHealth, Stop);
