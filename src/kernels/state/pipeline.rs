//! The ops of tf.data. They are rewritten as a graph is imported, and are here for their outputs.

use crate::error::{bail, ensure};
use crate::graph::PipelineOp;
use crate::kernels::array::list;
use crate::kernels::base::{ANY, Registry, kernel_with_outputs};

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
    // Unlike an optional's, these values need no declared types.
    let wrap = ops.builder("OptionalFromValue");
    ops.add(PipelineOp::WRAP, 0..=ANY, move |setup| wrap(setup));
    ops.add(PipelineOp::UNWRAP, 1, |setup| {
        let count: usize = setup.get("N")?;
        kernel_with_outputs(move |args, _| {
            let values = list(&args[0])?.items.iter().flatten();
            ensure!(values.clone().count() == count, "the variant does not hold {count} tensors");
            Ok(values.cloned().collect())
        })
    })
    .outputs_counted_by("N");
}
