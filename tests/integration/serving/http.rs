//! `examples/serve.rs`, over real HTTP.

#[path = "../../../examples/serve.rs"]
#[expect(dead_code, reason = "its `main`")]
mod example;

use std::net::SocketAddr;
use std::time::Duration;

use futures::future::join_all;
use serde_json::{Value, json};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{TcpListener, TcpStream};

use crate::support::*;

async fn open(address: SocketAddr, line: &str, length: usize, more: &str) -> TcpStream {
    let mut stream = TcpStream::connect(address).await.unwrap();
    let head = format!(
        "{line} HTTP/1.1\r\nHost: test\r\nConnection: close\r\n{more}\
         Content-Type: application/json\r\nContent-Length: {length}\r\n\r\n"
    );
    stream.write_all(head.as_bytes()).await.unwrap();
    stream
}

async fn finish(mut stream: TcpStream, body: &str) -> (u16, String) {
    stream.write_all(body.as_bytes()).await.unwrap();
    let mut reply = String::new();
    stream.read_to_string(&mut reply).await.unwrap();
    (reply[9..12].parse().unwrap(), reply.split_once("\r\n\r\n").unwrap().1.to_owned())
}

#[tokio::test]
#[ignore = "installs the process's recorder, so the next test runs it alone"]
async fn session() {
    let timeout = Duration::from_secs(std::env::var("TIMEOUT").unwrap().parse().unwrap());
    let versions = tempfile::tempdir().unwrap();
    let publish =
        |n: &str| copy_folder(&in_project("examples/digits/model"), &versions.path().join(n));
    publish("1");
    let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let (address, stop) = (listener.local_addr().unwrap(), tensorcast::CancellationToken::new());
    let server =
        example::serve(listener, versions.path().into(), timeout, stop.clone().cancelled_owned());
    let server = tokio::spawn(server);
    let ask =
        async |line, body: &str| finish(open(address, line, body.len(), "").await, body).await;

    let held_out = arrays(in_project("examples/digits/held_out.npz"));
    let pixels = held_out["pixels"].cast(tensorcast::DType::F32).unwrap();
    let image = |n: usize| {
        let rows = Vec::from_iter(pixels.as_slice::<f32>().unwrap()[64 * n..][..64].chunks(8));
        json!({"instances": [{"pixels": rows}]}).to_string()
    };
    let check = |n: usize, (status, body): (u16, String)| {
        assert_eq!(status, 200, "{body}");
        let label = held_out["label"].as_slice::<i64>().unwrap()[n];
        assert_eq!(serde_json::from_str::<Value>(&body).unwrap()["digit"], json!([label]));
    };
    if timeout.is_zero() {
        return assert_eq!(ask("POST /predict", &image(0)).await.0, 504);
    }
    let classify_all =
        || join_all((0..20).map(async |n| check(n % 5, ask("POST /predict", &image(n % 5)).await)));
    assert_eq!(ask("POST /predict", "[1, 2]").await.0, 400);

    publish("2");
    let (_, (status, body)) = tokio::join!(classify_all(), ask("POST /reload", ""));
    assert!(status == 200 && body.contains("2/saved_model.pb"), "{body}");
    publish("3");
    std::fs::write(versions.path().join("3/variables/variables.index"), "torn").unwrap();
    assert_eq!(tokio::join!(classify_all(), ask("POST /reload", "")).1.0, 500);

    let (_, page) = ask("GET /metrics", "").await;
    for (name, total) in [("calls_total", " 40"), ("batch_rows_sum", " 40")] {
        let start = format!("tensorcast_{name}{{model=\"served\"");
        assert!(page.lines().any(|it| it.starts_with(&start) && it.ends_with(total)), "{page}");
    }

    // A request that has begun is answered, although the server is stopping.
    let mut begun =
        open(address, "POST /predict", image(0).len(), "Expect: 100-continue\r\n").await;
    begun.read_exact(&mut [0; b"HTTP/1.1 100 Continue\r\n\r\n".len()]).await.unwrap();
    stop.cancel();
    check(0, finish(begun, &image(0)).await);
    server.await.unwrap().unwrap();
}

#[test]
fn the_example_classifies_swaps_reports_and_stops_gracefully() {
    run_alone("serving::http::session", ("TIMEOUT", "600"));
    run_alone("serving::http::session", ("TIMEOUT", "0"));
}

#[tokio::test]
#[ignore = "installs the process's recorder, so the next test runs it alone"]
async fn signatures() {
    let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let (address, timeout) = (listener.local_addr().unwrap(), Duration::from_secs(600));
    let model = fixture(&std::env::var("MODEL").unwrap());
    tokio::spawn(example::serve(listener, model, timeout, std::future::pending()));
    let ask =
        async |body: &str| finish(open(address, "POST /predict", body.len(), "").await, body).await;
    for (request, reply) in [
        (r#"{"x": [[1, 1, 1]], "shift": 0}"#, r#"{"y":[[1.0,2.0,3.0]]}"#),
        (r#"{"signature_name": "greet", "instances": ["you"]}"#, r#"{"greeting":["hello you"]}"#),
        (r#"{"signature_name": "count"}"#, r#"{"count":10}"#),
    ] {
        assert_eq!(ask(request).await, (200, reply.to_owned()));
    }
    assert_eq!(ask(r#"{"signature_name": "absent"}"#).await.0, 404);
}

#[test]
fn the_example_obeys_signature_name() {
    run_alone("serving::http::signatures", ("MODEL", "models/toolbox"));
}
