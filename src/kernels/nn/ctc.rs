//! `CTCGreedyDecoder`: the likeliest class at each step, without the blanks.

use super::floats::doubles;
use crate::error::{Result, ensure};
use crate::kernels::base::{
    Args, Kernel, Registry, Setup, dims, kernel_with_outputs, resolve_axis,
};
use crate::tensor::DType;

pub fn register(ops: &mut Registry) {
    ops.add("CTCGreedyDecoder", 2, decoder)
        .outputs(&["decoded_indices", "decoded_values", "decoded_shape", "log_probability"])
        .data_dependent_shape();
}

/// The steps, batch and classes of the logits, and the length of each sequence.
pub fn sequences(args: &Args) -> Result<([usize; 3], Vec<usize>)> {
    let (shape @ [steps, batch, _], lengths) = (dims(&args[0])?, args[1].integers()?);
    ensure!(steps > 0, "there must be at least one step");
    ensure!(args[1].shape() == [batch], "expected {batch} lengths, got {}", args[1].summary());
    ensure!(lengths.iter().all(|&len| len <= steps as i64), "a length is above {steps} steps");
    Ok((shape, lengths.iter().map(|&len| len.max(0) as usize).collect()))
}

fn decoder(setup: &Setup) -> Result<Kernel> {
    let (merge, blank) = (setup.get_or("merge_repeated", false)?, setup.get_or("blank_index", -1)?);
    kernel_with_outputs(move |args, cx| {
        let ([steps, batch, classes], lengths) = sequences(args)?;
        let blank = resolve_axis(blank, classes).map_err(|error| error.within("blank_index"))?;
        let (logits, mut costs) = (doubles(cx, &args[0])?, cx.allocate(DType::F64, &[batch, 1])?);
        cx.spend(logits.len())?;
        let _scratch = cx.reserve(steps * batch * size_of::<[i64; 3]>())?;
        let (mut places, mut labels, mut longest) = (Vec::new(), Vec::new(), 0);
        for (row, (cost, &len)) in costs.words_mut::<f64>().iter_mut().zip(&lengths).enumerate() {
            let (mut previous, mut count) = (blank, 0);
            *cost = 0.0;
            for step in 0..len {
                let scores = &logits.words::<f64>()[(step * batch + row) * classes..][..classes];
                let best = (1..classes)
                    .fold(0, |best, at| if scores[at] > scores[best] { at } else { best });
                *cost -= scores[best];
                if best != blank && !(merge && best == previous) {
                    places.extend([row as i64, count]);
                    labels.push(best as i64);
                    count += 1;
                }
                previous = best;
            }
            longest = longest.max(count);
        }
        let outputs = [
            cx.collect(&[labels.len(), 2], places)?,
            cx.collect(&[labels.len()], labels)?,
            cx.collect(&[2], [batch as i64, longest])?,
            cx.cast(costs, args[0].dtype())?,
        ];
        Ok(outputs.into_iter().collect())
    })
}
