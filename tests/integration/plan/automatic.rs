//! Automatic placement, judged by the virtual time that calls really take on simulated clusters.

use std::time::Duration;

use fastrand::Rng;
use tensorcast::builder::FunctionBuilder;
use tensorcast::plan::{Cluster, Link};
use tensorcast::testkit::{Sim, SimDevice, Simulation};
use tensorcast::{Function, Placement, Runtime, Tensor};

use super::{Float, define, dense, ones};
use crate::functions::{device_of, devices_of};

const WIDTH: usize = 64;

/// The devices are slow, so that products which are quick to compute take them a long time.
fn unequal() -> Cluster {
    let text = r#"
        device = [
            { name = "CPU:0", flops = "1 GFLOP/s", bandwidth = "1 GB/s" },
            { name = "GPU:0", flops = "3 GFLOP/s", bandwidth = "3 GB/s", memory = "1 GiB" },
            { name = "GPU:1", flops = "2 GFLOP/s", bandwidth = "2 GB/s", memory = "1 GiB" },
        ]
        link = [{ between = ["", ""], latency = "10 us", bandwidth = "4 GB/s" }]
    "#;
    text.parse().unwrap()
}

fn simulation(is_automatic: bool) -> Simulation {
    Simulation::new().cluster(unequal()).runtime(Runtime::builder().auto_place(is_automatic))
}

/// Six towers of three layers. Their sum is 1 + 2 + ... + 6 times a row of ones.
fn branches(f: &mut FunctionBuilder, x: Float) -> Float {
    let tower = |number: u8| {
        let gains = [f32::from(number), 2.0, 0.5].into_iter().enumerate();
        gains.fold(x, |x, (layer, gain)| dense(f, &format!("t{number}l{layer}"), x, WIDTH, gain))
    };
    let towers: Vec<_> = (1..=6).map(tower).collect();
    f.op("AddN", towers).attr("N", 6).name("sum").output()
}

async fn timed(sim: &Sim, function: &Function, rows: usize) -> (Duration, Tensor, Placement) {
    let start = sim.elapsed();
    let outputs = function.call(ones(rows, WIDTH)).await.unwrap();
    (sim.elapsed() - start, outputs["y"].clone(), outputs.placement().clone())
}

#[test]
fn parallel_branches_are_spread_over_unequal_devices() {
    let [(usual, ..), (automatic, predicted, devices)] = [false, true].map(|is_automatic| {
        simulation(is_automatic).run(async |sim, runtime| {
            let function = define(&runtime, branches).sample_inputs(ones(48, WIDTH)).await.unwrap();
            let (time, y, placement) = timed(&sim, &function, 48).await;
            assert_eq!(y.as_slice::<f32>().unwrap(), [21.0; 48 * WIDTH]);
            let plan = function.plan().inputs(ones(48, WIDTH)).await.unwrap();
            assert_eq!(plan.latency_if_automatic.is_some(), !is_automatic);
            (time, plan.latency, devices_of(&placement))
        })
    });
    // Together the devices are twice as fast as the best of them.
    assert!(automatic < usual.mul_f64(0.65), "{automatic:?} against {usual:?}");
    assert_eq!(devices, ["CPU:0", "GPU:0", "GPU:1"]);
    assert!(
        (0.8..1.25).contains(&predicted.div_duration_f64(automatic)),
        "{predicted:?}, {automatic:?}"
    );
}

#[test]
fn a_tiny_function_stays_on_one_device() {
    let tiny = |f: &mut FunctionBuilder, x| {
        let parts = ["Neg", "Abs", "Square", "Relu"].map(|op| -> Float { f.op(op, x).output() });
        f.op("AddN", parts).attr("N", 4).output()
    };
    let unlinked = Simulation::new().device("GPU:0").device(SimDevice::new("GPU:1").speed(2.0));
    let unlinked = unlinked.runtime(Runtime::builder().auto_place(true));
    let far = simulation(true).link("", "", Link::with_latency(Duration::from_millis(1)));
    // That is the fastest, unless it takes longer to reach than it saves.
    for (simulation, device) in [(simulation(true), "GPU:0"), (unlinked, "GPU:1"), (far, "CPU:0")] {
        simulation.run(async |sim, runtime| {
            let function = define(&runtime, tiny).sample_inputs(ones(1, WIDTH)).await.unwrap();
            assert_eq!(devices_of(&timed(&sim, &function, 1).await.2), [device]);
        });
    }
}

#[test]
fn every_constraint_is_kept() {
    let npu = SimDevice::new("NPU:0").speed(100.0).only_ops(["MatMul"]);
    simulation(true).device(npu).run(async |sim, runtime| {
        let write = |f: &mut FunctionBuilder, x| {
            let pinned = f.on("CPU:0", |f| dense(f, "pinned", x, WIDTH, 1.0));
            let typed = f.on("/device:GPU:*", |f| dense(f, "typed", pinned, WIDTH, 2.0));
            let (free, count) = (branches(f, typed), f.variable("count", Tensor::scalar(0f32)));
            let one = f.scalar(1f32);
            f.assign_add(count, one);
            let count = f.read(count);
            f.op("Mul", (free, count)).name("beside").colocate_with(pinned).output()
        };
        let function = || define(&runtime, write).sample_inputs(ones(24, WIDTH));
        let (_, y, placement) = timed(&sim, &function().await.unwrap(), 24).await;
        assert_eq!(y.as_slice::<f32>().unwrap(), [42.0; 24 * WIDTH]);
        let on = |node| device_of(&placement, node);
        assert_eq!(["pinned", "beside", "t3l1"].map(on), ["CPU:0", "CPU:0", "NPU:0"]);
        assert!(on("typed").starts_with("GPU") && on("sum") != "NPU:0");

        let named = function().device("/device:GPU:*").await.unwrap().placement().await.unwrap();
        assert_eq!(devices_of(&named), ["CPU:0", "GPU:0", "GPU:1"]);
        assert!(
            named.nodes().all(
                |node| !node.name.starts_with('t') || node.device.info().device_type() == "GPU"
            )
        );
    });
}

#[test]
fn it_follows_devices_that_join_and_crash() {
    simulation(true).run_seeds(0..3, async |sim, runtime| {
        let function = define(&runtime, branches).sample_inputs(ones(12, WIDTH)).await.unwrap();
        let (before, right, _) = timed(&sim, &function, 12).await;
        sim.add(SimDevice::new("GPU:2").speed(10.0)).await.unwrap();
        assert_eq!(devices_of(&function.placement().await.unwrap()), ["GPU:2"]);
        assert!(timed(&sim, &function, 12).await.0 < before / 2);
        sim.unplug("GPU:2");
        let (_, y, placement) = timed(&sim, &function, 12).await;
        assert!(y == right && !devices_of(&placement).contains(&"GPU:2".to_owned()));
    });
}

#[test]
fn it_comes_within_a_tenth_of_the_best_placement_that_can_be_run() {
    const NODES: u32 = 4;
    simulation(true).unrecorded().run_seeds(0..4, async |sim, runtime| {
        // With a number, its digits put each product on a device.
        let time = async |number: Option<usize>| {
            let write = |f: &mut FunctionBuilder, x| {
                let (mut rng, mut values, mut unread) =
                    (Rng::with_seed(sim.seed()), vec![x], vec![]);
                for node in 0..NODES {
                    let device = number
                        .map_or("", |it| ["CPU:0", "GPU:0", "GPU:1"][it / 3usize.pow(node) % 3]);
                    let source = rng.usize(..values.len()).min(rng.usize(..values.len()));
                    let (name, gain) = (format!("n{node}"), 1.0 + node as f32);
                    values.push(f.on(device, |f| dense(f, &name, values[source], WIDTH, gain)));
                    unread.retain(|&index| index != source);
                    unread.push(values.len() - 1);
                }
                for &index in &unread[1..] {
                    f.output(&format!("y{index}"), values[index]);
                }
                values[unread[0]]
            };
            let function = define(&runtime, write).sample_inputs(ones(24, WIDTH)).await.unwrap();
            timed(&sim, &function, 24).await.0
        };
        let mut best = Duration::MAX;
        for number in 0..3usize.pow(NODES) {
            best = best.min(time(Some(number)).await);
        }
        let found = time(None).await;
        assert!(found <= best.mul_f64(1.1), "{found:?} against {best:?}");
    });
}
