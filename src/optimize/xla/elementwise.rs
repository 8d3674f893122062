//! The ops that work on each element by itself.

use std::f64::consts::LN_2;

use super::Translator;
use super::array::{Array, Layout};
use super::emit::type_attr;
use super::instruction::Instruction;
use super::size::Size;
use crate::error::{Result, bail, ensure};
use crate::tensor::DType;

/// The ops that one of TensorFlow's computes, on the dtypes that need no rule of their own.
const SAME: [(&str, &str); 27] = [
    ("abs", "Abs"),
    ("add", "AddV2"),
    ("and", "BitwiseAnd"),
    ("atan2", "Atan2"),
    ("ceil", "Ceil"),
    ("cosine", "Cos"),
    ("divide", "RealDiv"),
    ("exponential", "Exp"),
    ("exponential_minus_one", "Expm1"),
    ("floor", "Floor"),
    ("log", "Log"),
    ("log_plus_one", "Log1p"),
    ("logistic", "Sigmoid"),
    ("maximum", "Maximum"),
    ("minimum", "Minimum"),
    ("multiply", "Mul"),
    ("negate", "Neg"),
    ("not", "Invert"),
    ("or", "BitwiseOr"),
    ("power", "Pow"),
    ("round_nearest_even", "Rint"),
    ("rsqrt", "Rsqrt"),
    ("sine", "Sin"),
    ("sqrt", "Sqrt"),
    ("subtract", "Sub"),
    ("tan", "Tan"),
    ("tanh", "Tanh"),
];

/// How many operands an op takes, if it is elementwise.
fn arity(name: &str) -> Option<usize> {
    Some(match name {
        "clamp" | "fma" | "select" => 3,
        "add"
        | "and"
        | "atan2"
        | "compare"
        | "complex"
        | "divide"
        | "maximum"
        | "minimum"
        | "multiply"
        | "or"
        | "power"
        | "remainder"
        | "shift_left"
        | "shift_right_arithmetic"
        | "shift_right_logical"
        | "subtract"
        | "xor" => 2,
        "bitcast_convert"
        | "cbrt"
        | "convert"
        | "count_leading_zeros"
        | "imag"
        | "is_finite"
        | "popcnt"
        | "real"
        | "exp2"
        | "log2"
        | "reduce_precision"
        | "round_nearest_afz"
        | "sign" => 1,
        _ => return SAME.iter().any(|(own, _)| *own == name).then_some(1),
    })
}

/// Translates the op if it is elementwise.
pub fn translate(this: &mut Translator, it: &Instruction) -> Result<Option<Array>> {
    let (name, operands) = (it.name(), &it.operands[..]);
    let Some(count) = arity(name) else { return Ok(None) };
    ensure!(operands.len() == count, "it takes {count} operands");
    let rank = operands.iter().map(Array::rank).max().unwrap_or(0);
    let data = &operands[usize::from(name == "select")..];
    ensure!(operands.iter().all(|x| [0, rank].contains(&x.rank())), "its operands differ in rank");
    ensure!(data.iter().all(|x| x.dtype == data[0].dtype), "its operands differ in dtype");
    let (dtype, shape) = it.result()?;
    Ok(Some(match (name, operands) {
        ("convert", [x]) => this.convert(x, dtype),
        ("bitcast_convert", [x]) if x.dtype.size() == dtype.size() => this.bitcast(x, dtype),
        ("bitcast_convert", [x]) => this.resizing_bitcast(x, dtype, shape)?,
        ("reduce_precision", [x]) => this.reduce_precision(x, &it.op.attrs)?,
        ("exp2" | "fma" | "log2", _) => this.in_several_steps(name, operands),
        ("select", [condition, a, b]) => this.select(condition, a, b),
        ("clamp", [low, x, high]) => {
            let raised = this.arithmetic("maximum", &[x, low])?;
            this.arithmetic("minimum", &[&raised, high])?
        }
        ("compare", [a, b]) => {
            let [a, b] = match it.op.attrs.text("compare_type") {
                Ok("TOTALORDER") => [a, b].map(|x| this.total_order(x)),
                _ => [a.clone(), b.clone()],
            };
            this.compare(it.op.attrs.text("comparison_direction")?, &a, &b)?
        }
        _ => this.arithmetic(name, &Vec::from_iter(operands))?,
    }))
}

impl Translator<'_> {
    /// Applies one of TensorFlow's elementwise ops, whose result has the last operand's dtype.
    pub fn map(&mut self, op: &'static str, operands: &[&Array]) -> Array {
        self.map_to(op, operands[operands.len() - 1].dtype, operands)
    }

    /// Applies an elementwise op to what the operands store, in the order in which one of them does.
    /// Each operand is a scalar or has the result's rank, and repeats along its axes of size 1.
    pub fn map_to(&mut self, op: &'static str, dtype: DType, operands: &[&Array]) -> Array {
        let rank = operands.iter().map(|x| x.rank()).max().unwrap_or(0);
        let size = |axis: usize| {
            let sizes = operands.iter().filter_map(|x| x.dims.get(axis));
            sizes
                .min_by_key(|size| (size.is(1), size.known().is_none()))
                .cloned()
                .unwrap_or_default()
        };
        let dims = Vec::from_iter((0..rank).map(size));
        let is_stored = |axis: &usize| operands.iter().any(|x| x.position(*axis).is_some());
        let stored = Layout::from_iter((0..rank).filter(is_stored).map(Some));
        let whole = operands.iter().filter(|x| x.stored().count() == stored.len());
        // Weights are put in another order once, as the model loads.
        let leader =
            whole.rev().max_by_key(|x| (!self.state.weights.contains(&x.value), x.layout.len()));
        let layout = leader.map_or(stored, |x| x.layout.clone());
        let inputs = Vec::from_iter(operands.iter().map(|x| self.align(x, &layout)));
        let from = operands[operands.len() - 1].dtype;
        let value = self.idiom(op, from, &inputs).unwrap_or_else(|| {
            let is_typed = matches!(op, "Complex" | "ComplexAbs" | "Imag" | "Real");
            let attrs = Vec::from_iter(is_typed.then(|| ("Tout", type_attr(dtype))));
            self.emit(op, from, &inputs, &attrs)
        });
        Array::new(value, dtype, dims, layout)
    }

    pub fn test(&mut self, op: &'static str, operands: &[&Array]) -> Array {
        self.map_to(op, DType::Bool, operands)
    }

    pub fn with_int(&mut self, op: &'static str, x: &Array, number: i64) -> Array {
        let number = self.int(x.dtype, number);
        self.map(op, &[x, &number])
    }

    pub fn test_int(&mut self, op: &'static str, x: &Array, number: i64) -> Array {
        let number = self.int(x.dtype, number);
        self.test(op, &[x, &number])
    }

    pub fn select(&mut self, condition: &Array, then: &Array, otherwise: &Array) -> Array {
        let result = self.map("SelectV2", &[condition, then, otherwise]);
        match self.number_of(condition.value) {
            Some(0.0) => otherwise.broadcast(&result.dims),
            Some(_) => then.broadcast(&result.dims),
            None => result,
        }
    }

    pub fn convert(&mut self, x: &Array, dtype: DType) -> Array {
        if dtype == DType::Bool && x.dtype.is_complex() {
            let real = self.map_to("Real", x.dtype.real(), &[x]);
            return self.convert(&real, dtype);
        }
        x.with(self.cast(x.value, x.dtype, dtype), dtype)
    }

    /// Reads the bits as another dtype of the same size.
    pub fn bitcast(&mut self, x: &Array, dtype: DType) -> Array {
        if x.dtype == dtype || (x.dtype.is_integer() && dtype.is_integer()) {
            return self.convert(x, dtype);
        }
        x.with(self.emit("Bitcast", x.dtype, &[x.value], &[("type", type_attr(dtype))]), dtype)
    }

    fn resizing_bitcast(
        &mut self,
        x: &Array,
        dtype: DType,
        shape: &[Option<usize>],
    ) -> Result<Array> {
        let is_plain = ![x.dtype, dtype].contains(&DType::Bool) && !self.state.is_vectorizing;
        ensure!(is_plain, Unimplemented, "bitcast_convert from {} to {dtype}", x.dtype);
        let (value, mut dims) = (self.tensor(x), x.dims.clone());
        match shape.get(x.rank()) {
            Some(&Some(parts)) => dims.push(Size::from(parts as i64)),
            _ => drop(dims.pop()),
        }
        let value = self.emit("Bitcast", x.dtype, &[value], &[("type", type_attr(dtype))]);
        Ok(Array::plain(value, dtype, dims))
    }

    /// Compares in a direction that is spelled as in StableHLO.
    pub fn compare(&mut self, direction: &str, a: &Array, b: &Array) -> Result<Array> {
        let op = match direction {
            "EQ" => return Ok(self.test("Equal", &[a, b])),
            "NE" => return Ok(self.test("NotEqual", &[a, b])),
            "LT" => "Less",
            "LE" => "LessEqual",
            "GT" => "Greater",
            "GE" => "GreaterEqual",
            _ => bail!(InvalidArgument, "{direction:?} is not a comparison"),
        };
        if a.dtype.is_complex() {
            return Ok(self.compare_complex(op, a, b));
        }
        let [a, b] = [a, b]
            .map(|x| self.convert(x, if x.dtype == DType::Bool { DType::I32 } else { x.dtype }));
        Ok(self.test(op, &[&a, &b]))
    }

    /// Computes an op of StableHLO that has no attributes, on as many operands as it takes.
    pub fn arithmetic(&mut self, name: &str, operands: &[&Array]) -> Result<Array> {
        let dtype = operands[0].dtype;
        let special = match dtype {
            DType::Bool => logical(name).map(|op| self.map(op, operands)),
            _ if dtype.is_complex() => self.complex_arithmetic(name, operands),
            _ if dtype.is_integer() => self.integer_arithmetic(name, operands),
            _ => self.float_arithmetic(name, operands),
        };
        match (special, SAME.iter().find(|(own, _)| *own == name)) {
            (Some(result), _) => Ok(result),
            (None, Some((_, op))) if dtype != DType::Bool => Ok(self.map(op, operands)),
            _ => bail!(Unimplemented, "{name} of {dtype}"),
        }
    }

    /// Computes `exp2`, `log2` or `fma` in the widest dtype, so that the steps' rounding does not show.
    fn in_several_steps(&mut self, name: &str, operands: &[Array]) -> Array {
        let dtype = operands[0].dtype;
        let wide = if dtype.is_complex() { DType::Complex128 } else { DType::F64 };
        let operands = Vec::from_iter(operands.iter().map(|x| self.convert(x, wide)));
        let (x, [two, log_of_two]) = (&operands[0], [2.0, LN_2].map(|it| self.float(wide, it)));
        let result = match name {
            "fma" => self.multiply_add(x, &operands[1], &operands[2]),
            "exp2" if wide == DType::F64 => self.map("Pow", &[&two, x]),
            "exp2" => {
                let exponent = self.map("Mul", &[x, &log_of_two]);
                self.map("Exp", &[&exponent])
            }
            _ => {
                let logarithm = self.map("Log", &[x]);
                self.map("RealDiv", &[&logarithm, &log_of_two])
            }
        };
        self.convert(&result, dtype)
    }

    fn float_arithmetic(&mut self, name: &str, operands: &[&Array]) -> Option<Array> {
        let x = operands[0];
        Some(match name {
            "real" => x.clone(),
            "imag" => self.zeros(x.dtype, &x.dims),
            "complex" if x.dtype == DType::F32 => {
                self.map_to("Complex", DType::Complex64, operands)
            }
            "complex" if x.dtype == DType::F64 => {
                self.map_to("Complex", DType::Complex128, operands)
            }
            "is_finite" => self.test("IsFinite", operands),
            "remainder" => self.map("Mod", operands),
            "sign" => self.signed_sign(x),
            "cbrt" => {
                // A third is too far from any narrower float.
                let wide = self.convert(x, DType::F64);
                let (size, third) = (self.map("Abs", &[&wide]), self.float(DType::F64, 1.0 / 3.0));
                let root = self.map("Pow", &[&size, &third]);
                let (root, sign) = (self.convert(&root, x.dtype), self.signed_sign(x));
                self.map("Mul", &[&root, &sign])
            }
            "round_nearest_afz" => {
                let (size, half) = (self.map("Abs", &[x]), self.float(x.dtype, 0.5));
                let whole = self.map("Floor", &[&size]);
                let fraction = self.map("Sub", &[&size, &whole]);
                let is_up = self.test("GreaterEqual", &[&fraction, &half]);
                let (step, sign) = (self.convert(&is_up, x.dtype), self.signed_sign(x));
                let rounded = self.map("AddV2", &[&whole, &step]);
                self.map("Mul", &[&rounded, &sign])
            }
            _ => return None,
        })
    }

    /// The sign of a float, which for a zero is that very zero.
    fn signed_sign(&mut self, x: &Array) -> Array {
        let (is_zero, sign) = (self.test_int("Equal", x, 0), self.map("Sign", &[x]));
        self.select(&is_zero, x, &sign)
    }
}

fn logical(name: &str) -> Option<&'static str> {
    match name {
        "add" | "maximum" | "or" => Some("LogicalOr"),
        "and" | "minimum" | "multiply" => Some("LogicalAnd"),
        "not" => Some("LogicalNot"),
        "xor" => Some("NotEqual"),
        _ => None,
    }
}
