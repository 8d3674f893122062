//! Transposition of 32-bit elements, a square of registers at a time.

use super::Simd;

const SIDE: usize = 8;

impl Simd {
    /// Sets `to[row * to_stride + column]` to `from[column * from_stride + row]`.
    pub fn transpose(
        self,
        from: &[u32],
        from_stride: usize,
        to: &mut [u32],
        to_stride: usize,
        [rows, columns]: [usize; 2],
    ) {
        // A last square overlaps the one before, which is quicker than a part of one.
        let within = |at: usize, len: usize| at.min(len.saturating_sub(SIDE));
        // Two squares down use the whole of each cache line that is read.
        for band in (0..rows).step_by(2 * SIDE) {
            for column in (0..columns).step_by(SIDE) {
                for row in (band..rows.min(band + 2 * SIDE)).step_by(SIDE) {
                    let (row, column) = (within(row, rows), within(column, columns));
                    let (from, to) =
                        (&from[column * from_stride + row..], &mut to[row * to_stride + column..]);
                    match (self, [(rows - row).min(SIDE), (columns - column).min(SIDE)]) {
                        // SAFETY: both of these instruction sets include AVX.
                        #[cfg(target_arch = "x86_64")]
                        (Self::Avx512(_) | Self::Avx2(_), [SIDE, SIDE]) => unsafe {
                            square_avx(from, from_stride, to, to_stride)
                        },
                        // With constant bounds the compiler finds the target's own shuffles.
                        (_, [SIDE, SIDE]) => block(from, from_stride, to, to_stride, [SIDE, SIDE]),
                        (_, size) => block(from, from_stride, to, to_stride, size),
                    }
                }
            }
        }
    }
}

#[inline(always)]
fn block(
    from: &[u32],
    from_stride: usize,
    to: &mut [u32],
    to_stride: usize,
    [rows, columns]: [usize; 2],
) {
    let mut square = [[0; SIDE]; SIDE];
    for column in 0..columns {
        for (row, &value) in square.iter_mut().zip(&from[column * from_stride..][..rows]) {
            row[column] = value;
        }
    }
    for (row, values) in square[..rows].iter().enumerate() {
        to[row * to_stride..][..columns].copy_from_slice(&values[..columns]);
    }
}

#[cfg(target_arch = "x86_64")]
#[target_feature(enable = "avx")]
fn square_avx(from: &[u32], from_stride: usize, to: &mut [u32], to_stride: usize) {
    use std::arch::x86_64::*;

    let half =
        |at: usize| bytemuck::pod_read_unaligned::<__m128>(bytemuck::cast_slice(&from[at..at + 4]));
    for first in [0, 4] {
        // Each register holds a 4x4 problem in each half, and the shuffles keep to their halves.
        let load = |column| {
            _mm256_set_m128(
                half((column + 4) * from_stride + first),
                half(column * from_stride + first),
            )
        };
        let (a, b, c, d) = (load(0), load(1), load(2), load(3));
        let (ab_low, ab_high) = (_mm256_unpacklo_ps(a, b), _mm256_unpackhi_ps(a, b));
        let (cd_low, cd_high) = (_mm256_unpacklo_ps(c, d), _mm256_unpackhi_ps(c, d));
        let rows = [
            _mm256_shuffle_ps::<0x44>(ab_low, cd_low),
            _mm256_shuffle_ps::<0xee>(ab_low, cd_low),
            _mm256_shuffle_ps::<0x44>(ab_high, cd_high),
            _mm256_shuffle_ps::<0xee>(ab_high, cd_high),
        ];
        for (row, values) in (first..).zip(rows) {
            to[row * to_stride..][..SIDE]
                .copy_from_slice(&bytemuck::cast::<_, [u32; SIDE]>(values));
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_instruction_set_matches_the_definition() {
        for simd in Simd::available() {
            for [rows, columns] in [[1, 1], [8, 8], [7, 9], [24, 16], [35, 19]] {
                let (from_stride, to_stride) = (rows + 3, columns + 2);
                let from: Vec<u32> = (1..).take(columns * from_stride).collect();
                let mut to = vec![0; rows * to_stride];
                simd.transpose(&from, from_stride, &mut to, to_stride, [rows, columns]);
                for (at, value) in to.into_iter().enumerate() {
                    let (row, column) = (at / to_stride, at % to_stride);
                    let expected =
                        if column < columns { from[column * from_stride + row] } else { 0 };
                    assert_eq!(value, expected, "{} {rows}x{columns}", simd.name());
                }
            }
        }
    }
}
