//! The length of a text in one byte, the text, and a SentencePiece model in any of its forms.
#![no_main]

use std::sync::LazyLock;

use tensorcast::{Code, SentencepieceOps};

static OPS: LazyLock<SentencepieceOps> = LazyLock::new(|| SentencepieceOps::new().unwrap());

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    if let Some((&len, rest)) = input.split_first()
        && let Some((text, model)) = rest.split_at_checked(len.into())
    {
        for error in OPS.try_all(model, text).into_iter().filter_map(Result::err) {
            assert_ne!(error.code(), Code::Internal, "{error}");
        }
    }
});
