//! What each rule allows an op to take for its inputs.

use std::rc::Rc;

use super::fact::{Fact, Form};
use crate::graph::RowRule;

#[derive(Clone, Copy)]
enum Role {
    Data,
    /// Any value that has nothing to do with the rows.
    Weight,
    /// A known value. All that a result's shape depends on must be known.
    Setting,
    /// A setting if it is of integers, and otherwise a weight.
    Parameter,
    /// A setting, or sizes of which one is a multiple of the number of rows.
    Sizes,
}

fn role(rule: RowRule, index: usize, count: usize) -> Role {
    use Role::*;
    use RowRule::*;
    // The last role stands for any further inputs.
    let roles: &[Role] = match rule {
        Concat { is_axis_first: false } if index + 1 == count => &[Setting],
        Concat { is_axis_first: true } | Split => &[Setting, Data],
        Elementwise | SameShape | Select | Pack | Concat { .. } | MatMul | Einsum => &[Data],
        ReverseSequence | GatherNd => &[Data],
        InnerAxes { inputs, .. } | FirstAxis { inputs, .. } => {
            if index < inputs.into() || inputs == u8::MAX { &[Data] } else { &[Parameter] }
        }
        EachElement | MatrixDiag | Ranges { .. } => &[Data, Parameter],
        BlockLstm => &[Setting, Data, Data, Data, Weight],
        BiasAdd | Convolution | BatchNorm => &[Data, Weight],
        Pad | OneHot => &[Data, Setting, Weight],
        UpdateSlice => &[Data, Data, Weight],
        Gather => &[Data, Data, Setting],
        Fill => &[Sizes, Weight],
        BroadcastTo | Reshape | Tile => &[Data, Sizes],
        Slice => &[Data, Setting, Sizes],
        Lookup => &[Setting, Data, Weight],
        TransposedConvolution => &[Sizes, Weight, Data],
        _ => &[Data, Setting],
    };
    roles[index.min(roles.len() - 1)]
}

/// Why an op with this rule cannot be followed with these inputs, if it cannot.
pub fn objection(rule: RowRule, inputs: &[Rc<Fact>]) -> Option<&'static str> {
    inputs.iter().enumerate().find_map(|(index, input)| {
        let is_fine = match (role(rule, index, inputs.len()), &input.form) {
            (Role::Sizes, Form::Sizes(_)) if input.scaled_size().is_some() => true,
            (_, Form::Sizes(_) | Form::CountPlusOne) => {
                return Some("depends on the number of rows, or on the longest one");
            }
            (_, Form::Indices { .. } | Form::Bounds(_) | Form::Agreement)
            | (_, Form::Splits(_) | Form::ScaledSplits(..) | Form::FinerSplits(..)) => {
                return Some("depends on where each row is in the batch");
            }
            (Role::Data, Form::Blocks(_)) => {
                matches!(rule, RowRule::Convolution | RowRule::BatchToSpace)
            }
            (Role::Data, _) => input.is_data(),
            (Role::Parameter, _) if input.dtype.is_integer() => input.constant().is_some(),
            (Role::Weight | Role::Parameter, _) => input.is_shared(),
            (Role::Setting | Role::Sizes, _) => input.constant().is_some(),
        };
        (!is_fine).then_some("has an input that may differ from call to call")
    })
}
