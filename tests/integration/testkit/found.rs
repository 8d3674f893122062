//! Bugs that the simulator has found, each as the smallest story that shows it.

use tensorcast::testkit::{Kind, Point, Simulation};
use tensorcast::{Runtime, Supervision};

use super::MS;
use crate::functions::*;

#[test]
fn a_crash_while_a_call_waits_for_its_function_costs_it_no_retry() {
    let builder = Runtime::builder().supervision(Supervision::new().retries(0));
    let cluster = Simulation::new().runtime(builder).device("NPU:0").device("NPU:1");
    cluster.compile_time(10 * MS).run_seeds(0..30, async |sim, runtime| {
        let function = unary(&runtime, |f, x| negate(f, "n", x)).await.unwrap();
        sim.unplug("NPU:0");
        let waiting = sim.spawn(call(&function, 1));
        sim.sleep(MS / 2 * sim.seed() as u32).await;
        let had_started = sim.flow().count(Kind::PartitionStarted) > 0;
        sim.crash("NPU:1");
        assert!(waiting.await.is_ok() || had_started);
    });
}

#[test]
fn a_call_that_a_crash_reroutes_leaves_the_queue_that_it_was_in() {
    let builder = Runtime::builder().cpus(3).max_in_flight(1).max_queued(2);
    Simulation::new().runtime(builder).run(async |sim, runtime| {
        let on = |route: &'static [&str]| {
            unary(&runtime, |f, x| route.iter().fold(x, |x, device| f.on(device, |f| f.add(x, x))))
        };
        let (near, both) = (on(&["CPU:2"]).await.unwrap(), on(&["CPU:1", "CPU:2"]).await.unwrap());
        let hold = sim.hold(Point::Finish, "CPU:2");
        // The second has its place on CPU:1, and queues for CPU:2.
        let (first, second) = (begin(call(&near, 1)), begin(call(&both, 1)));
        sim.crash("CPU:1");
        sim.sleep(MS).await;
        let third = begin(call(&near, 1));
        hold.release();
        tokio::try_join!(first, second, third).unwrap();
    });
}

#[test]
fn a_call_that_gave_up_on_a_restart_makes_room_before_it_is_answered() {
    let builder = Runtime::builder().max_in_flight(1).max_queued(0);
    Simulation::new().runtime(builder).run_seeds(0..20, async |sim, runtime| {
        let function = unary(&runtime, |f, x| negate(f, "n", x)).await.unwrap();
        sim.crash("CPU:0");
        call(&function, 1).timeout(MS).await.unwrap_err();
        assert_eq!(apply(&function, 1).await.unwrap(), -1);
    });
}
