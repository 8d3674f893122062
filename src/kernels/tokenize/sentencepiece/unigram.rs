//! The unigram model's best division of a text, by the Viterbi algorithm.

use super::budget::Budget;
use super::encode::Segment;
use super::model::{Entry, Model, char_len};
use super::proto::Kind;
use crate::error::Result;

/// The best way to a position.
#[derive(Clone, Copy)]
pub struct Step {
    score: f32,
    /// Where the last piece starts. This is [`UNREACHED`] inside a character.
    start: u32,
    id: u32,
}

const UNREACHED: u32 = u32::MAX;

/// Visits each piece that a division may use, with its start and end. They come by their ends, and
/// then by their starts. A character that is no piece comes as the unknown piece.
#[inline]
pub fn for_each_candidate(
    model: &Model,
    text: &[u8],
    budget: &Budget,
    mut visit: impl FnMut(Entry, usize, usize) -> Result<()>,
) -> Result<()> {
    let (mut stepper, mut end) = (model.pieces.find_overlapping_stepper(), 0);
    while end < text.len() {
        let (last_char, mut is_known, mut work) = (end, false, 16);
        end += char_len(&text[end..]);
        text[last_char..end].iter().for_each(|&byte| stepper.consume(byte));
        for found in stepper.matches() {
            if matches!(found.value().kind, Kind::Normal | Kind::UserDefined) {
                is_known |= found.start() == last_char;
                visit(found.value(), found.start(), end)?;
            }
            work += 4;
        }
        if !is_known {
            visit(model.unknown_entry(), last_char, end)?;
        }
        budget.progress.advance(work)?;
    }
    Ok(())
}

pub fn divide(
    model: &Model,
    text: &[u8],
    steps: &mut Vec<Step>,
    out: &mut Vec<Segment>,
    budget: &Budget,
) -> Result<()> {
    budget.reset(steps, text.len() + 1, Step { score: 0.0, start: UNREACHED, id: 0 })?;
    steps[0].start = 0;
    for_each_candidate(model, text, budget, |piece, start, end| {
        let before = steps[start];
        // SentencePiece keeps scores in single precision, but compares most in double. That decides
        // between divisions of nearly equal scores.
        let score = match piece.kind {
            Kind::Unknown => f64::from(before.score + piece.score),
            Kind::UserDefined => f64::from(before.score) + model.user_defined_score(end - start),
            _ => f64::from(before.score) + f64::from(piece.score),
        };
        let best = &mut steps[end];
        if before.start != UNREACHED && (best.start == UNREACHED || score > best.score.into()) {
            *best = Step { score: score as f32, start: start as u32, id: piece.id };
        }
        Ok(())
    })?;
    let mut end = text.len() as u32;
    while end > 0 {
        let Step { start, id, .. } = steps[end as usize];
        budget.push(out, Segment { id, end })?;
        end = start;
    }
    out.reverse();
    Ok(())
}
