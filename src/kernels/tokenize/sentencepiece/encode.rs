//! From strings to pieces: normalizes each string, divides it, and collects the tokens.

use std::hash::{BuildHasher, RandomState};

use fastrand::Rng;

use super::bpe::Merger;
use super::budget::Budget;
use super::lattice::{Lattice, pick};
use super::model::{Model, char_len};
use super::normalize::{Normalized, Normalizer, SPACE};
use super::proto::{Algorithm, Kind};
use super::unigram::{self, Step};
use crate::error::{Result, bail, ensure};
use crate::kernels::text::strings::excerpt;

/// SentencePiece's own limits on the divisions that are ranked, to draw from and to return.
const MAX_DRAWN_FROM: i32 = 512;
pub const MAX_RETURNED: usize = 1024;

/// A piece of a normalized text, which starts where the one before it ends.
#[derive(Clone, Copy, Default)]
pub struct Segment {
    pub id: u32,
    pub end: u32,
}

/// What is put around the pieces of each text, and whether all are then reversed.
#[derive(Clone, Copy)]
pub struct Framing {
    pub bos: Option<u32>,
    pub eos: Option<u32>,
    pub reverses: bool,
}

#[derive(Clone, Copy)]
pub struct Token {
    pub id: u32,
    /// The token's place in its string.
    pub span: [u32; 2],
}

#[derive(Default)]
pub struct Rows {
    pub tokens: Vec<Token>,
    /// The text of each token, if that is wanted.
    pub texts: Option<Vec<Vec<u8>>>,
    pub lengths: Vec<usize>,
}

/// One thread's buffers.
pub struct Encoder<'a> {
    model: &'a Model,
    normalizer: Normalizer<'a>,
    framing: Framing,
    budget: &'a Budget<'a>,
    normalized: Normalized,
    segments: Vec<Segment>,
    steps: Vec<Step>,
    lattice: Lattice,
    merger: Merger,
    rng: Option<Rng>,
    pub rows: Rows,
}

impl<'a> Encoder<'a> {
    pub fn new(
        model: &'a Model,
        framing: Framing,
        wants_texts: bool,
        budget: &'a Budget<'a>,
    ) -> Result<Self> {
        let proto = &model.proto;
        let normalizer = Normalizer::new(&proto.normalizer, proto.trainer.space_is_suffix)?;
        let (normalized, segments, steps, lattice, merger, rng) = Default::default();
        let rows = Rows { texts: wants_texts.then(Vec::new), ..Rows::default() };
        Ok(Self {
            model,
            normalizer,
            framing,
            budget,
            normalized,
            segments,
            steps,
            lattice,
            merger,
            rng,
            rows,
        })
    }

    fn normalize(&mut self, text: &[u8]) -> Result<()> {
        let kept = self.model.user_defined_in(text);
        self.normalizer.apply(text, kept, &mut self.normalized, self.budget)
    }

    /// Adds a row with the text's usual division.
    pub fn best(&mut self, text: &[u8]) -> Result<()> {
        self.normalize(text)?;
        let Self { model, budget, normalized: Normalized { text, .. }, segments, .. } = self;
        match model.proto.trainer.algorithm() {
            Algorithm::Unigram => unigram::divide(model, text, &mut self.steps, segments, budget)?,
            Algorithm::Bpe => self.merger.divide(model, text, &mut || false, segments, budget)?,
            algorithm => {
                let (mut user_defined, mut start) = (model.user_defined_in(text), 0);
                while start < text.len() {
                    let rest = &text[start..];
                    let len = match algorithm {
                        Algorithm::Char => user_defined.at(start).unwrap_or(char_len(rest)),
                        _ => {
                            memchr::memmem::find(&rest[1..], SPACE).map_or(rest.len(), |at| at + 1)
                        }
                    };
                    budget.progress.advance(16 * len)?;
                    start += len;
                    let id = model.find(&rest[..len]).id;
                    budget.push(segments, Segment { id, end: start as u32 })?;
                }
            }
        }
        self.add_row()
    }

    /// Adds a row with a random division. A unigram model draws among its `among` best, or among all
    /// if that is negative. Byte-pair encoding leaves out each merge with the probability `alpha`.
    pub fn random(&mut self, text: &[u8], among: i32, alpha: f32) -> Result<()> {
        ensure!(among <= MAX_DRAWN_FROM, "nbest_size must be at most {MAX_DRAWN_FROM} to sample");
        self.normalize(text)?;
        let Self { model, budget, normalized: Normalized { text, .. }, segments, lattice, .. } =
            self;
        let rng = self.rng.get_or_insert_with(|| Rng::with_seed(RandomState::new().hash_one(())));
        match model.proto.trainer.algorithm() {
            Algorithm::Unigram if among < 0 => {
                lattice.fill(model, text, budget)?;
                lattice.draw((alpha, rng), segments, budget)?;
            }
            Algorithm::Unigram => {
                lattice.fill(model, text, budget)?;
                let ranked = lattice.rank(among as usize, budget)?;
                let weights = ranked.iter().map(|&(score, _)| f64::from(alpha) * f64::from(score));
                lattice.write(ranked[pick(weights, rng)].1, segments, budget)?;
            }
            Algorithm::Bpe => {
                self.merger.divide(model, text, &mut || rng.f32() < alpha, segments, budget)?
            }
            _ => bail!(
                InvalidArgument,
                "only a unigram or BPE model can sample; set nbest_size to 0"
            ),
        }
        self.add_row()
    }

    /// Adds a row for each of the text's `count` best divisions.
    pub fn ranked(&mut self, text: &[u8], count: usize) -> Result<()> {
        let is_unigram = self.model.proto.trainer.algorithm() == Algorithm::Unigram;
        ensure!(is_unigram, "only a unigram model can return its n best divisions");
        self.normalize(text)?;
        self.lattice.fill(self.model, &self.normalized.text, self.budget)?;
        if count == 1 {
            self.lattice.best(&mut self.segments, self.budget)?;
            return self.add_row();
        }
        for (_, division) in self.lattice.rank(count, self.budget)? {
            self.lattice.write(division, &mut self.segments, self.budget)?;
            self.add_row()?;
        }
        Ok(())
    }

    /// Makes a row of the segments, and clears them.
    fn add_row(&mut self) -> Result<()> {
        let Self {
            model, budget, normalized: Normalized { text, sources }, segments, rows, ..
        } = self;
        let (first, pieces) = (rows.tokens.len(), &model.proto.pieces);
        let mut add = |id: u32, span: [u32; 2], text: Option<&[u8]>| {
            if let Some(texts) = &mut rows.texts {
                let text = text.unwrap_or(&pieces[id as usize].text);
                budget.charge(text.len())?;
                budget.push(texts, text.to_vec())?;
            }
            budget.progress.advance(8)?;
            budget.push(&mut rows.tokens, Token { id, span })
        };
        self.framing.bos.map(|id| add(id, [0, 0], None)).transpose()?;
        // A unigram model never gives a control piece, and the others do if the text spells one.
        let may_be_control = model.proto.trainer.algorithm() != Algorithm::Unigram;
        let mut start = 0;
        for (at, &Segment { id, end }) in segments.iter().enumerate() {
            let (part, span) =
                (&text[start..end as usize], [sources[start], sources[end as usize]]);
            match &model.byte_ids {
                Some(byte_ids) if id == model.unknown => {
                    for (at, &byte) in part.iter().enumerate() {
                        let end = span[usize::from(at + 1 == part.len())];
                        add(byte_ids[usize::from(byte)], [span[0], end], None)?;
                    }
                }
                // Unknown pieces in a row make one token.
                _ if id == model.unknown && segments.get(at + 1).is_some_and(|it| it.id == id) => {
                    continue;
                }
                _ if may_be_control && pieces[id as usize].kind() == Kind::Control => {
                    bail!(InvalidArgument, "the text has the control piece {}", excerpt(part))
                }
                _ => add(id, span, Some(part))?,
            }
            start = end as usize;
        }
        self.framing.eos.map(|id| add(id, [0, 0], None)).transpose()?;
        segments.clear();
        if self.framing.reverses {
            rows.tokens[first..].reverse();
            rows.texts.iter_mut().for_each(|texts| texts[first..].reverse());
        }
        budget.push(&mut rows.lengths, rows.tokens.len() - first)
    }
}
