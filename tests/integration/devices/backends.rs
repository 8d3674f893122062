//! Factories and backends from outside the crate.

use std::collections::HashMap;
use std::sync::Arc;

use tensorcast::backend::{
    Backend, DeviceContext, DeviceFactory, Execution, Partition, Program, Turn,
};
use tensorcast::device::{DeviceManager, DeviceOptions, MemoryInfo, PhysicalDevice};
use tensorcast::{Code, DeviceSpec, Error, Result, Runtime, RuntimeBuilder, Tensor};

use super::fake::{Fake, Point};
use crate::support::*;

/// A backend that uses none of the crate's kernels. It knows the three ops of `frozen.pb`.
struct Abacus;

impl DeviceFactory for Abacus {
    fn device_type(&self) -> &str {
        "ABACUS"
    }

    fn platform(&self) -> &str {
        "beads"
    }

    fn physical_devices(&self) -> Result<Vec<PhysicalDevice>> {
        Ok(vec![PhysicalDevice::new("frame")])
    }

    fn memory(&self, _: usize) -> Result<MemoryInfo> {
        Ok(MemoryInfo::new(1000, 1000))
    }

    fn create_backend(&self, _: &DeviceContext) -> Result<Arc<dyn Backend>> {
        Ok(Arc::new(Self))
    }
}

impl Backend for Abacus {
    fn compile(&self, partition: Partition) -> Result<Arc<dyn Program>> {
        for node in partition.nodes() {
            if !["_Arg", "Const", "MatMul", "Relu", "AddV2"].contains(&node.op())
                || node.bool("transpose_b")? == Some(true)
            {
                return Err(Error::new(Code::Unimplemented, format!("no beads for {node:?}")));
            }
        }
        Ok(Arc::new(Sums(partition, Vec::new())))
    }
}

struct Sums(Partition, Vec<Tensor>);

impl Program for Sums {
    fn start(self: Arc<Self>, arguments: Vec<Tensor>) -> Result<Box<dyn Execution>> {
        Ok(Box::new(Self(self.0.clone(), arguments)))
    }
}

impl Execution for Sums {
    fn advance(&mut self, _: Turn<'_>) -> Result<Option<Vec<Tensor>>> {
        let mut values: HashMap<_, _> =
            self.0.parameters().iter().copied().zip(self.1.drain(..)).collect();
        for (id, node) in self.0.nodes().enumerate() {
            let inputs: Vec<&[f32]> =
                node.inputs().iter().map(|port| values[&port.node].as_slice().unwrap()).collect();
            let row = |f: &dyn Fn(usize) -> f32| Tensor::from_vec([1, 2], vec![f(0), f(1)]).ok();
            let value = match (node.op(), &inputs[..]) {
                ("MatMul", [x, w]) => row(&|j| x[0] * w[j] + x[1] * w[2 + j]),
                ("Relu", [x]) => row(&|j| x[j].max(0.0)),
                ("AddV2", [x, b]) => row(&|j| x[j] + b[j]),
                _ => node.constant().cloned(),
            };
            values.extend(value.map(|value| (id, value)));
        }
        Ok(Some(self.0.results().iter().map(|port| values[&port.node].clone()).collect()))
    }
}

#[tokio::test]
async fn two_runtimes_with_different_devices_run_side_by_side() {
    let abacus = Runtime::builder().factory(Abacus).start().await.unwrap();
    let npus =
        Runtime::builder().cpus(2).factory(Fake::new("NPU").boards(3)).start().await.unwrap();
    let run = async |runtime: &Runtime, device| {
        let model = runtime.load(fixture("models/frozen.pb")).device(device).await?;
        model.default_signature()?.call([("x", Tensor::from_vec([1, 2], vec![3.0f32, 1.0])?)]).await
    };
    let (first, second) = tokio::join!(run(&abacus, "ABACUS:0"), run(&npus, "NPU:2"));
    for outputs in [first, second] {
        assert_eq!(outputs.unwrap()["y"].as_slice::<f32>().unwrap(), [15.0, 10.0]);
    }
    assert_eq!(abacus.devices().device_set().prioritized_types(), ["ABACUS", "CPU"]);
    assert_eq!(
        (npus.devices().count(), npus.devices().device_set().client_device()),
        (5, npus.devices().host_cpu().as_ref())
    );
    assert_fails(run(&npus, "ABACUS:0").await, Code::InvalidArgument, &["ABACUS:0", "NPU:2"]);
    assert_fails(run(&npus, "npu 0").await, Code::InvalidArgument, &["not a device name"]);
    assert_fails(npus.devices().add("ABACUS:0").await, Code::NotFound, &["\"CPU\", \"NPU\""]);
    assert_fails(
        abacus.load(fixture("models/layers")).device("ABACUS:0").await,
        Code::Unimplemented,
        &["no beads"],
    );
}

async fn names(builder: RuntimeBuilder) -> Result<String> {
    let devices = builder.start().await?.devices().list();
    Ok(devices
        .iter()
        .map(|device| device.name().local_aliases().unwrap()[1].clone())
        .collect::<Vec<_>>()
        .join(" "))
}

#[tokio::test]
async fn options_and_filters_choose_what_is_created() {
    let builder = || Runtime::builder().factory(Abacus).factory(Fake::new("NPU").boards(2));
    assert_eq!(names(builder()).await.unwrap(), "ABACUS:0 CPU:0 NPU:0 NPU:1");
    assert_eq!(
        names(builder().device_filters(["/device:NPU".parse().unwrap()])).await.unwrap(),
        "CPU:0 NPU:0 NPU:1"
    );
    let split = DeviceOptions::new().virtual_devices([100, 200, 300]);
    assert_eq!(
        names(
            builder()
                .device_options("ABACUS", split)
                .device_options("NPU", DeviceOptions::new().count(0))
        )
        .await
        .unwrap(),
        "ABACUS:0 ABACUS:1 ABACUS:2 CPU:0"
    );

    for (device_type, options, code) in [
        ("ABACUS", DeviceOptions::new().virtual_devices([600, 600]), Code::InvalidArgument),
        ("NPU", DeviceOptions::new().memory_fraction(-0.5), Code::InvalidArgument),
        ("NPU", DeviceOptions::new().memory_fraction(f64::NAN), Code::InvalidArgument),
        ("NPU", DeviceOptions::new().prefix("/job:worker".parse().unwrap()), Code::InvalidArgument),
        ("CPU", DeviceOptions::new().count(0), Code::NotFound),
        ("TPU", DeviceOptions::new(), Code::NotFound),
    ] {
        assert_fails(names(builder().device_options(device_type, options)).await, code, &[]);
    }
}

#[tokio::test]
async fn devices_can_be_created_under_another_task_and_are_checked_against_their_hardware() {
    let runtime = Runtime::builder().factory(Abacus).start().await.unwrap();
    let options =
        DeviceOptions::new().prefix("/job:worker/replica:0/task:1".parse().unwrap()).count(2);
    let created = runtime.devices().create("CPU", options).await.unwrap();
    assert_eq!(created[1].name().to_string(), "/job:worker/replica:0/task:1/device:CPU:1");
    assert_eq!(created[1].resources().default_container(), "worker");
    for spec in [
        DeviceSpec::new("ABACUS:1").memory_limit(1001),
        DeviceSpec::new("ABACUS:1").physical_index(1),
        DeviceSpec::new("/device:ABACUS"),
    ] {
        assert_fails(runtime.devices().add(spec).await, Code::InvalidArgument, &["ABACUS"]);
    }
}

#[tokio::test]
async fn the_factory_with_the_higher_priority_serves_its_type() {
    let with = |priority| Fake::new("NPU").with_priority(priority);
    let runtime = Runtime::builder()
        .factory(with(1))
        .factory(with(3))
        .factory(with(2))
        .start()
        .await
        .unwrap();
    assert!(runtime.devices().lookup("NPU:0").unwrap().info().description().contains("fake 3"));
    assert_eq!(runtime.devices().device_set().prioritized_types(), ["CPU", "NPU"]);
    assert_fails(runtime.devices().register(with(3)), Code::AlreadyExists, &["NPU"]);
    assert_fails(
        runtime.devices().register(Fake::new("not a type")),
        Code::InvalidArgument,
        &["not a type"],
    );

    let failing = Fake::new("NPU").boards(3);
    failing.once_at(Point::Create, 2, || Err(Error::new(Code::PermissionDenied, "locked")));
    assert_fails(
        Runtime::builder().factory(failing.clone()).start().await,
        Code::PermissionDenied,
        &["NPU:2", "locked"],
    );
    assert_eq!(failing.live_backends(), 0);
}
