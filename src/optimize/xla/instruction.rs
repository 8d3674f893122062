//! An op of the module with its operands, and the checks that keep a damaged one from being misread.

use super::array::Array;
use crate::error::{Result, bail, ensure, error};
use crate::stablehlo::{Op, Region};
use crate::tensor::DType;

/// The dtype and the shape that a module declares for a value.
pub type Declared<'a> = (DType, &'a [Option<usize>]);

pub struct Instruction<'a> {
    pub op: &'a Op,
    pub operands: Vec<Array>,
    pub results: Vec<Declared<'a>>,
}

impl<'a> Instruction<'a> {
    pub fn name(&self) -> &'a str {
        &self.op.name
    }

    pub fn operands<const N: usize>(&self) -> Result<&[Array; N]> {
        let count = self.operands.len();
        self.operands[..]
            .try_into()
            .map_err(|_| error!(InvalidArgument, "it takes {N} operands, not {count}"))
    }

    /// The first operands, and the others.
    pub fn split_operands<const N: usize>(&self) -> Result<(&[Array; N], &[Array])> {
        self.operands
            .split_first_chunk()
            .ok_or_else(|| error!(InvalidArgument, "it takes at least {N} operands"))
    }

    /// A custom call's operands, without those at the end that give the shapes of its results.
    pub fn data_operands(&self) -> Result<&[Array]> {
        let count = self.operands.len();
        let shapes = self.axes("indices_of_shape_operands", count)?;
        let first = count - shapes.len();
        ensure!(shapes.into_iter().eq(first..count), "its shapes must be its last operands");
        Ok(&self.operands[..first])
    }

    pub fn result(&self) -> Result<Declared<'a>> {
        self.results.first().copied().ok_or_else(|| error!(InvalidArgument, "it has no result"))
    }

    pub fn regions<const N: usize>(&self) -> Result<&'a [Region; N]> {
        self.op.regions[..].try_into().map_err(|_| error!(InvalidArgument, "it needs {N} regions"))
    }

    /// An attribute that names one axis, perhaps from the end.
    pub fn axis(&self, name: &str, rank: usize) -> Result<usize> {
        crate::kernels::resolve_axis(self.op.attrs.int(name)?, rank)
    }

    /// An attribute that names distinct axes. One that is absent names none.
    pub fn axes(&self, name: &str, rank: usize) -> Result<Vec<usize>> {
        let numbers = self.op.attrs.get(name).map(|_| self.op.attrs.ints(name)).transpose()?;
        let axes = Vec::from_iter(numbers.into_iter().flatten().map(|axis| axis as usize));
        ensure_distinct(&axes, rank).map(|()| axes)
    }

    /// An attribute with `count` numbers. One that is absent or empty has `default` for each.
    pub fn numbers(&self, name: &str, count: usize, default: i64) -> Result<Vec<i64>> {
        let numbers = self.op.attrs.get(name).map(|_| self.op.attrs.ints(name)).transpose()?;
        let numbers = numbers.filter(|all| !all.is_empty()).unwrap_or_else(|| vec![default; count]);
        ensure!(numbers.len() == count, "its attribute {name} needs {count} numbers");
        Ok(numbers)
    }

    /// Like [`Self::numbers`], for strides, dilations and the like.
    pub fn steps(&self, name: &str, count: usize) -> Result<Vec<i64>> {
        self.numbers(name, count, 1).and_then(positive)
    }
}

pub fn positive(steps: Vec<i64>) -> Result<Vec<i64>> {
    ensure!(
        steps.iter().all(|step| (1..i32::MAX.into()).contains(step)),
        "the steps {steps:?} are out of range"
    );
    Ok(steps)
}

pub fn ensure_distinct(axes: &[usize], rank: usize) -> Result<()> {
    let is_new = |(at, axis): (usize, &usize)| *axis < rank && !axes[..at].contains(axis);
    ensure!(axes.iter().enumerate().all(is_new), "{axes:?} are not distinct axes of rank {rank}");
    Ok(())
}

pub fn ensure_rank(x: &Array, rank: usize) -> Result<()> {
    ensure!(x.rank() == rank, "an operand has rank {}, not {rank}", x.rank());
    Ok(())
}

/// The first of some arrays that must have one rank.
pub fn first_of_one_rank(arrays: &[Array]) -> Result<&Array> {
    let Some(first) = arrays.first() else { bail!(InvalidArgument, "it has no operands") };
    arrays.iter().try_for_each(|x| ensure_rank(x, first.rank())).map(|()| first)
}
