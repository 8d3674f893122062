//! The backend of a worker's device. A segment becomes a function on the worker, and a run is one
//! call of that function.

use std::sync::Arc;

use futures::FutureExt;
use parking_lot::Mutex;
use prost::Message;
use smallvec::SmallVec;
use tokio::sync::OnceCell;

use super::capture::{Capture, take_captures};
use super::export::export;
use super::value::{PendingOutputs, RemoteValue, inline, tensors_of};
use super::{Session, wire};
use crate::backend::{Backend, Execution, Partition, Program, Turn};
use crate::device::{Device, DeviceStore, Pending};
use crate::error::{Result, ensure, error};
use crate::graph::{Attr, CodedType, Flow, Graph, Node, Signature, decode_dtype, encode_dtype};
use crate::kernels::Table;
use crate::proto::eager::*;
use crate::proto::{AttrKind, AttrValue, FunctionDefLibrary};
use crate::tensor::{DType, Tensor};

/// The prefix of the name of every function that we send.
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
        // A coded type is sent as its carrier, and TensorFlow cannot reinterpret that as a float.
        let can_be_sent = |coded: CodedType| self.session.is_tensorcast || !coded.is_float();
        let can_be_written = |(_, attr): (_, &Attr)| {
            !matches!(attr, Attr::Unreadable(..) | Attr::Function(_))
                && CodedType::of_attr(attr).is_none_or(can_be_sent)
        };
        Signature::of(&node.op).is_some()
            && node.attrs.iter().all(can_be_written)
            && !node.stays_on_client()
            && !(self.session.is_tensorcast && node.lacks_kernel)
    }

    fn is_stalled(&self) -> bool {
        self.session.is_stalled()
    }

    fn put(&self, tensor: Tensor) -> Pending<Tensor> {
        RemoteValue::put(self.session.clone(), self.name.clone(), tensor)
            .map(|value| value.map(into_tensor))
            .boxed()
    }

    fn create(&self, handle: &Node, value: Option<Tensor>) -> Pending<Tensor> {
        let (Self { session, name, .. }, handle) = (self.clone(), handle.clone());
        let created = async move {
            match value.as_ref().and_then(Tensor::opaque::<Table>) {
                Some(table) => RemoteValue::table(session, table).await,
                None if handle.is_table() => {
                    RemoteValue::table(session, &Table::of(&handle)?).await
                }
                None => {
                    let dtype =
                        value.as_ref().map(Tensor::dtype).or(handle.attrs.optional("dtype")?);
                    RemoteValue::variable(session, name, dtype.unwrap_or(DType::F32), value).await
                }
            }
        };
        created.map(|value| value.map(into_tensor)).boxed()
    }
}

fn into_tensor(value: RemoteValue) -> Tensor {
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
    /// The registered functions, keyed by the dtypes of the arguments, which a graph does not
    /// record. There is rarely more than one.
    functions: Mutex<Vec<(DTypes, Arc<OnceCell<RegisteredFunction>>)>>,
}

/// A function on the worker, which is removed when this value is dropped.
struct RegisteredFunction {
    session: Arc<Session>,
    name: String,
    results: DTypes,
}

impl Drop for RegisteredFunction {
    fn drop(&mut self) {
        let function_name = std::mem::take(&mut self.name);
        self.session
            .clean_up_if_present(vec![Item::RemoveFunction(RemoveFunctionOp { function_name })]);
    }
}

impl Program for RemoteProgram {
    fn start(self: Arc<Self>, arguments: Vec<Tensor>) -> Result<Box<dyn Execution>> {
        Ok(Box::new(RemoteRun { program: self, arguments }))
    }
}

struct RemoteRun {
    program: Arc<RemoteProgram>,
    arguments: Vec<Tensor>,
}

impl Execution for RemoteRun {
    fn advance(&mut self, turn: Turn<'_>) -> Result<Option<Vec<Tensor>>> {
        let deferral =
            turn.deferral.ok_or_else(|| error!(Internal, "a remote run has one turn"))?;
        let run =
            self.program.clone().run(std::mem::take(&mut self.arguments), deferral.keeps_results);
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
        let RegisteredFunction { name, results: dtypes, .. } =
            function.get().expect("it has been registered");

        // The values must not be released before the worker has taken them.
        let (mut op_inputs, mut held) = (Vec::new(), Vec::new());
        for argument in &arguments {
            op_inputs.push(match RemoteValue::of(argument) {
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

        // Resources and variants are fetched only if they are needed here, since not all of them
        // can be.
        let must_stay = |dtype: &DType| matches!(dtype, DType::Resource | DType::Variant);
        let pending = (keeps_results || !is_cpu || dtypes.iter().any(must_stay))
            .then(|| PendingOutputs::new(session, dtypes.len()));
        let step = StepGuard { session, id: session.cluster.new_step() };
        let operation = Operation {
            id: pending.as_ref().map_or(NO_HANDLES, |pending| pending.op),
            name: name.clone(),
            device: device.to_string(),
            is_component_function: true,
            is_function: true,
            func_step_id: step.id,
            op_inputs,
            attrs: Default::default(),
        };
        let (context_id, output_num) =
            (session.cluster.context, (0..dtypes.len() as i32).collect());
        let request = RunComponentRequest { context_id, operation: Some(operation), output_num };
        let results = session.watched(session.run_component(request)).await?;
        let Some(pending) = pending else { return tensors_of(&results, dtypes.len()) };
        ensure!(
            results.shape.len() == dtypes.len(),
            Internal,
            "the worker did not give every result's shape"
        );
        let outputs = dtypes
            .iter()
            .zip(&results.shape)
            .map(|(&dtype, shape)| Ok((dtype, wire::known_shape(Some(shape))?)));
        Ok(pending
            .confirm(device, outputs.collect::<Result<_>>()?)
            .into_iter()
            .map(into_tensor)
            .collect())
    }

    async fn function_for(
        self: &Arc<Self>,
        arguments: &[Tensor],
    ) -> Result<Arc<OnceCell<RegisteredFunction>>> {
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
        // The registration outlives the call, or calls with short deadlines would never see it
        // finish.
        let session = &self.remote.session;
        session.watched(session.tasks.run_to_end(register)).await
    }

    async fn register(&self, parameters: &[DType]) -> Result<RegisteredFunction> {
        let session = &self.remote.session;
        let parameters = Vec::from_iter(parameters.iter().copied().map(encode_dtype));
        let captures =
            Vec::from_iter(self.captures.iter().map(|capture| encode_dtype(capture.dtype())));
        let prefix = format!("{FUNCTION_PREFIX}{}", session.cluster.new_id());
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
        let registered =
            RegisteredFunction { session: session.clone(), name: signature.name, results };
        // A component function has its own library, which is removed with the function.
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

/// Cleans up a step when dropped. A stock worker keeps some state for each call until it is told
/// that the call is over.
pub struct StepGuard<'a> {
    pub session: &'a Session,
    pub id: i64,
}

impl Drop for StepGuard<'_> {
    fn drop(&mut self) {
        if !self.session.is_tensorcast {
            self.session.clean_up(Item::CleanupFunction(CleanupFunctionOp { step_id: self.id }));
        }
    }
}
