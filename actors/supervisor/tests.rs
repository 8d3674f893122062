//! Tests that drive the supervisor directly. Most replay scripts that ran on TensorFlow's device
//! manager, which start with no device and name any type, as a runtime does not allow.

use std::collections::HashMap;
use std::sync::Arc;
use std::task::{Context, Wake, Waker};

use crossbeam_channel::{Sender, unbounded};
use serde_json::{Value, json};

use crate::actors::admission::Capacity;
use crate::actors::host::Hosting;
use crate::actors::supervision::Supervision;
use crate::actors::system::ActorSystem;
use crate::actors::system_handle::SystemHandle;
use crate::backend::{Backend, BackendSpec, Partition, Program};
use crate::device::{Device, DeviceInfo, DeviceManager, StaticDeviceManager};
use crate::error::{Result, bail};
use crate::pool::ComputePool;

struct Idle;

impl Backend for Idle {
    fn compile(&self, _: Partition) -> Result<Arc<dyn Program>> {
        bail!(Unimplemented, "these scripts run nothing")
    }
}

/// Real incarnations are random, so this maps the script's numbers to devices.
struct Replay {
    handle: SystemHandle,
    devices: HashMap<u64, Device>,
}

fn items(list: &Value) -> impl Iterator<Item = &Value> {
    list.as_array().unwrap().iter()
}

fn texts(list: &Value) -> Vec<&str> {
    items(list).map(|item| item.as_str().unwrap()).collect()
}

fn status<T>(result: Result<T>) -> Value {
    json!({ "code": result.err().map_or("OK", |error| error.code().name()) })
}

impl Replay {
    fn make(&mut self, list: &Value) -> Result<Vec<Device>> {
        let make = |spec: &Value| {
            let info = DeviceInfo::new(spec["name"].as_str().unwrap().parse()?)?;
            let device =
                Device::new(info.with_description(spec["description"].as_str().unwrap_or("")));
            self.devices.insert(spec["incarnation"].as_u64().unwrap(), device.clone());
            Ok(device)
        };
        items(list).map(make).collect()
    }

    async fn add(&self, devices: Result<Vec<Device>>) -> Result<Vec<Device>> {
        let backend_spec = BackendSpec {
            create: Arc::new(|_| Ok(Arc::new(Idle))),
            is_builtin: true,
            physical_index: 0,
        };
        self.handle
            .add(move || {
                Ok(devices?.into_iter().map(|device| (device, backend_spec.clone())).collect())
            })
            .await
    }

    fn number_of(&self, incarnation: u64) -> u64 {
        *self
            .devices
            .iter()
            .find(|(_, device)| device.info().incarnation() == incarnation)
            .unwrap()
            .0
    }

    async fn step(&mut self, step: &Value) -> Value {
        let (manager, text) = (self.handle.snapshot(), |key: &str| step[key].as_str().unwrap());
        let device =
            step["incarnation"].as_u64().and_then(|number| self.devices.get(&number)).cloned();
        let resources = || device.as_ref().unwrap().resources();
        match text("op") {
            "add" => {
                let devices = self.make(&step["devices"]);
                status(self.add(devices).await)
            }
            "remove_by_name" => status(
                self.handle
                    .remove(texts(&step["names"]).into_iter().map(Into::into).collect())
                    .await,
            ),
            "remove" => {
                let devices = items(&step["incarnations"])
                    .map(|number| (&self.devices[&number.as_u64().unwrap()]).into());
                status(self.handle.remove(devices.collect()).await)
            }
            "lookup" => match manager.lookup(text("name")) {
                Ok(found) => {
                    json!({
                        "code": "OK",
                        "device": found.name().to_string(),
                        "incarnation": self.number_of(found.info().incarnation()),
                    })
                }
                missing => status(missing),
            },
            "list" => manager.list().iter().map(|device| device.name().to_string()).collect(),
            "list_attributes" => {
                let describe = |info: &DeviceInfo| {
                    json!({
                        "name": info.full_name(),
                        "type": info.device_type(),
                        "incarnation": self.number_of(info.incarnation()),
                    })
                };
                manager.list_info().iter().map(describe).collect()
            }
            "contains" => {
                manager.contains(device.map_or(0, |device| device.info().incarnation())).into()
            }
            "count" => manager.count().into(),
            "count_type" => manager.count_of_type(text("type")).into(),
            "host_cpu" => manager.host_cpu().map(|device| device.name().to_string()).into(),
            "debug_string" => manager.debug_string().into(),
            "mapping_string" => manager.mapping_string().into(),
            "create_resource" => status(resources().create(text("container"), text("name"), ())),
            "lookup_resource" => status(resources().lookup::<()>(text("container"), text("name"))),
            "delete_resource" => status(resources().delete::<()>(text("container"), text("name"))),
            "clear_containers" => {
                manager.clear_containers(&texts(&step["containers"]));
                Value::Null
            }
            op => panic!("unknown op {op}"),
        }
    }
}

fn start() -> ActorSystem {
    let threads = ComputePool::new(1).unwrap();
    ActorSystem::start(threads, Hosting::Threads, Supervision::new(), Capacity::default()).unwrap()
}

#[tokio::test]
async fn device_cases_of_the_manager() {
    let path = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/fixtures/devices/device_manager.json");
    let file: Value = serde_json::from_slice(&std::fs::read(path).unwrap()).unwrap();
    assert!(items(&file["cases"]).count() > 0);
    for case in items(&file["cases"]) {
        let system = start();
        let mut script = Replay { handle: system.handle().clone(), devices: HashMap::new() };
        if case["initial"].is_array() {
            let devices = script.make(&case["initial"]).unwrap();
            let fixed = StaticDeviceManager::new(devices.clone()).unwrap();
            script.add(Ok(devices)).await.unwrap();
            let dynamic = script.handle.snapshot();
            assert_eq!((fixed.list(), fixed.host_cpu()), (dynamic.list(), dynamic.host_cpu()));
        }
        for step in items(&case["steps"]) {
            assert_eq!(script.step(step).await, step["expect"], "{}: {step}", case["case"]);
        }
    }
}

/// Tells on which thread it is dropped.
struct DropReporter(Sender<String>);

impl Backend for DropReporter {
    fn compile(&self, partition: Partition) -> Result<Arc<dyn Program>> {
        Idle.compile(partition)
    }
}

impl Drop for DropReporter {
    fn drop(&mut self) {
        self.0.send(std::thread::current().name().unwrap().to_owned()).unwrap();
    }
}

struct WakeSignal(Sender<()>);

impl Wake for WakeSignal {
    fn wake(self: Arc<Self>) {
        let _ = self.0.send(());
    }
}

#[test]
fn an_addition_that_is_given_up_adds_nothing_and_runs_no_users_code_on_the_supervisor() {
    let system = start();
    let (handle, (dropped, dropped_on)) = (system.handle(), unbounded());
    let [(busy, is_busy), (release, released), (go, may_go), (wake, woken)] =
        [(); 4].map(|()| unbounded::<()>());
    handle.host.spawn(async move {
        busy.send(()).unwrap();
        let _ = released.recv();
    });
    is_busy.recv().unwrap();

    let create = Arc::new(move |_: &Device| Ok(Arc::new(DropReporter(dropped.clone())) as _));
    let mut addition = Box::pin(handle.add(move || {
        may_go.recv().unwrap();
        let info = DeviceInfo::new("/job:localhost/replica:0/task:0/device:CPU:0".parse()?)?;
        Ok(vec![(Device::new(info), BackendSpec { create, is_builtin: true, physical_index: 0 })])
    }));
    let waker = Waker::from(Arc::new(WakeSignal(wake)));
    let mut poll =
        || assert!(addition.as_mut().poll(&mut Context::from_waker(&waker)).is_pending());
    // The first poll has the backend made, and the second leaves it in the supervisor's mailbox.
    poll();
    go.send(()).unwrap();
    woken.recv().unwrap();
    poll();
    drop((addition, release));
    assert_ne!(dropped_on.recv().unwrap(), "tc-supervisor");
    assert_eq!(handle.snapshot().count(), 0);
}
