//! What each protocol adds to a trivial call, for one caller.

use std::io::{Read, Write};
use std::process::Command;
use std::time::{Duration, Instant};

use tensorcast::{Runtime, Tensor};
use tokio::io::{AsyncReadExt, AsyncWriteExt};

use super::client::{PREDICT, Process, predict_request};
use super::{Result, ensure, wire};

const CALLS: usize = 20_000;
const GRAPH: &str = r#"node { name: "x" op: "Placeholder" attr { key: "dtype" value { type: DT_FLOAT } } }
    node { name: "y" op: "Square" input: "x" }"#;

/// Prints the times of the calls, and returns their median.
async fn time(
    name: &str,
    base: Duration,
    mut call: impl AsyncFnMut() -> Result,
) -> Result<Duration> {
    let mut times = Vec::with_capacity(CALLS);
    for _ in 0..CALLS {
        let start = Instant::now();
        call().await?;
        times.push(start.elapsed());
    }
    times.sort_unstable();
    let (median, p99) = (times[CALLS / 2], times[CALLS * 99 / 100]);
    let added = if base.is_zero() {
        String::new()
    } else {
        format!(", which adds {:.1?}", median.saturating_sub(base))
    };
    println!("{name}: p99 {p99:.1?}, median {median:.1?}{added}");
    Ok(median)
}

pub async fn run() -> Result {
    let file = tempfile::Builder::new().suffix(".pbtxt").tempfile()?.into_temp_path();
    std::fs::write(&file, GRAPH)?;
    let (x, y) = (Tensor::from(vec![3f32]), Tensor::from(vec![9f32]));

    let runtime = Runtime::builder().start().await?;
    let function = runtime.load(&file).await?.default_signature()?;
    let call = async || Ok(ensure(function.call([("x", x.clone())]).await?[0] == y, "in process")?);
    let base = time("in process", Duration::ZERO, call).await?;
    runtime.shutdown().await;
    time_echo().await?;

    let (_server, rest, grpc) = Process::serve(&[&file.to_string_lossy(), "--model_name=m"]).await;
    let call = async || {
        let reply = rest.send("/v1/models/m:predict", r#"{"instances": [3]}"#).await?;
        Ok(ensure(reply.body() == r#"{"predictions":[9.0]}"#, reply)?)
    };
    time("REST, from hyper's client", base, call).await?;
    let request = predict_request("m", "", &[("x", x)]);
    let call = async || {
        let (_, outputs) = grpc.predict(&request).await?;
        Ok(ensure(outputs["y:0"] == y, outputs)?)
    };
    time("gRPC, from hyper's client", base, call).await?;

    let mut post = wire::rest(&rest.address, "/v1/models/m:predict", r#"{"instances": [3]}"#)?;
    time("REST", base, async || Ok(ensure(post()? == br#"{"predictions":[9.0]}"#, "REST")?))
        .await?;
    let expected = grpc.call(PREDICT, &request).await?;
    let mut predict = wire::grpc(&grpc.address, &format!("/{PREDICT}"), &request)?;
    time("gRPC", base, async || Ok(ensure(predict()? == expected, "gRPC")?)).await.map(drop)
}

/// Times one byte to another process and back, which no server can beat.
async fn time_echo() -> Result {
    let listener = tokio::net::TcpListener::bind("127.0.0.1:0").await?;
    let mut command = Command::new(std::env::current_exe()?);
    let mut peer =
        command.arg("echo").env("ECHO_TO", listener.local_addr()?.to_string()).spawn()?;
    let (mut stream, _) = listener.accept().await?;
    let call = async || {
        stream.write_u8(7).await?;
        Ok(ensure(stream.read_u8().await? == 7, "echo")?)
    };
    time("a bare TCP echo", Duration::ZERO, call).await?;
    drop(stream);
    Ok(peer.wait().map(drop)?)
}

pub fn echo() -> Result {
    let (mut stream, mut byte) = (std::net::TcpStream::connect(std::env::var("ECHO_TO")?)?, [0]);
    while stream.read(&mut byte)? == 1 {
        stream.write_all(&byte)?;
    }
    Ok(())
}
