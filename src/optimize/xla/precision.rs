//! Rounds floats to a format with fewer bits, and keeps their dtype.

use super::Translator;
use super::array::Array;
use crate::error::{Result, bail, ensure};
use crate::stablehlo::Attrs;
use crate::tensor::DType;

impl Translator<'_> {
    pub fn reduce_precision(&mut self, x: &Array, attrs: &Attrs) -> Result<Array> {
        let (integer, own_exponent, own_mantissa) = match x.dtype {
            DType::F16 => (DType::I16, 5, 10),
            DType::BF16 => (DType::I16, 8, 7),
            DType::F32 => (DType::I32, 8, 23),
            DType::F64 => (DType::I64, 11, 52),
            dtype => bail!(InvalidArgument, "it takes floats, not {dtype}"),
        };
        let (exponent, mantissa) = (attrs.int("exponent_bits")?, attrs.int("mantissa_bits")?);
        ensure!(exponent >= 1 && mantissa >= 0, "its format has too few bits");
        let mut bits = self.bitcast(x, integer);
        if let dropped @ 1.. = own_mantissa - mantissa {
            // Adding the last bit that is kept makes ties go to even.
            let kept = self.with_int("RightShift", &bits, dropped);
            let last = self.with_int("BitwiseAnd", &kept, 1);
            let half = self.with_int("AddV2", &last, (1 << (dropped - 1)) - 1);
            let raised = self.map("AddV2", &[&bits, &half]);
            bits = self.with_int("BitwiseAnd", &raised, -1 << dropped);
        }
        if exponent < own_exponent {
            let [own_bias, bias] = [own_exponent, exponent].map(|bits| (1 << (bits - 1)) - 1);
            let infinity = (2 * own_bias + 1) << own_mantissa;
            let power = self.with_int("BitwiseAnd", &bits, infinity);
            let overflows = self.test_int("Greater", &power, (own_bias + bias) << own_mantissa);
            // The narrow format has no denormal numbers.
            let underflows = self.test_int("LessEqual", &power, (own_bias - bias) << own_mantissa);
            let zero = self.with_int("BitwiseAnd", &bits, -1 << (own_exponent + own_mantissa));
            let infinity = self.with_int("BitwiseOr", &zero, infinity);
            bits = self.select(&overflows, &infinity, &bits);
            bits = self.select(&underflows, &zero, &bits);
        }
        let (is_nan, rounded) = (self.test("IsNan", &[x]), self.bitcast(&bits, x.dtype));
        Ok(self.select(&is_nan, x, &rounded))
    }
}
