//! Tests each fast method of convolution against the definition.

use fastrand::Rng;

use super::bands::Bands;
use super::dense::{Dense, DenseFilter};
use super::depthwise::Depthwise;
use super::pixel_packed::PixelPacked;
use super::window::{Axis, DataFormat, Padding, Window};
use super::winograd::Winograd;
use crate::kernels::base::{Context, dims, for_each_context};
use crate::kernels::linalg::{ChannelTerms, Epilogue, Matrices, Packed};
use crate::kernels::math::Activation;
use crate::tensor::Tensor;

struct Case {
    x: Tensor,
    /// A depthwise filter has one input channel.
    filter: Tensor,
    axes: [Axis; 2],
    /// A bias, a factor and another bias.
    terms: Tensor,
    residual: Option<Tensor>,
    activation: Activation,
}

fn random(rng: &mut Rng, shape: &[usize]) -> Tensor {
    let values = (0..shape.iter().product()).map(|_| rng.f32() - 0.5);
    Tensor::from_vec(shape, values.collect()).unwrap()
}

impl Case {
    fn new(rng: &mut Rng, image: [usize; 4], filter: [usize; 4], strides: [usize; 2]) -> Self {
        let margins = [(); 2].map(|()| [rng.usize(..3), rng.usize(..3)]);
        let padding = if rng.bool() { Padding::Same } else { Padding::Explicit(margins) };
        let window = Window { data_format: DataFormat::Nhwc, padding, strides, dilations: [1, 1] };
        let axes = window.axes([image[1], image[2]], [filter[0], filter[1]]).unwrap();
        let shape = [image[0], axes[0].output, axes[1].output, filter[3]];
        Self {
            x: random(rng, &image),
            filter: random(rng, &filter),
            axes,
            terms: random(rng, &[3, filter[3]]),
            residual: rng.bool().then(|| random(rng, &shape)),
            activation: if rng.bool() {
                Activation::Clamp(0.0, 1.0)
            } else {
                Activation::Leaky(0.5)
            },
        }
    }

    fn outputs(&self) -> usize {
        self.filter.shape()[3]
    }

    fn blank(&self) -> Tensor {
        let [down, across] = self.axes;
        vec![1e9f32; self.x.shape()[0] * down.output * across.output * self.outputs()].into()
    }

    fn dense<'a>(&'a self, filter: &'a DenseFilter) -> Dense<'a> {
        Dense { x: &self.x, axes: self.axes, inputs: self.x.shape()[3], filter }
    }

    /// The sum of one output's terms, and that of their magnitudes.
    fn sums(&self, at: usize) -> (f64, f64) {
        let ([down, across], channels) = (self.axes, self.x.shape()[3]);
        let (inputs, outputs) = (self.filter.shape()[2], self.filter.shape()[3]);
        let (pixel, output) = (at / outputs, at % outputs);
        let (line, x) = (pixel / across.output, pixel % across.output);
        let (image, y) = (line / down.output, line % down.output);
        let (mut sum, mut magnitudes) = (0.0, 0.0);
        for (row, column) in
            down.taps_inside(y).flat_map(|it| across.taps_inside(x).map(move |x| (it, x)))
        {
            let line = image * down.input + down.position(y, row);
            let first = (line * across.input + across.position(x, column)) * channels;
            let pixels =
                &self.x.words::<f32>()[first + if inputs < channels { output } else { 0 }..];
            let taps =
                &self.filter.words::<f32>()[(row * across.taps + column) * inputs * outputs..];
            for input in 0..inputs {
                let term = f64::from(pixels[input]) * f64::from(taps[input * outputs + output]);
                (sum, magnitudes) = (sum + term, magnitudes + term.abs());
            }
        }
        (sum, magnitudes)
    }

    fn expected(&self, at: usize) -> f32 {
        let term =
            |row: usize| self.terms.words::<f32>()[row * self.outputs() + at % self.outputs()];
        let sum = (self.sums(at).0 as f32 + term(0)) * term(1) + term(2);
        let sum = sum + self.residual.as_ref().map_or(0.0, |it| it.words::<f32>()[at]);
        match self.activation {
            Activation::Clamp(low, high) => sum.clamp(low, high),
            _ => sum.max(sum / 2.0),
        }
    }

    /// Checks one result in every `step`.
    fn check(&self, cx: &Context, step: usize, method: impl FnOnce(&mut Tensor, Epilogue)) {
        let (mut out, terms) = (self.blank(), ChannelTerms::new(&self.terms));
        let (residual, activation) = (self.residual.as_ref(), Some(self.activation));
        method(&mut out, Epilogue { terms, residual, activation });
        for (at, &got) in out.words::<f32>().iter().enumerate().step_by(step) {
            let (want, shapes) = (self.expected(at), [self.x.shape(), self.filter.shape()]);
            let is_right =
                got == want || (got - want).abs() < 4e-5 || (got.is_nan() && want.is_nan());
            assert!(is_right, "{} {shapes:?} at {at}: {got}, not {want}", cx.simd.name());
        }
    }

    /// Packs the filter in panels of that many vectors, so that every instruction set's panels are
    /// tested on this machine.
    fn pack(&self, cx: &Context, vectors: usize) -> Packed {
        let matrix =
            Matrices::stacked(1, self.filter.len() / self.outputs(), self.outputs(), false);
        Packed::with_vectors(cx, &self.filter, matrix, vectors)
    }
}

#[test]
fn winograds_tiles_match_the_definition() {
    for_each_context(|cx| {
        let rng = &mut Rng::with_seed(1);
        // The last case has several parts of the filter, blocks of tiles and bands.
        for (image, outputs, vectors, step) in [
            ([1, 3, 3, 1], 1, 1, 1),
            ([2, 7, 9, 19], 35, 2, 1),
            ([3, 8, 5, 70], 21, 4, 1),
            ([1, 6, 6, 131], 67, 4, 1),
            ([5, 33, 35, 67], 9, 2, 7),
        ] {
            let case = Case::new(rng, image, [3, 3, image[3], outputs], [1, 1]);
            let filter = case.pack(cx, vectors);
            let method = Winograd::new(cx.simd, &case.x, case.axes, &filter).unwrap();
            case.check(cx, step, |out, epilogue| assert!(method.apply(cx, out, epilogue).unwrap()));
        }
    });
}

#[test]
fn winograds_bands_match_the_definition() {
    for_each_context(|cx| {
        let rng = &mut Rng::with_seed(2);
        for number in 0..17 {
            // The last case has several groups of bands.
            let (batch, step) = if number == 16 { (600, 31) } else { (rng.usize(1..3), 1) };
            let image = [batch, rng.usize(7..12), rng.usize(9..14), rng.usize(9..12)];
            let filter = [2 + number % 4, rng.usize(1..8), image[3], rng.usize(1..40)];
            let case = Case::new(rng, image, filter, [1, 1 + number % 3]);
            let filter = case.pack(cx, [1, 2, 4, 0][number / 4 % 4]);
            let method = Bands::new(cx.simd, &case.x, case.axes, &filter).unwrap();
            case.check(cx, step, |out, epilogue| assert!(method.apply(cx, out, epilogue).unwrap()));
        }
    });
}

#[test]
fn packed_pixels_match_the_definition() {
    for_each_context(|cx| {
        let rng = &mut Rng::with_seed(5);
        for number in 0..24 {
            let image = [rng.usize(1..3), rng.usize(4..7), rng.usize(9..40), rng.usize(1..6)];
            let filter = [rng.usize(1..4), rng.usize(1..9), image[3], 1 + number % 4];
            let mut case = Case::new(rng, image, filter, [1 + number % 2, 1 + number % 3]);
            let filter = case.pack(cx, number / 4 % 2);
            let apply = |case: &Case, out: &mut Tensor, epilogue: Epilogue| {
                let method = PixelPacked::new(cx.simd, &case.x, case.axes, &filter).unwrap();
                let filter = DenseFilter::from(case.pack(cx, 1));
                let direct = |axes, wide: &Packed, out: &mut Tensor, epilogue: Epilogue| {
                    case.dense(&filter).direct(cx, axes, wide, out, epilogue)
                };
                method.apply(cx, out, epilogue, direct).unwrap().is_some()
            };
            case.check(cx, 1, |out, epilogue| assert!(apply(&case, out, epilogue)));
            case.x.words_mut()[number] = [f32::NAN, f32::INFINITY][number % 2];
            assert!(!apply(&case, &mut Tensor::default(), Epilogue::default()));
        }
    });
}

#[test]
fn a_value_that_is_not_finite_reaches_only_its_own_windows() {
    for_each_context(|cx| {
        let rng = &mut Rng::with_seed(3);
        for (taps, odd) in [([3, 3], f32::NAN), ([3, 3], f32::INFINITY), ([4, 9], f32::NAN)] {
            let mut case = Case::new(rng, [1, 63, 34, 32], [taps[0], taps[1], 32, 61], [1, 1]);
            case.x.words_mut()[(9 * 34 + 14) * 32] = odd;
            let filter = case.pack(cx, 2);
            case.check(cx, 53, |out, epilogue| {
                let tiles = Winograd::new(cx.simd, &case.x, case.axes, &filter);
                let bands = Bands::new(cx.simd, &case.x, case.axes, &filter).unwrap();
                assert!(
                    tiles.map_or(bands.is_worthwhile(out.len()), |it| it.is_worthwhile(out.len()))
                );
                case.dense(&case.pack(cx, 2).into()).apply(cx, out, epilogue).unwrap()
            });
        }
    });
}

/// Makes one case for Winograd's tiles, one for its bands, and one for bands of packed pixels.
fn large_cases(rng: &mut Rng) -> [Case; 3] {
    [
        ([1, 44, 44, 32], [3, 3, 32, 64]),
        ([1, 40, 40, 24], [3, 7, 24, 48]),
        ([1, 72, 128, 8], [3, 59, 8, 8]),
    ]
    .map(|(image, filter)| Case::new(rng, image, filter, [1, 1]))
}

#[test]
fn an_outputs_error_is_bounded_by_the_terms_of_its_own_window() {
    /// Changes an input, given its row, column and channel.
    type Change = fn([usize; 3], f32) -> f32;
    let changes: [(Change, bool); 7] = [
        (|_, x| x, true),
        (|[y, x, _], value| if (y, x) == (9, 14) { -1e9 } else { value }, true),
        (|at, value| if at == [10, 3, 5] { 3e4 } else { value }, true),
        (|[y, _, _], value| if (5..11).contains(&y) { 0.0 } else { value }, true),
        (|[y, _, _], value| if y < 6 { value * 1e-7 } else { value }, true),
        (|[y, _, _], value| value * 0.1f32.powi(y as i32 % 12), false),
        (|_, value| value * 1e-25, false),
    ];
    for_each_context(|cx| {
        for mut case in large_cases(&mut Rng::with_seed(6)) {
            let (usual, [_, _, width, channels]) = (case.x.clone(), dims(&case.x).unwrap());
            let filter = case.pack(cx, 2).into();
            for (index, (change, stays_fast)) in changes.into_iter().enumerate() {
                let place =
                    |at: usize| [at / channels / width, at / channels % width, at % channels];
                let values = usual.words::<f32>().iter().enumerate();
                let values = values.map(|(at, &value)| change(place(at), value)).collect();
                case.x = Tensor::from_vec(usual.shape(), values).unwrap();
                let (mut out, dense) = (case.blank(), case.dense(&filter));
                let is_fast = dense.apply_faster(cx, &mut out, Epilogue::default()).unwrap();
                assert!(is_fast || !stays_fast, "change {index} of {:?}", case.filter.shape());
                let outputs = out.words::<f32>().iter().enumerate().step_by(13);
                for (at, &got) in outputs.take(if is_fast { 3000 } else { 0 }) {
                    let (want, magnitudes) = case.sums(at);
                    let error = (f64::from(got) - want).abs();
                    assert!(
                        error <= 2e-6 * magnitudes,
                        "change {index} at {at}: {got}, not {want}"
                    );
                }
            }
        }
    });
}

#[test]
fn one_filter_of_small_integers_or_of_a_single_tap_stays_exact_among_others() {
    for_each_context(|cx| {
        let rng = &mut Rng::with_seed(7);
        for (mut case, is_one_tap) in [false, true]
            .into_iter()
            .flat_map(|it| large_cases(&mut Rng::with_seed(8)).map(|case| (case, it)))
        {
            let outputs = case.outputs();
            case.x.words_mut::<f32>().fill_with(|| rng.u8(..10).into());
            for (tap, row) in case.filter.words_mut::<f32>().chunks_mut(outputs).enumerate() {
                row[0] =
                    if is_one_tap { f32::from(tap == 100) * 0.3 } else { rng.i8(-5..6).into() };
            }
            let (mut out, filter) = (case.blank(), case.pack(cx, 2).into());
            case.dense(&filter).apply(cx, &mut out, Epilogue::default()).unwrap();
            for (at, &got) in out.words::<f32>().iter().enumerate().step_by(7 * outputs) {
                assert_eq!(got, case.sums(at).0 as f32, "{:?} at {at}", case.filter.shape());
            }
        }
    });
}

#[test]
fn depthwise_tiles_match_the_definition() {
    for_each_context(|cx| {
        let rng = &mut Rng::with_seed(4);
        for (taps, stride) in [(3, 1), (3, 2), (5, 1), (5, 2), (7, 1)].repeat(3) {
            let image = [2, rng.usize(7..10), rng.usize(12..24), rng.usize(16..40)];
            let (filter, strides) =
                ([rng.usize(1..8), taps, 1, image[3]], [rng.usize(1..3), stride]);
            let mut case = Case::new(rng, image, filter, strides);
            for odd in [f32::NAN, f32::INFINITY] {
                case.x.words_mut()[rng.usize(..image.iter().product::<usize>())] = odd;
            }
            let method = Depthwise::new(cx.simd, &case.x, case.axes, &case.filter).unwrap();
            case.check(cx, 1, |out, epilogue| method.apply(cx, out, epilogue).unwrap());
        }
    });
}
