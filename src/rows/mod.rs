//! Proves that a function treats each row of its inputs by itself, so that calls may be joined.
//!
//! The proof is by induction over the nodes. Each value has a [`Form`] that says how it follows, for
//! any number of rows, from what it is for one. Kernels give the shapes for one row, without doing
//! their arithmetic, and the [rule](crate::graph::RowRule) that each op declares gives its results'
//! forms from those of its inputs. An op without a rule is taken to mix the rows.

mod axes;
mod conditions;
mod fact;
mod idioms;
mod labels;
mod lists;
mod map_loop;
mod positions;
#[cfg(test)]
mod properties;
mod ragged;
mod roles;
mod sizes;
mod text;
mod walk;

use std::rc::Rc;

use fact::{Fact, Form, Space};
use walk::Walker;

use crate::cpu::CpuContext;
use crate::error::{Result, ensure};
use crate::graph::{Attr, Graph, Node, encode_dtype};
use crate::kernels::Kernel;
use crate::tensor::{PartialShape, Tensor};

/// Builds the host's kernel for a node of an op that a user has declared, if there is one.
pub type UserKernels<'a> = dyn Fn(&Node) -> Option<Result<Kernel>> + 'a;

/// For each output, how many of its rows belong to one row of the inputs. `None` is for one that is
/// the same whatever the rows.
pub type RowsPerOutput = Vec<Option<usize>>;

/// A function without its weights.
pub struct WeightlessGraph(Graph);

impl WeightlessGraph {
    pub fn new(mut graph: Graph) -> Self {
        graph.visit_mut(&mut |node| {
            if let Some(weight) = node.value().filter(|value| !Fact::is_kept(value)).cloned() {
                let shape = PartialShape::from_sizes(weight.shape().iter().map(|&it| it as i64));
                node.attrs.set("dtype", Attr::Type(encode_dtype(weight.dtype())));
                node.attrs.set("shape", Attr::Shape(shape));
                node.attrs.remove("value");
            }
        });
        Self(graph)
    }

    /// The proof holds for any number of rows of these shapes, with these values for the arguments
    /// that have no rows. It fails with `Aborted` if the function rejects such arguments.
    pub fn prove(
        &self,
        cpu: &CpuContext,
        user_kernels: &UserKernels,
        arguments: &[(Tensor, bool)],
    ) -> Result<RowsPerOutput> {
        let argument = |(tensor, has_rows): &(Tensor, bool)| match has_rows {
            true => {
                let shape = [&[1], &tensor.shape()[1..]].concat();
                Fact::new(tensor.dtype(), &shape, Form::Rows(0), Space::default())
            }
            false => Fact::known(tensor.clone()),
        };
        let results =
            Walker::new(cpu, user_kernels).walk(&self.0, arguments.iter().map(argument).collect());
        let share = |(index, result): (usize, Rc<Fact>)| {
            let is_split = result.axis() == Some(0) && result.space == Space::default();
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
