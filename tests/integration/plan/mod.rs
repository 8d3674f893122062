//! Clusters, the cost model, automatic placement and traces.

#[cfg(feature = "testkit")]
mod automatic;
mod cluster;
mod cost;
mod live;

use tensorcast::builder::{FunctionBuilder, Value};
use tensorcast::plan::{Plan, PlannedOp};
use tensorcast::{DType, Instantiate, Runtime, Tensor};

type Float = Value<f32>;

/// A function from `x` to `y`, in a library of its own.
pub fn define(
    runtime: &Runtime,
    write: impl FnOnce(&mut FunctionBuilder, Float) -> Float,
) -> Instantiate {
    let (library, mut f) = (runtime.new_library(), FunctionBuilder::new("f"));
    let x = f.input("x");
    let y = write(&mut f, x);
    f.output("y", y);
    library.add(f.finish().unwrap()).unwrap();
    library.instantiate("f")
}

fn ones(rows: usize, columns: usize) -> [(&'static str, Tensor); 1] {
    [("x", Tensor::from_vec([rows, columns], vec![1f32; rows * columns]).unwrap())]
}

/// Multiplies by a square matrix of `width`, which turns a row of ones into a row of `gain`.
fn dense(f: &mut FunctionBuilder, name: &str, x: Float, width: usize, gain: f32) -> Float {
    let matrix = Tensor::from_vec([width; 2], vec![gain / width as f32; width * width]).unwrap();
    let matrix: Float = f.constant(matrix);
    f.op("MatMul", (x, matrix)).attr("T", DType::F32).name(name).output()
}

#[track_caller]
fn op<'a>(plan: &'a Plan, name: &str) -> &'a PlannedOp {
    plan.ops.iter().find(|op| op.name == name).unwrap_or_else(|| panic!("no {name} in {plan:#?}"))
}
