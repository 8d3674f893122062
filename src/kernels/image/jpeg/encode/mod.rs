//! The JPEG encoder, which writes JFIF files.

mod huffman;
mod symbols;
mod transform;

use huffman::{SymbolCounts, Writer};
use symbols::emit_scan;

use super::MAX_SAMPLES;
use super::blocks::Grid;
use super::frame::{Band, Component, Frame, MAX_SIDE, Member, Pass, Scan};
use super::marker::{APP0, APP1, DHT, DQT, EOI, SOF0, SOF2, SOI, SOS};
use super::tables::{Class, HuffmanTable, QUANTIZATION, ZIGZAG};
use crate::error::{Result, ensure};
use crate::kernels::base::Context;

const XMP_NAMESPACE: &[u8] = b"http://ns.adobe.com/xap/1.0/\0";
/// A segment's length counts its own two bytes.
const MAX_SEGMENT: usize = u16::MAX as usize - 2;

#[derive(Clone)]
pub struct Settings {
    /// The quality is from 0 to 100.
    pub quality: u8,
    pub is_progressive: bool,
    /// Whether to fit the Huffman tables to the image. The tables of a progressive file are always
    /// fitted.
    pub optimizes: bool,
    pub halves_chroma: bool,
    /// The unit is 1 for inches and 2 for centimetres.
    pub density_unit: u8,
    /// The pixels in one `density_unit`, across and down.
    pub density: [u16; 2],
    pub xmp: String,
}

impl Default for Settings {
    fn default() -> Self {
        Self {
            quality: 95,
            is_progressive: false,
            optimizes: false,
            halves_chroma: true,
            density_unit: 1,
            density: [300; 2],
            xmp: String::new(),
        }
    }
}

/// Takes grey or RGB pixels.
pub fn encode(
    cx: &Context,
    pixels: &[u8],
    [height, width, channels]: [usize; 3],
    settings: &Settings,
) -> Result<Vec<u8>> {
    ensure!(matches!(channels, 1 | 3), "a JPEG image cannot have {channels} channels");
    let fits = [height, width].iter().all(|side| (1..=MAX_SIDE).contains(side));
    ensure!(fits && height * width < MAX_SAMPLES, "a JPEG image cannot be {height} by {width}");
    ensure!(XMP_NAMESPACE.len() + settings.xmp.len() <= MAX_SEGMENT, "xmp_metadata is too long");
    let components = (0..channels).map(|index| Component {
        id: index as u8 + 1,
        sampling: [if index == 0 && channels == 3 && settings.halves_chroma { 2 } else { 1 }; 2],
        quantization_table: index.min(1),
    });
    let frame = Frame {
        size: [height, width],
        components: components.collect(),
        is_progressive: settings.is_progressive,
        is_arithmetic: false,
    };
    let bytes: usize = (0..channels).map(|index| Grid::bytes(frame.padded_blocks(index))).sum();
    cx.spend(bytes * if settings.is_progressive { 8 } else { 2 })?;
    // The file is smaller than its coefficients.
    let _room = cx.reserve(2 * bytes + settings.xmp.len())?;

    let steps = QUANTIZATION.map(|table| table.map(|step| scale(step, settings.quality)));
    let mut grids =
        Vec::from_iter(frame.components.iter().enumerate().map(|(index, component)| {
            transform::analyse(cx.simd, &frame, pixels, index, &steps[component.quantization_table])
        }));
    let mut file = vec![0xff, SOI];
    write_header(&mut file, &frame, &steps[..channels.min(2)], settings);
    for scan in script(&frame) {
        write_scan(
            &mut file,
            &frame,
            &scan,
            &mut grids,
            settings.optimizes || frame.is_progressive,
        );
    }
    file.extend([0xff, EOI]);
    file.shrink_to_fit();
    Ok(file)
}

/// The Independent JPEG Group's meaning of quality, by which 50 gives the standard's tables.
fn scale(step: u8, quality: u8) -> u8 {
    let quality = u32::from(quality.max(1));
    let percent = if quality < 50 { 5000 / quality } else { 200 - 2 * quality };
    ((u32::from(step) * percent + 50) / 100).clamp(1, 255) as u8
}

fn script(frame: &Frame) -> Vec<Scan> {
    const ALL: &[usize] = &[0, 1, 2];
    let first = |start, end, shift| Band::progressive(start, end, shift, false);
    let refinement = |start, end, shift| Band::progressive(start, end, shift, true);
    let scans: &[(&[usize], Band)] = match frame.is_progressive {
        false => &[(ALL, Band::WHOLE)],
        true => &[
            (ALL, first(0, 0, 1)),
            (&[0], first(1, 5, 2)),
            (&[2], first(1, 63, 1)),
            (&[1], first(1, 63, 1)),
            (&[0], first(6, 63, 2)),
            (&[0], refinement(1, 63, 1)),
            (ALL, refinement(0, 0, 0)),
            (&[2], refinement(1, 63, 0)),
            (&[1], refinement(1, 63, 0)),
            (&[0], refinement(1, 63, 0)),
        ],
    };
    let scans = scans.iter().map(|&(components, band)| {
        let present = components.iter().filter(|&&index| index < frame.components.len());
        let members = present.map(|&component| Member {
            component,
            dc_table: usize::from(component > 0 && band.pass.uses_dc_table()),
            ac_table: usize::from(component > 0 && band.pass.uses_ac_table()),
        });
        Scan { members: members.collect(), band }
    });
    scans.filter(|scan| !scan.members.is_empty()).collect()
}

fn write_segment(file: &mut Vec<u8>, marker: u8, parts: &[&[u8]]) {
    let contents = parts.concat();
    file.extend([0xff, marker]);
    file.extend((contents.len() as u16 + 2).to_be_bytes());
    file.extend(contents);
}

fn write_header(file: &mut Vec<u8>, frame: &Frame, steps: &[[u8; 64]], settings: &Settings) {
    let [across, down] = settings.density.map(u16::to_be_bytes);
    write_segment(
        file,
        APP0,
        &[b"JFIF\0", &[1, 1, settings.density_unit], &across, &down, &[0, 0]],
    );
    if !settings.xmp.is_empty() {
        write_segment(file, APP1, &[XMP_NAMESPACE, settings.xmp.as_bytes()]);
    }
    for (index, steps) in (0..).zip(steps) {
        let mut in_zigzag = [0; 64];
        ZIGZAG.iter().zip(steps).for_each(|(&k, &step)| in_zigzag[k] = step);
        write_segment(file, DQT, &[&[index], &in_zigzag]);
    }
    let [height, width] = frame.size.map(|side| (side as u16).to_be_bytes());
    let components = Vec::from_iter(frame.components.iter().map(|component| {
        let [down, across] = component.sampling;
        [component.id, (across << 4 | down) as u8, component.quantization_table as u8]
    }));
    let marker = if frame.is_progressive { SOF2 } else { SOF0 };
    write_segment(
        file,
        marker,
        &[&[8], &height, &width, &[components.len() as u8], components.as_flattened()],
    );
}

fn write_scan(file: &mut Vec<u8>, frame: &Frame, scan: &Scan, grids: &mut [Grid], optimizes: bool) {
    let (Band { pass, start, end, shift }, mut counts) = (scan.band, SymbolCounts::new());
    if optimizes {
        emit_scan(frame, scan, grids, &mut counts);
    }
    let mut tables = Vec::new();
    // A third member shares the tables of the second.
    for member in scan.members.iter().take(2) {
        let dc = pass.uses_dc_table().then_some((Class::Dc, member.dc_table));
        let ac = pass.uses_ac_table().then_some((Class::Ac, member.ac_table));
        for (class, index) in dc.into_iter().chain(ac) {
            let standard = HuffmanTable::standard(class, index).filter(|_| !optimizes);
            let table = standard.unwrap_or_else(|| counts.best_table(class, index));
            write_segment(
                file,
                DHT,
                &[&[(class as u8) << 4 | index as u8], &table.counts, &table.symbols],
            );
            tables.push((class, index, table));
        }
    }
    let members = Vec::from_iter(scan.members.iter().map(|member| {
        [frame.components[member.component].id, (member.dc_table << 4 | member.ac_table) as u8]
    }));
    let earlier_shift =
        if matches!(pass, Pass::DcRefinement | Pass::AcRefinement) { shift + 1 } else { 0 };
    let band = [start as u8, end as u8, earlier_shift << 4 | shift];
    write_segment(file, SOS, &[&[members.len() as u8], members.as_flattened(), &band]);
    let mut writer = Writer::new(file, &tables);
    emit_scan(frame, scan, grids, &mut writer);
    writer.finish();
}
