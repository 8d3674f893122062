//! Pooling over images.

use super::channelwise::{Combine, slide};
use super::window::{DataFormat, MAX_ATTRIBUTE, Padding, Window};
use crate::error::{Result, ensure};
use crate::graph::RowRule;
use crate::kernels::base::{
    Context, Kernel, Number, Registry, Setup, dims, kernel, sizes, with_wide,
};
use crate::kernels::linalg::Epilogue;
use crate::tensor::Tensor;

pub fn register(ops: &mut Registry) {
    ops.add("MaxPool", 1, |setup| with_fixed_window(setup, Combine::Max))
        .keeps_rows_apart(RowRule::BATCH);
    ops.add("AvgPool", 1, |setup| with_fixed_window(setup, Combine::Mean))
        .keeps_rows_apart(RowRule::BATCH);
    ops.add("MaxPoolV2", 3, |setup| {
        let data_format = DataFormat::parse(setup)?;
        let padding = Padding::parse(setup, data_format)?;
        kernel(move |args, cx| {
            let (ksize, strides) = (sizes(&args[1])?, sizes(&args[2])?);
            Pool::new(Combine::Max, data_format, padding, &ksize, &strides)?.apply(cx, &args[0])
        })
    })
    .keeps_rows_apart(RowRule::BATCH);
}

fn with_fixed_window(setup: &Setup, combine: Combine<'static>) -> Result<Kernel> {
    let data_format = DataFormat::parse(setup)?;
    let [ksize, strides] = ["ksize", "strides"].map(|name| setup.get_or(name, vec![1usize; 4]));
    let pool =
        Pool::new(combine, data_format, Padding::parse(setup, data_format)?, &ksize?, &strides?)?;
    kernel(move |args, cx| pool.apply(cx, &args[0]))
}

enum Pool {
    Spatial(Combine<'static>, Window, [usize; 2]),
    /// The largest of every so many channels.
    Channels(DataFormat, usize),
}

impl Pool {
    fn new(
        combine: Combine<'static>,
        data_format: DataFormat,
        padding: Padding,
        ksize: &[usize],
        strides: &[usize],
    ) -> Result<Self> {
        let is_valid = |sizes: &[usize]| {
            sizes.len() == 4 && sizes.iter().all(|size| (1..MAX_ATTRIBUTE).contains(size))
        };
        ensure!(is_valid(ksize) && is_valid(strides), "ksize and strides need four positive sizes");
        if let (Combine::Max, [1, 1, 1, size @ (2..)], true) =
            (combine, data_format.channels_last([0, 1, 2, 3].map(|at| ksize[at])), ksize == strides)
        {
            padding.check_pool([1, 1])?;
            return Ok(Self::Channels(data_format, size));
        }
        let (taps, strides) =
            (data_format.spatial("ksize", ksize)?, data_format.spatial("strides", strides)?);
        padding.check_pool(taps)?;
        Ok(Self::Spatial(
            combine,
            Window { data_format, padding, strides, dilations: [1; 2] },
            taps,
        ))
    }

    fn apply(&self, cx: &Context, x: &Tensor) -> Result<Tensor> {
        let wide = &*cx.widen(x)?;
        let pooled = match *self {
            Self::Spatial(combine, window, taps) => window.data_format.run(cx, wide, |x| {
                let [batch, height, width, channels] = dims(x)?;
                let axes = window.axes([height, width], taps)?;
                let shape = [batch, axes[0].output, axes[1].output, channels];
                let fill = |out: &mut Tensor, none| slide(cx, x, axes, combine, out, none);
                Epilogue::default().produce(cx, x.dtype(), &shape, fill)
            }),
            Self::Channels(data_format, size) => data_format.run(
                cx,
                wide,
                |x| with_wide!(x.dtype(), T => across_channels::<T>(cx, x, size)),
            ),
        };
        cx.cast(pooled?, x.dtype())
    }
}

fn across_channels<T: Number>(cx: &Context, x: &Tensor, size: usize) -> Result<Tensor> {
    let [batch, height, width, channels] = dims(x)?;
    ensure!(channels.is_multiple_of(size), "{channels} channels do not divide into sets of {size}");
    cx.spend(x.len())?;
    let largest = |set: &[T]| set.iter().fold(set[0], |max, &it| if it > max { it } else { max });
    cx.collect(&[batch, height, width, channels / size], x.words().chunks(size).map(largest))
}
