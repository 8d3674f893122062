//! The messages of the configuration files.

use std::collections::BTreeMap;

use prost::Message;

#[derive(Clone, PartialEq, Message)]
pub struct ModelServerConfig {
    #[prost(message, optional, tag = "1")]
    pub model_config_list: Option<ModelConfigList>,
    #[prost(message, optional, tag = "2")]
    pub custom_model_config: Option<()>,
}

#[derive(Clone, PartialEq, Message)]
pub struct ModelConfigList {
    #[prost(message, repeated, tag = "1")]
    pub config: Vec<ModelConfig>,
}

#[derive(Clone, PartialEq, Message)]
pub struct ModelConfig {
    #[prost(string, tag = "1")]
    pub name: String,
    #[prost(string, tag = "2")]
    pub base_path: String,
    #[prost(string, tag = "4")]
    pub model_platform: String,
    #[prost(message, optional, tag = "6")]
    pub logging_config: Option<()>,
    #[prost(message, optional, tag = "7")]
    pub model_version_policy: Option<VersionPolicy>,
    #[prost(btree_map = "string, int64", tag = "8")]
    pub version_labels: BTreeMap<String, i64>,
}

#[derive(Clone, PartialEq, Message)]
pub struct VersionPolicy {
    #[prost(message, optional, tag = "100")]
    pub latest: Option<LatestVersions>,
    #[prost(message, optional, tag = "101")]
    pub all: Option<()>,
    #[prost(message, optional, tag = "102")]
    pub specific: Option<SpecificVersions>,
}

#[derive(Clone, PartialEq, Message)]
pub struct LatestVersions {
    #[prost(uint32, tag = "1")]
    pub num_versions: u32,
}

#[derive(Clone, PartialEq, Message)]
pub struct SpecificVersions {
    #[prost(int64, repeated, tag = "1")]
    pub versions: Vec<i64>,
}

#[derive(Clone, PartialEq, Message)]
pub struct BatchingParameters {
    #[prost(message, optional, tag = "1")]
    pub max_batch_size: Option<i64>,
    #[prost(message, optional, tag = "2")]
    pub batch_timeout_micros: Option<i64>,
    #[prost(message, optional, tag = "3")]
    pub max_enqueued_batches: Option<i64>,
    #[prost(message, optional, tag = "4")]
    pub num_batch_threads: Option<i64>,
    #[prost(message, optional, tag = "5")]
    pub thread_pool_name: Option<String>,
    #[prost(int64, repeated, tag = "6")]
    pub allowed_batch_sizes: Vec<i64>,
    #[prost(bool, tag = "7")]
    pub pad_variable_length_inputs: bool,
    #[prost(message, optional, tag = "8")]
    pub enable_large_batch_splitting: Option<bool>,
    #[prost(message, optional, tag = "9")]
    pub max_execution_batch_size: Option<i64>,
}
