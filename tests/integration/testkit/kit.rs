//! Virtual time, seeds and the flow.

use std::collections::HashSet;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use futures::future::{join_all, try_join_all};
use tensorcast::Tensor;
use tensorcast::plan::Link;
use tensorcast::testkit::{Kind, Pattern, SimDevice, Simulation};

use super::MS;
use crate::functions::*;
use crate::support::*;

fn panic_message(test: impl FnOnce()) -> String {
    *catch_unwind(AssertUnwindSafe(test)).unwrap_err().downcast().unwrap()
}

#[tokio::test]
async fn a_model_gives_real_values_on_simulated_devices_inside_a_tokio_test() {
    let case = arrays(fixture("models/layers.npz"));
    Simulation::new().device(SimDevice::new("NPU:0").only_ops(["Conv2D", "MatMul"])).run(
        async |sim, runtime| {
            let function =
                runtime.load(fixture("models/layers")).await.unwrap().default_signature().unwrap();
            let outputs = function.call([("image", case["image"].clone())]).await.unwrap();
            compare(&outputs["scores"], &case["scores"], 1e-6).unwrap();
            assert!(
                sim.flow().count(Kind::TensorSent.on("NPU:0")) > 1
                    && sim.elapsed() > Duration::ZERO
            );
        },
    );
}

#[test]
fn tokios_tasks_and_timers_share_the_clock() {
    Simulation::new().run(async |sim, _runtime| {
        let seen = Arc::new(Mutex::new(Vec::new()));
        let tasks =
            [(5000, true), (1200, false), (1000, true), (300, false), (3_600_000_000, true)].map(
                |(micros, by_tokio)| {
                    let (sim, seen, time) =
                        (sim.clone(), seen.clone(), Duration::from_micros(micros));
                    tokio::spawn(async move {
                        if by_tokio {
                            tokio::time::sleep(time).await
                        } else {
                            sim.sleep(time).await
                        }
                        // No time passes while any task can run.
                        for _ in 0..100 {
                            tokio::task::yield_now().await;
                        }
                        seen.lock().unwrap().push(sim.elapsed().as_micros());
                    })
                },
            );
        try_join_all(tasks).await.unwrap();
        assert_eq!(*seen.lock().unwrap(), [300, 1000, 1200, 5000, 3_600_000_000]);
    });
}

#[test]
fn speed_latency_and_bandwidth_take_the_time_that_they_should() {
    let time = |speed: f64, link: Link| {
        let cluster = Simulation::new().device(SimDevice::new("NPU:0").speed(speed)).link(
            "CPU:0",
            "/device:NPU",
            link,
        );
        cluster.run(async |sim, runtime| {
            let function = unary(&runtime, |f, x| negate(f, "n", x)).await.unwrap();
            function.call_positional([Tensor::from(vec![1i64; 1000])]).await.unwrap();
            sim.elapsed()
        })
    };
    let alone = time(1.0, Link::default());
    assert_eq!(time(0.25, Link::default()), 4 * alone);
    // 8,000 bytes each way, at 4 MB a second.
    assert_eq!(
        time(1.0, Link::with_latency(3 * MS).with_bandwidth(4_000_000)),
        alone + 2 * (3 * MS + 2 * MS)
    );
}

#[test]
fn seeds_differ_in_their_order_and_ids_and_each_repeats_itself() {
    let run = |seed| {
        Simulation::new().seed(seed).device("NPU:0").run(async |sim, runtime| {
            let function = unary(&runtime, counter).await.unwrap();
            let counts = join_all((0..6).map(|_| sim.spawn(call(&function, 1)))).await;
            (
                Vec::from_iter(counts.into_iter().map(|count| scalar(&count.unwrap()[0]))),
                sim.flow().to_string(),
            )
        })
    };
    let (orders, flows): (HashSet<_>, HashSet<_>) = (0..10).map(run).unzip();
    assert!(orders.len() > 5 && flows.len() == 10 && flows.contains(&run(3).1));
}

#[test]
#[ignore = "needs a seed in the environment, so the next test runs it alone"]
fn replay() {
    let seeds = Mutex::new(Vec::new());
    Simulation::new().run_seeds(0..5, async |sim, _| seeds.lock().unwrap().push(sim.seed()));
    assert_eq!(seeds.into_inner().unwrap(), [77]);
    Simulation::new().seed(1).run(async |sim, _| assert_eq!(sim.seed(), 77));
}

#[test]
fn the_environment_replays_a_seed() {
    run_alone("testkit::kit::replay", ("TENSORCAST_SEED", "77"));
}

#[test]
#[ignore = "fails on purpose, for the next test"]
fn fail_at_seed_three() {
    Simulation::new().run_seeds(0..5, async |sim, _| assert_ne!(sim.seed(), 3));
}

#[test]
fn a_failure_prints_its_seed() {
    let mut test = std::process::Command::new(std::env::current_exe().unwrap());
    let output = test
        .args(["fail_at_seed_three", "--ignored"])
        .env_remove("TENSORCAST_SEED")
        .output()
        .unwrap();
    assert!(
        String::from_utf8([output.stdout, output.stderr].concat())
            .unwrap()
            .contains("TENSORCAST_SEED=3")
    );
}

#[test]
fn the_flow_records_a_run_and_a_failed_assertion_prints_it() {
    let flow = Simulation::new().device("NPU:0").run(async |sim, runtime| {
        let function = unary(&runtime, |f, x| {
            ["CPU:0", "NPU:0"].iter().fold(x, |x, device| f.on(device, |f| f.add(x, x)))
        });
        apply(&function.await.unwrap(), 1).await.unwrap();
        sim.flow()
    });
    let story: [Pattern; 6] = [
        Kind::Joined.on("NPU:0"),
        Kind::Called.of("f"),
        Kind::Admitted.into(),
        Kind::TensorSent.on("CPU:0"),
        Kind::PartitionEnded.on("NPU:0"),
        Kind::Done.succeeding(),
    ];
    flow.assert_order(story);
    flow.assert_count(Kind::PartitionStarted, 2);
    flow.assert_count(Kind::Done.of("g"), 0);
    let message = panic_message(|| flow.assert_count(Kind::TensorSent.on("/device:CPU"), 2));
    assert!(
        message.contains("expected 2 of `TensorSent on /device:CPU:*`, but there are 1"),
        "{message}"
    );
    assert!(
        message
            .lines()
            .any(|line| line.starts_with('>') && line.ends_with("\"f\" CPU:0 -> NPU:0, 8 bytes")),
        "{message}"
    );
    let message = panic_message(|| flow.assert_order([Kind::Done, Kind::Called]));
    assert!(message.contains("expected `Called`, but there is none after"), "{message}");
}

#[test]
fn a_test_that_hangs_or_misnames_a_device_is_told_so() {
    let hang = || {
        Simulation::new()
            .time_limit(Duration::from_secs(10))
            .run(async |sim, _runtime| drop(sim.next(Kind::Crashed).await))
    };
    assert!(panic_message(hang).contains("has hung"));
    let misspelt = || {
        Simulation::new().run(async |sim, _runtime| {
            sim.hold(tensorcast::testkit::Point::Finish, "NUP:0").reached().await
        })
    };
    assert!(panic_message(misspelt).contains("NUP:0 has stopped 0 messages"));
    assert!(
        panic_message(|| Simulation::new().run(async |sim, _runtime| sim.crash("NPU:3")))
            .contains("no device matches \"NPU:3\"")
    );
    assert!(
        panic_message(|| Simulation::new().device("npu").run(async |_, _| ()))
            .contains("not a device name")
    );
}

#[test]
fn a_thousand_devices_serve_for_a_virtual_minute() {
    let cluster =
        (0..1000).fold(Simulation::new(), |cluster, id| cluster.device(&format!("NPU:{id}")));
    cluster.run(async |sim, runtime| {
        let function = unary(&runtime, |f, x| negate(f, "n", x)).await.unwrap();
        for round in 0..6 {
            sim.crash(&format!("NPU:{round}"));
            let negated = try_join_all((0..50).map(|x| apply(&function, x))).await.unwrap();
            assert!(negated.into_iter().eq((-49..=0).rev()));
            sim.sleep(Duration::from_secs(10)).await;
        }
        sim.flow().assert_count(Kind::Restarted, 6);
    });
}
