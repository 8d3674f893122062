//! Writes to a part of a variable or a tensor, which must not copy the rest.

use tensorcast::builder::{FunctionBuilder, Value, Variable};
use tensorcast::{DType, Runtime, Tensor};

use super::define;

const ROWS: i64 = 50;
const COLUMNS: i64 = 5000;

fn ones(f: &mut FunctionBuilder, one: Value<i64>) -> Value<i64> {
    let shape: Value<i64> = f.constant(vec![ROWS, COLUMNS].into());
    f.op("Fill", (shape, one)).output()
}

/// The begin, end and strides of a row.
fn bounds(f: &mut FunctionBuilder, row: Value<i64>) -> (Value<i64>, Value<i64>, Value<i64>) {
    let (begin, one) = (f.op("Pack", row).output(), f.constant(vec![1i64].into()));
    (begin, f.add(begin, one), one)
}

fn row_of(f: &mut FunctionBuilder, whole: Value<i64>, row: Value<i64>) -> Value<i64> {
    let (begin, end, strides) = bounds(f, row);
    f.op("StridedSlice", (whole, begin, end, strides)).output()
}

fn assign_row(f: &mut FunctionBuilder, v: Variable<i64>, row: Value<i64>, value: Value<i64>) {
    let (begin, end, strides) = bounds(f, row);
    f.op("ResourceStridedSliceAssign", (v, begin, end, strides, value)).finish();
}

fn total(f: &mut FunctionBuilder, whole: Value<i64>) -> Value<i64> {
    let axes: Value<i32> = f.constant(vec![0, 1].into());
    f.op("Sum", (whole, axes)).output()
}

/// Calls a function of 1, and checks that it never held two copies of the whole.
async fn without_a_copy(write: impl FnOnce(&mut FunctionBuilder, Value<i64>) -> Value<i64>) -> i64 {
    let runtime = Runtime::builder().threads(1).start().await.unwrap();
    let function = define(&runtime.new_library(), "update", write).await.unwrap();
    let outputs = function.call([("x", Tensor::scalar(1i64))]).await.unwrap();
    let peak = runtime.devices().lookup("CPU:0").unwrap().memory().peak() as i64;
    assert_eq!(peak / (8 * ROWS * COLUMNS), 1, "{peak} bytes");
    outputs["y"].as_slice().unwrap()[0]
}

/// The mean of a variable's columns' sums, after `turn` has had each row but the first, with the
/// one before. The variable starts as ones.
async fn after_each_row(turn: fn(&mut FunctionBuilder, Variable<i64>, [Value<i64>; 2])) -> i64 {
    let sum = without_a_copy(|f, one| {
        let (v, initial) = (f.existing_variable("v"), ones(f, one));
        f.assign(v, initial);
        let has_more = |f: &mut FunctionBuilder, (row, _)| {
            let rows = f.scalar(ROWS);
            f.less(row, rows)
        };
        f.while_loop((one, v), has_more, |f, (row, v)| {
            let one = f.scalar(1i64);
            let previous = f.sub(row, one);
            turn(f, v, [row, previous]);
            (f.add(row, one), v)
        });
        let whole = f.read(v);
        total(f, whole)
    });
    sum.await / COLUMNS
}

#[tokio::test]
async fn a_slice_of_a_variable_is_assigned_in_place() {
    let sum = after_each_row(|f, v, [row, _]| assign_row(f, v, row, row));
    assert_eq!(sum.await, 1 + (1..ROWS).sum::<i64>());
}

#[tokio::test]
async fn a_slice_that_is_read_does_not_hold_its_variable() {
    let sum = after_each_row(|f, v, [row, previous]| {
        let whole = f.read(v);
        let (value, indices) = (row_of(f, whole, previous), bounds(f, row).0);
        f.op("ResourceScatterAdd", (v, indices, value)).attr("dtype", DType::I64).finish();
    });
    assert_eq!(sum.await, (1..=ROWS).sum::<i64>());
}

#[tokio::test]
async fn a_slice_of_an_earlier_read_has_the_earlier_values() {
    let sum = after_each_row(|f, v, [row, previous]| {
        let (before, zero) = (f.read(v), f.scalar(0i64));
        assign_row(f, v, previous, zero);
        let [upper, lower] = [previous, row].map(|row| row_of(f, before, row));
        let both = f.add(upper, lower);
        assign_row(f, v, row, both);
    });
    assert_eq!(sum.await, ROWS);
}

#[tokio::test]
async fn a_tensor_that_a_loop_slices_is_updated_in_place() {
    let sum = without_a_copy(|f, one| {
        let has_more = |f: &mut FunctionBuilder, (row, _)| {
            let rows = f.scalar(ROWS);
            f.less(row, rows)
        };
        let initial = ones(f, one);
        let (_, whole) = f.while_loop((one, initial), has_more, |f, (row, whole)| {
            let one = f.scalar(1i64);
            let previous = f.sub(row, one);
            let (value, indices) = (row_of(f, whole, previous), bounds(f, row).0);
            (f.add(row, one), f.op("TensorScatterAdd", (whole, indices, value)).output())
        });
        total(f, whole)
    });
    assert_eq!(sum.await / COLUMNS, (1..=ROWS).sum::<i64>());
}

#[tokio::test]
async fn a_cache_that_a_loop_carries_is_updated_in_place() {
    let sum = without_a_copy(|f, one| {
        let has_more = |f: &mut FunctionBuilder, (row, _)| {
            let rows = f.scalar(ROWS);
            f.less(row, rows)
        };
        let initial = ones(f, one);
        let (_, cache) = f.while_loop((one, initial), has_more, |f, (row, cache)| {
            let (zero, one) = (f.scalar(0i64), f.scalar(1i64));
            let (previous, shape) = (f.sub(row, one), f.constant::<i64>(vec![1, COLUMNS].into()));
            let [from, to]: [Value<i64>; 2] =
                [previous, row].map(|at| f.op("Pack", (at, zero)).output());
            let value: Value<i64> = f.op("XlaDynamicSlice", (cache, from, shape)).output();
            let next = f.add(value, one);
            (f.add(row, one), f.op("XlaDynamicUpdateSlice", (cache, next, to)).output())
        });
        total(f, cache)
    });
    assert_eq!(sum.await / COLUMNS, (1..=ROWS).sum::<i64>());
}

#[tokio::test]
async fn strings_that_are_written_in_place_count_against_the_device() {
    let runtime = Runtime::builder().threads(1).memory_limit(16 << 20).start().await.unwrap();
    for op in ["ResourceStridedSliceAssign", "ResourceScatterUpdate"] {
        let (library, mut f) = (runtime.new_library(), FunctionBuilder::new("write"));
        let v: Variable<Vec<u8>> = f.variable("v", Tensor::zeros(DType::String, [100]).unwrap());
        let (row, text) = (f.input("row"), f.input::<Vec<u8>>("text"));
        let (begin, end, strides) = bounds(&mut f, row);
        match op {
            "ResourceScatterUpdate" => f.op(op, (v, begin, text)).finish(),
            _ => f.op(op, (v, begin, end, strides, text)).finish(),
        };
        f.output("row", row);
        library.add(f.finish().unwrap()).unwrap();
        let function = library.instantiate("write").await.unwrap();
        let memory = runtime.devices().lookup("CPU:0").unwrap().memory().clone();
        let megabytes_after = async |row: i64, len: usize| {
            let inputs = [("row", Tensor::scalar(row)), ("text", Tensor::scalar(vec![b'a'; len]))];
            function.call(inputs).await.map(|_| memory.used() >> 20).unwrap()
        };
        assert_eq!(megabytes_after(0, 1 << 20).await, 1);
        assert_eq!(megabytes_after(1, 2 << 20).await, 3);
        assert_eq!(megabytes_after(0, 0).await, 2);
        assert_eq!(megabytes_after(1, 0).await, 0);
    }
}
