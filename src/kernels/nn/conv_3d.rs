//! `Conv3D`, as a matrix product that reads each window in place.

use super::volume::Volume;
use crate::error::{Result, ensure};
use crate::kernels::base::{Args, Context, Registry, dims, kernel, same_dtype};
use crate::kernels::linalg::{Batch, Epilogue, Matrices, Packed, Rows, Run, multiply};
use crate::tensor::Tensor;

pub fn register(ops: &mut Registry) {
    ops.add("Conv3D", 2, |setup| {
        let volume = Volume::parse(setup, 5)?;
        kernel(move |args, cx| volume.leave(cx, convolve(cx, &volume, args)?, args[0].dtype()))
    });
}

/// Checks that a filter reads all of the input's channels.
pub fn check_depth(inputs: usize, channels: usize) -> Result<()> {
    let fits = inputs > 0 && channels > 0 && channels.is_multiple_of(inputs);
    ensure!(fits, "a filter for {inputs} channels does not fit {channels}");
    ensure!(inputs == channels, Unimplemented, "groups are not supported by this op");
    Ok(())
}

fn convolve(cx: &Context, volume: &Volume, args: &Args) -> Result<Tensor> {
    same_dtype(&args[0], &args[1])?;
    let (x, (taps, inputs, outputs)) =
        (volume.enter(cx, &args[0])?, volume.filter(args[1].shape())?);
    let cover = volume.cover(dims(&x)?, taps)?;
    check_depth(inputs, cover.channels)?;
    Epilogue::default().produce(cx, x.dtype(), &cover.output(outputs), |out, none| {
        let (padded, mut runs) = (cover.pad(cx, &x)?, Vec::<Run>::new());
        let matrix = Matrices::stacked(1, args[1].len() / outputs, outputs, false);
        let run = if volume.dilations[2] == 1 { taps[2] * inputs } else { inputs };
        let filter = Packed::new(cx, &*cx.widen(&args[1])?, matrix, run)?;
        for offset in cover.taps().map(|tap| padded.offset(tap)) {
            match runs.last_mut() {
                Some(last) if last.offset + last.len == offset => last.len += inputs,
                _ => runs.push(Run { offset, len: inputs }),
            }
        }
        let grid =
            std::array::from_fn(|axis| (cover.axes[axis].output, padded.per_output[axis] as usize));
        let images: Vec<_> =
            (0..cover.batch).map(|image| (image * padded.per_image as usize, 0)).collect();
        let rows = Rows { data: &padded.data, grid, runs: &runs };
        multiply(cx, &rows, &filter, Batch::Stacked(&images), out, none)?;
        cx.release(padded.data);
        Ok(())
    })
}
