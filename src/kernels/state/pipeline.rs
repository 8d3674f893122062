//! The ops of tf.data. They are rewritten as a graph is imported, and are here for their outputs.

use crate::error::bail;
use crate::graph::PipelineOp;
use crate::kernels::base::{ANY, Registry};

pub fn register(ops: &mut Registry) {
    for &(name, kind) in PipelineOp::ALL {
        let op = ops.add(name, 0..=ANY, |_| bail!(Unimplemented, "it is not part of a pipeline"));
        op.traits.pipeline = Some(kind);
        match (kind, name) {
            (PipelineOp::Reduce | PipelineOp::SingleElement | PipelineOp::Next, _) => {
                op.output_lists(&[("components", "output_types")])
            }
            (PipelineOp::InitializeTable | PipelineOp::MakeIterator, _) => {
                op.outputs(&[]).with_effects()
            }
            (_, "AnonymousIteratorV2") => op.outputs(&["handle", "deleter"]),
            (_, "DeleteIterator") => op.outputs(&[]),
            _ => op,
        };
    }
}
