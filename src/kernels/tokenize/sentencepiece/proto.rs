//! A SentencePiece model as its file has it, and the checks that the rest relies on.

use std::collections::HashSet;

use bytes::Bytes;
use prost::{Enumeration, Message};

use crate::error::{Result, ensure};
use crate::kernels::text::strings::excerpt;
use crate::kernels::tokenize::flatbuffer::damaged;

const MAX_BYTES: usize = 64 << 20;
const MAX_PIECES: usize = 1 << 21;
/// This also limits how much text a normalization rule can match.
pub const MAX_PIECE_BYTES: usize = 8000;

#[derive(Message)]
pub struct ModelProto {
    #[prost(message, repeated, tag = "1")]
    pub pieces: Vec<Piece>,
    #[prost(message, required, tag = "2")]
    pub trainer: TrainerSpec,
    #[prost(message, required, tag = "3")]
    pub normalizer: NormalizerSpec,
    #[prost(message, required, tag = "5")]
    pub denormalizer: NormalizerSpec,
}

/// Counts the pieces without keeping them.
#[derive(Message)]
struct PieceCount {
    #[prost(message, repeated, tag = "1")]
    pieces: Vec<()>,
}

#[derive(Message)]
pub struct Piece {
    #[prost(bytes = "bytes", tag = "1")]
    pub text: Bytes,
    #[prost(float, tag = "2")]
    pub score: f32,
    #[prost(enumeration = "Kind", optional, tag = "3")]
    pub kind: Option<i32>,
}

#[derive(Clone, Copy, Debug, PartialEq, Enumeration)]
pub enum Kind {
    Normal = 1,
    Unknown = 2,
    Control = 3,
    UserDefined = 4,
    Unused = 5,
    Byte = 6,
}

#[derive(Clone, Copy, Debug, PartialEq, Enumeration)]
pub enum Algorithm {
    Unigram = 1,
    Bpe = 2,
    Word = 3,
    Char = 4,
}

#[derive(Message)]
pub struct TrainerSpec {
    #[prost(enumeration = "Algorithm", optional, tag = "3")]
    pub algorithm: Option<i32>,
    #[prost(bool, tag = "24")]
    pub space_is_suffix: bool,
    #[prost(bool, tag = "35")]
    pub falls_back_to_bytes: bool,
    #[prost(bytes = "bytes", optional, tag = "44")]
    pub unknown_surface: Option<Bytes>,
    #[prost(bytes = "bytes", tag = "46")]
    pub bos_piece: Bytes,
    #[prost(bytes = "bytes", tag = "47")]
    pub eos_piece: Bytes,
}

#[derive(Message)]
pub struct NormalizerSpec {
    /// The length of a trie, the trie, and the replacements that its values point into.
    #[prost(bytes = "bytes", tag = "2")]
    pub rules: Bytes,
    #[prost(bool, optional, tag = "3", default = "true")]
    pub adds_space: Option<bool>,
    #[prost(bool, optional, tag = "4", default = "true")]
    pub removes_extra_spaces: Option<bool>,
    #[prost(bool, optional, tag = "5", default = "true")]
    pub escapes_spaces: Option<bool>,
}

impl Piece {
    /// The byte that a piece such as `<0x0A>` stands for.
    pub fn byte(&self) -> Option<u8> {
        let &[b'<', b'0', b'x', high, low, b'>'] = &self.text[..] else { return None };
        let digit = |symbol| b"0123456789ABCDEF".iter().position(|&digit| digit == symbol);
        Some((digit(high)? << 4 | digit(low)?) as u8)
    }
}

impl ModelProto {
    pub fn parse(bytes: &Bytes) -> Result<Self> {
        ensure!(bytes.len() <= MAX_BYTES, "the model is larger than the limit of 64 MiB");
        let unreadable = |cause| damaged(&format!("{cause}"));
        let count = PieceCount::decode(&bytes[..]).map_err(unreadable)?.pieces.len();
        ensure!(count <= MAX_PIECES, "the model has more than the limit of 2^21 pieces");
        let model = Self::decode(bytes.clone()).map_err(unreadable)?;
        if let Some(number) = model.trainer.algorithm {
            let is_known = Algorithm::try_from(number).is_ok();
            ensure!(is_known, Unimplemented, "the model type {number} is not supported");
        }
        model.check_pieces()?;
        model.normalizer.parts().and(model.denormalizer.parts())?;
        Ok(model)
    }

    fn check_pieces(&self) -> Result<()> {
        let mut seen = HashSet::with_capacity(self.pieces.len());
        for piece in &self.pieces {
            ensure!(
                piece.text.len() <= MAX_PIECE_BYTES,
                "a piece is longer than the limit of {MAX_PIECE_BYTES} bytes"
            );
            let fault = match piece.kind() {
                _ if piece.text.is_empty() => "is empty",
                _ if !seen.insert(&piece.text[..]) => "is there twice",
                _ if piece.score.is_nan() => "has no score",
                Kind::Byte if piece.byte().is_none() => "is not a byte",
                _ => continue,
            };
            return Err(damaged(&format!("the piece {} {fault}", excerpt(&piece.text))));
        }
        let count = |kind| self.pieces.iter().filter(|piece| piece.kind() == kind).count();
        if count(Kind::Unknown) != 1 {
            return Err(damaged("it must have one piece for unknown text"));
        }
        if count(Kind::Byte) != if self.trainer.falls_back_to_bytes { 256 } else { 0 } {
            return Err(damaged("it must have 256 byte pieces with byte fallback, and else none"));
        }
        Ok(())
    }
}

impl NormalizerSpec {
    /// The units of the trie, and the replacements. Both are empty if there are no rules.
    pub fn parts(&self) -> Result<(&[[u8; 4]], &[u8])> {
        if self.rules.is_empty() {
            return Ok((&[], &[]));
        }
        let parts = self.rules.split_first_chunk().and_then(|(len, rest)| {
            let (trie, replacements) = rest.split_at_checked(u32::from_le_bytes(*len) as usize)?;
            Some((trie.as_chunks().0, replacements))
        });
        parts.ok_or_else(|| damaged("its normalization rules are cut short"))
    }
}
