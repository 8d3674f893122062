//! What a service does, played in a simulation: workers, batches, swaps, persistence and load.

use std::time::Duration;

use futures::future::join_all;
use tensorcast::testkit::{Kind, Point, Simulation};
use tensorcast::{Batching, Code, Function, LiveModel, Model, Runtime, Tensor};

use super::MS;
use crate::functions::{apply, call, counter, unary};
use crate::state::{seen, train};
use crate::support::{assert_fails, fixture, in_project, scalar};

const MINUTE: Duration = Duration::from_secs(60);

#[cfg(feature = "remote")]
#[test]
fn a_connected_worker_that_is_healed_rejoins() {
    Simulation::new().worker("gpu-box:2222", ["CPU:0", "GPU:0"]).run_seeds(
        0..5,
        async |sim, runtime| {
            assert_fails(runtime.connect("elsewhere:1").await, Code::Unavailable, &["elsewhere:1"]);
            let devices = runtime.connect("gpu-box:2222").await.unwrap();
            assert_eq!(devices[1].name().to_string(), "/job:worker/replica:0/task:0/device:GPU:0");
            let count = unary(&runtime, counter).device("/job:worker").await.unwrap();
            apply(&count, 1).await.unwrap();

            sim.unplug("gpu-box:2222");
            sim.sleep(MINUTE).await;
            sim.flow().assert_count(Kind::GivenUp, 2);
            assert!(!count.is_ready());
            sim.heal("gpu-box:2222");
            count.ready().await.unwrap();
            assert_eq!(apply(&count, 1).await.unwrap(), 2);

            assert_eq!(runtime.connect("late:2222").keep_dialling().await.unwrap(), []);
            let joined = sim.next(Kind::Joined.on("/job:worker/task:1"));
            sim.start_worker("late:2222", ["CPU:0"]);
            joined.await;
            runtime.disconnect("gpu-box:2222").await.unwrap();
            assert_eq!((apply(&count, 1).await.unwrap(), runtime.devices().count()), (3, 2));
        },
    );
}

#[test]
fn events_name_their_model_and_version_and_show_batches_and_swaps() {
    Simulation::new().run(async |sim, runtime| {
        let load = |name, version| {
            runtime.load(in_project("examples/digits/model")).name(name).version(version)
        };
        let (live, other) =
            (LiveModel::new(load("a", 1).await.unwrap()), load("b", 1).await.unwrap());
        let send = |function: &Function| function.call(function.made_up_inputs(1).unwrap());
        send(&other.default_signature().unwrap()).await.unwrap();
        let batched = live
            .default_signature()
            .unwrap()
            .batched(Batching::up_to(3).max_delay(MS))
            .await
            .unwrap();
        live.swap(load("a", 2).await.unwrap()).await.unwrap();
        let before = sim.flow().len();
        join_all((0..3).map(|_| sim.spawn(send(&batched)))).await;

        let flow = sim.flow();
        flow.assert_count(Kind::Done.of("serving_default").of_model("b"), 1);
        flow.assert_order([
            Kind::Swapped.of_model("a").of_version(2),
            Kind::BatchStarted.of_version(2),
        ]);
        // The first call finds the device idle, and goes alone.
        let batch = flow.iter().find(|event| event.kind == Kind::BatchStarted).unwrap().run;
        assert_eq!(
            flow.iter().filter(|event| event.kind == Kind::Batched && event.batch == batch).count(),
            2
        );
        assert_eq!(flow[before..].iter().filter(|event| event.kind == Kind::Done).count(), 3);
    });
}

async fn learner(runtime: &Runtime) -> Model {
    runtime.load(fixture("models/learner")).await.unwrap()
}

#[test]
fn a_swap_carries_state_over_without_losing_a_write() {
    Simulation::new().device("NPU:0").compile_time(MS).run_seeds(0..3, async |sim, runtime| {
        let live = LiveModel::new(learner(&runtime).await);
        let (step, names) =
            (live.signature("train").unwrap(), live.current().variables().names().await.unwrap());
        assert_fails(
            live.swap_carrying(learner(&runtime).await, ["wieghts"]).await,
            Code::NotFound,
            &["weights"],
        );
        let toolbox = runtime.load(fixture("models/toolbox")).await.unwrap();
        assert_fails(live.swap_carrying(toolbox, ["weights"]).await, Code::NotFound, &[]);

        // A write that stays in flight fails the swap, and the calls that were held go on.
        let (hold, next) = (sim.hold(Point::Finish, "NPU:0"), learner(&runtime).await);
        let train = |steps| {
            let step = step.clone();
            sim.spawn(async move { train(&step, steps).await })
        };
        let first = train(1);
        hold.reached().await;
        let meanwhile = async {
            sim.sleep(1000 * MS).await;
            Some(train(1))
        };
        let (swapped, second) = tokio::join!(biased; live.swap_carrying(next, &names), meanwhile);
        assert_fails(swapped, Code::DeadlineExceeded, &[]);
        hold.release();
        tokio::join!(biased; first, second.unwrap());

        let next = learner(&runtime).await;
        sim.slow_down("NPU:0", 200.0);
        let trainers = join_all([train(9), train(9)]);
        live.swap_carrying(next.clone(), &names).await.unwrap();
        assert!(seen(&next).await[1] < 20);
        trainers.await;
        assert_eq!(seen(&next).await, [7, 20]);
        let expected = &crate::support::arrays(fixture("models/learner.npz"))["weights"];
        crate::support::compare(&next.variables().get("weights").await.unwrap(), expected, 1e-4)
            .unwrap();
    });
}

#[test]
fn state_that_persists_is_saved_at_intervals_when_dropped_and_at_shutdown() {
    let folder = tempfile::tempdir().unwrap();
    let load = |runtime: &Runtime| {
        runtime.load(fixture("models/learner")).persist(folder.path().join("new"), MINUTE)
    };
    let step =
        async |model: &Model, steps| _ = train(&model.signature("train").unwrap(), steps).await;
    let simulation = Simulation::new().device("NPU:0");
    simulation.run(async |sim, runtime| {
        let model = load(&runtime).await.unwrap();
        assert_fails(load(&runtime).await, Code::AlreadyExists, &["new", "another model"]);
        step(&model, 3).await;
        sim.sleep(10 * MINUTE).await;
        sim.flow().assert_count(Kind::Saved.succeeding(), 1);
        // The process dies before the next interval.
        step(&model, 1).await;
        drop(runtime);
    });
    simulation.run(async |sim, runtime| {
        let model = load(&runtime).await.unwrap();
        assert_eq!(seen(&model).await, [7, 3]);
        step(&model, 2).await;
        drop(model);
        let live = LiveModel::new(load(&runtime).await.unwrap());
        live.swap_carrying(
            learner(&runtime).await,
            live.current().variables().names().await.unwrap(),
        )
        .await
        .unwrap();
        step(&live.current(), 4).await;
        sim.crash("NPU:0");
        runtime.shutdown().await;
    });
    simulation
        .run(async |_, runtime| assert_eq!(seen(&load(&runtime).await.unwrap()).await, [7, 9]));
}

#[test]
fn a_repository_resumes_each_version_from_its_own_folder() {
    use tensorcast::repository::{ModelConfig, Repository, Version};
    let folder = tempfile::tempdir().unwrap();
    for expected in [11, 12] {
        Simulation::new().run(async |_, runtime| {
            let builder =
                Repository::builder().model(ModelConfig::new("tools", fixture("models/toolbox")));
            let repository = builder.persist(folder.path(), MINUTE).start(&runtime).await.unwrap();
            let model = repository.get("tools", &Version::Latest).unwrap();
            model.signature("add").unwrap().call([("amount", Tensor::scalar(1i64))]).await.unwrap();
            assert_eq!(
                scalar(&model.signature("count").unwrap().call::<&str>([]).await.unwrap()[0]),
                expected
            );
            runtime.shutdown().await;
        });
    }
    assert!(folder.path().join("tools/1/state.index").exists());
}

#[cfg(feature = "bench")]
#[test]
fn the_load_generator_measures_virtual_time() {
    use tensorcast::bench::Benchmark;
    let link = tensorcast::plan::Link::with_latency(250 * MS);
    Simulation::new().device("NPU:0").link("CPU:0", "NPU:0", link).unrecorded().run(
        async |_, runtime| {
            let double = unary(&runtime, |f, x| f.add(x, x)).await.unwrap();
            let (benchmark, send) = (Benchmark::lasting(MINUTE), move || call(&double, 1));
            let closed = benchmark.closed_loop(3, send.clone()).await.unwrap();
            let open = benchmark.open_loop(10.0, send).await.unwrap();
            assert_eq!((closed.calls(), open.calls(), open.errors()), (360, 600, 0));
            for report in [closed, open] {
                assert!(report.latency(0.99).abs_diff(500 * MS) < MS, "{report}");
            }
            let refused =
                || std::future::ready(Err::<(), _>(tensorcast::Error::new(Code::Aborted, "no")));
            assert_eq!(Benchmark::lasting(MS).closed_loop(1, refused).await.unwrap().errors(), 101);
        },
    );
}
