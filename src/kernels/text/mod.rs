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
#[cfg(feature = "regex")]
mod pattern;
mod ragged_cross;
#[cfg(feature = "regex")]
mod re2;
#[cfg(feature = "regex")]
mod script;
#[cfg(feature = "regex")]
mod search;
mod serial;
mod split;
pub(super) mod strings;
mod unicode;

pub use hash::{combine_hashes, murmur};
pub use serial::parse_tensor;
pub use strings::sparse_layout;
#[cfg(feature = "text")]
pub use {
    pattern::PatternCache,
    re2::{Unicode, later_than},
    script::script,
};

use super::base::Registry;
use super::features::REGEX;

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
        #[cfg(feature = "regex")]
        pattern::register,
        ragged_cross::register,
        #[cfg(feature = "regex")]
        script::register,
        serial::register,
        split::register,
        unicode::register,
    ] {
        register(ops);
    }
    REGEX.register_if_disabled(ops);
}

#[cfg(all(test, feature = "regex"))]
#[test]
fn the_feature_lists_its_ops() {
    REGEX.assert_lists(pattern::register);
    REGEX.assert_lists(script::register);
}
