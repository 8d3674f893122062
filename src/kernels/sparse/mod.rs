//! Segments, and sparse and ragged tensors.

mod arithmetic;
mod bincount;
mod distance;
mod encoded;
mod entries;
mod layout;
mod ragged;
mod segment;
mod sets;

use super::base::Registry;

pub fn register(ops: &mut Registry) {
    ops.begin_family("Segments, sparse and ragged");
    for register in [
        arithmetic::register,
        bincount::register,
        distance::register,
        encoded::register,
        layout::register,
        ragged::register,
        segment::register,
        sets::register,
    ] {
        register(ops);
    }
}
