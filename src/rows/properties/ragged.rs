//! Checks the functions of random text that `make_rows.py` and `make_tokenizers.py` write.

use fastrand::Rng;
use prost::Message;

use super::{Checker, run};
use crate::error::Code;
use crate::graph::{Attr, Library, Node, encode_dtype};
use crate::kernels::Table;
use crate::optimize::{Boundary, Folder, Inliner, Optimizer};
use crate::proto::GraphDef;
use crate::tensor::{Arena, DType, Tensor};

const ROUNDS: usize = 6;

/// What any table holds: the numbers up to 9, which `##5` may continue.
fn vocabulary() -> Tensor {
    let mut node = Node::new("table", "HashTableV2", &[]);
    node.attrs.set("key_dtype", Attr::Type(encode_dtype(DType::String)));
    node.attrs.set("value_dtype", Attr::Type(encode_dtype(DType::I64)));
    let keys = Tensor::from_strings([11], "0 1 2 3 4 5 6 7 8 9 ##5".split(' ')).unwrap();
    let (mut table, ids) = (Table::of(&node).unwrap(), Vec::from_iter(0..11i64).into());
    table.insert(&keys, &ids, &|bytes| Arena::default().reserve(bytes)).unwrap();
    table.is_filled = true;
    table.into_tensor()
}

pub fn check(checker: &mut Checker, rng: &mut Rng) {
    check_file(checker, rng, "ragged.pb");
    #[cfg(feature = "text")]
    check_file(checker, rng, "tokenizers.pb");
}

fn check_file(checker: &mut Checker, rng: &mut Rng, file: &str) {
    let file = format!("{}/tests/fixtures/models/{file}", env!("CARGO_MANIFEST_DIR"));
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
        let frozen = |_: &str| Ok(Some(vocabulary()));
        let mut folder =
            Folder::new(ops, cpu.simd, &cpu.pool, &cpu.budget, &frozen, all, &|_| false);
        let graph = folder.fold(inliner.subgraph(&def, &boundary).unwrap()).unwrap();
        match (0..ROUNDS).try_for_each(|_| checker.check(&graph, &mut sentences)) {
            // The checker passes over a graph that fails to run.
            Ok(()) if is_kept => {
                let error = run(cpu, &graph, &sentences(3)).err();
                wrong.extend(error.map(|error| format!("{name}: {error}")));
            }
            Err(error) if !is_kept && error.code() == Code::FailedPrecondition => {}
            verdict => wrong.push(format!("{name}: {verdict:?}")),
        }
    }
    assert!(wrong.is_empty(), "{wrong:#?}");
}
