//! A call's inputs and outputs as JSON, for a service to take and give. It is the cargo feature `json`.
//!
//! A tensor is a nested array. JSON has no number for NaN or infinity, so those are the strings
//! `"NaN"`, `"Infinity"` and `"-Infinity"`. A complex number is the pair `[real, imaginary]`.
//!
//! ```
//! use tensorcast::{Runtime, json};
//!
//! # futures::executor::block_on(async {
//! let runtime = Runtime::builder().start().await?;
//! let classify = runtime.load("examples/digits/model").await?.default_signature()?;
//!
//! let request = std::fs::read("examples/digits/samples.json").unwrap();
//! let inputs = json::read_inputs(&request, classify.info().inputs())?;
//! let reply = json::write_outputs(classify.call(inputs).await?.iter())?;
//! assert!(reply.contains(r#""digit":[7,6,3,7,7]"#));
//! # Ok::<(), tensorcast::Error>(())
//! # }).unwrap();
//! ```

mod read;
mod spelling;
mod write;

use serde_json::Value;

use crate::error::{Result, bail, choices, error};
use crate::runtime::{TensorSpec, position};
use crate::tensor::Tensor;

/// Reads the inputs of a function that takes `specs`, with the dtypes that those give.
///
/// The text is an object of inputs by name, the only input by itself, or a TensorFlow Serving request
/// with `instances` or `inputs`. NaN and the infinities may be bare, as Python writes them. A value
/// that its dtype cannot hold is [`InvalidArgument`](crate::Code::InvalidArgument). Names and shapes
/// are left for the call to check.
pub fn read_inputs(text: &[u8], specs: &[TensorSpec]) -> Result<Vec<(String, Tensor)>> {
    let mut values = read::parse(&spelling::quote_bare_numbers(text))?;
    let keys: Option<Vec<&str>> = values.iter().map(|(name, _)| name.as_deref()).collect();
    let is_input = |key: &str| specs.iter().any(|spec| spec.name() == key);
    if keys.is_some_and(|keys| spelling::is_request(&keys, is_input)) {
        let fields = values.into_iter().filter_map(|(name, value)| Some((name?, value)));
        values = spelling::request_inputs(fields).map_err(|it| error!(InvalidArgument, "{it}"))?;
    }
    values.into_iter().map(|(name, value)| to_input(name, &value, specs)).collect()
}

fn to_input(name: Option<String>, value: &Value, specs: &[TensorSpec]) -> Result<(String, Tensor)> {
    let name = match (name, specs) {
        (Some(name), _) => name,
        (None, [only]) => only.name().to_owned(),
        (None, _) => bail!(
            InvalidArgument,
            "there is one array without a name, but the inputs are {}; use a JSON object",
            choices(specs.iter().map(TensorSpec::name))
        ),
    };
    let tensor = match position(specs, &name).map(|at| &specs[at]) {
        Some(spec) => read::to_tensor(value, spec)
            .map_err(|cause| error!(InvalidArgument, "input {name:?}: {cause}"))?,
        // The call reports an unknown name, with the names that are known.
        None => Tensor::default(),
    };
    Ok((name, tensor))
}

/// Writes named tensors, such as [`Outputs::iter`](crate::Outputs::iter) gives, as one object. It fails
/// for a string that is not UTF-8.
pub fn write_outputs<'a>(
    outputs: impl IntoIterator<Item = (&'a str, &'a Tensor)>,
) -> Result<String> {
    let entry = |(name, tensor): (&str, &Tensor)| {
        let value =
            write::to_value(tensor).map_err(|it| it.within(format_args!("output {name:?}")));
        Ok((name.to_owned(), value?))
    };
    Ok(Value::Object(outputs.into_iter().map(entry).collect::<Result<_>>()?).to_string())
}
