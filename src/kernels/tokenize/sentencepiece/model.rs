//! A SentencePiece model that is ready to use. Equal models share their memory.

use std::sync::{Arc, Weak};

use bytes::Bytes;
use daachorse::{DoubleArrayAhoCorasick, DoubleArrayAhoCorasickBuilder, MatchKind};
use parking_lot::Mutex;

use super::proto::{Kind, ModelProto, Piece};
use crate::error::{Result, error};
use crate::kernels::base::Context;

/// Unknown text scores this much less than the worst piece.
const UNKNOWN_PENALTY: f32 = 10.0;
/// About the most memory that building an automaton takes for each of its states.
const BYTES_PER_STATE: usize = 160;

/// Each signature and replica has its own node for a model, and a large one takes a while to index.
static LIVE: Mutex<Vec<Weak<Model>>> = Mutex::new(Vec::new());

/// What a search needs to know of a piece.
#[derive(Clone, Copy)]
pub struct Entry {
    pub id: u32,
    pub score: f32,
    pub kind: Kind,
}

pub struct Model {
    bytes: Bytes,
    pub proto: ModelProto,
    /// Finds all the pieces in a text in one pass, by their ends and then by their starts.
    pub pieces: DoubleArrayAhoCorasick<Entry>,
    /// Finds the leftmost and longest user-defined piece.
    user_defined: Option<DoubleArrayAhoCorasick<()>>,
    pub unknown: u32,
    /// The piece of each byte, if unknown text falls back to those.
    pub byte_ids: Option<Box<[u32; 256]>>,
    pub has_unused: bool,
    pub unknown_score: f32,
    best_score: f32,
}

impl Model {
    /// The model of these bytes, if one is in use.
    pub fn live(bytes: &[u8]) -> Option<Arc<Self>> {
        let mut live = LIVE.lock();
        live.retain(|model| model.strong_count() > 0);
        live.iter().filter_map(Weak::upgrade).find(|model| model.bytes == bytes)
    }

    pub fn new(bytes: &Bytes, cx: &Context) -> Result<Arc<Self>> {
        let proto = ModelProto::parse(bytes)?;
        let _scratch = cx.reserve(count_prefixes(&proto.pieces) * BYTES_PER_STATE)?;
        let too_large = |cause| error!(InvalidArgument, "the model cannot be indexed: {cause}");
        let of_kind = |kind| (0..).zip(&proto.pieces).filter(move |(_, it)| it.kind() == kind);
        let entries = (0..).zip(&proto.pieces).map(|(id, piece)| {
            (&piece.text[..], Entry { id, score: piece.score, kind: piece.kind() })
        });
        let builder = DoubleArrayAhoCorasickBuilder::new;
        let pieces =
            builder().use_prefilter(false).build_with_values(entries).map_err(too_large)?;
        let user_defined = of_kind(Kind::UserDefined).next().map(|_| {
            let texts = of_kind(Kind::UserDefined).map(|(_, piece)| (&piece.text[..], ()));
            builder().match_kind(MatchKind::LeftmostLongest).build_with_values(texts)
        });
        let mut byte_ids = Box::new([0; 256]);
        for (id, piece) in of_kind(Kind::Byte) {
            byte_ids[usize::from(piece.byte().unwrap_or_default())] = id;
        }
        let scores = || of_kind(Kind::Normal).map(|(_, piece)| piece.score);
        let model = Arc::new(Self {
            bytes: bytes.clone(),
            pieces,
            user_defined: user_defined.transpose().map_err(too_large)?,
            unknown: of_kind(Kind::Unknown).next().map_or(0, |(id, _)| id),
            byte_ids: proto.trainer.falls_back_to_bytes.then_some(byte_ids),
            has_unused: of_kind(Kind::Unused).next().is_some(),
            unknown_score: scores().fold(f32::MAX, f32::min) - UNKNOWN_PENALTY,
            best_score: scores().fold(f32::MIN_POSITIVE, f32::max),
            proto,
        });
        LIVE.lock().push(Arc::downgrade(&model));
        Ok(model)
    }

    pub fn footprint(&self) -> usize {
        let user_defined = self.user_defined.as_ref().map_or(0, |it| it.heap_bytes());
        let pieces = self.proto.pieces.capacity() * size_of::<Piece>();
        self.bytes.len() + pieces + self.pieces.heap_bytes() + user_defined
    }

    /// The piece that is exactly this text, or else the one for unknown text.
    pub fn find(&self, text: &[u8]) -> Entry {
        let mut stepper = self.pieces.find_overlapping_stepper();
        text.iter().for_each(|&byte| stepper.consume(byte));
        let whole = stepper.matches().next().filter(|longest| longest.start() == 0);
        whole.map_or(self.unknown_entry(), |whole| whole.value())
    }

    pub fn unknown_entry(&self) -> Entry {
        Entry { id: self.unknown, score: self.unknown_score, kind: Kind::Unknown }
    }

    pub fn piece(&self, id: i32) -> Result<&Piece> {
        let pieces = &self.proto.pieces;
        pieces.get(id as usize).ok_or_else(|| {
            error!(InvalidArgument, "the id {id} is not among the {} pieces", pieces.len())
        })
    }

    /// The score of a user-defined piece, which nearly always beats any other way through its text.
    pub fn user_defined_score(&self, len: usize) -> f64 {
        f64::from(len as f32 * self.best_score) - 0.1
    }

    pub fn user_defined_in<'a>(&'a self, text: &'a [u8]) -> UserDefined<'a> {
        UserDefined { automaton: self.user_defined.as_ref(), text, next: None }
    }
}

/// The number of distinct prefixes of the pieces, which is that of an automaton's states.
fn count_prefixes(pieces: &[Piece]) -> usize {
    let mut texts = Vec::from_iter(pieces.iter().map(|piece| &piece.text[..]).chain([&b""[..]]));
    texts.sort_unstable();
    let shared = |a: &[u8], b: &[u8]| a.iter().zip(b).take_while(|(a, b)| a == b).count();
    texts.windows(2).map(|pair| pair[1].len() - shared(pair[0], pair[1])).sum()
}

/// Finds the user-defined pieces at rising positions of a text.
#[derive(Default)]
pub struct UserDefined<'a> {
    /// `None` once there are no more.
    automaton: Option<&'a DoubleArrayAhoCorasick<()>>,
    text: &'a [u8],
    /// The start and length of the next one, if that has been looked for.
    next: Option<(usize, usize)>,
}

impl UserDefined<'_> {
    /// The length of the longest piece that starts here.
    #[inline]
    pub fn at(&mut self, position: usize) -> Option<usize> {
        let automaton = self.automaton?;
        if self.next.is_none_or(|(start, _)| start < position) {
            let found = automaton.leftmost_find_iter(&self.text[position..]).next();
            self.next = found.map(|it| (position + it.start(), it.end() - it.start()));
            self.automaton = self.next.and(self.automaton);
        }
        self.next.filter(|&(start, _)| start == position).map(|(_, len)| len)
    }
}

/// The length of a text's first character, going by its first byte alone.
#[inline]
pub fn char_len(text: &[u8]) -> usize {
    (text[0].leading_ones() as usize).clamp(1, 4).min(text.len())
}
