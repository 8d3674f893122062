//! Rules for matrix multiplications, each as a contraction over labelled axes.

use super::array::Array;
use super::module::list;
use super::rules::{Op, Rules};
use crate::error::Result;
use crate::graph::Node;
use crate::pjrt::ffi::Type;
use crate::tensor::{DType, Shape};

/// How exactly a product multiplies.
#[derive(Clone, Copy)]
pub struct Exactness {
    /// The dtype that its operands are given in.
    pub dtype: DType,
    level: &'static str,
}

impl Exactness {
    /// Below `HIGHEST`, a GPU or a TPU rounds `f32` operands to fewer bits.
    pub fn of(op: &Op) -> Result<Self> {
        Ok(match (op.outputs[0].dtype, op.attr(Node::PRECISION, "")?) {
            (DType::F32, "bf16") => Self { dtype: DType::BF16, level: "DEFAULT" },
            (DType::F32, "tf32") => Self { dtype: DType::F32, level: "HIGH" },
            (dtype, _) => Self { dtype, level: "HIGHEST" },
        })
    }

    pub fn attribute(self) -> String {
        format!(
            "precision_config = [{}]",
            list([self.level; 2].map(|it| format!("#stablehlo<precision {it}>")))
        )
    }
}

pub const RULES: Rules = &[
    (&["MatMul", "BatchMatMul", "BatchMatMulV2", "BatchMatMulV3"], |op| {
        let [left, right] =
            if op.kind() == "MatMul" { ["transpose_a", "transpose_b"] } else { ["adj_x", "adj_y"] };
        let left = if op.attr(left, false)? { "ki" } else { "ik" };
        let right = if op.attr(right, false)? { "jk" } else { "kj" };
        einsum(op, &format!("...{left},...{right}->...ij"))
    }),
    (&["Einsum"], |op| einsum(op, op.attr("equation", "")?)),
];

/// Returns the dtype in which a contraction of `dtype` accumulates.
pub fn accumulator(dtype: DType) -> DType {
    if matches!(dtype, DType::F16 | DType::BF16) { DType::F32 } else { dtype }
}

/// A letter, or a negative number for an axis of the ellipsis, counted from its end.
type Label = i32;

fn labels(subscripts: &str, rank: usize) -> Vec<Label> {
    let (before, after) = subscripts.split_once("...").unwrap_or((subscripts, ""));
    let spread = (rank - before.len() - after.len()) as Label;
    before
        .bytes()
        .map(Label::from)
        .chain(-spread..0)
        .chain(after.bytes().map(Label::from))
        .collect()
}

struct Term<'m> {
    array: Array<'m>,
    labels: Vec<Label>,
}

impl<'m> Term<'m> {
    /// Leaves out axes of size 1, so that what remains needs no broadcasting, and takes the diagonal
    /// of each label that is repeated.
    fn new(array: Array<'m>, subscripts: &str) -> Self {
        let axes = labels(subscripts, array.rank()).into_iter().zip(array.shape());
        let (labels, shape): (Vec<_>, Shape) = axes.filter(|&(_, size)| size != 1).unzip();
        let mut term = Self { array: array.reshape(&shape), labels };
        for axis in (0..shape.len()).rev() {
            let first = term.axis(term.labels[axis]);
            if first < axis {
                let [a, b] = [first, axis]
                    .map(|axis| array.module.iota(DType::I64, &term.array.shape(), axis));
                term.array = a.compare("EQ", b).select(term.array, 0.0);
                term = term.sum(|other, _| other == axis);
            }
        }
        term
    }

    fn axis(&self, label: Label) -> usize {
        self.labels.iter().position(|&own| own == label).expect("the label is one of its own")
    }

    fn sum(self, is_summed: impl Fn(usize, Label) -> bool) -> Self {
        let (shape, all) = (self.array.shape(), 0..self.labels.len());
        let (summed, kept): (Vec<_>, Vec<_>) =
            all.partition(|&axis| is_summed(axis, self.labels[axis]));
        if summed.is_empty() {
            return self;
        }
        let (labels, shape): (_, Shape) =
            kept.iter().map(|&axis| (self.labels[axis], shape[axis])).unzip();
        let array = self.array.widen().reduce("add", &summed).convert(self.array.dtype());
        Self { array: array.reshape(&shape), labels }
    }

    fn contract(self, other: Self, output: &[Label], exactness: Exactness) -> Self {
        let shared = self.labels.iter().copied().filter(|label| other.labels.contains(label));
        let (batch, depth): (Vec<_>, Vec<_>) = shared.partition(|label| output.contains(label));
        let size = |term: &Self, label: Label| (label, term.array.shape()[term.axis(label)]);
        let mut axes = Vec::from_iter(batch.iter().map(|&label| size(&self, label)));
        for (term, opposite) in [(&self, &other), (&other, &self)] {
            let own = term.labels.iter().filter(|label| !opposite.labels.contains(label));
            axes.extend(own.map(|&label| size(term, label)));
        }
        let mut numbers = Vec::new();
        for (role, labels) in [("batching", &batch), ("contracting", &depth)] {
            for (side, term) in [("lhs", &self), ("rhs", &other)] {
                let axes = list(labels.iter().map(|&label| term.axis(label)));
                numbers.push(format!("{side}_{role}_dimensions = [{axes}]"));
            }
        }
        let attributes = format!(
            "dot_dimension_numbers = #stablehlo.dot<{}>, {}",
            list(numbers),
            exactness.attribute()
        );
        let (labels, shape) = axes.into_iter().unzip();
        let result = Type { dtype: accumulator(self.array.dtype()), shape };
        Self {
            array: self.array.module.op(
                "dot_general",
                &[self.array, other.array],
                &attributes,
                result,
            ),
            labels,
        }
    }
}

fn einsum<'m>(op: &Op<'_, 'm>, equation: &str) -> Result<Vec<Array<'m>>> {
    let (inputs, output) = equation.split_once("->").unwrap_or_default();
    let (output, exactness) = (labels(output, op.shape().len()), Exactness::of(op)?);
    let term = |index, subscripts| {
        op.input(index).map(|x| Term::new(x.convert(exactness.dtype), subscripts))
    };
    let result = match inputs.split_once(',') {
        None => term(0, inputs)?.sum(|_, label| !output.contains(&label)),
        Some((left, right)) => {
            let is_alone =
                |label, other: &Term| !output.contains(&label) && !other.labels.contains(&label);
            let (left, right) = (term(0, left)?, term(1, right)?);
            let left = left.sum(|_, label| is_alone(label, &right));
            let right = right.sum(|_, label| is_alone(label, &left));
            left.contract(right, &output, exactness)
        }
    };
    let present = output.iter().filter(|label| result.labels.contains(label));
    Ok(vec![result.array.transpose(&Vec::from_iter(present.map(|&label| result.axis(label))))])
}
