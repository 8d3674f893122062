//! Continuous calls while the devices change.

use std::sync::atomic::AtomicBool;

use tensorcast::device::DeviceState;
use tokio::sync::Semaphore;
use tokio::task::JoinSet;

use super::*;
use crate::devices::fake::Fake;
use crate::support::*;

const TASKS: usize = 32;
const CHANGES: usize = 1000;

/// Tasks that call one after another until they are stopped.
struct Callers {
    tasks: JoinSet<()>,
    /// Gets a permit for each call.
    made: Arc<Semaphore>,
    stop: Arc<AtomicBool>,
}

impl Callers {
    fn start<F: Future<Output = ()> + Send>(
        call: impl Fn(i64) -> F + Clone + Send + 'static,
    ) -> Self {
        let (made, stop) = (Arc::new(Semaphore::new(0)), Arc::new(AtomicBool::new(false)));
        let task = |task: usize| {
            let (made, stop, call) = (made.clone(), stop.clone(), call.clone());
            async move {
                for x in (task as i64..).step_by(TASKS + 1).take_while(|_| !stop.load(SeqCst)) {
                    call(x).await;
                    made.add_permits(1);
                }
            }
        };
        Self { tasks: (0..TASKS).map(task).collect(), made, stop }
    }

    /// Waits until calls have gone on for a while, so that every change falls among them.
    async fn progress(&mut self) {
        self.made.forget_permits(usize::MAX);
        tokio::select! {
            calls = self.made.acquire_many(TASKS as u32) => calls.unwrap().forget(),
            ended = self.tasks.join_next() => panic!("a caller has ended: {ended:?}"),
        }
    }

    async fn finish(self) {
        self.stop.store(true, SeqCst);
        self.tasks.join_all().await;
    }
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn no_pure_call_fails_or_goes_wrong_through_a_thousand_changes() {
    // Crashes come so fast here that the default of three retries could all meet one.
    let patient = eager().restart_budget(1, Default::default()).retries(50);
    let npu = Fake::new("NPU").with_priority(100);
    let runtime = cpus(2).factory(npu).supervision(patient).max_in_flight(8).start().await.unwrap();
    let sum_below = |route: [&'static str; 2]| {
        unary(&runtime, move |f, x| {
            let [zero, one, ten] = [0, 1, 10].map(|value| f.scalar(value));
            let turns = f.op("FloorMod", (x, ten)).output();
            let turn = |f: &mut FunctionBuilder, (i, sum)| {
                (f.on(route[0], |f| f.add(i, one)), f.on(route[1], |f| f.add(sum, i)))
            };
            f.while_loop((zero, x), |f, (i, _)| f.less(i, turns), turn).1
        })
    };
    let mut functions = Vec::new();
    for route in [["", ""], ["CPU:1", "NPU:1"], ["", "CPU:2"]] {
        functions.push(sum_below(route).await.unwrap());
    }
    let mut callers = Callers::start(move |x| {
        let call = call(&functions[x as usize % 3], x);
        async move { assert_eq!(scalar(&call.await.unwrap()[0]), x + (0..x % 10).sum::<i64>()) }
    });
    let (devices, mut rng, mut made) = (runtime.devices(), fastrand::Rng::with_seed(3), [0; 3]);
    while made.iter().sum::<usize>() < CHANGES {
        let name = rng.choice(["CPU:0", "CPU:1", "CPU:2", "NPU:0", "NPU:1", "NPU:2"]).unwrap();
        match devices.lookup(name) {
            Err(_) => made[0] += devices.add(name).await.map(|_| 1).unwrap(),
            Ok(device) if device.status().state != DeviceState::Serving => {}
            Ok(_) if name != "CPU:0" && rng.bool() => {
                made[1] += devices.remove(name).await.map(|()| 1).unwrap()
            }
            Ok(device) => made[2] += devices.crash(&device, "chaos").map(|()| 1).unwrap(),
        }
        callers.progress().await;
    }
    callers.finish().await;
    assert!(made.iter().all(|&count| count > 200), "{made:?}");
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn a_counter_that_is_drained_from_device_to_device_loses_nothing() {
    let runtime = cpus(1).factory(Fake::new("NPU")).max_in_flight(8).start().await.unwrap();
    let (devices, library) = (runtime.devices(), runtime.new_library());
    let function = define(&library, "count", counter).await.unwrap();
    let (successes, variables) = (Arc::new(AtomicUsize::new(0)), library.variables());
    let (increment, counted) = (function.clone(), successes.clone());
    let mut callers = Callers::start(move |_| {
        let (call, counted) = (call(&increment, 1), counted.clone());
        async move { _ = counted.fetch_add(call.await.map(|_| 1).unwrap(), SeqCst) }
    });
    for move_number in 1..=CHANGES / 2 {
        let home = variables.device("count").await.unwrap().unwrap();
        let next = devices.add(&format!("NPU:{move_number}")).await.unwrap();
        callers.progress().await;
        devices.remove(&home).await.unwrap();
        assert_eq!(variables.device("count").await.unwrap(), Some(next));
    }
    callers.finish().await;
    assert_eq!(apply(&function, 0).await.unwrap(), successes.load(SeqCst) as i64);
    devices.crash(&variables.device("count").await.unwrap().unwrap(), "chaos").unwrap();
    assert_eq!(apply(&function, 0).await.unwrap(), successes.load(SeqCst) as i64);
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn a_counter_whose_device_keeps_crashing_counts_every_call_once() {
    for target in ["/device:CPU", "/device:NPU"] {
        let builder = cpus(2).factory(Fake::new("NPU").boards(2)).max_in_flight(8);
        let supervision = eager().restart_budget(1, Default::default()).retries(1000);
        let runtime = builder.supervision(supervision).start().await.unwrap();
        let (library, tickets) = (runtime.new_library(), Arc::new(AtomicUsize::new(0)));
        let function = define(&library, "count", counter).device(target).await.unwrap();
        let (increment, counted) = (function.clone(), tickets.clone());
        let mut callers = Callers::start(move |_| {
            let (call, counted) = (call(&increment, 1), counted.clone());
            async move { _ = counted.fetch_add(call.await.map(|_| 1).unwrap(), SeqCst) }
        });
        for _ in 0..CHANGES / 10 {
            function.ready().await.unwrap();
            let home = library.variables().device("count").await.unwrap().unwrap();
            callers.progress().await;
            runtime.devices().crash(&home, "chaos").unwrap();
        }
        callers.finish().await;
        assert_eq!(apply(&function, 0).await.unwrap(), tickets.load(SeqCst) as i64);
    }
}
