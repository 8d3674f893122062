//! Small graphs that could take far more memory, stack or time than they appear to.

use tensorcast::{Code, Function, Result, Runtime, Tensor};

use crate::support::{assert_fails, until};

fn node(name: &str, op: &str, inputs: &[&str], attrs: &[(&str, &str)]) -> String {
    let attr = |(key, value): &(_, _)| format!("attr {{ key: {key:?} value {{ {value} }} }}");
    let attrs = String::from_iter(attrs.iter().map(attr));
    format!("node {{ name: {name:?} op: {op:?} input: {inputs:?} {attrs} }}\n")
}

fn constant(name: &str, dtype: &str, shape: &[usize], values: &str) -> String {
    let dims = String::from_iter(shape.iter().map(|size| format!("dim {{ size: {size} }}")));
    let tensor = format!("tensor {{ dtype: {dtype} tensor_shape {{ {dims} }} {values} }}");
    node(name, "Const", &[], &[("value", &tensor)])
}

/// From `x` to `y`.
async fn function(runtime: &Runtime, nodes: &[String]) -> Result<Function> {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("graph.pbtxt");
    std::fs::write(&path, node("x", "Placeholder", &[], &[]) + &nodes.concat()).unwrap();
    runtime.load(&path).no_signatures().await?.subgraph(["x"], ["y"]).await
}

async fn limited() -> Runtime {
    Runtime::builder().threads(1).memory_limit(16 << 20).start().await.unwrap()
}

#[tokio::test]
async fn an_op_that_repeats_a_string_meets_the_limit_before_it_copies() {
    let (runtime, long) = (limited().await, Tensor::from(vec![vec![b'a'; 4 << 20]]));
    let shared = [
        constant("zero", "DT_INT32", &[], ""),
        constant("many", "DT_INT32", &[], "int_val: 100000"),
        constant("zeros", "DT_INT32", &[100_000], ""),
        constant("margins", "DT_INT32", &[1, 2], "int_val: 50000"),
        constant("flags", "DT_BOOL", &[100_000], ""),
    ];
    for (op, inputs) in [
        ("Gather", &["x", "zeros"][..]),
        ("PadV2", &["x", "margins", "x"]),
        ("OneHot", &["zero", "many", "x", "x"]),
        ("SelectV2", &["flags", "x", "x"]),
        ("Pack", &["x"; 20_000]),
    ] {
        let repeat = function(&runtime, &[shared.concat(), node("y", op, inputs, &[])]).await;
        let outcome = repeat.unwrap().call([("x", long.clone())]).await;
        assert_fails(outcome, Code::ResourceExhausted, &[op, "memory limit"]);
    }
}

#[tokio::test]
async fn a_constant_cannot_repeat_its_value_without_bound() {
    let runtime = limited().await;
    for huge in [
        constant("y", "DT_FLOAT", &[1 << 33], "float_val: 1"),
        constant("y", "DT_STRING", &[1 << 20], &format!("string_val: '{}'", "a".repeat(1 << 16))),
    ] {
        assert_fails(function(&runtime, &[huge]).await, Code::ResourceExhausted, &["the limit of"]);
    }
}

#[tokio::test]
async fn a_table_reuses_the_room_of_what_was_removed() {
    let (runtime, types) = (limited().await, ["key_dtype", "value_dtype"]);
    let nodes = [
        node("table", "MutableHashTableV2", &[], &types.map(|name| (name, "type: DT_STRING"))),
        node("insert", "LookupTableInsertV2", &["table", "x", "x"], &[]),
        node("remove", "LookupTableRemoveV2", &["table", "x", "^insert"], &[]),
        node("y", "LookupTableSizeV2", &["table", "^remove"], &[]),
    ];
    let cycle = function(&runtime, &nodes).await.unwrap();
    for letter in 0..12 {
        let outputs = cycle.call([("x", Tensor::scalar(vec![letter; 1 << 20]))]).await.unwrap();
        assert_eq!(outputs["y"], Tensor::scalar(0i64));
    }
}

#[tokio::test]
async fn lists_may_be_nested_to_any_depth() {
    let (runtime, of_lists) = (limited().await, [("element_dtype", "type: DT_VARIANT")]);
    let mut nodes = vec![
        node("0", "EmptyTensorList", &["x", "x"], &of_lists),
        node("y", "TensorListLength", &["20000"], &[]),
    ];
    nodes.extend((0..20_000).map(|depth: i32| {
        node(&(depth + 1).to_string(), "TensorListPushBack", &["0", &depth.to_string()], &[])
    }));
    let nest = function(&runtime, &nodes).await.unwrap();
    assert_eq!(nest.call([("x", Tensor::scalar(-1))]).await.unwrap()["y"], Tensor::scalar(1));
}

#[tokio::test]
async fn a_call_that_is_dropped_within_a_long_op_frees_its_thread() {
    let runtime = Runtime::builder().threads(1).start().await.unwrap();
    let memory = runtime.devices().lookup("CPU:0").unwrap().memory().clone();
    let nodes = [
        node("matrix", "RandomUniform", &["x"], &[("dtype", "type: DT_DOUBLE")]),
        node("y", "Svd", &["matrix"], &[]),
    ];
    let values = function(&runtime, &nodes).await.unwrap();
    let of_side = |side: i32| values.call([("x", Tensor::from(vec![side; 2]))]);
    // Only the decomposition, which would take many minutes, holds five times the matrix.
    let has_begun = until("the op has begun", || memory.used() > 5 * 8 * 2000 * 2000);
    tokio::select! {
        _ = of_side(2000).into_future() => panic!("the op has ended"),
        () = has_begun => {}
    }
    until("the op has stopped", || memory.used() < 5 * 8 * 2000 * 2000).await;
    assert_eq!(of_side(30).await.unwrap()["y"].shape(), [30]);
}
