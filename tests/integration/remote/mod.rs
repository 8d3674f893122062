//! Devices on workers. `any`, `processes` and `recovery` run against stock workers too, from `tests/stock/run`.

mod any;
mod guards;
mod mock;
mod ours;
#[cfg(all(unix, feature = "cli"))]
mod processes;
#[cfg(all(unix, feature = "cli"))]
mod recovery;
mod relay;

use std::time::Duration;

use futures::StreamExt;
use tensorcast::worker::{Worker, WorkerBuilder};
use tensorcast::{DeviceChange, DeviceEvents, Function, Runtime, Tensor};

use crate::functions::unary;
use crate::support::runtime;

const WORKERS: &str = "/job:worker";
const TASKS: [&str; 2] = ["/job:worker/task:0", "/job:worker/task:1"];
const CPUS: [&str; 2] =
    ["/job:worker/replica:0/task:0/device:CPU:0", "/job:worker/replica:0/task:1/device:CPU:0"];
/// It only keeps a test that has gone wrong from hanging.
const FOREVER: Duration = Duration::from_secs(60);

/// One of our workers, in this process.
struct Served {
    worker: Worker,
    runtime: Runtime,
}

impl Served {
    async fn start() -> Self {
        Self::with(Worker::builder().listen("127.0.0.1:0")).await
    }

    async fn with(builder: WorkerBuilder) -> Self {
        let runtime = runtime().await;
        Self { worker: builder.start(&runtime).await.unwrap(), runtime }
    }

    fn address(&self) -> String {
        self.worker.address().to_string()
    }

    fn bytes_held(&self) -> u64 {
        self.runtime.devices().list()[0].memory().used()
    }

    /// A new runtime that is connected to it.
    async fn client(&self) -> Runtime {
        let client = runtime().await;
        client.connect(self.address()).await.unwrap();
        client
    }
}

async fn doubler(runtime: &Runtime, devices: &str) -> Function {
    unary(runtime, |f, x| f.add(x, x)).device(devices).await.unwrap()
}

fn large(value: i64) -> Tensor {
    vec![value; 1 << 17].into()
}

async fn next_change(
    events: &mut DeviceEvents,
    is_wanted: impl Fn(&DeviceChange) -> bool,
) -> DeviceChange {
    let mut wanted = events.filter(|event| std::future::ready(is_wanted(&event.change)));
    tokio::time::timeout(FOREVER, wanted.next()).await.unwrap().unwrap().change
}

fn is_crash(change: &DeviceChange) -> bool {
    matches!(change, DeviceChange::Crashed(_))
}

fn is_back(change: &DeviceChange) -> bool {
    matches!(change, DeviceChange::Restarted | DeviceChange::Joined)
}
