//! The primitives that the pool, the gate and the done-callback are built on. `tests/model/` compiles
//! those against a model checker's primitives instead.

pub use std::sync::atomic;
pub use std::thread::{Thread, current, park};
pub use std::thread_local;
use std::time::{Duration, Instant};

pub use parking_lot::{Mutex, MutexGuard};

/// This is longer than the small ops between two kernels usually take.
const SPIN_WITHOUT_YIELDING: Duration = Duration::from_micros(15);

/// Spins while waiting for another thread. A yield takes longer than most such waits, so the spin
/// begins without yielding. It soon starts to yield, which keeps it harmless when threads outnumber
/// cores.
#[derive(Default)]
pub struct Backoff(Option<Instant>);

impl Backoff {
    /// Lets a moment pass, and returns how long the wait has lasted.
    pub fn wait(&mut self) -> Duration {
        let waited = self.0.get_or_insert_with(Instant::now).elapsed();
        if waited < SPIN_WITHOUT_YIELDING {
            std::hint::spin_loop();
        } else {
            std::thread::yield_now();
        }
        waited
    }
}
