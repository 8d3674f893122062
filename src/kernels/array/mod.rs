//! Ops that make, describe and rearrange tensors without arithmetic on their elements.

mod blocks;
mod create;
mod gather;
mod join;
mod list;
mod pad;
mod shape;
mod slice;
mod strided;

pub use create::filled;
pub use gather::gather;
pub use join::{concat, stack};
pub use pad::pad_with_zeros;
pub use strided::{strided, transpose};

use super::base::Registry;

pub fn register(ops: &mut Registry) {
    ops.begin_family("Arrays");
    let families = [
        blocks::register,
        create::register,
        gather::register,
        join::register,
        list::register,
        pad::register,
        shape::register,
        slice::register,
        strided::register,
    ];
    for register in families {
        register(ops);
    }
}
