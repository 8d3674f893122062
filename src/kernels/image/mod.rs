//! Resizing, cropping, colour, boxes and codecs.

mod bilinear;
#[cfg(feature = "image-codecs")]
mod bmp;
mod colour;
mod crop;
mod crop_grad;
#[cfg(feature = "image-codecs")]
mod decode;
mod draw;
#[cfg(feature = "image-codecs")]
mod encode;
mod filtered;
#[cfg(feature = "image-codecs")]
mod gif;
mod glimpse;
#[cfg(feature = "image-codecs")]
mod jpeg;
#[cfg(feature = "image-codecs")]
mod pixels;
#[cfg(feature = "image-codecs")]
mod png;
mod resize;
mod resize_grad;
mod suppress;
mod suppress_classes;
mod warp;
#[cfg(feature = "image-codecs")]
mod webp;

pub use resize::{ResizeGrid, axes as resized_axes};

use super::base::Registry;
use super::features::IMAGE_CODECS;

pub fn register(ops: &mut Registry) {
    ops.begin_family("Images");
    for register in [
        colour::register,
        crop::register,
        crop_grad::register,
        #[cfg(feature = "image-codecs")]
        decode::register,
        draw::register,
        #[cfg(feature = "image-codecs")]
        encode::register,
        filtered::register,
        glimpse::register,
        resize::register,
        resize_grad::register,
        suppress::register,
        suppress_classes::register,
        warp::register,
    ] {
        register(ops);
    }
    IMAGE_CODECS.register_if_disabled(ops);
}

#[cfg(all(test, feature = "image-codecs"))]
#[test]
fn the_feature_lists_its_ops() {
    IMAGE_CODECS.assert_lists(decode::register);
    IMAGE_CODECS.assert_lists(encode::register);
}
