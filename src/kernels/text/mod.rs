//! Strings, hashing and parsing.

mod codec;
mod cross;
mod csv;
mod edit;
mod example;
mod farm;
mod features;
mod format;
mod hash;
mod join;
mod number;
mod pattern;
mod ragged_cross;
mod re2;
mod script;
mod search;
mod serial;
mod split;
mod strings;
mod unicode;

pub use hash::{combine_hashes, murmur};
pub use strings::sparse_layout;

use super::base::Registry;

pub fn register(ops: &mut Registry) {
    ops.begin_family("Strings");
    for register in [
        codec::register,
        cross::register,
        csv::register,
        edit::register,
        example::register,
        format::register,
        hash::register,
        join::register,
        number::register,
        pattern::register,
        ragged_cross::register,
        script::register,
        serial::register,
        split::register,
        unicode::register,
    ] {
        register(ops);
    }
}
