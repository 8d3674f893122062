//! `tensorcast devices`.

use std::fmt::Display;

use bytesize::ByteSize;
use clap::Args;
use serde_json::{Value, json};
use tensorcast::Result;
use tensorcast::device::{DeviceInfo, DeviceManager, PhysicalDevice};

use crate::options::RuntimeOptions;

#[derive(Args)]
pub struct Devices {
    /// Print JSON
    #[arg(long)]
    json: bool,
    /// Run the conformance suite on this device instead, such as GPU:0
    #[cfg(feature = "testkit")]
    #[arg(long, value_name = "NAME", conflicts_with = "json")]
    check: Option<String>,
    #[command(flatten)]
    runtime: RuntimeOptions,
}

impl Devices {
    pub async fn execute(self) -> Result<String> {
        let runtime = self.runtime.start().await?;
        #[cfg(feature = "testkit")]
        if let Some(device) = &self.check {
            let report = tensorcast::testkit::conformance::run(&runtime, device.as_str()).await?;
            let failure = || format!("{device} does not conform:\n{report}");
            return match report.passed() {
                true => Ok(report.to_string()),
                false => Err(tensorcast::Error::new(tensorcast::Code::Internal, failure())),
            };
        }
        let (physical, logical) =
            (runtime.devices().physical().await?, runtime.devices().list_info());
        Ok(if self.json {
            format!("{:#}\n", as_json(&physical, &logical))
        } else {
            as_text(&physical, &logical)
        })
    }
}

fn as_text(physical: &[PhysicalDevice], logical: &[DeviceInfo]) -> String {
    let mut lines = Vec::new();
    let field =
        |name: &str, value: &dyn Display| format!("  {:<16} {value}", name.replace('_', " "));
    for device in physical {
        lines.extend([device.name(), field("platform", &device.platform())]);
        lines.extend(device.details().iter().map(|(name, value)| field(name, value)));
        lines.extend(device.pci_bus_id().map(|id| field("PCI bus id", &id)));
        lines.extend(device.numa_node().map(|node| field("NUMA node", &node)));
        lines.push(String::new());
    }
    for device in logical {
        let limit =
            device.memory_limit().map_or("none".to_owned(), |bytes| ByteSize(bytes).to_string());
        let locality =
            format!("NUMA node {}, bus {}", device.locality().numa_node, device.locality().bus_id);
        lines.extend([device.name().to_string(), field("description", &device.description())]);
        lines.extend([field("memory limit", &limit), field("locality", &locality), String::new()]);
    }
    lines.join("\n")
}

fn as_json(physical: &[PhysicalDevice], logical: &[DeviceInfo]) -> Value {
    let hardware = |device: &PhysicalDevice| {
        json!({
            "name": device.name(),
            "type": device.device_type(),
            "platform": device.platform(),
            "details": device.details(),
            "pci_bus_id": device.pci_bus_id(),
            "numa_node": device.numa_node(),
        })
    };
    let device = |device: &DeviceInfo| {
        json!({
            "name": device.name().to_string(),
            "type": device.device_type(),
            // The incarnation is a string, since many JSON readers would round a 64-bit number.
            "incarnation": format!("{:016x}", device.incarnation()),
            "description": device.description(),
            "memory_limit": device.memory_limit(),
            "numa_node": device.locality().numa_node,
            "bus_id": device.locality().bus_id,
        })
    };
    json!({
        "physical": physical.iter().map(hardware).collect::<Value>(),
        "devices": logical.iter().map(device).collect::<Value>(),
    })
}
