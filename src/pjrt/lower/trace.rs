//! How a lowered program fits into a run.

use super::lists::{ListRecipe, ListType};
use crate::graph::{NodeId, Port};
use crate::pjrt::block::Frame;
use crate::pjrt::engine::RunValue;
use crate::pjrt::ffi::Type;
use crate::tensor::Tensor;

#[derive(Default)]
pub struct TraceResult {
    /// The first node that the program does not cover.
    pub end: NodeId,
    /// Whether the node at `end` has to run by itself.
    pub is_stuck: bool,
    /// What the program assumes about the values from before it.
    pub guards: Vec<(Port, Guard)>,
    /// The program's arguments.
    pub feeds: Vec<Feed>,
    /// The values that are needed after the program.
    pub values: Vec<(Port, ValueSource)>,
    /// The messages of the program's run-time checks. If there are any, the program's last result
    /// is the index of the check that failed, or a larger number if all passed.
    pub checks: Vec<String>,
}

#[derive(PartialEq)]
pub enum Guard {
    Type(Type),
    Value(Tensor),
    /// The type of a list, or `None` for a value that cannot be stacked.
    List(Option<ListType>),
}

pub enum Feed {
    Fixed(RunValue),
    Live(Port),
    /// The items of a list, stacked.
    Items(Port),
}

pub enum ValueSource {
    Fixed(RunValue),
    Live(Port),
    Result(usize),
    List(ListRecipe),
}

impl TraceResult {
    pub fn fits(&self, frame: &Frame) -> bool {
        self.guards.iter().all(|(port, guard)| {
            let operand = &frame[port];
            match guard {
                Guard::Type(Type { dtype, shape }) => operand.dtype_and_shape() == (*dtype, shape),
                Guard::Value(value) => {
                    operand.on_host().is_some_and(|given| given.is_identical(value))
                }
                Guard::List(list) => ListType::of(operand) == *list,
            }
        })
    }
}
