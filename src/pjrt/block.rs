//! A segment, or the body of a loop or branch in one, with its weights on the device.

use std::collections::HashMap;
use std::sync::Arc;

use super::engine::{DeviceArray, Engine, RunValue};
use crate::error::Result;
use crate::graph::{Graph, NodeId, Port};

/// A smaller constant is written into the program, where the compiler can fold it.
const MIN_WEIGHT_BYTES: usize = 1 << 10;

pub struct Block {
    /// A number that is unique among the blocks of a segment.
    pub id: usize,
    /// The graph, with its weights and bodies taken out.
    pub graph: Graph,
    weights: HashMap<NodeId, Arc<DeviceArray>>,
    bodies: HashMap<NodeId, Vec<Arc<Block>>>,
    /// For each value that is read, the last node that reads it. The results are read after all
    /// nodes.
    last_reads: HashMap<Port, NodeId>,
}

impl Block {
    /// `count` is the number of the segment's blocks so far.
    pub fn new(engine: &Engine, mut graph: Graph, count: &mut usize) -> Result<Arc<Self>> {
        let (mut weights, mut bodies, mut last_reads) =
            (HashMap::new(), HashMap::new(), HashMap::new());
        for (id, node) in graph.nodes.iter_mut().enumerate() {
            last_reads.extend(node.inputs.iter().map(|&port| (port, id)));
            let weight =
                node.value().filter(|it| it.raw().is_ok_and(|it| it.len() >= MIN_WEIGHT_BYTES));
            if let Some(weight) = weight {
                weights.insert(id, engine.weight(weight).map_err(|it| it.within(node.describe()))?);
                node.attrs.remove("value");
            }
            if !node.bodies.is_empty() {
                let blocks = node.bodies.drain(..).map(|body| Self::new(engine, body, count));
                bodies.insert(id, blocks.collect::<Result<_>>()?);
            }
        }
        last_reads.extend(graph.results.iter().map(|&port| (port, graph.nodes.len())));
        *count += 1;
        Ok(Arc::new(Self { id: *count, graph, weights, bodies, last_reads }))
    }

    pub fn constant(&self, port: Port) -> Option<RunValue> {
        let weight = self.weights.get(&port.node).cloned().map(RunValue::Device);
        weight.or_else(|| self.graph.constant(port).cloned().map(RunValue::Host))
    }

    pub fn bodies(&self, node: NodeId) -> &[Arc<Self>] {
        self.bodies.get(&node).map_or(&[], Vec::as_slice)
    }

    /// Returns whether `node` or a later node reads the value at `port`.
    pub fn is_needed_from(&self, node: NodeId, port: Port) -> bool {
        self.last_reads.get(&port).is_some_and(|&last| last >= node)
    }
}

/// The values of a run that are still needed, apart from constants.
pub type Frame = HashMap<Port, RunValue>;
