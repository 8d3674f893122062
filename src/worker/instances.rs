//! A client's ops and functions, compiled once for each device and set of attributes.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;

use bytes::Bytes;
use parking_lot::Mutex;
use prost::Message;
use tokio::sync::OnceCell;

use super::context::{Context, charge};
use super::dataflow::{self, Dataflow};
use super::functions::mentions;
use super::rewrite;
use crate::device::{Device, DeviceName};
use crate::error::{Result, bail, ensure, error};
use crate::graph::{Attr, Attrs, Flow, FunctionRef, Node, Signature};
use crate::proto::eager::Operation;
use crate::proto::{ArgDef, AttrKind, FunctionDef, NodeDef, OpDef};
use crate::remote::wire;
use crate::runtime::{Bare, Function};
use crate::tensor::{Reservation, Tensor};

/// Past this many, those of single ops are dropped, to be compiled again.
const MAX_INSTANCES: usize = 4096;
/// What an instance counts for, besides its weights.
const INSTANCE_BYTES: usize = 4 << 10;
/// The function around a single node. TensorFlow's own cannot have such a name.
const WRAPPER: &str = "eager op";

pub enum Instance {
    Whole(Function),
    /// It exchanges tensors with other tasks while it runs.
    Dataflow {
        graph: Dataflow,
        _room: Reservation,
    },
}

struct Entry {
    instance: OnceCell<Arc<Instance>>,
    /// Compiling it again would make no difference that a client could see.
    is_disposable: bool,
    _room: Reservation,
}

/// The op or function, and all else that tells its instances apart.
type Key = (String, Vec<u8>);

#[derive(Default)]
pub struct Instances(Mutex<HashMap<Key, Arc<Entry>>>);

/// The arguments' values matter only if they are constants.
fn key_of(operation: &Operation, device: &Device, constants: usize) -> Key {
    let (inputs, mut key) = (&operation.op_inputs, Vec::from(device.info().full_name()));
    key.extend(inputs.len().to_le_bytes());
    for handle in inputs[inputs.len() - constants..].iter().flat_map(|input| &input.remote_handle) {
        key.extend(handle.op_id.to_le_bytes().into_iter().chain(handle.output_num.to_le_bytes()));
    }
    for (name, attr) in operation.attrs.iter().filter(|(name, _)| !is_about_the_client(name)) {
        key.extend(name.bytes().chain([0]));
        attr.encode_length_delimited(&mut key).expect("a vector has room");
    }
    (operation.name.clone(), key)
}

/// These set up TensorFlow's own executor.
fn is_about_the_client(attr: &str) -> bool {
    matches!(attr, "config_proto" | "executor_type")
}

impl Instances {
    pub fn forget(&self, function: &str) {
        self.0.lock().retain(|(name, _), _| name != function);
    }

    pub async fn get(
        &self,
        context: &Arc<Context>,
        operation: &Operation,
        device: &Device,
        inputs: &[Tensor],
    ) -> Result<Arc<Instance>> {
        let constants =
            context.functions.lock().get(&operation.name).map(|function| function.constants);
        ensure!(
            constants.is_some() || !operation.is_function,
            NotFound,
            "function {:?} is not registered",
            operation.name
        );
        let handles =
            operation.op_inputs.iter().rev().take_while(|input| input.remote_handle.is_some());
        let fixed = handles.take(constants.unwrap_or(0)).count();
        let entry = self.entry(key_of(operation, device, fixed), device, || {
            let is_seeded = |seed| {
                operation.attrs.get(seed).is_some_and(|seed| seed.value != Some(AttrKind::Int(0)))
            };
            constants.is_none() && !is_seeded("seed") && !is_seeded("seed2")
        })?;
        if let Some(instance) = entry.instance.get() {
            return Ok(instance.clone());
        }
        let (context, operation, device) = (context.clone(), operation.clone(), device.clone());
        let (parameters, constants) =
            (inputs.len() - fixed, inputs[inputs.len() - fixed..].to_vec());
        // It outlives the call, or calls with short deadlines would never see it finish.
        let compiled = tokio::spawn(async move {
            let make = || instantiate(&context, &operation, &device, parameters, &constants);
            entry.instance.get_or_try_init(make).await.cloned()
        });
        compiled.await.map_err(|cause| error!(Internal, "compiling failed: {cause}"))?
    }

    fn entry(
        &self,
        key: Key,
        device: &Device,
        is_disposable: impl Fn() -> bool,
    ) -> Result<Arc<Entry>> {
        let mut entries = self.0.lock();
        if let Some(entry) = entries.get(&key) {
            return Ok(entry.clone());
        }
        if entries.len() % MAX_INSTANCES == MAX_INSTANCES - 1 {
            entries.retain(|_, entry| {
                !entry.is_disposable
                    && (entry.instance.initialized() || Arc::strong_count(entry) > 1)
            });
        }
        let _room = charge(device, key.0.len() + key.1.len() + INSTANCE_BYTES)?;
        let entry = Entry { instance: OnceCell::new(), is_disposable: is_disposable(), _room };
        Ok(entries.entry(key).or_insert(Arc::new(entry)).clone())
    }
}

async fn instantiate(
    context: &Context,
    operation: &Operation,
    device: &Device,
    parameters: usize,
    constants: &[Tensor],
) -> Result<Arc<Instance>> {
    let mut node = NodeDef {
        name: operation.name.clone(),
        op: operation.name.clone(),
        attr: operation.attrs.clone(),
        ..NodeDef::default()
    };
    node.attr.retain(|name, _| !is_about_the_client(name));
    let functions = context.functions.lock().called_by(&node)?;
    let nodes = || functions.values().flat_map(|function| &function.node_def);
    let declared = nodes().map(|node| wire::declared_in(&node.attr)).fold(0, usize::saturating_add);
    // The device counts a compiled function's constants itself, but only once they have been made.
    drop(charge(device, declared)?);
    let compiler = Compiler { context, device, functions };

    let component =
        compiler.functions.get(&operation.name).filter(|_| operation.is_component_function);
    let dataflow = async |component| {
        let _room = charge(device, declared)?;
        Ok(Arc::new(Instance::Dataflow {
            graph: Dataflow::new(&compiler, component).await?,
            _room,
        }))
    };
    if let Some(component) = component.filter(|component| dataflow::talks_to_others(component)) {
        return dataflow(component).await;
    }
    match (compiler.compile(&node, parameters, constants).await, component) {
        // Loops that Python has lowered cannot always be put together again.
        (Err(_), Some(component)) if dataflow::is_lowered(component) => dataflow(component).await,
        (whole, _) => Ok(Arc::new(Instance::Whole(whole?))),
    }
}

pub struct Compiler<'a> {
    pub context: &'a Context,
    device: &'a Device,
    pub functions: BTreeMap<String, FunctionDef>,
}

impl Compiler<'_> {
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
        let bare = Bare {
            functions: self.library_of(wrapper)?,
            function: FunctionRef { name: WRAPPER.to_owned(), attrs: Attrs::default() },
            arguments: parameters
                .chain(constants.iter().map(|value| Node::constant("weights", value.clone())))
                .collect(),
            resource: Box::new(self.context.resources(self.device)),
        };
        self.context.facilities.devices.compile_bare(&node.op, bare, self.device.name()).await
    }

    /// The wrapper and all that it calls, in ops that the runtime knows.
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
            self.context.facilities.devices.ops().get(op),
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
