//! Ragged tensors: flat values, and for each ragged axis the places where its rows begin.

use std::ops::Range;

use super::entries::Sparse;
use crate::error::{Result, bail, ensure};
use crate::graph::RaggedRule;
use crate::kernels::array::{
    Merge, broadcast_to, check_indices, gather, offsets, tally, wide_indices,
};
use crate::kernels::base::{
    ANY, Args, Context, Kernel, Number, Outputs, Registry, Setup, dims, kernel,
    kernel_with_outputs, same_dtype, size, with_wide,
};
use crate::tensor::{DType, Shape, Tensor};

pub fn register(ops: &mut Registry) {
    ops.add("RaggedTensorToTensor", 4..=ANY, to_dense)
        .hints(&["num_row_partition_tensors"])
        .keeps_ragged_rows_apart(RaggedRule::RaggedToDense)
        .fixed_shape();
    ops.add("RaggedTensorToSparse", 2..=ANY, |_| kernel_with_outputs(to_sparse))
        .outputs(&["sparse_indices", "sparse_values", "sparse_dense_shape"])
        .hints(&["RAGGED_RANK"])
        .keeps_ragged_rows_apart(RaggedRule::RaggedToSparse);
    ops.add("RaggedGather", 3..=ANY, gather_rows)
        .output_lists(&[
            ("output_nested_splits", "OUTPUT_RAGGED_RANK"),
            ("output_dense_values", ""),
        ])
        .hints(&["PARAMS_RAGGED_RANK"])
        .data_dependent_shape();
    ops.add("RaggedRange", 3, ranges)
        .outputs(&["rt_nested_splits", "rt_dense_values"])
        .keeps_ragged_rows_apart(RaggedRule::RaggedRange)
        .data_dependent_shape();
}

/// An `int64` vector that starts at zero and never falls.
pub struct Splits(Tensor);

impl Splits {
    pub fn new(cx: &Context, splits: &Tensor) -> Result<Self> {
        cx.spend(4 * dims::<1>(splits)?[0])?;
        let splits = wide_indices(cx, splits)?;
        let places = splits.words::<i64>();
        ensure!(places.first() == Some(&0) && places.is_sorted(), "row splits must rise from 0");
        Ok(Self(splits))
    }

    fn from_row_ids(cx: &Context, ids: &Tensor, rows: usize) -> Result<Self> {
        let ids = wide_indices(cx, ids)?;
        check_indices(cx, ids.words(), rows)?;
        ensure!(ids.words::<i64>().is_sorted(), "row ids must be sorted");
        offsets(cx, rows, tally(cx, ids.words(), rows)?.words().iter().copied()).map(Self)
    }

    pub fn from_lengths(
        cx: &Context,
        rows: usize,
        lengths: impl Iterator<Item = i64>,
    ) -> Result<Self> {
        offsets(cx, rows, lengths).map(Self)
    }

    pub fn rows(&self) -> usize {
        self.0.len() - 1
    }

    fn total(&self) -> usize {
        self.start_of(self.rows())
    }

    pub fn start_of(&self, row: usize) -> usize {
        self.0.words::<i64>()[row] as usize
    }

    fn row(&self, row: usize) -> Range<i64> {
        self.0.words()[row]..self.0.words()[row + 1]
    }

    pub fn len_of(&self, row: usize) -> i64 {
        self.row(row).end - self.row(row).start
    }

    fn widest(&self) -> usize {
        (0..self.rows()).map(|row| self.len_of(row)).max().unwrap_or(0) as usize
    }

    /// The row of each element.
    pub fn row_ids(&self) -> impl Iterator<Item = i64> {
        (0..self.rows()).flat_map(|row| self.row(row).map(move |_| row as i64))
    }

    pub fn check_covers(&self, len: usize) -> Result<()> {
        ensure!(self.total() == len, "row splits that end at {} divide {len} items", self.total());
        Ok(())
    }
}

/// Checks that each level divides the rows of the next, and the last those of the values.
pub fn check_nesting(levels: &[Splits], values: &Tensor) -> Result<()> {
    ensure!(!levels.is_empty() && values.rank() > 0, "expected row splits, and values with rows");
    let below = levels[1..].iter().map(Splits::rows).chain([values.shape()[0]]);
    levels.iter().zip(below).try_for_each(|(level, len)| level.check_covers(len))
}

/// The inputs before the values, which are input `count`.
fn leading_splits(cx: &Context, args: &Args, count: usize) -> Result<Vec<Splits>> {
    let levels: Vec<_> =
        args.iter().take(count).map(|x| Splits::new(cx, x)).collect::<Result<_>>()?;
    check_nesting(&levels, &args[count]).map(|()| levels)
}

fn bounding_shape(levels: &[Splits], values: &Tensor) -> Shape {
    let ragged = levels.iter().map(Splits::widest);
    [levels[0].rows()]
        .into_iter()
        .chain(ragged)
        .chain(values.shape()[1..].iter().copied())
        .collect()
}

#[derive(Clone, Copy)]
enum Partition {
    RowCount,
    RowIds,
    Splits,
}

fn to_dense(setup: &Setup) -> Result<Kernel> {
    let kind = |name| match name {
        "FIRST_DIM_SIZE" => Ok(Partition::RowCount),
        "VALUE_ROWIDS" => Ok(Partition::RowIds),
        "ROW_SPLITS" => Ok(Partition::Splits),
        _ => bail!(Unimplemented, "the row partition type {name:?} is not supported"),
    };
    let names: Vec<&str> = setup.get("row_partition_types")?;
    let kinds = names.into_iter().map(kind).collect::<Result<Vec<_>>>()?;
    ensure!(kinds.len() + 3 == setup.node.inputs.len(), "each row partition needs one type");
    kernel(move |args, cx| {
        let (values, mut levels, mut rows) = (&args[1], Vec::new(), None);
        for (kind, x) in kinds.iter().zip(args.iter().skip(3)) {
            let level = match (kind, rows) {
                (Partition::RowCount, None) => {
                    rows = Some(size(x)?);
                    continue;
                }
                (Partition::RowIds, Some(rows)) => Splits::from_row_ids(cx, x, rows)?,
                (Partition::Splits, _) => Splits::new(cx, x)?,
                _ => bail!(InvalidArgument, "the number of rows must come first, before row ids"),
            };
            rows = Some(level.total());
            levels.push(level);
        }
        check_nesting(&levels, values)?;
        let mut shape = bounding_shape(&levels, values);
        if args[0].rank() > 0 {
            let wanted = args[0].integers()?;
            ensure!(wanted.len() == shape.len(), "shape {wanted:?} must have rank {}", shape.len());
            for (size, wanted) in shape.iter_mut().zip(wanted) {
                *size = usize::try_from(wanted).unwrap_or(*size);
            }
        }
        ensure!(shape.ends_with(&values.shape()[1..]), "shape {shape:?} does not fit the values");
        ensure!(args[2].rank() < values.rank(), "the default value has too many dimensions");
        let base = broadcast_to(cx, &args[2], &shape)?;
        let first = (0..).map(|row| if row < shape[0] as i64 { row } else { -1 });
        let mut places = cx.collect(&[levels[0].rows()], first)?;
        for (level, &width) in levels.iter().zip(&shape[1..]) {
            let width = width as i64;
            let below = places.words::<i64>().iter().enumerate().flat_map(|(row, &place)| {
                let inside = move |column| place >= 0 && column < width;
                (0..level.len_of(row))
                    .map(move |at| if inside(at) { place * width + at } else { -1 })
            });
            places = cx.collect(&[level.total()], below)?;
        }
        Merge::Replace.rows(cx, base, places.words(), values)
    })
}

fn to_sparse(args: &mut Args, cx: &Context) -> Result<Outputs> {
    let (levels, values) = (leading_splits(cx, args, args.len() - 1)?, &args[args.len() - 1]);
    let shape = bounding_shape(&levels, values);
    let mut indices = cx.allocate(DType::I64, &[values.len(), shape.len()])?;
    cx.spend(8 * indices.len())?;
    // The values come in order, so the row that holds one only moves forward at each level.
    let mut rows = vec![0; levels.len()];
    for (mut at, index) in indices.words_mut::<i64>().chunks_mut(shape.len()).enumerate() {
        for axis in (levels.len() + 1..shape.len()).rev() {
            (at, index[axis]) = (at / shape[axis], (at % shape[axis]) as i64);
        }
        for (axis, (level, row)) in levels.iter().zip(&mut rows).enumerate().rev() {
            while level.row(*row).end <= at as i64 {
                *row += 1;
            }
            (at, index[axis + 1]) = (*row, at as i64 - level.row(*row).start);
        }
        index[0] = at as i64;
    }
    Sparse { indices, values: values.clone().reshape([values.len()])?, shape }.into_outputs(cx)
}

fn gather_rows(setup: &Setup) -> Result<Kernel> {
    let ragged_rank: usize = setup.get("OUTPUT_RAGGED_RANK")?;
    kernel_with_outputs(move |args, cx| {
        let count = args.len() - 2;
        let (levels, indices) = (leading_splits(cx, args, count)?, &args[count + 1]);
        ensure!(
            indices.rank() + count == ragged_rank + 1,
            "indices of rank {} do not give {ragged_rank} ragged axes",
            indices.rank()
        );
        let mut picked = wide_indices(cx, indices)?.reshape([indices.len()])?;
        check_indices(cx, picked.words(), levels[0].rows())?;
        let mut splits = Vec::new();
        for axis in 1..indices.rank() {
            let rows = indices.shape()[..axis].iter().product();
            splits.push(offsets(cx, rows, std::iter::repeat(indices.shape()[axis] as i64))?);
        }
        for level in &levels {
            let rows = picked.words::<i64>().iter().map(|&row| row as usize);
            let kept =
                Splits(offsets(cx, picked.len(), rows.clone().map(|row| level.len_of(row)))?);
            picked = cx.collect(&[kept.total()], rows.flat_map(|row| level.row(row)))?;
            splits.push(kept.0);
        }
        // A scalar index picks one row, which is then no longer ragged.
        let splits = splits.into_iter().skip(usize::from(indices.rank() == 0));
        let splits = splits.map(|splits| splits_as(cx, Splits(splits), args[0].dtype()));
        splits.chain([gather(cx, &args[count], &picked, 0, 0)]).collect()
    })
}

pub fn splits_as(cx: &Context, splits: Splits, dtype: DType) -> Result<Tensor> {
    let fits = dtype == DType::I64 || i32::try_from(splits.total()).is_ok();
    ensure!(fits, "{} elements are too many for {dtype} row splits", splits.total());
    cx.cast(splits.0, dtype)
}

fn ranges(setup: &Setup) -> Result<Kernel> {
    fn steps<T: Number>(
        cx: &Context,
        splits: &Splits,
        starts: &[T],
        deltas: &[T],
    ) -> Result<Tensor> {
        let values = starts.iter().zip(deltas).enumerate().flat_map(|(row, (&start, &delta))| {
            let values = std::iter::successors(Some(start), move |value| Some(value.plus(delta)));
            values.take(splits.len_of(row) as usize)
        });
        cx.collect(&[splits.total()], values)
    }
    let splits_type = setup.get_or("Tsplits", DType::I64)?;
    kernel_with_outputs(move |args, cx| {
        let rows = args.iter().find_map(|x| x.shape().first()).map_or(1, |&rows| rows);
        let vector = |x: &Tensor| {
            same_dtype(x, &args[0])?;
            ensure!(
                x.rank() == 0 || x.shape() == [rows],
                "expected scalars or vectors of one length"
            );
            cx.widen_owned(broadcast_to(cx, x, &[rows])?)
        };
        let bounds = [vector(&args[0])?, vector(&args[1])?, vector(&args[2])?];
        let mut lengths = cx.allocate(DType::I64, &[rows])?;
        cx.spend(20 * rows)?;
        for (row, length) in lengths.words_mut().iter_mut().enumerate() {
            *length = range_length(&bounds, row)?;
        }
        let splits = Splits(offsets(cx, rows, lengths.words().iter().copied())?);
        let [starts, _, deltas] = &bounds;
        let values = with_wide!(starts.dtype(), T => {
            steps::<T>(cx, &splits, starts.words(), deltas.words())
        })?;
        Ok(Outputs::from_iter([
            splits_as(cx, splits, splits_type)?,
            cx.cast(values, args[0].dtype())?,
        ]))
    })
}

/// A range that steps away from its limit is empty.
fn range_length(bounds: &[Tensor; 3], row: usize) -> Result<i64> {
    macro_rules! length {
        ($type:ty as $wide:ty, |$span:ident, $delta:ident| $count:expr) => {{
            let [start, limit, $delta] =
                bounds.each_ref().map(|x| <$wide>::from(x.words::<$type>()[row]));
            let ($span, zero) = (limit - start, <$wide>::default());
            ensure!($delta != zero, "a range cannot have steps of 0");
            if ($span < zero) == ($delta < zero) { $count } else { 0 }
        }};
    }
    let whole = |span: i128, delta: i128| {
        i64::try_from(span.unsigned_abs().div_ceil(delta.unsigned_abs())).unwrap_or(i64::MAX)
    };
    Ok(match bounds[0].dtype() {
        DType::F32 => length!(f32 as f32, |span, delta| (span / delta).ceil() as i64),
        DType::F64 => length!(f64 as f64, |span, delta| (span / delta).ceil() as i64),
        DType::I32 => length!(i32 as i128, |span, delta| whole(span, delta)),
        DType::I64 => length!(i64 as i128, |span, delta| whole(span, delta)),
        dtype => bail!(Unimplemented, "dtype {dtype} is not supported by this op"),
    })
}
