//! The header of an `.npy` file: a magic string, then a Python dictionary literal.

use std::io::{Read, Write};

use crate::error::{Error, Result, bail, ensure, error};

const MAGIC: &[u8; 6] = b"\x93NUMPY";
const MAX_LENGTH: usize = 1 << 16;

pub(super) struct Header {
    /// numpy's type string, such as `<f4`.
    pub descr: String,
    pub fortran_order: bool,
    pub shape: Vec<usize>,
}

impl Header {
    pub fn read(reader: &mut dyn Read) -> Result<Self> {
        let mut read = |len: usize| {
            let mut bytes = vec![0; len];
            reader.read_exact(&mut bytes).map(|()| bytes).map_err(Error::from_io)
        };
        let start = read(MAGIC.len() + 2)?;
        ensure!(start.starts_with(MAGIC), "not an .npy array; write it with numpy.save");
        let length = match start[MAGIC.len()] {
            1 => read(2)?,
            2 | 3 => read(4)?,
            version => bail!(Unimplemented, ".npy version {version} is not supported"),
        };
        let length = length.iter().rev().fold(0, |sum, &byte| sum << 8 | usize::from(byte));
        ensure!(length <= MAX_LENGTH, DataLoss, "the .npy header claims {length} bytes");
        let text = String::from_utf8_lossy(&read(length)?).replace('"', "'");
        let structured = value_of(&text, "descr").is_some_and(|descr| descr.starts_with('['));
        ensure!(
            !structured,
            Unimplemented,
            "structured arrays are not supported; save each field by itself"
        );
        Self::parse(&text)
            .ok_or_else(|| error!(DataLoss, "malformed .npy header {:?}", text.trim()))
    }

    fn parse(text: &str) -> Option<Self> {
        let descr = value_of(text, "descr")?.strip_prefix('\'')?.split_once('\'')?.0.to_owned();
        let fortran_order = match value_of(text, "fortran_order")?.split([',', '}', ' ']).next()? {
            "True" => true,
            "False" => false,
            _ => return None,
        };
        let dims = value_of(text, "shape")?.strip_prefix('(')?.split_once(')')?.0;
        // Python 2 wrote a suffix on long integers.
        let dims = dims
            .split(',')
            .map(|dim| dim.trim().trim_end_matches('L'))
            .filter(|dim| !dim.is_empty());
        let shape = dims.map(|dim| dim.parse().ok()).collect::<Option<_>>()?;
        Some(Self { descr, fortran_order, shape })
    }

    pub fn write(&self, writer: &mut dyn Write) -> std::io::Result<()> {
        let dims: String = self.shape.iter().map(|dim| format!("{dim},")).collect();
        let order = if self.fortran_order { "True" } else { "False" };
        let text =
            format!("{{'descr': '{}', 'fortran_order': {order}, 'shape': ({dims}), }}", self.descr);
        // The data starts on a multiple of 64 bytes. The limit on rank keeps the length in 16 bits.
        let prefix = MAGIC.len() + 4;
        let length = (prefix + text.len() + 1).next_multiple_of(64) - prefix;
        writer.write_all(MAGIC)?;
        writer.write_all(&[1, 0])?;
        writer.write_all(&(length as u16).to_le_bytes())?;
        writeln!(writer, "{text:0$}", length - 1)
    }
}

/// The text from the key's value on.
fn value_of<'a>(text: &'a str, key: &str) -> Option<&'a str> {
    let after_key = text.split_once(&format!("'{key}'"))?.1;
    Some(after_key.trim_start().strip_prefix(':')?.trim_start())
}
