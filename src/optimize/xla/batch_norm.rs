//! Batch normalization and its gradient, along any axis of features.

use super::Translator;
use super::array::Array;
use super::instruction::{Instruction, ensure_rank};
use super::size::Size;
use crate::error::{Result, bail, ensure};
use crate::tensor::DType;

impl Translator<'_> {
    pub fn batch_norm_op(&mut self, it: &Instruction) -> Result<Vec<Array>> {
        let ([x], _) = it.split_operands()?;
        let (axis, dtype) = (it.axis("feature_index", x.rank())?, x.dtype);
        ensure!(
            dtype.is_float() && it.operands.iter().all(|it| it.dtype == dtype),
            "it takes floats of one dtype"
        );
        // A sum or a count of many elements does not fit a narrow float.
        let wide = if dtype == DType::F64 { dtype } else { DType::F32 };
        let mut operands = Vec::new();
        for (index, operand) in it.operands.iter().enumerate() {
            let is_whole = index == 0 || (index == 4 && it.name() == "batch_norm_grad");
            ensure_rank(operand, if is_whole { x.rank() } else { 1 })?;
            let operand = self.convert(operand, wide);
            operands.push(if is_whole { operand } else { along(&operand, x, axis) });
        }
        let (epsilon, others) =
            (self.float(wide, it.op.attrs.float("epsilon")?), x.other_axes(&[axis]));
        let count = self.product(&x.sizes_of(&others));
        let count = self.evaluate(&count, DType::I64);
        let count = self.convert(&count, wide);
        let mean_of = |this: &mut Self, sum: &Array| this.map("RealDiv", &[sum, &count]);

        let results = match (it.name(), &operands[..]) {
            ("batch_norm_inference", [x, scale, offset, mean, variance]) => {
                let (normalized, _) = self.normalized(x, mean, variance, &epsilon);
                vec![self.multiply_add(&normalized, scale, offset)]
            }
            ("batch_norm_training", [x, scale, offset]) => {
                let sum = self.reduce("Sum", x, &others);
                let mean = mean_of(self, &sum);
                let squares = self.map("SquaredDifference", &[x, &along(&mean, x, axis)]);
                let sum = self.reduce("Sum", &squares, &others);
                let variance = mean_of(self, &sum);
                let (normalized, _) = self.normalized(
                    x,
                    &along(&mean, x, axis),
                    &along(&variance, x, axis),
                    &epsilon,
                );
                vec![self.multiply_add(&normalized, scale, offset), mean, variance]
            }
            ("batch_norm_grad", [x, scale, mean, variance, gradient]) => {
                let (normalized, inverse) = self.normalized(x, mean, variance, &epsilon);
                let weighted = self.map("Mul", &[gradient, &normalized]);
                let [for_scale, for_offset] =
                    [&weighted, gradient].map(|it| self.reduce("Sum", it, &others));
                let [slope, shift] =
                    [&for_scale, &for_offset].map(|sum| along(&mean_of(self, sum), x, axis));
                let explained = self.multiply_add(&normalized, &slope, &shift);
                let (rest, factor) =
                    (self.map("Sub", &[gradient, &explained]), self.map("Mul", &[scale, &inverse]));
                vec![self.map("Mul", &[&rest, &factor]), for_scale, for_offset]
            }
            _ => bail!(InvalidArgument, "it has the wrong number of operands"),
        };
        Ok(results.iter().map(|result| self.convert(result, dtype)).collect())
    }

    /// Returns the normalized array, and the inverse of the deviation.
    fn normalized(
        &mut self,
        x: &Array,
        mean: &Array,
        variance: &Array,
        epsilon: &Array,
    ) -> (Array, Array) {
        let (centered, variance) =
            (self.map("Sub", &[x, mean]), self.map("AddV2", &[variance, epsilon]));
        let inverse = self.map("Rsqrt", &[&variance]);
        (self.map("Mul", &[&centered, &inverse]), inverse)
    }

    pub fn multiply_add(&mut self, x: &Array, factor: &Array, term: &Array) -> Array {
        let product = self.map("Mul", &[x, factor]);
        self.map("AddV2", &[&product, term])
    }
}

/// Views a vector as one axis of an array like `x`.
fn along(vector: &Array, x: &Array, axis: usize) -> Array {
    let mut dims = vec![Size::from(1); x.rank()];
    dims[axis] = vector.dims[0].clone();
    vector.moved(dims, |_| Some(axis))
}
