//! The files of a decision forest, each after its length in two bytes.
#![no_main]

use tensorcast::Code;

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    let (mut files, mut rest) = (Vec::new(), input);
    while let Some((len, after)) = rest.split_first_chunk() {
        let (file, after) = after.split_at(after.len().min(u16::from_le_bytes(*len).into()));
        files.push(file);
        rest = after;
    }
    if let Err(error) = tensorcast::run_forest(&files) {
        assert_ne!(error.code(), Code::Internal, "{error}");
    }
});
