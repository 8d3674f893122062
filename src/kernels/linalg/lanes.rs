//! A few doubles that are computed on together, for loops over rows that are padded to whole groups.

use std::array::from_fn;
use std::hint::black_box;

use bytemuck::{Pod, Zeroable, cast_slice, cast_slice_mut};

pub const LANES: usize = 8;

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(transparent)]
pub struct Lanes([f64; LANES]);

impl Lanes {
    pub const ZERO: Self = Self([0.0; LANES]);

    /// `self - factor * other`
    #[inline(always)]
    pub fn less(self, factor: f64, other: Self) -> Self {
        // Without this barrier, the compiler vectorizes across the groups of a loop, with gathers.
        black_box(());
        Self(from_fn(|lane| self.0[lane] - factor * other.0[lane]))
    }

    /// `self + left * right`
    #[inline(always)]
    pub fn plus(self, left: Self, right: Self) -> Self {
        black_box(());
        Self(from_fn(|lane| self.0[lane] + left.0[lane] * right.0[lane]))
    }

    #[inline(always)]
    pub fn total(self) -> f64 {
        let Self([a, b, c, d, e, f, g, h]) = black_box(self);
        ((a + e) + (c + g)) + ((b + f) + (d + h))
    }
}

/// The groups of a padded row, from that of one element on.
#[inline(always)]
pub fn lanes(row: &[f64], from: usize) -> &[Lanes] {
    &cast_slice(row)[from / LANES..]
}

#[inline(always)]
pub fn lanes_mut(row: &mut [f64], from: usize) -> &mut [Lanes] {
    &mut cast_slice_mut(row)[from / LANES..]
}
