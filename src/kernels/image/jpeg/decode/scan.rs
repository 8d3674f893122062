//! The walk through a scan's MCUs and restart intervals.

use super::arithmetic::ArithmeticDecoder;
use super::huffman::HuffmanDecoder;
use super::segments::Parser;
use super::source::{Fault, Source, require};
use crate::kernels::image::jpeg::blocks::Grid;
use crate::kernels::image::jpeg::frame::{Frame, McuOrder, Scan, Slot};

const MAX_BLOCKS_IN_MCU: usize = 10;

/// Where the blocks of one MCU go.
pub struct Mcu<'a> {
    pub grids: &'a mut [Grid],
    pub slots: &'a [Slot],
    pub place: [usize; 2],
}

pub trait EntropyDecoder {
    fn start_interval(&mut self, source: &mut Source);

    /// Whether the interval's data ran out too early. Its other blocks are then left as they are.
    fn is_starved(&self) -> bool {
        false
    }

    fn read_mcu(&mut self, source: &mut Source, mcu: Mcu) -> Result<(), Fault>;
}

pub trait ScanReader {
    /// Reads the next stripe into the stripe `into` of the grids. Returns whether it had any data.
    fn read_stripe(
        &mut self,
        source: &mut Source,
        grids: &mut [Grid],
        into: usize,
    ) -> Result<bool, Fault>;
}

pub fn open(parser: &mut Parser, frame: &Frame, scan: &Scan) -> Result<Box<dyn ScanReader>, Fault> {
    let layout = McuOrder::new(frame, scan);
    require(layout.slots.len() <= MAX_BLOCKS_IN_MCU, "an MCU has too many blocks")?;
    Ok(if frame.is_arithmetic {
        Box::new(Walk::new(ArithmeticDecoder::new(scan, &parser.defined), layout, parser))
    } else {
        Box::new(Walk::new(HuffmanDecoder::new(scan, &parser.defined)?, layout, parser))
    })
}

struct Walk<D> {
    decoder: D,
    layout: McuOrder,
    rows_read: usize,
    interval: usize,
    until_restart: usize,
    next_restart: u8,
}

impl<D: EntropyDecoder> Walk<D> {
    fn new(mut decoder: D, layout: McuOrder, parser: &mut Parser) -> Self {
        decoder.start_interval(&mut parser.source);
        let interval = Some(parser.defined.restart_interval).filter(|&mcus| mcus > 0);
        let interval = interval.unwrap_or(usize::MAX);
        Self { decoder, layout, rows_read: 0, interval, until_restart: interval, next_restart: 0 }
    }
}

impl<D: EntropyDecoder> ScanReader for Walk<D> {
    fn read_stripe(
        &mut self,
        source: &mut Source,
        grids: &mut [Grid],
        into: usize,
    ) -> Result<bool, Fault> {
        let McuOrder { mcus: [height, width], rows_per_stripe, ref slots } = self.layout;
        let (rows, mut had_data) = (rows_per_stripe.min(height - self.rows_read), false);
        for row in (into * rows_per_stripe..).take(rows) {
            for column in 0..width {
                had_data |= !self.decoder.is_starved();
                if self.until_restart == 0 {
                    source.restart(self.next_restart)?;
                    self.decoder.start_interval(source);
                    self.until_restart = self.interval;
                    self.next_restart = (self.next_restart + 1) % 8;
                }
                self.until_restart -= 1;
                if !self.decoder.is_starved() {
                    self.decoder.read_mcu(source, Mcu { grids, slots, place: [row, column] })?;
                }
            }
        }
        self.rows_read += rows;
        Ok(had_data)
    }
}
