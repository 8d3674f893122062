//! Ops that make, describe and rearrange tensors without arithmetic on their elements.

mod bins;
mod blocks;
mod coordinates;
mod create;
mod diagonal;
mod gather;
mod items;
mod join;
mod list;
mod list_parts;
mod optional;
mod pad;
mod read_ahead;
mod reorder;
mod rows;
mod scatter;
mod shape;
mod slice;
mod strided;
mod unique;
mod xla;

pub use create::filled;
pub use gather::{gather, wide_indices};
pub use join::{concat, stack};
pub use list::{List, list, list_footprint};
pub use list_parts::add_lists;
pub use pad::pad_with_zeros;
pub use read_ahead::read_ahead;
pub use rows::{Merge, check_indices, flat_index, indices_where, offsets, row_shape, tally, zeros};
pub use scatter::{ignores_bad_indices, nd_places};
pub use shape::reshape;
pub use slice::{slice_updater, split};
pub use strided::{broadcast_to, strided, transpose};
#[cfg(feature = "pjrt")]
pub use {list::partial_shape, slice::python_slice};

use super::base::Registry;

pub fn register(ops: &mut Registry) {
    ops.begin_family("Arrays");
    let families = [
        bins::register,
        blocks::register,
        coordinates::register,
        create::register,
        diagonal::register,
        gather::register,
        join::register,
        list::register,
        list_parts::register,
        optional::register,
        pad::register,
        reorder::register,
        scatter::register,
        shape::register,
        slice::register,
        strided::register,
        unique::register,
        xla::register,
    ];
    for register in families {
        register(ops);
    }
}
