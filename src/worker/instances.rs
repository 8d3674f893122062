//! A client's ops and functions, compiled once for each device and set of attributes.

use std::collections::HashMap;
use std::sync::Arc;

use parking_lot::Mutex;
use prost::Message;
use tokio::sync::OnceCell;

use super::compiler::NodeCompiler;
use super::context::{ClientContext, charge};
use super::dataflow::{self, Dataflow};
use crate::device::Device;
use crate::error::{Result, ensure, error};
use crate::proto::eager::Operation;
use crate::proto::{AttrKind, NodeDef};
use crate::remote::wire;
use crate::runtime::Function;
use crate::tensor::{Reservation, Tensor};

/// Past this many instances, those of single ops are dropped, to be compiled again when needed.
const MAX_INSTANCES: usize = 4096;
/// The bytes that are charged for an instance, besides its weights.
const INSTANCE_BYTES: usize = 4 << 10;

pub enum Instance {
    Whole(Function),
    /// A component that exchanges tensors with other tasks while it runs.
    Dataflow {
        graph: Dataflow,
        _reservation: Reservation,
    },
}

struct CacheEntry {
    instance: OnceCell<Arc<Instance>>,
    /// Whether the instance can be compiled again with no difference that a client could see.
    is_disposable: bool,
    _reservation: Reservation,
}

/// The name of the op or function, and everything else that tells its instances apart.
type InstanceKey = (String, Vec<u8>);

#[derive(Default)]
pub struct Instances(Mutex<HashMap<InstanceKey, Arc<CacheEntry>>>);

/// An argument's value is part of the key only if the argument is a constant.
fn key_of(operation: &Operation, device: &Device, constants: usize) -> InstanceKey {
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

/// These attributes configure TensorFlow's own executor.
fn is_about_the_client(attr: &str) -> bool {
    matches!(attr, "config_proto" | "executor_type")
}

impl Instances {
    pub fn forget(&self, function: &str) {
        self.0.lock().retain(|(name, _), _| name != function);
    }

    pub async fn get(
        &self,
        context: &Arc<ClientContext>,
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
        // The compilation outlives the call, or calls with short deadlines would never see it
        // finish.
        let compiled = tokio::spawn(async move {
            let make = || instantiate(&context, &operation, &device, parameters, &constants);
            entry.instance.get_or_try_init(make).await.cloned()
        });
        compiled.await.map_err(|cause| error!(Internal, "compiling failed: {cause}"))?
    }

    fn entry(
        &self,
        key: InstanceKey,
        device: &Device,
        is_disposable: impl Fn() -> bool,
    ) -> Result<Arc<CacheEntry>> {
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
        let _reservation = charge(device, key.0.len() + key.1.len() + INSTANCE_BYTES)?;
        let entry =
            CacheEntry { instance: OnceCell::new(), is_disposable: is_disposable(), _reservation };
        Ok(entries.entry(key).or_insert(Arc::new(entry)).clone())
    }
}

async fn instantiate(
    context: &ClientContext,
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
    let compiler = NodeCompiler { context, device, functions };

    let component =
        compiler.functions.get(&operation.name).filter(|_| operation.is_component_function);
    let dataflow = async |component| {
        let _reservation = charge(device, declared)?;
        Ok(Arc::new(Instance::Dataflow {
            graph: Dataflow::new(&compiler, component).await?,
            _reservation,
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
