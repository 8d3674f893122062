//! Follows every node that makes floats with a `CheckNumerics`.

use crate::graph::{Attr, Flow, Graph, Node, Port, Signature, decode_dtype, encode_dtype};
use crate::kernels::Registry;
use crate::tensor::DType;

/// The values that [`Load::check_numerics`](crate::Load::check_numerics) stops at.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum NumericCheck {
    /// NaN and the infinities.
    NotFinite,
    /// NaN alone, for a model that masks with infinities.
    Nan,
}

/// A `DataType`, if it is known.
type Number = Option<i32>;

/// `inputs` has the name and the dtype of each parameter.
pub fn add_checks(
    ops: &Registry,
    graph: &mut Graph,
    inputs: &[(&str, Option<DType>)],
    check: NumericCheck,
) {
    for (&id, (name, _)) in graph.parameters.iter().zip(inputs) {
        graph.nodes[id].name = (*name).to_owned();
    }
    let parameters = Vec::from_iter(inputs.iter().map(|(_, dtype)| dtype.map(encode_dtype)));
    Checker { ops, check }.graph(graph, &parameters, true);
}

#[derive(Clone, Copy)]
struct Checker<'a> {
    ops: &'a Registry,
    check: NumericCheck,
}

impl Checker<'_> {
    /// Returns the types of the results.
    fn graph(self, graph: &mut Graph, parameters: &[Number], is_outermost: bool) -> Vec<Number> {
        let count = graph.nodes.len();
        let (mut types, mut checks) = (vec![Vec::new(); count], vec![Vec::new(); count]);
        graph.parameters.iter().zip(parameters).for_each(|(&id, &it)| types[id] = vec![it]);
        let type_of = |types: &[Vec<Number>], port: &Port| *types[port.node].get(port.index)?;
        let mut places = Vec::new();
        for id in 0..count {
            let node = &mut graph.nodes[id];
            node.after.extend(node.inputs.iter().flat_map(|port| &checks[port.node]));
            let inputs = Vec::from_iter(node.inputs.iter().map(|port| type_of(&types, port)));
            if let Some(flow) = Flow::of(&node.op) {
                let arguments = &inputs[flow.first_argument()..];
                node.bodies
                    .iter_mut()
                    .for_each(|body| types[id] = self.graph(body, arguments, false));
                node.has_effects |= node.bodies.iter().any(Graph::has_effects);
                continue;
            }
            if node.op != Node::PARAMETER {
                types[id] = output_types(node, &inputs);
            }
            if !self.may_fail(node, is_outermost) {
                continue;
            }
            for (index, number) in types[id].iter().enumerate() {
                let dtype = number.and_then(|number| decode_dtype(number).ok());
                if let Some(dtype) = dtype.filter(|dtype| dtype.is_float()) {
                    checks[id].push(self.add(graph, Port { node: id, index }, dtype));
                }
            }
            places.resize(graph.nodes.len() - count, id + 1);
        }
        let results = graph.results.iter().map(|port| type_of(&types, port)).collect();
        graph.insert_last(&places);
        results
    }

    fn may_fail(self, node: &Node, is_outermost: bool) -> bool {
        match node.value().filter(|value| value.dtype().is_float()) {
            // Such a scalar is meant, as the bound of a clip or as JAX's filler for a bad index.
            Some(value) if value.len() == 1 => false,
            // Checking weights in each call would keep them from being packed.
            Some(value) => (value.cast(DType::F32))
                .is_ok_and(|values| values.words::<f32>().iter().any(|x| !x.is_finite())),
            None if node.op == Node::PARAMETER => is_outermost,
            None => !node.is_plumbing() && !node.is_narrow_weights(),
        }
    }

    /// The new nodes are named as the one that they check, so that an error names that.
    fn add(self, graph: &mut Graph, port: Port, dtype: DType) -> usize {
        let Node { name, function, constraint, op, .. } = &graph.nodes[port.node];
        let message = match &**op {
            Node::PARAMETER => "an input".to_owned(),
            op => format!("output {} of this {op}", port.index),
        };
        let (function, constraint) = (function.clone(), constraint.clone());
        let mut node = Node { function, constraint, ..Node::new(name, "Tanh", &[port]) };
        node.attrs.set("T", Attr::Type(encode_dtype(dtype)));
        if self.check == NumericCheck::Nan {
            // This function makes an infinity finite, and keeps NaN.
            self.ops.resolve(&mut node);
            node.inputs[0] = Port::first(graph.add(node.clone()));
        }
        (node.op, node.has_effects) = ("CheckNumerics".to_owned(), true);
        node.attrs.set("message", Attr::Bytes(message.into()));
        self.ops.resolve(&mut node);
        graph.add(node)
    }
}

/// The optimizer's own nodes may lack their type attributes, so those are set from the inputs.
fn output_types(node: &Node, inputs: &[Number]) -> Vec<Number> {
    if let Some(value) = node.value() {
        return vec![Some(encode_dtype(value.dtype()))];
    }
    let Some(signature) = Signature::of(&node.op) else { return Vec::new() };
    let mut attrs = node.attrs.clone();
    if let Some(inputs) = inputs.iter().copied().collect::<Option<Vec<_>>>() {
        drop(signature.describe_inputs(&mut attrs, &inputs));
    }
    let outputs = signature.describe_outputs(&attrs).unwrap_or_default();
    outputs.into_iter().take(node.outputs).map(|(_, number)| Some(number)).collect()
}
