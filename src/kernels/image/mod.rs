//! Resizing, cropping, colour, boxes and codecs.

use super::base::Registry;

pub fn register(ops: &mut Registry) {
    ops.begin_family("Images");
}
