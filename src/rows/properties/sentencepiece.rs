//! Checks the round trips among SentencePiece's cases, whose ops take a model before their rows.

use fastrand::Rng;
use prost::Message;

use super::Checker;
use crate::graph::Library;
use crate::optimize::{Boundary, Inliner};
use crate::proto::GraphDef;
use crate::tensor::Tensor;

pub fn check(checker: &mut Checker, rng: &mut Rng) {
    let file = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/fixtures/ops/sentencepiece.pb");
    let def = GraphDef::decode(&std::fs::read(file).unwrap()[..]).unwrap();
    let (cpu, library) = (checker.cpu, Library::of(&def).unwrap());
    let mut sentences = |rows: usize| {
        let mut sentence =
            || Vec::from_iter((0..rng.usize(..9)).flat_map(|_| rng.choice(*b"the ca")));
        vec![Tensor::from(Vec::from_iter((0..rows).map(|_| sentence())))]
    };
    let cases = def.node.iter().filter_map(|node| node.name.strip_suffix("/in0"));
    for case in cases.filter(|case| case.starts_with("round_trip")) {
        let [text, result] = ["in0", "out0"].map(|name| format!("{case}/{name}"));
        let boundary =
            Boundary { feeds: vec![&text], fetches: vec![&result], ..Boundary::default() };
        let inliner = Inliner::new(&cpu.ops, &library, true, &cpu.budget).unwrap();
        checker.check(&inliner.subgraph(&def, &boundary).unwrap(), &mut sentences).unwrap();
    }
}
