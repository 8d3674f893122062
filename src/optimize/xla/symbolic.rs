//! Follows the small integer tensors that JAX computes shapes and indices with, as [`Size`]s.

use super::Translator;
use super::array::Array;
use super::instruction::Instruction;
use super::size::{Size, Symbol};
use crate::error::{Result, error};
use crate::graph::Attr;
use crate::tensor::DType;

/// A larger array is data.
const MAX_ELEMENTS: i64 = 64;

/// How many elements a small array of integers has.
fn length(x: &Array) -> Option<usize> {
    let length = x.dims.iter().try_fold(1i64, |length, size| length.checked_mul(size.known()?))?;
    (x.dtype.is_integer() && x.rank() <= 2 && (0..=MAX_ELEMENTS).contains(&length))
        .then_some(length as usize)
}

impl Translator<'_> {
    /// The elements of a small array of integers, if they are followed.
    pub fn elements(&self, x: &Array) -> Option<Vec<Size>> {
        let length = length(x)?;
        let stored = if let Some(elements) = self.state.elements.get(&x.value) {
            elements.clone()
        } else if let Some(tensor) = self.literal_of(x.value) {
            let numbers = tensor.cast(DType::I64).ok()?;
            let fits =
                |&number: &i64| (number >= 0 || x.dtype != DType::U64).then(|| number.into());
            numbers.words().iter().map(fits).collect::<Option<_>>()?
        } else if x.layout.is_empty() && matches!(x.dtype, DType::I32 | DType::I64) {
            vec![Symbol { value: x.value, dtype: x.dtype, is_dimension: false }.into()]
        } else {
            return (length == 0).then(Vec::new);
        };
        match &stored[..] {
            [element] => Some(vec![element.clone(); length]),
            _ => (stored.len() == length && x.stored().is_sorted()).then_some(stored),
        }
    }

    /// The elements of a small array of integers.
    pub fn read_sizes(&mut self, x: &Array) -> Result<Vec<Size>> {
        if let Some(elements) = self.elements(x) {
            return Ok(elements);
        }
        let length = length(x)
            .ok_or_else(|| error!(InvalidArgument, "it takes a short list of integers"))?;
        let x = self.index(x);
        let vector = self.reshape(&x, &[(length as i64).into()]);
        let (vector, count) = (self.tensor(&vector), [("num", Attr::Int(length as i64))]);
        let scalars = self.emit_all("Unpack", x.dtype, &[vector], &count, length);
        let symbol = |value| Symbol { value, dtype: x.dtype, is_dimension: false }.into();
        Ok(scalars.into_iter().map(symbol).collect())
    }

    /// Integers as `int32` or `int64`. Those that are too large for both become the largest.
    pub fn index(&mut self, x: &Array) -> Array {
        match x.dtype {
            DType::I64 => x.clone(),
            DType::U32 => self.convert(x, DType::I64),
            DType::U64 => {
                let limited = self.with_int("Minimum", x, i64::MAX);
                self.convert(&limited, DType::I64)
            }
            _ => self.convert(x, DType::I32),
        }
    }

    /// Applies a TensorFlow op to two sizes, and gives a symbol for the result.
    pub fn opaque(&mut self, op: &'static str, a: &Size, b: &Size) -> Size {
        let is_wide = |size: &Size| {
            size.terms().any(|(symbols, factor)| {
                i32::try_from(factor).is_err() || symbols.iter().any(|it| it.dtype == DType::I64)
            })
        };
        let dtype = if is_wide(a) || is_wide(b) { DType::I64 } else { DType::I32 };
        let inputs = [a, b].map(|size| self.evaluate(size, dtype).value);
        Symbol { value: self.emit(op, dtype, &inputs, &[]), dtype, is_dimension: false }.into()
    }

    pub fn larger(&mut self, a: &Size, b: &Size) -> Size {
        match (a.is_at_least(b), b.is_at_least(a)) {
            (true, _) => a.clone(),
            (_, true) => b.clone(),
            _ => self.opaque("Maximum", a, b),
        }
    }

    pub fn smaller(&mut self, a: &Size, b: &Size) -> Size {
        match (a.is_at_least(b), b.is_at_least(a)) {
            (true, _) => b.clone(),
            (_, true) => a.clone(),
            _ => self.opaque("Minimum", a, b),
        }
    }

    pub fn product(&mut self, sizes: &[Size]) -> Size {
        sizes.iter().fold(1.into(), |product, size| match &product * size {
            exact if exact.is_large() => self.opaque("Mul", &product, size),
            exact => exact,
        })
    }

    /// Divides by a positive number, and rounds down.
    pub fn quotient(&mut self, size: &Size, divisor: i64) -> Size {
        let known = size.known().and_then(|it| it.checked_div_euclid(divisor)).map(Size::from);
        known
            .or_else(|| size.exact_quotient(divisor))
            .unwrap_or_else(|| self.opaque("FloorDiv", size, &divisor.into()))
    }

    /// A scalar whose value stays known as a size.
    pub fn size_array(&mut self, size: &Size, dtype: DType) -> Array {
        let x = self.evaluate(size, dtype);
        self.state.elements.insert(x.value, vec![size.clone()]);
        x
    }

    /// Notes the elements of an op's result. It returns the result, or a constant in its place.
    pub fn follow(&mut self, it: &Instruction, result: Array) -> Array {
        let is_followed =
            matches!(result.dtype, DType::I32 | DType::I64) && length(&result).is_some();
        let elements = is_followed.then(|| self.elements_after(it, &result)).flatten();
        let fits = |size: &Size| {
            let is_narrow = size.terms().all(|(_, factor)| i32::try_from(factor).is_ok());
            !size.is_large() && (is_narrow || result.dtype == DType::I64)
        };
        let Some(elements) =
            elements.filter(|all| Some(all.len()) == length(&result) && all.iter().all(fits))
        else {
            return result;
        };
        match &elements[..] {
            [size] if size.is_of_dimensions() => {
                return self.size_array(size, result.dtype).broadcast(&result.dims);
            }
            [] | [_] => return result,
            _ => {}
        }
        let value = self.tensor(&result);
        self.state.elements.insert(value, elements);
        Array::plain(value, result.dtype, result.dims)
    }

    fn elements_after(&mut self, it: &Instruction, result: &Array) -> Option<Vec<Size>> {
        let operands: Vec<_> =
            it.operands.iter().map(|x| self.elements(x)).collect::<Option<_>>()?;
        let count = length(result)?;
        let mut each = |f: &mut dyn FnMut(&mut Self, &[Size]) -> Option<Size>| {
            let at = |index: usize| {
                operands
                    .iter()
                    .map(|all| all.get(index).or(all.first()).cloned())
                    .collect::<Option<Vec<_>>>()
            };
            (0..count).map(|index| f(self, &at(index)?)).collect()
        };
        match (it.name(), &operands[..]) {
            ("concatenate", _) if it.op.attrs.int("dimension").ok()? == 0 => {
                Some(operands.concat())
            }
            ("slice", [all]) if result.rank() == 1 => {
                let [start, step] =
                    ["start_indices", "strides"].map(|name| it.op.attrs.ints(name).ok()?.pop());
                let (start, step) = (usize::try_from(start?).ok()?, usize::try_from(step?).ok()?);
                Some(all.iter().skip(start).step_by(step.max(1)).take(count).cloned().collect())
            }
            // Arithmetic on data may have wrapped, which a wider dtype would not undo.
            ("convert", [all]) => all.iter().all(Size::is_of_dimensions).then(|| all.clone()),
            ("add", [_, _]) => each(&mut |_, x| Some(&x[0] + &x[1])),
            ("subtract", [_, _]) => each(&mut |_, x| Some(&x[0] - &x[1])),
            ("multiply", [_, _]) => each(&mut |_, x| Some(&x[0] * &x[1])),
            ("divide", [_, _]) => {
                each(&mut |_, x| x[0].exact_quotient(x[1].known()?).filter(Size::is_of_dimensions))
            }
            ("maximum", [_, _]) => each(&mut |this, x| Some(this.larger(&x[0], &x[1]))),
            ("minimum", [_, _]) => each(&mut |this, x| Some(this.smaller(&x[0], &x[1]))),
            ("clamp", [_, _, _]) => each(&mut |this, x| Some(this.clamped(&x[1], &x[0], &x[2]))),
            _ => None,
        }
    }

    pub fn clamped(&mut self, size: &Size, low: &Size, high: &Size) -> Size {
        if low == high {
            return low.clone();
        }
        let raised = self.larger(size, low);
        self.smaller(&raised, high)
    }

    /// Once a run has asserted that an axis has some size, that size stands for the axis's own.
    pub fn assume(&mut self, condition: &Array) {
        let Some(sides) = self.inputs_of::<2>(condition.value, "Equal") else { return };
        if let [Some([found]), Some([expected])] =
            sides.map(|it| self.state.elements.get(&it).map(Vec::as_slice))
            && let Some(symbol) = found.as_symbol()
            && expected.is_of_dimensions()
        {
            self.state.equal_sizes.insert(symbol, expected.clone());
        }
    }

    /// The array with the sizes that have been [assumed](Self::assume).
    pub fn with_assumptions(&self, x: &Array) -> Array {
        let size = |size: &Size| {
            size.as_symbol().and_then(|it| self.state.equal_sizes.get(&it)).unwrap_or(size).clone()
        };
        x.broadcast(&Vec::from_iter(x.dims.iter().map(size)))
    }
}
