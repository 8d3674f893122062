//! Collects the tokens of a tensor's strings, and makes a tokenizer's outputs of them.

use std::ops::Range;

use crate::error::{Result, ensure};
use crate::kernels::base::Context;
use crate::kernels::text::strings::OutputBudget;
use crate::tensor::{DType, Tensor};

type Tokenize<'f, T> = dyn FnMut(&mut T, &[u8], usize) -> Result<()> + 'f;

struct Token {
    id: i32,
    /// The token's place in its string.
    span: [u32; 2],
    /// Where its text ends in [`Tokens::bytes`].
    text_end: usize,
}

pub struct Tokens<'a, 'c> {
    cx: &'a Context<'c>,
    budget: OutputBudget<'a, 'c>,
    tokens: Vec<Token>,
    /// The text of all the tokens, joined.
    bytes: Vec<u8>,
    splits: Vec<usize>,
}

impl<'a, 'c> Tokens<'a, 'c> {
    /// Calls `tokenize` on each string and its index. The tokens that a call pushes are one row.
    pub fn of_each(
        cx: &'a Context<'c>,
        texts: &[Vec<u8>],
        tokenize: &mut Tokenize<'_, Self>,
    ) -> Result<Self> {
        let (budget, splits) = (OutputBudget::new(cx), vec![0]);
        let mut all = Self { cx, budget, tokens: Vec::new(), bytes: Vec::new(), splits };
        all.budget.add(texts.len() * size_of::<usize>())?;
        let progress = cx.progress();
        for (row, text) in texts.iter().enumerate() {
            let len = text.len();
            ensure!(
                i32::try_from(len).is_ok(),
                "a string of {len} bytes is over the limit of 2 GiB"
            );
            progress.advance(8 * len)?;
            tokenize(&mut all, text, row)?;
            all.splits.push(all.len());
        }
        Ok(all)
    }

    pub fn len(&self) -> usize {
        self.tokens.len()
    }

    /// Adds a token whose text is `prefix` and then `text`.
    #[inline]
    pub fn push(&mut self, id: i32, prefix: &[u8], text: &[u8], span: Range<usize>) -> Result<()> {
        self.budget.add(size_of::<Token>() + prefix.len() + text.len())?;
        if !prefix.is_empty() {
            self.bytes.extend_from_slice(prefix);
        }
        self.bytes.extend_from_slice(text);
        let span = [span.start as u32, span.end as u32];
        self.tokens.push(Token { id, span, text_end: self.bytes.len() });
        Ok(())
    }

    /// Adds a token that is a part of its string, and has no id.
    #[inline]
    pub fn push_slice(&mut self, text: &[u8], span: Range<usize>) -> Result<()> {
        self.push(0, b"", &text[span.clone()], span)
    }

    /// Adds a further part of its string to the last token.
    pub fn extend_last(&mut self, text: &[u8], span: Range<usize>) -> Result<()> {
        self.budget.append(&mut self.bytes, &text[span.clone()])?;
        if let Some(last) = self.tokens.last_mut() {
            (last.span[1], last.text_end) = (span.end as u32, self.bytes.len());
        }
        Ok(())
    }

    /// Takes back all but the first `len` tokens.
    pub fn truncate(&mut self, len: usize) {
        self.tokens.truncate(len);
        self.bytes.truncate(self.tokens.last().map_or(0, |last| last.text_end));
    }

    pub fn texts(&self) -> Result<Tensor> {
        let mut start = 0;
        let texts = self.tokens.iter().map(|token| {
            self.bytes[std::mem::replace(&mut start, token.text_end)..token.text_end].to_vec()
        });
        self.cx.collect(&[self.len()], texts)
    }

    pub fn ids(&self) -> Result<Tensor> {
        self.cx.collect(&[self.len()], self.tokens.iter().map(|token| i64::from(token.id)))
    }

    /// Where the tokens start in their strings, and where they end.
    pub fn offsets(&self, dtype: DType) -> Result<[Tensor; 2]> {
        let side = |side: usize| {
            let offsets = self.tokens.iter().map(|token| i64::from(token.span[side]));
            self.cx.cast(self.cx.collect(&[self.len()], offsets)?, dtype)
        };
        Ok([side(0)?, side(1)?])
    }

    pub fn row_splits(&self) -> Result<Tensor> {
        self.cx.collect(&[self.splits.len()], self.splits.iter().map(|&split| split as i64))
    }

    pub fn row_lengths(&self) -> Result<Tensor> {
        let lengths = self.splits.windows(2).map(|pair| (pair[1] - pair[0]) as i64);
        self.cx.collect(&[self.splits.len() - 1], lengths)
    }
}
