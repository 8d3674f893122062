//! Ops that join strings: across inputs, along axes, by segment and into n-grams.

use smallvec::smallvec;

use super::strings::{OutputBudget, Text, generate, ragged_rows, read, row_splits, text_or, total};
use crate::error::{Result, bail, ensure};
use crate::graph::{RaggedRule, RowRule};
use crate::kernels::array::transpose;
use crate::kernels::base::{
    ANY, Args, Context, Outputs, Registry, dims, kernel, kernel_with_outputs, resolve_axis, size,
};
use crate::tensor::{DType, Shape, Tensor};

pub fn register(ops: &mut Registry) {
    ops.add("StringJoin", 1..=ANY, |setup| {
        let separator = text_or(setup, "separator", "")?;
        kernel(move |args, cx| join_inputs(args, cx, &separator))
    })
    .keeps_rows_apart(RowRule::SameShape);
    ops.add("ReduceJoin", 2, |setup| {
        let (separator, keep) =
            (text_or(setup, "separator", "")?, setup.get_or("keep_dims", false)?);
        kernel(move |args, cx| join_axes(args, cx, &separator, keep))
    })
    .keeps_rows_apart(RowRule::Reduce);
    ops.add("UnsortedSegmentJoin", 3, |setup| {
        let separator = text_or(setup, "separator", "")?;
        kernel(move |args, cx| join_segments(args, cx, &separator))
    })
    .keeps_ragged_rows_apart(RaggedRule::Segments)
    .fixed_shape();
    ops.add("StringNGrams", 2, |setup| {
        let grams = NGrams {
            separator: setup.get::<Text>("separator")?.0,
            left: setup.get::<Text>("left_pad")?.0,
            right: setup.get::<Text>("right_pad")?.0,
            widths: setup.get("ngram_widths")?,
            padding: usize::try_from(setup.get::<i64>("pad_width")?).ok(),
            keep_short: setup.get("preserve_short_sequences")?,
        };
        let fit = grams.widths.iter().chain(&grams.padding).all(|&size| size <= i32::MAX as usize);
        ensure!(fit && !grams.widths.contains(&0), "a width is zero or too large");
        kernel_with_outputs(move |args, cx| grams.run(cx, &args[0], &args[1]))
    })
    .outputs(&["ngrams", "ngrams_splits"])
    .keeps_ragged_rows_apart(RaggedRule::MapRows)
    .data_dependent_shape();
}

fn join_inputs(args: &Args, cx: &Context, separator: &[u8]) -> Result<Tensor> {
    let shape = args.iter().map(Tensor::shape).find(|shape| !shape.is_empty()).unwrap_or(&[]);
    let fit = args.iter().all(|input| input.rank() == 0 || input.shape() == shape);
    ensure!(fit, "the inputs must be scalars or have shape {shape:?}");
    let inputs = args.iter().map(|input| read(cx, input, 0)).collect::<Result<Vec<_>>>()?;
    cx.spend(inputs.len().saturating_mul(shape.iter().product()))?;
    let (mut budget, progress) = (OutputBudget::new(cx), cx.progress());
    generate(cx, shape, |at| {
        progress.advance(4 * inputs.len())?;
        budget.join(inputs.iter().map(|input| &input[at.min(input.len() - 1)][..]), separator)
    })
}

fn join_axes(args: &Args, cx: &Context, separator: &[u8], keep: bool) -> Result<Tensor> {
    let (input, from) = (&args[0], args[0].shape());
    read(cx, input, 1)?;
    // The first axis that is listed varies fastest.
    let mut joined = Vec::new();
    for &axis in args[1].integers()?.iter().rev() {
        let axis = resolve_axis(axis, from.len())?;
        ensure!(!joined.contains(&axis), "axis {axis} is listed twice");
        joined.push(axis);
    }
    let kept = (0..from.len()).filter(|axis| !joined.contains(axis));
    let order: Vec<_> = kept.chain(joined.iter().copied()).collect();
    let size =
        |axis: usize| if joined.contains(&axis) { keep.then_some(1) } else { Some(from[axis]) };
    let shape: Shape = (0..from.len()).filter_map(size).collect();
    let width: usize = joined.iter().map(|&axis| from[axis]).product();
    let (ordered, mut budget) = (transpose(cx, input, &order)?, OutputBudget::new(cx));
    let strings = ordered.words::<Vec<u8>>();
    generate(cx, &shape, |at| {
        budget.join(strings[at * width..][..width].iter().map(Vec::as_slice), separator)
    })
}

fn join_segments(args: &Args, cx: &Context, separator: &[u8]) -> Result<Tensor> {
    let (strings, count) = (read(cx, &args[0], 1)?, size(&args[2])?);
    let Some(inner) = args[0].shape().strip_prefix(args[1].shape()).filter(|_| args[1].rank() > 0)
    else {
        bail!(InvalidArgument, "the shape of the segment ids must begin that of the strings")
    };
    let mut out = cx.allocate(DType::String, &[&[count], inner].concat())?;
    let (width, mut budget): (usize, _) = (inner.iter().product(), OutputBudget::new(cx));
    for (row, &id) in args[1].integers()?.iter().enumerate() {
        ensure!((id as u64) < count as u64, "segment {id} is not in [0, {count})");
        let targets = &mut out.words_mut::<Vec<u8>>()[id as usize * width..][..width];
        for (target, text) in targets.iter_mut().zip(&strings[row * width..]) {
            if !target.is_empty() {
                budget.append(target, separator)?;
            }
            budget.append(target, text)?;
        }
    }
    Ok(out)
}

struct NGrams {
    separator: Vec<u8>,
    left: Vec<u8>,
    right: Vec<u8>,
    widths: Vec<usize>,
    /// The words of padding at each end, or `None` for as many as each width can use.
    padding: Option<usize>,
    /// A row too short for any width gives one n-gram of all its words.
    keep_short: bool,
}

impl NGrams {
    /// For each width that a row of `len` words has n-grams of, gives the width, its padding and
    /// the number of n-grams.
    fn kinds(&self, len: usize) -> impl Iterator<Item = (usize, usize, usize)> {
        let regular = self.widths.iter().filter_map(move |&width| {
            let padding = self.padding.unwrap_or(width).min(width - 1);
            Some((width, padding, (len + 2 * padding).checked_sub(width)? + 1))
        });
        let short = self.keep_short && len > 0 && regular.clone().next().is_none();
        let padding = self.padding.unwrap_or(0);
        regular.chain(short.then_some((len + 2 * padding, padding, 1)))
    }

    fn run(&self, cx: &Context, data: &Tensor, splits: &Tensor) -> Result<Outputs> {
        let (words, [len]) = (read(cx, data, 0)?, dims(data)?);
        let rows = ragged_rows(cx, splits, len)?;
        cx.spend(rows.len().saturating_mul(self.widths.len()))?;
        // With no words at all, TensorFlow makes no n-grams of padding alone.
        let count = |len: usize| match words {
            [] => 0,
            _ => self.kinds(len).map(|(_, _, count)| count).sum(),
        };
        let progress = cx.progress();
        let lengths =
            rows.iter().map(|row| progress.advance(self.widths.len()).map(|()| count(row.len())));
        let lengths = lengths.collect::<Result<Vec<usize>>>()?;
        let mut out = cx.allocate(DType::String, &[total(&lengths)])?;
        let (mut grams, mut budget) =
            (out.words_mut::<Vec<u8>>().iter_mut(), OutputBudget::new(cx));
        for row in rows.into_iter().map(|row| &words[row]) {
            progress.advance(self.widths.len())?;
            for (width, padding, count) in self.kinds(row.len()) {
                let word = |at: usize| match at.checked_sub(padding) {
                    Some(at) => &row.get(at).unwrap_or(&self.right)[..],
                    None => &self.left[..],
                };
                for (start, gram) in (0..count).zip(&mut grams) {
                    cx.spend(4 * width)?;
                    *gram = budget.join((start..start + width).map(word), &self.separator)?;
                }
            }
        }
        Ok(smallvec![out, row_splits(cx, &lengths, splits.dtype())?])
    }
}
