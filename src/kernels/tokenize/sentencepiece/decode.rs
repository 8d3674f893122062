//! From pieces back to text.

use super::budget::Budget;
use super::model::{Model, UserDefined};
use super::normalize::{Normalized, Normalizer, REPLACEMENT, SPACE};
use super::proto::{Kind, Piece};
use crate::error::Result;

const UNKNOWN_SURFACE: &[u8] = " \u{2047} ".as_bytes();

#[derive(Clone, Copy)]
pub enum Part<'a> {
    Piece(&'a Piece),
    /// A string that is no piece, which is kept as it is.
    Other(&'a [u8]),
}

/// One thread's buffers.
#[derive(Default)]
pub struct Decoder {
    text: Vec<u8>,
    /// The latest run of byte pieces.
    bytes: Vec<u8>,
    denormalized: Normalized,
}

impl Decoder {
    pub fn join(&mut self, model: &Model, parts: &[Part], budget: &Budget) -> Result<&[u8]> {
        let (proto, spec) = (&model.proto, &model.proto.normalizer);
        let strips_first_space = spec.adds_space() || spec.removes_extra_spaces();
        let unknown_surface = proto.trainer.unknown_surface.as_deref().unwrap_or(UNKNOWN_SURFACE);
        self.text.clear();
        for &part in parts {
            if let Part::Piece(piece) = part
                && piece.kind() == Kind::Byte
            {
                budget.push(&mut self.bytes, piece.byte().unwrap_or_default())?;
                continue;
            }
            self.end_bytes(budget)?;
            let (before, text) = (self.text.len(), &mut self.text);
            match part {
                Part::Other(other) => budget.append(text, other)?,
                Part::Piece(piece) => match piece.kind() {
                    Kind::Control => {}
                    Kind::Unknown => budget.append(text, unknown_surface)?,
                    _ => {
                        let stripped = piece.text.strip_prefix(SPACE);
                        let stripped = stripped.filter(|_| strips_first_space && before == 0);
                        unescape(stripped.unwrap_or(&piece.text), text, budget)?
                    }
                },
            }
            budget.progress.advance(16 + text.len() - before)?;
        }
        self.end_bytes(budget)?;
        if proto.denormalizer.rules.is_empty() {
            return Ok(&self.text);
        }
        let denormalizer = Normalizer::new(&proto.denormalizer, false)?;
        denormalizer.apply(&self.text, UserDefined::default(), &mut self.denormalized, budget)?;
        Ok(&self.denormalized.text)
    }

    /// Adds the run of bytes to the text. Each byte that is part of no character is replaced.
    fn end_bytes(&mut self, budget: &Budget) -> Result<()> {
        for chunk in self.bytes.utf8_chunks() {
            budget.append(&mut self.text, chunk.valid().as_bytes())?;
            chunk.invalid().iter().try_for_each(|_| budget.append(&mut self.text, REPLACEMENT))?;
        }
        self.bytes.clear();
        Ok(())
    }
}

fn unescape(mut piece: &[u8], text: &mut Vec<u8>, budget: &Budget) -> Result<()> {
    budget.reserve(text, piece.len())?;
    while let [first, rest @ ..] = piece {
        let (byte, rest) = piece.strip_prefix(SPACE).map_or((*first, rest), |rest| (b' ', rest));
        text.push(byte);
        piece = rest;
    }
    Ok(())
}
