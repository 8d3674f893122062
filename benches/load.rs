//! How the time and memory of loading grow with a graph's nodes and with its weights.
//!
//! `cargo bench --bench load`. Each model is loaded and called once, in a process of its own.

use std::error::Error;
use std::fmt::Write;
use std::path::Path;
use std::process::Command;
use std::time::Instant;
use std::{env, fs};

use tensorcast::builder::FunctionBuilder;
use tensorcast::{Runtime, Tensor};

type Result<T = ()> = std::result::Result<T, Box<dyn Error>>;

/// A weight is this many rows of as many floats: 16 MiB.
const WIDTH: usize = 2048;
const INPUT: &str = r#"node { name: "n0" op: "Placeholder" }"#;

/// A frozen graph that is one chain.
fn chain(file: &Path, nodes: usize) -> Result {
    let mut text = INPUT.to_owned();
    for n in 1..nodes {
        let before = n - 1;
        writeln!(text, r#"node {{ name: "n{n}" op: "Sin" input: "n{before}" }}"#)?;
    }
    Ok(fs::write(file, text)?)
}

/// A SavedModel of dense layers.
async fn layers(folder: &Path, count: usize) -> Result {
    let strings = |name: &str, value: &str| {
        format!(
            r#"node {{ name: "{name}" op: "Const" attr {{ key: "value" value {{ tensor {{
                dtype: DT_STRING tensor_shape {{ dim {{ size: 1 }} }} string_val: "{value}" }} }} }} }}"#
        )
    };
    let mut nodes = [INPUT, &strings("prefix", ""), &strings("whole", "")].concat();
    let (mut f, mut restore) = (FunctionBuilder::new("weights"), String::new());
    for n in 1..=count {
        let (before, key) = (n - 1, strings(&format!("key{n}"), &format!("w{n}")));
        write!(
            nodes,
            r#"{key} node {{ name: "w{n}" op: "VariableV2" attr {{ key: "dtype" value {{ type: DT_FLOAT }} }} }}
            node {{ name: "saved{n}" op: "RestoreV2" input: ["prefix", "key{n}", "whole"] }}
            node {{ name: "set{n}" op: "Assign" input: ["w{n}", "saved{n}"] }}
            node {{ name: "n{n}" op: "MatMul" input: ["n{before}", "w{n}"] }}"#
        )?;
        write!(restore, r#" input: "^set{n}""#)?;
        f.variable::<f32>(
            &format!("w{n}"),
            Tensor::from_vec([WIDTH; 2], vec![n as f32 / 1e5; WIDTH * WIDTH])?,
        );
    }
    let runtime = Runtime::builder().start().await?;
    let library = runtime.new_library();
    library.add(f.finish()?)?;
    library.variables().save(folder.join("variables/variables")).await?;
    let model = format!(
        r#"meta_graphs {{
            graph_def {{ {nodes} node {{ name: "restore" op: "NoOp" {restore} }} }}
            saver_def {{ filename_tensor_name: "prefix:0" restore_op_name: "restore" }}
            signature_def {{ key: "run" value {{
                inputs {{ key: "x" value {{ name: "n0:0" dtype: DT_FLOAT }} }}
                outputs {{ key: "y" value {{ name: "n{count}:0" dtype: DT_FLOAT }} }} }} }} }}"#
    );
    Ok(fs::write(folder.join("saved_model.pbtxt"), model)?)
}

async fn measure(model: &str) -> Result {
    let (start, runtime) = (Instant::now(), Runtime::builder().start().await?);
    let function = runtime.load(model).await?.default_signature()?;
    function.call_positional([Tensor::from_vec([1, WIDTH], vec![1f32; WIDTH])?]).await?;
    let (time, status) =
        (start.elapsed(), fs::read_to_string("/proc/self/status").unwrap_or_default());
    let peak = status.lines().find_map(|line| line.strip_prefix("VmHWM:"));
    println!("{time:>9.1?} {:>12}", peak.unwrap_or("unknown").trim());
    Ok(())
}

#[tokio::main]
async fn main() -> Result {
    if let Ok(model) = env::var("MODEL") {
        return measure(&model).await;
    }
    let report = |size: String, model: &Path| -> Result {
        let child = Command::new(env::current_exe()?).env("MODEL", model).output()?;
        assert!(child.status.success(), "{}", String::from_utf8_lossy(&child.stderr));
        print!("{size:>14} {}", String::from_utf8(child.stdout)?);
        Ok(())
    };
    let folder = tempfile::tempdir()?;
    for nodes in [1_000, 10_000, 100_000] {
        let file = folder.path().join("chain.pbtxt");
        chain(&file, nodes)?;
        report(format!("{nodes} nodes"), &file)?;
    }
    for count in [4, 16, 64] {
        layers(folder.path(), count).await?;
        report(format!("{} MiB", count * 16), folder.path())?;
    }
    Ok(())
}
