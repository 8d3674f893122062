//! The modules are written by `tests/fixtures/scripts/make_stablehlo.py`.

use std::collections::HashSet;
use std::fs;
use std::sync::Arc;

use num_complex::Complex;

use super::cursor::Cursor;
use super::ir::Function;
use super::{Attr, Module, Op, Region, Type, ValueId, read};
use crate::error::{Code, Error, Result};
use crate::tensor::{DType, Memory, Tensor};

const VERSIONS: [&str; 8] =
    ["0.9.0", "0.10.0", "0.12.0", "0.14.0", "0.15.0", "1.0.0", "1.10.0", "1.27.0"];

fn fixture(name: &str) -> Vec<u8> {
    fs::read(format!("{}/tests/fixtures/stablehlo/{name}.bc", env!("CARGO_MANIFEST_DIR"))).unwrap()
}

fn decode(bytes: &[u8]) -> Result<Module> {
    read(bytes, &Memory::budget(1 << 20))
}

fn samples() -> impl Iterator<Item = Module> {
    VERSIONS.iter().map(|version| decode(&fixture(&format!("sample_{version}"))).unwrap())
}

fn names(ops: &[Op]) -> Vec<&str> {
    ops.iter().map(|op| &*op.name).collect()
}

fn replaced(mut bytes: Vec<u8>, old: &[u8], new: &[u8]) -> Vec<u8> {
    let at = memchr::memmem::find(&bytes, old).unwrap();
    bytes[at..at + old.len()].copy_from_slice(new);
    bytes
}

#[track_caller]
fn assert_error(error: &Error, code: Code, parts: &[&str]) {
    assert!(error.code() == code && parts.iter().all(|p| error.message().contains(p)), "{error}");
}

/// Checks that each value has a type, and is defined once and before its uses.
fn assert_well_formed(module: &Module) {
    fn check(region: &Region, visible: &mut Vec<ValueId>, all: &mut HashSet<ValueId>) {
        let outer = visible.len();
        assert!(region.arguments.iter().all(|&value| all.insert(value)));
        visible.extend(&region.arguments);
        for op in &region.ops {
            assert!(op.operands.iter().all(|value| visible.contains(value)));
            op.regions.iter().for_each(|region| check(region, visible, all));
            assert!(op.results.iter().all(|&value| all.insert(value)));
            visible.extend(&op.results);
        }
        assert!(region.results.iter().all(|value| visible.contains(value)));
        visible.truncate(outer);
    }
    let mut all = HashSet::new();
    module.functions.values().for_each(|function| check(&function.body, &mut Vec::new(), &mut all));
    assert!(all.iter().all(|&value| value < module.types.len()));
}

#[test]
fn varints_of_every_length_are_read() {
    for more in 0..8 {
        let largest = (1u64 << (7 * (more + 1))) - 1;
        let bytes = ((largest << 1 | 1) << more).to_le_bytes();
        assert_eq!(Cursor::new(&bytes[..=more]).varint().unwrap(), largest);
    }
    assert_eq!(
        Cursor::new(&[0, 255, 255, 255, 255, 255, 255, 255, 255]).signed().unwrap(),
        i64::MIN
    );
}

#[test]
fn an_aligned_section_starts_after_its_padding() {
    let (id, contents) =
        Cursor::new(&[0x85, 3, 17, 0xcb, 0xcb, 0xcb, 0xcb, 0xcb, 9]).section().unwrap();
    assert_eq!((id, contents.rest()), (5, &[9][..]));
}

#[test]
fn every_version_gives_the_same_ops() {
    for module in samples() {
        assert_well_formed(&module);
        let Function { body, argument_attrs } = &module.functions["main"];
        assert_eq!(argument_attrs[0].text("jax.global_constant").unwrap(), "b");
        assert_eq!(names(&body.ops), ["constant", "dot_general", "while"]);
        let (&[x, n], [weights, dot, repeat]) = (&body.arguments[..], &body.ops[..]) else {
            panic!("{body:?}")
        };
        assert_eq!(dot.operands, [x, weights.results[0]]);
        assert_eq!(dot.attrs.ints("lhs_contracting_dimensions").unwrap(), [1]);
        assert_eq!(dot.attrs.ints("rhs_batching_dimensions").unwrap(), [0; 0]);
        assert_eq!(*module.types[dot.results[0]], Type::Tensor(DType::F32, vec![None, Some(2)]));
        assert_eq!(body.results, [repeat.results[1], repeat.results[0]]);

        let [condition, step] = &repeat.regions[..] else { panic!("{repeat:?}") };
        assert_eq!(condition.ops[0].operands, [condition.arguments[0], n]);
        assert_eq!(condition.ops[0].attrs.text("comparison_direction").unwrap(), "GE");
        assert_eq!(step.ops[0].attrs.text("callee").unwrap(), "twice");
        assert_eq!(step.results, [step.ops[0].results[0], x]);
        assert_eq!(names(&module.functions["twice"].body.ops), ["add"]);
    }
}

#[test]
fn every_version_gives_the_same_types() {
    let pair = Type::Tensor(DType::U16, vec![Some(2)]);
    let expected = [
        Type::Token,
        Type::Tuple(vec![Arc::new(pair), Arc::new(Type::Tuple(Vec::new()))]),
        Type::Other("a tensor of f8E4M3FN".into()),
        Type::Tensor(DType::Complex128, vec![Some(3)]),
        Type::Tensor(DType::I64, vec![Some(2)]),
    ];
    for module in samples() {
        let arguments = &module.functions["types"].body.arguments;
        let types: Vec<_> = arguments.iter().map(|&value| (*module.types[value]).clone()).collect();
        assert_eq!(types, expected);
    }
}

#[test]
fn every_version_gives_the_same_attributes() {
    for module in samples() {
        let attrs = &module.functions["attributes"].body.ops[0].attrs;
        let ints = ["small", "medium", "large", "unsigned"].map(|name| attrs.int(name).unwrap());
        assert_eq!(ints, [-3, -70000, i64::MIN, 200]);
        let floats = ["single", "double", "half"].map(|name| attrs.float(name).unwrap());
        assert_eq!(floats, [-1.5, 0.1, 0.5]);
        assert!(attrs.flag("flag").unwrap() && !attrs.flag("has_side_effect").unwrap());
        let Some(Attr::Dictionary(nested)) = attrs.get("nested") else { panic!("{attrs:?}") };
        let Some(Attr::Array(list)) = nested.get("list") else { panic!("{nested:?}") };
        assert!(matches!(&list[..], [Attr::Int(1), Attr::Text(text)] if **text == *b"two"));

        assert_eq!(attrs.ints("bits").unwrap(), [1, 0, 0, 1, 1, 0, 1, 0, 1]);
        assert_eq!(attrs.ints("few").unwrap(), [1, 0, 0]);
        assert_eq!(attrs.ints("all").unwrap(), [1; 20]);
        assert_eq!(attrs.ints("none").unwrap(), [0; 3]);
        assert!(matches!(attrs.get("narrow"), Some(Attr::Other)));
        for (name, shape, values) in [
            ("splat", &[100_000, 100_000][..], Tensor::scalar(7i16)),
            ("empty", &[0, 3], Tensor::zeros(DType::F32, [0, 3]).unwrap()),
            ("complex", &[], Tensor::scalar(Complex::new(1f32, -2.0))),
        ] {
            let found = attrs.get(name);
            assert!(
                matches!(found, Some(Attr::Tensor(s, v)) if s == shape && *v == values),
                "{name}"
            );
        }
    }
}

#[test]
fn ops_of_other_dialects_keep_their_prefix() {
    let module = decode(&fixture("sharded")).unwrap();
    let (ops, cast) = (&module.functions["main"].body.ops, "builtin.unrealized_conversion_cast");
    assert_eq!(names(ops), [cast, "sdy.sharding_constraint", cast, "not"]);
    assert_eq!(*module.types[ops[1].results[0]], Type::Tensor(DType::U8, vec![Some(4)]));
}

#[test]
fn a_constant_counts_once_against_the_budget_while_it_lives() {
    let budget = Memory::budget(1500);
    let module = read(&fixture("weights"), &budget).unwrap();
    for op in &module.functions["main"].body.ops {
        assert_eq!(op.attrs.ints("value").unwrap(), (0..256).collect::<Vec<_>>());
    }
    assert_eq!(budget.used(), 1024);
    assert_eq!(read(&fixture("weights"), &budget).unwrap_err().code(), Code::ResourceExhausted);
    drop(module);
    assert_eq!(budget.used(), 0);
}

#[test]
fn a_newer_producer_is_refused_only_for_what_is_new() {
    let newer = replaced(fixture("sample_1.27.0"), b"_v1.27.0", b"_v9.99.0");
    assert_eq!(decode(&newer).unwrap().functions.len(), 4);
    for (old, new, what) in [
        (&b"add_v1"[..], &b"add_v7"[..], "the op add_v7"),
        (b"ML\xefR\x0d", b"ML\xefR\x0f", "version 7 of MLIR bytecode"),
    ] {
        let error = decode(&replaced(newer.clone(), old, new)).unwrap_err();
        assert_error(&error, Code::Unimplemented, &[what, "StableHLO 9.99.0", "older JAX"]);
    }
}

#[test]
fn nesting_is_limited() {
    assert_well_formed(&decode(&fixture("regions_64")).unwrap());
    for (name, limit) in
        [("regions_65", "of 64"), ("arrays_40", "of 32"), ("tuples_16", "of 65536")]
    {
        let error = decode(&fixture(name)).map(drop).unwrap_err();
        assert_error(&error, Code::ResourceExhausted, &[limit]);
    }
}

#[test]
fn a_truncated_module_is_refused() {
    for version in VERSIONS {
        let bytes = fixture(&format!("sample_{version}"));
        for len in 0..bytes.len() {
            assert_eq!(decode(&bytes[..len]).unwrap_err().code(), Code::InvalidArgument, "{len}");
        }
    }
}

#[test]
fn a_damaged_module_is_refused_or_well_formed() {
    let mut random = fastrand::Rng::with_seed(0);
    let mut messages = HashSet::new();
    for name in ["sample_0.9.0", "sample_1.27.0", "sharded"] {
        let bytes = fixture(name);
        for at in 0..bytes.len() {
            for byte in [bytes[at] ^ 2, random.u8(..)] {
                let mut bytes = bytes.clone();
                bytes[at] = byte;
                match decode(&bytes) {
                    Ok(module) => assert_well_formed(&module),
                    Err(error) => drop(messages.insert(error.message().to_owned())),
                }
            }
        }
    }
    for part in ["before it is defined", "the type numbered", "the attribute numbered", "deeper"] {
        assert!(messages.iter().any(|message| message.contains(part)), "{part}");
    }
}

#[test]
#[ignore = "needs a checkout of openxla/stablehlo in STABLEHLO_CHECKOUT"]
fn the_artifacts_of_every_release_are_read() {
    let folder = format!("{}/stablehlo/tests/vhlo", std::env::var("STABLEHLO_CHECKOUT").unwrap());
    let paths = fs::read_dir(folder).unwrap().map(|entry| entry.unwrap().path());
    let paths: Vec<_> = paths.filter(|path| path.extension() == Some("bc".as_ref())).collect();
    assert!(paths.len() > 30);
    for path in paths {
        let module = decode(&fs::read(&path).unwrap());
        if path.ends_with("invalid_vhlo_future.mlir.bc") {
            assert_error(&module.unwrap_err(), Code::Unimplemented, &["constant_v99", "2.0.0"]);
        } else {
            let module = module.unwrap_or_else(|error| panic!("{path:?}: {error}"));
            assert!(!module.functions.is_empty(), "{path:?}");
            assert_well_formed(&module);
        }
    }
}
