//! Compiles one replica: partitions the placed graph, and sends each device its part.

use std::sync::Arc;

use super::PreparedFunction;
use crate::actors::Executable;
use crate::backend::Partition;
use crate::error::Result;
use crate::graph::Graph;
use crate::partition::{PartSpec, Segment, partition};
use crate::place::{Assignment, Placement};
use crate::runtime::variable_store::VariableLocations;

/// Returns `None` if a device stopped taking work before it was asked to compile. A caller that has
/// the `graph` with its weights passes it, which saves reading them again.
pub async fn compile(
    function: &Arc<PreparedFunction>,
    graph: Option<Graph>,
    assignment: Assignment,
    VariableLocations { leases, .. }: VariableLocations,
) -> Result<Option<Executable>> {
    let (system, model, fuses) = (function.system(), function.variable_store.id, function.fuses);
    let placement = Placement::new(function.stripped_graph.clone(), assignment);
    let specs = {
        let (function, placement) = (function.clone(), placement.clone());
        system.blocking(move || {
            let graph = graph.map_or_else(|| function.graph(), Ok)?;
            Ok(partition(graph, placement.assignment()))
        })
    };

    let mut parts = Vec::new();
    for (PartSpec { script, segments }, device) in specs.await?.into_iter().zip(placement.devices())
    {
        let Some(actor) = system.actor_of(device) else { return Ok(None) };
        let for_backend = |Segment { graph, on_host }| Partition { graph, model, fuses, on_host };
        let segments = segments.into_iter().map(for_backend).collect();
        let Some(part) = actor.compile(script, segments).await? else { return Ok(None) };
        parts.push(part);
    }

    let written = &function.usage.written;
    Ok(Some(Executable {
        model,
        placement,
        parts,
        writes: written.iter().filter_map(|name| leases.get(name).cloned()).collect(),
        uses: leases.into_values().collect(),
        barrier: function.variable_store.barrier.clone(),
        is_pure: written.is_empty() && !function.has_hidden_state,
        misses: Default::default(),
    }))
}
