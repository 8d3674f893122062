//! Reads FlatBuffers in place. Every access is checked, so there is no pass to verify them first.

use crate::error::{Error, Result, error};

pub fn damaged(what: &str) -> Error {
    error!(InvalidArgument, "the tokenizer's model is damaged ({what}); export the model again")
}

fn bytes_at<const N: usize>(buffer: &[u8], at: usize) -> Result<[u8; N]> {
    let bytes = buffer.get(at..).and_then(<[u8]>::first_chunk);
    bytes.copied().ok_or_else(|| damaged("an offset leads outside it"))
}

/// Where the offset that is stored at `at` leads.
fn follow(buffer: &[u8], at: usize) -> Result<usize> {
    Ok(at.saturating_add(u32::from_le_bytes(bytes_at(buffer, at)?) as usize))
}

/// The elements, of `N` bytes each, of the vector whose length is stored at `at`.
fn vector_at<const N: usize>(buffer: &[u8], at: usize) -> Result<&[[u8; N]]> {
    let len = u32::from_le_bytes(bytes_at(buffer, at)?) as usize;
    buffer[at + 4..].as_chunks().0.get(..len).ok_or_else(|| damaged("an array is cut short"))
}

/// A table. Its fields are numbered from zero in the order of the schema, and one that is absent
/// reads as zero or as empty.
#[derive(Clone, Copy)]
pub struct FlatTable<'a> {
    buffer: &'a [u8],
    start: usize,
    /// Each field's distance from `start`, or zero if the field is absent.
    fields: &'a [[u8; 2]],
}

impl<'a> FlatTable<'a> {
    pub fn root(buffer: &'a [u8]) -> Result<Self> {
        Self::at(buffer, follow(buffer, 0)?)
    }

    fn at(buffer: &'a [u8], start: usize) -> Result<Self> {
        let back = i32::from_le_bytes(bytes_at(buffer, start)?);
        let layout = usize::try_from(start as i64 - i64::from(back)).unwrap_or(usize::MAX);
        let len = usize::from(u16::from_le_bytes(bytes_at(buffer, layout)?));
        let fields = buffer[layout..].get(4..len).ok_or_else(|| damaged("a table is cut short"))?;
        Ok(Self { buffer, start, fields: fields.as_chunks().0 })
    }

    fn position(&self, field: usize) -> Option<usize> {
        let distance = usize::from(u16::from_le_bytes(*self.fields.get(field)?));
        (distance > 0).then_some(self.start + distance)
    }

    fn target(&self, field: usize) -> Result<Option<usize>> {
        self.position(field).map(|at| follow(self.buffer, at)).transpose()
    }

    pub fn has(&self, field: usize) -> bool {
        self.position(field).is_some()
    }

    pub fn scalar<const N: usize>(&self, field: usize) -> Result<[u8; N]> {
        self.position(field).map_or(Ok([0; N]), |at| bytes_at(self.buffer, at))
    }

    pub fn flag(&self, field: usize) -> Result<bool> {
        Ok(self.scalar(field)? != [0])
    }

    pub fn int(&self, field: usize) -> Result<i32> {
        self.scalar(field).map(i32::from_le_bytes)
    }

    /// A vector of numbers or structs of `N` bytes each.
    pub fn vector<const N: usize>(&self, field: usize) -> Result<&'a [[u8; N]]> {
        self.target(field)?.map_or(Ok(&[]), |at| vector_at(self.buffer, at))
    }

    /// A string, or a vector of bytes.
    pub fn bytes(&self, field: usize) -> Result<&'a [u8]> {
        self.vector::<1>(field).map(<[_]>::as_flattened)
    }

    pub fn table(&self, field: usize) -> Result<Self> {
        Self::at(self.buffer, self.target(field)?.ok_or_else(|| damaged("a table is missing"))?)
    }

    pub fn strings(&self, field: usize) -> Result<FlatStrings<'a>> {
        let (len, start) = (self.vector::<4>(field)?.len(), self.target(field)?.unwrap_or(0) + 4);
        Ok(FlatStrings { buffer: self.buffer, start, len })
    }
}

/// A vector of strings.
#[derive(Clone, Copy)]
pub struct FlatStrings<'a> {
    buffer: &'a [u8],
    start: usize,
    len: usize,
}

impl<'a> FlatStrings<'a> {
    pub fn len(&self) -> usize {
        self.len
    }

    /// The string of a token, by its id.
    pub fn get(&self, id: i32) -> Result<&'a [u8]> {
        let Some(index) = usize::try_from(id).ok().filter(|&index| index < self.len) else {
            return Err(error!(
                InvalidArgument,
                "the id {id} is not among the {} tokens", self.len
            ));
        };
        let at = follow(self.buffer, self.start + 4 * index)?;
        vector_at::<1>(self.buffer, at).map(<[_]>::as_flattened)
    }
}
