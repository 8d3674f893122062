//! Proves that a function treats each row of its inputs by itself, so that calls may be joined.
//!
//! The proof is by induction over the nodes. Each value has a [`Form`] that says how it follows, for
//! any number of rows, from what it is for one. Kernels give the shapes for one row, without doing
//! their arithmetic, and a rule for each op gives its results' forms from those of its inputs. An op
//! without a rule is taken to mix the rows.

mod axes;
mod fact;
mod labels;
mod lists;
#[cfg(test)]
mod properties;
mod rules;
mod sizes;
mod walk;

use std::rc::Rc;

use fact::{Fact, Form};
use walk::Walker;

use crate::cpu::CpuContext;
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
    pub fn prove(&self, cpu: &CpuContext, arguments: &[(Tensor, bool)]) -> Result<Layout> {
        let argument = |(tensor, has_rows): &(Tensor, bool)| match has_rows {
            true => {
                Fact::new(tensor.dtype(), &[&[1], &tensor.shape()[1..]].concat(), Form::Rows(0))
            }
            false => Fact::known(tensor.clone()),
        };
        let results = Walker::new(cpu).walk(&self.0, arguments.iter().map(argument).collect());
        let share = |(index, result): (usize, Rc<Fact>)| {
            let is_split = result.axis() == Some(0);
            ensure!(
                is_split || result.is_shared(),
                FailedPrecondition,
                "output {index} depends on the rows, but does not have them along its first axis"
            );
            Ok(is_split.then(|| result.shape[0]))
        };
        results?.into_iter().enumerate().map(share).collect()
    }
}
