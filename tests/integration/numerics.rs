//! No optimization, and no number of threads, changes a result from TensorFlow's.

use std::hint::black_box;
use std::sync::mpsc;

use tensorcast::builder::{FunctionBuilder, Value};
use tensorcast::{Batching, Code, DType, Function, Optimizer, Runtime, Tensor};

use crate::support::*;

/// Every output of `make_rewrites.py`'s model that differs from TensorFlow's of that prefix.
pub async fn wrong_rewrites(runtime: &Runtime, device: &str, prefix: &str) -> Vec<String> {
    let optimizer = Optimizer::all().arithmetic(prefix.is_empty());
    let load = runtime.load(fixture("models/rewrites")).device(device).optimizer(optimizer);
    let (model, expected) = (load.await.unwrap(), arrays(fixture("models/rewrites.npz")));
    let mut wrong = Vec::new();
    for name in ["stable_forms", "softmaxes", "extremes", "products"] {
        let function = model.signature(name).unwrap();
        let input = expected[function.info().inputs()[0].name()].clone();
        for (name, got) in function.call_positional([input]).await.unwrap().iter() {
            let outcome = compare(got, &expected[&format!("{prefix}{name}")], 1e-6);
            wrong.extend(outcome.err().map(|problem| format!("{name}: {problem}")));
        }
    }
    wrong
}

#[tokio::test]
async fn arithmetic_is_rewritten_exactly_where_tensorflow_rewrites_it() {
    let runtime = runtime().await;
    assert_eq!(wrong_rewrites(&runtime, "", "").await, [""; 0]);
    assert_eq!(wrong_rewrites(&runtime, "", "eager_").await, [""; 0]);
}

async fn function(
    runtime: &Runtime,
    optimizer: Optimizer,
    write: impl FnOnce(&mut FunctionBuilder, Value<f32>) -> Value<f32>,
) -> Function {
    let (mut f, library) = (FunctionBuilder::new("f"), runtime.new_library());
    let x = f.input("x");
    let y = write(&mut f, x);
    f.output("y", y);
    library.add(f.finish().unwrap()).unwrap();
    library.instantiate("f").optimizer(optimizer).await.unwrap()
}

fn random(rng: &mut fastrand::Rng, shape: &[usize]) -> Tensor {
    let values = (0..shape.iter().product()).map(|_| rng.f32() - 0.5);
    Tensor::from_vec(shape, values.collect()).unwrap()
}

/// A product, with constant arithmetic and row-wise ops after it.
fn layer(f: &mut FunctionBuilder, x: Value<f32>, op: &str, filter: &[usize]) -> Value<f32> {
    let rng = &mut fastrand::Rng::with_seed(1);
    let weights = f.constant::<f32>(random(rng, filter));
    let mut product = f.op(op, (x, weights));
    if filter.len() == 4 {
        product = product.attr("padding", "SAME").attr("strides", vec![1i64; 4]);
    }
    let mut y = product.output();
    let channels = if op.starts_with("Depthwise") { filter[2] } else { filter[filter.len() - 1] };
    for op in ["BiasAdd", "Mul", "Sub"] {
        let terms = f.constant::<f32>(random(rng, &[channels]));
        y = f.op(op, (y, terms)).attr("T", DType::F32).output();
    }
    ["Tanh", "Softmax"].into_iter().fold(y, |y, op| f.op(op, y).attr("T", DType::F32).output())
}

#[tokio::test]
async fn neither_fusion_nor_the_number_of_threads_changes_a_bit() {
    let mut runtimes = Vec::new();
    for threads in [1, 2, 7] {
        runtimes.push(Runtime::builder().threads(threads).start().await.unwrap());
    }
    for (op, input, filter) in [
        ("MatMul", &[1, 700][..], &[700, 900][..]),
        ("MatMul", &[7, 300], &[300, 640]),
        ("MatMul", &[14, 900], &[900, 192]),
        ("MatMul", &[2003, 90], &[90, 3]),
        ("Conv2D", &[3, 45, 51, 32], &[3, 3, 32, 40]),
        ("Conv2D", &[1, 17, 13, 160], &[3, 3, 160, 168]),
        ("Conv2D", &[5, 41, 43, 24], &[3, 7, 24, 48]),
        ("Conv2D", &[1, 71, 131, 8], &[3, 59, 8, 8]),
        ("DepthwiseConv2dNative", &[2, 31, 29, 44], &[3, 3, 44, 1]),
        ("DepthwiseConv2dNative", &[2, 31, 29, 44], &[2, 4, 44, 1]),
    ] {
        let (x, mut results) = (random(&mut fastrand::Rng::with_seed(2), input), Vec::new());
        for (runtime, fuses) in runtimes.iter().zip([true; 3]).chain([(&runtimes[1], false)]) {
            let optimizer = Optimizer::all().fusion(fuses);
            let function = function(runtime, optimizer, |f, x| layer(f, x, op, filter)).await;
            results.push(function.call_positional([x.clone()]).await.unwrap()[0].clone());
        }
        let differing = results.iter().position(|result| *result != results[0]);
        assert_eq!(differing, None, "{op} of {input:?} and {filter:?}");
    }
}

fn keeps_denormals() -> bool {
    (black_box(f32::MIN_POSITIVE) / black_box(4.0)).to_bits() != 0
}

#[tokio::test]
async fn kernels_flush_denormals_and_users_code_does_not() {
    let own = |_: &[Tensor]| Ok(vec![Tensor::scalar(f32::from(keeps_denormals()))]);
    let runtime = Runtime::builder().threads(2).kernel("CPU", "Sign", own).start().await.unwrap();
    for uses_own in [false, true] {
        let function = function(&runtime, Optimizer::all(), |f, x| {
            let (square, one) = (f.mul(x, x), f.scalar(1f32));
            let factor = if uses_own { f.op("Sign", square).output() } else { one };
            let square = f.mul(square, factor);
            let guarded = f.op("DivNoNan", (one, square)).output();
            f.add(guarded, factor)
        });
        let function = function.await;
        // The first ends on the device's thread, and the second is shared among compute threads.
        for len in [1, 1 << 20] {
            let (sender, answer) = mpsc::channel();
            let call = function.call_positional([Tensor::from(vec![1e-20f32; len])]);
            call.on_done(move |outputs| sender.send((outputs, keeps_denormals())).unwrap());
            let (outputs, callback_keeps_them) = answer.recv().unwrap();
            assert!(outputs.unwrap()[0] == vec![1f32; len].into());
            assert!(callback_keeps_them && keeps_denormals());
        }
    }
}

#[tokio::test]
async fn a_weight_for_each_row_that_broadcasts_across_the_columns_is_not_batched() {
    let runtime = runtime().await;
    let folder = tempfile::tempdir().unwrap();
    let input = |name: &str, dims: &str| {
        let shape = format!("attr {{ key: 'shape' value {{ shape {{ {dims} }} }} }}");
        format!(
            "node {{ name: '{name}' op: 'Placeholder' {shape} attr {{ key: 'dtype' value {{ type: DT_FLOAT }} }} }}"
        )
    };
    let graph = input("scores", "dim { size: -1 } dim { size: 2 }")
        + &input("weight", "dim { size: -1 }")
        + "node { name: 'y' op: 'Mul' input: ['scores', 'weight'] }";
    std::fs::write(folder.path().join("graph.pbtxt"), graph).unwrap();
    let model = runtime.load(folder.path().join("graph.pbtxt")).await.unwrap();
    let batched = model.default_signature().unwrap().batched(Batching::up_to(8)).await;
    assert_fails(batched, Code::FailedPrecondition, &["\"y\" (Mul) works across the rows"]);
}
