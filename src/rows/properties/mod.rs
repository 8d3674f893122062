//! Whatever is proved must give, for joined calls, exactly what those calls give alone.
//!
//! Every op that declares a rule must be in some graph that is proved. The graphs come from these
//! sources: [`draw`] makes random ones, [`cases`] takes the nodes of the ops' differential cases,
//! [`ragged`] has what TensorFlow's Python writes for ragged and sparse tensors, and the other modules
//! have the ops that need a model or give no result.

mod cases;
mod draw;
mod forests;
mod prints;
mod ragged;
#[cfg(feature = "text")]
mod sentencepiece;

use std::collections::BTreeSet;

use fastrand::Rng;

use super::WeightlessGraph;
use crate::cpu::CpuContext;
use crate::error::Result;
use crate::graph::{Flow, Graph, Node, Port, RowRule};
use crate::pool::ComputePool;
use crate::tensor::{Arena, DType, Memory, Tensor};
use draw::Drawing;

const GRAPHS_PER_OP: usize = 400;
/// Most ops take only some ranks and dtypes, which are found by trying.
const TRIES: usize = 60;
/// The numbers of rows of the calls that are joined.
const CALLS: [usize; 4] = [1, 2, 1, 3];

fn call(cpu: &CpuContext, node: &Node, inputs: Vec<Tensor>) -> Result<Vec<Tensor>> {
    // Ragged tensors make their assertions in branches.
    if let Some(flow @ Flow::If) = Flow::of(&node.op) {
        let branch = &node.bodies[flow.choose(&inputs[0], node.bodies.len())?];
        return results(cpu, branch, &inputs[1..]);
    }
    cpu.evaluator(Arena::default()).evaluate(node, inputs)
}

fn results(cpu: &CpuContext, graph: &Graph, arguments: &[Tensor]) -> Result<Vec<Tensor>> {
    let mut values = arguments.iter().map(|argument| vec![argument.clone()]).collect();
    evaluate(cpu, graph, &mut values)?;
    Ok(graph.results.iter().map(|port| values[port.node][port.index].clone()).collect())
}

/// Runs the nodes from the first that `values` lacks.
fn evaluate(cpu: &CpuContext, graph: &Graph, values: &mut Vec<Vec<Tensor>>) -> Result<()> {
    for node in &graph.nodes[values.len()..] {
        let inputs = node.inputs.iter().map(|port| values[port.node][port.index].clone());
        values.push(call(cpu, node, inputs.collect())?);
    }
    Ok(())
}

fn run(cpu: &CpuContext, graph: &Graph, arguments: &[Tensor]) -> Result<Tensor> {
    Ok(results(cpu, graph, arguments)?.remove(0))
}

fn join(cpu: &CpuContext, parts: impl Iterator<Item = Tensor>) -> Tensor {
    let inputs = Vec::from_iter(parts.chain([Tensor::scalar(0i32)]));
    let node = Node::new("join", "ConcatV2", &vec![Port::first(0); inputs.len()]);
    call(cpu, &node, inputs).unwrap().remove(0)
}

/// Matrix multiplications add in another order for another number of rows.
fn is_close(got: &Tensor, want: &Tensor) -> bool {
    let close = |(a, b): (&f32, &f32)| {
        a == b || (a - b).abs() <= 1e-4 * (1.0 + b.abs()) || (a.is_nan() && b.is_nan())
    };
    got.summary() == want.summary()
        && match got.dtype() {
            DType::F32 => got.words().iter().zip(want.words()).all(close),
            _ => got == want || got.raw().is_ok_and(|bytes| want.raw().is_ok_and(|it| it == bytes)),
        }
}

struct Checker<'a> {
    cpu: &'a CpuContext,
    /// The ops that declare a rule, and have not yet been in a graph that was proved to have rows.
    unproved: BTreeSet<&'a str>,
}

impl Checker<'_> {
    /// Checks a graph on calls that `arguments` makes for each number of rows. Gives the verdict of
    /// the proof.
    fn check(
        &mut self,
        graph: &Graph,
        arguments: &mut dyn FnMut(usize) -> Vec<Tensor>,
    ) -> Result<()> {
        let (cpu, calls) = (self.cpu, CALLS.map(arguments));
        let example = Vec::from_iter(calls[0].iter().map(|argument| (argument.clone(), true)));
        let share = WeightlessGraph::new(graph.clone()).prove(cpu, &|_| None, &example)?[0];
        // Some values may hold an index that is out of range.
        let alone = calls.iter().map(|arguments| run(cpu, graph, arguments));
        let Ok(alone) = alone.collect::<Result<Vec<_>>>() else { return Ok(()) };
        // Variants cannot be compared. The ops that read them show whether they are right.
        if alone[0].dtype() == DType::Variant {
            return Ok(());
        }
        let story = || {
            let line = |node: &Node| format!("{} {:?} {:?}\n", node.op, node.inputs, node.attrs);
            format!("{calls:?}\n{}", String::from_iter(graph.nodes.iter().map(line)))
        };
        for count in 2..=calls.len() {
            let column = |at: usize| join(cpu, calls[..count].iter().map(|it| it[at].clone()));
            let arguments = Vec::from_iter((0..example.len()).map(column));
            let got = run(cpu, graph, &arguments).unwrap_or_else(|it| panic!("{it}\n{}", story()));
            let is_right = match share {
                None => alone.iter().all(|want| is_close(&got, want)),
                Some(share) => {
                    got.shape()[0] == share * arguments[0].shape()[0]
                        && is_close(&got, &join(cpu, alone[..count].iter().cloned()))
                }
            };
            assert!(is_right, "{got:?} for {alone:?}\n{}", story());
        }
        if share.is_some() {
            // A node that comes before all the rows proves nothing of its op.
            let mut has_rows = vec![true; example.len()];
            for node in &graph.nodes[example.len()..] {
                has_rows.push(node.inputs.iter().any(|input| has_rows[input.node]));
                if has_rows[has_rows.len() - 1] || node.op == "TensorListReserve" {
                    self.unproved.remove(node.op.as_str());
                }
            }
        }
        Ok(())
    }

    /// The axes of the graphs have sizes from 1 to 4, so a row axis and a fixed one often look alike.
    fn check_random_graphs(&mut self, op: &str, count: usize, rng: &mut Rng) {
        for round in 0..count {
            let mut drawing = Drawing::new(self.cpu, rng.fork());
            let Some(result) = (0..TRIES).find_map(|_| drawing.try_op(op)) else {
                // The differential cases cover an op that needs more than a random draw.
                if round > 30 && !self.unproved.contains(op) {
                    return;
                }
                continue;
            };
            // Each axis in turn is brought to the front, where a caller's rows must be.
            for (graph, row_shapes) in drawing.finish(result) {
                let mut arguments = |rows: usize| {
                    let shapes = row_shapes.iter().map(|row| [&[rows], &row[..]].concat());
                    Vec::from_iter(shapes.map(|shape| draw::tensor(rng, &shape)))
                };
                drop(self.check(&graph, &mut arguments));
            }
        }
    }
}

#[test]
fn whatever_is_proved_equals_its_calls_run_alone() {
    let (threads, budget) = (ComputePool::new(1).unwrap(), Memory::budget(u64::MAX));
    let cpu = &CpuContext::new(threads.pool().clone(), Default::default(), budget).unwrap();
    let rule = |op: &str| cpu.ops.get(op).unwrap().traits.rows;
    // `Assert` has no result to compare.
    let ops = cpu.ops.names().map(|(_, op)| op);
    let ops =
        BTreeSet::from_iter(ops.filter(|op| rule(op).is_some_and(|it| it != RowRule::Assert)));
    let (mut checker, rng) = (Checker { cpu, unproved: ops.clone() }, &mut Rng::with_seed(1));
    ragged::check(&mut checker, rng);
    forests::check(&mut checker, rng);
    prints::check(&mut checker, rng);
    #[cfg(feature = "text")]
    sentencepiece::check(&mut checker, rng);
    cases::check(&mut checker, rng);
    for op in ops {
        let count = match rule(op) {
            Some(RowRule::Ragged(_) | RowRule::EachElement | RowRule::Print) => 0,
            // These rules have many ops, and do not look at which.
            Some(RowRule::Elementwise | RowRule::FirstAxis { .. })
                if !checker.unproved.contains(op) =>
            {
                10
            }
            Some(RowRule::InnerAxes { .. } | RowRule::SameShape)
                if !checker.unproved.contains(op) =>
            {
                40
            }
            _ => GRAPHS_PER_OP,
        };
        checker.check_random_graphs(op, count, rng);
    }
    assert_eq!(checker.unproved, BTreeSet::new(), "these were never found to keep rows apart");
}
