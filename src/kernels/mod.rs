//! The CPU kernels, by family. They know nothing of actors or futures.
//!
//! `base` and `simd` serve all the families. Each family registers its own ops.

mod array;
mod base;
mod linalg;
mod math;
mod nn;
mod simd;
mod state;

pub use base::{Args, Context, Kernel, Operand, Registry, Setup, Variables};
pub use math::Activation;
pub use nn::{Affine, Fusion, Product};
pub use simd::Simd;

impl Registry {
    /// Every built-in op.
    pub fn builtin() -> Self {
        let mut ops = Self::default();
        for register in
            [array::register, math::register, linalg::register, nn::register, state::register]
        {
            register(&mut ops);
        }
        ops
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;
    use std::fs;

    use prost::Message;

    use super::*;
    use crate::proto::{FunctionDef, GraphDef, SavedModel};

    const PROJECT: &str = env!("CARGO_MANIFEST_DIR");

    #[test]
    fn every_op_has_a_case_from_tensorflow() {
        let read = |path: &str| fs::read(format!("{PROJECT}/tests/fixtures/{path}")).unwrap();
        let index = String::from_utf8(read("ops/index.txt")).unwrap();
        let families: BTreeSet<_> =
            index.lines().filter_map(|line| line.split(' ').next()).collect();
        let mut graphs: Vec<_> = families
            .iter()
            .map(|family| GraphDef::decode(&read(&format!("ops/{family}.pb"))[..]).unwrap())
            .collect();
        graphs.extend(
            SavedModel::decode(&read("models/toolbox/saved_model.pb")[..])
                .unwrap()
                .meta_graphs
                .remove(0)
                .graph_def,
        );

        let ops = Registry::builtin();
        let mut untested: BTreeSet<_> = ops.names().collect();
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

    #[test]
    fn the_docs_list_exactly_the_registered_ops() {
        let page = fs::read_to_string(format!("{PROJECT}/docs/ops.md")).unwrap();
        let table = page.split("\n## ").find(|section| section.starts_with("Kernels")).unwrap();
        let listed: BTreeSet<_> = table.split('`').skip(1).step_by(2).collect();
        let ops = Registry::builtin();
        let registered: BTreeSet<_> = ops.names().collect();
        assert_eq!(
            listed.symmetric_difference(&registered).collect::<Vec<_>>(),
            Vec::<&&str>::new()
        );
    }
}
