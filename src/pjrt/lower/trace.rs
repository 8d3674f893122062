//! How a lowered program fits into a run.

use super::lists::{ListRecipe, ListType};
use crate::graph::{NodeId, Port};
use crate::pjrt::block::Frame;
use crate::pjrt::engine::Datum;
use crate::pjrt::ffi::Type;
use crate::tensor::Tensor;

#[derive(Default)]
pub struct TraceResult {
    /// The first node that it leaves.
    pub end: NodeId,
    /// That node has to run by itself.
    pub is_stuck: bool,
    /// What it has assumed of the values before it.
    pub guards: Vec<(Port, Guard)>,
    /// The program's arguments.
    pub feeds: Vec<Feed>,
    /// The values that are needed after it.
    pub values: Vec<(Port, Origin)>,
    /// What can go wrong in it. If anything can, its last result is a position here, or a larger
    /// number if all is well.
    pub checks: Vec<String>,
}

#[derive(PartialEq)]
pub enum Guard {
    Type(Type),
    Value(Tensor),
    /// `None` for what cannot be stacked.
    List(Option<ListType>),
}

pub enum Feed {
    Fixed(Datum),
    Live(Port),
    /// The items of a list, stacked.
    Items(Port),
}

pub enum Origin {
    Fixed(Datum),
    Live(Port),
    Result(usize),
    List(ListRecipe),
}

impl TraceResult {
    pub fn fits(&self, frame: &Frame) -> bool {
        self.guards.iter().all(|(port, guard)| {
            let datum = &frame[port];
            match guard {
                Guard::Type(Type { dtype, shape }) => datum.dtype_and_shape() == (*dtype, shape),
                Guard::Value(value) => {
                    datum.on_host().is_some_and(|given| given.is_identical(value))
                }
                Guard::List(list) => ListType::of(datum) == *list,
            }
        })
    }
}
