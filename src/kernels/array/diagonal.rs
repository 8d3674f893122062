//! Ops that make, read and replace diagonals.

use super::create::filled;
use super::rows::{pick, zeros};
use super::strided::strided;
use crate::error::{Result, bail, ensure};
use crate::graph::RowRule;
use crate::kernels::base::{Args, Context, Registry, kernel};
use crate::tensor::Tensor;

/// Whether short diagonals above and below the main one are packed to the right.
type Alignment = [bool; 2];

type BandOp = fn(&mut Args, &Context, Alignment) -> Result<Tensor>;

const ALIGNMENTS: [(&str, Alignment); 4] = [
    ("RIGHT_LEFT", [true, false]),
    ("LEFT_RIGHT", [false, true]),
    ("LEFT_LEFT", [false, false]),
    ("RIGHT_RIGHT", [true, true]),
];

pub fn register(ops: &mut Registry) {
    ops.add_plain("Diag", 1, |args, cx| {
        let x = &args[0];
        ensure!(x.rank() > 0, "the diagonal must have at least one dimension");
        let (base, step) = (zeros(cx, x.dtype(), &x.shape().repeat(2))?, x.len() + 1);
        pick(cx, base, x, &|at| at.is_multiple_of(step).then_some(at / step))
    });
    ops.add_plain("DiagPart", 1, |args, cx| {
        let (half, rest) = args[0].shape().split_at(args[0].rank() / 2);
        ensure!(!half.is_empty() && half == rest, "the two halves of the shape must be equal");
        let len: usize = half.iter().product();
        strided(cx, &args[0], 0, &[len], &[len as isize + 1])?.reshape(half)
    });
    let table: [(_, _, _, BandOp, _); 3] = [
        (["MatrixDiag", "MatrixDiagV2", "MatrixDiagV3"], 1, 5, make, RowRule::MatrixDiag),
        (["MatrixDiagPart", "MatrixDiagPartV2", "MatrixDiagPartV3"], 1, 3, read, RowRule::MATRICES),
        (
            ["MatrixSetDiag", "MatrixSetDiagV2", "MatrixSetDiagV3"],
            2,
            3,
            replace,
            RowRule::FirstAxis { inputs: 2, min_rank: 3 },
        ),
    ];
    for ([v1, v2, v3], v1_inputs, inputs, run, rule) in table {
        for (name, inputs) in [(v1, v1_inputs), (v2, inputs)] {
            ops.add(name, inputs, move |_| kernel(move |args, cx| run(args, cx, [false; 2])))
                .keeps_rows_apart(rule);
        }
        ops.add(v3, inputs, move |setup| {
            let alignment = setup.choice("align", &ALIGNMENTS)?;
            kernel(move |args, cx| run(args, cx, alignment))
        })
        .keeps_rows_apart(rule);
    }
}

/// Neighbouring diagonals of a matrix, which are packed one to a row from the highest down.
struct Band {
    rows: i64,
    columns: i64,
    low: i64,
    high: i64,
    alignment: Alignment,
}

/// The lowest and the highest diagonal, which are the main one if there is no such input.
fn diagonals(args: &Args, input: usize) -> Result<(i64, i64)> {
    let Some(k) = args.iter().nth(input) else { return Ok((0, 0)) };
    match *k.as_slice::<i32>()? {
        [only] => Ok((only.into(), only.into())),
        [low, high] if low <= high => Ok((low.into(), high.into())),
        _ => bail!(InvalidArgument, "k must be one diagonal, or the lowest and the highest"),
    }
}

impl Band {
    /// Returns the band in the last two axes of `shape`, and the shape of the packed band.
    fn of(
        shape: &[usize],
        (low, high): (i64, i64),
        alignment: Alignment,
    ) -> Result<(Self, Vec<usize>)> {
        let Some((batch, &[rows, columns])) = shape.split_last_chunk() else {
            bail!(InvalidArgument, "the input must have at least two dimensions")
        };
        let band = Self { rows: rows as i64, columns: columns as i64, low, high, alignment };
        ensure!(
            [low, high].iter().all(|&k| k == 0 || (-band.rows < k && k < band.columns)),
            "diagonals {low} to {high} are not inside a matrix of {rows} by {columns}"
        );
        let packed = [band.count() as usize, band.longest() as usize];
        Ok((band, [batch, &packed[usize::from(low == high)..]].concat()))
    }

    fn count(&self) -> i64 {
        self.high - self.low + 1
    }

    fn longest(&self) -> i64 {
        (self.rows + self.high.min(0)).min(self.columns - self.low.max(0))
    }

    /// The padding before a diagonal in its packed row, and its length.
    fn extent(&self, k: i64) -> (i64, i64) {
        let len = (self.rows + k.min(0)).min(self.columns - k.max(0));
        (if self.alignment[usize::from(k < 0)] { self.longest() - len } else { 0 }, len)
    }

    fn packed_place(&self, at: usize) -> Option<usize> {
        let (line, column) = (at as i64 / self.columns, at as i64 % self.columns);
        let (matrix, row) = (line / self.rows, line % self.rows);
        let k = column - row;
        (self.low..=self.high).contains(&k).then(|| {
            let line = matrix * self.count() + self.high - k;
            (line * self.longest() + self.extent(k).0 + row.min(column)) as usize
        })
    }

    fn matrix_place(&self, at: usize) -> Option<usize> {
        let (line, slot) = (at as i64 / self.longest(), at as i64 % self.longest());
        let (matrix, k) = (line / self.count(), self.high - line % self.count());
        let (padding, len) = self.extent(k);
        let step = slot - padding;
        (0..len).contains(&step).then(|| {
            ((matrix * self.rows + step - k.min(0)) * self.columns + step + k.max(0)) as usize
        })
    }
}

fn padding(cx: &Context, args: &Args, input: usize, shape: &[usize]) -> Result<Tensor> {
    match args.iter().nth(input) {
        Some(value) => filled(cx, shape, value),
        None => zeros(cx, args[0].dtype(), shape),
    }
}

fn make(args: &mut Args, cx: &Context, alignment: Alignment) -> Result<Tensor> {
    let (packed, (low, high)) = (&args[0], diagonals(args, 1)?);
    let Some(batch) = packed.rank().checked_sub(if low == high { 1 } else { 2 }) else {
        bail!(InvalidArgument, "the diagonals have too few dimensions")
    };
    let longest = packed.shape()[packed.rank() - 1] as i64;
    let least = [longest - high.min(0), longest + low.max(0)];
    let given = |input: usize| args.iter().nth(input).map_or(Ok(-1), Tensor::integer);
    let [rows, columns] = match [given(2)?, given(3)?] {
        [-1, -1] => [least[0].max(least[1]); 2],
        [-1, columns] => [least[0], columns],
        [rows, -1] => [rows, least[1]],
        both => both,
    };
    ensure!(
        rows >= least[0] && columns >= least[1] && (rows == least[0] || columns == least[1]),
        "diagonals of length {longest} do not fit a matrix of {rows} by {columns}"
    );
    let shape = [&packed.shape()[..batch], &[rows as usize, columns as usize]].concat();
    let band = Band { rows, columns, low, high, alignment };
    ensure!(
        low == high || packed.shape()[batch] as i64 == band.count(),
        "expected {} diagonals",
        band.count()
    );
    pick(cx, padding(cx, args, 4, &shape)?, packed, &|at| band.packed_place(at))
}

fn read(args: &mut Args, cx: &Context, alignment: Alignment) -> Result<Tensor> {
    let (band, shape) = Band::of(args[0].shape(), diagonals(args, 1)?, alignment)?;
    pick(cx, padding(cx, args, 2, &shape)?, &args[0], &|at| band.matrix_place(at))
}

fn replace(args: &mut Args, cx: &Context, alignment: Alignment) -> Result<Tensor> {
    let (band, shape) = Band::of(args[0].shape(), diagonals(args, 2)?, alignment)?;
    let packed = args[1].clone();
    ensure!(packed.shape() == shape, "expected diagonals of shape {shape:?}");
    pick(cx, args.take(0), &packed, &|at| band.packed_place(at))
}
