//! A portable artifact of StableHLO, read and then translated into a graph.
#![no_main]

use tensorcast::Code;

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    if let Err(error) = tensorcast::translate_stablehlo(input) {
        assert_ne!(error.code(), Code::Internal, "{error}");
    }
});
