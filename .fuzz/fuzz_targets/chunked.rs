//! A `saved_model.cpb`, with checksums ignored.
#![no_main]

libfuzzer_sys::fuzz_target!(|file: &[u8]| tensorcast::fuzzing::join_chunks(file));
