//! Every method of multiplying matrices, on every instruction set, against the definition.

use fastrand::Rng;

use super::pack::Packing;
use super::{Batch, ChannelTerms, ElementRun, Epilogue, Matrices, Packed, Rows, multiply};
use crate::kernels::base::{Context, for_each_context};
use crate::kernels::math::Activation;
use crate::kernels::simd::Method;
use crate::tensor::{DType, Tensor};

/// Small integers, which every dtype holds and whose sums are exact in any order.
fn random(rng: &mut Rng, len: usize) -> Vec<f32> {
    (0..len).map(|_| rng.i8(-4..=4).into()).collect()
}

/// A product of `m` rows, `k` terms and `n` columns.
struct Case {
    size: [usize; 3],
    left: Vec<f32>,
    right: Vec<f32>,
    is_transposed: bool,
}

impl Case {
    /// By turns the rows are few, and one of the sizes is large.
    fn draw(rng: &mut Rng, number: usize, least_depth: usize) -> Self {
        let limit = |big| if number % 5 == big { 300 } else { 20 };
        let m = rng.usize(1..if number.is_multiple_of(3) { 3 } else { limit(0) });
        let (k, n) = (rng.usize(least_depth..4 * limit(1)), rng.usize(1..2 * limit(2)));
        Self {
            size: [m, k, n],
            left: random(rng, m * k),
            right: random(rng, k * n),
            is_transposed: rng.bool(),
        }
    }

    fn sums(&self) -> impl Iterator<Item = f64> {
        let [m, k, n] = self.size;
        (0..m * n).map(move |at| {
            let (row, column) = (at / n, at % n);
            let weight = |i: usize| {
                self.right[if self.is_transposed { column * k + i } else { i * n + column }]
            };
            (0..k).map(|i| f64::from(self.left[row * k + i]) * f64::from(weight(i))).sum()
        })
    }

    fn pack(&self, cx: &Context, dtype: DType, method: Method, packing: Packing) -> Packed {
        let ([_, k, n], right) = (self.size, Tensor::from(self.right.clone()).cast(dtype).unwrap());
        Packed::with_packing(
            cx,
            &right,
            Matrices::stacked(1, k, n, self.is_transposed),
            method,
            packing,
        )
        .unwrap()
    }

    /// Reads each row as two runs if `cut` is within it.
    fn multiply(&self, cx: &Context, right: &Packed, cut: usize, epilogue: Epilogue) -> Tensor {
        let ([m, k, n], data) =
            (self.size, Tensor::from(self.left.clone()).cast(right.dtype).unwrap());
        let runs = [ElementRun { offset: 0, len: cut }, ElementRun { offset: cut, len: k - cut }];
        let left = Rows {
            data: &data,
            grid: [(m, k), (1, 0), (1, 0)],
            runs: &runs[usize::from(cut == 0)..],
        };
        let mut out =
            Tensor::from(vec![f32::NAN; m * n]).cast(right.result_dtype(&data).unwrap()).unwrap();
        multiply(cx, &left, right, Batch::SINGLE, &mut out, epilogue).unwrap();
        out
    }
}

/// Every way to pack weights of a dtype. The tile shapes of AVX-512 and NEON are among those of `f32`
/// even on a machine that has neither.
fn packings(cx: &Context, dtype: DType) -> Vec<(Method, Packing)> {
    let lanes = cx.simd.lanes();
    let panels = Method::available(cx.simd, dtype).flat_map(|method| {
        let exists = move |&vectors: &usize| {
            method.has_narrow_tiles(lanes) || vectors == cx.simd.tile_vectors()
        };
        [1, 2, 4]
            .into_iter()
            .filter(exists)
            .map(move |it| (method, Packing::Panels { width: it * lanes }))
    });
    let columns = matches!(dtype, DType::F32 | DType::F64 | DType::I64)
        .then_some((Method::F32, Packing::Columns));
    panels.chain(columns).collect()
}

fn for_each_case(
    dtypes: &[DType],
    count: usize,
    test: impl Fn(&Context, &mut Rng, Case, DType, Method, Packing),
) {
    for_each_context(|cx| {
        let rng = &mut Rng::with_seed(1);
        for (&dtype, (method, packing)) in
            dtypes.iter().flat_map(|it| packings(cx, *it).into_iter().map(move |way| (it, way)))
        {
            for number in 0..count {
                let case = Case::draw(rng, number, usize::from(method != Method::F32));
                test(cx, rng, case, dtype, method, packing);
            }
        }
    });
}

#[test]
fn floats_match_the_definition_with_any_epilogue() {
    for_each_case(
        &[DType::F32, DType::F16, DType::BF16],
        30,
        |cx, rng, case, dtype, method, packing| {
            let [m, k, n] = case.size;
            let (terms, residual, fused, leaky) =
                (random(rng, 3 * n), random(rng, m * n), rng.bool(), rng.bool());
            let expected = case.sums().enumerate().map(|(at, sum)| {
                let scaled = (sum as f32 + terms[at % n]) * terms[n + at % n];
                let shifted = scaled + terms[2 * n + at % n] + residual[at];
                match (fused, leaky) {
                    (false, _) => sum as f32,
                    (true, false) => shifted.clamp(0.0, 6.0),
                    (true, true) => shifted.max(shifted / 2.0),
                }
            });
            let expected = Tensor::from(Vec::from_iter(expected));
            let activation =
                Some(if leaky { Activation::Leaky(0.5) } else { Activation::Clamp(0.0, 6.0) });
            let terms = Tensor::from_vec([3, n], terms).unwrap();
            let epilogue = Epilogue {
                terms: ChannelTerms::new(&terms),
                residual: Some(&residual.into()),
                activation,
            };
            let cut = if dtype == DType::F32 {
                k / 3
            } else {
                k / 6 * 2 * usize::from(k.is_multiple_of(2))
            };
            let right = case.pack(cx, dtype, method, packing);
            let out =
                case.multiply(cx, &right, cut, if fused { epilogue } else { Epilogue::default() });
            assert_eq!(out, expected, "{method:?} with {}: {m}x{k}x{n}", cx.simd.name());
            if k > 0 && !case.is_transposed {
                assert_eq!(right.unpack(cx).unwrap().words::<f32>(), case.right);
            }
        },
    );
}

#[test]
fn doubles_and_integers_match_the_definition() {
    for_each_case(
        &[DType::F64, DType::I8, DType::I64],
        20,
        |cx, rng, mut case, dtype, method, packing| {
            // The extremes of a byte are where a dot product could saturate.
            let mut extreme = |x: &mut f32| *x = [-128.0, 127.0, *x][rng.usize(..3)];
            case.left.iter_mut().chain(&mut case.right).for_each(&mut extreme);
            let cut = if dtype == DType::I8 { 0 } else { case.size[1] / 3 };
            let out =
                case.multiply(cx, &case.pack(cx, dtype, method, packing), cut, Epilogue::default());
            let expected = Tensor::from(Vec::from_iter(case.sums()));
            assert_eq!(
                out.cast(DType::F64).unwrap(),
                expected,
                "{method:?} with {}: {:?}",
                cx.simd.name(),
                case.size
            );
        },
    );
}

#[test]
fn a_quantized_row_is_off_by_at_most_half_a_step_in_each_term() {
    for_each_case(&[DType::I8], 20, |cx, rng, mut case, dtype, method, packing| {
        let [m, k, n] = case.size;
        case.left.iter_mut().for_each(|x| *x += rng.f32());
        let cut = if k.is_multiple_of(4) { k / 8 * 4 } else { 0 };
        let (outlier, spoilt) = (rng.usize(..2 * m), rng.usize(..2 * m));
        for (row, value) in [(outlier, 3000.0), (spoilt, [f32::NAN, f32::INFINITY][k % 2])] {
            case.left.get_mut(row * k + k / 2).into_iter().for_each(|x| *x = value);
        }
        let scales = Vec::from_iter((0..n).map(|column| [0.5, 1.0, 4.0][column % 3]));
        let right = case.pack(cx, dtype, method, packing).with_scales(cx, &scales).unwrap();
        let out = case.multiply(cx, &right, cut, Epilogue::default());
        for (at, (&got, sum)) in out.words::<f32>().iter().zip(case.sums()).enumerate() {
            // A long row with an outlier is coarse, and its remainder is then quantized too.
            let step = match at / n == outlier {
                true if k > 200 && cut == 0 => 3004.0 / 254.0 / 254.0,
                true => 3004.0 / 254.0,
                false => 9.0 / 254.0,
            };
            let (gap, bound) =
                ((got / scales[at % n] - sum as f32).abs(), 4.0 * k as f32 * step / 2.0);
            let is_right = if at / n == spoilt { got.is_nan() } else { gap <= bound * 1.01 };
            assert!(
                is_right,
                "{method:?} with {}: {m}x{k}x{n} at {at}: {got}, not {sum}",
                cx.simd.name()
            );
        }
    });
}
