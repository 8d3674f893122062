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
mod re2;
mod split;
mod strings;
mod unicode;

pub use hash::murmur;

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
        split::register,
        unicode::register,
    ] {
        register(ops);
    }
}
