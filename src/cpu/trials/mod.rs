//! The ops' differential cases again, under conditions that a call cannot set. The answers under
//! ordinary conditions, which these compare with, are checked against TensorFlow's elsewhere.

mod cancellation;
mod definitions;
mod forks;
mod odd;

use std::cell::RefCell;
use std::collections::HashMap;
use std::fs;

use prost::Message;

use crate::error::{Code, Result};
use crate::graph::{Flow, Graph, Library, Node, Port, is_true};
use crate::kernels::{Args, Context, Kernel, Operand, Registry, Simd};
use crate::optimize::{Boundary, Inliner};
use crate::pool::ComputePool;
use crate::proto::GraphDef;
use crate::tensor::{Arena, DType, Memory, Tensor, Variable};

const FIXTURES: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/fixtures");

type Values = Result<Vec<Tensor>>;

struct Bench {
    ops: Registry,
    threads: ComputePool,
}

impl Bench {
    fn new() -> Self {
        Self { ops: Registry::builtin(), threads: ComputePool::new(1).unwrap() }
    }

    /// Each family as one graph, whose results are those of all its cases.
    fn families(&self) -> impl Iterator<Item = Graph> {
        let files = fs::read_dir(format!("{FIXTURES}/ops")).unwrap();
        let mut files = Vec::from_iter(files.map(|file| file.unwrap().path()));
        files.retain(|file| file.extension().unwrap() == "pb");
        files.sort();
        files.into_iter().map(|file| {
            let def = GraphDef::decode(&fs::read(file).unwrap()[..]).unwrap();
            let is_result = |name: &&str| name.trim_end_matches(char::is_numeric).ends_with("/out");
            let fetches =
                def.node.iter().map(|node| node.name.as_str()).filter(is_result).collect();
            let (library, boundary) =
                (Library::of(&def).unwrap(), Boundary { fetches, ..Boundary::default() });
            let budget = Memory::budget(u64::MAX);
            Inliner::new(&self.ops, &library, true, &budget)
                .unwrap()
                .subgraph(&def, &boundary)
                .unwrap()
        })
    }

    /// One attempt, as a brief turn makes it. Also gives the work that it asked for.
    fn attempt(
        &self,
        kernel: &Kernel,
        inputs: &[Tensor],
        arena: &mut Arena,
        allowance: usize,
    ) -> (Values, usize) {
        let operands = Vec::from_iter(inputs.iter().cloned().map(Operand::Constant));
        let simd = Simd::from_environment().unwrap();
        let cx = Context::new(simd, self.threads.pool(), arena).with_allowance(allowance);
        let outputs = kernel(&mut Args::new(&operands, &mut [], true), &cx);
        (outputs.map(|outputs| outputs.into_vec()), cx.spent())
    }

    fn run(&self, kernel: &Kernel, inputs: &[Tensor]) -> Values {
        self.attempt(kernel, inputs, &mut Arena::default(), usize::MAX).0
    }

    /// Lends `visit` each stateless node's kernel, and its inputs, if it takes them.
    fn for_each_call(&self, visit: impl Fn(&Node, &Kernel, &[Tensor])) {
        for graph in self.families() {
            let call = |node: &Node, kernel: &Kernel, inputs: &[Tensor]| {
                let (outputs, op) = (self.run(kernel, inputs)?, self.ops.get(&node.op).unwrap());
                if !op.has_effects && (!op.stateful || op.is_random) {
                    visit(node, kernel, inputs);
                }
                Ok(outputs)
            };
            Interpreter::new(self, &call).run(&graph, Vec::new());
        }
    }

    /// The names of the results that change if `call` runs the kernels of the `altered` graphs.
    fn changed_results(&self, alter: impl Fn(&mut Node), call: &Call) -> Vec<String> {
        let mut changed = Vec::new();
        for graph in self.families() {
            let mut altered = graph.clone();
            altered.visit_mut(&mut |node| alter(node));
            let usual = Interpreter::new(self, &|_, kernel, inputs| self.run(kernel, inputs))
                .run(&graph, Vec::new());
            let tried = Interpreter::new(self, call).run(&altered, Vec::new());
            for ((usual, tried), port) in usual.iter().zip(tried).zip(&graph.results) {
                let is_same = match (usual, &tried) {
                    (Ok(a), Ok(b)) => {
                        a == b
                            || (a.summary(), a.raw().ok()) == (b.summary(), b.raw().ok())
                                && a.raw().is_ok()
                    }
                    (a, b) => a.is_err() && b.is_err(),
                };
                if !is_same {
                    changed.push(format!("{}: {tried:?}", graph.nodes[port.node].name));
                }
            }
        }
        changed
    }
}

type Call<'a> = dyn Fn(&Node, &Kernel, &[Tensor]) -> Values + 'a;

/// Runs every node in order. A failure reaches only what depends on it.
struct Interpreter<'a> {
    bench: &'a Bench,
    call: &'a Call<'a>,
    variables: RefCell<HashMap<String, std::sync::Arc<Variable>>>,
}

impl<'a> Interpreter<'a> {
    fn new(bench: &'a Bench, call: &'a Call<'a>) -> Self {
        Self { bench, call, variables: RefCell::default() }
    }

    fn run(&self, graph: &Graph, arguments: Vec<Tensor>) -> Vec<Result<Tensor>> {
        let (mut values, mut arguments) = (Vec::<Values>::new(), arguments.into_iter());
        let read = |values: &[Values], port: &Port| match &values[port.node] {
            Ok(outputs) => Ok(outputs[port.index].clone()),
            Err(error) => Err(error.clone()),
        };
        for node in &graph.nodes {
            let inputs: Values = node.inputs.iter().map(|port| read(&values, port)).collect();
            values.push(match node.op.as_str() {
                Node::PARAMETER => Ok(vec![arguments.next().unwrap()]),
                _ => inputs.and_then(|inputs| self.node(node, inputs)),
            });
        }
        graph.results.iter().map(|port| read(&values, port)).collect()
    }

    fn node(&self, node: &Node, mut inputs: Vec<Tensor>) -> Values {
        let body = |index: usize, arguments: &[Tensor]| -> Values {
            self.run(&node.bodies[index], arguments.to_vec()).into_iter().collect()
        };
        match Flow::of(&node.op) {
            Some(Flow::Call) => body(0, &inputs),
            Some(Flow::While) => {
                while is_true(&body(0, &inputs)?[0])? {
                    inputs = body(1, &inputs)?;
                }
                Ok(inputs)
            }
            Some(flow) => body(flow.choose(&inputs[0], node.bodies.len())?, &inputs[1..]),
            None => {
                let variable = |_: &str, name: &str| {
                    let mut known = self.variables.borrow_mut();
                    Ok(known.entry(name.to_owned()).or_insert(Variable::unassigned(name)).clone())
                };
                (self.call)(node, &self.bench.ops.build(node, &variable)?, &inputs)
            }
        }
    }
}

#[test]
fn a_kernel_that_is_stopped_wherever_it_spends_begins_again_unharmed() {
    let bench = Bench::new();
    let stopping = |_: &Node, kernel: &Kernel, inputs: &[Tensor]| {
        let (mut allowance, mut arena) = (0, Arena::default());
        for attempts in 0.. {
            match bench.attempt(kernel, inputs, &mut arena, allowance) {
                (outputs, spent) if spent <= allowance => return outputs,
                // Stopping a large case at every step would take too long.
                (_, spent) if attempts > 50 || spent > 20_000 => {
                    allowance = spent.saturating_mul(8)
                }
                (_, spent) => allowance = spent,
            }
        }
        unreachable!()
    };
    assert_eq!(bench.changed_results(|_| (), &stopping), [""; 0]);
}

#[test]
fn a_kernel_counts_its_results_against_the_limit_and_gives_back_all_it_took() {
    let (bench, faults) = (Bench::new(), RefCell::new(Vec::new()));
    bench.for_each_call(|node, kernel, inputs| {
        let under = |limit: u64| {
            let memory = Memory::new("the test".to_owned(), Some(limit));
            let mut arena = Arena::new(memory.clone());
            let outputs = bench.attempt(kernel, inputs, &mut arena, usize::MAX).0;
            let is_free = |output: &Tensor| {
                output.is_unique()
                    && !output.is_empty()
                    && output.dtype() != DType::Variant
                    && !arena.accounts_for(output)
            };
            let outcome = outputs.map(|outputs| outputs.iter().any(is_free));
            (outcome.map_err(|error| error.code()), memory.used(), memory.peak())
        };
        // Below the size at which a device keeps spare buffers.
        let (roomy, left, peak) = under(1 << 29);
        let tight = peak.checked_sub(1).map(under).map(|(outcome, left, _)| (outcome, left));
        // A convolution that is short of memory may still fit by the direct method.
        let gave_way = node.op == "Conv2D" && tight == Some((Ok(false), 0));
        if (roomy, left) != (Ok(false), 0)
            || tight.is_some_and(|tight| !gave_way && tight != (Err(Code::ResourceExhausted), 0))
        {
            faults.borrow_mut().push(format!("{}: {roomy:?}, {left}, {tight:?}", node.describe()));
        }
    });
    assert_eq!(faults.into_inner(), [""; 0]);
}
