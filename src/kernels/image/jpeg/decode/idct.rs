//! Inverse DCTs. They round, wrap and saturate where libjpeg-turbo's vector code does, so that even
//! the absurd coefficients of a damaged file give the same samples.
#![allow(clippy::needless_range_loop)]

use std::num::Wrapping;

use crate::kernels::image::jpeg::blocks::{Group, LANES, Lanes};
use crate::kernels::image::jpeg::tables::ZIGZAG;
use crate::kernels::image::jpeg::vectorized;
use crate::kernels::simd::Simd;

/// The transform for blocks at full size.
#[derive(Clone, Copy, PartialEq)]
pub enum Method {
    /// Arai, Agui and Nakajima's algorithm, in 16 bits.
    Fast,
    /// Loeffler, Ligtenberg and Moschytz's algorithm, in 32 bits.
    Accurate,
}

#[repr(align(64))]
struct Scratch([Lanes; 2]);

/// Turns one component's blocks into squares of samples.
pub struct Idct {
    method: Method,
    side: usize,
    /// What to multiply each coefficient by, row by row.
    factors: [i16; 64],
}

impl Idct {
    /// `side` is 1, 2, 4 or 8, and `steps` is a quantization table.
    pub fn new(method: Method, side: usize, steps: &[u16; 64]) -> Self {
        // The fast transform leaves these scale factors to the dequantization.
        const SCALES: [f64; 8] =
            [1.0, 1.387039845, 1.306562965, 1.175875602, 1.0, 0.785694958, 0.5411961, 0.275899379];
        let factors = std::array::from_fn(|at| {
            let step = u32::from(steps[ZIGZAG[at]]);
            let scale = (SCALES[at / 8] * SCALES[at % 8] * 16384.0 + 0.5) as u32;
            (if (method, side) == (Method::Fast, 8) { (step * scale + 2048) >> 12 } else { step })
                as i16
        });
        Self { method, side, factors }
    }

    /// Writes the samples of a row of blocks to lines that are `stride` apart.
    pub fn run(&self, simd: Simd, groups: &[Group], out: &mut [u8], stride: usize) {
        vectorized(
            simd,
            #[inline(always)]
            || {
                let Scratch([values, middle]) = &mut Scratch([[[0; LANES]; 64]; 2]);
                for (index, group) in groups.iter().enumerate() {
                    let out = &mut out[index * LANES * self.side..];
                    if self.side == 1 {
                        self.averages(group, out);
                        continue;
                    }
                    self.dequantize(group, values);
                    match (self.side, self.method) {
                        (2, _) => quarter_size(values, out, stride),
                        (4, _) => {
                            wrap_flat_blocks(group, &[1, 2, 3, 5, 6, 7], values);
                            separably::<4, Half>(values, middle, out, stride);
                        }
                        (_, Method::Fast) => separably::<8, Fast>(values, middle, out, stride),
                        (_, Method::Accurate) => {
                            wrap_flat_blocks(group, &[1, 2, 3, 4, 5, 6, 7], values);
                            separably::<8, Accurate>(values, middle, out, stride);
                        }
                    }
                }
            },
        );
    }

    #[inline(always)]
    fn dequantize(&self, group: &Group, values: &mut Lanes) {
        for at in 0..64 {
            let (coefficients, factor) = (group.coefficients[ZIGZAG[at]], self.factors[at]);
            values[at] = std::array::from_fn(|lane| coefficients[lane].wrapping_mul(factor));
        }
    }

    #[inline(always)]
    fn averages(&self, group: &Group, out: &mut [u8]) {
        for (out, dc) in out.iter_mut().zip(group.coefficients[0]) {
            let average = (i32::from(dc) * i32::from(self.factors[0]) + 4) >> 3;
            // Only ten bits of the average count.
            *out = to_sample((average as i16) << 6 >> 6);
        }
    }
}

/// A block that has nothing in these rows takes a short cut, which wraps where the pass saturates.
#[inline(always)]
fn wrap_flat_blocks(group: &Group, rows: &[usize], values: &mut Lanes) {
    if values[..8].as_flattened().iter().fold(0, |lost, &x| lost | (x ^ (x << 2 >> 2))) == 0 {
        return;
    }
    for lane in 0..LANES {
        let mut others = rows.iter().flat_map(|row| &ZIGZAG[8 * row..][..8]);
        if others.all(|&k| group.coefficients[k][lane] == 0) {
            values[..8].iter_mut().for_each(|value| value[lane] = value[lane] << 2 >> 2);
        }
    }
}

#[inline(always)]
fn to_sample(value: i16) -> u8 {
    (value.clamp(-128, 127) + 128) as u8
}

/// A transform in one dimension, from eight coefficients to `N` samples.
trait Transform<const N: usize> {
    /// Leaves two bits after the binary point.
    fn column(x: [i16; 8]) -> [i16; N];
    fn row(x: [i16; 8]) -> [i16; N];
}

#[inline(always)]
fn separably<const N: usize, T: Transform<N>>(
    values: &Lanes,
    middle: &mut Lanes,
    out: &mut [u8],
    stride: usize,
) {
    for column in 0..8 {
        for lane in 0..LANES {
            let results = T::column(std::array::from_fn(|row| values[8 * row + column][lane]));
            for row in 0..N {
                middle[8 * row + column][lane] = results[row];
            }
        }
    }
    for row in 0..N {
        let out = out[row * stride..][..LANES * N].as_chunks_mut::<N>().0;
        for lane in 0..LANES {
            let results = T::row(std::array::from_fn(|column| middle[8 * row + column][lane]));
            for column in 0..N {
                out[lane][column] = to_sample(results[column]);
            }
        }
    }
}

struct Fast;

impl Transform<8> for Fast {
    #[inline(always)]
    fn column(x: [i16; 8]) -> [i16; 8] {
        // The factors are in 256ths.
        let times = |x: Wrapping<i16>, factor: i32| {
            Wrapping(((i32::from(x.0 << 2) * (factor << 6)) >> 16) as i16)
        };
        let [x0, x1, x2, x3, x4, x5, x6, x7] = x.map(Wrapping);
        let (sum, difference, outer) = (x0 + x4, x0 - x4, x2 + x6);
        let inner = times(x2 - x6, 362) - outer;
        let even = [sum + outer, difference + inner, difference - inner, sum - outer];
        let (low, high) = (x1 - x7, x5 - x3);
        let shared = times(low + high, 473);
        let first = (x1 + x7) + (x5 + x3);
        let second = times(high, -413) - high + shared - first;
        let third = times((x1 + x7) - (x5 + x3), 362) - second;
        let fourth = shared - times(low, 277) - third;
        butterflies(even, [first, second, third, fourth]).map(|y| y.0)
    }

    #[inline(always)]
    fn row(x: [i16; 8]) -> [i16; 8] {
        Self::column(x).map(|y| y >> 5)
    }
}

#[inline(always)]
fn butterflies<T>([a, b, c, d]: [T; 4], [e, f, g, h]: [T; 4]) -> [T; 8]
where
    T: Copy + std::ops::Add<Output = T> + std::ops::Sub<Output = T>,
{
    [a + e, b + f, c + g, d + h, d - h, c - g, b - f, a - e]
}

/// A number with 13 bits after the binary point, or a few more.
type Fixed = Wrapping<i32>;

#[inline(always)]
fn dot([a, b]: [i16; 2], [p, q]: [i32; 2]) -> Fixed {
    Wrapping(i32::from(a) * p + i32::from(b) * q)
}

#[inline(always)]
fn widen(x: i16, bits: usize) -> Fixed {
    Wrapping(i32::from(x) << bits)
}

#[inline(always)]
fn descale(x: Fixed, bits: usize) -> i32 {
    ((x + Wrapping(1 << (bits - 1))) >> bits).0
}

#[inline(always)]
fn narrow(x: i32) -> i16 {
    x.clamp(i16::MIN.into(), i16::MAX.into()) as i16
}

struct Accurate;

impl Accurate {
    #[inline(always)]
    fn pass([x0, x1, x2, x3, x4, x5, x6, x7]: [i16; 8], bits: usize) -> [i16; 8] {
        let (sum, difference) = (widen(x0.wrapping_add(x4), 13), widen(x0.wrapping_sub(x4), 13));
        let (outer, inner) = (dot([x2, x6], [10703, 4433]), dot([x2, x6], [4433, -10704]));
        let even = [sum + outer, difference + inner, difference - inner, sum - outer];
        let pairs = [x7.wrapping_add(x3), x5.wrapping_add(x1)];
        let (left, right) = (dot(pairs, [-6436, 9633]), dot(pairs, [9633, 6437]));
        let odd = [
            dot([x7, x1], [-7373, 4926]) + right,
            dot([x5, x3], [-20995, 4177]) + left,
            dot([x5, x3], [-4176, -20995]) + right,
            dot([x7, x1], [-4927, -7373]) + left,
        ];
        butterflies(even, odd).map(|y| narrow(descale(y, bits)))
    }
}

impl Transform<8> for Accurate {
    #[inline(always)]
    fn column(x: [i16; 8]) -> [i16; 8] {
        Self::pass(x, 11)
    }

    #[inline(always)]
    fn row(x: [i16; 8]) -> [i16; 8] {
        Self::pass(x, 18)
    }
}

/// Gives the means of neighbouring samples.
struct Half;

impl Half {
    #[inline(always)]
    fn pass([x0, x1, x2, x3, _, x5, x6, x7]: [i16; 8], bits: usize) -> [i16; 4] {
        let (mean, even) = (widen(x0, 14), dot([x2, x6], [15137, -6270]));
        let outer = dot([x1, x3], [20995, 7373]) + dot([x5, x7], [-4926, -4176]);
        let inner = dot([x1, x3], [8697, -17799]) + dot([x5, x7], [11893, -1730]);
        [mean + even + outer, mean - even + inner, mean - even - inner, mean + even - outer]
            .map(|y| narrow(descale(y, bits)))
    }
}

impl Transform<4> for Half {
    #[inline(always)]
    fn column(x: [i16; 8]) -> [i16; 4] {
        Self::pass(x, 12)
    }

    #[inline(always)]
    fn row(x: [i16; 8]) -> [i16; 4] {
        Self::pass(x, 19)
    }
}

/// Gives the means of each quarter of a block. Its first column is not narrowed between passes.
#[inline(always)]
fn quarter_size(values: &Lanes, out: &mut [u8], stride: usize) {
    #[inline(always)]
    fn pass(x0: i32, [x1, x3, x5, x7]: [i16; 4], bits: usize) -> [i32; 2] {
        let odd = dot([x1, x3], [29692, -10426]) + dot([x5, x7], [6967, -5906]);
        [descale(Wrapping(x0 << 15) + odd, bits), descale(Wrapping(x0 << 15) - odd, bits)]
    }
    let mut middle = [[[0; LANES]; 8]; 2];
    for column in [0, 1, 3, 5, 7] {
        for lane in 0..LANES {
            let odd = [1, 3, 5, 7].map(|row| values[8 * row + column][lane]);
            [middle[0][column][lane], middle[1][column][lane]] =
                pass(values[column][lane].into(), odd, 13);
        }
    }
    for (row, middle) in middle.iter().enumerate() {
        let out = out[row * stride..][..2 * LANES].as_chunks_mut().0;
        for lane in 0..LANES {
            let odd = [1, 3, 5, 7].map(|column| narrow(middle[column][lane]));
            out[lane] = pass(middle[0][lane], odd, 20).map(|y| to_sample(narrow(y)));
        }
    }
}
