//! The flags that load PJRT plugins.

use std::path::PathBuf;

use bytesize::ByteSize;
use clap::error::ErrorKind;
use clap::{Args, CommandFactory};
use tensorcast::backend::DeviceFactory;
use tensorcast::device::DeviceOptions;
use tensorcast::pjrt::{LoadPlugin, Plugin, Setting};
use tensorcast::{Result, RuntimeBuilder};

#[derive(Args)]
#[command(next_help_heading = "Plugins")]
pub struct PluginOptions {
    /// A PJRT plugin and the type of its devices, such as GPU=xla_cuda_plugin.so; repeatable
    #[arg(long, value_name = "TYPE=PATH", value_parser = library)]
    plugin: Vec<(String, PathBuf)>,
    /// An option for a plugin's client, such as XLA:cpu_device_count=2; repeatable
    #[arg(long, value_name = "TYPE:NAME=VALUE", value_parser = option)]
    plugin_option: Vec<ClientOption>,
    /// The memory limit of each plugin's device [default: its free memory, less a reserve]
    #[arg(long, value_name = "SIZE", requires = "plugin")]
    plugin_memory_limit: Option<ByteSize>,
    /// Write each program that a plugin is given to this folder, as StableHLO text
    #[arg(long, value_name = "FOLDER", requires = "plugin")]
    plugin_dump: Option<PathBuf>,
}

#[derive(Clone)]
struct ClientOption {
    device_type: String,
    name: String,
    value: Setting,
}

fn library(text: &str) -> Result<(String, PathBuf), &'static str> {
    let parts = text.split_once('=').filter(|(kind, path)| !kind.is_empty() && !path.is_empty());
    let (device_type, path) = parts.ok_or("expected a device type, `=` and a path")?;
    Ok((device_type.to_owned(), path.into()))
}

/// Parses a plugin's option. A value that is valid JSON has its JSON type, and any other value is a
/// string.
fn option(text: &str) -> Result<ClientOption, &'static str> {
    const FORM: &str = "expected a device type, `:`, a name, `=` and a value";
    let (key, value) = text.split_once('=').ok_or(FORM)?;
    let (device_type, name) =
        key.split_once(':').filter(|(_, name)| !name.is_empty()).ok_or(FORM)?;
    let setting = (serde_json::from_str(value).map(Setting::Bool))
        .or_else(|_| serde_json::from_str(value).map(Setting::Int))
        .or_else(|_| serde_json::from_str(value).map(Setting::Float))
        .or_else(|_| serde_json::from_str(value).map(Setting::Ints))
        .or_else(|_| serde_json::from_str(value).map(Setting::Text))
        .unwrap_or_else(|_| value.into());
    Ok(ClientOption { device_type: device_type.to_owned(), name: name.to_owned(), value: setting })
}

impl PluginOptions {
    pub async fn add_to(&self, mut builder: RuntimeBuilder) -> Result<RuntimeBuilder> {
        let is_loaded =
            |wanted: &String| self.plugin.iter().any(|(device_type, _)| device_type == wanted);
        if let Some(ClientOption { device_type: stray, .. }) =
            self.plugin_option.iter().find(|option| !is_loaded(&option.device_type))
        {
            let problem =
                format!("--plugin-option names the type {stray:?}, which no --plugin has");
            crate::Cli::command().error(ErrorKind::ValueValidation, problem).exit();
        }
        for (device_type, path) in &self.plugin {
            let own = self.plugin_option.iter().filter(|option| option.device_type == *device_type);
            let load = self
                .plugin_dump
                .iter()
                .fold(Plugin::load(device_type, path), LoadPlugin::dump_programs);
            let plugin = own
                .fold(load, |load, ClientOption { name, value, .. }| {
                    load.option(name, value.clone())
                })
                .await?;
            let limit = self.plugin_memory_limit.map(|limit| limit.as_u64());
            let each = |options: DeviceOptions, _| options.virtual_devices(limit);
            let options = plugin.physical_devices()?.into_iter().fold(DeviceOptions::new(), each);
            builder = builder.factory(plugin).device_options(device_type, options);
        }
        Ok(builder)
    }
}
