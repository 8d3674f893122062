//! Tensors, statuses and limits as they are on the wire.

use tonic::Status;

use crate::device::DeviceName;
use crate::error::{Code, Error, Result, ensure, error};
use crate::graph::{decode_shape, encode_tensor};
use crate::proto::{TensorProto, TensorShapeProto};
use crate::tensor::{DType, Shape, Tensor};

/// Protobuf's own limit.
pub const MAX_MESSAGE_BYTES: usize = i32::MAX as usize;
/// Large enough that a big tensor is not slowed by HTTP/2's flow control.
pub const WINDOW_BYTES: u32 = 8 << 20;
pub const FRAME_BYTES: u32 = 1 << 20;

pub fn ensure_can_cross(dtype: DType) -> Result<()> {
    ensure!(
        !matches!(dtype, DType::Resource | DType::Variant),
        Unimplemented,
        "a {dtype} tensor, such as a tensor list or a variable's handle, cannot pass between \
         processes; put the ops that make and use it on one task"
    );
    Ok(())
}

pub fn encode(tensor: &Tensor) -> Result<TensorProto> {
    ensure_can_cross(tensor.dtype())?;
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
    use Code::*;
    let codes = [
        Cancelled,
        InvalidArgument,
        DeadlineExceeded,
        NotFound,
        AlreadyExists,
        PermissionDenied,
        ResourceExhausted,
        FailedPrecondition,
        Aborted,
        OutOfRange,
        Unimplemented,
        Internal,
        Unavailable,
        DataLoss,
        Unauthenticated,
    ];
    let code = codes.into_iter().find(|&code| code as i32 == status.code() as i32);
    // The innermost cause is the one that says what happened to the connection.
    let causes = std::iter::successors(std::error::Error::source(status), |cause| cause.source());
    match causes.last() {
        Some(cause) => error!(Unavailable, "the connection failed: {cause}"),
        None => Error::new(code.unwrap_or(Unknown), status.message()),
    }
}
