//! Convolutions in any layout, as TensorFlow's with the channels last.

use super::Translator;
use super::array::{Array, known, row_major};
use super::emit::{list_attr, text_attr};
use super::instruction::{Instruction, ensure_distinct, ensure_rank};
use super::size::Size;
use super::windows::Window;
use crate::error::{Result, ensure, error};
use crate::graph::Attr;
use crate::tensor::DType;

impl Translator<'_> {
    pub fn convolution_op(&mut self, it: &Instruction) -> Result<Array> {
        let ([x, filter], padding) = it.split_operands()?;
        let (rank, attrs) = (x.rank(), &it.op.attrs);
        // Each order has the first named axis, the spatial axes, and then the second named one.
        let order = |first: &str, spatial: &str, last: &str| {
            let axes =
                [vec![it.axis(first, rank)?], it.axes(spatial, rank)?, vec![it.axis(last, rank)?]]
                    .concat();
            ensure_distinct(&axes, rank)
                .and(ensure_rank(filter, axes.len()))
                .and(ensure_rank(x, axes.len()))
                .map(|()| axes)
        };
        let images =
            order("input_batch_dimension", "input_spatial_dimensions", "input_feature_dimension")?;
        let mut taps = order(
            "kernel_input_feature_dimension",
            "kernel_spatial_dimensions",
            "kernel_output_feature_dimension",
        )?;
        let places = order(
            "output_batch_dimension",
            "output_spatial_dimensions",
            "output_feature_dimension",
        )?;
        taps[..rank - 1].rotate_left(1);

        let (dtype, spatial) = (it.result()?.0, rank - 2);
        let working = match dtype {
            DType::Bool | DType::I8 | DType::I16 | DType::U8 | DType::U16 | DType::U32 => {
                DType::I32
            }
            _ => dtype,
        };
        let (mut x, filter) = (
            self.convert(&x.transposed(&images), working),
            self.convert(&filter.transposed(&taps), working),
        );
        let reversed = it.numbers("window_reversal", spatial, 0)?;
        let filter = self
            .reverse(&filter, &Vec::from_iter((0..spatial).filter(|&axis| reversed[axis] != 0)));
        let (low, high) = self.padding(it, padding.first(), spatial)?;
        let window = Window {
            sizes: filter.dims[..spatial].into(),
            strides: it.steps("window_strides", spatial)?,
            dilations: it.steps("rhs_dilation", spatial)?,
            base_dilations: it.steps("lhs_dilation", spatial)?,
            low,
            high,
        };
        let mut groups = attrs.int("feature_group_count")?;
        if let count @ 2.. = attrs.int("batch_group_count")? {
            (x, groups) = (self.batch_groups_as_features(&x, count), count);
        }
        let result = match working.is_complex() {
            true => self.bilinear(&x, &filter, &mut |this, x, filter| {
                this.convolve(x, filter, &window, groups)
            })?,
            false => self.convolve(&x, &filter, &window, groups)?,
        };
        let order =
            Vec::from_iter((0..rank).filter_map(|axis| places.iter().position(|&it| it == axis)));
        Ok(self.convert(&result.transposed(&order), dtype))
    }

    /// The gradient of a grouped filter has a part of the batch for each group.
    fn batch_groups_as_features(&mut self, x: &Array, groups: i64) -> Array {
        let (rank, rows) = (x.rank(), self.quotient(&x.dims[0], groups));
        let split = self.reshape(x, &[&[groups.into(), rows.clone()], &x.dims[1..]].concat());
        let order = Vec::from_iter((1..rank).chain([0, rank]));
        let dims = [&[rows], &x.dims[1..rank - 1], &[&x.dims[rank - 1] * groups]].concat();
        self.reshape(&split.transposed(&order), &dims)
    }

    /// Takes images with their channels last, and a filter with its inputs and then its outputs last.
    pub fn convolve(
        &mut self,
        x: &Array,
        filter: &Array,
        window: &Window,
        groups: i64,
    ) -> Result<Array> {
        let spatial = window.sizes.len();
        if spatial < 2 {
            let [x, filter] = [x.with_axis(1, 1.into()), filter.with_axis(0, 1.into())];
            return Ok(self
                .convolve(&x, &filter, &window.with_unit_axis(0), groups)?
                .without_axes(&[1]));
        }
        ensure!(spatial <= 3, Unimplemented, "a convolution with {spatial} spatial axes");
        let outputs = (0..spatial).map(|axis| self.window_count(window, axis, &x.dims[1 + axis]));
        let dims = Vec::from_iter(
            [x.dims[0].clone()]
                .into_iter()
                .chain(outputs)
                .chain([filter.dims[spatial + 1].clone()]),
        );
        if x.is_empty() || filter.is_empty() {
            return Ok(self.zeros(x.dtype, &dims));
        }
        if let Some(result) =
            self.transposed_convolution(x, filter, window, &dims).filter(|_| groups == 1)
        {
            return Ok(result);
        }
        let zero = self.int(x.dtype, 0);
        let mut x =
            self.dilate(x, &zero, &window.with_unit_axis(0).with_unit_axis(spatial + 1).gaps());
        let around = |numbers: &[i64]| list_attr([&[1], numbers, &[1]].concat());
        let mut attrs =
            vec![("strides", around(&window.strides)), ("dilations", around(&window.dilations))];
        match window.margins().filter(|all| spatial == 2 && all != &[0; 4]) {
            Some(margins) => attrs.extend(explicit_padding(&margins)),
            None => {
                let [low, high] = [&window.low, &window.high]
                    .map(|it| [&[0.into()], &it[..], &[0.into()]].concat());
                x = self.pad(&x, &zero, &low, &high);
                attrs.push(("padding", text_attr("VALID")));
            }
        }
        let (mut op, mut filter) = (if spatial == 2 { "Conv2D" } else { "Conv3D" }, filter.clone());
        let is_plain =
            spatial == 2 && window.strides[0] == window.strides[1] && window.dilations == [1, 1];
        if is_plain && x.dtype.is_float() && groups > 1 && filter.dims[2].is(1) {
            let multiplier = filter.dims[3].exact_quotient(groups);
            let multiplier = multiplier
                .ok_or_else(|| error!(InvalidArgument, "its groups do not divide its outputs"))?;
            filter =
                self.reshape(&filter, &[&filter.dims[..2], &[groups.into(), multiplier]].concat());
            op = "DepthwiseConv2dNative";
        }
        let inputs = [self.tensor(&x), self.tensor(&filter)];
        Ok(Array::plain(self.emit(op, x.dtype, &inputs, &attrs), x.dtype, dims))
    }

    /// A convolution of a dilated image is another's gradient, whose kernel skips the zeros.
    fn transposed_convolution(
        &mut self,
        x: &Array,
        filter: &Array,
        window: &Window,
        dims: &[Size],
    ) -> Option<Array> {
        let is_gradient = window.strides == [1, 1]
            && window.dilations == [1, 1]
            && window.base_dilations != [1, 1];
        let taps = known(&window.sizes).filter(|_| is_gradient && x.dtype.is_float())?;
        let (low, high, mut margins) = (known(&window.low)?, known(&window.high)?, Vec::new());
        for axis in 0..2 {
            let [before, after] =
                [low[axis], high[axis]].map(|amount| (taps[axis] - 1).saturating_sub(amount));
            // The forward convolution may leave out the last pixels, up to a stride.
            (low[axis].min(high[axis]) >= 0 && before >= 0 && after > -window.base_dilations[axis])
                .then_some(())?;
            margins.extend([before, after.max(0)]);
        }
        let mut attrs =
            vec![("strides", list_attr([&[1], &window.base_dilations[..], &[1]].concat()))];
        attrs.extend(explicit_padding(&margins));
        let filter = self.reverse(filter, &[0, 1]).transposed(&[0, 1, 3, 2]);
        let inputs = [self.vector(dims), self.tensor(&filter), self.arrange(x, &row_major(4))];
        Some(Array::plain(
            self.emit("Conv2DBackpropInput", x.dtype, &inputs, &attrs),
            x.dtype,
            dims.into(),
        ))
    }
}

fn explicit_padding(margins: &[i64]) -> [(&'static str, Attr); 2] {
    [
        ("padding", text_attr("EXPLICIT")),
        ("explicit_paddings", list_attr([&[0, 0], margins, &[0, 0]].concat())),
    ]
}
