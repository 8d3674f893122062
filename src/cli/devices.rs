//! `tensorcast devices`.

use clap::Args;
use serde_json::{Value, json};
use tensorcast::{DeviceInfo, Result};

use crate::options::RuntimeOptions;

#[derive(Args)]
pub struct Devices {
    /// Print JSON
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    runtime: RuntimeOptions,
}

impl Devices {
    pub async fn execute(self) -> Result<String> {
        let devices = self.runtime.start().await?.devices().list();
        if !self.json {
            return Ok(devices
                .iter()
                .map(|device| format!("{}  {}\n", device.name(), device.description()))
                .collect());
        }
        let entry = |device: &DeviceInfo| {
            json!({
                "name": device.name(),
                "type": device.device_type(),
                // A string, since many JSON readers would round a 64-bit number.
                "incarnation": format!("{:016x}", device.incarnation()),
                "description": device.description(),
            })
        };
        Ok(format!("{:#}\n", json!({ "devices": devices.iter().map(entry).collect::<Value>() })))
    }
}
