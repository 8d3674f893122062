//! The functions of a scenario, and the answers that they must give.

use fastrand::Rng;
use tensorcast::builder::{Definition, FunctionBuilder, Value};
use tensorcast::{Result, Tensor};

/// A tally has a place for each call, so that every write can be told from every other.
pub const TALLY_LEN: usize = 40;
/// Enough elements to send a segment to the compute threads.
const LARGE: i64 = 30_000;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Shape {
    Straight,
    /// Turns `x % 3` times, with a branch inside.
    Loop,
    /// Works on a large tensor.
    Heavy,
    Endless,
    /// Counts its call in this tally half-way, and returns the tally too.
    Writer(usize),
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
    format!("tally{tally}")
}

impl Spec {
    pub fn draw(rng: &mut Rng, devices: &[&'static str]) -> Self {
        use Shape::*;
        let shape = rng
            .choice([
                Straight,
                Straight,
                Loop,
                Loop,
                Heavy,
                Endless,
                Writer(0),
                Writer(0),
                Writer(1),
            ])
            .unwrap();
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

    /// What one device would compute.
    pub fn answer(&self, x: i64) -> i64 {
        let pass = |x: i64| self.route.iter().fold(x, |x, _| 3 * x + 1);
        match self.shape {
            Shape::Loop => {
                (0..x % 3).fold(x, |y, turn| if turn < 1 { pass(y) } else { pass(y) + 1 })
            }
            Shape::Writer(_) => pass(pass(x)),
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
            Shape::Straight => pass(&mut f, x),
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
            Shape::Writer(tally) => {
                let halfway = pass(&mut f, x);
                let nothing = f.mul(halfway, zero);
                let (mark, zeros) = (f.add(mark, nothing), Tensor::from(vec![0i64; TALLY_LEN]));
                let tally = f.on(self.route[0], |f| f.variable(&tally_name(tally), zeros));
                f.assign_add(tally, mark);
                let counts = f.read(tally);
                f.output("tally", counts);
                let most = f.op("Max", (counts, zero)).output();
                let nothing = f.mul(most, zero);
                let later = f.add(halfway, nothing);
                pass(&mut f, later)
            }
        };
        f.output("y", y);
        f.finish()
    }
}
