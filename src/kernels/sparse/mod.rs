//! Segments, and sparse and ragged tensors.

use super::base::Registry;

pub fn register(ops: &mut Registry) {
    ops.begin_family("Segments, sparse and ragged");
}
