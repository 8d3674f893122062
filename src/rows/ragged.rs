//! The ops that give or take any number of entries for each row, as ragged and sparse tensors have.
//!
//! An op that makes entries starts a new [`Space`], with positions that lead back to its input's. An op
//! that is given those positions brings the entries back to their own rows.

use std::rc::Rc;

use super::fact::{Fact, Form, MIXED_POWER, Space};
use super::walk::Walker;
use crate::error::Result;
use crate::graph::{Attr, Node, RaggedRule, TextRule};
use crate::tensor::{PartialShape, Tensor};

/// `None` stands for an output that mixes the rows.
type RaggedOutputs = Vec<Option<Rc<Fact>>>;

/// What each output is, apart from its dtype and shape, which the kernel gives.
#[derive(Clone, Copy)]
pub(super) enum Output {
    /// Plain data with an element for each entry of this space.
    Values(Space),
    /// For each entry of `parents`, how many entries of `space` it has.
    Lengths {
        parents: Space,
        space: Space,
    },
    Indices {
        space: Space,
        target: Space,
        names_every_entry: bool,
    },
    Splits {
        parents: Space,
        space: Space,
    },
    /// The dense shape of a sparse tensor with this space along its first axis.
    DenseShape(Space),
    /// The input at this position.
    Input(usize),
    /// The same whatever the rows.
    Shared,
    Mixed,
}

use Output::*;

/// The outputs of a node, or `None` if its inputs are not what its rule needs.
pub fn follow(
    walker: &Walker,
    rule: RaggedRule,
    node: &Node,
    inputs: &[Rc<Fact>],
) -> Result<Option<RaggedOutputs>> {
    let Some(outputs) = (RaggedNode { walker, node, inputs }).outputs(rule) else {
        return Ok(None);
    };
    let results = match rule {
        // No stand-in has the features that an example must have.
        RaggedRule::ParseExample => walker.run_without_rows(node, inputs)?,
        // An offset map has no stand-in.
        RaggedRule::Text(TextRule::SourceOffsets) => vec![inputs[1].stand_in()?],
        _ => walker.run(node, inputs, true)?,
    };
    let fact = |(output, result): (Output, Tensor)| {
        let (dtype, shape) = (result.dtype(), [&[1], result.shape().get(1..)?].concat());
        match output {
            Values(space) => Some(Fact::new(dtype, &shape, Form::Rows(0), space)),
            Lengths { parents, space } => {
                let lengths = Fact::new(dtype, &shape, Form::Rows(0), parents);
                Some(Rc::new(Fact { counts: Some(space), ..Rc::unwrap_or_clone(lengths) }))
            }
            Indices { space, target, names_every_entry } => {
                Some(Fact::new(dtype, &shape, Form::Indices { target, names_every_entry }, space))
            }
            Splits { parents, space } => Fact::splits(dtype, walker.new_partition(space), parents),
            DenseShape(space) => {
                let power = |axis| if axis == 0 { 1 } else { MIXED_POWER };
                let powers = Vec::from_iter((0..result.len()).map(power));
                Fact::sizes(vec![1i64; result.len()].into(), powers.into(), space)
            }
            Input(index) => Some(inputs[index].clone()),
            Shared => Some(Fact::shared(dtype, result.shape())),
            Mixed => None,
        }
    };
    Ok(Some(outputs.into_iter().zip(results).map(fact).collect()))
}

fn sparse_tensor(parents: Space, space: Space) -> Vec<Output> {
    vec![indices(space, parents), Values(space), DenseShape(parents)]
}

fn indices(space: Space, target: Space) -> Output {
    Indices { space, target, names_every_entry: false }
}

pub(super) fn require(holds: bool) -> Option<()> {
    holds.then_some(())
}

pub(super) struct RaggedNode<'a> {
    pub walker: &'a Walker<'a>,
    pub node: &'a Node,
    pub inputs: &'a [Rc<Fact>],
}

impl RaggedNode<'_> {
    fn outputs(&self, rule: RaggedRule) -> Option<Vec<Output>> {
        let (inputs, new) = (self.inputs, self.walker.new_space());
        Some(match rule {
            RaggedRule::SplitToSparse => {
                self.shared_from(1)?;
                sparse_tensor(self.vector(0)?, new)
            }
            RaggedRule::SplitToRagged => {
                let mut outputs = vec![Values(new); self.node.outputs];
                outputs[0] = Splits { parents: self.vector(0)?, space: new };
                outputs
            }
            RaggedRule::MapRows => {
                vec![Values(new), Splits { parents: self.ragged(1, 0)?, space: new }]
            }
            RaggedRule::JoinRows => {
                self.shared_from(2)?;
                vec![Values(self.ragged(1, 0)?)]
            }
            RaggedRule::Text(rule) => self.text(rule, new)?,
            RaggedRule::ParseExample => self.parse_example()?,
            RaggedRule::Where => vec![indices(new, inputs[0].entries()?)],
            RaggedRule::Unique => {
                // Of two floats that compare equal, either might stand for both.
                require(!inputs[0].dtype.real().is_float())?;
                require(inputs[1..].iter().all(|axis| axis.integer() == Some(0)))?;
                let distinct = Space { is_deduplicated: true, ..new };
                vec![Values(distinct), indices(self.vector(0)?, distinct)]
            }
            RaggedRule::Range => vec![self.range()?],
            RaggedRule::RaggedRange => self.ragged_range(new)?,
            RaggedRule::RaggedToDense => vec![Values(self.ragged_to_dense()?)],
            RaggedRule::RaggedToSparse => {
                require(inputs.len() == 2)?;
                sparse_tensor(self.ragged(0, 1)?, self.vector(1)?)
            }
            RaggedRule::SparseToDense => {
                let (space, parents) = self.positions(0)?;
                require(self.fixed_shape(1)? == parents && inputs[3].is_shared())?;
                let is_one_value = inputs[2].is_shared() && inputs[2].rank() == 0;
                require(is_one_value || self.vector(2)? == space)?;
                vec![Values(parents)]
            }
            // The number of elements stays, so with the same number of rows nothing changes.
            RaggedRule::SparseReshape => {
                let (_, parents) = self.positions(0)?;
                require(self.open_matrix(1)? == parents && self.open_matrix(2)? == parents)?;
                vec![Input(0), Input(2)]
            }
            RaggedRule::SparseReorder => vec![indices(new, self.sparse()?), Values(new)],
            RaggedRule::SparseSlice => {
                let (parents, start) = (self.sparse()?, inputs[3].constant()?.integers().ok()?);
                require(start.first() == Some(&0) && self.fixed_shape(4)? == parents)?;
                sparse_tensor(parents, new)
            }
            RaggedRule::SparseFillEmptyRows => {
                let target = self.sparse().filter(|_| inputs[3].is_shared())?;
                let filled = Indices { space: new, target, names_every_entry: true };
                vec![filled, Values(new), Values(target), Mixed]
            }
            RaggedRule::RaggedFillEmptyRows => {
                let (space, target) = self.positions(0)?;
                require(self.vector(1)? == space && inputs[2].as_count()? == target)?;
                self.shared_from(3)?;
                let filled = Indices { space: new, target, names_every_entry: true };
                vec![filled, Values(new), Values(target), Mixed]
            }
            RaggedRule::SparseMatMul => {
                require(!self.is_set("adjoint_a") && self.fixed_shape(2).is_some())?;
                self.shared_from(3)?;
                vec![Values(self.sparse()?)]
            }
            // With any further axis left over, the result would be as wide as the longest row.
            RaggedRule::SparseReduce => {
                require(inputs[2].len() == 2 && matches!(inputs[3].integer()?, 1 | -1))?;
                vec![Values(self.sparse()?)]
            }
            RaggedRule::Segments => vec![Values(self.segments(inputs[0].entries()?, 1)?)],
            RaggedRule::SparseSegments => {
                let space = match inputs[0].is_shared() {
                    true => self.vector(1)?,
                    false => self.positions(1).filter(|it| Some(it.1) == inputs[0].entries())?.0,
                };
                vec![Values(self.segments(space, 2)?)]
            }
            RaggedRule::DenseBincount => vec![self.dense_bincount()?],
            RaggedRule::RaggedBincount => {
                self.counts_into_bins(1, 2)?;
                vec![Values(self.ragged(0, 1)?)]
            }
            RaggedRule::SparseBincount => {
                self.counts_into_bins(1, 3)?;
                vec![Values(self.sparse().filter(|_| inputs[2].len() == 2)?)]
            }
            RaggedRule::Forest => vec![Values(self.forest()?), Shared],
        })
    }

    fn is_set(&self, attr: &str) -> bool {
        self.node.attrs.get(attr).unwrap_or(false)
    }

    pub fn shared_from(&self, first: usize) -> Option<()> {
        require(self.inputs[first..].iter().all(|input| input.is_shared()))
    }

    /// The space of an input that has one element for each entry.
    pub fn vector(&self, index: usize) -> Option<Space> {
        self.inputs[index].entries().filter(|_| self.inputs[index].rank() == 1)
    }

    /// The space of an input that holds indices, and the space that they lead into.
    fn positions(&self, index: usize) -> Option<(Space, Space)> {
        let Form::Indices { target, .. } = self.inputs[index].form else { return None };
        Some((self.inputs[index].space, target))
    }

    /// The space of the rows of a ragged tensor, given the positions of its two inputs.
    pub fn ragged(&self, splits: usize, values: usize) -> Option<Space> {
        let Form::Splits(partition) = self.inputs[splits].form else { return None };
        (self.inputs[values].entries()? == partition.target).then_some(self.inputs[splits].space)
    }

    /// The space of the rows of the sparse tensor that the first three inputs make up.
    fn sparse(&self) -> Option<Space> {
        let (space, parents) = self.positions(0)?;
        (self.vector(1)? == space && self.inputs[2].leading_count()? == parents).then_some(parents)
    }

    /// The space along the first axis of a shape whose other sizes are constants.
    fn fixed_shape(&self, index: usize) -> Option<Space> {
        self.inputs[index].leading_count().filter(|_| self.inputs[index].scaled_size() == Some(0))
    }

    /// The space along the first axis of a shape whose second size is the longest row's.
    fn open_matrix(&self, index: usize) -> Option<Space> {
        let Form::Sizes(powers) = &self.inputs[index].form else { return None };
        self.inputs[index].leading_count().filter(|_| *powers == vec![1, MIXED_POWER].into())
    }

    /// The space of the segments, given that of the data and the position of the segment ids.
    fn segments(&self, data: Space, ids: usize) -> Option<Space> {
        let Form::Indices { target, names_every_entry } = self.inputs[ids].form else {
            return None;
        };
        require(self.inputs[ids].space == data && self.inputs[ids].rank() == 1)?;
        // Without their number, segments at the end that have no entry would be left out.
        let is_sized = match self.inputs.get(ids + 1) {
            Some(count) => count.as_count()? == target,
            None => names_every_entry,
        };
        is_sized.then_some(target)
    }

    /// Checks that the number of bins is known, and that any weights go with the values.
    fn counts_into_bins(&self, values: usize, bins: usize) -> Option<()> {
        self.inputs[bins].integer()?;
        self.has_weights(values, bins + 1).map(drop)
    }

    fn has_weights(&self, values: usize, weights: usize) -> Option<bool> {
        let (values, weights) = (&self.inputs[values], &self.inputs[weights]);
        if weights.is_shared() {
            return (weights.len() == 0).then_some(false);
        }
        (weights.entries()? == values.space && weights.shape == values.shape).then_some(true)
    }

    fn dense_bincount(&self) -> Option<Output> {
        if self.inputs[0].rank() == 2 {
            self.counts_into_bins(0, 1)?;
            return self.inputs[0].entries().map(Values);
        }
        let (space, parents) = self.positions(0)?;
        require(self.inputs[1].as_count()? == parents)?;
        let are_lengths = !self.has_weights(0, 2)? && !self.is_set("binary_output");
        Some(if are_lengths { Lengths { parents, space } } else { Values(parents) })
    }

    /// The space of the rows, which all the features that a forest takes must have. The forest must
    /// take no sets.
    fn forest(&self) -> Option<Space> {
        self.shared_from(3).filter(|()| self.inputs[5].len() == 1)?;
        let is_unused = |fact: &Fact| fact.is_shared() && fact.shape.get(1) == Some(&0);
        let mut used = self.inputs[..3].iter().filter(|features| !is_unused(features));
        let first = used.next()?.entries()?;
        used.all(|features| features.entries() == Some(first)).then_some(first)
    }

    fn parse_example(&self) -> Option<Vec<Output>> {
        let (parents, attrs) = (self.vector(0)?, &self.node.attrs);
        self.shared_from(1).filter(|()| self.inputs[1].len() == 0)?;
        let new_spaces = |types| {
            let count = attrs.get(types).map_or(0, <[Attr]>::len);
            Vec::from_iter((0..count).map(|_| self.walker.new_space()))
        };
        let (sparse, ragged) = (new_spaces("sparse_types"), new_spaces("ragged_value_types"));
        let mut outputs = Vec::new();
        for part in 0..3 {
            outputs.extend(sparse.iter().map(|&space| sparse_tensor(parents, space)[part]));
        }
        // A dense feature of any length is padded to the longest.
        let shapes: Vec<&PartialShape> = attrs.get("dense_shapes").unwrap_or_default();
        outputs.extend(shapes.iter().map(|it| it.known().map_or(Mixed, |_| Values(parents))));
        outputs.extend(ragged.iter().map(|&space| Values(space)));
        outputs.extend(ragged.iter().map(|&space| Splits { parents, space }));
        Some(outputs)
    }

    fn range(&self) -> Option<Output> {
        let [start, limit, step] = self.inputs else { return None };
        require((start.integer()?, step.integer()?) == (0, 1))?;
        Some(match limit.form {
            Form::CountPlusOne => Splits { parents: limit.space, space: limit.space },
            _ => Indices { space: limit.as_count()?, target: limit.space, names_every_entry: true },
        })
    }

    fn ragged_range(&self, new: Space) -> Option<Vec<Output>> {
        let [starts, limits, step] = self.inputs else { return None };
        let (step, is_scalar) =
            (step.integer()?, |fact: &Fact| fact.is_shared() && fact.rank() == 0);
        let (parents, values) = match (&starts.form, &limits.form) {
            (Form::Bounds(from), Form::Bounds(to)) => {
                require((starts.space, from.target) == (limits.space, to.target))?;
                require(from.is_above_start && to.is_below_limit && step > 0)?;
                (starts.space, indices(new, from.target))
            }
            _ if is_scalar(starts) => (self.vector(1)?, Values(new)),
            _ => {
                let parents = self.vector(0)?;
                require(is_scalar(limits) || self.vector(1)? == parents)?;
                (parents, Values(new))
            }
        };
        Some(vec![Splits { parents, space: new }, values])
    }

    /// The space along the result's first axis.
    fn ragged_to_dense(&self) -> Option<Space> {
        let [shape, values, default, partitions @ ..] = self.inputs else { return None };
        let kinds: Vec<&str> = self.node.attrs.get("row_partition_types").ok()?;
        let outermost = partitions.first()?.space;
        let (mut space, mut levels) = (outermost, 0);
        for (kind, partition) in kinds.into_iter().zip(partitions) {
            space = match (kind, &partition.form) {
                ("FIRST_DIM_SIZE", _) if levels == 0 => partition.as_count()?,
                ("ROW_SPLITS", Form::Splits(it)) if partition.space == space => it.target,
                ("VALUE_ROWIDS", Form::Indices { target, .. }) if *target == space => {
                    partition.space
                }
                _ => return None,
            };
            levels += usize::from(kind != "FIRST_DIM_SIZE");
        }
        // A size that is left open would be the longest row's.
        let sizes = shape.value.as_ref()?.integers().ok()?;
        require(sizes.get(1..=levels)?.iter().all(|&size| size >= 0))?;
        require((shape.is_shared() && sizes[0] == -1) || self.fixed_shape(0)? == outermost)?;
        (values.entries()? == space && default.is_shared()).then_some(outermost)
    }
}
