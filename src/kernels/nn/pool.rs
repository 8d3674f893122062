//! `MaxPool` and `AvgPool`.

use super::channelwise::{Combine, slide};
use super::window::Window;
use crate::error::Result;
use crate::kernels::base::{Kernel, Registry, Setup, dims, kernel};
use crate::kernels::linalg::Epilogue;

pub fn register(ops: &mut Registry) {
    ops.add("MaxPool", 1, |setup| pool(setup, Combine::Max));
    ops.add("AvgPool", 1, |setup| pool(setup, Combine::Mean));
}

fn pool(setup: &Setup, combine: Combine<'static>) -> Result<Kernel> {
    let window = Window::parse(setup)?;
    let taps = window.layout.spatial(setup, "ksize")?;
    window.padding.check_pool(taps)?;
    kernel(move |args, cx| {
        let pooled = window.layout.run(cx, &*cx.widen(&args[0])?, |x| {
            let [batch, height, width, channels] = dims(x)?;
            let axes = window.axes([height, width], taps)?;
            let shape = [batch, axes[0].output, axes[1].output, channels];
            Epilogue::default()
                .produce(cx, x.dtype(), &shape, |out, none| slide(cx, x, axes, combine, out, none))
        });
        cx.cast(pooled?, args[0].dtype())
    })
}
