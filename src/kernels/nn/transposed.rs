//! Transposed convolution: a matrix multiplication gives each input pixel's contribution to a whole
//! window, and each output row then adds up the contributions that reach it.

use super::window::{Axis, Window};
use crate::error::{Result, bail, ensure};
use crate::kernels::base::{Context, Number, dims, sizes, with_wide};
use crate::kernels::linalg::{Batch, ElementRun, Epilogue, Packed, Rows, multiply};
use crate::tensor::{DType, Tensor, element_count};

/// `x` is NHWC, and `filter_shape` is `[height, width, result channels, channels of x]`.
pub fn apply(
    cx: &Context,
    window: &Window,
    result_sizes: &Tensor,
    x: &Tensor,
    filter_shape: [usize; 4],
    filter: &Packed,
    epilogue: Epilogue,
) -> Result<Tensor> {
    let ([batch, rows, columns, depth], [taps_down, taps_across, channels, _]) =
        (dims(x)?, filter_shape);
    let shape = match sizes(result_sizes)?[..] {
        [height, width] => [batch, height, width, channels],
        [a, b, c, d] => window.data_format.channels_last([a, b, c, d]),
        _ => bail!(InvalidArgument, "input_sizes must have two or four elements"),
    };
    element_count(&shape)?;
    ensure!(
        shape[3] == channels,
        Unimplemented,
        "grouped transposed convolutions are not supported"
    );
    let axes = window.axes([shape[1], shape[2]], [taps_down, taps_across])?;
    let consistent = [shape[0], axes[0].output, axes[1].output] == [batch, rows, columns];
    ensure!(consistent, "convolving shape {shape:?} does not give shape {:?}", x.shape());

    epilogue.produce(cx, x.dtype(), &shape, |out, epilogue| {
        let pixels = batch * rows * columns;
        let mut windows = cx.allocate(x.dtype(), &[pixels, taps_down, taps_across, channels])?;
        if pixels > 0 {
            let run = [ElementRun { offset: 0, len: depth }];
            let (left, single) = (Rows::matrix(x, pixels, &run), Batch::SINGLE);
            multiply(cx, &left, filter, single, &mut windows, Epilogue::default())?;
        }
        let simd = cx.simd;
        if x.dtype() == DType::F32 {
            let finish = |start, row: &mut [f32]| epilogue.apply(simd, start, row);
            add_up(cx, windows.words(), axes, channels, out.words_mut(), &finish)?;
        } else {
            with_wide!(x.dtype(), T => {
                add_up::<T>(cx, windows.words(), axes, channels, out.words_mut(), &|_, _| {})?;
            });
        }
        cx.release(windows);
        Ok(())
    })
}

fn add_up<T: Number>(
    cx: &Context,
    windows: &[T],
    [down, across]: [Axis; 2],
    channels: usize,
    out: &mut [T],
    finish: &(dyn Fn(usize, &mut [T]) + Sync),
) -> Result<()> {
    let (simd, len) = (cx.simd, across.input * channels);
    cx.fill(out, len, 1 + windows.len() / out.len(), &|start, out| {
        for (out, line) in out.chunks_mut(len).zip(start / len..) {
            let (image, y) = (line / down.input, line % down.input);
            out.fill(T::ZERO);
            for tap_down in 0..down.taps {
                let reaches =
                    |at: &usize| at.is_multiple_of(down.stride) && at / down.stride < down.output;
                let Some(at) =
                    (y + down.before).checked_sub(tap_down * down.dilation).filter(reaches)
                else {
                    continue;
                };
                let first = (image * down.output + at / down.stride) * across.output;
                simd.vectorize::<T>(
                    #[inline(always)]
                    || {
                        for column in 0..across.output {
                            for tap in across.taps_inside(column) {
                                let from = &windows[(((first + column) * down.taps + tap_down)
                                    * across.taps
                                    + tap)
                                    * channels..];
                                for (sum, &value) in out[across.position(column, tap) * channels..]
                                    [..channels]
                                    .iter_mut()
                                    .zip(from)
                                {
                                    *sum = sum.plus(value);
                                }
                            }
                        }
                    },
                );
            }
            finish(line * len, out);
        }
    })
}
