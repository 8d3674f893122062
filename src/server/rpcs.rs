//! The methods of `PredictionService` and `ModelService`.

use std::time::Instant;

use bytes::Bytes;
use prost::Message;

use super::exchange::{Exchange, Failure, convert, size_of_outputs};
use super::limits::Reservation;
use super::metadata;
use crate::error::{Error, Result, bail, ensure, error};
use crate::graph::{decoded_bytes, encode_as_values, encode_tensor};
use crate::proto::decoded_footprint;
use crate::proto::schema::Schema;
use crate::proto::serving::*;
use crate::repository::config_file::model_list;
use crate::repository::inference::{self, Prediction};
use crate::repository::{ServedModel, Version};

#[derive(Clone, Copy)]
pub enum Method {
    Predict,
    Classify,
    Regress,
    MultiInference,
    GetModelMetadata,
    GetModelStatus,
    ReloadConfig,
}

impl Method {
    /// The method at a path, and its name.
    pub fn at(path: &str) -> Option<(&'static str, Self)> {
        let (service, name) = path.strip_prefix("/tensorflow.serving.")?.split_once('/')?;
        let methods: &[_] = match service {
            "PredictionService" => &[
                ("Predict", Self::Predict),
                ("Classify", Self::Classify),
                ("Regress", Self::Regress),
                ("MultiInference", Self::MultiInference),
                ("GetModelMetadata", Self::GetModelMetadata),
            ],
            "ModelService" => &[
                ("GetModelStatus", Self::GetModelStatus),
                ("HandleReloadConfigRequest", Self::ReloadConfig),
            ],
            _ => &[],
        };
        methods.iter().find(|method| method.0 == name).copied()
    }
}

pub fn decode<M: Message + Default>(message: Bytes) -> Result<M> {
    M::decode(message).map_err(|cause| error!(InvalidArgument, "the request is damaged: {cause}"))
}

/// The model's name and the version that a request asks for.
fn target(spec: Option<&ModelSpec>) -> Result<(&str, Version)> {
    let Some(spec) = spec.filter(|spec| !spec.name.is_empty()) else {
        bail!(InvalidArgument, "the request's model_spec has no name")
    };
    let version = match (spec.version, &spec.version_label) {
        (None, None) => Version::Latest,
        (None, Some(label)) => Version::Label(label.clone()),
        (Some(number), label) => {
            ensure!(label.is_none(), "the model_spec has both a version and a version_label");
            ensure!(number >= 0, "the version {number} is negative");
            Version::Number(number as u64)
        }
    };
    Ok((&spec.name, version))
}

/// A request whose message has come.
pub struct Rpc<'e, 'a> {
    pub exchange: &'e mut Exchange<'a>,
    pub message: Bytes,
    pub reservation: Reservation,
    pub deadline: Option<Instant>,
}

impl Rpc<'_, '_> {
    /// Returns the serialized reply.
    pub async fn run(mut self, method: Method) -> Result<Vec<u8>, Failure> {
        let (api, deadline) = (self.exchange.api, self.deadline);
        Ok(match method {
            Method::Predict => self.predict().await?,
            Method::Classify | Method::Regress => {
                let ExamplesRequest { model_spec, input } =
                    self.decode(&schema::EXAMPLES_REQUEST).await?;
                let model = self.find(model_spec.as_ref())?;
                let function =
                    inference::function(&model, &model_spec.unwrap_or_default().signature_name)?;
                let model_spec = Some(inference::model_spec(&model, function.info().name()));
                self.reserve_contexts(input.as_ref())?;
                let examples = inference::examples(input)?;
                if let Method::Classify = method {
                    let result = Some(inference::classify(&function, examples, deadline).await?);
                    ClassificationResponse { result, model_spec }.encode_to_vec()
                } else {
                    let result = Some(inference::regress(&function, examples, deadline).await?);
                    RegressionResponse { result, model_spec }.encode_to_vec()
                }
            }
            Method::MultiInference => {
                let request: MultiInferenceRequest =
                    self.decode(&schema::MULTI_INFERENCE_REQUEST).await?;
                let model =
                    self.find(request.tasks.first().and_then(|task| task.model_spec.as_ref()))?;
                self.reserve_contexts(request.input.as_ref())?;
                let results = inference::run_tasks(&model, request, deadline).await?;
                MultiInferenceResponse { results }.encode_to_vec()
            }
            Method::GetModelMetadata => {
                let request: ModelRequest = self.decode(&schema::MODEL_REQUEST).await?;
                let model = self.find(request.model_spec.as_ref())?;
                metadata::metadata_message(&model, &request.metadata_field)?.encode_to_vec()
            }
            Method::GetModelStatus => {
                let request: ModelRequest = self.decode(&schema::MODEL_REQUEST).await?;
                let (name, version) = target(request.model_spec.as_ref())?;
                metadata::status_message(&metadata::statuses(&api.repository, name, &version)?)
                    .encode_to_vec()
            }
            Method::ReloadConfig => self.reload().await?,
        })
    }

    /// Decodes the request if there is room for it, since that can take a hundred times its length.
    async fn decode<M: Message + Default + 'static>(
        &mut self,
        schema: &'static Schema,
    ) -> Result<M, Failure> {
        let (message, length) = (self.message.clone(), self.message.len());
        let footprint =
            convert(length, move || Ok::<_, Error>(decoded_footprint(&message, schema)));
        self.reservation.grow(footprint.await?.try_into().unwrap_or(usize::MAX))?;
        let message = std::mem::take(&mut self.message);
        Ok(convert(length, move || decode(message)).await?)
    }

    /// Counts the copy of the context that each example will get.
    fn reserve_contexts(&mut self, input: Option<&Input>) -> Result<(), Failure> {
        let lists = input
            .into_iter()
            .flat_map(|it| it.example_list.iter().chain(&it.example_list_with_context));
        self.reservation.grow(
            lists
                .map(|it| it.context.len().saturating_mul(it.examples.len()))
                .fold(0, usize::saturating_add),
        )
    }

    fn find(&mut self, spec: Option<&ModelSpec>) -> Result<ServedModel> {
        let (name, version) = target(spec)?;
        self.exchange.find(name, &version)
    }

    async fn predict(&mut self) -> Result<Vec<u8>, Failure> {
        let request: PredictRequest = self.decode(&schema::PREDICT_REQUEST).await?;
        let (api, model) = (self.exchange.api, self.find(request.model_spec.as_ref())?);
        let declared = request.inputs.values().map(decoded_bytes).fold(0, usize::saturating_add);
        api.limits.ensure_fits(declared)?;
        self.reservation.grow(declared)?;
        let read = convert(self.reservation.bytes(), {
            let model = model.clone();
            move || Prediction::new(&model, request)
        });
        let prediction = read.await?;
        let model_spec = Some(inference::model_spec(&model, prediction.function.info().name()));
        let outputs = prediction.run(self.deadline).await?;
        let encode = if api.packs_tensors { encode_tensor } else { encode_as_values };
        let write = convert(size_of_outputs(outputs.iter().map(|(_, tensor)| tensor)), move || {
            let outputs = outputs.into_iter().map(|(name, tensor)| Ok((name, encode(&tensor)?)));
            Ok(PredictResponse { outputs: outputs.collect::<Result<_>>()?, model_spec }
                .encode_to_vec())
        });
        write.await
    }

    async fn reload(&mut self) -> Result<Vec<u8>, Failure> {
        if !self.exchange.api.allows_reload {
            let error = error!(
                PermissionDenied,
                "this server's configuration cannot be reloaded by RPC; start it with --allow-reload"
            );
            return Err(error.disclosed().into());
        }
        let request: ReloadConfigRequest = self.decode(&schema::RELOAD_CONFIG_REQUEST).await?;
        let (models, repository) =
            (model_list(request.config.unwrap_or_default())?, self.exchange.api.repository.clone());
        // A task makes the whole change, even if the client goes away.
        let outcome = tokio::spawn(async move { repository.configure(models).await }).await;
        let outcome = outcome.map_err(|cause| error!(Internal, "{cause}"))?;
        outcome
            .inspect_err(|error| tracing::warn!(error = ?error.to_string(), "a reload failed"))?;
        Ok(ReloadConfigResponse { status: Some(StatusProto::default()) }.encode_to_vec())
    }
}
