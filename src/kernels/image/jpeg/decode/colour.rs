//! Conversion from a file's components to grey or RGB.

use super::segments::Definitions;
use crate::error::{Result, bail};
use crate::kernels::image::jpeg::frame::Frame;
use crate::kernels::image::jpeg::luma;

#[derive(Clone, Copy)]
pub enum Conversion {
    /// The first component is the result.
    Grey,
    GreyToRgb,
    RgbToGrey,
    Rgb,
    YCbCr,
    /// Adobe's programs store how much light each ink leaves, and others how much it takes.
    Cmyk {
        is_inverted: bool,
    },
    Ycck,
}

impl Conversion {
    pub fn new(frame: &Frame, defined: &Definitions, channels: usize) -> Result<Self> {
        let adobe = defined.adobe_transform;
        let named_rgb = frame.components.iter().map(|component| component.id).eq(*b"RGB");
        let is_rgb = !defined.is_jfif && adobe.map_or(named_rgb, |transform| transform == 0);
        Ok(match (frame.components.len(), channels) {
            (3, 1) if is_rgb => Self::RgbToGrey,
            (3, 3) if is_rgb => Self::Rgb,
            (1 | 3, 1) => Self::Grey,
            (1, 3) => Self::GreyToRgb,
            (3, 3) => Self::YCbCr,
            (4, 3) if matches!(adobe, Some(1..)) => Self::Ycck,
            (4, 3) => Self::Cmyk { is_inverted: adobe.is_some() },
            (4, _) => bail!(InvalidArgument, "a JPEG image in CMYK cannot be made grey"),
            (count, _) => bail!(InvalidArgument, "a JPEG image cannot have {count} components"),
        })
    }

    /// Returns how many of the file's components the conversion needs.
    pub fn inputs(self) -> usize {
        match self {
            Self::Grey | Self::GreyToRgb => 1,
            Self::RgbToGrey | Self::Rgb | Self::YCbCr => 3,
            Self::Cmyk { .. } | Self::Ycck => 4,
        }
    }

    /// A pixel passed by value as an array would keep these loops from being vectorized.
    #[inline(always)]
    pub fn apply(self, [first, second, third, fourth]: [&[u8]; 4], out: &mut [u8]) {
        let triples = first.iter().zip(second).zip(third);
        let pixels = out.as_chunks_mut::<3>().0.iter_mut();
        match self {
            Self::Grey => out.copy_from_slice(&first[..out.len()]),
            Self::GreyToRgb => {
                for ([r, g, b], &grey) in pixels.zip(first) {
                    (*r, *g, *b) = (grey, grey, grey);
                }
            }
            Self::RgbToGrey => {
                for (grey, ((&red, &green), &blue)) in out.iter_mut().zip(triples) {
                    *grey = luma(red, green, blue);
                }
            }
            Self::Rgb => {
                for ([r, g, b], ((&red, &green), &blue)) in pixels.zip(triples) {
                    (*r, *g, *b) = (red, green, blue);
                }
            }
            Self::YCbCr => {
                for ([r, g, b], ((&y, &cb), &cr)) in pixels.zip(triples) {
                    (*r, *g, *b) = to_rgb(y, cb, cr);
                }
            }
            Self::Cmyk { is_inverted } => {
                let flip = if is_inverted { 0 } else { u8::MAX };
                for ([r, g, b], (((&c, &m), &y), &k)) in pixels.zip(triples.zip(fourth)) {
                    (*r, *g, *b) = darken(c ^ flip, m ^ flip, y ^ flip, k ^ flip);
                }
            }
            Self::Ycck => {
                for ([r, g, b], (((&y, &cb), &cr), &k)) in pixels.zip(triples.zip(fourth)) {
                    let (red, green, blue) = to_rgb(y, cb, cr);
                    (*r, *g, *b) = darken(!red, !green, !blue, k);
                }
            }
        }
    }
}

/// JFIF's formulas with factors in 65536ths, rounded once. The factors are split to fit 16 bits.
#[inline(always)]
fn to_rgb(y: u8, cb: u8, cr: u8) -> (u8, u8, u8) {
    let (y, cb, cr) = (i16::from(y), i16::from(cb) - 128, i16::from(cr) - 128);
    let rounded = |x: i16, factor: i32| (((i32::from(2 * x) * factor) >> 16) as i16 + 1) >> 1;
    let red = y + cr + rounded(cr, 26345);
    let green = y + ((-92 * cr - 44 * cb + ((151 * cr - 13 * cb) >> 8) + 64) >> 7);
    let blue = y + 2 * cb + rounded(cb, -14942);
    (red.clamp(0, 255) as u8, green.clamp(0, 255) as u8, blue.clamp(0, 255) as u8)
}

#[inline(always)]
fn darken(red: u8, green: u8, blue: u8, light: u8) -> (u8, u8, u8) {
    let scale = |x: u8| (u16::from(x) * u16::from(light) / 255) as u8;
    (scale(red), scale(green), scale(blue))
}
