//! Each kernel with some of its inputs and attributes changed at random. `ODD_ROUNDS` in the
//! environment asks for a longer search.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::panic::{AssertUnwindSafe, catch_unwind};

use fastrand::Rng;

use super::Bench;
use crate::error::Code;
use crate::graph::{Attr, Node};
use crate::tensor::{Arena, DType, Memory, Tensor};

const INTEGERS: [i64; 13] =
    [0, 1, 2, 3, 7, -1, -2, 1 << 16, (1 << 31) - 1, -(1 << 31), 1 << 40, i64::MAX, i64::MIN];
const FLOATS: [f32; 7] = [0.0, -1.0, 1e-30, 1e30, -1e30, f32::INFINITY, f32::NAN];
const DTYPES: [DType; 9] = {
    use DType::*;
    [F16, F32, F64, I8, I32, I64, U64, Bool, Complex64]
};

fn pick<T: Copy>(rng: &mut Rng, options: &[T]) -> T {
    options[rng.usize(..options.len())]
}

fn odd_shape(rng: &mut Rng, x: &Tensor) -> Option<Tensor> {
    let (mut shape, axis) = (x.shape().to_vec(), rng.usize(..=x.rank()));
    match (rng.u8(..4), shape.get(axis)) {
        (0, Some(_)) => drop(shape.remove(axis)),
        (1 | 2, Some(&size)) => shape[axis] = pick(rng, &[0, 0, 1, size / 2, size + 1]),
        _ => shape.insert(axis, rng.usize(..3)),
    }
    if shape.contains(&0) && rng.bool() {
        shape.iter_mut().filter(|size| **size > 0).take(1).for_each(|size| *size = 1 << 40);
    }
    x.view(0, &shape).or_else(|_| Tensor::zeros(x.dtype(), &shape)).ok()
}

fn odd_value(rng: &mut Rng, x: &Tensor) -> Option<Tensor> {
    let at = (!x.is_empty()).then(|| rng.usize(..x.len()))?;
    let changed = if x.dtype() == DType::String {
        let mut texts = x.words::<Vec<u8>>().to_vec();
        let (place, added) = (rng.usize(..=texts[at].len()), [rng.u8(..)]);
        let end = (place + pick(rng, &[0, 1, 1, 1 << 20])).min(texts[at].len());
        texts[at].splice(place..end, added.into_iter().take(rng.usize(..4)));
        Tensor::from(texts)
    } else if x.dtype().is_integer() {
        let mut values = x.cast(DType::I64).ok()?.words::<i64>().to_vec();
        values[at] = pick(rng, &INTEGERS);
        Tensor::from(values)
    } else {
        let mut values = x.cast(DType::F32).ok()?.words::<f32>().to_vec();
        values[at] = pick(rng, &FLOATS);
        Tensor::from(values)
    };
    changed.cast(x.dtype()).ok()?.reshape(x.shape()).ok()
}

fn odd_attribute(rng: &mut Rng, attr: &mut Attr) {
    match attr {
        Attr::Int(value) => *value = pick(rng, &INTEGERS),
        Attr::Float(value) => *value = pick(rng, &FLOATS),
        Attr::Bool(value) => *value = !*value,
        Attr::Type(number) => *number = pick(rng, &[1, 2, 3, 4, 7, 8, 9, 10, 19, 21]),
        Attr::Bytes(text) => text.truncate(rng.usize(..=text.len())),
        Attr::List(items) if items.is_empty() || rng.u8(..4) == 0 => drop(items.pop()),
        Attr::List(items) => {
            let at = rng.usize(..items.len());
            odd_attribute(rng, &mut items[at])
        }
        _ => {}
    }
}

fn change(rng: &mut Rng, node: &mut Node, inputs: &mut [Tensor]) -> Option<()> {
    let (at, dtype) = (rng.usize(..inputs.len()), pick(rng, &DTYPES));
    match rng.u8(..12) {
        0..3 => inputs[at] = odd_shape(rng, &inputs[at])?,
        3..7 => inputs[at] = odd_value(rng, &inputs[at])?,
        7 => inputs[at] = inputs[at].cast(dtype).ok()?,
        8 => inputs[at] = Tensor::zeros(DType::String, inputs[at].shape()).ok()?,
        9 => {
            let (old, rank) = (inputs[at].clone(), inputs[at].rank());
            let new = odd_shape(rng, &old).filter(|new| new.rank() == rank)?;
            let cse = inputs.iter_mut().filter(|x| x.summary() == old.summary());
            cse.for_each(|twin| *twin = new.clone());
        }
        _ => {
            let attrs = Vec::from_iter(node.attrs.iter());
            let (name, mut attr) = rng.choice(attrs).map(|(a, b)| (a.to_owned(), b.clone()))?;
            odd_attribute(rng, &mut attr);
            node.attrs.set(&name, attr);
        }
    }
    Some(())
}

#[test]
fn odd_inputs_and_attributes_never_make_a_kernel_panic() {
    let rounds = std::env::var("ODD_ROUNDS").map_or(3, |rounds| rounds.parse().unwrap());
    let (bench, state) = (Bench::new(), RefCell::new((Rng::with_seed(rounds), BTreeMap::new())));
    bench.for_each_call(|node, _, inputs| {
        let is_small = inputs.iter().map(Tensor::len).sum::<usize>() < 2000;
        if inputs.is_empty()
            || !is_small
            || matches!(&*node.op, "Identity" | "PlaceholderWithDefault")
        {
            return;
        }
        let ((rng, faults), op) = (&mut *state.borrow_mut(), bench.ops.get(&node.op).unwrap());
        for _ in 0..rounds {
            let (mut node, mut inputs) = (node.clone(), inputs.to_vec());
            (0..rng.u8(1..4)).for_each(|_| _ = change(rng, &mut node, &mut inputs));
            let mut arena = Arena::new(Memory::new("the test".to_owned(), Some(16 << 20)));
            let outcome = catch_unwind(AssertUnwindSafe(|| {
                node.outputs = op.output_count(&node.attrs, inputs.len())?;
                bench.attempt(&op.build(&node, None)?, &inputs, &mut arena, 1 << 20).0
            }));
            if outcome.map_or(true, |run| run.is_err_and(|error| error.code() == Code::Internal)) {
                let shown = |x: &Tensor| if x.is_empty() { x.summary() } else { format!("{x:?}") };
                let inputs = Vec::from_iter(inputs.iter().map(shown));
                faults.insert(node.op.clone(), format!("{:?} {inputs:?}", node.attrs));
            }
        }
    });
    let faults = state.into_inner().1;
    assert!(faults.is_empty(), "{faults:#?}");
}
