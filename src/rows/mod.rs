//! Proves that a function treats each row of its inputs by itself, so that calls may be joined.
//!
//! The function is walked for one row and for two at once. Kernels give the shapes, without doing
//! their arithmetic, and the axis that doubles is the one with the rows. A short rule for each op
//! then says whether it works across that axis. An op without a rule is taken to mix the rows.

mod fact;
mod lists;
mod rules;
mod walk;

use std::rc::Rc;

use fact::Fact;
use walk::Walker;

use crate::cpu::Machine;
use crate::error::{Result, ensure};
use crate::graph::{Attr, Graph, encode_dtype};
use crate::tensor::{PartialShape, Tensor};

/// For each output, how many of its rows belong to one row of the inputs. `None` is for one that is
/// the same whatever the rows.
pub type Layout = Vec<Option<usize>>;

/// A function without its weights.
pub struct Skeleton(Graph);

impl Skeleton {
    pub fn new(mut graph: Graph) -> Self {
        graph.visit_mut(&mut |node| {
            if let Some(weight) = node.value().filter(|value| !Fact::is_small(value)).cloned() {
                let shape = PartialShape::from_sizes(weight.shape().iter().map(|&it| it as i64));
                node.op = walk::WEIGHT.to_owned();
                node.attrs.set("dtype", Attr::Type(encode_dtype(weight.dtype())));
                node.attrs.set("shape", Attr::Shape(shape));
                node.attrs.remove("value");
            }
        });
        Self(graph)
    }

    /// The proof holds for any number of rows of these shapes, with these values for the arguments
    /// that have no rows. It fails with `Aborted` if the function rejects such arguments.
    pub fn prove(&self, machine: &Machine, arguments: &[(Tensor, bool)]) -> Result<Layout> {
        let argument = |(tensor, has_rows): &(Tensor, bool)| match has_rows {
            true => {
                let shapes = [1, 2].map(|rows| [&[rows], &tensor.shape()[1..]].concat());
                Fact::shaped(tensor.dtype(), shapes)
            }
            false => Fact::of([tensor.clone(), tensor.clone()], true),
        };
        let results = Walker::new(machine).walk(&self.0, arguments.iter().map(argument).collect());
        let share = |(index, result): (usize, Rc<Fact>)| {
            let is_split = result.is_tensor() && result.axis() == Some(0);
            ensure!(
                is_split || result.is_shared(),
                FailedPrecondition,
                "output {index} depends on the rows, but does not have them along its first axis"
            );
            Ok(is_split.then(|| result.shapes[0][0]))
        };
        results?.into_iter().enumerate().map(share).collect()
    }
}
