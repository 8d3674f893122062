//! When batches leave, and what each of their calls sees. All is in virtual time.

use std::time::Duration;

use futures::future::{join, join_all};
use tensorcast::builder::{FunctionBuilder, Value};
use tensorcast::device::DeviceManager;
use tensorcast::testkit::{Event, Kind, Point, Sim, SimDevice, Simulation};
use tensorcast::{Batching, CancellationToken, Code, Error, Function, Runtime, Tensor};

use super::{send, values};
use crate::functions::{begin, call, counter, define, endless, unary};
use crate::support::*;

const MS: Duration = Duration::from_millis(1);

/// Gives `10 * x` for `x` in 0..100, and fails for any other.
pub fn look_up(f: &mut FunctionBuilder, x: Value<i64>) -> Value<i64> {
    let table = f.constant::<i64>(Tensor::from(Vec::from_iter((0..100i64).map(|x| 10 * x))));
    let axis = f.scalar(0i32);
    f.op("GatherV2", (table, x, axis)).output()
}

pub async fn batched(runtime: &Runtime, batching: Batching) -> Function {
    let function = unary(runtime, look_up).await.unwrap();
    function.batched(batching.assume_independent_rows()).await.unwrap()
}

/// Of any function but the one that [`occupy`] calls.
pub fn runs(sim: &Sim) -> usize {
    let is_ours = |event: &&Event| event.function.as_deref() != Some("other");
    sim.flow().iter().filter(is_ours).filter(|it| it.kind == Kind::PartitionStarted).count()
}

pub async fn occupy(sim: &Sim, runtime: &Runtime) -> impl Sized + use<> {
    occupy_device(sim, runtime, "CPU:0").await
}

/// Keeps the device from being idle, with a call that waits there for a tensor.
async fn occupy_device(sim: &Sim, runtime: &Runtime, device: &str) -> impl Sized + use<> {
    if runtime.devices().lookup("DSP:0").is_err() {
        sim.add(SimDevice::new("DSP:0").only_ops(["Invert"])).await.unwrap();
    }
    let other = define(&runtime.new_library(), "other", |f, x| {
        let y: Value<i64> = f.on("DSP:0", |f| f.op("Invert", x).output());
        f.on(device, |f| f.add(y, y))
    });
    let hold = sim.hold(Point::Transfer, device);
    let running = begin(call(&other.await.unwrap(), 1));
    hold.reached().await;
    (running, hold)
}

fn simulate(test: impl AsyncFn(Sim, Runtime) + Send + Sync) {
    Simulation::new().run_seeds(0..3, async |sim, runtime| test(sim, runtime).await);
}

#[test]
fn an_idle_device_takes_a_call_at_once_and_the_rest_gather() {
    simulate(async |sim, runtime| {
        let function = batched(&runtime, Batching::up_to(8).max_delay(1000 * MS)).await;
        let (start, hold) = (sim.elapsed(), sim.hold(Point::Finish, "CPU:0"));
        let first = begin(send(&function, &[99]));
        hold.reached().await;
        let rest = Vec::from_iter((0..10).map(|x| begin(send(&function, &[x, x + 50]))));
        hold.release();
        for (x, outputs) in (0..).zip(join_all(rest).await) {
            assert_eq!(values(outputs), [10 * x, 10 * x + 500]);
        }
        assert_eq!(values(first.await), [990]);
        // One, then four, four and two calls.
        assert_eq!(runs(&sim), 4);
        assert!(sim.elapsed() - start < MS);
    });
}

#[test]
fn a_busy_device_makes_a_call_wait_for_its_delay_but_not_for_its_deadline() {
    simulate(async |sim, runtime| {
        let function = batched(&runtime, Batching::up_to(8).max_delay(50 * MS)).await;
        let other = occupy(&sim, &runtime).await;
        let time = async |call| {
            let start = sim.elapsed();
            assert_eq!(values(call.await), [10]);
            (sim.elapsed() - start).as_millis()
        };
        assert_eq!(time(send(&function, &[1])).await, 50);
        assert_eq!(time(send(&function, &[1]).timeout(22 * MS)).await, 10);

        // The wait also ends when another function leaves the device idle.
        let leave = async {
            sim.sleep(5 * MS).await;
            drop(other);
        };
        assert_eq!(join(time(send(&function, &[1])), leave).await.0, 5);
    });
}

#[test]
fn only_calls_with_equal_shapes_and_equal_scalars_are_joined() {
    simulate(async |sim, runtime| {
        let model = runtime.load(fixture("models/toolbox")).await.unwrap();
        let scale = model.default_signature().unwrap();
        let scale = scale.batched(Batching::up_to(8).assume_independent_rows()).await.unwrap();
        let function = batched(&runtime, Batching::up_to(8)).await;
        let _other = occupy(&sim, &runtime).await;

        let shifted = [0f32, 1.0, 0.0, 1.0, 0.0].map(async |shift| {
            let x = Tensor::from_vec([1, 3], vec![1f32; 3]).unwrap();
            let outputs = scale.call([("x", x), ("shift", Tensor::scalar(shift))]).await.unwrap();
            assert_eq!(outputs["y"].as_slice::<f32>().unwrap(), [1.0, 2.0, 3.0].map(|y| y + shift));
        });
        join_all(shifted).await;
        assert_eq!(runs(&sim), 2);

        // Two kinds that batch, then a scalar, an empty call, a large one and one with a handle.
        let shapes: [&[usize]; 8] = [&[1, 2], &[2], &[2, 2], &[1], &[], &[0], &[9], &[1]];
        let shaped = shapes.iter().enumerate().map(async |(x, shape)| {
            let filled = |x| Tensor::from_vec(shape, vec![x as i64; shape.iter().product()]);
            let mut input = tensorcast::Argument::from(filled(x).unwrap());
            if x == 7 {
                input = runtime.devices().put("CPU:0", filled(x).unwrap()).await.unwrap().into();
            }
            assert_eq!(
                function.call_positional([input]).await.unwrap()[0],
                filled(10 * x).unwrap()
            );
        });
        join_all(shaped).await;
        assert_eq!(runs(&sim), 2 + 6);
        let kept = send(&function, &[3]).keep_on_device().await.unwrap();
        assert_eq!(kept[0].fetch().await.unwrap(), Tensor::from(vec![30i64]));
    });
}

#[test]
fn a_call_that_fails_takes_no_neighbour_with_it() {
    simulate(async |sim, runtime| {
        let function = batched(&runtime, Batching::up_to(64)).await;
        let _other = occupy(&sim, &runtime).await;
        let inputs = (0..64).map(|x| if x == 37 { 1234 } else { x });
        for (x, outcome) in (0..).zip(join_all(inputs.map(|x| send(&function, &[x]))).await) {
            match x {
                37 => assert_fails(outcome, Code::InvalidArgument, &["1234", "GatherV2"]),
                _ => assert_eq!(values(outcome), [10 * x]),
            }
        }
        // The batch, and two halves of each size from 32 down to 1.
        assert_eq!(runs(&sim), 1 + 2 * 6);
    });
}

#[test]
fn calls_that_fit_in_memory_only_alone_still_succeed() {
    let small = Simulation::new().runtime(Runtime::builder().memory_limit(12_000));
    small.run(async |sim, runtime| {
        let function = batched(&runtime, Batching::up_to(8000)).await;
        let _other = occupy(&sim, &runtime).await;
        let outcomes = join_all((0..8).map(|x| send(&function, &[x; 1000]))).await;
        (0..).zip(outcomes).for_each(|(x, outcome)| assert_eq!(values(outcome), [10 * x; 1000]));
        assert!(sim.flow().count(Kind::PartitionEnded.failing(Code::ResourceExhausted)) > 0);
    });
}

#[test]
fn an_assumption_that_the_shapes_refute_runs_the_calls_one_by_one() {
    simulate(async |sim, runtime| {
        let sum = unary(&runtime, |f, x| {
            let axis = f.scalar(0i32);
            f.op("Sum", (x, axis)).output()
        });
        let sum = sum.await.unwrap().batched(Batching::up_to(8).assume_independent_rows()).await;
        let (sum, _other) = (sum.unwrap(), occupy(&sim, &runtime).await);
        let sums = join_all([[1, 2], [3, 4]].map(|x| send(&sum, &x))).await;
        assert_eq!(Vec::from_iter(sums.into_iter().map(values)), [[3], [7]]);
    });
}

#[test]
fn each_call_keeps_its_own_deadline_and_the_last_to_leave_stops_the_batch() {
    simulate(async |sim, runtime| {
        let (function, token) =
            (batched(&runtime, Batching::up_to(4)).await, CancellationToken::new());
        let other = occupy(&sim, &runtime).await;
        let hold = sim.hold(Point::Start, "CPU:0");
        let gone = begin(send(&function, &[1234]));
        sim.sleep(MS / 10).await;
        drop(gone);
        let late = begin(send(&function, &[1]).timeout(20 * MS));
        let cancelled = begin(send(&function, &[2]).cancel_with(&token));
        let (dropped, patient) = (begin(send(&function, &[3])), begin(send(&function, &[4])));
        hold.reached().await;
        drop(dropped);
        token.cancel();
        assert_fails(cancelled.await, Code::Cancelled, &[]);
        assert_fails(late.await, Code::DeadlineExceeded, &[]);
        hold.release();
        assert_eq!((values(patient.await), runs(&sim)), (vec![40], 1));

        let hold = sim.hold(Point::Start, "CPU:0");
        let all = [1, 2, 3, 4].map(|x| begin(send(&function, &[x])));
        hold.reached().await;
        drop((all, other, hold));
        sim.sleep(10 * MS).await;
        assert_eq!(runs(&sim), 1);
        assert_eq!(runtime.devices().host_cpu().unwrap().status().in_flight, 0);
    });
}

#[test]
fn a_crash_under_a_batch_retries_each_call() {
    Simulation::new().device("NPU:0").run_seeds(0..10, async |sim, runtime| {
        let function = batched(&runtime, Batching::up_to(4)).await;
        let other = occupy_device(&sim, &runtime, "NPU:0").await;
        sim.fail_run("NPU:0", 1, Error::fatal("a drill"));
        let calls = [0, 1, 2, 3].map(|x| begin(send(&function, &[x])));
        sim.next(Kind::Retried).await;
        drop(other);
        (0..).zip(join_all(calls).await).for_each(|(x, it)| assert_eq!(values(it), [10 * x]));
    });
}

#[test]
fn the_wait_for_a_batch_is_bounded_and_a_shutdown_lets_it_finish() {
    Simulation::new().runtime(Runtime::builder().max_queued(6)).run(async |sim, runtime| {
        let function = batched(&runtime, Batching::up_to(2)).await;
        let (hold, mut calls) = (sim.hold(Point::Start, "CPU:0"), Vec::new());
        // Batches of one and two calls have left, and six calls wait.
        for x in 0..9 {
            calls.push(begin(send(&function, &[x])));
            sim.sleep(MS / 100).await;
        }
        assert_fails(send(&function, &[0]).await, Code::ResourceExhausted, &["max_queued"]);
        assert_fails(send(&function, &[0]).no_wait().await, Code::ResourceExhausted, &["not wait"]);
        hold.release();
        runtime.shutdown().await;
        (0..).zip(join_all(calls).await).for_each(|(x, it)| assert_eq!(values(it), [10 * x]));
        assert_fails(send(&function, &[0]).await, Code::Unavailable, &["shut down"]);
    });
}

#[test]
fn a_batcher_leaves_nothing_behind() {
    simulate(async |sim, runtime| {
        drop(occupy(&sim, &runtime).await);
        sim.sleep(MS).await;
        let (tasks, cpu) = (sim.tasks(), runtime.devices().host_cpu().unwrap());
        let function = batched(&runtime, Batching::up_to(4).max_delay(1000 * MS)).await;
        let other = occupy(&sim, &runtime).await;
        let waiting = begin(send(&function, &[1]).timeout(5000 * MS));
        sim.sleep(MS).await;
        drop((waiting, other, function));
        sim.sleep(MS).await;
        assert_eq!((sim.tasks(), cpu.memory().used()), (tasks, 0));
    });
}

#[test]
fn calls_in_a_batchers_mailbox_outlive_its_last_handle() {
    simulate(async |sim, runtime| {
        let running_sum = unary(&runtime, |f, x| {
            let axis = f.scalar(0i32);
            f.op("Cumsum", (x, axis)).output()
        });
        let function = running_sum.await.unwrap().batched(Batching::up_to(8)).await.unwrap();
        // These show that its calls cannot be joined, so the batcher keeps none of the others.
        let other = occupy(&sim, &runtime).await;
        join_all([[1, 2], [3, 4]].map(|x| send(&function, &x))).await;
        drop(other);
        sim.sleep(1000 * MS).await;

        // There are more than an actor handles at a time.
        let answers = Vec::from_iter((0..1000).map(|x| {
            let (sender, answer) = tokio::sync::oneshot::channel();
            send(&function, &[x, 1]).on_done(|outputs| drop(sender.send(outputs)));
            answer
        }));
        drop(function);
        for (x, answer) in (0..).zip(answers) {
            assert_eq!(values(answer.await.unwrap()), [x, x + 1]);
        }
    });
}

#[tokio::test]
async fn dropping_the_runtime_answers_the_calls_that_are_gathering() {
    let runtime = runtime().await;
    let function = batched(&runtime, Batching::up_to(4).max_delay(Duration::MAX)).await;
    let _other = begin(call(&unary(&runtime, |f, x| endless(f, x, &[""])).await.unwrap(), -1));
    let waiting = begin(send(&function, &[1]));
    drop(runtime);
    let code = waiting.await.unwrap_err().code();
    assert!(matches!(code, Code::Cancelled | Code::Unavailable), "{code}");
}

#[tokio::test]
async fn a_function_that_writes_or_has_no_rows_is_refused() {
    let (runtime, model) = toolbox().await;
    let anything = || Batching::up_to(8).assume_independent_rows();
    let writer = unary(&runtime, counter).await.unwrap();
    assert_fails(writer.batched(anything()).await, Code::FailedPrecondition, &["writes \"count\""]);
    let [spin, total] = ["spin", "total"].map(|name| model.signature(name).unwrap());
    assert_fails(spin.batched(anything()).await, Code::FailedPrecondition, &["first axis"]);
    assert_fails(total.batched(Batching::up_to(0)).await, Code::InvalidArgument, &["1 row"]);
    let unproved = total.batched(Batching::up_to(8)).await;
    assert_fails(unproved, Code::FailedPrecondition, &["Fill", "assume_independent_rows"]);
}
