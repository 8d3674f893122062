//! Matrix multiplications over any axes.

use super::Translator;
use super::array::{Array, Layout, layout_of};
use super::emit::text_attr;
use super::instruction::{Instruction, ensure_distinct};
use super::size::Size;
use crate::error::{Result, ensure};
use crate::graph::Attr;
use crate::tensor::DType;

const LABELS: &[u8] = b"abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ";

/// The axes of the two operands that are paired up.
pub type Pairs = [Vec<usize>; 2];

impl Translator<'_> {
    pub fn dot_op(&mut self, it: &Instruction) -> Result<Array> {
        let ([a, b], extras) = it.split_operands()?;
        ensure!(extras.is_empty(), Unimplemented, "dot_general with block scaling or sparsity");
        let pairs = |kind: &str| -> Result<Pairs> {
            Ok([
                it.axes(&format!("lhs_{kind}_dimensions"), a.rank())?,
                it.axes(&format!("rhs_{kind}_dimensions"), b.rank())?,
            ])
        };
        let (batch, mut summed) = (pairs("batching")?, pairs("contracting")?);
        if it.name() == "dot" {
            summed = [vec![a.rank().wrapping_sub(1)], vec![0]];
        }
        let dtype = it.result()?.0;
        let working = if dtype == DType::Bool { DType::I32 } else { dtype };
        let [a, b] = [a, b].map(|x| self.convert(x, working));
        let product = self.dot(&a, &b, &batch, &summed)?;
        Ok(self.convert(&product, dtype))
    }

    /// The result has the batch axes, then the other axes of `a`, then those of `b`.
    pub fn dot(&mut self, a: &Array, b: &Array, batch: &Pairs, summed: &Pairs) -> Result<Array> {
        ensure!(
            batch[0].len() == batch[1].len() && summed[0].len() == summed[1].len(),
            "its axes do not pair up"
        );
        let paired = [0, 1].map(|side| [&batch[side][..], &summed[side]].concat());
        ensure_distinct(&paired[0], a.rank()).and(ensure_distinct(&paired[1], b.rank()))?;
        let free = [a.other_axes(&paired[0]), b.other_axes(&paired[1])];
        let dims = [a.sizes_of(&batch[0]), a.sizes_of(&free[0]), b.sizes_of(&free[1])].concat();
        if a.is_empty() || b.is_empty() {
            return Ok(self.zeros(a.dtype, &dims));
        }
        // Both operands become views with the result's axes and then the summed ones.
        let (rank, first_free) = (dims.len(), [batch[0].len(), batch[0].len() + free[0].len()]);
        let all = [dims.clone(), a.sizes_of(&summed[0])].concat();
        ensure!(all.len() < LABELS.len(), Unimplemented, "a dot_general with {} axes", all.len());
        let [a, b] = [(0, a), (1, b)].map(|(side, x)| {
            let among = |axes: &[usize], first: usize, axis| {
                axes.iter().position(|&it| it == axis).map(|at| first + at)
            };
            x.moved(all.clone(), |axis| {
                among(&batch[side], 0, axis)
                    .or(among(&free[side], first_free[side], axis))
                    .or(among(&summed[side], rank, axis))
            })
        });
        let long =
            |axes: std::ops::Range<usize>| Vec::from_iter(axes.filter(|&axis| !all[axis].is(1)));
        let (batch, summed) = (long(0..batch[0].len()), long(rank..all.len()));

        // The kernels pack their right operand, and read the left one along its last axis.
        let suits_left = |x: &Array| {
            (
                !self.state.weights.contains(&x.value),
                x.stored().next_back().is_some_and(|it| it >= rank),
            )
        };
        let (left, right) = if suits_left(&b) > suits_left(&a) { (b, a) } else { (a, b) };
        Ok(match (&batch[..], &summed[..]) {
            (_, []) => self.map("Mul", &[&left, &right]).broadcast(&dims),
            ([], _) => self.dense(&left, &right, summed, dims),
            _ => self.batched(&left, &right, &batch, &summed, dims),
        })
    }

    /// Multiplies in the form of a dense layer, whose weights are packed once if they are constant.
    fn dense(
        &mut self,
        x: &Array,
        weights: &Array,
        mut summed: Vec<usize>,
        dims: Vec<Size>,
    ) -> Array {
        let rank = dims.len();
        summed.sort_by_key(|&axis| x.position(axis));
        let mut rows =
            Layout::from_iter(x.layout.iter().copied().filter(|it| it.is_none_or(|it| it < rank)));
        let mut columns = Layout::from_iter(weights.stored().filter(|&it| it < rank).map(Some));
        if rows.len() + summed.len() + columns.len() >= LABELS.len() {
            rows.retain(Option::is_some);
        }
        for axes in [&mut rows, &mut columns].into_iter().filter(|axes| axes.is_empty()) {
            axes.push(None);
        }
        let (depth, layout) = (layout_of(&summed), [&rows[..], &columns].concat());
        let inputs = [
            self.arrange(x, &[&rows[..], &depth].concat()),
            self.arrange(weights, &[&depth[..], &columns].concat()),
        ];
        let value = if (rows.len(), depth.len(), columns.len()) == (1, 1, 1) {
            self.emit("MatMul", x.dtype, &inputs, &[])
        } else {
            let (own, shared) = (rows.len(), rows.len() + depth.len());
            let columns = Vec::from_iter(shared..shared + columns.len());
            let labels = [
                (0..shared).collect(),
                (own..shared).chain(columns.clone()).collect(),
                (0..own).chain(columns).collect(),
            ];
            self.einsum(x.dtype, inputs, labels)
        };
        Array::new(value, x.dtype, dims, layout)
    }

    fn batched(
        &mut self,
        left: &Array,
        right: &Array,
        batch: &[usize],
        summed: &[usize],
        dims: Vec<Size>,
    ) -> Array {
        let paired = [batch, summed].concat();
        let [left_axes, right_axes] = [left, right].map(|x| {
            let repeated = paired.iter().copied().filter(|&axis| x.position(axis).is_none());
            Vec::from_iter(repeated.chain(x.stored()))
        });
        let free =
            left_axes.iter().chain(&right_axes).copied().filter(|axis| !paired.contains(axis));
        let outer = left_axes.iter().copied().filter(|axis| batch.contains(axis));
        let result = Vec::from_iter(outer.chain(free));
        let inputs = [
            self.arrange(left, &layout_of(&left_axes)),
            self.arrange(right, &layout_of(&right_axes)),
        ];
        let layout = layout_of(&result);
        Array::new(
            self.einsum(left.dtype, inputs, [left_axes, right_axes, result]),
            left.dtype,
            dims,
            layout,
        )
    }

    fn einsum(
        &mut self,
        dtype: DType,
        inputs: [super::Value; 2],
        labels: [Vec<usize>; 3],
    ) -> super::Value {
        let [left, right, result] = labels.map(|labels| {
            String::from_iter(labels.iter().map(|&it| char::from(LABELS[it % LABELS.len()])))
        });
        let attrs =
            [("equation", text_attr(&format!("{left},{right}->{result}"))), ("N", Attr::Int(2))];
        self.emit("Einsum", dtype, &inputs, &attrs)
    }
}
