//! The QM coder, which decodes binary decisions and learns their odds (annex D).

use super::source::{CUT_SHORT, Fault, Source};

/// Table D.2: the odds of the less probable symbol, and the next state after it and after the more
/// probable one. The last state is for decisions whose odds stay even.
#[rustfmt::skip]
const STATES: [(u16, u8, u8); 114] = [
    (0x5a1d,   1,   1), (0x2586,  14,   2), (0x1114,  16,   3), (0x080b,  18,   4),
    (0x03d8,  20,   5), (0x01da,  23,   6), (0x00e5,  25,   7), (0x006f,  28,   8),
    (0x0036,  30,   9), (0x001a,  33,  10), (0x000d,  35,  11), (0x0006,   9,  12),
    (0x0003,  10,  13), (0x0001,  12,  13), (0x5a7f,  15,  15), (0x3f25,  36,  16),
    (0x2cf2,  38,  17), (0x207c,  39,  18), (0x17b9,  40,  19), (0x1182,  42,  20),
    (0x0cef,  43,  21), (0x09a1,  45,  22), (0x072f,  46,  23), (0x055c,  48,  24),
    (0x0406,  49,  25), (0x0303,  51,  26), (0x0240,  52,  27), (0x01b1,  54,  28),
    (0x0144,  56,  29), (0x00f5,  57,  30), (0x00b7,  59,  31), (0x008a,  60,  32),
    (0x0068,  62,  33), (0x004e,  63,  34), (0x003b,  32,  35), (0x002c,  33,   9),
    (0x5ae1,  37,  37), (0x484c,  64,  38), (0x3a0d,  65,  39), (0x2ef1,  67,  40),
    (0x261f,  68,  41), (0x1f33,  69,  42), (0x19a8,  70,  43), (0x1518,  72,  44),
    (0x1177,  73,  45), (0x0e74,  74,  46), (0x0bfb,  75,  47), (0x09f8,  77,  48),
    (0x0861,  78,  49), (0x0706,  79,  50), (0x05cd,  48,  51), (0x04de,  50,  52),
    (0x040f,  50,  53), (0x0363,  51,  54), (0x02d4,  52,  55), (0x025c,  53,  56),
    (0x01f8,  54,  57), (0x01a4,  55,  58), (0x0160,  56,  59), (0x0125,  57,  60),
    (0x00f6,  58,  61), (0x00cb,  59,  62), (0x00ab,  61,  63), (0x008f,  61,  32),
    (0x5b12,  65,  65), (0x4d04,  80,  66), (0x412c,  81,  67), (0x37d8,  82,  68),
    (0x2fe8,  83,  69), (0x293c,  84,  70), (0x2379,  86,  71), (0x1edf,  87,  72),
    (0x1aa9,  87,  73), (0x174e,  72,  74), (0x1424,  72,  75), (0x119c,  74,  76),
    (0x0f6b,  74,  77), (0x0d51,  75,  78), (0x0bb6,  77,  79), (0x0a40,  77,  48),
    (0x5832,  80,  81), (0x4d1c,  88,  82), (0x438e,  89,  83), (0x3bdd,  90,  84),
    (0x34ee,  91,  85), (0x2eae,  92,  86), (0x299a,  93,  87), (0x2516,  86,  71),
    (0x5570,  88,  89), (0x4ca9,  95,  90), (0x44d9,  96,  91), (0x3e22,  97,  92),
    (0x3824,  99,  93), (0x32b4,  99,  94), (0x2e17,  93,  86), (0x56a8,  95,  96),
    (0x4f46, 101,  97), (0x47e5, 102,  98), (0x41cf, 103,  99), (0x3c3d, 104, 100),
    (0x375e,  99,  93), (0x5231, 105, 102), (0x4c0f, 106, 103), (0x4639, 107, 104),
    (0x415e, 103,  99), (0x5627, 105, 106), (0x50e7, 108, 107), (0x4b85, 109, 103),
    (0x5597, 110, 109), (0x504f, 111, 107), (0x5a10, 110, 111), (0x5522, 112, 109),
    (0x59eb, 112, 111), (0x5a1d, 113, 113),
];

/// The states in which the less probable symbol becomes the more probable one.
const SWITCHES: [u8; 10] = [0, 14, 36, 64, 80, 88, 95, 105, 110, 112];

/// What is known of the odds of one kind of decision.
#[derive(Clone, Copy, Default)]
pub struct Bin {
    state: u8,
    likely: bool,
}

#[derive(Default)]
pub struct QmDecoder {
    /// The interval is zero until the first decision.
    interval: u32,
    /// The offset into the interval, followed by `spare` bits that have been read ahead.
    code: u64,
    spare: u32,
}

impl QmDecoder {
    #[inline(always)]
    pub fn decide(&mut self, source: &mut Source, bin: &mut Bin) -> Result<bool, Fault> {
        self.renormalize(source)?;
        let (odds, after_unlikely, after_likely) = STATES[usize::from(bin.state)];
        let (odds, likely) = (u32::from(odds), bin.likely);
        let lower = self.interval - odds;
        let is_upper = self.code >= u64::from(lower) << self.spare;
        if is_upper {
            self.code -= u64::from(lower) << self.spare;
        }
        self.interval = if is_upper { odds } else { lower };
        // The more probable symbol always has the larger part.
        if is_upper != (lower < odds) {
            *bin = Bin { state: after_unlikely, likely: likely != SWITCHES.contains(&bin.state) };
            return Ok(!likely);
        }
        if self.interval < 0x8000 {
            bin.state = after_likely;
        }
        Ok(likely)
    }

    pub fn decide_evenly(&mut self, source: &mut Source) -> Result<bool, Fault> {
        self.decide(source, &mut Bin { state: STATES.len() as u8 - 1, likely: false })
    }

    #[inline(always)]
    fn renormalize(&mut self, source: &mut Source) -> Result<(), Fault> {
        if self.interval == 0 {
            self.fetch(source)?;
            self.fetch(source)?;
            self.interval = 0x10000;
        }
        while self.interval < 0x8000 {
            if self.spare == 0 {
                self.fetch(source)?;
                self.spare = 8;
            }
            let shift = self.spare.min(self.interval.leading_zeros() - 16);
            self.spare -= shift;
            self.interval <<= shift;
        }
        Ok(())
    }

    /// TensorFlow never reads a byte of arithmetic-coded data again, and keeps no rows if that data
    /// is cut short.
    fn fetch(&mut self, source: &mut Source) -> Result<(), Fault> {
        let byte = source.coded_byte().map_err(|_| Fault::Damaged(CUT_SHORT))?;
        source.commit();
        self.code = self.code << 8 | u64::from(byte.unwrap_or(0));
        Ok(())
    }
}
