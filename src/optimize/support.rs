//! Finds everything in a graph that cannot run, so that it can be reported at once.

use std::collections::BTreeSet;

use crate::graph::{Flow, Graph, Node};
use crate::kernels::Registry;

/// What to say of an op that has no kernel here, by the start of its name.
const ORIGINS: [(&str, &str); 12] = [
    ("Addons>", "an op of the add-on library tensorflow-addons"),
    ("EagerPyFunc", PYTHON),
    ("Horovod", "an op of the add-on library Horovod"),
    ("IO>", "an op of the add-on library tensorflow-io"),
    ("PyFunc", PYTHON),
    ("Scann", "an op of the add-on library ScaNN; export a BruteForce index instead"),
    ("SimpleML", "an op of the add-on library TensorFlow Decision Forests"),
    ("TFRA>", "an op of the add-on library tensorflow-recommenders-addons"),
    ("TFText>", "an op of the add-on library tensorflow-text"),
    ("Tfq", "an op of the add-on library tensorflow-quantum"),
    ("TensorsToScann", "an op of the add-on library ScaNN; export a BruteForce index instead"),
    ("TRTEngineOp", "a TensorRT engine; give the model as it was before the conversion"),
];
const PYTHON: &str = "it calls Python code, which is not part of the export";

/// Marks the nodes that no built-in kernel takes, and lists those that nothing else takes either:
/// each unknown op by name, and each known op that refuses its attributes, with the reason.
pub fn unsupported(
    ops: &Registry,
    graph: &mut Graph,
    has_other_kernel: &dyn Fn(&Node) -> bool,
) -> BTreeSet<String> {
    let mut found = BTreeSet::new();
    graph.visit_mut(&mut |node| {
        if matches!(node.op.as_str(), Node::PARAMETER | Node::RECURSE | "Placeholder")
            || Flow::of(&node.op).is_some()
        {
            return;
        }
        let (name, op) = (node.op.escape_debug(), ops.get(&node.op));
        let lack = match op.map(|op| op.build(node, None)) {
            Some(Ok(_)) => return,
            _ if let Ok(reason) = node.attrs.get::<&str>(Node::REFUSAL) => reason.to_owned(),
            Some(Err(error)) => format!("{name} ({})", error.message()),
            None => match ORIGINS.iter().find(|(prefix, _)| node.op.starts_with(prefix)) {
                Some((_, origin)) => format!("{name} ({origin})"),
                // Add-on libraries put their own name before their ops'.
                None if node.op.contains('>') => format!("{name} (an op of an add-on library)"),
                None => name.to_string(),
            },
        };
        node.lacks_kernel = true;
        if !op.is_some_and(|op| op.is_declared) && !has_other_kernel(node) {
            found.insert(lack);
        }
    });
    found
}
