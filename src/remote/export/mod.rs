//! Writes a segment as TensorFlow's functions: one for itself, and one for each body inside it.

mod body;

use std::collections::{BTreeMap, BTreeSet};

use body::{FunctionBody, Output};

use super::capture;
use crate::error::{Error, Result, ensure, error};
use crate::graph::{Attr, Attrs, Flow, FunctionRef, Graph, Node, Signature, encode_dtype};
use crate::proto::{ArgDef, FunctionDef, OpDef};
use crate::tensor::DType;

/// Returns the functions, with the segment's own last. The segment's function takes all the
/// captures after its parameters.
pub fn export(
    name: &str,
    graph: &Graph,
    parameters: &[i32],
    captures: &[i32],
    is_for_stock: bool,
) -> Result<Vec<FunctionDef>> {
    let mut exporter = Exporter { prefix: name, captures, is_for_stock, functions: Vec::new() };
    let (all, returns) = (Vec::from_iter(0..captures.len()), Returns::Results);
    exporter.function(graph, parameters, &all, returns)?;
    Ok(exporter.functions)
}

struct Exporter<'a> {
    prefix: &'a str,
    captures: &'a [i32],
    is_for_stock: bool,
    functions: Vec<FunctionDef>,
}

#[derive(Clone, Copy)]
enum Returns<'a> {
    Results,
    /// The function is a loop's condition for a stock worker, which checks for cancellation only in
    /// the op `LoopCond`.
    LoopCondition,
    /// A loop's body hands its captures on to the next iteration.
    ResultsAndCaptures,
    /// A branch's results must have the types of the first branch's.
    Like(&'a [i32]),
}

/// An op as it is to be written, with outputs that still lack the node's name.
struct ExportedOp {
    op: String,
    attrs: Attrs,
    outputs: Vec<Output>,
}

impl Exporter<'_> {
    /// Writes a graph as a function, and returns the function's name and the types of its results.
    fn function(
        &mut self,
        graph: &Graph,
        parameters: &[i32],
        captures: &[usize],
        returns: Returns,
    ) -> Result<(String, Vec<i32>)> {
        let mut body = FunctionBody::default();
        let dtypes =
            parameters.iter().copied().chain(captures.iter().map(|&index| self.captures[index]));
        let arguments: Vec<Output> = dtypes
            .enumerate()
            .map(|(index, dtype)| (body.new_name(&format!("arg{index}")), dtype))
            .collect();
        let captured = &arguments[parameters.len()..];
        body.captures = captures.iter().copied().zip(captured.iter().cloned()).collect();

        let mut outputs = vec![Vec::new(); graph.nodes.len()];
        graph
            .parameters
            .iter()
            .zip(&arguments)
            .for_each(|(&node, argument)| outputs[node] = vec![argument.clone()]);
        // A name is `None` for a node that is only an argument, and so needs no control edge.
        let mut names = vec![None::<String>; graph.nodes.len()];
        for (id, node) in
            graph.nodes.iter().enumerate().filter(|(_, node)| node.op != Node::PARAMETER)
        {
            let mut inputs: Vec<Output> =
                node.inputs.iter().map(|port| outputs[port.node][port.index].clone()).collect();
            inputs.extend(capture::index_of(node).map(|index| body.captures[&index].clone()));
            if capture::index_of(node).is_some() && node.after.is_empty() {
                outputs[id] = inputs;
                continue;
            }
            let waits: BTreeSet<_> =
                node.after.iter().filter_map(|&source| names[source].as_ref()).collect();
            let written = match Flow::of(&node.op) {
                Some(flow) => self.flow(node, flow, &mut inputs, &body),
                None => body.declare_input(node, &mut inputs).and_then(|()| plain(node, &inputs)),
            };
            let locate = |error: Error| error.within(node.describe());
            let ExportedOp { op, attrs, outputs: own } = written.map_err(locate)?;
            let input = inputs
                .into_iter()
                .map(|(input, _)| input)
                .chain(waits.iter().map(|name| format!("^{name}")));
            let name = body.add(&node.name, &op, input.collect(), &attrs).map_err(locate)?;
            outputs[id] = own
                .into_iter()
                .map(|(output, dtype)| body.carry((format!("{name}:{output}"), dtype)))
                .collect::<Result<_>>()?;
            names[id] = Some(name);
        }

        let mut results: Vec<Output> =
            graph.results.iter().map(|port| outputs[port.node][port.index].clone()).collect();
        match returns {
            Returns::LoopCondition if results[0].1 == encode_dtype(DType::Bool) => {
                let check =
                    body.add("go_on", "LoopCond", vec![results[0].0.clone()], &Attrs::default())?;
                results[0].0 = format!("{check}:output:0");
            }
            Returns::Results | Returns::LoopCondition => {}
            Returns::ResultsAndCaptures => results.extend_from_slice(captured),
            Returns::Like(dtypes) => {
                for ((result, &dtype), &port) in results.iter_mut().zip(dtypes).zip(&graph.results)
                {
                    if result.1 != dtype && graph.constant(port).is_some() {
                        *result = body.fake_param(dtype)?;
                    }
                }
            }
        }
        let effects = (0..names.len())
            .filter(|&id| graph.nodes[id].has_effects)
            .chain(graph.targets.iter().copied());
        let effects: BTreeSet<_> = effects.filter_map(|id| names[id].clone()).collect();
        let arg = |name: String, dtype| ArgDef { name, dtype, ..ArgDef::default() };
        let result_name = |index: usize| format!("result{index}");
        let name = format!("{}_{}", self.prefix, self.functions.len());
        let signature = OpDef {
            name: name.clone(),
            input_arg: arguments.into_iter().map(|(name, dtype)| arg(name, dtype)).collect(),
            output_arg: results
                .iter()
                .enumerate()
                .map(|(index, result)| arg(result_name(index), result.1))
                .collect(),
            attr: Vec::new(),
            is_stateful: true,
            control_output: effects.iter().cloned().collect(),
        };
        let dtypes = results.iter().map(|result| result.1).collect();
        self.functions.push(FunctionDef {
            signature: Some(signature),
            node_def: body.nodes,
            ret: results
                .into_iter()
                .enumerate()
                .map(|(index, result)| (result_name(index), result.0))
                .collect(),
            control_ret: effects.into_iter().map(|name| (name.clone(), name)).collect(),
            attr: BTreeMap::new(),
        });
        Ok((name, dtypes))
    }

    /// Writes a control-flow node, and adds the captures that its bodies use to its inputs.
    fn flow(
        &mut self,
        node: &Node,
        flow: Flow,
        inputs: &mut Vec<Output>,
        outer: &FunctionBody,
    ) -> Result<ExportedOp> {
        let mut captures = BTreeSet::new();
        node.bodies
            .iter()
            .for_each(|body| body.visit(&mut |_, node| captures.extend(capture::index_of(node))));
        let captures = Vec::from_iter(captures);
        let dtypes = |inputs: &[Output]| {
            Vec::from_iter(inputs[flow.first_argument()..].iter().map(|input| input.1))
        };
        let parameters = dtypes(inputs);
        inputs.extend(captures.iter().map(|index| outer.captures[index].clone()));

        let (mut functions, mut results) = (Vec::new(), Vec::new());
        for (index, body) in node.bodies.iter().enumerate() {
            let returns = match (flow, index) {
                (Flow::While, 0) if self.is_for_stock => Returns::LoopCondition,
                (_, 0) => Returns::Results,
                (Flow::While, _) => Returns::ResultsAndCaptures,
                _ => Returns::Like(&results),
            };
            let name;
            (name, results) = self.function(body, &parameters, &captures, returns)?;
            functions.push(name);
        }
        let function = |name: &String| {
            Attr::Function(FunctionRef { name: name.clone(), attrs: Attrs::default() }.into())
        };
        let list = |dtypes: &[i32]| Attr::List(dtypes.iter().copied().map(Attr::Type).collect());
        let (taken, given) = (list(&dtypes(inputs)), list(&results));
        let (op, named) = match (flow, &functions[..]) {
            (Flow::While, [cond, body]) => {
                ("While", vec![("T", taken), ("cond", function(cond)), ("body", function(body))])
            }
            (Flow::If, [then, other]) => (
                "If",
                vec![
                    ("Tcond", Attr::Type(inputs[0].1)),
                    ("Tin", taken),
                    ("Tout", given),
                    ("then_branch", function(then)),
                    ("else_branch", function(other)),
                ],
            ),
            (Flow::Call, [callee]) => (
                "StatefulPartitionedCall",
                vec![("Tin", taken), ("Tout", given), ("f", function(callee))],
            ),
            _ => {
                let branches = Attr::List(functions.iter().map(function).collect());
                ("Case", vec![("Tin", taken), ("Tout", given), ("branches", branches)])
            }
        };
        let mut attrs = Attrs::default();
        named.into_iter().for_each(|(name, attr)| attrs.set(name, attr));
        let outputs = results
            .into_iter()
            .enumerate()
            .map(|(index, dtype)| (format!("output:{index}"), dtype));
        Ok(ExportedOp { op: op.to_owned(), attrs, outputs: outputs.collect() })
    }
}

/// Writes an ordinary op. The optimizer's own nodes have no type attributes, so all type attributes
/// are set from the inputs.
fn plain(node: &Node, inputs: &[Output]) -> Result<ExportedOp> {
    let op = if capture::index_of(node).is_some() { "Identity" } else { &node.op };
    let signature =
        Signature::of(op).ok_or_else(|| error!(Unimplemented, "it cannot be sent to a worker"))?;
    let mut attrs = if op == node.op { node.attrs.clone() } else { Attrs::default() };
    node.value().inspect(|value| attrs.set("dtype", Attr::Type(encode_dtype(value.dtype()))));
    signature.describe_inputs(&mut attrs, &Vec::from_iter(inputs.iter().map(|input| input.1)))?;
    let outputs = signature.describe_outputs(&attrs)?;
    ensure!(
        outputs.len() >= node.outputs,
        "it has {} outputs, not {}",
        outputs.len(),
        node.outputs
    );
    Ok(ExportedOp { op: op.to_owned(), attrs, outputs })
}
