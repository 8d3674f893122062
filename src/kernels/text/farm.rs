//! FarmHash's 64-bit fingerprint.
//!
//! The `farmhash` crate takes one round too many when the length is 128, 192, 256 and so on.

use std::num::Wrapping;

type Word = Wrapping<u64>;

const K0: Word = Wrapping(0xc3a5_c85c_97cb_3127);
const K1: Word = Wrapping(0xb492_b66f_be98_f273);
const K2: Word = Wrapping(0x9ae1_6a3b_2f90_404f);

pub fn fingerprint(bytes: &[u8]) -> u64 {
    if bytes.len() <= 64 { short(bytes).0 } else { long(bytes).0 }
}

/// One fingerprint from two, as TensorFlow chains them.
pub fn chain(first: u64, second: u64) -> u64 {
    let factor = Wrapping(0xc6a4_a793_5bd1_e995);
    let mixed = Wrapping(first) ^ factor ^ (fold(Wrapping(second) * factor) * factor);
    fold(fold(mixed * factor) * factor).0
}

/// Up to eight bytes as a little-endian number.
#[inline]
pub fn load(bytes: &[u8]) -> Word {
    let mut word = [0; 8];
    word[..bytes.len()].copy_from_slice(bytes);
    Wrapping(u64::from_le_bytes(word))
}

fn fold(word: Word) -> Word {
    word ^ (word >> 47)
}

fn rotate(word: Word, bits: u32) -> Word {
    Wrapping(word.0.rotate_right(bits))
}

fn blend(u: Word, v: Word, factor: Word) -> Word {
    fold((v ^ fold((u ^ v) * factor)) * factor) * factor
}

fn short(bytes: &[u8]) -> Word {
    let (len, size) = (bytes.len(), Wrapping(bytes.len() as u64));
    let (at, factor) = (|at: usize| load(&bytes[at..at + 8]), K2 + size + size);
    match len {
        0 => K2,
        1..4 => {
            let y = load(&[bytes[0], bytes[len / 2]]);
            let z = size + (load(&bytes[len - 1..]) << 2);
            fold((y * K2) ^ (z * K0)) * K2
        }
        4..8 => blend(size + (load(&bytes[..4]) << 3), load(&bytes[len - 4..]), factor),
        8..=16 => {
            let (a, b) = (at(0) + K2, at(len - 8));
            blend(rotate(b, 37) * factor + a, (rotate(a, 25) + b) * factor, factor)
        }
        _ => {
            let a = at(0) * if len <= 32 { K1 } else { K2 };
            let (b, c) = (at(8), at(len - 8) * factor);
            let y = rotate(a + b, 43) + rotate(c, 30) + at(len - 16) * K2;
            let z = blend(y, a + rotate(b + K2, 18) + c, factor);
            if len <= 32 {
                return z;
            }
            let (e, f) = (at(16) * factor, at(24));
            let (g, h) = ((y + at(len - 32)) * factor, (z + at(len - 24)) * factor);
            blend(rotate(e + f, 43) + rotate(g, 30) + h, e + rotate(f + a, 18) + g, factor)
        }
    }
}

#[derive(Default)]
struct State {
    x: Word,
    y: Word,
    z: Word,
    v: (Word, Word),
    w: (Word, Word),
}

impl State {
    /// Takes in 64 bytes.
    fn absorb(self, block: &[u8], factor: Word, weight: Word) -> Self {
        let at = |word: usize| load(&block[word * 8..][..8]);
        let half = |from: usize, a: Word, b: Word| {
            let (first, last) = (a + at(from), at(from + 3));
            let sum = first + at(from + 1) + at(from + 2);
            (sum + last, rotate(b + first + last, 21) + rotate(sum, 44) + first)
        };
        let Self { x, y, z, v, w } = self;
        let x = (rotate(x + y + v.0 + at(1), 37) * factor) ^ (w.1 * weight);
        let y = rotate(y + v.1 + at(6), 42) * factor + v.0 * weight + at(5);
        let z = rotate(z + w.0, 33) * factor;
        Self { x: z, y, z: x, v: half(0, v.1 * factor, x + w.0), w: half(4, z + w.1, y + at(2)) }
    }
}

fn long(bytes: &[u8]) -> Word {
    let (seed, offset, last) = (Wrapping(81), Wrapping(113), bytes.len() - 1);
    let (x, y) = (seed * K2 + load(&bytes[..8]), seed * K1 + offset);
    let start = State { x, y, z: fold(y * K2 + offset) * K2, ..State::default() };
    let blocks = bytes[..last].chunks_exact(64);
    let mut state = blocks.fold(start, |state, block| state.absorb(block, K1, Wrapping(1)));
    let factor = K1 + Wrapping((state.z.0 & 0xff) << 1);
    state.w.0 += last as u64 % 64;
    state.v.0 += state.w.0;
    state.w.0 += state.v.0;
    let State { x, y, z, v, w } = state.absorb(&bytes[last - 63..], factor, Wrapping(9));
    blend(blend(v.0, w.0, factor) + fold(y) * K0 + z, blend(v.1, w.1, factor) + x, factor)
}
