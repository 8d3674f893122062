//! What the cases from tensorflow-text cannot show: damaged models, and the odds of random draws.

use std::collections::{BTreeMap, BTreeSet};

use fastrand::Rng;
use prost::Message;

use super::fuzzing::SentencepieceOps;
use super::proto::{Algorithm, Kind, ModelProto, Piece};
use super::*;
use crate::error::Code;
use crate::graph::{Attr, Attrs};
use crate::proto::GraphDef;

/// The models of the cases, in all three forms.
fn fixtures() -> BTreeSet<Vec<u8>> {
    let file = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/fixtures/ops/sentencepiece.pb");
    let graph = GraphDef::decode(&std::fs::read(file).unwrap()[..]).unwrap();
    let model = |attrs: Attrs| match (attrs.raw("model"), attrs.raw("value")) {
        (Some(Attr::Bytes(model)), _) => Some(model.clone()),
        (_, Some(Attr::Tensor(value))) => value.as_slice().ok().map(<[u8]>::to_vec),
        _ => None,
    };
    graph
        .node
        .iter()
        .filter_map(|node| model(Attrs::decode(&node.attr, &Attrs::default())))
        .collect()
}

fn model_of(algorithm: Algorithm, pieces: &[(&str, f32)]) -> ModelProto {
    let piece = |text: &str, score, kind: Kind| Piece {
        text: text.to_owned().into(),
        score,
        kind: Some(kind.into()),
    };
    let mut model = ModelProto::default();
    model.pieces.push(piece("<unk>", 0.0, Kind::Unknown));
    model.pieces.extend(pieces.iter().map(|&(text, score)| piece(text, score, Kind::Normal)));
    (model.trainer.algorithm, model.normalizer.adds_space) = (Some(algorithm.into()), Some(false));
    model
}

fn load(ops: &SentencepieceOps, model: &ModelProto) -> Result<Vec<Tensor>> {
    ops.call("SentencepieceOp", &[("model", Attr::Bytes(model.encode_to_vec()))], &[])
}

#[test]
fn damage_anywhere_gives_an_error_or_a_model_that_runs() {
    let (ops, mut rng) = (SentencepieceOps::new().unwrap(), Rng::with_seed(1));
    let (mut refused, mut ran) = (0, 0);
    for sound in fixtures() {
        for _ in 0..60 {
            let (mut model, at) = (sound.clone(), rng.usize(..sound.len()));
            match rng.u8(..4) {
                0 => model.truncate(at),
                1 => model[at] = rng.u8(..),
                _ => model[at] ^= 1 << rng.u8(..8),
            }
            let results = ops.try_all(&model, " The ﬁne  cat<x> 中é\u{301} ".as_bytes());
            for error in results.iter().filter_map(|result| result.as_ref().err()) {
                assert_ne!(error.code(), Code::Internal, "{error}");
            }
            *if results.iter().any(Result::is_ok) { &mut ran } else { &mut refused } += 1;
        }
    }
    assert!(refused > 100 && ran > 100, "{refused} were refused, and {ran} ran");
}

#[test]
fn a_faulty_model_is_refused_with_its_fault() {
    let (ops, long) = (SentencepieceOps::new().unwrap(), "a".repeat(8001));
    let unigram = |pieces: &[(&str, f32)]| model_of(Algorithm::Unigram, pieces);
    let (mut without_bytes, mut cut_rules) = (unigram(&[]), unigram(&[]));
    without_bytes.trainer.falls_back_to_bytes = true;
    cut_rules.normalizer.rules = Bytes::from_static(&[200, 0, 0, 0, 1]);
    for (model, fault) in [
        (ModelProto::default(), "one piece for unknown text"),
        (unigram(&[("a", -1.0), ("a", -2.0)]), "the piece \"a\" is there twice"),
        (unigram(&[("", -1.0)]), "is empty"),
        (unigram(&[(&long, -1.0)]), "limit of 8000 bytes"),
        (without_bytes, "256 byte pieces"),
        (cut_rules, "rules are cut short"),
    ] {
        let error = load(&ops, &model).unwrap_err();
        assert!(error.message().contains(fault), "{error}");
    }
}

#[test]
fn equal_models_share_their_memory() {
    let (ops, model) = (SentencepieceOps::new().unwrap(), model_of(Algorithm::Word, &[("w", 0.0)]));
    let handles = [(); 2].map(|()| load(&ops, &model).unwrap().remove(0));
    let [first, second] = handles.each_ref().map(|it| &it.opaque::<Handle>().unwrap().model);
    assert!(Arc::ptr_eq(first, second));
    drop(handles);
    assert!(Model::live(&model.encode_to_vec()).is_none());
}

/// Checks how often each sequence of ids is drawn for "abc", given weights that need not add up to 1.
#[track_caller]
fn assert_odds(model: &ModelProto, (size, alpha): (i32, f32), weights: &[(&[i32], f64)]) {
    const DRAWS: usize = 4000;
    let ops = SentencepieceOps::new().unwrap();
    let inputs = [vec![b"abc".to_vec(); DRAWS].into(), Tensor::scalar(size), Tensor::scalar(alpha)];
    let inputs = [&load(&ops, model).unwrap()[..], &inputs, &[false; 3].map(Tensor::scalar)];
    let outputs = ops.call("SentencepieceTokenizeOp", &[], &inputs).unwrap();
    let (ids, mut counts) = (outputs[0].words::<i32>(), BTreeMap::<_, f64>::new());
    for row in outputs[1].words::<i64>().windows(2) {
        *counts.entry(&ids[row[0] as usize..row[1] as usize]).or_default() += 1.0;
    }
    assert_eq!(counts.len(), weights.len(), "{counts:?}");
    let total: f64 = weights.iter().map(|(_, weight)| weight).sum();
    for (ids, weight) in weights {
        // This is more than six standard deviations.
        assert!((counts[ids] / DRAWS as f64 - weight / total).abs() < 0.05, "{counts:?}");
    }
}

#[test]
fn random_divisions_have_the_odds_that_the_model_gives_them() {
    let pieces = [("a", -1.0), ("b", -2.0), ("c", -1.0), ("ab", -1.0), ("bc", -2.0)];
    let (unigram, weight) =
        (model_of(Algorithm::Unigram, &pieces), |score: f64| (score / 2.0).exp());
    let all: [(&[i32], _); 3] =
        [(&[4, 3], weight(-2.0)), (&[1, 5], weight(-3.0)), (&[1, 2, 3], weight(-4.0))];
    assert_odds(&unigram, (-1, 0.5), &all);
    assert_odds(&unigram, (2, 0.5), &all[..2]);
    // "ab" is tried first, and "bc" only if that merge is left out.
    let dropped: [(&[i32], _); 3] = [(&[4, 3], 0.6), (&[1, 5], 0.4 * 0.6), (&[1, 2, 3], 0.4 * 0.4)];
    assert_odds(&model_of(Algorithm::Bpe, &pieces), (-1, 0.4), &dropped);
}
