//! From pixels to quantized coefficients.
#![allow(clippy::needless_range_loop)]

use crate::kernels::image::jpeg::blocks::{Grid, Group, LANES, Lanes};
use crate::kernels::image::jpeg::frame::Frame;
use crate::kernels::image::jpeg::tables::ZIGZAG;
use crate::kernels::image::jpeg::{luma, vectorized};
use crate::kernels::simd::Simd;

/// One component's blocks. `steps` is its quantization table, row by row.
pub fn analyse(
    simd: Simd,
    frame: &Frame,
    pixels: &[u8],
    component: usize,
    steps: &[u8; 64],
) -> Grid {
    let ([rows, columns], mut grid) =
        (frame.blocks(component), Grid::new(frame.padded_blocks(component)));
    let width = columns.next_multiple_of(LANES) * 8;
    let mut sampler =
        Sampler { frame, pixels, component, pair: [vec![0; 2 * width], vec![0; 2 * width]] };
    let mut lines = vec![0; 8 * width];
    let reciprocals = steps.map(|step| (1u32 << 20).div_ceil(step.into()));
    vectorized(
        simd,
        #[inline(always)]
        || {
            let mut values = [[0; LANES]; 64];
            for row in 0..rows {
                for (line, y) in lines.chunks_mut(width).zip(8 * row..) {
                    sampler.line(y, line);
                }
                for (group, index) in grid.row_mut(row).iter_mut().zip(0..columns.div_ceil(LANES)) {
                    transform(&lines[8 * LANES * index..], width, &mut values);
                    quantize(&values, steps, &reciprocals, group);
                }
            }
        },
    );
    pad(&mut grid, frame, component);
    grid
}

/// Blocks that only fill up an MCU repeat the DC coefficient before them, which costs least.
fn pad(grid: &mut Grid, frame: &Frame, component: usize) {
    let ([rows, columns], [height, width]) =
        (frame.blocks(component), frame.padded_blocks(component));
    let across = frame.components[component].sampling[1];
    for row in 0..height {
        for column in if row < rows { columns..width } else { 0..width } {
            let before = match row < rows {
                true => [row, column - 1],
                false => [row - 1, (column + 1).next_multiple_of(across) - 1],
            };
            let (dc, mut block) = (grid.dc(before), grid.block([row, column]));
            (1..64).for_each(|k| block.set(k, 0));
            *block.at(0) = dc;
        }
    }
}

struct Sampler<'a> {
    frame: &'a Frame,
    pixels: &'a [u8],
    component: usize,
    pair: [Vec<u8>; 2],
}

impl Sampler<'_> {
    /// A line of the component's samples. The image's last row and column repeat without end.
    #[inline(always)]
    fn line(&mut self, y: usize, out: &mut [u8]) {
        let Self { frame, pixels, component, .. } = *self;
        if frame.components[component].sampling == frame.max_sampling() {
            return convert(frame, pixels, component, y, out);
        }
        let y = y.min(frame.size[0].div_ceil(2) - 1);
        for (line, y) in self.pair.iter_mut().zip(2 * y..) {
            convert(frame, pixels, component, y, line);
        }
        let [upper, lower] = self.pair.each_ref().map(|line| line.as_chunks::<2>().0);
        for (x, ((out, &[a, b]), &[c, d])) in out.iter_mut().zip(upper).zip(lower).enumerate() {
            // Halves are rounded down and up alternately.
            let sum = u16::from(a) + u16::from(b) + u16::from(c) + u16::from(d);
            *out = ((sum + 1 + x as u16 % 2) / 4) as u8;
        }
    }
}

#[inline(always)]
fn convert(frame: &Frame, pixels: &[u8], component: usize, y: usize, out: &mut [u8]) {
    let ([height, width], channels) = (frame.size, frame.components.len());
    let pixels = &pixels[y.min(height - 1) * width * channels..][..width * channels];
    let (inside, beyond) = out.split_at_mut(width);
    let colours = inside.iter_mut().zip(pixels.as_chunks::<3>().0);
    match (channels, component) {
        (1, _) => inside.copy_from_slice(pixels),
        (_, 0) => {
            for (out, &[red, green, blue]) in colours {
                *out = luma(red, green, blue);
            }
        }
        _ => {
            // JFIF's factors for Cb and Cr, in 65536ths.
            let [r, g, b] = [[-11059, -21709, 32768], [32768, -27439, -5329]][component - 1];
            for (out, &[red, green, blue]) in colours {
                let sum = r * i32::from(red) + g * i32::from(green) + b * i32::from(blue);
                *out = ((sum + (128 << 16) + 32767) >> 16) as u8;
            }
        }
    }
    beyond.fill(inside[width - 1]);
}

/// Gives eight times the DCT of each block, row by row.
#[inline(always)]
fn transform(lines: &[u8], stride: usize, values: &mut Lanes<i32>) {
    for row in 0..8 {
        let line = lines[row * stride..][..8 * LANES].as_chunks::<8>().0;
        for lane in 0..LANES {
            let results = pass(std::array::from_fn(|at| i32::from(line[lane][at]) - 128), 11);
            for column in 0..8 {
                values[8 * row + column][lane] = results[column];
            }
        }
    }
    for column in 0..8 {
        for lane in 0..LANES {
            let results = pass(std::array::from_fn(|row| values[8 * row + column][lane]), 15);
            for row in 0..8 {
                values[8 * row + column][lane] = results[row];
            }
        }
    }
}

/// Loeffler, Ligtenberg and Moschytz's transform, with factors in 8192nds, rounded off by `bits`.
#[inline(always)]
fn pass([x0, x1, x2, x3, x4, x5, x6, x7]: [i32; 8], bits: u32) -> [i32; 8] {
    let (ends, middle) = (x0 + x7 + x3 + x4, x1 + x6 + x2 + x5);
    let (outer, inner) = (x0 + x7 - x3 - x4, x1 + x6 - x2 - x5);
    let (a, b, c, d) = (x0 - x7, x1 - x6, x2 - x5, x3 - x4);
    let (left, right) = (9633 * (a + c) - 6436 * (b + d), 6437 * (a + c) + 9633 * (b + d));
    [
        8192 * (ends + middle),
        4926 * a - 7373 * d + right,
        10703 * outer + 4433 * inner,
        4177 * b - 20995 * c + left,
        8192 * (ends - middle),
        -4176 * c - 20995 * b + right,
        4433 * outer - 10704 * inner,
        -4927 * d - 7373 * a + left,
    ]
    .map(|y| (y + (1 << (bits - 1))) >> bits)
}

/// Rounds halves away from zero. Multiplying by a reciprocal of 20 bits is exact in this range.
#[inline(always)]
fn quantize(values: &Lanes<i32>, steps: &[u8; 64], reciprocals: &[u32; 64], group: &mut Group) {
    // Narrow masks fit more lanes in a vector.
    let mut quarters = [[0u16; LANES]; 4];
    for at in 0..64 {
        let (k, half, reciprocal) = (ZIGZAG[at], 4 * u32::from(steps[at]), reciprocals[at]);
        let (mut quantized, mut mask) = ([0; LANES], quarters[k / 16]);
        for lane in 0..LANES {
            let (value, sign) = (values[at][lane], values[at][lane] >> 31);
            let magnitude = ((value.unsigned_abs() + half) / 8 * reciprocal) >> 20;
            quantized[lane] = ((magnitude as i32 ^ sign) - sign) as i16;
        }
        for lane in 0..LANES {
            mask[lane] |= u16::from(quantized[lane] != 0) << (k % 16);
        }
        (group.coefficients[k], quarters[k / 16]) = (quantized, mask);
    }
    for lane in 0..LANES {
        let mask = quarters.iter().rfold(0, |mask, quarter| mask << 16 | u64::from(quarter[lane]));
        group.nonzero[lane] = mask & !1;
    }
}
