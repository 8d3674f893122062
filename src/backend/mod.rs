//! What a device actor needs from the hardware behind it.

use std::sync::Arc;

use uuid::Uuid;

use crate::error::Result;
use crate::graph::Graph;
use crate::tensor::Tensor;

pub trait Backend: Send + Sync {
    /// May take long: it is never called on an actor's thread. Programs compiled for one `model`
    /// share its variables, which last as long as any of those programs.
    fn compile(&self, graph: Graph, model: Uuid) -> Result<Arc<dyn Program>>;
}

/// A compiled partition. It can run any number of times at once.
pub trait Program: Send + Sync {
    fn start(self: Arc<Self>, arguments: Vec<Tensor>) -> Box<dyn Execution>;
}

/// One run of a [`Program`], which can pause and go on from another thread.
pub trait Execution: Send {
    /// Returns the results, or `None` if the turn ended first.
    fn advance(&mut self, turn: Turn) -> Result<Option<Vec<Tensor>>>;
}

/// How long [`Execution::advance`] may keep its thread.
#[derive(Clone, Copy)]
pub enum Turn<'a> {
    /// On the actor's thread: about as long as a hop to another thread would take.
    Brief,
    /// On a compute thread: until this says to pause. It is asked between ops and loop turns.
    Until(&'a dyn Fn() -> bool),
}
