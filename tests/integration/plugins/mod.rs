//! PJRT plugins: the toy in `tests/pjrt/toy`, or the real one that `TENSORCAST_PLUGIN` names.

mod any;
#[cfg(feature = "cli")]
mod cli;
mod real;
mod toy;

use std::env::consts::{DLL_PREFIX, DLL_SUFFIX};
use std::path::PathBuf;

use tensorcast::builder::{FunctionBuilder, Value};
use tensorcast::pjrt::{LoadPlugin, Plugin};
use tensorcast::{Function, Instantiate, Runtime, Tensor};

use crate::functions::cpus;

/// Cargo builds it beside the tests.
fn toy_path() -> PathBuf {
    std::env::current_exe().unwrap().with_file_name(format!("{DLL_PREFIX}toy_plugin{DLL_SUFFIX}"))
}

fn path() -> PathBuf {
    std::env::var_os("TENSORCAST_PLUGIN").map_or_else(toy_path, PathBuf::from)
}

fn load() -> LoadPlugin {
    let dump = std::env::var_os("TENSORCAST_PLUGIN_DUMP");
    dump.into_iter().fold(Plugin::load("XLA", path()), LoadPlugin::dump_programs)
}

async fn start(load: LoadPlugin) -> (Runtime, Plugin) {
    let plugin = load.await.unwrap();
    (cpus(1).factory(plugin.clone()).start().await.unwrap(), plugin)
}

/// A function from `x` to `y`, both of `f32`, for the first of the plugin's devices.
fn function(
    runtime: &Runtime,
    write: impl FnOnce(&mut FunctionBuilder, Value<f32>) -> Value<f32>,
) -> Instantiate {
    crate::plan::define(runtime, write).device("XLA:0")
}

const WIDTH: usize = 1000;

fn row(value: impl Fn(f32) -> f32) -> Tensor {
    Vec::from_iter((0..WIDTH).map(|index| value(index as f32))).into()
}

/// `x * [0, 1, 2, ...] + x`
fn weighted(f: &mut FunctionBuilder, x: Value<f32>) -> Value<f32> {
    let weights = f.constant(row(|index| index));
    let product = f.mul(x, weights);
    f.add(product, x)
}

async fn check_weighted(function: &Function, x: f32) -> String {
    let outputs = function.call_positional([row(|_| x)]).await.unwrap();
    assert_eq!(outputs["y"], row(|index| x * (index + 1.0)));
    crate::functions::devices_of(outputs.placement()).join(" ")
}

fn double(f: &mut FunctionBuilder, x: Value<f32>) -> Value<f32> {
    f.add(x, x)
}
