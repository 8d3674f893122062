//! Checks the functions of random text in `ragged.pb`, which `make_rows.py` writes.

use fastrand::Rng;
use prost::Message;

use super::Checker;
use crate::error::Code;
use crate::graph::Library;
use crate::optimize::{Boundary, Folder, Inliner, Optimizer};
use crate::proto::GraphDef;
use crate::tensor::Tensor;

const ROUNDS: usize = 6;

pub fn check(checker: &mut Checker, rng: &mut Rng) {
    let file = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/fixtures/models/ragged.pb");
    let def = GraphDef::decode(&std::fs::read(file).unwrap()[..]).unwrap();
    let (cpu, library, mut wrong) = (checker.cpu, Library::of(&def).unwrap(), Vec::new());
    let mut sentences = |rows: usize| {
        let mut sentence = || {
            let words = (0..rng.usize(..5)).map(|_| rng.u8(..30).to_string());
            Vec::from_iter(words).join(" ").into_bytes()
        };
        vec![Tensor::from(Vec::from_iter((0..rows).map(|_| sentence())))]
    };
    for name in def.node.iter().map(|node| node.name.as_str()) {
        let is_kept = match name.split_once('_') {
            Some(("kept", _)) => true,
            Some(("mixed", _)) => false,
            _ => continue,
        };
        let boundary = Boundary { feeds: vec!["text"], fetches: vec![name], ..Boundary::default() };
        let inliner = Inliner::new(&cpu.ops, &library, true, &cpu.budget).unwrap();
        let (ops, all) = (&cpu.ops, Optimizer::all());
        let mut folder =
            Folder::new(ops, cpu.simd, &cpu.pool, &cpu.budget, &|_| Ok(None), all, &|_| false);
        let graph = folder.fold(inliner.subgraph(&def, &boundary).unwrap()).unwrap();
        match (0..ROUNDS).try_for_each(|_| checker.check(&graph, &mut sentences)) {
            Ok(()) if is_kept => {}
            Err(error) if !is_kept && error.code() == Code::FailedPrecondition => {}
            verdict => wrong.push(format!("{name}: {verdict:?}")),
        }
    }
    assert!(wrong.is_empty(), "{wrong:#?}");
}
