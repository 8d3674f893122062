//! Handles through crashes.

use tensorcast::builder::FunctionBuilder;
use tensorcast::testkit::{Kind, Simulation};
use tensorcast::{Argument, Code, DType, Runtime, Tensor, TensorHandle};

use crate::functions::{define, unary};
use crate::support::assert_fails;

fn npus() -> Simulation {
    Simulation::new().device("NPU:0").device("NPU:1")
}

/// Too large to be copied just in case.
fn large(value: i64) -> Tensor {
    vec![value; 10_000].into()
}

#[test]
fn a_session_is_computed_again_from_at_most_64_calls() {
    npus().run(async |sim, runtime| {
        let (mut f, library) = (FunctionBuilder::new("step"), runtime.new_library());
        let (a, b) = (f.input::<i64>("a"), f.input::<i64>("b"));
        let (sum, modulus) = (f.add(a, b), f.scalar(1009i64));
        let next = f.op("FloorMod", (sum, modulus)).output::<i64>();
        f.output("a", b);
        f.output("b", next);
        library.add(f.finish().unwrap()).unwrap();
        let step =
            library.instantiate("step").device("/device:NPU").soft_placement(false).await.unwrap();
        let first = runtime.devices().put("NPU:0", large(0)).await.unwrap();
        let (mut state, mut expected, mut replayed) =
            (vec![Argument::from(first), large(1).into()], [0, 1], 0);
        for turn in 1..=200 {
            let handles: Vec<TensorHandle> =
                step.call_positional(state).keep_on_device().await.unwrap().into_vec();
            expected = [expected[1], (expected[0] + expected[1]) % 1009];
            if [3, 130, 200].contains(&turn) {
                sim.crash("/device:NPU");
                assert_eq!(handles[1].fetch().await.unwrap(), large(expected[1]));
                assert_eq!(handles[0].fetch().await.unwrap(), large(expected[0]));
                replayed += turn % 64;
                sim.flow().assert_count(Kind::Replayed, replayed);
            }
            state = handles.into_iter().map(Argument::from).collect();
        }
    });
}

#[test]
fn a_handle_that_would_come_out_otherwise_is_lost_and_says_why() {
    npus().run(async |sim, runtime| {
        let (library, keep) = (runtime.new_library(), async |function: &tensorcast::Function| {
            function
                .call_positional([large(1)])
                .keep_on_device()
                .await
                .unwrap()
                .into_vec()
                .remove(0)
        });
        let read = define(&library, "read", |f, x| {
            let offset = f.variable("offset", Tensor::scalar(5i64));
            let offset = f.read(offset);
            f.add(x, offset)
        });
        let random = define(&library, "random", |f, x| {
            let shape = f.op("Shape", x).output::<i32>();
            let drawn = f.op("RandomUniform", shape).attr("dtype", DType::F32).output::<f32>();
            f.cast(drawn)
        });
        let (read, random) = (read.await.unwrap(), random.await.unwrap());
        let (outdated, drawn) = (keep(&read).await, keep(&random).await);
        library.variables().set("offset", Tensor::scalar(7i64)).await.unwrap();
        let (current, derived) =
            (keep(&read).await, read.call_positional([&drawn]).keep_on_device().await.unwrap());
        sim.crash("/device:NPU");
        assert_eq!(current.fetch().await.unwrap(), large(8));
        assert_fails(
            outdated.fetch().await,
            Code::DataLoss,
            &["NPU:0 crashed", "\"read\"", "written since"],
        );
        assert_fails(read.call_positional([&drawn]).await, Code::DataLoss, &["random op"]);
        assert_fails(derived[0].fetch().await, Code::DataLoss, &["that it came from", "random op"]);
    });
}

#[test]
fn without_recovery_a_crash_takes_the_handles_on_its_device() {
    npus().runtime(Runtime::builder().recovery(false)).run(async |sim, runtime| {
        let double = unary(&runtime, |f, x| f.add(x, x)).await.unwrap();
        let handle = runtime.devices().put("NPU:0", large(1)).await.unwrap();
        sim.crash("NPU:0");
        assert_fails(handle.fetch().await, Code::DataLoss, &["NPU:0 crashed"]);
        assert_fails(double.call_positional([&handle]).await, Code::DataLoss, &["NPU:0 crashed"]);
    });
}
