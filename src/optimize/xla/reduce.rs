//! Reductions with any body.

use super::Translator;
use super::array::{Array, position_in};
use super::emit::type_attr;
use super::instruction::{Instruction, ensure_rank, first_of_one_rank};
use super::size::Size;
use crate::error::{Result, ensure};
use crate::graph::Attr;
use crate::stablehlo::{Region, ValueId};
use crate::tensor::DType;

/// The name of the op, if the body only applies one to its two arguments.
pub fn sole_op(body: &Region) -> Option<&str> {
    let ([op], &[a, b]) = (&body.ops[..], &body.arguments[..]) else { return None };
    let is_symmetric =
        matches!(&*op.name, "add" | "and" | "maximum" | "minimum" | "multiply" | "or");
    let takes_both = op.operands == [a, b] || (is_symmetric && op.operands == [b, a]);
    (takes_both && op.results == body.results).then_some(&op.name)
}

/// Whether a number changes nothing when it is combined with others by this op.
fn is_identity(name: &str, dtype: DType, number: f64) -> bool {
    match name {
        "maximum" if dtype != DType::Bool => number == f64::NEG_INFINITY,
        "minimum" if dtype != DType::Bool => number == f64::INFINITY,
        "add" | "or" | "maximum" => number == 0.0,
        "multiply" | "minimum" => number == 1.0,
        _ => name == "and" && dtype == DType::Bool && number == 1.0,
    }
}

/// Spells out how a body computes a value, with its arguments as their positions.
fn formula(body: &Region, value: ValueId, depth: usize) -> Option<String> {
    if let Some(position) = body.arguments.iter().position(|&it| it == value) {
        return Some(position.to_string());
    }
    let op = body.ops.iter().find(|op| op.results == [value] && op.operands.len() <= 3)?;
    let operands = op.operands.iter().map(|&it| formula(body, it, depth.checked_sub(1)?));
    let name = op.attrs.text("comparison_direction").unwrap_or(&op.name);
    Some(format!("{name}({})", operands.collect::<Option<Vec<_>>>()?.join(",")))
}

impl<'a> Translator<'a> {
    /// The operands of a reduction, and their initial values, in the dtypes of its results.
    pub fn operands_and_inits(
        &mut self,
        it: &Instruction,
        all: &[Array],
    ) -> Result<(Vec<Array>, Vec<Array>)> {
        ensure!(
            all.len() == 2 * it.results.len(),
            "it needs an operand and an initial value for each result"
        );
        let dtypes = it.results.iter().cycle().map(|(dtype, _)| *dtype);
        let mut operands =
            Vec::from_iter(all.iter().zip(dtypes).map(|(x, dtype)| self.convert(x, dtype)));
        let inits = operands.split_off(it.results.len());
        first_of_one_rank(&operands)?;
        inits.iter().try_for_each(|init| ensure_rank(init, 0)).map(|()| (operands, inits))
    }

    /// Applies a reduction's body to two sets of arrays.
    pub fn combine(
        &mut self,
        body: &'a Region,
        left: &[Array],
        right: &[Array],
    ) -> Result<Vec<Array>> {
        let results = self.apply(body, [left, right].concat())?;
        ensure!(results.len() == left.len(), "its body must give {} results", left.len());
        Ok(results)
    }

    /// Combines some results with the initial values, unless those change nothing.
    pub fn after_inits(
        &mut self,
        body: &'a Region,
        inits: &[Array],
        results: Vec<Array>,
    ) -> Result<Vec<Array>> {
        let init = sole_op(body).zip(self.number_of(inits[0].value));
        if init.is_some_and(|(name, number)| is_identity(name, inits[0].dtype, number)) {
            return Ok(results);
        }
        let inits = Vec::from_iter(inits.iter().map(|init| init.broadcast(&results[0].dims)));
        self.combine(body, &inits, &results)
    }

    pub fn reduce_op(&mut self, it: &Instruction<'a>) -> Result<Vec<Array>> {
        let ([body], (operands, inits)) =
            (it.regions()?, self.operands_and_inits(it, &it.operands)?);
        let x = &operands[0];
        let axes = it.axes("dimensions", x.rank())?;
        let kept = x.other_axes(&axes);
        if x.is_empty() {
            return Ok(inits.iter().map(|init| init.broadcast(&x.sizes_of(&kept))).collect());
        }
        let op = match (sole_op(body).filter(|_| operands.len() == 1), x.dtype) {
            (Some("add" | "maximum" | "or"), DType::Bool) => Some("Any"),
            (Some("and" | "minimum" | "multiply"), DType::Bool) => Some("All"),
            (Some("add"), _) => Some("Sum"),
            (_, dtype) if dtype.is_complex() => None,
            (Some("multiply"), _) => Some("Prod"),
            (Some("maximum"), _) => Some("Max"),
            (Some("minimum"), _) => Some("Min"),
            _ => None,
        };
        if let Some(op) = op {
            let result = self.reduce(op, x, &axes);
            return self.after_inits(body, &inits, vec![result]);
        }
        if let Some(results) = self.arg_extreme(body, &operands, &inits, &axes) {
            return Ok(results);
        }
        let (order, length) = ([&kept[..], &axes].concat(), self.product(&x.sizes_of(&axes)));
        let dims = [x.sizes_of(&kept), vec![length]].concat();
        let rows =
            Vec::from_iter(operands.iter().map(|x| self.reshape(&x.transposed(&order), &dims)));
        self.fold_last_axis(body, rows, &inits)
    }

    /// Reduces with one of TensorFlow's ops. The tensor keeps its rank, so that the result lines up
    /// with the operand when it is broadcast again.
    pub fn reduce(&mut self, op: &'static str, x: &Array, axes: &[usize]) -> Array {
        let long = Vec::from_iter(axes.iter().copied().filter(|&axis| !x.dims[axis].is(1)));
        let (kept, layout) = (x.other_axes(axes), Self::layout_with(x, &long));
        let stored = Vec::from_iter(
            (0..layout.len()).filter(|&at| layout[at].is_some_and(|it| long.contains(&it))),
        );
        let named = match stored[..] {
            [] => return x.transposed(&kept),
            [last] if last + 1 == layout.len() => self.int(DType::I32, -1).value,
            _ => self.axes(&stored),
        };
        let inputs = [self.arrange(x, &layout), named];
        let value = self.emit(op, x.dtype, &inputs, &[("keep_dims", Attr::Bool(true))]);
        Array::new(value, x.dtype, x.dims.clone(), layout).transposed(&kept)
    }

    /// Recognizes JAX's `argmax` and `argmin`, for which the first NaN wins.
    fn arg_extreme(
        &mut self,
        body: &Region,
        operands: &[Array],
        inits: &[Array],
        axes: &[usize],
    ) -> Option<Vec<Array>> {
        let ([x, positions], &[axis], &[value, index]) = (operands, axes, &body.results[..]) else {
            return None;
        };
        let found = [formula(body, value, 4)?, formula(body, index, 4)?];
        let kinds =
            [("GT", "Max", "ArgMax", f64::NEG_INFINITY), ("LT", "Min", "ArgMin", f64::INFINITY)];
        let (_, reduction, op, worst) = kinds.into_iter().find(|(direction, ..)| {
            let wins = format!("or({direction}(0,2),NE(0,0))");
            found
                == [
                    format!("select({wins},0,2)"),
                    format!("select(or({wins},and(EQ(0,2),LT(1,3))),1,3)"),
                ]
        })?;
        let is_plain = self.is_iota(positions, axis)
            && matches!(positions.dtype, DType::I32 | DType::I64)
            && x.dtype != DType::Bool
            && self.float(x.dtype, worst).value == inits[0].value
            && self.number_of(inits[1].value) == Some(0.0);
        is_plain.then_some(())?;
        let (extreme, mut index) =
            (self.reduce(reduction, x, axes), self.position_of(op, x, axis, positions.dtype));
        if x.dtype.is_float() {
            let [is_nan, has_nan] = [x, &extreme].map(|it| self.test("IsNan", &[it]));
            let is_nan = self.convert(&is_nan, DType::I32);
            let first_nan = self.position_of("ArgMax", &is_nan, axis, positions.dtype);
            index = self.select(&has_nan, &first_nan, &index);
        }
        Some(vec![extreme, index])
    }

    pub fn position_of(&mut self, op: &'static str, x: &Array, axis: usize, dtype: DType) -> Array {
        let mut layout = Self::layout_with(x, &[axis]);
        let at = position_in(&layout, axis);
        let inputs = [self.arrange(x, &layout), self.axis(at)];
        let value = self.emit(op, x.dtype, &inputs, &[("output_type", type_attr(dtype))]);
        layout.remove(at);
        Array::new(value, dtype, x.dims.clone(), layout).without_axes(&[axis])
    }

    /// Combines neighbours until one is left, or goes through an axis of open length in a loop.
    fn fold_last_axis(
        &mut self,
        body: &'a Region,
        mut rows: Vec<Array>,
        inits: &[Array],
    ) -> Result<Vec<Array>> {
        let axis = rows[0].rank() - 1;
        let Some(mut length) = rows[0].dims[axis].known() else {
            let inits =
                Vec::from_iter(inits.iter().map(|init| init.broadcast(&rows[0].dims[..axis])));
            return self.count_up(&rows[0].dims[axis], inits, &mut |this, at, totals| {
                let next = Vec::from_iter(rows.iter().map(|x| this.pick(x, axis, at)));
                this.combine(body, &totals, &next)
            });
        };
        while length > 1 {
            let paired = length / 2 * 2;
            let mut part = |from: i64, to: i64, step| {
                Vec::from_iter(
                    rows.iter().map(|x| self.slice_axis(x, axis, from.into(), to.into(), step)),
                )
            };
            let (even, odd, rest) =
                (part(0, paired, 2), part(1, paired, 2), part(paired, length, 1));
            let pairs = self.combine(body, &even, &odd)?;
            rows = pairs
                .into_iter()
                .zip(rest)
                .map(|(pairs, rest)| self.concatenate(&[pairs, rest], axis))
                .collect();
            length -= length / 2;
        }
        let results = rows.iter().map(|x| self.pick(x, axis, &Size::from(0))).collect();
        self.after_inits(body, inits, results)
    }
}
