//! The parts of XLA's messages that a PJRT plugin takes and gives.

use std::collections::BTreeMap;

use prost::Message;

#[derive(Clone, PartialEq, Message)]
pub struct CompileOptions {
    #[prost(message, optional, tag = "3")]
    build: Option<BuildOptions>,
    #[prost(btree_map = "string, message", tag = "7")]
    flags: BTreeMap<String, Flag>,
}

#[derive(Clone, PartialEq, Message)]
struct Flag {
    #[prost(bool, optional, tag = "2")]
    is_on: Option<bool>,
}

#[derive(Clone, PartialEq, Message)]
struct BuildOptions {
    /// An ordinal of -1 leaves the choice of device to the assignment.
    #[prost(int64, tag = "1")]
    device_ordinal: i64,
    #[prost(int64, tag = "4")]
    replicas: i64,
    #[prost(int64, tag = "5")]
    partitions: i64,
    #[prost(message, optional, tag = "9")]
    assignment: Option<DeviceAssignment>,
}

#[derive(Clone, PartialEq, Message)]
struct DeviceAssignment {
    #[prost(int32, tag = "1")]
    replicas: i32,
    #[prost(int32, tag = "2")]
    computations: i32,
    #[prost(message, repeated, tag = "3")]
    devices: Vec<ComputationDevices>,
}

#[derive(Clone, PartialEq, Message)]
struct ComputationDevices {
    #[prost(int64, repeated, tag = "1")]
    ids: Vec<i64>,
}

impl CompileOptions {
    /// The numbers of replicas and partitions must both be set, or XLA aborts the process.
    pub fn new(platform: &str, id: i32) -> Self {
        // By default the CPU's minimum and maximum lose NaN.
        let exact = ("xla_cpu_enable_fast_min_max".to_owned(), Flag { is_on: Some(false) });
        let flags = BTreeMap::from_iter((platform == "cpu").then_some(exact));
        let devices = vec![ComputationDevices { ids: vec![id.into()] }];
        let assignment = Some(DeviceAssignment { replicas: 1, computations: 1, devices });
        Self {
            build: Some(BuildOptions {
                device_ordinal: -1,
                replicas: 1,
                partitions: 1,
                assignment,
            }),
            flags,
        }
    }
}
