//! Tensors that stay on their devices.

use tensorcast::{Code, DType, DeviceSpec};

use super::*;
use crate::support::*;

fn large(value: i64) -> Tensor {
    vec![value; 1000].into()
}

#[tokio::test]
async fn calls_chain_through_handles_and_the_last_drop_frees_the_tensor() {
    let runtime = cpus(2).memory_limit(1 << 20).start().await.unwrap();
    let mut f = FunctionBuilder::new("sum");
    let (a, b) = (f.input::<i64>("a"), f.input("b"));
    let sum = f.add(a, b);
    f.output("sum", sum);
    let library = runtime.new_library();
    library.add(f.finish().unwrap()).unwrap();
    let sum = library.instantiate("sum").device("CPU:0").output_devices(["CPU:1"]).await.unwrap();
    let used =
        || runtime.devices().list().iter().map(|device| device.memory().used()).collect::<Vec<_>>();

    let mut handle = runtime.devices().put("CPU:0", large(0)).await.unwrap();
    assert_eq!(used(), [8000, 0]);
    for _ in 0..5 {
        let call = sum.call_with([("b", large(2).into()), ("a", handle.into())]);
        handle = call.keep_on_device().await.unwrap().into_vec().remove(0);
        assert_eq!(used(), [0, 8000]);
    }
    assert_eq!(
        (handle.dtype(), handle.shape(), &*short(&handle.device())),
        (DType::I64, &[1000][..], "CPU:1")
    );
    assert_eq!(sum.call_positional([&handle, &handle]).await.unwrap()[0], large(20));
    let (clone, value) = (handle.clone(), handle.fetch().await.unwrap());
    drop(handle);
    assert_eq!(used(), [0, 8000]);
    drop(clone);
    assert_eq!((used(), value), (vec![0, 0], large(10)));

    let floats = runtime.devices().put("CPU:0", Tensor::scalar(1.0f32)).await.unwrap();
    assert_fails(
        sum.call_positional([&floats, &floats]).await,
        Code::InvalidArgument,
        &["float32"],
    );
    let huge = runtime.devices().put("CPU:1", vec![0u8; 2 << 20].into()).await;
    assert_fails(huge, Code::ResourceExhausted, &["CPU:1"]);
}

#[tokio::test]
async fn a_handle_moves_off_a_device_that_is_removed_if_another_has_room() {
    let runtime = cpus(1).memory_limit(1000).start().await.unwrap();
    let (devices, roomy) = (runtime.devices(), |name| DeviceSpec::new(name).memory_limit(10_000));
    let first = devices.add(roomy("CPU:1")).await.unwrap();
    let handle = devices.put(&first, large(3)).await.unwrap();
    assert_fails(
        devices.remove(&first).await,
        Code::FailedPrecondition,
        &["CPU:1 serves on", "nowhere to go", "limit is 1000"],
    );
    let second = devices.add(roomy("CPU:2")).await.unwrap();
    devices.remove(&first).await.unwrap();
    assert_eq!((first.memory().used(), second.memory().used()), (0, 8000));
    assert_eq!((handle.device(), handle.fetch().await.unwrap()), (second, large(3)));
}

#[tokio::test]
async fn a_result_that_is_kept_during_a_drain_moves_too() {
    let held = Hold::new();
    let runtime = held.start(cpus(2)).await;
    let function = unary(&runtime, hold).device("CPU:1").await.unwrap();
    let running = begin(call(&function, -1).keep_on_device());
    held.latch.reached().await;
    let mut events = runtime.devices().events();
    let open = async {
        futures::StreamExt::next(&mut events).await;
        held.latch.open();
    };
    tokio::join!(runtime.devices().remove("CPU:1"), open).0.unwrap();
    let handle = &running.await.unwrap()["y"];
    assert_eq!((&*short(&handle.device()), scalar(&handle.fetch().await.unwrap())), ("CPU:0", -1));
}

#[tokio::test]
async fn a_handle_on_a_cpu_device_outlives_a_crash() {
    let runtime = cpus(2).start().await.unwrap();
    let function = unary(&runtime, |f, x| negate(f, "n", x)).await.unwrap();
    let handle = runtime.devices().put("CPU:1", large(1)).await.unwrap();
    runtime.devices().crash("CPU:1", "a drill").unwrap();
    assert_eq!(handle.fetch().await.unwrap(), large(1));
    assert_eq!(function.call_positional([&handle]).await.unwrap()[0], large(-1));
    runtime.shutdown().await;
    assert_eq!(handle.device().memory().used(), 0);
}
