//! The sums over windows of images that a convolution computes in one pass.
//!
//! A maximum is taken tap by tap instead, since `MaxPool` drops NaN and never gives minus infinity.

use super::Translator;
use super::array::{Array, known};
use super::windows::Window;
use crate::error::Result;

/// A sum over more elements is cheaper one axis at a time.
const MAX_SUMMED: i64 = 64;

impl Translator<'_> {
    /// Reduces a window along one or two axes with the op of that name, if a kernel can.
    pub fn pool(
        &mut self,
        name: &str,
        x: &Array,
        init: &Array,
        window: &Window,
        axes: &[usize],
    ) -> Result<Option<Array>> {
        let (&[batch, channels], 1..=2) = (&x.other_axes(axes)[..], axes.len()) else {
            return Ok(None);
        };
        let (order, window) = ([&[batch], axes, &[channels]].concat(), window.along(axes));
        let (Some(taps), Some(init)) = (known(&window.sizes), self.number_of(init.value)) else {
            return Ok(None);
        };
        let images = x.transposed(&order);
        let pooled = match (name, x.dims[channels].known()) {
            _ if !x.dtype.is_float() || x.is_empty() => None,
            ("add", Some(channels))
                if init == 0.0
                    && taps.iter().fold(1, |all: i64, it| all.saturating_mul(*it))
                        <= MAX_SUMMED =>
            {
                // An average times the count would not give small integers exactly.
                let dims = [&window.sizes[..], &[1.into(), channels.into()]].concat();
                let ones = self.int(x.dtype, 1).broadcast(&dims);
                Some(self.convolve(&images, &ones, &window, channels)?)
            }
            _ => None,
        };
        let places = Vec::from_iter(
            (0..x.rank()).filter_map(|axis| order.iter().position(|&it| it == axis)),
        );
        Ok(pooled.map(|pooled| pooled.transposed(&places)))
    }
}
