//! The left operand of a matrix multiplication, whose rows are read where they lie.

use std::ops::Range;

use super::ElementRun;
use crate::tensor::Tensor;

pub struct Rows<'a> {
    pub data: &'a Tensor,
    pub grid: Grid,
    pub runs: &'a [ElementRun],
}

/// The rows form a grid, outermost axis first. Each axis has a size and a stride.
pub type Grid = [(usize, usize); 3];

impl<'a> Rows<'a> {
    /// An ordinary matrix, whose every row is the one run.
    pub fn matrix(data: &'a Tensor, rows: usize, run: &'a [ElementRun; 1]) -> Self {
        Self { data, grid: [(1, 0), (1, 0), (rows, run[0].len)], runs: run }
    }
}

pub fn row_count(grid: Grid) -> usize {
    grid.iter().map(|(size, _)| size).product()
}

pub fn row_start(
    [(_, per_image), (height, per_line), (width, per_column)]: Grid,
    row: usize,
) -> usize {
    row / width / height * per_image + row / width % height * per_line + row % width * per_column
}

/// Writes where each of the rows starts.
pub fn row_starts(grid: Grid, mut rows: Range<usize>, mut starts: &mut [usize]) {
    let (width, per_column) = grid[2];
    while !rows.is_empty() {
        let (first, len) =
            (row_start(grid, rows.start), rows.len().min(width - rows.start % width));
        let line = starts.split_off_mut(..len).expect("there is room for every row");
        line.iter_mut().enumerate().for_each(|(at, start)| *start = first + at * per_column);
        rows.start += len;
    }
}

/// The same rows in as few lines as can hold them.
pub fn merged(mut grid: Grid) -> Grid {
    for _ in 0..2 {
        let [images, (height, per_line), (width, per_column)] = grid;
        if width == 1 {
            grid = [(1, 0), images, (height, per_line)];
        } else if height == 1 || per_line == width * per_column {
            grid = [(1, 0), images, (height * width, per_column)];
        }
    }
    grid
}

/// How several matrix multiplications share one output.
#[derive(Clone, Copy)]
pub enum Batch<'a> {
    /// The results lie one below another. Each pair is an offset into the left operand and the
    /// index of a right matrix.
    Stacked(&'a [(usize, usize)]),
    /// The results lie side by side, one for each right matrix. The left operands are `step`
    /// elements apart.
    Groups { step: usize },
}

impl Batch<'_> {
    pub const SINGLE: Self = Self::Stacked(&[(0, 0)]);
}
