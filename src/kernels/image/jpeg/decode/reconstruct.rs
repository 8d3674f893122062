//! From the scans of a file to the samples of its planes.

use std::ops::Range;

use super::idct::Idct;
use super::plane::Plane;
use super::scan::{self, ScanReader};
use super::segments::Parser;
use super::smooth::{Progress, Smoother};
use super::source::{Fault, require};
use super::view::View;
use crate::error::{Result, ensure};
use crate::kernels::base::Context;
use crate::kernels::image::jpeg::blocks::{Grid, Group, LANES};
use crate::kernels::image::jpeg::frame::{Frame, Scan};
use crate::tensor::Reservation;

/// Each scan is a pass over the image that can cost the file only a few bytes.
const MAX_SCANS: usize = 500;

/// Each component's quantization table, as it was at that component's first scan.
type QuantizationTables = [Option<[u16; 64]>; 4];

pub struct Reconstruction<'a, 'cx> {
    cx: &'a Context<'cx>,
    parser: Parser<'a>,
    frame: &'a Frame,
    view: &'a View,
    /// The planes of the first components, as many as the conversion needs.
    planes: &'a mut [Plane],
    steps: QuantizationTables,
    /// The rows of pixels in a stripe, and how many at its end must wait for the next one.
    stripe_height: usize,
    lag: usize,
}

impl<'a, 'cx> Reconstruction<'a, 'cx> {
    pub fn new(
        cx: &'a Context<'cx>,
        parser: Parser<'a>,
        frame: &'a Frame,
        view: &'a View,
        planes: &'a mut [Plane],
    ) -> Self {
        let most = frame.max_sampling()[0];
        let lag = if planes.iter().any(Plane::looks_down) { most } else { 0 };
        Self {
            cx,
            parser,
            frame,
            view,
            planes,
            steps: [None; _],
            stripe_height: most * view.side,
            lag,
        }
    }

    /// Returns how many of the view's rows the file has.
    pub fn run(mut self, first: Scan) -> Result<usize> {
        if self.frame.is_progressive || first.members.len() < self.frame.components.len() {
            let (mut grids, _memory) = self.grids(self.frame.mcus()[0])?;
            let progress = self.read_scans(first, &mut grids)?;
            self.transform_all(&grids, &progress);
            return Ok(self.view.rows.len());
        }
        let (mut grids, _memory) = self.grids(1)?;
        self.stream(&first, &mut grids).map_err(Fault::into_error)
    }

    /// Transforms each stripe of the only scan as it is read, while it is in the cache.
    fn stream(&mut self, scan: &Scan, grids: &mut [Grid]) -> Result<usize, Fault> {
        let (mut reader, transforms) = (self.open(scan)?, self.transforms());
        for stripe in 0..self.stripes().end {
            match reader.read_stripe(&mut self.parser.source, grids, 0) {
                Err(Fault::Unfinished) => {
                    return Ok((stripe * self.stripe_height)
                        .saturating_sub(self.lag + self.view.rows.start));
                }
                other => other?,
            };
            if self.stripes().contains(&stripe) {
                for (component, idct) in transforms.iter().enumerate() {
                    for (offset, row) in self.rows(component, stripe..stripe + 1).enumerate() {
                        self.transform(idct, component, row, grids[component].row(offset));
                    }
                }
            }
            grids.iter_mut().for_each(Grid::clear);
        }
        if self.view.has_last_row {
            match self.parser.next_scan(self.frame) {
                Err(Fault::Unfinished) => {}
                next => require(next?.is_none(), "it has a scan too many")?,
            }
        }
        Ok(self.view.rows.len())
    }

    fn read_scans(&mut self, first: Scan, grids: &mut [Grid]) -> Result<Progress> {
        let (mut next, mut progress) = (Some(first), Progress::new(self.frame));
        while let Some(scan) = next {
            progress.begin(&scan);
            ensure!(progress.scans <= MAX_SCANS, "the JPEG image has more than {MAX_SCANS} scans");
            self.cx.spend(self.frame.size[0] * self.frame.size[1])?;
            next = self.read_scan(&scan, grids, &mut progress).map_err(Fault::into_error)?;
        }
        Ok(progress)
    }

    /// Reads one scan into the grids, and returns the next scan.
    fn read_scan(
        &mut self,
        scan: &Scan,
        grids: &mut [Grid],
        progress: &mut Progress,
    ) -> Result<Option<Scan>, Fault> {
        let mut reader = self.open(scan)?;
        for stripe in 0..self.frame.mcus()[0] {
            if reader.read_stripe(&mut self.parser.source, grids, stripe)? {
                progress.last_stripe = stripe;
            }
        }
        self.parser.next_scan(self.frame)
    }

    fn transform_all(&mut self, grids: &[Grid], progress: &Progress) {
        let (frame, smooths) =
            (self.frame, progress.calls_for_smoothing(&self.steps[..grids.len()]));
        for (component, (idct, grid)) in self.transforms().iter().zip(grids).enumerate() {
            let steps = self.steps[component].filter(|_| smooths);
            let smoother = steps.map(|steps| Smoother { frame, progress, component, steps, grid });
            let columns = self.planes[component].blocks();
            for row in self.rows(component, self.stripes()) {
                let smoothed = smoother.as_ref().map(|smoother| smoother.row(row, columns.clone()));
                self.transform(idct, component, row, smoothed.as_deref().unwrap_or(grid.row(row)));
            }
        }
    }

    fn grids(&self, stripes: usize) -> Result<(Vec<Grid>, Reservation)> {
        let sizes = self.frame.components.iter().enumerate().map(|(index, component)| {
            [stripes * component.sampling[0], self.frame.padded_blocks(index)[1]]
        });
        let memory = self.cx.reserve(sizes.clone().map(Grid::bytes).sum())?;
        Ok((sizes.map(Grid::new).collect(), memory))
    }

    fn open(&mut self, scan: &Scan) -> Result<Box<dyn ScanReader>, Fault> {
        for member in &scan.members {
            let index = self.frame.components[member.component].quantization_table;
            let steps = &mut self.steps[member.component];
            *steps = steps.or(self.parser.defined.quantization.get(index).copied().flatten());
            require(steps.is_some(), "a quantization table is missing")?;
        }
        scan::open(&mut self.parser, self.frame, scan)
    }

    fn transforms(&self) -> Vec<Idct> {
        let steps = self.steps.iter().map(|steps| steps.as_ref().unwrap_or(&[0; 64]));
        let planes = self.planes.iter().zip(steps);
        planes.map(|(plane, steps)| Idct::new(self.view.method, plane.side, steps)).collect()
    }

    /// The stripes that the view depends on.
    fn stripes(&self) -> Range<usize> {
        let Range { start: top, end: bottom } = self.view.rows;
        let end = (bottom + self.lag).div_ceil(self.stripe_height).min(self.frame.mcus()[0]);
        top.saturating_sub(self.lag) / self.stripe_height..end
    }

    /// A component's rows of blocks in these stripes.
    fn rows(&self, component: usize, stripes: Range<usize>) -> Range<usize> {
        let per_stripe = self.frame.components[component].sampling[0];
        stripes.start * per_stripe..self.frame.blocks(component)[0].min(stripes.end * per_stripe)
    }

    fn transform(&mut self, idct: &Idct, component: usize, row: usize, groups: &[Group]) {
        let plane = &mut self.planes[component];
        let (first, end) = (plane.blocks().start / LANES, plane.blocks().end.div_ceil(LANES));
        let out =
            &mut plane.samples.words_mut()[(row * plane.stride + first * LANES) * plane.side..];
        idct.run(self.cx.simd, &groups[first..end], out, plane.stride);
    }
}

#[cfg(test)]
mod tests {
    use super::MAX_SCANS;
    use crate::kernels::base::for_each_context;
    use crate::kernels::image::jpeg::marker::{EOI, SOS};
    use crate::kernels::image::jpeg::{Method, Options, Settings, decode, encode};

    #[test]
    fn the_number_of_scans_is_limited() {
        let options = Options {
            method: Method::Fast,
            ratio: 1,
            fancy_upscaling: true,
            recovers: false,
            acceptable_fraction: 1.0,
            window: None,
        };
        for_each_context(|cx| {
            let settings = Settings { is_progressive: true, ..Settings::default() };
            let file = encode(cx, &[7], [1, 1, 1], &settings).unwrap();
            let empty_scan = [0xff, SOS, 0, 8, 1, 1, 0, 0, 0, 0x10];
            // A grey file has six scans of its own.
            let with_scans = |count: usize| {
                let parts = [&file[..file.len() - 2], &empty_scan.repeat(count - 6), &[0xff, EOI]];
                decode(cx, &parts.concat(), 0, options)
            };
            assert!(with_scans(MAX_SCANS).is_ok());
            assert!(with_scans(MAX_SCANS + 1).unwrap_err().to_string().contains("scans"));
        });
    }
}
