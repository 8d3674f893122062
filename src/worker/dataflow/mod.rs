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

use super::compiler::Compiler;
use super::rendezvous::Edge;
use super::rewrite;
use crate::error::{Result, bail, ensure, error};
use crate::graph::{Attrs, Node, Signature};
use crate::kernels::murmur;
use crate::proto::{FunctionDef, NodeDef};
use crate::runtime::Function;
use crate::tensor::Tensor;

const COMPILED_AT_ONCE: usize = 4;
/// The most branches of a `Case`.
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
    /// For each loop, how many `Enter`s it has here.
    enters: HashMap<u64, usize>,
}

struct Vertex {
    name: String,
    action: Action,
    inputs: usize,
    waits: usize,
    readers: Vec<Reader>,
    /// Those that wait for it.
    followers: Vec<usize>,
}

#[derive(Clone, Copy)]
struct Reader {
    output: usize,
    vertex: usize,
    input: usize,
}

enum Action {
    Argument(usize),
    Result(usize),
    Constant(Tensor),
    /// Its outputs are its inputs.
    Forward,
    /// It runs even if what it waits for is dead.
    Trigger,
    Compute(Function),
    Send(Edge),
    Receive(Edge),
    /// With the number of its outputs.
    Switch(usize),
    Merge,
    Enter(Entry),
    Exit,
    NextIteration,
}

#[derive(Clone, Copy)]
struct Entry {
    /// The hash of the loop's name.
    frame: u64,
    /// Every turn gets it, and not only the first.
    is_constant: bool,
    parallel_turns: u64,
}

impl Dataflow {
    pub async fn new(compiler: &Compiler<'_>, function: &FunctionDef) -> Result<Self> {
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
        // For each vertex, what it takes: a vertex, and the outputs of it, or none to wait for it.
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
        let actions = Vec::from_iter(
            nodes.iter().zip(&edges).map(|(node, edges)| action_of(compiler, node, count(edges))),
        );
        let actions: Vec<_> =
            stream::iter(actions).buffered(COMPILED_AT_ONCE).try_collect().await?;

        let mut named = Vec::from_iter(nodes.iter().map(|node| node.name.clone()).zip(actions));
        for (index, arg) in signature.input_arg.iter().enumerate() {
            named.push((arg.name.clone(), Action::Argument(index)));
            edges.push(Vec::new());
        }
        for (index, arg) in signature.output_arg.iter().enumerate() {
            let returned = function
                .ret
                .get(&arg.name)
                .ok_or_else(|| error!(InvalidArgument, "{:?} is not returned", arg.name))?;
            named.push((arg.name.clone(), Action::Result(index)));
            edges.push(vec![resolve(returned)?]);
        }
        let vertex = |(name, action)| Vertex {
            name,
            action,
            inputs: 0,
            waits: 0,
            readers: Vec::new(),
            followers: Vec::new(),
        };
        let (mut vertices, mut enters) =
            (Vec::from_iter(named.into_iter().map(vertex)), HashMap::new());
        for (vertex, edges) in edges.into_iter().enumerate() {
            for (source, outputs) in edges {
                let Some(outputs) = outputs else {
                    vertices[source].followers.push(vertex);
                    vertices[vertex].waits += 1;
                    continue;
                };
                for output in outputs {
                    let input = vertices[vertex].inputs;
                    vertices[source].readers.push(Reader { output, vertex, input });
                    vertices[vertex].inputs += 1;
                }
            }
            if let Action::Enter(entry) = &vertices[vertex].action {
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

/// Which of its producer's outputs an input such as `split:output:1` means.
fn outputs_read(
    compiler: &Compiler,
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
        // The rest have one output or one list.
        _ => Some(0..index.map_or(1, |index| index.saturating_add(1))),
    };
    let read = match index {
        Some(index) => named.and_then(|mut named| named.nth(index)).map(|at| at..at + 1),
        None => named,
    };
    read.ok_or_else(|| error!(InvalidArgument, "{input:?} is not an output of its node"))
}

async fn action_of(compiler: &Compiler<'_>, node: &NodeDef, inputs: usize) -> Result<Action> {
    let attrs = Attrs::decode(&node.attr, &Attrs::default());
    let action = async {
        let (action, takes) = match node.op.as_str() {
            "Const" | "HostConst" => (Action::Constant(attrs.get::<&Tensor>("value")?.clone()), 0),
            "Identity" | "IdentityN" | "LoopCond" | "NoOp" => (Action::Forward, inputs),
            "ControlTrigger" => (Action::Trigger, 0),
            "_Send" | "_HostSend" => (Action::Send(Edge::of(&node.attr)?), 1),
            "_Recv" | "_HostRecv" => (Action::Receive(Edge::of(&node.attr)?), 0),
            "Switch" => (Action::Switch(2), 2),
            "_SwitchN" => {
                (Action::Switch(attrs.get::<usize>("num_outs")?.clamp(1, MAX_BRANCHES)), 2)
            }
            "Merge" => (Action::Merge, inputs.max(1)),
            "Enter" => {
                let frame = murmur(attrs.get::<&str>("frame_name")?.as_bytes());
                let parallel_turns =
                    attrs.optional::<usize>("parallel_iterations")?.unwrap_or(10).clamp(1, 1024)
                        as u64;
                (
                    Action::Enter(Entry {
                        frame,
                        is_constant: attrs.optional("is_constant")?.unwrap_or(false),
                        parallel_turns,
                    }),
                    1,
                )
            }
            "Exit" => (Action::Exit, 1),
            "NextIteration" => (Action::NextIteration, 1),
            Node::PARAMETER | Node::RECURSE => {
                bail!(InvalidArgument, "its op is internal to the runtime")
            }
            _ => (Action::Compute(compiler.compile(node, inputs, &[]).await?), inputs),
        };
        ensure!(inputs == takes, "it cannot take {inputs} inputs");
        Ok(action)
    };
    action.await.map_err(|error| error.within(format_args!("node {:?} ({})", node.name, node.op)))
}
