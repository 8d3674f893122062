//! A call's inputs and outputs as JSON, for a service to take and give. The module needs the cargo
//! feature `json`.
//!
//! ```
//! use tensorcast::{Runtime, json};
//!
//! # futures::executor::block_on(async {
//! let runtime = Runtime::builder().start().await?;
//! let model = runtime.load("examples/digits/model").await?;
//!
//! let body = std::fs::read("examples/digits/samples.json").unwrap();
//! let request = json::Request::parse(&body)?;
//! let function = match request.signature_name() {
//!     Some(name) => model.signature(name)?,
//!     None => model.default_signature()?,
//! };
//! let outputs = function.call(request.inputs(function.info().inputs())?).await?;
//! assert!(json::write_outputs(outputs.iter())?.contains(r#""digit":[7,6,3,7,7]"#));
//! # Ok::<(), tensorcast::Error>(())
//! # }).unwrap();
//! ```
//!
//! # Requests
//!
//! | Form | Example |
//! | --- | --- |
//! | Inputs by name | `{"x": [1, 2], "y": [3, 4]}` |
//! | The only input | `[1, 2]` |
//! | TensorFlow Serving's columns | `{"inputs": {"x": [1, 2], "y": [3, 4]}}`, or `{"inputs": [1, 2]}` |
//! | Its rows | `{"instances": [{"x": 1, "y": 3}, {"x": 2, "y": 4}]}`, or `{"instances": [1, 2]}` |
//! | Its features, which become serialized `tf.Example`s | `{"context": {"town": "Weir"}, "examples": [{"age": 35.5}]}` |
//!
//! Any of the objects may have a `signature_name`. TensorFlow Serving's forms may have other keys,
//! which are ignored.
//!
//! # Tensors
//!
//! A tensor is a nested array. A complex number is the pair `[real, imaginary]`. JSON has no number
//! for NaN or infinity, so those values are the strings `"NaN"`, `"Infinity"` and `"-Infinity"`. In
//! a request they may also be bare, as Python writes them.
//!
//! Any string may be given in base64, as `{"b64": "gP4="}`. A string is written that way if it is
//! not UTF-8, or if its output's name ends in `_bytes`.

mod examples;
mod form;
mod number;
mod raw;
mod reply;
mod request;
#[cfg(feature = "server")]
pub(crate) mod serving;
mod spelling;
mod tensor;

pub use reply::Reply;
pub use request::Request;

use crate::error::{Error, Result, bail};
use crate::runtime::{DEFAULT_SIGNATURE, TensorSpec};
use crate::tensor::Tensor;

/// Reads the inputs of a function that takes `specs`, as [`Request::inputs`] does, for a service that
/// has only one function.
///
/// A request whose `signature_name` is not `serving_default` is
/// [`InvalidArgument`](crate::Code::InvalidArgument). To call the signature that a request names,
/// use [`Request`].
pub fn read_inputs(text: &[u8], specs: &[TensorSpec]) -> Result<Vec<(String, Tensor)>> {
    let request = Request::parse(text)?;
    match request.signature_name() {
        None | Some(DEFAULT_SIGNATURE) => request.inputs(specs),
        Some(name) => bail!(
            InvalidArgument,
            r#"the request's "signature_name" is {name:?}, but only {DEFAULT_SIGNATURE:?} can be asked for here"#
        ),
    }
}

/// Writes named tensors, such as [`Outputs::iter`](crate::Outputs::iter) gives, as one object. A
/// [`Reply`] writes the same text without holding it in memory.
pub fn write_outputs<'a>(
    outputs: impl IntoIterator<Item = (&'a str, &'a Tensor)>,
) -> Result<String> {
    let mut text = Vec::new();
    Reply::new(outputs)?.write_to(&mut text).map_err(Error::from_io)?;
    Ok(String::from_utf8(text).expect("JSON is UTF-8"))
}
