//! Calls, branches and rows side by side. Kernels that wait for each other show the structure on a
//! machine with any number of cores.

use std::collections::HashSet;
use std::sync::{Barrier, Mutex};
use std::thread;

use futures::future::try_join_all;
use tensorcast::backend::{Kernel, KernelCreator, Node};
use tensorcast::{Batching, Code, Error};
use tokio::task::LocalSet;

use super::*;
use crate::support::{assert_fails, until};

/// The op `Meet`, which returns its input, and first waits for the others if that is negative.
#[derive(Clone)]
struct Meet {
    barrier: Arc<Barrier>,
    is_brief: bool,
}

impl Meet {
    fn builder(parties: usize, is_brief: bool) -> RuntimeBuilder {
        let meet = Self { barrier: Arc::new(Barrier::new(parties)), is_brief };
        Runtime::builder().op(OpDef::new("Meet")).kernel_creator("CPU", meet)
    }
}

impl Kernel for Meet {
    fn compute(&self, inputs: &[Tensor]) -> Result<Vec<Tensor>> {
        match inputs[0].as_slice::<i64>() {
            Ok(&[..0, ..]) => _ = self.barrier.wait(),
            Ok(&[13]) => return Err(Error::new(Code::OutOfRange, "an unlucky number")),
            _ => {}
        }
        Ok(inputs.to_vec())
    }

    fn is_brief(&self) -> bool {
        self.is_brief
    }
}

impl KernelCreator for Meet {
    fn can_create(&self, node: Node<'_>) -> bool {
        node.op() == "Meet"
    }

    fn create(&self, _: Node<'_>, _: &Device) -> Result<Box<dyn Kernel>> {
        Ok(Box::new(self.clone()))
    }
}

fn meet(f: &mut FunctionBuilder, x: Value<i64>) -> Value<i64> {
    f.op("Meet", x).output()
}

async fn answering_thread(call: Call) -> String {
    let (sender, name) = tokio::sync::oneshot::channel();
    call.on_done(|outputs| {
        outputs.unwrap();
        sender.send(thread::current().name().unwrap().to_owned()).unwrap();
    });
    name.await.unwrap()
}

#[tokio::test]
async fn thirty_two_short_calls_to_one_device_are_in_their_kernels_at_once() {
    // On this thread, the device gets no message until all the calls have been sent.
    let test = async {
        let runtime = Meet::builder(32, true).threads(32).start_local().await.unwrap();
        let function = unary(&runtime, meet).await.unwrap();
        let alone = answering_thread(call(&function, 1)).await;
        assert_eq!(
            Some(&alone[..]),
            thread::current().name(),
            "it is short enough for the handler"
        );
        let calls = Vec::from_iter((1..=32).map(|x| begin(call(&function, -x))));
        for (outputs, x) in try_join_all(calls).await.unwrap().into_iter().zip(1i64..) {
            assert_eq!(outputs["y"], Tensor::scalar(-x));
        }
    };
    LocalSet::new().run_until(test).await;
}

#[tokio::test]
async fn a_short_call_does_not_queue_behind_long_ones() {
    let held = Hold::new();
    let runtime = held.start(Meet::builder(1, true).threads(2)).await;
    let [long, short] = [hold, meet].map(|op| unary(&runtime, op));
    let (long, short) = (long.await.unwrap(), short.await.unwrap());
    let long = [begin(call(&long, -1)), begin(call(&long, -2))];
    until("both threads should be held", || held.runs() == 2).await;
    assert!(answering_thread(call(&short, 1)).await.starts_with("tc-devices"));
    held.latch.open();
    try_join_all(long).await.unwrap();
}

#[tokio::test]
async fn devices_and_batchers_are_spread_over_actor_threads() {
    let runtime = Runtime::builder().threads(8).cpus(3).start().await.unwrap();
    let mut threads = HashSet::new();
    for device in ["CPU:0", "CPU:1", "CPU:2"] {
        let function = unary(&runtime, |f, x| f.add(x, x)).device(device).await.unwrap();
        threads.insert(answering_thread(call(&function, 1)).await);
    }
    assert_eq!(threads, HashSet::from([0, 1, 2].map(|index| format!("tc-devices-{index}"))));
    let function = unary(&runtime, |f, x| f.add(x, x)).await.unwrap();
    let batched = function.batched(Batching::up_to(4)).await.unwrap();
    let outputs = batched.call_positional([Tensor::from(vec![3i64])]).await.unwrap();
    assert_eq!(outputs["y"], Tensor::from(vec![6i64]));
}

/// The sum of `count` branches, of which the nth is `Meet(n * x)`.
fn towers(f: &mut FunctionBuilder, x: Value<i64>, count: i64) -> Value<i64> {
    let tower = |n| {
        let n = f.scalar(n);
        let scaled = f.mul(x, n);
        meet(f, scaled)
    };
    let towers = Vec::from_iter((1..=count).map(tower));
    towers.into_iter().reduce(|sum, tower| f.add(sum, tower)).unwrap()
}

#[tokio::test]
async fn the_branches_of_one_graph_are_in_their_kernels_at_once() {
    for count in [2, 8] {
        let runtime = Meet::builder(count, false).threads(2 * count).start().await.unwrap();
        let function = unary(&runtime, |f, x| towers(f, x, count as i64)).await.unwrap();
        for x in -3..0 {
            assert_eq!(apply(&function, x).await.unwrap(), x * (1..=count as i64).sum::<i64>());
        }
    }
}

#[tokio::test]
async fn a_branch_that_fails_names_its_node_and_stops_the_other() {
    let runtime = Meet::builder(1, false).threads(4).start().await.unwrap();
    let function = unary(&runtime, |f, x| {
        let (negative, negated) = (f.scalar(-1i64), negate(f, "negated", x));
        let start = f.mul(x, negative);
        let start = meet(f, start);
        let forever = endless(f, start, &["CPU:0"]);
        let x = negate(f, "again", negated);
        let failing = f.op("Meet", x).name("failing").output();
        f.add(forever, failing)
    });
    let failure = apply(&function.await.unwrap(), 13).await;
    assert_fails(failure, Code::OutOfRange, &["\"failing\"", "unlucky"]);
}

#[tokio::test]
async fn endless_branches_let_other_calls_have_the_threads() {
    let held = Hold::new();
    let runtime = held.start(Meet::builder(1, false).threads(2)).await;
    let forever = unary(&runtime, |f, x| {
        let doubled = f.add(x, x);
        let [left, right] = [x, doubled].map(|x| {
            let x = f.op("Hold", x).output::<i64>();
            let x = f.op("Neg", x).output();
            endless(f, x, &["CPU:0"])
        });
        f.add(left, right)
    });
    let (forever, other) = (forever.await.unwrap(), unary(&runtime, meet).await.unwrap());
    let _running = begin(call(&forever, 1));
    until("both branches should begin", || held.runs() == 2).await;
    for x in 1..5 {
        assert_eq!(apply(&other, x).await.unwrap(), x);
    }
}

#[tokio::test]
async fn random_graphs_give_the_same_when_their_branches_fork() {
    let threads = Arc::new(Mutex::new(HashSet::new()));
    let seen = threads.clone();
    let next = move |inputs: &[Tensor]| {
        seen.lock().unwrap().insert(thread::current().id());
        Ok(vec![Vec::from_iter(inputs[0].as_slice::<i64>()?.iter().map(|x| x + 1)).into()])
    };
    let builder = Runtime::builder().threads(4).op(OpDef::new("Next")).kernel("CPU", "Next", next);
    let runtime = builder.start().await.unwrap();
    // Vectors this long are on the heap, so a wrong reuse of a buffer would show.
    let spread = |x: i64| Tensor::from(vec![x; 16]);
    for seed in 0..60 {
        let (mut random, mut f) = (fastrand::Rng::with_seed(seed), FunctionBuilder::new("f"));
        let mut values = vec![(f.input::<i64>("x"), 3i64), (f.input("z"), 5)];
        for _ in 0..random.usize(4..60) {
            let reach = random.usize(1..=values.len());
            let [(a, x), (b, y)] =
                [(); 2].map(|()| values[values.len() - 1 - random.usize(..reach)]);
            values.push(match random.u8(..8) {
                0..4 => (f.op("Next", a).output(), x + 1),
                4 => (f.add(a, b), x + y),
                5 => (f.sub(a, b), x - y),
                6 => (f.op("Neg", a).output(), -x),
                _ => {
                    let (zero, one, turns) = (f.scalar(0i64), f.scalar(1i64), f.scalar(3i64));
                    let has_more = |f: &mut FunctionBuilder, (turn, _)| f.less(turn, turns);
                    let (_, sum) = f.while_loop((zero, a), has_more, |f, (turn, sum)| {
                        let [left, right] = [sum, b].map(|it| f.op("Next", it).output());
                        (f.add(turn, one), f.sub(left, right))
                    });
                    (sum, x - 3 * y)
                }
            });
        }
        let outputs = Vec::from_iter(values.iter().skip(2).rev().step_by(random.usize(1..6)));
        outputs.iter().enumerate().for_each(|(at, it)| f.output(&format!("y{at}"), it.0));
        let library = runtime.new_library();
        library.add(f.finish().unwrap()).unwrap();
        let function = library.instantiate("f").await.unwrap();
        for _ in 0..2 {
            let got = function.call([("x", spread(3)), ("z", spread(5))]).await.unwrap();
            for (at, (_, value)) in outputs.iter().enumerate() {
                assert_eq!(got[&format!("y{at}")[..]], spread(*value), "seed {seed}");
            }
        }
    }
    assert!(threads.lock().unwrap().len() > 1);
}
