#![doc = include_str!("../../docs/planning.md")]

mod cluster;
mod cluster_file;
mod dry_run;
mod indexed_cluster;
mod memory;
mod predictor;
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
pub(crate) use predictor::{DeviceContents, Predictor};
pub use properties::DeviceProperties;
pub(crate) use rates::{Measurement, Rates};
pub use report::{DeviceLoad, Gap, Plan, PlannedOp, Transfer};
pub use virtual_placer::VirtualPlacer;
pub(crate) use workload::Workload;
