//! A function that is ready to be placed and compiled, any number of times.

use std::ops::Deref;
use std::sync::Arc;

use crate::actors::SystemHandle;
use crate::error::{Result, choices, ensure};
use crate::graph::Graph;
use crate::optimize::{Usage, is_generator, use_generator_variables};
use crate::plan::Workload;
use crate::runtime::function_source::{FunctionOptions, FunctionSource};
use crate::runtime::variable_store::VariableStore;

/// A function's graph, bound to the variables that it runs on.
pub struct PreparedFunction {
    pub variable_store: Arc<VariableStore>,
    pub source: Arc<FunctionSource>,
    /// A function with a workload is placed by the cost model, and any other by the rules.
    pub workload: Option<Workload>,
}

impl Deref for PreparedFunction {
    type Target = FunctionSource;

    fn deref(&self) -> &FunctionSource {
        &self.source
    }
}

impl PreparedFunction {
    /// Makes the graph's writes replayable where it can, and declares its variables to their store.
    /// Functions with the same `identity` share their random generators. This may block.
    pub fn new(
        variable_store: Arc<VariableStore>,
        graph: &mut Graph,
        mut options: FunctionOptions,
        identity: u64,
    ) -> Self {
        let cpu = variable_store.runtime.cpu.clone();
        if variable_store.journal.is_some()
            && graph.any(&|node| node.traits.is_nondeterministic)
            && !Usage::of(graph).written.is_empty()
        {
            let rewrite = move |graph: &mut Graph| {
                use_generator_variables(&cpu.ops, graph, identity, &|node| cpu.custom.has_any(node))
            };
            variable_store.define_generators(rewrite(graph));
            let import = options.reload;
            options.reload = Box::new(move || {
                let mut graph = import()?;
                rewrite(&mut graph);
                Ok(graph)
            });
        }
        variable_store.declare(graph, &options.policy, false);
        let source = Arc::new(FunctionSource::new(&variable_store.runtime.cpu, graph, options));
        Self { variable_store, source, workload: None }
    }

    /// Fails if each call must be a run of its own.
    pub fn ensure_pure(&self) -> Result<()> {
        let written = self.usage.written.iter().filter(|name| !is_generator(name));
        ensure!(!self.writes(), FailedPrecondition, "the function writes {}", choices(written));
        ensure!(
            !self.has_stateful_kernels(),
            FailedPrecondition,
            "the function has a stateful or seeded op"
        );
        Ok(())
    }

    /// Whether the function's target is on a worker that is still being dialled.
    pub fn awaits_worker(&self) -> bool {
        self.variable_store.runtime.awaits_worker(&self.policy.pattern)
    }

    pub fn system(&self) -> &SystemHandle {
        &self.variable_store.runtime.system
    }
}
