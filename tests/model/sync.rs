//! What `src/sync.rs` has, on `shuttle`.

use std::time::Duration;

pub use shuttle::sync::{MutexGuard, atomic};
pub use shuttle::thread::{Thread, current, park};
pub use shuttle::thread_local;

#[derive(Default)]
pub struct Mutex<T>(shuttle::sync::Mutex<T>);

impl<T> Mutex<T> {
    pub fn new(value: T) -> Self {
        Self(shuttle::sync::Mutex::new(value))
    }

    pub fn lock(&self) -> MutexGuard<'_, T> {
        self.0.lock().unwrap_or_else(|poisoned| poisoned.into_inner())
    }
}

/// Every wait counts as so long that a thread soon tries to sleep.
#[derive(Default)]
pub struct Backoff(Duration);

impl Backoff {
    pub fn wait(&mut self) -> Duration {
        shuttle::thread::yield_now();
        self.0 += Duration::from_micros(300);
        self.0
    }
}
