//! Base64, and numbers from their raw bytes.

use base64::Engine;
use base64::alphabet::URL_SAFE;
use base64::engine::{DecodePaddingMode, GeneralPurpose, GeneralPurposeConfig};

use super::strings::{excerpt, map, read};
use crate::error::{Result, bail, ensure, error};
use crate::graph::RowRule;
use crate::kernels::base::{Context, Registry, Setup, kernel, size};
use crate::tensor::{DType, Tensor};

pub fn register(ops: &mut Registry) {
    ops.add("EncodeBase64", 1, |setup| {
        let config = GeneralPurposeConfig::new().with_encode_padding(setup.get_or("pad", false)?);
        let engine = GeneralPurpose::new(&URL_SAFE, config);
        kernel(move |args, cx| map(cx, &args[0], 2, |text| Ok(engine.encode(text).into_bytes())))
    })
    .keeps_rows_apart(RowRule::EachElement);
    ops.add_plain("DecodeBase64", 1, |args, cx| map(cx, &args[0], 2, decode_base64))
        .keeps_rows_apart(RowRule::EachElement);
    ops.add("DecodeRaw", 1, |setup| {
        let layout = RawFormat::new(setup)?;
        kernel(move |args, cx| {
            let strings = read(cx, &args[0], 0)?;
            let len = strings.first().map_or(0, Vec::len);
            ensure!(strings.iter().all(|text| text.len() == len), "the strings differ in length");
            layout.decode(cx, &args[0], len)
        })
    })
    .data_dependent_shape();
    ops.add("DecodePaddedRaw", 2, |setup| {
        let layout = RawFormat::new(setup)?;
        kernel(move |args, cx| match size(&args[1])? {
            0 => bail!(InvalidArgument, "fixed_length must be above zero"),
            len => layout.decode(cx, &args[0], len),
        })
    })
    .keeps_rows_apart(RowRule::EachElement);
}

fn decode_base64(text: &[u8]) -> Result<Vec<u8>> {
    const CONFIG: GeneralPurposeConfig = GeneralPurposeConfig::new()
        .with_decode_allow_trailing_bits(true)
        .with_decode_padding_mode(DecodePaddingMode::Indifferent);
    static ENGINE: GeneralPurpose = GeneralPurpose::new(&URL_SAFE, CONFIG);
    let padded_in_part = text.ends_with(b"=") && !text.len().is_multiple_of(4);
    let decoded = ENGINE.decode(text).ok().filter(|_| !padded_in_part);
    decoded.ok_or_else(|| error!(InvalidArgument, "{} is not web-safe base64", excerpt(text)))
}

struct RawFormat {
    dtype: DType,
    size: usize,
    little_endian: bool,
}

impl RawFormat {
    fn new(setup: &Setup) -> Result<Self> {
        let dtype: DType = setup.get("out_type")?;
        let Some(size) = dtype.size() else { bail!(InvalidArgument, "{dtype} has no raw form") };
        Ok(Self { dtype, size, little_endian: setup.get_or("little_endian", true)? })
    }

    /// Each string is cut, or padded with zeros, to `len` bytes.
    fn decode(&self, cx: &Context, input: &Tensor, len: usize) -> Result<Tensor> {
        let (strings, dtype, size) = (read(cx, input, 1)?, self.dtype, self.size);
        ensure!(len.is_multiple_of(size), "{len} bytes are not a whole number of {dtype} values");
        let stored = if dtype == DType::Bool { DType::U8 } else { dtype };
        let mut out = cx.allocate(stored, &[input.shape(), &[len / size]].concat())?;
        for (row, text) in out.raw_mut()?.chunks_mut(len.max(1)).zip(strings) {
            let (used, rest) = row.split_at_mut(text.len().min(len));
            used.copy_from_slice(&text[..used.len()]);
            rest.fill(0);
            if !self.little_endian {
                // The parts of a complex number keep their order.
                row.chunks_mut(dtype.real().footprint()).for_each(<[u8]>::reverse);
            }
        }
        cx.cast(out, dtype)
    }
}
