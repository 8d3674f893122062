#![doc = include_str!("../../docs/planning.md")]

mod cluster;
mod file;
mod forecast;
mod hardware;
mod memory;
mod moves;
mod prepare;
mod properties;
mod rates;
mod rehearse;
mod repeat;
mod report;
mod schedule;
mod search;
mod trial;
mod units;
mod virtual_placer;
mod workload;

pub use cluster::{Cluster, Link};
pub(crate) use forecast::{Forecaster, Residence};
pub use properties::DeviceProperties;
pub(crate) use rates::Rates;
pub(crate) use rehearse::Sample;
pub use report::{DeviceLoad, Gap, Plan, PlannedOp, Transfer};
pub(crate) use trial::Value;
pub use virtual_placer::VirtualPlacer;
pub(crate) use workload::Workload;
