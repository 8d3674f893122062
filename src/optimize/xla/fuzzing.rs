//! The way in to the reader and the translation, for the target in `.fuzz/`.

use std::sync::LazyLock;

use super::emit::type_attr;
use super::{NEWEST_VERSION, translate};
use crate::error::Result;
use crate::graph::{Attr, Node, Port};
use crate::kernels::Registry;
use crate::stablehlo::{self, Type};
use crate::tensor::Memory;

static OPS: LazyLock<Registry> = LazyLock::new(Registry::builtin);

/// Translates a module as if a node called it with the inputs that it declares.
pub fn translate_stablehlo(bytes: &[u8]) -> Result<()> {
    let budget = Memory::budget(16 << 20);
    let module = stablehlo::read(bytes, &budget)?;
    let arguments = module.functions.get("main").into_iter().flat_map(|main| &main.body.arguments);
    let dtypes = Vec::from_iter(arguments.filter_map(|&id| match *module.types[id] {
        Type::Tensor(dtype, _) => Some(type_attr(dtype)),
        _ => None,
    }));
    let are_weights = Vec::from_iter((0..dtypes.len()).map(|at| at % 2 == 1));
    let mut node =
        Node::new("call", "XlaCallModule", &vec![Port { node: 0, index: 0 }; dtypes.len()]);
    node.attrs.set("module", Attr::Bytes(bytes.into()));
    node.attrs.set("version", Attr::Int(NEWEST_VERSION));
    node.attrs.set("Tin", Attr::List(dtypes));
    translate(&OPS, &node, &are_weights, &budget, &mut budget.reserve(0)?).map(drop)
}
