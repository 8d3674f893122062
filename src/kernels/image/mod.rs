//! Resizing, cropping, colour, boxes and codecs.

mod bilinear;
mod bmp;
mod colour;
mod crop;
mod crop_grad;
mod decode;
mod draw;
mod encode;
mod filtered;
mod gif;
mod glimpse;
mod jpeg;
mod pixels;
mod png;
mod resize;
mod resize_grad;
mod suppress;
mod suppress_classes;
mod warp;
mod webp;

#[cfg(feature = "pjrt")]
pub use resize::ResizeGrid;

use super::base::Registry;

pub fn register(ops: &mut Registry) {
    ops.begin_family("Images");
    for register in [
        colour::register,
        crop::register,
        crop_grad::register,
        decode::register,
        draw::register,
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
}
