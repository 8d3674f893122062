//! LU decomposition as LAPACK gives it. TensorFlow's `Lu` would not do, since it takes only square
//! matrices, fails on singular ones, and does not say which rows it swapped.

use super::Translator;
use super::array::Array;
use super::size::Size;
use crate::error::Result;
use crate::graph::Attr;
use crate::tensor::DType;

impl Translator<'_> {
    /// Returns both factors in one matrix, the row that each step swapped with its own, and the first
    /// step whose pivot was zero, or else 0. Rows and steps count from 1.
    pub fn lu(&mut self, a: &Array) -> Result<Vec<Array>> {
        let (steps, one) = (self.smaller(a.rows(), a.columns()), Size::from(1));
        let [pivots, failure] =
            [&steps, &one].map(|len| self.zeros(DType::I32, &a.resized(&one, len)));
        let results =
            self.count_up(&steps, vec![a.clone(), pivots, failure], &mut |this, at, values| {
                let (step, [_, steps]) =
                    (this.evaluate(at, DType::I32), this.positions(&values[1]));
                let pivot_row = this.pivot_row(&values[0], at);
                let swapped = this.swap_rows(&values[0], &step, &pivot_row);
                let (a, is_singular) = this.eliminate(&swapped, at);

                let is_current = this.test("Equal", &[&steps, &step]);
                let [pivot_row, step] = [&pivot_row, &step].map(|it| this.with_int("AddV2", it, 1));
                let (failure, has_failed) =
                    (this.or_int(&is_singular, &step, 0), this.test_int("Greater", &values[2], 0));
                Ok(vec![
                    a,
                    this.select(&is_current, &pivot_row, &values[1]),
                    this.select(&has_failed, &values[2], &failure),
                ])
            })?;
        Ok(vec![
            results[0].clone(),
            results[1].as_vectors(),
            results[2].without_axes(&[a.rank() - 2, a.rank() - 1]),
        ])
    }

    /// The row with the largest element of a column, from the diagonal down.
    fn pivot_row(&mut self, a: &Array, at: &Size) -> Array {
        let (column, step, [rows, _]) =
            (self.column(a, at), self.evaluate(at, DType::I32), self.positions(a));
        let size = if a.dtype.is_complex() {
            // LAPACK measures a complex number in this way.
            let [x, y] = self.parts(&column).map(|part| self.map("Abs", &[&part]));
            self.map("AddV2", &[&x, &y])
        } else {
            self.map("Abs", &[&column])
        };
        let is_candidate = self.test("GreaterEqual", &[&rows, &step]);
        let size = self.or_int(&is_candidate, &size, -1);
        let best = self.position_of("ArgMax", &size, a.rank() - 2, DType::I32).as_rows();
        // Among NaNs no candidate is the largest.
        self.map("Maximum", &[&best, &step])
    }

    fn swap_rows(&mut self, a: &Array, first: &Array, second: &Array) -> Array {
        let ([rows, _], axis) = (self.positions(a), a.rank() - 2);
        let [is_first, is_second] = [first, second].map(|it| self.test("Equal", &[&rows, it]));
        let order = self.select(&is_second, first, &rows);
        let order =
            self.select(&is_first, second, &order).broadcast(&a.resized(a.rows(), &1.into()));
        let inputs =
            [self.tensor(a), self.tensor(&order.matrix_transpose().as_vectors()), self.axis(axis)];
        let value =
            self.emit("GatherV2", a.dtype, &inputs, &[("batch_dims", Attr::Int(axis as i64))]);
        Array::plain(value, a.dtype, a.dims.clone())
    }

    /// Clears a column below its pivot and keeps the multipliers there. Says if the pivot is zero.
    fn eliminate(&mut self, a: &Array, at: &Size) -> (Array, Array) {
        let (step, [rows, columns]) = (self.evaluate(at, DType::I32), self.positions(a));
        let [is_below, is_right] = [&rows, &columns].map(|it| self.test("Greater", &[it, &step]));
        let (column, row) = (self.column(a, at), self.row(a, at));
        let pivot = self.column(&row, at);
        let ratios = self.map("DivNoNan", &[&column, &pivot]);
        let (multipliers, row) =
            (self.or_int(&is_below, &ratios, 0), self.or_int(&is_right, &row, 0));
        let change = self.map("Mul", &[&multipliers, &row]);
        let (rest, column) =
            (self.map("Sub", &[a, &change]), self.select(&is_below, &ratios, &column));
        let is_current = self.test("Equal", &[&columns, &step]);
        (self.select(&is_current, &column, &rest), self.test_int("Equal", &pivot, 0))
    }

    /// The order of `len` rows after each in turn is swapped with its pivot, which counts from 0.
    pub fn permutation(&mut self, pivots: &Array, len: &Size) -> Result<Array> {
        let pivots = self.convert(&pivots.as_rows(), DType::I32);
        let order = self.iota(DType::I32, &pivots.resized(len, &1.into()), pivots.rank() - 2);
        let order = self.count_up(pivots.columns(), vec![order], &mut |this, at, order| {
            let (step, pivot) = (this.evaluate(at, DType::I32), this.column(&pivots, at));
            // JAX's kernel passes over a pivot that is no row.
            let len = this.evaluate(len, DType::I32);
            let is_row = this.test("Less", &[&pivot, &len]);
            let pivot = this.select(&is_row, &pivot, &step);
            Ok(vec![this.swap_rows(&order[0], &step, &pivot)])
        })?;
        Ok(order[0].matrix_transpose().as_vectors())
    }
}
