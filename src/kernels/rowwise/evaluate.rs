//! Runs the passes of a [`RowwisePlan`].
#![allow(unsafe_code)]

use std::cell::RefCell;
use std::ops::Range;
use std::slice::{from_raw_parts, from_raw_parts_mut};

use smallvec::SmallVec;

use super::plan::{Action, Instruction, Pass, Place, RowwisePlan, Storage, TinyValues};
use super::{FusedRowwise, Term};
use crate::error::Result;
use crate::kernels::base::{Args, Context, Shared};
use crate::kernels::math::softmax_rows;
use crate::kernels::simd::Simd;
use crate::tensor::{DType, Tensor};

thread_local! {
    /// The registers. They are small and bounded, and like the stack count against no device.
    static REGISTERS: RefCell<Vec<f32>> = const { RefCell::new(Vec::new()) };
}

/// The floats in a cache line.
const LINE: usize = 16;

impl FusedRowwise {
    /// Puts the results in `tensors`, which is empty. `plan` must be the plan of these ops for
    /// these inputs.
    pub fn evaluate(
        &self,
        plan: &RowwisePlan,
        args: &Args,
        cx: &Context,
        tensors: &mut Vec<Tensor>,
    ) -> Result<()> {
        for shape in &plan.tensors {
            tensors.push(cx.allocate(DType::F32, shape)?);
        }
        let made: SmallVec<[_; 4]> =
            tensors.iter_mut().map(|tensor| Shared::new(tensor.words_mut())).collect();
        self.run_passes(plan, args, cx, &made)?;
        while tensors.len() > self.results.len() {
            tensors.pop().into_iter().for_each(|tensor| cx.release(tensor));
        }
        Ok(())
    }

    /// Like [`Self::evaluate`] for a [tiny](RowwisePlan::is_tiny) plan, whose values need no
    /// tensors.
    #[inline]
    pub fn evaluate_tiny(
        &self,
        plan: &RowwisePlan,
        args: &Args,
        cx: &Context,
        values: &mut TinyValues,
    ) -> Result<()> {
        assert!(plan.is_tiny());
        self.run_passes(plan, args, cx, &values.each_mut().map(|value| Shared::new(value)))
    }

    /// `made` has room for each of the plan's tensors.
    fn run_passes(
        &self,
        plan: &RowwisePlan,
        args: &Args,
        cx: &Context,
        made: &[Shared],
    ) -> Result<()> {
        for pass in &plan.passes {
            let runner = PassRunner { simd: cx.simd, rowwise: self, args, made, pass };
            match cx.chunks_for(pass.work) {
                1 => cx.spend(pass.work).map(|()| runner.rows(0..pass.rows))?,
                chunks => {
                    let len = pass.rows.div_ceil(chunks).next_multiple_of(pass.block);
                    cx.for_each(pass.rows.div_ceil(len), pass.work, &|chunk| {
                        runner.rows(chunk * len..pass.rows.min((chunk + 1) * len))
                    })?
                }
            }
        }
        Ok(())
    }
}

struct PassRunner<'a> {
    simd: Simd,
    rowwise: &'a FusedRowwise,
    args: &'a Args<'a>,
    made: &'a [Shared],
    pass: &'a Pass,
}

impl PassRunner<'_> {
    /// Computes some rows, which no other thread may have.
    fn rows(&self, rows: Range<usize>) {
        REGISTERS.with_borrow_mut(|registers| {
            let room = self.pass.registers * self.pass.block + LINE;
            if registers.len() < room {
                registers.resize(room, 0.0);
            }
            let start = registers.as_mut_ptr();
            let start = start.wrapping_add(start.align_offset(4 * LINE).min(LINE));
            let mut first = rows.start;
            while first < rows.end {
                let count = self.pass.block.min(rows.end - first);
                for instruction in &self.pass.instructions {
                    // SAFETY: the registers have room for a block, and the plan is for the tensors'
                    // shapes.
                    unsafe {
                        self.execute(instruction, start, first..first + count, first == rows.start)
                    };
                }
                first += count;
            }
        });
    }

    #[inline(always)]
    fn locate(&self, place: &Place, registers: *mut f32, row: usize) -> *mut f32 {
        let start = match place.storage {
            Storage::Register(before) => return registers.wrapping_add(before * self.pass.block),
            Storage::Tensor(index) => self.made[index].at(0),
            Storage::Input(index) => self.args[index].words::<f32>().as_ptr().cast_mut(),
            Storage::Constant(value) => match &self.rowwise.terms[value] {
                Term::Constant(tensor) => tensor.words::<f32>().as_ptr().cast_mut(),
                _ => unreachable!("only a constant lives there"),
            },
        };
        start.wrapping_add(row * place.stride)
    }

    /// # Safety
    /// The instruction's places must hold these rows, and no other thread may touch those it
    /// writes.
    #[inline(always)]
    unsafe fn execute(
        &self,
        instruction: &Instruction,
        registers: *mut f32,
        rows: Range<usize>,
        is_first: bool,
    ) {
        let (Instruction { action, from, to }, simd, count) = (instruction, self.simd, rows.len());
        let [source, target] = [from, to].map(|place| self.locate(place, registers, rows.start));
        let (width, len) = (to.width, count * to.width);
        // SAFETY: the caller's promise. Only inputs and earlier values are read, and only an action
        // that works in place may share a register with one, and it makes no slice of its source.
        unsafe {
            if matches!(action, Action::Unary(_) | Action::Softmax) && source != target {
                target.copy_from_nonoverlapping(source, len);
            }
            let out = from_raw_parts_mut(target, len);
            match action {
                Action::Unary(activation) => activation.apply(simd, out),
                Action::Softmax => softmax_rows(simd, out, width),
                Action::Reduce(how) => {
                    how.of_rows(simd, from_raw_parts(source, count * from.width), out)
                }
                Action::Columns(first) => {
                    for row in 0..count {
                        let part = from_raw_parts(source.add(row * from.stride + first), width);
                        out[row * width..][..width].copy_from_slice(part);
                    }
                }
                Action::Binary(it, right) => {
                    let other = self.locate(right, registers, rows.start);
                    let in_one_run = |place: &Place| match (place.width, place.stride) {
                        (1, 0) => Some(1),
                        (_, stride) => (stride == width).then_some(len),
                    };
                    if let Some((a, b)) = in_one_run(from).zip(in_one_run(right)) {
                        return (it.run)(
                            simd,
                            from_raw_parts(source, a),
                            from_raw_parts(other, b),
                            out,
                        );
                    }
                    for row in 0..count {
                        let a = from_raw_parts(source.add(row * from.stride), from.width);
                        let b = from_raw_parts(other.add(row * right.stride), right.width);
                        (it.run)(simd, a, b, &mut out[row * width..][..width]);
                    }
                }
                Action::Spread(_) if from.stride == 0 && !is_first => {}
                Action::Spread(axes) => spread(self.locate(from, registers, 0), axes, rows, out),
            }
        }
    }
}

/// # Safety
/// `from` must have a row wherever the axes lead.
unsafe fn spread(from: *const f32, axes: &[(usize, usize)], rows: Range<usize>, out: &mut [f32]) {
    let (width, (size, stride)) = (out.len() / rows.len(), axes[0]);
    let (mut start, mut index) = (0, size);
    for (out, row) in out.chunks_exact_mut(width).zip(rows) {
        if index == size {
            let carry =
                |(start, rest), &(size, stride)| (start + rest % size * stride, rest / size);
            (start, index) = (axes[1..].iter().fold((0, row / size), carry).0, row % size);
        }
        // SAFETY: the caller's promise.
        out.copy_from_slice(unsafe { from_raw_parts(from.add(start + index * stride), width) });
        index += 1;
    }
}
