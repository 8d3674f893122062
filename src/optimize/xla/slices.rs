//! The ops that cut a box out of an array, or write over one.

use super::Translator;
use super::array::{Array, known, layout_of, sizes};
use super::emit::type_attr;
use super::instruction::{Instruction, ensure_rank, positive};
use super::size::Size;
use crate::error::{Result, ensure, error};
use crate::graph::Attr;
use crate::tensor::DType;

/// A loop may read only a few items of a longer array, so listing them all could cost more.
const MAX_LISTED: i64 = 1 << 12;

impl Translator<'_> {
    pub fn slice_op(&mut self, it: &Instruction) -> Result<Array> {
        let ([x], given) = it.split_operands()?;
        let mut bounds = Vec::new();
        for (index, name) in ["start_indices", "limit_indices", "strides"].iter().enumerate() {
            bounds.push(match given.get(index) {
                Some(operand) => self.read_sizes(operand)?,
                None => sizes(&it.op.attrs.ints(name)?),
            });
            ensure_rank(x, bounds[index].len())?;
        }
        let steps = known(&bounds[2])
            .ok_or_else(|| error!(Unimplemented, "a slice whose strides are open"))?;
        // JAX spells a `dynamic_slice` of open size in this way, and XLA moves it inside the array.
        for axis in 0..x.rank() {
            if steps[axis] == 1 && !bounds[0][axis].is_of_dimensions() {
                let length = &bounds[1][axis] - &bounds[0][axis];
                let start = self.clamped(&bounds[0][axis], &0.into(), &(&x.dims[axis] - &length));
                (bounds[1][axis], bounds[0][axis]) = (&start + &length, start);
            }
        }
        Ok(self.slice(x, &bounds[0], &bounds[1], &positive(steps)?))
    }

    pub fn slice_axis(&mut self, x: &Array, axis: usize, from: Size, to: Size, step: i64) -> Array {
        let (mut begin, mut end, mut steps) =
            (vec![Size::from(0); x.rank()], x.dims.clone(), vec![1; x.rank()]);
        (begin[axis], end[axis], steps[axis]) = (from, to, step);
        self.slice(x, &begin, &end, &steps)
    }

    /// The elements at one position of an axis, without that axis.
    pub fn pick(&mut self, x: &Array, axis: usize, at: &Size) -> Array {
        self.slice_axis(x, axis, at.clone(), at + 1, 1).without_axes(&[axis])
    }

    /// The bounds must lie inside the array, and the steps be positive.
    pub fn slice(&mut self, x: &Array, begin: &[Size], end: &[Size], steps: &[i64]) -> Array {
        let size = |axis: usize| {
            self.quotient(&(&(&end[axis] - &begin[axis]) + (steps[axis] - 1)), steps[axis])
        };
        let dims = Vec::from_iter((0..x.rank()).map(size));
        let is_whole =
            |axis: usize| begin[axis].is(0) && end[axis] == x.dims[axis] && steps[axis] == 1;
        let cut = Vec::from_iter(x.stored().filter(|&axis| !is_whole(axis)));
        if cut.is_empty() {
            return x.broadcast(&dims);
        }
        let is_fixed = cut.iter().all(|&axis| begin[axis].known().is_some());
        if let ([axis], false) = (&cut[..], is_fixed)
            && dims[*axis].is(1)
            && let Some(item) = self.list_item(x, *axis, &begin[*axis], &dims)
        {
            return item;
        }
        let each = |default: i64, f: &dyn Fn(usize) -> Size| {
            let entry =
                |axis: &Option<usize>| axis.filter(|it| cut.contains(it)).map_or(default.into(), f);
            Vec::from_iter(x.layout.iter().map(entry))
        };
        let starts = self.vector(&each(0, &|axis| begin[axis].clone()));
        let value = if !is_fixed && cut.iter().all(|&axis| steps[axis] == 1) {
            // A plugin need not know where this form starts.
            let lengths = self.vector(&each(-1, &|axis| dims[axis].clone()));
            self.emit("Slice", x.dtype, &[x.value, starts, lengths], &[])
        } else {
            let mask = |is_open: &dyn Fn(usize) -> bool| {
                let is_set =
                    |axis: &Option<usize>| axis.is_none_or(|it| !cut.contains(&it) || is_open(it));
                Attr::Int(
                    x.layout.iter().rev().fold(0, |mask, axis| mask << 1 | i64::from(is_set(axis))),
                )
            };
            let reaches_end = |axis: usize| end[axis] == x.dims[axis];
            let ends = self.vector(&each(0, &|axis| {
                if reaches_end(axis) { 0.into() } else { end[axis].clone() }
            }));
            let strides = self.vector(&each(1, &|axis| steps[axis].into()));
            let masks = [("begin_mask", mask(&|_| false)), ("end_mask", mask(&reaches_end))];
            self.emit("StridedSlice", x.dtype, &[x.value, starts, ends, strides], &masks)
        };
        Array::new(value, x.dtype, dims, x.layout.clone())
    }

    /// Reads one matrix of a sequence through a list, as TensorFlow's recurrent layers do. A matrix
    /// multiplication of such an item takes many iterations at once.
    fn list_item(&mut self, x: &Array, axis: usize, at: &Size, dims: &[Size]) -> Option<Array> {
        let is_sequence = x.rank() == 3
            && x.dtype == DType::F32
            && x.dims[axis].known().is_none_or(|length| length <= MAX_LISTED)
            && (0..3).all(|it| it == axis || dims[it] == x.dims[it])
            && self.is_loop_invariant(x.value)
            && !self.state.weights.contains(&x.value);
        let others = is_sequence.then(|| x.other_axes(&[axis]))?;
        let sequence = self.arrange(x, &layout_of(&[axis, others[0], others[1]]));
        let shape =
            self.integers(&Vec::from_iter(others.iter().map(|&it| dims[it].known().unwrap_or(-1))));
        let (index, attrs) =
            (self.evaluate(at, DType::I32).value, [("element_dtype", type_attr(x.dtype))]);
        let list = self.emit("TensorListFromTensor", x.dtype, &[sequence, shape], &attrs);
        let item = self.emit("TensorListGetItem", x.dtype, &[list, index, shape], &attrs);
        Some(Array::new(item, x.dtype, dims.into(), layout_of(&others)))
    }

    /// One scalar operand for each axis.
    fn corner(&mut self, x: &Array, starts: &[Array]) -> Result<Vec<Size>> {
        ensure!(
            starts.len() == x.rank() && starts.iter().all(|it| it.rank() == 0),
            "it needs a start for each axis"
        );
        starts.iter().map(|start| Ok(self.read_sizes(start)?.remove(0))).collect()
    }

    pub fn dynamic_slice_op(&mut self, it: &Instruction) -> Result<Array> {
        let ([x], starts) = it.split_operands()?;
        let (starts, dims) =
            (self.corner(x, starts)?, sizes(&it.numbers("slice_sizes", x.rank(), 0)?));
        Ok(self.dynamic_slice(x, &starts, &dims))
    }

    /// Cuts out a box, which is first moved inside the array if it would stick out.
    pub fn dynamic_slice(&mut self, x: &Array, starts: &[Size], dims: &[Size]) -> Array {
        let start =
            |axis: usize| self.clamped(&starts[axis], &0.into(), &(&x.dims[axis] - &dims[axis]));
        let begin = Vec::from_iter((0..x.rank()).map(start));
        let end = Vec::from_iter(begin.iter().zip(dims).map(|(begin, size)| begin + size));
        self.slice(x, &begin, &end, &vec![1; x.rank()])
    }

    pub fn update_slice_op(&mut self, it: &Instruction) -> Result<Array> {
        let ([x, update], starts) = it.split_operands()?;
        let starts = self.corner(x, starts)?;
        ensure_rank(update, x.rank()).map(|()| self.update_slice(x, update, &starts))
    }

    /// Writes over a box, which is first moved inside the array if it would stick out.
    pub fn update_slice(&mut self, x: &Array, update: &Array, starts: &[Size]) -> Array {
        if update.dims == x.dims || update.is_empty() {
            return if update.is_empty() { x.clone() } else { update.clone() };
        }
        let layout = Self::dense_layout(x, &[]);
        let start = |axis: &Option<usize>| match *axis {
            Some(axis) if update.dims[axis] != x.dims[axis] => {
                // The op clamps too, but takes its starts as `int32`.
                let is_narrow = starts[axis].as_symbol().is_some_and(|it| it.dtype == DType::I32);
                let room = &x.dims[axis] - &update.dims[axis];
                if is_narrow {
                    starts[axis].clone()
                } else {
                    self.clamped(&starts[axis], &0.into(), &room)
                }
            }
            _ => 0.into(),
        };
        let corner = Vec::from_iter(layout.iter().map(start));
        let inputs =
            [self.arrange(x, &layout), self.arrange(update, &layout), self.vector(&corner)];
        Array::new(
            self.emit("XlaDynamicUpdateSlice", x.dtype, &inputs, &[]),
            x.dtype,
            x.dims.clone(),
            layout,
        )
    }
}
