//! Imports a model's signatures and its init op as graphs, before any weight is read.

use std::collections::{BTreeMap, BTreeSet};

use super::source::{ModelSource, Uninitialized};
use crate::error::{Error, Result, choices, ensure, error};
use crate::graph::{Attr, Attrs, Graph, Node};
use crate::optimize::{Boundary, Optimizer, Saved, Usage, saved_variables};
use crate::runtime::interface::Interface;
use crate::runtime::prepare::ensure_supported;
use crate::saved_model::MetaGraph;
use crate::tensor::{DType, Tensor};

/// A function before its weights are read. It has a graph unless it cannot run.
pub struct ImportedFunction {
    pub interface: Interface,
    pub graph: Result<Graph>,
}

pub struct InitOp {
    pub graph: Graph,
    /// The paths of the assets, which are the init op's arguments.
    pub assets: Vec<Tensor>,
    /// The tables and the assets' paths that the init op sets and no signature writes.
    pub constants: BTreeSet<String>,
}

impl ModelSource {
    pub(super) fn interfaces(&self, model: &MetaGraph) -> Result<Vec<Interface>> {
        match model.meta.meta_info_def {
            None if model.meta.signature_def.is_empty() => {
                Ok(vec![Interface::of_whole_graph(model, &self.runtime.cpu.ops)])
            }
            _ => model
                .signatures()
                .map(|(name, signature)| {
                    Interface::of_signature(model, name, signature, &self.runtime.cpu.budget)
                })
                .collect(),
        }
    }

    pub(super) fn import_function(
        &self,
        model: &MetaGraph,
        mut interface: Interface,
    ) -> ImportedFunction {
        let mut missing = BTreeSet::from_iter(interface.info.unsupported.clone());
        let imported = if missing.is_empty() {
            self.import(model, &interface.boundary())
        } else {
            Ok(Default::default())
        };
        let graph = imported.and_then(|(graph, unsupported)| {
            missing.extend(unsupported);
            let used = Usage::of(&graph).used;
            if !used.is_disjoint(&self.uninitialized.variables) {
                missing.extend(self.uninitialized.missing.clone());
            }
            let saved = used.iter().filter_map(|name| self.saved(name));
            missing.extend(saved.filter_map(|saved| saved.obstacle(&self.runtime.cpu.ops)));
            ensure_supported(&missing)?;
            ensure_fed(&graph)?;
            Ok(graph)
        });
        interface.info.unsupported = match &graph {
            Err(error) if missing.is_empty() => vec![error.message().to_owned()],
            _ => missing.into_iter().collect(),
        };
        let graph = graph.map_err(|error: Error| {
            error.within(format_args!("cannot run {:?}", interface.info.name))
        });
        ImportedFunction { interface, graph }
    }

    /// Imports a signature again, from the graph file as it was loaded.
    pub fn import_signature(&self, name: &str) -> Result<(Interface, Graph)> {
        let model = self.files.read_graph()?;
        let found = self.interfaces(&model)?.into_iter().find(|it| it.info.name == name);
        let found = found.ok_or_else(|| error!(NotFound, "there is no signature {name:?}"))?;
        let ImportedFunction { interface, graph } = self.import_function(&model, found);
        Ok((interface, graph?))
    }

    /// Imports a function between any tensors, from the graph file as it was loaded.
    pub fn import_subgraph(
        &self,
        feeds: Vec<String>,
        fetches: Vec<String>,
    ) -> Result<(Interface, Graph)> {
        let model = self.files.read_graph()?;
        let ImportedFunction { interface, graph } = self.import_function(
            &model,
            Interface::of_tensors(&model, &fetches.join(","), feeds, fetches),
        );
        Ok((interface, graph?))
    }

    /// Imports the graph of a function that has been imported before.
    pub fn import_again(&self, interface: &Interface) -> Result<Graph> {
        Ok(self.import(&self.files.read_graph()?, &interface.boundary())?.0)
    }

    fn import(&self, model: &MetaGraph, boundary: &Boundary) -> Result<(Graph, BTreeSet<String>)> {
        self.runtime.import_graph(&model.library, self.optimizer, |inliner| {
            let mut graph = inliner.subgraph(&model.graph, boundary)?;
            graph.visit_mut(&mut |node| {
                if let Some(assets) =
                    self.files.assets.as_ref().filter(|_| node.traits.reads_assets)
                {
                    let assets = Tensor::from_opaque(DType::Resource, assets.clone());
                    node.attrs.set(Node::ASSETS, Attr::Tensor(assets));
                }
            });
            Ok(graph)
        })
    }

    /// An init op that cannot run stops only the functions that use its variables.
    pub(super) fn import_init(&mut self, model: &MetaGraph) -> Result<Option<InitOp>> {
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
            self.uninitialized = Uninitialized { variables: Usage::of(&graph).used, missing };
            return Ok(None);
        }
        let mut constants = BTreeSet::new();
        graph.visit(&mut |_, node| constants.extend(node.variable().filter(|_| node.is_table())));
        // TensorFlow 2 keeps each asset's path in a variable.
        for node in graph.nodes.iter().filter(|node| node.op == "AssignVariableOp") {
            if let [handle, value] = node.inputs[..]
                && graph.parameters.contains(&graph.source(value).node)
            {
                constants.extend(graph.nodes[graph.source(handle).node].variable());
            }
        }
        Ok(graph.has_effects().then_some(InitOp { graph, assets: paths, constants }))
    }

    /// Finds where the checkpoint keeps each variable, by reading the model's restore op.
    pub(super) fn find_saved(&self, model: &MetaGraph) -> Result<BTreeMap<String, Saved>> {
        let Some(saver) = model.meta.saver_def.as_ref().filter(|_| self.bundle().is_some()) else {
            return Ok(BTreeMap::new());
        };
        let boundary = Boundary {
            feeds: vec![&saver.filename_tensor_name],
            targets: vec![&saver.restore_op_name],
            ..Boundary::default()
        };
        // The restore op is read rather than run, and is readable only with every optimization.
        let (restore, _) =
            self.runtime.import_graph(&model.library, Optimizer::all(), |inliner| {
                inliner.subgraph(&model.graph, &boundary)
            })?;
        let mut saved = saved_variables(restore);
        self.add_captured(model, &mut saved)?;
        Ok(saved)
    }

    /// Adds the variables that signatures capture and that the restore op leaves out. Each takes the
    /// place of the copy that the restore op fills instead.
    fn add_captured(&self, model: &MetaGraph, saved: &mut BTreeMap<String, Saved>) -> Result<()> {
        let (mut captured, mut left_out) = (BTreeSet::new(), Vec::new());
        for (def, object) in model.captured_variables() {
            let attrs = Attrs::decode(&def.attr, &Attrs::default());
            let mut handle = Node { attrs, ..Node::new(&def.name, &def.op, &[]) };
            self.runtime.cpu.ops.resolve(&mut handle);
            let name = handle.variable().unwrap_or_default();
            if captured.insert(name.clone()) && !saved.contains_key(&name) {
                left_out.push((name, handle, object));
            }
        }
        let Some(bundle) = self.bundle().filter(|_| !left_out.is_empty()) else { return Ok(()) };
        let (keys, mut taken) =
            (model.checkpoint_keys(bundle, &self.runtime.cpu.budget)?, BTreeSet::new());
        for (name, handle, object) in left_out {
            if let Some(key) = keys.get(&object) {
                taken.insert(key.as_bytes());
                saved.insert(name, Saved::whole(handle, key.clone().into()));
            }
        }
        saved.retain(|name, it| {
            captured.contains(name) || !it.key().is_some_and(|key| taken.contains(key))
        });
        Ok(())
    }
}

fn ensure_fed(graph: &Graph) -> Result<()> {
    let placeholders = graph.nodes.iter().filter(|node| node.op == "Placeholder");
    let unfed = Vec::from_iter(placeholders.map(|node| format!("{}:0", node.name)));
    ensure!(
        unfed.is_empty(),
        "the function needs values for the placeholders {}; feed them too",
        choices(unfed)
    );
    Ok(())
}
