//! All that one seed decides before its simulation starts.

use std::time::Duration;

use fastrand::Rng;
use tensorcast::testkit::Point;

use super::functions::{LIVE_TALLY, Shape, Spec, TALLY_LEN, Write};

pub const HOST: &str = "/job:localhost/replica:0/task:0/device:CPU:0";
/// The devices that can come and go.
const OTHERS: [&str; 6] = [
    "/job:localhost/replica:0/task:0/device:CPU:1",
    "/job:localhost/replica:0/task:0/device:CPU:2",
    "/job:localhost/replica:0/task:0/device:NPU:0",
    "/job:localhost/replica:0/task:0/device:NPU:1",
    "/job:worker/replica:0/task:0/device:CPU:0",
    "/job:worker/replica:0/task:0/device:NPU:0",
];
/// The default of `Supervision::retries`.
const RETRIES: u32 = 3;
/// Calls and faults begin within this time.
const SPAN: Duration = Duration::from_millis(100);

#[derive(Debug)]
pub struct Scenario {
    pub seed: u64,
    /// With their speeds. The host is there too.
    pub devices: Vec<(&'static str, f64)>,
    /// NPUs have only a few kernels.
    pub npus_are_limited: bool,
    /// Within a task and between tasks.
    pub latencies: [Duration; 2],
    pub compile_time: Duration,
    pub max_in_flight: usize,
    pub max_queued: usize,
    /// The runtime's default applies if this is `None`.
    pub retries: Option<u32>,
    pub recovers: bool,
    pub journal_limit: u64,
    pub restarts: u32,
    pub backoff: Duration,
    pub health_timeout: Duration,
    pub drain_timeout: Duration,
    pub functions: Vec<Spec>,
    pub calls: Vec<Call>,
    pub faults: Vec<(Duration, Fault)>,
}

#[derive(Clone, Debug)]
pub struct Call {
    pub at: Duration,
    pub function: usize,
    pub x: i64,
    pub timeout: Option<Duration>,
    pub ending: Ending,
    pub waits: bool,
    /// Its input is a handle on this device, and its result stays on its own for a while.
    pub via_handles: Option<&'static str>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Ending {
    Callback,
    Awaited,
    CancelledAfter(Duration),
    DroppedAfter(Duration),
}

/// Those with a duration are undone after it.
#[derive(Clone, Debug)]
pub enum Fault {
    Join(&'static str),
    Drain(&'static str),
    Crash(&'static str),
    /// Crashes whichever device has this tally then, and perhaps again a moment later.
    CrashHome(usize, Option<Duration>),
    Unplug(&'static str, Duration),
    Freeze(&'static str, Duration),
    SlowDown(&'static str, Duration),
    FillMemory(&'static str, Duration),
    FailOp(&'static str, Duration),
    FailRun {
        device: &'static str,
        nth: usize,
        is_fatal: bool,
    },
    Cut(&'static str, &'static str, Duration),
    Hold(Point, &'static str, Duration),
    ResetVariables,
    /// Saves a checkpoint, and restores it after a while.
    SaveAndRestore(Duration),
    /// Swaps in a new version of the live model, which takes the tally over.
    Swap,
}

/// Spread evenly over the orders of magnitude from a thousandth of `longest`.
fn up_to(rng: &mut Rng, longest: Duration) -> Duration {
    longest / 1000 * rng.u32(1..=10) * 10u32.pow(rng.u32(0..3))
}

/// Often the very moment of something else, where races are.
fn moment(rng: &mut Rng) -> Duration {
    if rng.bool() { SPAN / 4 * rng.u32(..4) } else { SPAN / 100_000 * rng.u32(..100_000) }
}

impl Scenario {
    pub fn draw(seed: u64) -> Self {
        let rng = &mut Rng::with_seed(seed);
        let mut devices = Vec::new();
        for name in OTHERS {
            let speed = 0.002 * f64::from(rng.u8(1..50));
            devices.extend(rng.bool().then_some((name, speed)));
        }
        let present: Vec<_> = devices.iter().map(|(name, _)| *name).chain([HOST]).collect();
        let npus_are_limited = rng.bool();
        // A request must be one that can be met at the start.
        let has_full_device = |name: &&str| !npus_are_limited || name.contains("CPU");
        let able: Vec<_> = present.iter().copied().filter(has_full_device).collect();
        let recovers = rng.u8(..8) > 0;
        let functions: Vec<_> =
            (0..rng.usize(1..5)).map(|_| Spec::draw(rng, &able, recovers)).collect();
        let mut calls: Vec<_> =
            (0..rng.usize(1..=TALLY_LEN)).map(|_| Call::draw(rng, &functions, &present)).collect();
        if rng.u8(..12) == 0 {
            // A rush on one function, whose calls share a timeout, is what has calls shed.
            let (timeout, gap) = (up_to(rng, SPAN), up_to(rng, SPAN / 100));
            for (call, turn) in calls.iter_mut().zip(0..) {
                (call.function, call.timeout, call.at) = (0, Some(timeout), gap * turn);
            }
        }
        calls.sort_by_key(|call| call.at);
        // Each seed leaves out some kinds of fault, so that the others show on their own too.
        let kinds: Vec<_> = (0..13).filter(|_| rng.u8(..3) > 0).chain([0, 1]).collect();
        let mut faults: Vec<_> = (0..rng.usize(..14))
            .map(|_| (moment(rng), Fault::draw(rng, &kinds, &present)))
            .collect();
        for tally in functions.iter().filter_map(Spec::tally) {
            let again = rng.bool().then(|| up_to(rng, SPAN / 10));
            faults.extend(rng.bool().then(|| (moment(rng), Fault::CrashHome(tally, again))));
        }
        if functions.iter().any(|spec| spec.tally() == Some(LIVE_TALLY)) {
            faults.extend((0..rng.usize(1..4)).map(|_| (moment(rng), Fault::Swap)));
        }
        Self {
            seed,
            devices,
            npus_are_limited,
            latencies: [100, 5000]
                .map(|micros| up_to(rng, Duration::from_micros(micros)) * rng.u32(..2)),
            compile_time: up_to(rng, Duration::from_millis(20)) * rng.u32(..2),
            max_in_flight: rng.usize(1..6),
            max_queued: rng.choice([0, 3, 100, 100]).unwrap(),
            retries: None,
            recovers,
            journal_limit: rng.choice([1, 4 << 10, 12 << 10, 1 << 30]).unwrap(),
            restarts: rng.choice([0, 2, 20, 20]).unwrap(),
            backoff: up_to(rng, SPAN) * rng.u32(..2),
            health_timeout: Duration::from_millis(rng.u64(20..400)),
            drain_timeout: up_to(rng, Duration::from_secs(2)),
            functions,
            calls,
            faults,
        }
    }

    pub fn retries(&self) -> usize {
        self.retries.unwrap_or(RETRIES) as usize
    }

    pub fn has_fault(&self, is_it: fn(&Fault) -> bool) -> bool {
        self.faults.iter().any(|(_, fault)| is_it(fault))
    }

    pub fn users(&self, tally: usize) -> impl Iterator<Item = &Spec> + Clone {
        self.functions.iter().filter(move |spec| spec.tally() == Some(tally))
    }

    /// Whether no crash may take the tally, and its writers take turns.
    pub fn protects(&self, tally: usize) -> bool {
        self.recovers && self.users(tally).all(|spec| spec.write() != Some(Write::Unreplayable))
    }
}

impl Call {
    fn draw(rng: &mut Rng, functions: &[Spec], present: &[&'static str]) -> Self {
        let (function, soon) =
            (rng.usize(..functions.len()), up_to(rng, Duration::from_millis(20)));
        let ending = [
            Ending::CancelledAfter(soon),
            Ending::DroppedAfter(soon),
            Ending::Awaited,
            Ending::Awaited,
        ];
        let ending = ending.get(rng.usize(..8)).copied().unwrap_or(Ending::Callback);
        let is_endless = functions[function].shape == Shape::Endless;
        let timeout = match ending {
            Ending::Callback | Ending::Awaited if is_endless => Some(soon),
            _ => (rng.u8(..4) == 0).then(|| up_to(rng, SPAN)),
        };
        let uses_handles = ending == Ending::Awaited && rng.bool();
        let via_handles = rng.choice(present).copied().filter(|_| uses_handles);
        Self {
            at: moment(rng),
            function,
            x: rng.i64(0..1000),
            timeout,
            ending,
            waits: rng.u8(..10) > 0,
            via_handles,
        }
    }
}

impl Fault {
    fn draw(rng: &mut Rng, kinds: &[u8], present: &[&'static str]) -> Self {
        let devices = if rng.u8(..4) == 0 { &OTHERS[..] } else { present };
        let [device, other] = [(); 2].map(|()| *rng.choice(devices).unwrap());
        let longest = if rng.u8(..6) == 0 { Duration::from_secs(20) } else { SPAN * 5 };
        let time = up_to(rng, longest);
        match rng.choice(kinds).unwrap() {
            0 => Self::Join(rng.choice(OTHERS).unwrap()),
            1 => Self::Drain(device),
            2 => Self::Crash(device),
            3 => Self::Unplug(device, time),
            4 => Self::Freeze(device, time),
            5 => Self::SlowDown(device, time),
            6 => Self::FillMemory(device, time),
            7 => Self::FailOp(device, time),
            8 => Self::FailRun { device, nth: rng.usize(1..4), is_fatal: rng.bool() },
            9 => Self::Cut(device, other, time),
            10 => Self::Hold(
                rng.choice([Point::Start, Point::Transfer, Point::Finish]).unwrap(),
                device,
                time,
            ),
            11 => Self::SaveAndRestore(up_to(rng, SPAN)),
            _ => Self::ResetVariables,
        }
    }
}
