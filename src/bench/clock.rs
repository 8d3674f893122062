//! The time that a benchmark measures: the machine's, or in a simulation the virtual one.

use std::sync::Arc;
use std::time::Instant;

use crate::actors::simulator::{CURRENT, Simulator};

#[derive(Clone)]
pub struct Clock(pub Option<Arc<dyn Simulator>>);

impl Clock {
    pub fn of_this_thread() -> Self {
        Self(CURRENT.with_borrow(Clone::clone))
    }

    #[inline]
    pub fn now(&self) -> Instant {
        self.0.as_ref().map_or_else(Instant::now, |simulator| simulator.now())
    }
}
