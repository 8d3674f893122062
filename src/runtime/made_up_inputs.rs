//! Inputs that fit a signature, for when there are no real ones.

use super::function::Function;
use super::info::TensorSpec;
use super::interface::Interface;
use crate::error::{Result, bail, ensure};
use crate::tensor::{DType, Tensor, element_count};

/// The size of any open axis but the first.
const OPEN_SIZE: usize = 16;
const MAX_ELEMENTS: usize = 1 << 27;

impl Function {
    /// Inputs that fit the signature, for a benchmark or a smoke test. The function may still reject
    /// their values.
    ///
    /// An open first axis has `rows`, and any other 16. Floats are random between 0 and 1, integers
    /// are 0, booleans are true and strings are empty. An input with a default has that.
    pub fn made_up_inputs(&self, rows: usize) -> Result<Vec<(String, Tensor)>> {
        let interface = &self.0.interface;
        let tensors = interface.make_up(rows).map_err(|error| interface.locate(error))?;
        Ok(self.info().inputs.iter().map(|input| input.name.clone()).zip(tensors).collect())
    }
}

impl Interface {
    pub fn make_up(&self, rows: usize) -> Result<Vec<Tensor>> {
        let each = |(input, default): (_, &Option<Tensor>)| match default {
            Some(default) => Ok(default.clone()),
            None => make_up(input, rows),
        };
        self.info.inputs.iter().zip(&self.defaults).map(each).collect()
    }
}

fn make_up(input: &TensorSpec, rows: usize) -> Result<Tensor> {
    let (Some(dtype), Some(dims)) = (input.dtype, input.shape.dims()) else {
        bail!(
            InvalidArgument,
            "input {input} cannot be made up without a dtype and a rank; give it"
        )
    };
    let open_sizes = std::iter::once(rows).chain(std::iter::repeat(OPEN_SIZE));
    let shape = Vec::from_iter(dims.iter().zip(open_sizes).map(|(dim, open)| dim.unwrap_or(open)));
    let len = element_count(&shape)?;
    ensure!(
        len <= MAX_ELEMENTS,
        ResourceExhausted,
        "input {input} would have {len} elements, and at most {MAX_ELEMENTS} are made up"
    );
    let mut random = fastrand::Rng::with_seed(0);
    match dtype {
        DType::Bool => Tensor::from_vec(shape, vec![true; len]),
        _ if dtype.is_float() => {
            Tensor::from_vec(shape, (0..len).map(|_| random.f32()).collect())?.cast(dtype)
        }
        _ => Tensor::zeros(dtype, shape),
    }
}
