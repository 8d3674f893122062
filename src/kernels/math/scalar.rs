//! The arithmetic of counters and conditions, which is most of what a small loop does.

use crate::tensor::{DType, Tensor};

/// An op of two inputs, for when both are integer or boolean scalars.
#[derive(Clone, Copy)]
pub enum ScalarOp {
    Add,
    Sub,
    Mul,
    Less,
    LessEqual,
    Greater,
    GreaterEqual,
    And,
    Or,
}

#[derive(Clone, Copy)]
pub enum Scalar {
    I32(i32),
    I64(i64),
    Bool(bool),
}

impl ScalarOp {
    pub fn named(op: &str) -> Option<Self> {
        Some(match op {
            "Add" | "AddV2" => Self::Add,
            "Sub" => Self::Sub,
            "Mul" => Self::Mul,
            "Less" => Self::Less,
            "LessEqual" => Self::LessEqual,
            "Greater" => Self::Greater,
            "GreaterEqual" => Self::GreaterEqual,
            "LogicalAnd" => Self::And,
            "LogicalOr" => Self::Or,
            _ => return None,
        })
    }

    /// `None` leaves any other inputs, and every error, to the op's kernel.
    #[inline(always)]
    pub fn apply(self, a: &Tensor, b: &Tensor) -> Option<Scalar> {
        if a.dtype() != b.dtype() || a.rank() + b.rank() > 0 {
            return None;
        }
        match (a.dtype(), self) {
            (DType::I32, _) => {
                let (a, b) = (a.words::<i32>()[0], b.words::<i32>()[0]);
                self.of_integers(a.into(), b.into(), |wide| Scalar::I32(wide as i32))
            }
            (DType::I64, _) => self.of_integers(a.words()[0], b.words()[0], Scalar::I64),
            (DType::Bool, Self::And) => Some(Scalar::Bool(a.words()[0] && b.words()[0])),
            (DType::Bool, Self::Or) => Some(Scalar::Bool(a.words()[0] || b.words()[0])),
            _ => None,
        }
    }

    #[inline(always)]
    fn of_integers(self, a: i64, b: i64, wrap: impl Fn(i64) -> Scalar) -> Option<Scalar> {
        Some(match self {
            Self::Add => wrap(a.wrapping_add(b)),
            Self::Sub => wrap(a.wrapping_sub(b)),
            Self::Mul => wrap(a.wrapping_mul(b)),
            Self::Less => Scalar::Bool(a < b),
            Self::LessEqual => Scalar::Bool(a <= b),
            Self::Greater => Scalar::Bool(a > b),
            Self::GreaterEqual => Scalar::Bool(a >= b),
            Self::And | Self::Or => return None,
        })
    }
}

impl Scalar {
    #[inline(always)]
    pub fn store_in(self, tensor: &mut Tensor) {
        match self {
            Self::I32(value) => tensor.overwrite(&[], &[value]),
            Self::I64(value) => tensor.overwrite(&[], &[value]),
            Self::Bool(value) => tensor.overwrite(&[], &[value]),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn apply(op: &str, a: Tensor, b: Tensor) -> Option<Tensor> {
        // The bytes of this initial value would not pass for booleans.
        let mut result = Tensor::scalar(-1i64);
        ScalarOp::named(op)?.apply(&a, &b)?.store_in(&mut result);
        Some(result)
    }

    #[test]
    fn integers_wrap_and_compare_in_their_own_width() {
        for (op, a, b, expected) in [
            ("AddV2", i32::MAX, 1, Tensor::scalar(i32::MIN)),
            ("Sub", i32::MIN, 1, Tensor::scalar(i32::MAX)),
            ("Mul", 65_537, -65_536, Tensor::scalar(-65_536)),
            ("Less", -1, 0, Tensor::scalar(true)),
            ("LessEqual", 2, 2, Tensor::scalar(true)),
            ("Greater", 2, 2, Tensor::scalar(false)),
            ("GreaterEqual", -3, 2, Tensor::scalar(false)),
        ] {
            assert_eq!(apply(op, Tensor::scalar(a), Tensor::scalar(b)), Some(expected), "{op}");
        }
        let (large, one) = (Tensor::scalar(i64::from(i32::MAX)), Tensor::scalar(1i64));
        assert_eq!(apply("Add", large, one), Some(Tensor::scalar(1i64 << 31)));
        for (op, expected) in [("LogicalAnd", false), ("LogicalOr", true)] {
            let (yes, no) = (Tensor::scalar(true), Tensor::scalar(false));
            assert_eq!(apply(op, yes, no), Some(Tensor::scalar(expected)));
        }
    }

    #[test]
    fn other_inputs_are_left_to_the_kernel() {
        let one = || Tensor::scalar(1i32);
        assert_eq!(apply("Add", one(), vec![1i32].into()), None);
        assert_eq!(apply("Add", one(), Tensor::scalar(1i64)), None);
        assert_eq!(apply("LogicalAnd", one(), one()), None);
        assert_eq!(apply("Add", Tensor::scalar(true), Tensor::scalar(true)), None);
    }
}
