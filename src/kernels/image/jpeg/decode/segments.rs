//! The marker segments before and between scans (annex B).

use super::source::{Fault, Source, require};
use crate::kernels::image::jpeg::frame::{Band, Component, Frame, MAX_SIDE, Member, Scan};
use crate::kernels::image::jpeg::marker::*;
use crate::kernels::image::jpeg::tables::HuffmanTable;

const BAD_LENGTH: &str = "a segment has the wrong length";

/// The parameters of one table of the arithmetic coder.
#[derive(Clone, Copy)]
pub struct Conditioning {
    /// The sizes below which a DC difference counts as zero, and above which as large.
    pub dc_bounds: [u8; 2],
    /// The last AC coefficient that counts as a low frequency.
    pub ac_split: u8,
}

impl Default for Conditioning {
    fn default() -> Self {
        Self { dc_bounds: [0, 1], ac_split: 5 }
    }
}

/// What the segments so far have defined.
#[derive(Default)]
pub struct Definitions {
    /// The quantization tables, each in zigzag order.
    pub quantization: [Option<[u16; 64]>; 4],
    /// The Huffman tables, by class and then by index.
    pub huffman: [[Option<HuffmanTable>; 4]; 2],
    pub conditioning: [Conditioning; 16],
    pub restart_interval: usize,
    pub is_jfif: bool,
    pub adobe_transform: Option<u8>,
}

pub struct Parser<'a> {
    pub source: Source<'a>,
    pub defined: Definitions,
}

impl<'a> Parser<'a> {
    /// Reads as far as the end of the frame's header.
    pub fn open(file: &'a [u8], recovers: bool) -> Result<(Self, Frame), Fault> {
        let rest = file.strip_prefix(&[0xff, SOI]).ok_or(Fault::Damaged("it is another format"))?;
        let mut parser = Self { source: Source::new(rest, recovers), defined: <_>::default() };
        let frame = match parser.read_definitions()? {
            marker @ (SOF0 | SOF1 | SOF2 | SOF9 | SOF10) => parser.frame(marker)?,
            SOF0..=SOF15 => return Err(Fault::Damaged("it is lossless or hierarchical")),
            _ => return Err(Fault::Damaged("it has no frame")),
        };
        Ok((parser, frame))
    }

    pub fn first_scan(&mut self, frame: &Frame) -> Result<Scan, Fault> {
        self.next_scan(frame)?.ok_or(Fault::Damaged("it has no scan"))
    }

    /// Reads as far as the data of the next scan, or to the end of the image.
    pub fn next_scan(&mut self, frame: &Frame) -> Result<Option<Scan>, Fault> {
        match self.read_definitions()? {
            SOS => self.scan(frame).map(Some),
            EOI => Ok(None),
            _ => Err(Fault::Damaged("it has a marker that is unknown or out of place")),
        }
    }

    /// Returns the first marker that neither defines something nor may be ignored.
    fn read_definitions(&mut self) -> Result<u8, Fault> {
        loop {
            match self.source.next_marker()? {
                DQT => self.tables(1, Self::quantization_table)?,
                DHT => self.tables(17, Self::huffman_table)?,
                DAC => self.tables(1, Self::conditioning)?,
                DRI => {
                    require(self.source.word()? == 4, BAD_LENGTH)?;
                    self.defined.restart_interval = self.source.word()?.into();
                }
                marker @ (APP0..=APP15 | COM | DNL) => self.application_data(marker)?,
                RST0..=RST7 | TEM => {}
                marker => return Ok(marker),
            }
            self.source.commit();
        }
    }

    /// Reads a segment of tables, each at least `shortest` long. `read` is given the bytes that
    /// are left, and returns how many it took.
    fn tables(
        &mut self,
        shortest: isize,
        read: fn(&mut Self, usize) -> Result<usize, Fault>,
    ) -> Result<(), Fault> {
        let mut left = self.source.word()? as isize - 2;
        while left >= shortest {
            left -= read(self, left as usize)? as isize;
        }
        require(left == 0, BAD_LENGTH)
    }

    fn quantization_table(&mut self, _: usize) -> Result<usize, Fault> {
        let [precision, index] = self.source.nibbles()?;
        require(index < 4, "a quantization table's number is too high")?;
        for step in self.defined.quantization[usize::from(index)].insert([0; 64]) {
            *step = if precision == 0 { self.source.byte()?.into() } else { self.source.word()? };
        }
        Ok(if precision == 0 { 65 } else { 129 })
    }

    fn huffman_table(&mut self, left: usize) -> Result<usize, Fault> {
        let ([class, index], mut counts) = (self.source.nibbles()?, [0; 16]);
        counts.copy_from_slice(&self.source.bytes(16)?);
        let total = counts.iter().map(|&count| usize::from(count)).sum();
        require(total <= 256 && 17 + total <= left, "a Huffman table has too many codes")?;
        let symbols = self.source.bytes(total)?;
        require(class < 2 && index < 4, "a Huffman table's number is too high")?;
        self.defined.huffman[usize::from(class)][usize::from(index)] =
            Some(HuffmanTable { counts, symbols });
        Ok(17 + total)
    }

    fn conditioning(&mut self, _: usize) -> Result<usize, Fault> {
        let ([class, index], value) = (self.source.nibbles()?, self.source.byte()?);
        let table = &mut self.defined.conditioning[usize::from(index)];
        match class {
            0 if value & 15 <= value >> 4 => table.dc_bounds = [value & 15, value >> 4],
            1 => table.ac_split = value,
            _ => return Err(Fault::Damaged("a conditioning table is not valid")),
        }
        Ok(2)
    }

    /// Reads an application segment. Only APP0 and APP14 matter, since they say what the components
    /// mean.
    fn application_data(&mut self, marker: u8) -> Result<(), Fault> {
        let length = usize::from(self.source.word()?.saturating_sub(2));
        let wanted = if matches!(marker, APP0 | APP14) { length.min(14) } else { 0 };
        let head = self.source.bytes(wanted)?;
        match marker {
            APP0 if wanted == 14 && head.starts_with(b"JFIF\0") => self.defined.is_jfif = true,
            APP14 if wanted >= 12 && head.starts_with(b"Adobe") => {
                self.defined.adobe_transform = Some(head[11]);
            }
            _ => {}
        }
        self.source.skip(length - wanted)
    }

    fn frame(&mut self, marker: u8) -> Result<Frame, Fault> {
        let source = &mut self.source;
        let (length, precision) = (source.word()?, source.byte()?);
        let (size, count) = ([source.word()?, source.word()?].map(usize::from), source.byte()?);
        require(length == 8 + 3 * u16::from(count), BAD_LENGTH)?;
        require(precision == 8, "its samples do not have 8 bits")?;
        require(size.iter().all(|side| (1..=MAX_SIDE).contains(side)), "its size is out of range")?;
        require((1..=10).contains(&count), "its number of components is out of range")?;
        let components = (0..count).map(|_| {
            let (id, [across, down]) = (source.byte()?, source.nibbles()?.map(usize::from));
            require(matches!([down, across], [1..=4, 1..=4]), "a sampling factor is out of range")?;
            Ok(Component {
                id,
                sampling: [down, across],
                quantization_table: source.byte()?.into(),
            })
        });
        let components = components.collect::<Result<_, _>>()?;
        source.commit();
        let is_progressive = matches!(marker, SOF2 | SOF10);
        Ok(Frame { size, components, is_progressive, is_arithmetic: marker >= SOF9 })
    }

    fn scan(&mut self, frame: &Frame) -> Result<Scan, Fault> {
        let source = &mut self.source;
        let (length, count) = (source.word()?, source.byte()?);
        require((1..=4).contains(&count) && length == 6 + 2 * u16::from(count), BAD_LENGTH)?;
        let mut members = Vec::<Member>::new();
        for position in 0..count.into() {
            let (id, [dc_table, ac_table]) = (source.byte()?, source.nibbles()?.map(usize::from));
            // Some writers give all components one id, and then the order tells them apart.
            let component = (position..frame.components.len().min(4))
                .find(|&index| frame.components[index].id == id)
                .filter(|&index| members.iter().all(|member| member.component != index))
                .ok_or(Fault::Damaged("a scan names the wrong component"))?;
            members.push(Member { component, dc_table, ac_table });
        }
        let (start, end, [high, low]) = (source.byte()?, source.byte()?, source.nibbles()?);
        source.commit();
        if !frame.is_progressive {
            return Ok(Scan { members, band: Band::WHOLE });
        }
        let fits = if start == 0 { end == 0 } else { (start..64).contains(&end) && count == 1 };
        let follows = low <= 13 && (high == 0 || high == low + 1);
        require(fits && follows, "a progressive scan's band is not valid")?;
        Ok(Scan { members, band: Band::progressive(start.into(), end.into(), low, high != 0) })
    }
}
