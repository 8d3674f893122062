//! Compiles one of a client's nodes as a function of the runtime.

use std::collections::BTreeMap;

use bytes::Bytes;
use prost::Message;

use super::context::ClientContext;
use super::functions::mentions;
use super::rewrite;
use crate::device::{Device, DeviceName};
use crate::error::{Result, bail, ensure, error};
use crate::graph::{Attr, Attrs, Flow, FunctionRef, Node, Signature};
use crate::optimize::Optimizer;
use crate::proto::{ArgDef, FunctionDef, NodeDef, OpDef};
use crate::remote::FUNCTION_PREFIX;
use crate::runtime::{Function, WorkerFunction};
use crate::tensor::Tensor;

/// The name of the function around a single node. TensorFlow's own functions cannot have such a
/// name.
const WRAPPER: &str = "eager op";

pub struct NodeCompiler<'a> {
    pub context: &'a ClientContext,
    pub device: &'a Device,
    /// Every function that the node calls.
    pub functions: BTreeMap<String, FunctionDef>,
}

impl NodeCompiler<'_> {
    /// Compiles one node, which may be a call. Its inputs are parameters and then constants.
    pub async fn compile(
        &self,
        node: &NodeDef,
        parameters: usize,
        constants: &[Tensor],
    ) -> Result<Function> {
        let outputs = self.output_count(node, parameters + constants.len())?;
        let names =
            |stem: &'static str, count| (0..count).map(move |index| format!("{stem}{index}"));
        let args = |stem, count| {
            names(stem, count).map(|name| ArgDef { name, ..ArgDef::default() }).collect()
        };
        let (inputs, name) = (parameters + constants.len(), node.name.replace([':', '^'], "_"));
        let wrapper = FunctionDef {
            signature: Some(OpDef {
                name: WRAPPER.to_owned(),
                input_arg: args("#in", inputs),
                output_arg: args("#out", outputs),
                ..OpDef::default()
            }),
            ret: names("#out", outputs).zip((0..).map(|index| format!("{name}:{index}"))).collect(),
            control_ret: BTreeMap::from([(name.clone(), name.clone())]),
            node_def: vec![NodeDef { name, input: names("#in", inputs).collect(), ..node.clone() }],
            attr: BTreeMap::new(),
        };
        let parameters = names("#in", parameters).map(|name| Node::new(name, Node::PARAMETER, &[]));
        let definition = WorkerFunction {
            functions: self.library_of(wrapper)?,
            function: FunctionRef { name: WRAPPER.to_owned(), attrs: Attrs::default() },
            // Our own client has rewritten the arithmetic already, and knew which of the constants
            // were variables.
            optimizer: Optimizer::all().arithmetic(!node.op.starts_with(FUNCTION_PREFIX)),
            arguments: parameters
                .chain(constants.iter().map(|value| Node::constant("weights", value.clone())))
                .collect(),
            resource: Box::new(self.context.resources(self.device)),
        };
        self.context.env.devices.compile_for_worker(&node.op, definition, self.device.name()).await
    }

    /// Returns the wrapper and every function that it calls, in ops that the runtime knows.
    fn library_of(&self, wrapper: FunctionDef) -> Result<Vec<(String, Bytes)>> {
        let (mut library, mut unseen) = (BTreeMap::new(), vec![(WRAPPER.to_owned(), wrapper)]);
        while let Some((name, mut function)) = unseen.pop() {
            let mut called = Vec::new();
            for node in &mut function.node_def {
                self.ensure_here(node)?;
                node.device.clear();
                mentions(node, &mut called);
            }
            library.insert(
                name,
                rewrite::into_plain_ops(function, |op| self.functions.contains_key(op))?
                    .encode_to_vec()
                    .into(),
            );
            for name in called {
                if let Some(function) =
                    self.functions.get(&name).filter(|_| !library.contains_key(&name))
                {
                    library.insert(name.clone(), Bytes::new());
                    unseen.push((name, function.clone()));
                }
            }
        }
        Ok(library.into_iter().collect())
    }

    fn ensure_here(&self, node: &NodeDef) -> Result<()> {
        let task = &self.context.task;
        ensure!(
            DeviceName::parse_full(&node.device)?.address_space().matches(task),
            Unimplemented,
            "node {:?} asks for {}, and a tensorcast worker does not split functions across tasks; \
             call the function outside the worker's device scope, so that the client splits it",
            node.name,
            node.device
        );
        Ok(())
    }

    fn output_count(&self, node: &NodeDef, inputs: usize) -> Result<usize> {
        if let Some(function) = self.functions.get(&node.op) {
            return Ok(function
                .signature
                .as_ref()
                .map_or(0, |signature| signature.output_arg.len()));
        }
        let (op, attrs) = (node.op.as_str(), Attrs::decode(&node.attr, &Attrs::default()));
        match (
            Flow::of(op.strip_prefix("Stateful").unwrap_or(op)),
            self.context.env.devices.ops().get(op),
        ) {
            (Some(Flow::While), _) => Ok(inputs),
            (Some(_), _) => Ok(attrs.get::<&[Attr]>("Tout")?.len()),
            (_, Some(op)) => op.output_count(&attrs, inputs),
            _ if let Some(count) = rewrite::output_count(op) => Ok(count),
            _ if Signature::of(op).is_some() => {
                bail!(Unimplemented, "tensorcast has no kernel for the op {op}")
            }
            _ => Err(error!(
                Unimplemented,
                "the op {op:?} is not served: a tensorcast worker runs none that reaches files, Python or other processes"
            )),
        }
    }
}
