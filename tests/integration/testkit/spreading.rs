//! Calls find the device that can answer them in time.

use futures::future::join_all;
use tensorcast::testkit::{Kind, Simulation};
use tensorcast::{Batching, Code, Function};

use super::MS;
use crate::support::*;

fn two_devices() -> Simulation {
    Simulation::new().device("GPU:0").device("GPU:1")
}

async fn outcome(function: &Function) -> Result<(), Code> {
    let call = function.call(function.made_up_inputs(1).unwrap()).timeout(100 * MS);
    call.await.map(drop).map_err(|error| error.code())
}

#[test]
fn calls_that_come_one_at_a_time_leave_a_device_that_makes_them_late() {
    two_devices().run_seeds(0..5, async |sim, runtime| {
        let model = runtime.load(in_project("examples/digits/model")).await.unwrap();
        let function = model.default_signature().unwrap();
        for (slow, healthy) in [("GPU:0", "GPU:1"), ("GPU:1", "GPU:0")] {
            sim.heal(healthy);
            sim.slow_down(slow, 1e5);
            let mut outcomes = Vec::new();
            for _ in 0..6 {
                outcomes.push(outcome(&function).await);
                sim.sleep(60_000 * MS).await;
            }
            // The next may be lost too, while a copy is compiled, or while the other's record is worse.
            assert_eq!(outcomes[0], Err(Code::DeadlineExceeded));
            assert_eq!(outcomes[3..], [Ok(()); 3], "{slow}: {outcomes:?}");
        }
    });
}

#[test]
fn batches_whose_callers_all_give_up_leave_it_too() {
    two_devices().run_seeds(0..5, async |sim, runtime| {
        let model = runtime.load(in_project("examples/digits/model")).replicas(2).await.unwrap();
        let function =
            model.default_signature().unwrap().batched(Batching::up_to(8)).await.unwrap();
        sim.slow_down("GPU:0", 1e5);
        let mut bursts = Vec::new();
        for _ in 0..2 {
            bursts.push(join_all([0; 4].map(|_| outcome(&function))).await);
            sim.sleep(60_000 * MS).await;
        }
        assert!(bursts[0].contains(&Err(Code::DeadlineExceeded)), "{bursts:?}");
        assert_eq!(bursts[1], [Ok(()); 4]);
    });
}

#[test]
fn with_a_second_replica_no_call_waits_for_a_compilation() {
    two_devices().compile_time(5000 * MS).run_seeds(0..5, async |sim, runtime| {
        let model = runtime.load(in_project("examples/digits/model")).replicas(usize::MAX);
        let function = model.await.unwrap().default_signature().unwrap();
        for (crashed, other) in [("GPU:0", "GPU:1"), ("GPU:1", "GPU:0")] {
            sim.crash(crashed);
            let started = sim.next(Kind::PartitionStarted.on(other));
            assert_eq!(outcome(&function).await, Ok(()));
            started.await;
            for _ in 0..3 {
                sim.sleep(60_000 * MS).await;
                assert_eq!(outcome(&function).await, Ok(()));
            }
        }
        sim.remove("GPU:0").await.unwrap();
        assert_eq!(outcome(&function).await, Ok(()));
    });
}
