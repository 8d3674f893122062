//! The ops that encode images. A JPEG file has TensorFlow's bytes, and a PNG file only its pixels.

use png::{BitDepth, ColorType, Compression, Encoder};

use super::jpeg::{self, Settings};
use crate::error::{Result, bail, ensure, error};
use crate::graph::RowRule;
use crate::kernels::base::{Context, Kernel, Registry, Setup, dims, kernel};
use crate::tensor::{DType, Tensor};

pub fn register(ops: &mut Registry) {
    ops.add("EncodePng", 1, png_encoder)
        .keeps_rows_apart(RowRule::InnerAxes { inputs: 1, axes: 3 });
    ops.add("EncodeJpeg", 1, jpeg_encoder);
    ops.add_plain("EncodeJpegVariableQuality", 2, |args, cx| {
        ensure!(args[1].rank() == 0, "expected one quality, got {}", args[1].summary());
        let quality = quality(args[1].integer()?)?;
        to_jpeg(cx, &args[0], &Settings { quality, ..Settings::default() })
    });
}

fn quality(percent: i64) -> Result<u8> {
    ensure!((0..=100).contains(&percent), "the quality {percent} is not from 0 to 100");
    Ok(percent as u8)
}

fn jpeg_encoder(setup: &Setup) -> Result<Kernel> {
    let format = setup.choice("format", &[("", None), ("grayscale", Some(1)), ("rgb", Some(3))])?;
    let default = Settings::default();
    // As in TensorFlow, only the low 16 bits of a density count.
    let density = |name| setup.get_or(name, i64::from(default.density[0])).map(|dots| dots as u16);
    let settings = Settings {
        quality: quality(setup.get_or("quality", default.quality.into())?)?,
        is_progressive: setup.get_or("progressive", default.is_progressive)?,
        optimizes: setup.get_or("optimize_size", default.optimizes)?,
        halves_chroma: setup.get_or("chroma_downsampling", default.halves_chroma)?,
        density_unit: setup.choice("density_unit", &[("in", 1), ("cm", 2)])?,
        density: [density("x_density")?, density("y_density")?],
        xmp: setup.get_or("xmp_metadata", "")?.to_owned(),
    };
    kernel(move |args, cx| {
        let [_, _, channels] = dims(&args[0])?;
        let wanted = format.unwrap_or(channels);
        ensure!(channels == wanted, "the format is for {wanted} channels, not {channels}");
        to_jpeg(cx, &args[0], &settings)
    })
}

fn to_jpeg(cx: &Context, image: &Tensor, settings: &Settings) -> Result<Tensor> {
    let mut file = cx.allocate(DType::String, &[])?;
    file.words_mut()[0] = jpeg::encode(cx, image.as_slice()?, dims(image)?, settings)?;
    Ok(file)
}

fn png_encoder(setup: &Setup) -> Result<Kernel> {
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
