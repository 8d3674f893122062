//! The numbers, lists and sections that MLIR bytecode is made of.

use std::fmt::Display;

use crate::error::{Error, Result, error};

pub fn damaged(what: impl Display) -> Error {
    error!(InvalidArgument, "the StableHLO module is damaged: {what}")
}

/// A part of the file that has yet to be read.
#[derive(Clone, Copy)]
pub struct Cursor<'a> {
    rest: &'a [u8],
    /// The position in the file, from whose start sections are aligned.
    position: usize,
}

impl<'a> Cursor<'a> {
    pub fn new(file: &'a [u8]) -> Self {
        Self { rest: file, position: 0 }
    }

    pub fn rest(self) -> &'a [u8] {
        self.rest
    }

    pub fn is_empty(&self) -> bool {
        self.rest.is_empty()
    }

    pub fn take(&mut self, len: usize) -> Result<Self> {
        let rest = self.rest.split_off(..len).ok_or_else(|| damaged("it ends too soon"))?;
        let taken = Self { rest, position: self.position };
        self.position += len;
        Ok(taken)
    }

    pub fn byte(&mut self) -> Result<u8> {
        Ok(self.take(1)?.rest[0])
    }

    /// The trailing zeros of the first byte count the bytes that follow it.
    pub fn varint(&mut self) -> Result<u64> {
        let first = self.byte()?;
        let more = first.trailing_zeros() as usize;
        let mut high = [0; 8];
        high[..more].copy_from_slice(self.take(more)?.rest);
        let high = u64::from_le_bytes(high);
        Ok(if more == 8 { high } else { (high << 8 | u64::from(first)) >> (more + 1) })
    }

    pub fn signed(&mut self) -> Result<i64> {
        self.varint().map(|zigzag| (zigzag >> 1) as i64 ^ -((zigzag & 1) as i64))
    }

    pub fn index(&mut self) -> Result<usize> {
        usize::try_from(self.varint()?).map_err(|_| damaged("a number is too large"))
    }

    /// Reads a number whose lowest bit is a flag.
    pub fn flagged(&mut self) -> Result<(usize, bool)> {
        self.index().map(|both| (both >> 1, both & 1 == 1))
    }

    /// Reads the length of a list whose items take at least a byte each.
    pub fn count(&mut self) -> Result<usize> {
        let count = self.index()?;
        if count > self.rest.len() {
            return Err(damaged("it ends too soon"));
        }
        Ok(count)
    }

    pub fn blob(&mut self) -> Result<Self> {
        let len = self.index()?;
        self.take(len)
    }

    /// Reads text that a zero ends.
    pub fn text(&mut self) -> Result<&'a [u8]> {
        let len = memchr::memchr(0, self.rest).unwrap_or(self.rest.len());
        Ok(&self.take(len + 1)?.rest[..len])
    }

    /// Reads a section's id and contents.
    pub fn section(&mut self) -> Result<(u8, Self)> {
        const IS_ALIGNED: u8 = 0x80;
        let (id, len) = (self.byte()?, self.index()?);
        if id & IS_ALIGNED != 0 {
            let alignment = self.index()?;
            if !alignment.is_power_of_two() {
                return Err(damaged("a section's alignment is not a power of two"));
            }
            self.take(self.position.wrapping_neg() % alignment)?;
        }
        Ok((id & !IS_ALIGNED, self.take(len)?))
    }

    /// Reads a position in a table, and returns what is there.
    pub fn entry<'t, T>(&mut self, table: &'t [T]) -> Result<&'t T> {
        entry(table, self.index()?)
    }
}

pub fn entry<T>(table: &[T], index: usize) -> Result<&T> {
    table.get(index).ok_or_else(|| damaged("it refers to an entry that it lacks"))
}
