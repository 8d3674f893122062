//! The bytes of a file, the markers among them, and what happens when they run out.

use crate::error::Error;
use crate::kernels::image::jpeg::marker::{EOI, RST0, RST7, SOF0};
use crate::kernels::image::pixels::damaged;

/// Without a limit, a file that ends in fill bytes would be read again for ever.
const MAX_REREAD: usize = 1 << 18;

#[derive(Clone, Copy)]
pub enum Fault {
    /// The file ends inside a segment or an MCU. What came before may still be of use.
    Unfinished,
    Damaged(&'static str),
}

pub const CUT_SHORT: &str = "it is cut short";

impl Fault {
    pub fn into_error(self) -> Error {
        damaged("JPEG", if let Self::Damaged(problem) = self { problem } else { CUT_SHORT })
    }
}

pub fn require(condition: bool, problem: &'static str) -> Result<(), Fault> {
    if condition { Ok(()) } else { Err(Fault::Damaged(problem)) }
}

pub struct Source<'a> {
    rest: &'a [u8],
    /// What was left when the current segment or MCU began.
    checkpoint: &'a [u8],
    recovers: bool,
    reread: usize,
    /// A marker that has been read but not yet acted on.
    pub marker: Option<u8>,
}

impl<'a> Source<'a> {
    pub fn new(bytes: &'a [u8], recovers: bool) -> Self {
        Self { rest: bytes, checkpoint: bytes, recovers, reread: 0, marker: None }
    }

    pub fn remaining(&self) -> usize {
        self.rest.len()
    }

    /// Ends a segment or an MCU.
    #[inline]
    pub fn commit(&mut self) {
        self.checkpoint = self.rest;
    }

    #[inline]
    pub fn byte(&mut self) -> Result<u8, Fault> {
        if self.rest.is_empty() {
            self.run_out()?;
        }
        let byte = self.rest[0];
        self.rest = &self.rest[1..];
        Ok(byte)
    }

    /// To recover, TensorFlow reads the unfinished segment or MCU again from its start, as if that
    /// were more of the file. Only when one ends with the last byte does it make up an end marker.
    #[cold]
    fn run_out(&mut self) -> Result<(), Fault> {
        if !self.recovers {
            require(!self.checkpoint.is_empty(), CUT_SHORT)?;
            return Err(Fault::Unfinished);
        }
        self.reread += self.checkpoint.len();
        if self.checkpoint.is_empty() || self.reread > MAX_REREAD {
            self.checkpoint = &[0xff, EOI];
        }
        self.rest = self.checkpoint;
        Ok(())
    }

    pub fn word(&mut self) -> Result<u16, Fault> {
        Ok(u16::from_be_bytes([self.byte()?, self.byte()?]))
    }

    pub fn nibbles(&mut self) -> Result<[u8; 2], Fault> {
        self.byte().map(|byte| [byte >> 4, byte & 15])
    }

    pub fn bytes(&mut self, count: usize) -> Result<Vec<u8>, Fault> {
        (0..count).map(|_| self.byte()).collect()
    }

    pub fn skip(&mut self, count: usize) -> Result<(), Fault> {
        let rest = self.rest.get(count..);
        self.rest = rest.unwrap_or_default();
        self.commit();
        if rest.is_none() { self.run_out() } else { Ok(()) }
    }

    /// The next byte of entropy-coded data, or none from the next marker on.
    #[inline]
    pub fn coded_byte(&mut self) -> Result<Option<u8>, Fault> {
        if self.marker.is_some() {
            return Ok(None);
        }
        let byte = self.byte()?;
        while byte == 0xff && self.marker.is_none() {
            match self.byte()? {
                0 => break,
                0xff => {}
                marker => self.marker = Some(marker),
            }
        }
        Ok(self.marker.is_none().then_some(byte))
    }

    /// Returns from one to eight bytes of entropy-coded data at the top of a word, and how many
    /// there were.
    #[inline]
    pub fn coded_bytes(&mut self, count: u32) -> Result<(u64, u32), Fault> {
        let plain = self.rest.first_chunk().filter(|bytes| bytes.iter().all(|&byte| byte != 0xff));
        if let (Some(&bytes), None) = (plain, self.marker) {
            self.rest = &self.rest[count as usize..];
            return Ok((u64::from_be_bytes(bytes) & u64::MAX << (64 - 8 * count), count));
        }
        let (mut word, mut taken) = (0, 0);
        while taken < count
            && let Some(byte) = self.coded_byte()?
        {
            taken += 1;
            word |= u64::from(byte) << (64 - 8 * taken);
        }
        Ok((word, taken))
    }

    /// Appends all the entropy-coded data up to the next marker. If no marker follows, it returns
    /// false and stays where it was.
    pub fn coded_segment(&mut self, data: &mut Vec<u8>) -> bool {
        let mut rest = self.rest;
        while self.marker.is_none() {
            let (plain, escape) = rest.split_at(memchr::memchr(0xff, rest).unwrap_or(rest.len()));
            let Some(code) = escape.iter().position(|&byte| byte != 0xff) else { return false };
            data.extend_from_slice(plain);
            match escape[code] {
                0 => data.push(0xff),
                marker => self.marker = Some(marker),
            }
            rest = &escape[code + 1..];
        }
        self.rest = rest;
        self.commit();
        true
    }

    /// Takes the next marker, and passes over any junk before it.
    pub fn next_marker(&mut self) -> Result<u8, Fault> {
        loop {
            if let Some(marker) = self.marker.take() {
                return Ok(marker);
            }
            self.coded_byte()?;
            self.commit();
        }
    }

    /// Moves past the restart marker with this number. One that belongs a little later is left, so
    /// that the intervals before it come out blank and the rest of the image stays in place.
    pub fn restart(&mut self, number: u8) -> Result<(), Fault> {
        loop {
            let marker = self.next_marker()?;
            match (marker, marker.wrapping_sub(number) % 8) {
                (..SOF0, _) | (RST0..=RST7, 6 | 7) => continue,
                (RST0..=RST7, 0 | 3..) => {}
                _ => self.marker = Some(marker),
            }
            return Ok(());
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn recovery_ends_a_file_that_ends_in_a_fill_byte() {
        assert_eq!(Source::new(&[1, 0xff], true).next_marker().ok(), Some(EOI));
    }
}
