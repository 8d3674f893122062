//! Scattering slices to any indices, with any way to combine them.

use super::Translator;
use super::array::Array;
use super::emit::text_attr;
use super::gather::{Indexing, Names};
use super::instruction::{Instruction, first_of_one_rank};
use super::reduce::sole_op;
use super::size::Size;
use crate::error::{Result, ensure};
use crate::stablehlo::Region;
use crate::tensor::DType;

const SCATTER: Names = Names {
    window_axes: "update_window_dims",
    dropped_axes: "inserted_window_dims",
    indexed_axes: "scatter_dims_to_operand_dims",
    batching_axes: ["input_batching_dims", "scatter_indices_batching_dims"],
};

impl<'a> Translator<'a> {
    /// As in XLA, a slice that would stick out of the operand is dropped whole.
    pub fn scatter_op(&mut self, it: &Instruction<'a>) -> Result<Vec<Array>> {
        let ([body], count) = (it.regions()?, it.results.len());
        ensure!(
            it.operands.len() == 2 * count + 1,
            "it needs an operand and updates for each result"
        );
        let mut typed = |arrays: &[Array]| {
            Vec::from_iter(
                arrays.iter().zip(&it.results).map(|(x, (dtype, _))| self.convert(x, *dtype)),
            )
        };
        let (operands, updates) = (typed(&it.operands[..count]), typed(&it.operands[count + 1..]));
        let (x, dims) = (first_of_one_rank(&operands)?, &first_of_one_rank(&updates)?.dims);
        if updates[0].is_empty() {
            return Ok(operands);
        }
        let indexing = self.indexing(it, &SCATTER, x, &it.operands[count], dims.len())?;
        let Indexing { places, batching, starts, .. } = &indexing;
        let lengths = Vec::from_iter(
            places.iter().map(|place| place.map_or(1.into(), |it| dims[it].clone())),
        );
        let mut is_inside = self.int(DType::Bool, 1);
        for (axis, start) in starts {
            let room = &x.dims[*axis] - &lengths[*axis];
            let fixed = self.number_of(start.value).map(|number| number as i64);
            if fixed.is_some_and(|start| start >= 0 && room.is_at_least(&start.into())) {
                continue;
            }
            let room = self.evaluate(&room, start.dtype);
            for holds in
                [self.test_int("GreaterEqual", start, 0), self.test("LessEqual", &[start, &room])]
            {
                is_inside = self.test("LogicalAnd", &[&is_inside, &holds]);
            }
        }

        if indexing.is_single() {
            let (corner, is_inside) = (self.single_corner(&indexing)?, is_inside.transposed(&[]));
            let old =
                Vec::from_iter(operands.iter().map(|x| self.dynamic_slice(x, &corner, &lengths)));
            let axis_of = |place| places.iter().position(|&it| it == Some(place));
            let updates =
                Vec::from_iter(updates.iter().map(|it| it.moved(lengths.clone(), axis_of)));
            let new = self.combine(body, &old, &updates)?;
            let write = |at: usize| {
                let part = self.select(&is_inside, &new[at], &old[at]);
                self.update_slice(&operands[at], &part, &corner)
            };
            return Ok((0..count).map(write).collect());
        }

        // The axes that every slice covers make up a row. The others are flattened.
        let is_row = |axis: &usize| {
            places[*axis].is_some() && !batching.contains(axis) && lengths[*axis] == x.dims[*axis]
        };
        let (rows, axes): (Vec<_>, Vec<_>) = (0..x.rank()).partition(is_row);
        let mut position = None;
        for &axis in &axes {
            let start =
                starts.iter().find(|(own, _)| *own == axis).map(|(_, start)| start.broadcast(dims));
            position = Some(self.flat_position(
                position,
                &x.dims[axis],
                start,
                places[axis],
                dims,
                DType::I64,
            ));
        }
        let (position, nowhere) =
            (position.unwrap_or_else(|| self.zeros(DType::I64, dims)), self.int(DType::I64, -1));
        let position = self.select(&is_inside.broadcast(dims), &position, &nowhere);
        let inner = Vec::from_iter(rows.iter().filter_map(|&axis| places[axis]));
        let (outer, order) = (position.other_axes(&inner), [&axes[..], &rows].concat());
        let (length, total) =
            (self.product(&x.sizes_of(&axes)), self.product(&position.sizes_of(&outer)));
        let mut as_rows = |arrays: &[Array], order: &[usize], length: &Size| {
            let shape = [vec![length.clone()], x.sizes_of(&rows)].concat();
            Vec::from_iter(arrays.iter().map(|it| self.reshape(&it.transposed(order), &shape)))
        };
        let (tables, updates) = (
            as_rows(&operands, &order, &length),
            as_rows(&updates, &[&outer[..], &inner].concat(), &total),
        );
        let position = self.reshape(&position.transposed(&outer), &[total]);
        let is_unique = it.op.attrs.flag("unique_indices").unwrap_or(false);
        let tables = self.scatter_rows(body, tables, &position, &updates, is_unique)?;
        let restore = |table| {
            self.reshape(table, &x.sizes_of(&order)).moved(x.dims.clone(), |at| Some(order[at]))
        };
        Ok(tables.iter().map(restore).collect())
    }

    /// Combines rows of updates with the rows that `positions` names, where -1 names none.
    fn scatter_rows(
        &mut self,
        body: &'a Region,
        tables: Vec<Array>,
        positions: &Array,
        updates: &[Array],
        is_unique: bool,
    ) -> Result<Vec<Array>> {
        let (count, dtype) = (tables.len(), tables[0].dtype);
        let is_real = count == 1 && (dtype.is_float() || dtype.is_integer());
        let op = match sole_op(body).filter(|_| is_real) {
            _ if body.arguments.get(count..) == Some(&body.results[..])
                && body.results.len() == count =>
            {
                Some("TensorScatterUpdate")
            }
            Some("add") => Some("TensorScatterAdd"),
            Some("subtract") => Some("TensorScatterSub"),
            Some("maximum") => Some("TensorScatterMax"),
            Some("minimum") => Some("TensorScatterMin"),
            _ => None,
        };
        let write =
            |this: &mut Self, op, tables: &[Array], positions: &Array, updates: &[Array]| {
                let indices = this.tensor(&positions.with_axis(1, 1.into()));
                let one = |(table, updates): (&Array, &Array)| {
                    let inputs = [this.tensor(table), indices, this.tensor(updates)];
                    let value = this.emit(
                        op,
                        table.dtype,
                        &inputs,
                        &[("bad_indices_policy", text_attr("IGNORE"))],
                    );
                    Array::plain(value, table.dtype, table.dims.clone())
                };
                Vec::from_iter(tables.iter().zip(updates).map(one))
            };
        let merge = |this: &mut Self, tables: &[Array], positions: &Array, updates: &[Array]| {
            let readable = this.with_int("Maximum", positions, 0).broadcast(&updates[0].dims);
            let old = Vec::from_iter(
                tables.iter().map(|table| this.take(table, &[0], &[], &readable, &Some)),
            );
            let new = this.combine(body, &old, updates)?;
            Ok(write(this, "TensorScatterUpdate", tables, positions, &new))
        };
        match op {
            Some(op) => Ok(write(self, op, &tables, positions, updates)),
            None if is_unique => merge(self, &tables, positions, updates),
            None => self.count_up(&positions.dims[0], tables, &mut |this, at, tables| {
                let mut row = |x: &Array| this.slice_axis(x, 0, at.clone(), at + 1, 1);
                let (position, updates) = (row(positions), Vec::from_iter(updates.iter().map(row)));
                merge(this, &tables, &position, &updates)
            }),
        }
    }
}
