//! What a worker refuses. Each time, another client goes on.

use std::path::Path;

use bytes::Bytes;
use futures::FutureExt;
use http_body_util::{BodyExt, Full};
use hyper_util::rt::{TokioExecutor, TokioIo};
use tensorcast::{Code, Credentials};
use tokio::io::AsyncWriteExt;
use tokio::net::TcpStream;

use super::relay::Relay;
use super::*;
use crate::functions::{apply, begin, call, endless};
use crate::support::*;

fn loopback() -> WorkerBuilder {
    Worker::builder().listen("127.0.0.1:0")
}

async fn assert_serves(client: &Runtime) {
    assert_eq!(apply(&doubler(client, TASKS[0]).await, 21).await.unwrap(), 42);
}

/// With a new certificate, which it also trusts.
fn secured(folder: &Path, name: &str) -> Credentials {
    let made = rcgen::generate_simple_self_signed(["127.0.0.1".to_owned()]).unwrap();
    let [chain, key] = ["pem", "key"].map(|extension| folder.join(name).with_extension(extension));
    std::fs::write(&chain, made.cert.pem()).unwrap();
    std::fs::write(&key, made.signing_key.serialize_pem()).unwrap();
    Credentials::new().trust(&chain).unwrap().identity(chain, key).unwrap()
}

#[tokio::test]
async fn only_the_right_token_over_trusted_tls_gets_in() {
    let folder = tempfile::tempdir().unwrap();
    let (tls, token) = (secured(folder.path(), "ours"), folder.path().join("token"));
    std::fs::write(&token, "\u{feff}sesame\r\n").unwrap();
    let right = tls.clone().token_file(token).unwrap();
    let (first, second) = (
        Served::with(loopback().credentials(right.clone())).await,
        Served::with(loopback().credentials(right)).await,
    );
    let (client, stranger) = (runtime().await, runtime().await);
    let relay = Relay::to(second.address()).await;
    for address in [&first.address(), &relay.address] {
        client.connect(address).credentials(tls.clone().token("sesame").unwrap()).await.unwrap();
    }
    for (credentials, code, mention) in [
        (tls.clone().token("sesamE").unwrap(), Code::Unauthenticated, "token"),
        (tls.clone(), Code::Unauthenticated, "token"),
        (secured(folder.path(), "other").token("sesame").unwrap(), Code::Unavailable, "TLS failed"),
        (Credentials::new().token("sesame").unwrap(), Code::Unavailable, "TLS"),
    ] {
        assert_fails(
            stranger.connect(first.address()).credentials(credentials).await,
            code,
            &[mention],
        );
    }
    // Workers show each other the same credentials.
    let (handle, double) =
        (client.devices().put(CPUS[0], large(1)).await.unwrap(), doubler(&client, TASKS[1]).await);
    let kept = double.call_positional([handle]).keep_on_device().await.unwrap();
    assert_eq!(relay.bytes() >> 20, 0);
    assert_eq!(kept[0].fetch().await.unwrap(), large(2));
}

#[tokio::test]
async fn unusable_credentials_are_refused_by_file() {
    let path = fixture("models/frozen.pb");
    assert_fails(
        Credentials::new().trust(&path),
        Code::InvalidArgument,
        &["frozen.pb", "certificate"],
    );
    assert_fails(
        Credentials::new().token_file(&path),
        Code::InvalidArgument,
        &["frozen.pb", "ASCII"],
    );
    assert_fails(Credentials::new().token(" \n"), Code::InvalidArgument, &["token"]);
    assert_fails(Credentials::new().token_file("absent"), Code::NotFound, &["absent"]);
}

#[tokio::test]
async fn it_does_not_listen_beyond_loopback_unguarded() {
    let runtime = runtime().await;
    for credentials in [Credentials::new(), Credentials::new().token("sesame").unwrap()] {
        let builder = Worker::builder().listen("0.0.0.0:0").credentials(credentials);
        assert_fails(builder.start(&runtime).await, Code::InvalidArgument, &["insecure"]);
    }
}

#[tokio::test]
async fn a_peer_that_is_not_allowed_is_never_dialled() {
    let (source, shy) =
        (Served::start().await, Served::with(loopback().allow_peers([""; 0])).await);
    let (client, relay) = (source.client().await, Relay::to(shy.address()).await);
    client.connect(&relay.address).await.unwrap();
    let (handle, double) =
        (client.devices().put(CPUS[0], large(1)).await.unwrap(), doubler(&client, TASKS[1]).await);
    let kept = double.call_positional([handle]).keep_on_device().await.unwrap();
    // The client carried it instead.
    assert_eq!(relay.bytes() >> 20, 1);
    assert_eq!(kept[0].fetch().await.unwrap(), large(2));
}

#[tokio::test]
async fn limits_on_messages_contexts_and_memory_hold() {
    let served = Runtime::builder().threads(2).memory_limit(3 << 20).start().await.unwrap();
    let worker = loopback().max_message_size(3 << 19).max_contexts(2).start(&served).await.unwrap();
    let served = Served { worker, runtime: served };
    let (greedy, modest) = (served.client().await, served.client().await);
    assert_fails(
        runtime().await.connect(served.address()).await,
        Code::ResourceExhausted,
        &["2 clients"],
    );

    let oversized =
        doubler(&greedy, WORKERS).await.call_positional([Tensor::from(vec![0i64; 1 << 20])]);
    assert_fails(
        oversized.await,
        Code::ResourceExhausted,
        &[CPUS[0], "1572864", "--max-message-size"],
    );
    let put = || greedy.devices().put(CPUS[0], large(1));
    let _held = [put().await.unwrap(), put().await.unwrap()];
    assert_fails(put().await, Code::ResourceExhausted, &["memory limit"]);
    assert_serves(&modest).await;
    assert_serves(&greedy).await;
}

async fn within(runtime: tensorcast::RuntimeBuilder) -> Served {
    let runtime = runtime.threads(2).start().await.unwrap();
    Served { worker: loopback().start(&runtime).await.unwrap(), runtime }
}

async fn summer(client: &Runtime) -> Function {
    let sum = unary(client, |f, x| {
        let axis = f.scalar(0i32);
        f.op("Sum", (x, axis)).output()
    });
    sum.device(WORKERS).await.unwrap()
}

#[tokio::test]
async fn large_calls_that_do_not_fit_together_take_turns() {
    // Each takes 40 MiB, beside the 144 MiB that are held.
    for limited in
        [Runtime::builder().memory_budget(400 << 20), Runtime::builder().memory_limit(200 << 20)]
    {
        let served = within(limited).await;
        let client = served.client().await;
        let mut held = Vec::new();
        while held.len() < 3 {
            held.push(client.devices().put(CPUS[0], vec![0i64; 6 << 20].into()).await.unwrap());
        }
        let (sum, ones) = (summer(&client).await, Tensor::from(vec![1i64; 5 << 20]));
        let calls = (0..12).map(|_| sum.call_positional([ones.clone()]).timeout(FOREVER));
        for outputs in futures::future::join_all(calls).await {
            assert_eq!(scalar(&outputs.unwrap()[0]), 5 << 20);
        }
    }
}

#[tokio::test]
async fn a_message_counts_from_its_first_byte_until_its_sender_has_gone() {
    let served = within(Runtime::builder().memory_limit(16 << 20)).await;
    let (client, address) = (served.client().await, served.address());
    let refused = send(&address, "Enqueue", 17 << 20, &[0]).await;
    assert_eq!(refused, Code::ResourceExhausted as u8);

    let stream = TokioIo::new(TcpStream::connect(&address).await.unwrap());
    let (mut sender, connection) =
        hyper::client::conn::http2::handshake(TokioExecutor::new(), stream).await.unwrap();
    tokio::spawn(connection);
    let head = hyper::body::Frame::data(Bytes::from_static(&[0, 0, 0xf0, 0, 0]));
    let body =
        futures::stream::iter([Ok::<_, tonic::Status>(head)]).chain(futures::stream::pending());
    let request =
        http::Request::post(format!("http://{address}/tensorflow.eager.EagerService/Enqueue"));
    let unfinished =
        sender.send_request(request.body(http_body_util::StreamBody::new(body)).unwrap());
    until("it should be counted", || served.bytes_held() == 15 << 20).await;
    assert_serves(&client).await;
    drop(unfinished);
    until("it should be given back", || served.bytes_held() < 1 << 20).await;
}

#[tokio::test]
async fn a_result_counts_until_it_has_been_sent() {
    let (served, client) = (Served::start().await, runtime().await);
    let relay = Relay::to(served.address()).await;
    client.connect(&relay.address).patience(FOREVER).await.unwrap();
    let fill = unary(&client, |f, x| {
        let shape = f.constant::<i32>(vec![8 << 20].into());
        f.op("Fill", (shape, x)).output()
    });
    let (fill, before) = (fill.device(WORKERS).await.unwrap(), relay.bytes());
    let filling = begin(call(&fill, 1));
    // The relay runs on this thread, and the connection's window is far smaller than the result.
    while relay.bytes() < before + (1 << 20) {
        tokio::task::yield_now().await;
    }
    assert!(served.bytes_held() >= 64 << 20);
    assert_eq!(filling.await.unwrap()[0].shape(), [8 << 20]);
}

#[tokio::test]
async fn a_small_call_over_the_limit_fails_alone() {
    let served = Served::with(loopback().max_message_size(8 << 10)).await;
    let client = served.client().await;
    let forever = unary(&client, |f, x| endless(f, x, &[CPUS[0]])).device(WORKERS).await.unwrap();
    assert_serves(&client).await;
    let running = begin(call(&forever, -1));
    until("the call should arrive", || served.worker.status().in_flight == 1).await;
    let oversized =
        doubler(&client, WORKERS).await.call_positional([Tensor::from(vec![0i64; 2048])]);
    assert_fails(oversized.await, Code::ResourceExhausted, &["8192"]);
    assert_eq!((served.worker.status().in_flight, running.now_or_never().is_none()), (1, true));
}

/// Sends one gRPC message that claims a length, and returns the status.
async fn send(address: &str, method: &str, length: usize, message: &[u8]) -> u8 {
    let stream = TokioIo::new(TcpStream::connect(address).await.unwrap());
    stream.inner().set_nodelay(true).unwrap();
    let (mut sender, connection) =
        hyper::client::conn::http2::handshake(TokioExecutor::new(), stream).await.unwrap();
    tokio::spawn(connection);
    let body = Full::new(Bytes::from([&[0], &(length as u32).to_be_bytes()[..], message].concat()));
    let request =
        http::Request::post(format!("http://{address}/tensorflow.eager.EagerService/{method}"));
    let request = request.header("content-type", "application/grpc").body(body).unwrap();
    let (head, body) = sender.send_request(request).await.unwrap().into_parts();
    let body = body.collect().await.unwrap();
    body.trailers().unwrap_or(&head.headers)["grpc-status"].to_str().unwrap().parse().unwrap()
}

fn field(number: u8, contents: &[u8]) -> Vec<u8> {
    let mut field = vec![number << 3 | 2];
    prost::encode_length_delimiter(contents.len(), &mut field).unwrap();
    [&field, contents].concat()
}

#[tokio::test]
async fn malformed_messages_are_refused() {
    let served = Runtime::builder().threads(2).memory_limit(16 << 20).start().await.unwrap();
    let served = Served { worker: loopback().start(&served).await.unwrap(), runtime: served };
    let (client, address) = (served.client().await, served.address());
    let whole = async |method, message: &[u8]| send(&address, method, message.len(), message).await;
    let code = |code: Code| code as u8;

    TcpStream::connect(&address).await.unwrap().write_all(b"GET / HTTP/1.1\r\n\r\n").await.unwrap();
    assert_eq!(whole("Enqueue", &[0xff; 9]).await, code(Code::Internal));
    assert_eq!(send(&address, "Enqueue", 100, &[0]).await, code(Code::Internal));
    assert_eq!(
        send(&address, "StreamingEnqueue", 1 << 31, &[0]).await,
        code(Code::ResourceExhausted)
    );
    assert_eq!(whole("Enqueue", &[]).await, code(Code::Aborted));
    assert_eq!(whole("CreateContext", &[]).await, code(Code::InvalidArgument));
    assert_eq!(whole("Shutdown", &[]).await, code(Code::Unimplemented));

    // Context 0, in the job "w", which asks in vain that all others be cleared.
    assert_eq!(
        whole("CreateContext", &[field(1, &field(2, b"w")), vec![10 << 3, 1]].concat()).await,
        0
    );
    let enqueue = |op: &str, size: &[u8]| {
        let floats =
            [vec![1 << 3, 1], field(2, &field(2, &[&[1 << 3], size].concat())), field(5, &[0; 4])];
        field(
            3,
            &field(2, &[field(2, op.as_bytes()), field(10, &field(2, &floats.concat()))].concat()),
        )
    };
    assert_eq!(whole("Enqueue", &enqueue("Neg", &[2])).await, 0);
    assert_eq!(
        whole("Enqueue", &enqueue("Neg", &[0x80, 0x80, 0x80, 0x80, 1])).await,
        code(Code::ResourceExhausted)
    );
    assert_eq!(whole("Enqueue", &enqueue("AddV2", &[2])).await, code(Code::Unimplemented));
    assert_eq!(whole("Enqueue", &enqueue("ReadFile", &[2])).await, code(Code::Unimplemented));
    // 2^18 floats, whose bytes add up only together with a string that is repeated.
    let shape = field(2, &field(2, &[1 << 3, 0x80, 0x80, 0x10]));
    let mixed = [vec![1 << 3, 1], shape, field(4, &vec![0; (5 << 18) - 1]), field(8, b"x")];
    let send_tensor = field(3, &field(3, &field(2, &mixed.concat())));
    assert_eq!(whole("Enqueue", &send_tensor).await, code(Code::InvalidArgument));
    let mut random = fastrand::Rng::with_seed(7);
    for _ in 0..300 {
        let mut message = enqueue(
            ["Neg", "_Send", "VarHandleOp", "While", "_FusedMatMul"][random.usize(..5)],
            &[2],
        );
        let at = random.usize(..message.len());
        message[at] ^= 1 << random.u8(..8);
        whole("Enqueue", &message).await;
    }
    assert_serves(&client).await;
    assert_eq!(served.worker.status().contexts, 2);
}
