#![doc = include_str!("../../docs/planning.md")]

mod cluster;
mod cluster_file;
mod dry_run;
mod forecast;
mod hardware;
mod memory;
mod properties;
mod quantity;
mod rates;
mod report;
mod schedule;
mod search;
mod virtual_placer;
mod workload;

pub use cluster::{Cluster, Link};
pub(crate) use dry_run::{Sample, Value};
pub(crate) use forecast::{Forecaster, Residence};
pub use properties::DeviceProperties;
pub(crate) use rates::Rates;
pub use report::{DeviceLoad, Gap, Plan, PlannedOp, Transfer};
pub use virtual_placer::VirtualPlacer;
pub(crate) use workload::Workload;
