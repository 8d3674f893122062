//! Recognizes the functions that JAX spells out in several ops, and that we have one kernel for.

use super::Translator;
use crate::graph::Attr;
use crate::optimize::writer::Value;
use crate::tensor::DType;

/// The numbers in JAX's expansion of `erfc` for `float32`.
mod erfc {
    pub const LIMIT: f32 = 10.5;
    /// Adding and subtracting this rounds away the low bits.
    pub const ROUNDER: f32 = 49152.0;
    pub const EXP: [f32; 3] = [0.166_673_73, 0.500_052_8, 1.0];
    pub const TAIL: [f32; 9] = [
        -29.737_734,
        71.757_46,
        -61.370_052,
        17.306_908,
        -0.709_048_15,
        3.217_843,
        1.947_411_5,
        1.129_360_9,
        0.564_175_9,
    ];
}

impl Translator<'_> {
    /// A simpler form of an elementwise op, with the same shape.
    pub fn idiom(&mut self, op: &str, dtype: DType, inputs: &[Value]) -> Option<Value> {
        match (op, inputs) {
            _ if !dtype.is_float() => None,
            ("Maximum", _) if let Some(x) = self.beside(inputs, f64::NEG_INFINITY) => Some(x),
            ("Maximum", _) => self.beside(inputs, 0.0).map(|x| self.emit("Relu", dtype, &[x], &[])),
            ("Minimum", _) => {
                let x: [_; 1] = self.inputs_of(self.beside(inputs, 6.0)?, "Relu")?;
                Some(self.emit("Relu6", dtype, &x, &[]))
            }
            ("RealDiv", &[a, b]) if let Some(x) = self.sigmoid(a, b) => {
                Some(self.emit("Sigmoid", dtype, &[x], &[]))
            }
            ("RealDiv", &[a, b]) => {
                self.softmax(a, b).map(|x| self.emit("Softmax", dtype, &[x], &[]))
            }
            ("SelectV2", &[condition, a, b]) if dtype == DType::F32 => {
                self.leaky_relu(condition, a, b).or_else(|| self.erfc(condition, a, b))
            }
            _ => None,
        }
    }

    /// The other of two inputs, if one is this number.
    fn beside(&self, inputs: &[Value], number: f64) -> Option<Value> {
        let &[a, b] = inputs else { return None };
        [[a, b], [b, a]]
            .into_iter()
            .find_map(|[x, other]| (self.number_of(other)? == number).then_some(x))
    }

    /// The `x` of `1 / (1 + exp(-x))`.
    fn sigmoid(&self, one: Value, sum: Value) -> Option<Value> {
        self.number_of(one).filter(|&number| number == 1.0)?;
        let power = self.beside(&self.inputs_of::<2>(sum, "AddV2")?, 1.0)?;
        let [negated] = self.inputs_of(power, "Exp")?;
        self.inputs_of(negated, "Neg").map(|[x]| x)
    }

    /// The `x` of `exp(x - max(x)) / sum(exp(x - max(x)))`, along the last axis.
    fn softmax(&self, powers: Value, sum: Value) -> Option<Value> {
        let [shifted] = self.inputs_of(powers, "Exp")?;
        let [x, largest] = self.inputs_of(shifted, "Sub")?;
        let reduces = |result, op, operand| {
            self.inputs_of(result, op)
                .is_some_and(|[input, axes]| input == operand && self.number_of(axes) == Some(-1.0))
        };
        (reduces(largest, "Max", x) && reduces(sum, "Sum", powers)).then_some(x)
    }

    /// Matches `x if x >= 0 else alpha * x`.
    fn leaky_relu(&mut self, condition: Value, x: Value, leaked: Value) -> Option<Value> {
        let [tested, zero] = self.inputs_of(condition, "GreaterEqual")?;
        let [alpha, factor] = self.inputs_of(leaked, "Mul")?;
        let alpha = self.number_of(alpha).filter(|alpha| alpha.is_finite())?;
        let is_match = tested == x && factor == x && self.number_of(zero)? == 0.0;
        is_match.then(|| {
            self.emit("LeakyRelu", DType::F32, &[x], &[("alpha", Attr::Float(alpha as f32))])
        })
    }

    /// Equal nodes are written only once, so writing the expansion again shows whether this is it.
    fn erfc(&mut self, condition: Value, mirrored: Value, tail: Value) -> Option<Value> {
        let ([x, zero], [two, same]) =
            (self.inputs_of(condition, "Less")?, self.inputs_of(mirrored, "Sub")?);
        let is_likely = same == tail && self.number_of(zero)? == 0.0 && self.number_of(two)? == 2.0;
        (is_likely && self.erfc_of_magnitude(x) == tail)
            .then(|| self.emit("Erfc", DType::F32, &[x], &[]))
    }

    fn erfc_of_magnitude(&mut self, x: Value) -> Value {
        let mut number = |number: f32| self.float(DType::F32, number.into()).value;
        let [limit, rounder, one, two] = [erfc::LIMIT, erfc::ROUNDER, 1.0, 2.0].map(&mut number);
        let (exp, tail) = (erfc::EXP.map(&mut number), erfc::TAIL.map(&mut number));
        let this = std::cell::RefCell::new(self);
        let op = |op, inputs: &[Value]| this.borrow_mut().emit(op, DType::F32, inputs, &[]);
        let polynomial = |x, terms: &[Value]| {
            terms[1..]
                .iter()
                .fold(terms[0], |sum, &term| op("AddV2", &[op("Mul", &[sum, x]), term]))
        };
        let x = op("Minimum", &[op("Abs", &[x]), limit]);
        let high = op("Sub", &[op("AddV2", &[x, rounder]), rounder]);
        let rest = op("Neg", &[op("Mul", &[op("Sub", &[x, high]), op("AddV2", &[x, high])])]);
        let correction = op("Mul", &[rest, polynomial(rest, &exp)]);
        let t = op("RealDiv", &[one, op("AddV2", &[x, two])]);
        let scaled = op("Mul", &[t, polynomial(t, &tail)]);
        let power = op("Exp", &[op("Neg", &[op("Mul", &[high, high])])]);
        op("Mul", &[power, op("AddV2", &[scaled, op("Mul", &[scaled, correction])])])
    }
}
