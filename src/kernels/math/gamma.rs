//! The gamma function's logarithm and its derivatives, and the zeta function that gives the
//! derivatives.

use std::f64::consts::PI;

use super::broadcast::in_doubles;
use crate::kernels::base::Registry;

/// The Bernoulli numbers B2, B4 and so on.
const BERNOULLI: [f64; 10] = [
    1.0 / 6.0,
    -1.0 / 30.0,
    1.0 / 42.0,
    -1.0 / 30.0,
    5.0 / 66.0,
    -691.0 / 2730.0,
    7.0 / 6.0,
    -3617.0 / 510.0,
    43867.0 / 798.0,
    -174611.0 / 330.0,
];
/// From this argument on, the series in the Bernoulli numbers are exact to rounding.
const FAR: f64 = 12.0;

pub fn register(ops: &mut Registry) {
    ops.add_plain("Lgamma", 1, |args, cx| in_doubles(cx, [&args[0]], 40, &|[x]| libm::lgamma(x)))
        .elementwise();
    ops.add_plain("Digamma", 1, |args, cx| {
        in_doubles(cx, [&args[0]], 80, &|[x]| if x == 0.0 { f64::NEG_INFINITY } else { digamma(x) })
    })
    .elementwise();
    ops.add_plain("Zeta", 2, |args, cx| {
        in_doubles(cx, [&args[0], &args[1]], 500, &|[x, q]| zeta(x, q))
    })
    .elementwise();
    ops.add_plain("Polygamma", 2, |args, cx| {
        in_doubles(cx, [&args[0], &args[1]], 500, &|[n, x]| polygamma(n, x))
    })
    .elementwise();
}

fn is_whole(x: f64) -> bool {
    x == x.floor()
}

fn digamma(mut x: f64) -> f64 {
    if x <= 0.0 {
        return if is_whole(x) {
            f64::NAN
        } else {
            digamma(1.0 - x) - PI / (PI * (x - x.round())).tan()
        };
    }
    let mut sum = 0.0;
    while x < FAR {
        (sum, x) = (sum - x.recip(), x + 1.0);
    }
    let (mut power, ratio) = (1.0, (x * x).recip());
    for (bernoulli, k) in BERNOULLI.iter().zip(1..) {
        power *= ratio;
        sum -= bernoulli * power / f64::from(2 * k);
    }
    sum + x.ln() - 0.5 / x
}

fn polygamma(n: f64, x: f64) -> f64 {
    match n {
        0.0 => digamma(x),
        1.0.. if is_whole(n) => (-1f64).powf(n + 1.0) * libm::tgamma(n + 1.0) * zeta(n + 1.0, x),
        _ => f64::NAN,
    }
}

/// The sum of `(q + k)^-x` over all `k` from zero on.
fn zeta(x: f64, mut q: f64) -> f64 {
    if x <= 1.0 || x.is_nan() {
        return if x == 1.0 { f64::INFINITY } else { f64::NAN };
    }
    if q <= 0.0 {
        let (sign, fraction) = ((-1f64).powf(x), q - q.floor());
        return match is_whole(q) {
            true if sign == 1.0 => f64::INFINITY,
            true => f64::NAN,
            // The terms below zero mirror a range of the terms above zero.
            false => zeta(x, fraction) + sign * (zeta(x, q.ceil() - q) - zeta(x, 1.0 - q)),
        };
    }
    let (mut sum, mut term) = (0.0, q.powf(-x));
    while term > f64::EPSILON / 4.0 * sum && q < x + FAR {
        (sum, q) = (sum + term, q + 1.0);
        term = q.powf(-x);
    }
    if q < x + FAR || q.is_infinite() {
        return sum;
    }
    // The Euler-Maclaurin formula gives the rest.
    sum += q.powf(1.0 - x) / (x - 1.0) + term / 2.0;
    term *= x / q / 2.0;
    for (bernoulli, k) in BERNOULLI.iter().zip(1..) {
        sum += bernoulli * term;
        let k = f64::from(2 * k);
        term *= (x + k - 1.0) / q * (x + k) / q / ((k + 1.0) * (k + 2.0));
    }
    sum
}
