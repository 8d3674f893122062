//! The REST API's replies and errors, whose shapes are those of TensorFlow Serving's specification.

#[path = "../../../examples/serve.rs"]
#[expect(dead_code, reason = "its `main`")]
mod example;

use std::io::Write;

use serde_json::json;

use super::*;

#[tokio::test]
async fn each_verb_and_layout_has_its_own_reply() {
    let (rest, _) = serve(&runtime().await, |api| api).await;
    for (path, request, reply) in [
        (
            "shop:predict",
            r#"{"instances": ["plum", "fig"]}"#,
            r#"{"predictions":[{"id":2,"price":1.0},{"id":-1,"price":-0.5}]}"#,
        ),
        (
            "shop/versions/1:PREDICT",
            r#"{"inputs": {"good": [{"b64": "cGVhcg=="}]}}"#,
            r#"{"outputs":{"id":[1],"price":[0.5]}}"#,
        ),
        (
            "shop/labels/a%2Fb:predict",
            r#"{"signature_name": "invert", "instances": [[4], [0], [NaN]]}"#,
            r#"{"predictions":[[0.25],[Infinity],[NaN]]}"#,
        ),
        // TensorFlow takes a shape that is not the declared one.
        (
            "shop:predict",
            r#"{"signature_name": "invert", "inputs": [4, 2]}"#,
            r#"{"outputs":[0.25,0.5]}"#,
        ),
        (
            "shop:classify",
            r#"{"signature_name": "classify", "examples": [{"weight": 0.5}, {"weight": [2.0]}]}"#,
            r#"{"results":[[["light",0.75],["heavy",0.25]],[["light",0.0],["heavy",1.0]]]}"#,
        ),
        (
            "shop:regress",
            r#"{"signature_name": "regress", "context": {"weight": 3.0}, "examples": [{}, {}]}"#,
            r#"{"results":[3.5,3.5]}"#,
        ),
    ] {
        assert_eq!(ask(&rest, path, request).await, (200, reply.to_owned()));
    }
    let reply = rest.send("/v1/models/shop:predict", "[\"fig\"]").await.unwrap();
    assert_eq!(reply.headers()["tensorcast-model-version"], "1");
    assert!(!reply.headers().contains_key("access-control-allow-origin"));
}

#[tokio::test]
async fn status_and_metadata_are_protobufs_json() {
    let (rest, _) = serve(&runtime().await, |api| api).await;
    let status = json!({"version": "1", "state": "AVAILABLE", "status": {"error_code": "OK", "error_message": ""}});
    for path in ["shop", "shop/versions/1", "shop/labels/a%2Fb"] {
        assert_eq!(
            parsed(&ask(&rest, path, "").await.1),
            json!({"model_version_status": [status]})
        );
    }
    let metadata = parsed(&ask(&rest, "shop/metadata", "").await.1);
    assert_eq!(
        metadata["model_spec"],
        json!({"name": "shop", "signature_name": "", "version": "1"})
    );
    let invert = &metadata["metadata"]["signature_def"]["signature_def"]["invert"];
    let shape = json!({"dim": [{"size": "-1", "name": ""}, {"size": "1", "name": ""}], "unknown_rank": false});
    assert_eq!(
        invert["inputs"]["x"],
        json!({"dtype": "DT_FLOAT", "tensor_shape": shape, "name": "invert_x:0"})
    );
    assert_eq!(invert["method_name"], "tensorflow/serving/predict");
}

#[tokio::test]
async fn an_error_says_what_was_wrong_and_names_no_path_or_device() {
    let runtime = Runtime::builder().threads(2).memory_limit(64 << 20).start().await.unwrap();
    let (rest, _) = serve(&runtime, |api| api).await;
    let deep = "[".repeat(100_000) + &"]".repeat(100_000);
    let long = format!(r#"{{"signature_name": "{}"}}"#, "é".repeat(100_000));
    for (path, request, status, mention) in [
        ("a%22%0Ab:predict", "[1]", 404, r#"Servable not found for request: Latest(a\"\nb)"#),
        ("shop/versions/2:predict", "[1]", 404, "Specific(shop, 2)"),
        ("shop/labels/x:predict", "[1]", 400, "version label: x"),
        ("shop/versions/2", "", 404, "Could not find version 2 of model shop"),
        ("shop:train", "[1]", 400, "Malformed request: POST /v1/models/shop:train"),
        ("shop:predict", "", 400, "Malformed request: GET"),
        ("shop:predict", "{", 400, "not valid JSON"),
        ("shop:predict", &deep, 400, "the limit is 254"),
        ("shop:predict", &long, 400, "no signature \"éé"),
        ("shop:predict", r#"{"instances": [1]}"#, 400, "input \"good\": element 0"),
        ("shop:classify", r#"{"instances": ["fig"]}"#, 400, "must have \"examples\""),
        ("shop:regress", r#"{"examples": [{}]}"#, 400, "no output \"outputs\""),
        ("shop:regress", r#"{"signature_name": "regress", "examples": [{}]}"#, 400, "weight"),
        (
            "toolbox:predict",
            r#"{"inputs": {"x": [[1, 2]], "shift": 0}}"#,
            400,
            "must have shape [?, 3]",
        ),
        ("toolbox:predict", r#"{"signature_name": "pick", "inputs": 7}"#, 400, "7"),
        ("toolbox:predict", r#"{"signature_name": "total", "instances": [1]}"#, 400, "is a scalar"),
        (
            "toolbox:predict",
            r#"{"signature_name": "total", "inputs": [99999999]}"#,
            507,
            "not enough memory",
        ),
        ("toolbox:predict", r#"{"signature_name": "unsupported"}"#, 501, "Dawsn"),
    ] {
        let (got, body) = ask(&rest, path, request).await;
        let reason = parsed(&body)["error"].as_str().unwrap().to_owned();
        assert!(got == status && reason.contains(mention), "{path}: {got} {reason}");
        assert!(
            reason.len() <= 500
                && !["fixtures", "CPU", "/job"].iter().any(|it| reason.contains(it)),
            "{reason}"
        );
    }
}

#[tokio::test]
async fn a_body_may_be_gzip_and_cors_may_be_allowed() {
    let (rest, _) = serve(&runtime().await, |api| api.cors(true).max_request_size(1000)).await;
    for (padding, mention) in
        [(0, r#"{"outputs":{"id":[1],"price":[0.5]}}"#), (1000, "HTTP/1.1 413")]
    {
        let mut encoder = flate2::write::GzEncoder::new(Vec::new(), Default::default());
        write!(encoder, "[\"pear\"]{:padding$}", "").unwrap();
        let body = encoder.finish().unwrap();
        let stream =
            open(&rest.address, "shop:predict", body.len(), "Content-Encoding: gzip\r\n").await;
        let reply = finish(stream, body).await;
        assert!(
            reply.contains(mention) && reply.contains("access-control-allow-origin: *"),
            "{reply}"
        );
    }
}

#[tokio::test]
async fn the_example_takes_a_large_request_and_finishes_one_that_has_begun() {
    let ((listener, address), stop) = (listener().await, tensorcast::CancellationToken::new());
    let (model, rest) = (in_project("examples/digits/model"), Rest::new(&address));
    let client = async {
        assert_eq!(rest.send("/version", "").await.unwrap().body(), "1\n");
        let samples = std::fs::read_to_string(in_project("examples/digits/samples.json")).unwrap();
        let body = samples + &" ".repeat(3 << 20);
        let mut begun =
            open(&address, "digits:predict", body.len(), "Expect: 100-continue\r\n").await;
        begun.read_exact(&mut [0; b"HTTP/1.1 100 Continue\r\n\r\n".len()]).await.unwrap();
        stop.cancel();
        finish(begun, body).await
    };
    let (served, reply) =
        tokio::join!(example::serve(listener, model.to_str().unwrap(), stop.cancelled()), client);
    served.unwrap();
    let labels = &arrays(in_project("examples/digits/held_out.npz"))["label"];
    let digits = &parsed(reply.split_once("\r\n\r\n").unwrap().1)["outputs"]["digit"];
    assert_eq!(*digits, json!(labels.as_slice::<i64>().unwrap()[..5]));
}
