//! Gathering slices at any indices, as one `GatherV2`.

use super::Translator;
use super::array::{Array, known, layout_of, sizes};
use super::instruction::{Instruction, ensure_distinct, ensure_rank};
use super::size::Size;
use crate::error::{Result, ensure};
use crate::graph::Attr;
use crate::tensor::DType;

/// The names of the attributes that lay out a gather or a scatter.
pub struct Names {
    pub window_axes: &'static str,
    pub dropped_axes: &'static str,
    pub indexed_axes: &'static str,
    pub batching_axes: [&'static str; 2],
}

const GATHER: Names = Names {
    window_axes: "offset_dims",
    dropped_axes: "collapsed_slice_dims",
    indexed_axes: "start_index_map",
    batching_axes: ["operand_batching_dims", "start_indices_batching_dims"],
};

/// How the slices that a gather gives, or a scatter takes, lie in the operand.
pub struct Indexing {
    /// For each axis of the operand, the axis of the slices that runs along it, if any does.
    pub places: Vec<Option<usize>>,
    /// The operand's axes that are paired with axes of the indices.
    pub batching: Vec<usize>,
    /// The indexed axes of the operand, each with its starts. Those have the slices' rank.
    pub starts: Vec<(usize, Array)>,
    /// The slices' shape, with 1 for each axis within a slice.
    pub counts: Vec<Size>,
}

impl Indexing {
    /// Whether the indices name just one slice.
    pub fn is_single(&self) -> bool {
        self.counts.iter().all(|count| count.is(1))
    }
}

impl Translator<'_> {
    /// Reads the attributes of an op whose slices have this rank.
    pub fn indexing(
        &mut self,
        it: &Instruction,
        names: &Names,
        x: &Array,
        indices: &Array,
        rank: usize,
    ) -> Result<Indexing> {
        let (window, dropped) =
            (it.axes(names.window_axes, rank)?, it.axes(names.dropped_axes, x.rank())?);
        let (indexed, batching) =
            (it.axes(names.indexed_axes, x.rank())?, it.axes(names.batching_axes[0], x.rank())?);
        let (paired, vector) = (
            it.axes(names.batching_axes[1], indices.rank())?,
            it.op.attrs.int("index_vector_dim")? as usize,
        );
        let indices = if vector == indices.rank() {
            indices.with_axis(vector, 1.into())
        } else {
            indices.clone()
        };
        ensure_distinct(&[&paired[..], &[vector]].concat(), indices.rank())?;
        ensure_distinct(&[&indexed[..], &batching].concat(), x.rank())?;
        let (outer, kept) = (
            Vec::from_iter((0..rank).filter(|it| !window.contains(it))),
            x.other_axes(&[&dropped[..], &batching].concat()),
        );
        let fits = outer.len() + 1 == indices.rank()
            && kept.len() == window.len()
            && paired.len() == batching.len();
        ensure!(
            fits && indices.dims[vector].is(indexed.len() as i64) && indices.dtype.is_integer(),
            "its dimension numbers do not fit its operands"
        );

        let (mut places, mut counts) = (vec![None; x.rank()], vec![Size::from(1); rank]);
        kept.iter().zip(&window).for_each(|(&axis, &place)| places[axis] = Some(place));
        batching
            .iter()
            .zip(&paired)
            .for_each(|(&axis, &at)| places[axis] = Some(outer[at - usize::from(at > vector)]));
        outer
            .iter()
            .zip(indices.other_axes(&[vector]))
            .for_each(|(&place, axis)| counts[place] = indices.dims[axis].clone());
        let followed = self.elements(&indices).filter(|all| all.len() == indexed.len());
        let start = |(at, axis): (usize, usize)| {
            let start = match &followed {
                Some(all) => self.size_array(
                    &all[at],
                    if indices.dtype == DType::I32 { DType::I32 } else { DType::I64 },
                ),
                None => self.pick(&indices, vector, &(at as i64).into()),
            };
            (axis, self.index(&start).moved(counts.clone(), |axis| outer.get(axis).copied()))
        };
        let starts = indexed.into_iter().enumerate().map(start).collect();
        Ok(Indexing { places, batching, starts, counts })
    }

    /// Where the one slice starts.
    pub fn single_corner(&mut self, indexing: &Indexing) -> Result<Vec<Size>> {
        let mut corner = vec![Size::from(0); indexing.places.len()];
        for (axis, start) in &indexing.starts {
            corner[*axis] = self.read_sizes(&start.transposed(&[]))?.remove(0);
        }
        Ok(corner)
    }

    /// Adds one more axis to positions in a flattened array. `start` and `place` are the axis's, and
    /// `dims` are the slices'.
    pub fn flat_position(
        &mut self,
        outer: Option<Array>,
        length: &Size,
        start: Option<Array>,
        place: Option<usize>,
        dims: &[Size],
        dtype: DType,
    ) -> Array {
        let scaled = outer.map(|outer| {
            let length = self.evaluate(length, dtype);
            self.map("Mul", &[&outer, &length])
        });
        let offset =
            place.filter(|&place| !dims[place].is(1)).map(|place| self.iota(dtype, dims, place));
        let start = start.map(|start| self.convert(&start, dtype));
        let sum = [scaled, start, offset]
            .into_iter()
            .flatten()
            .reduce(|sum, term| self.map("AddV2", &[&sum, &term]));
        sum.unwrap_or_else(|| self.int(dtype, 0)).broadcast(dims)
    }

    pub fn gather_op(&mut self, it: &Instruction) -> Result<Array> {
        let ([x, indices], given) = it.split_operands()?;
        let lengths = match given.first() {
            Some(operand) => self.read_sizes(operand)?,
            None => sizes(&it.op.attrs.ints("slice_sizes")?),
        };
        ensure_rank(x, lengths.len())?;
        let indexing = self.indexing(it, &GATHER, x, indices, it.result()?.1.len())?;
        let Indexing { places, batching, starts, counts } = &indexing;
        let (mut dims, mut lengths) = (counts.clone(), lengths);
        for (axis, place) in places.iter().enumerate() {
            match place {
                Some(_) if batching.contains(&axis) => lengths[axis] = x.dims[axis].clone(),
                Some(place) => dims[*place] = lengths[axis].clone(),
                None => ensure!(
                    lengths[axis].is(1),
                    Unimplemented,
                    "a gather that drops an axis of a size other than 1"
                ),
            }
        }
        if indexing.is_single() {
            let corner = self.single_corner(&indexing)?;
            return Ok(self.dynamic_slice(x, &corner, &lengths).moved(dims, |axis| places[axis]));
        }

        // A slice that is as long as its axis can start nowhere but at 0.
        let mut moving =
            Vec::from_iter(starts.iter().filter(|(axis, _)| lengths[*axis] != x.dims[*axis]));
        moving.sort_by_key(|(axis, _)| x.position(*axis));
        let axes = Vec::from_iter(moving.iter().map(|(axis, _)| *axis));
        axes.iter().for_each(|&axis| lengths[axis] = x.dims[axis].clone());
        let x = self.slice(x, &vec![0.into(); x.rank()], &lengths, &vec![1; x.rank()]);
        if moving.is_empty() {
            return Ok(x.moved(dims, |axis| places[axis]));
        }
        let fits = |sizes: Vec<i64>| {
            sizes.iter().try_fold(1i32, |count, &it| count.checked_mul(it.try_into().ok()?))
        };
        let is_narrow = axes.len() == 1 || known(&x.sizes_of(&axes)).and_then(fits).is_some();
        let (dtype, mut position) = (
            if is_narrow && moving[0].1.dtype == DType::I32 { DType::I32 } else { DType::I64 },
            None,
        );
        for (axis, start) in moving {
            let room =
                &x.dims[*axis] - &places[*axis].map_or(1.into(), |place| dims[place].clone());
            let (room, start) =
                (self.evaluate(&room, start.dtype), self.with_int("Maximum", start, 0));
            let start = self.map("Minimum", &[&start, &room]).broadcast(&dims);
            position = Some(self.flat_position(
                position,
                &x.dims[*axis],
                Some(start),
                places[*axis],
                &dims,
                dtype,
            ));
        }
        let position = position.unwrap_or_else(|| self.zeros(dtype, &dims));
        Ok(self.take(&x, &axes, batching, &position, &|axis| places[axis]))
    }

    /// Gathers along some axes, which count as one. `positions` has the result's shape, and `place`
    /// gives the result's axis for each other axis of `x`. Along the `batching` axes, each slice of
    /// `x` has positions of its own.
    pub fn take(
        &mut self,
        x: &Array,
        axes: &[usize],
        batching: &[usize],
        positions: &Array,
        place: &dyn Fn(usize) -> Option<usize>,
    ) -> Array {
        let batching = Vec::from_iter(batching.iter().copied().filter(|&axis| !x.dims[axis].is(1)));
        let is_other = |axis: &usize| !axes.contains(axis) && !batching.contains(axis);
        let before =
            Vec::from_iter(x.stored().take_while(|axis| !axes.contains(axis)).filter(is_other));
        let after =
            Vec::from_iter(x.stored().filter(|axis| is_other(axis) && !before.contains(axis)));
        let outer = [&batching[..], &before].concat();
        let mut table = self.arrange(x, &layout_of(&[&outer[..], axes, &after].concat()));
        if axes.len() > 1 {
            let shape =
                [x.sizes_of(&outer), vec![self.product(&x.sizes_of(axes))], x.sizes_of(&after)]
                    .concat();
            table = self.reshape_tensor(table, x.dtype, &shape);
        }
        let placed = |axes: &[usize]| Vec::from_iter(axes.iter().map(|&axis| place(axis)));
        let paired = placed(&batching);
        let own =
            Vec::from_iter(positions.layout.iter().copied().filter(|axis| !paired.contains(axis)));
        let inputs =
            [table, self.arrange(positions, &[&paired[..], &own].concat()), self.axis(outer.len())];
        let value = self.emit(
            "GatherV2",
            x.dtype,
            &inputs,
            &[("batch_dims", Attr::Int(batching.len() as i64))],
        );
        Array::new(
            value,
            x.dtype,
            positions.dims.clone(),
            [placed(&outer), own, placed(&after)].concat(),
        )
    }

    /// Gathers along one axis with positions of the same rank, as NumPy's `take_along_axis` does.
    pub fn take_along(&mut self, x: &Array, axis: usize, positions: &Array) -> Array {
        self.take(x, &[axis], &x.other_axes(&[axis]), positions, &Some)
    }
}
