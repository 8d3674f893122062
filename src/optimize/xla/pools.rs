//! The windows over images that a pooling or convolution kernel reduces in one pass.

use super::Translator;
use super::array::{Array, known};
use super::convolution::explicit_padding;
use super::emit::list_attr;
use super::windows::Window;
use crate::error::Result;
use crate::optimize::writer::Value;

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
            // The kernel starts from the lowest finite number, and so never gives minus infinity.
            ("maximum", _) if init == f64::NEG_INFINITY && self.is_rectified(x.value) => {
                self.max_pool(&images, &window)
            }
            _ => None,
        };
        let places = Vec::from_iter(
            (0..x.rank()).filter_map(|axis| order.iter().position(|&it| it == axis)),
        );
        Ok(pooled.map(|pooled| pooled.transposed(&places)))
    }

    fn is_rectified(&self, value: Value) -> bool {
        let value = self.inputs_of(value, "Pad").map_or(value, |[source, _]| source);
        ["Relu", "Relu6"].iter().any(|op| self.inputs_of::<1>(value, op).is_some())
    }

    fn max_pool(&mut self, images: &Array, window: &Window) -> Option<Array> {
        if window.sizes.len() == 1 {
            let pooled =
                self.max_pool(&images.with_axis(1, 1.into()), &window.with_unit_axis(0))?;
            return Some(pooled.without_axes(&[1]));
        }
        let (taps, margins) = (known(&window.sizes)?, window.margins()?);
        let is_dense = window.dilations == [1, 1] && window.base_dilations == [1, 1];
        (is_dense && margins.iter().enumerate().all(|(at, &amount)| amount < taps[at / 2]))
            .then_some(())?;
        let mut dims = images.dims.clone();
        for axis in 0..2 {
            dims[1 + axis] = self.window_count(window, axis, &images.dims[1 + axis]);
        }
        let around = |numbers: &[i64]| list_attr([&[1], numbers, &[1]].concat());
        let mut attrs = vec![("ksize", around(&taps)), ("strides", around(&window.strides))];
        attrs.extend(explicit_padding(&margins));
        let inputs = [self.tensor(images)];
        Some(Array::plain(self.emit("MaxPool", images.dtype, &inputs, &attrs), images.dtype, dims))
    }
}
