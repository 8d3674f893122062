//! A sparse tensor as three strings or variants, which is how it goes through a queue or a dataset.

use std::sync::Arc;

use prost::Message;
use prost::encoding::encode_varint;

use super::entries::{Sparse, shape_tensor};
use crate::error::{Result, bail, ensure, error};
use crate::graph::encode_tensor;
use crate::kernels::array::concat;
use crate::kernels::base::{
    Args, Context, Kernel, Outputs, Registry, Setup, kernel, kernel_with_outputs,
};
use crate::kernels::text::parse_tensor;
use crate::tensor::{DType, Reservation, Shape, Tensor, element_count};

/// The work of writing or reading one sparse tensor, besides that of its elements.
const ITEM_WORK: usize = 1000;

pub fn register(ops: &mut Registry) {
    ops.add("SerializeSparse", 3, |setup| {
        let form = Form::parse(setup)?;
        kernel(move |args, cx| {
            form.join(cx, &[3], form.write(cx, Sparse::at(cx, args, 0)?)?.into())
        })
    });
    ops.add("SerializeManySparse", 3, serialize_rows).data_dependent_shape();
    for (name, is_many) in [("DeserializeSparse", false), ("DeserializeManySparse", true)] {
        ops.add(name, 1, move |setup| {
            let dtype = setup.get("dtype")?;
            kernel_with_outputs(move |args, cx| {
                ensure!(
                    !is_many || args[0].rank() == 2,
                    "expected a matrix, got {}",
                    args[0].summary()
                );
                deserialize(args, cx, dtype)
            })
        })
        .outputs(&["sparse_indices", "sparse_values", "sparse_shape"])
        .data_dependent_shape();
    }
}

/// A variant that holds a tensor.
struct Part {
    tensor: Tensor,
    /// The charge covers the handle. The tensor has a charge of its own.
    _charge: Reservation,
}

#[derive(Clone, Copy)]
enum Form {
    Strings,
    Variants,
}

impl Form {
    fn parse(setup: &Setup) -> Result<Self> {
        match setup.get_or("out_type", DType::String)? {
            DType::String => Ok(Self::Strings),
            DType::Variant => Ok(Self::Variants),
            other => bail!(InvalidArgument, "out_type is {other}, but must be string or variant"),
        }
    }

    /// The indices, values and shape, each in a vector of one element.
    fn write(self, cx: &Context, x: Sparse) -> Result<[Tensor; 3]> {
        cx.spend(ITEM_WORK)?;
        let is_plain = !matches!(x.values.dtype(), DType::Variant | DType::Resource);
        ensure!(is_plain, Unimplemented, "{} values are not supported", x.values.dtype());
        let part = |tensor: Tensor| match self {
            Self::Strings => {
                cx.afford(2 * tensor.footprint())?;
                cx.collect(&[1], [packed(&tensor)?])
            }
            Self::Variants => {
                let part = Part { tensor, _charge: cx.reserve(3 * size_of::<Tensor>())? };
                Tensor::from_opaque(DType::Variant, Arc::new(part)).reshape([1])
            }
        };
        Ok([part(x.indices)?, part(x.values)?, part(shape_tensor(cx, &x.shape)?)?])
    }

    fn join(self, cx: &Context, shape: &[usize], parts: Vec<Tensor>) -> Result<Tensor> {
        match self {
            Self::Variants if parts.is_empty() => Tensor::from_variants(shape, parts),
            Self::Strings if parts.is_empty() => cx.allocate(DType::String, shape),
            _ => concat(cx, &Vec::from_iter(&parts), 0)?.reshape(shape),
        }
    }
}

/// A `TensorProto` in which strings too are packed: all the lengths, then all the bytes.
fn packed(tensor: &Tensor) -> Result<Vec<u8>> {
    let mut proto = encode_tensor(tensor)?;
    if tensor.dtype() == DType::String {
        let (strings, mut content) = (std::mem::take(&mut proto.string_val), Vec::new());
        strings.iter().for_each(|string| encode_varint(string.len() as u64, &mut content));
        content.extend(strings.into_iter().flatten());
        proto.tensor_content = content.into();
    }
    Ok(proto.encode_to_vec())
}

fn serialize_rows(setup: &Setup) -> Result<Kernel> {
    let form = Form::parse(setup)?;
    kernel(move |args, cx| {
        let x = Sparse::at(cx, args, 0)?;
        let [rows, _, ..] = x.shape[..] else {
            bail!(InvalidArgument, "the sparse tensor must have at least two dimensions")
        };
        x.check_bounds()?;
        ensure!(
            x.each_index().is_sorted_by(|a, b| a < b),
            "the indices must be in row-major order, without repeats"
        );
        let _handles = cx.reserve(rows.saturating_mul(3 * size_of::<Tensor>()))?;
        let (mut parts, mut start, shape) = (Vec::new(), 0, Shape::from_slice(&x.shape[1..]));
        for row in 0..rows as i64 {
            let entries =
                (start..x.len()).map(|entry| x.index(entry)).take_while(|it| it[0] == row);
            let len = entries.clone().count();
            let indices =
                cx.collect(&[len, shape.len()], entries.flat_map(|it| &it[1..]).copied())?;
            let values = x.values.view(start, &[len])?;
            parts.extend(form.write(cx, Sparse { indices, values, shape: shape.clone() })?);
            start += len;
        }
        form.join(cx, &[rows, 3], parts)
    })
}

fn read(cx: &Context, serialized: &Tensor, at: usize, dtype: DType) -> Result<Tensor> {
    if serialized.dtype() != DType::Variant {
        return parse_tensor(cx, &serialized.as_slice::<Vec<u8>>()?[at], dtype);
    }
    let variant = serialized.variant(at);
    let tensor = variant.opaque::<Part>().map(|part| part.tensor.clone());
    let tensor = tensor.filter(|tensor| tensor.dtype() == dtype);
    tensor.ok_or_else(|| error!(InvalidArgument, "the variant does not hold a {dtype} tensor"))
}

/// Several sparse tensors become one, which is as wide as the widest along each axis.
fn deserialize(args: &Args, cx: &Context, dtype: DType) -> Result<Outputs> {
    let Some((3, outer)) = args[0].shape().split_last().filter(|_| !args[0].is_empty()) else {
        bail!(InvalidArgument, "expected some rows of three parts, got {}", args[0].summary())
    };
    let count = element_count(outer)?;
    cx.spend(count.saturating_mul(ITEM_WORK))?;
    let _handles = cx.reserve(count.saturating_mul(size_of::<Sparse>()))?;
    let (mut items, progress) = (Vec::<Sparse>::new(), cx.progress());
    for item in 0..count {
        progress.advance(ITEM_WORK)?;
        let part = |index, dtype| read(cx, &args[0], 3 * item + index, dtype);
        items.push(Sparse::new(
            cx,
            &part(0, DType::I64)?,
            &part(1, dtype)?,
            &part(2, DType::I64)?,
        )?);
    }
    let mut inner = items[0].shape.clone();
    for item in &items {
        ensure!(item.shape.len() == inner.len(), "the sparse tensors differ in rank");
        inner.iter_mut().zip(&item.shape).for_each(|(widest, &size)| *widest = size.max(*widest));
    }
    let values = concat(cx, &Vec::from_iter(items.iter().map(|item| &item.values)), 0)?;
    let indices = items.iter().enumerate().flat_map(|(number, item)| {
        let along =
            move |axis: usize| number / outer[axis + 1..].iter().product::<usize>() % outer[axis];
        let place = (0..outer.len()).map(move |axis| along(axis) as i64);
        item.each_index().flat_map(move |index| place.clone().chain(index.iter().copied()))
    });
    let shape: Shape = outer.iter().copied().chain(inner).collect();
    Sparse { indices: cx.collect(&[values.len(), shape.len()], indices)?, values, shape }
        .into_outputs(cx)
}
