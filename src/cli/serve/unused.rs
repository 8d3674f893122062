//! The flags of `tensorflow_model_server` that have no effect here, and those that cannot be honoured.

use clap::{Arg, ArgMatches, Args, Command, FromArgMatches};
use tensorcast::{Code, Error, Result};

const NO_TFLITE: &str = "TFLite models are not run";
const NO_JIT: &str = "functions with jit_compile run without XLA";

/// Each flag, and why it has no effect.
const IGNORED: [(&str, &str); 13] = [
    (
        "allow_version_labels_for_unavailable_models",
        "a label may always name a version that is still to come",
    ),
    ("enable_grpc_healthcheck_service", "the health service is always on"),
    ("enable_profiler", "there is no profiler service; `tensorcast run --trace` profiles a call"),
    (
        "enable_signature_method_name_check",
        "a signature serves any method that its inputs and outputs fit",
    ),
    ("flush_filesystem_caches", "no files are cached"),
    ("num_tflite_interpreters_per_pool", NO_TFLITE),
    ("num_tflite_pools", NO_TFLITE),
    ("num_unload_threads", "versions are always freed in the background"),
    ("per_process_gpu_memory_fraction", "a GPU's memory is set by the options of its plugin"),
    ("remove_unused_fields_from_bundle_metagraph", "the graph is never kept in memory"),
    ("skip_initialize_tpu", "devices come from --plugin and --connect"),
    ("xla_cpu_compilation_enabled", NO_JIT),
    ("xla_gpu_compilation_enabled", NO_JIT),
];

/// Each flag, and why it cannot be honoured.
const REFUSED: [(&str, &str); 5] = [
    (
        "platform_config_file",
        "give its batching as --batching_parameters_file, and its threads as --threads",
    ),
    ("prefer_tflite_model", NO_TFLITE),
    ("tensorflow_session_config_file", "there is no session; give its threads as --threads"),
    ("thread_pool_factory_config_file", "give the number of threads as --threads"),
    ("use_alts_credentials", "use TLS, with --ssl_config_file"),
];

pub fn help() -> String {
    let list = |flags: &[(&str, &str)]| {
        String::from_iter(flags.iter().map(|(name, _)| format!("\n  --{name}")))
    };
    format!(
        "Accepted with a note, since they have no effect:{}\n\nRefused:{}",
        list(&IGNORED),
        list(&REFUSED)
    )
}

/// The values of the flags that were given.
pub struct UnusedFlags(Vec<(&'static str, String)>);

impl UnusedFlags {
    pub fn check(&self) -> Result<()> {
        for (name, value) in &self.0 {
            let why = |flags: &[(&str, &'static str)]| {
                flags.iter().find(|flag| flag.0 == *name).map(|flag| flag.1)
            };
            if let Some(why) = why(&IGNORED) {
                tracing::info!("--{name} has no effect: {why}");
            }
            let is_off = ["", "0", "false"].contains(&value.to_ascii_lowercase().as_str());
            if let Some(why) = why(&REFUSED).filter(|_| !is_off) {
                return Err(Error::new(
                    Code::Unimplemented,
                    format!("--{name} is not supported: {why}"),
                ));
            }
        }
        Ok(())
    }
}

fn names() -> impl Iterator<Item = &'static str> {
    IGNORED.iter().chain(&REFUSED).map(|flag| flag.0)
}

impl Args for UnusedFlags {
    fn augment_args(command: Command) -> Command {
        let flag = |name| {
            Arg::new(name)
                .long(name)
                .hide(true)
                .num_args(0..=1)
                .require_equals(true)
                .default_missing_value("true")
        };
        command.args(names().map(flag))
    }

    fn augment_args_for_update(command: Command) -> Command {
        Self::augment_args(command)
    }
}

impl FromArgMatches for UnusedFlags {
    fn from_arg_matches(matches: &ArgMatches) -> Result<Self, clap::Error> {
        Ok(Self(
            names()
                .filter_map(|name| Some((name, matches.get_one::<String>(name)?.clone())))
                .collect(),
        ))
    }

    fn update_from_arg_matches(&mut self, matches: &ArgMatches) -> Result<(), clap::Error> {
        Self::from_arg_matches(matches).map(|flags| *self = flags)
    }
}
