//! The ops that make arrays, or give their elements another shape or order.

use super::Translator;
use super::array::{Array, position_in, sizes};
use super::instruction::{Instruction, ensure_rank, first_of_one_rank};
use super::size::Size;
use crate::error::{Result, bail, ensure, error};
use crate::graph::Attr;
use crate::stablehlo;
use crate::tensor::DType;

impl Translator<'_> {
    /// The shape of the result: the declared one, or for a dynamic op its last operand.
    fn result_dims(&mut self, it: &Instruction) -> Result<Vec<Size>> {
        let shape = it.result()?.1;
        let given = it.operands.last().filter(|_| it.name().starts_with("dynamic_"));
        let given = given.map(|sizes| self.read_sizes(sizes)).transpose()?.unwrap_or_default();
        let size = |(axis, size): (usize, &Option<usize>)| {
            size.map(|it| Size::from(it as i64)).or_else(|| given.get(axis).cloned())
        };
        let dims: Option<_> = shape.iter().enumerate().map(size).collect();
        dims.ok_or_else(|| error!(Unimplemented, "{} with a size that nothing gives", it.name()))
    }

    pub fn constant_op(&mut self, it: &Instruction) -> Result<Array> {
        let Some(stablehlo::Attr::Tensor(shape, values)) = it.op.attrs.get("value") else {
            bail!(InvalidArgument, "it has no value")
        };
        let dims = Vec::from_iter(shape.iter().map(|&size| Size::from(size as i64)));
        let (dtype, is_splat) = (values.dtype(), values.len() == 1);
        let value = self.literal(values.clone().reshape(if is_splat { &[][..] } else { shape })?);
        Ok(if is_splat {
            Array::new(value, dtype, dims, Vec::new())
        } else {
            Array::plain(value, dtype, dims)
        })
    }

    pub fn dimension_size_op(&mut self, it: &Instruction) -> Result<Array> {
        let [x] = it.operands()?;
        Ok(self.size_array(&x.dims[it.axis("dimension", x.rank())?], DType::I32))
    }

    pub fn iota_op(&mut self, it: &Instruction) -> Result<Array> {
        let dims = self.result_dims(it)?;
        Ok(self.iota(it.result()?.0, &dims, it.axis("iota_dimension", dims.len())?))
    }

    /// The array whose elements are their own positions along an axis.
    pub fn iota(&mut self, dtype: DType, dims: &[Size], axis: usize) -> Array {
        if dims[axis].is(1) {
            return self.zeros(dtype, dims);
        }
        let bounds =
            [&0.into(), &dims[axis], &1.into()].map(|it| self.evaluate(it, DType::I32).value);
        let range = self.emit("Range", DType::I32, &bounds, &[]);
        Array::new(self.cast(range, DType::I32, dtype), dtype, dims.into(), vec![Some(axis)])
    }

    pub fn is_iota(&self, x: &Array, axis: usize) -> bool {
        let range = self.inputs_of(x.value, "Cast").map_or(x.value, |[source]| source);
        x.layout == [Some(axis)] && self.inputs_of::<3>(range, "Range").is_some()
    }

    pub fn broadcast_op(&mut self, it: &Instruction) -> Result<Array> {
        let (([x], _), dims) = (it.split_operands()?, self.result_dims(it)?);
        let places = match it.name() {
            "broadcast" => (dims.len().saturating_sub(x.rank())..dims.len()).collect(),
            _ => it.axes("broadcast_dimensions", dims.len())?,
        };
        ensure_rank(x, places.len())?;
        let result = x.moved(dims, |axis| Some(places[axis]));
        let shape = result.shape_in(&result.layout);
        if shape == x.shape_in(&x.layout) {
            return Ok(result);
        }
        // Only a run can tell whether an open size is 1.
        let shape = self.vector(&shape);
        Ok(result.with(self.emit("BroadcastTo", x.dtype, &[x.value, shape], &[]), x.dtype))
    }

    pub fn reshape_op(&mut self, it: &Instruction) -> Result<Array> {
        let (([x], _), dims) = (it.split_operands()?, self.result_dims(it)?);
        Ok(self.reshape(x, &dims))
    }

    pub fn reshape(&mut self, x: &Array, dims: &[Size]) -> Array {
        let long =
            |dims: &[Size]| Vec::from_iter((0..dims.len()).filter(|&axis| !dims[axis].is(1)));
        let (from, to) = (long(&x.dims), long(dims));
        if x.stored().next().is_none()
            || from.iter().map(|&it| &x.dims[it]).eq(to.iter().map(|&it| &dims[it]))
        {
            return x.moved(dims.into(), |axis| {
                from.iter().position(|&it| it == axis).map(|at| to[at])
            });
        }
        let value = self.tensor(x);
        Array::plain(self.reshape_tensor(value, x.dtype, dims), x.dtype, dims.into())
    }

    pub fn transpose_op(it: &Instruction) -> Result<Array> {
        let [x] = it.operands()?;
        let order = it.axes("permutation", x.rank())?;
        ensure_rank(x, order.len()).map(|()| x.transposed(&order))
    }

    pub fn reverse_op(&mut self, it: &Instruction) -> Result<Array> {
        let [x] = it.operands()?;
        Ok(self.reverse(x, &it.axes("dimensions", x.rank())?))
    }

    pub fn reverse(&mut self, x: &Array, axes: &[usize]) -> Array {
        let stored = Vec::from_iter(axes.iter().filter_map(|&axis| x.position(axis)));
        if stored.is_empty() {
            return x.clone();
        }
        let axes = self.axes(&stored);
        x.with(self.emit("ReverseV2", x.dtype, &[x.value, axes], &[]), x.dtype)
    }

    pub fn concatenate_op(&mut self, it: &Instruction) -> Result<Array> {
        let rank = first_of_one_rank(&it.operands)?.rank();
        Ok(self.concatenate(&it.operands, it.axis("dimension", rank)?))
    }

    /// Joins one or more arrays of the same rank.
    pub fn concatenate(&mut self, parts: &[Array], axis: usize) -> Array {
        let filled = Vec::from_iter(parts.iter().filter(|part| !part.dims[axis].is(0)));
        let [first, _, ..] = filled[..] else {
            return filled.first().copied().unwrap_or(&parts[0]).clone();
        };
        let (mut dims, layout) = (first.dims.clone(), Self::dense_layout(first, &[axis]));
        dims[axis] = filled.iter().fold(0.into(), |sum, part| &sum + &part.dims[axis]);
        let mut inputs = Vec::from_iter(filled.iter().map(|part| self.arrange(part, &layout)));
        inputs.push(self.axis(position_in(&layout, axis)));
        let value =
            self.emit("ConcatV2", first.dtype, &inputs, &[("N", Attr::Int(filled.len() as i64))]);
        Array::new(value, first.dtype, dims, layout)
    }

    pub fn pad_op(&mut self, it: &Instruction) -> Result<Array> {
        let ([x, filler], given) = it.split_operands()?;
        let mut amounts = Vec::new();
        for (index, name) in
            ["edge_padding_low", "edge_padding_high", "interior_padding"].iter().enumerate()
        {
            let list = match given.get(index) {
                Some(operand) => self.read_sizes(operand)?,
                None => sizes(&it.numbers(name, x.rank(), 0)?),
            };
            ensure!(list.len() == x.rank(), "it needs an amount of padding for each axis");
            amounts.push(list);
        }
        ensure_rank(filler, 0)?;
        let spread = self.dilate(x, filler, &amounts[2]);
        Ok(self.pad(&spread, filler, &amounts[0], &amounts[1]))
    }

    /// Adds a scalar before and after each axis. A negative amount cuts elements off.
    pub fn pad(&mut self, x: &Array, filler: &Array, low: &[Size], high: &[Size]) -> Array {
        let zero = Size::from(0);
        let [before, after] =
            [low, high].map(|all| Vec::from_iter(all.iter().map(|it| self.larger(it, &zero))));
        let grown = Vec::from_iter(
            (0..x.rank()).map(|axis| &(&x.dims[axis] + &before[axis]) + &after[axis]),
        );
        let axes = Vec::from_iter((0..x.rank()).filter(|&axis| grown[axis] != x.dims[axis]));
        let padded = if axes.is_empty() {
            x.clone()
        } else if x.is_empty() {
            filler.broadcast(&grown)
        } else {
            let layout = Self::layout_with(x, &axes);
            let pair = |axis: &Option<usize>| {
                [&before, &after].map(|all| axis.map_or(zero.clone(), |it| all[it].clone()))
            };
            let amounts = self.vector(&Vec::from_iter(layout.iter().flat_map(pair)));
            let amounts =
                self.reshape_tensor(amounts, DType::I32, &sizes(&[layout.len() as i64, 2]));
            let (value, scalar) = (self.arrange(x, &layout), self.tensor(filler));
            // A convolution takes over only this form.
            let value = match self.number_of(scalar).is_some_and(|number| number.to_bits() == 0) {
                true => self.emit("Pad", x.dtype, &[value, amounts], &[]),
                false => self.emit("PadV2", x.dtype, &[value, amounts, scalar], &[]),
            };
            Array::new(value, x.dtype, grown, layout)
        };
        let begin = Vec::from_iter(before.iter().zip(low).map(|(added, low)| added - low));
        let end = Vec::from_iter(
            (0..x.rank()).map(|axis| &(&x.dims[axis] + &before[axis]) + &high[axis]),
        );
        self.slice(&padded, &begin, &end, &vec![1; x.rank()])
    }

    /// Puts so many copies of a scalar between the neighbours along each axis.
    pub fn dilate(&mut self, x: &Array, filler: &Array, gaps: &[Size]) -> Array {
        let mut x = x.clone();
        for (axis, gap) in gaps.iter().enumerate().filter(|(_, gap)| !gap.is(0)) {
            let (mut dims, none) = (x.dims.clone(), vec![Size::from(0); x.rank() + 1]);
            let mut after = none.clone();
            after[axis + 1] = gap.clone();
            let spaced = self.pad(&x.with_axis(axis + 1, 1.into()), filler, &none, &after);
            dims[axis] = self.product(&[x.dims[axis].clone(), gap + 1]);
            let spaced = self.reshape(&spaced, &dims);
            let end = self.larger(&(&dims[axis] - gap), &0.into());
            x = self.slice_axis(&spaced, axis, 0.into(), end, 1);
        }
        x
    }
}
