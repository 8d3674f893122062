//! The round-robin trimmer, which lets segments take turns to fill a sequence of limited length.

use std::ops::Range;

use crate::error::{Result, ensure};
use crate::graph::TextRule;
use crate::kernels::base::{
    ANY, Args, Context, Kernel, Outputs, Registry, Setup, dims, kernel_with_outputs,
};
use crate::kernels::text::strings::{ragged_rows, row_splits, total};
use crate::tensor::{Tensor, with_word};

pub fn register(ops: &mut Registry) {
    ops.add("TFText>RoundRobinTrim", 3..=ANY, |setup| build(setup, trim))
        .output_lists(&[("values", "N"), ("row_splits", "N")])
        .keeps_text_rows_apart(TextRule::Trim)
        .data_dependent_shape();
    ops.add("TFText>RoundRobinGenerateMasks", 3..=ANY, |setup| build(setup, masks))
        .outputs_counted_by("N")
        .keeps_text_rows_apart(TextRule::Trim);
}

struct Segment<'a> {
    values: &'a Tensor,
    splits: &'a Tensor,
    rows: Vec<Range<usize>>,
    /// How many values each row keeps.
    kept: Vec<usize>,
}

fn build(setup: &Setup, finish: fn(&Context, &[Segment]) -> Result<Outputs>) -> Result<Kernel> {
    let (count, inputs) = (setup.get::<usize>("N")?, setup.node.inputs.len());
    ensure!(inputs % 2 == 1 && inputs / 2 == count, "N does not count the segments");
    kernel_with_outputs(move |args, cx| finish(cx, &segments(args, cx, count)?))
}

fn segments<'a>(args: &'a Args, cx: &Context, count: usize) -> Result<Vec<Segment<'a>>> {
    let room = usize::try_from(args[0].integer()?).unwrap_or(0);
    let segment = |index: usize| {
        let (values, splits) = (&args[1 + index], &args[1 + count + index]);
        let rows = ragged_rows(cx, splits, dims::<1>(values)?[0])?;
        Ok(Segment { values, splits, kept: rows.iter().map(Range::len).collect(), rows })
    };
    let mut segments = (0..count).map(segment).collect::<Result<Vec<_>>>()?;
    let rows = segments[0].rows.len();
    ensure!(segments.iter().all(|it| it.rows.len() == rows), "the segments' rows differ in number");
    cx.spend(32 * rows * count)?;
    let mut lengths = Vec::new();
    for row in 0..rows {
        lengths.clear();
        lengths.extend(segments.iter().map(|segment| segment.kept[row]));
        let (rounds, mut spare) = full_rounds(&mut lengths, room);
        for kept in segments.iter_mut().map(|it| &mut it.kept[row]).filter(|kept| **kept > rounds) {
            *kept = rounds + usize::from(spare > 0);
            spare = spare.saturating_sub(1);
        }
    }
    Ok(segments)
}

/// How many rounds every segment that still has values takes part in, and the room that is left.
fn full_rounds(lengths: &mut [usize], mut room: usize) -> (usize, usize) {
    lengths.sort_unstable();
    for (waiting, &length) in (1..=lengths.len()).rev().zip(&*lengths) {
        if length > room / waiting {
            return (room / waiting, room % waiting);
        }
        room -= length;
    }
    (usize::MAX, room)
}

fn trim(cx: &Context, segments: &[Segment]) -> Result<Outputs> {
    let values = segments.iter().map(|Segment { values, rows, kept, .. }| {
        cx.spend(values.footprint() / 4)?;
        let mut out = cx.allocate(values.dtype(), &[total(kept)])?;
        with_word!(values.dtype(), T => {
            let (from, mut to) = (values.words::<T>(), out.words_mut::<T>());
            for (row, &len) in rows.iter().zip(kept) {
                let part;
                (part, to) = to.split_at_mut(len);
                part.clone_from_slice(&from[row.start..][..len]);
            }
        });
        Ok(out)
    });
    values.chain(segments.iter().map(|it| row_splits(cx, &it.kept, it.splits.dtype()))).collect()
}

fn masks(cx: &Context, segments: &[Segment]) -> Result<Outputs> {
    let mask = |segment: &Segment| {
        let row = |(row, &kept): (&Range<usize>, &usize)| (0..row.len()).map(move |at| at < kept);
        cx.collect(segment.values.shape(), segment.rows.iter().zip(&segment.kept).flat_map(row))
    };
    segments.iter().map(mask).collect()
}
