//! What users' ops can do beyond mapping tensors: attributes, lists, resources, threads and batches.

use std::sync::{Arc, Condvar, Mutex, OnceLock};
use std::time::Duration;

use futures::future::join_all;
use tensorcast::backend::{Kernel, KernelContext, KernelCreator, Node, OpDef};
use tensorcast::device::Device;
use tensorcast::{Batching, Code, DType, Model, Result, Runtime, RuntimeBuilder, Tensor};

use crate::support::{assert_fails, until};

const X: &str = r#"node { name: "x" op: "Placeholder" attr { key: "dtype" value { type: DT_INT64 } }
    attr { key: "shape" value { shape { dim { size: -1 } } } } }"#;

async fn load(runtime: &Runtime, nodes: &str) -> Model {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("graph.pbtxt");
    std::fs::write(&path, format!("{X}\n{nodes}")).unwrap();
    runtime.load(path).no_signatures().await.unwrap()
}

async fn apply(builder: RuntimeBuilder, nodes: &str, x: Vec<i64>) -> Result<Tensor> {
    let runtime = builder.start().await?;
    let function = load(&runtime, nodes).await.subgraph(["x"], ["y"]).await?;
    Ok(function.call_positional([Tensor::from(x)]).await?.into_vec().remove(0))
}

fn with_op(
    op: OpDef,
    name: &str,
    compute: impl Fn(&KernelContext, &[Tensor]) -> Result<Vec<Tensor>> + Send + Sync + 'static,
) -> RuntimeBuilder {
    Runtime::builder().threads(2).op(op).kernel_with_context("CPU", name, compute)
}

/// Its kernel gives its node's attributes as text.
struct Describe;

impl KernelCreator for Describe {
    fn can_create(&self, node: Node<'_>) -> bool {
        node.op() == "Describe"
    }

    fn create(&self, node: Node<'_>, _: &Device) -> Result<Box<dyn Kernel>> {
        let shapes = node.shapes("shapes")?.unwrap();
        let text = format!(
            "{:?} {:?} {:?} {:?} {:?} {} {} {:?} {:?} {:?}",
            node.floats("floats")?.unwrap(),
            node.bools("bools")?.unwrap(),
            node.strings("strings")?.unwrap(),
            node.bytes("bytes")?.unwrap(),
            node.dtypes("dtypes")?.unwrap() == [DType::F32, DType::String],
            node.shape("shape")?.unwrap().accepts(&[5, 2]),
            shapes.len(),
            node.tensor("tensor")?.unwrap().as_slice::<i32>()?,
            node.function("function")?.unwrap(),
            node.floats("absent")?,
        );
        assert_fails(node.floats("strings"), Code::InvalidArgument, &["strings", "a float"]);
        Ok(Box::new(move |_: &[Tensor]| Ok(vec![Tensor::scalar(text.clone().into_bytes())])))
    }
}

#[tokio::test]
async fn a_kernel_reads_attributes_of_every_type() {
    let node = r#"node { name: "y" op: "Describe" input: "x"
        attr { key: "floats" value { list { f: [0.5, 2] } } }
        attr { key: "bools" value { list { b: [true, false] } } }
        attr { key: "strings" value { list { s: ["a", "b"] } } }
        attr { key: "bytes" value { s: "\377\000" } }
        attr { key: "dtypes" value { list { type: [DT_FLOAT, DT_STRING] } } }
        attr { key: "shape" value { shape { dim { size: -1 } dim { size: 2 } } } }
        attr { key: "shapes" value { list { shape {} shape {} } } }
        attr { key: "tensor" value { tensor { dtype: DT_INT32 int_val: 7 } } }
        attr { key: "function" value { func { name: "f" } } } }"#;
    let builder = Runtime::builder().op(OpDef::new("Describe")).kernel_creator("CPU", Describe);
    let expected = r#"[0.5, 2.0] [true, false] ["a", "b"] [255, 0] true true 2 [7] "f" None"#;
    assert_eq!(
        apply(builder, node, vec![]).await.unwrap(),
        Tensor::scalar(expected.as_bytes().to_vec())
    );
}

#[tokio::test]
async fn an_op_takes_and_gives_lists_of_tensors() {
    let op = OpDef::new("Reversed").output("count").output_list("items", "N");
    let builder = with_op(op, "Reversed", |_, inputs| {
        let count = Tensor::from(vec![inputs.len() as i64]);
        Ok([count].into_iter().chain(inputs.iter().rev().cloned()).collect())
    });
    let nodes = r#"node { name: "y" op: "f" input: "x" }
        library { function {
            signature { name: "f" input_arg { name: "a" type: DT_INT64 } output_arg { name: "z" type: DT_INT64 } }
            node_def { name: "minus" op: "Neg" input: "a" }
            node_def { name: "both" op: "Reversed" input: ["a", "minus:y:0"] attr { key: "N" value { i: 2 } } }
            node_def { name: "axis" op: "Const" attr { key: "value" value { tensor { dtype: DT_INT32 int_val: 0 } } } }
            node_def { name: "all" op: "ConcatV2" input: ["both:items", "both:count:0", "axis:output:0"] }
            ret { key: "z" value: "all:output:0" } } }"#;
    assert_eq!(apply(builder, nodes, vec![5]).await.unwrap(), vec![-5i64, 5, 2].into());
}

#[tokio::test]
async fn an_op_takes_and_gives_tensor_lists() {
    let builder = with_op(OpDef::new("ReversedList"), "ReversedList", |context, inputs| {
        let items = context.list_items(&inputs[0])?.into_iter().rev().collect();
        Ok(vec![context.make_list(DType::I64, items)?])
    });
    let nodes = r#"
        node { name: "any" op: "Const" attr { key: "value" value { tensor { dtype: DT_INT32 int_val: -1 } } } }
        node { name: "list" op: "TensorListFromTensor" input: ["x", "any"] }
        node { name: "reversed" op: "ReversedList" input: "list" }
        node { name: "y" op: "TensorListStack" input: ["reversed", "any"] }"#;
    assert_eq!(apply(builder, nodes, vec![1, 2, 3]).await.unwrap(), vec![3i64, 2, 1].into());
}

#[tokio::test]
async fn a_resource_is_filled_by_the_init_op_shared_by_devices_and_dropped_with_its_model() {
    struct Offset(OnceLock<i64>, #[expect(dead_code)] Arc<()>);
    let alive = Arc::new(());
    let token = alive.clone();
    let handle = move |context: &KernelContext, _: &[Tensor]| {
        let new = || Offset(OnceLock::new(), token.clone());
        Ok(vec![Tensor::from_resource(context.resources().lookup_or_create("", "offset", new)?)])
    };
    let runtime = with_op(OpDef::new("ResourceFoo"), "ResourceFoo", handle)
        .cpus(2)
        .op(OpDef::new("InitializeTableFoo").outputs::<&str>([]).stateful())
        .kernel("CPU", "InitializeTableFoo", |inputs| {
            inputs[0].as_resource::<Offset>()?.0.set(inputs[1].as_slice()?[0]).unwrap();
            Ok(vec![])
        })
        .op(OpDef::new("LookupTableFoo"))
        .kernel("CPU", "LookupTableFoo", |inputs| {
            assert_fails(inputs[0].as_resource::<String>(), Code::InvalidArgument, &["String"]);
            let offset = inputs[0].as_resource::<Offset>()?.0.get().unwrap();
            Ok(vec![Tensor::scalar(inputs[1].as_slice::<i64>()?[0] + offset)])
        });
    let runtime = runtime.start().await.unwrap();
    let (before, mut models) = (Arc::strong_count(&alive), Vec::new());
    for offset in [10, 20] {
        let nodes = format!(
            r#"node {{ name: "foo" op: "ResourceFoo" }}
            node {{ name: "offset" op: "Const"
                attr {{ key: "value" value {{ tensor {{ dtype: DT_INT64 int64_val: {offset} }} }} }} }}
            node {{ name: "init_all_tables" op: "InitializeTableFoo" input: ["foo", "offset"] }}
            node {{ name: "y" op: "LookupTableFoo" input: ["foo", "x"] }}
            node {{ name: "z" op: "LookupTableFoo" input: ["foo", "x"] device: "/device:CPU:1" }}"#
        );
        models.push((offset, load(&runtime, &nodes).await));
    }
    for (offset, model) in models {
        for fetch in ["y", "z"] {
            let function = model.subgraph(["x"], [fetch]).await.unwrap();
            let outputs = function.call_positional([Tensor::from(vec![1i64])]).await.unwrap();
            assert_eq!(outputs[0], Tensor::scalar(1i64 + offset));
        }
    }
    until("the resources are dropped", || Arc::strong_count(&alive) == before).await;
}

#[tokio::test]
async fn a_kernel_fills_its_result_on_the_compute_threads_within_the_budget() {
    let builder = with_op(OpDef::new("Iota"), "Iota", |context, inputs| {
        // No part ends before a second thread has begun one.
        let (begun, changed) = (Mutex::new(0), Condvar::new());
        let len = inputs[0].as_slice::<i64>()?[0] as usize;
        let iota = context.fill([len], 10, 1000, |start, part: &mut [i64]| {
            assert!(start % 10 == 0 && part.iter().all(|&it| it == 0));
            *begun.lock().unwrap() += 1;
            changed.notify_all();
            drop(changed.wait_while(begun.lock().unwrap(), |begun| *begun < 2));
            part.iter_mut().zip(start as i64..).for_each(|(element, index)| *element = index);
        });
        Ok(vec![iota?])
    });
    let (builder, node) =
        (builder.memory_budget(8 << 20), r#"node { name: "y" op: "Iota" input: "x" }"#);
    let iota = apply(builder.clone(), node, vec![5000]).await.unwrap();
    assert_eq!(iota, Vec::from_iter(0..5000i64).into());
    assert_fails(
        apply(builder, node, vec![2 << 20]).await,
        Code::ResourceExhausted,
        &["Iota", "budget"],
    );
}

#[tokio::test]
async fn a_kernel_hears_that_its_call_is_late() {
    let stopped = Arc::new(OnceLock::new());
    let report = stopped.clone();
    let builder = with_op(OpDef::new("Spin"), "Spin", move |context, _| {
        let error =
            std::iter::repeat_with(|| context.check_cancelled()).find_map(Result::err).unwrap();
        report.set(()).unwrap();
        Err(error)
    });
    let runtime = builder.start().await.unwrap();
    let model = load(&runtime, r#"node { name: "y" op: "Spin" input: "x" }"#).await;
    let spin = model.subgraph(["x"], ["y"]).await.unwrap();
    let call = spin.call_positional([Tensor::from(vec![0i64])]).timeout(Duration::from_millis(500));
    assert_fails(call.await, Code::DeadlineExceeded, &[]);
    until("the kernel stops", || stopped.get().is_some()).await;
}

#[tokio::test]
async fn an_op_is_batched_only_if_it_says_that_it_keeps_rows_apart() {
    let op = OpDef::new("Triple");
    for (op, is_batched) in
        [(op.clone(), false), (op.clone().elementwise(), true), (op.keeps_rows_apart(1), true)]
    {
        let builder = with_op(op, "Triple", |context, inputs| {
            let x = inputs[0].as_slice::<i64>()?;
            let triple = |start: usize, part: &mut [i64]| {
                part.iter_mut().zip(&x[start..]).for_each(|(y, x)| *y = 3 * x)
            };
            Ok(vec![context.fill(inputs[0].shape(), 1, 1, triple)?])
        });
        let runtime = builder.start().await.unwrap();
        let model = load(&runtime, r#"node { name: "y" op: "Triple" input: "x" }"#).await;
        let batched = model.subgraph(["x"], ["y"]).await.unwrap().batched(Batching::up_to(8)).await;
        if !is_batched {
            assert_fails(batched, Code::FailedPrecondition, &["Triple"]);
            continue;
        }
        let batched = batched.unwrap();
        let calls =
            join_all((0..50i64).map(|x| batched.call_positional([Tensor::from(vec![x])]))).await;
        for (outputs, x) in calls.into_iter().zip(0i64..) {
            assert_eq!(outputs.unwrap()[0], vec![3 * x].into());
        }
    }
}
