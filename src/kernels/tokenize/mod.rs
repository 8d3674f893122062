//! The ops of tensorflow-text: normalizers, tokenizers and what prepares their tokens for a model.

mod bert_normalizer;
mod bytes;
mod characters;
mod fast_wordpiece;
mod flatbuffer;
mod forms;
#[cfg(any(test, fuzzing))]
pub mod fuzzing;
mod ngrams;
mod normalize;
mod normalizer;
mod phrase;
mod regex_split;
mod rouge;
mod sentencepiece;
mod sentences;
mod spanning_tree;
mod split_merge;
mod tagging;
mod token_sentences;
mod tokens;
mod trie;
mod trim;
mod whitespace;
mod wordpiece;

#[cfg(fuzzing)]
pub use sentencepiece::fuzzing::SentencepieceOps;

use super::base::Registry;

pub fn register(ops: &mut Registry) {
    ops.begin_family("tensorflow-text");
    for register in [
        bert_normalizer::register,
        bytes::register,
        fast_wordpiece::register,
        ngrams::register,
        normalize::register,
        phrase::register,
        regex_split::register,
        rouge::register,
        sentencepiece::register,
        sentences::register,
        spanning_tree::register,
        split_merge::register,
        tagging::register,
        token_sentences::register,
        trim::register,
        whitespace::register,
        wordpiece::register,
    ] {
        register(ops);
    }
}

#[test]
fn the_feature_lists_its_ops() {
    super::features::TEXT.assert_lists(register);
}
