//! Users' ops and kernels.

use std::sync::atomic::AtomicI64;

use tensorcast::backend::{Kernel, KernelCreator, Node};
use tensorcast::{Code, Error};

use super::*;
use crate::devices::fake::Fake;
use crate::support::*;

fn constant(value: i64) -> impl Fn(&[Tensor]) -> Result<Vec<Tensor>> {
    move |_| Ok(vec![Tensor::scalar(value)])
}

/// Kernels for `Ticket`, which counts from its attribute `first`. They hold a clone of the `Arc`.
struct Tickets(Arc<()>, i32);

impl KernelCreator for Tickets {
    fn can_create(&self, node: Node<'_>) -> bool {
        node.op() == "Ticket"
    }

    fn create(&self, node: Node<'_>, _: &Device) -> Result<Box<dyn Kernel>> {
        let first = node.int("first")?.ok_or(Error::new(Code::OutOfRange, "where to begin?"))?;
        let state = (AtomicI64::new(first), self.0.clone());
        Ok(Box::new(move |_: &[Tensor]| {
            let (next, _alive) = &state;
            Ok(vec![Tensor::scalar(next.fetch_add(1, SeqCst))])
        }))
    }

    fn priority(&self) -> i32 {
        self.1
    }
}

#[tokio::test]
async fn a_kernel_keeps_its_state_for_as_long_as_its_instance() {
    let alive = Arc::new(());
    let builder = cpus(1).op(OpDef::new("Ticket").stateful());
    let runtime = builder.kernel_creator("CPU", Tickets(alive.clone(), 0)).start().await.unwrap();
    let library = runtime.new_library();
    let first = define(&library, "f", |f, _| f.op("Ticket", ()).attr("first", 100).output());
    let (first, again) = (first.await.unwrap(), library.instantiate("f").await.unwrap());
    let other = library.instantiate("f").state_handle("other").await.unwrap();
    for (function, expected) in [(&first, 100), (&again, 101), (&other, 100), (&first, 102)] {
        assert_eq!(apply(function, 0).await.unwrap(), expected);
    }
    assert_eq!(Arc::strong_count(&alive), 4);
    drop((first, again, other));
    let fresh = library.instantiate("f").await.unwrap();
    assert_eq!(apply(&fresh, 0).await.unwrap(), 100);
    while Arc::strong_count(&alive) > 3 {
        tokio::task::yield_now().await;
    }
    let refused = unary(&runtime, |f, _| f.op("Ticket", ()).name("t").output());
    assert_fails(refused.await, Code::OutOfRange, &["\"t\" (Ticket)", "where to begin?"]);
}

#[tokio::test]
async fn an_override_is_for_one_type_and_is_never_folded_or_fused() {
    let builder = cpus(1).factory(Fake::new("NPU")).kernel("CPU", "Neg", constant(1));
    let relu = |inputs: &[Tensor]| Ok(vec![Tensor::from_vec(inputs[0].shape(), vec![-1.0f32; 2])?]);
    let runtime = builder
        .kernel("CPU", "Neg", constant(7))
        .kernel("CPU", "Relu", relu)
        .start()
        .await
        .unwrap();
    for (device, expected, after_relu) in [("CPU:0", 7, [9.0f32, 9.0]), ("NPU:0", -5, [15.0, 10.0])]
    {
        let function = unary(&runtime, |f, _| {
            let five = f.scalar(5);
            negate(f, "n", five)
        });
        assert_eq!(apply(&function.device(device).await.unwrap(), 0).await.unwrap(), expected);
        let model = runtime.load(fixture("models/frozen.pb")).device(device).await.unwrap();
        let x = Tensor::from_vec([1, 2], vec![3.0f32, 1.0]).unwrap();
        let outputs = model.default_signature().unwrap().call([("x", x)]).await.unwrap();
        assert_eq!(outputs["y"].as_slice::<f32>().unwrap(), after_relu);
    }
}

#[tokio::test]
async fn a_pluggable_device_runs_users_kernels_that_its_backend_never_sees() {
    let divide = |inputs: &[Tensor]| {
        let x = scalar(&inputs[0]);
        Ok(vec![Tensor::scalar(x / 10), Tensor::scalar(x % 10)])
    };
    let builder = cpus(1).factory(Fake::new("NPU").only(&["AddV2", "Less", "While"]));
    let runtime = builder
        .op(OpDef::new("Digits").outputs(["tens", "units"]))
        .kernel("NPU", "Digits", divide)
        .start()
        .await
        .unwrap();
    let digit_sum = unary(&runtime, |f, x| {
        let zero = f.scalar(0);
        let step = |f: &mut FunctionBuilder, (x, sum)| {
            let digits = f.op("Digits", x).finish();
            (digits.output(0), f.add(sum, digits.output(1)))
        };
        f.while_loop((x, zero), |f, (x, _)| f.less(zero, x), step).1
    });
    let outputs = call(&digit_sum.await.unwrap(), 98765).await.unwrap();
    assert_eq!(
        (scalar(&outputs[0]), devices_of(outputs.placement())),
        (35, vec!["NPU:0".to_owned()])
    );
}

#[tokio::test]
async fn a_kernels_priority_decides_where_the_target_cannot() {
    for (priority, expected) in [(0, "NPU:0"), (1, "CPU:0")] {
        let runtime = cpus(1)
            .factory(Fake::new("NPU"))
            .factory(Fake::new("DSP").with_priority(1))
            .op(OpDef::new("Ticket"))
            .kernel_creator("NPU", Tickets(Arc::default(), 0))
            .kernel_creator("CPU", Tickets(Arc::default(), priority));
        let runtime = runtime.start().await.unwrap();
        let function =
            unary(&runtime, |f, _| f.op("Ticket", ()).name("t").attr("first", 0).output());
        let placement = function.device("DSP:0").await.unwrap().placement().await.unwrap();
        assert_eq!(device_of(&placement, "t"), expected);
    }
}

#[tokio::test]
async fn a_kernel_that_fails_or_panics_fails_only_its_run() {
    let moody = |inputs: &[Tensor]| match scalar(&inputs[0]) {
        1 => Err(Error::new(Code::Aborted, "not today")),
        2 => panic!("never"),
        3 => Ok(Vec::new()),
        _ => Ok(inputs.to_vec()),
    };
    let runtime = cpus(2).kernel("CPU", "Neg", moody).start().await.unwrap();
    let function = unary(&runtime, |f, x| {
        let y = f.on("CPU:1", |f| negate(f, "moody", x));
        f.add(y, x)
    });
    let function = function.await.unwrap();
    for (x, code, cause) in [
        (1, Code::Aborted, "not today"),
        (2, Code::Internal, "never"),
        (3, Code::Internal, "0 outputs"),
    ] {
        assert_fails(
            apply(&function, x).await,
            code,
            &["\"f\"", "\"moody\" (Neg", "CPU:1", "int64[]", cause],
        );
        assert_eq!(apply(&function, 4).await.unwrap(), 8);
    }
    assert!(
        function
            .placement()
            .await
            .unwrap()
            .devices()
            .iter()
            .all(|device| device.status().restarts == 0)
    );
}

#[tokio::test]
async fn ops_and_kernels_that_make_no_sense_are_refused() {
    assert_fails(cpus(1).op(OpDef::new("Relu")).start().await, Code::AlreadyExists, &["Relu"]);
    assert_fails(
        cpus(1).kernel("CPU", "Rleu", constant(0)).start().await,
        Code::NotFound,
        &["Rleu"],
    );
    assert_fails(
        cpus(1).kernel("CPU", "While", constant(0)).start().await,
        Code::InvalidArgument,
        &["While"],
    );
    let runtime = cpus(1).op(OpDef::new("Ticket")).start().await.unwrap();
    let function = unary(&runtime, |f, _| f.op("Ticket", ()).output());
    assert_fails(function.await, Code::InvalidArgument, &["(Ticket)", "has a kernel"]);
}

#[tokio::test]
async fn a_kernel_keeps_its_state_through_a_removal_that_fails() {
    let builder = cpus(2)
        .op(OpDef::new("Ticket").stateful())
        .kernel_creator("CPU", Tickets(Arc::default(), 0));
    let runtime = builder
        .supervision(eager().drain_timeout(std::time::Duration::from_millis(20)))
        .start()
        .await
        .unwrap();
    let ticket = unary(&runtime, |f, _| f.op("Ticket", ()).attr("first", 0).output())
        .device("CPU:1")
        .await
        .unwrap();
    let stuck = unary(&runtime, |f, x| endless(f, x, &[""])).device("CPU:1").await.unwrap();
    let (_stuck, mut events) = (begin(call(&stuck, -1)), runtime.devices().events());
    assert_eq!(apply(&ticket, 0).await.unwrap(), 0);
    let meanwhile = async {
        futures::StreamExt::next(&mut events).await;
        apply(&ticket, 0).await
    };
    let (removed, second) = tokio::join!(runtime.devices().remove("CPU:1"), meanwhile);
    assert_fails(removed, Code::DeadlineExceeded, &["serves on"]);
    assert_eq!(second.unwrap(), 1);
}
