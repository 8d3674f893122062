//! Works out, for some input shapes, where each value of a [`FusedRowwise`] is stored.
//!
//! Neighbouring terms with the same rows make a pass. A value is a tensor only if a later pass or
//! the caller reads it. Any other is a register: room for one block of its rows.

use std::ops::Range;

use super::{Broadcast, Cut, FusedRowwise, Term, Value};
use crate::kernels::base::{Args, broadcast_shape, resolve_axis};
use crate::kernels::math::{Activation, FloatLoop, Reduction};
use crate::tensor::{DType, Shape, Tensor, element_count};

/// The floats that a block's registers should take, so that they stay in L1, and may take.
const BLOCK: usize = 4 << 10;
pub const MAX_BLOCK: usize = 64 << 10;
/// A shorter row that all rows read is first repeated, so that one call covers the block.
const SHORT_ROW: usize = 64;

/// The elements of all the tensors of a [tiny](RowwisePlan::is_tiny) plan.
pub type TinyValues = [[f32; Tensor::INLINE_FLOATS]; MAX_TINY];
const MAX_TINY: usize = 4;

#[derive(Clone, Default)]
pub struct RowwisePlan {
    /// The shape of each input, or `None` for an input that is not `f32`.
    inputs: Vec<Option<Shape>>,
    /// There are no passes if the ops cannot run fused on these inputs.
    pub(super) passes: Vec<Pass>,
    /// The values that become tensors. The results come first.
    pub(super) tensors: Vec<Shape>,
    is_tiny: bool,
}

#[derive(Clone, Default)]
pub struct Pass {
    pub rows: usize,
    /// The rows in a block.
    pub block: usize,
    /// The floats of all the pass's registers, for one row.
    pub registers: usize,
    pub work: usize,
    pub instructions: Vec<Instruction>,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Storage {
    Input(usize),
    Constant(Value),
    Tensor(usize),
    /// A register, named by how many floats of each row lie in the registers before it.
    Register(usize),
}

#[derive(Clone, Copy, PartialEq)]
pub struct Place {
    pub storage: Storage,
    pub width: usize,
    /// The distance from one row to the next: the width, or 0 if all rows are the same row.
    pub stride: usize,
}

#[derive(Clone)]
pub struct Instruction {
    pub action: Action,
    pub from: Place,
    pub to: Place,
}

#[derive(Clone)]
pub enum Action {
    Unary(Activation),
    Binary(FloatLoop, Place),
    Reduce(Reduction),
    Softmax,
    /// Copies the columns from this one on.
    Columns(usize),
    /// Broadcasts rows. The list has each leading axis's size and stride, from the last axis to the
    /// first. The source's stride tells only whether there are several rows.
    Spread(Vec<(usize, usize)>),
}

fn width(shape: &[usize]) -> usize {
    shape.last().copied().unwrap_or(1)
}

/// The axes before the last, from the first that has any length.
fn leading(shape: &[usize]) -> &[usize] {
    let axes = &shape[..shape.len().saturating_sub(1)];
    &axes[axes.iter().take_while(|&&size| size == 1).count()..]
}

fn is_last(axis: i64, shape: &[usize]) -> bool {
    resolve_axis(axis, shape.len()).is_ok_and(|axis| axis + 1 == shape.len())
}

impl Cut {
    fn columns(self, shape: &[usize]) -> Option<Range<usize>> {
        let width = *shape.last()?;
        match self {
            Self::Part { axis, index, of } => (is_last(axis, shape) && width.is_multiple_of(of))
                .then(|| index * (width / of)..(index + 1) * (width / of)),
            Self::Slice { rank, begin, end } => {
                let at = |at: i64| if at < 0 { at + width as i64 } else { at }.max(0) as usize;
                rank.is_none_or(|rank| rank == shape.len()).then(|| at(begin)..at(end).min(width))
            }
        }
    }
}

impl RowwisePlan {
    pub(super) fn new(rowwise: &FusedRowwise, args: &Args) -> Self {
        let shapes = args.iter().map(|x| (x.dtype() == DType::F32).then(|| x.shape().into()));
        let inputs = Vec::from_iter(shapes);
        let plan = Planner::new(rowwise, &inputs).and_then(Planner::finish).unwrap_or_default();
        let is_inline = |shape: &Shape| shape.iter().product::<usize>() <= Tensor::INLINE_FLOATS;
        let is_tiny = plan.tensors.len() <= MAX_TINY && plan.tensors.iter().all(is_inline);
        Self { inputs, is_tiny, ..plan }
    }

    /// Whether the plan makes only a few tensors, none of which needs a buffer.
    #[inline]
    pub fn is_tiny(&self) -> bool {
        self.is_tiny
    }

    /// Makes `tensor` one of the results of a tiny plan.
    #[inline]
    pub fn store(&self, values: &TinyValues, result: usize, tensor: &mut Tensor) {
        let shape = &self.tensors[result][..];
        tensor.overwrite(shape, &values[result][..shape.iter().product()]);
    }

    #[inline]
    pub(super) fn is_for(&self, args: &Args) -> bool {
        self.inputs.iter().zip(args.iter()).all(|(shape, x)| match shape {
            Some(shape) => x.dtype() == DType::F32 && x.shape().iter().eq(shape),
            None => x.dtype() != DType::F32,
        })
    }

    pub(super) fn is_usable(&self) -> bool {
        !self.passes.is_empty()
    }
}

struct Planner<'a> {
    rowwise: &'a FusedRowwise,
    shapes: Vec<Shape>,
    storages: Vec<Option<Storage>>,
    /// Each value's last reader.
    ends: Vec<Value>,
    /// The registers that nothing will read again, with their widths.
    free: Vec<(Storage, usize)>,
    pass: Pass,
    plan: RowwisePlan,
}

impl<'a> Planner<'a> {
    /// Returns `None` if an op would fail or is not along the last axis, or if anything is empty.
    fn new(rowwise: &'a FusedRowwise, inputs: &[Option<Shape>]) -> Option<Self> {
        let count = rowwise.terms.len();
        let (mut shapes, mut storages) = (Vec::<Shape>::with_capacity(count), vec![None; count]);
        let mut ends = vec![0; count];
        for (value, term) in rowwise.terms.iter().enumerate() {
            term.operands().iter().for_each(|&operand| ends[operand] = value);
            let narrowed = |x: Value, width: usize| {
                shapes[x]
                    .split_last()
                    .map(|(_, rest)| rest.iter().copied().chain([width]).collect())
            };
            let shape: Shape = match *term {
                Term::Input(index) => {
                    storages[value] = Some(Storage::Input(index));
                    inputs[index].clone()?
                }
                Term::Constant(ref tensor) => {
                    storages[value] = Some(Storage::Constant(value));
                    tensor.as_slice::<f32>().ok().map(|_| tensor.shape().into())?
                }
                Term::Unary(_, x) => shapes[x].clone(),
                Term::Binary(_, [x, y], Broadcast::Any) => {
                    broadcast_shape(&shapes[x], &shapes[y]).ok()?
                }
                Term::Binary(_, [x, y], Broadcast::Channels { min_rank, max_rank }) => {
                    let (x, y) = (&shapes[x], &shapes[y]);
                    ((min_rank..=max_rank).contains(&x.len()) && y[..] == [width(x)])
                        .then(|| x.clone())?
                }
                Term::Reduce(_, x, axis) => narrowed(x, 1).filter(|_| is_last(axis, &shapes[x]))?,
                Term::Softmax(x) => narrowed(x, width(&shapes[x]))?,
                Term::Columns(cut, x) => narrowed(x, cut.columns(&shapes[x])?.len())?,
            };
            element_count(&shape).ok().filter(|&len| len > 0)?;
            shapes.push(shape);
        }
        let (free, pass, plan) = Default::default();
        Some(Self { rowwise, shapes, storages, ends, free, pass, plan })
    }

    fn finish(mut self) -> Option<RowwisePlan> {
        let computed = (0..self.storages.len()).filter(|&value| self.storages[value].is_none());
        let computed = Vec::from_iter(computed);
        self.rowwise.results.iter().for_each(|&result| self.make_tensor(result));
        let mut rest = &computed[..];
        while let Some(&first) = rest.first() {
            let axes = leading(&self.shapes[first]);
            let len = rest.iter().take_while(|&&it| leading(&self.shapes[it]) == axes).count();
            self.add_pass(rest.split_off(..len)?)?;
        }
        Some(self.plan)
    }

    fn make_tensor(&mut self, value: Value) {
        self.storages[value] = Some(Storage::Tensor(self.plan.tensors.len()));
        self.plan.tensors.push(self.shapes[value].clone());
    }

    fn add_pass(&mut self, values: &[Value]) -> Option<()> {
        let (terms, whole) = (&self.rowwise.terms, self.shapes[values[0]].clone());
        // If nothing is broadcast but scalars, each element can be a row.
        let is_like = |&value: &Value| {
            (leading(&self.shapes[value]), width(&self.shapes[value]))
                == (leading(&whole), width(&whole))
        };
        let is_flat = values.iter().all(|value| {
            let is_plain = |x: &Value| is_like(x) || self.shapes[*x].iter().all(|&size| size == 1);
            matches!(terms[*value], Term::Unary(..) | Term::Binary(..))
                && is_like(value)
                && terms[*value].operands().iter().all(is_plain)
        });
        self.pass.rows = if is_flat { &whole[..] } else { leading(&whole) }.iter().product();

        for &value in values {
            if self.storages[value].is_none() && self.ends[value] > values[values.len() - 1] {
                self.make_tensor(value);
            }
            let operands = terms[value].operands();
            let from = self.source(operands[0], value, is_flat);
            let (action, work) = match terms[value] {
                Term::Unary(it @ Activation::Function(_), _) => (Action::Unary(it), 2),
                Term::Unary(activation, _) => (Action::Unary(activation), 1),
                Term::Binary(it, [_, y], _) => {
                    (Action::Binary(it, self.source(y, value, is_flat)), it.work)
                }
                Term::Reduce(how, ..) => (Action::Reduce(how), 1),
                Term::Softmax(_) => (Action::Softmax, 4),
                Term::Columns(cut, x) => (Action::Columns(cut.columns(&self.shapes[x])?.start), 1),
                Term::Input(_) | Term::Constant(_) => return None,
            };
            // These actions overwrite their operand if they can. The other actions must not.
            let is_in_place = matches!(action, Action::Unary(_) | Action::Softmax);
            if is_in_place {
                self.release(operands[0], value, from);
            }
            let width = if is_flat { 1 } else { width(&self.shapes[value]) };
            let storage = self.storages[value].unwrap_or_else(|| self.register(width));
            self.storages[value] = Some(storage);
            if !is_in_place {
                self.release(operands[0], value, from);
            }
            if let Action::Binary(_, right) = action {
                self.release(operands[1], value, right);
            }
            let elements = self.pass.rows.saturating_mul(width.max(from.width));
            self.pass.work = self.pass.work.saturating_add(elements.saturating_mul(work));
            self.pass.instructions.push(Instruction {
                action,
                from,
                to: Place { storage, width, stride: width },
            });
        }

        let mut pass = std::mem::take(&mut self.pass);
        // An op by itself would merge such short rows into longer runs.
        let broadcasts_short_rows = |instruction: &Instruction| {
            matches!(instruction.action, Action::Spread(_))
                && instruction.from.stride > 0
                && instruction.to.width < 16
        };
        if pass.rows >= 4 * SHORT_ROW && pass.instructions.iter().any(broadcasts_short_rows) {
            return None;
        }
        let widest = pass.instructions.iter().map(|instruction| instruction.to.width).max()?;
        // Softmax takes four rows together, and longer blocks are whole vectors.
        let rows = BLOCK / (pass.registers + widest);
        pass.block = if rows >= 64 { rows / 64 * 64 } else { (rows / 4 * 4).max(4) }.min(pass.rows);
        if pass.registers * pass.block > MAX_BLOCK {
            pass.block = (pass.registers <= MAX_BLOCK).then_some(1)?;
        }
        self.free.clear();
        self.plan.passes.push(pass);
        Some(())
    }

    /// Where `reader` finds an operand.
    fn source(&mut self, operand: Value, reader: Value, is_flat: bool) -> Place {
        let (own, rows) = (&self.shapes[operand], leading(&self.shapes[reader]));
        let storage = self.storages[operand].expect("an operand comes before its reader");
        let (len, width) = (own.iter().product::<usize>(), width(own));
        if is_flat {
            return Place { storage, width: 1, stride: usize::from(len > 1) };
        }
        let place = Place { storage, width, stride: if leading(own) == rows { width } else { 0 } };
        let is_short = (2..SHORT_ROW).contains(&width) && self.pass.rows >= SHORT_ROW;
        if leading(own) == rows || (len == width && !is_short) {
            return place;
        }
        let (sizes, mut stride) = (leading(own).iter().rev().chain(std::iter::repeat(&1)), width);
        let axes = rows.iter().rev().zip(sizes).map(|(&size, &own)| {
            stride *= own;
            (size, if own == 1 { 0 } else { stride / own })
        });
        let action = Action::Spread(axes.collect());
        // The result gets a register of its own, since a register that is the same for every block
        // is filled only once.
        let to = Place { storage: Storage::Register(self.pass.registers), width, stride: width };
        self.pass.registers += width;
        self.pass.instructions.push(Instruction {
            action,
            from: Place { stride: len - width, ..place },
            to,
        });
        to
    }

    fn register(&mut self, width: usize) -> Storage {
        match self.free.iter().rposition(|&(_, room)| room == width) {
            Some(index) => self.free.remove(index).0,
            None => {
                self.pass.registers = self.pass.registers.saturating_add(width);
                Storage::Register(self.pass.registers - width)
            }
        }
    }

    fn release(&mut self, operand: Value, reader: Value, Place { storage, width, .. }: Place) {
        let is_dead = self.ends[operand] == reader && self.storages[operand] == Some(storage);
        if is_dead
            && matches!(storage, Storage::Register(_))
            && !self.free.contains(&(storage, width))
        {
            self.free.push((storage, width));
        }
    }
}
