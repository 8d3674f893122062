//! The conditions of assertions, which may look at a whole batch if they hold just when they hold for
//! each of its rows.

use std::rc::Rc;

use super::fact::{Fact, Form, MIXED_POWER, Space};
use crate::graph::Node;
use crate::tensor::{DType, Tensor};

/// The form of a reduction of all the rows to a scalar, if a condition may use that scalar.
pub fn reduced(node: &Node, input: &Fact) -> Option<Form> {
    match node.op.as_str() {
        "All" => Some(Form::Conjunction),
        "Max" if input.dtype.is_integer() => Some(Form::Largest),
        "Min" if input.dtype.is_integer() => Some(Form::Smallest),
        _ => None,
    }
}

/// The result of a node that compares sizes or row splits, puts a bound on the largest or smallest
/// element, or joins two conditions.
pub fn follow(node: &Node, inputs: &[Rc<Fact>]) -> Option<Rc<Fact>> {
    use Form::*;
    let [a, b] = inputs else { return None };
    match (node.op.as_str(), &a.form, &b.form) {
        // Ragged tensors check in these ways that their parts fit together.
        ("Equal", Sizes(x), Sizes(y)) if a.space == b.space && a.value == b.value && x == y => {
            x.integers().ok()?.iter().all(|&power| power < MIXED_POWER).then_some(())?;
            return Tensor::from_vec(&a.shape, vec![true; a.len()]).ok().map(Fact::known);
        }
        // A JAX export asserts that it has at least one row.
        ("GreaterEqual", Sizes(_), Shared) if a.rank() == 0 && b.rank() == 0 => {
            let is_met = a.as_count() == Some(Space::default()) && b.integer()? <= 1;
            return is_met.then(|| Fact::known(Tensor::scalar(true)));
        }
        ("Equal", Splits(_), Splits(_)) if a.space == b.space => {
            return Some(Fact::new(DType::Bool, &a.shape, Agreement, a.space));
        }
        ("All", Agreement, Shared) if b.integer() == Some(0) => {
            let is_scalar = !node.attrs.get("keep_dims").unwrap_or(false);
            return is_scalar.then(|| Fact::new(DType::Bool, &[], Conjunction, Space::default()));
        }
        _ => {}
    }
    let is_bound =
        |low: &Form, high: &Form| matches!((low, high), (Largest, Shared) | (Shared, Smallest));
    let holds_by_row = match node.op.as_str() {
        "Less" | "LessEqual" => is_bound(&a.form, &b.form),
        "Greater" | "GreaterEqual" => is_bound(&b.form, &a.form),
        "LogicalAnd" => {
            matches!(
                (&a.form, &b.form),
                (Conjunction, Conjunction | Shared) | (Shared, Conjunction)
            )
        }
        _ => false,
    };
    (holds_by_row && a.rank() == 0 && b.rank() == 0)
        .then(|| Fact::new(DType::Bool, &[], Conjunction, Space::default()))
}
