//! Ops that count how often each integer occurs, and give the counts as a sparse tensor.

use super::entries::{SORT_WORK, Sparse};
use super::ragged::Splits;
use crate::error::{Result, bail, ensure};
use crate::kernels::array::{Merge, filled, indices_where, wide_indices, zeros};
use crate::kernels::base::{Args, Context, Outputs, Registry, kernel_with_outputs, sort_by};
use crate::tensor::{DType, Tensor};

/// The number of rows if each is counted apart, and the row of each value.
type Rows = Option<(usize, Tensor)>;

type FindRows = fn(&Args, &Context) -> Result<Rows>;

pub fn register(ops: &mut Registry) {
    let table: [(_, usize, usize, FindRows); 3] = [
        ("DenseCountSparseOutput", 2, 0, dense_rows),
        ("SparseCountSparseOutput", 4, 1, sparse_rows),
        ("RaggedCountSparseOutput", 3, 1, ragged_rows),
    ];
    for (name, inputs, values, rows) in table {
        ops.add(name, inputs, move |setup| {
            let length = |name| setup.get_or(name, -1i64).map(|it| usize::try_from(it).ok());
            let (least, most) = (length("minlength")?.unwrap_or(0), length("maxlength")?);
            let counter = Counter { least, most, is_binary: setup.get("binary_output")? };
            kernel_with_outputs(move |args, cx| {
                counter.count(cx, rows(args, cx)?, &args[values], &args[inputs - 1])
            })
        })
        .outputs(&["output_indices", "output_values", "output_dense_shape"])
        .data_dependent_shape();
    }
}

fn dense_rows(args: &Args, cx: &Context) -> Result<Rows> {
    match *args[0].shape() {
        [_] => Ok(None),
        [rows, width] if rows > 0 => {
            let ids = (0..args[0].len()).map(|at| (at / width) as i64);
            Ok(Some((rows, cx.collect(&[args[0].len()], ids)?)))
        }
        _ => bail!(InvalidArgument, "the input must be a vector, or a matrix with rows"),
    }
}

fn sparse_rows(args: &Args, cx: &Context) -> Result<Rows> {
    let x = Sparse::at(cx, args, 0)?;
    x.check_bounds()?;
    match x.shape[..] {
        [_] => Ok(None),
        [rows, ..] if rows > 0 => {
            Ok(Some((rows, cx.collect(&[x.len()], x.each_index().map(|it| it[0]))?)))
        }
        _ => bail!(InvalidArgument, "the input must be a vector, or have rows"),
    }
}

fn ragged_rows(args: &Args, cx: &Context) -> Result<Rows> {
    let splits = Splits::new(cx, &args[0])?;
    ensure!(splits.rows() > 0, "the input must have rows");
    splits.check_covers(args[1].len())?;
    Ok(Some((splits.rows(), cx.collect(&[args[1].len()], splits.row_ids())?)))
}

#[derive(Clone, Copy)]
struct Counter {
    /// The fewest bins, if `most` does not fix their number.
    least: usize,
    most: Option<usize>,
    is_binary: bool,
}

impl Counter {
    fn count(self, cx: &Context, rows: Rows, values: &Tensor, weights: &Tensor) -> Result<Outputs> {
        ensure!(
            weights.is_empty() || weights.shape() == values.shape(),
            "the weights must be empty or have shape {:?}",
            values.shape()
        );
        cx.spend(values.len().saturating_mul(SORT_WORK))?;
        let wide = wide_indices(cx, values)?;
        let (bins, ids) = (wide.words::<i64>(), rows.as_ref().map(|(_, ids)| ids.words::<i64>()));
        ensure!(bins.iter().all(|bin| (0..i64::MAX).contains(bin)), "a negative value has no bin");
        let key = |&at: &i64| [ids.map_or(0, |ids| ids[at as usize]), bins[at as usize]];
        let is_counted = |at: usize| self.most.is_none_or(|most| (bins[at] as usize) < most);
        let mut order = indices_where(cx, bins.len(), &is_counted)?;
        sort_by(&cx.progress(), order.words_mut(), &|a, b| key(a).cmp(&key(b)))?;

        let groups = order.words::<i64>().chunk_by(|a, b| key(a) == key(b));
        let mut places = cx.collect(&[bins.len()], std::iter::repeat(-1i64))?;
        let (slots, mut len, mut largest) = (places.words_mut::<i64>(), 0, 0);
        for group in groups.clone() {
            group.iter().for_each(|&at| slots[at as usize] = len as i64);
            (len, largest) = (len + 1, key(&group[0])[1].max(largest));
        }
        let width = self.most.unwrap_or(self.least.max(largest as usize + 1));
        let shape = rows.iter().map(|(rows, _)| *rows).chain([width]).collect::<Vec<_>>();
        let indices = groups.flat_map(|group| key(&group[0]).into_iter().skip(2 - shape.len()));
        let indices = cx.collect(&[len, shape.len()], indices)?;

        let dtype = weights.dtype();
        ensure!(
            dtype.is_float() || matches!(dtype, DType::I32 | DType::I64),
            "cannot count in {dtype}"
        );
        let ones = |len| filled(cx, &[len], &cx.cast(Tensor::scalar(1), dtype)?);
        let values = if self.is_binary {
            ones(len)?
        } else {
            let terms = if weights.is_empty() { ones(bins.len())? } else { weights.clone() };
            Merge::Add.rows(cx, zeros(cx, dtype, &[len])?, places.words(), &terms)?
        };
        Sparse { indices, values, shape: shape.into() }.into_outputs(cx)
    }
}
