//! Huffman coding of a scan's symbols, and the tables that suit them best.

use std::cmp::Reverse;
use std::collections::BinaryHeap;

use crate::kernels::image::jpeg::tables::{Class, HuffmanTable};

pub trait Sink {
    /// Takes a symbol, and `count` bits that follow it.
    fn symbol(&mut self, class: Class, table: usize, symbol: u8, bits: u32, count: u32);
    fn bits(&mut self, bits: u32, count: u32);
}

/// An array that is indexed by class, table and symbol.
type BySymbol<T> = [[[T; 256]; 2]; 2];

/// Counts how often each symbol occurs.
pub struct SymbolCounts(BySymbol<u32>);

impl Sink for SymbolCounts {
    #[inline(always)]
    fn symbol(&mut self, class: Class, table: usize, symbol: u8, _: u32, _: u32) {
        self.0[class as usize][table][usize::from(symbol)] += 1;
    }

    fn bits(&mut self, _: u32, _: u32) {}
}

impl SymbolCounts {
    pub fn new() -> Self {
        Self([[[0; _]; _]; _])
    }

    /// The table of annex K.2, for symbols of which at least one has occurred.
    pub fn best_table(&self, class: Class, table: usize) -> HuffmanTable {
        let depths = depths(&self.0[class as usize][table]);
        let mut symbols = Vec::from_iter((0..=u8::MAX).filter(|&at| depths[usize::from(at)] > 0));
        symbols.sort_by_key(|&symbol| depths[usize::from(symbol)]);
        let mut counts = [0u16; 257];
        depths.iter().filter(|&&depth| depth > 0).for_each(|&depth| counts[depth] += 1);
        // Of two codes that are too long, one moves up and the other shares a shorter one's place.
        for long in (17..counts.len()).rev() {
            while counts[long] > 0
                && let Some(short) = counts[..long - 1].iter().rposition(|&count| count > 0)
            {
                counts[long] -= 2;
                counts[long - 1] += 1;
                counts[short + 1] += 2;
                counts[short] -= 1;
            }
        }
        if let Some(longest) = counts.iter_mut().rfind(|count| **count > 0) {
            *longest -= 1;
        }
        HuffmanTable { counts: std::array::from_fn(|at| counts[at + 1] as u8), symbols }
    }
}

/// Each symbol's depth in Huffman's tree. One more symbol takes the code that is all ones.
fn depths(frequencies: &[u32; 256]) -> [usize; 257] {
    let leaves =
        frequencies.iter().chain(&[1]).enumerate().filter(|(_, frequency)| **frequency > 0);
    // The rarest tree comes first, and of equals the one named after the highest symbol.
    let mut trees = BinaryHeap::from_iter(
        leaves.map(|(symbol, &frequency)| (Reverse(u64::from(frequency)), symbol, vec![symbol])),
    );
    let mut depths = [0; _];
    while let (Some((first, name, mut symbols)), Some((second, _, others))) =
        (trees.pop(), trees.pop())
    {
        symbols.extend(others);
        symbols.iter().for_each(|&symbol| depths[symbol] += 1);
        trees.push((Reverse(first.0 + second.0), name, symbols));
    }
    depths
}

/// Appends a scan's data to a file.
pub struct Writer<'a> {
    file: &'a mut Vec<u8>,
    /// Each code and its length.
    codes: BySymbol<(u16, u8)>,
    pending: u64,
    count: u32,
}

impl<'a> Writer<'a> {
    pub fn new(file: &'a mut Vec<u8>, tables: &[(Class, usize, HuffmanTable)]) -> Self {
        let mut codes: BySymbol<_> = [[[(0, 0); _]; _]; _];
        for (class, index, table) in tables {
            for (symbol, code, length) in table.codes() {
                codes[*class as usize][*index][usize::from(symbol)] = (code as u16, length);
            }
        }
        Self { file, codes, pending: 0, count: 0 }
    }

    /// Fills the last byte with ones.
    pub fn finish(mut self) {
        self.bits(0x7f, 7);
        self.flush_bytes();
    }

    #[cold]
    fn flush_bytes(&mut self) {
        while self.count >= 8 {
            self.count -= 8;
            match (self.pending >> self.count) as u8 {
                0xff => self.file.extend([0xff, 0]),
                byte => self.file.push(byte),
            }
        }
    }
}

impl Sink for Writer<'_> {
    #[inline(always)]
    fn symbol(&mut self, class: Class, table: usize, symbol: u8, bits: u32, count: u32) {
        let (code, length) = self.codes[class as usize][table][usize::from(symbol)];
        self.bits(u32::from(code) << count | bits, u32::from(length) + count);
    }

    #[inline(always)]
    fn bits(&mut self, bits: u32, count: u32) {
        self.pending = self.pending << count | u64::from(bits);
        self.count += count;
        if let Some(left) = self.count.checked_sub(32) {
            let word = ((self.pending >> left) as u32).to_be_bytes();
            if word.into_iter().max() == Some(0xff) {
                return self.flush_bytes();
            }
            self.file.extend_from_slice(&word);
            self.count = left;
        }
    }
}
