//! The adaptive spin. Waking a parked thread costs many times what a message does, so both ends of
//! a quick exchange stay awake for a moment. They yield between checks, which keeps the spin
//! harmless when they share a core.

use std::cell::Cell;
use std::future::poll_fn;
use std::hint::spin_loop;
use std::pin::pin;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU8, Ordering::Relaxed, Ordering::SeqCst};
use std::task::{Context, Poll, Wake, Waker};
use std::time::{Duration, Instant};

use futures::FutureExt;
use futures::task::AtomicWaker;

use crate::pool::{Pool, wakes};

/// About two round trips between parked threads.
const SPIN: Duration = Duration::from_micros(60);
/// An arbiter spins only if its last wake-up came sooner than this after the work before it.
const CLOSELY_SPACED: Duration = Duration::from_micros(250);
/// An arbiter polls its tasks this many times at most, and for `LONGEST_SLICE` at most, before it
/// returns to tokio, so that its timers fire.
const POLLS_PER_SLICE: usize = 64;
const LONGEST_SLICE: Duration = Duration::from_millis(1);
/// How long an arbiter waits for one more call before it wakes the callers that it has answered. It is
/// about the time between two calls from a thread that is making many.
const LINGER: Duration = Duration::from_nanos(1500);
/// With more calls than this on a device, callers gain more by sleeping and being woken together than
/// by spinning.
const FEW_CALLS: usize = 3;
/// A crowd's first callers find the device empty, so a crowd is remembered for this many calls.
const CROWD_MEMORY: u8 = 64;

thread_local! {
    /// When this thread is due back in tokio, if it is an arbiter's thread.
    static SLICE_END: Cell<Option<Instant>> = const { Cell::new(None) };
}

/// Spins until `ready`, for [`SPIN`] at most. Returns whether `ready` became true.
pub fn spin_until(ready: impl Fn() -> bool) -> bool {
    spin(SPIN, std::thread::yield_now, ready)
}

fn spin(limit: Duration, pause: fn(), ready: impl Fn() -> bool) -> bool {
    let mut start = None;
    while !ready() {
        if start.get_or_insert_with(Instant::now).elapsed() > limit {
            return false;
        }
        pause();
    }
    true
}

/// Runs an actor, and stops polling it for the rest of a slice once it has overrun that slice.
///
/// A mailbox yields after 256 messages, but a `LocalSet` polls the mailbox up to 60 times more
/// before it yields itself. A mailbox that is never empty would hold up the thread's timers for all
/// that time.
pub async fn with_yielding(mut actor: impl Future<Output = ()> + Unpin) {
    let mut overrun_slice = None;
    poll_fn(|context| {
        let end = SLICE_END.get();
        if overrun_slice.is_some() && overrun_slice == end {
            context.waker().wake_by_ref();
            return Poll::Pending;
        }
        let poll = actor.poll_unpin(context);
        overrun_slice = end.filter(|&end| Instant::now() > end);
        poll
    })
    .await;
}

/// Stands between an arbiter's tasks and tokio, and absorbs the wake-ups that come during a spin.
#[derive(Default)]
pub struct Spinner {
    awake: AtomicBool,
    woken: AtomicBool,
    parked: AtomicWaker,
    /// The calls until the latest crowd is forgotten.
    crowd: AtomicU8,
    /// The compute threads, if the arbiter hosts only actors that never block.
    pool: Option<Pool>,
}

impl Wake for Spinner {
    fn wake(self: Arc<Self>) {
        self.wake_by_ref();
    }

    fn wake_by_ref(self: &Arc<Self>) {
        self.woken.store(true, SeqCst);
        if !self.is_awake() {
            self.parked.wake();
        }
    }
}

impl Spinner {
    pub fn new(pool: Option<Pool>) -> Self {
        Self { pool, ..Self::default() }
    }

    /// Runs part of a handler. The callers that it answers are woken together, when the arbiter has
    /// handled the messages that it has.
    pub fn hold_wakes(&self, handle: impl FnOnce()) {
        if self.pool.is_some() { wakes::hold(handle) } else { handle() }
    }

    /// Whether the caller of a new call should spin for its answer. `load` counts the calls on its
    /// device.
    pub fn is_worth_spinning_for(&self, load: usize) -> bool {
        let before = self.crowd.load(Relaxed);
        let crowd = if load > FEW_CALLS { CROWD_MEMORY } else { before.saturating_sub(1) };
        if crowd != before {
            self.crowd.store(crowd, Relaxed);
        }
        crowd == 0 && self.is_awake()
    }

    /// Whether the arbiter would see a message without being woken.
    fn is_awake(&self) -> bool {
        self.awake.load(SeqCst)
    }

    /// Runs an arbiter's whole set of tasks.
    pub async fn drive(self: Arc<Self>, tasks: impl Future<Output = ()>) {
        let (mut tasks, waker) = (pin!(tasks), Waker::from(self.clone()));
        let mut last_work = Instant::now();
        poll_fn(|outer| {
            let start = Instant::now();
            let (busy, end) = (start - last_work < CLOSELY_SPACED, start + LONGEST_SLICE);
            SLICE_END.set(Some(end));
            self.awake.store(true, SeqCst);
            let is_woken = || self.woken.load(SeqCst);
            for _ in 0..POLLS_PER_SLICE {
                self.woken.store(false, SeqCst);
                if tasks.as_mut().poll(&mut Context::from_waker(&waker)).is_ready() {
                    wakes::flush();
                    self.awake.store(false, SeqCst);
                    return Poll::Ready(());
                }
                last_work = Instant::now();
                if last_work < end && wakes::are_held() && spin(LINGER, spin_loop, is_woken) {
                    continue;
                }
                wakes::flush();
                // With a job on every core, a thread that yields may not be back for milliseconds.
                let has_core = !self.pool.as_ref().is_some_and(|pool| pool.is_saturated());
                // The spin comes first even at the end of a slice, or the thread would park.
                if !(busy && has_core && spin_until(is_woken)) || last_work > end {
                    break;
                }
            }
            wakes::flush();
            self.parked.register(outer.waker());
            // Either a waker sees that the arbiter is no longer awake, or the arbiter sees `woken`.
            self.awake.store(false, SeqCst);
            if self.woken.load(SeqCst) {
                outer.waker().wake_by_ref();
            }
            Poll::Pending
        })
        .await;
    }
}
