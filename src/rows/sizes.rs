//! Sizes that grow with the number of rows, and the ops that keep them of that kind.

use std::rc::Rc;

use super::fact::{Fact, Form};
use crate::graph::Node;
use crate::tensor::{DType, Tensor};

/// Runs a node's kernel.
pub type Evaluate<'a> = dyn Fn(&Node, Vec<Tensor>) -> Option<Vec<Tensor>> + 'a;

/// What `Shape`, `Size` or `Rank` gives for an input, given its `value` for one row.
pub fn measure(op: &str, input: &Fact, value: Tensor) -> Option<Rc<Fact>> {
    let powers = match op {
        "Rank" => Tensor::scalar(0i64),
        "Size" => Tensor::scalar(i64::from(input.axis().is_some())),
        _ => Vec::from_iter((0..input.rank()).map(|it| i64::from(input.axis() == Some(it)))).into(),
    };
    let powers = powers.cast(value.dtype()).ok()?;
    Fact::sizes(value, powers)
}

/// The results of an op that moves or multiplies sizes. Moving the powers the same way, or adding
/// them, gives those of the results.
pub fn follow(node: &Node, inputs: &[Rc<Fact>], evaluate: &Evaluate) -> Option<Vec<Rc<Fact>>> {
    // The first so many inputs are sizes, and the others say what to do with them.
    let (op_on_powers, operands) = match node.op.as_str() {
        "Cast" if matches!(node.attrs.get("DstT"), Ok(DType::I32 | DType::I64)) => ("Cast", 1),
        "Mul" => ("AddV2", 2),
        "Prod" => ("Sum", 1),
        "Pack" => ("Pack", inputs.len()),
        "ConcatV2" => ("ConcatV2", inputs.len() - 1),
        op @ ("ExpandDims" | "GatherV2" | "Reshape" | "Slice" | "Squeeze" | "StridedSlice"
        | "Unpack") => (op, 1),
        _ => return None,
    };
    let powers = inputs.iter().enumerate().map(|(index, input)| match &input.form {
        _ if index >= operands => input.constant().cloned(),
        Form::Sizes(powers) => Some(powers.clone()),
        _ => Tensor::zeros(input.dtype, &input.shape).ok(),
    });
    let values = inputs.iter().map(|input| input.value.clone()).collect::<Option<_>>()?;
    let on_powers = Node { op: op_on_powers.to_owned(), ..node.clone() };
    let powers = evaluate(&on_powers, powers.collect::<Option<_>>()?)?;
    let results = evaluate(node, values)?.into_iter().zip(powers);
    results.map(|(value, powers)| Fact::sizes(value, powers)).collect()
}
