//! Subgraphs that TensorFlow's Python writes, whose result keeps rows apart although their parts do not.

use crate::graph::{Graph, Node, Port};

pub enum Idiom {
    /// The node's result is this value.
    Same(Port),
    /// `tf.repeat` along the first axis, which turns row lengths into row ids.
    Repeat { values: Port, counts: Port },
    /// The first row of each ragged tensor, then the second of each, and so on, which is how
    /// `tf.concat` joins their rows. A part is row splits and values, and `rows` counts all the rows.
    Interleave { parts: Vec<[Port; 2]>, rows: Port },
}

pub fn recognize(graph: &Graph, node: &Node) -> Option<Idiom> {
    let pattern = Matcher(graph);
    match (node.op.as_str(), &node.inputs[..]) {
        ("Minimum", &[limit, size]) => pattern.clamped_to_itself(limit, size),
        ("GatherV2", &[tiled, kept, axis]) if pattern.is(axis, &[0]) => pattern.repeat(tiled, kept),
        ("RaggedGather", &[splits, values, order]) if node.outputs == 2 => {
            pattern.interleave(splits, values, order)
        }
        _ => None,
    }
}

/// The masks of a strided slice: for its begin, its end, an ellipsis, new axes and picked elements.
pub fn slice_masks(node: &Node) -> [i64; 5] {
    ["begin_mask", "end_mask", "ellipsis_mask", "new_axis_mask", "shrink_axis_mask"]
        .map(|name| node.attrs.get(name).unwrap_or(0))
}

struct Matcher<'a>(&'a Graph);

impl Matcher<'_> {
    /// The inputs of the node that gives this value, if the node has that op.
    fn inputs(&self, port: Port, op: &str) -> Option<&[Port]> {
        let node = &self.0.nodes[self.0.source(port).node];
        (node.op == op).then_some(&node.inputs[..])
    }

    fn split<const N: usize>(&self, port: Port, op: &str) -> Option<[Port; N]> {
        self.inputs(port, op)?.try_into().ok()
    }

    fn integers(&self, port: Port) -> Option<Vec<i64>> {
        Some(self.0.constant(self.0.source(port))?.integers().ok()?.to_vec())
    }

    fn is(&self, port: Port, integers: &[i64]) -> bool {
        self.integers(port).is_some_and(|found| found == integers)
    }

    fn is_same(&self, a: Port, b: Port) -> bool {
        self.0.source(a) == self.0.source(b) || self.integers(a).is_some_and(|a| self.is(b, &a))
    }

    /// The vector of which this value is a slice with these masks and bounds, in steps of one.
    fn sliced(&self, slice: Port, masks: [i64; 5], bounds: [i64; 2]) -> Option<Port> {
        let [whole, begin, end, step] = self.split(slice, "StridedSlice")?;
        let fits = slice_masks(&self.0.nodes[self.0.source(slice).node]) == masks
            && self.is(begin, &bounds[..1])
            && self.is(end, &bounds[1..])
            && self.is(step, &[1]);
        fits.then_some(whole)
    }

    /// The inputs of a concatenation along the first axis.
    fn joined(&self, port: Port) -> Option<&[Port]> {
        let (&axis, parts) = self.inputs(port, "ConcatV2")?.split_last()?;
        self.is(axis, &[0]).then_some(parts)
    }

    /// The tensors are put one after the other, and their rows are gathered in transposed order.
    fn interleave(&self, splits: Port, values: Port, order: Port) -> Option<Idiom> {
        let (splits, values) = (self.unshifted(self.joined(splits)?)?, self.joined(values)?);
        let [transposed, to_vector] = self.split(order, "Reshape")?;
        let [matrix, permutation] = self.split(transposed, "Transpose")?;
        let [positions, to_matrix] = self.split(matrix, "Reshape")?;
        let [start, rows, step] = self.split(positions, "Range")?;
        let fits = splits.len() == values.len()
            && self.is(to_vector, &[-1])
            && self.is(permutation, &[1, 0])
            && self.is(to_matrix, &[values.len() as i64, -1])
            && self.is(start, &[0])
            && self.is(step, &[1]);
        let parts = splits.into_iter().zip(values).map(|(splits, &values)| [splits, values]);
        fits.then(|| Idiom::Interleave { parts: parts.collect(), rows })
    }

    /// The row splits `a`, `b`, `c` of the pieces `a`, `b[1:] + a[-1]`, `c[1:] + (a[-1] + b[-1])`.
    fn unshifted(&self, pieces: &[Port]) -> Option<Vec<Port>> {
        let (mut all, mut earlier_shift) = (vec![*pieces.first()?], None);
        for &piece in &pieces[1..] {
            let [limits, shift] = self.split(piece, "AddV2")?;
            let end = match earlier_shift.replace(shift) {
                Some(earlier) => {
                    self.split::<2>(shift, "AddV2").filter(|it| self.is_same(it[0], earlier))?[1]
                }
                None => shift,
            };
            self.is_same(self.sliced(end, [0, 0, 0, 0, 1], [-1, 0])?, *all.last()?).then_some(())?;
            all.push(self.sliced(limits, [0, 1, 0, 0, 0], [1, 0])?);
        }
        Some(all)
    }

    /// `bincount` sizes its result as `min(n, max(n, any(x) * (max(x) + 1)))` when it is given `n`
    /// for both limits.
    fn clamped_to_itself(&self, limit: Port, size: Port) -> Option<Idiom> {
        let [least, needed] = self.split(size, "Maximum")?;
        // These checks show that `needed` is a scalar, and so does not broadcast.
        let [has_any, past_largest] = self.split(needed, "Mul")?;
        let [has_any] = self.split(has_any, "Cast")?;
        let [count, zero] = self.split(has_any, "Greater")?;
        // For a sparse tensor the count is the product of the dense shape, and the largest is at least -1.
        let count = self.split(count, "Cast").map_or(count, |[count]| count);
        self.inputs(count, "Size").or_else(|| self.inputs(count, "Prod"))?;
        let [largest, one] = self.split(past_largest, "AddV2")?;
        let floored = self.split(largest, "Maximum").filter(|&[_, floor]| self.is(floor, &[-1]));
        self.inputs(floored.map_or(largest, |[largest, _]| largest), "Max")?;
        (self.is_same(limit, least) && self.is(zero, &[0]) && self.is(one, &[1]))
            .then_some(Idiom::Same(limit))
    }

    /// Each value is tiled up to the largest count, and a mask picks as many as its own count.
    fn repeat(&self, flat: Port, kept: Port) -> Option<Idiom> {
        let [kept] = self.split(kept, "Squeeze")?;
        let [mask] = self.split(kept, "Where")?;
        let [mask, to_vector] = self.split(mask, "Reshape")?;
        let [positions, column] = self.split(mask, "Less")?;
        let column = self.split(column, "Cast").map_or(column, |[column]| column);
        let [counts, last_axis] = self.split(column, "ExpandDims")?;
        let [start, width, step] = self.split(positions, "Range")?;
        let [zero, largest] = self.split(width, "Maximum")?;
        let [same_counts, first_axis] = self.split(largest, "Max")?;

        let [tiled, merged_shape] = self.split(flat, "Reshape")?;
        let [values, multiples] = self.split(tiled, "Tile")?;
        let [values, new_axis] = self.split(values, "ExpandDims")?;
        let [one, same_width, ones @ ..] = self.inputs(multiples, "Pack")? else { return None };

        let all_are = |ports: &[Port], value| ports.iter().all(|&port| self.is(port, &[value]));
        let fits = all_are(&[start, zero, first_axis], 0)
            && all_are(&[step, new_axis, *one], 1)
            && all_are(ones, 1)
            && all_are(&[to_vector, last_axis], -1)
            && self.is_same(counts, same_counts)
            && self.is_same(width, *same_width)
            && self.merges_first_axes(tiled, merged_shape)?;
        fits.then_some(Idiom::Repeat { values, counts })
    }

    /// Whether the shape is `shape(x)[:0] + [any size] + shape(x)[2:]`.
    fn merges_first_axes(&self, x: Port, shape: Port) -> Option<bool> {
        let [before, merged, after, _] = self.split(shape, "ConcatV2")?;
        let [_] = self.split(merged, "Pack")?;
        let is_slice = |slice: Port, begin_mask, end_mask, bounds: [i64; 2]| {
            let whole = self.sliced(slice, [begin_mask, end_mask, 0, 0, 0], bounds)?;
            Some(self.is_same(self.split::<1>(whole, "Shape")?[0], x))
        };
        Some(is_slice(before, 1, 0, [0, 0])? && is_slice(after, 0, 1, [2, 0])?)
    }
}
