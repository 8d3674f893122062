//! `Einsum`, as transposes around one batched matrix multiplication.

use super::MatMul;
use crate::error::{Result, bail, ensure, error};
use crate::graph::RowRule;
use crate::kernels::array::{strided, transpose};
use crate::kernels::base::{Context, Registry, kernel, strides_of};
use crate::kernels::math::Reduction;
use crate::tensor::{Shape, Tensor};

/// A letter, or one of the axes that `...` stands for, counted from the last.
#[derive(Clone, Copy, PartialEq)]
enum Label {
    Letter(char),
    Spread(usize),
}

/// The labels of one operand or of the result.
struct Subscripts {
    letters: Vec<char>,
    /// How many letters come before the `...`.
    ellipsis: Option<usize>,
}

impl Subscripts {
    fn parse(text: &str) -> Result<Self> {
        let letters: Vec<char> = text.replacen("...", "", 1).chars().collect();
        ensure!(
            letters.iter().all(char::is_ascii_alphabetic),
            "{text:?} is not a list of subscripts"
        );
        Ok(Self { letters, ellipsis: text.find("...") })
    }

    fn labels(&self, spread: usize) -> Result<Vec<Label>> {
        ensure!(
            spread == 0 || self.ellipsis.is_some(),
            "the subscripts name fewer axes than there are"
        );
        let (before, after) = self.letters.split_at(self.ellipsis.unwrap_or(0));
        let letter = |letter: &char| Label::Letter(*letter);
        Ok(before
            .iter()
            .map(letter)
            .chain((0..spread).rev().map(Label::Spread))
            .chain(after.iter().map(letter))
            .collect())
    }
}

pub fn register(ops: &mut Registry) {
    ops.add("Einsum", 1..=2, |setup| {
        let equation: &str = setup.get("equation")?;
        let (inputs, output) = equation
            .split_once("->")
            .ok_or_else(|| error!(InvalidArgument, "{equation:?} has no \"->\""))?;
        let inputs = inputs.split(',').map(Subscripts::parse).collect::<Result<Vec<_>>>()?;
        let output = Subscripts::parse(output)?;
        ensure!(
            inputs.len() == setup.node.inputs.len(),
            "{equation:?} does not match the number of inputs"
        );
        for (index, letter) in output.letters.iter().enumerate() {
            ensure!(
                !output.letters[..index].contains(letter),
                Unimplemented,
                "a repeated output label is not supported"
            );
            ensure!(
                inputs.iter().any(|input| input.letters.contains(letter)),
                "no input has the label {letter:?}"
            );
        }
        kernel(move |args, cx| {
            let operands = args
                .iter()
                .zip(&inputs)
                .map(|(tensor, subscripts)| Operand::new(tensor, subscripts));
            let operands = operands.collect::<Result<Vec<_>>>()?;
            let spread = operands.iter().map(|operand| operand.spread).max().unwrap_or(0);
            einsum(cx, &operands, &output.labels(spread)?)
        })
    })
    .keeps_rows_apart(RowRule::Einsum)
    .heavy();
}

struct Operand<'a> {
    tensor: &'a Tensor,
    spread: usize,
    /// Each distinct label with its size and stride. A repeated one walks the diagonal.
    axes: Vec<(Label, usize, isize)>,
}

impl<'a> Operand<'a> {
    fn new(tensor: &'a Tensor, subscripts: &Subscripts) -> Result<Self> {
        let Some(spread) = tensor.rank().checked_sub(subscripts.letters.len()) else {
            bail!(InvalidArgument, "the subscripts name more axes than {} has", tensor.summary())
        };
        let mut axes: Vec<(Label, usize, isize)> = Vec::new();
        for ((label, &size), stride) in subscripts
            .labels(spread)?
            .into_iter()
            .zip(tensor.shape())
            .zip(strides_of(tensor.shape()))
        {
            match axes.iter_mut().find(|axis| axis.0 == label) {
                Some(axis) if axis.1 == size => axis.2 += stride,
                Some(axis) => bail!(InvalidArgument, "one label has sizes {} and {size}", axis.1),
                None => axes.push((label, size, stride)),
            }
        }
        Ok(Self { tensor, spread, axes })
    }

    fn labels(&self) -> impl Iterator<Item = Label> {
        self.axes.iter().map(|axis| axis.0)
    }

    fn sizes(&self, labels: &[Label]) -> Shape {
        self.select(labels).map(|axis| axis.1).collect()
    }

    fn select(&self, labels: &[Label]) -> impl Iterator<Item = &(Label, usize, isize)> {
        labels.iter().filter_map(|label| self.axes.iter().find(|axis| axis.0 == *label))
    }

    /// Returns the operand with the axes of `order` in that order, summed over all other axes.
    fn arrange(&self, cx: &Context, order: &[Label]) -> Result<Tensor> {
        let summed = self.axes.iter().filter(|axis| !order.contains(&axis.0));
        let (shape, strides): (Shape, Vec<isize>) =
            self.select(order).chain(summed).map(|axis| (axis.1, axis.2)).unzip();
        let arranged = strided(cx, self.tensor, 0, &shape, &strides)?;
        if shape.len() == order.len() {
            return Ok(arranged);
        }
        let reduced: Vec<bool> = (0..shape.len()).map(|axis| axis >= order.len()).collect();
        Reduction::Sum.apply(cx, &arranged, &reduced)?.reshape(&shape[..order.len()])
    }

    /// Matrices of `rows` by `columns`, with the `batch` axes in front.
    fn matrices(
        &self,
        cx: &Context,
        batch: &[Label],
        rows: &[Label],
        columns: &[Label],
    ) -> Result<Tensor> {
        let mut shape = self.sizes(batch);
        shape.extend([rows, columns].map(|labels| self.sizes(labels).iter().product()));
        self.arrange(cx, &[batch, rows, columns].concat())?.reshape(shape)
    }
}

fn einsum(cx: &Context, operands: &[Operand], output: &[Label]) -> Result<Tensor> {
    let [left, right] = operands else {
        return operands[0].arrange(cx, output);
    };
    let has = |operand: &Operand, label: Label| operand.labels().any(|own| own == label);
    // The left operand's own axes come first in the matrix multiplication, so that the result may
    // need no transpose.
    let owner =
        |label: &Label| (has(left, *label) != has(right, *label)).then(|| has(left, *label));
    let (left, right) = if output.iter().rev().find_map(owner) == Some(true)
        && output.iter().find_map(owner) == Some(false)
    {
        (right, left)
    } else {
        (left, right)
    };
    let outputs_in = |sides| {
        output
            .iter()
            .copied()
            .filter(|&label| (has(left, label), has(right, label)) == sides)
            .collect::<Vec<_>>()
    };
    let (batch, rows, columns) =
        (outputs_in((true, true)), outputs_in((true, false)), outputs_in((false, true)));
    let shared: Vec<_> = left
        .labels()
        .filter(|&label| has(right, label) && matches!(label, Label::Letter(_)))
        .collect();
    ensure!(
        left.sizes(&shared) == right.sizes(&shared),
        "the inputs disagree on the size of a label"
    );
    let depth: Vec<_> = shared.into_iter().filter(|label| !output.contains(label)).collect();

    let matmul = MatMul { batched: true, transpose_left: false, transpose_right: false };
    let result = matmul.apply(
        cx,
        &left.matrices(cx, &batch, &rows, &depth)?,
        &right.matrices(cx, &batch, &depth, &columns)?,
    )?;
    let shape =
        [&result.shape()[..batch.len()], &left.sizes(&rows), &right.sizes(&columns)].concat();
    let order = [batch, rows, columns].concat();
    let axes: Shape =
        output.iter().filter_map(|label| order.iter().position(|own| own == label)).collect();
    transpose(cx, &result.reshape(shape)?, &axes)
}
