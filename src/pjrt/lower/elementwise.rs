//! Rules for ops that work on each element by itself.

use super::array::Array;
use super::rules::{Op, Rule, Rules};
use crate::error::{Result, ensure};
use crate::kernels::{DEFAULT_LEAK, SELU_ALPHA, SELU_SCALE};
use crate::tensor::DType;

type Unary = for<'m> fn(Array<'m>) -> Array<'m>;
type Binary = for<'m> fn(Array<'m>, Array<'m>) -> Array<'m>;

/// The ops that StableHLO has too. `chlo` is a dialect that every plugin expands into StableHLO.
const PRIMITIVE: [(&str, &str); 25] = [
    ("Sqrt", "sqrt"),
    ("Rsqrt", "rsqrt"),
    ("Floor", "floor"),
    ("Ceil", "ceil"),
    ("Rint", "round_nearest_even"),
    ("Exp", "exponential"),
    ("Expm1", "exponential_minus_one"),
    ("Log", "log"),
    ("Log1p", "log_plus_one"),
    ("Tanh", "tanh"),
    ("Sigmoid", "logistic"),
    ("Sin", "sine"),
    ("Cos", "cosine"),
    ("LogicalNot", "not"),
    ("Invert", "not"),
    ("Tan", "chlo.tan"),
    ("Erf", "chlo.erf"),
    ("Erfc", "chlo.erfc"),
    ("Asin", "chlo.asin"),
    ("Acos", "chlo.acos"),
    ("Atan", "chlo.atan"),
    ("Sinh", "chlo.sinh"),
    ("Cosh", "chlo.cosh"),
    ("Asinh", "chlo.asinh"),
    ("Atanh", "chlo.atanh"),
];

const UNARY: &[(&str, Unary)] = &[
    ("Abs", |x| magnitude(x)),
    ("Neg", |x| -x),
    ("Sign", |x| {
        let is_float = x.dtype().is_float();
        if is_float { x.unary("sign") } else { x.max(-1.0).min(1.0) }
    }),
    ("Square", |x| x * x),
    ("Reciprocal", |x| x.like(1.0) / x),
    ("Inv", |x| x.like(1.0) / x),
    ("Round", |x| if x.dtype().is_float() { x.unary("round_nearest_even") } else { x }),
    ("Relu", |x| x.max(0.0)),
    ("Relu6", |x| x.max(0.0).min(6.0)),
    ("Softsign", |x| x / (magnitude(x) + 1.0)),
    ("Softplus", |x| x.max(0.0) + (-magnitude(x)).unary("exponential").unary("log_plus_one")),
    ("Elu", |x| x.compare("LT", 0.0).select(x.unary("exponential_minus_one"), x)),
    ("Selu", |x| {
        x.compare("LT", 0.0).select(x.unary("exponential_minus_one") * SELU_ALPHA, x) * SELU_SCALE
    }),
    ("IsNan", |x| x.is_nan()),
    ("IsInf", |x| magnitude(x).compare("EQ", f64::INFINITY)),
    ("IsFinite", |x| is_finite(x)),
];

const BINARY: &[(&str, Binary)] = &[
    ("Add", |a, b| a + b),
    ("AddV2", |a, b| a + b),
    ("Sub", |a, b| a - b),
    ("Mul", |a, b| a * b),
    ("Maximum", |a, b| a.max(b)),
    ("Minimum", |a, b| a.min(b)),
    ("SquaredDifference", |a, b| (a - b) * (a - b)),
    ("Atan2", |a, b| a.binary("atan2", b)),
    ("DivNoNan", |a, b| flushed(b).compare("NE", 0.0).select(a / b, 0.0)),
    ("MulNoNan", |a, b| flushed(b).compare("NE", 0.0).select(a * b, 0.0)),
    ("Xdivy", |a, b| flushed(a).compare("NE", 0.0).select(a / b, 0.0)),
    ("Xlogy", |a, b| flushed(a).compare("NE", 0.0).select(a * flushed(b).unary("log"), 0.0)),
    ("Xlog1py", |a, b| flushed(a).compare("NE", 0.0).select(a * b.unary("log_plus_one"), 0.0)),
    ("LogicalAnd", |a, b| a & b),
    ("LogicalOr", |a, b| a | b),
    ("BitwiseAnd", |a, b| a & b),
    ("BitwiseOr", |a, b| a | b),
    ("BitwiseXor", |a, b| a.binary("xor", b)),
    ("Less", |a, b| a.compare("LT", b)),
    ("LessEqual", |a, b| a.compare("LE", b)),
    ("Greater", |a, b| a.compare("GT", b)),
    ("GreaterEqual", |a, b| a.compare("GE", b)),
    ("TanhGrad", |y, dy| dy * (y.like(1.0) - y * y)),
    ("SigmoidGrad", |y, dy| dy * y * (y.like(1.0) - y)),
];

pub const RULES: Rules = &[
    (&["Cast"], |op| Ok(vec![op.input(0)?])),
    (&["Equal", "NotEqual"], equality),
    (&["Div", "RealDiv", "TruncateDiv", "FloorDiv", "Mod", "TruncateMod", "FloorMod"], divide),
    (&["Pow"], power),
    (&["AddN"], |op| {
        let sum = (1..op.inputs.len())
            .try_fold(op.wide(0)?, |sum, index| op.wide(index).map(|x| sum + x));
        Ok(vec![sum?])
    }),
    (&["ClipByValue"], |op| Ok(vec![op.input(0)?.min(op.input(2)?).max(op.input(1)?)])),
    (&["LeakyRelu"], |op| {
        let (x, alpha) = (op.wide(0)?, f64::from(op.attr("alpha", DEFAULT_LEAK)?));
        Ok(vec![x.compare("GT", 0.0).select(x, x * alpha)])
    }),
    (&["SelectV2"], |op| Ok(vec![op.input(0)?.select(op.input(1)?, op.input(2)?)])),
    (&["Select"], |op| {
        let condition = op.input(0)?;
        Ok(vec![
            condition.spread(op.shape(), 0..condition.rank()).select(op.input(1)?, op.input(2)?),
        ])
    }),
    (&["BiasAdd", "BiasAddV1"], |op| Ok(vec![op.wide(0)? + along_channels(op, op.wide(1)?)?])),
    (&["CheckNumerics"], |op| {
        let message = format!("{}: the tensor holds NaN or infinity", op.attr("message", "")?);
        op.check(is_finite(op.input(0)?), &message);
        Ok(vec![op.input(0)?])
    }),
];

/// Returns the rule of an op that is in `PRIMITIVE`, `UNARY` or `BINARY`.
pub fn find(op: &str) -> Option<Rule> {
    fn entry<T: Copy>(table: &[(&str, T)], op: &str) -> Option<T> {
        table.iter().find(|(name, _)| *name == op).map(|&(_, entry)| entry)
    }
    let is_listed = entry(&PRIMITIVE, op).is_some()
        || entry(UNARY, op).is_some()
        || entry(BINARY, op).is_some();
    let rule: Rule = |op| {
        let (name, x) = (op.kind(), op.wide(0)?);
        if let Some(function) = entry(BINARY, name) {
            return Ok(vec![function(x, op.wide(1)?)]);
        }
        let primitive = entry(&PRIMITIVE, name).map(|primitive| x.unary(primitive));
        Ok(Vec::from_iter(primitive.or_else(|| entry(UNARY, name).map(|function| function(x)))))
    };
    is_listed.then_some(rule)
}

/// Repeats a value for each channel into the shape of the first result.
pub fn along_channels<'m>(op: &Op<'_, 'm>, vector: Array<'m>) -> Result<Array<'m>> {
    let axis = if op.is_channels_first()? { 1 } else { op.shape().len() - 1 };
    Ok(vector.spread(op.shape(), [axis]))
}

/// Returns the absolute value. StableHLO's own `abs` takes no unsigned integers.
fn magnitude(x: Array) -> Array {
    if x.dtype().is_float() { x.unary("abs") } else { x.compare("LT", 0.0).select(-x, x) }
}

fn is_finite(x: Array) -> Array {
    magnitude(x).compare("LT", f64::INFINITY)
}

fn equality<'m>(op: &Op<'_, 'm>) -> Result<Vec<Array<'m>>> {
    let (a, b) = (op.input(0)?, op.input(1)?);
    // Shapes that do not broadcast are allowed by an attribute, and then give a scalar.
    if op.shape().len() < a.rank().max(b.rank()) {
        return Ok(vec![a.module.scalar(op.outputs[0].dtype, f64::from(op.kind() == "NotEqual"))]);
    }
    Ok(vec![a.compare(if op.kind() == "Equal" { "EQ" } else { "NE" }, b)])
}

fn divide<'m>(op: &Op<'_, 'm>) -> Result<Vec<Array<'m>>> {
    let (a, b) = (op.wide(0)?, op.wide(1)?);
    let is_float = a.dtype().is_float();
    if !is_float && !op.is_known(1) {
        op.check(b.compare("NE", 0.0), "integer division by zero");
    }
    let rest = || a.binary("remainder", b);
    let rounded_up = |rest: Array<'m>| {
        rest.compare("NE", 0.0) & rest.compare("LT", 0.0).compare("NE", b.compare("LT", 0.0))
    };
    Ok(vec![match op.kind() {
        "Mod" | "TruncateMod" => rest(),
        "FloorMod" => rounded_up(rest()).select(rest() + b, rest()),
        "FloorDiv" if is_float => (a / b).unary("floor"),
        "FloorDiv" => rounded_up(rest()).select(a / b - 1.0, a / b),
        "TruncateDiv" if is_float => {
            let quotient = a / b;
            quotient.compare("LT", 0.0).select(quotient.unary("ceil"), quotient.unary("floor"))
        }
        _ => a / b,
    }])
}

fn power<'m>(op: &Op<'_, 'm>) -> Result<Vec<Array<'m>>> {
    let (base, exponent) = (op.wide(0)?, op.wide(1)?);
    // XLA looks at only the low bits of an integer exponent.
    let is_small =
        || op.integers(1).is_ok_and(|all| all.iter().all(|power| (0..64).contains(power)));
    ensure!(
        base.dtype().is_float() || (op.is_known(1) && is_small()),
        Unimplemented,
        "it is on integers"
    );
    Ok(vec![base.binary("power", exponent)])
}

/// Zero for a denormal. A compiler does not flush the constants that it folds.
fn flushed(x: Array) -> Array {
    let least = if x.dtype() == DType::F64 { f64::MIN_POSITIVE } else { f32::MIN_POSITIVE.into() };
    magnitude(x).compare("LT", least).select(x.like(0.0), x)
}
