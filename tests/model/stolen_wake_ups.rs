//! A faulty stand-in for `src/pool/idle.rs`, to show that the checks find a lost wake-up. Wake-ups are
//! messages in one queue, which the first thread to be awake drains.

use shuttle::sync::Condvar;

use crate::sync::Mutex;

#[derive(Default)]
pub struct IdleThreads {
    state: Mutex<State>,
    posted: Condvar,
}

#[derive(Default)]
struct State {
    sleeping: usize,
    wake_ups: usize,
}

impl IdleThreads {
    pub fn new(_: usize) -> Self {
        Self::default()
    }

    pub fn spare(&self) -> isize {
        self.sleeping() as isize
    }

    pub fn sleeping(&self) -> usize {
        self.state.lock().sleeping
    }

    pub fn add_demand(&self, units: usize) {
        self.state.lock().wake_ups += units;
        self.posted.notify_all();
    }

    pub fn withdraw_demand(&self, _: usize) {}

    pub fn begin_search(&self) {}

    pub fn wake_for_demand(&self) {}

    pub fn sleep(&self, _: usize) {
        let mut state = self.state.lock();
        state.sleeping += 1;
        state = self.posted.wait_while(state, |state| state.wake_ups == 0).unwrap();
        (state.sleeping, state.wake_ups) = (state.sleeping - 1, 0);
    }
}
