//! A callback is called once however its call ends, and the task that awaits it is woken.

use std::future::poll_fn;
use std::sync::Arc;
use std::task::Poll;

use shuttle::thread;

use crate::actors::admission::PermitHolder;
use crate::actors::done::DoneCallback;
use crate::actors::host::Host;
use crate::check;
use crate::error::{Code, error};
use crate::sync::Mutex;

/// A callback, and the codes that it has been called with.
pub fn callback() -> (DoneCallback, Arc<Mutex<Vec<Code>>>) {
    let codes = Arc::new(Mutex::new(Vec::new()));
    let seen = codes.clone();
    let callback =
        move |result: crate::error::Result<_>| seen.lock().push(result.err().unwrap().code());
    (DoneCallback::new(Box::new(callback), None, None, Host, None), codes)
}

/// Ends a run on one thread while its deadline passes on another, and awaits it on a third.
fn race(end: fn(DoneCallback), own_code: Code) {
    let (done, codes) = callback();
    let (alarm, call) = (Arc::new(done.call_handle()), done.call_handle());
    let threads = [
        thread::spawn(move || end(done)),
        thread::spawn(move || alarm.evict(0, &error!(DeadlineExceeded, "late"))),
    ];
    shuttle::future::block_on(poll_fn(|context| {
        call.on_answer(context.waker());
        if codes.lock().is_empty() { Poll::Pending } else { Poll::Ready(()) }
    }));
    threads.into_iter().for_each(|thread| thread.join().unwrap());
    // The alarm cancels the run, which must not answer that it was merely cancelled.
    let codes = codes.lock().clone();
    assert!(codes == [own_code] || codes == [Code::DeadlineExceeded], "{codes:?}");
}

#[test]
fn a_run_that_ends_as_its_deadline_passes_calls_back_once() {
    check(|| race(|done| done.finish(Err(error!(Aborted, "no"))), Code::Aborted));
}

#[test]
fn a_callback_that_is_dropped_as_its_deadline_passes_calls_back_once() {
    check(|| race(drop, Code::Unavailable));
}

#[test]
fn a_callback_that_is_dropped_reports_that_the_device_stopped() {
    let test = || {
        let (done, codes) = callback();
        drop(done);
        assert_eq!(*codes.lock(), [Code::Unavailable]);
    };
    // One thread has one schedule.
    shuttle::check_dfs(test, None);
}
