//! Fourier transforms and audio.

mod audio;
mod fourier;
mod rows;

use super::base::Registry;

pub fn register(ops: &mut Registry) {
    ops.begin_family("Signals");
    audio::register(ops);
    fourier::register(ops);
}
