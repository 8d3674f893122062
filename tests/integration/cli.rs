//! The command line.

use std::fs;
use std::path::Path;
use std::process::Command;

use serde_json::{Value, json};
use tempfile::TempDir;
use tensorcast::Tensor;

use crate::support::*;

/// A folder to run in, with the fixture models at hand by short names.
pub struct Shell(TempDir);

impl Shell {
    pub fn new() -> Self {
        let folder = tempfile::tempdir().unwrap();
        copy_folder(&fixture("models"), folder.path());
        Self(folder)
    }

    pub fn path(&self) -> &Path {
        self.0.path()
    }

    pub fn write(&self, name: &str, contents: impl AsRef<[u8]>) -> &Self {
        fs::write(self.path().join(name), contents).unwrap();
        self
    }

    /// Returns stdout if the status is 0, and stderr otherwise.
    #[track_caller]
    pub fn run(&self, line: &str, status: i32) -> String {
        let output = Command::new(env!("CARGO_BIN_EXE_tensorcast"))
            .args(line.split(' '))
            .current_dir(self.path())
            .output()
            .unwrap();
        let [stdout, stderr] =
            [output.stdout, output.stderr].map(|bytes| String::from_utf8(bytes).unwrap());
        assert_eq!(output.status.code(), Some(status), "{line}: {stderr}");
        assert!(status == 0 || stdout.is_empty());
        if status == 0 { stdout } else { stderr }
    }

    #[track_caller]
    pub fn json(&self, line: &str) -> Value {
        serde_json::from_str(&self.run(line, 0)).unwrap()
    }
}

#[test]
fn the_readmes_command_prints_the_samples_labels() {
    let shell = Shell::new();
    copy_folder(&in_project("examples/digits"), shell.path());
    let labels =
        arrays(in_project("examples/digits/held_out.npz"))["label"].as_slice::<i64>().unwrap()[..5]
            .to_vec();
    assert!(
        shell
            .run("run model --inputs samples.json", 0)
            .contains(&format!("digit: int64 [5]\n{labels:?}\n"))
    );
}

#[test]
fn results_go_to_each_kind_of_file() {
    let shell = Shell::new();
    shell.write("in.json", "\u{feff}{\"x\": [[1, 1, 0.1]],\r\n \"shift\": 0}");
    for file in ["out.npz", "out.npy", "out.json"] {
        assert_eq!(shell.run(&format!("run toolbox --inputs in.json --outputs {file}"), 0), "");
    }
    let expected = Tensor::from_vec([1, 3], vec![1.0, 2.0, 0.1f32 * 3.0]).unwrap();
    assert_eq!(arrays(shell.path().join("out.npz"))["y"], expected);
    assert_eq!(
        tensorcast::npy::read_npy(&fs::read(shell.path().join("out.npy")).unwrap()[..]).unwrap(),
        expected
    );
    assert_eq!(
        fs::read_to_string(shell.path().join("out.json")).unwrap(),
        format!("{{\"y\":[[1.0,2.0,{}]]}}\n", 0.1f32 * 3.0)
    );
}

#[test]
fn a_failure_leaves_the_output_file_as_it_was() {
    let shell = Shell::new();
    let before = fs::read_dir(shell.write("out.npy", "earlier").path()).unwrap().count();
    assert!(shell.run("run sharded --outputs out.npy", 1).contains("14 outputs"));
    assert_eq!(fs::read_to_string(shell.path().join("out.npy")).unwrap(), "earlier");
    assert_eq!(fs::read_dir(shell.path()).unwrap().count(), before);
}

#[test]
fn json_takes_its_dtypes_from_the_signature() {
    let shell = Shell::new();
    let run = |inputs: &str, signature: &str| {
        shell
            .write("in", inputs)
            .json(&format!("run toolbox --signature {signature} --inputs in --json"))
    };
    assert_eq!(run("[\"wörld\"]", "greet"), json!({"greeting": ["hello wörld"]}));
    assert_eq!(run("9007199254740993", "add")["after"], 9007199254741003i64);
    assert_eq!(run("{\"x\": [], \"shift\": 1}", "serving_default"), json!({"y": []}));
    assert_eq!(
        run("{\"x\": [[\"NaN\", \"-Infinity\", 1]], \"shift\": 1}", "serving_default"),
        json!({"y": [["NaN", "-Infinity", 4.0]]})
    );
}

#[test]
fn inputs_may_be_spelled_as_other_tools_write_them() {
    let shell = Shell::new();
    let run = |inputs: &str, rest: &str| {
        shell.write("in", inputs).json(&format!("run {rest} --inputs in --json"))
    };
    let scaled = json!({"y": [["NaN", "-Infinity", 4.0]]});
    assert_eq!(run("\u{feff}{\"x\": [[NaN, -Infinity, 1]],\r\n\"shift\": 1}", "toolbox"), scaled);
    assert_eq!(run(r#"{"inputs": {"x": [[NaN, -Infinity, 1]], "shift": 1}}"#, "toolbox"), scaled);
    assert_eq!(run(r#"["\" NaN"]"#, "toolbox --signature greet")["greeting"][0], "hello \" NaN");
    for request in [
        r#"{"instances": ["one", "three"]}"#,
        r#"{"signature_name": "serving_default", "instances": [{"words": "one"}, {"words": "three"}]}"#,
        r#"{"inputs": ["one", "three"]}"#,
    ] {
        assert_eq!(run(request, "classic")["ids"], json!([2, 4]));
    }
    let pick = |index: i64, status| {
        let mut file = Vec::new();
        tensorcast::npy::write_npy(&mut file, &Tensor::scalar(index)).unwrap();
        shell.write("in.npy", file).run("run toolbox --signature pick --inputs in.npy", status)
    };
    assert!(pick(2, 0).ends_with("3.0\n"));
    assert!(pick(1 << 32, 1).contains("too large for int32"));
    shell.write(
        "toolbox/saved_model.pb",
        "version https://git-lfs.github.com/spec/v1\noid sha256:0\n",
    );
    assert!(shell.run("inspect toolbox", 1).contains("git lfs pull"));
}

#[test]
fn numpys_default_floats_are_narrowed_unless_they_overflow() {
    let shell = Shell::new();
    let run = |x: f64, status| {
        let (x, mut file) = (Tensor::from_vec([1, 2], vec![x, 0.5]).unwrap(), Vec::new());
        tensorcast::npy::write_npy(&mut file, &x).unwrap();
        shell.write("in.npy", file).run("run frozen.pb --inputs in.npy --json", status)
    };
    assert_eq!(run(3.0, 0), "{\"y:0\":[[14.0,10.0]]}\n");
    assert!(run(1e300, 1).contains("element 0 is too large for float32"));
}

#[test]
fn a_run_continues_from_the_checkpoint_of_another() {
    let (shell, bump) = (Shell::new(), "run classic --tags train --signature bump --json");
    assert_eq!(shell.json(&format!("{bump} --save-checkpoint c"))["calls"], 41);
    assert_eq!(shell.json(&format!("{bump} --checkpoint c --save-checkpoint c"))["calls"], 42);
    assert_eq!(shell.json(&format!("{bump} --checkpoint c.index"))["calls"], 43);
}

#[test]
fn bad_json_is_explained() {
    let shell = Shell::new();
    for (signature, inputs, mention) in [
        ("pick", "1.5", "1.5, which is not a value of dtype int32"),
        ("pick", "[-Infinity]", "not a value of dtype int32"),
        ("serving_default", "{\"instances\": [{\"x\": 1}, {}]}", "only some of the instances have"),
        ("pick", "3000000000", "dtype int32"),
        ("pick", "{\"index\": 1, \"index\": 2}", "given twice"),
        ("pick", "{\"idx\": 1}", "the inputs are index: int32 []"),
        ("pick", "{\"index\": 1,\n}", "line 2"),
        ("serving_default", "[[1, 2, 3]]", "\"shift\", \"x\""),
        ("serving_default", "{\"x\": [[1, 2, 3], [4, 5]]}", "rows differ"),
        ("serving_default", "{\"x:0\": [[1, 2, 3], [4, 5]]}", "rows differ"),
        ("serving_default", "{\"x\": [[1, 1e39, 3]]}", "element 1 is too large for float32"),
    ] {
        let message = shell
            .write("in.json", inputs)
            .run(&format!("run toolbox --signature {signature} --inputs in.json"), 1);
        assert!(message.contains(mention) && message.lines().count() == 1, "{message}");
    }
    let torn = shell.write("in.json", "{\"x\": [").run("run toolbox --fetch y --inputs in.json", 1);
    assert!(torn.contains("not valid JSON"), "{torn}");
}

#[test]
fn a_frozen_graph_takes_fetches() {
    let shell = Shell::new();
    assert_eq!(
        shell.write("in", "[[3, 1]]").json("run frozen.pb --inputs in --fetch hidden:0 --json"),
        json!({"hidden:0": [[5.0, 0.0]]})
    );
    assert_eq!(
        shell
            .write("in", "{\"hidden\": [[0.5, 1]]}")
            .json("run frozen.pb --inputs in --fetch y --json"),
        json!({"y": [[10.5, 11.0]]})
    );
}

#[test]
fn a_complex_number_is_a_pair_in_json() {
    let graph = r#"
        node { name: "z" op: "Placeholder" attr { key: "dtype" value { type: DT_COMPLEX64 } } }
        node {
            name: "i" op: "Const" attr { key: "dtype" value { type: DT_COMPLEX64 } }
            attr { key: "value" value { tensor { dtype: DT_COMPLEX64 scomplex_val: [0, 1] } } }
        }
        node { name: "y" op: "Mul" input: ["z", "i"] }"#;
    let (shell, line) = (Shell::new(), "run turn.pbtxt --inputs in --fetch y --json");
    shell.write("turn.pbtxt", graph).write("in", "[[1, 2], [0.1, 0], [3, 4]]");
    assert_eq!(shell.json(line), json!({"y": [[-2.0, 1.0], [0.0, 0.1], [-4.0, 3.0]]}));
    assert!(shell.write("in", "[1, 2, 3]").run(line, 1).contains("must be a pair"));
}

#[test]
fn failures_exit_with_one_and_wrong_flags_with_two() {
    let shell = Shell::new();
    assert!(
        shell
            .write("in", "-1")
            .run("run toolbox --signature spin --inputs in --timeout 20ms", 1)
            .contains("DEADLINE_EXCEEDED")
    );
    assert!(shell.run("run toolbox --inputs absent.npz", 1).contains("absent.npz"));
    assert!(
        shell.run("run toolbox --signature unsupported", 1).contains("Dawsn, MatrixSquareRoot")
    );
    for line in [
        "run",
        "run toolbox --timeout soon",
        "run toolbox --outputs out.csv",
        "devices --cpus 0",
        "devices --memory-limit lots",
        "run toolbox --device cpu0",
        "bench toolbox --rate 5 --concurrency 2",
        "bench toolbox --rate 5 --sweep 1ms",
        "bench toolbox --rate 5 --plot p.svg",
        "bench toolbox --batch 0",
    ] {
        shell.run(line, 2);
    }
}

#[test]
fn inspect_shows_signatures_variables_and_what_is_missing() {
    let shell = Shell::new();
    let text = shell.run("inspect toolbox", 0);
    for line in [
        "signature serving_default",
        "  input   x: float32 [?, 3]",
        "  unsupported: Dawsn",
        "  count: int64 [] (written)",
    ] {
        assert!(text.lines().any(|own| own == line), "{line:?} is not in\n{text}");
    }
    let report = shell.json("inspect toolbox --json");
    let signature = |name: &str| {
        report["signatures"].as_array().unwrap().iter().find(|own| own["name"] == name).unwrap()
    };
    assert_eq!(
        signature("serving_default")["inputs"][1],
        json!({"name": "x", "dtype": "float32", "shape": [null, 3]})
    );
    assert_eq!(signature("unsupported")["unsupported"][1], "MatrixSquareRoot");
    assert_eq!(
        report["variables"][1],
        json!({"name": "scale", "dtype": "float32", "shape": [3], "written": false})
    );
}

#[test]
fn a_model_runs_on_the_chosen_device_within_its_limit() {
    let shell = Shell::new();
    let run =
        "run toolbox --signature total --inputs in --cpus 2 --device CPU:1 --memory-limit 1MiB";
    assert!(shell.write("in", "[1000]").run(run, 0).contains("1000.0"));
    assert!(
        shell.write("in", "[1000000]").run(run, 1).contains("CPU:1 cannot allocate 4000000 bytes")
    );
    assert!(shell.run("run toolbox --device CPU:1", 1).contains("no device matches"));
}

#[test]
fn devices_lists_the_hardware_and_each_cpu() {
    let shell = Shell::new();
    assert!(shell.run("devices --memory-limit 64MiB", 0).contains("memory limit     64.0 MiB"));
    let report = shell.json("devices --cpus 2 --memory-limit 64MiB --json");
    assert_eq!(report["physical"][0]["name"], "/physical_device:CPU:0");
    assert!(report["physical"][0]["details"]["instruction_set"].is_string());
    assert_eq!(
        (&report["devices"][1]["memory_limit"], &report["devices"][1]["bus_id"]),
        (&json!(64 << 20), &json!(0))
    );
    assert_eq!(report["devices"].as_array().unwrap().len(), 2);
    assert_eq!(report["devices"][1]["name"], "/job:localhost/replica:0/task:0/device:CPU:1");
}

#[test]
fn bench_counts_successes_and_errors() {
    let shell = Shell::new();
    let bench = |turns: &str, flags: &str| {
        shell
            .write("in", turns)
            .json(&format!("bench toolbox --signature spin --inputs in --json {flags}"))
    };
    let open = bench("3", "--seconds 0.1 --rate 200");
    assert_eq!((&open["calls"], &open["errors"]), (&json!(20), &json!(0)));
    let closed = bench("3", "--seconds 0.1 --concurrency 3");
    for field in ["calls_per_second", "p50_us", "p99_us", "first_result_ms"] {
        assert!(closed[field].as_f64().unwrap() > 0.0, "{field}");
    }
    let late = bench("-1", "--seconds 0.1 --rate 100 --timeout 2ms");
    assert_eq!((&late["calls_per_second"], &late["errors"]), (&json!(0.0), &json!(10)));
    assert_eq!(late["errors_by_code"], json!({"DEADLINE_EXCEEDED": 10}));
}

#[test]
fn bench_tells_which_devices_took_the_calls() {
    let report = Shell::new().json("bench layers --cpus 2 --device CPU:1 --seconds 50ms --json");
    assert_eq!(report["devices"], json!({"/job:localhost/replica:0/task:0/device:CPU:1": 1.0}));
}

#[test]
fn bench_makes_up_inputs_batches_and_plots_a_sweep() {
    let shell = Shell::new();
    let batched =
        shell.json("bench layers --rows 2 --batch 8 --concurrency 8 --seconds 0.05 --json");
    assert!(batched["calls"].as_u64() >= Some(8) && batched["errors"] == 0);
    assert!(
        shell.run("bench toolbox --signature add --batch 8", 1).contains("the function writes")
    );
    assert!(shell.run("bench toolbox --rows 99999999999", 1).contains("at most"));

    let sweep = shell.json("bench toolbox --sweep 1ns --plot p.svg --seconds 0.02 --json");
    let rates = sweep["sweep"].as_array().unwrap();
    assert_eq!((&sweep["best_rate"], rates.len()), (&Value::Null, 4));
    let plot = fs::read_to_string(shell.path().join("p.svg")).unwrap();
    assert_eq!(plot.matches("<circle").count(), 2 * rates.len());
}

#[test]
fn the_placement_log_shows_each_devices_ops() {
    let shell = Shell::new();
    let counts = |flags: &str| {
        shell
            .run(&format!("run split --inputs split_inputs.npz --log-placement p.json {flags}"), 0);
        serde_json::from_slice::<Value>(&fs::read(shell.path().join("p.json")).unwrap()).unwrap()
    };
    let cpu = |id: usize| format!("/job:localhost/replica:0/task:0/device:CPU:{id}");
    let (one, two) = (counts("--cpus 1"), counts("--cpus 2"));
    assert_eq!((one.as_object().unwrap().len(), &one[cpu(0)]["MatMul"]), (1, &json!(2)));
    assert_eq!(
        [&two[cpu(0)]["MatMul"], &two[cpu(1)]["MatMul"], &two[cpu(1)]["Softmax"]],
        [&json!(1); 3]
    );
    assert!(
        shell.run("run split --inputs split_inputs.npz --strict-placement", 1).contains("CPU:1")
    );
}

#[test]
fn a_plan_is_a_table_or_json_and_a_page_keeps_names_as_text() {
    let shell = Shell::new();
    let name = r"<script>alert('&')</script>\033[2J";
    let graph = format!(
        r#"node {{ name: "x" op: "Placeholder" attr {{ key: "dtype" value {{ type: DT_FLOAT }} }} }}
           node {{ name: "{name}" op: "Neg" input: "x" }}"#
    );
    shell.write("odd.pbtxt", graph).write("x.json", "[1, 2, 3, 4, 5, 6, 7, 8]");
    shell.write("c.toml", fs::read(in_project("examples/cluster.toml")).unwrap());
    let table = shell.run("plan odd.pbtxt --cluster c.toml --inputs x.json --html p.html", 0);
    assert!(
        table.contains("</script>\\u{1b}[2J") && table.contains("with --auto-place"),
        "{table}"
    );
    let page = fs::read_to_string(shell.path().join("p.html")).unwrap();
    assert!(page.contains("&lt;script&gt;alert(&#39;&amp;&#39;)") && !page.contains("<script"));
    assert_eq!(page.matches(r#"role="img""#).count(), 2);

    // On the first card it crosses a link of 10 µs twice, and takes 2 µs to start and 5 µs to run.
    let plan = shell.json("plan odd.pbtxt --cluster c.toml --inputs x.json --json");
    assert_eq!(plan["predicted_us"].as_f64().unwrap().round(), 27.0);
    let moved = shell.json("plan odd.pbtxt --cluster c.toml --inputs x.json --json --auto-place");
    assert_eq!(moved["predicted_us"], plan["auto_placed_us"]);
    assert!(moved["ops"][0]["device"].as_str().unwrap().ends_with("CPU:0"));
    let bare = shell.run("plan odd.pbtxt --cluster c.toml", 0);
    assert!(bare.contains("1 node is not estimated") && bare.contains("needs a sample"), "{bare}");

    shell.write("small.toml", "[[device]]\nname = 'CPU:0'\nmemory = '1 kB'");
    assert!(shell.run("plan layers --cluster small.toml", 0).contains("does not fit: CPU:0 needs"));
    shell.write("typo.toml", "[[device]]\nname = 'CPU:0'\ncoers = 2");
    assert!(shell.run("plan layers --cluster typo.toml", 1).contains("typo.toml: line 3"));
    shell.run("plan layers --cluster c.toml --cpus 2", 2);
}

#[test]
fn a_trace_has_a_row_for_each_device_and_a_profile_counts_each_op() {
    let shell = Shell::new();
    let call = "split --inputs split_inputs.npz --cpus 2";
    shell.run(&format!("run {call} --auto-place --trace t.json"), 0);
    let trace: Value =
        serde_json::from_slice(&fs::read(shell.path().join("t.json")).unwrap()).unwrap();
    let each = |phase: &str, name: &str, field: &str| {
        let events = trace["traceEvents"].as_array().unwrap().iter();
        let matching = events.filter(|event| event["ph"] == phase && event["name"] == name);
        Vec::from_iter(matching.map(|event| event.pointer(field).unwrap().clone()))
    };
    assert_eq!(each("M", "thread_name", "/args/name"), ["CPU:0", "CPU:1"]);
    // Of five turns, three take the branch on the second device.
    assert_eq!(
        [each("X", "MatMul+Tanh", "/tid"), each("X", "Softmax", "/tid")],
        [&[1; 5][..], &[2; 3]]
    );
    assert!(each("s", "tensor", "/id").len() >= 10);
    assert_eq!(each("s", "tensor", "/id"), each("f", "tensor", "/id"));

    let report = shell.json(&format!("bench {call} --seconds 0.01 --profile --json"));
    let runs = |op: &str| {
        &report["profile"].as_array().unwrap().iter().find(|it| it["op"] == op).unwrap()["runs"]
    };
    assert_eq!([runs("MatMul+Tanh"), runs("Softmax"), runs("MatMul")], [5.0, 3.0, 3.0]);
    assert!(shell.run(&format!("bench {call} --seconds 0.01 --profile"), 0).contains("Softmax"));
}

#[test]
fn a_state_folder_carries_variables_from_run_to_run() {
    let shell = Shell::new();
    shell.write("one.json", r#"{"amount": 1}"#);
    for _ in 0..2 {
        shell.run("run toolbox --signature add --inputs one.json --state-dir kept", 0);
    }
    assert_eq!(shell.json("run toolbox --signature count --json --state-dir kept")["count"], 12);
    assert!(
        shell.run("run toolbox --signature count --state-dir one.json", 1).contains("one.json")
    );
    // Data without its index is a loss, unless the very first save was cut short.
    let count = "run toolbox --signature count --json --state-dir kept";
    std::fs::remove_file(shell.path().join("kept/state.index")).unwrap();
    assert!(shell.run(count, 1).contains("but no state.index"));
    shell.write("kept/first-save", "");
    assert_eq!(shell.json(count)["count"], 10);
}
