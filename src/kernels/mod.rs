//! The CPU kernels, by family. They know nothing of actors or futures.
//!
//! `base` and `simd` serve all the families. Each family registers its own ops.

mod array;
mod base;
mod carriers;
mod features;
mod forest;
mod image;
mod linalg;
mod math;
mod nn;
mod random;
mod rowwise;
mod signal;
mod simd;
mod sparse;
mod state;
mod text;
#[cfg(feature = "text")]
mod tokenize;

pub use array::{List, list, list_footprint, reshape};
pub use base::{
    Args, Carries, Context, DryRun, Evaluator, IsCancelled, Kernel, Loop, Op, Operand, Registry,
    Setup, Tally, Variables, kernel, resolve_axis,
};
#[cfg(fuzzing)]
pub use forest::fuzzing::run_forest;
#[cfg(test)]
pub use forest::tests::fixture as forest_fixture;
pub use linalg::{
    Attention, Axes, BatchedProduct, MatMul, Quantized, ScoreStep, TILE_ROWS, quantize,
};
pub use math::{Activation, Binary, ScalarOp};
pub use nn::{FusedContraction, Fusion, Weights};
pub use rowwise::{FusedRowwise, RowwisePlan, TinyValues};
pub use simd::{Denormals, Simd};
#[cfg(test)]
pub use state::update;
pub use state::{Table, is_unsupported_writer};
#[cfg(feature = "remote")]
pub use text::{combine_hashes, murmur};
#[cfg(all(fuzzing, feature = "text"))]
pub use tokenize::{SentencepieceOps, fuzzing::run_tokenizer};

// The PJRT lowerings use these, so that they agree with the kernels.
#[cfg(feature = "pjrt")]
pub use {
    array::{partial_shape, python_slice},
    base::{size, sizes},
    image::ResizeGrid,
    math::{DEFAULT_LEAK, SELU_ALPHA, SELU_SCALE},
    nn::DEFAULT_EPSILON,
};

impl Registry {
    /// Every built-in op.
    pub fn builtin() -> Self {
        let mut ops = Self::default();
        for register in [
            math::register,
            linalg::register,
            signal::register,
            array::register,
            sparse::register,
            nn::register,
            image::register,
            text::register,
            #[cfg(feature = "text")]
            tokenize::register,
            random::register,
            state::register,
            forest::register,
            carriers::register,
        ] {
            register(&mut ops);
        }
        features::TEXT.register_if_disabled(&mut ops);
        ops.keep_unsendable_ops_on_client();
        ops
    }
}

#[cfg(test)]
mod tests {
    use std::collections::{BTreeMap, BTreeSet};
    use std::fs;

    use prost::Message;

    use super::*;
    use crate::proto::{FunctionDef, GraphDef, SavedModel};

    const PROJECT: &str = env!("CARGO_MANIFEST_DIR");

    #[test]
    fn every_op_has_a_case_from_tensorflow() {
        let read = |path: &str| fs::read(format!("{PROJECT}/tests/fixtures/{path}")).unwrap();
        let families = fs::read_dir(format!("{PROJECT}/tests/fixtures/ops"))
            .unwrap()
            .map(|file| file.unwrap().path());
        let families =
            families.filter(|path| path.extension().is_some_and(|extension| extension == "pb"));
        let mut graphs: Vec<_> =
            families.map(|path| GraphDef::decode(&fs::read(path).unwrap()[..]).unwrap()).collect();
        for model in ["toolbox", "classic", "leftovers", "forests"] {
            let model = SavedModel::decode(&read(&format!("models/{model}/saved_model.pb"))[..]);
            graphs.extend(model.unwrap().meta_graphs.remove(0).graph_def);
        }

        let ops = Registry::builtin();
        let mut untested: BTreeSet<_> = ops.names().map(|(_, name)| name).collect();
        for graph in graphs {
            let functions = graph.library.into_iter().flat_map(|library| library.function);
            for node in functions
                .flat_map(|bytes| FunctionDef::decode(bytes).unwrap().node_def)
                .chain(graph.node)
            {
                untested.remove(node.op.as_str());
            }
        }
        assert_eq!(untested, BTreeSet::new());
    }

    /// With `UPDATE_DOCS=1` in the environment, this writes the table.
    #[test]
    fn the_docs_list_exactly_the_registered_ops() {
        let (ops, mut families) = (Registry::builtin(), BTreeMap::<_, BTreeSet<_>>::new());
        for (family, name) in ops.names() {
            families.entry(family).or_default().insert(format!("`{name}`"));
        }
        let rows = families
            .into_iter()
            .map(|(family, names)| format!("| {family} | {} |\n", Vec::from_iter(names).join(" ")));
        let table = format!(
            "There are {} ops.\n\n| Family | Ops |\n| --- | --- |\n{}",
            ops.names().count(),
            String::from_iter(rows)
        );
        let path = format!("{PROJECT}/docs/ops.md");
        let page = fs::read_to_string(&path).unwrap();
        let (before, rest) = page.split_once("## Kernels\n\n").unwrap();
        let (written, after) = rest.split_once("\n## ").unwrap();
        if std::env::var_os("UPDATE_DOCS").is_some() {
            return fs::write(path, format!("{before}## Kernels\n\n{table}\n## {after}")).unwrap();
        }
        assert!(written == table, "docs/ops.md is out of date; run this test with UPDATE_DOCS=1");
    }
}
