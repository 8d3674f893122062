//! Reads that come in the middle of a write.

use std::any::Any;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::thread;

use super::access::{SHORT_WORK, read_with_patch};
use super::table::Table;
use super::update::RowPatch;
use crate::error::Result;
use crate::graph::{Attr, Node, Port, encode_dtype};
use crate::kernels::base::{Context, IsCancelled, Registry};
use crate::kernels::simd::Simd;
use crate::pool::ComputePool;
use crate::tensor::{Arena, DType, Memory, Tensor, Variable};

const ROWS: usize = 20_000;
const WIDTH: usize = 32;
const ROUNDS: usize = 8;

/// One variable or table, and the ops on it.
struct Cell {
    ops: Registry,
    threads: ComputePool,
    variable: Arc<Variable>,
    dtype: DType,
}

impl Cell {
    fn new(value: Option<Tensor>) -> Self {
        let variable = Variable::unassigned("v");
        let dtype = value.as_ref().map_or(DType::I64, Tensor::dtype);
        variable.replace(value);
        Self { ops: Registry::builtin(), threads: ComputePool::new(1).unwrap(), variable, dtype }
    }

    fn run(&self, op: &str, inputs: Vec<Tensor>, adjust: impl Fn(Context) -> Context) -> Tensor {
        self.try_run(op, inputs, None, adjust).unwrap()
    }

    fn try_run(
        &self,
        op: &str,
        inputs: Vec<Tensor>,
        on_poll: Option<&IsCancelled>,
        adjust: impl Fn(Context) -> Context,
    ) -> Result<Tensor> {
        let mut node = Node::new("n", op, &vec![Port::first(0); inputs.len()]);
        for name in ["dtype", "key_dtype", "value_dtype"] {
            node.attrs.set(name, Attr::Type(encode_dtype(self.dtype)));
        }
        let kernel = self.ops.find(op)?.build(&node, Some(&|_, _| Ok(self.variable.clone())))?;
        let (simd, arena) = (Simd::from_environment()?, &mut Arena::default());
        let cx = adjust(Context::new(simd, self.threads.pool(), arena).cancelled_by(on_poll));
        Ok(cx.call(&kernel, inputs)?.pop().unwrap_or_default())
    }

    fn handle(&self) -> Tensor {
        Tensor::from_opaque(DType::Resource, self.variable.clone())
    }

    /// Reads again and again while another thread makes [`ROUNDS`] writes.
    fn read_beside(&self, write: impl Fn(usize) + Send, read: impl Fn()) {
        thread::scope(|scope| {
            let writer = scope.spawn(move || (1..=ROUNDS).for_each(write));
            while !writer.is_finished() {
                read();
            }
        });
    }

    /// Leaves the contents as a long write has them before it has copied anything in.
    fn publish(&self, patch: impl Any + Send + Sync) {
        self.variable.contents.write().patch = Some(Arc::new(patch));
    }
}

fn filled(shape: &[usize], value: f32) -> Tensor {
    Tensor::from_vec(shape, vec![value; shape.iter().product()]).unwrap()
}

#[test]
fn a_handler_reads_the_old_value_in_the_middle_of_a_long_write() {
    const LEN: usize = 1 << 20;
    let (ones, [first, next]) = (filled(&[1, LEN], 1.0), [0, 1].map(|at| Tensor::from(vec![at])));
    for (op, operands) in [
        ("AssignAddVariableOp", vec![ones.clone()]),
        ("ResourceApplyGradientDescent", vec![Tensor::scalar(-1f32), ones.clone()]),
        ("ResourceScatterAdd", vec![first.clone(), ones.clone()]),
        ("ResourceStridedSliceAssign", vec![first, next.clone(), next, Tensor::scalar(1f32)]),
    ] {
        let (cell, reads) = (Cell::new(Some(filled(&[1, LEN], 0.0))), AtomicUsize::new(0));
        let read = || cell.run("ReadVariableOp", vec![cell.handle()], |cx| cx.brief(1000));
        let on_poll = || {
            assert_eq!(read(), filled(&[1, LEN], 0.0), "{op}");
            reads.fetch_add(cell.variable.writer.is_locked().into(), SeqCst);
            false
        };
        let inputs = [&[cell.handle()], &operands[..]].concat();
        cell.try_run(op, inputs, Some(&on_poll), |cx| cx).unwrap();
        assert!(reads.into_inner() > 0, "{op} never polled");
        assert_eq!(read(), ones, "{op}");
    }
}

#[test]
fn a_handler_leaves_a_write_to_a_compute_thread_rather_than_wait_for_another() {
    let cell = Cell::new(Some(Tensor::scalar(1f32)));
    let _writer = cell.variable.writer.lock();
    let inputs = || vec![cell.handle(), Tensor::scalar(2f32)];
    let brief = cell.try_run("AssignAddVariableOp", inputs(), None, |cx| cx.brief(1000));
    assert!(brief.unwrap_err().message().contains("allowance"));
    let long = cell.try_run("AssignAddVariableOp", inputs(), Some(&|| true), |cx| cx);
    assert!(long.unwrap_err().message().contains("stopped"));
    assert_eq!(cell.variable.get(), Some(Tensor::scalar(1f32)));
}

#[test]
fn a_gather_sees_all_of_a_long_scatter_or_none() {
    let cell = Cell::new(Some(filled(&[ROWS, WIDTH], 0.0)));
    let even = Tensor::from(Vec::from_iter((0..ROWS as i32).step_by(2)));
    let ones = filled(&[ROWS / 2, WIDTH], 1.0);
    let scatter = |_| {
        cell.run("ResourceScatterAdd", vec![cell.handle(), even.clone(), ones.clone()], |cx| cx);
    };
    cell.read_beside(scatter, || {
        let indices = Tensor::from(vec![0, ROWS as i32 - 2, 1]);
        let rows = cell.run("ResourceGather", vec![cell.handle(), indices], |cx| cx);
        let (written, other) = rows.words::<f32>().split_at(2 * WIDTH);
        assert!(written.iter().all(|&it| it == written[0]) && other == [0.0; WIDTH], "{rows}");
    });
    let expected = (0..ROWS * WIDTH).map(|at| (ROUNDS * (1 - at / WIDTH % 2)) as f32);
    assert!(cell.variable.get().unwrap().words::<f32>().iter().copied().eq(expected));
}

#[test]
fn a_lookup_sees_all_of_a_long_insertion_or_removal_or_none() {
    const KEYS: i64 = SHORT_WORK as i64 / 8;
    let cell = Cell::new(None);
    let table = cell.run("MutableHashTableV2", vec![], |cx| cx);
    let (keys, insert) = (Tensor::from(Vec::from_iter(0..KEYS)), "LookupTableInsertV2");
    cell.run(insert, vec![table.clone(), Tensor::scalar(-1i64), Tensor::scalar(7i64)], |cx| cx);
    for removes in [false, true] {
        let write = |round: usize| {
            let values = Tensor::from(vec![round as i64; KEYS as usize]);
            cell.run(insert, vec![table.clone(), keys.clone(), values], |cx| cx);
            if removes {
                cell.run("LookupTableRemoveV2", vec![table.clone(), keys.clone()], |cx| cx);
            }
        };
        let find = || {
            let inputs = vec![table.clone(), vec![0, KEYS - 1, -1].into(), Tensor::scalar(0i64)];
            cell.run("LookupTableFindV2", inputs, |cx| cx).words::<i64>().to_vec()
        };
        cell.read_beside(write, || {
            let found = find();
            assert!(found[0] == found[1] && found[2] == 7, "{found:?}");
            let size = cell.run("LookupTableSizeV2", vec![table.clone()], |cx| cx);
            assert!([1, KEYS + 1].contains(&size.integer().unwrap()), "{size}");
        });
        let last = if removes { 0 } else { ROUNDS as i64 };
        assert_eq!(find(), [last, last, 7]);
    }
}

#[test]
fn a_handler_gathers_through_a_patch_and_leaves_a_whole_read_to_a_compute_thread() {
    let cell = Cell::new(Some(filled(&[3, 2], 0.0)));
    // The patch has single elements, as that of a scatter with two indices does.
    cell.publish(RowPatch { rows: [5, 0].into(), width: 1, values: vec![7f32, 8.0].into() });
    let _patching = cell.variable.patching.lock();
    let inputs = vec![cell.handle(), vec![2, 1, 0].into()];
    let gathered = cell.run("ResourceGather", inputs, |cx| cx.brief(1000));
    assert_eq!(gathered.words::<f32>(), [0.0, 7.0, 0.0, 0.0, 8.0, 0.0]);
    let whole = cell.try_run("ReadVariableOp", vec![cell.handle()], None, |cx| cx.brief(1000));
    assert!(whole.unwrap_err().message().contains("allowance"));
}

#[test]
fn a_handler_looks_up_through_a_patch() {
    let (cell, memory) = (Cell::new(None), Memory::budget(1 << 20));
    let table = cell.run("MutableHashTableV2", vec![], |cx| cx);
    let inputs = vec![table.clone(), vec![1i64, 2].into(), vec![10i64, 20].into()];
    cell.run("LookupTableInsertV2", inputs, |cx| cx);
    let (old, keys) = (cell.variable.get().unwrap(), Tensor::from(vec![2i64, 3]));
    let inserted = Some(Tensor::from(vec![21i64, 31]));
    for (values, expected, len) in [(inserted, [10i64, 21, 31], 3i64), (None, [10, 0, 0], 1)] {
        let (old, reserve) = (old.opaque::<Table>().unwrap(), |it| memory.reserve(it as u64));
        cell.publish(old.patch(&keys, values.as_ref(), &reserve).unwrap());
        let inputs = vec![table.clone(), vec![1i64, 2, 3].into(), Tensor::scalar(0i64)];
        let found = cell.run("LookupTableFindV2", inputs, |cx| cx.brief(1000));
        let size = cell.run("LookupTableSizeV2", vec![table.clone()], |cx| cx.brief(1000));
        assert_eq!((found, size), (expected.to_vec().into(), Tensor::scalar(len)));
    }
}

#[test]
fn lookups_do_not_exclude_each_other() {
    let cell = Cell::new(None);
    let table = cell.run("MutableHashTableV2", vec![], |cx| cx);
    let [key, value] = [1i64, 5].map(Tensor::scalar);
    cell.run("LookupTableInsertV2", vec![table.clone(), key.clone(), value.clone()], |cx| cx);
    let (simd, arena) = (Simd::from_environment().unwrap(), &mut Arena::default());
    let cx = Context::new(simd, cell.threads.pool(), arena);
    let _another_lookup = read_with_patch(&cx, &cell.variable).unwrap();
    let inputs = vec![table, key, Tensor::scalar(0i64)];
    assert_eq!(cell.run("LookupTableFindV2", inputs, |cx| cx.brief(1000)), value);
}
