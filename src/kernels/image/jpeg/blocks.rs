//! Blocks of coefficients, stored so that neighbours are the lanes of a vector.
//!
//! A transform is then the textbook arithmetic in a loop over lanes, with no transposition.

pub const LANES: usize = 16;

/// The 64 values of each of `LANES` blocks.
pub type Lanes<T = i16> = [[T; LANES]; 64];

/// Neighbouring blocks of one row.
#[derive(Clone)]
#[repr(align(32))]
pub struct Group {
    /// The coefficients are in zigzag order.
    pub coefficients: Lanes,
    /// A bit for each AC coefficient that is not zero, if the grid's user maintains these masks.
    pub nonzero: [u64; LANES],
}

impl Group {
    pub const ZERO: Self = Self { coefficients: [[0; LANES]; 64], nonzero: [0; LANES] };
}

/// One block of a group. A run in a damaged file can pass its end, and then means the last place.
pub struct Block<'a> {
    group: &'a mut Group,
    lane: usize,
}

impl<'a> Block<'a> {
    #[inline(always)]
    pub fn in_row(row: &'a mut [Group], column: usize) -> Self {
        Self { group: &mut row[column / LANES], lane: column % LANES }
    }

    #[inline(always)]
    pub fn at(&mut self, k: usize) -> &mut i16 {
        &mut self.group.coefficients[k.min(63)][self.lane % LANES]
    }

    /// Sets an AC coefficient, and notes whether it is zero.
    #[inline(always)]
    pub fn set(&mut self, k: usize, value: i16) {
        *self.at(k) = value;
        let (k, nonzero) = (k.min(63), &mut self.group.nonzero[self.lane % LANES]);
        *nonzero = *nonzero & !(1 << k) | u64::from(value != 0) << k;
    }

    #[inline(always)]
    pub fn nonzero(&self) -> u64 {
        self.group.nonzero[self.lane % LANES]
    }
}

/// The mask of the coefficients `start..end`.
#[inline(always)]
pub fn span(start: usize, end: usize) -> u64 {
    let from = |k: usize| u64::MAX.unbounded_shl(k as u32);
    from(start) & !from(end)
}

/// The coefficients in a mask, in ascending order.
#[inline(always)]
pub fn places(mut mask: u64) -> impl Iterator<Item = usize> {
    std::iter::from_fn(move || {
        let k = (mask != 0).then(|| mask.trailing_zeros() as usize)?;
        mask &= mask - 1;
        Some(k)
    })
}

/// Rows of one component's blocks.
pub struct Grid {
    groups: Vec<Group>,
    stride: usize,
}

impl Grid {
    pub fn bytes([rows, columns]: [usize; 2]) -> usize {
        rows * columns.div_ceil(LANES) * size_of::<Group>()
    }

    pub fn new([rows, columns]: [usize; 2]) -> Self {
        let stride = columns.div_ceil(LANES);
        Self { groups: vec![Group::ZERO; rows * stride], stride }
    }

    pub fn clear(&mut self) {
        self.groups.iter_mut().for_each(|group| group.coefficients = [[0; LANES]; 64]);
    }

    pub fn row(&self, row: usize) -> &[Group] {
        &self.groups[row * self.stride..][..self.stride]
    }

    pub fn row_mut(&mut self, row: usize) -> &mut [Group] {
        &mut self.groups[row * self.stride..][..self.stride]
    }

    #[inline(always)]
    pub fn block(&mut self, [row, column]: [usize; 2]) -> Block<'_> {
        Block { group: &mut self.groups[row * self.stride + column / LANES], lane: column % LANES }
    }

    pub fn dc(&self, [row, column]: [usize; 2]) -> i16 {
        self.row(row)[column / LANES].coefficients[0][column % LANES]
    }
}
