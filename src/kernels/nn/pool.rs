//! Pooling over images.

use super::channelwise::{Combine, slide};
use super::window::{Layout, MAX_ATTRIBUTE, Padding, Window};
use crate::error::{Result, ensure};
use crate::kernels::base::{
    Context, Kernel, Number, Registry, Setup, dims, kernel, sizes, with_wide,
};
use crate::kernels::linalg::Epilogue;
use crate::tensor::Tensor;

pub fn register(ops: &mut Registry) {
    ops.add("MaxPool", 1, |setup| with_fixed_window(setup, Combine::Max));
    ops.add("AvgPool", 1, |setup| with_fixed_window(setup, Combine::Mean));
    ops.add("MaxPoolV2", 3, |setup| {
        let layout = Layout::parse(setup)?;
        let padding = Padding::parse(setup, layout)?;
        kernel(move |args, cx| {
            let (ksize, strides) = (sizes(&args[1])?, sizes(&args[2])?);
            Pool::new(Combine::Max, layout, padding, &ksize, &strides)?.apply(cx, &args[0])
        })
    });
}

fn with_fixed_window(setup: &Setup, combine: Combine<'static>) -> Result<Kernel> {
    let layout = Layout::parse(setup)?;
    let [ksize, strides] = ["ksize", "strides"].map(|name| setup.get_or(name, vec![1usize; 4]));
    let pool = Pool::new(combine, layout, Padding::parse(setup, layout)?, &ksize?, &strides?)?;
    kernel(move |args, cx| pool.apply(cx, &args[0]))
}

enum Pool {
    Spatial(Combine<'static>, Window, [usize; 2]),
    /// The largest of every so many channels.
    Channels(Layout, usize),
}

impl Pool {
    fn new(
        combine: Combine<'static>,
        layout: Layout,
        padding: Padding,
        ksize: &[usize],
        strides: &[usize],
    ) -> Result<Self> {
        let is_valid = |sizes: &[usize]| {
            sizes.len() == 4 && sizes.iter().all(|size| (1..MAX_ATTRIBUTE).contains(size))
        };
        ensure!(is_valid(ksize) && is_valid(strides), "ksize and strides need four positive sizes");
        if let (Combine::Max, [1, 1, 1, size @ (2..)], true) =
            (combine, layout.channels_last([0, 1, 2, 3].map(|at| ksize[at])), ksize == strides)
        {
            padding.check_pool([1, 1])?;
            return Ok(Self::Channels(layout, size));
        }
        let (taps, strides) =
            (layout.spatial("ksize", ksize)?, layout.spatial("strides", strides)?);
        padding.check_pool(taps)?;
        Ok(Self::Spatial(combine, Window { layout, padding, strides, dilations: [1; 2] }, taps))
    }

    fn apply(&self, cx: &Context, x: &Tensor) -> Result<Tensor> {
        let wide = &*cx.widen(x)?;
        let pooled = match *self {
            Self::Spatial(combine, window, taps) => window.layout.run(cx, wide, |x| {
                let [batch, height, width, channels] = dims(x)?;
                let axes = window.axes([height, width], taps)?;
                let shape = [batch, axes[0].output, axes[1].output, channels];
                let fill = |out: &mut Tensor, none| slide(cx, x, axes, combine, out, none);
                Epilogue::default().produce(cx, x.dtype(), &shape, fill)
            }),
            Self::Channels(layout, size) => layout.run(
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
