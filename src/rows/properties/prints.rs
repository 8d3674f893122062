//! Checks `PrintV2`, which has no result of its own, beside the rows that it prints.

use fastrand::Rng;

use super::{Checker, draw};
use crate::graph::{Graph, Node, Port};

pub fn check(checker: &mut Checker, rng: &mut Rng) {
    let mut graph = Graph::default();
    let rows = graph.add_parameter("x");
    let mut add = |op: &str, input: Port, outputs: usize| {
        let mut node = Node { outputs, ..Node::new(op, op, &[input]) };
        checker.cpu.ops.resolve(&mut node);
        graph.add(node)
    };
    // The text mixes all the rows, but no caller sees it.
    let text = Port::first(add("StringFormat", rows, 1));
    let (print, result) = (add("PrintV2", text, 0), add("Neg", rows, 1));
    (graph.targets, graph.results) = (vec![print], vec![Port::first(result)]);
    checker.check(&graph, &mut |rows| vec![draw::tensor(rng, &[rows, 2])]).unwrap();
}
