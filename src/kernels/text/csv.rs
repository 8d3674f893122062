//! `DecodeCSV`.

use std::borrow::Cow;

use super::number::parse_all;
use super::strings::{OutputBudget, generate, read, text_or};
use crate::error::{Result, bail, ensure};
use crate::graph::RowRule;
use crate::kernels::base::{ANY, Args, Context, Outputs, Registry, kernel_with_outputs};
use crate::tensor::{DType, Tensor, with_word};

pub fn register(ops: &mut Registry) {
    ops.add("DecodeCSV", 2..=ANY, |setup| {
        let [delimiter] = text_or(setup, "field_delim", ",")?[..] else {
            bail!(InvalidArgument, "field_delim must be one byte")
        };
        let dialect = Dialect {
            delimiter,
            quotes: setup.get_or("use_quote_delim", true)?,
            missing: text_or(setup, "na_value", "")?,
            selected: setup.get_or("select_cols", Vec::new())?,
        };
        let rises = dialect.selected.is_sorted_by(|a, b| a < b);
        let fits = [0, setup.node.inputs.len() - 1].contains(&dialect.selected.len());
        ensure!(rises && fits, "select_cols must rise, and have one column for each output");
        kernel_with_outputs(move |args, cx| dialect.decode(args, cx))
    })
    .output_lists(&[("output", "OUT_TYPE")])
    .keeps_rows_apart(RowRule::EachElement);
}

struct Dialect {
    delimiter: u8,
    quotes: bool,
    /// What stands for no value, as an empty field does.
    missing: Vec<u8>,
    /// The columns to keep. An empty list keeps them all.
    selected: Vec<usize>,
}

impl Dialect {
    fn decode(&self, args: &Args, cx: &Context) -> Result<Outputs> {
        let (width, mut fields, mut budget) = (args.len() - 1, Vec::new(), OutputBudget::new(cx));
        for (row, record) in read(cx, &args[0], 8)?.iter().enumerate() {
            let within = |error: crate::error::Error| error.within(format_args!("record {row}"));
            budget.add(width * size_of::<Cow<[u8]>>())?;
            fields.extend(self.fields(record, width).map_err(within)?);
        }
        let column = |(column, default): (usize, &Tensor)| {
            let field = |row: usize| {
                Some(&fields[row * width + column][..])
                    .filter(|field| !field.is_empty() && *field != self.missing)
            };
            decode_column(cx, args[0].shape(), default, &field)
                .map_err(|error| error.within(format_args!("column {column}")))
        };
        args.iter().skip(1).enumerate().map(column).collect()
    }

    fn fields<'t>(&self, record: &'t [u8], width: usize) -> Result<Vec<Cow<'t, [u8]>>> {
        let (mut fields, mut rest) = (Vec::new(), record);
        for column in 0.. {
            rest = &rest[rest.iter().take_while(|byte| b"\r\n".contains(byte)).count()..];
            let at_end = rest.is_empty();
            if at_end && record.last() != Some(&self.delimiter) {
                break;
            }
            let (field, len) = self.first_field(rest)?;
            if self.selected.is_empty() || self.selected[fields.len()] == column {
                fields.push(field);
            }
            let enough = fields.len() == self.selected.len() && !self.selected.is_empty();
            if at_end || enough || fields.len() > width {
                break;
            }
            rest = rest.get(len + 1..).unwrap_or_default();
        }
        ensure!(fields.len() == width, "it does not have {width} fields");
        Ok(fields)
    }

    /// The field that `text` starts with, and how many bytes it takes there.
    fn first_field<'t>(&self, text: &'t [u8]) -> Result<(Cow<'t, [u8]>, usize)> {
        if !(self.quotes && text.starts_with(b"\"")) {
            let field = text.split(|&byte| byte == self.delimiter).next().unwrap_or(text);
            let special = |byte: &u8| b"\r\n".contains(byte) || self.quotes && *byte == b'"';
            ensure!(!field.iter().any(special), "a quote or line break is not inside quotes");
            return Ok((field.into(), field.len()));
        }
        let (mut field, mut at) = (Vec::new(), 1);
        loop {
            at += match text[at..] {
                [b'"'] => return Ok((field.into(), at + 1)),
                [b'"', next, ..] if next == self.delimiter => return Ok((field.into(), at + 1)),
                [b'"', b'"', ..] => 2,
                [] | [b'"', ..] => bail!(InvalidArgument, "a quoted field does not end properly"),
                _ => 1,
            };
            field.push(text[at - 1]);
        }
    }
}

fn decode_column<'t>(
    cx: &Context,
    shape: &[usize],
    default: &Tensor,
    field: &dyn Fn(usize) -> Option<&'t [u8]>,
) -> Result<Tensor> {
    ensure!(default.rank() <= 1 && default.len() <= 1, "the default must be one value or none");
    let mut out = match default.dtype() {
        DType::String => generate(cx, shape, |row| Ok(field(row).unwrap_or_default().to_vec()))?,
        dtype => parse_all(cx, dtype, shape, &|row| field(row).unwrap_or(b"0"))?,
    };
    let gaps = (0..out.len()).filter(|&row| field(row).is_none());
    cx.afford_repeats(default, gaps.clone().count())?;
    for row in gaps {
        ensure!(!default.is_empty(), "record {row} has no value, and there is no default");
        with_word!(out.dtype(), T => out.words_mut::<T>()[row..=row].clone_from_slice(default.words()));
    }
    Ok(out)
}
