//! All that can be learnt of a model without reading its weights or involving a device.

mod draft;
mod source;

use super::info::{ModelInfo, TensorSpec, VariableInfo};
use super::prepare::Preparer;
use crate::error::Result;
use crate::files::Snapshot;
use crate::optimize::{Saved, Usage};
use crate::saved_model::{Location, MetaGraph, ModelFiles};
use crate::tensor::PartialShape;

pub use draft::{ImportedFunction, InitOp};
pub use source::ModelSource;

/// Which model to load, and with which values.
#[derive(Debug)]
pub struct Selection {
    pub location: Location,
    pub has_constant_variables: bool,
}

pub struct Analysis {
    pub source: ModelSource,
    pub info: ModelInfo,
    pub signatures: Vec<ImportedFunction>,
    pub init: Option<InitOp>,
}

impl Analysis {
    pub fn of(preparer: Preparer, selection: Selection, snapshot: &mut Snapshot) -> Result<Self> {
        let Selection { location, has_constant_variables } = selection;
        let (files, model) = ModelFiles::open(location, snapshot)?;
        let path = files.path().to_owned();
        Self::of_model(ModelSource::new(preparer, files), &model, has_constant_variables)
            .map_err(|error| error.within(path.display()))
    }

    fn of_model(
        mut source: ModelSource,
        model: &MetaGraph,
        has_constant_variables: bool,
    ) -> Result<Self> {
        source.saved = source.find_saved(model).map_err(|error| error.within("the restore op"))?;
        let mut init = source.import_init(model).map_err(|error| error.within("the init op"))?;

        let interfaces = source.interfaces(model)?;
        let mut signatures = Vec::new();
        for interface in interfaces {
            let (draft, mut bytes) = (source.draft(model, interface), 0);
            if let Ok(graph) = &draft.graph {
                graph.visit(&mut |_, node| bytes += node.loading_footprint());
            }
            source.reservations.push(source.preparer.cpu.budget.reserve(bytes)?);
            signatures.push(draft);
        }
        let runnable = signatures.iter().flat_map(|draft| &draft.graph);
        source.written = runnable.flat_map(|graph| Usage::of(graph).written).collect();
        if let Some(init) = &mut init {
            init.constants.retain(|table| !source.written.contains(table));
            source.written.extend(Usage::of(&init.graph).written);
        }
        if !has_constant_variables {
            source.written.extend(source.saved.keys().cloned());
        }

        Ok(Self { info: describe(&source, model, &signatures), source, signatures, init })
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
    ModelInfo {
        path: source.files.path().to_owned(),
        tags: meta.tags,
        tensorflow_version: Some(meta.tensorflow_version).filter(|version| !version.is_empty()),
        signatures: signatures.iter().map(|draft| draft.interface.info.clone()).collect(),
        variables: source
            .saved
            .iter()
            .filter(|(_, saved)| !saved.handle.is_table())
            .map(variable)
            .collect(),
    }
}
