//! Tensors as strings, in the form of `TensorProto`.

use prost::Message;

use super::strings::{read, scalar};
use crate::error::{Result, ensure, error};
use crate::graph::{decode_dtype, decode_shape, decode_tensor, encode_tensor};
use crate::kernels::base::{Context, Registry, kernel};
use crate::proto::TensorProto;
use crate::tensor::{DType, Tensor, element_count};

pub fn register(ops: &mut Registry) {
    ops.add_plain("SerializeTensor", 1, |args, cx| {
        cx.afford(2 * args[0].footprint())?;
        cx.collect(&[], [encode_tensor(&args[0])?.encode_to_vec()])
    });
    ops.add("ParseTensor", 1, |setup| {
        let wanted: DType = setup.get("out_type")?;
        kernel(move |args, cx| {
            read(cx, &args[0], 2)?;
            parse_tensor(cx, scalar(&args[0])?, wanted)
        })
    })
    .data_dependent_shape();
}

pub fn parse_tensor(cx: &Context, bytes: &[u8], wanted: DType) -> Result<Tensor> {
    let proto = TensorProto::decode(bytes)
        .map_err(|cause| error!(InvalidArgument, "the string is not a tensor: {cause}"))?;
    let dtype = decode_dtype(proto.dtype).ok();
    ensure!(dtype == Some(wanted), "the string does not hold a {wanted} tensor");
    let shape = decode_shape(proto.tensor_shape.as_ref()).known().unwrap_or_default();
    let each = wanted.footprint() + proto.string_val.last().map_or(0, Vec::len);
    cx.afford(element_count(&shape)?.saturating_mul(each).saturating_add(bytes.len()))?;
    cx.own(&decode_tensor(&proto)?)
}
