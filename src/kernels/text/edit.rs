//! Ops that measure, trim, cut or change the case of each string.

use super::strings::{OutputBudget, map, read, trim};
use crate::error::{Result, bail, ensure};
use crate::graph::RowRule;
use crate::kernels::base::{Args, Context, Kernel, Registry, Setup, Walk, broadcast_shape, kernel};
use crate::tensor::{DType, Tensor};

pub fn register(ops: &mut Registry) {
    ops.add("StringLower", 1, |setup| recase(setup, <[u8]>::to_ascii_lowercase, str::to_lowercase))
        .elementwise();
    ops.add("StringUpper", 1, |setup| recase(setup, <[u8]>::to_ascii_uppercase, str::to_uppercase))
        .elementwise();
    ops.add_plain("StringStrip", 1, |args, cx| {
        map(cx, &args[0], 2, |text| Ok(trim(text).to_vec()))
    })
    .elementwise();
    ops.add("StringLength", 1, |setup| {
        let utf8 = counts_characters(setup)?;
        let len = move |text: &[u8]| match utf8 {
            true => text.iter().filter(|&&byte| !continues(byte)).count(),
            false => text.len(),
        };
        kernel(move |args, cx| map(cx, &args[0], usize::from(utf8), |text| Ok(len(text) as i32)))
    })
    .elementwise();
    ops.add("Substr", 3, |setup| {
        let utf8 = counts_characters(setup)?;
        kernel(move |args, cx| substrings(args, cx, utf8))
    })
    .keeps_rows_apart(RowRule::EachElement);
}

fn recase(setup: &Setup, ascii: fn(&[u8]) -> Vec<u8>, utf8: fn(&str) -> String) -> Result<Kernel> {
    if !setup.choice("encoding", &[("", false), ("utf-8", true)])? {
        return kernel(move |args, cx| map(cx, &args[0], 2, |text| Ok(ascii(text))));
    }
    kernel(move |args, cx| {
        map(cx, &args[0], 8, |text| {
            // TensorFlow reads these as C strings.
            let text = text.split(|&byte| byte == 0).next().unwrap_or(text);
            Ok(utf8(&String::from_utf8_lossy(text)).into_bytes())
        })
    })
}

fn counts_characters(setup: &Setup) -> Result<bool> {
    setup.choice("unit", &[("BYTE", false), ("UTF8_CHAR", true)])
}

/// Whether a byte of UTF-8 is not the first of its character.
fn continues(byte: u8) -> bool {
    byte & 0xc0 == 0x80
}

fn substrings(args: &Args, cx: &Context, utf8: bool) -> Result<Tensor> {
    let (input, strings) = (&args[0], read(cx, &args[0], 0)?);
    ensure!(args[1].shape() == args[2].shape(), "pos and len must have the same shape");
    let shape = broadcast_shape(input.shape(), args[1].shape())?;
    let mut out = cx.allocate(DType::String, &shape)?;
    let (positions, lengths) = (args[1].integers()?, args[2].integers()?);
    if out.is_empty() {
        return Ok(out);
    }
    let (walk, mut budget) =
        (Walk::broadcast(&shape, [input.shape(), args[1].shape()]), OutputBudget::new(cx));
    for (at, out) in out.words_mut::<Vec<u8>>().iter_mut().enumerate() {
        let mut offsets = [0; 2];
        walk.for_each_run(at, 1, |found, _| offsets = found.map(|offset| offset as usize));
        let (text, position) = (&strings[offsets[0]], positions[offsets[1]]);
        cx.spend(if utf8 { 2 * text.len() } else { 0 })?;
        let cut = if utf8 { cut_characters } else { cut_bytes };
        let Some(part) = cut(text, position, lengths[offsets[1]]) else {
            bail!(InvalidArgument, "position {position} is outside string {}", offsets[0])
        };
        budget.append(out, part)?;
    }
    Ok(out)
}

/// A negative length takes the rest.
fn cut_bytes(text: &[u8], position: i64, len: i64) -> Option<&[u8]> {
    let start = if position < 0 { position + text.len() as i64 } else { position };
    let rest = text.get(usize::try_from(start).ok()?..)?;
    Some(&rest[..rest.len().min(len as usize)])
}

/// A negative length takes nothing.
fn cut_characters(text: &[u8], position: i64, len: i64) -> Option<&[u8]> {
    fn bounds(text: &[u8]) -> impl DoubleEndedIterator<Item = usize> {
        (0..=text.len()).filter(|&at| at == 0 || text.get(at).is_none_or(|&byte| !continues(byte)))
    }
    let steps = position.unsigned_abs() as usize;
    let start = if position < 0 { bounds(text).nth_back(steps) } else { bounds(text).nth(steps) };
    let rest = &text[start?..];
    Some(&rest[..bounds(rest).nth(len.max(0) as usize).unwrap_or(rest.len())])
}
