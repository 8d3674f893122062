//! The fused ops of speech models: WAV files, spectrograms and cepstral coefficients.

use std::f64::consts::PI;

use crate::error::{Result, bail, ensure};
use crate::graph::RowRule;
use crate::kernels::base::{Kernel, Registry, Setup, dims, kernel, kernel_with_outputs};
use crate::tensor::{DType, Tensor};

pub fn register(ops: &mut Registry) {
    ops.add("DecodeWav", 1, decode_wav).outputs(&["audio", "sample_rate"]).data_dependent_shape();
    #[cfg(feature = "fft")]
    ops.add("AudioSpectrogram", 1, spectrogram);
    ops.add("Mfcc", 2, cepstrum).keeps_rows_apart(RowRule::BATCH);
}

/// The contents of the first chunk of that name, if it is whole.
fn chunk<'a>(mut chunks: &'a [u8], wanted: &[u8; 4]) -> Option<&'a [u8]> {
    loop {
        let (name, rest) = chunks.split_first_chunk::<4>()?;
        let (len, rest) = rest.split_first_chunk()?;
        let len = u32::from_le_bytes(*len) as usize;
        if name == wanted {
            return rest.get(..len);
        }
        chunks = rest.get(len.next_multiple_of(2)..)?;
    }
}

fn decode_wav(setup: &Setup) -> Result<Kernel> {
    let desired = |name| setup.get_or(name, -1i64).map(|count| usize::try_from(count).ok());
    let (channels, samples) = (desired("desired_channels")?, desired("desired_samples")?);
    kernel_with_outputs(move |args, cx| {
        let [file] = args[0].as_slice::<Vec<u8>>()? else {
            bail!(InvalidArgument, "expected one string")
        };
        cx.spend(file.len())?;
        let is_wav = file.starts_with(b"RIFF") && file.get(8..12) == Some(b"WAVE");
        let parts = is_wav.then(|| [b"fmt ", b"data"].map(|name| chunk(&file[12..], name)));
        let Some([Some(format), Some(data)]) = parts else {
            bail!(InvalidArgument, "the contents are not a whole WAV file")
        };
        let &[1, 0, low, high, a, b, c, d, _, _, _, _, _, _, 16, 0, ..] = format else {
            bail!(InvalidArgument, "the WAV file is not in 16-bit PCM")
        };
        let (stored, data) = (usize::from(u16::from_le_bytes([low, high])), data.as_chunks().0);
        ensure!(stored > 0, "the WAV file has no channels");
        let (samples, channels) =
            (samples.unwrap_or(data.len() / stored), channels.unwrap_or(stored));
        // More samples are silent, and more channels repeat the last.
        let value = |at: usize| {
            let frame = data.chunks_exact(stored).nth(at / channels);
            let level =
                frame.map(|frame| i16::from_le_bytes(frame[(at % channels).min(stored - 1)]));
            f32::from(level.unwrap_or(0)) / 32768.0
        };
        let audio = cx.collect(&[samples, channels], (0..).map(value))?;
        Ok([audio, Tensor::scalar(i32::from_le_bytes([a, b, c, d]))].into_iter().collect())
    })
}

#[cfg(feature = "fft")]
fn spectrogram(setup: &Setup) -> Result<Kernel> {
    use std::f64::consts::TAU;

    use rustfft::FftDirection::Forward;

    use super::rows::transform_rows;
    use crate::kernels::math::complex::Double;

    let (width, stride): (usize, usize) = (setup.get("window_size")?, setup.get("stride")?);
    ensure!(
        (2..1 << 30).contains(&width) && stride > 0,
        "the window or its stride is out of range"
    );
    let (is_squared, len) = (setup.get_or("magnitude_squared", false)?, width.next_power_of_two());
    kernel(move |args, cx| {
        let ([samples, channels], x) = (dims(&args[0])?, args[0].as_slice::<f32>()?);
        let frames = samples.checked_sub(width).map_or(0, |rest| 1 + rest / stride);
        let mut z = cx.allocate(DType::Complex128, &[channels, frames, len])?;
        cx.fill(z.words_mut::<Double>(), 1, 16, &|start, z| {
            for (z, at) in z.iter_mut().zip(start..) {
                let (channel, frame, tap) = (at / len / frames, at / len % frames, at % len);
                let hann = 0.5 - 0.5 * (TAU * tap as f64 / width as f64).cos();
                let sample = || f64::from(x[(frame * stride + tap) * channels + channel]);
                *z = if tap < width { hann * sample() } else { 0.0 }.into();
            }
        })?;
        let z = transform_rows(cx, z, Forward)?;
        let kept = z.words::<Double>().chunks(len).flat_map(|row| &row[..=len / 2]);
        let size = |z: &Double| if is_squared { z.norm_sqr() } else { z.norm_sqr().sqrt() } as f32;
        cx.collect(&[channels, frames, len / 2 + 1], kept.map(size))
    })
}

fn mel(frequency: f64) -> f64 {
    1127.0 * (frequency / 700.0).ln_1p()
}

fn cepstrum(setup: &Setup) -> Result<Kernel> {
    let low = f64::from(setup.get_or("lower_frequency_limit", 20f32)?);
    let high = f64::from(setup.get_or("upper_frequency_limit", 4000f32)?);
    let bands = setup.get_or("filterbank_channel_count", 40usize)?;
    let count = setup.get_or("dct_coefficient_count", 13usize)?;
    ensure!(0.0 <= low && low < high, "there are no frequencies from {low} to {high}");
    ensure!((1..=bands).contains(&count), "{bands} bands cannot give {count} coefficients");
    kernel(move |args, cx| {
        let ([channels, frames, bins], rate) = (dims(&args[0])?, args[1].integer()?);
        ensure!(bins > 1 && rate > 0, "expected two or more bins, and a positive sample rate");
        let hertz = 0.5 * rate as f64 / (bins - 1) as f64;
        let used = (1.5 + low / hertz) as usize..=(high / hertz) as usize;
        ensure!(*used.end() < bins, "upper_frequency_limit is above half the sample rate");
        let (x, mut sums) = (args[0].as_slice::<f32>()?, cx.allocate(DType::F64, &[bands])?);
        let mut out = cx.allocate(DType::F32, &[channels, frames, count])?;
        cx.spend(out.len().saturating_mul(bands).saturating_add(x.len()).saturating_mul(20))?;
        let (sums, spacing) =
            (sums.words_mut::<f64>(), (mel(high) - mel(low)) / (bands + 1) as f64);
        let progress = cx.progress();
        for (out, powers) in out.words_mut::<f32>().chunks_mut(count).zip(x.chunks(bins)) {
            progress.advance(20 * bins)?;
            sums.fill(0.0);
            // Each bin is shared between the bands whose centres lie on either side of it.
            for bin in used.clone() {
                let place = (mel(bin as f64 * hertz) - mel(low)) / spacing;
                let (above, share) = (place as usize, place.fract());
                for (band, share) in [(above, share), (above.wrapping_sub(1), 1.0 - share)] {
                    if let Some(sum) = sums.get_mut(band) {
                        *sum += share * f64::from(powers[bin]).sqrt();
                    }
                }
            }
            sums.iter_mut().for_each(|sum| *sum = if *sum < 1e-12 { 1e-12 } else { *sum }.ln());
            for (order, out) in out.iter_mut().enumerate() {
                progress.advance(20 * bands)?;
                let wave = |band| (order as f64 * PI / bands as f64 * (band as f64 + 0.5)).cos();
                let total: f64 = sums.iter().enumerate().map(|(band, sum)| sum * wave(band)).sum();
                *out = (total * (2.0 / bands as f64).sqrt()) as f32;
            }
        }
        Ok(out)
    })
}
