//! Encodes dtypes, shapes and constants as protobuf messages.

use bytes::Bytes;

use super::decode_dtype;
use crate::error::Result;
use crate::proto::{Dim, TensorProto, TensorShapeProto};
use crate::tensor::{DType, PartialShape, Tensor};

pub fn encode_dtype(dtype: DType) -> i32 {
    let number = (1..100).find(|&number| decode_dtype(number).is_ok_and(|known| known == dtype));
    number.expect("every dtype is one of TensorFlow's")
}

pub fn encode_shape(shape: &PartialShape) -> TensorShapeProto {
    let dim = |size: &Option<usize>| Dim { size: size.map_or(-1, |size| size as i64) };
    TensorShapeProto {
        dim: shape.dims().unwrap_or_default().iter().map(dim).collect(),
        unknown_rank: shape.dims().is_none(),
    }
}

/// Lends a tensor's elements to a message, without a copy.
struct Elements(Tensor);

impl AsRef<[u8]> for Elements {
    fn as_ref(&self) -> &[u8] {
        self.0.raw().unwrap_or_default()
    }
}

pub fn encode_tensor(tensor: &Tensor) -> Result<TensorProto> {
    let mut proto = TensorProto {
        dtype: encode_dtype(tensor.dtype()),
        tensor_shape: Some(encode_shape(&tensor.shape().into())),
        ..TensorProto::default()
    };
    match tensor.dtype() {
        DType::String => proto.string_val = tensor.words().to_vec(),
        _ => {
            proto.tensor_content =
                tensor.raw().map(|_| Bytes::from_owner(Elements(tensor.clone())))?
        }
    }
    Ok(proto)
}
