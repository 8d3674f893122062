//! What the runtime asks of a run that writes, so that a crash loses nothing and repeats nothing.

use std::time::Duration;

use super::done::CallOutput;
use super::request::CallRequest;
use crate::error::Error;

#[derive(Default)]
pub enum Protection {
    /// A run that is cut short may have made some of its writes, and is not repeated.
    #[default]
    None,
    /// The run needs only this process's memory and threads, so once it has started it goes on through
    /// its device's crash.
    OutlivesCrash,
    /// The run's writes count once they are in the journal. Until then they can be undone.
    Journaled(Box<dyn Transaction>),
}

/// The journal's side of one run.
pub trait Transaction: Send + Sync {
    /// How long the run may go on after its caller has given up, which is cheaper than to undo it.
    fn grace(&self) -> Duration;

    /// Records that the run has stopped on every device, at its end or at an op's error. Nothing is
    /// recorded, and the result is `false`, unless the variables are intact at that very moment.
    fn commit(&mut self, failure: Option<&Error>, is_intact: &dyn Fn() -> bool) -> bool;

    /// Answers a call that has succeeded and been committed.
    fn acknowledge(self: Box<Self>, request: CallRequest, output: CallOutput);
}
