//! Requests and arrays in the command line's files.

use std::io::Cursor;

use serde_json::json;
use tensorcast::{Complex, npy};

use super::*;
use crate::cli::Shell;

#[test]
fn every_command_obeys_the_files_signature_name() {
    let shell = Shell::new();
    shell.write("in", r#"{"signature_name": "pick", "inputs": 2}"#);
    shell.write("c.toml", "[[device]]\nname = 'CPU:0'");
    for flags in ["", " --signature pick", " --auto-place", " --trace t.json"] {
        let line = format!("run toolbox --inputs in --json{flags}");
        assert_eq!(shell.json(&line), json!({"value": 3.0}));
    }
    assert_eq!(shell.json("bench toolbox --inputs in --seconds 0.01 --json")["errors"], 0);
    assert!(shell.run("plan toolbox --inputs in --cluster c.toml", 0).contains("Gather"));

    shell.write("absent", r#"{"signature_name": "pik", "inputs": 2}"#);
    for command in ["run toolbox", "bench toolbox", "plan toolbox --cluster c.toml"] {
        for (flags, mentions) in [
            ("in --signature spin", ["\"pick\"", "\"spin\""]),
            ("in --fetch z", ["\"pick\"", "no node \"z\""]),
            ("absent", ["absent: \"signature_name\"", "no signature \"pik\""]),
        ] {
            let message = shell.run(&format!("{command} --inputs {flags}"), 1);
            assert!(mentions.iter().all(|it| message.contains(it)), "{message}");
        }
    }
    shell.write("in", r#"{"signature_name": "count"}"#);
    assert_eq!(shell.json("run toolbox --inputs in --json"), json!({"count": 10}));
}

#[test]
fn fetches_take_requests_too() {
    let shell = Shell::new();
    for text in [
        r#"{"instances": [[3, 1]]}"#,
        r#"{"inputs": [[3, 1]]}"#,
        r#"{"instances": [{"x": [3, 1]}], "id": 7}"#,
        r#"{"inputs": {"hidden": [[5.0, 0]]}}"#,
    ] {
        let outputs = shell.write("in", text).json("run frozen.pb --inputs in --fetch y --json");
        assert_eq!(outputs, json!({"y": [[15.0, 10.0]]}), "{text}");
    }
}

#[test]
fn numpys_widest_arrays_are_narrowed_if_they_fit() {
    let shell = Shell::new();
    let run = |dtype: &str, array: Tensor, status| {
        let mut file = Cursor::new(Vec::new());
        npy::write_npz(&mut file, [("x", &array)]).unwrap();
        shell.write("g.pbtxt", graph(&[("x", dtype)])).write("in", file.into_inner());
        shell.run("run g.pbtxt --inputs in --json", status)
    };
    for (dtype, array, expected) in [
        ("BFLOAT16", Tensor::scalar(1.5f32), "1.5"),
        ("HALF", Tensor::scalar(65519.0), "65504.0"),
        ("UINT8", Tensor::scalar(255i64), "255"),
        ("DOUBLE", Tensor::scalar(3i64), "3.0"),
        ("COMPLEX64", Tensor::scalar(Complex::new(0.1, 2.0)), "[0.1,2.0]"),
    ] {
        assert_eq!(run(dtype, array, 0), format!("{{\"same_x:0\":{expected}}}\n"));
    }
    for (dtype, array, mention) in [
        ("BFLOAT16", Tensor::scalar(f32::MAX), "too large for bfloat16"),
        ("BFLOAT16", Tensor::scalar(1e300), "too large for bfloat16"),
        ("UINT8", Tensor::scalar(-1i64), "not a value of dtype uint8"),
        ("FLOAT", Tensor::scalar(1u8), "must have dtype float32"),
        ("INT32", Tensor::scalar(1.0), "must have dtype int32"),
    ] {
        let message = run(dtype, array, 1);
        assert!(message.contains(mention), "{message}");
    }

    let mut file = Cursor::new(Vec::new());
    npy::write_npz(&mut file, [("index:0", &Tensor::scalar(2i64))]).unwrap();
    let line = "run toolbox --signature pick --inputs in --json";
    assert_eq!(shell.write("in", file.into_inner()).json(line), json!({"value": 3.0}));
}
