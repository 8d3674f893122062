//! Blocks from arithmetic-coded scans, sequential (annex F.2.4) and progressive (annex G.2).

use super::qm::{Bin, QmDecoder};
use super::scan::{EntropyDecoder, Mcu};
use super::segments::{Conditioning, Definitions};
use super::source::{Fault, Source};
use crate::kernels::image::jpeg::blocks::{Block, span};
use crate::kernels::image::jpeg::frame::{Band, Member, Pass, Scan};

/// Where the bins for the sizes of magnitudes start, in tables F.4 and F.5.
const DC_SIZES: usize = 20;
const LOW_AC_SIZES: usize = 189;
const HIGH_AC_SIZES: usize = 217;
/// The distance from the bin for a size to the bin for the bits of a magnitude of that size.
const SIZE_TO_BITS: usize = 14;

enum Stop {
    /// The data makes no sense, so the rest of the interval is passed over.
    Nonsense,
    Fault(Fault),
}

impl From<Fault> for Stop {
    fn from(fault: Fault) -> Self {
        Self::Fault(fault)
    }
}

/// The decoder's state, which each restart marker resets.
#[derive(Default)]
struct Interval {
    coder: QmDecoder,
    /// The bins of each table.
    dc_bins: Vec<[Bin; 64]>,
    ac_bins: Vec<[Bin; 256]>,
    /// For each member of the scan, the last DC coefficient and the bin that its difference
    /// selects.
    predictions: [(i16, usize); 4],
    is_lost: bool,
}

pub struct ArithmeticDecoder {
    band: Band,
    members: Vec<Member>,
    conditioning: [Conditioning; 16],
    interval: Interval,
}

impl ArithmeticDecoder {
    pub fn new(scan: &Scan, defined: &Definitions) -> Self {
        let (members, conditioning) = (scan.members.clone(), defined.conditioning);
        Self { band: scan.band, members, conditioning, interval: Interval::default() }
    }

    fn read_block(
        &mut self,
        source: &mut Source,
        member: usize,
        mut block: Block,
    ) -> Result<(), Stop> {
        let (band, Member { dc_table, ac_table, .. }) = (self.band, self.members[member]);
        let Interval { coder, dc_bins, ac_bins, predictions, .. } = &mut self.interval;
        if band.pass.uses_dc_table() {
            let (value, context) = &mut predictions[member];
            let mut model = Model { coder, source, bins: &mut dc_bins[dc_table] };
            let difference = model.dc_difference(context, self.conditioning[dc_table].dc_bounds)?;
            *value = value.wrapping_add(difference);
            *block.at(0) = *value << band.shift;
        }
        let mut model = Model { coder, source, bins: &mut ac_bins[ac_table] };
        match band.pass {
            Pass::DcFirst => {}
            Pass::DcRefinement => *block.at(0) |= i16::from(model.decide_evenly()?) << band.shift,
            Pass::Sequential | Pass::AcFirst => {
                model.first_ac(band, self.conditioning[ac_table].ac_split.into(), block)?;
            }
            Pass::AcRefinement => model.refine_ac(band, block)?,
        }
        Ok(())
    }
}

impl EntropyDecoder for ArithmeticDecoder {
    fn start_interval(&mut self, _: &mut Source) {
        let tables =
            self.members.iter().fold(0, |last, m| last.max(m.dc_table).max(m.ac_table)) + 1;
        self.interval = Interval {
            dc_bins: vec![[Bin::default(); _]; tables],
            ac_bins: vec![[Bin::default(); _]; tables],
            ..Interval::default()
        };
    }

    fn read_mcu(&mut self, source: &mut Source, mcu: Mcu) -> Result<(), Fault> {
        for slot in mcu.slots {
            if self.interval.is_lost {
                break;
            }
            let block = mcu.grids[slot.component].block(slot.place(mcu.place));
            match self.read_block(source, slot.member, block) {
                Ok(()) => {}
                Err(Stop::Nonsense) => self.interval.is_lost = true,
                Err(Stop::Fault(fault)) => return Err(fault),
            }
        }
        Ok(())
    }
}

/// The coder with one table's bins.
struct Model<'a, 'file> {
    coder: &'a mut QmDecoder,
    source: &'a mut Source<'file>,
    bins: &'a mut [Bin],
}

impl Model<'_, '_> {
    #[inline(always)]
    fn decide(&mut self, bin: usize) -> Result<bool, Fault> {
        self.coder.decide(self.source, &mut self.bins[bin])
    }

    fn decide_evenly(&mut self) -> Result<bool, Fault> {
        self.coder.decide_evenly(self.source)
    }

    /// Decodes a number of at least `size` bits. The number's size is coded in unary, from `bin`
    /// on.
    fn magnitude(&mut self, mut size: u32, mut bin: usize) -> Result<i32, Stop> {
        while self.decide(bin)? {
            (size, bin) = (size + 1, bin + 1);
            if size > 15 {
                return Err(Stop::Nonsense);
            }
        }
        (1..size).try_fold(1, |bits, _| Ok(2 * bits + i32::from(self.decide(bin + SIZE_TO_BITS)?)))
    }

    fn dc_difference(&mut self, context: &mut usize, bounds: [u8; 2]) -> Result<i16, Stop> {
        let bin = std::mem::take(context);
        if !self.decide(bin)? {
            return Ok(0);
        }
        let is_negative = self.decide(bin + 1)?;
        let sign = usize::from(is_negative);
        let excess = if self.decide(bin + 2 + sign)? { self.magnitude(1, DC_SIZES)? } else { 0 };
        *context = match (i32::BITS - excess.leading_zeros()) as u8 {
            size if size < bounds[0] => 0,
            size if size > bounds[1] => 12 + 4 * sign,
            _ => 4 + 4 * sign,
        };
        Ok(signed(excess + 1, is_negative))
    }

    fn first_ac(&mut self, band: Band, split: usize, mut block: Block) -> Result<(), Stop> {
        let mut k = band.start.max(1);
        while k <= band.end && !self.decide(ac_bin(k))? {
            while !self.decide(ac_bin(k) + 1)? {
                k = next_in(band, k)?;
            }
            let is_negative = self.decide_evenly()?;
            let excess = if !self.decide(ac_bin(k) + 2)? {
                0
            } else if !self.decide(ac_bin(k) + 2)? {
                1
            } else {
                self.magnitude(2, if k <= split { LOW_AC_SIZES } else { HIGH_AC_SIZES })?
            };
            block.set(k, signed(excess + 1, is_negative) << band.shift);
            k += 1;
        }
        Ok(())
    }

    fn refine_ac(&mut self, band: Band, mut block: Block) -> Result<(), Stop> {
        let (mut k, known, unit) = (band.start, block.nonzero(), 1 << band.shift);
        // The band cannot end before the coefficients that are known.
        while k <= band.end && (known & span(k, band.end + 1) != 0 || !self.decide(ac_bin(k))?) {
            while *block.at(k) == 0 && !self.decide(ac_bin(k) + 1)? {
                k = next_in(band, k)?;
            }
            match *block.at(k) {
                0 => block.set(k, signed(unit, self.decide_evenly()?)),
                old if self.decide(ac_bin(k) + 2)? => {
                    block.set(k, old.wrapping_add(signed(unit, old < 0)));
                }
                _ => {}
            }
            k += 1;
        }
        Ok(())
    }
}

/// The first of a coefficient's three bins: for the end of the band, for zero, and for its size.
fn ac_bin(k: usize) -> usize {
    3 * (k - 1)
}

fn next_in(band: Band, k: usize) -> Result<usize, Stop> {
    if k < band.end { Ok(k + 1) } else { Err(Stop::Nonsense) }
}

fn signed(magnitude: i32, is_negative: bool) -> i16 {
    (if is_negative { -magnitude } else { magnitude }) as i16
}
