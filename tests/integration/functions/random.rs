//! Random programs with control flow and state, placed at random, against a plain interpreter.

use fastrand::Rng;
use tensorcast::builder::Variable;

use super::optimizer::optimizer;
use super::*;
use crate::devices::fake::Fake;

const REGISTERS: usize = 4;
const VARIABLES: usize = 2;
const DEVICES: [&str; 4] = ["CPU:0", "CPU:1", "NPU:0", "CPU:2"];

/// Changes registers and variables. Numbers are registers unless they are named.
#[derive(Debug)]
enum Statement {
    Constant(usize, i64),
    Copy(usize, usize),
    Binary(&'static str, usize, usize, usize),
    Read {
        to: usize,
        variable: usize,
    },
    Write {
        variable: usize,
        from: usize,
        adds: bool,
    },
    If(usize, usize, Vec<Statement>, Vec<Statement>),
    Case(usize, Vec<Vec<Statement>>),
    /// Turns as often as the register's value modulo 4.
    Repeat(usize, Vec<Statement>),
    Call(Vec<Statement>),
}

fn block(rng: &mut Rng, depth: usize) -> Vec<Statement> {
    let statement = |rng: &mut Rng| {
        let [a, b, c] = [(); 3].map(|()| rng.usize(..REGISTERS));
        let variable = rng.usize(..VARIABLES);
        match rng.usize(..if depth == 0 { 9 } else { 14 }) {
            0 => Statement::Constant(a, rng.i64(-9..9)),
            1 => Statement::Copy(a, b),
            2..6 => {
                Statement::Binary(rng.choice(["AddV2", "Sub", "Mul", "Maximum"]).unwrap(), a, b, c)
            }
            6 => Statement::Read { to: a, variable },
            7 | 8 => Statement::Write { variable, from: a, adds: rng.bool() },
            9 => Statement::If(a, b, block(rng, depth - 1), block(rng, depth - 1)),
            10 => Statement::Case(a, (0..rng.usize(1..4)).map(|_| block(rng, depth - 1)).collect()),
            11 | 12 => Statement::Repeat(a, block(rng, depth - 1)),
            _ => Statement::Call(block(rng, depth - 1)),
        }
    };
    (0..rng.usize(..4 + 2 * depth)).map(|_| statement(rng)).collect()
}

fn interpret(block: &[Statement], r: &mut [i64; REGISTERS], v: &mut [i64; VARIABLES]) {
    for statement in block {
        match *statement {
            Statement::Constant(to, value) => r[to] = value,
            Statement::Copy(to, from) => r[to] = r[from],
            Statement::Binary("AddV2", to, a, b) => r[to] = r[a].wrapping_add(r[b]),
            Statement::Binary("Sub", to, a, b) => r[to] = r[a].wrapping_sub(r[b]),
            Statement::Binary("Mul", to, a, b) => r[to] = r[a].wrapping_mul(r[b]),
            Statement::Binary(_, to, a, b) => r[to] = r[a].max(r[b]),
            Statement::Read { to, variable } => r[to] = v[variable],
            Statement::Write { variable, from, adds } => {
                v[variable] = r[from].wrapping_add(if adds { v[variable] } else { 0 })
            }
            Statement::If(a, b, ref then, ref otherwise) => {
                interpret(if r[a] < r[b] { then } else { otherwise }, r, v)
            }
            Statement::Case(index, ref branches) => interpret(
                &branches[(r[index].rem_euclid(4) as usize).min(branches.len() - 1)],
                r,
                v,
            ),
            Statement::Repeat(count, ref body) => {
                (0..r[count].rem_euclid(4)).for_each(|_| interpret(body, r, v))
            }
            Statement::Call(ref body) => interpret(body, r, v),
        }
    }
}

type Registers = [Value<i64>; REGISTERS];

struct Writer<'a> {
    rng: Rng,
    devices: &'a [&'a str],
    library: &'a Library,
    functions: usize,
}

impl Writer<'_> {
    fn device(&mut self) -> &'static str {
        DEVICES
            .get(self.rng.usize(..=self.devices.len()))
            .filter(|name| self.devices.contains(name))
            .unwrap_or(&"")
    }

    fn function(&mut self, block: &[Statement]) -> String {
        self.functions += 1;
        let name = format!("f{}", self.functions);
        let mut f = FunctionBuilder::new(&name);
        let inputs = std::array::from_fn(|index| f.input(&format!("r{index}")));
        let variables = std::array::from_fn(|index| {
            f.on(self.device(), |f| f.variable(&format!("v{index}"), Tensor::scalar(index as i64)))
        });
        for (index, value) in self.block(&mut f, block, inputs, variables).into_iter().enumerate() {
            f.output(&format!("r{index}"), value);
        }
        self.library.add(f.finish().unwrap()).unwrap();
        name
    }

    fn block(
        &mut self,
        f: &mut FunctionBuilder,
        block: &[Statement],
        r: Registers,
        v: [Variable<i64>; VARIABLES],
    ) -> Registers {
        block
            .iter()
            .fold(r, |r, statement| f.on(self.device(), |f| self.statement(f, statement, r, v)))
    }

    fn statement(
        &mut self,
        f: &mut FunctionBuilder,
        statement: &Statement,
        mut r: Registers,
        v: [Variable<i64>; VARIABLES],
    ) -> Registers {
        let modulo_four = |f: &mut FunctionBuilder, x: Value<i64>| {
            let four = f.scalar(4i64);
            f.op("FloorMod", (x, four)).output::<i64>()
        };
        match *statement {
            Statement::Constant(to, value) => r[to] = f.scalar(value),
            Statement::Copy(to, from) if self.rng.bool() => r[to] = r[from],
            Statement::Copy(to, from) => r[to] = f.op("Identity", r[from]).output(),
            Statement::Binary(op, to, a, b) => r[to] = f.op(op, (r[a], r[b])).output(),
            Statement::Read { to, variable } => r[to] = f.read(v[variable]),
            Statement::Write { variable, from, adds: true } => f.assign_add(v[variable], r[from]),
            Statement::Write { variable, from, .. } => f.assign(v[variable], r[from]),
            Statement::If(a, b, ref then, ref otherwise) => {
                let (holds, this) = (f.less(r[a], r[b]), std::cell::RefCell::new(self));
                r = f.cond(
                    holds,
                    |f| this.borrow_mut().block(f, then, r, v),
                    |f| this.borrow_mut().block(f, otherwise, r, v),
                );
            }
            Statement::Case(index, ref branches) => {
                let index = modulo_four(f, r[index]);
                let index = f.cast(index);
                r = f.switch(index, branches.len(), |f, branch| {
                    self.block(f, &branches[branch], r, v)
                });
            }
            Statement::Repeat(count, ref body) => {
                let (count, [zero, one]) =
                    (modulo_four(f, r[count]), [0, 1].map(|value| f.scalar(value)));
                let [testing, counting] = [self.device(), self.device()];
                let test =
                    |f: &mut FunctionBuilder, (turn, _)| f.on(testing, |f| f.less(turn, count));
                r = f
                    .while_loop((zero, r), test, |f, (turn, r)| {
                        (f.on(counting, |f| f.add(turn, one)), self.block(f, body, r, v))
                    })
                    .1;
            }
            Statement::Call(ref body) => {
                let call = f.call(&self.function(body), r).finish();
                r = std::array::from_fn(|index| call.output(index));
            }
        }
        r
    }
}

#[tokio::test]
async fn any_placement_gives_the_single_device_result() {
    // It has no loops or branches of its own, so those are run for it.
    let npu = Fake::new("NPU").with_priority(1).only(&[
        "AddV2",
        "Mul",
        "Less",
        "VarHandleOp",
        "ReadVariableOp",
        "AssignVariableOp",
    ]);
    let runtime = cpus(3).factory(npu).max_in_flight(2).start().await.unwrap();
    let seeds = std::env::var("TENSORCAST_SEEDS").map_or(300, |count| count.parse().unwrap());
    let mut widest = [0; 5];
    for seed in 0..seeds {
        let (mut rng, library) = (Rng::with_seed(seed), runtime.new_library());
        let (program, devices) = (block(&mut rng, 3), &DEVICES[..1 + seed as usize % 4]);
        let name =
            Writer { rng: rng.fork(), devices, library: &library, functions: 0 }.function(&program);
        let mut pins = || [(); REGISTERS].map(|()| *devices.get(rng.usize(..12)).unwrap_or(&""));
        let instance = library.instantiate(&name).input_devices(pins()).output_devices(pins());
        let function = instance.device("CPU:0").optimizer(optimizer(rng.u8(..16))).await.unwrap();
        let mut variables = std::array::from_fn(|index| index as i64);
        for _ in 0..3 {
            let mut registers = [(); REGISTERS].map(|()| rng.i64(-20..20));
            let outputs = function.call_positional(registers.map(Tensor::scalar)).await.unwrap();
            widest[outputs.placement().devices().len()] += 1;
            interpret(&program, &mut registers, &mut variables);
            assert_eq!(
                outputs.into_vec(),
                registers.map(Tensor::scalar),
                "seed {seed}: {program:?}"
            );
            for (index, value) in variables.into_iter().enumerate() {
                let held = library.variables().get(&format!("v{index}")).await.unwrap();
                assert_eq!(held, Tensor::scalar(value), "seed {seed}: {program:?}");
            }
        }
        // Concurrent runs race on the variables, but must all end.
        let calls =
            (0..6).map(|x| function.call_positional([x as i64; REGISTERS].map(Tensor::scalar)));
        futures::future::try_join_all(calls).await.unwrap();
    }
    assert!(widest[1..].iter().all(|&runs| runs > 50), "{widest:?}");
}
