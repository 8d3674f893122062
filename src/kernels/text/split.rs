//! Ops that split each string of a vector into a row of a sparse matrix.

use memchr::memmem::Finder;
use smallvec::smallvec;

use super::strings::{OutputBudget, is_space, read, scalar, sparse_layout, trim_start};
use crate::error::Result;
use crate::graph::RaggedRule;
use crate::kernels::base::{Context, Outputs, Registry, dims, kernel_with_outputs};
use crate::tensor::Tensor;

const OUTPUTS: &[&str] = &["indices", "values", "shape"];

type Emit<'e, 't> = dyn FnMut(&'t [u8]) -> Result<()> + 'e;

pub fn register(ops: &mut Registry) {
    ops.add("StringSplit", 2, |setup| {
        let skip_empty = setup.get_or("skip_empty", true)?;
        kernel_with_outputs(move |args, cx| {
            let (delimiters, mut is_delimiter) = (scalar(&args[1])?, [false; 256]);
            delimiters.iter().for_each(|&byte| is_delimiter[usize::from(byte)] = true);
            split(cx, &args[0], delimiters, &|text, emit| {
                if text.is_empty() || delimiters.is_empty() {
                    return text.chunks(1).try_for_each(emit);
                }
                let parts = text.split(|&byte| is_delimiter[usize::from(byte)]);
                parts.filter(|part| !(skip_empty && part.is_empty())).try_for_each(emit)
            })
        })
    })
    .outputs(OUTPUTS)
    .keeps_ragged_rows_apart(RaggedRule::SplitToSparse)
    .data_dependent_shape();
    ops.add("StringSplitV2", 2, |setup| {
        let limit = usize::try_from(setup.get_or("maxsplit", -1i64)?).unwrap_or(usize::MAX);
        kernel_with_outputs(move |args, cx| {
            let separator = scalar(&args[1])?;
            let finder = Finder::new(separator);
            split(cx, &args[0], separator, &|text, emit| match (limit, separator) {
                (0, _) => emit(text),
                (_, []) => at_spaces(text, limit, emit),
                _ => at_separator(text, &finder, limit, emit),
            })
        })
    })
    .outputs(OUTPUTS)
    .keeps_ragged_rows_apart(RaggedRule::SplitToSparse)
    .data_dependent_shape();
}

fn split<'t>(
    cx: &Context,
    input: &'t Tensor,
    separator: &[u8],
    cut: &dyn Fn(&'t [u8], &mut Emit<'_, 't>) -> Result<()>,
) -> Result<Outputs> {
    dims::<1>(input)?;
    let (mut parts, mut lengths, mut budget) = (Vec::new(), Vec::new(), OutputBudget::new(cx));
    for text in read(cx, input, 2 + separator.len() / 16)? {
        let before = parts.len();
        cut(text, &mut |part| {
            budget.add(size_of::<&[u8]>() + part.len()).map(|()| parts.push(part))
        })?;
        lengths.push(parts.len() - before);
    }
    let (indices, shape) = sparse_layout(cx, &lengths)?;
    let values = cx.collect(&[parts.len()], parts.into_iter().map(<[u8]>::to_vec))?;
    Ok(smallvec![indices, values, shape])
}

fn at_spaces<'t>(text: &'t [u8], limit: usize, emit: &mut Emit<'_, 't>) -> Result<()> {
    let mut rest = trim_start(text);
    for _ in 0..limit {
        if rest.is_empty() {
            return Ok(());
        }
        let (word, after) = rest.split_at(rest.iter().position(is_space).unwrap_or(rest.len()));
        emit(word)?;
        rest = trim_start(after);
    }
    emit(rest)
}

fn at_separator<'t>(
    mut rest: &'t [u8],
    separator: &Finder,
    limit: usize,
    emit: &mut Emit<'_, 't>,
) -> Result<()> {
    for _ in 0..limit {
        let Some(at) = separator.find(rest) else { break };
        emit(&rest[..at])?;
        rest = &rest[at + separator.needle().len()..];
    }
    emit(rest)
}
