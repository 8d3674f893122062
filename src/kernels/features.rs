//! The ops that a cargo feature can leave out of the build.

use super::base::{ANY, Registry};
use crate::error::bail;

/// A cargo feature, and the ops whose kernels it brings.
pub struct Feature {
    name: &'static str,
    is_enabled: bool,
    ops: &'static [&'static str],
}

pub const FFT: Feature = Feature {
    name: "fft",
    is_enabled: cfg!(feature = "fft"),
    ops: &[
        "AudioSpectrogram",
        "FFT",
        "FFT2D",
        "FFT3D",
        "IFFT",
        "IFFT2D",
        "IFFT3D",
        "IRFFT",
        "IRFFT2D",
        "IRFFT3D",
        "RFFT",
        "RFFT2D",
        "RFFT3D",
    ],
};

pub const IMAGE_CODECS: Feature = Feature {
    name: "image-codecs",
    is_enabled: cfg!(feature = "image-codecs"),
    ops: &[
        "DecodeAndCropJpeg",
        "DecodeBmp",
        "DecodeGif",
        "DecodeImage",
        "DecodeJpeg",
        "DecodePng",
        "DecodeWebP",
        "EncodeJpeg",
        "EncodeJpegVariableQuality",
        "EncodePng",
        "ExtractJpegShape",
    ],
};

pub const REGEX: Feature = Feature {
    name: "regex",
    is_enabled: cfg!(feature = "regex"),
    ops: &[
        "RegexFullMatch",
        "RegexReplace",
        "StaticRegexFullMatch",
        "StaticRegexReplace",
        "UnicodeScript",
    ],
};

pub const TEXT: Feature = Feature {
    name: "text",
    is_enabled: cfg!(feature = "text"),
    ops: &[
        "CaseFoldUTF8",
        "ConstrainedSequence",
        "FastBertNormalize",
        "FastWordpieceTokenizeWithOffsets",
        "FindSourceOffsets",
        "MaxSpanningTree",
        "NormalizeUTF8",
        "NormalizeUTF8WithOffsetsMap",
        "PhraseTokenize",
        "RegexSplitWithOffsets",
        "RougeL",
        "SentencepieceDetokenizeOp",
        "SentencepieceIdToStringOp",
        "SentencepieceOp",
        "SentencepieceStringToIdOp",
        "SentencepieceTokenizeOp",
        "SentencepieceTokenizeWithOffsetsOp",
        "SentencepieceVocabSizeOp",
        "SentenceFragments",
        "SentenceFragmentsV2",
        "SplitMergeTokenizeWithOffsets",
        "TFText>ByteSplitByOffsets",
        "TFText>ByteSplitWithOffsets",
        "TFText>FastSentencepieceDetokenize",
        "TFText>FastSentencepieceTokenize",
        "TFText>FastWordpieceDetokenize",
        "TFText>NgramsStringJoin",
        "TFText>PhraseDetokenize",
        "TFText>RoundRobinGenerateMasks",
        "TFText>RoundRobinTrim",
        "TFText>Utf8Binarize",
        "TFText>WhitespaceTokenizeWithOffsetsV2",
        "TokenizerFromLogits",
        "UnicodeScriptTokenizeWithOffsets",
        "WhitespaceTokenizeWithOffsets",
        "WordpieceTokenizeWithOffsets",
    ],
};

impl Feature {
    /// If the feature is disabled, registers its ops with builders that fail. A model that needs
    /// one of the ops is then refused at load, with the name of the feature to enable.
    pub fn register_if_disabled(&self, ops: &mut Registry) {
        let feature = self.name;
        for &name in self.ops.iter().filter(|_| !self.is_enabled) {
            ops.add(name, 0..=ANY, move |_| {
                bail!(Unimplemented, "tensorcast was built without the cargo feature `{feature}`")
            });
        }
    }

    /// Checks that the feature lists every op that one of its modules registers.
    #[cfg(test)]
    #[allow(dead_code, reason = "each caller needs its feature")]
    pub fn assert_lists(&self, register: fn(&mut Registry)) {
        let mut ops = Registry::default();
        register(&mut ops);
        for (_, name) in ops.names() {
            assert!(self.ops.contains(&name), "the feature {} does not list {name}", self.name);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::error::Code;
    use crate::graph::Node;

    #[test]
    fn an_op_of_a_disabled_feature_is_refused_with_the_name_of_the_feature() {
        let builtin = Registry::builtin();
        for feature in [FFT, IMAGE_CODECS, REGEX, TEXT] {
            let mut ops = Registry::default();
            Feature { is_enabled: false, ..feature }.register_if_disabled(&mut ops);
            for &name in feature.ops {
                assert!(builtin.get(name).is_some(), "there is no op {name}");
                let built = ops.get(name).unwrap().build(&Node::new("node", name, &[]), None);
                let error = built.err().unwrap();
                assert_eq!(error.code(), Code::Unimplemented);
                assert!(error.message().contains(&format!("cargo feature `{}`", feature.name)));
            }
        }
    }
}
