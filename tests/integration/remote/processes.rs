//! Workers that are killed, frozen, cut off and started again under load. They are `tensorcast worker`,
//! or stock ones if `STOCK_PYTHON` names an interpreter that has TensorFlow.

use std::collections::BTreeMap;
use std::io::{BufRead, BufReader};
use std::process::{Child, Command, Stdio};
use std::sync::{Arc, Mutex};

use tensorcast::Code;
use tokio::task::JoinSet;

use super::*;
use crate::functions::{apply, begin, call, counter, endless};
use crate::support::*;

const TENSORCAST: &str = env!("CARGO_BIN_EXE_tensorcast");

pub struct Process {
    child: Child,
    pub address: String,
}

impl Process {
    pub async fn start(address: &str) -> Self {
        let mut command =
            Command::new(std::env::var("STOCK_PYTHON").unwrap_or(TENSORCAST.to_owned()));
        match command.get_program() == TENSORCAST {
            true => command.args(["worker", "--listen", address]),
            false => command.arg(in_project("tests/stock/server.py")).arg(address),
        };
        Self::of(&mut command).await
    }

    async fn of(command: &mut Command) -> Self {
        let mut child = command
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .stderr(Stdio::null())
            .spawn()
            .unwrap();
        let mut lines = BufReader::new(child.stdout.take().unwrap()).lines();
        let address = tokio::task::spawn_blocking(move || lines.next().unwrap().unwrap());
        Self { child, address: address.await.unwrap() }
    }

    pub fn signal(&self, name: &str) {
        shell(&format!("kill -{name} {}", self.child.id()));
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        drop((self.child.kill(), self.child.wait()));
    }
}

fn shell(line: &str) {
    assert!(Command::new("sh").args(["-ec", line]).status().unwrap().success(), "{line}");
}

/// Callers that must each get the right answer, every time.
struct Load {
    callers: JoinSet<()>,
    /// By task.
    calls: Arc<Mutex<BTreeMap<u32, usize>>>,
}

impl Load {
    async fn on(client: &Runtime) -> Self {
        let function = unary(client, |f, x| {
            let (weights, axis) =
                (f.constant::<i64>(Vec::from_iter(0..1000i64).into()), f.scalar(0i32));
            let sums = f.add(x, weights);
            f.op("Max", (sums, axis)).output()
        });
        let (function, calls) =
            (function.device(WORKERS).await.unwrap(), Arc::<Mutex<BTreeMap<_, _>>>::default());
        let caller = |_| {
            let (function, calls) = (function.clone(), calls.clone());
            async move {
                for x in 0..10_000_000 {
                    let outputs = call(&function, x).timeout(FOREVER).await.unwrap();
                    assert_eq!(scalar(&outputs[0]), x + 999);
                    let task = outputs.placement().devices()[0].name().task().unwrap();
                    *calls.lock().unwrap().entry(task).or_default() += 1;
                }
            }
        };
        Self { callers: (0..8).map(caller).collect(), calls }
    }

    /// Waits until each of these tasks has answered a hundred more calls.
    async fn reaches(&mut self, tasks: &[u32]) {
        self.calls.lock().unwrap().clear();
        let has_reached =
            || tasks.iter().all(|task| self.calls.lock().unwrap().get(task) > Some(&100));
        tokio::select! {
            biased;
            Some(ended) = self.callers.join_next() => panic!("a call has failed: {ended:?}"),
            () = until("the calls should spread", has_reached) => {}
        }
    }
}

#[tokio::test]
async fn pure_calls_survive_a_kill_a_freeze_a_restart_and_a_newcomer() {
    let start = || Process::start("127.0.0.1:0");
    let (first, second, third) = tokio::join!(start(), start(), start());
    let client = runtime().await;
    client.connect(&first.address).await.unwrap();
    client.connect(&second.address).patience(Duration::from_secs(2)).await.unwrap();
    let (mut load, mut events) = (Load::on(&client).await, client.devices().events());
    load.reaches(&[0, 1]).await;

    let (address, handle) =
        (first.address.clone(), client.devices().put(CPUS[0], large(1)).await.unwrap());
    drop(first);
    next_change(&mut events, is_crash).await;
    load.reaches(&[1]).await;
    let _first = Process::start(&address).await;
    load.reaches(&[0, 1]).await;
    assert_eq!(handle.fetch().await.unwrap(), large(1));

    let (pinned, mut events) = (doubler(&client, TASKS[1]).await, client.devices().events());
    second.signal("STOP");
    until("it should stop", || is_stopped(&second)).await;
    assert_fails(
        call(&pinned, 1).timeout(Duration::from_millis(50)).await,
        Code::DeadlineExceeded,
        &[],
    );
    let DeviceChange::Crashed(cause) = next_change(&mut events, is_crash).await else {
        unreachable!()
    };
    assert!(cause.message().contains("not responded for 2s"), "{cause}");
    load.reaches(&[0]).await;
    second.signal("CONT");
    load.reaches(&[0, 1]).await;

    client.connect(&third.address).await.unwrap();
    load.reaches(&[0, 1, 2]).await;
    // The worker that was started again has to be introduced to the others.
    let handle = client.devices().put(CPUS[0], large(1)).await.unwrap();
    assert_eq!(pinned.call_positional([handle]).await.unwrap()[0], large(2));
}

/// A signal takes effect a moment after it is sent.
fn is_stopped(process: &Process) -> bool {
    let Ok(threads) = std::fs::read_dir(format!("/proc/{}/task", process.child.id())) else {
        return true;
    };
    threads
        .flatten()
        .flat_map(|thread| std::fs::read_to_string(thread.path().join("stat")))
        .all(|stat| stat.contains(") T "))
}

#[tokio::test]
async fn a_worker_that_is_only_busy_is_not_given_up() {
    let (worker, client, patience) =
        (Process::start("127.0.0.1:0").await, runtime().await, Duration::from_secs(2));
    let device = client.connect(&worker.address).patience(patience).await.unwrap().remove(0);
    let forever = unary(&client, |f, x| endless(f, x, &[CPUS[0]])).device(WORKERS).await.unwrap();
    let calls = Vec::from_iter((0..8).map(|_| begin(call(&forever, -1).timeout(2 * patience))));
    for call in calls {
        assert_fails(call.await, Code::DeadlineExceeded, &[]);
    }
    assert_eq!((apply(&forever, 1).await.unwrap(), device.check().is_ok()), (1, true));
}

#[tokio::test]
async fn the_command_line_serves_connects_and_drains() {
    let worker = || {
        let mut command = Command::new(TENSORCAST);
        command.args(["worker", "--listen", "127.0.0.1:0"]).env("TENSORCAST_TOKEN", "sesame");
        command
    };
    let (mut first, second) = (Process::of(&mut worker()).await, Process::of(&mut worker()).await);
    let folder = tempfile::tempdir().unwrap();
    let run = |token: &str| {
        let mut command = Command::new(TENSORCAST);
        command.arg("run").arg(fixture("models/toolbox")).args(["--signature", "count", "--json"]);
        command.args([
            "--connect",
            &first.address,
            "--connect",
            &second.address,
            "--device",
            TASKS[1],
        ]);
        command.args(["--log-placement", "where.json"]).current_dir(folder.path());
        command.env("TENSORCAST_TOKEN", token).output().unwrap()
    };
    assert!(String::from_utf8(run("wrong").stderr).unwrap().contains("UNAUTHENTICATED"));
    let json = |bytes: &[u8]| serde_json::from_slice::<serde_json::Value>(bytes).unwrap();
    assert_eq!(json(&run("sesame").stdout)["count"], 10);
    let placement = json(&std::fs::read(folder.path().join("where.json")).unwrap());
    assert_eq!(Vec::from_iter(placement.as_object().unwrap().keys()), [CPUS[1]]);

    let (client, credentials) =
        (runtime().await, tensorcast::Credentials::new().token("sesame").unwrap());
    for worker in [&first, &second] {
        client.connect(&worker.address).credentials(credentials.clone()).await.unwrap();
    }
    let (count, mut load) =
        (unary(&client, counter).device(WORKERS).await.unwrap(), Load::on(&client).await);
    apply(&count, 5).await.unwrap();
    load.reaches(&[0, 1]).await;
    first.signal("TERM");
    let exited = tokio::task::spawn_blocking(move || first.child.wait().unwrap());
    assert!(exited.await.unwrap().success());
    load.reaches(&[1]).await;
    assert_eq!(apply(&count, 1).await.unwrap(), 6);
}

#[tokio::test]
#[ignore = "it needs a network namespace of its own, which tests/stock/run makes"]
async fn pure_calls_survive_a_partition() {
    let interfaces = std::fs::read_to_string("/proc/net/dev").unwrap();
    assert!(std::env::var_os("IN_OWN_NETWORK").is_some() && !interfaces.contains("eth"));
    let near = Process::start("127.0.0.1:0").await;
    let mut far = Command::new("unshare");
    let far = Process::of(far.args([
        "--net",
        TENSORCAST,
        "worker",
        "--listen",
        "0.0.0.0:2222",
        "--insecure",
    ]))
    .await;
    let (id, inside) = (far.child.id(), format!("nsenter --net --target {}", far.child.id()));
    shell(&format!(
        "ip link add near type veth peer name far netns {id}
         ip address add 10.0.0.1/24 dev near; ip link set near up
         {inside} ip address add 10.0.0.2/24 dev far; {inside} ip link set far up"
    ));
    let client = runtime().await;
    client.connect(&near.address).await.unwrap();
    client.connect("10.0.0.2:2222").await.unwrap();
    let (mut load, mut events) = (Load::on(&client).await, client.devices().events());
    load.reaches(&[0, 1]).await;

    // Without its address it drops every packet, and neither end is told.
    shell(&format!("{inside} ip address flush dev far"));
    next_change(&mut events, |change| matches!(change, DeviceChange::GivenUp)).await;
    assert!(client.devices().lookup(CPUS[1]).is_err());
    load.reaches(&[0]).await;
    shell(&format!("{inside} ip address add 10.0.0.2/24 dev far"));
    load.reaches(&[0, 1]).await;

    let token = tensorcast::Credentials::new().token("sesame").unwrap();
    assert_fails(
        runtime().await.connect("10.0.0.2:2222").credentials(token).await,
        Code::FailedPrecondition,
        &["unencrypted"],
    );
}
