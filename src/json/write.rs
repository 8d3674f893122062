//! From tensors to JSON values.

use num_complex::Complex;
use serde_json::Value;

use crate::error::{Code, Error, Result};
use crate::tensor::{DType, Element, Tensor};

pub fn to_value(tensor: &Tensor) -> Result<Value> {
    Ok(nest(&mut leaves(tensor)?.into_iter(), tensor.shape()))
}

fn leaves(tensor: &Tensor) -> Result<Vec<Value>> {
    fn each<T: Element>(tensor: &Tensor, write: impl Fn(T) -> Value) -> Result<Vec<Value>> {
        Ok(tensor.cast(T::DTYPE)?.as_slice::<T>()?.iter().cloned().map(write).collect())
    }
    let float = |value: f64| match value {
        f64::INFINITY => "Infinity".into(),
        f64::NEG_INFINITY => "-Infinity".into(),
        _ if value.is_nan() => "NaN".into(),
        _ => value.into(),
    };
    // By way of its shortest spelling, so that 0.1 is not written as 0.10000000149011612.
    let single = |value: f32| float(value.to_string().parse().unwrap_or(value.into()));
    match tensor.dtype() {
        DType::Bool => each::<bool>(tensor, Value::from),
        DType::U64 => each::<u64>(tensor, Value::from),
        DType::F64 => each(tensor, float),
        dtype if dtype.is_float() => each(tensor, single),
        DType::Complex64 => each(tensor, |z: Complex<f32>| [z.re, z.im].map(single).into()),
        DType::Complex128 => each(tensor, |z: Complex<f64>| [z.re, z.im].map(float).into()),
        DType::String => {
            let text = tensor
                .as_slice::<Vec<u8>>()?
                .iter()
                .map(|bytes| str::from_utf8(bytes).map(Value::from));
            text.collect::<Result<_, _>>().map_err(|_| {
                Error::new(
                    Code::Unimplemented,
                    "JSON cannot hold bytes that are not UTF-8, as .npz can",
                )
            })
        }
        _ => each::<i64>(tensor, Value::from),
    }
}

fn nest(leaves: &mut impl Iterator<Item = Value>, shape: &[usize]) -> Value {
    match shape {
        [] => leaves.next().unwrap_or_default(),
        [len, inner @ ..] => (0..*len).map(|_| nest(leaves, inner)).collect(),
    }
}
