//! A Huffman table, arranged for decoding.

use super::source::{Fault, require};
use crate::kernels::image::jpeg::tables::{Class, HuffmanTable};

/// Codes up to this long take one look-up.
pub const LOOKAHEAD: u32 = 10;

#[derive(Clone, Copy, Default)]
#[repr(C, align(4))]
pub struct Entry {
    /// The length of the code and of the amplitude after it.
    pub total: u8,
    pub length: u8,
    /// The high half of the symbol, which counts the zeros before a coefficient.
    pub run: u8,
    /// The low half of the symbol, which counts the bits of the coefficient's amplitude.
    pub size: u8,
}

impl Entry {
    fn new(symbol: u8, length: u8) -> Self {
        Self { total: length + (symbol & 15), length, run: symbol >> 4, size: symbol & 15 }
    }
}

pub struct Codebook {
    /// Indexed by the next bits of the data. Longer codes have a length of zero.
    short: [Entry; 1 << LOOKAHEAD],
    /// Indexed by the next 16 bits of the data, less `first_long`.
    long: Vec<Entry>,
    first_long: usize,
}

impl Codebook {
    pub fn new(table: &HuffmanTable, class: Class) -> Result<Self, Fault> {
        let mut book = Self { short: [Entry::default(); _], long: Vec::new(), first_long: 0 };
        for (symbol, code, length) in table.codes() {
            // No code may be all ones.
            let is_valid = code + 1 < 1 << length && (class == Class::Ac || symbol < 16);
            require(is_valid, "a Huffman table is not valid")?;
            let (entry, code) = (Entry::new(symbol, length), code as usize);
            if let Some(spare) = LOOKAHEAD.checked_sub(length.into()) {
                book.short[code << spare..][..1 << spare].fill(entry);
                book.first_long = (code + 1) << (16 - length);
            } else {
                book.long.extend(std::iter::repeat_n(entry, 1 << (16 - length)));
            }
        }
        Ok(book)
    }

    /// The code at the top of `window`, if it is a short one.
    #[inline(always)]
    pub fn short(&self, window: u64) -> Option<Entry> {
        Some(self.short[(window >> (64 - LOOKAHEAD)) as usize]).filter(|entry| entry.total != 0)
    }

    /// The code at the top of `window`, if it is not a short one. What is no code at all counts as
    /// 17 bits that mean zero.
    #[inline(always)]
    pub fn long(&self, window: u64) -> Entry {
        let index = ((window >> 48) as usize).wrapping_sub(self.first_long);
        self.long.get(index).copied().unwrap_or(Entry::new(0, 17))
    }

    #[inline(always)]
    pub fn find(&self, window: u64) -> Entry {
        self.short(window).unwrap_or_else(|| self.long(window))
    }
}
