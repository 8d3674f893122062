//! `tensorcast serve` as a process.

use std::process::Command;

use futures::future::join_all;
use tensorcast::{Code, Tensor};

use super::client::{Process, predict_request};
use super::*;
use crate::cli::Shell;

fn shop() -> String {
    fixture("models/shop").display().to_string()
}

/// Waits until the address answers a path with this status.
async fn until_status(rest: &Rest, path: &str, status: u16) {
    while rest.send(path, "").await.unwrap().status() != status {
        tokio::task::yield_now().await;
    }
}

/// The sum of the series that have all these parts.
async fn total(rest: &Rest, parts: &[&str]) -> f64 {
    let page = rest.send("/metrics", "").await.unwrap().into_body();
    let lines = page
        .lines()
        .filter(|line| !line.starts_with('#') && parts.iter().all(|it| line.contains(it)));
    lines.map(|line| line.rsplit(' ').next().unwrap().parse::<f64>().unwrap()).sum()
}

#[tokio::test]
async fn a_model_alone_is_served_on_loopback_with_a_request_to_try() {
    let (mut server, rest, grpc) = Process::serve(&[&shop(), "--settle-time=0s"]).await;
    assert!([&rest.address, &grpc.address].iter().all(|it| it.starts_with("127.0.0.1:")));
    let line = server.line(&format!("curl http://{}/v1/models/", rest.address));
    let (path, body) = line.split_once(" -d ").unwrap();
    assert_eq!(
        ask(&rest, path, body.trim_matches('\'')).await,
        (200, r#"{"outputs":{"id":[-1],"price":[-0.5]}}"#.to_owned())
    );

    assert_eq!(ask(&rest, "absent:predict", "[1]").await.0, 404);
    assert_eq!(
        total(&rest, &["request_count", r#"model_name="shop""#, r#"status="OK""#]).await,
        1.0
    );
    assert_eq!(total(&rest, &["request_count", r#"model_name="""#, "NOT_FOUND"]).await, 1.0);
    assert_eq!(total(&rest, &["calls_total", r#"model="shop""#, r#"version="1""#]).await, 2.0);
    assert_eq!(grpc.call("grpc.health.v1.Health/Check", b"").await.unwrap(), b"\x08\x01"[..]);
    let reload = grpc.call("tensorflow.serving.ModelService/HandleReloadConfigRequest", b"").await;
    assert_fails(reload, Code::PermissionDenied, &["--allow-reload"]);
}

#[tokio::test]
async fn sigterm_fails_readiness_and_finishes_the_requests_that_have_begun() {
    let mut server = Process::start(&[
        "serve",
        &shop(),
        "--settle-time=0s",
        "--port=0",
        "--rest_api_port=any",
        "--monitor=127.0.0.1:0",
    ]);
    let (monitor, address) =
        (Rest::new(&server.line("monitoring on http://")), server.line("REST on http://"));
    until_status(&monitor, "/readyz", 200).await;
    let mut begun = open(&address, "shop:predict", 8, "Expect: 100-continue\r\n").await;
    begun.read_exact(&mut [0; b"HTTP/1.1 100 Continue\r\n\r\n".len()]).await.unwrap();

    assert!(
        Command::new("sh")
            .args(["-c", &format!("kill {}", server.child.id())])
            .status()
            .unwrap()
            .success()
    );
    until_status(&monitor, "/readyz", 503).await;
    assert_eq!(monitor.send("/healthz", "").await.unwrap().status(), 200);
    assert!(finish(begun, r#"["plum"]"#).await.ends_with(r#"{"id":[2],"price":[1.0]}}"#));
    assert!(server.child.wait().unwrap().success());
}

#[cfg(feature = "remote")]
#[tokio::test]
async fn killing_one_of_two_workers_fails_no_request() {
    let mut workers = [(); 2]
        .map(|()| Process::start(&["worker", "--listen=127.0.0.1:0", "--monitor=127.0.0.1:0"]));
    let connects = workers.each_mut().map(|worker| format!("--connect={}", worker.line("")));
    let monitors =
        workers.each_mut().map(|worker| Rest::new(&worker.line("monitoring on http://")));
    let flags = [&shop(), "--settle-time=0s", "--device=/job:worker", &connects[0], &connects[1]];
    let (_server, rest, grpc) = Process::serve(&flags).await;
    until_status(&monitors[1], "/readyz", 200).await;

    let caller = async |x: f32| {
        let request = predict_request("shop", "invert", &[("x", Tensor::from(vec![x]))]);
        for _ in 0..10 {
            assert_eq!(grpc.predict(&request).await.unwrap().1["y"], Tensor::from(vec![1.0 / x]));
            let body = format!(r#"{{"signature_name": "invert", "inputs": {x}}}"#);
            assert_eq!(
                ask(&rest, "shop:predict", &body).await,
                (200, format!(r#"{{"outputs":{:?}}}"#, 1.0 / x))
            );
        }
    };
    let round = || join_all([1.0, 2.0, 4.0, 8.0].repeat(4).into_iter().map(&caller));
    let calls_on = async |task| total(&rest, &["calls_total", "invert", task]).await;
    while calls_on("worker/replica:0/task:0").await == 0.0
        || calls_on("worker/replica:0/task:1").await == 0.0
    {
        round().await;
    }
    let kill = async {
        caller(16.0).await;
        workers[0].child.kill().unwrap();
    };
    tokio::join!(kill, async { (round().await, round().await) });
    round().await;
    assert_eq!(total(&rest, &["calls_total", "/job:localhost"]).await, 0.0);
    assert!(total(&monitors[1], &["tensorcast_devices"]).await > 0.0);
}

#[test]
fn what_cannot_be_honoured_is_refused_by_name() {
    let shell = Shell::new();
    std::fs::create_dir(shell.path().join("empty")).unwrap();
    for (flags, mention) in [
        ("shop --prefer_tflite_model=true", "--prefer_tflite_model is not supported"),
        ("shop --platform_config_file=x", "--platform_config_file is not supported"),
        ("shop --batching_parameters_file=x", "--enable_batching"),
        ("shop --port=8501", "must differ"),
        ("shop --ssl_config_file=absent.txt", "absent.txt"),
        ("--prefer_tflite_model=false --model_base_path=gs://bucket/m", "is a URL"),
        (
            "--flush_filesystem_caches=false --model_config_file=",
            "--flush_filesystem_caches has no effect",
        ),
        ("--model_base_path=absent", "absent"),
        ("empty", "no saved_model.pb"),
    ] {
        let stderr = shell.run(&format!("serve {flags}"), 1);
        assert!(stderr.contains(mention), "{flags}: {stderr}");
    }
}
