//! Where TensorFlow Serving's clients expect the metrics.

use std::path::Path;

use crate::error::{Result, ensure};
use crate::proto::serving::{MonitoringConfig, schema};
use crate::repository::config_file::read_config;

/// Reads the file of TensorFlow Serving's `--monitoring_config_file`, and returns the URL path of
/// the metrics if the file enables them.
pub fn read_monitoring_config(file: impl AsRef<Path>) -> Result<Option<String>> {
    read_config(
        file.as_ref(),
        "MonitoringConfig",
        &schema::MONITORING_CONFIG,
        |config: MonitoringConfig| {
            let Some(prometheus) = config.prometheus_config.filter(|it| it.enable) else {
                return Ok(None);
            };
            let path = if prometheus.path.is_empty() {
                "/monitoring/prometheus/metrics"
            } else {
                &prometheus.path
            };
            ensure!(
                path.starts_with('/')
                    && path.parse::<http::Uri>().is_ok_and(|uri| uri.path() == path),
                "the path {path:?} must be that of a URL, such as \"/metrics\""
            );
            Ok(Some(path.to_owned()))
        },
    )
}
