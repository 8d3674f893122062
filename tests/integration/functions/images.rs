//! A batch that goes through convolutions in parts gives what it would give whole.

use tensorcast::{Activity, Code, DType, Trace};

use super::*;
use crate::support::*;

/// Two images of this size make a part.
const SIDE: usize = 40;
const PIXELS: usize = SIDE * SIDE;

/// Multiplies images of one channel.
fn times(f: &mut FunctionBuilder, op: &str, x: Value<f32>, factor: f32) -> Value<f32> {
    let filter = f.constant::<f32>(Tensor::from_vec([1, 1, 1, 1], vec![factor]).unwrap());
    f.op(op, (x, filter)).attr("strides", vec![1i64; 4]).attr("padding", "SAME").output()
}

/// `5 * between(2 * x)`, and `2 * x` too if that is `exposed`.
async fn layers(
    runtime: &Runtime,
    exposed: bool,
    between: impl FnOnce(&mut FunctionBuilder, Value<f32>) -> Value<f32>,
) -> Function {
    let (mut f, library) = (FunctionBuilder::new("f"), runtime.new_library());
    let x = f.input("x");
    let doubled = times(&mut f, "DepthwiseConv2dNative", x, 2.0);
    let middle = between(&mut f, doubled);
    let y = times(&mut f, "Conv2D", middle, 5.0);
    f.output("y", y);
    if exposed {
        f.output("doubled", doubled);
    }
    library.add(f.finish().unwrap()).unwrap();
    library.instantiate("f").await.unwrap()
}

fn images(count: usize, value: impl Fn(usize) -> usize) -> Tensor {
    let values = (0..count * PIXELS).map(|at| value(at) as f32).collect();
    Tensor::from_vec([count, SIDE, SIDE, 1], values).unwrap()
}

fn runs_of_the_last_layer(trace: &Trace) -> usize {
    let is_last = |it: &Activity| matches!(it, Activity::Op { op, .. } if op == "Conv2D");
    trace.take().iter().filter(|event| is_last(&event.activity)).count()
}

fn square(f: &mut FunctionBuilder, x: Value<f32>) -> Value<f32> {
    f.op("Square", x).attr("T", DType::F32).output()
}

#[tokio::test]
async fn each_part_lands_in_its_own_place() {
    let runtime = cpus(1).start().await.unwrap();
    for exposed in [false, true] {
        let function = layers(&runtime, exposed, |f, x| {
            let squared = square(f, x);
            f.add(squared, x)
        });
        let function = function.await;
        for (count, parts) in [(1, 1), (2, 1), (5, 3), (8, 4)] {
            let (x, trace) = (|at: usize| at % 101, Trace::new());
            let outputs = function.call([("x", images(count, x))]).trace(&trace).await.unwrap();
            assert_eq!(outputs["y"], images(count, |at| 5 * (4 * x(at) * x(at) + 2 * x(at))));
            assert!(!exposed || outputs["doubled"] == images(count, |at| 2 * x(at)));
            assert_eq!(runs_of_the_last_layer(&trace), if exposed { 1 } else { parts });
        }
    }
}

#[tokio::test]
async fn ops_that_tell_images_apart_see_the_whole_batch() {
    let runtime = cpus(1).start().await.unwrap();
    let call = async |function: Function| function.call([("x", images(6, |at| at))]).await.unwrap();

    let offsets = layers(&runtime, false, |f, x| {
        let each = Tensor::from_vec([6, 1, 1, 1], vec![0f32, 1.0, 2.0, 3.0, 4.0, 5.0]).unwrap();
        let each = f.constant(each);
        f.add(x, each)
    });
    assert_eq!(call(offsets.await).await["y"], images(6, |at| 5 * (2 * at + at / PIXELS)));

    for axis in [0, -4] {
        let twice = layers(&runtime, false, |f, x| {
            let axis = f.scalar(axis);
            f.op("ConcatV2", (x, x, axis)).output()
        });
        assert_eq!(call(twice.await).await["y"], images(12, |at| 10 * (at % (6 * PIXELS))));
    }

    let padded = layers(&runtime, false, |f, x| {
        let sizes = Tensor::from_vec([4, 2], vec![1, 0, 0, 0, 0, 0, 0, 0]).unwrap();
        let sizes = f.constant::<i32>(sizes);
        f.op("Pad", (x, sizes)).output()
    });
    assert_eq!(call(padded.await).await["y"], images(7, |at| 10 * at.saturating_sub(PIXELS)));
}

#[tokio::test]
async fn near_a_memory_limit_the_batch_stays_whole() {
    let runtime = cpus(1).memory_limit(1 << 20).start().await.unwrap();
    let (function, trace) = (layers(&runtime, false, square).await, Trace::new());
    let outputs = function.call([("x", images(8, |_| 1))]).trace(&trace).await.unwrap();
    assert_eq!(outputs["y"], images(8, |_| 20));
    assert_eq!(runs_of_the_last_layer(&trace), 1);
}

#[tokio::test]
async fn a_failure_in_a_part_names_the_batch() {
    let runtime = cpus(1).start().await.unwrap();
    let function = layers(&runtime, false, |f, x| {
        let misfit = f.constant(Tensor::from_vec([3, 1], vec![1f32, 2.0, 3.0]).unwrap());
        f.add(x, misfit)
    });
    let failure = function.await.call([("x", images(6, |_| 1))]).await;
    assert_fails(failure, Code::InvalidArgument, &["do not broadcast", "part of a batch of 6"]);
}
