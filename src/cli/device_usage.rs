//! Where a benchmark's calls ran, and what happened to its devices meanwhile.

use std::collections::{BTreeMap, HashMap};

use futures::StreamExt;
use parking_lot::Mutex;
use serde_json::Value;
use tensorcast::device::DeviceName;
use tensorcast::{DeviceChange, DeviceEvents, Outputs};

use crate::table;

/// For each device, the successful calls that it took part in. The warm-up counts too.
#[derive(Default)]
pub struct DeviceUsage(Mutex<Counts>);

#[derive(Default)]
struct Counts {
    calls: u64,
    /// The counts are keyed by incarnation, which is quicker to look up than a name.
    devices: HashMap<u64, (DeviceName, u64)>,
}

impl DeviceUsage {
    pub fn count(&self, outputs: &Outputs) {
        let mut counts = self.0.lock();
        counts.calls += 1;
        for device in outputs.placement().devices() {
            let entry = counts.devices.entry(device.info().incarnation());
            entry.or_insert_with(|| (device.name().clone(), 0)).1 += 1;
        }
    }

    fn shares(&self) -> BTreeMap<DeviceName, f64> {
        let (counts, mut shares) = (self.0.lock(), BTreeMap::new());
        for (name, calls) in counts.devices.values() {
            *shares.entry(name.clone()).or_default() += *calls as f64 / counts.calls as f64;
        }
        shares
    }

    pub fn to_json(&self) -> Value {
        self.shares().into_iter().map(|(name, share)| (name.to_string(), share)).collect()
    }

    pub fn to_text(&self) -> String {
        let line = |(name, share): (DeviceName, f64)| {
            format!(
                "ran on        {} for {:.1}% of calls\n",
                table::short_name(&name),
                100.0 * share
            )
        };
        self.shares().into_iter().map(line).collect()
    }
}

/// Prints changes of devices. Since calls are retried, nothing else would show that a device was
/// lost.
pub async fn report_changes(mut events: DeviceEvents, line_start: &'static str) {
    while let Some(event) = events.next().await {
        // Every device is removed at the end.
        if !matches!(event.change, DeviceChange::Removed) {
            eprintln!("{line_start}{}", table::printable(&event.to_string()));
        }
    }
}
