//! Decodes dtypes, shapes and constants from protobuf messages.

use num_complex::Complex;
use prost::encoding::decode_varint;

use super::{CodedType, decode_carrier};
use crate::error::{Result, bail, ensure, error};
use crate::proto::{TensorProto, TensorShapeProto};
use crate::tensor::{DType, Element, Memory, PartialShape, Tensor, Zeros, element_count};

/// A reference to a TF1 variable has its dtype's number plus this offset.
const REFERENCE: i32 = 100;

/// A constant may repeat one value, so a few bytes of a file can ask for any size.
const MAX_CONSTANT: usize = 1 << 30;
const MAX_REPEATED_STRINGS: usize = 64 << 20;

fn known_dtype(number: i32) -> Result<DType, &'static str> {
    Ok(match number % REFERENCE {
        1 => DType::F32,
        2 => DType::F64,
        3 => DType::I32,
        4 => DType::U8,
        5 => DType::I16,
        6 => DType::I8,
        7 => DType::String,
        8 => DType::Complex64,
        9 => DType::I64,
        10 => DType::Bool,
        14 => DType::BF16,
        17 => DType::U16,
        18 => DType::Complex128,
        19 => DType::F16,
        20 => DType::Resource,
        21 => DType::Variant,
        22 => DType::U32,
        23 => DType::U64,
        11 => return Err("qint8"),
        12 => return Err("quint8"),
        13 => return Err("qint32"),
        15 => return Err("qint16"),
        16 => return Err("quint16"),
        24..=28 => return Err("float8"),
        29 => return Err("int4"),
        30 => return Err("uint4"),
        31 => return Err("int2"),
        32 => return Err("uint2"),
        33 => return Err("float4"),
        _ => return Err("unknown"),
    })
}

/// The name of any of TensorFlow's `DataType`s, supported or not.
pub fn dtype_name(number: i32) -> String {
    known_dtype(number).map_or_else(str::to_owned, |dtype| dtype.to_string())
}

pub fn decode_dtype(number: i32) -> Result<DType> {
    known_dtype(number).map_err(|name| error!(Unimplemented, "dtype {name} is not supported"))
}

/// An absent shape is an unknown one.
pub fn decode_shape(proto: Option<&TensorShapeProto>) -> PartialShape {
    match proto {
        Some(proto) if !proto.unknown_rank => {
            PartialShape::from_sizes(proto.dim.iter().map(|dim| dim.size))
        }
        _ => PartialShape::default(),
    }
}

pub fn decode_tensor(proto: &TensorProto) -> Result<Tensor> {
    decode_tensor_with(proto, decode_dtype(proto.dtype)?, &|dtype, shape| {
        Tensor::zeros(dtype, shape)
    })
}

/// Decodes a model's constant, which counts against the budget for as long as it lives.
pub fn decode_weights(proto: &TensorProto, budget: &Memory) -> Result<Tensor> {
    let zeros = |dtype, shape: &[usize]| Tensor::zeroed_weights(dtype, shape, budget);
    decode_tensor_with(proto, decode_carrier(proto.dtype)?, &zeros)?.counted_as_weights(budget)
}

fn decode_tensor_with(proto: &TensorProto, dtype: DType, zeros: &Zeros) -> Result<Tensor> {
    let declared =
        decode_shape(Some(proto.tensor_shape.as_ref().unwrap_or(&TensorShapeProto::default())));
    let Some(shape) = declared.known() else {
        bail!(InvalidArgument, "a constant has the incomplete shape {declared}")
    };
    let content = &proto.tensor_content;
    if !content.is_empty() {
        if dtype == DType::String {
            return unpack_strings(&shape, content);
        }
        let Some(size) = dtype.size() else {
            bail!(Unimplemented, "{dtype} constants in packed form are not supported")
        };
        let whole = element_count(&shape)? * size == content.len();
        ensure!(whole, "a {dtype} tensor of shape {shape:?} has {} bytes", content.len());
        return Tensor::read_raw_with(dtype, &shape, &mut &content[..], zeros);
    }

    let (count, last) = (element_count(&shape)?, proto.string_val.last());
    let (repeats, each, limit) = match dtype.size() {
        Some(size) => (count, size, MAX_CONSTANT),
        None => (
            count.saturating_sub(proto.string_val.len()),
            dtype.footprint() + last.map_or(0, Vec::len),
            MAX_REPEATED_STRINGS,
        ),
    };
    ensure!(
        repeats.saturating_mul(each) <= limit,
        ResourceExhausted,
        "a {dtype} constant of shape {shape:?} is larger than the limit of {} MiB",
        limit >> 20
    );
    let mut tensor = zeros(dtype, &shape)?;
    match dtype {
        _ if CodedType::of(proto.dtype).is_some_and(CodedType::is_float) => {
            fill(&mut tensor, &proto.float8_val, u8::clone)
        }
        DType::F32 => fill(&mut tensor, &proto.float_val, f32::clone),
        DType::F64 => fill(&mut tensor, &proto.double_val, f64::clone),
        DType::F16 | DType::BF16 => fill(&mut tensor, &proto.half_val, |&bits| bits as u16),
        DType::I8 | DType::U8 => fill(&mut tensor, &proto.int_val, |&value| value as u8),
        DType::I16 | DType::U16 => fill(&mut tensor, &proto.int_val, |&value| value as u16),
        DType::I32 => fill(&mut tensor, &proto.int_val, i32::clone),
        DType::U32 => fill(&mut tensor, &proto.uint32_val, u32::clone),
        DType::I64 => fill(&mut tensor, &proto.int64_val, i64::clone),
        DType::U64 => fill(&mut tensor, &proto.uint64_val, u64::clone),
        DType::Complex64 => {
            fill(&mut tensor, pairs(&proto.scomplex_val)?, |&[re, im]| Complex { re, im })
        }
        DType::Complex128 => {
            fill(&mut tensor, pairs(&proto.dcomplex_val)?, |&[re, im]| Complex { re, im })
        }
        DType::Bool => fill(&mut tensor, &proto.bool_val, bool::clone),
        _ => fill(&mut tensor, &proto.string_val, Vec::clone),
    }
    Ok(tensor)
}

/// All the lengths come first, then all the bytes.
fn unpack_strings(shape: &[usize], mut content: &[u8]) -> Result<Tensor> {
    let damaged = || error!(InvalidArgument, "the strings do not fit the shape {shape:?}");
    let lengths =
        (0..element_count(shape)?).map(|_| decode_varint(&mut content).map_err(|_| damaged()));
    let lengths = lengths.collect::<Result<Vec<_>>>()?;
    let string = |length| Some(content.split_off(..usize::try_from(length).ok()?)?.to_vec());
    let strings: Option<Vec<_>> = lengths.into_iter().map(string).collect();
    Tensor::from_vec(shape, strings.filter(|_| content.is_empty()).ok_or_else(damaged)?)
}

fn pairs<T>(parts: &[T]) -> Result<&[[T; 2]]> {
    let (pairs, rest) = parts.as_chunks();
    ensure!(rest.is_empty(), "a complex constant has an odd number of parts");
    Ok(pairs)
}

/// A short list repeats its last value, and an empty one leaves zeros.
fn fill<V, T: Element>(tensor: &mut Tensor, values: &[V], convert: impl Fn(&V) -> T) {
    let repeated = values.iter().chain(values.last().into_iter().cycle());
    for (element, value) in tensor.words_mut().iter_mut().zip(repeated) {
        *element = convert(value);
    }
}
