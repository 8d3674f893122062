//! `MatMul` and `BatchMatMul`.

use std::borrow::Cow;

use smallvec::SmallVec;

use super::{Axes, Batch, BatchedProduct, ElementRun, Epilogue, Matrices, Packed, Rows, multiply};
use crate::error::{Result, bail, ensure};
use crate::graph::RowRule;
use crate::kernels::array::transpose;
use crate::kernels::base::{Context, Registry, Setup, Walk, broadcast_shape, kernel, same_dtype};
use crate::kernels::math::{ADD, SUB, complex};
use crate::tensor::{DType, Shape, Tensor};

const OPS: [&str; 4] = ["MatMul", "BatchMatMul", "BatchMatMulV2", "BatchMatMulV3"];

pub fn register(ops: &mut Registry) {
    for name in OPS {
        ops.add(name, 2, |setup| {
            let matmul = MatMul::parse(setup)?;
            // Only the third version can have a result of another dtype than its inputs.
            let result: Option<DType> = setup.node.attrs.optional("Tout")?;
            let is_complex = |name| setup.node.attrs.get(name).is_ok_and(DType::is_complex);
            let narrows = !is_complex("Tout") && (is_complex("Ta") || is_complex("Tb"));
            ensure!(!narrows, Unimplemented, "a real product of complex matrices is not supported");
            kernel(move |args, cx| match result {
                Some(dtype) => matmul.apply(
                    cx,
                    &cx.cast(args[0].clone(), dtype)?,
                    &cx.cast(args[1].clone(), dtype)?,
                ),
                None => matmul.apply(cx, &args[0], &args[1]),
            })
        })
        .hints(&["grad_a", "grad_b", "grad_x", "grad_y"])
        .keeps_rows_apart(RowRule::MatMul)
        .heavy();
    }
}

#[derive(Clone, Copy)]
pub struct MatMul {
    pub batched: bool,
    pub transpose_left: bool,
    pub transpose_right: bool,
}

impl MatMul {
    pub fn implements(op: &str) -> bool {
        OPS.contains(&op)
    }

    pub fn parse(setup: &Setup) -> Result<Self> {
        let batched = setup.node.op != "MatMul";
        let [left, right] =
            if batched { ["adj_x", "adj_y"] } else { ["transpose_a", "transpose_b"] };
        Ok(Self {
            batched,
            transpose_left: setup.get_or(left, false)?,
            transpose_right: setup.get_or(right, false)?,
        })
    }

    pub fn apply(&self, cx: &Context, left: &Tensor, right: &Tensor) -> Result<Tensor> {
        same_dtype(left, right)?;
        if left.dtype().is_complex() {
            return self.apply_complex(cx, left, right);
        }
        let (dtype, left, right) = (left.dtype(), &*cx.widen(left)?, &*cx.widen(right)?);
        if let Some(out) = self.batched.then(|| self.as_batched().apply(cx, left, right)).flatten()
        {
            return cx.cast(out?, dtype);
        }
        let packed = self.pack(cx, right)?;
        let out = self.apply_packed(cx, left, right.shape(), &packed, Epilogue::default())?;
        cx.release(packed.data);
        cx.cast(out, dtype)
    }

    pub fn as_batched(&self) -> BatchedProduct {
        let [left, right, result] = [self.transpose_left, self.transpose_right, false]
            .map(|is_transposed| Axes::Natural { is_transposed });
        BatchedProduct { left, right, result, broadcasts: true }
    }

    fn apply_complex(&self, cx: &Context, left: &Tensor, right: &Tensor) -> Result<Tensor> {
        // The batched ops take adjoints where the plain one takes transposes.
        let parts = |x, transposed| match self.batched && transposed {
            true => complex::split(cx, &complex::conjugate(cx, x)?),
            false => complex::split(cx, x),
        };
        let ([a, b], [c, d]) =
            (parts(left, self.transpose_left)?, parts(right, self.transpose_right)?);
        let real = SUB.apply(cx, &self.apply(cx, &a, &c)?, &self.apply(cx, &b, &d)?)?;
        let imaginary = ADD.apply(cx, &self.apply(cx, &a, &d)?, &self.apply(cx, &b, &c)?)?;
        complex::join(cx, &real, &imaginary)
    }

    /// The batch shape, rows and columns of an operand.
    pub fn split<'s>(
        &self,
        shape: &'s [usize],
        transposed: bool,
    ) -> Result<(&'s [usize], usize, usize)> {
        match shape.split_last_chunk() {
            Some((batch, &[rows, columns])) if self.batched || batch.is_empty() => {
                Ok(if transposed { (batch, columns, rows) } else { (batch, rows, columns) })
            }
            _ => bail!(InvalidArgument, "shape {shape:?} is not that of a matrix"),
        }
    }

    pub fn pack(&self, cx: &Context, right: &Tensor) -> Result<Packed> {
        let (batch, depth, columns) = self.split(right.shape(), self.transpose_right)?;
        Packed::new(
            cx,
            right,
            Matrices::stacked(batch.iter().product(), depth, columns, self.transpose_right),
            depth,
        )
    }

    pub fn apply_packed(
        &self,
        cx: &Context,
        left: &Tensor,
        right_shape: &[usize],
        right: &Packed,
        epilogue: Epilogue,
    ) -> Result<Tensor> {
        let dtype = right.result_dtype(left)?;
        let (left_batch, rows, depth) = self.split(left.shape(), self.transpose_left)?;
        let (right_batch, right_depth, columns) = self.split(right_shape, self.transpose_right)?;
        ensure!(
            depth == right_depth,
            "cannot multiply a {rows}x{depth} matrix by a {right_depth}x{columns} one"
        );
        let batch = broadcast_shape(left_batch, right_batch)?;
        let shape: Shape = batch.iter().copied().chain([rows, columns]).collect();
        epilogue.produce(cx, dtype, &shape, |out, epilogue| {
            let mut left = Cow::Borrowed(left);
            if self.transpose_left {
                let last = left.rank() - 1;
                left = Cow::Owned(transpose(
                    cx,
                    &left,
                    &(0..last - 1).chain([last, last - 1]).collect::<Shape>(),
                )?);
            }
            let count: usize = batch.iter().product();
            let mut pairs = SmallVec::<[(usize, usize); 1]>::new();
            // Against a single right matrix, the left ones are one tall matrix.
            let height = if right.count == 1 { count * rows } else { rows };
            if right.count == 1 {
                pairs.push((0, 0));
            } else {
                let walk = Walk::broadcast(&batch, [left_batch, right_batch]);
                walk.for_each_run(0, count, |offsets, place| {
                    let at = |side: usize, step: usize| {
                        offsets[side] as usize + step * walk.inner.1[side] as usize
                    };
                    pairs.extend(
                        (0..place.len()).map(|step| (at(0, step) * rows * depth, at(1, step))),
                    );
                });
            }
            let run = [ElementRun { offset: 0, len: depth }];
            let rows = Rows::matrix(&left, height, &run);
            multiply(cx, &rows, right, Batch::Stacked(&pairs), out, epilogue)
        })
    }
}
