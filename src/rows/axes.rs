//! Where each rule puts the rows of its result.
//!
//! A rule answers only if the op commutes with joining: for any number of rows, its result must be
//! the rows' own results joined along that axis. It goes by attributes and by where the inputs have
//! their rows. A size of 1 is never evidence, since with one row it may be the rows'.

use std::rc::Rc;

use super::fact::{Fact, Form};
use super::{conditions, labels};
use crate::graph::{FromAttr, Node, RowRule};
use crate::kernels::resolve_axis;
use crate::tensor::PartialShape;

/// A node whose inputs its rule allows, and its kernel accepts for one row.
pub struct Application<'a> {
    pub rule: RowRule,
    pub node: &'a Node,
    pub inputs: &'a [Rc<Fact>],
}

impl<'a> Application<'a> {
    /// The form of an output that has this shape for one row, or `None` if it mixes the rows.
    pub fn form(&self, output: usize, shape: &[usize]) -> Option<Form> {
        let blocks = || match self.attr::<usize>("block_size") {
            Some(side) => side.checked_mul(side),
            None => Some(self.integers(1)?.iter().product::<i64>() as usize),
        };
        match (self.rule, &self.inputs[0].form) {
            _ if self.inputs.iter().all(|input| input.is_shared()) => Some(Form::Shared),
            (RowRule::SpaceToBatch, Form::Rows(0)) => blocks().map(Form::Blocks),
            (RowRule::Convolution, blocks @ Form::Blocks(_)) => Some(blocks.clone()),
            (RowRule::BatchToSpace, &Form::Blocks(count)) => {
                (blocks()? == count).then_some(Form::Rows(0))
            }
            (RowRule::BatchNorm, _) if output > 0 => None,
            // The adjusted ranges follow from the given ones alone.
            (RowRule::Ranges { .. }, _) if output > 0 => Some(Form::Shared),
            (RowRule::MaxPoolWithArgmax, _)
                if output > 0 && self.attr("include_batch_in_index") == Some(true) =>
            {
                None
            }
            (RowRule::Reduce, Form::Rows(_)) if shape.is_empty() => {
                conditions::reduced(self.node, &self.inputs[0])
            }
            _ => self.axis(shape).filter(|&axis| axis < shape.len()).map(Form::Rows),
        }
    }

    fn axis(&self, shape: &[usize]) -> Option<usize> {
        let (inputs, first, rank) = (self.inputs, &*self.inputs[0], shape.len());
        match self.rule {
            RowRule::Elementwise => labels::elementwise(inputs, rank),
            RowRule::MatMul => labels::matrix_product(self.node, inputs, rank),
            RowRule::Einsum => labels::einsum(self.attr("equation")?, inputs, rank),
            RowRule::SameShape => {
                let tensors = || inputs.iter().filter(|input| input.rank() > 0);
                common_axis(tensors()).filter(|_| tensors().all(|input| input.shape == shape))
            }
            RowRule::EachElement => {
                first.axis().filter(|_| inputs[1..].iter().all(|it| it.len() <= 1))
            }
            RowRule::InnerAxes { inputs: count, axes } => {
                let (axis, inputs) = self.batch_axis(count, shape)?;
                let is_outer = axis + usize::from(axes) < first.rank();
                (is_outer && inputs.iter().all(|input| input.rank() == first.rank()))
                    .then_some(axis)
            }
            RowRule::FirstAxis { inputs: count, min_rank } => {
                let (axis, _) = self.batch_axis(count, shape)?;
                (axis == 0 && first.rank() >= min_rank.into()).then_some(axis)
            }
            RowRule::BlockLstm => {
                (inputs[1].axis()? == 1 && common_axis(&inputs[2..4])? == 0).then_some(1)
            }
            RowRule::MatrixDiag => first.axis().filter(|axis| axis + 2 < rank),
            RowRule::ReverseSequence => {
                let axis =
                    first.axis().filter(|&axis| axis == self.attr("batch_dim").unwrap_or(0))?;
                (inputs[1].axis()? == 0).then_some(axis)
            }
            RowRule::GatherNd => {
                inputs[1].axis().filter(|axis| first.is_shared() && axis + 1 < inputs[1].rank())
            }
            RowRule::Select => {
                let axis = common_axis(&inputs[1..])?;
                // The condition's axes are the first of the others'.
                (first.axis() == (axis < first.rank()).then_some(axis)).then_some(axis)
            }
            RowRule::Pack => {
                let new = resolve_axis(self.attr("axis").unwrap_or(0), rank).ok()?;
                common_axis(inputs).map(|axis| axis + usize::from(new <= axis))
            }
            RowRule::Concat { is_axis_first: true } => {
                self.apart_from(common_axis(&inputs[1..])?, 0, rank)
            }
            RowRule::Concat { is_axis_first: false } => {
                let last = inputs.len() - 1;
                self.apart_from(common_axis(&inputs[..last])?, last, rank)
            }
            // A box with all the rows is moved to the first of them, wherever it was to start.
            RowRule::UpdateSlice => self.batch_axis(2, shape).map(|(axis, _)| axis),
            RowRule::Split => self.apart_from(inputs[1].axis()?, 0, rank),
            RowRule::Gather => self.gather(),
            // A default for each key would have to grow with the rows.
            RowRule::Lookup => {
                inputs[1].axis().filter(|_| inputs[2].rank() + inputs[1].rank() <= rank)
            }
            RowRule::Fill => first.scaled_size(),
            RowRule::BroadcastTo => {
                let axis = inputs[1].scaled_size()?;
                let own = (axis + first.rank()).checked_sub(rank);
                let fits = match first.axis() {
                    Some(from) => own == Some(from) && first.shape[from] == shape[axis],
                    None => own.is_none_or(|own| first.shape[own] == 1),
                };
                fits.then_some(axis)
            }
            RowRule::Tile if first.is_shared() => {
                inputs[1].scaled_size().filter(|&axis| first.shape[axis] == 1)
            }
            RowRule::TransposedConvolution => {
                let has_batch = first.shape != [2];
                inputs[2]
                    .axis()
                    .filter(|&it| it == 0 && first.scaled_size() == has_batch.then_some(0))
            }
            _ => self.moved(first.axis()?, shape),
        }
    }

    /// The axis on which the first `count` inputs and the result all have as many rows, and those
    /// inputs.
    fn batch_axis(&self, count: u8, shape: &[usize]) -> Option<(usize, &[Rc<Fact>])> {
        let all = self.inputs.len();
        let inputs = &self.inputs[..if count == u8::MAX { all } else { all.min(count.into()) }];
        let axis = common_axis(inputs)?;
        let rows = *shape.get(axis)?;
        inputs.iter().all(|input| input.shape[axis] == rows).then_some((axis, inputs))
    }

    /// For the ops whose first input alone has the rows, on `axis`.
    fn moved(&self, axis: usize, shape: &[usize]) -> Option<usize> {
        let (from, rank) = (&self.inputs[0].shape, self.inputs[0].rank());
        let without = |gone: Vec<usize>| {
            let before = (0..axis).filter(|earlier| gone.contains(earlier)).count();
            (!gone.contains(&axis)).then_some(axis - before)
        };
        let beside =
            |new: i64| resolve_axis(new, rank + 1).ok().map(|new| axis + usize::from(new <= axis));
        let stays = match self.rule {
            RowRule::Convolution | RowRule::MaxPoolWithArgmax => axis == 0,
            RowRule::BatchNorm => axis == 0 && self.attr("is_training") == Some(false),
            RowRule::Ranges { are_given } => {
                self.attr("range_given").unwrap_or(are_given) && self.attr("axis") != Some(axis)
            }
            RowRule::ApproxTopK => {
                resolve_axis(self.attr("reduction_dimension").unwrap_or(-1), rank).ok()? != axis
            }
            RowRule::BiasAdd => {
                let is_first =
                    self.attr("data_format").is_some_and(|it: &str| it.starts_with("NC"));
                axis != if is_first { 1 } else { rank - 1 }
            }
            RowRule::EnsureShape => {
                self.attr::<&PartialShape>("shape")?.dims().is_none_or(|dims| dims[axis].is_none())
            }
            RowRule::Pad => self.integers(1)?[2 * axis..][..2] == [0, 0],
            RowRule::Tile => self.integers(1)?[axis] == 1,
            RowRule::Slice => {
                let is_whole = match self.inputs[2].scaled_size() {
                    Some(scaled) => scaled == axis,
                    None => self.integers(2)?[axis] == -1,
                };
                is_whole && shape[axis] == from[axis]
            }
            RowRule::AlongAxes { input } => return self.apart_from(axis, input.into(), rank),
            RowRule::Reduce if shape.len() == rank => return self.apart_from(axis, 1, rank),
            RowRule::Reduce => return without(resolve(&self.integers(1)?, rank)?),
            RowRule::Unpack => return without(resolve(&[self.attr("axis").unwrap_or(0)], rank)?),
            RowRule::Squeeze => {
                return without(
                    match self.attr::<Vec<i64>>("squeeze_dims").unwrap_or_default()[..] {
                        [] => (0..rank).filter(|&it| from[it] == 1).collect(),
                        ref named => resolve(named, rank)?,
                    },
                );
            }
            RowRule::ExpandDims => return beside(*self.integers(1)?.first()?),
            RowRule::OneHot => return beside(self.attr("axis").unwrap_or(-1)),
            RowRule::Transpose => {
                return resolve(&self.integers(1)?, rank)?.iter().position(|&it| it == axis);
            }
            RowRule::Reshape => {
                let open = || self.integers(1)?.iter().position(|&size| size == -1);
                let to = self.inputs[1].scaled_size().or_else(open)?;
                let outer = |shape: &[usize]| shape.iter().product::<usize>();
                return (outer(from) > 0 && outer(&from[..axis]) == outer(&shape[..to]))
                    .then_some(to);
            }
            RowRule::StridedSlice => return self.strided_slice(axis),
            _ => false,
        };
        stays.then_some(axis)
    }

    fn gather(&self) -> Option<usize> {
        let (params, indices) = (&self.inputs[0], &self.inputs[1]);
        let along = match self.inputs.len() {
            2 => 0,
            _ => *resolve(&self.integers(2)?, params.rank())?.first()?,
        };
        let paired = match self.attr("batch_dims").unwrap_or(0i64) {
            count @ 0.. => count as usize,
            count => resolve_axis(count, indices.rank()).ok()?,
        };
        match (params.axis(), indices.axis()) {
            (Some(axis), Some(same)) if axis == same && axis < paired => Some(axis),
            (Some(axis), None) if (paired..along).contains(&axis) => Some(axis),
            (Some(axis), None) if axis > along => Some(axis - 1 + indices.rank() - paired),
            (None, Some(axis)) if axis >= paired => Some(along + axis - paired),
            _ => None,
        }
    }

    /// Where an axis ends up, if the slice takes the whole of it in order.
    fn strided_slice(&self, axis: usize) -> Option<usize> {
        let (begin, steps, rank) = (self.integers(1)?, self.integers(3)?, self.inputs[0].rank());
        let has = |mask: &str, entry: usize| {
            entry < 64 && self.attr(mask).unwrap_or(0i64) >> entry & 1 == 1
        };
        let takes_axis =
            |entry: &usize| !has("new_axis_mask", *entry) && !has("ellipsis_mask", *entry);
        // The next axis of the input, and of the result.
        let (mut from, mut to) = (0, 0);
        for entry in 0..begin.len() {
            if has("ellipsis_mask", entry) {
                let end = rank.checked_sub((entry + 1..begin.len()).filter(takes_axis).count())?;
                if axis < end {
                    break;
                }
                (from, to) = (end, to + end.checked_sub(from)?);
            } else if !takes_axis(&entry) {
                to += 1;
            } else if from < axis {
                (from, to) = (from + 1, to + usize::from(!has("shrink_axis_mask", entry)));
            } else {
                let is_whole = (has("begin_mask", entry) || begin[entry] == 0)
                    && has("end_mask", entry)
                    && !has("shrink_axis_mask", entry)
                    && steps[entry] == 1;
                return is_whole.then_some(to);
            }
        }
        Some(to + axis - from)
    }

    /// `axis`, unless it is among those that an input names.
    fn apart_from(&self, axis: usize, input: usize, rank: usize) -> Option<usize> {
        (!resolve(&self.integers(input)?, rank)?.contains(&axis)).then_some(axis)
    }

    fn integers(&self, input: usize) -> Option<Vec<i64>> {
        Some(self.inputs[input].constant()?.integers().ok()?.to_vec())
    }

    fn attr<T: FromAttr<'a>>(&self, name: &str) -> Option<T> {
        self.node.attrs.get(name).ok()
    }
}

fn resolve(axes: &[i64], rank: usize) -> Option<Vec<usize>> {
    axes.iter().map(|&axis| resolve_axis(axis, rank).ok()).collect()
}

/// The axis on which all of them have the rows.
fn common_axis<'f>(inputs: impl IntoIterator<Item = &'f Rc<Fact>>) -> Option<usize> {
    let mut axes = inputs.into_iter().map(|input| input.axis());
    axes.next()?.filter(|&first| axes.all(|axis| axis == Some(first)))
}
