//! The decision forests of YDF and TensorFlow Decision Forests.
//!
//! The init op reads a forest from the model's assets into the cell behind a handle. Like a table
//! that nothing else writes, the forest is then a constant.

mod condition;
mod features;
mod files;
#[cfg(any(test, fuzzing))]
pub mod fuzzing;
mod header;
mod model;
mod proto;
mod read;
#[cfg(test)]
pub mod tests;
mod trees;

use std::sync::Arc;

use features::Batch;
use files::Reader;
use model::Forest;

use super::base::{Args, Context, Kernel, Outputs, Registry, Setup, kernel, kernel_with_outputs};
use super::state::cell;
use super::text::strings::scalar;
use crate::error::{Result, bail, ensure, error};
use crate::files::Assets;
use crate::graph::{Node, RaggedRule, ResourceUse};
use crate::tensor::{DType, Reservation, Tensor, Variable};

/// The forest's input among those of an inference op.
const FOREST: u8 = 6;

/// A forest as a tensor holds it.
struct Loaded {
    forest: Forest,
    _charge: Reservation,
}

struct Handle(Arc<Variable>);

pub fn register(ops: &mut Registry) {
    ops.begin_family("Decision forests");
    ops.add("SimpleMLCreateModelResource", 0, |setup| {
        let handle = Tensor::from_opaque(DType::Resource, Arc::new(Handle(cell(setup)?)));
        kernel(move |_, _| Ok(handle.clone()))
    })
    .hints(&["shared_name"])
    .uses_resource(ResourceUse::DeclaresTable);
    ops.add("SimpleMLLoadModelFromPathWithHandle", 2, load)
        .hints(&["allow_slow_inference"])
        .outputs(&[])
        .with_effects()
        .uses_resource(ResourceUse::Other)
        .reads_assets();
    ops.add("SimpleMLInferenceOpWithHandle", 7, |setup| {
        let width: usize = setup.get("dense_output_dim")?;
        kernel_with_outputs(move |args, cx| {
            infer(args, &|forest, batch| {
                let names = &forest.columns;
                ensure!(
                    names.len() == width,
                    "the forest has {} outputs, not {width}",
                    names.len()
                );
                let names = cx.collect(&[width], names.iter().cloned())?;
                Ok([forest.predict(batch, cx)?, names].into_iter().collect())
            })
        })
    })
    .outputs(&["dense_predictions", "dense_col_representation"])
    .reads_resource_at(FOREST, "SimpleMLInferenceOpWithHandle")
    .keeps_ragged_rows_apart(RaggedRule::Forest);
    ops.add("SimpleMLInferenceLeafIndexOpWithHandle", 7, |_| {
        kernel_with_outputs(|args, cx| {
            infer(args, &|forest, batch| Ok([forest.find_leaves(batch, cx)?].into()))
        })
    })
    .reads_resource_at(FOREST, "SimpleMLInferenceLeafIndexOpWithHandle")
    .keeps_ragged_rows_apart(RaggedRule::Forest);
    // These forms name their forest in an attribute, and get a handle as a graph is imported.
    for old in ["SimpleMLLoadModelFromPath", "SimpleMLInferenceOp"] {
        ops.alias(old, &format!("{old}WithHandle"));
    }
}

fn load(setup: &Setup) -> Result<Kernel> {
    let Ok(assets) = setup.get::<&Tensor>(Node::ASSETS).cloned() else {
        bail!(Unimplemented, "only a loaded model can read files")
    };
    let prefix = setup.get_or("file_prefix", "")?.to_owned();
    let output_types: Vec<&str> = setup.get_or("output_types", Vec::new())?;
    if let Some(other) = output_types.iter().find(|&&it| it != "LEAVES") {
        bail!(Unimplemented, "the output type {other:?} is not supported")
    }
    let finds_leaves = !output_types.is_empty();
    kernel_with_outputs(move |args, cx| {
        let (Handle(cell), path) = (args[0].as_resource()?, scalar(&args[1])?);
        let assets: &Assets = assets.as_resource()?;
        let folder = |name: &str, read: &mut Reader| {
            let file = assets.get(&[path, b"/", prefix.as_bytes(), name.as_bytes()].concat())?;
            file.read_at(0, file.len, |reader| read(file.len, reader))
        };
        let forest = read_into_tensor(&folder, finds_leaves, cx)?;
        cell.replace(Some(forest));
        Ok(Outputs::new())
    })
}

fn read_into_tensor(folder: &files::Folder, finds_leaves: bool, cx: &Context) -> Result<Tensor> {
    // Even a small file may be slow to arrive.
    cx.may_block()?;
    let (forest, _charge) = Forest::read(folder, finds_leaves, cx)?;
    Ok(Tensor::from_opaque(DType::Resource, Arc::new(Loaded { forest, _charge })))
}

fn infer(args: &Args, run: &dyn Fn(&Forest, &Batch) -> Result<Outputs>) -> Result<Outputs> {
    let input = &args[FOREST.into()];
    let value = match input.opaque() {
        Some(Handle(cell)) => cell.get(),
        None => Some(input.clone()),
    };
    let value = value.ok_or_else(|| {
        error!(FailedPrecondition, "the forest has not been loaded; the init op must load it")
    })?;
    let Some(Loaded { forest, .. }) = value.opaque() else {
        bail!(InvalidArgument, "expected a forest, got {}", value.summary())
    };
    run(forest, &Batch::new(&forest.layout, args)?)
}
