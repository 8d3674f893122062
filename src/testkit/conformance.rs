//! One suite of checks for every backend, yours included.
//!
//! ```
//! use tensorcast::Runtime;
//! use tensorcast::testkit::conformance;
//!
//! # futures::executor::block_on(async {
//! let runtime = Runtime::builder().cpus(2).start().await?; // Add your factory here.
//! let report = conformance::run(&runtime, "CPU:1").await?;
//! assert!(report.passed(), "{report}");
//! # Ok::<(), tensorcast::Error>(())
//! # }).unwrap();
//! ```

use std::fmt;
use std::time::Duration;

use futures::future::try_join_all;
use futures::{FutureExt, StreamExt};

use crate::actors::DeviceChange;
use crate::builder::{FunctionBuilder, Value};
use crate::device::{Device, DeviceManager, DeviceSelector};
use crate::error::{Code, Result, bail, ensure};
use crate::runtime::{Function, Library, Runtime};
use crate::tensor::{DType, Element, Tensor};

/// What became of one check.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Verdict {
    /// The device did as it should.
    Passed,
    /// The device's type [supports](crate::backend::DeviceFactory::supports) none of the check's
    /// ops.
    Skipped,
    /// The check failed, and the text says what went wrong.
    Failed(String),
}

/// The verdicts of a [`run`]. It prints as a line for each.
#[derive(Clone, Debug)]
pub struct Report(Vec<(&'static str, Verdict)>);

impl Report {
    /// Whether no check failed, and some check ran.
    pub fn passed(&self) -> bool {
        let mut ran = self.0.iter().filter(|(_, verdict)| *verdict != Verdict::Skipped).peekable();
        ran.peek().is_some() && ran.all(|(_, verdict)| *verdict == Verdict::Passed)
    }

    /// Each check by name.
    pub fn verdicts(&self) -> impl Iterator<Item = (&str, &Verdict)> {
        self.0.iter().map(|(name, verdict)| (*name, verdict))
    }
}

impl fmt::Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.verdicts().try_for_each(|(name, verdict)| writeln!(f, "{name}: {verdict:?}"))
    }
}

/// Checks one device of a runtime, real or simulated, that nothing else is using. The last check
/// crashes the device, so its restart budget must allow for that.
pub async fn run(runtime: &Runtime, device: impl Into<DeviceSelector>) -> Result<Report> {
    let device = runtime.devices().snapshot().select(&device.into())?;
    let mut verdicts = Vec::new();
    macro_rules! check {
        ($($check:ident),+) => {$(
            let suite = Suite { runtime, device: device.clone(), library: runtime.new_library() };
            verdicts.push((stringify!($check), match suite.$check().await {
                Ok(()) => Verdict::Passed,
                Err(error) if error.message() == UNSUPPORTED => Verdict::Skipped,
                Err(error) => Verdict::Failed(error.to_string()),
            }));
        )+};
    }
    check!(dtypes, shapes, matrices, argument_order, concurrent_runs, kernel_errors, control_flow);
    check!(cancellation, two_devices, handles, variables, restart);
    Ok(Report(verdicts))
}

const UNSUPPORTED: &str = "the device takes none of the function's nodes";
/// This is long enough for any device, and keeps a broken one from hanging the suite.
const CALL_TIMEOUT: Duration = Duration::from_secs(30);

struct Suite<'a> {
    runtime: &'a Runtime,
    device: Device,
    library: Library,
}

fn floats(shape: &[usize], values: impl IntoIterator<Item = i16>) -> Result<Tensor> {
    Tensor::from_vec(shape, values.into_iter().map(f32::from).collect())
}

async fn expect(function: &Function, inputs: Vec<Tensor>, expected: &[Tensor]) -> Result<()> {
    let outputs = function.call_positional(inputs.clone()).timeout(CALL_TIMEOUT).await?.into_vec();
    ensure!(outputs == expected, Internal, "{inputs:?} gave {outputs:?}, not {expected:?}");
    Ok(())
}

/// `2x + y`, and `y`.
fn affine<T: Element>(f: &mut FunctionBuilder) -> Vec<Value<T>> {
    let (x, y) = (f.input("x"), f.input("y"));
    let doubled = f.add(x, x);
    vec![f.add(doubled, y), y]
}

/// Adds up the numbers below `n`, and never ends if that is negative.
fn triangle(f: &mut FunctionBuilder) -> Vec<Value<f32>> {
    let (n, zero, one) = (f.input::<f32>("n"), f.scalar(0.0), f.scalar(1.0));
    let goes_on =
        |f: &mut FunctionBuilder, (i, _)| f.op("NotEqual", (i, n)).attr("T", DType::F32).output();
    vec![f.while_loop((zero, zero), goes_on, |f, (i, sum)| (f.add(i, one), f.add(sum, i))).1]
}

impl Suite<'_> {
    async fn compile<T: Element>(
        &self,
        write: impl FnOnce(&mut FunctionBuilder) -> Vec<Value<T>>,
    ) -> Result<Function> {
        let name = format!("check{}", self.library.names().len());
        let mut f = FunctionBuilder::new(&name);
        for (index, value) in write(&mut f).into_iter().enumerate() {
            f.output(&format!("y{index}"), value);
        }
        self.library.add(f.finish()?)?;
        let function =
            self.library.instantiate(&name).device(&self.device.name().to_string()).await?;
        let placement = function.placement().await?;
        let is_ours = placement.nodes().any(|node| {
            *node.device == self.device && !matches!(node.op, "Const" | "Identity" | "NoOp")
        });
        ensure!(is_ours, Unimplemented, "{UNSUPPORTED}");
        Ok(function)
    }

    async fn affine_of<T: Element>(&self) -> Result<()> {
        let of = |values: [i16; 3]| floats(&[3], values)?.cast(T::DTYPE);
        let inputs = vec![of([1, 2, 30])?, of([5, 0, 7])?];
        expect(&self.compile(affine::<T>).await?, inputs, &[of([7, 4, 67])?, of([5, 0, 7])?]).await
    }

    async fn dtypes(&self) -> Result<()> {
        let outcomes = [
            self.affine_of::<f32>().await,
            self.affine_of::<f64>().await,
            self.affine_of::<half::f16>().await,
            self.affine_of::<i32>().await,
            self.affine_of::<i64>().await,
            self.affine_of::<u8>().await,
        ];
        let rank = |outcome: &Result<()>| {
            outcome
                .as_ref()
                .map_or_else(|error| if error.message() == UNSUPPORTED { 0 } else { 2 }, |()| 1)
        };
        outcomes.into_iter().max_by_key(rank).unwrap_or(Ok(()))
    }

    /// One program must take any shapes one after another: scalars, empty tensors and broadcasts.
    async fn shapes(&self) -> Result<()> {
        let function = self.compile(affine::<f32>).await?;
        for shape in [&[][..], &[0, 3], &[1], &[2, 1, 3], &[300, 400], &[1]] {
            let counting = || (0..shape.iter().product()).map(|index: usize| (index % 1000) as i16);
            let (x, y) = (floats(shape, counting())?, Tensor::scalar(1.0f32));
            expect(
                &function,
                vec![x, y.clone()],
                &[floats(shape, counting().map(|x| 2 * x + 1))?, y],
            )
            .await?;
        }
        Ok(())
    }

    /// Weights are constants, and attributes must not be ignored.
    async fn matrices(&self) -> Result<()> {
        let weights = floats(&[2, 2], [1, -2, 3, 4])?;
        let layers = |f: &mut FunctionBuilder| {
            let (x, weights) = (f.input::<f32>("x"), f.constant::<f32>(weights));
            let layer = |transposed: bool| {
                let product = f
                    .op("MatMul", (x, weights))
                    .attr("T", DType::F32)
                    .attr("transpose_b", transposed)
                    .output::<f32>();
                f.op("Relu", product).attr("T", DType::F32).output::<f32>()
            };
            [false, true].map(layer).into()
        };
        expect(
            &self.compile(layers).await?,
            vec![floats(&[1, 2], [3, 1])?],
            &[floats(&[1, 2], [6, 0])?, floats(&[1, 2], [1, 13])?],
        )
        .await
    }

    /// Arguments may be unused or returned, and a result may be repeated or constant.
    async fn argument_order(&self) -> Result<()> {
        let shuffle = |f: &mut FunctionBuilder| {
            let [a, _, c] = ["a", "unused", "c"].map(|name| f.input::<f32>(name));
            let (twice, nine) = (f.add(c, c), f.scalar(9.0));
            let sum = f.add(twice, a);
            vec![sum, a, nine, twice, sum]
        };
        let inputs = [1.0f32, 10.0, 100.0].map(Tensor::scalar).into();
        expect(
            &self.compile(shuffle).await?,
            inputs,
            &[201.0f32, 1.0, 9.0, 200.0, 201.0].map(Tensor::scalar),
        )
        .await
    }

    async fn concurrent_runs(&self) -> Result<()> {
        let function = &self.compile(affine::<f32>).await?;
        let run = async |value: i16| {
            let len = if value % 4 == 0 { 100_000 } else { 3 };
            let (x, y) = (floats(&[len], vec![value; len])?, Tensor::scalar(0.0f32));
            expect(function, vec![x, y.clone()], &[floats(&[len], vec![2 * value; len])?, y]).await
        };
        try_join_all((0..32).map(run)).await.map(drop)
    }

    /// Bad values fail their run, and not the device.
    async fn kernel_errors(&self) -> Result<()> {
        let (function, [two, three]) =
            (self.compile(affine::<f32>).await?, [floats(&[2], [1; 2])?, floats(&[3], [1; 3])?]);
        let outcome = function.call_positional([two.clone(), three]).timeout(CALL_TIMEOUT).await;
        let code = outcome.as_ref().err().map(|error| error.code());
        ensure!(
            code == Some(Code::InvalidArgument),
            Internal,
            "adding shapes [2] and [3] gave {outcome:?}"
        );
        self.device.check()?;
        expect(&function, vec![two.clone(); 2], &[floats(&[2], [3; 2])?, two]).await
    }

    async fn control_flow(&self) -> Result<()> {
        let looping = self.compile(triangle).await?;
        let magnitude = |f: &mut FunctionBuilder| {
            let (x, zero) = (f.input::<f32>("x"), f.scalar(0.0));
            let is_negative = f.less(x, zero);
            vec![f.cond(is_negative, |f| f.sub(zero, x), |f| f.add(x, x))]
        };
        let branching = self.compile(magnitude).await?;
        for (function, x, y) in [
            (&looping, 0.0f32, 0.0f32),
            (&looping, 200.0, 19_900.0),
            (&branching, -3.0, 3.0),
            (&branching, 3.0, 6.0),
        ] {
            expect(function, vec![Tensor::scalar(x)], &[Tensor::scalar(y)]).await?;
        }
        Ok(())
    }

    /// An endless loop must pause when it is asked to, or it keeps its place on the device.
    async fn cancellation(&self) -> Result<()> {
        let function = self.compile(triangle).await?;
        let endless = || function.call_positional([Tensor::scalar(-1.0f32)]);
        let late = endless().timeout(Duration::from_millis(5)).await;
        ensure!(
            late.as_ref().is_err_and(|error| error.code() == Code::DeadlineExceeded),
            Internal,
            "an endless loop gave {late:?}"
        );
        drop(endless().now_or_never());
        for _ in 0..10_000 {
            expect(&function, vec![Tensor::scalar(3.0f32)], &[Tensor::scalar(3.0f32)]).await?;
            if self.device.status().in_flight == 0 {
                return Ok(());
            }
        }
        bail!(Internal, "cancelled loops are still running")
    }

    async fn two_devices(&self) -> Result<()> {
        let host = self
            .runtime
            .devices()
            .host_cpu()
            .map(|host| host.name().to_string())
            .unwrap_or_default();
        let relay = |f: &mut FunctionBuilder| {
            let x = f.input::<f32>("x");
            vec![
                ["", &host, "", &host, ""]
                    .iter()
                    .fold(x, |sum, device| f.on(device, |f| f.add(sum, x))),
            ]
        };
        expect(&self.compile(relay).await?, vec![floats(&[2], [1, 7])?], &[floats(&[2], [6, 42])?])
            .await
    }

    /// A kept result must not be overwritten by later runs.
    async fn handles(&self) -> Result<()> {
        let (function, ones) = (self.compile(affine::<f32>).await?, floats(&[100], [1; 100])?);
        let mut handles = vec![self.runtime.devices().put(&self.device, ones).await?];
        for step in 0..3 {
            let outputs = function.call_positional([&handles[step], &handles[0]]).keep_on_device();
            handles.push(outputs.timeout(CALL_TIMEOUT).await?.into_vec().remove(0));
        }
        for (handle, value) in handles.iter().zip([1, 3, 7, 15]) {
            let held = handle.fetch().await?;
            ensure!(
                held == floats(&[100], [value; 100])?,
                Internal,
                "a handle holds {held:?}, not all {value}"
            );
        }
        Ok(())
    }

    async fn variables(&self) -> Result<()> {
        let tally = |f: &mut FunctionBuilder| {
            let (x, total) = (f.input::<f32>("x"), f.variable("total", Tensor::scalar(10.0f32)));
            let before = f.read(total);
            f.assign_add(total, x);
            vec![before, f.read(total)]
        };
        let function = self.compile(tally).await?;
        expect(&function, vec![Tensor::scalar(1.0f32)], &[10.0f32, 11.0].map(Tensor::scalar))
            .await?;
        self.library.variables().set("total", Tensor::scalar(20.0f32)).await?;
        expect(&function, vec![Tensor::scalar(2.0f32)], &[20.0f32, 22.0].map(Tensor::scalar)).await
    }

    /// The factory must make a working backend again, and the old one must give back its memory.
    async fn restart(&self) -> Result<()> {
        let (function, mut events) =
            (self.compile(affine::<f32>).await?, self.runtime.devices().events());
        self.runtime.devices().crash(&self.device, "the conformance suite crashed it")?;
        let successor = loop {
            match events.next().await.map(|event| {
                (event.device.name() == self.device.name(), event.change, event.device)
            }) {
                Some((true, DeviceChange::Restarted, successor)) => break successor,
                Some((true, DeviceChange::GivenUp | DeviceChange::Removed, _)) | None => {
                    bail!(Internal, "the device was not restarted")
                }
                Some(_) => {}
            }
        };
        let used = self.device.memory().used();
        ensure!(used == 0, Internal, "the old incarnation still has {used} bytes");
        ensure!(
            function.placement().await?.devices().contains(&successor),
            Internal,
            "the new incarnation did not take the function"
        );
        expect(&function, vec![Tensor::scalar(1.0f32); 2], &[3.0f32, 1.0].map(Tensor::scalar)).await
    }
}
