//! Makes batches of the nodes in the ops' differential cases, which have valid inputs for every op.

use std::collections::HashMap;
use std::fs;

use fastrand::Rng;
use prost::Message;

use super::{Checker, call};
use crate::error::Result;
use crate::graph::{Graph, Library, Node, Port};
use crate::optimize::{Boundary, Inliner};
use crate::proto::GraphDef;
use crate::tensor::{DType, Tensor, with_word};

const NODES_PER_OP: usize = 4;
const MAX_ELEMENTS: usize = 2000;

pub fn check(checker: &mut Checker, rng: &mut Rng) {
    let files = fs::read_dir(concat!(env!("CARGO_MANIFEST_DIR"), "/tests/fixtures/ops")).unwrap();
    let mut files = Vec::from_iter(files.map(|file| file.unwrap().path()));
    files.retain(|file| file.extension().unwrap() == "pb");
    files.sort();
    let (cpu, mut seen) = (checker.cpu, HashMap::<String, usize>::new());
    for file in files {
        let def = GraphDef::decode(&fs::read(file).unwrap()[..]).unwrap();
        // The nodes inside TF1's loops and branches cannot be run one by one.
        if def.node.iter().any(|node| node.op == "Switch") {
            continue;
        }
        let has_rule = |op: &str| cpu.ops.get(op).is_some_and(|op| op.traits.rows.is_some());
        let targets = def.node.iter().filter(|node| has_rule(&node.op)).map(|node| &*node.name);
        let boundary = Boundary { targets: targets.collect(), ..Boundary::default() };
        let library = Library::of(&def).unwrap();
        let inliner = Inliner::new(&cpu.ops, &library, true, &cpu.budget).unwrap();
        let mut values = Vec::<Vec<Tensor>>::new();
        for node in inliner.subgraph(&def, &boundary).unwrap().nodes {
            let inputs = node.inputs.iter().map(|port| values[port.node].get(port.index).cloned());
            let is_small = |inputs: &Vec<Tensor>| inputs.iter().all(|it| it.len() <= MAX_ELEMENTS);
            let inputs = inputs.collect::<Option<Vec<_>>>().filter(is_small);
            let outputs = inputs.clone().and_then(|inputs| call(cpu, &node, inputs).ok());
            if let Some(inputs) = inputs.filter(|_| outputs.is_some() && has_rule(&node.op)) {
                let seen = seen.entry(node.op.clone()).or_default();
                *seen += 1;
                if *seen <= NODES_PER_OP || checker.unproved.contains(node.op.as_str()) {
                    check_node(checker, &node, &inputs, rng);
                }
            }
            values.push(outputs.unwrap_or_default());
        }
    }
}

/// Gives rows to the first input, then to the first two, and so on. An input gets them on its first
/// axis, or else on a new one.
fn check_node(checker: &mut Checker, node: &Node, inputs: &[Tensor], rng: &mut Rng) {
    let can_have_rows = |input: &&Tensor| {
        !input.is_empty() && !matches!(input.dtype(), DType::Variant | DType::Resource)
    };
    for count in 1..=inputs.iter().take_while(can_have_rows).count().min(4) {
        for keeps_first_axis in [false, true] {
            let mut graph = Graph::default();
            let mut ports = Vec::from_iter((0..count).map(|_| graph.add_parameter("x")));
            let constant =
                |input: &Tensor| Port::first(graph.add(Node::constant("c", input.clone())));
            ports.extend(inputs[count..].iter().map(constant));
            let id = graph.add(Node { inputs: ports.into(), after: Vec::new(), ..node.clone() });
            for index in 0..node.outputs {
                graph.results = vec![Port { node: id, index }];
                let mut arguments = |rows| {
                    let draw = |input| draw_rows(input, rows, keeps_first_axis, rng).unwrap();
                    inputs[..count].iter().map(draw).collect()
                };
                drop(checker.check(&graph, &mut arguments));
            }
        }
    }
}

/// Rows that are like the tensor's own, and some with their elements in another order.
fn draw_rows(like: &Tensor, rows: usize, keeps_first_axis: bool, rng: &mut Rng) -> Result<Tensor> {
    let row_shape = &like.shape()[usize::from(!keeps_first_axis).min(like.rank())..];
    let len = row_shape.iter().product::<usize>();
    let mut drawn = Tensor::zeros(like.dtype(), [&[rows], row_shape].concat()).unwrap();
    with_word!(like.dtype(), T => {
        for row in drawn.words_mut::<T>().chunks_mut(len) {
            row.clone_from_slice(&like.words::<T>()[rng.usize(..like.len() / len) * len..][..len]);
            if rng.bool() {
                rng.shuffle(row);
            }
        }
    });
    Ok(drawn)
}
