//! Arithmetic on integers, with XLA's answers where TensorFlow's ops would fail or differ.

use super::Translator;
use super::array::Array;
use crate::tensor::DType;

const PAIRS: [[DType; 2]; 4] = [
    [DType::I8, DType::U8],
    [DType::I16, DType::U16],
    [DType::I32, DType::U32],
    [DType::I64, DType::U64],
];

fn bits(dtype: DType) -> i64 {
    8 * dtype.footprint() as i64
}

/// The signed and the unsigned integers that are as wide as a dtype.
fn integers_like(dtype: DType) -> [DType; 2] {
    PAIRS.into_iter().find(|[signed, _]| bits(*signed) == bits(dtype)).unwrap_or([dtype; 2])
}

impl Translator<'_> {
    pub fn integer_arithmetic(&mut self, name: &str, operands: &[&Array]) -> Option<Array> {
        let [signed, unsigned] = integers_like(operands[0].dtype);
        Some(match (name, operands) {
            ("xor", _) => self.map("BitwiseXor", operands),
            ("abs", &[x]) if x.dtype == unsigned => x.clone(),
            ("negate", &[x]) if x.dtype == unsigned => {
                let zero = self.int(unsigned, 0);
                self.map("Sub", &[&zero, x])
            }
            ("sign", &[x]) if x.dtype == unsigned => self.with_int("Minimum", x, 1),
            ("sign", _) => self.map("Sign", operands),
            ("popcnt", &[x]) => self.count_ones(x),
            ("count_leading_zeros", &[x]) => {
                let mut ones = self.convert(x, unsigned);
                for power in 0..bits(unsigned).ilog2() {
                    let shifted = self.with_int("RightShift", &ones, 1 << power);
                    ones = self.map("BitwiseOr", &[&ones, &shifted]);
                }
                let zeros = self.map("Invert", &[&ones]);
                let count = self.count_ones(&zeros);
                self.convert(&count, x.dtype)
            }
            ("divide", &[a, b]) => {
                let ones = self.int(a.dtype, -1);
                self.divide("TruncateDiv", a, b, &ones)
            }
            ("remainder", &[a, b]) if matches!(a.dtype, DType::I32 | DType::I64) => {
                self.divide("TruncateMod", a, b, a)
            }
            // A stock worker has no remainder for the other integers.
            ("remainder", &[a, b]) => {
                let quotient = self.divide("TruncateDiv", a, b, a);
                let multiple = self.map("Mul", &[&quotient, b]);
                self.map("Sub", &[a, &multiple])
            }
            ("power", &[base, exponent]) if base.dtype == signed => {
                self.signed_power(base, exponent)
            }
            ("shift_left", &[x, by]) => self.shift("LeftShift", x, by, x.dtype),
            ("shift_right_logical", &[x, by]) => self.shift("RightShift", x, by, unsigned),
            ("shift_right_arithmetic", &[x, by]) => self.shift("RightShift", x, by, signed),
            _ => return None,
        })
    }

    fn count_ones(&mut self, x: &Array) -> Array {
        let count = self.map_to("PopulationCount", DType::U8, &[x]);
        self.convert(&count, x.dtype)
    }

    fn divide(&mut self, op: &'static str, a: &Array, b: &Array, by_zero: &Array) -> Array {
        if self.number_of(b.value).is_some_and(|divisor| divisor != 0.0) {
            return self.map(op, &[a, b]);
        }
        let (is_zero, one) = (self.test_int("Equal", b, 0), self.int(b.dtype, 1));
        let divisor = self.select(&is_zero, &one, b);
        let result = self.map(op, &[a, &divisor]);
        self.select(&is_zero, by_zero, &result)
    }

    /// A negative power is zero, unless the base is 1 or -1.
    fn signed_power(&mut self, base: &Array, exponent: &Array) -> Array {
        let is_negative = self.test_int("Less", exponent, 0);
        let parity = self.with_int("BitwiseAnd", exponent, 1);
        let exponent = self.select(&is_negative, &parity, exponent);
        let (power, size) = (self.map("Pow", &[base, &exponent]), self.map("Abs", &[base]));
        let is_large = self.test_int("NotEqual", &size, 1);
        let (vanishes, zero) =
            (self.test("LogicalAnd", &[&is_negative, &is_large]), self.int(base.dtype, 0));
        self.select(&vanishes, &zero, &power)
    }

    /// Shifts in the dtype `as_type`. A distance past the last bit shifts all the bits out.
    fn shift(&mut self, op: &'static str, x: &Array, by: &Array, as_type: DType) -> Array {
        let ([signed, unsigned], last) = (integers_like(x.dtype), bits(x.dtype) - 1);
        let is_near = self.number_of(by.value).is_some_and(|by| (0.0..=last as f64).contains(&by));
        let by = self.convert(by, unsigned);
        let limited = if is_near { by.clone() } else { self.with_int("Minimum", &by, last) };
        let [operand, limited] = [x, &limited].map(|it| self.convert(it, as_type));
        let shifted = self.map(op, &[&operand, &limited]);
        let shifted = self.convert(&shifted, x.dtype);
        if is_near || (op == "RightShift" && as_type == signed) {
            return shifted;
        }
        let (is_far, zero) = (self.test_int("Greater", &by, last), self.int(x.dtype, 0));
        self.select(&is_far, &zero, &shifted)
    }

    /// For floats, integers that are in the order -NaN, -inf, -0, 0, inf, NaN.
    pub fn total_order(&mut self, x: &Array) -> Array {
        if !x.dtype.is_float() {
            return x.clone();
        }
        let [signed, _] = integers_like(x.dtype);
        let raw = self.bitcast(x, signed);
        let sign = self.with_int("RightShift", &raw, bits(signed) - 1);
        let magnitude = self.with_int("BitwiseAnd", &sign, i64::MAX >> (64 - bits(signed)));
        self.map("BitwiseXor", &[&raw, &magnitude])
    }
}
