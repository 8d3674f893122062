//! Ops whose work is far more than their tensors' size, and so must poll as they go.

use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use super::{Bench, Values};
use crate::error::Code;
use crate::graph::{Attr, Node, Port};
use crate::kernels::{Context, Simd};
use crate::pool::ComputePool;
use crate::tensor::{Arena, DType, Tensor, Variable};

/// More polls than any of these ops makes on the way to its main loop.
const EARLY_POLLS: usize = 8;

type Attrs<'a> = &'a [(&'a str, Attr)];

fn numbers(dtype: DType, shape: &[usize]) -> Tensor {
    let mut rng = fastrand::Rng::with_seed(1);
    let values = (0..shape.iter().product()).map(|_: usize| rng.f32());
    Tensor::from_vec(shape, values.collect()).unwrap().cast(dtype).unwrap()
}

fn floats(shape: &[usize]) -> Tensor {
    numbers(DType::F32, shape)
}

fn list(values: &[i64]) -> Attr {
    Attr::List(values.iter().copied().map(Attr::Int).collect())
}

fn text(value: &str) -> Attr {
    Attr::Bytes(value.into())
}

/// The indices, values and shape of a sparse matrix that is one full row.
fn sparse_row(len: usize) -> [Tensor; 3] {
    let indices = Tensor::from_vec([len, 2], (0..len as i64).flat_map(|at| [0, at]).collect());
    [indices.unwrap(), floats(&[len]), vec![1, len as i64].into()]
}

impl Bench {
    /// Runs an op that is cancelled after so many polls. Also tells whether it got that far.
    fn cancel(&self, polls: usize, op: &str, attrs: Attrs, inputs: &[Tensor]) -> (Values, bool) {
        let mut node = Node::new(op, op, &vec![Port::first(0); inputs.len()]);
        attrs.iter().for_each(|(name, attr)| node.attrs.set(name, attr.clone()));
        let kernel = self.ops.get(op).unwrap().build(&node, None).unwrap();
        let (asked, mut arena) = (AtomicUsize::new(0), Arena::default());
        // It says so only once, which must be enough.
        let is_cancelled = || asked.fetch_add(1, Relaxed) == polls;
        let cx = Context::new(Simd::from_environment().unwrap(), self.threads.pool(), &mut arena);
        let outputs = cx.cancelled_by(Some(&is_cancelled)).call(&kernel, inputs.to_vec());
        (outputs.map(|outputs| outputs.into_vec()), asked.into_inner() > polls)
    }

    #[track_caller]
    fn assert_stops(&self, op: &str, attrs: Attrs, inputs: &[Tensor]) {
        let (outputs, _) = self.cancel(EARLY_POLLS, op, attrs, inputs);
        assert_eq!(outputs.map(drop).map_err(|error| error.code()), Err(Code::Cancelled), "{op}");
    }
}

#[test]
fn solvers_and_decompositions_stop() {
    let (bench, mut square) = (Bench::new(), numbers(DType::F64, &[400, 400]));
    square.words_mut::<f64>().iter_mut().step_by(401).for_each(|value| *value += 400.0);
    for op in ["Cholesky", "Lu", "MatrixDeterminant", "LogMatrixDeterminant", "MatrixInverse"] {
        bench.assert_stops(op, &[], &[square.clone()]);
    }
    for op in ["Qr", "Svd", "SelfAdjointEigV2"] {
        bench.assert_stops(op, &[], &[square.clone()]);
    }
    for op in ["MatrixSolve", "MatrixTriangularSolve"] {
        bench.assert_stops(op, &[], &[square.clone(), square.clone()]);
    }
    for fast in [true, false] {
        let inputs = [square.clone(), square.clone(), Tensor::scalar(0.0)];
        bench.assert_stops("MatrixSolveLs", &[("fast", Attr::Bool(fast))], &inputs);
    }
}

#[test]
fn products_and_convolutions_of_every_dtype_stop() {
    use DType::*;
    let bench = Bench::new();
    let window = [("strides", list(&[1; 4])), ("padding", text("SAME"))];
    for dtype in [F16, F32, F64, I32, I64, Complex64] {
        let pair = [(); 2].map(|()| numbers(dtype, &[500, 500]));
        bench.assert_stops("MatMul", &[], &pair);
        bench.assert_stops("Einsum", &[("equation", text("ij,kj->ik"))], &pair);
    }
    for dtype in [F32, F64] {
        let (image, filter) = (numbers(dtype, &[1, 200, 200, 1]), numbers(dtype, &[99, 99, 1, 1]));
        for op in ["Conv2D", "DepthwiseConv2dNative"] {
            bench.assert_stops(op, &window, &[image.clone(), filter.clone()]);
        }
        let inputs = [image.clone(), vec![99, 99, 1, 1].into(), image];
        bench.assert_stops("Conv2DBackpropFilter", &window, &inputs);
    }
    // One block of the result, however deep.
    bench.assert_stops("MatMul", &[], &[floats(&[240, 4000]), floats(&[4000, 128])]);
    let [indices, values, shape] = sparse_row(3000);
    let indices = Tensor::zeros(DType::I64, indices.shape()).unwrap();
    let shape = vec![shape.words::<i64>()[0]; 2].into();
    let inputs = [indices, values, shape, floats(&[1, 3000])];
    bench.assert_stops("SparseTensorDenseMatMul", &[], &inputs);
}

#[test]
fn a_block_of_recurrent_steps_stops() {
    let (state, peephole) = (floats(&[1, 64]), floats(&[64]));
    let mut inputs = vec![Tensor::scalar(4000i64), floats(&[4000, 1, 1]), state.clone(), state];
    inputs.extend([
        floats(&[65, 256]),
        peephole.clone(),
        peephole.clone(),
        peephole,
        floats(&[256]),
    ]);
    Bench::new().assert_stops("BlockLSTM", &[], &inputs);
}

#[test]
fn wide_windows_stop() {
    let (bench, image) = (Bench::new(), floats(&[1, 200, 200, 1]));
    let window = |name, sizes: &[i64]| {
        [(name, list(sizes)), ("strides", list(&vec![1; sizes.len()])), ("padding", text("SAME"))]
    };
    for op in ["MaxPool", "AvgPool", "MaxPoolWithArgmax"] {
        bench.assert_stops(op, &window("ksize", &[1, 99, 99, 1]), std::slice::from_ref(&image));
    }
    let volumes = [(); 3].map(|()| floats(&[1, 30, 30, 30, 1]));
    bench.assert_stops("MaxPool3DGrad", &window("ksize", &[1, 19, 19, 19, 1]), &volumes);
    bench.assert_stops("Dilation2D", &window("rates", &[1; 4]), &[image, floats(&[99, 99, 1])]);
    bench.assert_stops("LRN", &[("depth_radius", Attr::Int(5000))], &[floats(&[1, 1, 1, 5000])]);
}

#[test]
fn image_ops_stop() {
    let bench = Bench::new();
    let apart = (0..2000).flat_map(|at| [0.0, at as f32, 1.0, at as f32 + 0.5]).collect();
    let inputs =
        [Tensor::from_vec([2000, 4], apart).unwrap(), floats(&[2000]), Tensor::scalar(2000)];
    bench.assert_stops("NonMaxSuppression", &[], &inputs);
    bench.assert_stops(
        "DrawBoundingBoxes",
        &[],
        &[floats(&[1, 1, 1000, 1]), floats(&[1, 1000, 4])],
    );
    for op in ["ResizeBilinear", "ResizeBicubic", "ResizeArea"] {
        bench.assert_stops(op, &[], &[floats(&[1, 2, 2, 1]), vec![2000, 2000].into()]);
    }
    let (size, shift) = (vec![1, 2000].into(), vec![0f32; 2].into());
    let inputs = [floats(&[1, 1, 2000, 1]), size, vec![1f32, 1e-3].into(), shift];
    bench.assert_stops("ScaleAndTranslate", &[], &inputs);
}

#[test]
fn transforms_sorts_and_draws_stop() {
    let bench = Bench::new();
    // A prime, and a product of two.
    for len in [262_147, 521 * 523] {
        bench.assert_stops("FFT", &[], &[numbers(DType::Complex64, &[len])]);
    }
    let bands =
        ["filterbank_channel_count", "dct_coefficient_count"].map(|it| (it, Attr::Int(999)));
    bench.assert_stops("Mfcc", &bands, &[floats(&[1, 1, 257]), Tensor::scalar(16_000)]);
    bench.assert_stops("TopKV2", &[], &[floats(&[400_000]), Tensor::scalar(400_000)]);
    bench.assert_stops("Multinomial", &[], &[floats(&[1, 10]), Tensor::scalar(200_000)]);
    bench.assert_stops("RandomGamma", &[], &[vec![100_000].into(), floats(&[1])]);
}

#[test]
fn ops_on_sequences_stop() {
    let bench = Bench::new();
    bench.assert_stops("EditDistance", &[], &[sparse_row(3000), sparse_row(3000)].concat());
    let beam = [("beam_width", Attr::Int(1000)), ("top_paths", Attr::Int(1))];
    bench.assert_stops("CTCBeamSearchDecoder", &beam, &[floats(&[2, 1, 1000]), vec![2].into()]);
    let string = |text: &str| Tensor::scalar(text.as_bytes().to_vec());
    let long = string(&"a".repeat(50_000));
    bench.assert_stops("RegexFullMatch", &[], &[long.clone(), string(".*a.{200}b")]);
    for pattern in [".*a.{200}b", "a*b|a"] {
        bench.assert_stops("RegexReplace", &[], &[long.clone(), string(pattern), string("")]);
    }
}

#[cfg(feature = "text")]
#[test]
fn tokenizers_stop() {
    let (bench, string) = (Bench::new(), |text: &str| Tensor::scalar(text.as_bytes().to_vec()));
    let inputs = [string(&"a".repeat(50_000)), string("(a*b|a)"), string("")];
    bench.assert_stops("RegexSplitWithOffsets", &[], &inputs);
    bench.assert_stops("CaseFoldUTF8", &[], &[string(&"\u{301}\u{323}".repeat(100_000))]);
}

#[test]
fn a_convolution_that_is_cancelled_at_any_poll_gives_no_result() {
    let bench = Bench { threads: ComputePool::new(3).unwrap(), ..Bench::new() };
    let window = [("strides", list(&[1; 4])), ("padding", text("SAME"))];
    // Large enough for Winograd's method, which gives way to the direct one when it fails.
    let inputs = [floats(&[1, 32, 32, 64]), floats(&[3, 3, 64, 64])];
    for polls in 0.. {
        match bench.cancel(polls, "Conv2D", &window, &inputs) {
            (outputs, true) => assert_eq!(outputs.err().unwrap().code(), Code::Cancelled),
            (outputs, false) => return assert!(outputs.is_ok() && polls > 0),
        }
    }
}

#[test]
fn a_write_that_is_cancelled_at_any_poll_leaves_its_variable_as_it_was() {
    const LEN: usize = 1 << 20;
    let bench = Bench { threads: ComputePool::new(3).unwrap(), ..Bench::new() };
    let (ones, scalar) = (Tensor::from(vec![1f32; LEN]), Tensor::scalar);
    let [first, next] = [0, 1].map(|index| Tensor::from(vec![index]));
    let row = ones.clone().reshape([1, LEN]).unwrap();
    for (op, operands) in [
        ("AssignAddVariableOp", vec![row.clone()]),
        ("ResourceApplyGradientDescent", vec![scalar(-1f32), row.clone()]),
        ("ResourceScatterAdd", vec![first.clone(), row.clone()]),
        ("ResourceStridedSliceAssign", vec![first, next.clone(), next, scalar(1f32)]),
    ] {
        for polls in 0.. {
            let variable = Variable::unassigned("v");
            variable.replace(Some(Tensor::zeros(DType::F32, [1, LEN]).unwrap()));
            let handle = Tensor::from_opaque(DType::Resource, variable.clone());
            let (outputs, _) = bench.cancel(polls, op, &[], &[&[handle], &operands[..]].concat());
            let value = variable.replace(None).unwrap();
            if outputs.is_ok() {
                assert!(value == row && polls > 0, "{op}");
                break;
            }
            assert_eq!(outputs.err().unwrap().code(), Code::Cancelled);
            assert!(value.words::<f32>().iter().all(|&x| x == 0.0), "{op} after {polls} polls");
        }
    }
}

#[test]
fn a_forest_stops() {
    const ROWS: usize = 200_000;
    let mut inputs = vec![floats(&[ROWS, 3]), floats(&[ROWS, 1]), numbers(DType::I32, &[ROWS, 2])];
    inputs.extend([Vec::<i32>::new().into(), vec![0i64].into(), vec![0i64].into()]);
    inputs.push(crate::kernels::forest_fixture("regression"));
    Bench::new().assert_stops("SimpleMLInferenceLeafIndexOpWithHandle", &[], &inputs);
}

#[cfg(feature = "text")]
#[test]
fn sentencepiece_stops_within_one_string() {
    // The pieces are "?", which is for unknown text, "a" and "aa". The last byte is the model's type.
    let pieces = b"\n\x05\n\x01?\x18\x02\n\x03\n\x01a\n\x04\n\x02aa\x12\x02\x18";
    let bench = Bench::new();
    for (algorithm, len, n_best) in [(1, 1 << 20, 0), (2, 1 << 20, 0), (1, 1 << 12, 512)] {
        let model = [("model", Attr::Bytes([&pieces[..], &[algorithm]].concat()))];
        let mut inputs = bench.cancel(usize::MAX, "SentencepieceOp", &model, &[]).0.unwrap();
        inputs.extend([vec![vec![b'a'; len]].into(), Tensor::scalar(n_best), Tensor::scalar(1f32)]);
        inputs.extend([false; 3].map(Tensor::scalar));
        bench.assert_stops("SentencepieceTokenizeOp", &[], &inputs);
    }
}
