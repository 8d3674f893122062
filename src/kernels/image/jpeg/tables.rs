//! The zigzag order, and the tables that annex K suggests.

/// The place in zigzag order of each coefficient, row by row.
#[rustfmt::skip]
pub const ZIGZAG: [usize; 64] = [
     0,  1,  5,  6, 14, 15, 27, 28,
     2,  4,  7, 13, 16, 26, 29, 42,
     3,  8, 12, 17, 25, 30, 41, 43,
     9, 11, 18, 24, 31, 40, 44, 53,
    10, 19, 23, 32, 39, 45, 52, 54,
    20, 22, 33, 38, 46, 51, 55, 60,
    21, 34, 37, 47, 50, 56, 59, 61,
    35, 36, 48, 49, 57, 58, 62, 63,
];

/// The quantization tables for luminance and for chrominance, row by row.
#[rustfmt::skip]
pub const QUANTIZATION: [[u8; 64]; 2] = [
    [
        16, 11, 10, 16,  24,  40,  51,  61,
        12, 12, 14, 19,  26,  58,  60,  55,
        14, 13, 16, 24,  40,  57,  69,  56,
        14, 17, 22, 29,  51,  87,  80,  62,
        18, 22, 37, 56,  68, 109, 103,  77,
        24, 35, 55, 64,  81, 104, 113,  92,
        49, 64, 78, 87, 103, 121, 120, 101,
        72, 92, 95, 98, 112, 100, 103,  99,
    ],
    [
        17, 18, 24, 47, 99, 99, 99, 99,
        18, 21, 26, 66, 99, 99, 99, 99,
        24, 26, 56, 99, 99, 99, 99, 99,
        47, 66, 99, 99, 99, 99, 99, 99,
        99, 99, 99, 99, 99, 99, 99, 99,
        99, 99, 99, 99, 99, 99, 99, 99,
        99, 99, 99, 99, 99, 99, 99, 99,
        99, 99, 99, 99, 99, 99, 99, 99,
    ],
];

/// Which coefficients a Huffman table is for.
#[derive(Clone, Copy, PartialEq)]
pub enum Class {
    Dc,
    Ac,
}

/// A Huffman table as a file holds it.
#[derive(Clone)]
pub struct HuffmanTable {
    /// How many codes there are of each length from 1 to 16.
    pub counts: [u8; 16],
    /// The symbols are in the order of their codes.
    pub symbols: Vec<u8>,
}

impl HuffmanTable {
    /// Table 0 is for luminance and table 1 for chrominance.
    pub fn standard(class: Class, index: usize) -> Option<Self> {
        let (counts, short): (_, &[u8]) = match (class, index) {
            (Class::Dc, 0) => ([0, 1, 5, 1, 1, 1, 1, 1, 1, 0, 0, 0, 0, 0, 0, 0], &[]),
            (Class::Dc, 1) => ([0, 3, 1, 1, 1, 1, 1, 1, 1, 1, 1, 0, 0, 0, 0, 0], &[]),
            (Class::Ac, 0) => ([0, 2, 1, 3, 3, 2, 4, 3, 5, 5, 4, 4, 0, 0, 1, 125], &LUMINANCE_AC),
            (Class::Ac, 1) => ([0, 2, 1, 2, 4, 4, 3, 4, 7, 5, 4, 4, 0, 1, 2, 119], &CHROMINANCE_AC),
            _ => return None,
        };
        // The symbols that are not listed follow in ascending order.
        let rest = (0..=u8::MAX).filter(|symbol| match class {
            Class::Dc => *symbol < 12,
            Class::Ac => (1..=10).contains(&(symbol & 15)) && !short.contains(symbol),
        });
        Some(Self { counts, symbols: short.iter().copied().chain(rest).collect() })
    }

    /// Each symbol with its code and that code's length, as annex C assigns them.
    pub fn codes(&self) -> impl Iterator<Item = (u8, u32, u8)> {
        let lengths = (1..).zip(self.counts).flat_map(|(n, count)| (0..count).map(move |_| n));
        self.symbols.iter().zip(lengths).scan(0, |next: &mut u32, (&symbol, length)| {
            let code = *next >> (16 - length);
            *next += 1 << (16 - length);
            Some((symbol, code, length))
        })
    }
}

/// The symbols whose codes are shorter than 16 bits.
const LUMINANCE_AC: [u8; 37] = [
    0x01, 0x02, 0x03, 0x00, 0x04, 0x11, 0x05, 0x12, 0x21, 0x31, 0x41, 0x06, 0x13, 0x51, 0x61, 0x07,
    0x22, 0x71, 0x14, 0x32, 0x81, 0x91, 0xa1, 0x08, 0x23, 0x42, 0xb1, 0xc1, 0x15, 0x52, 0xd1, 0xf0,
    0x24, 0x33, 0x62, 0x72, 0x82,
];
const CHROMINANCE_AC: [u8; 43] = [
    0x00, 0x01, 0x02, 0x03, 0x11, 0x04, 0x05, 0x21, 0x31, 0x06, 0x12, 0x41, 0x51, 0x07, 0x61, 0x71,
    0x13, 0x22, 0x32, 0x81, 0x08, 0x14, 0x42, 0x91, 0xa1, 0xb1, 0xc1, 0x09, 0x23, 0x33, 0x52, 0xf0,
    0x15, 0x62, 0x72, 0xd1, 0x0a, 0x16, 0x24, 0x34, 0xe1, 0x25, 0xf1,
];
