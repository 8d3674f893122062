//! Reductions over the rows that share a segment id.

use super::entries::SORT_WORK;
use crate::error::{Result, ensure};
use crate::graph::RaggedRule;
use crate::kernels::array::{
    Merge, check_indices, filled, gather, indices_where, row_shape, tally, wide_indices, zeros,
};
use crate::kernels::base::{
    Args, COMPLEX, Context, Outputs, Registry, dims, kernel, kernel_with_outputs, size, sort_by,
};
use crate::kernels::math::DIV;
use crate::tensor::{DType, Shape, Tensor};

/// What a segment's sum is divided by.
#[derive(Clone, Copy, PartialEq)]
enum Divisor {
    One,
    Count,
    RootOfCount,
}

pub fn register(ops: &mut Registry) {
    for (name, v2, unsorted_name, merge) in [
        ("SegmentSum", "SegmentSumV2", "UnsortedSegmentSum", Merge::Add),
        ("SegmentProd", "SegmentProdV2", "UnsortedSegmentProd", Merge::Multiply),
        ("SegmentMax", "SegmentMaxV2", "UnsortedSegmentMax", Merge::Max),
        ("SegmentMin", "SegmentMinV2", "UnsortedSegmentMin", Merge::Min),
    ] {
        ops.add(name, 2, move |_| {
            kernel(move |args, cx| sorted(cx, merge, Divisor::One, &args[0], &args[1], None))
        })
        .keeps_ragged_rows_apart(RaggedRule::Segments)
        .data_dependent_shape();
        for name in [v2, unsorted_name] {
            ops.add(name, 3, move |_| kernel(move |args, cx| unsorted(args, cx, merge)))
                .keeps_ragged_rows_apart(RaggedRule::Segments)
                .fixed_shape();
        }
    }
    ops.add_plain("SegmentMean", 2, |args, cx| {
        sorted(cx, Merge::Add, Divisor::Count, &args[0], &args[1], None)
    })
    .keeps_ragged_rows_apart(RaggedRule::Segments)
    .data_dependent_shape();
    macro_rules! forms {
        ($name:literal) => {
            [
                $name,
                concat!($name, "WithNumSegments"),
                concat!($name, "Grad"),
                concat!($name, "GradV2"),
            ]
        };
    }
    for ([plain, counted, dense_gradient, sparse_gradient], divisor) in [
        (forms!("SparseSegmentSum"), Divisor::One),
        (forms!("SparseSegmentMean"), Divisor::Count),
        (forms!("SparseSegmentSqrtN"), Divisor::RootOfCount),
    ] {
        for (name, inputs) in [(plain, 3), (counted, 4)] {
            ops.add(name, inputs, move |_| {
                kernel(move |args, cx| of_picked_rows(args, cx, divisor))
            })
            .hints(&["sparse_gradient"])
            .keeps_ragged_rows_apart(RaggedRule::SparseSegments)
            .fixed_shape();
        }
        ops.add(dense_gradient, 4, move |_| {
            kernel(move |args, cx| {
                let (places, rows) = gradient_rows(args, cx, divisor)?;
                cx.cast(
                    reduce(cx, Merge::Add, &rows, places.words(), size(&args[3])?)?,
                    args[0].dtype(),
                )
            })
        })
        .fixed_shape();
        ops.add(sparse_gradient, 4, move |_| {
            kernel_with_outputs(move |args, cx| gradient_of_used_rows(args, cx, divisor))
        })
        .outputs(&["output", "sorted_unique_indices"])
        .data_dependent_shape();
    }
    ops.lack_dtypes(
        COMPLEX,
        &["SegmentMean", "SegmentProd", "SegmentSum", "UnsortedSegmentProd", "UnsortedSegmentSum"],
    );
}

/// Merges the rows that share a checked id. An empty segment is 1 in a product, and otherwise 0.
pub fn reduce(
    cx: &Context,
    merge: Merge,
    rows: &Tensor,
    ids: &[i64],
    len: usize,
) -> Result<Tensor> {
    let shape = [&[len], &rows.shape()[1..]].concat();
    let base = match merge {
        Merge::Multiply => filled(cx, &shape, &cx.cast(Tensor::scalar(1), rows.dtype())?)?,
        Merge::Max | Merge::Min => {
            Merge::Replace.rows(cx, zeros(cx, rows.dtype(), &shape)?, ids, rows)?
        }
        _ => zeros(cx, rows.dtype(), &shape)?,
    };
    merge.rows(cx, base, ids, rows)
}

impl Divisor {
    fn divide(self, cx: &Context, sums: Tensor, ids: &[i64]) -> Result<Tensor> {
        if self == Self::One || sums.is_empty() {
            return Ok(sums);
        }
        let mut column = Shape::from_elem(1, sums.rank());
        column[0] = sums.shape()[0];
        let counts = tally(cx, ids, column[0])?;
        if sums.dtype().is_integer() {
            let divisors = counts.words::<i64>().iter().map(|&count| count.max(1));
            return DIV.apply(cx, &sums, &cx.cast(cx.collect(&column, divisors)?, sums.dtype())?);
        }
        let divisors = counts.words::<i64>().iter().map(|&count| match count.max(1) as f64 {
            count if self == Self::RootOfCount => count.sqrt(),
            count => count,
        });
        DIV.apply(cx, &sums, &cx.cast(cx.collect(&column, divisors)?, sums.dtype())?)
    }
}

fn sorted(
    cx: &Context,
    merge: Merge,
    divisor: Divisor,
    rows: &Tensor,
    ids: &Tensor,
    len: Option<usize>,
) -> Result<Tensor> {
    dims::<1>(ids)?;
    row_shape(rows, ids)?;
    let ids = wide_indices(cx, ids)?;
    let ids = ids.words::<i64>();
    let len = len.unwrap_or(ids.last().map_or(0, |&last| last.max(0) as usize + 1));
    cx.spend(ids.len())?;
    ensure!(ids.is_sorted(), "the segment ids must be sorted");
    check_indices(cx, ids, len)?;
    let mut merged = reduce(cx, merge, &*cx.widen(rows)?, ids, len)?;
    if rows.dtype().is_integer() {
        // TensorFlow's sum, and its count too, wrap around in the narrow type before it divides.
        merged = cx.cast(merged, rows.dtype())?;
    }
    cx.cast(divisor.divide(cx, merged, ids)?, rows.dtype())
}

/// Rows with negative ids are dropped. Extremes start from the dtype's finite limits.
fn unsorted(args: &mut Args, cx: &Context, merge: Merge) -> Result<Tensor> {
    let (rows, ids, len) = (&args[0], wide_indices(cx, &args[1])?, size(&args[2])?);
    let shape = [&[len], row_shape(rows, &ids)?].concat();
    cx.spend(ids.len())?;
    let highest = ids.words::<i64>().iter().max().filter(|&&id| id >= 0);
    check_indices(cx, highest.copied().as_slice(), len)?;
    let limit = match rows.dtype() {
        DType::F16 => half::f16::MAX.into(),
        DType::BF16 => half::bf16::MAX.into(),
        DType::F32 => f32::MAX.into(),
        _ => f64::MAX,
    };
    let start = match merge {
        Merge::Max => -limit,
        Merge::Min => limit,
        Merge::Multiply => 1.0,
        _ => 0.0,
    };
    let base = filled(cx, &shape, &cx.cast(Tensor::scalar(start), rows.dtype())?)?;
    merge.rows(cx, base, ids.words(), rows)
}

fn of_picked_rows(args: &mut Args, cx: &Context, divisor: Divisor) -> Result<Tensor> {
    dims::<1>(&args[1])?;
    let len = args.iter().nth(3).map(size).transpose()?;
    let rows = gather(cx, &args[0], &args[1], 0, 0)?;
    let out = sorted(cx, Merge::Add, divisor, &rows, &args[2], len);
    cx.release(rows);
    out
}

/// The index of each row that was picked, and its share of the gradient in a wide dtype.
fn gradient_rows(args: &Args, cx: &Context, divisor: Divisor) -> Result<(Tensor, Tensor)> {
    let (places, ids) = (wide_indices(cx, &args[1])?, wide_indices(cx, &args[2])?);
    ensure!(
        args[0].rank() > 0 && dims::<1>(&places)? == dims(&ids)?,
        "expected a gradient with rows, and a segment id for each index"
    );
    check_indices(cx, places.words(), size(&args[3])?)?;
    check_indices(cx, ids.words(), args[0].shape()[0])?;
    let shares = divisor.divide(cx, cx.widen_owned(args[0].clone())?, ids.words())?;
    Ok((places, gather(cx, &shares, &ids, 0, 0)?))
}

fn gradient_of_used_rows(args: &mut Args, cx: &Context, divisor: Divisor) -> Result<Outputs> {
    let (places, rows) = gradient_rows(args, cx, divisor)?;
    let (places, len) = (places.words::<i64>(), places.len());
    cx.spend(len * SORT_WORK)?;
    let mut ordered = cx.collect(&[len], places.iter().copied())?;
    sort_by(&cx.progress(), ordered.words_mut(), &i64::cmp)?;
    let values = ordered.words::<i64>();
    let firsts = indices_where(cx, len, &|at| at == 0 || values[at - 1] != values[at])?;
    let used = gather(cx, &ordered, &firsts, 0, 0)?;
    let rank = |place: &i64| used.words::<i64>().partition_point(|other| other < place) as i64;
    let ids = cx.collect(&[len], places.iter().map(rank))?;
    let sums = reduce(cx, Merge::Add, &rows, ids.words(), used.len())?;
    Ok(Outputs::from_iter([cx.cast(sums, args[0].dtype())?, cx.cast(used, args[1].dtype())?]))
}
