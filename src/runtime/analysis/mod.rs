//! All that can be learnt of a model without reading its weights or involving a device.

mod import;
mod source;

use std::sync::Arc;

use prost::Message;

use super::context::RuntimeContext;
use super::info::{ModelInfo, TensorSpec, VariableInfo};
use crate::error::Result;
use crate::files::Snapshot;
use crate::optimize::{Optimizer, Precision, Saved, Usage};
use crate::saved_model::{Location, MetaGraph, ModelFiles};
use crate::tensor::PartialShape;

pub use import::{ImportedFunction, InitOp};
pub use source::ModelSource;

/// Which model to read, and how to import it.
#[derive(Clone, Debug)]
pub struct ImportOptions {
    pub location: Location,
    pub has_constant_variables: bool,
    pub optimizer: Optimizer,
    pub precision: Precision,
}

/// A model's signatures and init op as graphs without weights, and the source of those weights.
pub struct Analysis {
    pub source: Arc<ModelSource>,
    pub info: ModelInfo,
    pub signatures: Vec<ImportedFunction>,
    pub init_op: Option<InitOp>,
}

impl Analysis {
    pub fn of(
        runtime: Arc<RuntimeContext>,
        options: ImportOptions,
        snapshot: &mut Snapshot,
    ) -> Result<Self> {
        let ImportOptions { location, has_constant_variables, optimizer, precision } = options;
        let (files, model) =
            ModelFiles::open(location, &runtime.cpu.ops.asset_readers(), snapshot)?;
        let path = files.path().to_owned();
        Self::of_model(
            ModelSource::new(runtime, optimizer, precision, files),
            &model,
            has_constant_variables,
        )
        .map_err(|error| error.within(path.display()))
    }

    fn of_model(
        mut source: ModelSource,
        model: &MetaGraph,
        has_constant_variables: bool,
    ) -> Result<Self> {
        source.saved = source.find_saved(model).map_err(|error| error.within("the restore op"))?;
        let mut init_op = source.import_init(model).map_err(|error| error.within("the init op"))?;

        let interfaces = source.interfaces(model)?;
        let mut signatures = Vec::new();
        for interface in interfaces {
            let (function, mut bytes) = (source.import_function(model, interface), 0);
            if let Ok(graph) = &function.graph {
                graph.visit(&mut |_, node| bytes += node.loading_footprint());
            }
            source.reservations.push(source.runtime.cpu.budget.reserve(bytes)?);
            signatures.push(function);
        }
        let runnable = signatures.iter().flat_map(|function| &function.graph);
        source.written = runnable.flat_map(|graph| Usage::of(graph).written).collect();
        if let Some(init_op) = &mut init_op {
            init_op.constants.retain(|table| !source.written.contains(table));
            source.written.extend(Usage::of(&init_op.graph).written);
        }
        if !has_constant_variables {
            source.written.extend(source.saved.keys().cloned());
        }

        let info = describe(&source, model, &signatures);
        Ok(Self { source: Arc::new(source), info, signatures, init_op })
    }
}

fn describe(source: &ModelSource, model: &MetaGraph, signatures: &[ImportedFunction]) -> ModelInfo {
    let meta = model.meta.meta_info_def.clone().unwrap_or_default();
    let variable = |(name, saved): (&String, &Saved)| {
        let attrs = &saved.handle.attrs;
        let shape = attrs.get::<&PartialShape>("shape").cloned().unwrap_or_default();
        let spec = TensorSpec { name: name.clone(), dtype: attrs.get("dtype").ok(), shape };
        VariableInfo { spec, written: source.written.contains(name) }
    };
    let mut signature_defs = model.meta.signature_def.clone();
    for ImportedFunction { interface, .. } in signatures {
        signature_defs
            .entry(interface.info.name.clone())
            .or_insert_with(|| interface.signature_def());
    }
    let (path, assets) = (source.files.path(), model.assets().unwrap_or_default());
    ModelInfo {
        path: path.to_owned(),
        version: path.parent().and_then(crate::saved_model::version_number),
        assets: assets.iter().flat_map(|asset| source.files.asset(&asset.filename)).collect(),
        signature_defs: signature_defs
            .into_iter()
            .map(|(name, it)| (name, it.encode_to_vec()))
            .collect(),
        tags: meta.tags,
        tensorflow_version: Some(meta.tensorflow_version).filter(|version| !version.is_empty()),
        signatures: signatures.iter().map(|function| function.interface.info.clone()).collect(),
        variables: source
            .saved
            .iter()
            .filter(|(_, saved)| !saved.handle.is_table())
            .map(variable)
            .collect(),
    }
}
