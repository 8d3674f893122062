//! Components that send and receive as they run, and loops and branches in TensorFlow's lowered form.
//!
//! A `_Recv` can depend, through the client, on a `_Send` of the same component, and only the client
//! knows on which. So no order can be fixed in advance: each node runs on its device when its inputs
//! have come.

mod frames;
mod run;

use std::collections::HashMap;
use std::ops::Range;

use futures::{StreamExt, TryStreamExt, stream};

use super::compiler::NodeCompiler;
use super::rendezvous::Edge;
use super::rewrite;
use crate::error::{Result, bail, ensure, error};
use crate::graph::{Attrs, Node, Signature};
use crate::kernels::murmur;
use crate::proto::{FunctionDef, NodeDef};
use crate::runtime::Function;
use crate::tensor::Tensor;

const COMPILED_AT_ONCE: usize = 4;
/// The most branches that a `Case` may have.
const MAX_BRANCHES: usize = 1 << 16;

pub fn talks_to_others(function: &FunctionDef) -> bool {
    function
        .node_def
        .iter()
        .any(|node| matches!(node.op.as_str(), "_Send" | "_Recv" | "_HostSend" | "_HostRecv"))
}

pub fn is_lowered(function: &FunctionDef) -> bool {
    function.node_def.iter().any(|node| node.op == "Merge")
}

pub struct Dataflow {
    vertices: Vec<Vertex>,
    arguments: usize,
    results: usize,
    /// For each loop, the number of `Enter` nodes that it has in this component.
    enters: HashMap<u64, usize>,
}

struct Vertex {
    name: String,
    kind: VertexKind,
    inputs: usize,
    control_inputs: usize,
    out_edges: Vec<OutEdge>,
    /// The vertices that have a control edge from this vertex.
    control_successors: Vec<usize>,
}

#[derive(Clone, Copy)]
struct OutEdge {
    output: usize,
    vertex: usize,
    input: usize,
}

enum VertexKind {
    Argument(usize),
    Result(usize),
    Constant(Tensor),
    /// The vertex's outputs are its inputs.
    Forward,
    /// The vertex runs even if its control inputs are dead.
    Trigger,
    Compute(Function),
    Send(Edge),
    Receive(Edge),
    /// A `Switch` with this number of outputs.
    Switch(usize),
    Merge,
    Enter(EnterAttrs),
    Exit,
    NextIteration,
}

#[derive(Clone, Copy)]
struct EnterAttrs {
    /// The hash of the loop's name.
    frame: u64,
    /// Whether every iteration gets the value, and not only the first.
    is_constant: bool,
    parallel_iterations: u64,
}

impl Dataflow {
    pub async fn new(compiler: &NodeCompiler<'_>, function: &FunctionDef) -> Result<Self> {
        rewrite::ensure_no_side_outputs(function)?;
        let (signature, nodes) =
            (function.signature.clone().unwrap_or_default(), &function.node_def);
        let positions: HashMap<_, _> = nodes
            .iter()
            .map(|node| node.name.as_str())
            .chain(signature.input_arg.iter().map(|arg| arg.name.as_str()))
            .zip(0..)
            .collect();
        let source = |input: &str| {
            let name = input.trim_start_matches('^').split(':').next().unwrap_or_default();
            positions
                .get(name)
                .copied()
                .ok_or_else(|| error!(InvalidArgument, "there is no node {name:?}"))
        };
        // Each input resolves to a vertex and a range of its outputs. A control input has no range.
        let resolve = |input: &String| {
            let vertex = source(input)?;
            Ok((
                vertex,
                (!input.starts_with('^'))
                    .then(|| outputs_read(compiler, nodes.get(vertex), input))
                    .transpose()?,
            ))
        };
        let mut edges = nodes
            .iter()
            .map(|node| node.input.iter().map(resolve).collect())
            .collect::<Result<Vec<Vec<_>>>>()?;
        let count = |edges: &[(usize, Option<Range<usize>>)]| {
            edges.iter().flat_map(|(_, outputs)| outputs).map(ExactSizeIterator::len).sum()
        };
        let kinds = Vec::from_iter(
            nodes.iter().zip(&edges).map(|(node, edges)| kind_of(compiler, node, count(edges))),
        );
        let kinds: Vec<_> = stream::iter(kinds).buffered(COMPILED_AT_ONCE).try_collect().await?;

        let mut named = Vec::from_iter(nodes.iter().map(|node| node.name.clone()).zip(kinds));
        for (index, arg) in signature.input_arg.iter().enumerate() {
            named.push((arg.name.clone(), VertexKind::Argument(index)));
            edges.push(Vec::new());
        }
        for (index, arg) in signature.output_arg.iter().enumerate() {
            let returned = function
                .ret
                .get(&arg.name)
                .ok_or_else(|| error!(InvalidArgument, "{:?} is not returned", arg.name))?;
            named.push((arg.name.clone(), VertexKind::Result(index)));
            edges.push(vec![resolve(returned)?]);
        }
        let vertex = |(name, kind)| Vertex {
            name,
            kind,
            inputs: 0,
            control_inputs: 0,
            out_edges: Vec::new(),
            control_successors: Vec::new(),
        };
        let (mut vertices, mut enters) =
            (Vec::from_iter(named.into_iter().map(vertex)), HashMap::new());
        for (vertex, edges) in edges.into_iter().enumerate() {
            for (source, outputs) in edges {
                let Some(outputs) = outputs else {
                    vertices[source].control_successors.push(vertex);
                    vertices[vertex].control_inputs += 1;
                    continue;
                };
                for output in outputs {
                    let input = vertices[vertex].inputs;
                    vertices[source].out_edges.push(OutEdge { output, vertex, input });
                    vertices[vertex].inputs += 1;
                }
            }
            if let VertexKind::Enter(entry) = &vertices[vertex].kind {
                *enters.entry(entry.frame).or_default() += 1;
            }
        }
        Ok(Self {
            vertices,
            arguments: signature.input_arg.len(),
            results: signature.output_arg.len(),
            enters,
        })
    }
}

/// Returns the outputs of its producer that an input such as `split:output:1` means.
fn outputs_read(
    compiler: &NodeCompiler,
    producer: Option<&NodeDef>,
    input: &str,
) -> Result<Range<usize>> {
    let (Some(producer), mut parts) = (producer, input.split(':').skip(1)) else { return Ok(0..1) };
    let (name, index) = (
        parts.next().unwrap_or_default(),
        parts.next().and_then(|index| index.parse::<usize>().ok()),
    );
    let named = match (compiler.functions.get(&producer.op), Signature::of(&producer.op)) {
        (Some(function), _) => {
            let mut outputs = function.signature.iter().flat_map(|signature| &signature.output_arg);
            outputs.position(|arg| arg.name == name).map(|at| at..at + 1)
        }
        (_, Some(signature)) => {
            let attrs = Attrs::decode(&producer.attr, &Attrs::default());
            signature.output_count(&attrs).map(|_| signature.outputs_named(name, &attrs))?
        }
        // All other ops have one output or one list.
        _ => Some(0..index.map_or(1, |index| index.saturating_add(1))),
    };
    let read = match index {
        Some(index) => named.and_then(|mut named| named.nth(index)).map(|at| at..at + 1),
        None => named,
    };
    read.ok_or_else(|| error!(InvalidArgument, "{input:?} is not an output of its node"))
}

async fn kind_of(compiler: &NodeCompiler<'_>, node: &NodeDef, inputs: usize) -> Result<VertexKind> {
    let attrs = Attrs::decode(&node.attr, &Attrs::default());
    let kind = async {
        let (kind, takes) = match node.op.as_str() {
            "Const" | "HostConst" => {
                (VertexKind::Constant(attrs.get::<&Tensor>("value")?.clone()), 0)
            }
            "LoopCond" => (VertexKind::Forward, inputs),
            op if compiler.context.env.devices.forwards_inputs(op) => (VertexKind::Forward, inputs),
            "ControlTrigger" => (VertexKind::Trigger, 0),
            "_Send" | "_HostSend" => (VertexKind::Send(Edge::of(&node.attr)?), 1),
            "_Recv" | "_HostRecv" => (VertexKind::Receive(Edge::of(&node.attr)?), 0),
            "Switch" => (VertexKind::Switch(2), 2),
            "_SwitchN" => {
                (VertexKind::Switch(attrs.get::<usize>("num_outs")?.clamp(1, MAX_BRANCHES)), 2)
            }
            "Merge" => (VertexKind::Merge, inputs.max(1)),
            "Enter" => {
                let frame = murmur(attrs.get::<&str>("frame_name")?.as_bytes());
                let parallel_iterations =
                    attrs.optional::<usize>("parallel_iterations")?.unwrap_or(10).clamp(1, 1024)
                        as u64;
                (
                    VertexKind::Enter(EnterAttrs {
                        frame,
                        is_constant: attrs.optional("is_constant")?.unwrap_or(false),
                        parallel_iterations,
                    }),
                    1,
                )
            }
            "Exit" => (VertexKind::Exit, 1),
            "NextIteration" => (VertexKind::NextIteration, 1),
            Node::PARAMETER | Node::RECURSE => {
                bail!(InvalidArgument, "its op is internal to the runtime")
            }
            _ => (VertexKind::Compute(compiler.compile(node, inputs, &[]).await?), inputs),
        };
        ensure!(inputs == takes, "it cannot take {inputs} inputs");
        Ok(kind)
    };
    kind.await.map_err(|error| error.within(format_args!("node {:?} ({})", node.name, node.op)))
}
