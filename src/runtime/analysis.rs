//! All that can be learnt of a model without reading its weights or involving a device.

use std::collections::{BTreeMap, BTreeSet};
use std::path::PathBuf;
use std::sync::OnceLock;

use bytes::Bytes;

use super::info::{ModelInfo, TensorSpec, VariableInfo};
use super::interface::Interface;
use super::prepare::{Preparer, ensure_supported};
use crate::error::{Error, Result, choices, ensure, error};
use crate::graph::{Attr, Graph, Library, Node};
use crate::optimize::{Boundary, Optimizer, Saved, Usage, saved_variables};
use crate::saved_model::{Bundle, MetaGraph, ModelFiles};
use crate::tensor::{PartialShape, Tensor};

/// Which model to load, and with which values.
#[derive(Debug)]
pub struct Request {
    pub path: PathBuf,
    pub tags: Option<BTreeSet<String>>,
    pub checkpoint: Option<PathBuf>,
    pub has_constant_variables: bool,
}

/// A model's files, and the role of each of its variables.
pub struct Source {
    pub preparer: Preparer,
    files: ModelFiles,
    saved: BTreeMap<String, Saved>,
    /// These live on the device. The other saved variables are constants.
    written: BTreeSet<String>,
    /// What only the init op writes, once it has. These are constants too.
    initialized: OnceLock<BTreeMap<String, Tensor>>,
    /// The variables of an init op that cannot run, and why it cannot.
    uninitialized: (BTreeSet<String>, BTreeSet<String>),
}

/// A function before its weights are read. It has a graph unless it cannot run.
pub struct Draft {
    pub interface: Interface,
    pub graph: Result<Graph>,
}

pub struct Analysis {
    pub source: Source,
    pub info: ModelInfo,
    pub signatures: Vec<Draft>,

    pub init: Option<Init>,
}

pub struct Init {
    pub graph: Graph,
    /// The paths that it takes.
    pub assets: Vec<Tensor>,
    /// The tables that it fills and no signature writes.
    pub constants: BTreeSet<String>,
}

impl Analysis {
    pub fn of(preparer: Preparer, request: Request) -> Result<Self> {
        let Request { path, tags, checkpoint, has_constant_variables } = request;
        let (files, model) = ModelFiles::open(&path, tags, checkpoint.as_deref())?;
        let path = files.path().to_owned();
        let source = Source {
            preparer,
            files,
            saved: BTreeMap::new(),
            written: BTreeSet::new(),
            initialized: OnceLock::new(),
            uninitialized: Default::default(),
        };
        Self::of_model(source, &model, has_constant_variables)
            .map_err(|error| error.within(path.display()))
    }

    fn of_model(
        mut source: Source,
        model: &MetaGraph,
        has_constant_variables: bool,
    ) -> Result<Self> {
        if let (Some(saver), Some(_)) = (&model.meta.saver_def, &source.files.bundle) {
            let boundary = Boundary {
                feeds: vec![&saver.filename_tensor_name],
                targets: vec![&saver.restore_op_name],
                ..Boundary::default()
            };
            // It is read rather than run, which takes every optimization.
            let reader = source.preparer.with_optimizer(Optimizer::all());
            let restore =
                reader.draft(&model.library, |inliner| inliner.subgraph(&model.graph, &boundary));
            source.saved =
                saved_variables(&restore.map_err(|error| error.within("the restore op"))?.0);
        }
        let mut init = source.import_init(model).map_err(|error| error.within("the init op"))?;

        let interfaces = source.interfaces(model)?;
        let signatures: Vec<_> =
            interfaces.into_iter().map(|interface| source.draft(model, interface)).collect();
        let runnable = signatures.iter().flat_map(|draft| &draft.graph);
        source.written = runnable.flat_map(|graph| Usage::of(graph).written).collect();
        if let Some(init) = &mut init {
            init.constants.retain(|table| !source.written.contains(table));
            source.written.extend(Usage::of(&init.graph).written);
        }
        if !has_constant_variables {
            source.written.extend(source.saved.keys().cloned());
        }

        let meta = model.meta.meta_info_def.clone().unwrap_or_default();
        let info = ModelInfo {
            path: source.files.path().to_owned(),
            tags: meta.tags,
            tensorflow_version: Some(meta.tensorflow_version).filter(|version| !version.is_empty()),
            signatures: signatures.iter().map(|draft| draft.interface.info.clone()).collect(),
            variables: source
                .saved
                .iter()
                .filter(|(_, saved)| !saved.handle.is_table())
                .map(|(name, saved)| source.describe(name, &saved.handle))
                .collect(),
        };
        Ok(Self { source, info, signatures, init })
    }
}

impl Source {
    fn interfaces(&self, model: &MetaGraph) -> Result<Vec<Interface>> {
        match model.meta.meta_info_def {
            None if model.meta.signature_def.is_empty() => {
                Ok(vec![Interface::of_whole_graph(model, &self.preparer.machine.ops)])
            }
            _ => model
                .signatures()
                .map(|(name, signature)| Interface::of_signature(model, name, signature))
                .collect(),
        }
    }

    /// Drafts a signature again, from the graph file as it was loaded.
    pub fn draft_signature(&self, name: &str) -> Result<(Interface, Graph)> {
        let model = self.files.read_graph()?;
        let found = self.interfaces(&model)?.into_iter().find(|it| it.info.name == name);
        let found = found.ok_or_else(|| error!(NotFound, "there is no signature {name:?}"))?;
        let Draft { interface, graph } = self.draft(&model, found);
        Ok((interface, graph?))
    }

    /// Drafts a function between any tensors, from the graph file as it was loaded.
    pub fn draft_subgraph(
        &self,
        feeds: Vec<String>,
        fetches: Vec<String>,
    ) -> Result<(Interface, Graph)> {
        let model = self.files.read_graph()?;
        let Draft { interface, graph } =
            self.draft(&model, Interface::of_tensors(&model, &fetches.join(","), feeds, fetches));
        Ok((interface, graph?))
    }

    /// The graph of a function that has been drafted before.
    pub fn draft_again(&self, interface: &Interface) -> Result<Graph> {
        Ok(self.import(&self.files.read_graph()?, &interface.boundary())?.0)
    }

    /// Reads the weights that a drafted graph needs, and folds them in.
    pub fn freeze(&self, preparer: &Preparer, graph: Graph) -> Result<Graph> {
        let mut frozen = Usage::of(&graph).written;
        frozen.retain(|name| self.is_frozen(name));
        ensure!(
            frozen.is_empty(),
            FailedPrecondition,
            "no signature writes {}, so they count as constants and cannot be written; load the model with `constant_variables(false)`",
            choices(frozen)
        );
        preparer.fold(graph, &|name| self.is_frozen(name).then(|| self.read(name)).transpose())
    }

    /// The model's functions, in memory of their own rather than in that of the whole file.
    pub fn functions(&self) -> Result<BTreeMap<String, Bytes>> {
        let graph = self.files.read_graph()?.graph;
        let entries = graph.library.iter().flat_map(Library::entries);
        entries
            .map(|entry| entry.map(|(name, bytes)| (name, Bytes::copy_from_slice(&bytes))))
            .collect()
    }

    pub fn is_frozen(&self, variable: &str) -> bool {
        (self.saved.contains_key(variable) && !self.written.contains(variable))
            || self.initialized(variable).is_some()
    }

    fn initialized(&self, variable: &str) -> Option<&Tensor> {
        self.initialized.get()?.get(variable)
    }

    pub fn keep_as_constants(&self, values: BTreeMap<String, Tensor>) {
        self.initialized.get_or_init(|| values);
    }

    pub fn saved(&self, variable: &str) -> Option<&Saved> {
        self.saved.get(variable)
    }

    pub fn bundle(&self) -> Option<&Bundle> {
        self.files.bundle.as_ref()
    }

    pub fn saved_names(&self) -> impl Iterator<Item = &String> {
        self.saved.keys()
    }

    /// The `VarHandleOp` of a variable that the checkpoint has.
    pub fn handle(&self, variable: &str) -> Option<&Node> {
        self.saved.get(variable).map(|saved| &saved.handle)
    }

    pub fn read(&self, variable: &str) -> Result<Tensor> {
        if let Some(value) = self.initialized(variable) {
            return Ok(value.clone());
        }
        let bundle =
            self.bundle().ok_or_else(|| error!(NotFound, "the model has no checkpoint"))?;
        self.saved[variable].read(bundle)
    }

    fn import(&self, model: &MetaGraph, boundary: &Boundary) -> Result<(Graph, BTreeSet<String>)> {
        self.preparer.draft(&model.library, |inliner| {
            let mut graph = inliner.subgraph(&model.graph, boundary)?;
            graph.visit_mut(&mut |node| {
                if node.op == "InitializeTableFromTextFileV2" {
                    node.attrs.set(
                        Node::ASSETS,
                        Attr::Bytes(self.files.assets().into_os_string().into_encoded_bytes()),
                    );
                }
            });
            Ok(graph)
        })
    }

    /// An init op that cannot run stops only the functions that use its variables.
    fn import_init(&mut self, model: &MetaGraph) -> Result<Option<Init>> {
        let Some(target) = model.init_op() else { return Ok(None) };
        let assets = model.assets()?;
        let (mut boundary, mut paths) =
            (Boundary { targets: vec![target], ..Boundary::default() }, Vec::new());
        for asset in &assets {
            if let Some(tensor) = asset
                .tensor_info
                .as_ref()
                .filter(|tensor| !boundary.feeds.contains(&tensor.name.as_str()))
            {
                boundary.feeds.push(&tensor.name);
                paths.push(Tensor::scalar(
                    self.files.asset(&asset.filename)?.into_os_string().into_encoded_bytes(),
                ));
            }
        }
        let (graph, missing) = self.import(model, &boundary)?;
        if !missing.is_empty() {
            self.uninitialized = (Usage::of(&graph).used, missing);
            return Ok(None);
        }
        let mut constants = BTreeSet::new();
        graph.visit(&mut |_, node| constants.extend(node.variable().filter(|_| node.is_table())));
        Ok(graph.has_effects().then_some(Init { graph, assets: paths, constants }))
    }

    fn draft(&self, model: &MetaGraph, mut interface: Interface) -> Draft {
        let mut missing = BTreeSet::from_iter(interface.info.unsupported.clone());
        let imported = if missing.is_empty() {
            self.import(model, &interface.boundary())
        } else {
            Ok(Default::default())
        };
        let graph = imported.and_then(|(graph, unsupported)| {
            missing.extend(unsupported);
            if !Usage::of(&graph).used.is_disjoint(&self.uninitialized.0) {
                missing.extend(self.uninitialized.1.clone());
            }
            ensure_supported(&missing)?;
            let unfed: Vec<_> = graph
                .nodes
                .iter()
                .filter(|node| node.op == "Placeholder")
                .map(|node| format!("{}:0", node.name))
                .collect();
            ensure!(
                unfed.is_empty(),
                "it needs values for the placeholders {}; feed them too",
                choices(unfed)
            );
            Ok(graph)
        });
        interface.info.unsupported = match &graph {
            Err(error) if missing.is_empty() => vec![error.message().to_owned()],
            _ => missing.into_iter().collect(),
        };
        let graph = graph.map_err(|error: Error| {
            error.within(format_args!("cannot run {:?}", interface.info.name))
        });
        Draft { interface, graph }
    }

    fn describe(&self, name: &str, handle: &Node) -> VariableInfo {
        let shape = handle.attrs.get::<&PartialShape>("shape").cloned().unwrap_or_default();
        VariableInfo {
            spec: TensorSpec {
                name: name.to_owned(),
                dtype: handle.attrs.get("dtype").ok(),
                shape,
            },
            written: self.written.contains(name),
        }
    }
}
