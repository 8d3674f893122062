//! Our own worker's life: what it frees, whom it keeps apart, and how it goes.

use futures::future::try_join_all;
use tensorcast::Code;
use tensorcast::device::DeviceManager;
use tensorcast::worker::WorkerStatus;

use super::relay::Relay;
use super::*;
use crate::functions::{apply, begin, call, counter, endless};
use crate::support::*;

impl Served {
    /// Contexts, handles, functions and bytes.
    fn holdings(&self) -> [usize; 4] {
        let WorkerStatus { contexts, handles, functions, .. } = self.worker.status();
        [contexts, handles, functions, self.runtime.devices().list()[0].memory().used() as usize]
    }
}

#[tokio::test]
async fn all_that_a_client_drops_is_freed() {
    let served = Served::start().await;
    let client = served.client().await;
    let model = client.load(fixture("models/learner")).device(WORKERS).await.unwrap();
    crate::state::train(&model.signature("train").unwrap(), 2).await;
    let double = doubler(&client, WORKERS).await;
    let kept = double.call_positional([large(1)]).keep_on_device().await.unwrap();
    // These may be cancelled before, during or after their runs.
    for _ in 0..50 {
        drop(begin(call(&double, 1).keep_on_device()));
        apply(&double, 1).await.unwrap();
    }
    assert!(served.holdings()[3] > 1 << 20);
    drop((model, double, kept));
    until("only the context should be left", || served.holdings()[..3] == [1, 0, 0]).await;
    let _handle = client.devices().put(CPUS[0], large(1)).await.unwrap();
    drop(client);
    until("nothing should be left", || served.holdings() == [0; 4]).await;
}

#[cfg(target_os = "linux")]
#[tokio::test]
#[ignore = "run in a process of its own by the next test"]
async fn churn() {
    use crate::devices::leaks::{SPARE_BYTES, assert_no_leak, footprint};
    let served = Served::start().await;
    let client = served.client().await;
    let double = doubler(&client, WORKERS).await;
    let chain = async |calls: usize| {
        let mut handle = client.devices().put(CPUS[0], vec![0i64; 16].into()).await?;
        for _ in 0..calls {
            handle = double.call_positional([handle]).keep_on_device().await?.into_vec().remove(0);
        }
        handle.fetch().await
    };
    let calls = async |count: usize| {
        try_join_all((0..50).map(|_| chain(count / 50))).await.unwrap();
        until("the handles should go", || served.holdings()[1] == 0).await;
    };
    calls(10_000).await;
    let (held, device) = (served.holdings(), client.devices().lookup(CPUS[0]).unwrap());
    // A connection's buffers grow with the largest burst so far. A leak would grow in every round.
    let mut growths = Vec::new();
    while growths.last().is_none_or(|&growth| growth > SPARE_BYTES) {
        assert!(growths.len() < 5, "each 100,000 calls left bytes behind: {growths:?}");
        let before = footprint().1;
        calls(100_000).await;
        assert_eq!((served.holdings(), device.memory().used()), (held, 0));
        growths.push(footprint().1.saturating_sub(before));
    }
    println!("{growths:?}");

    let other = Served::start().await;
    let visits = async |count: usize| {
        for _ in 0..count {
            client.connect(other.address()).await.unwrap();
            apply(&doubler(&client, TASKS[1]).await, 1).await.unwrap();
            client.disconnect(other.address()).await.unwrap();
        }
    };
    assert_no_leak(100, visits).await;
}

#[cfg(target_os = "linux")]
#[test]
fn handles_and_connections_leave_nothing_behind_on_either_side() {
    run_alone("remote::ours::churn", ("RUST_TEST_THREADS", "1"));
}

#[tokio::test]
async fn a_silent_worker_is_given_up_and_its_state_is_never_silently_reset() {
    let (served, client) = (Served::start().await, runtime().await);
    let relay = Relay::to(served.address()).await;
    client.connect(&relay.address).patience(Duration::from_secs(1)).await.unwrap();
    let (library, double) = (client.new_library(), doubler(&client, WORKERS).await);
    let count = crate::functions::define(&library, "count", counter).device(WORKERS).await.unwrap();
    apply(&count, 5).await.unwrap();
    let (handle, mut events) =
        (client.devices().put(CPUS[0], large(1)).await.unwrap(), client.devices().events());

    relay.set_open(false);
    assert_fails(
        call(&double, 1).timeout(Duration::from_millis(10)).await,
        Code::DeadlineExceeded,
        &[],
    );
    assert_fails(apply(&count, 1).await, Code::Unavailable, &["not responded", "may have written"]);
    next_change(&mut events, |change| matches!(change, DeviceChange::GivenUp)).await;
    assert_fails(apply(&double, 1).await, Code::Unavailable, &[WORKERS]);

    relay.set_open(true);
    next_change(&mut events, is_back).await;
    assert_eq!(apply(&double, 1).await.unwrap(), 2);
    assert_fails(handle.fetch().await, Code::DataLoss, &[&relay.address]);
    assert_fails(double.call_positional([handle]).await, Code::DataLoss, &["gone"]);
    assert_fails(apply(&count, 1).await, Code::DataLoss, &["\"count\""]);
    library.variables().reset().await.unwrap();
    assert_eq!(apply(&count, 1).await.unwrap(), 1);
    assert_eq!(served.holdings()[..2], [1, 1]);
}

#[tokio::test]
async fn a_shutdown_fails_no_call_and_moves_the_state() {
    let (leaving, staying) = (Served::start().await, Served::start().await);
    let client = leaving.client().await;
    let count = unary(&client, counter).device(WORKERS).await.unwrap();
    client.connect(staying.address()).await.unwrap();
    let address = leaving.address();
    let (mut shutdown, mut total) = (std::pin::pin!(leaving.worker.shutdown()), 0);
    while futures::FutureExt::now_or_never(&mut shutdown).is_none() {
        total += 1;
        assert_eq!(apply(&count, 1).await.unwrap(), total);
    }
    assert_eq!(apply(&count, 1).await.unwrap(), total + 1);
    assert!(client.devices().lookup(CPUS[0]).is_err());

    let mut events = client.devices().events();
    let _again = Served::with(Worker::builder().listen(address)).await;
    next_change(&mut events, is_back).await;
    assert_eq!(apply(&doubler(&client, TASKS[0]).await, 2).await.unwrap(), 4);
}

#[tokio::test]
async fn a_shutdown_waits_no_longer_than_its_limit() {
    let builder = Worker::builder().listen("127.0.0.1:0").drain_timeout(Duration::from_millis(50));
    let served = Served::with(builder).await;
    let client = served.client().await;
    let forever = unary(&client, |f, x| endless(f, x, &[CPUS[0]])).device(WORKERS).await.unwrap();
    let running = begin(call(&forever, -1));
    until("the call should arrive", || served.worker.status().in_flight == 1).await;
    served.worker.shutdown().await;
    assert_fails(running.await, Code::Unavailable, &[]);
}

#[tokio::test]
async fn a_context_that_falls_silent_expires() {
    let builder = Worker::builder().listen("127.0.0.1:0").idle_timeout(Duration::from_millis(200));
    let (served, client) = (Served::with(builder).await, runtime().await);
    // Its next word comes in an eighth of this.
    client.connect(served.address()).patience(FOREVER).await.unwrap();
    until("the context should expire", || served.holdings() == [0; 4]).await;
    let mut events = client.devices().events();
    assert_fails(client.devices().put(CPUS[0], large(1)).await, Code::Unavailable, &["expire"]);
    next_change(&mut events, is_crash).await;
}

#[tokio::test]
async fn a_function_gets_compiled_although_every_call_is_late_until_then() {
    let served = Served::start().await;
    let client = served.client().await;
    let function = unary(&client, |f, x| {
        let zero = f.scalar(0);
        let is_negative = f.less(x, zero);
        f.cond(is_negative, |f| (0..10_000).fold(x, |sum, _| f.add(sum, x)), |_| x)
    });
    let function = function.device(WORKERS).await.unwrap();
    let first_success =
        async { while call(&function, 1).timeout(Duration::from_millis(20)).await.is_err() {} };
    tokio::time::timeout(FOREVER, first_success).await.unwrap();
}

#[tokio::test]
async fn clients_have_variables_of_their_own() {
    let served = Served::start().await;
    let clients = [served.client().await, served.client().await];
    let counts = try_join_all(
        clients.iter().map(|client| unary(client, counter).device(WORKERS).into_future()),
    )
    .await
    .unwrap();
    assert_eq!([apply(&counts[0], 5).await.unwrap(), apply(&counts[1], 1).await.unwrap()], [5, 1]);
    let [first, _second] = clients;
    first.shutdown().await;
    assert_eq!((apply(&counts[1], 1).await.unwrap(), served.holdings()[0]), (2, 1));
}

#[tokio::test]
async fn mistakes_in_connecting_are_named() {
    let served = Served::start().await;
    let (client, port) = (served.client().await, served.worker.address().port());
    assert_fails(client.connect("nowhere").await, Code::InvalidArgument, &["HOST:PORT"]);
    assert_fails(client.connect(served.address()).await, Code::AlreadyExists, &["task:0"]);
    assert_fails(
        client.connect(format!("localhost:{port}")).await,
        Code::AlreadyExists,
        &["task:0"],
    );
    assert_fails(client.disconnect("localhost:1").await, Code::NotFound, &[&served.address()]);
    assert_eq!(apply(&doubler(&client, WORKERS).await, 1).await.unwrap(), 2);

    let other = Served::start().await;
    assert_fails(
        client.connect(other.address()).task("worker", 0).await,
        Code::AlreadyExists,
        &["taken"],
    );
    let named = client.connect(other.address()).task("ps", 3).await.unwrap();
    assert_eq!(named[0].name().to_string(), "/job:ps/replica:0/task:3/device:CPU:0");
    let address = other.address();
    drop(other);
    client.disconnect(&address).await.unwrap();
    assert_fails(client.connect(&address).await, Code::Unavailable, &[&address, "refused"]);
}
