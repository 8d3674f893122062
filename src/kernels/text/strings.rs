//! What the string kernels share: reading strings, and paying for the ones that they make.

use std::ops::Range;

use crate::error::{Result, bail, ensure};
use crate::graph::{Attr, FromAttr};
use crate::kernels::base::{Context, Setup, dims};
use crate::tensor::{DType, Element, Reservation, Tensor};

/// A string attribute, which need not be UTF-8.
#[derive(Clone, Default)]
pub struct Text(pub Vec<u8>);

impl FromAttr<'_> for Text {
    fn from_attr(attr: &Attr) -> Result<Self> {
        match attr {
            Attr::Bytes(bytes) => Ok(Self(bytes.clone())),
            _ => <&str>::from_attr(attr).map(|text| Self(text.into())),
        }
    }
}

pub fn text_or(setup: &Setup, name: &'static str, default: &str) -> Result<Vec<u8>> {
    Ok(setup.get_or(name, Text(default.into()))?.0)
}

/// The elements of a string tensor, after spending `work` on each of their bytes.
pub fn read<'t>(cx: &Context, tensor: &'t Tensor, work: usize) -> Result<&'t [Vec<u8>]> {
    let strings = tensor.as_slice()?;
    cx.spend(tensor.len())?;
    cx.spend(tensor.footprint().saturating_mul(work))?;
    Ok(strings)
}

pub fn scalar(tensor: &Tensor) -> Result<&[u8]> {
    match tensor.as_slice::<Vec<u8>>()? {
        [text] => Ok(text),
        _ => bail!(InvalidArgument, "expected one string, got {}", tensor.summary()),
    }
}

/// A tensor of what `f` gives for each index.
pub fn generate<T: Element>(
    cx: &Context,
    shape: &[usize],
    mut f: impl FnMut(usize) -> Result<T>,
) -> Result<Tensor> {
    let mut out = cx.allocate(T::DTYPE, shape)?;
    let progress = cx.progress();
    for (at, out) in out.words_mut().iter_mut().enumerate() {
        progress.advance(64)?;
        *out = f(at)?;
    }
    Ok(out)
}

/// Applies `f` to each string. `work` is the work for one byte.
pub fn map<T: Element>(
    cx: &Context,
    input: &Tensor,
    work: usize,
    mut f: impl FnMut(&[u8]) -> Result<T>,
) -> Result<Tensor> {
    let strings = read(cx, input, work)?;
    let progress = cx.progress();
    generate(cx, input.shape(), |at| {
        progress.advance(strings[at].len().saturating_mul(work))?;
        f(&strings[at])
    })
}

/// Pays in work and memory for results whose size shows only as they are made.
pub struct OutputBudget<'a, 'c> {
    cx: &'a Context<'c>,
    held: Vec<Reservation>,
    /// The bytes that are reserved and not yet used.
    spare: usize,
}

impl<'a, 'c> OutputBudget<'a, 'c> {
    pub fn new(cx: &'a Context<'c>) -> Self {
        Self { cx, held: Vec::new(), spare: 0 }
    }

    pub fn add(&mut self, bytes: usize) -> Result<()> {
        self.cx.spend(bytes)?;
        if bytes > self.spare {
            self.spare = bytes.max(256 << self.held.len().min(10));
            self.held.push(self.cx.reserve(self.spare)?);
        }
        self.spare -= bytes;
        Ok(())
    }

    fn grow(&mut self, text: &mut Vec<u8>, bytes: usize) -> Result<()> {
        self.add(bytes)?;
        text.try_reserve(bytes)
            .or_else(|_| bail!(ResourceExhausted, "cannot allocate {bytes} bytes"))
    }

    pub fn append(&mut self, to: &mut Vec<u8>, bytes: &[u8]) -> Result<()> {
        self.grow(to, bytes.len())?;
        to.extend_from_slice(bytes);
        Ok(())
    }

    pub fn join<'p>(
        &mut self,
        parts: impl Iterator<Item = &'p [u8]> + Clone,
        separator: &[u8],
    ) -> Result<Vec<u8>> {
        let add = |len: usize, part: &[u8]| len.saturating_add(part.len() + separator.len());
        let len = parts.clone().fold(0, add);
        let mut joined = Vec::new();
        self.grow(&mut joined, len)?;
        for (at, part) in parts.enumerate() {
            joined.extend_from_slice(if at > 0 { separator } else { b"" });
            joined.extend_from_slice(part);
        }
        Ok(joined)
    }
}

/// The indices and the dense shape of a sparse matrix whose rows have these lengths.
pub fn sparse_layout(cx: &Context, lengths: &[usize]) -> Result<(Tensor, Tensor)> {
    let row = |(row, &len): (usize, &usize)| (0..len as i64).flat_map(move |at| [row as i64, at]);
    let indices = cx.collect(&[total(lengths), 2], lengths.iter().enumerate().flat_map(row))?;
    Ok((indices, cx.collect(&[2], [lengths.len() as i64, longest(lengths) as i64])?))
}

pub fn total(lengths: &[usize]) -> usize {
    lengths.iter().fold(0, |total, &len| total.saturating_add(len))
}

pub fn longest(lengths: &[usize]) -> usize {
    lengths.iter().copied().max().unwrap_or(0)
}

/// The splits of a ragged tensor whose rows have these lengths.
pub fn row_splits(cx: &Context, lengths: &[usize], dtype: DType) -> Result<Tensor> {
    let fits = dtype == DType::I64 || dtype == DType::I32 && total(lengths) <= i32::MAX as usize;
    ensure!(fits, "the row splits cannot be {dtype}");
    let mut end = 0;
    let splits = [&0].into_iter().chain(lengths).map(|&len| {
        end += len as i64;
        end
    });
    cx.cast(cx.collect(&[lengths.len() + 1], splits)?, dtype)
}

/// The rows that `splits` cuts `len` values into.
pub fn ragged_rows(cx: &Context, splits: &Tensor, len: usize) -> Result<Vec<Range<usize>>> {
    dims::<1>(splits)?;
    cx.spend(splits.len() * 4)?;
    let splits = splits.integers()?;
    let valid = splits.first() == Some(&0) && splits.last() == Some(&(len as i64));
    ensure!(valid && splits.is_sorted(), "the row splits must rise from 0 to {len}");
    Ok(splits.windows(2).map(|pair| pair[0] as usize..pair[1] as usize).collect())
}

/// Unlike Rust's ASCII whitespace, C's includes the vertical tab.
pub fn is_space(byte: &u8) -> bool {
    matches!(byte, b' ' | b'\t'..=b'\r')
}

pub fn trim_start(text: &[u8]) -> &[u8] {
    &text[text.iter().take_while(|byte| is_space(byte)).count()..]
}

pub fn trim(text: &[u8]) -> &[u8] {
    let text = trim_start(text);
    &text[..text.len() - text.iter().rev().take_while(|byte| is_space(byte)).count()]
}

/// The start of a string, for an error message.
pub fn excerpt(text: &[u8]) -> String {
    format!("\"{}\"", text[..text.len().min(80)].escape_ascii())
}
