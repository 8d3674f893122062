//! Ops between strings and code points.

use smallvec::smallvec;

use super::strings::{OutputBudget, generate, map, ragged_rows, read, row_splits};
use crate::error::{Result, bail, ensure};
use crate::graph::RaggedRule;
use crate::kernels::base::{
    Args, Context, Kernel, Outputs, Registry, Setup, dims, kernel, kernel_with_outputs,
};
use crate::tensor::{DType, Tensor};

pub fn register(ops: &mut Registry) {
    ops.add("UnicodeDecode", 1, |setup| decoder(setup, false))
        .outputs(&["row_splits", "char_values"])
        .keeps_ragged_rows_apart(RaggedRule::SplitToRagged)
        .data_dependent_shape();
    ops.add("UnicodeDecodeWithOffsets", 1, |setup| decoder(setup, true))
        .outputs(&["row_splits", "char_values", "char_to_byte_starts"])
        .keeps_ragged_rows_apart(RaggedRule::SplitToRagged)
        .data_dependent_shape();
    ops.add("UnicodeTranscode", 1, transcoder).elementwise();
    ops.add("UnicodeEncode", 2, |setup| {
        let (encode, errors) = (encoder(setup)?, Errors::new(setup)?);
        kernel(move |args, cx| encode_rows(args, cx, encode, errors))
    })
    .keeps_ragged_rows_apart(RaggedRule::JoinRows);
}

type Encode = fn(char, &mut Vec<u8>);

/// What becomes of something that is not a character.
#[derive(Clone, Copy)]
enum Errors {
    Replace(char),
    Ignore,
    Strict,
}

impl Errors {
    fn new(setup: &Setup) -> Result<Self> {
        let options = [
            ("replace", Self::Replace(replacement(setup)?)),
            ("ignore", Self::Ignore),
            ("strict", Self::Strict),
        ];
        setup.choice("errors", &options)
    }

    fn resolve(self, symbol: Option<char>) -> Result<Option<char>> {
        match (symbol, self) {
            (None, Self::Strict) => bail!(InvalidArgument, "the input is not valid Unicode"),
            (None, Self::Replace(replacement)) => Ok(Some(replacement)),
            _ => Ok(symbol),
        }
    }
}

fn replacement(setup: &Setup) -> Result<char> {
    let number = setup.get_or("replacement_char", 0xfffd_i64)?;
    let Some(symbol) = u32::try_from(number).ok().and_then(char::from_u32) else {
        bail!(InvalidArgument, "replacement_char {number} is not a character")
    };
    Ok(symbol)
}

fn encoder(setup: &Setup) -> Result<Encode> {
    let encodings: [(_, Encode); 3] = [
        ("UTF-8", |symbol, out| out.extend(symbol.encode_utf8(&mut [0; 4]).bytes())),
        ("UTF-16-BE", |symbol, out| {
            out.extend(symbol.encode_utf16(&mut [0; 2]).iter().flat_map(|u| u.to_be_bytes()));
        }),
        ("UTF-32-BE", |symbol, out| out.extend(u32::from(symbol).to_be_bytes())),
    ];
    setup.choice("output_encoding", &encodings)
}

/// Gives what to make of each character of the input, or of a malformed one.
fn reader(setup: &Setup) -> Result<impl Fn(Option<char>) -> Result<Option<char>> + use<>> {
    let encoding: &str = setup.get("input_encoding")?;
    let is_utf8 = encoding.replace(['-', '_'], "").eq_ignore_ascii_case("utf8");
    ensure!(is_utf8, Unimplemented, "input_encoding={encoding:?} is not supported");
    let errors = Errors::new(setup)?;
    let controls = match (setup.get_or("replace_control_characters", false)?, errors) {
        (false, _) => None,
        (true, Errors::Strict) => Some(Errors::Replace(replacement(setup)?)),
        (true, errors) => Some(errors),
    };
    Ok(move |symbol| match (symbol, controls) {
        (Some(..' '), Some(controls)) => controls.resolve(None),
        _ => errors.resolve(symbol),
    })
}

fn transcoder(setup: &Setup) -> Result<Kernel> {
    let (resolve, encode) = (reader(setup)?, encoder(setup)?);
    kernel(move |args, cx| {
        map(cx, &args[0], 12, |text| {
            let mut out = Vec::new();
            for (symbol, _) in symbols(text) {
                resolve(symbol)?.inspect(|&symbol| encode(symbol, &mut out));
            }
            Ok(out)
        })
    })
}

fn decoder(setup: &Setup, with_offsets: bool) -> Result<Kernel> {
    let (resolve, dtype) = (reader(setup)?, setup.get_or("Tsplits", DType::I64)?);
    kernel_with_outputs(move |args, cx| {
        let (mut found, mut lengths, mut budget) = (Vec::new(), Vec::new(), OutputBudget::new(cx));
        for text in read(cx, &args[0], 4)? {
            budget.add(text.len() * size_of::<(char, usize)>())?;
            let (before, mut offset) = (found.len(), 0);
            for (symbol, len) in symbols(text) {
                found.extend(resolve(symbol)?.map(|symbol| (symbol, offset)));
                offset += len;
            }
            lengths.push(found.len() - before);
        }
        let values = cx.collect(&[found.len()], found.iter().map(|found| found.0 as i32))?;
        let mut outputs: Outputs = smallvec![row_splits(cx, &lengths, dtype)?, values];
        if with_offsets {
            let offsets = cx.collect(&[found.len()], found.iter().map(|found| found.1 as i64))?;
            outputs.push(offsets);
        }
        Ok(outputs)
    })
}

/// Each character of UTF-8, or `None` for a malformed one, with its length in bytes.
fn symbols(text: &[u8]) -> impl Iterator<Item = (Option<char>, usize)> {
    text.utf8_chunks().flat_map(|chunk| {
        let valid = chunk.valid().chars().map(|symbol| (Some(symbol), symbol.len_utf8()));
        valid.chain((!chunk.invalid().is_empty()).then_some((None, chunk.invalid().len())))
    })
}

fn encode_rows(args: &Args, cx: &Context, encode: Encode, errors: Errors) -> Result<Tensor> {
    let (values, [len]) = (args[0].as_slice::<i32>()?, dims(&args[0])?);
    let rows = ragged_rows(cx, &args[1], len)?;
    cx.spend(len * 8)?;
    generate(cx, &[rows.len()], |row| {
        let mut text = Vec::new();
        for &value in &values[rows[row].clone()] {
            if let Some(symbol) = errors.resolve(char::from_u32(value as u32))? {
                encode(symbol, &mut text);
            }
        }
        Ok(text)
    })
}
