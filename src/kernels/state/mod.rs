//! Variables, optimizers, tables, tensor arrays and assertions.

mod access;
mod buckets;
mod cells;
mod io;
mod lookup;
mod optimizer;
mod pipeline;
mod rule;
mod scatter;
mod stack;
mod table;
mod tensor_array;
#[cfg(test)]
mod tests;
mod update;
mod variable;
mod vocabulary;

#[cfg(feature = "text")]
pub use lookup::read as read_table;
pub use table::Table;
#[cfg(test)]
pub use update::update;
pub(super) use variable::cell;

use super::base::{ANY, Outputs, Registry, kernel_with_outputs};
use crate::error::{bail, ensure};
use crate::graph::RowRule;

pub fn register(ops: &mut Registry) {
    ops.begin_family("Optimizers");
    optimizer::register(ops);
    ops.begin_family("Tables");
    lookup::register(ops);
    ops.begin_family("TF1 control flow");
    tensor_array::register(ops);
    stack::register(ops);
    register_dataflow_control(ops);
    ops.begin_family("tf.data");
    pipeline::register(ops);
    ops.begin_family("State");
    variable::register(ops);
    scatter::register(ops);
    io::register(ops);
    ops.add("Assert", 1..=ANY, |setup| {
        let shown = usize::try_from(setup.get_or("summarize", 3i64)?).unwrap_or(usize::MAX);
        kernel_with_outputs(move |args, _| {
            ensure!(args[0].len() == 1, "the condition must be a scalar");
            let holds = args[0].as_slice::<bool>()?[0];
            ensure!(
                holds,
                "assertion failed: {}",
                args.iter().skip(1).map(|it| io::excerpt(it, shown)).collect::<Vec<_>>().join(" ")
            );
            Ok(Outputs::new())
        })
    })
    .outputs(&[])
    .with_effects()
    .keeps_rows_apart(RowRule::Assert);
}

/// These are rewritten as a graph is imported, and are here for the names of their outputs.
fn register_dataflow_control(ops: &mut Registry) {
    let outputs: [(_, &[_]); 7] = [
        ("Switch", &["output_false", "output_true"]),
        ("Merge", &["output", "value_index"]),
        ("Enter", &["output"]),
        ("Exit", &["output"]),
        ("NextIteration", &["output"]),
        ("LoopCond", &["output"]),
        ("ControlTrigger", &[]),
    ];
    for (name, outputs) in outputs {
        ops.add(name, 0..=ANY, |_| bail!(Unimplemented, "it is not part of a loop or a branch"))
            .outputs(outputs);
    }
    for name in ["RefSwitch", "RefMerge", "RefEnter", "RefExit", "RefNextIteration", "RefIdentity"]
    {
        ops.alias(name, &name["Ref".len()..]);
    }
}

/// Whether an op that has no kernel here writes state, going by how TensorFlow names such ops.
pub fn is_unsupported_writer(op: &str) -> bool {
    const PREFIXES: [&str; 6] = [
        "Assign",
        "ResourceApply",
        "ResourceScatter",
        "ResourceSparseApply",
        "LookupTableI",
        "LookupTableRemove",
    ];
    PREFIXES.iter().any(|prefix| op.starts_with(prefix))
}
