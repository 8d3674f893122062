//! Under load: batching, overload, swaps, repositories, metrics, tower and the load generator.

#[cfg(feature = "testkit")]
mod batching;
mod config_files;
#[cfg(feature = "bench")]
mod generator;
#[cfg(feature = "testkit")]
mod metrics;
#[cfg(feature = "testkit")]
mod overload;
#[cfg(feature = "testkit")]
mod padding;
#[cfg(feature = "testkit")]
mod repository;
#[cfg(feature = "testkit")]
mod rows;
mod swaps;

#[cfg(any(feature = "cli", feature = "testkit"))]
#[path = "../../../benches/server/shop.rs"]
pub mod shop;

use std::path::{Path, PathBuf};

use tensorcast::{Call, Function, Outputs, Result, Tensor};

pub fn send(function: &Function, values: &[i64]) -> Call {
    function.call_positional([Tensor::from(values.to_vec())])
}

pub fn values(outputs: Result<Outputs>) -> Vec<i64> {
    outputs.unwrap()[0].as_slice().unwrap().to_vec()
}

/// A frozen graph from a vector `x` to `op(x, c)`, where `c` is the constant of that text.
pub fn write_model(file: &Path, op: &str, constant: &str) -> PathBuf {
    let graph = format!(
        r#"node {{ name: "x" op: "Placeholder" attr {{ key: "dtype" value {{ type: DT_INT64 }} }}
                  attr {{ key: "shape" value {{ shape {{ dim {{ size: -1 }} }} }} }} }}
        node {{ name: "c" op: "Const" attr {{ key: "value" value {{ tensor {{ dtype: DT_INT64 {constant} }} }} }} }}
        node {{ name: "y" op: "{op}" input: ["x", "c"] }}
        versions {{ producer: 2000 }}"#
    );
    std::fs::write(file, graph).unwrap();
    file.to_owned()
}
