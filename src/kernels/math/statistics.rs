//! The special functions of probability distributions.

use std::f64::consts::{FRAC_2_SQRT_PI, SQRT_2, TAU};

use libm::{erf, erfc, lgamma};

use super::broadcast::in_doubles;
use crate::error::ensure;
use crate::graph::RowRule;
use crate::kernels::base::Registry;

/// A sum that has not settled after this many terms is NaN. That takes parameters in the millions.
const MAX_TERMS: u32 = 10_000;
const NEWTON_STEPS: usize = 7;

pub fn register(ops: &mut Registry) {
    ops.add_plain("Erfinv", 1, |args, cx| {
        in_doubles(cx, [&args[0]], 400, &|[y]| inverse_erf(y, 1.0 - y.abs()))
    })
    .elementwise();
    ops.add_plain("Ndtri", 1, |args, cx| {
        in_doubles(cx, [&args[0]], 400, &|[p]| {
            SQRT_2 * inverse_erf(2.0 * p - 1.0, 2.0 * p.min(1.0 - p))
        })
    })
    .elementwise();
    ops.add_plain("BesselI0", 1, |args, cx| {
        in_doubles(cx, [&args[0]], 150, &|[x]| scaled_bessel(0, x.abs()) * x.abs().exp())
    })
    .elementwise();
    ops.add_plain("BesselI1", 1, |args, cx| {
        in_doubles(cx, [&args[0]], 150, &|[x]| {
            scaled_bessel(1, x.abs()).copysign(x) * x.abs().exp()
        })
    })
    .elementwise();
    ops.add_plain("BesselI0e", 1, |args, cx| {
        in_doubles(cx, [&args[0]], 150, &|[x]| scaled_bessel(0, x.abs()))
    })
    .elementwise();
    ops.add_plain("BesselI1e", 1, |args, cx| {
        in_doubles(cx, [&args[0]], 150, &|[x]| scaled_bessel(1, x.abs()).copysign(x))
    })
    .elementwise();
    ops.add_plain("Igamma", 2, |args, cx| {
        in_doubles(cx, [&args[0], &args[1]], 1000, &|[a, x]| {
            if x == 0.0 { 0.0 } else { incomplete_gamma(a, x)[0] }
        })
    })
    .elementwise();
    ops.add_plain("Igammac", 2, |args, cx| {
        in_doubles(cx, [&args[0], &args[1]], 1000, &|[a, x]| incomplete_gamma(a, x)[1])
    })
    .elementwise();
    ops.add_plain("Betainc", 3, |args, cx| {
        let mut shapes = args.iter().map(|x| x.shape()).filter(|shape| !shape.is_empty());
        let first = shapes.next();
        ensure!(
            shapes.all(|shape| Some(shape) == first),
            "the inputs that are not scalars must have the same shape"
        );
        in_doubles(cx, [&args[0], &args[1], &args[2]], 1000, &|[a, b, x]| incomplete_beta(a, b, x))
    })
    .keeps_rows_apart(RowRule::SameShape);
}

/// `tail` is `1 - |y|`, which the caller may know more exactly.
pub fn inverse_erf(y: f64, tail: f64) -> f64 {
    let slope = |x: f64| FRAC_2_SQRT_PI * (-x * x).exp();
    if y.abs() < 0.5 {
        return (0..NEWTON_STEPS).fold(0.0, |x, _| x + (y - erf(x)) / slope(x));
    }
    if (0.0..f64::MIN_POSITIVE).contains(&tail) {
        return f64::INFINITY.copysign(y);
    }
    // Newton's method runs on the logarithm of the tail, which is nearly a parabola.
    let step = |x: f64, _| {
        let reached = erfc(x);
        // Dividing first keeps the step clear of denormals, which would be flushed.
        x + (reached / tail).ln() * (reached / slope(x))
    };
    (0..NEWTON_STEPS).fold((-tail.ln()).sqrt(), step).copysign(y)
}

/// `1 + r(1) + r(1) r(2) + ...`
fn series(ratio: impl Fn(f64) -> f64) -> f64 {
    let (mut sum, mut term) = (1.0, 1.0);
    for k in 1..MAX_TERMS {
        term *= ratio(k.into());
        sum += term;
        if term.abs() <= f64::EPSILON / 4.0 * sum || sum.is_nan() {
            return sum;
        }
    }
    f64::NAN
}

/// `first + a(1) / (b(1) + a(2) / (b(2) + ...))`, by Lentz's method.
fn continued_fraction(first: f64, terms: impl Fn(u32) -> (f64, f64)) -> f64 {
    let nonzero = |x: f64| if x == 0.0 { 1e-300 } else { x };
    let (mut value, mut above, mut below) = (first, first, 0.0);
    for (a, b) in (1..MAX_TERMS).map(terms) {
        (above, below) = (nonzero(b + a / above), nonzero(b + a * below).recip());
        value *= above * below;
        if (above * below - 1.0).abs() <= 2.0 * f64::EPSILON || value.is_nan() {
            return value;
        }
    }
    f64::NAN
}

/// The modified Bessel function of order 0 or 1, times `exp(-x)`.
fn scaled_bessel(order: i32, x: f64) -> f64 {
    let n = f64::from(order);
    if x < 25.0 {
        (x / 2.0).powi(order) * (-x).exp() * series(|k| x * x / (4.0 * k * (k + n)))
    } else {
        series(|k| ((2.0 * k - 1.0).powi(2) - 4.0 * n) / (8.0 * k * x)) / (TAU * x).sqrt()
    }
}

/// The shares of the gamma function's integral that lie below and above `x`.
fn incomplete_gamma(a: f64, x: f64) -> [f64; 2] {
    if !(a > 0.0 && x >= 0.0) {
        return [f64::NAN; 2];
    }
    if x == 0.0 || a.is_infinite() || x.is_infinite() {
        return [f64::from(x > a), f64::from(x.is_finite())];
    }
    let scale = (a * x.ln() - x - lgamma(a)).exp();
    if x < a + 1.0 || x <= a {
        let below = scale / a * series(|k| x / (a + k));
        return [below, 1.0 - below];
    }
    let terms = |k| {
        let k = f64::from(k);
        (k * (a - k), x - a + 2.0 * k + 1.0)
    };
    let above = scale / continued_fraction(x - a + 1.0, terms);
    [1.0 - above, above]
}

fn incomplete_beta(a: f64, b: f64, x: f64) -> f64 {
    let from_zero = |a: f64, b: f64, x: f64| {
        let terms = |k: u32| {
            let m = f64::from(k / 2);
            let top = if k % 2 == 1 { -(a + m) * (a + b + m) } else { m * (b - m) };
            (top * x / ((a + f64::from(k - 1)) * (a + f64::from(k))), 1.0)
        };
        let log_beta = lgamma(a) + lgamma(b) - lgamma(a + b);
        (a * x.ln() + b * (-x).ln_1p() - log_beta).exp() / a / continued_fraction(1.0, terms)
    };
    match (a, b, x) {
        _ if a < 0.0 || b < 0.0 || !(0.0..=1.0).contains(&x) || (a, b) == (0.0, 0.0) => f64::NAN,
        (0.0, ..) => 1.0,
        (_, 0.0, _) => 0.0,
        (.., 0.0 | 1.0) => x,
        // The fraction settles quickly only on the near side of the mean.
        _ if x < (a + 1.0) / (a + b + 2.0) => from_zero(a, b, x),
        _ => 1.0 - from_zero(b, a, 1.0 - x),
    }
}
