//! `RougeL`: how alike two sequences of tokens are, by their longest common subsequence.

use crate::error::{Result, ensure};
use crate::kernels::base::{
    Args, Context, Outputs, Registry, dims, kernel_with_outputs, same_dtype,
};
use crate::kernels::text::strings::ragged_rows;
use crate::tensor::DType;

/// tensorflow-text adds this to what it divides by.
const TINY: f64 = 1e-12;

pub fn register(ops: &mut Registry) {
    ops.add("RougeL", 5, |_| kernel_with_outputs(rouge)).outputs(&[
        "f_measure",
        "p_measure",
        "r_measure",
    ]);
}

fn rouge(args: &mut Args, cx: &Context) -> Result<Outputs> {
    let (guesses, truths, []) = (&args[0], &args[2], dims(&args[4])?);
    same_dtype(guesses, truths)?;
    let alpha = args[4].as_slice::<f32>()?[0];
    ensure!((..=1.0).contains(&alpha), "alpha must be at most 1, not {alpha}");
    let guess_rows = ragged_rows(cx, &args[1], dims::<1>(guesses)?[0])?;
    let truth_rows = ragged_rows(cx, &args[3], dims::<1>(truths)?[0])?;
    ensure!(guess_rows.len() == truth_rows.len(), "the hypotheses and references differ in number");
    let _room = cx.reserve((guesses.len() + truths.len()) * size_of::<(&[u8], usize)>())?;
    let [guesses, truths] = [guesses, truths].map(|tokens| -> Result<Vec<&[u8]>> {
        Ok(match tokens.dtype() {
            DType::String => tokens.words::<Vec<u8>>().iter().map(Vec::as_slice).collect(),
            dtype => tokens.raw()?.chunks(dtype.footprint()).collect(),
        })
    });
    let (guesses, truths, mut measures) = (guesses?, truths?, Vec::new());
    for (guess, truth) in guess_rows.into_iter().zip(truth_rows) {
        let common = common_length(cx, &guesses[guess.clone()], &truths[truth.clone()])? as f64;
        let [precision, recall] = [guess, truth].map(|row| common / (row.len() as f64 + TINY));
        // A negative alpha asks for the weights of tensor2tensor.
        let beta = precision / (recall + TINY);
        let alpha = if alpha < 0.0 { 1.0 / (1.0 + beta * beta) } else { alpha.into() };
        let mean = alpha * recall + (1.0 - alpha) * precision;
        measures.push([
            if mean > 0.0 { precision * recall / mean } else { 0.0 },
            precision,
            recall,
        ]);
    }
    let column = |column| {
        cx.collect(&[measures.len()], measures.iter().map(|it: &[f64; 3]| it[column] as f32))
    };
    (0..3).map(column).collect()
}

fn common_length(cx: &Context, left: &[&[u8]], right: &[&[u8]]) -> Result<usize> {
    // The answer for what has been read of `left`, and each start of `right`.
    let mut lengths = vec![0; right.len() + 1];
    for token in left {
        cx.spend(right.len() * (4 + token.len() / 8))?;
        let mut diagonal = 0;
        for (at, other) in right.iter().enumerate() {
            let longest =
                if token == other { diagonal + 1 } else { lengths[at].max(lengths[at + 1]) };
            diagonal = std::mem::replace(&mut lengths[at + 1], longest);
        }
    }
    Ok(lengths[right.len()])
}
