//! The geometry of an image and of its scans. Every pair is vertical, then horizontal.

/// The longest side that TensorFlow reads or writes.
pub const MAX_SIDE: usize = 65_500;

#[derive(Clone, Copy)]
pub struct Component {
    pub id: u8,
    pub sampling: [usize; 2],
    pub quantization_table: usize,
}

pub struct Frame {
    pub size: [usize; 2],
    pub components: Vec<Component>,
    pub is_progressive: bool,
    pub is_arithmetic: bool,
}

impl Frame {
    pub fn max_sampling(&self) -> [usize; 2] {
        [0, 1].map(|axis| self.components.iter().fold(1, |most, c| most.max(c.sampling[axis])))
    }

    /// The minimum coded units (MCUs) of an interleaved scan. A row of them is a *stripe*.
    pub fn mcus(&self) -> [usize; 2] {
        let most = self.max_sampling();
        [0, 1].map(|axis| self.size[axis].div_ceil(8 * most[axis]))
    }

    /// A component's samples, if each block is decoded to `side` by `side` of them.
    pub fn samples(&self, component: usize, side: usize) -> [usize; 2] {
        let (own, most) = (self.components[component].sampling, self.max_sampling());
        [0, 1].map(|axis| (self.size[axis] * own[axis] * side).div_ceil(8 * most[axis]))
    }

    /// A component's blocks that lie in the image.
    pub fn blocks(&self, component: usize) -> [usize; 2] {
        self.samples(component, 1)
    }

    /// A component's blocks, with those that only fill up an MCU.
    pub fn padded_blocks(&self, component: usize) -> [usize; 2] {
        let (mcus, sampling) = (self.mcus(), self.components[component].sampling);
        [0, 1].map(|axis| mcus[axis] * sampling[axis])
    }
}

/// A component's part in a scan.
#[derive(Clone, Copy)]
pub struct Member {
    pub component: usize,
    pub dc_table: usize,
    pub ac_table: usize,
}

/// What a scan holds of each block.
#[derive(Clone, Copy, PartialEq)]
pub enum Pass {
    Sequential,
    DcFirst,
    DcRefinement,
    AcFirst,
    AcRefinement,
}

impl Pass {
    pub fn uses_dc_table(self) -> bool {
        matches!(self, Self::Sequential | Self::DcFirst)
    }

    pub fn uses_ac_table(self) -> bool {
        matches!(self, Self::Sequential | Self::AcFirst | Self::AcRefinement)
    }
}

/// The coefficients `start..=end` in zigzag order, without their lowest `shift` bits.
#[derive(Clone, Copy)]
pub struct Band {
    pub pass: Pass,
    pub start: usize,
    pub end: usize,
    pub shift: u8,
}

impl Band {
    pub const WHOLE: Self = Self { pass: Pass::Sequential, start: 0, end: 63, shift: 0 };

    pub fn progressive(start: usize, end: usize, shift: u8, refines: bool) -> Self {
        let pass = match (start, refines) {
            (0, false) => Pass::DcFirst,
            (0, true) => Pass::DcRefinement,
            (_, false) => Pass::AcFirst,
            (_, true) => Pass::AcRefinement,
        };
        Self { pass, start, end, shift }
    }
}

pub struct Scan {
    pub members: Vec<Member>,
    pub band: Band,
}

/// One of the blocks of an MCU.
#[derive(Clone, Copy)]
pub struct Slot {
    /// An index into the scan's members.
    pub member: usize,
    pub component: usize,
    step: [usize; 2],
    offset: [usize; 2],
}

impl Slot {
    /// Returns the block's row and column among its component's blocks.
    #[inline]
    pub fn place(&self, mcu: [usize; 2]) -> [usize; 2] {
        [mcu[0] * self.step[0] + self.offset[0], mcu[1] * self.step[1] + self.offset[1]]
    }
}

/// The order in which a scan visits blocks.
pub struct McuOrder {
    pub mcus: [usize; 2],
    pub rows_per_stripe: usize,
    pub slots: Vec<Slot>,
}

impl McuOrder {
    pub fn new(frame: &Frame, scan: &Scan) -> Self {
        // A component by itself is not interleaved, so its MCUs are single blocks.
        if let [Member { component, .. }] = scan.members[..] {
            return Self {
                mcus: frame.blocks(component),
                rows_per_stripe: frame.components[component].sampling[0],
                slots: vec![Slot { member: 0, component, step: [1; 2], offset: [0; 2] }],
            };
        }
        let slots =
            scan.members.iter().enumerate().flat_map(|(member, &Member { component, .. })| {
                let step @ [rows, columns] = frame.components[component].sampling;
                (0..rows * columns).map(move |at| Slot {
                    member,
                    component,
                    step,
                    offset: [at / columns, at % columns],
                })
            });
        Self { mcus: frame.mcus(), rows_per_stripe: 1, slots: slots.collect() }
    }
}
