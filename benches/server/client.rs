//! A client of both APIs, and the server as a process. The tests use them too.

use std::collections::BTreeMap;
use std::io::{BufRead, BufReader, Lines};
use std::process::{Child, ChildStdout, Command, Stdio};
use std::sync::{Arc, Mutex};

use bytes::Bytes;
use http_body_util::{BodyExt, Full};
use hyper::client::conn::{http1, http2};
use hyper::{Request, Response};
use hyper_util::rt::{TokioExecutor, TokioIo};
use prost::Message;
use tensorcast::{Code, Error, Result, Tensor};
use tokio::net::TcpStream;

pub const PREDICT: &str = "tensorflow.serving.PredictionService/Predict";

fn broken(cause: impl std::fmt::Display) -> Error {
    Error::new(Code::Unavailable, cause.to_string())
}

/// The command as a process, which is killed when this is dropped.
pub struct Process {
    pub child: Child,
    stdout: Lines<BufReader<ChildStdout>>,
}

impl Process {
    pub fn start(arguments: &[&str]) -> Self {
        let mut command = Command::new(env!("CARGO_BIN_EXE_tensorcast"));
        let mut child =
            command.args(arguments).stdout(Stdio::piped()).spawn().expect("it is built");
        Self { stdout: BufReader::new(child.stdout.take().expect("it is piped")).lines(), child }
    }

    /// Waits for a line that starts with `prefix`, and returns the rest of it.
    pub fn line(&mut self, prefix: &str) -> String {
        let mut lines = self.stdout.by_ref().map_while(Result::ok);
        lines
            .find_map(|line| Some(line.strip_prefix(prefix)?.to_owned()))
            .expect("the process has ended")
    }

    /// Starts `tensorcast serve` on free ports.
    pub async fn serve(arguments: &[&str]) -> (Self, Rest, Grpc) {
        let mut server =
            Self::start(&[&["serve", "--port=any", "--rest_api_port=any"], arguments].concat());
        let (grpc, rest) = (server.line("gRPC on "), server.line("REST on http://"));
        (server, Rest::new(&rest), Grpc::connect(&grpc).await.expect("it listens"))
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        drop((self.child.kill(), self.child.wait()));
    }
}

async fn dial(address: &str) -> Result<TokioIo<TcpStream>> {
    let stream = TcpStream::connect(address).await.map_err(broken)?;
    stream.set_nodelay(true).map_err(broken)?;
    Ok(TokioIo::new(stream))
}

/// Keeps a connection for each request in progress.
#[derive(Clone)]
pub struct Rest {
    pub address: Arc<str>,
    idle: Arc<Mutex<Vec<http1::SendRequest<Full<Bytes>>>>>,
}

impl Rest {
    pub fn new(address: &str) -> Self {
        Self { address: address.into(), idle: Arc::default() }
    }

    /// Posts the body, or gets the path if the body is empty.
    pub async fn send(&self, path: &str, body: impl Into<Bytes>) -> Result<Response<String>> {
        let (body, idle) = (body.into(), self.idle.lock().expect("no panic").pop());
        let mut sender = match idle {
            Some(sender) => sender,
            None => {
                let (sender, connection) =
                    http1::handshake(dial(&self.address).await?).await.map_err(broken)?;
                tokio::spawn(connection);
                sender
            }
        };
        let request = if body.is_empty() { Request::get(path) } else { Request::post(path) };
        let request = request.header("host", "localhost").body(Full::new(body)).map_err(broken)?;
        let (head, body) = sender.send_request(request).await.map_err(broken)?.into_parts();
        let body = body.collect().await.map_err(broken)?.to_bytes();
        if sender.ready().await.is_ok() {
            self.idle.lock().expect("no panic").push(sender);
        }
        Ok(Response::from_parts(head, String::from_utf8_lossy(&body).into_owned()))
    }
}

#[derive(Clone, PartialEq, Message)]
struct ModelSpec {
    #[prost(string, tag = "1")]
    name: String,
    #[prost(message, optional, tag = "2")]
    version: Option<i64>,
    #[prost(string, tag = "3")]
    signature_name: String,
}

#[derive(Clone, PartialEq, Message)]
struct PredictRequest {
    #[prost(message, optional, tag = "1")]
    model_spec: Option<ModelSpec>,
    #[prost(btree_map = "string, bytes", tag = "2")]
    inputs: BTreeMap<String, Vec<u8>>,
}

#[derive(Clone, PartialEq, Message)]
struct PredictResponse {
    #[prost(btree_map = "string, bytes", tag = "1")]
    outputs: BTreeMap<String, Vec<u8>>,
    #[prost(message, optional, tag = "2")]
    model_spec: Option<ModelSpec>,
}

/// Serializes a `PredictRequest`.
pub fn predict_request(model: &str, signature: &str, inputs: &[(&str, Tensor)]) -> Vec<u8> {
    let model_spec =
        Some(ModelSpec { name: model.into(), version: None, signature_name: signature.into() });
    let serialize = |(name, tensor): &(&str, Tensor)| {
        (name.to_string(), tensor.to_proto().expect("it is dense"))
    };
    PredictRequest { model_spec, inputs: inputs.iter().map(serialize).collect() }.encode_to_vec()
}

#[derive(Clone)]
pub struct Grpc {
    pub address: Arc<str>,
    sender: http2::SendRequest<Full<Bytes>>,
    /// The `grpc-timeout` of each request.
    pub timeout: &'static str,
}

impl Grpc {
    pub async fn connect(address: &str) -> Result<Self> {
        let handshake = http2::handshake(TokioExecutor::new(), dial(address).await?);
        let (sender, connection) = handshake.await.map_err(broken)?;
        tokio::spawn(connection);
        Ok(Self { address: address.into(), sender, timeout: "600S" })
    }

    pub async fn call(&self, method: &str, message: &[u8]) -> Result<Bytes> {
        let framed = [&[0][..], &(message.len() as u32).to_be_bytes(), message].concat();
        let request = Request::post(format!("http://localhost/{method}"))
            .header("content-type", "application/grpc")
            .header("grpc-timeout", self.timeout);
        let request = request.body(Full::new(framed.into())).map_err(broken)?;
        let (head, body) =
            self.sender.clone().send_request(request).await.map_err(broken)?.into_parts();
        let body = body.collect().await.map_err(broken)?;
        let status = tonic::Status::from_header_map(body.trailers().unwrap_or(&head.headers));
        let status = status.ok_or_else(|| broken("the reply has no status"))?;
        let code = match status.code() {
            tonic::Code::Ok => return Ok(body.to_bytes().slice(5..)),
            tonic::Code::InvalidArgument => Code::InvalidArgument,
            tonic::Code::DeadlineExceeded => Code::DeadlineExceeded,
            tonic::Code::NotFound => Code::NotFound,
            tonic::Code::PermissionDenied => Code::PermissionDenied,
            tonic::Code::ResourceExhausted => Code::ResourceExhausted,
            tonic::Code::Unimplemented => Code::Unimplemented,
            _ => Code::Unknown,
        };
        Err(Error::new(code, status.message()))
    }

    /// Returns the version that answered, and the outputs.
    pub async fn predict(&self, request: &[u8]) -> Result<(i64, BTreeMap<String, Tensor>)> {
        let reply = self.call(PREDICT, request).await?;
        let PredictResponse { outputs, model_spec } = Message::decode(reply).map_err(broken)?;
        let outputs =
            outputs.into_iter().map(|(name, proto)| Ok((name, Tensor::from_proto(&proto)?)));
        Ok((model_spec.and_then(|it| it.version).unwrap_or(-1), outputs.collect::<Result<_>>()?))
    }
}
