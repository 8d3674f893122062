//! Writing, combining and picking by index, on which the scatters and the sparse ops are built.

use super::create::filled;
use crate::error::{Result, bail, ensure};
use crate::kernels::base::{Context, Number, same_dtype, with_wide};
use crate::tensor::{DType, Element, Tensor, with_word};

/// How a row joins the one that is already in its place.
#[derive(Clone, Copy, PartialEq)]
pub enum Merge {
    Replace,
    Add,
    Subtract,
    Multiply,
    Max,
    Min,
    /// Like `Max`, but a NaN in the new row changes nothing.
    Raise,
    /// Like `Min`, but a NaN in the new row changes nothing.
    Lower,
}

impl Merge {
    /// Merges row `n` of `rows` into row `places[n]` of `base`, in order. A negative place drops
    /// its row. The caller has checked that the others lie inside `base`.
    pub fn rows(self, cx: &Context, base: Tensor, places: &[i64], rows: &Tensor) -> Result<Tensor> {
        same_dtype(&base, rows)?;
        if rows.is_empty() {
            return Ok(base);
        }
        cx.spend(rows.footprint() / 2 + 4 * places.len())?;
        let dtype = base.dtype();
        if self == Self::Replace {
            let mut out = cx.writable(base)?;
            with_word!(dtype, T => {
                each_row::<T>(out.words_mut(), places, rows.words(), T::clone_from)
            });
            return Ok(out);
        }
        let widen = |x: Tensor| match dtype {
            DType::Bool => cx.cast(x, DType::I32),
            _ => cx.widen_owned(x),
        };
        let (mut out, rows) = (cx.writable(widen(base)?)?, widen(rows.clone())?);
        with_wide!(out.dtype(), T => {
            self.typed::<T>(out.words_mut(), places, rows.words(), -1i8 as T)
        });
        cx.cast(out, dtype)
    }

    fn typed<T: Number>(self, out: &mut [T], places: &[i64], rows: &[T], minus_one: T) {
        match self {
            Self::Multiply => each_row(out, places, rows, |to, x| *to = to.times(*x)),
            Self::Max => each_row(out, places, rows, |to, x| *to = to.larger(*x)),
            Self::Min => each_row(out, places, rows, |to, x| *to = to.smaller(*x)),
            Self::Raise => {
                each_row(out, places, rows, |to, x| *to = if *x > *to { *x } else { *to })
            }
            Self::Lower => {
                each_row(out, places, rows, |to, x| *to = if *x < *to { *x } else { *to })
            }
            _ => {
                let sign = if self == Self::Subtract { minus_one } else { T::ONE };
                each_row(out, places, rows, |to, x| *to = to.plus(x.times(sign)))
            }
        }
    }
}

fn each_row<T>(out: &mut [T], places: &[i64], rows: &[T], merge: impl Fn(&mut T, &T)) {
    let width = rows.len() / places.len();
    for (&place, row) in places.iter().zip(rows.chunks_exact(width)) {
        if let Ok(place) = usize::try_from(place) {
            out[place * width..][..width].iter_mut().zip(row).for_each(|(to, x)| merge(to, x));
        }
    }
}

/// Makes a tensor of zeros that may be overwritten.
pub fn zeros(cx: &Context, dtype: DType, shape: &[usize]) -> Result<Tensor> {
    cx.writable(filled(cx, shape, &Tensor::zeros(dtype, [])?)?)
}

/// Maps an element of the output to its place in the input, if it has one.
pub type Source<'a> = dyn Fn(usize) -> Option<usize> + Sync + 'a;

/// Overwrites each element of `base` that has a source in `x`.
pub fn pick(cx: &Context, base: Tensor, x: &Tensor, source: &Source) -> Result<Tensor> {
    fn typed<T: Element>(cx: &Context, out: &mut [T], x: &[T], source: &Source) -> Result<()> {
        cx.fill(out, 1, 8, &|start, out| {
            for (out, at) in out.iter_mut().zip(start..) {
                if let Some(from) = source(at) {
                    out.clone_from(&x[from]);
                }
            }
        })
    }
    same_dtype(&base, x)?;
    let mut out = cx.writable(base)?;
    with_word!(x.dtype(), T => typed::<T>(cx, out.words_mut(), x.words(), source))?;
    Ok(out)
}

pub fn check_indices(cx: &Context, indices: &[i64], len: usize) -> Result<()> {
    cx.spend(indices.len())?;
    match indices.iter().find(|&&index| index as u64 >= len as u64) {
        Some(bad) => bail!(InvalidArgument, "index {bad} is not in [0, {len})"),
        None => Ok(()),
    }
}

/// The row-major place of `index` in a shape that a tensor has, if it lies inside.
pub fn flat_index(index: &[i64], shape: &[usize]) -> Option<i64> {
    index.iter().zip(shape).try_fold(0, |flat, (&index, &size)| {
        ((index as u64) < size as u64).then(|| flat * size as i64 + index)
    })
}

/// Counts how often each number below `len` occurs among `ids`, which hold no other numbers.
pub fn tally(cx: &Context, ids: &[i64], len: usize) -> Result<Tensor> {
    cx.spend(2 * ids.len())?;
    let mut counts = zeros(cx, DType::I64, &[len])?;
    let slots = counts.words_mut::<i64>();
    ids.iter().for_each(|&id| slots[id as usize] += 1);
    Ok(counts)
}

/// Returns zero, followed by the running totals of `len` lengths.
pub fn offsets(cx: &Context, len: usize, lengths: impl Iterator<Item = i64>) -> Result<Tensor> {
    let totals = lengths.scan(0i64, |total, length| {
        *total = total.saturating_add(length);
        Some(*total)
    });
    cx.collect(&[len.saturating_add(1)], std::iter::once(0).chain(totals))
}

/// The numbers below `len` that pass a test.
pub fn indices_where(cx: &Context, len: usize, test: &dyn Fn(usize) -> bool) -> Result<Tensor> {
    cx.spend(len.saturating_mul(8))?;
    let passed = (0..len).filter(|&at| test(at));
    cx.collect(&[passed.clone().count()], passed.map(|at| at as i64))
}

/// The shape of what each element of `indices` stands for in `data`.
pub fn row_shape<'a>(data: &'a Tensor, indices: &Tensor) -> Result<&'a [usize]> {
    ensure!(
        data.shape().starts_with(indices.shape()),
        "shape {:?} does not start with that of the indices, {:?}",
        data.shape(),
        indices.shape()
    );
    Ok(&data.shape()[indices.rank()..])
}
