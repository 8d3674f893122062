//! A loaded model's files, from which its weights and functions are read when they are needed.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::{Arc, OnceLock};

use bytes::Bytes;

use crate::cpu::CpuContext;
use crate::error::{Result, choices, ensure, error};
use crate::graph::{Graph, Library, Node};
use crate::kernels::{Context, Registry};
use crate::optimize::{
    Narrower, Optimizer, Precision, Saved, Usage, make_names_unique, relax_products,
};
use crate::runtime::context::RuntimeContext;
use crate::saved_model::{Bundle, ModelFiles};
use crate::tensor::{Arena, Reservation, Tensor};

/// A model's files, and the role of each of its variables.
pub struct ModelSource {
    pub(super) runtime: Arc<RuntimeContext>,
    pub optimizer: Optimizer,
    pub precision: Precision,
    pub(super) files: ModelFiles,
    pub(super) saved: BTreeMap<String, Saved>,
    /// The variables that live on a device. The other saved variables are constants.
    pub(super) written: BTreeSet<String>,
    /// The values that only the init op writes, once it has run. They are constants too.
    initialized: OnceLock<BTreeMap<String, Tensor>>,
    pub(super) uninitialized: Uninitialized,
    /// Counts the nodes of the signatures against the memory budget.
    pub(super) reservations: Vec<Reservation>,
}

/// The variables of an init op that cannot run, and the ops that it lacks.
#[derive(Default)]
pub(super) struct Uninitialized {
    pub variables: BTreeSet<String>,
    pub missing: BTreeSet<String>,
}

impl ModelSource {
    pub(super) fn new(
        runtime: Arc<RuntimeContext>,
        optimizer: Optimizer,
        precision: Precision,
        files: ModelFiles,
    ) -> Self {
        let (saved, written, initialized, uninitialized, reservations) = Default::default();
        Self {
            runtime,
            optimizer,
            precision,
            files,
            saved,
            written,
            initialized,
            uninitialized,
            reservations,
        }
    }

    /// Reads the weights that an imported graph needs, and folds them in.
    pub fn freeze(&self, graph: Graph, optimizer: Optimizer) -> Result<Graph> {
        let mut frozen = Usage::of(&graph).written;
        frozen.retain(|name| self.is_frozen(name));
        ensure!(
            frozen.is_empty(),
            FailedPrecondition,
            "no signature writes {}, so they count as constants and cannot be written; load the model with `constant_variables(false)`",
            choices(frozen)
        );
        let frozen = &|name: &str| self.is_frozen(name).then(|| self.read(name)).transpose();
        let mut graph = match self.precision {
            Precision::Float32 | Precision::TensorFloat32 => {
                self.runtime.fold(graph, optimizer, frozen)
            }
            _ => self.narrow(self.runtime.fold(self.narrow(graph)?, optimizer, frozen)?),
        }?;
        if self.precision != Precision::Float32 {
            relax_products(&mut graph);
        }
        make_names_unique(&mut graph);
        Ok(graph)
    }

    fn narrow(&self, mut graph: Graph) -> Result<Graph> {
        let CpuContext { ops, simd, pool, custom, budget, .. } = &*self.runtime.cpu;
        let arena = &mut Arena::for_weights(budget.clone());
        let narrower = Narrower {
            cx: &Context::new(*simd, pool, arena),
            precision: self.precision,
            is_frozen: &|name| self.is_frozen(name),
            read: &|name| self.read(name),
            has_custom_kernel: &|node| custom.has_any(node),
        };
        narrower.narrow(&mut graph)?;
        graph.visit_mut(&mut |node| ops.resolve(node));
        Ok(graph)
    }

    /// Copies the model's functions out of the graph file, so that they do not keep the whole file
    /// in memory.
    pub fn functions(&self) -> Result<BTreeMap<String, Bytes>> {
        let graph = self.files.read_graph()?.graph;
        let entries = graph.library.iter().flat_map(Library::entries);
        entries
            .map(|entry| entry.map(|(name, bytes)| (name, Bytes::copy_from_slice(&bytes))))
            .collect()
    }

    pub fn ops(&self) -> &Registry {
        &self.runtime.cpu.ops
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
        self.read_saved(&self.saved[variable], bundle)
    }

    /// Reads a variable from the model's own checkpoint or from another.
    pub fn read_saved(&self, saved: &Saved, bundle: &Bundle) -> Result<Tensor> {
        let cpu = &self.runtime.cpu;
        saved.read(bundle, &cpu.budget, cpu.evaluator(Arena::for_weights(cpu.budget.clone())))
    }
}
