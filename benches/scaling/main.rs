//! Throughput and p99 against callers and cores, for functions of about 3 µs, 100 µs and 10 ms.
//!
//! `cargo bench --bench scaling` prints a table and writes `target/scaling.svg`. A word after `--`
//! selects functions by name. On Linux each line is measured on only as many cores as it has threads,
//! and the callers share those cores.

mod plot;

use std::thread;
use std::time::Duration;

use tensorcast::bench::Benchmark;
use tensorcast::builder::{FunctionBuilder, Value};
use tensorcast::{Function, Result, Runtime, Tensor};

const CALLERS: [usize; 9] = [1, 2, 4, 8, 16, 32, 64, 128, 256];
/// Each point is the median of this many rounds, which take turns with the other points.
const ROUNDS: usize = 3;
const ROUND: Duration = Duration::from_millis(300);

/// A function is `layers` dense layers of `width` units, on `rows` rows.
struct Size {
    name: &'static str,
    layers: usize,
    rows: usize,
    width: usize,
}

const SIZES: [Size; 3] = [
    Size { name: "3 µs", layers: 1, rows: 1, width: 4 },
    Size { name: "100 µs", layers: 8, rows: 12, width: 224 },
    Size { name: "10 ms", layers: 8, rows: 240, width: 512 },
];

#[derive(Clone, Copy)]
struct Point {
    calls_per_second: f64,
    p99: Duration,
}

/// A point for each of [`CALLERS`].
struct Curve {
    function: &'static str,
    threads: usize,
    points: Vec<Point>,
}

impl Size {
    /// Every layer takes the mean of its row, so a row of ones stays one.
    async fn compile(&self, runtime: &Runtime) -> Result<Function> {
        let (mut f, library) = (FunctionBuilder::new("f"), runtime.new_library());
        let mut x: Value<f32> = f.input("x");
        for _ in 0..self.layers {
            let weights = vec![1.0 / self.width as f32; self.width * self.width];
            let weights: Value<f32> = f.constant(Tensor::from_vec([self.width; 2], weights)?);
            let product: Value<f32> = f.op("MatMul", (x, weights)).output();
            x = f.op("Relu", product).output();
        }
        f.output("y", x);
        library.add(f.finish()?)?;
        library.instantiate("f").await
    }

    /// One round for each number of callers.
    async fn measure(&self, threads: usize) -> Result<Vec<Point>> {
        let runtime = Runtime::builder().threads(threads).start().await?;
        let function = self.compile(&runtime).await?;
        let ones = Tensor::from_vec([self.rows, self.width], vec![1f32; self.rows * self.width])?;
        let outputs = function.call_positional([ones.clone()]).await?;
        assert!(outputs["y"].as_slice::<f32>()?.iter().all(|y| (y - 1.0).abs() < 1e-3));
        let mut points = Vec::new();
        for callers in CALLERS {
            let (function, ones) = (function.clone(), ones.clone());
            let call = move || function.call_positional([ones.clone()]);
            let benchmark = Benchmark::lasting(ROUND);
            // A warm-up lasts until every caller has had an answer.
            let benchmark = if callers > 1 { benchmark.warm_up(Duration::ZERO) } else { benchmark };
            let report = benchmark.closed_loop(callers, call).await?;
            assert_eq!(report.errors(), 0, "{report}");
            let (calls_per_second, p99) = (report.calls_per_second(), report.latency(0.99));
            points.push(Point { calls_per_second, p99 });
        }
        Ok(points)
    }
}

/// Keeps this thread, and those that it starts, on the first few of its cores.
#[cfg(target_os = "linux")]
fn keep_to_cores(count: usize) {
    use rustix::thread::{CpuSet, sched_getaffinity, sched_setaffinity};

    let (allowed, mut chosen) = (sched_getaffinity(None).unwrap(), CpuSet::new());
    let cores = (0..CpuSet::MAX_CPU).filter(|&core| allowed.is_set(core));
    cores.take(count).for_each(|core| chosen.set(core));
    sched_setaffinity(None, &chosen).unwrap();
}

#[cfg(not(target_os = "linux"))]
fn keep_to_cores(_: usize) {}

fn round(size: &Size, threads: usize) -> Vec<Point> {
    let measure = || {
        keep_to_cores(threads);
        let mut tokio = tokio::runtime::Builder::new_multi_thread();
        let tokio = tokio.worker_threads(threads).enable_time().build().unwrap();
        tokio.block_on(size.measure(threads)).unwrap()
    };
    thread::scope(|scope| scope.spawn(measure).join().unwrap())
}

fn curves(size: &Size, thread_counts: &[usize]) -> Vec<Curve> {
    let all = || Vec::from_iter(thread_counts.iter().map(|&threads| round(size, threads)));
    let rounds = [(); ROUNDS].map(|()| all());
    let median = |line: usize, at: usize| {
        let mut points = rounds.each_ref().map(|round| round[line][at]);
        points.sort_by(|a, b| a.calls_per_second.total_cmp(&b.calls_per_second));
        points[ROUNDS / 2]
    };
    let curve = |(line, &threads)| {
        let points = (0..CALLERS.len()).map(|at| median(line, at)).collect();
        Curve { function: size.name, threads, points }
    };
    thread_counts.iter().enumerate().map(curve).collect()
}

fn print(Curve { function, threads, points }: &Curve) {
    let cell = |point: &Point| format!(" {:.0} ({:.1?}) |", point.calls_per_second, point.p99);
    println!("| {function} | {threads} |{}", String::from_iter(points.iter().map(cell)));
}

fn main() {
    let wanted = std::env::args().skip(1).find(|word| !word.starts_with('-')).unwrap_or_default();
    let cores = thread::available_parallelism().map_or(1, usize::from);
    let doubling = (0..).map(|power| 1 << power).take_while(|&threads| threads < cores);
    let thread_counts = Vec::from_iter(doubling.chain([cores]));

    println!("Calls a second (and p99) for each number of callers\n");
    println!("| Function | Cores |{}", CALLERS.map(|callers| format!(" {callers} |")).concat());
    println!("| --- | ---: |{}", " ---: |".repeat(CALLERS.len()));
    let sizes = SIZES.iter().filter(|size| size.name.contains(&wanted));
    let curves = sizes.flat_map(|size| curves(size, &thread_counts)).inspect(print);
    let svg = plot::render(&CALLERS, &Vec::from_iter(curves));
    let path = std::path::Path::new(env!("CARGO_TARGET_TMPDIR")).with_file_name("scaling.svg");
    std::fs::write(&path, svg).unwrap();
    println!("\nThe plot is {}", path.display());
}
