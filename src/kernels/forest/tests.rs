//! Damaged forests. `tests/integration/forests.rs` compares sound ones with YDF.

use std::fs;

use fastrand::Rng;

use super::Loaded;
use super::fuzzing::{read, run_forest};
use crate::error::Code;
use crate::tensor::{Memory, Tensor};

/// The files of a forest of `make_forests.py`, in the order that `read` takes them.
fn files(forest: &str) -> Vec<Vec<u8>> {
    let assets = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/fixtures/models/forests/assets");
    let names = fs::read_dir(assets).unwrap().map(|file| file.unwrap().file_name());
    let mut names = Vec::from_iter(names.map(|name| name.into_string().unwrap()));
    names.retain(|name| name.starts_with(&format!("{forest}.")));
    let order = [".header", ".data_spec", "_header", ".nodes"];
    names.sort_by_key(|name| (order.iter().position(|part| name.contains(part)), name.clone()));
    names.iter().map(|name| fs::read(format!("{assets}/{name}")).unwrap()).collect()
}

fn slices(files: &[Vec<u8>]) -> Vec<&[u8]> {
    files.iter().map(Vec::as_slice).collect()
}

/// A forest of `make_forests.py`, as the constant that it is once the init op has run.
pub fn fixture(forest: &str) -> Tensor {
    read(&slices(&files(forest)), Memory::budget(u64::MAX)).unwrap()
}

#[test]
fn damage_anywhere_gives_an_error_or_a_forest_that_runs() {
    let (mut rng, mut refused, mut ran) = (Rng::with_seed(1), 0, 0);
    for sound in ["binary", "classes", "isolation", "votes", "oblique", "shards"].map(files) {
        for _ in 0..150 {
            let mut files = sound.clone();
            let file = rng.choice(&mut files).unwrap();
            let at = rng.usize(..file.len());
            match rng.u8(..4) {
                0 => file.truncate(at),
                1 => file[at] = rng.u8(..),
                _ => file[at] ^= 1 << rng.u8(..8),
            }
            match run_forest(&slices(&files)) {
                Ok(()) => ran += 1,
                Err(error) if error.code() == Code::Internal => panic!("{error}"),
                Err(_) => refused += 1,
            }
        }
    }
    assert!(refused > 100 && ran > 100, "{refused} were refused, and {ran} ran");
}

#[test]
fn a_file_of_nodes_that_is_cut_short_is_refused() {
    let mut files = files("binary");
    for len in (0..files[3].len()).rev().step_by(7) {
        files[3].truncate(len);
        let error = run_forest(&slices(&files)).unwrap_err();
        assert_eq!(error.code(), Code::DataLoss, "{error}");
    }
}

#[test]
fn a_forest_counts_against_the_budget_for_as_long_as_it_lives() {
    let (files, memory) = (files("votes"), Memory::budget(u64::MAX));
    let forest = read(&slices(&files), memory.clone()).unwrap();
    let nodes = &forest.opaque::<Loaded>().unwrap().forest.trees.nodes;
    assert!(memory.used() >= size_of_val(&nodes[..]) as u64);
    drop(forest);
    assert_eq!(memory.used(), 0);
    let error = read(&slices(&files), Memory::budget(memory.peak() - 1)).unwrap_err();
    assert_eq!(error.code(), Code::ResourceExhausted);
}
