//! Sizes that grow with the number of rows, and the ops that keep them of that kind.

use std::rc::Rc;

use super::fact::{Fact, Form, common_space};
use crate::graph::{Node, RowRule};
use crate::tensor::{DType, Tensor};

/// Runs a node's kernel.
pub type Evaluate<'a> = dyn Fn(&Node, Vec<Tensor>) -> Option<Vec<Tensor>> + 'a;

/// What `Shape`, `Size` or `Rank` gives for an input, given its `value` for one row.
pub fn measure(rule: RowRule, input: &Fact, value: Tensor) -> Option<Rc<Fact>> {
    let axis = input.growing_axis();
    let powers = match (rule, &input.form) {
        (_, Form::Blocks(_) | Form::FinerSplits(..) | Form::Agreement) => return None,
        (RowRule::Rank, _) => Tensor::scalar(0i64),
        (_, Form::Splits(_) | Form::ScaledSplits(..)) => {
            return Some(Fact::with_value(value, Form::CountPlusOne, input.space));
        }
        (RowRule::Size, _) => Tensor::scalar(i64::from(axis.is_some())),
        _ => Vec::from_iter((0..input.rank()).map(|it| i64::from(axis == Some(it)))).into(),
    };
    let powers = powers.cast(value.dtype()).ok()?;
    Fact::sizes(value, powers, input.space)
}

/// Whether the node only picks or rearranges the elements of its first input.
pub fn moves_elements(node: &Node) -> bool {
    use RowRule::*;
    let moves = |rule| {
        matches!(rule, ExpandDims | Gather | Reshape | Slice | Squeeze | StridedSlice | Unpack)
    };
    node.traits.rows.is_some_and(moves) || is_index_cast(node)
}

pub fn is_index_cast(node: &Node) -> bool {
    node.op == "Cast" && matches!(node.attrs.get("DstT"), Ok(DType::I32 | DType::I64))
}

/// The results of an op that moves or multiplies sizes. Moving the powers the same way, or adding
/// them, gives those of the results.
pub fn follow(node: &Node, inputs: &[Rc<Fact>], evaluate: &Evaluate) -> Option<Vec<Rc<Fact>>> {
    inputs.iter().find(|input| matches!(input.form, Form::Sizes(_)))?;
    // The first so many inputs are sizes, and the others say what to do with them.
    let (op_on_powers, operands) = match (node.op.as_str(), node.traits.rows?) {
        ("Mul", _) => ("AddV2", 2),
        ("Prod", _) => ("Sum", 1),
        (op, RowRule::Pack) => (op, inputs.len()),
        (op, RowRule::Concat { is_axis_first: false }) => (op, inputs.len() - 1),
        (op, _) if moves_elements(node) => (op, 1),
        _ => return None,
    };
    let powers = inputs.iter().enumerate().map(|(index, input)| match &input.form {
        _ if index >= operands => input.constant().cloned(),
        Form::Sizes(powers) => Some(powers.clone()),
        Form::Shared => Tensor::zeros(input.dtype, &input.shape).ok(),
        _ => None,
    });
    let values = inputs.iter().map(|input| input.value.clone()).collect::<Option<_>>()?;
    let on_powers = Node { op: op_on_powers.to_owned(), ..node.clone() };
    let powers = evaluate(&on_powers, powers.collect::<Option<_>>()?)?;
    let (results, space) = (evaluate(node, values)?.into_iter().zip(powers), common_space(inputs)?);
    results.map(|(value, powers)| Fact::sizes(value, powers, space)).collect()
}
