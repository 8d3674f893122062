//! State on workers that are killed and frozen. They are stock ones if `STOCK_PYTHON` is set.

use std::collections::BTreeSet;

use tensorcast::builder::{FunctionBuilder, Value};
use tensorcast::{DType, Model, Variables};

use super::processes::Process;
use super::*;
use crate::functions::{apply, counter, define};
use crate::support::{arrays, fixture, scalar};

/// A client, and a worker for each of its tasks.
struct Cluster {
    client: Runtime,
    workers: Vec<Option<Process>>,
}

impl Cluster {
    async fn of(count: usize) -> Self {
        let workers =
            futures::future::join_all((0..count).map(|_| Process::start("127.0.0.1:0"))).await;
        let client = runtime().await;
        for worker in &workers {
            client.connect(&worker.address).patience(Duration::from_secs(2)).await.unwrap();
        }
        Self { client, workers: workers.into_iter().map(Some).collect() }
    }

    /// The worker that has the variable, which is killed when it is dropped.
    async fn take_home(
        &mut self,
        function: &Function,
        variables: &Variables,
        name: &str,
    ) -> Process {
        function.ready().await.unwrap();
        let home = variables.device(name).await.unwrap().unwrap();
        self.workers[home.name().task().unwrap() as usize].take().unwrap()
    }
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn every_call_counts_once_through_a_kill_a_freeze_and_a_thaw() {
    const CALLS: i64 = 100;
    let mut cluster = Cluster::of(3).await;
    let library = cluster.client.new_library();
    let (count, variables) =
        (define(&library, "count", counter).device(WORKERS).await.unwrap(), library.variables());
    let (sender, mut tickets) = tokio::sync::mpsc::channel(1);
    for _ in 0..4 {
        let (count, sender) = (count.clone(), sender.clone());
        tokio::spawn(async move {
            for _ in 0..CALLS {
                sender.send(apply(&count, 1).await).await.unwrap();
            }
        });
    }
    let (mut seen, mut frozen) = (BTreeSet::new(), None);
    for call in 1..=4 * CALLS {
        assert!(seen.insert(tickets.recv().await.unwrap().unwrap()));
        match call {
            100 => drop(cluster.take_home(&count, &variables, "count").await),
            200 => {
                frozen.insert(cluster.take_home(&count, &variables, "count").await).signal("STOP")
            }
            300 => frozen.as_ref().unwrap().signal("CONT"),
            _ => {}
        }
    }
    assert_eq!(seen, (1..=4 * CALLS).collect());
    assert_eq!(scalar(&variables.get("count").await.unwrap()), 4 * CALLS);
    assert_eq!(variables.recovery().await.unwrap().recoveries, 2);
}

/// Adds a draw of each kind to the variable `sum`, two of them in a loop, and returns the sum.
fn gambler(f: &mut FunctionBuilder, turns: Value<i64>, seed: i64) -> Value<i64> {
    let sum = f.variable::<i64>("sum", Tensor::scalar(0i64));
    let (shape, [zero, one, high]) =
        (f.constant::<i32>(vec![5].into()), [0i64, 1, 1000].map(|it| f.scalar(it)));
    let add = |f: &mut FunctionBuilder, drawn: Value<i64>| {
        let weights = f.constant::<i64>(vec![1i64, 2, 3, 4, 5].into());
        let weighted = f.mul(drawn, weights);
        let total = f.op("Sum", (weighted, zero)).output();
        f.assign_add(sum, total);
    };
    let draw = |f: &mut FunctionBuilder, op: &str| {
        let drawn = f
            .op(op, shape)
            .attr("dtype", DType::F32)
            .attr("seed", seed)
            .attr("seed2", 2 * seed)
            .output();
        let scale = f.scalar(1000f32);
        let scaled = f.mul(drawn, scale);
        let rounded = f.cast(scaled);
        add(f, rounded);
    };
    draw(f, "TruncatedNormal");
    f.while_loop(
        zero,
        |f, turn| f.less(turn, turns),
        |f, turn| {
            draw(f, "RandomUniform");
            let drawn = f.op("RandomUniformInt", (shape, zero, high)).attr("seed", seed).output();
            add(f, drawn);
            f.add(turn, one)
        },
    );
    if seed == 0 {
        draw(f, "RandomStandardNormal");
        let cards = f.constant::<i64>(vec![1i64, 10, 100, 1000, 10_000].into());
        let shuffled = f.op("RandomShuffle", cards).output();
        add(f, shuffled);
        let (logits, draws, row) =
            (f.constant::<f32>(Tensor::zeros(DType::F32, [1, 9]).unwrap()), f.scalar(5i32), shape);
        let classes = f.op("Multinomial", (logits, draws)).output::<i64>();
        let classes = f.op("Reshape", (classes, row)).output();
        add(f, classes);
    }
    f.read(sum)
}

async fn learner(runtime: &Runtime, target: &str) -> (Model, impl AsyncFn() -> Tensor + use<>) {
    let model = runtime.load(fixture("models/learner")).device(target).await.unwrap();
    let step = model.signature("train").unwrap();
    (model, async move || crate::state::train(&step, 10).await)
}

#[tokio::test]
async fn a_replay_gives_the_same_bits_and_draws_the_same_numbers() {
    let mut cluster = Cluster::of(2).await;
    let client = cluster.client.clone();
    let ((model, train), (calm, train_calmly)) =
        (learner(&client, WORKERS).await, learner(&client, TASKS[1]).await);
    let mut gamblers = Vec::new();
    for seed in [0, 7] {
        let library = client.new_library();
        let function =
            define(&library, "gamble", |f, x| gambler(f, x, seed)).device(WORKERS).await.unwrap();
        apply(&function, 3).await.unwrap();
        gamblers.push((apply(&function, 2).await.unwrap(), function, library.variables()));
    }
    assert_eq!(train().await, train_calmly().await);

    drop(
        cluster.take_home(&model.signature("train").unwrap(), &model.variables(), "weights").await,
    );
    assert!(cluster.workers[0].is_none());
    assert_eq!(train().await, train_calmly().await);
    let weights = model.variables().get("weights").await.unwrap();
    assert_eq!(weights, calm.variables().get("weights").await.unwrap());
    crate::support::compare(&weights, &arrays(fixture("models/learner.npz"))["weights"], 1e-4)
        .unwrap();
    assert_eq!(crate::state::seen(&model).await, [7, 20]);
    for (sum, _, variables) in &gamblers {
        assert_eq!(scalar(&variables.get("sum").await.unwrap()), *sum);
    }
    // Without recovery the ops keep their own sequences, which the op cases check against TensorFlow.
    let plain = Runtime::builder().recovery(false).start().await.unwrap();
    let unprotected = crate::functions::unary(&plain, |f, x| gambler(f, x, 7)).await.unwrap();
    for turns in [3, 2] {
        apply(&unprotected, turns).await.unwrap();
    }
    assert_eq!(apply(&gamblers[1].1, 4).await.unwrap(), apply(&unprotected, 4).await.unwrap());
}

#[tokio::test]
async fn a_session_in_a_handle_outlives_its_worker_and_can_be_written_from() {
    let mut cluster = Cluster::of(3).await;
    let library = cluster.client.new_library();
    let step = define(&library, "step", |f, x| {
        let one = f.scalar(1);
        f.add(x, one)
    });
    let step = step.device(WORKERS).await.unwrap();
    let keep = define(&library, "keep", |f, x| {
        let kept = f.variable("kept", large(0));
        f.assign_add(kept, x);
        f.read(kept)
    });
    let keep = keep.device(WORKERS).await.unwrap();
    let mut session =
        step.call_positional([large(0)]).keep_on_device().await.unwrap().into_vec().remove(0);
    for turn in 2..=150 {
        session =
            step.call_positional([session]).keep_on_device().await.unwrap().into_vec().remove(0);
        if turn == 5 {
            keep.call_positional([&session]).await.unwrap();
        }
        if turn == 10 || turn == 150 {
            cluster.workers[session.device().name().task().unwrap() as usize] = None;
        }
    }
    assert_eq!(session.fetch().await.unwrap(), large(150));
    assert_eq!(library.variables().get("kept").await.unwrap(), large(5));
}

#[tokio::test]
async fn a_worker_that_is_down_is_dialled_until_it_comes() {
    let (client, address) = (runtime().await, Process::start("127.0.0.1:0").await.address.clone());
    assert!(client.connect(&address).await.is_err());
    assert_eq!(client.connect(&address).keep_dialling().await.unwrap(), []);
    let (model, train) = learner(&client, WORKERS).await;
    let step = model.signature("train").unwrap();
    assert!(!step.is_ready());

    let _worker = Process::start(&address).await;
    step.ready().await.unwrap();
    assert!(step.is_ready());
    train().await;
    assert_eq!(crate::state::seen(&model).await, [7, 10]);
}
