//! Protobuf's text format. What it accepts must be well formed in the binary one.
#![no_main]

libfuzzer_sys::fuzz_target!(|text: &[u8]| tensorcast::fuzzing::parse_text(text));
