//! Ops that fill a shape with uniform or normal numbers.

use std::f64::consts::TAU;
use std::sync::LazyLock;

use half::{bf16, f16};

use super::philox::{Block, Philox, double_fractions, fraction, join};
use super::source::{BLOCKS_PER_RESULT, Form, Stream, fresh};
use super::xla;
use crate::error::{Result, bail, ensure};
use crate::kernels::base::{Context, Registry, kernel, same_dtype, sizes};
use crate::tensor::{DType, Element, Tensor};

#[derive(Clone, Copy, PartialEq)]
pub enum Distribution {
    Uniform,
    Normal,
    /// A normal distribution, cut off at two standard deviations.
    Truncated,
}

pub fn register(ops: &mut Registry) {
    use Distribution::*;
    use Form::*;
    for (name, form, distribution) in [
        ("RandomUniform", Stateful, Uniform),
        ("RandomStandardNormal", Stateful, Normal),
        ("TruncatedNormal", Stateful, Truncated),
        ("StatelessRandomUniform", Seeded, Uniform),
        ("StatelessRandomNormal", Seeded, Normal),
        ("StatelessTruncatedNormal", Seeded, Truncated),
        ("StatelessRandomUniformV2", Keyed, Uniform),
        ("StatelessRandomNormalV2", Keyed, Normal),
        ("StatelessTruncatedNormalV2", Keyed, Truncated),
    ] {
        form.add(ops, name, 1, move |setup, source| {
            let dtype = setup.get_or("dtype", DType::F32)?;
            ensure!(dtype.is_float(), Unimplemented, "dtype {dtype} is not supported by this op");
            kernel(move |args, cx| {
                let (stream, out) = (source.open(args, 1)?, allocate(cx, dtype, &args[0])?);
                if source.is_under_xla() {
                    return xla::floats(cx, stream.claim(0), distribution, dtype, out.shape());
                }
                floats(cx, stream, distribution, out)
            })
        });
    }
    for (name, form) in [
        ("RandomUniformInt", Stateful),
        ("StatelessRandomUniformInt", Seeded),
        ("StatelessRandomUniformIntV2", Keyed),
    ] {
        form.add(ops, name, 3, move |_, source| {
            kernel(move |args, cx| {
                let (low, high) = (&args[1 + form.inputs()], &args[2 + form.inputs()]);
                same_dtype(low, high)?;
                ensure!(low.rank() == 0 && high.rank() == 0, "minval and maxval must be scalars");
                let (stream, out) = (source.open(args, 1)?, allocate(cx, low.dtype(), &args[0])?);
                let (low, high) = (low.integer()?, high.integer()?);
                ensure!(low < high || out.is_empty(), "minval {low} is not below maxval {high}");
                let span = high.abs_diff(low);
                integers(cx, stream, out, |bits| (low as u64).wrapping_add(bits % span))
            })
        });
    }
    for (name, form) in
        [("StatelessRandomUniformFullInt", Seeded), ("StatelessRandomUniformFullIntV2", Keyed)]
    {
        form.add(ops, name, 1, |setup, source| {
            let dtype = setup.get_or("dtype", DType::U64)?;
            kernel(move |args, cx| {
                integers(cx, source.open(args, 1)?, allocate(cx, dtype, &args[0])?, |bits| bits)
            })
        });
    }
}

/// `float32` numbers that differ at each call.
pub fn unseeded(cx: &Context, kind: Distribution, shape: &[usize]) -> Result<Tensor> {
    floats(cx, Stream::Fixed(fresh()), kind, cx.allocate(DType::F32, shape)?)
}

fn allocate(cx: &Context, dtype: DType, shape: &Tensor) -> Result<Tensor> {
    ensure!(shape.rank() == 1, "the shape must be a vector, got {}", shape.summary());
    cx.allocate(dtype, &sizes(shape)?)
}

/// Fills `out` with groups of `N` results, which start `stride` blocks apart.
fn fill<T: Element + Copy, const N: usize>(
    cx: &Context,
    stream: Stream,
    mut out: Tensor,
    stride: usize,
    group: &(dyn Fn(Philox) -> [T; N] + Sync),
) -> Result<Tensor> {
    // The blocks are claimed lazily, so that a sequence moves on only once the work is paid for.
    let blocks = out.len().saturating_mul(BLOCKS_PER_RESULT);
    let first = LazyLock::new(|| stream.claim(blocks));
    cx.fill(out.words_mut::<T>(), N, 16, &|start, out| {
        for (at, out) in (start / N..).zip(out.chunks_mut(N)) {
            out.copy_from_slice(&group(first.skip(at * stride))[..out.len()]);
        }
    })?;
    Ok(out)
}

fn integers(
    cx: &Context,
    stream: Stream,
    out: Tensor,
    from_bits: impl Fn(u64) -> u64 + Sync,
) -> Result<Tensor> {
    match out.dtype() {
        DType::I32 | DType::U32 => {
            fill(cx, stream, out, 1, &|at| at.block().map(|word| from_bits(word.into()) as u32))
        }
        DType::I64 | DType::U64 => fill(cx, stream, out, 1, &|at| {
            let [a, b, c, d] = at.block();
            [join(a, b), join(c, d)].map(&from_bits)
        }),
        dtype => bail!(Unimplemented, "dtype {dtype} is not supported by this op"),
    }
}

fn floats(cx: &Context, stream: Stream, kind: Distribution, out: Tensor) -> Result<Tensor> {
    let stride = |group: usize| match kind {
        Distribution::Truncated => group * BLOCKS_PER_RESULT / 4,
        _ => 1,
    };
    let singles = |at: Philox, mantissa: u32| match kind {
        Distribution::Uniform => at.block().map(|word| fraction(word, mantissa)),
        Distribution::Normal => normals(at.block()),
        Distribution::Truncated => first(at.blocks().flat_map(normals).filter(|x| x.abs() < 2.0)),
    };
    let doubles = |at: Philox| match kind {
        Distribution::Uniform => double_fractions(at.block()),
        Distribution::Normal => double_normals(at.block()),
        Distribution::Truncated => {
            first(at.blocks().flat_map(double_normals).filter(|x| x.abs() < 2.0))
        }
    };
    match out.dtype() {
        DType::F16 => fill(cx, stream, out, stride(4), &|at| singles(at, 10).map(f16::from_f32)),
        DType::BF16 => fill(cx, stream, out, stride(4), &|at| singles(at, 7).map(bf16::from_f32)),
        DType::F32 => fill(cx, stream, out, stride(4), &|at| singles(at, 23)),
        _ => fill(cx, stream, out, stride(2), &doubles),
    }
}

fn first<T: Default, const N: usize>(mut endless: impl Iterator<Item = T>) -> [T; N] {
    std::array::from_fn(|_| endless.next().unwrap_or_default())
}

/// The Box-Muller transform.
fn normals(block: Block) -> [f32; 4] {
    let [a, b, c, d] = block.map(|word| fraction(word, 23));
    let [[w, x], [y, z]] = [(a, b), (c, d)].map(|(size, turn)| {
        let radius = (-2.0 * size.max(1e-7).ln()).sqrt();
        let (sin, cos) = ((TAU * f64::from(turn)) as f32).sin_cos();
        [sin * radius, cos * radius]
    });
    [w, x, y, z]
}

pub fn double_normals(block: Block) -> [f64; 2] {
    let [size, turn] = double_fractions(block);
    let (radius, (sin, cos)) = ((-2.0 * size.max(1e-7).ln()).sqrt(), (TAU * turn).sin_cos());
    [sin * radius, cos * radius]
}
