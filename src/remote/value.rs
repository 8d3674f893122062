//! Tensors, variables and tables on a worker: making, fetching and releasing them.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use super::{Session, wire};
use crate::device::{Device, DeviceBuffer, Pending};
use crate::error::{Code, Result, ensure};
use crate::graph::{Node, encode_dtype, encode_shape};
use crate::kernels::Table;
use crate::proto::eager::*;
use crate::proto::{AttrKind, AttrValue};
use crate::tensor::{DType, Memory, PartialShape, Shape, Tensor};

/// A handle to a value on a worker. Dropping the handle releases the value.
pub struct RemoteValue {
    pub session: Arc<Session>,
    id: (i64, i32),
    /// The full name of the device that holds the value.
    device: Arc<str>,
    pub dtype: DType,
    pub shape: Shape,
    resource: Option<Resource>,
}

/// What a handle that we made refers to.
enum Resource {
    Variable(DType),
    /// An empty table of the same kind.
    Table(Box<Table>),
}

/// The outputs of an operation that has been sent. Unless the outputs are confirmed, dropping this
/// guard releases them, in case the operation ran.
pub struct PendingOutputs {
    session: Arc<Session>,
    pub op: i64,
    outputs: i32,
}

impl PendingOutputs {
    pub fn new(session: &Arc<Session>, outputs: usize) -> Self {
        Self { session: session.clone(), op: session.cluster.new_id(), outputs: outputs as i32 }
    }

    pub fn confirm(mut self, device: &Arc<str>, outputs: Vec<(DType, Shape)>) -> Vec<RemoteValue> {
        self.outputs = 0;
        self.session.live_values.fetch_add(outputs.len(), Relaxed);
        let value = |((dtype, shape), output)| {
            let (session, device) = (self.session.clone(), device.clone());
            RemoteValue { session, id: (self.op, output), device, dtype, shape, resource: None }
        };
        outputs.into_iter().zip(0..).map(value).collect()
    }

    pub fn confirm_one(self, device: &Arc<str>, dtype: DType, shape: &[usize]) -> RemoteValue {
        self.confirm(device, vec![(dtype, shape.into())]).remove(0)
    }
}

impl Drop for PendingOutputs {
    fn drop(&mut self) {
        if self.outputs > 0 {
            self.session.clean_up_if_present(
                (0..self.outputs).map(|output| release((self.op, output))).collect(),
            );
        }
    }
}

impl Drop for RemoteValue {
    fn drop(&mut self) {
        self.session.clean_up(release(self.id));
        self.session.live_values.fetch_sub(1, Relaxed);
    }
}

fn release((op_id, output_num): (i64, i32)) -> Item {
    Item::Release(RemoteTensorHandle { op_id, output_num, ..RemoteTensorHandle::default() })
}

pub fn typed(dtype: DType) -> AttrKind {
    AttrKind::Type(encode_dtype(dtype))
}

pub fn operation<'a>(
    id: i64,
    name: &str,
    device: &str,
    op_inputs: Vec<Input>,
    attrs: impl IntoIterator<Item = (&'a str, AttrKind)>,
) -> Item {
    let attrs =
        attrs.into_iter().map(|(name, value)| (name.to_owned(), AttrValue { value: Some(value) }));
    let (name, device, attrs) = (name.to_owned(), device.to_owned(), attrs.collect());
    Item::Operation(Operation { id, name, device, op_inputs, attrs, ..Operation::default() })
}

pub fn inline(tensor: &Tensor) -> Result<Input> {
    Ok(Input { remote_handle: None, tensor: Some(Box::new(wire::encode(tensor)?)) })
}

pub fn tensors_of(results: &Results, count: usize) -> Result<Vec<Tensor>> {
    let given = results.tensor.len();
    ensure!(given == count, Internal, "the worker returned {given} tensors, not {count}");
    results.tensor.iter().map(wire::decode).collect()
}

impl RemoteValue {
    pub fn of(tensor: &Tensor) -> Option<Arc<Self>> {
        let value: Arc<dyn std::any::Any + Send + Sync> = tensor.device_buffer()?.clone();
        value.downcast().ok()
    }

    pub fn input(&self) -> Input {
        let ((op_id, output_num), device) = (self.id, self.device.to_string());
        let dtype = encode_dtype(self.dtype);
        let handle =
            RemoteTensorHandle { op_id, output_num, op_device: device.clone(), device, dtype };
        Input { remote_handle: Some(handle), tensor: None }
    }

    pub async fn put(session: Arc<Session>, device: Arc<str>, tensor: Tensor) -> Result<Self> {
        let (tensors, pending) = (vec![wire::encode(&tensor)?], PendingOutputs::new(&session, 1));
        let item = SendTensorOp { op_id: pending.op, tensors, device_name: device.to_string() };
        session.enqueue(vec![Item::SendTensor(item)]).await?;
        Ok(pending.confirm_one(&device, tensor.dtype(), tensor.shape()))
    }

    /// Creates an anonymous variable, which no other client can name and which is freed with its
    /// handle.
    pub async fn variable(
        session: Arc<Session>,
        device: Arc<str>,
        dtype: DType,
        value: Option<Tensor>,
    ) -> Result<Self> {
        let shape = AttrKind::Shape(encode_shape(&PartialShape::default()));
        let attrs = [
            ("dtype", typed(dtype)),
            ("shape", shape),
            ("shared_name", AttrKind::Bytes(Node::ANONYMOUS.into())),
        ];
        let variable = Self::resource(
            &session,
            &device,
            "VarHandleOp",
            Vec::new(),
            attrs.into(),
            Resource::Variable(dtype),
        )
        .await?;
        if let Some(value) = value {
            variable.apply("AssignVariableOp", &[value], [("dtype", typed(dtype))], 0).await?;
        }
        Ok(variable)
    }

    pub async fn table(session: Arc<Session>, table: &Table) -> Result<Self> {
        let (keys, values) = (typed(table.key_dtype), typed(table.value_dtype));
        let mut attrs = vec![("key_dtype", keys.clone()), ("value_dtype", values.clone())];
        let shape = ("value_shape", AttrKind::Shape(encode_shape(&table.value_shape().into())));
        let (op, inputs) = match (table.dense_options()?, table.is_mutable, table.value_shape()) {
            (Some((reserved, buckets, load)), ..) => {
                attrs.push(("initial_num_buckets", AttrKind::Int(buckets as i64)));
                attrs.extend([("max_load_factor", AttrKind::Float(load)), shape]);
                (
                    "AnonymousMutableDenseHashTable",
                    reserved.iter().map(inline).collect::<Result<_>>()?,
                )
            }
            (_, false, _) => ("AnonymousHashTable", Vec::new()),
            (_, true, []) => ("AnonymousMutableHashTable", Vec::new()),
            (_, true, _) => {
                attrs.push(shape);
                ("AnonymousMutableHashTableOfTensors", Vec::new())
            }
        };
        let (device, kind) =
            (session.host_cpu.name.as_str().into(), Resource::Table(table.emptied().into()));
        let handle = Self::resource(&session, &device, op, inputs, attrs, kind).await?;
        // An empty mutable table needs no import.
        if table.is_filled && (!table.is_mutable || table.len() > 0) {
            let (entries, types) =
                (table.export_as_saved(|_| Ok(()))?, [("Tin", keys), ("Tout", values)]);
            handle.apply("LookupTableImportV2", &entries, types, 0).await?;
        }
        Ok(handle)
    }

    async fn resource(
        session: &Arc<Session>,
        device: &Arc<str>,
        op: &str,
        inputs: Vec<Input>,
        attrs: Vec<(&str, AttrKind)>,
        kind: Resource,
    ) -> Result<Self> {
        let pending = PendingOutputs::new(session, 1);
        session.enqueue(vec![operation(pending.op, op, device, inputs, attrs)]).await?;
        let mut handle = pending.confirm_one(device, DType::Resource, &[]);
        handle.resource = Some(kind);
        Ok(handle)
    }

    /// Runs an op on this value and other inputs. An op with results runs on the worker's CPU,
    /// since a stock worker can reply only from the host's memory.
    async fn apply<const N: usize>(
        &self,
        op: &str,
        others: &[Tensor],
        attrs: [(&str, AttrKind); N],
        results: usize,
    ) -> Result<Vec<Tensor>> {
        let inputs = [Ok(self.input())].into_iter().chain(others.iter().map(inline));
        let device = if results > 0 { &self.session.host_cpu.name } else { &*self.device };
        let item = operation(NO_HANDLES, op, device, inputs.collect::<Result<_>>()?, attrs);
        tensors_of(&self.session.enqueue(vec![item]).await?, results)
    }

    pub async fn read_tensor(&self) -> Result<Tensor> {
        wire::ensure_can_cross(self.dtype)?;
        Ok(self.apply("Identity", &[], [("T", typed(self.dtype))], 1).await?.remove(0))
    }

    async fn read(&self) -> Result<Option<Tensor>> {
        match &self.resource {
            None => self.read_tensor().await.map(Some),
            Some(Resource::Variable(dtype)) => self.read_variable(*dtype).await,
            Some(Resource::Table(empty)) => {
                let attrs =
                    [("Tkeys", typed(empty.key_dtype)), ("Tvalues", typed(empty.value_dtype))];
                let entries = match self.apply("LookupTableExportV2", &[], attrs, 2).await {
                    // These are the codes that our worker and the stock one give for a table that
                    // has not been filled.
                    Err(error)
                        if matches!(error.code(), Code::FailedPrecondition | Code::Aborted) =>
                    {
                        return Ok(None);
                    }
                    entries => entries?,
                };
                let (mut table, host) = (empty.emptied(), Memory::new("the host".to_owned(), None));
                table.import(&entries[0], &entries[1], &|bytes| host.reserve(bytes as u64))?;
                table.is_filled = true;
                Ok(Some(table.into_tensor()))
            }
        }
    }

    /// Reads a variable on its own device, and only then brings the value to the worker's CPU.
    async fn read_variable(&self, dtype: DType) -> Result<Option<Tensor>> {
        let on_device = async |op, attrs: Vec<_>, dtype| {
            let pending = PendingOutputs::new(&self.session, 1);
            self.session
                .enqueue(vec![operation(pending.op, op, &self.device, vec![self.input()], attrs)])
                .await?;
            pending.confirm_one(&self.device, dtype, &[]).read_tensor().await
        };
        if on_device("VarIsInitializedOp", Vec::new(), DType::Bool).await? != Tensor::scalar(true) {
            return Ok(None);
        }
        let attrs = [("dtype", typed(dtype))];
        // A handle to the value would count against the worker's memory too, and the worker may
        // have no room for it.
        if *self.device == *self.session.host_cpu.name {
            return Ok(self.apply("ReadVariableOp", &[], attrs, 1).await?.pop());
        }
        on_device("ReadVariableOp", attrs.into(), dtype).await.map(Some)
    }
}

impl DeviceBuffer for RemoteValue {
    fn dtype_and_shape(&self) -> (DType, &[usize]) {
        (self.dtype, &self.shape)
    }

    fn is_local(&self) -> bool {
        false
    }

    fn is_colocated_with(&self, device: &Device) -> bool {
        self.session.task.matches(device.name())
    }

    fn fetch(self: Arc<Self>) -> Pending<Option<Tensor>> {
        self.session.tasks.clone().run(async move { self.read().await })
    }
}
