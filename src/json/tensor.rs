//! From nested arrays straight to a tensor.

use num_complex::Complex;

use super::number;
use super::raw::{RawJson, Token};
use crate::error::{Result, bail, ensure, error};
use crate::runtime::TensorSpec;
use crate::tensor::{DType, Element, MAX_RANK, Misfit, Narrow, Tensor, with_complex, with_number};

/// The text of one input.
#[derive(Clone, Copy)]
pub enum InputText<'s> {
    Whole(RawJson<'s>),
    /// The input's rows, of which there is at least one.
    Rows(&'s [RawJson<'s>]),
}

impl InputText<'_> {
    /// Takes the dtype from `spec` if it has one, and otherwise TensorFlow's default for the values.
    pub fn read(self, spec: &TensorSpec) -> Result<Tensor> {
        let dtype = spec.dtype().unwrap_or_else(|| self.default_dtype());
        let read = match dtype {
            DType::Bool => self.collect(|index, value| {
                value.boolean().ok_or_else(|| Misfit::Invalid.at(index, value, dtype))
            }),
            DType::String => self.collect(|index, value| {
                let bytes = value.bytes().map_err(|it| it.about(format_args!("element {index}")));
                bytes?.ok_or_else(|| Misfit::Invalid.at(index, value, dtype))
            }),
            _ if dtype.is_complex() => {
                with_complex!(dtype, T => self.complex::<T>(dtype), _ => unreachable!())
            }
            _ => with_number!(dtype, T => self.collect(number::read::<T>), _ => {
                Err(error!(InvalidArgument, "JSON cannot hold a {dtype}"))
            }),
        };
        read.and_then(|tensor| with_hidden_sizes(tensor, spec))
            .map_err(|error| error.about(format_args!("input {:?}", spec.name())))
    }

    fn parts(&self) -> &[RawJson<'_>] {
        match self {
            Self::Whole(whole) => std::slice::from_ref(whole),
            Self::Rows(rows) => rows,
        }
    }

    fn default_dtype(self) -> DType {
        let has_floats = || self.parts().iter().any(|part| part.0.contains(['.', 'e', 'E', '"']));
        match self.parts()[0].descend().1.as_bytes() {
            [b't' | b'f', ..] => DType::Bool,
            [b'"' | b'{', ..] => DType::String,
            [b'-' | b'0'..=b'9', ..] if !has_floats() => DType::I32,
            _ => DType::F32,
        }
    }

    fn complex<T: Narrow>(self, dtype: DType) -> Result<Tensor>
    where
        Complex<T>: Element,
    {
        let parts = self.collect(number::read::<T>)?;
        let shape = match parts.shape() {
            [shape @ .., 2] => shape,
            shape if parts.is_empty() => shape,
            _ => bail!(InvalidArgument, "each {dtype} value must be a pair [real, imaginary]"),
        };
        let pairs = parts.words::<T>().chunks_exact(2);
        Tensor::from_vec(shape, pairs.map(|pair| Complex::new(pair[0], pair[1])).collect())
    }

    fn collect<T: Element>(self, read: impl Fn(usize, RawJson<'_>) -> Result<T>) -> Result<Tensor> {
        let mut elements = Vec::new();
        let shape = self.walk(&mut |value| {
            elements.push(read(elements.len(), value)?);
            Ok(())
        })?;
        elements.shrink_to_fit();
        Tensor::from_vec(shape, elements)
    }

    /// Visits the elements in row-major order, and returns the shape.
    fn walk(self, visit: &mut dyn FnMut(RawJson<'_>) -> Result<()>) -> Result<Vec<usize>> {
        let (rank, _) = self.parts()[0].descend();
        ensure!(rank <= MAX_RANK, "it is nested {rank} deep, and the limit is {MAX_RANK}");
        // The first array at each depth settles the size of all.
        let (mut sizes, mut lens) = (vec![None; rank], vec![0; rank + 1]);
        let (mut depth, mut count) = (0, 0);
        for part in self.parts() {
            for token in part.tokens() {
                match token {
                    Token::Open if depth < rank => {
                        lens[depth] += 1;
                        depth += 1;
                        lens[depth] = 0;
                    }
                    Token::Close if *sizes[depth - 1].get_or_insert(lens[depth]) == lens[depth] => {
                        depth -= 1;
                    }
                    Token::Leaf(value) if depth == rank => {
                        visit(value)?;
                        lens[depth] += 1;
                        count += 1;
                    }
                    _ => bail!(
                        InvalidArgument,
                        "its rows differ in length or depth, after element {count}"
                    ),
                }
            }
        }
        let rows = matches!(self, Self::Rows(_)).then_some(lens[0]);
        Ok(rows.into_iter().chain(sizes.into_iter().flatten()).collect())
    }
}

/// Nesting cannot show the sizes that come after a zero, so those sizes are taken from the spec.
fn with_hidden_sizes(tensor: Tensor, spec: &TensorSpec) -> Result<Tensor> {
    let (true, Some(dims)) = (tensor.is_empty(), spec.shape().dims()) else { return Ok(tensor) };
    let hidden = dims.iter().skip(tensor.rank()).map(|dim| dim.unwrap_or(0));
    let shape = Vec::from_iter(tensor.shape().iter().copied().chain(hidden));
    tensor.reshape(shape)
}
