//! Whatever is proved must give, for joined calls, exactly what those calls give alone.
//!
//! The graphs are small and random, with axes of 1 to 4, so that a row axis and a fixed one often
//! have the same size. A node is kept if its kernel accepts it for one row.

mod draw;

use std::collections::BTreeSet;

use fastrand::Rng;

use super::Skeleton;
use super::rules::OPS;
use crate::cpu::CpuContext;
use crate::error::Result;
use crate::graph::{Attr, Graph, Node, Port};
use crate::kernels::Context;
use crate::pool::ComputePool;
use crate::tensor::{Arena, DType, Memory, Tensor};
use draw::Drawing;

const GRAPHS_PER_OP: usize = 120;
/// Most ops take only some ranks and dtypes, which are found by trying.
const TRIES: usize = 60;

fn call(cpu: &CpuContext, node: &Node, inputs: Vec<Tensor>) -> Result<Vec<Tensor>> {
    let kernel = cpu.ops.get(&node.op).unwrap().build(node, None)?;
    let arena = &mut Arena::default();
    Ok(Context::new(cpu.simd, &cpu.pool, arena).call(&kernel, inputs)?.into_vec())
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
    let mut values = arguments.iter().map(|argument| vec![argument.clone()]).collect();
    evaluate(cpu, graph, &mut values)?;
    Ok(values[graph.results[0].node][graph.results[0].index].clone())
}

fn join(cpu: &CpuContext, parts: impl Iterator<Item = Tensor>) -> Tensor {
    let inputs = Vec::from_iter(parts.chain([Tensor::scalar(0i32)]));
    let mut node = Node::new("join", "ConcatV2", &vec![Port::first(0); inputs.len()]);
    node.attrs.set("N", Attr::Int(inputs.len() as i64 - 1));
    call(cpu, &node, inputs).unwrap().remove(0)
}

/// Products add in another order for another number of rows.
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

/// Returns whether the graph was proved to have rows in its result.
fn check(cpu: &CpuContext, rng: &mut Rng, graph: &Graph, row_shapes: &[Vec<usize>]) -> bool {
    let mut draw = |rows: usize| {
        Vec::from_iter(
            row_shapes.iter().map(|row| draw::tensor(rng, &[&[rows], &row[..]].concat())),
        )
    };
    let calls = [draw(1), draw(2), draw(1), draw(3)];
    let example = Vec::from_iter(calls[0].iter().map(|argument| (argument.clone(), true)));
    let Ok(layout) = Skeleton::new(graph.clone()).prove(cpu, &example) else { return false };
    // Other values may hold an index that is out of range.
    let alone = calls.iter().map(|arguments| run(cpu, graph, arguments));
    let Ok(alone) = alone.collect::<Result<Vec<_>>>() else { return false };
    let story = || {
        let line = |node: &Node| format!("{} {:?} {:?}\n", node.op, node.inputs, node.attrs);
        format!("rows of {row_shapes:?}\n{}", String::from_iter(graph.nodes.iter().map(line)))
    };
    for count in 2..=calls.len() {
        let column = |at: usize| join(cpu, calls[..count].iter().map(|it| it[at].clone()));
        let arguments = Vec::from_iter((0..row_shapes.len()).map(column));
        let got = run(cpu, graph, &arguments).unwrap_or_else(|it| panic!("{it}\n{}", story()));
        let is_right = match layout[0] {
            None => alone.iter().all(|want| is_close(&got, want)),
            Some(share) => {
                got.shape()[0] == share * arguments[0].shape()[0]
                    && is_close(&got, &join(cpu, alone[..count].iter().cloned()))
            }
        };
        assert!(is_right, "{got:?} for {alone:?}\n{}", story());
    }
    layout[0].is_some()
}

#[test]
fn whatever_is_proved_equals_its_calls_run_alone() {
    let threads = ComputePool::new(1).unwrap();
    let cpu =
        &CpuContext::new(threads.pool().clone(), Default::default(), Memory::budget(u64::MAX))
            .unwrap();
    let rng = &mut Rng::with_seed(1);
    let ops = OPS.iter().flat_map(|(_, ops)| ops.split_whitespace());
    let mut unproved = BTreeSet::from_iter(ops.chain(draw::OTHER_OPS));
    for op in unproved.clone() {
        // The elementwise ops are many, and share one rule.
        let is_elementwise = super::rules::is_among(op, OPS[0].1);
        for round in 0..GRAPHS_PER_OP * if is_elementwise { 1 } else { 4 } {
            if is_elementwise && round >= GRAPHS_PER_OP / 8 && !unproved.contains(op) {
                break;
            }
            let mut drawing = Drawing::new(cpu, rng.fork());
            let Some(result) = (0..TRIES).find_map(|_| drawing.try_op(op)) else { continue };
            // Each axis in turn is brought to the front, where a caller's rows must be.
            for (graph, row_shapes) in drawing.finish(result) {
                if check(cpu, rng, &graph, &row_shapes) {
                    unproved.remove(op);
                }
            }
        }
    }
    assert_eq!(unproved, BTreeSet::new(), "these were never found to keep rows apart");
}
