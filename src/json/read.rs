//! From JSON text to tensors.

use std::fmt;

use num_complex::Complex;
use serde::de::{Deserializer, MapAccess, Visitor};
use serde_json::Value;

use crate::error::{Code, Error, Result, bail};
use crate::runtime::TensorSpec;
use crate::tensor::{DType, Element, Tensor};

/// Reads an object of inputs by name, or one bare value.
pub fn parse(bytes: &[u8]) -> Result<Vec<(Option<String>, Value)>> {
    /// Keeps a repeated name, which a map would silently drop, for the call to refuse.
    struct Entries;
    impl<'de> Visitor<'de> for Entries {
        type Value = Vec<(Option<String>, Value)>;

        fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
            f.write_str("an object")
        }

        fn visit_map<A: MapAccess<'de>>(self, mut map: A) -> Result<Self::Value, A::Error> {
            std::iter::from_fn(|| map.next_entry().transpose())
                .map(|entry| entry.map(|(name, value)| (Some(name), value)))
                .collect()
        }
    }

    if bytes.starts_with(b"\xff\xfe") || bytes.starts_with(b"\xfe\xff") {
        return Err(Error::new(Code::InvalidArgument, "the text is UTF-16; save it as UTF-8"));
    }
    let text = bytes.strip_prefix("\u{feff}".as_bytes()).unwrap_or(bytes);
    let parsed = if text.trim_ascii_start().starts_with(b"{") {
        let mut reader = serde_json::Deserializer::from_slice(text);
        reader.deserialize_map(Entries).and_then(|entries| reader.end().map(|()| entries))
    } else {
        serde_json::from_slice(text).map(|value| vec![(None, value)])
    };
    parsed.map_err(|cause| Error::new(Code::InvalidArgument, format!("not valid JSON: {cause}")))
}

/// Takes the dtype from `spec` if it has one, and otherwise TensorFlow's default for the values.
pub fn to_tensor(value: &Value, spec: &TensorSpec) -> Result<Tensor, String> {
    let mut shape: Vec<_> =
        std::iter::successors(value.as_array(), |items| items.first()?.as_array())
            .map(Vec::len)
            .collect();
    let mut leaves = Vec::new();
    flatten(value, &shape, &mut leaves)?;
    if let (true, Some(dims)) = (leaves.is_empty(), spec.shape().dims()) {
        // Nesting cannot show the sizes that come after a zero.
        shape.extend(dims.iter().skip(shape.len()).map(|dim| dim.unwrap_or(0)));
    }
    let dtype = spec.dtype().unwrap_or_else(|| match leaves.first() {
        Some(Value::Bool(_)) => DType::Bool,
        Some(Value::String(_)) => DType::String,
        Some(_) if leaves.iter().all(|leaf| leaf.is_i64()) => DType::I32,
        _ => DType::F32,
    });
    let flat = match dtype {
        DType::Bool => collect(&leaves, dtype, Value::as_bool),
        DType::String => collect(&leaves, dtype, |leaf| leaf.as_str().map(Vec::from)),
        DType::I8 => collect(&leaves, dtype, integer::<i8>),
        DType::I16 => collect(&leaves, dtype, integer::<i16>),
        DType::I32 => collect(&leaves, dtype, integer::<i32>),
        DType::I64 => collect(&leaves, dtype, integer::<i64>),
        DType::U8 => collect(&leaves, dtype, integer::<u8>),
        DType::U16 => collect(&leaves, dtype, integer::<u16>),
        DType::U32 => collect(&leaves, dtype, integer::<u32>),
        DType::U64 => collect(&leaves, dtype, integer::<u64>),
        _ if dtype.is_complex() => {
            if !leaves.is_empty() && shape.pop() != Some(2) {
                return Err(format!("each {dtype} value must be a pair [real, imaginary]"));
            }
            let parts = collect(&leaves, dtype, float)?;
            let parts = parts.as_slice::<f64>().map_err(|error| error.message().to_owned())?;
            Ok(Vec::from_iter(parts.chunks(2).map(|pair| Complex::new(pair[0], pair[1]))).into())
        }
        _ => collect(&leaves, dtype, float),
    };
    let wide = flat?;
    let narrowed = wide.cast(dtype).and_then(|flat| {
        if let Some(index) = first_overflow(&wide, &flat)? {
            bail!(InvalidArgument, "element {index} is too large for {dtype}");
        }
        flat.reshape(shape)
    });
    narrowed.map_err(|error| error.message().to_owned())
}

/// Finds a finite number that has become infinite.
fn first_overflow(wide: &Tensor, narrowed: &Tensor) -> Result<Option<usize>> {
    if wide.dtype() == narrowed.dtype() {
        return Ok(None);
    }
    let [before, after] = [wide, narrowed].map(|it| it.cast(DType::Complex128));
    let (before, after) = (before?, after?);
    let mut pairs = before.words::<Complex<f64>>().iter().zip(after.words::<Complex<f64>>());
    Ok(pairs.position(|(before, after)| before.is_finite() && !after.is_finite()))
}

fn flatten<'a>(
    value: &'a Value,
    shape: &[usize],
    leaves: &mut Vec<&'a Value>,
) -> Result<(), String> {
    match (value.as_array(), shape) {
        (None, []) => leaves.push(value),
        (Some(items), [len, inner @ ..]) if items.len() == *len => {
            return items.iter().try_for_each(|item| flatten(item, inner, leaves));
        }
        _ => {
            return Err(format!(
                "its rows differ in length or depth, after element {}",
                leaves.len()
            ));
        }
    }
    Ok(())
}

fn collect<T: Element>(
    leaves: &[&Value],
    dtype: DType,
    read: impl Fn(&Value) -> Option<T>,
) -> Result<Tensor, String> {
    let element = |(index, leaf): (usize, &&Value)| {
        read(leaf).ok_or_else(|| {
            format!(
                "element {index} is {:.40}, which is not a value of dtype {dtype}",
                leaf.to_string()
            )
        })
    };
    leaves.iter().enumerate().map(element).collect::<Result<Vec<T>, _>>().map(Tensor::from)
}

/// `3.0` is an integer too, while a double can still tell it from its neighbours.
fn integer<T: TryFrom<i128>>(value: &Value) -> Option<T> {
    let number = value.as_number()?;
    let whole = || {
        number
            .as_f64()
            .filter(|float| float.fract() == 0.0 && float.abs() < 2f64.powi(53))
            .map(|float| float as i128)
    };
    number.as_i128().or_else(whole)?.try_into().ok()
}

fn float(value: &Value) -> Option<f64> {
    match value.as_str() {
        Some(text @ ("NaN" | "Infinity" | "-Infinity")) => text.parse().ok(),
        _ => value.as_f64(),
    }
}
