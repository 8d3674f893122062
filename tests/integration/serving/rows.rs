//! Calls are joined only where that cannot change their results.

use std::ops::Range;
use std::time::Duration;

use futures::future::join_all;
use tensorcast::builder::{FunctionBuilder, Value};
use tensorcast::testkit::{Sim, Simulation};
use tensorcast::{Batching, Code, Element, Function, Runtime, Tensor};

use super::batching::{occupy, runs};
use crate::support::*;

type F = FunctionBuilder;
type X = Value<f32>;

fn ints(f: &mut F, values: &[i32]) -> Value<i32> {
    f.constant(Tensor::from(values.to_vec()))
}

fn with(f: &mut F, op: &str, x: X, values: &[i32]) -> X {
    let values = ints(f, values);
    f.op(op, (x, values)).output()
}

fn along(f: &mut F, op: &str, x: X, axis: i32) -> X {
    let axis = f.scalar(axis);
    f.op(op, (x, axis)).output()
}

fn flip(f: &mut F, x: X) -> X {
    with(f, "Transpose", x, &[1, 0])
}

fn slice(f: &mut F, x: X, [begin, end, step]: [&[i32]; 3], masks: &[(&str, i64)]) -> X {
    let inputs = (x, ints(f, begin), ints(f, end), ints(f, step));
    masks
        .iter()
        .fold(f.op("StridedSlice", inputs), |op, &(name, mask)| op.attr(name, mask))
        .output()
}

fn gather(f: &mut F, x: X, indices: Value<i32>, axis: i32, paired: i64) -> X {
    let axis = f.scalar(axis);
    f.op("GatherV2", (x, indices, axis)).attr("batch_dims", paired).output()
}

fn zeros(f: &mut F, x: X) -> Value<i32> {
    let zeros: X = f.op("ZerosLike", x).output();
    f.cast(zeros)
}

/// The shape of `x`, times these.
fn shape(f: &mut F, x: X, factors: &[i32]) -> Value<i32> {
    let (shape, factors) = (f.op("Shape", x).output(), ints(f, factors));
    f.mul(shape, factors)
}

fn count(f: &mut F, x: X) -> Value<i32> {
    f.op("Size", x).output()
}

fn einsum(f: &mut F, x: X, equation: &str) -> X {
    f.op("Einsum", (x, x)).attr("equation", equation).attr("N", 2i64).output()
}

/// Each takes a matrix with four columns.
const SEPARATE: &[fn(&mut F, X) -> X] = &[
    |f, x| f.op("Softmax", x).output(),
    |f, x| along(f, "Mean", x, 1),
    |f, x| along(f, "Cumsum", x, -1),
    |f, x| with(f, "Reshape", x, &[-1, 2]),
    |f, x| with(f, "Tile", x, &[1, 2]),
    |f, x| einsum(f, x, "bi,bj->bij"),
    |f, x| slice(f, x, [&[0, 1], &[0, 3], &[1, 1]], &[("ellipsis_mask", 1)]),
    |f, _| f.constant(Tensor::from(vec![1f32, 2.0])),
    |f, x| {
        let columns = flip(f, x);
        let sums = along(f, "Cumsum", columns, 0);
        flip(f, sums)
    },
    |f, x| {
        let indices = zeros(f, x);
        gather(f, x, indices, 1, 1)
    },
    |f, x| {
        let (sizes, one) = (shape(f, x, &[1, 3]), f.scalar(1f32));
        f.op("Fill", (sizes, one)).output()
    },
    |f, x| {
        let (zero, one, three) = (f.scalar(0i32), f.scalar(1), f.scalar(3));
        let step = |f: &mut F, (turn, x)| (f.add(turn, one), f.add(x, x));
        f.while_loop((zero, x), |f, (turn, _)| f.less(turn, three), step).1
    },
];

/// Nearly all of these give as many rows as they get, so no look at the shapes would catch them.
const MIXING: &[fn(&mut F, X) -> X] = &[
    |f, x| along(f, "Sum", x, 0),
    |f, x| along(f, "Cumsum", x, -2),
    |f, x| with(f, "ReverseV2", x, &[0]),
    |f, x| with(f, "Tile", x, &[2, 1]),
    |f, x| einsum(f, x, "bi,cj->bj"),
    |f, x| flip(f, x),
    |f, x| slice(f, x, [&[0], &[0], &[-1]], &[("begin_mask", 1), ("end_mask", 1)]),
    |f, x| slice(f, x, [&[0], &[3], &[1]], &[]),
    |f, x| {
        let mean = along(f, "Mean", x, 0);
        f.sub(x, mean)
    },
    |f, x| {
        let columns = flip(f, x);
        let soft = f.op("Softmax", columns).output();
        flip(f, soft)
    },
    |f, x| {
        let columns = flip(f, x);
        with(f, "Reshape", columns, &[-1, 4])
    },
    |f, x| {
        let columns = flip(f, x);
        let pairs = f.matmul(x, columns);
        f.matmul(pairs, x)
    },
    |f, x| {
        let indices = zeros(f, x);
        gather(f, x, indices, 0, 0)
    },
    |f, x| {
        let axis = f.scalar(0i32);
        f.op("ConcatV2", (x, x, axis)).output()
    },
    |f, x| {
        let count = count(f, x);
        let count = f.cast(count);
        f.mul(x, count)
    },
    |f, x| {
        let (count, many) = (count(f, x), f.scalar(12));
        let is_few = f.less(count, many);
        f.cond(is_few, |_| x, |f| f.add(x, x))
    },
    |f, x| {
        let table = Tensor::from_vec([9, 4], (0..36).map(|it| it as f32).collect()).unwrap();
        let inputs = (f.constant::<f32>(table), ints(f, &[0, 0]), shape(f, x, &[1, 1]));
        f.op("Slice", inputs).output()
    },
    |f, x| {
        let (images, ones) = (with(f, "Reshape", x, &[-1, 1, 1, 4]), Tensor::from(vec![1f32; 4]));
        let ones = f.constant::<f32>(ones);
        let inputs = vec![images, ones, ones, ones, ones];
        f.op("FusedBatchNormV3", inputs).attr("is_training", true).finish().output(0)
    },
];

/// Whether the calls ran as one. Either way, each must get what it gets by itself.
async fn are_joined(sim: &Sim, runtime: &Runtime, plain: &Function, inputs: &[Tensor]) -> bool {
    let batched = plain.batched(Batching::up_to(64)).await.unwrap();
    let _other = occupy(sim, runtime).await;
    let call = |function: &Function| {
        join_all(inputs.iter().map(|input| function.call_positional([input.clone()])))
    };
    // The first calls of a shape that is not declared only set off its proof.
    call(&batched).await;
    sim.sleep(Duration::from_millis(1)).await;
    let before = runs(sim);
    let (together, taken) = (call(&batched).await, runs(sim) - before);
    for (got, alone) in together.into_iter().zip(call(plain).await) {
        for (got, alone) in got.unwrap().into_vec().iter().zip(&alone.unwrap().into_vec()) {
            compare(got, alone, 1e-5).unwrap();
        }
    }
    taken == 1
}

/// Calls of one, two and three rows.
fn calls_of(row: &[usize]) -> [Tensor; 3] {
    let mut random = fastrand::Rng::with_seed(1);
    [1, 2, 3].map(|rows| {
        let values = (0..rows * row.iter().product::<usize>()).map(|_| random.f32());
        Tensor::from_vec([&[rows], row].concat(), values.collect()).unwrap()
    })
}

#[test]
fn a_function_is_batched_exactly_if_it_keeps_its_rows_apart() {
    Simulation::new().run(async |sim, runtime| {
        for (cases, expected) in [(SEPARATE, true), (MIXING, false)] {
            for (index, write) in cases.iter().enumerate() {
                let (mut f, library) = (F::new("f"), runtime.new_library());
                let x = f.input("x");
                let y = write(&mut f, x);
                f.output("y", y);
                library.add(f.finish().unwrap()).unwrap();
                let function = library.instantiate("f").await.unwrap();
                let joined = are_joined(&sim, &runtime, &function, &calls_of(&[4])).await;
                assert_eq!(joined, expected, "case {index}");
            }
        }
    });
}

#[test]
fn keras_models_with_convolutions_attention_and_an_lstm_are_batched() {
    Simulation::new().run(async |sim, runtime| {
        for (path, row) in [
            (fixture("models/layers"), &[8, 8, 3][..]),
            (in_project("examples/digits/model"), &[8, 8]),
        ] {
            for are_constant in [true, false] {
                let model = runtime.load(&path).constant_variables(are_constant).await.unwrap();
                let function = model.default_signature().unwrap();
                assert!(are_joined(&sim, &runtime, &function, &calls_of(row)).await, "{path:?}");
            }
        }
    });
}

/// Slices a tensor into calls of one row, two rows and the rest.
fn as_calls(all: &Tensor) -> Vec<Tensor> {
    fn cut<T: Element>(all: &Tensor, rows: Range<usize>) -> Option<Tensor> {
        let (len, shape) =
            (all.len() / all.shape()[0], [&[rows.len()], &all.shape()[1..]].concat());
        Tensor::from_vec(
            shape,
            all.as_slice::<T>().ok()?[rows.start * len..rows.end * len].to_vec(),
        )
        .ok()
    }
    let call = |rows: Range<usize>| {
        let strings = cut::<Vec<u8>>(all, rows.clone());
        strings.or_else(|| cut::<f32>(all, rows.clone())).or_else(|| cut::<i64>(all, rows)).unwrap()
    };
    [0..1, 1..3, 3..all.shape()[0]].map(call).into()
}

#[test]
fn models_that_decode_split_parse_or_quantize_are_batched() {
    Simulation::new().run(async |sim, runtime| {
        let model = runtime.load(fixture("models/preprocessing")).await.unwrap();
        let samples =
            model.signature("samples").unwrap().call_positional::<Tensor>([]).await.unwrap();
        let names = "jpeg letterbox word_sum first_words token_ids tf_idf characters examples \
            quantized checked bounded";
        for name in names.split(' ') {
            let function = model.signature(name).unwrap();
            let [inputs, expected] =
                ["x", "y"].map(|it| as_calls(&samples[&*format!("{name}_{it}")]));
            assert!(are_joined(&sim, &runtime, &function, &inputs).await, "{name}");
            for (input, expected) in inputs.into_iter().zip(expected) {
                let outputs = function.call_positional([input]).await.unwrap();
                compare(&outputs["y"], &expected, 1e-5).unwrap_or_else(|it| panic!("{name}: {it}"));
            }
        }
        for name in
            ["padded_to_longest", "running_sum", "row_numbers", "needs_a_positive", "sees_batch"]
        {
            let batched = model.signature(name).unwrap().batched(Batching::up_to(8)).await;
            assert_fails(batched, Code::FailedPrecondition, &["node", "assume_independent_rows"]);
        }
    });
}

#[test]
fn a_call_that_fails_an_assertion_or_a_decoder_fails_alone() {
    Simulation::new().run(async |sim, runtime| {
        let model = runtime.load(fixture("models/preprocessing")).await.unwrap();
        let samples =
            model.signature("samples").unwrap().call_positional::<Tensor>([]).await.unwrap();
        let too_large = Tensor::from_vec([1, 10], vec![200f32; 10]).unwrap();
        for (name, bad) in [
            ("checked", too_large.clone()),
            ("bounded", too_large),
            ("jpeg", vec![b"no image".to_vec()].into()),
        ] {
            let batched =
                model.signature(name).unwrap().batched(Batching::up_to(64)).await.unwrap();
            let _other = occupy(&sim, &runtime).await;
            let mut inputs = as_calls(&samples[&*format!("{name}_x")]);
            inputs.insert(1, bad);
            let results =
                join_all(inputs.into_iter().map(|it| batched.call_positional([it]))).await;
            assert_eq!(
                Vec::from_iter(results.iter().map(Result::is_ok)),
                [true, false, true, true]
            );
        }
    });
}
