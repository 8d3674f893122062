//! Fourier transforms over the last axes.

use super::Translator;
use super::array::{Array, sizes};
use super::emit::type_attr;
use super::instruction::Instruction;
use super::size::Size;
use crate::error::{Result, bail, ensure, error};
use crate::tensor::DType;

impl Translator<'_> {
    pub fn fft_op(&mut self, it: &Instruction) -> Result<Array> {
        let ([x], attrs) = (it.operands()?, &it.op.attrs);
        let is_inverse = attrs.text("fft_type")?.starts_with('I');
        self.fft(x, it.result()?.0, &sizes(&attrs.ints("fft_length")?), is_inverse)
    }

    /// JAX once called the library DUCC. Its scale was always that of `fft`, and its axes the last.
    pub fn ducc_fft(&mut self, it: &Instruction, is_dynamic: bool) -> Result<Array> {
        let (([descriptor, x], _), (dtype, _)) = (it.split_operands()?, it.result()?);
        let bytes = self.literal_of(descriptor.value).and_then(|it| it.as_slice::<u8>().ok());
        let described =
            bytes.and_then(|bytes| read_descriptor(bytes, if is_dynamic { 3 } else { 5 }));
        let (axes, is_forward) =
            described.ok_or_else(|| error!(InvalidArgument, "its descriptor is malformed"))?;
        let signal =
            if dtype.is_complex() { x.dims.clone() } else { self.custom_result_dims(it, 0)? };
        self.fft(x, dtype, &signal[signal.len().saturating_sub(axes)..], !is_forward)
    }

    /// `lengths` are those of the signal, which is longer than the spectrum if it is real.
    fn fft(
        &mut self,
        x: &Array,
        dtype: DType,
        lengths: &[Size],
        is_inverse: bool,
    ) -> Result<Array> {
        let axes = lengths.len();
        ensure!((1..=x.rank().min(3)).contains(&axes), "it cannot transform {axes} axes");
        let (mut dims, last) = (x.dims.clone(), x.rank() - 1);
        let (ops, [real, complex]) = match (x.dtype.is_complex(), dtype.is_complex(), is_inverse) {
            (true, true, _) => {
                let ops = if is_inverse {
                    ["IFFT", "IFFT2D", "IFFT3D"]
                } else {
                    ["FFT", "FFT2D", "FFT3D"]
                };
                let input = self.tensor(x);
                let value =
                    self.emit(ops[axes - 1], dtype, &[input], &[("Tcomplex", type_attr(dtype))]);
                return Ok(Array::plain(value, x.dtype, dims));
            }
            (false, true, false) => {
                dims[last] =
                    if dims[last].is(0) { 0.into() } else { &self.quotient(&dims[last], 2) + 1 };
                (["RFFT", "RFFT2D", "RFFT3D"], [x.dtype, dtype])
            }
            (true, false, true) => {
                dims[last] = lengths[axes - 1].clone();
                (["IRFFT", "IRFFT2D", "IRFFT3D"], [dtype, x.dtype])
            }
            _ => bail!(InvalidArgument, "it cannot make {dtype} of {}", x.dtype),
        };
        let inputs = [self.tensor(x), self.vector(lengths)];
        let attrs = [("Treal", type_attr(real)), ("Tcomplex", type_attr(complex))];
        Ok(Array::plain(self.emit(ops[axes - 1], dtype, &inputs, &attrs), dtype, dims))
    }
}

/// Reads the length of a list of axes, and the flag in the field after it, from a FlatBuffers table.
fn read_descriptor(bytes: &[u8], axes_field: usize) -> Option<(usize, bool)> {
    let word = |at: usize| Some(i32::from_le_bytes(*bytes.get(at..)?.first_chunk()?) as isize);
    let half = |at: usize| Some(usize::from(u16::from_le_bytes(*bytes.get(at..)?.first_chunk()?)));
    let table = usize::try_from(word(0)?).ok()?;
    let offsets = table.checked_add_signed(-word(table)?)?;
    // A field that has its default is left out.
    let field = |number: usize| {
        let entry = Some(4 + 2 * number).filter(|&entry| Some(entry) < half(offsets))?;
        half(offsets + entry).filter(|&offset| offset != 0).map(|offset| table + offset)
    };
    let axes = field(axes_field)?;
    let count = usize::try_from(word(axes.checked_add_signed(word(axes)?)?)?).ok()?;
    Some((count, field(axes_field + 1).is_some_and(|at| bytes.get(at) != Some(&0))))
}
