//! Fourier transforms and audio.

mod audio;
#[cfg(feature = "fft")]
mod fourier;
#[cfg(feature = "fft")]
mod rows;

use super::base::Registry;
use super::features::FFT;

pub fn register(ops: &mut Registry) {
    ops.begin_family("Signals");
    audio::register(ops);
    #[cfg(feature = "fft")]
    fourier::register(ops);
    FFT.register_if_disabled(ops);
}

#[cfg(all(test, feature = "fft"))]
#[test]
fn the_feature_lists_its_ops() {
    FFT.assert_lists(fourier::register);
}
