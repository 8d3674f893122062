//! Tensors as the `TensorProto`s that clients send and expect.

use prost::Message;

use super::{decode_dtype, decode_shape, decode_tensor, encode_tensor};
use crate::error::{Result, ensure, error};
use crate::proto::TensorProto;
use crate::tensor::{DType, Tensor, element_count};

impl Tensor {
    /// Reads a serialized `TensorProto`, whose values may be in `tensor_content` or in the list for
    /// its dtype. As in TensorFlow, a short list repeats its last value.
    ///
    /// ```
    /// use tensorcast::Tensor;
    ///
    /// let tensor = Tensor::from_vec([2, 1], vec![1.5f32, 2.5])?;
    /// assert_eq!(Tensor::from_proto(&tensor.to_proto()?)?, tensor);
    /// # Ok::<(), tensorcast::Error>(())
    /// ```
    pub fn from_proto(serialized: &[u8]) -> Result<Self> {
        let proto = TensorProto::decode(serialized);
        decode_exactly(
            &proto.map_err(|cause| error!(InvalidArgument, "not a TensorProto: {cause}"))?,
        )
    }

    /// Serializes the tensor as a `TensorProto`, as `tf.io.serialize_tensor` does. A resource or a
    /// variant is an error.
    pub fn to_proto(&self) -> Result<Vec<u8>> {
        Ok(encode_tensor(self)?.encode_to_vec())
    }
}

fn count_of(proto: &TensorProto) -> Result<usize> {
    let Some(shape) = &proto.tensor_shape else { return Ok(1) };
    let declared = decode_shape(Some(shape));
    let known = declared.known();
    element_count(
        &known.ok_or_else(|| error!(InvalidArgument, "the shape {declared} is incomplete"))?,
    )
}

/// The memory that a dense tensor will take. A short message can declare a huge tensor.
#[cfg(any(feature = "remote", feature = "server"))]
pub fn decoded_bytes(proto: &TensorProto) -> usize {
    let count = count_of(proto).unwrap_or(0);
    let each = decode_dtype(proto.dtype).map_or(0, DType::footprint);
    let repeated = proto.string_val.last().map_or(0, Vec::len);
    let repeats = count.saturating_sub(proto.string_val.len());
    count.saturating_mul(each).saturating_add(repeats.saturating_mul(repeated))
}

/// Decodes a client's tensor, and refuses values that would be dropped: those beyond the shape, and
/// those in the list of another dtype.
pub fn decode_exactly(proto: &TensorProto) -> Result<Tensor> {
    use DType::*;
    let dtype =
        decode_dtype(proto.dtype).map_err(|it| error!(InvalidArgument, "{}", it.message()))?;
    ensure!(!matches!(dtype, Resource | Variant), "a {dtype} cannot be read from a TensorProto");
    let count = count_of(proto)?;
    let lists: [(_, _, &[DType]); 11] = [
        ("float_val", proto.float_val.len(), &[F32]),
        ("double_val", proto.double_val.len(), &[F64]),
        ("half_val", proto.half_val.len(), &[F16, BF16]),
        ("int_val", proto.int_val.len(), &[I8, U8, I16, U16, I32]),
        ("uint32_val", proto.uint32_val.len(), &[U32]),
        ("int64_val", proto.int64_val.len(), &[I64]),
        ("uint64_val", proto.uint64_val.len(), &[U64]),
        ("scomplex_val", proto.scomplex_val.len().div_ceil(2), &[Complex64]),
        ("dcomplex_val", proto.dcomplex_val.len().div_ceil(2), &[Complex128]),
        ("bool_val", proto.bool_val.len(), &[Bool]),
        ("string_val", proto.string_val.len(), &[String]),
    ];
    for (field, len, dtypes) in lists.into_iter().filter(|list| list.1 > 0) {
        ensure!(dtypes.contains(&dtype), "a {dtype} tensor cannot have its values in {field}");
        ensure!(len <= count, "{field} has {len} values, but tensor_shape has room for {count}");
    }
    decode_tensor(proto)
}

/// Encodes a tensor with its values in the list for its dtype.
#[cfg(feature = "server")]
pub fn encode_as_values(tensor: &Tensor) -> Result<TensorProto> {
    use DType::*;
    let mut proto = encode_tensor(tensor)?;
    proto.tensor_content.clear();
    match tensor.dtype() {
        F32 => proto.float_val = tensor.words().to_vec(),
        F64 => proto.double_val = tensor.words().to_vec(),
        F16 | BF16 => proto.half_val = tensor.words::<u16>().iter().map(|&it| it.into()).collect(),
        I8 | U8 | I16 | U16 | I32 => proto.int_val = tensor.cast(I32)?.words().to_vec(),
        U32 => proto.uint32_val = tensor.words().to_vec(),
        I64 => proto.int64_val = tensor.words().to_vec(),
        U64 => proto.uint64_val = tensor.words().to_vec(),
        Complex64 => proto.scomplex_val = bytemuck::pod_collect_to_vec(tensor.raw()?),
        Complex128 => proto.dcomplex_val = bytemuck::pod_collect_to_vec(tensor.raw()?),
        Bool => proto.bool_val = tensor.words().to_vec(),
        String | Resource | Variant => {}
    }
    Ok(proto)
}
