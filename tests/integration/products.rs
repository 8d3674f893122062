//! Attention, and products at every precision, against TensorFlow's answers in `make_products.py`.

use std::collections::HashMap;

use tensorcast::{
    Activity, Code, DType, Function, Model, Optimizer, Precision, Runtime, Tensor, Trace,
};

use crate::support::*;

/// One call of a signature: its inputs, and TensorFlow's outputs, by name.
type Case = HashMap<String, Tensor>;

fn cases(signature: &str) -> Vec<Case> {
    let all = arrays(fixture("models/products.npz"));
    let case = |number: usize| {
        let prefix = format!("{signature}/{number}/");
        let own = all
            .iter()
            .filter_map(|(key, it)| Some((key.strip_prefix(&prefix)?.into(), it.clone())));
        Some(Case::from_iter(own)).filter(|case| !case.is_empty())
    };
    Vec::from_iter((0..).map_while(case))
}

fn inputs(function: &Function, case: &Case) -> Vec<Tensor> {
    function.info().inputs().iter().map(|spec| case[spec.name()].clone()).collect()
}

async fn products(runtime: &Runtime, precision: Precision) -> Model {
    runtime.load(fixture("models/products")).precision(precision).await.unwrap()
}

/// Checks every case of a signature, and returns the ops that the last one ran.
async fn check(model: &Model, signature: &str, atol: f64) -> Vec<String> {
    let (function, trace, cases) =
        (model.signature(signature).unwrap(), Trace::new(), cases(signature));
    assert!(!cases.is_empty());
    for (number, case) in cases.iter().enumerate() {
        trace.take();
        let outputs =
            function.call_positional(inputs(&function, case)).trace(&trace).await.unwrap();
        for (name, output) in outputs.iter() {
            assert_eq!(compare(output, &case[name], atol), Ok(()), "{name} in case {number}");
        }
    }
    let op = |activity| if let Activity::Op { op, .. } = activity { Some(op) } else { None };
    trace.take().into_iter().filter_map(|event| op(event.activity)).collect()
}

fn relative_error(got: &Tensor, want: &Tensor) -> f32 {
    assert_eq!(got.shape(), want.shape());
    let pairs = got.as_slice::<f32>().unwrap().iter().zip(want.as_slice::<f32>().unwrap());
    let (gap, length) =
        pairs.fold((0.0, 0.0), |(gap, all), (a, b)| (gap + (a - b) * (a - b), all + b * b));
    f32::sqrt(gap / length)
}

#[tokio::test]
async fn attention_gives_tensorflows_results_however_it_is_spelled() {
    let runtime = runtime().await;
    let ops = check(&products(&runtime, Precision::Float32).await, "attention", 2e-5).await;
    let is_fused =
        |op: &&String| op.contains("Softmax") && (op.contains("MatMul") || op.contains("Einsum"));
    assert_eq!(ops.iter().filter(is_fused).count(), 5, "{ops:?}");
}

#[tokio::test]
async fn attention_names_the_node_that_fails() {
    let runtime = runtime().await;
    let function = products(&runtime, Precision::Float32).await.signature("attention").unwrap();
    let mut case = cases("attention").remove(0);
    case.insert("v".into(), Tensor::zeros(DType::F32, [1, 29, 2, 19]).unwrap());
    let outcome = function.call_positional(inputs(&function, &case)).await;
    assert_fails(outcome, Code::InvalidArgument, &["node", "29"]);
}

#[tokio::test]
async fn attention_takes_memory_in_proportion_to_its_length() {
    use tensorcast::builder::{FunctionBuilder, Value};

    // The scores alone would take 4 MiB.
    let (runtime, len) =
        (Runtime::builder().threads(2).memory_limit(1 << 20).start().await.unwrap(), 1024);
    let (mut f, library) = (FunctionBuilder::new("attend"), runtime.new_library());
    let [keys, values] = ["keys", "values"].map(|name| f.input::<f32>(name));
    let scores: Value<f32> =
        f.op("BatchMatMulV2", (keys, keys)).attr("adj_y", true).attr("T", DType::F32).output();
    let weights: Value<f32> = f.op("Softmax", scores).attr("T", DType::F32).output();
    let mixed: Value<f32> = f.op("BatchMatMulV2", (weights, values)).attr("T", DType::F32).output();
    f.output("mixed", mixed);
    library.add(f.finish().unwrap()).unwrap();
    // Equal keys give every position the mean of the values.
    let keys = Tensor::from_vec([1, len, 2], vec![1f32; 2 * len]).unwrap();
    let values = Tensor::from_vec([1, len, 1], (0..len).map(|at| at as f32).collect()).unwrap();
    let outputs =
        library.instantiate("attend").await.unwrap().call_positional([keys, values]).await.unwrap();
    assert_eq!(outputs[0].as_slice::<f32>().unwrap(), vec![511.5; len]);
}

#[tokio::test]
async fn a_reshape_works_out_its_own_sizes() {
    let runtime = runtime().await;
    let mut ops = check(&products(&runtime, Precision::Float32).await, "reshapes", 0.0).await;
    ops.retain(|op| op != "Reshape");
    assert_eq!(ops, ["Shape", "StridedSlice"]);
}

#[tokio::test]
async fn reduced_dtypes_round_as_tensorflow_does_fused_or_not() {
    let runtime = runtime().await;
    for optimizer in [Optimizer::all(), Optimizer::all().fusion(false)] {
        let model = runtime.load(fixture("models/products")).optimizer(optimizer).await.unwrap();
        // The products' sums are exact in `f32`, so each rounding has one right answer.
        check(&model, "dtypes", 0.0).await;
    }
}

#[tokio::test]
async fn each_precision_is_as_near_as_its_bits_allow() {
    let runtime = runtime().await;
    // A rounding to 8 bits is off by 0.2% on average, and one to 255 levels of a normal distribution by 0.7%.
    for (precision, errors) in [
        (Precision::Float32, 0.0..1e-6),
        (Precision::Bfloat16, 0.0..1e-2),
        (Precision::Int8, 1e-3..3e-2),
    ] {
        let unfused = Optimizer::all().fusion(false);
        let unfused =
            runtime.load(fixture("models/products")).precision(precision).optimizer(unfused);
        for model in [products(&runtime, precision).await, unfused.await.unwrap()] {
            for signature in ["language", "vision"] {
                let function = model.signature(signature).unwrap();
                for case in cases(signature) {
                    let outputs = function.call_positional(inputs(&function, &case)).await.unwrap();
                    for (name, output) in outputs.iter() {
                        let error = relative_error(output, &case[name]);
                        assert!(errors.contains(&error), "{name} at {precision} is off by {error}");
                    }
                }
            }
        }
    }
}

#[tokio::test]
async fn narrow_weights_take_less_memory_tied_embeddings_included() {
    let mut used = Vec::new();
    for precision in [Precision::Float32, Precision::Int8] {
        let runtime = runtime().await;
        let load = runtime.load(fixture("models/products")).signatures(["language"]);
        let _model = load.precision(precision).await.unwrap();
        used.push(runtime.devices().list()[0].memory().used());
    }
    assert!(2 * used[1] < used[0], "{used:?}");
}

#[tokio::test]
async fn a_row_at_int8_does_not_depend_on_its_batch() {
    let runtime = runtime().await;
    let function = products(&runtime, Precision::Int8).await.signature("language").unwrap();
    let ids = cases("language").remove(1).remove("ids").unwrap();
    let all = function.call_positional([ids.clone()]).await.unwrap();
    let first = Tensor::from_vec([1, 3], ids.as_slice::<i32>().unwrap()[..3].to_vec()).unwrap();
    let alone = function.call_positional([first]).await.unwrap();
    assert_eq!(
        alone["logits"].as_slice::<f32>().unwrap(),
        &all["logits"].as_slice::<f32>().unwrap()[..150]
    );
}

#[tokio::test]
async fn the_digits_are_read_as_well_at_every_precision() {
    let (runtime, held_out) = (runtime().await, arrays(in_project("examples/digits/held_out.npz")));
    let right = |digits: &Tensor| {
        let pairs = digits
            .as_slice::<i64>()
            .unwrap()
            .iter()
            .zip(held_out["label"].as_slice::<i64>().unwrap());
        pairs.filter(|(digit, label)| digit == label).count()
    };
    for precision in [Precision::Bfloat16, Precision::Int8] {
        let model =
            runtime.load(in_project("examples/digits/model")).precision(precision).await.unwrap();
        let call =
            model.default_signature().unwrap().call([("pixels", held_out["pixels"].clone())]);
        assert!(
            right(&call.await.unwrap()["digit"]) + 1 >= right(&held_out["digit"]),
            "{precision}"
        );
    }
}

#[cfg(feature = "cli")]
#[test]
fn one_command_shows_the_error_of_each_precision() {
    let shell = crate::cli::Shell::new();
    shell.write("ids.json", "[[1, 2, 3], [4, 5, 6]]");
    let command = "precision products --signature language --inputs ids.json";
    let report: serde_json::Value =
        serde_json::from_str(&shell.run(&format!("{command} --json"), 0)).unwrap();
    let error = |precision: &str| {
        report[precision]["outputs"]["logits"]["relative_error"].as_f64().unwrap()
    };
    assert!(
        error("f32") == 0.0 && error("bf16") < error("int8") && error("int8") < 3e-2,
        "{report}"
    );
    let text = shell.run(&format!("{command} --precision int8"), 0);
    assert!(
        text.contains("relative error") && text.contains("int8") && !text.contains("bf16"),
        "{text}"
    );
    assert!(shell.run("run products --precision int4", 2).contains("use f32, tf32, bf16 or int8"));
}
