//! The backend of a worker's device. A segment is a function there, and a run is one call.

use std::sync::Arc;

use futures::FutureExt;
use parking_lot::Mutex;
use prost::Message;
use smallvec::SmallVec;
use tokio::sync::OnceCell;

use super::capture::{Capture, take_captures};
use super::export::export;
use super::value::{Claim, Value, inline, tensors_of};
use super::{Session, wire};
use crate::backend::{Backend, Execution, Partition, Program, Turn};
use crate::device::{Device, DeviceStore, Pending};
use crate::error::{Result, ensure, error};
use crate::graph::{Attr, Flow, Graph, Node, Signature, decode_dtype, encode_dtype};
use crate::kernels::Table;
use crate::proto::eager::*;
use crate::proto::{AttrKind, AttrValue, FunctionDefLibrary};
use crate::tensor::{DType, Tensor};

/// Begins the name of every function that we send.
pub const FUNCTION_PREFIX: &str = "tensorcast_";

/// One of a session's devices.
#[derive(Clone)]
pub struct RemoteDevice {
    pub session: Arc<Session>,
    pub name: Arc<str>,
    pub is_cpu: bool,
}

impl DeviceStore for RemoteDevice {
    fn supports(&self, node: &Node) -> bool {
        if node.callee().is_some() || Flow::of(&node.op).is_some() {
            return node.callee().is_none();
        }
        if node.is_handle() {
            return !node.lacks_kernel;
        }
        let can_be_written =
            |(_, attr): (_, &Attr)| !matches!(attr, Attr::Unreadable(..) | Attr::Function(_));
        Signature::of(&node.op).is_some()
            && node.attrs.iter().all(can_be_written)
            && !(self.session.is_tensorcast && node.lacks_kernel)
    }

    fn is_stalled(&self) -> bool {
        self.session.is_stalled()
    }

    fn put(&self, tensor: Tensor) -> Pending<Tensor> {
        Value::put(self.session.clone(), self.name.clone(), tensor)
            .map(|value| value.map(standing_for))
            .boxed()
    }

    fn create(&self, handle: &Node, value: Option<Tensor>) -> Pending<Tensor> {
        let (Self { session, name, .. }, handle) = (self.clone(), handle.clone());
        let created = async move {
            match value.as_ref().and_then(Tensor::opaque::<Table>) {
                Some(table) => Value::table(session, table).await,
                None if handle.is_table() => Value::table(session, &Table::of(&handle)?).await,
                None => {
                    let dtype =
                        value.as_ref().map(Tensor::dtype).or(handle.attrs.optional("dtype")?);
                    Value::variable(session, name, dtype.unwrap_or(DType::F32), value).await
                }
            }
        };
        created.map(|value| value.map(standing_for)).boxed()
    }
}

fn standing_for(value: Value) -> Tensor {
    Tensor::from_device_buffer(Arc::new(value))
}

pub struct RemoteBackend {
    pub remote: RemoteDevice,
    pub device: Device,
}

impl Backend for RemoteBackend {
    fn compile(&self, Partition { mut graph, model, .. }: Partition) -> Result<Arc<dyn Program>> {
        self.device.resources().sweep();
        let captures = take_captures(&mut graph, &self.remote.session, &self.device, model)?;
        Ok(Arc::new(RemoteProgram {
            remote: self.remote.clone(),
            graph,
            captures,
            functions: Mutex::default(),
        }))
    }

    fn check_health(&self) -> Result<()> {
        self.remote.session.check()
    }
}

type DTypes = SmallVec<[DType; 8]>;

struct RemoteProgram {
    remote: RemoteDevice,
    graph: Graph,
    captures: Vec<Capture>,
    /// By the dtypes of the arguments, which a graph does not record. There is rarely a second.
    functions: Mutex<Vec<(DTypes, Arc<OnceCell<Registered>>)>>,
}

/// Dropping it removes the function from the worker.
struct Registered {
    session: Arc<Session>,
    name: String,
    results: DTypes,
}

impl Drop for Registered {
    fn drop(&mut self) {
        let function_name = std::mem::take(&mut self.name);
        self.session.tidy_if_there(vec![Item::RemoveFunction(RemoveFunctionOp { function_name })]);
    }
}

impl Program for RemoteProgram {
    fn start(self: Arc<Self>, arguments: Vec<Tensor>) -> Result<Box<dyn Execution>> {
        Ok(Box::new(RemoteRun(self, arguments)))
    }
}

struct RemoteRun(Arc<RemoteProgram>, Vec<Tensor>);

impl Execution for RemoteRun {
    fn advance(&mut self, turn: Turn<'_>) -> Result<Option<Vec<Tensor>>> {
        let deferral =
            turn.deferral.ok_or_else(|| error!(Internal, "a remote run has one turn"))?;
        let run = self.0.clone().run(std::mem::take(&mut self.1), deferral.keeps_results);
        deferral.results.set(Some(run.boxed()));
        Ok(None)
    }
}

impl RemoteProgram {
    async fn run(
        self: Arc<Self>,
        arguments: Vec<Tensor>,
        keeps_results: bool,
    ) -> Result<Vec<Tensor>> {
        let RemoteDevice { session, name: device, is_cpu } = &self.remote;
        session.check()?;
        let function = self.function_for(&arguments).await?;
        let Registered { name, results: dtypes, .. } =
            function.get().expect("it has been registered");

        // The values must not be released before the worker has taken them.
        let (mut op_inputs, mut held) = (Vec::new(), Vec::new());
        for argument in &arguments {
            op_inputs.push(match Value::of(argument) {
                None => inline(argument)?,
                Some(value) if Arc::ptr_eq(&value.session, session) => value.input(),
                Some(value) => {
                    let source = value.session.clone();
                    let copy = Box::pin(source.watched(session.watched(value.copy_to(session))));
                    held.push_mut(Arc::new(copy.await?)).input()
                }
            });
        }
        for capture in &self.captures {
            op_inputs.push(held.push_mut(capture.value()?).input());
        }

        // These are fetched only if they are needed here, since not all of them can be.
        let must_stay = |dtype: &DType| matches!(dtype, DType::Resource | DType::Variant);
        let claim = (keeps_results || !is_cpu || dtypes.iter().any(must_stay))
            .then(|| Claim::new(session, dtypes.len()));
        let step = Step(session, session.roster.new_step());
        let operation = Operation {
            id: claim.as_ref().map_or(NO_HANDLES, |claim| claim.op),
            name: name.clone(),
            device: device.to_string(),
            is_component_function: true,
            is_function: true,
            func_step_id: step.1,
            op_inputs,
            attrs: Default::default(),
        };
        let (context_id, output_num) = (session.roster.context, (0..dtypes.len() as i32).collect());
        let request = RunComponentRequest { context_id, operation: Some(operation), output_num };
        let results = session.watched(session.run_component(request)).await?;
        let Some(claim) = claim else { return tensors_of(&results, dtypes.len()) };
        ensure!(
            results.shape.len() == dtypes.len(),
            Internal,
            "the worker did not give every result's shape"
        );
        let outputs = dtypes
            .iter()
            .zip(&results.shape)
            .map(|(&dtype, shape)| Ok((dtype, wire::known_shape(Some(shape))?)));
        Ok(claim
            .confirm(device, outputs.collect::<Result<_>>()?)
            .into_iter()
            .map(standing_for)
            .collect())
    }

    async fn function_for(
        self: &Arc<Self>,
        arguments: &[Tensor],
    ) -> Result<Arc<OnceCell<Registered>>> {
        let dtype = |argument: &Tensor| {
            argument.device_buffer().map_or(argument.dtype(), |value| value.dtype_and_shape().0)
        };
        let dtypes: DTypes = arguments.iter().map(dtype).collect();
        let function = {
            let mut functions = self.functions.lock();
            match functions.iter().find(|(known, _)| *known == dtypes) {
                Some((_, function)) => function.clone(),
                None => functions.push_mut((dtypes.clone(), Arc::default())).1.clone(),
            }
        };
        if function.initialized() {
            return Ok(function);
        }
        let program = self.clone();
        let register = async move {
            function.get_or_try_init(|| program.register(&dtypes)).await?;
            Ok(function)
        };
        // It outlives the call, or calls with short deadlines would never see it finish.
        let session = &self.remote.session;
        session.watched(session.tasks.run_to_end(register)).await
    }

    async fn register(&self, parameters: &[DType]) -> Result<Registered> {
        let session = &self.remote.session;
        let parameters = Vec::from_iter(parameters.iter().copied().map(encode_dtype));
        let captures =
            Vec::from_iter(self.captures.iter().map(|capture| encode_dtype(capture.dtype())));
        let prefix = format!("{FUNCTION_PREFIX}{}", session.roster.new_id());
        let mut functions =
            export(&prefix, &self.graph, &parameters, &captures, !session.is_tensorcast)?;
        let mut own = functions.pop().expect("the segment's own function is last");
        let weights =
            self.captures.iter().filter(|capture| capture.dtype() != DType::Resource).count();
        own.attr.insert(
            CONSTANT_ARGUMENTS.to_owned(),
            AttrValue { value: Some(AttrKind::Int(weights as i64)) },
        );

        let signature = own.signature.clone().unwrap_or_default();
        let results = signature
            .output_arg
            .iter()
            .map(|result| decode_dtype(result.dtype))
            .collect::<Result<_>>()?;
        let registered = Registered { session: session.clone(), name: signature.name, results };
        // A component's library is its own, and goes when it does.
        let function = functions.iter().map(|function| function.encode_to_vec().into()).collect();
        let item = RegisterFunctionOp {
            function_def: own.encode_to_vec().into(),
            is_component_function: true,
            library: Some(FunctionDefLibrary { function }),
        };
        session.enqueue(vec![Item::RegisterFunction(item)]).await?;
        Ok(registered)
    }
}

/// A stock worker keeps a little for each call until it is told that the call is over.
pub struct Step<'a>(pub &'a Session, pub i64);

impl Drop for Step<'_> {
    fn drop(&mut self) {
        if !self.0.is_tensorcast {
            self.0.tidy(Item::CleanupFunction(CleanupFunctionOp { step_id: self.1 }));
        }
    }
}
