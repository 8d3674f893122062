//! Ragged tensors as variants, which is how `tf.map_fn` carries their rows through a loop.

use std::sync::Arc;

use super::ragged::{Splits, check_nesting, splits_as};
use crate::error::{Result, ensure, error};
use crate::kernels::array::{concat, stack};
use crate::kernels::base::{
    ANY, Context, Kernel, Outputs, Registry, Setup, kernel, kernel_with_outputs,
};
use crate::tensor::{DType, Reservation, Tensor};

/// The work of making or reading one tensor of a variant.
const PART_WORK: usize = 100;

pub fn register(ops: &mut Registry) {
    ops.add("RaggedTensorToVariant", 1..=ANY, encode)
        .hints(&["RAGGED_RANK"])
        .data_dependent_shape();
    ops.add("RaggedTensorFromVariant", 1, decode)
        .output_lists(&[
            ("output_nested_splits", "output_ragged_rank"),
            ("output_dense_values", ""),
        ])
        .data_dependent_shape();
}

/// A ragged tensor. With no levels it is a dense tensor.
struct Ragged {
    levels: Vec<Splits>,
    values: Tensor,
    /// The charge covers the handles. Each tensor has a charge of its own.
    _charge: Reservation,
}

impl Ragged {
    fn variant(cx: &Context, levels: Vec<Splits>, values: Tensor) -> Result<Tensor> {
        let _charge = cx.reserve((levels.len() + 2) * size_of::<Tensor>())?;
        Ok(Tensor::from_opaque(DType::Variant, Arc::new(Self { levels, values, _charge })))
    }

    fn rows(&self) -> usize {
        self.levels.first().map_or_else(|| self.values.shape()[0], Splits::rows)
    }
}

fn encode(setup: &Setup) -> Result<Kernel> {
    let is_batch: bool = setup.get("batched_input")?;
    kernel(move |args, cx| {
        let (depth, values) = (args.len() - 1, &args[args.len() - 1]);
        let levels = args.iter().take(depth).map(|splits| Splits::new(cx, splits));
        let levels = levels.collect::<Result<Vec<_>>>()?;
        if depth > 0 {
            check_nesting(&levels, values)?;
        }
        if !is_batch {
            return Ragged::variant(cx, levels, values.clone());
        }
        ensure!(values.rank() > 0, "a scalar is not a batch");
        let rows = levels.first().map_or(values.shape()[0], Splits::rows);
        cx.spend(rows.saturating_mul((depth + 1) * PART_WORK))?;
        let _handles = cx.reserve(rows.saturating_mul(size_of::<Tensor>()))?;
        let row = |row| row_of(cx, &levels, values, row);
        Tensor::from_variants(&[rows], (0..rows).map(row).collect::<Result<_>>()?)
    })
}

fn row_of(cx: &Context, levels: &[Splits], values: &Tensor, row: usize) -> Result<Tensor> {
    let (mut span, mut own) = (row..row + 1, Vec::new());
    for (depth, level) in levels.iter().enumerate() {
        if depth > 0 {
            let lengths = span.clone().map(|row| level.len_of(row));
            own.push(Splits::from_lengths(cx, span.len(), lengths)?);
        }
        span = level.start_of(span.start)..level.start_of(span.end);
    }
    let inner = &values.shape()[1..];
    let shape = [&[span.len()][..levels.len().min(1)], inner].concat();
    Ragged::variant(cx, own, values.view(span.start * inner.iter().product::<usize>(), &shape)?)
}

fn decode(setup: &Setup) -> Result<Kernel> {
    let given = usize::try_from(setup.get::<i64>("input_ragged_rank")?).ok();
    let wanted: usize = setup.get("output_ragged_rank")?;
    let (dtype, splits_type) = (setup.get("Tvalues")?, setup.get_or("Tsplits", DType::I64)?);
    kernel_with_outputs(move |args, cx| {
        let (encoded, shape) = (&args[0], args[0].shape());
        ensure!(encoded.dtype() == DType::Variant, "expected variants");
        let depth = given.unwrap_or(wanted.saturating_sub(shape.len()));
        ensure!(
            wanted == depth + shape.len() || wanted + depth == 0,
            "rank {} of ragged rank {depth} does not give ragged rank {wanted}",
            shape.len()
        );
        cx.spend(encoded.len().saturating_mul((depth + 1) * PART_WORK))?;
        let scalars = Vec::from_iter((0..encoded.len()).map(|at| encoded.variant(at)));
        let part = |scalar| {
            let fits = |part: &&Ragged| {
                (part.levels.len(), part.values.dtype()) == (depth, dtype)
                    && (part.values.rank() > 0 || wanted == 0)
            };
            Tensor::opaque(scalar).filter(fits).ok_or_else(|| {
                error!(InvalidArgument, "expected {dtype} tensors of ragged rank {depth}")
            })
        };
        let parts = scalars.iter().map(part).collect::<Result<Vec<_>>>()?;
        let values = Vec::from_iter(parts.iter().map(|part| &part.values));
        let values = match values[..] {
            [] => cx.allocate(dtype, &[0])?,
            [only] if shape.is_empty() => only.clone(),
            _ if wanted == 0 => stack(cx, &values, 0)?,
            _ => concat(cx, &values, 0)?,
        };
        let levels = if wanted == 0 { Vec::new() } else { join_levels(cx, shape, &parts, depth)? };
        let splits = levels.into_iter().map(|level| splits_as(cx, level, splits_type));
        splits.chain([Ok(values)]).collect::<Result<Outputs>>()
    })
}

/// The splits of the axes of `shape`, of its elements' rows, and of their own levels.
fn join_levels(
    cx: &Context,
    shape: &[usize],
    parts: &[&Ragged],
    depth: usize,
) -> Result<Vec<Splits>> {
    let mut levels = Vec::new();
    for axis in 1..shape.len() {
        let (rows, width) = (shape[..axis].iter().product(), shape[axis] as i64);
        levels.push(Splits::from_lengths(cx, rows, std::iter::repeat(width))?);
    }
    if !shape.is_empty() {
        let lengths = parts.iter().map(|part| part.rows() as i64);
        levels.push(Splits::from_lengths(cx, parts.len(), lengths)?);
    }
    for depth in 0..depth {
        let own = parts.iter().map(|part| &part.levels[depth]);
        let lengths = own.clone().flat_map(|level| (0..level.rows()).map(|row| level.len_of(row)));
        levels.push(Splits::from_lengths(cx, own.map(Splits::rows).sum(), lengths)?);
    }
    Ok(levels)
}
