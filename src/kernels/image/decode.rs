//! The ops that decode images. The file, not the op's name, says what the format is.

use super::{bmp, gif, jpeg, png};
use crate::error::{Result, bail, ensure};
use crate::kernels::array::strided;
use crate::kernels::base::{Context, Kernel, Registry, Setup, dims, kernel, sizes, strides_of};
use crate::kernels::math::MUL;
use crate::tensor::{DType, Tensor};

#[derive(Clone, Copy, Debug, PartialEq)]
enum Format {
    Bmp,
    Gif,
    Jpeg,
    Png,
}

pub fn register(ops: &mut Registry) {
    use Format::*;
    for (name, inputs, formats) in [
        ("DecodeAndCropJpeg", 2, &[Jpeg][..]),
        ("DecodeBmp", 1, &[Bmp]),
        ("DecodeGif", 1, &[Gif, Jpeg, Png]),
        ("DecodeImage", 1, &[Bmp, Gif, Jpeg, Png]),
        ("DecodeJpeg", 1, &[Gif, Jpeg, Png]),
        ("DecodePng", 1, &[Gif, Jpeg, Png]),
    ] {
        // The fraction matters only to truncated files, which are refused.
        ops.add(name, inputs, move |setup| decoder(setup, formats)).hints(&["acceptable_fraction"]);
    }
    ops.add("ExtractJpegShape", 1, |setup| {
        let dtype = setup.get_or("output_type", DType::I32)?;
        kernel(move |args, cx| {
            let shape = jpeg::shape(contents(cx, &args[0])?)?;
            cx.cast(cx.collect(&[3], shape.map(|size| size as i64))?, dtype)
        })
    });
}

fn contents<'a>(cx: &Context, x: &'a Tensor) -> Result<&'a [u8]> {
    ensure!(x.rank() == 0, "expected one string, got {}", x.summary());
    let file = &x.as_slice::<Vec<u8>>()?[0];
    cx.spend(file.len().saturating_mul(8))?;
    Ok(file)
}

fn recognise(file: &[u8]) -> Result<Format> {
    Ok(match file {
        [0xff, 0xd8, 0xff, ..] => Format::Jpeg,
        [0x89, b'P', b'N', b'G', ..] => Format::Png,
        [b'B', b'M', ..] => Format::Bmp,
        [b'G', b'I', b'F', b'8', ..] => Format::Gif,
        [b'R', b'I', b'F', b'F', ..] => bail!(Unimplemented, "WebP images are not supported"),
        _ => bail!(InvalidArgument, "the contents are not a JPEG, PNG, GIF or BMP image"),
    })
}

fn decoder(setup: &Setup, formats: &'static [Format]) -> Result<Kernel> {
    let (channels, dtype) = (setup.get_or("channels", 0usize)?, setup.get_or("dtype", DType::U8)?);
    ensure!(matches!(channels, 0 | 1 | 3 | 4), "channels must be 0, 1, 3 or 4");
    ensure!(
        matches!(dtype, DType::U8 | DType::U16 | DType::F32),
        "images cannot be decoded to {dtype}"
    );
    setup.choice("dct_method", &[("", ()), ("INTEGER_FAST", ()), ("INTEGER_ACCURATE", ())])?;
    for (refused, what) in [
        (setup.get_or("ratio", 1i64)? != 1, "a ratio other than 1"),
        (!setup.get_or("fancy_upscaling", true)?, "fancy_upscaling=false"),
        (setup.get_or("try_recover_truncated", false)?, "try_recover_truncated"),
    ] {
        ensure!(!refused, Unimplemented, "{what} is not supported");
    }
    let (always_frames, is_general) =
        (setup.node.op == "DecodeGif", setup.node.op == "DecodeImage");
    let animate = setup.get_or("expand_animations", true)?;
    let channels = if always_frames { 3 } else { channels };
    kernel(move |args, cx| {
        let file = contents(cx, &args[0])?;
        let format = recognise(file)?;
        ensure!(formats.contains(&format), "this op does not decode the format {format:?}");
        let image = match format {
            Format::Bmp => bmp::decode(cx, file, channels),
            Format::Gif => gif::decode(cx, file, channels, if animate { usize::MAX } else { 1 }),
            Format::Jpeg => jpeg::decode(cx, file, channels),
            Format::Png if dtype == DType::U8 => png::decode(cx, file, channels, dtype),
            Format::Png => png::decode(cx, file, channels, DType::U16),
        }?;
        let image = match *image.shape() {
            [height, width, channels] if always_frames => {
                image.reshape([1, height, width, channels])?
            }
            [frames, height, width, channels] if !(always_frames || is_general && animate) => {
                ensure!(frames == 1, "this op gives one image, but the file has {frames} frames");
                image.reshape([height, width, channels])?
            }
            _ => image,
        };
        if args.len() == 2 { crop(cx, &image, &args[1]) } else { rescale(cx, image, dtype) }
    })
}

fn rescale(cx: &Context, image: Tensor, dtype: DType) -> Result<Tensor> {
    let factor = match (image.dtype(), dtype) {
        (DType::U8, DType::U16) => Tensor::scalar(256u16),
        (DType::U8, DType::F32) => Tensor::scalar(1.0f32 / 255.0),
        (DType::U16, DType::F32) => Tensor::scalar(1.0f32 / 65535.0),
        _ => return Ok(image),
    };
    MUL.apply(cx, &cx.cast(image, dtype)?, &factor)
}

fn crop(cx: &Context, image: &Tensor, window: &Tensor) -> Result<Tensor> {
    let [height, width, channels] = dims(image)?;
    match sizes(window)?[..] {
        [top, left, rows @ (1..), columns @ (1..)]
            if top + rows <= height && left + columns <= width =>
        {
            let (start, shape) = ((top * width + left) * channels, [rows, columns, channels]);
            strided(cx, image, start, &shape, &strides_of(image.shape()))
        }
        ref window => {
            bail!(InvalidArgument, "the window {window:?} is not inside a {height}x{width} image")
        }
    }
}
