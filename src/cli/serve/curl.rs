//! A first request to try.

use std::io::Write;
use std::time::Duration;

use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, utf8_percent_encode};
use tempfile::NamedTempFile;
use tensorcast::repository::{Repository, ServedModel, Version};
use tensorcast::{Result, Tensor, json};

use crate::files::io_error;

/// A longer body goes in a file.
const MAX_INLINE_BYTES: usize = 1000;
const TRIAL_LIMIT: Duration = Duration::from_secs(10);
const NOT_IN_URLS: &AsciiSet = &NON_ALPHANUMERIC.remove(b'-').remove(b'_').remove(b'.');

pub struct Example {
    pub line: String,
    /// The body, which is deleted when this is dropped.
    _file: Option<NamedTempFile>,
}

/// A prediction if the model takes made-up inputs, and otherwise a request for its signatures.
pub async fn example(repository: &Repository, origin: &str) -> Result<Example> {
    let model = repository.get(&repository.names()[0], &Version::Latest)?;
    let url = format!("{origin}/v1/models/{}", utf8_percent_encode(model.name(), NOT_IN_URLS));
    let Some(body) = accepted_body(&model).await else {
        return Ok(Example { line: format!("curl {url}/metadata"), _file: None });
    };
    let (data, file) = if body.len() <= MAX_INLINE_BYTES {
        (body, None)
    } else {
        let file = tempfile::Builder::new().prefix("request").suffix(".json").tempfile();
        let file = file.and_then(|mut file| file.write_all(body.as_bytes()).map(|()| file));
        let file = file.map_err(|cause| io_error(&std::env::temp_dir(), cause))?;
        (format!("@{}", file.path().display()), Some(file))
    };
    Ok(Example {
        line: format!("curl {url}:predict -d '{}'", data.replace('\'', r"'\''")),
        _file: file,
    })
}

async fn accepted_body(model: &ServedModel) -> Option<String> {
    let function = model.default_signature().ok().filter(|function| function.is_pure())?;
    let zeros =
        |(name, it): (String, Tensor)| Some((name, Tensor::zeros(it.dtype(), it.shape()).ok()?));
    let inputs: Vec<_> =
        function.made_up_inputs(1).ok()?.into_iter().map(zeros).collect::<Option<_>>()?;
    function.call(inputs.clone()).timeout(TRIAL_LIMIT).await.ok()?;
    let columns = json::write_outputs(inputs.iter().map(|(name, tensor)| (name.as_str(), tensor)));
    Some(format!(r#"{{"inputs":{}}}"#, columns.ok()?))
}
