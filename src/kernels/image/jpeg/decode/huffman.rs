//! Blocks from Huffman-coded scans, sequential (annex F.2.2) and progressive (annex G.2).

use super::bits::{Bits, Buffered, Cursor, Stream, Streamed};
use super::codebook::{Codebook, Entry};
use super::scan::{EntropyDecoder, Mcu};
use super::segments::Definitions;
use super::source::{Fault, Source};
use crate::kernels::image::jpeg::blocks::{Block, places, span};
use crate::kernels::image::jpeg::frame::{Band, Pass, Scan};
use crate::kernels::image::jpeg::tables::{Class, HuffmanTable};

/// A block's data is never longer than this, stuffed bytes included.
const MAX_BLOCK_BYTES: usize = 512;

enum Reader {
    Buffered(Cursor),
    Streamed(Stream),
}

pub struct HuffmanDecoder {
    state: State,
    reader: Reader,
    data: Vec<u8>,
    may_be_eager: bool,
    is_starved: bool,
}

impl HuffmanDecoder {
    pub fn new(scan: &Scan, defined: &Definitions) -> Result<Self, Fault> {
        let pass = scan.band.pass;
        let codebook = |class: Class, index: usize| {
            let table = defined.huffman[class as usize].get(index).cloned().flatten();
            // The frames of a video leave out the standard tables.
            let standard =
                || HuffmanTable::standard(class, index).filter(|_| pass == Pass::Sequential);
            let table =
                table.or_else(standard).ok_or(Fault::Damaged("a Huffman table is missing"))?;
            Codebook::new(&table, class)
        };
        let (mut dc, mut ac) = (Vec::new(), Vec::new());
        for member in &scan.members {
            if pass.uses_dc_table() {
                dc.push(codebook(Class::Dc, member.dc_table)?);
            }
            if pass.uses_ac_table() {
                ac.push(codebook(Class::Ac, member.ac_table)?);
            }
        }
        Ok(Self {
            state: State { band: scan.band, dc, ac, predictions: [0; 4], end_of_band_run: 0 },
            reader: Reader::Buffered(Cursor::default()),
            data: Vec::new(),
            may_be_eager: pass == Pass::Sequential && defined.restart_interval == 0,
            is_starved: false,
        })
    }
}

impl EntropyDecoder for HuffmanDecoder {
    fn start_interval(&mut self, source: &mut Source) {
        self.is_starved &= source.marker.is_some();
        (self.state.predictions, self.state.end_of_band_run) = ([0; 4], 0);
        self.data.clear();
        self.reader = if source.coded_segment(&mut self.data) {
            self.data.extend(Buffered::PADDING);
            Reader::Buffered(Buffered::start(&self.data))
        } else {
            Reader::Streamed(Stream::default())
        };
    }

    fn is_starved(&self) -> bool {
        self.is_starved
    }

    #[inline(always)]
    fn read_mcu(&mut self, source: &mut Source, mcu: Mcu) -> Result<(), Fault> {
        match &mut self.reader {
            Reader::Buffered(cursor) => {
                let mut bits = Buffered { data: &self.data, cursor: *cursor };
                self.state.read_mcu(&mut bits, mcu)?;
                (*cursor, self.is_starved) = (bits.cursor, bits.is_overrun());
            }
            Reader::Streamed(stream) => {
                stream.is_eager =
                    self.may_be_eager && source.remaining() >= MAX_BLOCK_BYTES * mcu.slots.len();
                let mut bits = Streamed { stream: *stream, source };
                self.state.read_mcu(&mut bits, mcu)?;
                (*stream, self.is_starved) = (bits.stream, bits.stream.is_overrun);
                source.commit();
            }
        }
        Ok(())
    }
}

struct State {
    band: Band,
    /// One codebook for each member of the scan, if the pass uses that class of table.
    dc: Vec<Codebook>,
    ac: Vec<Codebook>,
    predictions: [i16; 4],
    /// How many more blocks have no new coefficient in the band.
    end_of_band_run: u32,
}

impl State {
    #[inline(always)]
    fn read_mcu(&mut self, bits: &mut impl Bits, mcu: Mcu) -> Result<(), Fault> {
        for slot in mcu.slots {
            let block = &mut mcu.grids[slot.component].block(slot.place(mcu.place));
            match self.band.pass {
                Pass::Sequential => {
                    self.dc(bits, slot.member, block)?;
                    sequential_ac(bits, &self.ac[slot.member], block)?;
                }
                Pass::DcFirst => self.dc(bits, slot.member, block)?,
                Pass::DcRefinement => *block.at(0) |= (bits.take(1)? as i16) << self.band.shift,
                Pass::AcFirst => self.first_ac(bits, block)?,
                Pass::AcRefinement => self.refine_ac(bits, block)?,
            }
        }
        Ok(())
    }

    #[inline(always)]
    fn dc(&mut self, bits: &mut impl Bits, member: usize, block: &mut Block) -> Result<(), Fault> {
        let prediction = &mut self.predictions[member];
        *prediction = prediction.wrapping_add(bits.coefficient(&self.dc[member])?.1);
        *block.at(0) = *prediction << self.band.shift;
        Ok(())
    }

    #[inline(always)]
    fn first_ac(&mut self, bits: &mut impl Bits, block: &mut Block) -> Result<(), Fault> {
        let (Band { start: mut k, end, shift, .. }, book) = (self.band, &self.ac[0]);
        while self.end_of_band_run == 0 && k <= end {
            let (Entry { run, size, .. }, value) = bits.coefficient(book)?;
            k += usize::from(run);
            if size != 0 {
                block.set(k, value << shift);
            } else if run != 15 {
                self.end_of_band_run = run_length(bits, run)?;
            }
            k += 1;
        }
        self.end_of_band_run = self.end_of_band_run.saturating_sub(1);
        Ok(())
    }

    /// A run counts only coefficients that are still zero. Each other coefficient on the way gets a
    /// correction bit.
    #[inline(always)]
    fn refine_ac(&mut self, bits: &mut impl Bits, block: &mut Block) -> Result<(), Fault> {
        let (Band { start, end, shift, .. }, book) = (self.band, &self.ac[0]);
        let (mut ahead, known, unit) = (span(start, end + 1), block.nonzero(), 1 << shift);
        while self.end_of_band_run == 0 && ahead != 0 {
            let Entry { run, size, .. } = bits.symbol(book)?;
            if size == 0 && run != 15 {
                self.end_of_band_run = run_length(bits, run)?;
                break;
            }
            let value = if size == 0 { 0 } else { (2 * bits.take(1)? as i16 - 1) * unit };
            let k = places(ahead & !known).nth(run.into()).unwrap_or(end + 1);
            let passed = ahead & span(0, k + 1);
            correct(bits, block, passed & known, unit)?;
            if value != 0 {
                block.set(k, value);
            }
            ahead ^= passed;
        }
        self.end_of_band_run = self.end_of_band_run.saturating_sub(1);
        correct(bits, block, ahead & known, unit)
    }
}

#[inline(always)]
fn sequential_ac(bits: &mut impl Bits, book: &Codebook, block: &mut Block) -> Result<(), Fault> {
    let mut k = 1;
    while k < 64 {
        let (Entry { run, size, .. }, value) = bits.coefficient(book)?;
        k += usize::from(run);
        if size != 0 {
            *block.at(k) = value;
        } else if run != 15 {
            break;
        }
        k += 1;
    }
    Ok(())
}

#[inline(always)]
fn run_length(bits: &mut impl Bits, size: u8) -> Result<u32, Fault> {
    Ok((1 << size) + if size == 0 { 0 } else { bits.take(size)? })
}

/// Reads one more bit of the magnitude of each coefficient in `mask`.
#[inline(always)]
fn correct(bits: &mut impl Bits, block: &mut Block, mask: u64, unit: i16) -> Result<(), Fault> {
    for k in places(mask) {
        let value = block.at(k);
        let step = (bits.take(1)? as i16 * unit) & !*value;
        *value = value.wrapping_add(step * (*value >> 15 | 1));
    }
    Ok(())
}
