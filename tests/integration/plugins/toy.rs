//! What only a plugin of our own can be made to do.

use futures::StreamExt;
use tensorcast::backend::DeviceFactory;
use tensorcast::device::MemoryInfo;
use tensorcast::{Code, DeviceChange, DeviceEvents};

use super::*;
use crate::functions::{begin, device_of, unary};
use crate::support::*;

fn toy() -> LoadPlugin {
    Plugin::load("XLA", toy_path())
}

#[tokio::test]
async fn devices_have_the_plugins_attributes_and_memory() {
    let load = toy().option("a", 0).option("b", "text").option("c", vec![1, -2]).option("d", 0.5);
    let (runtime, plugin) = start(load.option("e", true).option("a", -7)).await;
    let second = runtime.devices().physical_device("XLA", 1).await.unwrap();
    assert_eq!(
        (second.platform(), second.pci_bus_id(), second.numa_node()),
        ("toy", Some("0000:02:00.0"), Some(1))
    );
    let details =
        Vec::from_iter(second.details().iter().map(|(name, value)| format!("{name}: {value}")));
    assert_eq!(
        details,
        [
            "coordinates: [0, 1]",
            "device_name: Toy 1000",
            "gigahertz: 1.5",
            "is_toy: true",
            "memory_bytes: 1048576",
            "pjrt_version: 0.81",
            // The toy gives its options as its version.
            "platform_version: b=\"text\" c=[1, -2] d=0.5 e=true a=-7",
        ]
    );
    let logical = runtime.devices().lookup("XLA:1").unwrap();
    assert_eq!(
        (logical.info().memory_limit(), logical.info().locality().bus_id),
        (Some(1 << 20), 2)
    );

    let function = function(&runtime, weighted).device("XLA:1").await.unwrap();
    check_weighted(&function, 2.0).await;
    let free = |used: u64| MemoryInfo::new((1 << 20) - used, 1 << 20);
    assert_eq!([0, 1].map(|index| plugin.memory(index).unwrap()), [free(0), free(4000)]);
    runtime.devices().remove("XLA:1").await.unwrap();
    assert_eq!(plugin.memory(1).unwrap(), free(0));
}

#[tokio::test]
async fn a_plugins_error_fails_its_run_and_a_lost_device_is_restarted() {
    let (runtime, plugin) = start(toy()).await;
    let device = runtime.devices().lookup("XLA:0").unwrap();
    let function = function(&runtime, weighted).await.unwrap();
    assert_fails(
        function.call_positional([row(|_| -13.0)]).await,
        Code::Internal,
        &["XLA:0", "tripped"],
    );
    assert_eq!(
        (check_weighted(&function, 1.0).await, plugin.stats().buffers),
        ("XLA:0".to_owned(), 1)
    );
    device.check().unwrap();

    // The call is retried, so it may end either way.
    drop(function.call_positional([row(|_| -14.0)]).await);
    assert_fails(device.check(), Code::Unavailable, &["crashed", "fallen off the bus"]);
    check_weighted(&function, 1.0).await;
}

#[tokio::test]
async fn a_node_that_cannot_be_compiled_runs_on_the_host_unless_none_can() {
    let mixed = |f: &mut FunctionBuilder, x: Value<f32>| {
        let before = weighted(f, x);
        let root = f.op("Sqrt", before).output();
        double(f, root)
    };
    let (runtime, plugin) = start(toy()).await;
    let call =
        async |runtime| function(runtime, mixed).await?.call_positional([row(|at| at + 1.0)]).await;
    let outputs = call(&runtime).await.unwrap();
    assert_eq!(outputs["y"], row(|at| 2.0 * (at + 1.0)));
    assert!(plugin.stats().host_ops == 1 && plugin.stats().executions >= 2, "{:?}", plugin.stats());

    let (broken, _) = start(toy().option("no_compiler", true)).await;
    assert_fails(call(&broken).await, Code::NotFound, &["XLA:0", "cannot compile", "no assembler"]);
}

/// The other tests' runtimes restart a device for ever.
async fn with_usual_supervision() -> Runtime {
    Runtime::builder().threads(2).factory(toy().await.unwrap()).start().await.unwrap()
}

async fn until_given_up(mut events: DeviceEvents) {
    while let Some(event) = events.next().await {
        if matches!(event.change, DeviceChange::GivenUp) {
            return assert_eq!(crate::functions::short(&event.device), "XLA:0");
        }
    }
    panic!("the device was never given up");
}

#[tokio::test]
async fn a_dead_card_fails_no_pure_call_and_is_given_up() {
    let runtime = with_usual_supervision().await;
    let (function, events) =
        (function(&runtime, weighted).await.unwrap(), runtime.devices().events());
    assert_eq!(check_weighted(&function, 1.0).await, "XLA:0");
    let calls = (-30..30).map(|x| x as f32).filter(|x| ![-13.0, -14.0, -15.0, -17.0].contains(x));
    futures::future::join_all(calls.map(|x| check_weighted(&function, x))).await;
    until_given_up(events).await;
    assert_ne!(check_weighted(&function, 1.0).await, "XLA:0");
}

#[tokio::test]
async fn a_card_that_dies_between_calls_is_found_by_a_fetch_or_a_health_check() {
    for is_fetched in [true, false] {
        let runtime = with_usual_supervision().await;
        let (double, events) =
            (function(&runtime, double).await.unwrap(), runtime.devices().events());
        let kept = double.call_positional([row(|_| -17.0)]).keep_on_device().await.unwrap();
        if is_fetched {
            assert_eq!(kept["y"].fetch().await.unwrap(), row(|_| -34.0));
        }
        until_given_up(events).await;
        assert_eq!(kept["y"].fetch().await.unwrap(), row(|_| -34.0));
    }
}

async fn assert_refused(load: LoadPlugin, code: Code, mentions: &[&str]) {
    let runtime = runtime().await;
    let negate = unary(&runtime, |f, x| f.op("Neg", x).output()).await.unwrap();
    assert_fails(load.await, code, mentions);
    assert_eq!(crate::functions::apply(&negate, 4).await.unwrap(), -4);
}

#[tokio::test]
async fn what_cannot_be_loaded_is_refused_and_the_runtime_goes_on() {
    let file = |path: PathBuf| Plugin::load("XLA", path);
    assert_refused(file(fixture("none.so")), Code::NotFound, &["none.so"]).await;
    assert_refused(file(fixture("npy")), Code::InvalidArgument, &["npy", "not a file"]).await;
    assert_refused(
        file(fixture("npy/stored.npz")),
        Code::InvalidArgument,
        &["stored.npz", "shared library"],
    )
    .await;
    assert_refused(
        toy().option("fail", true),
        Code::FailedPrecondition,
        &["client", "driver is missing"],
    )
    .await;
    assert_refused(Plugin::load("CPU", toy_path()), Code::InvalidArgument, &["cannot be CPU"])
        .await;
    assert_refused(toy().cache_size(0), Code::InvalidArgument, &["cache_size"]).await;
    #[cfg(target_os = "linux")]
    {
        let maps = std::fs::read_to_string("/proc/self/maps").unwrap();
        let library = maps.split_whitespace().find(|word| word.contains("/libgcc_s")).unwrap();
        assert_refused(
            file(library.into()),
            Code::InvalidArgument,
            &["libgcc_s", "not a PJRT plugin"],
        )
        .await;
    }
    check_weighted(&function(&start(toy()).await.0, weighted).await.unwrap(), 1.0).await;
}

#[tokio::test]
#[ignore = "the toy reads its version once, so the next test runs this alone"]
async fn load_a_spoilt_table() {
    match std::env::var("TOY_VERSION") {
        Ok(version) => {
            assert_refused(toy(), Code::Unimplemented, &["PJRT version", &version]).await
        }
        Err(_) => assert_refused(toy(), Code::FailedPrecondition, &["20 functions"]).await,
    }
}

#[tokio::test]
#[ignore = "the toy makes its table once, so the next test runs this alone"]
async fn load_as_a_gpu() {
    let describe = async |load: LoadPlugin| {
        let plugin = load.await.unwrap();
        let options = plugin.physical_devices().unwrap()[0].details()["platform_version"].clone();
        (options, plugin.memory(0).unwrap())
    };
    let (options, _) = describe(toy()).await;
    assert_eq!(options, "preallocate=false memory_fraction=0.9");
    let (options, _) =
        describe(toy().option("memory_fraction", 1).option("preallocate", true)).await;
    assert_eq!(options, "memory_fraction=1.0 preallocate=true");
    let (_, memory) = describe(toy().option("memory_fraction", 0.25)).await;
    assert_eq!(memory, MemoryInfo::new(1 << 20, 4 << 20));
}

#[test]
fn a_gpu_takes_memory_as_it_needs_it_and_reports_the_cards_total() {
    run_alone("plugins::toy::load_as_a_gpu", ("TOY_GPU", "1"));
}

#[test]
fn an_unsupported_version_is_refused() {
    for variable in [("TOY_VERSION", "1.0"), ("TOY_VERSION", "0.12"), ("TOY_FUNCTIONS", "20")] {
        run_alone("plugins::toy::load_a_spoilt_table", variable);
    }
}

#[tokio::test]
async fn the_cpu_keeps_strings_varying_shapes_and_light_nodes_between_them() {
    let (runtime, _) = start(toy()).await;
    let mixed = |f: &mut FunctionBuilder, x: Value<f32>| {
        let node = |f: &mut FunctionBuilder, op, name, x: Value<f32>| {
            f.op(op, x).name(name).output::<f32>()
        };
        let before = node(f, "Abs", "before", x);
        let text = f.op("AsString", before).name("text").output::<Vec<u8>>();
        let parsed = f.op("StringToNumber", text).output();
        let entering = node(f, "Neg", "entering", parsed);
        let product = f.op("MatMul", (entering, x)).name("product").output::<f32>();
        let leaving = node(f, "Relu", "leaving", product);
        let found = f.op("Where", leaving).output::<i64>();
        let found = f.cast::<_, f32>(found);
        f.op("MatMul", (found, x)).name("varying").output()
    };
    let placement = function(&runtime, mixed).await.unwrap().placement().await.unwrap();
    let names = ["before", "text", "entering", "product", "leaving", "varying"];
    assert_eq!(
        names.map(|name| device_of(&placement, name)),
        ["CPU:0", "CPU:0", "XLA:0", "XLA:0", "XLA:0", "CPU:0"]
    );
}

#[tokio::test]
async fn calls_that_were_given_up_never_reach_the_plugin() {
    let (runtime, plugin) = start(toy()).await;
    let double = function(&runtime, double).await.unwrap();
    let call = |value: f32| double.call_positional([Tensor::from(vec![value])]);
    call(1.0).await.unwrap();
    // Four of these fill the device until the toy compiles again.
    let stuck = [(); 4].map(|()| begin(call(-15.0)));
    while plugin.stats().executions < 5 {
        tokio::task::yield_now().await;
    }
    for _ in 0..20 {
        let late = call(2.0).timeout(std::time::Duration::from_millis(2)).await;
        assert_fails(late, Code::DeadlineExceeded, &[]);
    }
    while runtime.devices().lookup("XLA:0").unwrap().status().in_flight > 4 {
        tokio::task::yield_now().await;
    }
    double.call_positional([row(|at| at)]).await.unwrap();
    futures::future::try_join_all(stuck).await.unwrap();
    assert_eq!(plugin.stats().executions, 6);
}
