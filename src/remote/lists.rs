//! Tensor lists on the wire, as TensorFlow packs them. No other variant can be sent.

use bytes::Bytes;
use prost::Message;
use prost::encoding::{decode_varint, encode_varint};

use super::wire::{ensure_fits, known_shape};
use crate::error::{Error, Result, ensure, error};
use crate::graph::{
    decode_dtype, decode_shape, decode_tensor, encode_dtype, encode_shape, encode_tensor,
};
use crate::kernels::List;
use crate::proto::eager::VariantData;
use crate::proto::{TensorProto, TensorShapeProto};
use crate::tensor::{DType, Tensor};

const TYPE_NAME: &str = "tensorflow::TensorList";

fn refusal() -> Error {
    error!(
        Unimplemented,
        "of variant tensors, only a list of ordinary tensors can pass between processes; put the \
         ops that make and use this one on one task"
    )
}

fn damaged<E>(_: E) -> Error {
    error!(InvalidArgument, "a tensor list is damaged")
}

pub fn encode(tensor: &Tensor) -> Result<TensorProto> {
    let list =
        tensor.opaque::<List>().filter(|list| tensor.rank() == 0 && list.dtype != DType::Variant);
    let list = list.ok_or_else(refusal)?;
    let unset = (0..list.items.len()).filter(|&index| list.items[index].is_none());
    let (unset, mut metadata) = (Vec::from_iter(unset), Vec::new());
    // A `max_len` of -1 means no limit, here as in TensorFlow.
    let rest = [encode_dtype(list.dtype) as usize, list.max_len];
    for number in [unset.len()].into_iter().chain(unset).chain(rest) {
        encode_varint(number as u64, &mut metadata);
    }
    metadata.extend(encode_shape(&list.element_shape).encode_to_vec());
    let tensors = list.items.iter().flatten().map(encode_tensor).collect::<Result<_>>()?;
    let data = VariantData { type_name: TYPE_NAME.to_owned(), metadata: metadata.into(), tensors };
    ensure_fits("a tensor list", data.encoded_len())?;
    Ok(TensorProto {
        dtype: encode_dtype(DType::Variant),
        tensor_content: data.encode_length_delimited_to_vec().into(),
        ..TensorProto::default()
    })
}

pub fn unpack(proto: &TensorProto) -> Result<VariantData> {
    if !known_shape(proto.tensor_shape.as_ref())?.is_empty() {
        return Err(refusal());
    }
    let data =
        VariantData::decode_length_delimited(proto.tensor_content.clone()).map_err(damaged)?;
    if data.type_name == TYPE_NAME { Ok(data) } else { Err(refusal()) }
}

pub fn decode(proto: &TensorProto) -> Result<Tensor> {
    let VariantData { mut metadata, tensors, .. } = unpack(proto)?;
    let next = |metadata: &mut Bytes| {
        decode_varint(metadata).map(|number| number as usize).map_err(damaged)
    };
    let unset =
        (0..next(&mut metadata)?).map(|_| next(&mut metadata)).collect::<Result<Vec<_>>>()?;
    let (dtype, max_len) = (decode_dtype(next(&mut metadata)? as i32)?, next(&mut metadata)?);
    if dtype == DType::Variant {
        return Err(refusal());
    }
    let mut list = List::new(dtype, &Tensor::scalar(-1i32))?;
    list.element_shape = decode_shape(Some(&TensorShapeProto::decode(metadata).map_err(damaged)?));
    list.max_len = max_len;
    let (mut unset, mut tensors) = (unset.into_iter().peekable(), tensors.iter());
    loop {
        if unset.next_if_eq(&list.items.len()).is_some() {
            list.items.push(None)?;
        } else if let Some(item) = tensors.next().map(decode_tensor).transpose()? {
            list.check(&item)?;
            list.items.push(Some(item))?;
        } else {
            ensure!(unset.next().is_none(), "a tensor list has gaps beyond its end");
            return Ok(list.into_tensor());
        }
    }
}
