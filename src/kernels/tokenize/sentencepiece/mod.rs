//! SentencePiece, as the version inside tensorflow-text has it.
//!
//! `SentencepieceOp` has its model in an attribute, so it is folded into a constant as a graph is
//! imported, and the ops that take its handle have no state.

mod bpe;
mod budget;
mod decode;
mod encode;
mod fast;
#[cfg(any(test, fuzzing))]
pub mod fuzzing;
mod lattice;
mod model;
mod normalize;
mod proto;
#[cfg(test)]
mod tests;
mod unigram;

use std::ops::Range;
use std::sync::{Arc, OnceLock};

use budget::{Budget, in_chunks};
use bytes::Bytes;
use decode::{Decoder, Part};
use encode::{Encoder, Framing, MAX_RETURNED, Token};
use model::Model;
use proto::ModelProto;

use crate::error::{Result, bail, ensure};
use crate::graph::TextRule;
use crate::kernels::base::{
    Args, Context, Kernel, Outputs, Registry, Setup, dims, kernel, kernel_with_outputs,
};
use crate::kernels::text::strings::{
    OutputBudget, excerpt, generate, map, ragged_rows, row_splits, text_or, total,
};
use crate::tensor::{DType, Element, Reservation, Tensor};

/// The work of tokenizing one byte, and of joining one piece to a text.
const BYTE_WORK: usize = 30;
const PIECE_WORK: usize = 30;

struct Handle {
    model: Arc<Model>,
    _charge: Reservation,
}

pub fn register(ops: &mut Registry) {
    ops.add("SentencepieceOp", 0, declare)
        .hints(&["container", "shared_name", "use_node_name_sharing"])
        .holds_constant();
    let outputs =
        ["output_values", "output_splits", "output_offset_starts", "output_offset_limits"];
    for (name, count) in [("SentencepieceTokenizeOp", 2), ("SentencepieceTokenizeWithOffsetsOp", 4)]
    {
        ops.add(name, 7, move |setup| {
            let tokenizer = Tokenizer::new(setup, count == 4)?;
            kernel_with_outputs(move |args, cx| tokenizer.run(args, cx))
        })
        .outputs(&outputs[..count])
        .data_dependent_shape()
        .keeps_text_rows_apart(TextRule::ToPieces);
    }
    ops.add_plain("SentencepieceDetokenizeOp", 6, detokenize)
        .keeps_text_rows_apart(TextRule::FromPieces);
    ops.add_plain("SentencepieceVocabSizeOp", 1, |args, _| {
        Ok(Tensor::scalar(model(args)?.proto.pieces.len() as i32))
    });
    ops.add_plain("SentencepieceIdToStringOp", 2, |args, cx| {
        let (model, ids, mut budget) = (model(args)?, args[1].as_slice()?, OutputBudget::new(cx));
        generate(cx, args[1].shape(), |at| {
            let text = &model.piece(ids[at])?.text;
            budget.add(text.len()).map(|()| text.to_vec())
        })
    })
    .keeps_text_rows_apart(TextRule::EachPiece);
    ops.add_plain("SentencepieceStringToIdOp", 2, |args, cx| {
        let model = model(args)?;
        map(cx, &args[1], 4, |text| Ok(model.find(text).id as i32))
    })
    .keeps_text_rows_apart(TextRule::EachPiece);
    fast::register(ops);
}

fn declare(setup: &Setup) -> Result<Kernel> {
    let (bytes, handle) = (Bytes::from(text_or(setup, "model", "")?), OnceLock::<Tensor>::new());
    if Model::live(&bytes).is_none() {
        ModelProto::parse(&bytes)?;
    }
    kernel(move |_, cx| {
        if let Some(handle) = handle.get() {
            return Ok(handle.clone());
        }
        // This is more work than a brief `Turn` allows, and less than folding does.
        cx.spend(1 << 19)?;
        let model = Model::live(&bytes).map_or_else(|| Model::new(&bytes, cx), Ok)?;
        let made = Arc::new(Handle { _charge: cx.reserve(model.footprint())?, model });
        Ok(handle.get_or_init(|| Tensor::from_opaque(DType::Resource, made)).clone())
    })
}

fn model<'a>(args: &'a Args) -> Result<&'a Model> {
    match args[0].opaque() {
        Some(Handle { model, .. }) => Ok(model),
        None => bail!(InvalidArgument, "expected a SentencePiece model, got {}", args[0].summary()),
    }
}

fn flag(tensor: &Tensor) -> Result<bool> {
    dims::<0>(tensor).and(tensor.as_slice()).map(|flags| flags[0])
}

/// Reads the three flags that start at the input `first`.
fn framing(model: &Model, args: &Args, first: usize) -> Result<Framing> {
    let special = |input: usize, name: &[u8], default: &[u8]| {
        let name = if name.is_empty() { default } else { name };
        let id = flag(&args[input])?.then(|| model.find(name).id);
        ensure!(id != Some(model.unknown), "the model has no piece {} to add", excerpt(name));
        Ok(id)
    };
    Ok(Framing {
        bos: special(first, &model.proto.trainer.bos_piece, b"<s>")?,
        eos: special(first + 1, &model.proto.trainer.eos_piece, b"</s>")?,
        reverses: flag(&args[first + 2])?,
    })
}

/// The elements of a setting that is a scalar, or has one for each of `count` strings.
fn per_string<T: Element>(setting: &Tensor, count: usize) -> Result<&[T]> {
    let fits = setting.rank() == 0 || setting.shape() == [count];
    ensure!(fits, "expected a scalar or {count} settings, got {}", setting.summary());
    setting.as_slice()
}

struct Tokenizer {
    gives_texts: bool,
    gives_offsets: bool,
    gives_n_best: bool,
    splits_type: DType,
}

impl Tokenizer {
    fn new(setup: &Setup, gives_offsets: bool) -> Result<Self> {
        let out_type = setup.get_or("out_type", DType::I32)?;
        ensure!(matches!(out_type, DType::I32 | DType::String), "out_type cannot be {out_type}");
        Ok(Self {
            gives_texts: out_type == DType::String,
            gives_offsets,
            gives_n_best: setup.get_or("return_nbest", false)?,
            splits_type: setup.get_or("Tsplits", DType::I64)?,
        })
    }

    fn run(&self, args: &Args, cx: &Context) -> Result<Outputs> {
        let (model, texts) = (model(args)?, args[1].as_slice::<Vec<u8>>()?);
        let framing = framing(model, args, 4)?;
        let sizes: &[i32] = per_string(&args[2], texts.len())?;
        let alphas: &[f32] = per_string(&args[3], texts.len())?;
        ensure!(
            !self.gives_n_best || (args[2].rank() == 0 && sizes[0] >= 1),
            "with return_nbest, nbest_size must be a positive scalar"
        );
        let divisions = |size: i32| (size.unsigned_abs() as usize).clamp(1, MAX_RETURNED);
        let most = sizes.iter().copied().max().map_or(1, |size| divisions(size.max(1)));
        let work = args[1].footprint().saturating_mul(BYTE_WORK * most);
        let (chunks, _charge) = in_chunks(cx, texts.len(), work, &|rows, budget| {
            let mut encoder = Encoder::new(model, framing, self.gives_texts, budget)?;
            for row in rows {
                match sizes[row % sizes.len()] {
                    size if self.gives_n_best => encoder.ranked(&texts[row], divisions(size))?,
                    0 | 1 => encoder.best(&texts[row])?,
                    size => encoder.random(&texts[row], size, alphas[row % alphas.len()])?,
                }
            }
            Ok(encoder.rows)
        })?;
        let lengths = Vec::from_iter(chunks.iter().flat_map(|rows| &rows.lengths).copied());
        let (shape, tokens) = ([total(&lengths)], chunks.iter().flat_map(|rows| &rows.tokens));
        let offsets = (0..if self.gives_offsets { 2 } else { 0 }).map(|side| {
            cx.collect(&shape, tokens.clone().map(|token: &Token| i64::from(token.span[side])))
        });
        let offsets = offsets.collect::<Result<Outputs>>()?;
        let values = match self.gives_texts {
            true => cx.collect(&shape, chunks.into_iter().flat_map(|rows| rows.texts).flatten())?,
            false => cx.collect(&shape, tokens.map(|token| token.id as i32))?,
        };
        Ok([values, row_splits(cx, &lengths, self.splits_type)?]
            .into_iter()
            .chain(offsets)
            .collect())
    }
}

fn detokenize(args: &mut Args, cx: &Context) -> Result<Tensor> {
    let (model, values, [count]) = (model(args)?, &args[1], dims(&args[1])?);
    let (framing, rows) = (framing(model, args, 3)?, ragged_rows(cx, &args[2], count)?);
    let of_id = |id: i32| model.piece(id).map(Part::Piece);
    let part = |at: usize| match values.dtype() {
        DType::String => {
            let text = &values.words::<Vec<u8>>()[at];
            let piece = model.piece(model.find(text).id as i32)?;
            Ok(if piece.text == *text { Part::Piece(piece) } else { Part::Other(text) })
        }
        _ => of_id(values.as_slice()?[at]),
    };
    let work = count * PIECE_WORK + values.footprint();
    strings_of(cx, rows.len(), work, &|chunk, out, budget| {
        let (mut parts, mut decoder) = (Vec::new(), Decoder::default());
        for row in &rows[chunk] {
            let [bos, eos] = [framing.bos, framing.eos].map(|id| id.map(|id| of_id(id as i32)));
            parts.clear();
            for part in bos.into_iter().chain(row.clone().map(part)).chain(eos) {
                budget.push(&mut parts, part?)?;
            }
            if framing.reverses {
                parts.reverse();
            }
            out(decoder.join(model, &parts, budget)?)?;
        }
        Ok(())
    })
}

/// Passes the string of each of some rows, in order, to its second argument.
type WriteRows<'a> =
    dyn Fn(Range<usize>, &mut dyn FnMut(&[u8]) -> Result<()>, &Budget) -> Result<()> + Sync + 'a;

/// A vector with a string for each row.
fn strings_of(cx: &Context, rows: usize, work: usize, write: &WriteRows) -> Result<Tensor> {
    let (chunks, _charge) = in_chunks(cx, rows, work, &|chunk, budget| {
        let mut texts = Vec::new();
        let mut add = |text: &[u8]| {
            budget.charge(text.len())?;
            budget.push(&mut texts, text.to_vec())
        };
        write(chunk, &mut add, budget)?;
        Ok(texts)
    })?;
    cx.collect(&[rows], chunks.into_iter().flatten())
}
