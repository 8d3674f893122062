//! `NgramsStringJoin`: joins each window of neighbouring strings along the last axis.

use smallvec::smallvec;

use crate::error::{Result, bail, ensure};
use crate::graph::TextRule;
use crate::kernels::base::{ANY, Kernel, Outputs, Registry, Setup, dims, kernel_with_outputs};
use crate::kernels::text::strings::{
    OutputBudget, Text, generate, ragged_rows, read, row_splits, total,
};
use crate::tensor::DType;

pub fn register(ops: &mut Registry) {
    ops.add("TFText>NgramsStringJoin", 1..=ANY, build)
        .output_lists(&[("output_values", ""), ("output_row_splits", "RAGGED_RANK")])
        .keeps_text_rows_apart(TextRule::Ngrams)
        .data_dependent_shape();
}

fn build(setup: &Setup) -> Result<Kernel> {
    let (axis, width, Text(separator)): (i64, usize, _) =
        (setup.get("axis")?, setup.get("width")?, setup.get("string_separator")?);
    ensure!(axis == -1, Unimplemented, "axis={axis} is not supported, as in tensorflow-text");
    ensure!(width > 0, "the width must be positive");
    let depth: usize = setup.get("RAGGED_RANK")?;
    ensure!(depth == setup.node.inputs.len() - 1, "RAGGED_RANK does not count the row splits");
    let count_of = move |len: usize| len.saturating_sub(width - 1);
    kernel_with_outputs(move |args, cx| {
        let (strings, mut budget) = (read(cx, &args[0], 1)?, OutputBudget::new(cx));
        let mut join = |first: usize| {
            cx.spend(width)?;
            budget.join(strings[first..][..width].iter().map(Vec::as_slice), &separator)
        };
        if depth == 0 {
            let Some((&len, outer)) = args[0].shape().split_last() else {
                bail!(InvalidArgument, "a scalar has no n-grams")
            };
            let (count, shape) = (count_of(len), [outer, &[count_of(len)]].concat());
            return Ok(smallvec![generate(cx, &shape, |at| join(at / count * len + at % count))?]);
        }
        let rows = ragged_rows(cx, &args[depth], dims::<1>(&args[0])?[0])?;
        let counts = Vec::from_iter(rows.iter().map(|row| count_of(row.len())));
        let mut firsts = rows.iter().flat_map(|row| row.clone().take(count_of(row.len())));
        let grams = generate(cx, &[total(&counts)], |_| join(firsts.next().unwrap_or(0)))?;
        let mut outputs: Outputs = smallvec![grams];
        outputs.extend(args.iter().take(depth).skip(1).cloned());
        outputs.push(row_splits(cx, &counts, DType::I64)?);
        Ok(outputs)
    })
}
