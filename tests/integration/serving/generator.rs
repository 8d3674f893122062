//! The load generator.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::SeqCst};
use std::time::Duration;

use tensorcast::bench::Benchmark;
use tensorcast::{Code, Error};

use crate::support::*;

fn lasting(milliseconds: u64) -> Benchmark {
    Benchmark::lasting(Duration::from_millis(milliseconds)).warm_up(Duration::ZERO)
}

/// The stall blocks the only thread, so the calls that are due meanwhile start late and are quick.
#[tokio::test]
async fn an_open_loop_shows_a_stall_in_every_call_that_was_due_during_it() {
    let made = AtomicU64::new(0);
    let call = move || {
        if made.fetch_add(1, SeqCst) == 0 {
            std::thread::sleep(Duration::from_millis(100));
        }
        async { Ok(()) }
    };
    let report = lasting(100).open_loop(1000.0, call).await.unwrap();
    assert_eq!((report.calls(), report.errors()), (100, 0));
    assert!(report.latency(0.5) >= Duration::from_millis(49), "{report:?}");
    assert!(report.latency(1.0) >= Duration::from_millis(99), "{report:?}");
}

#[tokio::test]
async fn every_call_is_counted_once_by_its_outcome() {
    let made = Arc::new(AtomicU64::new(0));
    let counter = made.clone();
    let call = move || {
        let turn = counter.fetch_add(1, SeqCst);
        async move {
            match turn {
                0 => panic!("a drill"),
                1 | 2 => Err(Error::new(Code::Aborted, "a drill")),
                _ => Ok(()),
            }
        }
    };
    let report = lasting(10).closed_loop(4, call).await.unwrap();
    let failures = Vec::from_iter(report.failures().map(|(error, count)| (error.code(), count)));
    assert_eq!(failures, [(Code::Aborted, 2), (Code::Internal, 1)]);
    assert_eq!(report.calls() + report.errors(), made.load(SeqCst));
}

#[tokio::test]
async fn a_load_that_makes_no_sense_is_refused() {
    let call = || async { Ok(()) };
    assert_fails(lasting(1).open_loop(f64::NAN, call).await, Code::InvalidArgument, &["rate"]);
    assert_fails(lasting(1).closed_loop(0, call).await, Code::InvalidArgument, &["callers"]);
    assert_fails(lasting(0).closed_loop(1, call).await, Code::InvalidArgument, &["last"]);
    let failing = || async { Err::<(), _>(Error::new(Code::NotFound, "a drill")) };
    let sweep = lasting(1).sweep(Duration::MAX, failing).await;
    assert_fails(sweep, Code::NotFound, &["no call succeeded"]);
}

#[tokio::test]
async fn a_plots_title_stays_text() {
    let call = || async {
        tokio::time::sleep(Duration::from_millis(1)).await;
        Ok(())
    };
    let plot = lasting(2).sweep(Duration::ZERO, call).await.unwrap().to_svg("<script>&\0");
    assert!(plot.contains(">&lt;script&gt;&amp; </text>") && !plot.contains("NaN"), "{plot}");
}
