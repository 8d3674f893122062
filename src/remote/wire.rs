//! Tensors, statuses and limits as they are on the wire.

use std::collections::BTreeMap;

use tonic::Status;

use super::lists;
use crate::device::DeviceName;
use crate::error::{Code, Error, Result, ensure, error};
use crate::graph::{decode_dtype, decode_shape, decode_tensor, encode_tensor};
use crate::proto::{AttrKind, AttrValue, TensorProto, TensorShapeProto};
use crate::tensor::{DType, Shape, Tensor, element_count};

/// Protobuf's own limit.
pub const MAX_MESSAGE_BYTES: usize = i32::MAX as usize;
/// Large enough that a big tensor is not slowed by HTTP/2's flow control.
pub const WINDOW_BYTES: u32 = 8 << 20;
pub const FRAME_BYTES: u32 = 1 << 20;

pub fn ensure_can_cross(dtype: DType) -> Result<()> {
    ensure!(
        dtype != DType::Resource,
        Unimplemented,
        "the handle of a variable or table cannot pass between processes; put the ops that use it on its task"
    );
    Ok(())
}

pub fn decode(proto: &TensorProto) -> Result<Tensor> {
    match decode_dtype(proto.dtype)? {
        DType::Variant => lists::decode(proto),
        dtype => ensure_can_cross(dtype).and_then(|()| decode_tensor(proto)),
    }
}

pub fn encode(tensor: &Tensor) -> Result<TensorProto> {
    ensure_can_cross(tensor.dtype())?;
    if tensor.dtype() == DType::Variant {
        return lists::encode(tensor);
    }
    let bytes = tensor.footprint();
    ensure!(
        bytes < MAX_MESSAGE_BYTES,
        ResourceExhausted,
        "a tensor of {bytes} bytes cannot be sent: the protocol's limit is 2 GiB"
    );
    encode_tensor(tensor)
}

/// A scalar may come without one.
pub fn known_shape(proto: Option<&TensorShapeProto>) -> Result<Shape> {
    let shape = proto.map_or(Some(Shape::new()), |proto| decode_shape(Some(proto)).known());
    shape.ok_or_else(|| error!(InvalidArgument, "a tensor has an incomplete shape"))
}

/// The memory that a tensor will take. A short message can declare a huge one.
pub fn declared_bytes(proto: &TensorProto) -> usize {
    let is_list = decode_dtype(proto.dtype).is_ok_and(|dtype| dtype == DType::Variant);
    let Some(list) = is_list.then(|| lists::unpack(proto).ok()).flatten() else {
        return dense_bytes(proto);
    };
    let slots = (list.metadata.len() + list.tensors.len()) * size_of::<Tensor>();
    list.tensors.iter().map(dense_bytes).fold(slots, usize::saturating_add)
}

fn dense_bytes(proto: &TensorProto) -> usize {
    let count = known_shape(proto.tensor_shape.as_ref()).and_then(|shape| element_count(&shape));
    let (count, each) = (count.unwrap_or(0), decode_dtype(proto.dtype).map_or(0, DType::footprint));
    let repeated = proto.string_val.last().map_or(0, Vec::len);
    let repeats = count.saturating_sub(proto.string_val.len());
    count.saturating_mul(each).saturating_add(repeats.saturating_mul(repeated))
}

/// The same for all the tensors in some attributes.
pub fn declared_in(attrs: &BTreeMap<String, AttrValue>) -> usize {
    let bytes = |attr: &AttrValue| match &attr.value {
        Some(AttrKind::Tensor(tensor)) => declared_bytes(tensor),
        Some(AttrKind::Func(function)) => declared_in(&function.attr),
        Some(AttrKind::List(list)) => {
            let inner = list.func.iter().map(|function| declared_in(&function.attr));
            list.tensor.iter().map(declared_bytes).chain(inner).fold(0, usize::saturating_add)
        }
        _ => 0,
    };
    attrs.values().map(bytes).fold(0, usize::saturating_add)
}

/// What names a tensor on its way between two devices, but for the frame and iteration.
pub fn edge_name(from: &str, incarnation: u64, to: &str, tensor: &str) -> String {
    format!("{from};{incarnation:016x};{to};{tensor}")
}

pub fn task_of(job: &str, index: i32) -> Result<DeviceName> {
    let index =
        u32::try_from(index).map_err(|_| error!(InvalidArgument, "task {index} is negative"))?;
    Ok(DeviceName::new(job, 0, index, "CPU", 0)?.address_space())
}

pub fn to_status(error: &Error) -> Status {
    Status::new((error.code() as i32).into(), error.message())
}

pub fn from_status(status: &Status) -> Error {
    // The innermost cause is the one that says what happened to the connection.
    let causes = std::iter::successors(std::error::Error::source(status), |cause| cause.source());
    match causes.last() {
        Some(cause) => error!(Unavailable, "the connection failed: {cause}"),
        None => Error::new(Code::from_number(status.code() as i32), status.message()),
    }
}
