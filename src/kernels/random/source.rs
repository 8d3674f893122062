//! Where an op's random bits come from: its own sequence, a seed, or a key and a counter.

use parking_lot::Mutex;
use smallvec::smallvec;
use uuid::Uuid;

use super::philox::Philox;
use crate::error::{Result, bail, ensure};
use crate::kernels::base::{Args, Context, Kernel, Outputs, Registry, Setup, kernel_with_outputs};
use crate::tensor::Tensor;

/// TensorFlow's numbers for its algorithms.
const PHILOX: i32 = 1;
const THREEFRY: i32 = 2;
const AUTOMATIC: i32 = 3;

/// The blocks that a sequence sets aside for each result, however few it takes.
pub const BLOCKS_PER_RESULT: usize = 256;

pub fn register(ops: &mut Registry) {
    ops.add_plain("StatelessRandomGetAlg", 0, |_, _| Ok(Tensor::scalar(PHILOX)));
    ops.add("StatelessRandomGetKeyCounter", 1, |setup| {
        let under_xla = setup.is_under_xla()?;
        kernel_with_outputs(move |args, cx| key_and_counter(cx, from_seed(&args[0], under_xla)?))
    })
    .outputs(&["key", "counter"])
    .differs_under_xla();
    ops.add("StatelessRandomGetKeyCounterAlg", 1, |setup| {
        let under_xla = setup.is_under_xla()?;
        kernel_with_outputs(move |args, cx| {
            let mut outputs = key_and_counter(cx, from_seed(&args[0], under_xla)?)?;
            outputs.push(Tensor::scalar(PHILOX));
            Ok(outputs)
        })
    })
    .outputs(&["key", "counter", "alg"])
    .differs_under_xla();
}

fn key_and_counter(cx: &Context, Philox { key, counter }: Philox) -> Result<Outputs> {
    let halves = [counter as u64, (counter >> 64) as u64];
    Ok(smallvec![cx.collect(&[1], [key])?, cx.collect(&[2], halves)?])
}

#[derive(Clone, Copy, PartialEq)]
pub enum Form {
    Stateful,
    Seeded,
    Keyed,
}

impl Form {
    /// How many inputs say where the bits come from.
    pub fn inputs(self) -> usize {
        match self {
            Self::Stateful => 0,
            Self::Seeded => 1,
            Self::Keyed => 3,
        }
    }

    /// Adds an op that has `inputs` inputs besides those of this form.
    pub fn add(
        self,
        ops: &mut Registry,
        name: &'static str,
        inputs: usize,
        build: impl Fn(&Setup, Source) -> Result<Kernel> + Send + Sync + 'static,
    ) {
        let build = move |setup: &Setup| build(setup, Source::new(self, setup)?);
        let op = ops.add(name, inputs + self.inputs(), build);
        if self == Self::Stateful {
            op.draws_random_numbers();
        } else {
            op.differs_under_xla();
        }
    }
}

pub enum Source {
    Sequence(Mutex<Philox>),
    Seed { under_xla: bool },
    Key { under_xla: bool },
}

impl Source {
    fn new(form: Form, setup: &Setup) -> Result<Self> {
        Ok(match form {
            Form::Seeded => Self::Seed { under_xla: setup.is_under_xla()? },
            Form::Keyed => Self::Key { under_xla: setup.is_under_xla()? },
            Form::Stateful => {
                let start = match (setup.get_or("seed", 0)?, setup.get_or("seed2", 0)?) {
                    (0i64, 0i64) => fresh(),
                    (first, second) => Philox::from_seeds(first as u64, second as u64),
                };
                Self::Sequence(Mutex::new(start))
            }
        })
    }

    pub fn is_under_xla(&self) -> bool {
        matches!(self, Self::Seed { under_xla: true } | Self::Key { under_xla: true })
    }

    /// Reads the form's inputs, which start at `at`.
    pub fn open(&self, args: &Args, at: usize) -> Result<Stream<'_>> {
        Ok(match self {
            Self::Sequence(next) => Stream::Shared(next),
            Self::Seed { under_xla } => Stream::Fixed(from_seed(&args[at], *under_xla)?),
            Self::Key { .. } => Stream::Fixed(from_key(&args[at], &args[at + 1], &args[at + 2])?),
        })
    }
}

pub enum Stream<'a> {
    Shared(&'a Mutex<Philox>),
    Fixed(Philox),
}

impl Stream<'_> {
    /// The start of this run's blocks. A sequence moves on, so nothing but a
    /// cancellation may fail the op afterwards.
    pub fn claim(self, blocks: usize) -> Philox {
        match self {
            Self::Fixed(start) => start,
            Self::Shared(next) => {
                let mut next = next.lock();
                let start = *next;
                *next = start.skip(blocks);
                start
            }
        }
    }
}

pub fn fresh() -> Philox {
    let (first, second) = Uuid::new_v4().as_u64_pair();
    Philox::from_seeds(first, second)
}

fn from_seed(seed: &Tensor, under_xla: bool) -> Result<Philox> {
    ensure!(seed.shape() == [2], "the seed must have shape [2], got {}", seed.summary());
    let seeds = seed.integers()?;
    // XLA takes only the low half of each seed.
    let mask = if under_xla { u32::MAX.into() } else { u64::MAX };
    Ok(Philox::from_mixed_seeds(seeds[0] as u64 & mask, seeds[1] as u64 & mask))
}

fn from_key(key: &Tensor, counter: &Tensor, algorithm: &Tensor) -> Result<Philox> {
    match algorithm.as_slice::<i32>()? {
        [PHILOX | AUTOMATIC] => {}
        [THREEFRY] => bail!(Unimplemented, "the ThreeFry algorithm is not supported"),
        _ => bail!(InvalidArgument, "the algorithm must be one of the numbers 1, 2 and 3"),
    }
    match (key.as_slice::<u64>()?, counter.as_slice::<u64>()?, key.rank(), counter.rank()) {
        (&[key], &[low, high, ..], 1, 1) => {
            Ok(Philox { key, counter: u128::from(high) << 64 | u128::from(low) })
        }
        _ => bail!(InvalidArgument, "the key must have shape [1] and the counter shape [2]"),
    }
}
