//! Arithmetic on two tensors.

use num_traits::{PrimInt, WrappingSub};

use super::broadcast::{SliceFn, broadcast, zip};
use super::complex::{self, Double};
use crate::error::{Result, bail, ensure};
use crate::graph::RowRule;
use crate::kernels::array::add_lists;
use crate::kernels::base::{
    ANY, Args, COMPLEX, Context, Number, Registry, broadcast_shape, flushed, kernel, same_dtype,
    with_wide,
};
use crate::tensor::{DType, Tensor, element_count};

/// An arithmetic op, as a loop for each wide type that it takes.
#[derive(Clone, Copy)]
pub struct Binary {
    floats: Option<FloatSliceFns>,
    integers: Option<IntegerSliceFns>,
    complex: Option<SliceFn<Double, Double>>,
    /// Vets the right operand of the integer form.
    check: fn(&Context, &Tensor) -> Result<()>,
    work: usize,
}

/// The `f32` loop of a [`Binary`], and the work of one element.
#[derive(Clone, Copy)]
pub struct FloatLoop {
    pub run: SliceFn<f32, f32>,
    pub work: usize,
}

type FloatSliceFns = (SliceFn<f32, f32>, SliceFn<f64, f64>);
type IntegerSliceFns = (SliceFn<i32, i32>, SliceFn<i64, i64>, SliceFn<u64, u64>);

/// Makes a [`SliceFn`] of a function of two values. Each use gets its own type.
macro_rules! run {
    ($f:expr) => {
        |simd, left, right, out| {
            use $crate::kernels::math::{binary::by_value, broadcast::zip};
            zip(simd, left, right, out, by_value($f))
        }
    };
}

#[inline(always)]
pub fn by_value<T: Copy>(f: impl Fn(T, T) -> T) -> impl Fn(&T, &T) -> T {
    #[inline(always)]
    move |a, b| f(*a, *b)
}

macro_rules! floats {
    (|$a:ident, $b:ident| $body:expr) => {
        Binary::of_floats((run!(|$a: f32, $b: f32| $body), run!(|$a: f64, $b: f64| $body)))
    };
}

macro_rules! integers {
    (|$a:ident, $b:ident| $body:expr) => {
        Binary::of_integers((
            run!(|$a: i32, $b: i32| $body),
            run!(|$a: i64, $b: i64| $body),
            run!(|$a: u64, $b: u64| $body),
        ))
    };
}

macro_rules! numbers {
    ($($function:tt)+) => { both(floats!($($function)+), integers!($($function)+)) };
}

pub(super) use {floats, integers, run};

pub const fn both(floats: Binary, integers: Binary) -> Binary {
    Binary { floats: floats.floats, ..integers }
}

const NONE: Binary =
    Binary { floats: None, integers: None, complex: None, check: |_, _| Ok(()), work: 1 };

pub const ADD: Binary = numbers!(|a, b| a.plus(b)).on_complex(run!(|a, b| a + b));
pub const MUL: Binary = numbers!(|a, b| a.times(b)).on_complex(run!(|a, b| a * b));
pub const SUB: Binary =
    both(floats!(|a, b| a - b), integers!(|a, b| a.wrapping_sub(b))).on_complex(run!(|a, b| a - b));
pub const DIV: Binary = division(floats!(|a, b| a / b), integers!(|a, b| a.wrapping_div(b)))
    .on_complex(run!(complex::divide));
pub const SQUARED_DIFFERENCE: Binary =
    both(floats!(|a, b| (a - b) * (a - b)), integers!(|a, b| a.wrapping_sub(b).wrapping_pow(2)));
pub const MAXIMUM: Binary = numbers!(|a, b| a.larger(b));
pub const MINIMUM: Binary = numbers!(|a, b| a.smaller(b));

/// A division: its integer form refuses a zero divisor.
const fn division(floats: Binary, integers: Binary) -> Binary {
    Binary { check: no_zeros, work: 2, ..both(floats, integers) }
}

/// The ops that are nothing but a [`Binary`].
fn table() -> impl Iterator<Item = (&'static str, Binary)> {
    let truncating = integers!(|a, b| a.wrapping_div(b));
    let rem = division(floats!(|a, b| a % b), integers!(|a, b| a.wrapping_rem(b)));
    let table = [
        ("Sub", SUB),
        ("Mul", MUL),
        ("SquaredDifference", SQUARED_DIFFERENCE),
        ("Maximum", MAXIMUM),
        ("Minimum", MINIMUM),
        ("Div", DIV),
        ("RealDiv", DIV),
        ("TruncateDiv", division(floats!(|a, b| (a / b).trunc()), truncating)),
        (
            "FloorDiv",
            division(
                floats!(|a, b| (a / b).floor()),
                integers!(|a, b| floor_quotient(a.wrapping_div(b), a.wrapping_rem(b), b)),
            ),
        ),
        ("Mod", rem),
        ("TruncateMod", rem),
        (
            "FloorMod",
            division(
                floats!(|a, b| floor_remainder(a % b, b)),
                integers!(|a, b| floor_remainder(a.wrapping_rem(b), b)),
            ),
        ),
        (
            "DivNoNan",
            floats!(|a, b| if b == 0.0 { 0.0 } else { a / b })
                .on_complex(run!(complex::divide_or_zero)),
        ),
        (
            "MulNoNan",
            floats!(|a, b| if b == 0.0 { 0.0 } else { a * b }).on_complex(run!(|a, b| if b
                == Double::ZERO
            {
                b
            } else {
                a * b
            })),
        ),
        ("Xdivy", floats!(|a, b| if a == 0.0 { 0.0 } else { a / b })),
        ("Xlogy", floats!(|a, b| if a == 0.0 { 0.0 } else { a * flushed(b).ln() }).costing(16)),
        ("Xlog1py", floats!(|a, b| if a == 0.0 { 0.0 } else { a * b.ln_1p() }).costing(16)),
        ("Atan2", floats!(|a, b| a.atan2(b)).costing(20)),
        ("BitwiseAnd", integers!(|a, b| a & b)),
        ("BitwiseOr", integers!(|a, b| a | b)),
        ("BitwiseXor", integers!(|a, b| a ^ b)),
    ];
    table.into_iter()
}

pub fn register(ops: &mut Registry) {
    for (name, op) in table() {
        ops.add(name, 2, move |_| kernel(move |args, cx| op.apply(cx, &args[0], &args[1])))
            .elementwise();
        if op.complex.is_none() {
            ops.lack_dtypes(COMPLEX, &[name]);
        }
    }
    ops.add_plain("Add", 2, add).elementwise();
    ops.add_plain("AddV2", 2, add).elementwise();
    ops.add_plain("AddN", 1..=ANY, add_n).keeps_rows_apart(RowRule::SameShape);
    ops.add_plain("AccumulateNV2", 1..=ANY, add_n)
        .hints(&["shape"])
        .keeps_rows_apart(RowRule::SameShape);
    ops.add_plain("Cross", 2, cross).keeps_rows_apart(RowRule::InnerAxes { inputs: 2, axes: 1 });
    ops.add_plain("Pow", 2, |args, cx| power(Some(&args[1])).apply(cx, &args[0], &args[1]))
        .elementwise();
    ops.add_plain("ClipByValue", 3, |args, cx| {
        let fits = |bound: &Tensor| bound.rank() == 0 || bound.shape() == args[0].shape();
        ensure!(
            fits(&args[1]) && fits(&args[2]),
            "each bound must be a scalar or have the input's shape"
        );
        MAXIMUM.apply(cx, &MINIMUM.apply(cx, &args[0], &args[2])?, &args[1])
    })
    .keeps_rows_apart(RowRule::SameShape);
    ops.lack_dtypes(COMPLEX, &["ClipByValue", "Pow"]);
}

impl Binary {
    /// The op of that name, given its right operand if that is known.
    pub fn named(op: &str, right: Option<&Tensor>) -> Option<Self> {
        match op {
            "Add" | "AddV2" => Some(ADD),
            "Pow" => Some(power(right)),
            _ => table().find(|(name, _)| *name == op).map(|(_, op)| op),
        }
    }

    pub fn float_loop(&self) -> Option<FloatLoop> {
        self.floats.map(|(run, _)| FloatLoop { run, work: self.work })
    }

    pub(super) const fn of_floats(runs: FloatSliceFns) -> Self {
        Self { floats: Some(runs), ..NONE }
    }

    pub(super) const fn of_integers(runs: IntegerSliceFns) -> Self {
        Self { integers: Some(runs), ..NONE }
    }

    pub(super) const fn costing(self, work: usize) -> Self {
        Self { work, ..self }
    }

    const fn on_complex(self, run: SliceFn<Double, Double>) -> Self {
        Self { complex: Some(run), ..self }
    }

    pub fn apply(&self, cx: &Context, a: &Tensor, b: &Tensor) -> Result<Tensor> {
        same_dtype(a, b)?;
        let dtype = a.dtype();
        if let (DType::F32, Some((run, _))) = (dtype, self.floats) {
            return broadcast(cx, a, b, self.work, run);
        }
        if let (DType::I32, Some((run, _, _)), false) = (dtype, self.integers, a.is_empty()) {
            return (self.check)(cx, b).and_then(|()| broadcast(cx, a, b, self.work, run));
        }
        if let (true, Some(run)) = (dtype.is_complex(), self.complex) {
            let (a, b) = (complex::doubles(cx, a)?, complex::doubles(cx, b)?);
            return cx.cast(broadcast(cx, &a, &b, 4 * self.work, run)?, dtype);
        }
        let (a, b) = (&*cx.widen(a)?, &*cx.widen(b)?);
        if dtype.is_integer() && !a.is_empty() {
            (self.check)(cx, b)?;
        }
        let wide = match (a.dtype(), self.floats, self.integers) {
            (DType::F32, Some((run, _)), _) => broadcast(cx, a, b, self.work, run),
            (DType::F64, Some((_, run)), _) => broadcast(cx, a, b, self.work, run),
            (DType::I32, _, Some((run, _, _))) => broadcast(cx, a, b, self.work, run),
            (DType::I64, _, Some((_, run, _))) => broadcast(cx, a, b, self.work, run),
            (DType::U64, _, Some((_, _, run))) => broadcast(cx, a, b, self.work, run),
            _ => bail!(Unimplemented, "dtype {dtype} is not supported by this op"),
        };
        cx.cast(wide?, dtype)
    }
}

fn no_zeros(cx: &Context, divisor: &Tensor) -> Result<()> {
    cx.spend(divisor.len())?;
    ensure!(
        !with_wide!(divisor.dtype(), T => divisor.words().contains(&T::ZERO)),
        "integer division by zero"
    );
    Ok(())
}

fn no_negatives(cx: &Context, exponent: &Tensor) -> Result<()> {
    fn any_negative<T: Number>(values: &[T]) -> bool {
        values.iter().any(|&value| value < T::ZERO)
    }
    cx.spend(exponent.len())?;
    let negative = with_wide!(exponent.dtype(), T => any_negative::<T>(exponent.words()));
    ensure!(!negative, "integers cannot be raised to negative powers");
    Ok(())
}

/// Whether truncation rounded the quotient up: the remainder and the divisor differ in sign.
fn rounded_up<T: Number>(remainder: T, divisor: T) -> bool {
    remainder != T::ZERO && (remainder < T::ZERO) != (divisor < T::ZERO)
}

fn floor_quotient<T: Number + WrappingSub>(quotient: T, remainder: T, divisor: T) -> T {
    if rounded_up(remainder, divisor) { quotient.wrapping_sub(&T::ONE) } else { quotient }
}

fn floor_remainder<T: Number>(remainder: T, divisor: T) -> T {
    if rounded_up(remainder, divisor) { remainder.plus(divisor) } else { remainder }
}

fn add(args: &mut Args, cx: &Context) -> Result<Tensor> {
    let (a, b) = (&args[0], &args[1]);
    if (a.dtype(), b.dtype()) == (DType::String, DType::String) {
        let len = element_count(&broadcast_shape(a.shape(), b.shape())?)?;
        [a, b].into_iter().try_for_each(|side| cx.afford_repeats(side, len))?;
        return broadcast::<Vec<u8>, Vec<u8>>(cx, a, b, 32, |simd, a, b, out| {
            zip(simd, a, b, out, |a, b| [&a[..], b].concat())
        });
    }
    ADD.apply(cx, a, b)
}

fn add_n(args: &mut Args, cx: &Context) -> Result<Tensor> {
    args.iter().skip(1).try_fold(args[0].clone(), |sum, term| {
        ensure!(sum.shape() == term.shape(), "all inputs must have the same shape");
        if sum.dtype() == DType::Variant {
            return add_lists(cx, &sum, term, 0);
        }
        let next = ADD.apply(cx, &sum, term);
        cx.release(sum);
        next
    })
}

fn cross(args: &mut Args, cx: &Context) -> Result<Tensor> {
    let (a, b) = (&args[0], &args[1]);
    ensure!(
        a.shape() == b.shape() && a.shape().last() == Some(&3),
        "expected two tensors of one shape that ends in 3"
    );
    same_dtype(a, b)?;
    let turned = |x: &Tensor, by: usize| {
        let (x, sources) = (cx.widen(x)?, (0..x.len()).map(|at| at / 3 * 3 + (at + by) % 3));
        with_wide!(x.dtype(), T => cx.collect(x.shape(), sources.map(|at| x.words::<T>()[at])))
    };
    let product = |left, right| MUL.apply(cx, &turned(a, left)?, &turned(b, right)?);
    cx.cast(SUB.apply(cx, &product(1, 2)?, &product(2, 1)?)?, a.dtype())
}

fn power(exponent: Option<&Tensor>) -> Binary {
    fn integer_power<T: Number + PrimInt>(mut base: T, mut exponent: T) -> T {
        let mut power = T::ONE;
        while exponent > T::ZERO {
            if exponent & T::ONE == T::ONE {
                power = power.times(base);
            }
            (base, exponent) = (base.times(base), exponent >> 1);
        }
        power
    }
    // Squares and cubes, as in variances and GELU, are common, and far cheaper as multiplications.
    match exponent.filter(|it| it.dtype() == DType::F32).map(Tensor::words::<f32>) {
        Some([2.0]) => floats!(|a, _b| a * a),
        Some([3.0]) => floats!(|a, _b| a * a * a),
        _ => Binary {
            check: no_negatives,
            work: 20,
            ..both(floats!(|a, b| flushed(a).powf(b)), integers!(|a, b| integer_power(a, b)))
        },
    }
}
