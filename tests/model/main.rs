//! Model checks of the pool, the gate and the done-callback.
//!
//! Their own source files are compiled here, against `shuttle`'s threads, locks and atomics in place of
//! `src/sync.rs`. Each check then runs under many seeded schedules, and a deadlock fails it. `shuttle`
//! takes every atomic as sequentially consistent.

#![allow(dead_code, unused_imports, unused_macros, reason = "the checks use a part of each file")]
#![allow(clippy::duplicate_mod, reason = "the pool is compiled again with a fault")]

#[path = "../../src/error.rs"]
mod error;
mod sync;

#[path = "../../src/pool"]
mod pool {
    #[path = "../../tests/model/fixture.rs"]
    pub mod fixture;
    pub mod idle;
    pub mod offers;
    pub mod scheduler;
    pub mod wakes;
}

#[path = "../../src/pool"]
mod faulty_pool {
    #[path = "../../tests/model/fixture.rs"]
    pub mod fixture;
    #[path = "../../tests/model/stolen_wake_ups.rs"]
    pub mod idle;
    pub mod offers;
    pub mod scheduler;
    pub mod wakes;
}

#[path = "../../actors"]
mod actors {
    pub mod admission;
    pub mod done;

    pub use crate::stand_ins::{host, meters, simulator};
}

mod stand_ins;

mod done_checks;
mod gate_checks;
mod pool_checks;

use shuttle::scheduler::{PctScheduler, RandomScheduler};
use shuttle::{Config, FailurePersistence, Runner};
use stand_ins::{device, place};

/// Runs a check under random schedules, and under schedules with a few ill-timed preemptions.
fn check(test: impl Fn() + Clone + Send + Sync + 'static) {
    let schedules = std::env::var("SCHEDULES").map_or(300, |count| count.parse().unwrap());
    let mut config = Config::new();
    (config.silence_warnings, config.stack_size) = (true, 1 << 18);
    config.failure_persistence = FailurePersistence::None;
    Runner::new(RandomScheduler::new_from_seed(1, schedules), config.clone()).run(test.clone());
    Runner::new(PctScheduler::new_from_seed(1, 3, schedules), config).run(test);
}
