//! Requests that are too large, too slow, too many or given up.

use prost::encoding::bytes::encode as field;
use tensorcast::{Code, Tensor};

use super::client::predict_request;
use super::*;

const ENDLESS: &str = r#"{"signature_name": "spin", "inputs": -1}"#;
const QUICK: &str = r#"{"signature_name": "spin", "inputs": 4}"#;

fn endless() -> Vec<u8> {
    predict_request("toolbox", "spin", &[("turns", Tensor::scalar(-1i64))])
}

#[tokio::test]
async fn a_request_that_is_or_would_become_too_large_is_refused_unread() {
    let (rest, grpc) = serve(&runtime().await, |api| api.max_request_size(1 << 20)).await;
    let reply = finish(open(&rest.address, "shop:predict", (1 << 20) + 1, "").await, "").await;
    assert!(reply.starts_with("HTTP/1.1 413") && reply.contains("1048576 bytes"), "{reply}");

    let large = predict_request("shop", "invert", &[("x", Tensor::from(vec![0f32; 1 << 18]))]);
    assert_fails(grpc.predict(&large).await, Code::ResourceExhausted, &["1048576 bytes"]);
    // A float32 of shape [2^28] whose values are left out.
    let (mut entry, mut declared) = (b"\x0a\x01x".to_vec(), predict_request("shop", "invert", &[]));
    field(2, &b"\x08\x01\x12\x08\x12\x06\x08\x80\x80\x80\x80\x01".to_vec(), &mut entry);
    field(2, &entry, &mut declared);
    assert_fails(grpc.predict(&declared).await, Code::ResourceExhausted, &["1048576 bytes"]);
    // Each of these empty inputs is two bytes, and hundreds once it is decoded.
    assert_fails(
        grpc.predict(&b"\x12\x00".repeat(1 << 18)).await,
        Code::ResourceExhausted,
        &["decoded"],
    );
    assert_fails(grpc.predict(b"\x12\x05").await, Code::InvalidArgument, &["damaged"]);
}

#[tokio::test]
async fn a_client_that_stalls_is_cut_off() {
    let patience = Duration::from_millis(50);
    let (rest, _) = serve(&runtime().await, |api| api.read_timeout(patience)).await;
    let reply = finish(open(&rest.address, "shop:predict", 100, "").await, "[").await;
    assert!(reply.starts_with("HTTP/1.1 408") && reply.contains("too slowly"), "{reply}");

    let (listener, address) = listener().await;
    tokio::spawn(listener.client_timeout(patience).serve(axum::Router::new(), pending()));
    assert_eq!(finish(TcpStream::connect(address).await.unwrap(), "POST /v1/mod").await, "");
}

#[tokio::test]
async fn a_deadline_ends_a_call_by_either_protocol() {
    let timeout = Some(Duration::from_millis(20));
    let (rest, mut grpc) = serve(&runtime().await, |api| api.rest_timeout(timeout)).await;
    assert_eq!(ask(&rest, "toolbox:predict", ENDLESS).await.0, 504);
    grpc.timeout = "20m";
    assert_fails(grpc.predict(&endless()).await, Code::DeadlineExceeded, &["deadline"]);
}

#[tokio::test]
async fn overload_is_shed_and_a_client_that_leaves_frees_its_place() {
    let runtime =
        Runtime::builder().threads(2).max_in_flight(1).max_queued(0).start().await.unwrap();
    let (rest, grpc) = serve(&runtime, |api| api.rest_timeout(None)).await;
    let until_status = async |status: u16| loop {
        let reply = rest.send("/v1/models/toolbox:predict", QUICK).await.unwrap();
        if reply.status() == status {
            return reply;
        }
    };
    for is_grpc in [false, true] {
        // The endless call is shed too whenever a quick one has the only place.
        let hog = async {
            loop {
                match is_grpc {
                    true => drop(grpc.predict(&endless()).await),
                    false => drop(ask(&rest, "toolbox:predict", ENDLESS).await),
                }
            }
        };
        let shed = async {
            let reply = until_status(429).await;
            assert!(reply.headers()["retry-after"] == "1" && reply.body().contains("retry later"));
            assert_fails(grpc.predict(&endless()).await, Code::ResourceExhausted, &["retry later"]);
        };
        tokio::select! {
            () = hog => {}
            () = shed => {}
        }
        assert_eq!(until_status(200).await.body(), r#"{"outputs":6}"#);
    }
}
