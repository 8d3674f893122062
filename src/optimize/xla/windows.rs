//! The ops that slide a window over an array: pooling and running totals.

use super::Translator;
use super::array::{Array, known, position_in, sizes};
use super::instruction::{Instruction, ensure_rank, positive};
use super::reduce::sole_op;
use super::size::Size;
use crate::error::{Result, ensure, error};
use crate::graph::Attr;
use crate::stablehlo::Region;
use crate::tensor::DType;

/// A window up to this long is combined tap by tap, and a longer one by doubling.
const SHORT_WINDOW: i64 = 4;

#[derive(Clone)]
pub struct Window {
    pub sizes: Vec<Size>,
    pub strides: Vec<i64>,
    pub dilations: Vec<i64>,
    /// The dilations of the array that the window slides over.
    pub base_dilations: Vec<i64>,
    pub low: Vec<Size>,
    pub high: Vec<Size>,
}

impl Window {
    pub fn with_unit_axis(&self, at: usize) -> Self {
        let mut window = self.clone();
        for steps in [&mut window.strides, &mut window.dilations, &mut window.base_dilations] {
            steps.insert(at, 1);
        }
        for (list, size) in [(&mut window.sizes, 1), (&mut window.low, 0), (&mut window.high, 0)] {
            list.insert(at, size.into());
        }
        window
    }

    /// The window along only these axes.
    pub fn along(&self, axes: &[usize]) -> Self {
        fn pick<T: Clone>(all: &[T], axes: &[usize]) -> Vec<T> {
            axes.iter().map(|&axis| all[axis].clone()).collect()
        }
        let [sizes, low, high] = [&self.sizes, &self.low, &self.high].map(|all| pick(all, axes));
        let [strides, dilations, base_dilations] =
            [&self.strides, &self.dilations, &self.base_dilations].map(|all| pick(all, axes));
        Self { sizes, strides, dilations, base_dilations, low, high }
    }

    /// The padding before and after each axis in turn, if it is all known and none is negative.
    pub fn margins(&self) -> Option<Vec<i64>> {
        let pairs = self.low.iter().zip(&self.high).flat_map(|(low, high)| [low, high]);
        pairs.map(|amount| amount.known().filter(|&it| it >= 0)).collect()
    }

    pub fn gaps(&self) -> Vec<Size> {
        self.base_dilations.iter().map(|dilation| (dilation - 1).into()).collect()
    }

    /// Whether each window along the axis is one element, and each element one window.
    fn skips(&self, axis: usize) -> bool {
        self.sizes[axis].is(1)
            && self.low[axis].is(0)
            && self.high[axis].is(0)
            && self.is_dense(axis)
    }

    fn is_dense(&self, axis: usize) -> bool {
        [self.strides[axis], self.dilations[axis], self.base_dilations[axis]] == [1; 3]
    }
}

impl<'a> Translator<'a> {
    /// The padding before and after each axis, from an operand if there is one.
    pub fn padding(
        &mut self,
        it: &Instruction,
        operand: Option<&Array>,
        rank: usize,
    ) -> Result<(Vec<Size>, Vec<Size>)> {
        let pairs = match operand {
            Some(matrix) => self.read_sizes(matrix)?,
            None => sizes(&it.numbers("padding", 2 * rank, 0)?),
        };
        ensure!(pairs.len() == 2 * rank, "it needs two amounts of padding for each axis");
        Ok(pairs.chunks(2).map(|pair| (pair[0].clone(), pair[1].clone())).unzip())
    }

    /// How many windows fit along an axis of this length.
    pub fn window_count(&mut self, window: &Window, axis: usize, length: &Size) -> Size {
        let extent = |length: &Size, step: i64| {
            if length.is(0) { 0.into() } else { &(&(length + -1) * step) + 1 }
        };
        let padded = &(&extent(length, window.base_dilations[axis]) + &window.low[axis])
            + &window.high[axis];
        let room = &padded - &extent(&window.sizes[axis], window.dilations[axis]);
        let count = self.quotient(&(&room + window.strides[axis]), window.strides[axis]);
        count.known().map_or(count, |count| count.max(0).into())
    }

    pub fn window(&mut self, it: &Instruction, rank: usize) -> Result<Window> {
        let (low, high) = self.padding(it, None, rank)?;
        Ok(Window {
            sizes: sizes(&it.steps("window_dimensions", rank)?),
            strides: it.steps("window_strides", rank)?,
            dilations: it.steps("window_dilations", rank)?,
            base_dilations: it.steps("base_dilations", rank)?,
            low,
            high,
        })
    }

    pub fn reduce_window_op(&mut self, it: &Instruction<'a>) -> Result<Vec<Array>> {
        let ([body], (operands, inits)) =
            (it.regions()?, self.operands_and_inits(it, &it.operands)?);
        let window = self.window(it, operands[0].rank())?;
        self.reduce_window(body, operands, &inits, &window)
    }

    /// The custom call that takes the window as its last five operands.
    pub fn dynamic_reduce_window(
        &mut self,
        it: &Instruction<'a>,
        body: &'a Region,
    ) -> Result<Vec<Array>> {
        let (all, [taps, strides, base_dilations, dilations, padding]) = it
            .operands
            .split_last_chunk()
            .ok_or_else(|| error!(InvalidArgument, "it has too few operands"))?;
        let (operands, inits) = self.operands_and_inits(it, all)?;
        let rank = operands[0].rank();
        let mut steps = |operand| {
            let steps = known(&self.read_sizes(operand)?)
                .ok_or_else(|| error!(Unimplemented, "a window whose strides are open"))?;
            ensure_rank(&operands[0], steps.len()).and(positive(steps))
        };
        let (strides, base_dilations, dilations) =
            (steps(strides)?, steps(base_dilations)?, steps(dilations)?);
        let (sizes, (low, high)) = (self.read_sizes(taps)?, self.padding(it, Some(padding), rank)?);
        ensure_rank(&operands[0], sizes.len())?;
        self.reduce_window(
            body,
            operands,
            &inits,
            &Window { sizes, strides, dilations, base_dilations, low, high },
        )
    }

    fn reduce_window(
        &mut self,
        body: &'a Region,
        operands: Vec<Array>,
        inits: &[Array],
        window: &Window,
    ) -> Result<Vec<Array>> {
        let axes = Vec::from_iter((0..operands[0].rank()).filter(|&axis| !window.skips(axis)));
        if let [axis] = axes[..]
            && let Some(totals) = self.running_totals(body, &operands, inits, window, axis)?
        {
            return self.after_inits(body, inits, totals);
        }
        if let ([x], [init], Some(name)) = (&operands[..], inits, sole_op(body))
            && let Some(pooled) = self.pool(name, x, init, window, &axes)?
        {
            return Ok(vec![pooled]);
        }
        let pad = |(x, init)| {
            let spread = self.dilate(x, init, &window.gaps());
            self.pad(&spread, init, &window.low, &window.high)
        };
        let mut totals = Vec::from_iter(operands.iter().zip(inits).map(pad));
        // The last axis goes first, so that the elements are combined in their order.
        for &axis in axes.iter().rev() {
            let count = self.window_count(window, axis, &operands[0].dims[axis]);
            totals = self.slide(body, &totals, window, axis, &count)?;
        }
        self.after_inits(body, inits, totals)
    }

    /// Reduces `count` windows along one axis of arrays that have their padding.
    fn slide(
        &mut self,
        body: &'a Region,
        arrays: &[Array],
        window: &Window,
        axis: usize,
        count: &Size,
    ) -> Result<Vec<Array>> {
        let taps = window.sizes[axis].known().filter(|taps| (1..i32::MAX.into()).contains(taps));
        let taps = taps.ok_or_else(|| {
            error!(Unimplemented, "a window of open size that is no running total")
        })?;
        let (stride, dilation) = (window.strides[axis], window.dilations[axis]);
        let cut = |this: &mut Self, arrays: &[Array], from: i64, length: &Size, step| {
            Vec::from_iter(
                arrays.iter().map(|x| this.slice_axis(x, axis, from.into(), length + from, step)),
            )
        };
        // Each of the blocks is the total of `width` taps from that position on.
        let (mut blocks, mut width, mut done) = (arrays.to_vec(), 1, 0);
        let (reach, mut totals) = (&(count * stride) + (1 - stride), Vec::new());
        while done < taps {
            if taps <= SHORT_WINDOW || taps & width != 0 {
                let next = cut(self, &blocks, done * dilation, &reach, stride);
                totals = if done == 0 { next } else { self.combine(body, &totals, &next)? };
                done += width;
            }
            if taps > SHORT_WINDOW && done < taps {
                let length = &blocks[0].dims[axis] + -(width * dilation);
                let [left, right] =
                    [0, width * dilation].map(|from| cut(self, &blocks, from, &length, 1));
                (blocks, width) = (self.combine(body, &left, &right)?, 2 * width);
            }
        }
        Ok(totals)
    }

    /// Recognizes a window that reaches from each element to one end of its axis, as in `cumsum`.
    fn running_totals(
        &mut self,
        body: &'a Region,
        operands: &[Array],
        inits: &[Array],
        window: &Window,
        axis: usize,
    ) -> Result<Option<Vec<Array>>> {
        let (x, none) = (&operands[0], Size::from(0));
        let (length, margins) = (&x.dims[axis], [&window.low[axis], &window.high[axis]]);
        let is_reversed = margins == [&none, &(length + -1)];
        if window.sizes[axis] != *length
            || !window.is_dense(axis)
            || !(is_reversed || margins == [&(length + -1), &none])
        {
            return Ok(None);
        }
        let init = self
            .number_of(inits[0].value)
            .filter(|_| operands.len() == 1 && x.dtype != DType::Bool);
        let op = match (sole_op(body), init) {
            (Some("add"), Some(0.0)) => "Cumsum",
            (Some("multiply"), Some(1.0)) => "Cumprod",
            _ if length.known().is_some() => return Ok(None),
            _ => return self.scan(body, operands, inits, axis, is_reversed).map(Some),
        };
        let layout = Self::layout_with(x, &[axis]);
        let inputs = [self.arrange(x, &layout), self.axis(position_in(&layout, axis))];
        let value = self.emit(op, x.dtype, &inputs, &[("reverse", Attr::Bool(is_reversed))]);
        Ok(Some(vec![Array::new(value, x.dtype, x.dims.clone(), layout)]))
    }

    /// Running totals along an axis of open length, one element in each iteration.
    fn scan(
        &mut self,
        body: &'a Region,
        operands: &[Array],
        inits: &[Array],
        axis: usize,
        is_reversed: bool,
    ) -> Result<Vec<Array>> {
        let (length, mut dims) = (operands[0].dims[axis].clone(), operands[0].dims.clone());
        dims[axis] = 1.into();
        let state = operands
            .iter()
            .cloned()
            .chain(inits.iter().map(|init| init.broadcast(&dims)))
            .collect();
        let mut state = self.count_up(&length, state, &mut |this, step, mut arrays| {
            let (totals, mut corner) =
                (arrays.split_off(operands.len()), vec![Size::from(0); dims.len()]);
            corner[axis] = if is_reversed { &(&length - step) + -1 } else { step.clone() };
            let next = Vec::from_iter(
                operands
                    .iter()
                    .map(|x| this.slice_axis(x, axis, corner[axis].clone(), &corner[axis] + 1, 1)),
            );
            let totals = if is_reversed {
                this.combine(body, &next, &totals)?
            } else {
                this.combine(body, &totals, &next)?
            };
            let written = Vec::from_iter(
                arrays.iter().zip(&totals).map(|(x, total)| this.update_slice(x, total, &corner)),
            );
            Ok([written, totals].concat())
        })?;
        state.truncate(operands.len());
        Ok(state)
    }
}
