//! Looking inside a model: fetching any node, checking numerics, and comparing outputs.

use std::collections::HashSet;

use tensorcast::{Code, Model, NumericCheck, Optimizer, Result, Tensor};

use crate::support::*;

#[tokio::test]
async fn every_name_in_a_placement_is_listed_and_can_be_fetched() {
    let runtime = runtime().await;
    let mut models = vec![("layers", "serve", "image")];
    models.extend(cfg!(feature = "stablehlo").then_some(("jax", "polymorphic", "x")));
    for (name, signature, input) in models {
        for optimizer in [Optimizer::all(), Optimizer::none()] {
            let (path, case) = (
                fixture(&format!("models/{name}")),
                arrays(fixture(&format!("models/{name}.npz"))),
            );
            let load = runtime.load(path).signatures([signature]).optimizer(optimizer);
            let model = load.await.unwrap();
            let placement = model.signature(signature).unwrap().placement().await.unwrap();
            let nodes = model.nodes(signature).await.unwrap();
            assert!(placement.nodes().map(|it| it.name).eq(nodes.iter().map(|it| &it.name)));
            let values = nodes.iter().filter(|it| it.outputs > 0 && it.op != "VarHandleOp");
            let names = Vec::from_iter(values.map(|node| &node.name));
            assert_eq!(HashSet::<_>::from_iter(&names).len(), names.len(), "{name}");

            let all = model.subgraph([input], names.iter().copied()).await.unwrap();
            let outputs = all.call([(input, case[input].clone())]).await.unwrap();
            let is_scores =
                |(_, value): &(&str, &Tensor)| compare(value, &case["scores"], 1e-6).is_ok();
            assert!(outputs.iter().any(|it| is_scores(&it)), "{name}");
        }
    }
}

/// The values of a signature's nodes of one op, in the order of their names.
async fn values_of(model: &Model, (signature, op): (&str, &str), turns: i64) -> Vec<Tensor> {
    let nodes = model.nodes(signature).await.unwrap().into_iter();
    let mut names = Vec::from_iter(nodes.filter(|node| node.op == op).map(|node| node.name));
    names.sort();
    let function = model.fetch(signature, names).await.unwrap();
    spin(&function, turns).await.unwrap().into_vec()
}

#[tokio::test]
async fn a_node_in_a_loop_gives_its_last_value() {
    let (_runtime, model) = toolbox().await;
    // The loop counts its iterations too, beside the number and the total.
    let sums = values_of(&model, ("spin", "AddV2"), 5).await;
    assert_eq!(sums[..2], [5i64, 10].map(Tensor::scalar));
    assert_eq!(values_of(&model, ("spin", "NotEqual"), 5).await, [Tensor::scalar(false)]);
    assert!(values_of(&model, ("spin", "AddV2"), 0).await.iter().all(|it| it.shape() == [0]));
}

#[tokio::test]
async fn a_fetch_runs_only_the_writes_that_it_needs() {
    let (_runtime, model) = toolbox().await;
    let nodes = model.nodes("add").await.unwrap();
    let read = &nodes.iter().find(|node| node.op == "ReadVariableOp").unwrap().name;
    let before = model.fetch("add", [read]).await.unwrap();
    assert!(before.is_pure());
    let outputs = before.call([("amount", Tensor::scalar(3i64))]).await.unwrap();
    assert_eq!(scalar(&outputs[read.as_str()]), 10);
    assert_eq!(scalar(&model.variables().get("count").await.unwrap()), 10);
}

#[tokio::test]
async fn a_wrong_fetch_says_what_there_is() {
    let (_runtime, model) = toolbox().await;
    assert_fails(model.subgraph(["x"], ["mull"]).await, Code::NotFound, &["\"mull\"", "\"mul\""]);
    assert_fails(model.subgraph(["x"], ["add"]).await, Code::InvalidArgument, &["\"shift\""]);
    assert_fails(model.subgraph(["x"], ["mul:1"]).await, Code::InvalidArgument, &["1 outputs"]);
    assert_fails(model.fetch("nope", ["mul"]).await, Code::NotFound, &["no signature"]);
    let scaled = model.subgraph(["x"], ["mul"]).await.unwrap();
    let outputs = scaled.call([("x", Tensor::from_vec([1, 3], vec![2f32; 3]).unwrap())]).await;
    assert_eq!(outputs.unwrap()["mul"].as_slice::<f32>().unwrap(), [2.0, 4.0, 6.0]);
}

/// `tanh(log(x))`, which hides an infinity, with a NaN that is never chosen.
const HIDDEN: &str = r#"
    node { name: "x" op: "Placeholder" attr { key: "dtype" value { type: DT_FLOAT } } }
    node { name: "logarithm" op: "Log" input: "x" attr { key: "T" value { type: DT_FLOAT } } }
    node { name: "filler" op: "Const" attr { key: "dtype" value { type: DT_FLOAT } }
           attr { key: "value" value { tensor { dtype: DT_FLOAT float_val: nan } } } }
    node { name: "is_number" op: "Equal" input: ["x", "x"] }
    node { name: "chosen" op: "SelectV2" input: ["is_number", "logarithm", "filler"] }
    node { name: "y" op: "Tanh" input: "chosen" attr { key: "T" value { type: DT_FLOAT } } }"#;

#[tokio::test]
async fn a_check_names_the_first_node_that_is_not_finite() {
    let (runtime, folder) = (runtime().await, tempfile::tempdir().unwrap());
    let path = folder.path().join("hidden.pbtxt");
    std::fs::write(&path, HIDDEN).unwrap();
    let call = async |check, x: f32| -> Result<Tensor> {
        let function = runtime.load(&path).check_numerics(check).await?.default_signature()?;
        Ok(function.call_positional([Tensor::from(vec![1.0, x])]).await?.into_vec().remove(0))
    };
    let (code, mentions) =
        (Code::InvalidArgument, ["\"logarithm\"", "this Log", "NaN or infinity"]);
    assert_eq!(call(NumericCheck::NotFinite, 1.0).await.unwrap(), vec![0f32; 2].into());
    assert_fails(call(NumericCheck::NotFinite, 0.0).await, code, &mentions);
    assert_fails(call(NumericCheck::NotFinite, f32::NAN).await, code, &["\"x:0\"", "an input"]);
    assert_eq!(call(NumericCheck::Nan, 0.0).await.unwrap(), vec![0f32, -1.0].into());
    assert_fails(call(NumericCheck::Nan, -1.0).await, code, &mentions);
}

#[tokio::test]
async fn checks_change_no_answer_and_reach_every_layer() {
    let (runtime, case) = (runtime().await, arrays(fixture("models/layers.npz")));
    let load = runtime.load(fixture("models/layers")).check_numerics(NumericCheck::NotFinite);
    let function = load.await.unwrap().signature("serve").unwrap();
    let outputs = function.call([("image", case["image"].clone())]).await.unwrap();
    compare(&outputs["scores"], &case["scores"], 1e-6).unwrap();
    let names_of = |op| outputs.placement().nodes().filter(move |it| it.op == op).map(|it| it.name);
    let checked = HashSet::<_>::from_iter(names_of("CheckNumerics"));
    // The sigmoids are those of the recurrent layer's loop.
    for op in ["Conv2D", "Sigmoid", "Softmax"] {
        assert!(
            names_of(op).count() > 0 && names_of(op).all(|name| checked.contains(name)),
            "{op}"
        );
    }
}

#[cfg(feature = "cli")]
mod command {
    use std::process::Command;

    use serde_json::json;

    use crate::cli::Shell;

    fn shell() -> Shell {
        let shell = Shell::new();
        shell.write("in.json", r#"{"x": [[1, 1, 1]], "shift": 0.5}"#);
        shell
    }

    #[test]
    fn listed_nodes_are_fetched_with_and_without_optimizations() {
        let shell = shell();
        for flags in ["--json", "--json --no-optimize"] {
            let nodes = shell.json(&format!("inspect toolbox --nodes {flags}"));
            assert!(
                nodes.as_array().unwrap().iter().any(|it| it["name"] == "mul" && it["op"] == "Mul")
            );
            assert_eq!(
                shell.json(&format!("run toolbox --inputs in.json --fetch mul,y {flags}")),
                json!({"mul": [[1.0, 2.0, 3.0]], "y": [[1.5, 2.5, 3.5]]})
            );
        }
        assert!(shell.run("inspect toolbox --nodes --signature spin", 0).contains("NotEqual"));
        let message = shell.run("run toolbox --inputs in.json --no-optimize --precision int8", 1);
        assert!(message.contains("needs the optimizer"), "{message}");
        shell.write("in.json", r#"{"x": [[1, 3e38, 1]], "shift": 0}"#);
        assert!(shell.run("run toolbox --inputs in.json --check-numerics", 1).contains("\"mul\""));
        shell.run("run toolbox --inputs in.json --check-numerics=nan", 0);
    }

    #[test]
    fn outputs_are_compared_with_a_file() {
        let (shell, line) = (shell(), "run toolbox --inputs in.json --expect want");
        for text in [
            r#"{"y": [[1.5, 2.5, 3.50001]]}"#,
            "[[1.5, 2.5, 3.5]]",
            "\u{feff}{\r\n \"outputs\": [[1.5, 2.5, 3.5]]}",
            r#"{"predictions": [[1.5, 2.5, 3.5]]}"#,
        ] {
            assert!(shell.write("want", text).run(line, 0).contains("matches"), "{text}");
        }
        for (text, mention) in [(r#"{"z": [1]}"#, "no output \"z\""), ("{}", "want")] {
            assert!(shell.write("want", text).run(line, 1).contains(mention), "{text}");
        }
        let report = |text: &str| {
            let mut command = Command::new(env!("CARGO_BIN_EXE_tensorcast"));
            let command =
                command.args(line.split(' ')).current_dir(shell.write("want", text).path());
            let output = command.output().unwrap();
            assert_eq!(output.status.code(), Some(1));
            let words = String::from_utf8(output.stdout).unwrap();
            Vec::from_iter(words.split_whitespace()).join(" ")
        };
        assert!(report("[1.5, 2.5, 3.5]").contains("is float32 [1, 3], not float32 [3]"));
        let worst = "y [0, 2] 3.5 NaN - y [0, 1] 2.5 2 5.0e-1";
        assert!(report("[[1.5, 2, NaN]]").ends_with(worst));
        shell.write("want", "[[1.5, 2, 3.5]]").run(&format!("{line} --atol 0.6"), 0);
    }
}
