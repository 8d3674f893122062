//! `Conv3D`, as a matrix multiplication that reads each window in place.

use std::iter::repeat_n;

use super::volume::Volume;
use crate::error::{Result, ensure};
use crate::graph::RowRule;
use crate::kernels::array::{concat, split};
use crate::kernels::base::{Context, Registry, dims, kernel, same_dtype};
use crate::kernels::linalg::{Batch, ElementRun, Epilogue, Matrices, Packed, Rows, multiply};
use crate::tensor::Tensor;

pub fn register(ops: &mut Registry) {
    ops.add("Conv3D", 2, |setup| {
        let volume = Volume::parse(setup, 5)?;
        kernel(move |args, cx| {
            same_dtype(&args[0], &args[1])?;
            let y = by_groups(cx, &volume, &volume.enter(cx, &args[0])?, &args[1])?;
            volume.leave(cx, y, args[0].dtype())
        })
    })
    .keeps_rows_apart(RowRule::Convolution)
    .heavy();
}

/// Returns the number of groups into which a filter for `inputs` channels divides an input with
/// `channels`.
pub fn groups(inputs: usize, channels: usize) -> Result<usize> {
    let fits = inputs > 0 && channels > 0 && channels.is_multiple_of(inputs);
    ensure!(fits, "a filter for {inputs} channels does not fit {channels}");
    Ok(channels / inputs)
}

fn by_groups(cx: &Context, volume: &Volume, x: &Tensor, filter: &Tensor) -> Result<Tensor> {
    let (_, inputs, outputs) = volume.filter(filter.shape())?;
    let count = groups(inputs, x.shape()[4])?;
    if count == 1 || x.is_empty() || filter.is_empty() {
        return convolve(cx, volume, x, filter);
    }
    ensure!(outputs.is_multiple_of(count), "{outputs} filters do not make {count} groups");
    let shares = |whole: &Tensor| split(cx, whole, 4, repeat_n(whole.shape()[4] / count, count));
    let pairs = shares(x)?.into_iter().zip(shares(filter)?);
    let parts = pairs.map(|(x, filter)| convolve(cx, volume, &x, &filter));
    concat(cx, &Vec::from_iter(&parts.collect::<Result<Vec<_>>>()?), 4)
}

fn convolve(cx: &Context, volume: &Volume, x: &Tensor, filter: &Tensor) -> Result<Tensor> {
    let (taps, inputs, outputs) = volume.filter(filter.shape())?;
    let windows = volume.windows(dims(x)?, taps)?;
    Epilogue::default().produce(cx, x.dtype(), &windows.output(outputs), |out, none| {
        let (padded, mut runs) = (windows.pad(cx, x)?, Vec::<ElementRun>::new());
        let matrix = Matrices::stacked(1, filter.len() / outputs, outputs, false);
        let run = if volume.dilations[2] == 1 { taps[2] * inputs } else { inputs };
        let filter = Packed::new(cx, &*cx.widen(filter)?, matrix, run)?;
        for offset in windows.taps().map(|tap| padded.offset(tap)) {
            match runs.last_mut() {
                Some(last) if last.offset + last.len == offset => last.len += inputs,
                _ => runs.push(ElementRun { offset, len: inputs }),
            }
        }
        let grid = std::array::from_fn(|axis| {
            (windows.axes[axis].output, padded.per_output[axis] as usize)
        });
        let images: Vec<_> =
            (0..windows.batch).map(|image| (image * padded.per_image as usize, 0)).collect();
        let rows = Rows { data: &padded.data, grid, runs: &runs };
        multiply(cx, &rows, &filter, Batch::Stacked(&images), out, none)?;
        cx.release(padded.data);
        Ok(())
    })
}
