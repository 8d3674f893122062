//! Tensors, statuses and limits as they are on the wire.

use std::collections::BTreeMap;

use prost::Message;
use tonic::Status;

use super::lists;
use crate::device::DeviceName;
use crate::error::{Code, Error, Result, ensure, error};
use crate::graph::{decode_dtype, decode_shape, decode_tensor, decoded_bytes, encode_tensor};
use crate::proto::{AttrKind, AttrValue, TensorProto, TensorShapeProto};
use crate::tensor::{DType, Shape, Tensor};

/// The largest message that protobuf allows.
pub const MAX_MESSAGE_BYTES: usize = i32::MAX as usize;
/// The HTTP/2 window, which is large enough that flow control does not slow a big tensor.
pub const WINDOW_BYTES: u32 = 8 << 20;
pub const FRAME_BYTES: u32 = 1 << 20;
/// The most requests that our worker takes at once on a connection, and the calls on an exchange.
/// Whatever is sent beyond them waits, even a health check or a cancellation, so our client stays
/// below.
pub const MAX_CALLS: usize = 4096;
/// The largest call that goes on an exchange. A larger call would hold up the calls behind it.
pub const MAX_SHARED_BYTES: usize = 64 << 10;
/// A status travels in a header, where a byte can take three and stock gRPC refuses more than 8 KiB.
const MAX_STATUS_BYTES: usize = 2400;

/// Checks a payload against the message limit, leaving room for the few bytes that may be put
/// around the payload.
pub fn ensure_fits(what: &str, bytes: usize) -> Result<()> {
    ensure!(
        bytes <= MAX_MESSAGE_BYTES - 64,
        ResourceExhausted,
        "{what} of {bytes} bytes cannot be sent: the protocol's limit is 2 GiB"
    );
    Ok(())
}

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
    let proto = encode_tensor(tensor)?;
    ensure_fits("a tensor", proto.encoded_len()).map(|()| proto)
}

/// Decodes a fully known shape. A scalar may come without a shape.
pub fn known_shape(proto: Option<&TensorShapeProto>) -> Result<Shape> {
    let shape = proto.map_or(Some(Shape::new()), |proto| decode_shape(Some(proto)).known());
    shape.ok_or_else(|| error!(InvalidArgument, "a tensor has an incomplete shape"))
}

/// Returns the memory that a tensor will take. A short message can declare a huge tensor.
pub fn declared_bytes(proto: &TensorProto) -> usize {
    let is_list = decode_dtype(proto.dtype).is_ok_and(|dtype| dtype == DType::Variant);
    let Some(list) = is_list.then(|| lists::unpack(proto).ok()).flatten() else {
        return decoded_bytes(proto);
    };
    let slots = (list.metadata.len() + list.tensors.len()) * size_of::<Tensor>();
    list.tensors.iter().map(decoded_bytes).fold(slots, usize::saturating_add)
}

/// Returns the memory that all the tensors in some attributes will take.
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

pub fn task_of(job: &str, index: i64) -> Result<DeviceName> {
    ensure!((0..=i32::MAX.into()).contains(&index), "task {index} is not from 0 to {}", i32::MAX);
    Ok(DeviceName::new(job, 0, index as u32, "CPU", 0)?.address_space())
}

pub fn to_status(error: &Error) -> Status {
    let (code, message) = ((error.code() as i32).into(), error.message());
    if message.len() <= MAX_STATUS_BYTES {
        return Status::new(code, message);
    }
    // The start of the message says where the error happened, and the end says why.
    let start = &message[..message.floor_char_boundary(MAX_STATUS_BYTES / 2)];
    let end = &message[message.ceil_char_boundary(message.len() - MAX_STATUS_BYTES / 2)..];
    Status::new(code, format!("{start} ... {end}"))
}

pub fn from_status(status: &Status) -> Error {
    // The innermost cause is the one that says what happened to the connection.
    let causes = std::iter::successors(std::error::Error::source(status), |cause| cause.source());
    match causes.last() {
        Some(cause) => error!(Unavailable, "the connection failed: {cause}"),
        None => Error::new(Code::from_number(status.code() as i32), status.message()),
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::kernels::List;

    #[test]
    fn a_long_status_keeps_both_ends_and_fits_stock_grpcs_headers() {
        let status = to_status(&error!(NotFound, "where: {}: why", "€".repeat(10_000)));
        assert!(status.message().starts_with("where: €") && status.message().ends_with("€: why"));
        let response = status.into_http::<()>();
        // HTTP/2 counts 32 bytes more for each header.
        let sizes =
            response.headers().iter().map(|(name, value)| name.as_str().len() + value.len() + 32);
        assert!(sizes.sum::<usize>() < 8000);
    }

    #[test]
    fn a_list_is_refused_if_its_items_together_are_too_large() {
        let mut list = List::new(DType::U8, &Tensor::scalar(-1i32)).unwrap();
        let item = Tensor::from(vec![0u8; 1 << 20]);
        (0..1 << 11).for_each(|_| list.items.push(Some(item.clone())).unwrap());
        assert_eq!(encode(&list.into_tensor()).err().unwrap().code(), Code::ResourceExhausted);
    }
}
