//! `select_and_scatter`, the gradient of a pool that takes the largest or the smallest element.

use super::Translator;
use super::array::{Array, known};
use super::instruction::{Instruction, ensure_rank};
use super::reduce::sole_op;
use super::size::Size;
use crate::error::{Result, ensure};
use crate::tensor::DType;

/// The most elements in a window of `select_and_scatter`, which takes some nodes for each.
const MAX_TAPS: i64 = 1 << 12;

impl<'a> Translator<'a> {
    pub fn select_and_scatter_op(&mut self, it: &Instruction<'a>) -> Result<Array> {
        let ([x, source, init], [select, scatter]) = (it.operands()?, it.regions()?);
        ensure_rank(source, x.rank()).and(ensure_rank(init, 0))?;
        let window = self.window(it, x.rank())?;
        let taps = known(&window.sizes).unwrap_or_default();
        let count = taps.iter().fold(1i64, |count, &taps| count.saturating_mul(taps));
        ensure!(
            count <= MAX_TAPS,
            Unimplemented,
            "select_and_scatter with a window of more than {MAX_TAPS} elements"
        );
        let (dtype, no) = (it.result()?.0, self.int(DType::Bool, 0));
        let (source, init) = (self.convert(source, dtype), self.convert(init, dtype));
        if source.is_empty() {
            return Ok(init.broadcast(&x.dims));
        }
        let (zero, yes) = (self.int(x.dtype, 0), self.int(DType::Bool, 1).broadcast(&x.dims));
        let (padded, inside) = (
            self.pad(x, &zero, &window.low, &window.high),
            self.pad(&yes, &no, &window.low, &window.high),
        );
        // Where each tap lies in the first window, and just after where it lies in the last.
        let bounds = |mut tap: i64| {
            let mut begin = vec![Size::from(0); taps.len()];
            for axis in (0..taps.len()).rev() {
                (begin[axis], tap) = ((tap % taps[axis]).into(), tap / taps[axis]);
            }
            let end = |axis: usize| {
                &(&begin[axis] + &(&(&source.dims[axis] + -1) * window.strides[axis])) + 1
            };
            ((0..taps.len()).map(end).collect::<Vec<_>>(), begin.clone())
        };

        let (mut best, mut chosen) =
            (zero.broadcast(&source.dims), self.int(DType::I32, -1).broadcast(&source.dims));
        for tap in 0..count {
            let (end, begin) = bounds(tap);
            let [next, is_inside] = [&padded, &inside]
                .map(|it| self.slice(it, &begin, &end, &window.strides).broadcast(&source.dims));
            let stays = self
                .combine(select, std::slice::from_ref(&best), std::slice::from_ref(&next))?
                .remove(0);
            let (has_choice, is_outside) =
                (self.test_int("GreaterEqual", &chosen, 0), self.test("LogicalNot", &[&is_inside]));
            let stays = self.test("LogicalAnd", &[&stays, &has_choice]);
            let (stays, tap) =
                (self.test("LogicalOr", &[&stays, &is_outside]), self.int(DType::I32, tap));
            (best, chosen) =
                (self.select(&stays, &best, &next), self.select(&stays, &chosen, &tap));
        }

        let gaps = Vec::from_iter(window.strides.iter().map(|stride| Size::from(stride - 1)));
        let (mut result, filler) = (init.broadcast(&x.dims), self.int(dtype, 0));
        // An element's earlier windows are those that reach it with a later tap.
        for tap in (0..count).rev() {
            let (end, begin) = bounds(tap);
            let low = Vec::from_iter(begin.iter().zip(&window.low).map(|(begin, low)| begin - low));
            let high = Vec::from_iter(
                (0..x.rank()).map(|axis| &(&x.dims[axis] + &window.low[axis]) - &end[axis]),
            );
            let spread = |this: &mut Self, values: &Array, filler: &Array| {
                let values = this.dilate(values, filler, &gaps);
                this.pad(&values, filler, &low, &high).broadcast(&x.dims)
            };
            let is_chosen = self.test_int("Equal", &chosen, tap);
            result = if sole_op(scatter) == Some("add") {
                let share = self.select(&is_chosen, &source, &filler);
                let share = spread(self, &share, &filler);
                self.arithmetic("add", &[&result, &share])?
            } else {
                let (is_chosen, share) =
                    (spread(self, &is_chosen, &no), spread(self, &source, &filler));
                let total = self.combine(scatter, std::slice::from_ref(&result), &[share])?;
                self.select(&is_chosen, &total[0], &result)
            };
        }
        Ok(result)
    }
}
