//! The model of a fast WordPiece tokenizer, a phrase tokenizer or a BERT normalizer. Before it come
//! one byte that picks the op, and a text after its length in one byte.
#![no_main]

use tensorcast::Code;

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    if let Some((&[choice, len], rest)) = input.split_first_chunk()
        && let Some((text, model)) = rest.split_at_checked(len.into())
        && let Err(error) = tensorcast::run_tokenizer(choice, model, text)
    {
        assert_ne!(error.code(), Code::Internal, "{error}");
    }
});
