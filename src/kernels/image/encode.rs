//! `EncodePng`. Its files have TensorFlow's pixels, in other bytes.

use png::{BitDepth, ColorType, Compression, Encoder};

use crate::error::{Result, bail, ensure, error};
use crate::kernels::base::{Kernel, Registry, Setup, kernel};
use crate::tensor::DType;

pub fn register(ops: &mut Registry) {
    ops.add("EncodePng", 1, encoder);
}

fn encoder(setup: &Setup) -> Result<Kernel> {
    let compression = match setup.get_or("compression", -1i64)? {
        0 => Compression::NoCompression,
        1..=3 => Compression::Fast,
        -1 | 4..=6 => Compression::Balanced,
        7..=9 => Compression::High,
        level => bail!(InvalidArgument, "there is no compression level {level}"),
    };
    kernel(move |args, cx| {
        use ColorType::*;
        let Some((batch, &[height, width, channels @ 1..=4])) = args[0].shape().split_last_chunk()
        else {
            bail!(InvalidArgument, "expected images of one to four channels")
        };
        let fits = [height, width].iter().all(|size| (1..1 << 31).contains(size));
        ensure!(fits, "a PNG image cannot be {height} by {width}");
        let (depth, size) = match args[0].dtype() {
            DType::U8 => (BitDepth::Eight, 1),
            DType::U16 => (BitDepth::Sixteen, 2),
            dtype => bail!(InvalidArgument, "a PNG image cannot be {dtype}"),
        };
        let (bytes, mut files) = (args[0].raw()?, cx.allocate(DType::String, batch)?);
        cx.spend(bytes.len().saturating_add(files.len() << 10).saturating_mul(32))?;
        let _room = cx.reserve(3 * bytes.len())?;
        let images = bytes.chunks(height * width * channels * size);
        for (file, image) in files.words_mut::<Vec<u8>>().iter_mut().zip(images) {
            let mut encoder = Encoder::new(file, width as u32, height as u32);
            encoder.set_color([Grayscale, GrayscaleAlpha, Rgb, Rgba][channels - 1]);
            encoder.set_depth(depth);
            encoder.set_compression(compression);
            let samples = image.chunks(size).flat_map(|sample| sample.iter().rev().copied());
            let written = encoder.write_header().and_then(|mut writer| {
                writer.write_image_data(&Vec::from_iter(samples)).and_then(|()| writer.finish())
            });
            written.map_err(|cause| error!(InvalidArgument, "cannot encode the image: {cause}"))?;
        }
        Ok(files)
    })
}
