//! Virtual time. tokio's paused clock has whole milliseconds, and this clock fills in between them.

use std::collections::BTreeMap;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, Waker};
use std::time::{Duration, Instant};

use parking_lot::Mutex;

pub struct Clock {
    start: Instant,
    timers: Mutex<Timers>,
}

#[derive(Default)]
struct Timers {
    /// When the last timer fired.
    reached: Duration,
    /// The timers, by their time and then by the order in which they were set.
    waiting: BTreeMap<(Duration, u64), Waker>,
    made: u64,
    /// The executor, while it waits for tokio to reach the first timer.
    watcher: Option<Waker>,
}

impl Clock {
    /// The clock must be made, and read, inside the tokio runtime whose clock it follows.
    pub fn new() -> Arc<Self> {
        Arc::new(Self { start: tokio::time::Instant::now().into_std(), timers: Mutex::default() })
    }

    pub fn at(&self, elapsed: Duration) -> Instant {
        self.start + elapsed
    }

    pub fn elapsed(&self) -> Duration {
        let coarse = tokio::time::Instant::now().into_std() - self.start;
        coarse.max(self.timers.lock().reached)
    }

    pub fn now(&self) -> Instant {
        self.at(self.elapsed())
    }

    pub fn sleep_until(self: &Arc<Self>, moment: Instant) -> Sleep {
        let mut timers = self.timers.lock();
        timers.made += 1;
        Sleep { clock: self.clone(), key: (moment - self.start, timers.made) }
    }

    /// When the first timer is due. `watcher` is woken if another timer is set meanwhile.
    pub fn next(&self, watcher: &Waker) -> Option<Duration> {
        let mut timers = self.timers.lock();
        timers.watcher = Some(watcher.clone());
        timers.waiting.first_key_value().map(|((time, _), _)| *time)
    }

    /// Moves on to that time, and fires every timer that is due.
    pub fn advance(&self, time: Duration) {
        let time = time.max(self.elapsed());
        let mut timers = self.timers.lock();
        (timers.reached, timers.watcher) = (time, None);
        while let Some(timer) = timers.waiting.first_entry().filter(|timer| timer.key().0 <= time) {
            timer.remove().wake();
        }
    }
}

pub struct Sleep {
    clock: Arc<Clock>,
    key: (Duration, u64),
}

impl Future for Sleep {
    type Output = ();

    fn poll(self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<()> {
        if self.clock.elapsed() >= self.key.0 {
            return Poll::Ready(());
        }
        let mut timers = self.clock.timers.lock();
        timers.waiting.insert(self.key, context.waker().clone());
        timers.watcher.take().into_iter().for_each(Waker::wake);
        Poll::Pending
    }
}

impl Drop for Sleep {
    fn drop(&mut self) {
        let _waker = self.clock.timers.lock().waiting.remove(&self.key);
    }
}
