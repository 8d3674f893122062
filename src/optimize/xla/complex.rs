//! The functions of complex numbers that no single op computes.

use super::Translator;
use super::array::Array;
use crate::tensor::DType;

impl Translator<'_> {
    pub fn parts(&mut self, z: &Array) -> [Array; 2] {
        ["Real", "Imag"].map(|op| self.map_to(op, z.dtype.real(), &[z]))
    }

    pub fn join_parts(&mut self, real: &Array, imaginary: &Array) -> Array {
        let dtype = if real.dtype == DType::F64 { DType::Complex128 } else { DType::Complex64 };
        self.map_to("Complex", dtype, &[real, imaginary])
    }

    /// Orders by the real parts, and then by the imaginary ones.
    pub fn compare_complex(&mut self, op: &'static str, a: &Array, b: &Array) -> Array {
        let ([a, a_imaginary], [b, b_imaginary]) = (self.parts(a), self.parts(b));
        let is_tie = self.test("Equal", &[&a, &b]);
        let (first, second) =
            (self.test(op, &[&a, &b]), self.test(op, &[&a_imaginary, &b_imaginary]));
        self.select(&is_tie, &second, &first)
    }

    pub fn complex_arithmetic(&mut self, name: &str, operands: &[&Array]) -> Option<Array> {
        let z = operands[0];
        Some(match (name, operands) {
            ("real", _) => self.map_to("Real", z.dtype.real(), operands),
            ("imag", _) => self.map_to("Imag", z.dtype.real(), operands),
            ("abs", _) => self.map_to("ComplexAbs", z.dtype.real(), operands),
            ("sign", _) => self.map("Sign", operands),
            ("maximum" | "minimum", &[a, b]) => {
                let op = if name == "maximum" { "GreaterEqual" } else { "LessEqual" };
                let is_first = self.compare_complex(op, a, b);
                self.select(&is_first, a, b)
            }
            _ => {
                // These take several steps, whose rounding must not show.
                let wide =
                    Vec::from_iter(operands.iter().map(|z| self.convert(z, DType::Complex128)));
                let result = self.composed(name, &wide)?;
                self.convert(&result, z.dtype)
            }
        })
    }

    fn composed(&mut self, name: &str, operands: &[Array]) -> Option<Array> {
        let one = self.int(DType::Complex128, 1);
        Some(match (name, operands) {
            ("rsqrt", [z]) => {
                let root = self.map("Sqrt", &[z]);
                self.map("RealDiv", &[&one, &root])
            }
            ("logistic", [z]) => {
                let negated = self.map("Neg", &[z]);
                let power = self.map("Exp", &[&negated]);
                let sum = self.map("AddV2", &[&one, &power]);
                self.map("RealDiv", &[&one, &sum])
            }
            ("tanh", [z]) => {
                let [x, y] = self.parts(z);
                let [real, imaginary] = self.tanh_parts(&x, &y);
                self.join_parts(&real, &imaginary)
            }
            ("tan", [z]) => {
                let [x, y] = self.parts(z);
                let [imaginary, real] = self.tanh_parts(&y, &x);
                self.join_parts(&real, &imaginary)
            }
            ("cbrt", [z]) => {
                let third = self.float(z.dtype, 1.0 / 3.0);
                self.complex_power(z, &third)
            }
            ("power", [base, exponent]) => self.complex_power(base, exponent),
            ("atan2", [y, x]) => {
                let [zero, unit] = [0, 1].map(|number| self.int(DType::F64, number));
                let i = self.join_parts(&zero, &unit);
                let [iy, xx, yy] = [[&i, y], [x, x], [y, y]].map(|pair| self.map("Mul", &pair));
                let [point, square] = [[x, &iy], [&xx, &yy]].map(|pair| self.map("AddV2", &pair));
                let radius = self.map("Sqrt", &[&square]);
                let direction = self.map("RealDiv", &[&point, &radius]);
                let logarithm = self.map("Log", &[&direction]);
                self.map("RealDiv", &[&logarithm, &i])
            }
            _ => return None,
        })
    }

    /// The parts of `tanh(x + iy)`, in a form that does not overflow for a large `x`.
    fn tanh_parts(&mut self, x: &Array, y: &Array) -> [Array; 2] {
        let (tanh, tan, cosh) =
            (self.map("Tanh", &[x]), self.map("Tan", &[y]), self.map("Cosh", &[x]));
        let both = self.map("Mul", &[&tanh, &tan]);
        let [both, tan_squared, cosh_squared] =
            [&both, &tan, &cosh].map(|it| self.map("Mul", &[it, it]));
        let [divisor, factor] = [&both, &tan_squared].map(|it| self.with_int("AddV2", it, 1));
        let (real, imaginary) =
            (self.map("Mul", &[&tanh, &factor]), self.map("RealDiv", &[&tan, &cosh_squared]));
        [real, imaginary].map(|part| self.map("RealDiv", &[&part, &divisor]))
    }

    fn complex_power(&mut self, base: &Array, exponent: &Array) -> Array {
        let logarithm = self.map("Log", &[base]);
        let product = self.map("Mul", &[exponent, &logarithm]);
        let (power, [real, _]) = (self.map("Exp", &[&product]), self.parts(exponent));
        let (is_zero, is_positive) =
            (self.test_int("Equal", base, 0), self.test_int("Greater", &real, 0));
        let vanishes = self.test("LogicalAnd", &[&is_zero, &is_positive]);
        let power = self.select(&vanishes, base, &power);
        let (is_one, one) = (self.test_int("Equal", exponent, 0), self.int(base.dtype, 1));
        self.select(&is_one, &one, &power)
    }

    /// Computes a function that is linear in both its operands from the same function on reals.
    pub fn bilinear<E>(
        &mut self,
        a: &Array,
        b: &Array,
        on_reals: &mut dyn FnMut(&mut Self, &Array, &Array) -> Result<Array, E>,
    ) -> Result<Array, E> {
        let ([a, ai], [b, bi]) = (self.parts(a), self.parts(b));
        let (real, less) = (on_reals(self, &a, &b)?, on_reals(self, &ai, &bi)?);
        let (first, second) = (on_reals(self, &a, &bi)?, on_reals(self, &ai, &b)?);
        let (real, imaginary) =
            (self.map("Sub", &[&real, &less]), self.map("AddV2", &[&first, &second]));
        Ok(self.join_parts(&real, &imaginary))
    }
}
