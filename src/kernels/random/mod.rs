//! Random numbers.

mod choose;
mod distribution;
mod philox;
mod rejection;
mod source;
mod xla;

pub use distribution::{Distribution, unseeded};

use super::base::Registry;

pub fn register(ops: &mut Registry) {
    ops.begin_family("Random numbers");
    for register in
        [choose::register, distribution::register, rejection::register, source::register]
    {
        register(ops);
    }
}
