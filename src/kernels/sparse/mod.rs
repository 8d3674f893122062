//! Segments, and sparse and ragged tensors.

mod arithmetic;
mod bincount;
mod count;
mod distance;
mod encoded;
mod entries;
mod layout;
mod ragged;
mod segment;
mod serial;
mod sets;

use super::base::Registry;

pub fn register(ops: &mut Registry) {
    ops.begin_family("Segments, sparse and ragged");
    for register in [
        arithmetic::register,
        bincount::register,
        count::register,
        distance::register,
        encoded::register,
        layout::register,
        ragged::register,
        segment::register,
        serial::register,
        sets::register,
    ] {
        register(ops);
    }
}
