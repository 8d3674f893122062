//! The ops that decode images. The file, not the op's name, says what the format is.

use super::jpeg::{self, Method};
use super::{bmp, gif, png, webp};
use crate::error::{Result, bail, ensure};
use crate::kernels::base::{Context, Kernel, Registry, Setup, kernel, sizes};
use crate::kernels::math::MUL;
use crate::tensor::{DType, Tensor};

#[derive(Clone, Copy, Debug, PartialEq)]
enum Format {
    Bmp,
    Gif,
    Jpeg,
    Png,
    WebP,
}

pub fn register(ops: &mut Registry) {
    use Format::*;
    for (name, inputs, formats) in [
        ("DecodeAndCropJpeg", 2, &[Jpeg, WebP][..]),
        ("DecodeBmp", 1, &[Bmp, WebP]),
        ("DecodeGif", 1, &[Gif, Jpeg, Png, WebP]),
        ("DecodeImage", 1, &[Bmp, Gif, Jpeg, Png, WebP]),
        ("DecodeJpeg", 1, &[Gif, Jpeg, Png, WebP]),
        ("DecodePng", 1, &[Gif, Jpeg, Png, WebP]),
        ("DecodeWebP", 1, &[Jpeg, Png, WebP]),
    ] {
        ops.add(name, inputs, move |setup| decoder(setup, formats)).data_dependent_shape();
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
        [b'R', b'I', b'F', b'F', _, _, _, _, b'W', b'E', b'B', b'P', ..] => Format::WebP,
        [0xff, 0x0a, ..] | [0, 0, 0, 12, b'J', b'X', b'L', b' ', ..] => {
            bail!(Unimplemented, "JPEG XL images are not supported")
        }
        _ => bail!(InvalidArgument, "the contents are not a JPEG, PNG, GIF, BMP or WebP image"),
    })
}

fn jpeg_options(setup: &Setup) -> Result<jpeg::Options> {
    let methods = [
        ("", Method::Fast),
        ("INTEGER_FAST", Method::Fast),
        ("INTEGER_ACCURATE", Method::Accurate),
    ];
    let ratio = setup.get_or("ratio", 1)?;
    ensure!(matches!(ratio, 1 | 2 | 4 | 8), "ratio must be 1, 2, 4 or 8");
    Ok(jpeg::Options {
        method: setup.choice("dct_method", &methods)?,
        ratio,
        fancy_upscaling: setup.get_or("fancy_upscaling", true)?,
        recovers: setup.get_or("try_recover_truncated", false)?,
        acceptable_fraction: setup.get_or("acceptable_fraction", 1.0)?,
        window: None,
    })
}

fn decoder(setup: &Setup, formats: &'static [Format]) -> Result<Kernel> {
    let (channels, dtype) = (setup.get_or("channels", 0usize)?, setup.get_or("dtype", DType::U8)?);
    ensure!(matches!(channels, 0 | 1 | 3 | 4), "channels must be 0, 1, 3 or 4");
    ensure!(
        matches!(dtype, DType::U8 | DType::U16 | DType::F32),
        "images cannot be decoded to {dtype}"
    );
    let options = jpeg_options(setup)?;
    let (always_frames, is_general) =
        (setup.node.op == "DecodeGif", setup.node.op == "DecodeImage");
    let animate = setup.get_or("expand_animations", true)?;
    let most_frames = if animate { usize::MAX } else { 1 };
    let channels = if always_frames { 3 } else { channels };
    kernel(move |args, cx| {
        let file = contents(cx, &args[0])?;
        let format = recognise(file)?;
        ensure!(formats.contains(&format), "this op does not decode the format {format:?}");
        let image = match format {
            Format::Bmp => bmp::decode(cx, file, channels),
            Format::Gif => gif::decode(cx, file, channels, most_frames),
            Format::Jpeg => {
                let window = (args.len() == 2).then(|| crop_window(&args[1])).transpose()?;
                jpeg::decode(cx, file, channels, jpeg::Options { window, ..options })
            }
            Format::Png if dtype == DType::U8 => png::decode(cx, file, channels, dtype),
            Format::Png => png::decode(cx, file, channels, DType::U16),
            Format::WebP if dtype == DType::U8 => webp::decode(cx, file, channels, most_frames),
            Format::WebP => bail!(InvalidArgument, "a WebP image cannot be decoded to {dtype}"),
        }?;
        // In TensorFlow every op gives a WebP image as frames, and none crops it.
        let keeps_frames = always_frames || animate && (is_general || format == Format::WebP);
        let image = match *image.shape() {
            [height, width, channels] if always_frames => {
                image.reshape([1, height, width, channels])?
            }
            [frames, height, width, channels] if !keeps_frames => {
                ensure!(frames == 1, "this op gives one image, but the file has {frames} frames");
                image.reshape([height, width, channels])?
            }
            _ => image,
        };
        rescale(cx, image, dtype)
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

fn crop_window(window: &Tensor) -> Result<[usize; 4]> {
    ensure!(window.shape() == [4], "expected a window of four numbers, got {}", window.summary());
    let window = sizes(window)?;
    Ok(std::array::from_fn(|at| window[at]))
}
