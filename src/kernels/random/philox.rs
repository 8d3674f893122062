//! The Philox 4x32-10 generator of Salmon et al., which maps a key and a counter to 128 bits.

pub type Block = [u32; 4];

#[derive(Clone, Copy)]
pub struct Philox {
    pub key: u64,
    pub counter: u128,
}

impl Philox {
    /// Where a stateful op starts.
    pub fn from_seeds(first: u64, second: u64) -> Self {
        Self { key: first, counter: u128::from(second) << 64 }
    }

    /// Where a stateless op starts. Its seeds are mixed first, as they are often small numbers.
    pub fn from_mixed_seeds(first: u64, second: u64) -> Self {
        let counter = u128::from(second) << 64 | u128::from(first);
        let [a, b, c, d] = Self { key: 0x0246_1e29_3ec8_f720, counter }.block();
        Self::from_seeds(join(a, b), join(c, d))
    }

    pub fn skip(self, blocks: usize) -> Self {
        Self { counter: self.counter.wrapping_add(blocks as u128), ..self }
    }

    #[inline]
    pub fn block(self) -> Block {
        let mut words = [0, 32, 64, 96].map(|shift| (self.counter >> shift) as u32);
        let (mut low, mut high) = (self.key as u32, (self.key >> 32) as u32);
        for _ in 0..10 {
            let [a, b, c, d] = words;
            let (p, q) = (u64::from(a) * 0xd251_1f53, u64::from(c) * 0xcd9e_8d57);
            words = [(q >> 32) as u32 ^ b ^ low, q as u32, (p >> 32) as u32 ^ d ^ high, p as u32];
            (low, high) = (low.wrapping_add(0x9e37_79b9), high.wrapping_add(0xbb67_ae85));
        }
        words
    }

    pub fn blocks(self) -> impl Iterator<Item = Block> {
        (0..).map(move |at| self.skip(at).block())
    }
}

pub fn join(low: u32, high: u32) -> u64 {
    u64::from(high) << 32 | u64::from(low)
}

/// A number in [0, 1) from as many low bits of the word as a float's mantissa has.
pub fn fraction(word: u32, bits: u32) -> f32 {
    (word & ((1 << bits) - 1)) as f32 / (1 << bits) as f32
}

/// Two numbers in [0, 1).
pub fn double_fractions([a, b, c, d]: Block) -> [f64; 2] {
    [join(b, a), join(d, c)].map(|bits| (bits & ((1 << 52) - 1)) as f64 * f64::EPSILON)
}
