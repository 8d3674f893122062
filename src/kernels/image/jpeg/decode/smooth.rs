//! Block smoothing. Where a progressive file lacks the low frequencies of a block, they are guessed
//! from the DC coefficients of the 5×5 blocks around it, in the manner of annex K.8.

use std::ops::Range;

use crate::kernels::image::jpeg::blocks::{Block, Grid, Group};
use crate::kernels::image::jpeg::frame::{Frame, Scan};

/// How many coefficients can be guessed, in zigzag order.
const GUESSED: usize = 10;

/// For each coefficient that can be guessed, how many low bits are missing, if any of its bits have
/// been read.
type Precision = [Option<u8>; GUESSED];

/// The weights of the 5×5 surrounding blocks, in 256ths.
type Weights = [[i16; 5]; 5];

const fn transposed(weights: Weights) -> Weights {
    let (mut result, mut at) = (weights, 0);
    while at < 25 {
        result[at / 5][at % 5] = weights[at % 5][at / 5];
        at += 1;
    }
    result
}

/// The weights for a block of which some AC coefficients are known.
const SOME_KNOWN: [Weights; 5] = {
    let slope = [[0; 5], [0; 5], [-7, 50, 0, -50, 7], [0; 5], [0; 5]];
    let curve = [[0; 5], [0; 5], [-1, 13, -24, 13, -1], [0; 5], [0; 5]];
    let twist =
        [[0, -1, 0, 1, 0], [-1, 10, 0, -10, 1], [0; 5], [1, -10, 0, 10, -1], [0, 1, 0, -1, 0]];
    [slope, transposed(slope), transposed(curve), twist, curve]
};

/// The weights for a block that has only its DC coefficient, which is blurred too.
#[rustfmt::skip]
const NONE_KNOWN: [Weights; GUESSED] = {
    let blur = [
        [-2, -6,  -8, -6, -2],
        [-6,  6,  42,  6, -6],
        [-8, 42, 152, 42, -8],
        [-6,  6,  42,  6, -6],
        [-2, -6,  -8, -6, -2],
    ];
    let slope = [
        [-1, -1, 0,   1, 1],
        [-3, 13, 0, -13, 3],
        [-3, 38, 0, -38, 3],
        [-3, 13, 0, -13, 3],
        [-1, -1, 0,   1, 1],
    ];
    let curve = [[0; 5], [0, 2, -5, 2, 0], [1, 7, -14, 7, 1], [0, 2, -5, 2, 0], [0; 5]];
    let twist = [[-1, 0, 0, 0, 1], [0, 9, 0, -9, 0], [0; 5], [0, -9, 0, 9, 0], [1, 0, 0, 0, -1]];
    let cubic = [[0; 5], [0, 1, 0, -1, 0], [0, 2, 0, -2, 0], [0, 1, 0, -1, 0], [0; 5]];
    let mixed = [[0; 5], [0, 1, -3, 1, 0], [0; 5], [0, -1, 3, -1, 0], [0; 5]];
    [
        blur, slope, transposed(slope), transposed(curve), twist, curve,
        cubic, mixed, transposed(mixed), transposed(cubic),
    ]
};

/// How much of each component the scans so far have given.
pub struct Progress {
    /// For each component, the precision after its latest scan and before that scan.
    precision: Vec<[Precision; 2]>,
    pub scans: usize,
    /// The last stripe for which the latest scan had data.
    pub last_stripe: usize,
}

impl Progress {
    pub fn new(frame: &Frame) -> Self {
        Self { precision: vec![[[None; _]; 2]; frame.components.len()], scans: 0, last_stripe: 0 }
    }

    pub fn begin(&mut self, scan: &Scan) {
        self.scans += 1;
        for member in &scan.members {
            let [after, before] = &mut self.precision[member.component];
            *before = if self.scans > 1 { *after } else { [Some(0); _] };
            let band = after.iter_mut().take(scan.band.end + 1).skip(scan.band.start);
            band.for_each(|missing| *missing = Some(scan.band.shift));
        }
    }

    /// `steps` has each component's quantization table.
    pub fn calls_for_smoothing(&self, steps: &[Option<[u16; 64]>]) -> bool {
        let latest = || self.precision.iter().map(|[after, _]| after);
        steps.iter().all(|steps| steps.is_some_and(|steps| !steps[..GUESSED].contains(&0)))
            && latest().all(|precision| precision[0].is_some())
            && latest().any(|precision| precision[1..] != [Some(0); GUESSED - 1])
    }

    fn precision(&self, component: usize, stripe: usize) -> Precision {
        match self.precision[component] {
            [after, _] if stripe <= self.last_stripe => after,
            [_, before] if self.scans > 1 => before,
            _ => [None; _],
        }
    }
}

pub struct Smoother<'a> {
    pub frame: &'a Frame,
    pub progress: &'a Progress,
    pub component: usize,
    pub steps: [u16; 64],
    pub grid: &'a Grid,
}

impl Smoother<'_> {
    /// A copy of a row of blocks, with guesses in these columns.
    pub fn row(&self, row: usize, columns: Range<usize>) -> Vec<Group> {
        let stripe = row / self.frame.components[self.component].sampling[0];
        let precision = self.progress.precision(self.component, stripe);
        let (rows, mut groups) = (self.rows_around(row), self.grid.row(row).to_vec());
        let (first, last) = (columns.start, self.frame.blocks(self.component)[1] - 1);
        // With only two columns, libjpeg-turbo takes the first for what lies beyond the second.
        let beyond = if last == first + 1 { first } else { last };
        for column in columns {
            let around =
                [0, 1, 2, 3, 4].map(|offset| (column + offset).saturating_sub(2).max(first));
            let around = around.map(|column| if column > last { beyond } else { column });
            let dc = rows.map(|row| around.map(|column| self.grid.dc([row, column])));
            self.guess(Block::in_row(&mut groups, column), &dc, precision);
        }
        groups
    }

    /// The nearest row stands in for one outside the image. In the second stripe from either edge,
    /// libjpeg-turbo also stops short of some that are inside.
    fn rows_around(&self, row: usize) -> [usize; 5] {
        let per_stripe = self.frame.components[self.component].sampling[0];
        let (height, stripes) = (self.frame.blocks(self.component)[0], self.frame.mcus()[0]);
        let (stripe, above, below) =
            (row / per_stripe, row.saturating_sub(1), (row + 1).min(height - 1));
        let stripe_end = height.min((stripe + 1) * per_stripe);
        let top = if row % per_stripe > 1 || stripe > 1 { row - 2 } else { above };
        let bottom = if row + 2 < stripe_end || stripe + 2 < stripes { row + 2 } else { below };
        [top, above, row, below, bottom]
    }

    fn guess(&self, mut block: Block, dc: &[[i16; 5]; 5], precision: Precision) {
        let (first, weights) = match precision[1..].iter().all(Option::is_none) {
            true => (0, &NONE_KNOWN[..]),
            false => (1, &SOME_KNOWN[..]),
        };
        for (k, weights) in (first..).zip(weights) {
            // A guess must not be so large that the bits already read would have shown it.
            let limit = match precision[k] {
                Some(missing) if k > 0 => (1 << missing) - 1,
                _ => i64::MAX,
            };
            if k == 0 || limit > 0 && *block.at(k) == 0 {
                let terms = weights.as_flattened().iter().zip(dc.as_flattened());
                let sum: i64 = terms.map(|(&weight, &dc)| i64::from(weight) * i64::from(dc)).sum();
                let [dc_step, step] = [0, k].map(|k| i64::from(self.steps[k]));
                let magnitude = (sum.abs() * dc_step + 128 * step) / (256 * step);
                *block.at(k) = (sum.signum() * magnitude.min(limit)) as i16;
            }
        }
    }
}
