//! The functions of a scenario, and the answers that they must give.

use fastrand::Rng;
use tensorcast::builder::{Definition, FunctionBuilder, Value};
use tensorcast::{DType, Result, Tensor};

/// A tally has a place for each call, so that every write can be told from every other.
pub const TALLY_LEN: usize = 40;
/// The tally of the model that is swapped. The others are a library's.
pub const LIVE_TALLY: usize = 2;
/// A user's op that returns its input, and is declared to keep state.
pub const STATEFUL_OP: &str = "Remember";
/// Enough elements to send a segment to the compute threads.
const LARGE: i64 = 30_000;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Shape {
    Straight,
    /// Is straight too, and joins its calls into batches of up to this many.
    Batched(usize),
    /// Turns `x % 3` times, with a branch inside.
    Loop,
    /// Works on a large tensor.
    Heavy,
    Endless,
    /// Counts its call in this tally half-way.
    Writer(usize, Write),
    /// Returns this tally.
    Reader(usize),
}

/// How a call is counted. All but a blind writer return the tally too.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Write {
    Add,
    Blind,
    Sparse,
    /// Reads and assigns. It also stirs a random number into the tally's digest, which is on another
    /// device, and returns the digest from before and after.
    Stir,
    /// Stirs with a number from an op whose writes can only be journaled by value.
    StirByValue,
    /// Adds, behind [`STATEFUL_OP`].
    Unreplayable,
}

impl Write {
    pub fn stirs(self) -> bool {
        matches!(self, Self::Stir | Self::StirByValue)
    }
}

/// Each function takes `x` through a step on each device of its route.
#[derive(Debug)]
pub struct Spec {
    pub shape: Shape,
    /// The empty name asks for no device.
    pub route: Vec<&'static str>,
    pub is_soft: bool,
}

pub fn tally_name(tally: usize) -> String {
    if tally == LIVE_TALLY { "tally".to_owned() } else { format!("tally{tally}") }
}

pub fn digest_name(tally: usize) -> String {
    format!("digest{tally}")
}

pub fn no_counts() -> Tensor {
    vec![0i64; TALLY_LEN].into()
}

impl Spec {
    pub fn draw(rng: &mut Rng, devices: &[&'static str], recovers: bool) -> Self {
        use Shape::*;
        use Write::*;
        let tally = usize::from(rng.u8(..3) == 0);
        let writes =
            [Add, Add, Blind, Blind, Sparse, Sparse, Stir, Stir, Stir, StirByValue, Unreplayable];
        // Without recovery calls interleave, so a read and an assignment can lose a write.
        let write = rng.choice(writes).filter(|it| recovers || !it.stirs()).unwrap_or(Add);
        let shape = match rng.u8(..16) {
            0 | 1 => Straight,
            2 | 3 => Batched(rng.usize(2..6)),
            4 | 5 => Loop,
            6 => Heavy,
            7 => Endless,
            8 => Reader(tally),
            9 => return Self { shape: Writer(LIVE_TALLY, Add), route: vec![""], is_soft: true },
            _ => Writer(tally, write),
        };
        let is_pinned = rng.u8(..3) > 0;
        let stop = |rng: &mut Rng| {
            if is_pinned && rng.u8(..4) > 0 { *rng.choice(devices).unwrap() } else { "" }
        };
        Self {
            shape,
            route: (0..rng.usize(1..4)).map(|_| stop(rng)).collect(),
            is_soft: rng.u8(..5) > 0,
        }
    }

    pub fn tally(&self) -> Option<usize> {
        if let Shape::Writer(tally, _) | Shape::Reader(tally) = self.shape {
            Some(tally)
        } else {
            None
        }
    }

    pub fn write(&self) -> Option<Write> {
        if let Shape::Writer(_, write) = self.shape { Some(write) } else { None }
    }

    /// The devices that it asks for its variables to be on.
    pub fn homes(&self) -> [&'static str; 2] {
        [self.route[0], self.route[self.route.len() - 1]]
    }

    /// What one device would compute.
    pub fn answer(&self, x: i64) -> i64 {
        let pass = |x: i64| self.route.iter().fold(x, |x, _| 3 * x + 1);
        match self.shape {
            Shape::Loop => {
                (0..x % 3).fold(x, |y, turn| if turn < 1 { pass(y) } else { pass(y) + 1 })
            }
            Shape::Writer(..) => pass(pass(x)),
            _ => pass(x),
        }
    }

    pub fn define(&self, name: &str) -> Result<Definition> {
        let mut f = FunctionBuilder::new(name);
        let (x, mark) = (f.input::<i64>("x"), f.input::<i64>("mark"));
        let [zero, one, three] = [0i64, 1, 3].map(|value| f.scalar(value));
        let step = |f: &mut FunctionBuilder, x| {
            let tripled = f.mul(x, three);
            f.add(tripled, one)
        };
        let pass = |f: &mut FunctionBuilder, x: Value<i64>| {
            self.route.iter().fold(x, |x, device| f.on(device, |f| step(f, x)))
        };
        let y = match self.shape {
            Shape::Straight | Shape::Batched(_) => pass(&mut f, x),
            Shape::Reader(tally) => {
                let tally =
                    f.on(self.route[0], |f| f.variable::<i64>(&tally_name(tally), no_counts()));
                let counts = f.read(tally);
                f.output("tally", counts);
                pass(&mut f, x)
            }
            Shape::Loop => {
                let turns = f.op("FloorMod", (x, three)).output();
                let turn = |f: &mut FunctionBuilder, (turn, y)| {
                    let (is_first, y) = (f.less(turn, one), pass(f, y));
                    (
                        f.add(turn, one),
                        f.cond(is_first, |_| y, |f| f.on(self.route[0], |f| f.add(y, one))),
                    )
                };
                f.while_loop((zero, x), |f, (turn, _)| f.less(turn, turns), turn).1
            }
            Shape::Heavy => {
                let size = f.constant::<i64>(vec![LARGE].into());
                let large = f.op("Fill", (size, x)).output();
                let large = pass(&mut f, large);
                f.op("Max", (large, zero)).output()
            }
            Shape::Endless => f.while_loop(x, |f, y| f.equal(y, y), pass),
            Shape::Writer(tally, write) => {
                let halfway = pass(&mut f, x);
                let nothing = f.mul(halfway, zero);
                let mark = f.add(mark, nothing);
                let written = self.count(&mut f, tally, write, mark);
                let most = f.op("Max", (written, zero)).output();
                let nothing = f.mul(most, zero);
                let later = f.add(halfway, nothing);
                pass(&mut f, later)
            }
        };
        f.output("y", y);
        f.finish()
    }

    /// Adds a call's mark to the tally, and returns a vector for later nodes to wait for.
    fn count(
        &self,
        f: &mut FunctionBuilder,
        number: usize,
        write: Write,
        mark: Value<i64>,
    ) -> Value<i64> {
        let tally = f.on(self.homes()[0], |f| f.variable::<i64>(&tally_name(number), no_counts()));
        match write {
            Write::Add | Write::Blind => f.assign_add(tally, mark),
            Write::Unreplayable => {
                let mark = f.op(STATEFUL_OP, mark).output();
                f.assign_add(tally, mark);
            }
            Write::Sparse => {
                let rows = f.constant::<i64>(Vec::from_iter(0..TALLY_LEN as i64).into());
                f.op("ResourceScatterAdd", (tally, rows, mark)).in_order().finish();
            }
            Write::Stir | Write::StirByValue => {
                let counts = f.read(tally);
                let counts = f.add(counts, mark);
                f.assign(tally, counts);
                self.stir(f, number, write);
            }
        }
        if write == Write::Blind {
            return mark;
        }
        let counts = f.read(tally);
        f.output("tally", counts);
        counts
    }

    fn stir(&self, f: &mut FunctionBuilder, tally: usize, write: Write) {
        let digest = f.on(self.homes()[1], |f| {
            f.variable::<i64>(&digest_name(tally), Tensor::from(vec![0i64]))
        });
        let (shape, [low, high]) =
            (f.constant::<i64>(vec![1i64].into()), [1i64, 1 << 40].map(|it| f.scalar(it)));
        let drawn = match write {
            Write::Stir => f.op("RandomUniformInt", (shape, low, high)).output(),
            _ => {
                let rate = f.scalar(1e9f64);
                f.op("RandomPoissonV2", (shape, rate)).attr("dtype", DType::I64).output()
            }
        };
        let before = f.read(digest);
        let doubled = f.add(before, before);
        let stirred = f.add(doubled, drawn);
        let after = f.op("FloorMod", (stirred, high)).output();
        f.assign(digest, after);
        f.output("before", before);
        f.output("after", after);
    }
}
