//! Our own worker's life: what it frees, whom it keeps apart, and how it goes.

use futures::future::try_join_all;
use tensorcast::Code;
use tensorcast::worker::WorkerStatus;

use super::relay::{Newcomers, Relay};
use super::*;
use crate::functions::{apply, begin, call, counter, endless};
use crate::support::*;

impl Served {
    /// Contexts, handles, functions and bytes.
    fn holdings(&self) -> [usize; 4] {
        let WorkerStatus { contexts, handles, functions, .. } = self.worker.status();
        [contexts, handles, functions, self.bytes_held() as usize]
    }
}

#[tokio::test]
async fn arithmetic_is_not_rewritten_a_second_time() {
    let served = Served::start().await;
    let wrong = crate::numerics::wrong_rewrites(&served.client().await, WORKERS, "").await;
    assert_eq!(wrong, [""; 0]);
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

    let fill = unary(&client, |f, x| {
        let shape = f.constant::<i32>(vec![5 << 20].into());
        f.op("Fill", (shape, x)).output()
    });
    let (fill, before) = (fill.device(WORKERS).await.unwrap(), footprint().1);
    assert_eq!(call(&fill, 1).await.unwrap()[0].shape(), [5 << 20]);
    drop(fill);
    until("a large reply's buffers should go", || footprint().1 < before + (20 << 20)).await;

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
async fn a_silent_worker_is_given_up_and_its_state_is_there_when_it_is_back() {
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
    let writing = begin(call(&count, 10));
    next_change(&mut events, |change| matches!(change, DeviceChange::GivenUp)).await;
    assert_fails(apply(&double, 1).await, Code::Unavailable, &[WORKERS]);

    relay.set_open(true);
    next_change(&mut events, is_back).await;
    assert_eq!(apply(&double, 1).await.unwrap(), 2);
    assert_eq!(scalar(&writing.await.unwrap()[0]), 15);
    assert_eq!(double.call_positional([&handle]).await.unwrap()[0], large(2));
    assert_eq!(handle.fetch().await.unwrap(), large(1));
    drop(handle);
    assert_eq!(apply(&count, 1).await.unwrap(), 16);
    library.variables().reset().await.unwrap();
    assert_eq!(apply(&count, 1).await.unwrap(), 1);
    until("the replay's variable should go", || served.holdings()[..2] == [1, 1]).await;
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
async fn a_shutdown_waits_for_a_client_that_is_slow_to_move() {
    let builder = Worker::builder().listen("127.0.0.1:0").drain_timeout(2 * FOREVER);
    let (leaving, staying) = (Served::with(builder).await, Served::start().await);
    let slow = runtime().await;
    // However patient it is, it must hear of the shutdown.
    slow.connect(leaving.address()).patience(Duration::MAX).await.unwrap();
    let count = unary(&slow, |f, x| {
        let turned = f.on("/job:localhost", |f| endless(f, x, &["/job:localhost"]));
        counter(f, turned)
    });
    let count = count.device(WORKERS).await.unwrap();
    assert_eq!(apply(&count, 5).await.unwrap(), 5);
    slow.connect(staying.address()).await.unwrap();

    // This call keeps the client from moving, and gives the worker nothing to do.
    let (running, mut shutdown) =
        (begin(call(&count, -1)), std::pin::pin!(leaving.worker.shutdown()));
    assert!(tokio::time::timeout(Duration::from_secs(3), &mut shutdown).await.is_err());
    drop(running);
    tokio::time::timeout(FOREVER, shutdown).await.unwrap();
    assert_eq!(apply(&count, 1).await.unwrap(), 6);
}

#[tokio::test]
async fn the_client_holds_state_that_has_nowhere_to_go_until_a_worker_is_back() {
    use crate::state::{seen, train};
    let (served, wanted) = (Served::start().await, arrays(fixture("models/learner.npz")));
    let (client, address) = (served.client().await, served.address());
    let load = || client.load(fixture("models/learner"));
    let model = load().device(WORKERS).await.unwrap();
    let step = model.signature("train").unwrap();
    let first = train(&step, 12).await;
    served.worker.shutdown().await;
    assert_eq!(model.variables().device("weights").await.unwrap(), None);
    assert_fails(step.call(step.made_up_inputs(1).unwrap()).await, Code::Unavailable, &[WORKERS]);

    let folder = tempfile::tempdir().unwrap();
    model.variables().save(folder.path().join("held")).await.unwrap();
    let copy = load().checkpoint(folder.path().join("held")).await.unwrap();
    let mut events = client.devices().events();
    let _again = Served::with(Worker::builder().listen(address)).await;
    next_change(&mut events, is_back).await;
    for model in [model, copy] {
        assert_eq!(seen(&model).await, [7, 12]);
        let second = train(&model.signature("train").unwrap(), 8).await;
        let losses = [&first, &second].map(|losses| losses.as_slice::<f32>().unwrap()).concat();
        compare(&losses.into(), &wanted["losses"], 1e-5).unwrap();
    }
}

#[tokio::test]
async fn a_variable_that_fills_its_worker_is_taken_off_it() {
    let served = Runtime::builder().threads(2).memory_limit(7 << 19).start().await.unwrap();
    let worker = Worker::builder().listen("127.0.0.1:0").start(&served).await.unwrap();
    let client = runtime().await;
    client.connect(worker.address()).await.unwrap();
    let library = client.new_library();
    let add = crate::functions::define(&library, "add", |f, x| {
        let total = f.variable("total", large(0));
        f.assign_add(total, x);
        x
    });
    add.device(WORKERS).await.unwrap().call_positional([large(3)]).await.unwrap();
    let mut rest = Vec::new();
    while let Ok(handle) = client.devices().put(CPUS[0], large(1)).await {
        rest.push(handle);
        assert!(rest.len() < 3);
    }
    worker.shutdown().await;
    assert_eq!(library.variables().get("total").await.unwrap(), large(3));
}

#[tokio::test]
async fn the_client_holds_a_handle_that_no_device_has_room_for() {
    let served = Served::start().await;
    let client = Runtime::builder().threads(2).memory_limit(1000).start().await.unwrap();
    client.connect(served.address()).await.unwrap();
    let handle = client.devices().put(CPUS[0], large(1)).await.unwrap();
    served.worker.shutdown().await;
    assert_eq!(handle.fetch().await.unwrap(), large(1));
    let other = Served::start().await;
    client.connect(other.address()).task("ps", 0).await.unwrap();
    let double = doubler(&client, "/job:ps").await;
    assert_eq!(double.call_positional([handle]).await.unwrap()[0], large(2));
}

#[tokio::test]
async fn a_call_that_outlasts_a_shutdown_does_not_take_the_state_with_it() {
    let builder = Worker::builder().listen("127.0.0.1:0").drain_timeout(Duration::from_secs(12));
    let served = Served::with(builder).await;
    let client = served.client().await;
    let library = client.new_library();
    let count = crate::functions::define(&library, "count", counter).device(WORKERS).await.unwrap();
    let forever = unary(&client, |f, x| endless(f, x, &[CPUS[0]])).device(WORKERS).await.unwrap();
    apply(&count, 5).await.unwrap();
    let running = begin(call(&forever, -1));
    until("the call should arrive", || served.worker.status().in_flight == 1).await;
    served.worker.shutdown().await;
    assert_fails(running.await, Code::Unavailable, &[WORKERS]);
    assert_eq!(scalar(&library.variables().get("count").await.unwrap()), 5);
}

#[tokio::test]
async fn a_peer_that_never_answers_is_given_up_and_not_asked_again() {
    let (source, other, client) = (Served::start().await, Served::start().await, runtime().await);
    let relay = Relay::to(source.address()).await;
    for address in [&relay.address, &other.address()] {
        client.connect(address).await.unwrap();
    }
    relay.set_newcomers(Newcomers::Ignored);
    let (handle, double) =
        (client.devices().put(CPUS[0], large(1)).await.unwrap(), doubler(&client, TASKS[1]).await);
    for _ in 0..2 {
        assert_eq!(double.call_positional([&handle]).timeout(FOREVER).await.unwrap()[0], large(2));
    }
    assert_eq!(relay.ignored(), 1);
}

#[tokio::test]
async fn a_release_that_is_lost_with_its_connection_is_sent_again() {
    let (served, client) = (Served::start().await, runtime().await);
    let relay = Relay::to(served.address()).await;
    client.connect(&relay.address).patience(FOREVER).await.unwrap();
    let (handle, double) =
        (client.devices().put(CPUS[0], large(1)).await.unwrap(), doubler(&client, WORKERS).await);
    relay.set_open(false);
    drop(handle);
    let late = call(&double, 1).timeout(Duration::from_millis(50));
    assert_fails(late.await, Code::DeadlineExceeded, &[]);
    relay.cut();
    relay.set_open(true);
    until("the handle should go", || served.holdings()[1] == 0).await;
}

#[tokio::test]
async fn more_calls_than_a_connection_takes_hold_up_no_health_check_or_cancellation() {
    let served =
        Served::with(Worker::builder().listen("127.0.0.1:0").drain_timeout(2 * FOREVER)).await;
    let client = Runtime::builder().threads(2).max_in_flight(10_000).start().await.unwrap();
    client.connect(served.address()).patience(FOREVER).await.unwrap();
    let forever = unary(&client, |f, x| endless(f, x, &[CPUS[0]])).device(WORKERS).await.unwrap();
    apply(&forever, 1).await.unwrap();
    let calls = Vec::from_iter((0..9000).map(|_| begin(call(&forever, -1))));
    until("the calls should arrive", || served.worker.status().in_flight > 6000).await;
    // Only a health check can tell the client of this.
    let (mut events, mut shutdown) =
        (client.devices().events(), std::pin::pin!(served.worker.shutdown()));
    tokio::select! {
        change = next_change(&mut events, |_| true) => assert!(matches!(change, DeviceChange::Draining)),
        () = &mut shutdown => panic!("it should wait for the calls"),
    }
    drop(calls);
    tokio::time::timeout(FOREVER, shutdown).await.expect("the calls should stop");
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
    let builder = Worker::builder().listen("127.0.0.1:0").idle_timeout(Duration::from_secs(4));
    let (served, client) = (Served::with(builder).await, runtime().await);
    let relay = Relay::to(served.address()).await;
    let mut events = client.devices().events();
    client.connect(&relay.address).patience(FOREVER).await.unwrap();
    relay.set_open(false);
    until("the context should expire", || served.holdings() == [0; 4]).await;
    relay.set_open(true);
    let DeviceChange::Crashed(cause) = next_change(&mut events, is_crash).await else {
        unreachable!()
    };
    assert!(cause.message().contains("expire"), "{cause}");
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
    let beyond = client.connect(other.address()).task("ps", u32::MAX);
    assert_fails(beyond.await, Code::InvalidArgument, &["4294967295"]);
    let named = client.connect(other.address()).task("ps", 3).await.unwrap();
    assert_eq!(named[0].name().to_string(), "/job:ps/replica:0/task:3/device:CPU:0");
    let address = other.address();
    drop(other);
    client.disconnect(&address).await.unwrap();
    assert_fails(client.connect(&address).await, Code::Unavailable, &[&address, "refused"]);
}
