//! Gamma and Poisson numbers, each of which takes as many draws as it needs.

use std::sync::LazyLock;

use super::distribution::double_normals;
use super::philox::{Block, Philox, double_fractions};
use super::source::{BLOCKS_PER_RESULT, Form};
use crate::error::{Result, ensure};
use crate::kernels::base::{Registry, kernel, sizes};
use crate::tensor::{DType, Tensor, convert};

type Draw = fn(&mut Draws, f64) -> f64;

pub fn register(ops: &mut Registry) {
    let table: [(_, _, Draw); 5] = [
        ("RandomGamma", Form::Stateful, gamma),
        ("StatelessRandomGammaV2", Form::Seeded, gamma),
        ("StatelessRandomGammaV3", Form::Keyed, gamma),
        ("RandomPoissonV2", Form::Stateful, poisson),
        ("StatelessRandomPoisson", Form::Seeded, poisson),
    ];
    for (name, form, draw) in table {
        form.add(ops, name, 2, move |setup, source| {
            let dtype = name.contains("Poisson").then(|| setup.get_or("dtype", DType::I64));
            let dtype = dtype.transpose()?;
            kernel(move |args, cx| {
                let (stream, given) = (source.open(args, 1)?, &args[args.len() - 1]);
                let shape = shape_for(form, &args[0], given)?;
                let parameters = cx.cast(given.clone(), DType::F64)?;
                let (parameters, mut wide) =
                    (parameters.words::<f64>(), cx.allocate(DType::F64, &shape)?);
                let (mut out, len) =
                    (cx.allocate(dtype.unwrap_or(given.dtype()), &shape)?, wide.len());
                // The blocks are claimed lazily, so that a sequence moves on only once the work is
                // paid for.
                let first = LazyLock::new(|| stream.claim(len.saturating_mul(BLOCKS_PER_RESULT)));
                cx.fill(wide.words_mut::<f64>(), 1, 200, &|start, out| {
                    for (out, at) in out.iter_mut().zip(start..) {
                        // All the results of one parameter are drawn before those of the next.
                        let (sample, which) = (at / parameters.len(), at % parameters.len());
                        let position = which * (len / parameters.len()) + sample;
                        let next = first.skip(position * BLOCKS_PER_RESULT);
                        *out = draw(&mut Draws { next, spare: [None; 2] }, parameters[which]);
                    }
                })?;
                convert(&wide, &mut out).map(|()| out)
            })
        });
    }
}

/// A stateless op is given the whole shape, and a stateful one that of each parameter's results.
fn shape_for(form: Form, shape: &Tensor, parameters: &Tensor) -> Result<Vec<usize>> {
    ensure!(shape.rank() == 1, "the shape must be a vector, got {}", shape.summary());
    let (shape, own) = (sizes(shape)?, parameters.shape());
    if form == Form::Stateful {
        return Ok([&shape, own].concat());
    }
    ensure!(shape.ends_with(own), "shape {shape:?} does not end with {own:?}");
    Ok(shape.into_vec())
}

/// A block gives two numbers, of which the second is used first.
struct Draws {
    next: Philox,
    /// A uniform number and a normal one.
    spare: [Option<f64>; 2],
}

impl Draws {
    fn take(&mut self, kind: usize, pair: fn(Block) -> [f64; 2]) -> f64 {
        self.spare[kind].take().unwrap_or_else(|| {
            let [first, second] = pair(self.next.block());
            (self.next, self.spare[kind]) = (self.next.skip(1), Some(first));
            second
        })
    }

    fn uniform(&mut self) -> f64 {
        self.take(0, double_fractions)
    }

    fn normal(&mut self) -> f64 {
        self.take(1, double_normals)
    }
}

/// Draws a gamma number by the method of Marsaglia and Tsang.
fn gamma(draws: &mut Draws, alpha: f64) -> f64 {
    if alpha == 1.0 {
        return -(-draws.uniform()).ln_1p();
    }
    let scale = alpha + if alpha < 1.0 { 2.0 } else { -1.0 } / 3.0;
    if scale.is_nan() || scale <= 0.0 {
        return f64::NAN;
    }
    loop {
        let x = draws.normal();
        let cube = (1.0 + x / 3.0 / scale.sqrt()).powi(3);
        if cube <= 0.0 {
            continue;
        }
        let u = draws.uniform();
        if u < 1.0 - 0.0331 * x.powi(4) || u.ln() < 0.5 * x * x + scale * (1.0 - cube + cube.ln()) {
            return scale
                * cube
                * if alpha < 1.0 { draws.uniform().powf(1.0 / alpha) } else { 1.0 };
        }
    }
}

/// Draws a Poisson number by Knuth's method for low rates, and by Hörmann's transformed rejection
/// for the others.
fn poisson(draws: &mut Draws, rate: f64) -> f64 {
    if rate < 10.0 {
        let (mut count, mut product) = (0.0, draws.uniform());
        while product > (-rate).exp() {
            (count, product) = (count + 1.0, product * draws.uniform());
        }
        return count;
    }
    if !rate.is_finite() {
        return rate;
    }
    let b = 0.931 + 2.53 * rate.sqrt();
    let a = -0.059 + 0.02483 * b;
    loop {
        let (u, v) = (draws.uniform() - 0.5, draws.uniform());
        let margin = 0.5 - u.abs();
        let count = ((2.0 * a / margin + b) * u + rate + 0.43).floor();
        let height = v * (1.1239 + 1.1328 / (b - 3.4)) / (a / (margin * margin) + b);
        let is_likely = || height.ln() <= -rate + count * rate.ln() - libm::lgamma(count + 1.0);
        let is_possible = count >= 0.0 && (margin >= 0.013 || v <= margin);
        if (margin >= 0.07 && v <= 0.9277 - 3.6224 / (b - 2.0)) || (is_possible && is_likely()) {
            return count;
        }
    }
}
