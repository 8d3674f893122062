//! Device actors on the caller's `LocalSet`.

use std::sync::mpsc;
use std::thread;

use futures::FutureExt;
use tensorcast::{Code, Error, Runtime};
use tokio::sync::oneshot;
use tokio::task::LocalSet;

use super::fake::{Fake, Point, eager};
use crate::support::*;

#[tokio::test]
async fn short_calls_stay_on_the_callers_thread_and_are_supervised() {
    let work = async {
        let npu = Fake::new("NPU");
        let runtime = Runtime::builder()
            .factory(npu.clone())
            .supervision(eager().retries(0))
            .start_local()
            .await
            .unwrap();
        for device in ["CPU:0", "NPU:0"] {
            let function = runtime
                .load(fixture("models/toolbox"))
                .device(device)
                .await
                .unwrap()
                .signature("spin")
                .unwrap();
            for (turns, stays) in [(3, true), (5000, false)] {
                let (sender, answered_on) = oneshot::channel();
                spin(&function, turns)
                    .on_done(|result| sender.send(result.map(|_| thread::current().id())).unwrap());
                assert_eq!(answered_on.await.unwrap().unwrap() == thread::current().id(), stays);
            }
            npu.once_at(Point::Start, 0, || Err(Error::fatal("lost")));
            assert_eq!(spin(&function, 3).await.is_err(), device == "NPU:0");
            npu.at(Point::Start, || Ok(()));
            assert_eq!(scalar(&spin(&function, 4).await.unwrap()["sum"]), 6);
        }
        runtime.devices().remove("NPU:0").await.unwrap();
        until("the crashed incarnation should be freed too", || npu.live_backends() == 0).await;
        runtime.shutdown().await;
    };
    LocalSet::new().run_until(work).await;
}

#[tokio::test]
async fn dropping_the_runtime_or_the_local_set_answers_queued_calls() {
    for drop_runtime in [true, false] {
        let local = LocalSet::new();
        let runtime = local
            .run_until(Runtime::builder().supervision(eager().retries(0)).start_local())
            .await
            .unwrap();
        let model =
            local.run_until(runtime.load(fixture("models/toolbox")).into_future()).await.unwrap();
        let (function, (sender, receiver)) = (model.signature("spin").unwrap(), mpsc::channel());
        spin(&function, 3).on_done(move |result| sender.send(result).unwrap());
        assert!(spin(&function, 3).now_or_never().is_none());
        if drop_runtime {
            drop(runtime);
            assert_fails(receiver.recv().unwrap(), Code::Cancelled, &["dropped"]);
        } else {
            drop(local);
            assert_fails(receiver.recv().unwrap(), Code::Unavailable, &[]);
        }
        assert_fails(spin(&function, 3).await, Code::Unavailable, &[]);
    }
}

#[tokio::test]
async fn without_a_local_set_it_is_an_error() {
    assert_fails(Runtime::builder().start_local().await, Code::FailedPrecondition, &["LocalSet"]);
}
