//! Ops that write tensors as text.

use super::strings::{OutputBudget, generate, map, text_or};
use crate::error::{Result, bail, ensure};
use crate::kernels::base::{ANY, COMPLEX, Context, Registry, kernel};
use crate::tensor::{DType, Tensor};

/// The most that Rust's formatting takes, with room for the digits that `%g` adds.
const MAX_PRECISION: usize = 60_000;

pub fn register(ops: &mut Registry) {
    ops.add("AsString", 1, |setup| {
        let notation = match (setup.get_or("scientific", false)?, setup.get_or("shortest", false)?)
        {
            (false, false) => Notation::Fixed,
            (true, false) => Notation::Scientific,
            (false, true) => Notation::Shortest,
            (true, true) => bail!(InvalidArgument, "scientific and shortest exclude each other"),
        };
        let flag = match text_or(setup, "fill", "")?[..] {
            [] => None,
            [flag @ (b' ' | b'+' | b'-' | b'0' | b'#')] => Some(flag),
            _ => bail!(InvalidArgument, "fill must be a space or one of + - 0 #"),
        };
        let precision = usize::try_from(setup.get_or("precision", -1i64)?).ok();
        ensure!(precision <= Some(MAX_PRECISION), "the precision is above {MAX_PRECISION}");
        let width = setup.get_or("width", -1i64)?;
        ensure!(width <= i32::MAX.into(), "the width {width} is too large");
        let style = Style { notation, flag, precision, width: width.max(0) as usize };
        kernel(move |args, cx| style.write_all(cx, &args[0]))
    })
    .elementwise();
    ops.add("StringFormat", 0..=ANY, |setup| {
        let (template, marker) =
            (setup.get_or("template", "%s")?, setup.get_or("placeholder", "%s")?);
        let parts: Vec<String> = template.split(marker).map(String::from).collect();
        let (places, inputs) = (parts.len() - 1, setup.node.inputs.len());
        ensure!(places == inputs, "the template has {places} placeholders for {inputs} inputs");
        let edge = usize::try_from(setup.get_or("summarize", 3i64)?).unwrap_or(usize::MAX);
        kernel(move |args, cx| {
            let mut writer = SummaryWriter { budget: OutputBudget::new(cx), text: Vec::new() };
            writer.write(&parts[0])?;
            for (input, part) in args.iter().zip(&parts[1..]) {
                writer.summarize(cx, &Elements::new(cx, input)?, 0, 0, edge.min(input.len()))?;
                writer.write(part)?;
            }
            cx.collect(&[], [writer.text])
        })
    });
    ops.lack_dtypes(COMPLEX, &["AsString"]);
}

#[derive(Clone, Copy, PartialEq)]
enum Notation {
    Fixed,
    Scientific,
    Shortest,
}

/// A conversion of C's `printf`.
struct Style {
    notation: Notation,
    flag: Option<u8>,
    precision: Option<usize>,
    width: usize,
}

impl Style {
    fn write_all(&self, cx: &Context, input: &Tensor) -> Result<Tensor> {
        let dtype = input.dtype();
        let plain = self.notation == Notation::Fixed && self.precision.is_none();
        ensure!(plain || dtype.is_float(), "{dtype} takes no precision or notation");
        let mut budget = OutputBudget::new(cx);
        budget.add(input.len().saturating_mul(self.width + self.precision.unwrap_or(0)))?;
        if dtype == DType::String {
            return map(cx, input, 1, |text| Ok(self.pad("", text, false)));
        }
        cx.spend(input.len().saturating_mul(200))?;
        let wide = Elements::new(cx, input)?.wide;
        let sign = |negative: bool| match self.flag {
            _ if negative => "-",
            Some(b'+') => "+",
            Some(b' ') => " ",
            _ => "",
        };
        generate(cx, input.shape(), |at| {
            let (sign, digits, finite) = match (dtype, wide.dtype()) {
                (DType::Bool, _) => return Ok(input.words::<bool>()[at].to_string().into_bytes()),
                (_, DType::U64) => ("", wide.words::<u64>()[at].to_string(), true),
                (_, DType::I64) => {
                    let value = wide.words::<i64>()[at];
                    (sign(value < 0), value.unsigned_abs().to_string(), true)
                }
                _ => {
                    let (value, precision) = (wide.words::<f64>()[at], self.precision.unwrap_or(6));
                    let digits =
                        float(value.abs(), self.notation, precision, self.flag == Some(b'#'));
                    (sign(value.is_sign_negative()), digits, value.is_finite())
                }
            };
            Ok(self.pad(sign, digits.as_bytes(), finite))
        })
    }

    fn pad(&self, sign: &str, body: &[u8], takes_zeros: bool) -> Vec<u8> {
        let (sign, gap) = (sign.as_bytes(), self.width.saturating_sub(sign.len() + body.len()));
        match self.flag {
            Some(b'-') => [sign, body, &b" ".repeat(gap)].concat(),
            Some(b'0') if takes_zeros => [sign, &b"0".repeat(gap), body].concat(),
            _ => [&b" ".repeat(gap), sign, body].concat(),
        }
    }
}

/// With `keep_point`, the point and the zeros after it always stay.
fn float(value: f64, notation: Notation, precision: usize, keep_point: bool) -> String {
    if !value.is_finite() {
        return value.to_string().to_lowercase();
    }
    let scientific = |decimals: usize| {
        let text = format!("{value:.decimals$e}");
        let (digits, exponent) = text.split_once('e').unwrap_or_default();
        (digits.to_owned(), exponent.parse::<i64>().ok())
    };
    let fixed = |decimals: usize| (format!("{value:.decimals$}"), None);
    let last = precision.saturating_sub(1);
    let (mut digits, exponent) = match notation {
        Notation::Fixed => fixed(precision),
        Notation::Scientific => scientific(precision),
        Notation::Shortest => match scientific(last) {
            (_, Some(power @ -4..)) if power <= last as i64 => {
                fixed((last as i64 - power) as usize)
            }
            other => other,
        },
    };
    match (keep_point, digits.contains('.')) {
        (true, false) => digits.push('.'),
        (false, true) if notation == Notation::Shortest => {
            digits.truncate(digits.trim_end_matches('0').trim_end_matches('.').len());
        }
        _ => {}
    }
    digits + &exponent.map_or(String::new(), |exponent| format!("e{exponent:+03}"))
}

/// A tensor in the widest type of its kind.
struct Elements {
    wide: Tensor,
    original: DType,
}

impl Elements {
    fn new(cx: &Context, input: &Tensor) -> Result<Self> {
        let wide = match input.dtype() {
            DType::String => DType::String,
            DType::U8 | DType::U16 | DType::U32 | DType::U64 => DType::U64,
            dtype if dtype.is_float() => DType::F64,
            _ => DType::I64,
        };
        Ok(Self { wide: cx.cast(input.clone(), wide)?, original: input.dtype() })
    }

    fn text(&self, at: usize) -> Vec<u8> {
        match self.wide.dtype() {
            DType::String => quoted(&self.wide.words::<Vec<u8>>()[at]),
            DType::U64 => self.wide.words::<u64>()[at].to_string().into(),
            DType::I64 => self.wide.words::<i64>()[at].to_string().into(),
            _ => {
                // The usual number of digits, or all of them if those would read as another value.
                let value = self.wide.words::<f64>()[at];
                let digits = |count| float(value, Notation::Shortest, count, false);
                match self.original {
                    DType::F64 if digits(15).parse() == Ok(value) => digits(15),
                    DType::F64 => digits(17),
                    _ if digits(6).parse() == Ok(value as f32) => digits(6),
                    _ => digits(9),
                }
                .into()
            }
        }
    }
}

fn quoted(text: &[u8]) -> Vec<u8> {
    let mut out = vec![b'"'];
    for &byte in text {
        match byte {
            b'\t' | b'\n' | b'\r' | b' '..=b'~' => out.extend(byte.escape_ascii()),
            0x80.. => out.push(byte),
            _ => out.extend(format!("\\{byte:03o}").bytes()),
        }
    }
    out.push(b'"');
    out
}

struct SummaryWriter<'a, 'c> {
    budget: OutputBudget<'a, 'c>,
    text: Vec<u8>,
}

impl SummaryWriter<'_, '_> {
    fn write(&mut self, text: impl AsRef<[u8]>) -> Result<()> {
        self.budget.append(&mut self.text, text.as_ref())
    }

    /// Writes slice number `slice` of those that start at `axis`, with `edge` items at each end.
    fn summarize(
        &mut self,
        cx: &Context,
        elements: &Elements,
        axis: usize,
        slice: usize,
        edge: usize,
    ) -> Result<()> {
        cx.spend(500)?;
        let Some((&len, inner)) = elements.wide.shape()[axis..].split_first() else {
            return if edge == 0 { self.write("...") } else { self.write(elements.text(slice)) };
        };
        let gap = match inner.len() {
            0 => " ".into(),
            depth => "\n".repeat(depth) + &" ".repeat(axis + 1),
        };
        let head = (0..edge.min(len)).map(Some).chain((len > 2 * edge).then_some(None));
        self.write("[")?;
        for item in head.chain((edge.max(len.saturating_sub(edge))..len).map(Some)) {
            self.write(if item == Some(0) { "" } else { &gap })?;
            match item {
                Some(item) => self.summarize(cx, elements, axis + 1, slice * len + item, edge)?,
                None => self.write("...")?,
            }
        }
        self.write("]")
    }
}
