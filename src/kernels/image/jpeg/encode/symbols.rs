//! The symbols and bits that make up a scan, sequential (annex F.1.2) or progressive (annex G.1.2).

use super::huffman::Sink;
use crate::kernels::image::jpeg::blocks::{Block, Grid, places, span};
use crate::kernels::image::jpeg::frame::{Band, Frame, McuOrder, Pass, Scan};
use crate::kernels::image::jpeg::tables::Class;

const END_OF_BLOCK: u8 = 0;
const SIXTEEN_ZEROS: u8 = 0xf0;
const LONGEST_END_OF_BAND_RUN: u32 = 0x7fff;
/// libjpeg-turbo ends a run of blocks once more correction bits than this wait for it.
const MOST_WAITING_BITS: usize = 937;

pub fn emit_scan(frame: &Frame, scan: &Scan, grids: &mut [Grid], sink: &mut impl Sink) {
    let (McuOrder { mcus: [rows, columns], slots, .. }, band) =
        (McuOrder::new(frame, scan), scan.band);
    let mut coder = Coder { sink, band, table: 0, end_of_band_run: 0, waiting: Vec::new() };
    let mut predictions = [0; 3];
    for mcu in (0..rows).flat_map(|row| (0..columns).map(move |column| [row, column])) {
        for slot in &slots {
            let (mut block, member) =
                (grids[slot.component].block(slot.place(mcu)), scan.members[slot.member]);
            let dc = *block.at(0) >> band.shift;
            if band.pass.uses_dc_table() {
                let difference = dc - std::mem::replace(&mut predictions[slot.member], dc);
                coder.coefficient(Class::Dc, member.dc_table, 0, difference);
            }
            coder.table = member.ac_table;
            match band.pass {
                Pass::DcFirst => {}
                Pass::DcRefinement => coder.sink.bits(dc as u32 & 1, 1),
                Pass::Sequential => coder.sequential_ac(block),
                Pass::AcFirst => coder.first_ac(block),
                Pass::AcRefinement => coder.refine_ac(block),
            }
        }
    }
    coder.end_run();
}

struct Coder<'a, S> {
    sink: &'a mut S,
    band: Band,
    /// The AC table of the current block.
    table: usize,
    /// How many blocks have ended early and not yet been coded.
    end_of_band_run: u32,
    /// The correction bits of the blocks in `end_of_band_run`.
    waiting: Vec<bool>,
}

impl<S: Sink> Coder<'_, S> {
    #[inline(always)]
    fn coefficient(&mut self, class: Class, table: usize, run: usize, value: i16) {
        let size = i16::BITS - value.unsigned_abs().leading_zeros();
        let amplitude = (value - i16::from(value < 0)) as u32 & ((1 << size) - 1);
        self.sink.symbol(class, table, (run as u8) << 4 | size as u8, amplitude, size);
    }

    /// Codes the coefficients in `mask`, and returns whether the band has zeros after them.
    #[inline(always)]
    fn runs(&mut self, mask: u64, mut value: impl FnMut(usize) -> i16) -> bool {
        let mut next = self.band.start.max(1);
        for k in places(mask) {
            for _ in 0..(k - next) / 16 {
                self.sink.symbol(Class::Ac, self.table, SIXTEEN_ZEROS, 0, 0);
            }
            self.coefficient(Class::Ac, self.table, (k - next) % 16, value(k));
            next = k + 1;
        }
        next <= self.band.end
    }

    fn sequential_ac(&mut self, mut block: Block) {
        if self.runs(block.nonzero(), |k| *block.at(k)) {
            self.sink.symbol(Class::Ac, self.table, END_OF_BLOCK, 0, 0);
        }
    }

    fn first_ac(&mut self, mut block: Block) {
        let (shift, (one, more)) = (self.band.shift, self.classify(&mut block));
        if one | more != 0 {
            self.end_run();
        }
        if self.runs(one | more, |k| block.at(k).signum() * (block.at(k).abs() >> shift)) {
            self.extend_run();
        }
    }

    /// Masks of the band's coefficients whose magnitude, once shifted, is one and is more.
    fn classify(&self, block: &mut Block) -> (u64, u64) {
        let Band { start, end, shift, .. } = self.band;
        places(block.nonzero() & span(start, end + 1)).fold((0, 0), |(one, more), k| {
            let magnitude = block.at(k).abs() >> shift;
            (one | u64::from(magnitude == 1) << k, more | u64::from(magnitude > 1) << k)
        })
    }

    /// A coefficient that an earlier scan has given gets a correction bit, after the next symbol.
    fn refine_ac(&mut self, mut block: Block) {
        let Band { start, end, shift, .. } = self.band;
        let (new, known) = self.classify(&mut block);
        let (mut next, mut run) = (start, 0);
        for k in places(new | known) {
            (run, next) = (run + k - next, k + 1);
            if new >> k != 0 {
                self.end_run();
            }
            while run > 15 && new >> k != 0 {
                self.sink.symbol(Class::Ac, self.table, SIXTEEN_ZEROS, 0, 0);
                self.flush_corrections();
                run -= 16;
            }
            let value = *block.at(k);
            if known >> k & 1 != 0 {
                self.waiting.push(value.abs() >> shift & 1 != 0);
            } else {
                self.coefficient(Class::Ac, self.table, std::mem::take(&mut run), value.signum());
                self.flush_corrections();
            }
        }
        if new >> end == 0 {
            self.extend_run();
        }
    }

    fn extend_run(&mut self) {
        self.end_of_band_run += 1;
        if self.end_of_band_run == LONGEST_END_OF_BAND_RUN || self.waiting.len() > MOST_WAITING_BITS
        {
            self.end_run();
        }
    }

    #[inline(always)]
    fn end_run(&mut self) {
        if let Some(size) = self.end_of_band_run.checked_ilog2() {
            let excess = std::mem::take(&mut self.end_of_band_run) - (1 << size);
            self.sink.symbol(Class::Ac, self.table, (size as u8) << 4, excess, size);
            self.flush_corrections();
        }
    }

    fn flush_corrections(&mut self) {
        self.waiting.drain(..).for_each(|bit| self.sink.bits(bit.into(), 1));
    }
}
