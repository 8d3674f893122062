//! Ordinary ops on the positions that ragged and sparse tensors hold: indices, row splits and bounds.
//!
//! A position counts the entries of all the earlier rows, so it is no plain data. It may be moved,
//! compared within its row, or used to gather from its own row.

use std::rc::Rc;

use super::fact::{Bounds, Edge, Fact, Form, RowPartition, Space};
use super::idioms::slice_masks;
use super::sizes::{is_index_cast, moves_elements};
use super::walk::Walker;
use crate::graph::{Node, RowRule};
use crate::tensor::Tensor;

/// The result of a node with one output, or `None` if this module has nothing to say of it.
pub fn follow(walker: &Walker, node: &Node, inputs: &[Rc<Fact>]) -> Option<Rc<Fact>> {
    let (first, rest) = inputs.split_first().filter(|_| node.outputs == 1)?;
    match (node.traits.rows?, &first.form, rest) {
        // Merging two ragged axes reads the inner row splits at the outer ones.
        (RowRule::Gather, &Form::Splits(inner), [outer, axis @ ..]) => {
            let Form::Splits(RowPartition { target, .. }) = outer.form else { return None };
            (target == first.space && is_along_first(node, axis)).then_some(())?;
            Fact::splits(first.dtype, walker.new_partition(inner.target), outer.space)
        }
        (RowRule::Gather | RowRule::GatherNd, _, [indices, ..]) if !indices.is_data() => {
            gather(node, first, indices, &rest[1..])
        }
        (RowRule::Concat { is_axis_first: false }, Form::Shared, [limits, axis]) => {
            let Form::Bounds(Bounds { edge: Some((Edge::Limits, partition)), .. }) = limits.form
            else {
                return None;
            };
            (first.shape == [1] && first.integer()? == 0 && axis.is_shared()).then_some(())?;
            Fact::splits(limits.dtype, partition, limits.space)
        }
        (RowRule::AlongAxes { .. }, _, [axis]) if node.op == "Cumsum" && axis.is_shared() => {
            let is_set = |name| node.attrs.get(name).unwrap_or(false);
            let target = first.counts.filter(|_| !is_set("exclusive") && !is_set("reverse"))?;
            edge(first, Edge::Limits, walker.new_partition(target))
        }
        (RowRule::StridedSlice, &Form::Splits(partition), _) => {
            slice_splits(node, first, partition, rest)
        }
        (RowRule::StridedSlice, &Form::FinerSplits(partition, parts), [_, _, step]) => {
            let is_whole = slice_masks(node) == [1, 1, 0, 0, 0];
            (is_whole && step.integer()? == parts as i64).then_some(())?;
            Fact::splits(first.dtype, partition, first.space)
        }
        (_, Form::Splits(_), _) if is_index_cast(node) => evaluated(walker, node, inputs, first),
        (_, Form::CountPlusOne, _) if moves_elements(node) => {
            evaluated(walker, node, inputs, first).filter(|result| result.len() == 1)
        }
        (rule, form, _) if moves_elements(node) || rule == RowRule::BroadcastTo => {
            let has_positions = matches!(form, Form::Indices { .. } | Form::Bounds(_));
            (has_positions || first.counts.is_some()).then(|| moved(walker, node, inputs))?
        }
        (RowRule::Elementwise, _, [second]) => arithmetic(&node.op, first, second),
        _ => None,
    }
}

/// `tf.repeat` of `values` along the first axis.
pub fn repeat(walker: &Walker, values: &Fact, counts: &Fact) -> Option<Rc<Fact>> {
    let space = counts.entries().filter(|_| counts.rank() == 1)?;
    picked(values, space, counts.counts.unwrap_or_else(|| walker.new_space()), 1)
}

/// The row splits and the values of ragged tensors whose rows have been interleaved. Each part is
/// row splits and values, and `rows` is the number of rows of all the parts together.
pub fn interleave(walker: &Walker, parts: &[[Rc<Fact>; 2]], rows: &Fact) -> Option<[Rc<Fact>; 2]> {
    let (space, [first_splits, first_values]) = (rows.space, parts.first()?);
    let fits = |[splits, values]: &[Rc<Fact>; 2]| {
        let (partition, per_entry) = match splits.form {
            Form::Splits(partition) => (partition, 1),
            Form::ScaledSplits(partition, factor) => (partition, factor),
            _ => return false,
        };
        (splits.space, values.space, values.axis()) == (space, partition.target, Some(0))
            && values.shape[0] == per_entry
    };
    let is_all =
        rows.scaled_size()? == 0 && rows.value.as_ref()?.integer().ok() == Some(parts.len() as i64);
    (is_all && parts.iter().all(fits)).then_some(())?;
    let (joined, shape) = (walker.new_space(), [&[1], &first_values.shape[1..]].concat());
    let splits = Form::FinerSplits(walker.new_partition(joined), parts.len());
    Some([
        Fact::new(first_splits.dtype, &[parts.len() + 1], splits, space),
        Fact::new(first_values.dtype, &shape, Form::Rows(0), joined),
    ])
}

/// The entries of `from`, which is in the space `source`, as the entries of `space` pick them from
/// their own rows. `axes` is how many axes the picks consume.
fn picked(from: &Fact, source: Space, space: Space, axes: usize) -> Option<Rc<Fact>> {
    (from.growing_axis()? == 0 && from.shape[0] == 1 && from.space == source).then_some(())?;
    let form = match from.form {
        Form::Rows(_) => Form::Rows(0),
        _ if axes > 1 => return None,
        Form::Indices { target, .. } => Form::Indices { target, names_every_entry: false },
        Form::Bounds(bounds) => Form::Bounds(Bounds { edge: None, ..bounds }),
        _ => return None,
    };
    Some(Fact::new(from.dtype, &[&[1], from.shape.get(axes..)?].concat(), form, space))
}

fn gather(node: &Node, params: &Fact, indices: &Fact, axis: &[Rc<Fact>]) -> Option<Rc<Fact>> {
    let Form::Indices { target, .. } = indices.form else { return None };
    let axes = match (node.traits.rows?, &indices.shape[..]) {
        (RowRule::Gather, [_]) => 1,
        (RowRule::GatherNd, &[_, columns]) => columns,
        _ => return None,
    };
    picked(params, target, indices.space, axes).filter(|_| is_along_first(node, axis))
}

fn is_along_first(gather: &Node, axis: &[Rc<Fact>]) -> bool {
    axis.iter().all(|axis| axis.integer() == Some(0))
        && gather.attrs.get("batch_dims").unwrap_or(0i64) == 0
}

/// The node's result for one entry, in the same form as `like`. All other inputs must be known.
fn evaluated(walker: &Walker, node: &Node, inputs: &[Rc<Fact>], like: &Fact) -> Option<Rc<Fact>> {
    inputs[1..].iter().all(|input| input.constant().is_some()).then_some(())?;
    let value = walker.run(node, inputs, true).ok()?.pop()?;
    Some(Fact::with_value(value, like.form.clone(), like.space))
}

/// Follows an op that moves elements, by running it on marks: 1 for a position and 0 for other data.
fn moved(walker: &Walker, node: &Node, inputs: &[Rc<Fact>]) -> Option<Rc<Fact>> {
    let from = &inputs[0];
    let marks = Vec::from_iter((0..from.len()).map(|at| i32::from(at == 0)));
    let marks = Tensor::from_vec(&from.shape, marks).ok()?.cast(from.dtype).ok()?;
    let inputs = [&[Fact::with_value(marks, Form::Rows(0), from.space)], &inputs[1..]].concat();
    inputs[1..].iter().all(|input| input.value.is_some()).then_some(())?;
    let plain = walker.apply_rule(node, &inputs).ok()?.pop()?.ok()?;
    let marks = walker.run(node, &inputs, true).ok()?.pop()?.integers().ok()?;
    if !marks.contains(&1) {
        return Some(plain);
    }
    let most_axes = if matches!(from.form, Form::Indices { .. }) { 2 } else { 1 };
    (plain.entries().is_some() && plain.rank() <= most_axes && !marks[1..].contains(&1)).then(
        || {
            let (dtype, shape) = (plain.dtype, plain.shape.clone());
            Rc::new(Fact { dtype, shape, value: None, ..Fact::clone(from) })
        },
    )
}

fn edge(like: &Fact, edge: Edge, partition: RowPartition) -> Option<Rc<Fact>> {
    let (target, edge) = (partition.target, Some((edge, partition)));
    let bounds = Bounds { target, is_above_start: true, is_below_limit: true, edge };
    Some(Fact::new(like.dtype, &[1], Form::Bounds(bounds), like.space))
}

/// `splits[:-1]`, `splits[1:]`, `splits[0]` and `splits[-1]`.
fn slice_splits(
    node: &Node,
    splits: &Fact,
    partition: RowPartition,
    bounds: &[Rc<Fact>],
) -> Option<Rc<Fact>> {
    let [begin, end, step] = bounds else { return None };
    let is_set = |mask| node.attrs.get(mask).unwrap_or(0i64) & 1 == 1;
    (step.integer()? == 1 && !is_set("ellipsis_mask") && !is_set("new_axis_mask")).then_some(())?;
    let begin = if is_set("begin_mask") { 0 } else { begin.integer()? };
    let end = if is_set("end_mask") { None } else { Some(end.integer()?) };
    match (begin, end, is_set("shrink_axis_mask")) {
        (0, _, true) => Tensor::zeros(splits.dtype, []).ok().map(Fact::known),
        (-1, _, true) => Fact::count(splits.dtype, &[], partition.target),
        (0, Some(-1), false) => edge(splits, Edge::Starts, partition),
        (1, None, false) => edge(splits, Edge::Limits, partition),
        _ => None,
    }
}

fn arithmetic(op: &str, a: &Rc<Fact>, b: &Rc<Fact>) -> Option<Rc<Fact>> {
    let scalar = |fact: &Fact| fact.integer().filter(|_| fact.rank() == 0);
    let bounds = |bounds| Some(Fact::new(a.dtype, &[1], Form::Bounds(bounds), a.space));
    match (op, &a.form, &b.form) {
        ("Add" | "AddV2" | "Mul", Form::Shared, other) if !matches!(other, Form::Shared) => {
            arithmetic(op, b, a)
        }
        ("Mul", Form::Splits(_), _) if scalar(b)? == 1 => Some(a.clone()),
        ("Mul", &Form::Splits(partition), _) => {
            let factor = usize::try_from(scalar(b)?).ok()?;
            Some(Fact::new(a.dtype, &a.shape, Form::ScaledSplits(partition, factor), a.space))
        }
        ("Add" | "AddV2", Form::Sizes(_), _) if scalar(b)? == 1 => {
            let two = Tensor::scalar(2).cast(a.dtype).ok()?.reshape(&a.shape).ok()?;
            Some(Fact::with_value(two, Form::CountPlusOne, a.as_count()?))
        }
        ("Sub", Form::CountPlusOne, _) if scalar(b)? == 1 => {
            Fact::count(a.dtype, &a.shape, a.space)
        }
        ("Add" | "AddV2", &Form::Bounds(from), Form::Shared) => bounds(Bounds {
            is_above_start: from.is_above_start && scalar(b)? >= 0,
            is_below_limit: from.is_below_limit && scalar(b)? <= 0,
            edge: None,
            target: scalar(b).map(|_| from.target)?,
        }),
        (_, &Form::Bounds(x), &Form::Bounds(y)) if (a.space, x.target) == (b.space, y.target) => {
            let above = [x.is_above_start, y.is_above_start];
            let below = [x.is_below_limit, y.is_below_limit];
            let (is_above_start, is_below_limit) = match op {
                "Minimum" => (above == [true; 2], below.contains(&true)),
                "Maximum" => (above.contains(&true), below == [true; 2]),
                "Sub" => return Some(difference(a, x, y)),
                _ => return None,
            };
            bounds(Bounds { is_above_start, is_below_limit, edge: None, ..x })
        }
        _ => None,
    }
}

/// The earlier rows cancel out of the distance between two positions.
fn difference(like: &Fact, limits: Bounds, starts: Bounds) -> Rc<Fact> {
    let counts = match (limits.edge, starts.edge) {
        (Some((Edge::Limits, a)), Some((Edge::Starts, b))) if a == b => Some(a.target),
        _ => None,
    };
    Rc::new(Fact { form: Form::Rows(0), counts, ..like.clone() })
}
