//! Finds what padding does to a function's results, by calling the function with and without it.

use super::function::Function;
use super::interface::{Interface, input_position};
use super::warm_up::WARM_UP_LIMIT;
use crate::actors::{Batching, PaddedInput, Padding};
use crate::error::{Result, bail, ensure};
use crate::tensor::{DType, Tensor};

/// The length of the trial call, and the length that it is padded to.
const LENGTHS: [usize; 2] = [11, 16];
/// The share of an output's largest value by which rounding may change any of its values.
const TOLERANCE: f64 = 1e-3;
const HALF_TOLERANCE: f64 = 3e-2;

/// Fails if the function's results change when its inputs are padded as `batching` says.
pub async fn verified_padding(function: &Function, batching: &Batching) -> Result<Padding> {
    if batching.pads.is_empty() {
        return Ok(Padding::default());
    }
    let interface = &function.0.interface;
    let inputs = batching.pads.iter().map(|pad| padded_input(interface, &pad.input, &pad.value));
    let mut padding = Padding { inputs: inputs.collect::<Result<_>>()?, growing_axes: Vec::new() };

    let ([short, long], mut plain) = (LENGTHS, interface.make_up(1)?);
    for PaddedInput { index, value, .. } in &padding.inputs {
        let mut shape = plain[*index].shape().to_vec();
        shape[1] = short;
        plain[*index] = unlike(value, shape)?;
    }
    let padded = plain.iter().enumerate().map(|(input, tensor)| padding.pad(input, tensor, long));
    let padded = padded.collect::<Result<Vec<_>>>()?;
    let call = async |inputs: Vec<Tensor>| {
        // A worker or a plugin compiles a program for each new shape.
        let outputs = function.call_positional(inputs).timeout(30 * WARM_UP_LIMIT).await;
        outputs.map_err(|it| {
            it.within("a trial of padding failed; pad every input that has the length")
        })
    };
    let (plain, padded) = (call(plain).await?, call(padded).await?);

    for (output, ((name, plain), (_, padded))) in plain.iter().zip(padded.iter()).enumerate() {
        let sizes = plain.shape().iter().zip(padded.shape()).enumerate().skip(1);
        let growing = sizes.filter(|(_, (before, after))| **after == **before + long - short);
        padding.growing_axes.push(growing.map(|(axis, _)| axis).collect());
        ensure!(
            is_close(plain, &padding.cut(output, padded.clone(), long - short)?)?,
            FailedPrecondition,
            "padding changes the output {name:?}; pad with the values that the function ignores, \
             and pad its mask too"
        );
    }
    Ok(padding)
}

fn padded_input(interface: &Interface, name: &str, value: &Tensor) -> Result<PaddedInput> {
    let index = input_position(&interface.info.inputs, name)?;
    let spec = &interface.info.inputs[index];
    let (Some(dtype), Some(dims @ [None, None, ..])) = (spec.dtype, spec.shape.dims()) else {
        bail!(InvalidArgument, "input {spec} cannot be padded: its first two axes must be open")
    };
    let value = value.checked_cast(dtype);
    let value = value.map_err(|error| error.within(format_args!("the pad value of {name:?}")))?;
    Ok(PaddedInput { index, rank: dims.len(), value })
}

/// Makes up an input that the function cannot take for padding.
fn unlike(pad: &Tensor, shape: Vec<usize>) -> Result<Tensor> {
    let (dtype, len) = (pad.dtype(), shape.iter().product());
    if dtype == DType::String {
        return Tensor::from_vec(shape, vec![[&pad.words::<Vec<u8>>()[0][..], b"a"].concat(); len]);
    }
    // Both 0 and 1 are valid as a token and in a mask.
    let is_zero = pad.cast(DType::F64)?.words::<f64>() == [0.0];
    Tensor::from_vec(shape, vec![u8::from(is_zero); len])?.cast(dtype)
}

fn is_close(plain: &Tensor, padded: &Tensor) -> Result<bool> {
    if !plain.dtype().is_float() || plain.shape() != padded.shape() {
        return Ok(plain.is_identical(padded));
    }
    let tolerance = if plain.dtype().size() == Some(2) { HALF_TOLERANCE } else { TOLERANCE };
    let (plain, padded) = (plain.cast(DType::F64)?, padded.cast(DType::F64)?);
    let (plain, padded) = (plain.words::<f64>(), padded.words::<f64>());
    let largest = plain.iter().filter(|it| it.is_finite()).fold(0.0, |max, it| it.abs().max(max));
    let agree = |(a, b): (&f64, &f64)| {
        a == b || (a.is_nan() && b.is_nan()) || (a - b).abs() <= tolerance * largest
    };
    Ok(plain.iter().zip(padded).all(agree))
}
