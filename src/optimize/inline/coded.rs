//! Lets quantized and 8-bit float values flow through a graph as integers, and keeps them inside it.

use crate::error::{Result, ensure};
use crate::graph::{
    Attr, Attrs, CodedType, Flow, Graph, Port, Signature, dtype_name, encode_dtype,
};
use crate::kernels::{Carries, Registry};

/// Names the carriers in the attributes of the ops to which that makes no difference. Any other op
/// that has a coded type reads it for itself, or is refused for it.
pub fn use_carriers(ops: &Registry, graph: &mut Graph) -> Result<()> {
    (0..graph.results.len()).try_for_each(|result| ensure_plain_result(graph, result))?;
    graph.visit_mut(&mut |node| {
        let carries = match ops.get(&node.op) {
            Some(op) if op.traits.forwards_inputs => Carries::All,
            Some(op) => op.carries,
            None if Flow::of(&node.op).is_some() => Carries::All,
            None => Carries::Nothing,
        };
        if carries != Carries::Nothing {
            node.attrs.values_mut().for_each(|attr| replace(attr, carries));
        }
    });
    Ok(())
}

fn replace(attr: &mut Attr, carries: Carries) {
    if let Attr::List(items) = attr {
        items.iter_mut().for_each(|item| replace(item, carries));
    } else if let Some(coded) = CodedType::of_attr(attr)
        && (carries == Carries::All || !coded.is_float())
    {
        *attr = Attr::Type(encode_dtype(coded.carrier()));
    }
}

fn ensure_plain_result(graph: &Graph, result: usize) -> Result<()> {
    let Port { node, index } = graph.results[result];
    let node = &graph.nodes[node];
    match (&node.bodies[..], Flow::of(&node.op)) {
        // A call has no attribute for its types.
        ([body], Some(Flow::Call)) => ensure_plain_result(body, index),
        _ => ensure_plain(&node.name, &node.op, &node.attrs, index),
    }
}

/// Refuses to feed or return an output whose type is coded, since a caller would take it for integers.
pub fn ensure_plain(name: &str, op: &str, attrs: &Attrs, output: usize) -> Result<()> {
    let number = |attr: &Attr| if let Attr::Type(number) = attr { Some(*number) } else { None };
    let listed = |list| attrs.get::<&[Attr]>(list).ok()?.get(output).and_then(number);
    let found = match Signature::of(op) {
        Some(signature) => signature.output_type(attrs, output),
        None => listed("Tout").or_else(|| listed("T")).or_else(|| number(attrs.raw("dtype")?)),
    };
    let coded = found.filter(|&number| CodedType::of(number).is_some());
    ensure!(
        coded.is_none(),
        Unimplemented,
        "output {output} of {name:?} is {}, which cannot be fed or returned; convert it in the graph",
        dtype_name(coded.unwrap_or_default())
    );
    Ok(())
}
