//! Ops that run as one give TensorFlow's results, and fail as they would apart.

use tensorcast::{Activity, Code, DType, Trace};

use super::*;
use crate::support::*;

/// The tensor's first axis, repeated or cut to that length.
fn batch_of(tensor: &Tensor, batch: usize) -> Tensor {
    let (wide, mut shape) = (tensor.cast(DType::F64).unwrap(), tensor.shape().to_vec());
    shape[0] = batch;
    let values = wide.as_slice::<f64>().unwrap().iter().cycle().take(shape.iter().product());
    Tensor::from_vec(shape, values.copied().collect()).unwrap().cast(tensor.dtype()).unwrap()
}

fn ops_of(trace: &Trace) -> Vec<String> {
    let op = |activity| if let Activity::Op { op, .. } = activity { Some(op) } else { None };
    trace.take().into_iter().filter_map(|event| op(event.activity)).collect()
}

#[tokio::test]
async fn fused_ops_give_tensorflows_results_for_any_batch() {
    let runtime = cpus(1).start().await.unwrap();
    let model = runtime.load(fixture("models/fusions")).await.unwrap();
    let expected = arrays(fixture("models/fusions.npz"));
    for (name, largest, alone) in [
        ("layers", 301, &["Erf", "Erfc", "Mean", "Softmax", "FusedBatchNormV3"][..]),
        ("declined", 4, &[]),
        ("tangles", 203, &[]),
        ("recurrent", 103, &["Sigmoid", "Split"]),
    ] {
        let function = model.signature(name).unwrap();
        // More shapes than a formula remembers, then one that it does.
        for batch in [1, 2, 3, 5, largest, 0, 3] {
            let (specs, trace) = (function.info().inputs().iter(), Trace::new());
            let inputs = specs.map(|spec| batch_of(&expected[spec.name()], batch));
            let outputs = function.call_positional(inputs).trace(&trace).await.unwrap();
            for output in function.info().outputs().iter().map(|spec| spec.name()) {
                let outcome = compare(&outputs[output], &batch_of(&expected[output], batch), 1e-5);
                assert_eq!(outcome, Ok(()), "{output} for a batch of {batch}");
            }
            let mut unfused = ops_of(&trace);
            unfused.retain(|op| batch > 0 && alone.contains(&op.as_str()));
            assert_eq!(unfused, [""; 0], "{name} for a batch of {batch}");
        }
    }
}

/// The sum of `(-|ones| + [1, 2, 3])²`, where `x` is the shape of the ones.
async fn squares(runtime: &Runtime) -> Function {
    let function = unary(runtime, |f, x| {
        let (one, row) = (f.scalar(1f32), f.constant::<f32>(vec![1f32, 2.0, 3.0].into()));
        let ones = f.op("Fill", (x, one)).output::<f32>();
        let apply = |f: &mut FunctionBuilder, op, x| f.op(op, x).attr("T", DType::F32).output();
        let size = apply(f, "Abs", ones);
        let negated: Value<f32> = apply(f, "Neg", size);
        let sum = f.op("AddV2", (negated, row)).attr("T", DType::F32).name("sum").output();
        let square = apply(f, "Square", sum);
        let axes = f.constant::<i32>(vec![0, 1].into());
        let total = f.op("Sum", (square, axes)).output::<f32>();
        f.cast(total)
    });
    function.await.unwrap()
}

#[tokio::test]
async fn a_failure_among_fused_ops_names_its_own_node() {
    let runtime = cpus(1).start().await.unwrap();
    let (function, trace) = (squares(&runtime).await, Trace::new());
    let total =
        function.call_positional([Tensor::from(vec![7i64, 3])]).trace(&trace).await.unwrap();
    assert_eq!(scalar(&total[0]), 7 * 5);
    assert!(ops_of(&trace).contains(&"Abs+Neg+AddV2+Square".to_owned()));
    let misfit = function.call_positional([Tensor::from(vec![7i64, 2])]).await;
    assert_fails(misfit, Code::InvalidArgument, &["\"sum\" (AddV2)", "do not broadcast"]);
}

#[tokio::test]
async fn fused_ops_keep_to_the_memory_limit() {
    let runtime = cpus(1).memory_limit(1 << 20).start().await.unwrap();
    let function = squares(&runtime).await;
    let call = |rows: i64| function.call_positional([Tensor::from(vec![rows, 1])]);
    assert_eq!(scalar(&call(50_000).await.unwrap()[0]), 50_000 * 5);
    assert_fails(call(100_000).await, Code::ResourceExhausted, &["\"sum\" (AddV2)"]);
}

#[tokio::test]
async fn a_kernel_of_the_users_is_left_out() {
    let same = |inputs: &[Tensor]| Ok(inputs.to_vec());
    let runtime = cpus(1).kernel("CPU", "Neg", same).start().await.unwrap();
    let total =
        squares(&runtime).await.call_positional([Tensor::from(vec![7i64, 3])]).await.unwrap();
    assert_eq!(scalar(&total[0]), 7 * (4 + 9 + 16));
}
