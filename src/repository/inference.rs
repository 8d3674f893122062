//! What TensorFlow Serving's predict, classify and regress mean, whichever way a request came.

use std::collections::HashSet;
use std::time::Instant;

use futures::future::try_join_all;

use super::ServedModel;
use crate::error::{Code, Error, Result, bail, choices, ensure, error};
use crate::graph::decode_exactly;
use crate::proto::prepend_context;
use crate::proto::serving::{
    Class, ClassificationResult, Classifications, ExampleList, InferenceResult, InferenceTask,
    Input, ModelSpec, MultiInferenceRequest, PredictRequest, Regression, RegressionResult,
};
use crate::runtime::{Function, Outputs, TensorSpec, position};
use crate::tensor::{DType, Tensor};

const CLASSIFY: &str = "tensorflow/serving/classify";
const REGRESS: &str = "tensorflow/serving/regress";

/// The function of the signature that a request names, or of the default one.
pub fn function(model: &ServedModel, name: &str) -> Result<Function> {
    let function = if name.is_empty() { model.default_signature() } else { model.signature(name) };
    // Clients take `NotFound` to mean that there is no such model.
    function.map_err(|error| match error.code() {
        Code::NotFound => Error::new(Code::InvalidArgument, error.reason()),
        _ => error,
    })
}

/// What a reply says of who gave it.
pub fn model_spec(model: &ServedModel, signature: &str) -> ModelSpec {
    ModelSpec {
        name: model.name().to_owned(),
        version: Some(model.version() as i64),
        signature_name: signature.to_owned(),
        version_label: None,
    }
}

/// A `PredictRequest` that has been read.
pub struct Prediction {
    pub function: Function,
    inputs: Vec<(String, Tensor)>,
    /// The positions of the outputs that are asked for.
    outputs: Vec<usize>,
}

impl Prediction {
    pub fn new(model: &ServedModel, request: PredictRequest) -> Result<Self> {
        let function = function(model, &request.model_spec.unwrap_or_default().signature_name)?;
        let (specs, mut outputs) = (function.info().outputs(), Vec::new());
        for name in &request.output_filter {
            let Some(index) = position(specs, name) else {
                let known = choices(specs.iter().map(TensorSpec::name));
                bail!(InvalidArgument, "output_filter names {name:?}, but the outputs are {known}")
            };
            ensure!(!outputs.contains(&index), "output_filter names {name:?} twice");
            outputs.push(index);
        }
        if outputs.is_empty() {
            outputs.extend(0..specs.len());
        }
        let decode = |(name, proto)| match decode_exactly(&proto) {
            Ok(tensor) => Ok((name, tensor)),
            Err(error) => Err(error.about(format_args!("input {name:?}"))),
        };
        let inputs = request.inputs.into_iter().map(decode).collect::<Result<_>>()?;
        Ok(Self { function, inputs, outputs })
    }

    pub async fn run(self, deadline: Option<Instant>) -> Result<Vec<(String, Tensor)>> {
        let outputs = self.function.call_with_any_shapes(self.inputs, deadline).await?;
        let named = |index: usize| {
            (self.function.info().outputs()[index].name().to_owned(), outputs[index].clone())
        };
        Ok(self.outputs.into_iter().map(named).collect())
    }
}

/// Returns a vector of serialized examples.
pub fn examples(input: Option<Input>) -> Result<Tensor> {
    let list = input.and_then(|input| input.example_list_with_context.or(input.example_list));
    let ExampleList { mut examples, context } = list.unwrap_or_default();
    ensure!(!examples.is_empty(), "the input has no examples");
    prepend_context(&context, &mut examples)?;
    Ok(examples.into())
}

async fn call(function: &Function, examples: Tensor, deadline: Option<Instant>) -> Result<Outputs> {
    let input = match function.info().inputs() {
        [only] if only.dtype() == Some(DType::String) => only.name().to_owned(),
        _ => bail!(
            InvalidArgument,
            "the signature {:?} does not take examples as its only input; use predict",
            function.info().name()
        ),
    };
    function.call_with_any_shapes(vec![(input, examples)], deadline).await
}

fn ensure_has_any(function: &Function, wanted: &[&str]) -> Result<()> {
    let (name, outputs) = (function.info().name(), function.info().outputs());
    ensure!(
        wanted.iter().any(|wanted| position(outputs, wanted).is_some()),
        "the signature {name:?} has no output {}; its outputs are {}",
        Vec::from_iter(wanted.iter().map(|it| format!("{it:?}"))).join(" or "),
        choices(outputs.iter().map(TensorSpec::name))
    );
    Ok(())
}

pub async fn classify(
    function: &Function,
    examples: Tensor,
    deadline: Option<Instant>,
) -> Result<ClassificationResult> {
    ensure_has_any(function, &["classes", "scores"])?;
    let (count, outputs) = (examples.len(), call(function, examples, deadline).await?);
    let (labels, scores, mut width) = (outputs.get("classes"), outputs.get("scores"), None);
    for (name, tensor, dtype) in
        [("classes", labels, DType::String), ("scores", scores, DType::F32)]
    {
        let Some(tensor) = tensor else { continue };
        let fits = matches!(*tensor.shape(), [rows, own] if rows == count && *width.get_or_insert(own) == own);
        ensure!(
            fits && tensor.dtype() == dtype,
            "output {name:?} is {}, not {dtype} with a row of classes for each of {count} examples",
            tensor.summary()
        );
    }
    let width = width.unwrap_or(0);
    let class = |at: usize| Class {
        label: labels
            .map(|it| String::from_utf8_lossy(&it.words::<Vec<u8>>()[at]).into())
            .unwrap_or_default(),
        score: scores.map_or(0.0, |scores| scores.words()[at]),
    };
    let example =
        |row| Classifications { classes: (row * width..(row + 1) * width).map(class).collect() };
    Ok(ClassificationResult { classifications: (0..count).map(example).collect() })
}

pub async fn regress(
    function: &Function,
    examples: Tensor,
    deadline: Option<Instant>,
) -> Result<RegressionResult> {
    ensure_has_any(function, &["outputs"])?;
    let (count, outputs) = (examples.len(), call(function, examples, deadline).await?);
    let values = &outputs["outputs"];
    ensure!(
        values.dtype() == DType::F32
            && matches!(*values.shape(), [rows] | [rows, 1] if rows == count),
        r#"output "outputs" is {}, not one float32 for each of {count} examples"#,
        values.summary()
    );
    Ok(RegressionResult {
        regressions: values.words().iter().map(|&value| Regression { value }).collect(),
    })
}

/// Runs each task of a multi-inference request on the same examples.
pub async fn run_tasks(
    model: &ServedModel,
    request: MultiInferenceRequest,
    deadline: Option<Instant>,
) -> Result<Vec<InferenceResult>> {
    let (examples, mut tasks, mut names, mut signatures) =
        (examples(request.input)?, Vec::new(), HashSet::new(), HashSet::new());
    for InferenceTask { model_spec, method_name } in request.tasks {
        let ModelSpec { name, signature_name, .. } = model_spec.unwrap_or_default();
        let function = function(model, &signature_name)?;
        names.insert(name);
        ensure!(names.len() == 1, "all the tasks must be for the same model");
        let signature = function.info().name();
        ensure!(
            signatures.insert(signature.to_owned()),
            "two tasks have the signature {signature:?}"
        );
        tasks.push((function, method_name));
    }
    let examples = &examples;
    let run = |(function, method): (Function, String)| async move {
        let model_spec = Some(model_spec(model, function.info().name()));
        let mut result = InferenceResult { model_spec, ..InferenceResult::default() };
        match &*method {
            CLASSIFY => {
                result.classification_result =
                    Some(classify(&function, examples.clone(), deadline).await?)
            }
            REGRESS => {
                result.regression_result =
                    Some(regress(&function, examples.clone(), deadline).await?)
            }
            _ => {
                return Err(error!(
                    Unimplemented,
                    "the method_name {method:?} is not {CLASSIFY:?} or {REGRESS:?}"
                ));
            }
        }
        Ok(result)
    };
    try_join_all(tasks.into_iter().map(run)).await
}
