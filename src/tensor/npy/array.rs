//! One array in `.npy` form.

use std::io::{Read, Write};

use super::header::Header;
use crate::error::{Error, Result, bail, ensure, error};
use crate::tensor::{DType, Element, Tensor, with_word};

const TYPE_CODES: [(&str, DType); 14] = [
    ("f2", DType::F16),
    ("f4", DType::F32),
    ("f8", DType::F64),
    ("i1", DType::I8),
    ("i2", DType::I16),
    ("i4", DType::I32),
    ("i8", DType::I64),
    ("u1", DType::U8),
    ("u2", DType::U16),
    ("u4", DType::U32),
    ("u8", DType::U64),
    ("c8", DType::Complex64),
    ("c16", DType::Complex128),
    ("b1", DType::Bool),
];

/// numpy cannot load an array that has more axes.
const MAX_RANK: usize = 64;

/// Reads one `.npy` array.
pub fn read_npy(mut reader: impl Read) -> Result<Tensor> {
    read(&mut reader)
}

/// Writes one `.npy` array.
///
/// numpy has no `bfloat16`, so that dtype is widened to `float32`, which is exact. Strings are
/// written as `S` arrays. A string that ends in a NUL byte is an error, since numpy would drop that
/// byte. A rank above numpy's limit of 64 is an error too.
pub fn write_npy(mut writer: impl Write, tensor: &Tensor) -> Result<()> {
    write(&mut writer, &header_of(tensor)?, tensor)?;
    // A buffered writer that is only dropped loses its last error.
    writer.flush().map_err(Error::from_io)
}

fn read(reader: &mut dyn Read) -> Result<Tensor> {
    let Header { descr, fortran_order, mut shape } = Header::read(reader)?;
    if fortran_order {
        shape.reverse();
    }
    let code = descr.trim_start_matches(['<', '>', '|', '=']);
    let mut numbers = |dtype: DType, shape: &[usize]| -> Result<Tensor> {
        let mut tensor = Tensor::read_raw(dtype, shape, reader)?;
        if let Some(size @ 2..) = dtype.real().size().filter(|_| descr.starts_with('>')) {
            tensor.raw_mut()?.chunks_exact_mut(size).for_each(<[u8]>::reverse);
        }
        Ok(tensor)
    };
    let with_width = |kind: char| {
        let width: usize = code.strip_prefix(kind)?.parse().ok().filter(|&width| width > 0)?;
        Some([&shape[..], &[width]].concat())
    };
    let tensor = if let Some(&(_, dtype)) = TYPE_CODES.iter().find(|(known, _)| *known == code) {
        numbers(dtype, &shape)?
    } else if let Some(padded) = with_width('S') {
        strings(&numbers(DType::U8, &padded)?, |bytes: &[u8]| Some(bytes.to_vec()))?
    } else if let Some(padded) = with_width('U') {
        strings(&numbers(DType::U32, &padded)?, |points: &[u32]| {
            points
                .iter()
                .map(|&point| char::from_u32(point))
                .collect::<Option<String>>()
                .map(Vec::from)
        })?
    } else if code.starts_with('O') {
        bail!(
            Unimplemented,
            "the array holds pickled objects; save strings with .astype('S') or .astype('U')"
        )
    } else if code == "V2" {
        bail!(
            Unimplemented,
            "numpy dtype {descr:?} is untyped, as a saved bfloat16 is; save it with .astype('f4')"
        )
    } else {
        bail!(
            Unimplemented,
            "numpy dtype {descr:?} is not supported; use numbers, booleans or strings"
        )
    };
    if fortran_order { reverse_axes(&tensor) } else { Ok(tensor) }
}

/// Decodes each row of `padded`, less its trailing zeros.
fn strings<T: Element>(padded: &Tensor, decode: fn(&[T]) -> Option<Vec<u8>>) -> Result<Tensor> {
    let (shape, width) = padded.shape().split_at(padded.rank() - 1);
    let mut tensor = Tensor::zeros(DType::String, shape)?;
    for (string, row) in
        tensor.words_mut().iter_mut().zip(padded.words::<T>().chunks_exact(width[0]))
    {
        let len = row.iter().rposition(|unit| *unit != T::default()).map_or(0, |last| last + 1);
        *string =
            decode(&row[..len]).ok_or_else(|| error!(DataLoss, "a string is not valid Unicode"))?;
    }
    Ok(tensor)
}

fn reverse_axes(tensor: &Tensor) -> Result<Tensor> {
    let shape: Vec<_> = tensor.shape().iter().rev().copied().collect();
    let mut reversed = Tensor::zeros(tensor.dtype(), &shape)?;
    let source = |index: usize| {
        shape.iter().rev().fold((index, 0), |(rest, at), dim| (rest / dim, at * dim + rest % dim)).1
    };
    with_word!(tensor.dtype(), T => {
        let from = tensor.words::<T>();
        for (index, value) in reversed.words_mut::<T>().iter_mut().enumerate() {
            value.clone_from(&from[source(index)]);
        }
    });
    Ok(reversed)
}

/// The header for a tensor, or the reason that numpy could not load it as it is.
pub(super) fn header_of(tensor: &Tensor) -> Result<Header> {
    let rank = tensor.rank();
    ensure!(rank <= MAX_RANK, "rank {rank} is above numpy's limit of {MAX_RANK}");
    let descr = match tensor.dtype() {
        DType::BF16 => "<f4".to_owned(),
        DType::String => {
            let strings = tensor.words::<Vec<u8>>();
            let intact = strings.iter().all(|string| string.last() != Some(&0));
            ensure!(intact, "a string ends in a NUL byte, which .npy cannot hold");
            format!("|S{}", width_of(strings))
        }
        dtype => {
            let Some((code, _)) = TYPE_CODES.iter().find(|(_, known)| *known == dtype) else {
                bail!(Unimplemented, "{dtype} tensors cannot be written to a file")
            };
            format!("{}{code}", if dtype.size() == Some(1) { '|' } else { '<' })
        }
    };
    Ok(Header { descr, fortran_order: false, shape: tensor.shape().to_vec() })
}

fn width_of(strings: &[Vec<u8>]) -> usize {
    strings.iter().map(Vec::len).fold(1, usize::max)
}

pub(super) fn write(writer: &mut dyn Write, header: &Header, tensor: &Tensor) -> Result<()> {
    header.write(writer).map_err(Error::from_io)?;
    let written = match tensor.dtype() {
        DType::BF16 => writer.write_all(tensor.cast(DType::F32)?.raw()?),
        DType::String => {
            let strings = tensor.words::<Vec<u8>>();
            let padding = vec![0; width_of(strings)];
            let mut parts = strings.iter().flat_map(|string| [string, &padding[string.len()..]]);
            parts.try_for_each(|part| writer.write_all(part))
        }
        _ => writer.write_all(tensor.raw()?),
    };
    written.map_err(Error::from_io)
}
