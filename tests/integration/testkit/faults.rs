//! Each of the kit's verbs, and what the runtime makes of it.

use std::time::Duration;

use tensorcast::device::DeviceManager;
use tensorcast::testkit::{Kind, Point, Sim, SimDevice, Simulation};
use tensorcast::{Code, Error, Function, Runtime, Tensor};

use super::MS;
use crate::functions::*;
use crate::support::*;

const SECOND: Duration = Duration::from_secs(1);

/// Runs a test with a function that doubles on `NPU:0`, and doubles again on `NPU:1`.
fn with_relay(test: impl AsyncFn(Sim, Runtime, Function) + Sync) {
    let cluster =
        Simulation::new().device(SimDevice::new("NPU:0").memory_limit(1 << 20)).device("NPU:1");
    cluster.run_seeds(0..10, async |sim, runtime| {
        let relay = unary(&runtime, |f, x| {
            ["NPU:0", "NPU:1"].iter().fold(x, |x, device| f.on(device, |f| f.add(x, x)))
        });
        let relay = relay.await.unwrap();
        test(sim, runtime, relay).await;
    });
}

#[test]
fn a_crash_at_any_point_of_a_pure_run_is_survived() {
    for (point, retries) in [(Point::Start, 1), (Point::Transfer, 1), (Point::Finish, 1)] {
        with_relay(async |sim, _runtime, relay| {
            let hold = sim.hold(point, "NPU:1");
            let running = sim.spawn(call(&relay, 1));
            hold.reached().await;
            sim.sleep(MS).await;
            sim.crash("NPU:1");
            hold.release();
            assert_eq!(scalar(&running.await.unwrap()[0]), 4);
            sim.flow().assert_count(Kind::Retried, retries);
        });
    }
}

#[test]
fn without_recovery_a_write_whose_answer_is_lost_is_not_repeated_and_one_that_never_started_is_not_lost()
 {
    for point in [Point::Start, Point::Finish] {
        let simulation = Simulation::new().runtime(Runtime::builder().recovery(false));
        simulation.device("NPU:0").run(async |sim, runtime| {
            let function = unary(&runtime, counter).await.unwrap();
            let hold = sim.hold(point, "NPU:0");
            let running = sim.spawn(call(&function, 1));
            hold.reached().await;
            sim.crash("NPU:0");
            hold.release();
            if point == Point::Start {
                assert_eq!(scalar(&running.await.unwrap()[0]), 1);
            } else {
                assert_fails(running.await, Code::Unavailable, &["not retried"]);
                assert_fails(apply(&function, 1).await, Code::DataLoss, &[]);
            }
        });
    }
}

#[test]
fn a_frozen_device_is_found_by_its_health_check_unless_it_thaws_in_time() {
    with_relay(async |sim, _runtime, relay| {
        sim.freeze("NPU:1");
        let running = sim.spawn(call(&relay, 1));
        sim.sleep(3 * SECOND).await;
        sim.heal("NPU:1");
        running.await.unwrap();
        sim.sleep(10 * SECOND).await;
        sim.flow().assert_count(Kind::Crashed, 0);

        let frozen = sim.elapsed();
        sim.freeze("NPU:1");
        assert_fails(call(&relay, 1).timeout(MS).await, Code::DeadlineExceeded, &[]);
        assert_eq!((sim.elapsed() - frozen, apply(&relay, 1).await.unwrap()), (MS, 4));
        assert!((5 * SECOND..7 * SECOND).contains(&(sim.elapsed() - frozen)));
    });
}

#[test]
fn an_unplugged_device_is_given_up_after_its_back_offs() {
    with_relay(async |sim, runtime, relay| {
        let (given_up, unplugged) = (sim.next(Kind::GivenUp.on("NPU:1")), sim.elapsed());
        sim.unplug("NPU:1");
        assert_eq!(apply(&relay, 1).await.unwrap(), 4);
        assert_eq!(given_up.await.at - unplugged, (10 + 20 + 40 + 80 + 160) * MS);
        assert_eq!(runtime.devices().count_of_type("NPU"), 1);
    });
}

#[test]
fn a_slow_device_takes_longer_and_a_full_one_refuses() {
    with_relay(async |sim, _runtime, relay| {
        let time = async || {
            let start = sim.elapsed();
            relay
                .call_positional([Tensor::from(vec![1i64; 100])])
                .await
                .map(|_| sim.elapsed() - start)
        };
        let usual = time().await.unwrap();
        sim.slow_down("/device:NPU", 10.0);
        assert_eq!(time().await.unwrap(), 10 * usual);
        sim.fill_memory("NPU:0", 799);
        assert_fails(time().await, Code::ResourceExhausted, &["NPU:0 cannot allocate 800 bytes"]);
        sim.heal("/device:NPU");
        assert_eq!(time().await.unwrap(), usual);
    });
}

#[test]
fn the_nth_run_or_a_named_op_fails() {
    with_relay(async |sim, _runtime, relay| {
        sim.fail_run("NPU:1", 3, Error::new(Code::Aborted, "third"));
        for run in 1..6 {
            assert_eq!(apply(&relay, 1).await.is_err(), run == 3);
        }
        sim.fail_op("NPU:0", "Mul", Error::new(Code::Aborted, "unused"));
        sim.fail_op("NPU:1", "AddV2", Error::new(Code::OutOfRange, "overflow"));
        assert_fails(apply(&relay, 1).await, Code::OutOfRange, &["NPU:1", "(AddV2)", "overflow"]);
        sim.heal("NPU:1");
        sim.fail_run("NPU:0", 1, Error::fatal("smoke"));
        assert_eq!(apply(&relay, 1).await.unwrap(), 4);
        sim.flow().assert_count(Kind::Crashed.on("NPU:0"), 1);
    });
}

#[test]
fn a_cut_link_delays_a_run_and_then_fails_it() {
    with_relay(async |sim, runtime, relay| {
        sim.cut("NPU:0", "NPU:1");
        let running = sim.spawn(call(&relay, 1));
        sim.sleep(SECOND).await;
        sim.repair("NPU:1", "NPU:0");
        running.await.unwrap();

        sim.cut("NPU:0", "NPU:1");
        assert_fails(call(&relay, 1).timeout(MS).await, Code::DeadlineExceeded, &[]);
        assert!(runtime.devices().list().iter().all(|device| device.status().in_flight == 0));
        assert_fails(
            apply(&relay, 1).await,
            Code::Unavailable,
            &["no retry is left", "has been cut"],
        );
        sim.flow().assert_count(Kind::Crashed, 0);

        sim.cut("CPU:0", "NPU:1");
        assert_eq!(apply(&relay, 1).await.unwrap(), 4);
        sim.flow().assert_order([Kind::Crashed.on("NPU:1"), Kind::Done.succeeding()]);
    });
}
