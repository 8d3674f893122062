//! Replays cases whose results come from TensorFlow's C++ classes. Those of the device manager are
//! replayed beside the supervisor.

use std::sync::Arc;

use serde_json::{Value, json};
use tensorcast::backend::{Backend, DeviceContext, DeviceFactory};
use tensorcast::device::*;
use tensorcast::{Code, Error, Result, Runtime};

use crate::support::fixture;

fn file(name: &str) -> Value {
    serde_json::from_slice(&std::fs::read(fixture("devices").join(name)).unwrap()).unwrap()
}

fn items(list: &Value) -> &[Value] {
    list.as_array().unwrap()
}

fn cases<'a>(file: &'a Value, section: &str) -> &'a [Value] {
    assert!(!items(&file[section]).is_empty());
    items(&file[section])
}

fn fields(name: &DeviceName) -> Value {
    let mut all = json!({
        "job": name.job(),
        "replica": name.replica(),
        "task": name.task(),
        "type": name.device_type(),
        "id": name.id(),
    });
    all.as_object_mut().unwrap().retain(|_, value| !value.is_null());
    all
}

fn status(key: &str, result: Result<Value>) -> Value {
    result.map_or_else(
        |error| json!({ "code": error.code().name() }),
        |value| json!({ "code": "OK", key: value }),
    )
}

fn name_case(case: &Value) -> Value {
    let text = |key: &str| case[key].as_str().unwrap();
    let full = |key: &str| DeviceName::parse_full(text(key));
    let [a, b, name] = ["a", "b", "name"].map(|key| move || full(key).unwrap());
    let parsed = |result: Result<DeviceName>| {
        result
            .ok()
            .map(|name| json!({ "fields": fields(&name), "string": name.to_string() }))
            .into()
    };
    let merged = |conflicts| status("fields", a().merge(&b(), conflicts).map(|name| fields(&name)));
    let shares = || full("a").ok()?.shares_address_space(&full("b").ok()?);
    let printed = |name: Option<DeviceName>| Value::from(name.map(|name| name.to_string()));
    match text("op") {
        "parse_full" => parsed(full("name")),
        "parse_local" => parsed(DeviceName::parse_local(text("name"))),
        "parse_full_or_local" => parsed(text("name").parse()),
        "canonicalize" => status(
            "name",
            full("base")
                .and_then(|base| text("name").parse::<DeviceName>()?.canonicalize(&base))
                .map(|name| printed(Some(name))),
        ),
        "merge" => merged(Merge::Strict),
        "merge_soft" => merged(Merge::Soft),
        "merge_override" => merged(Merge::Override),
        "merge_unset" => fields(&a().or(&b())),
        "ensure_specification" => fields(&b().or(&a())),
        "is_specification" => a().matches(&b()).into(),
        "compatible" => a().is_compatible_with(&b()).into(),
        "same_address_space" => (shares() == Some(true)).into(),
        "different_address_space" => (shares() == Some(false)).into(),
        "address_space" => fields(&name().address_space()),
        "task_name" => printed(name().task_name()),
        "split" => {
            let split = |name: DeviceName| {
                Some(json!({
                    "task": name.address_space().to_string(),
                    "device": name.local_aliases()?[1],
                }))
            };
            full("name").ok().and_then(split).into()
        }
        "local_name" => {
            printed(text("name").parse::<DeviceName>().ok().and_then(|name| name.local_name()))
        }
        "mapping_names" => {
            let list = |aliases: Option<[String; 2]>| aliases.map_or(Vec::new(), Vec::from);
            json!({ "full": list(name().full_aliases()), "local": list(name().local_aliases()) })
        }
        // TensorFlow's function also parses, and calls a bad name an internal error.
        "host_cpu_name" => status(
            "name",
            full("name")
                .map(|name| printed(Some(name.host_cpu())))
                .map_err(|_| Error::new(Code::Internal, "")),
        ),
        "full_name" => {
            let [replica, task, id] =
                ["replica", "task", "id"].map(|key| case[key].as_u64().unwrap() as u32);
            printed(DeviceName::new(text("job"), replica, task, text("type"), id).ok())
        }
        "sort" => {
            let mut names: Vec<_> =
                items(&case["names"]).iter().map(|name| name.as_str().unwrap()).collect();
            names.sort_by_key(|&name| (DeviceName::parse_full(name).ok(), name));
            names.into()
        }
        op => panic!("unknown op {op}"),
    }
}

#[test]
fn device_cases_of_names() {
    for case in cases(&file("device_names.json"), "cases") {
        assert_eq!(name_case(case), case["expect"], "{case}");
    }
}

#[test]
fn device_cases_of_sets() {
    let file = file("device_manager.json");
    for case in cases(&file, "device_set_cases") {
        let device = |spec: &Value| {
            let info = DeviceInfo::new(spec["name"].as_str().unwrap().parse().unwrap()).unwrap();
            Device::new(info.with_local(spec["local"] != false))
        };
        let mut set: DeviceSet = items(&case["devices"]).iter().map(device).collect();
        for (device_type, priority) in file["device_set_priorities"].as_object().unwrap() {
            set.set_priority(device_type, priority.as_i64().unwrap() as i32);
        }
        let names = |devices: Vec<&Device>| {
            devices.iter().map(|device| device.name().to_string()).collect::<Value>()
        };
        let describe = |found: &Device| {
            let position = set.devices().iter().position(|device| device == found).unwrap();
            json!({
                "device": found.name().to_string(),
                "incarnation": case["devices"][position]["incarnation"],
            })
        };
        for step in items(&case["steps"]) {
            let got = match step["op"].as_str().unwrap() {
                "devices" => names(set.devices().iter().collect()),
                "find_by_name" => {
                    set.find_by_name(step["name"].as_str().unwrap()).map(describe).into()
                }
                "find_matching" => {
                    names(set.find_matching(&step["spec"].as_str().unwrap().parse().unwrap()))
                }
                "type_list" => set.types_by_priority().into(),
                "prioritized_types" => set.prioritized_types().into(),
                "prioritized_devices" => names(set.prioritized_devices()),
                op => panic!("unknown op {op}"),
            };
            assert_eq!(got, step["expect"], "{}: {step}", case["case"]);
        }
    }
}

/// The boards that a script describes.
struct Boards(Vec<Value>);

impl DeviceFactory for Boards {
    fn device_type(&self) -> &str {
        "NPU"
    }

    fn platform(&self) -> &str {
        "scripted"
    }

    fn physical_devices(&self) -> Result<Vec<PhysicalDevice>> {
        let board = |(index, spec): (usize, &Value)| {
            let device = PhysicalDevice::new(format!("Board{index}"))
                .with_pci_bus_id(format!("0000:0{index}:00.0"));
            spec["numa_node"]
                .as_u64()
                .into_iter()
                .fold(device, |device, node| device.with_numa_node(node as u32))
        };
        Ok(self.0.iter().enumerate().map(board).collect())
    }

    fn memory(&self, index: usize) -> Result<MemoryInfo> {
        let free = self.0[index]["free_bytes"]
            .as_u64()
            .ok_or_else(|| Error::new(Code::Internal, "no answer"))?;
        Ok(MemoryInfo::new(free, self.0[index]["total_bytes"].as_u64().unwrap()))
    }

    fn create_backend(&self, context: &DeviceContext) -> Result<Arc<dyn Backend>> {
        Ok(context.host_backend())
    }
}

fn device_options(script: &Value) -> DeviceOptions {
    script.as_object().unwrap().iter().fold(DeviceOptions::new(), |options, (key, value)| match key
        .as_str()
    {
        "device_count" => options.count(value.as_u64().unwrap() as usize),
        "visible_device_list" => options.visible(value.as_str().unwrap()),
        "memory_fraction" => options.memory_fraction(value.as_f64().unwrap()),
        "virtual_devices" => items(value).iter().fold(options, |options, limits| {
            options.virtual_devices(items(limits).iter().map(|mib| mib.as_u64().unwrap() << 20))
        }),
        key => panic!("unknown option {key}"),
    })
}

#[tokio::test]
async fn device_cases_of_the_pluggable_factory() {
    let describe = |device: &Device| {
        let (info, Locality { numa_node, bus_id, .. }) = (device.info(), device.info().locality());
        json!({
            "name": info.name().to_string(),
            "memory_limit": info.memory_limit(),
            "numa_node": numa_node,
            "bus_id": bus_id,
            "description": info.description(),
        })
    };
    for case in cases(&file("device_manager.json"), "pluggable_factory_cases") {
        let runtime = Runtime::builder().threads(1).start().await.unwrap();
        let devices = runtime.devices();
        assert!(devices.register(Boards(items(&case["physical"]).to_vec())).unwrap());
        for step in items(&case["steps"]) {
            let got = match step["op"].as_str().unwrap() {
                "list_physical" => status(
                    "devices",
                    devices
                        .physical()
                        .await
                        .map(|all| all[1..].iter().map(PhysicalDevice::name).collect()),
                ),
                "details" => {
                    let device = devices
                        .physical_device("NPU", step["index"].as_i64().unwrap() as usize)
                        .await;
                    status("details", device.map(|device| json!(device.details())))
                }
                "create" => {
                    // TensorFlow's factory hands its devices to the caller, so none is left for the
                    // next step.
                    let created = devices.create("NPU", device_options(&step["options"])).await;
                    devices.remove_all(created.iter().flatten()).await.unwrap();
                    assert_eq!(devices.count(), 1);
                    status("devices", created.map(|created| created.iter().map(describe).collect()))
                }
                op => panic!("unknown op {op}"),
            };
            assert_eq!(got, step["expect"], "{}: {step}", case["case"]);
        }
    }
}
