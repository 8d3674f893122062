//! Splits MLIR bytecode into its tables, without decoding their entries.

use std::borrow::Cow;
use std::fmt::Display;

use super::cursor::{Cursor, damaged, entry};
use super::limits::{MAX_BYTES, MAX_ENTRIES};
use super::opset::NEWEST_VERSION;
use crate::error::{Error, Result, ensure, error};

const MAGIC: &[u8] = b"ML\xefR";

/// The version of the bytecode in which each feature came.
pub mod since {
    pub const DIALECT_VERSIONS: u64 = 1;
    pub const REGION_SECTIONS: u64 = 2;
    pub const USE_LIST_ORDERS: u64 = 3;
    pub const OPTIONAL_LOCATIONS: u64 = 4;
    pub const OP_NAME_COUNT: u64 = 4;
    pub const PROPERTIES: u64 = 5;
}
const NEWEST_BYTECODE: u64 = 6;

/// The ids of the sections. Those of resources are left out, since VHLO keeps nothing there.
pub mod section {
    pub const STRINGS: u8 = 0;
    pub const DIALECTS: u8 = 1;
    pub const ENTRIES: u8 = 2;
    pub const ENTRY_SIZES: u8 = 3;
    pub const OPS: u8 = 4;
    pub const PROPERTIES: u8 = 8;
}

pub struct OpName<'a> {
    pub dialect: &'a [u8],
    pub name: &'a [u8],
}

/// An attribute or a type, as the file has it.
#[derive(Clone, Copy)]
pub enum Entry<'a> {
    Vhlo(Cursor<'a>),
    Builtin(Cursor<'a>),
    /// MLIR's syntax for an entry that its dialect has no encoding for.
    Text(&'a [u8]),
    /// An entry in the encoding of the dialect with this name.
    Foreign(&'a [u8]),
}

pub struct Container<'a> {
    pub version: u64,
    producer: &'a [u8],
    pub strings: Vec<&'a [u8]>,
    pub op_names: Vec<OpName<'a>>,
    pub attributes: Vec<Entry<'a>>,
    pub types: Vec<Entry<'a>>,
    pub properties: Vec<Cursor<'a>>,
    pub ops: Cursor<'a>,
}

impl<'a> Container<'a> {
    pub fn parse(bytes: &'a [u8]) -> Result<Self> {
        ensure!(
            bytes.starts_with(MAGIC),
            "the module is not MLIR bytecode; export it again with JAX 0.4.7 or later"
        );
        ensure!(
            bytes.len() <= MAX_BYTES,
            ResourceExhausted,
            "the StableHLO module is larger than the limit of {} GiB",
            MAX_BYTES >> 30
        );
        let mut file = Cursor::new(bytes);
        file.take(MAGIC.len())?;
        let (version, producer) = (file.varint()?, file.text()?);
        if version > NEWEST_BYTECODE {
            return Err(too_new(format_args!("version {version} of MLIR bytecode"), producer));
        }

        let mut sections = [None; section::PROPERTIES as usize + 1];
        while !file.is_empty() {
            let (id, contents) = file.section()?;
            match sections.get_mut(usize::from(id)) {
                Some(slot @ None) => *slot = Some(contents),
                _ => return Err(damaged(format_args!("section {id} is unknown or repeated"))),
            }
        }
        let section = |id: u8| sections[usize::from(id)].ok_or_else(|| damaged("it ends too soon"));
        let strings = strings(section(section::STRINGS)?)?;
        let mut names = section(section::DIALECTS)?;
        let dialects = dialects(&mut names, &strings, version)?;
        let op_names = op_names(names, &strings, &dialects, version)?;
        let (mut sizes, mut data) = (section(section::ENTRY_SIZES)?, section(section::ENTRIES)?);
        let counts = (table_len(&mut sizes)?, table_len(&mut sizes)?);
        let attributes = entries(counts.0, &mut sizes, &mut data, &dialects)?;
        let types = entries(counts.1, &mut sizes, &mut data, &dialects)?;
        let properties = match version {
            since::PROPERTIES.. => properties(section(section::PROPERTIES)?)?,
            _ => Vec::new(),
        };
        let ops = section(section::OPS)?;
        Ok(Self { version, producer, strings, op_names, attributes, types, properties, ops })
    }

    pub fn too_new(&self, what: impl Display) -> Error {
        too_new(what, self.producer)
    }
}

fn too_new(what: impl Display, producer: &[u8]) -> Error {
    error!(
        Unimplemented,
        "the module has {what}, which is not in StableHLO {NEWEST_VERSION} or earlier, and was \
         written by {}; upgrade tensorcast, or export it with an older JAX",
        excerpt(producer).replace("_v", " ")
    )
}

/// Returns as much of a name as a message should quote.
pub fn excerpt(name: &[u8]) -> Cow<'_, str> {
    String::from_utf8_lossy(&name[..name.len().min(80)])
}

fn check_table_len(len: usize) -> Result<usize> {
    ensure!(
        len <= MAX_ENTRIES,
        ResourceExhausted,
        "a table of the StableHLO module has more than the limit of {MAX_ENTRIES} entries"
    );
    Ok(len)
}

fn table_len(cursor: &mut Cursor) -> Result<usize> {
    check_table_len(cursor.count()?)
}

/// The lengths come first, from the last string's to the first's. Each counts a final zero.
fn strings(mut cursor: Cursor<'_>) -> Result<Vec<&[u8]>> {
    let lengths: Result<Vec<_>> = (0..table_len(&mut cursor)?).map(|_| cursor.index()).collect();
    let string = |len| {
        let text = cursor.take(len)?.rest().strip_suffix(&[0]);
        text.ok_or_else(|| damaged("a string has no end"))
    };
    lengths?.into_iter().rev().map(string).collect()
}

fn dialects<'a>(cursor: &mut Cursor, strings: &[&'a [u8]], version: u64) -> Result<Vec<&'a [u8]>> {
    let count = table_len(cursor)?;
    let dialect = |_| {
        let (name, has_version) = match version {
            since::DIALECT_VERSIONS.. => cursor.flagged()?,
            _ => (cursor.index()?, false),
        };
        if has_version {
            cursor.section()?;
        }
        entry(strings, name).copied()
    };
    (0..count).map(dialect).collect()
}

/// The names are in groups, each of one dialect.
fn op_names<'a>(
    mut cursor: Cursor,
    strings: &[&'a [u8]],
    dialects: &[&'a [u8]],
    version: u64,
) -> Result<Vec<OpName<'a>>> {
    if version >= since::OP_NAME_COUNT {
        cursor.varint()?;
    }
    let mut names = Vec::new();
    while !cursor.is_empty() {
        let (&dialect, count) = (cursor.entry(dialects)?, cursor.count()?);
        check_table_len(names.len() + count)?;
        for _ in 0..count {
            let name =
                if version >= since::PROPERTIES { cursor.flagged()?.0 } else { cursor.index()? };
            names.push(OpName { dialect, name: entry(strings, name)? });
        }
    }
    Ok(names)
}

/// The sizes are in groups, each of one dialect, and the entries follow one another in `data`.
fn entries<'a>(
    count: usize,
    sizes: &mut Cursor,
    data: &mut Cursor<'a>,
    dialects: &[&'a [u8]],
) -> Result<Vec<Entry<'a>>> {
    let mut entries = Vec::with_capacity(count);
    while entries.len() < count {
        let (&dialect, group) = (sizes.entry(dialects)?, sizes.count()?);
        if entries.len() + group > count {
            return Err(damaged("it has more attributes or types than it declares"));
        }
        for _ in 0..group {
            let (size, is_encoded) = sizes.flagged()?;
            let mut contents = data.take(size)?;
            entries.push(match dialect {
                _ if !is_encoded => Entry::Text(contents.text()?),
                b"vhlo" => Entry::Vhlo(contents),
                b"builtin" => Entry::Builtin(contents),
                _ => Entry::Foreign(dialect),
            });
        }
    }
    Ok(entries)
}

fn properties(mut cursor: Cursor<'_>) -> Result<Vec<Cursor<'_>>> {
    let count = if cursor.is_empty() { 0 } else { table_len(&mut cursor)? };
    (0..count).map(|_| cursor.blob()).collect()
}
