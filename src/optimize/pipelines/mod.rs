//! Rewrites tf.data pipelines into loops, so that no later stage and no backend meets them.
//!
//! A dataset exists only while the graph is rewritten, as a tree of its stages. An iterator over it
//! is a few tensors of state. `steps` writes the nodes that start that state and that take one
//! element, and an op that consumes a dataset becomes a `While` around those nodes. So elements are
//! made one at a time and only on demand, as TensorFlow makes them.

mod batches;
mod cardinality;
mod consumers;
mod copy;
mod dataset;
mod nested;
mod steps;
mod windows;
mod writer;

use crate::error::{Code, Result};
use crate::graph::{Attr, Graph, Node};
use crate::kernels::Registry;
use crate::tensor::Reservation;
use dataset::{Item, tensors};
use writer::{Pipelines, Writer};

fn is_pipeline_op(node: &Node) -> bool {
    node.traits.pipeline.is_some()
}

/// A graph that cannot be rewritten is returned with the reason on its pipelines' nodes, so that the
/// reason is reported with all else that is unsupported.
pub fn into_loops(
    ops: &Registry,
    mut graph: Graph,
    reservation: &mut Reservation,
) -> Result<Graph> {
    if !graph.any(&is_pipeline_op) {
        return Ok(graph);
    }
    match rewrite(Writer::new(ops, reservation, Pipelines::default()), &graph) {
        Err(error) if error.code() == Code::Unimplemented => {
            let reason = format!("tf.data ({})", error.message());
            graph.visit_mut(&mut |node| {
                if is_pipeline_op(node) {
                    node.attrs.set(Node::REFUSAL, Attr::Bytes(reason.clone().into()));
                }
            });
            Ok(graph)
        }
        outcome => outcome,
    }
}

fn rewrite<'a>(mut writer: Writer<'a>, graph: &'a Graph) -> Result<Graph> {
    let parameter = |&id: &usize| Item::Tensor(writer.parameter(graph.nodes[id].clone()));
    let arguments = graph.parameters.iter().map(parameter).collect();
    let results = tensors(&writer.copy(graph, arguments)?, "returning")?;
    writer.finish(&results)
}
