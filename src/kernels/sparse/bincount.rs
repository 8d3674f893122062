//! Ops that count how often each integer occurs.

use super::entries::Sparse;
use super::ragged::Splits;
use crate::error::{Result, bail, ensure};
use crate::graph::RaggedRule;
use crate::kernels::array::{Merge, filled, wide_indices, zeros};
use crate::kernels::base::{Args, Context, Registry, kernel, size};
use crate::tensor::{DType, Tensor};

/// The number of rows if each is counted apart, and the row of each value.
type Rows<'a> = Option<(usize, &'a mut dyn Iterator<Item = i64>)>;

type Count = fn(&Args, &Context, bool) -> Result<Tensor>;

pub fn register(ops: &mut Registry) {
    ops.add_plain("Bincount", 3, |args, cx| count(args, cx, &args[0], None, false)).fixed_shape();
    let table: [(_, usize, Count, _); 3] = [
        ("DenseBincount", 3, dense, RaggedRule::DenseBincount),
        ("SparseBincount", 5, sparse, RaggedRule::SparseBincount),
        ("RaggedBincount", 4, ragged, RaggedRule::RaggedBincount),
    ];
    for (name, inputs, run, rule) in table {
        ops.add(name, inputs, move |setup| {
            let binary = setup.get_or("binary_output", false)?;
            kernel(move |args, cx| run(args, cx, binary))
        })
        .fixed_shape()
        .keeps_ragged_rows_apart(rule);
    }
}

fn dense(args: &Args, cx: &Context, binary: bool) -> Result<Tensor> {
    match *args[0].shape() {
        [] | [_] => count(args, cx, &args[0], None, binary),
        [rows, width] => {
            let mut ids = (0..args[0].len()).map(|at| (at / width) as i64);
            count(args, cx, &args[0], Some((rows, &mut ids)), binary)
        }
        _ => bail!(InvalidArgument, "the input must have at most two dimensions"),
    }
}

fn sparse(args: &Args, cx: &Context, binary: bool) -> Result<Tensor> {
    let x = Sparse::at(cx, args, 0)?;
    x.check_bounds()?;
    match x.shape[..] {
        [] => bail!(InvalidArgument, "the input must have at least one dimension"),
        [_] => count(args, cx, &x.values, None, binary),
        [rows, ..] => {
            let mut ids = x.each_index().map(|index| index[0]);
            count(args, cx, &x.values, Some((rows, &mut ids)), binary)
        }
    }
}

fn ragged(args: &Args, cx: &Context, binary: bool) -> Result<Tensor> {
    let splits = Splits::new(cx, &args[0])?;
    splits.check_covers(args[1].len())?;
    count(args, cx, &args[1], Some((splits.rows(), &mut splits.row_ids())), binary)
}

/// The last two inputs are the number of bins and the weights. Larger values are not counted.
fn count(
    args: &Args,
    cx: &Context,
    values: &Tensor,
    mut rows: Rows,
    binary: bool,
) -> Result<Tensor> {
    let (bins, weights) = (size(&args[args.len() - 2])?, &args[args.len() - 1]);
    ensure!(
        weights.is_empty() || weights.shape() == values.shape(),
        "the weights must be empty or have shape {:?}",
        values.shape()
    );
    let shape = Vec::from_iter(rows.iter().map(|(rows, _)| *rows).chain([bins]));
    let (base, values) = (zeros(cx, weights.dtype(), &shape)?, wide_indices(cx, values)?);
    let mut places = cx.allocate(DType::I64, values.shape())?;
    for (place, &value) in places.words_mut::<i64>().iter_mut().zip(values.words::<i64>()) {
        ensure!(value >= 0, "the negative value {value} has no bin");
        let row = rows.as_mut().and_then(|(_, ids)| ids.next()).unwrap_or(0);
        *place = if value < bins as i64 { row * bins as i64 + value } else { -1 };
    }
    if binary || weights.is_empty() {
        let ones = filled(cx, values.shape(), &cx.cast(Tensor::scalar(1), weights.dtype())?)?;
        return if binary { Merge::Replace } else { Merge::Add }.rows(
            cx,
            base,
            places.words(),
            &ones,
        );
    }
    Merge::Add.rows(cx, base, places.words(), weights)
}
