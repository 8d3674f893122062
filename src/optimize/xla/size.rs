//! Integers that are known only as polynomials in other integers, such as the batch size.
//!
//! JAX spells out arithmetic on sizes at every op. Doing that arithmetic here shows which sizes are
//! equal, so that a slice that takes a whole axis or a reshape that moves nothing costs nothing.

use std::cmp::Ordering;
use std::collections::BTreeMap;
use std::ops::{Add, Mul, Sub};

use crate::optimize::writer::Value;
use crate::tensor::DType;

/// A polynomial with more terms, or of a higher degree, is not worth following.
const MAX_TERMS: usize = 8;

/// An integer with no rank, which only a run can give.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct Symbol {
    pub value: Value,
    pub dtype: DType,
    /// The integer is the size of an axis, and so is not negative.
    pub is_dimension: bool,
}

impl Ord for Symbol {
    fn cmp(&self, other: &Self) -> Ordering {
        let key = |symbol: &Self| (symbol.value.position(), symbol.is_dimension);
        key(self).cmp(&key(other))
    }
}

impl PartialOrd for Symbol {
    fn partial_cmp(&self, other: &Self) -> Option<Ordering> {
        Some(self.cmp(other))
    }
}

/// Each product of symbols, in order, with its coefficient. No coefficient is zero.
#[derive(Clone, Default, PartialEq)]
pub struct Size(BTreeMap<Vec<Symbol>, i64>);

impl Size {
    fn from_terms(terms: impl IntoIterator<Item = (Vec<Symbol>, i64)>) -> Self {
        let mut sum = BTreeMap::new();
        for (mut symbols, factor) in terms {
            symbols.sort_unstable();
            let total: &mut i64 = sum.entry(symbols).or_default();
            *total = total.wrapping_add(factor);
        }
        sum.retain(|_, factor| *factor != 0);
        Self(sum)
    }

    pub fn terms(&self) -> impl DoubleEndedIterator<Item = (&[Symbol], i64)> {
        self.0.iter().map(|(symbols, &factor)| (&symbols[..], factor))
    }

    fn constant_term(&self) -> i64 {
        self.0.get(&[][..]).copied().unwrap_or(0)
    }

    pub fn known(&self) -> Option<i64> {
        self.0.keys().all(Vec::is_empty).then(|| self.constant_term())
    }

    pub fn is(&self, number: i64) -> bool {
        self.known() == Some(number)
    }

    pub fn as_symbol(&self) -> Option<Symbol> {
        match Vec::from_iter(self.terms())[..] {
            [(&[symbol], 1)] => Some(symbol),
            _ => None,
        }
    }

    /// Whether the size follows from the sizes of axes alone.
    pub fn is_of_dimensions(&self) -> bool {
        self.0.keys().flatten().all(|symbol| symbol.is_dimension)
    }

    /// Whether the size is at least `other` in every run.
    pub fn is_at_least(&self, other: &Self) -> bool {
        if self == other {
            return true;
        }
        if let (Some(own), Some(other)) = (self.known(), other.known()) {
            return own >= other;
        }
        // Arithmetic on data may wrap.
        let excess = self - other;
        self.is_of_dimensions()
            && other.is_of_dimensions()
            && excess.0.values().all(|&factor| factor > 0)
    }

    pub fn is_large(&self) -> bool {
        self.0.len() > MAX_TERMS || self.0.keys().any(|symbols| symbols.len() > MAX_TERMS)
    }

    /// The quotient, if the divisor is positive and divides every coefficient.
    pub fn exact_quotient(&self, divisor: i64) -> Option<Self> {
        (divisor > 0 && self.0.values().all(|factor| factor % divisor == 0)).then(|| {
            Self::from_terms(self.terms().map(|(it, factor)| (it.into(), factor / divisor)))
        })
    }
}

impl From<i64> for Size {
    fn from(number: i64) -> Self {
        Self::from_terms([(Vec::new(), number)])
    }
}

impl From<Symbol> for Size {
    fn from(symbol: Symbol) -> Self {
        Self::from_terms([(vec![symbol], 1)])
    }
}

impl Add for &Size {
    type Output = Size;

    fn add(self, other: Self) -> Size {
        Size::from_terms(self.0.clone().into_iter().chain(other.0.clone()))
    }
}

impl Sub for &Size {
    type Output = Size;

    fn sub(self, other: Self) -> Size {
        self + &(other * -1)
    }
}

impl Mul for &Size {
    type Output = Size;

    fn mul(self, other: Self) -> Size {
        Size::from_terms(self.terms().flat_map(|(left, a)| {
            other.terms().map(move |(right, b)| ([left, right].concat(), a.wrapping_mul(b)))
        }))
    }
}

impl Add<i64> for &Size {
    type Output = Size;

    fn add(self, number: i64) -> Size {
        self + &Size::from(number)
    }
}

impl Mul<i64> for &Size {
    type Output = Size;

    fn mul(self, number: i64) -> Size {
        self * &Size::from(number)
    }
}
