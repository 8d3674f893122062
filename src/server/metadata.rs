//! A model's status and signatures, as messages and in protobuf's mapping to JSON.

use std::collections::BTreeMap;

use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use prost::Message;
use serde_json::{Map, Value, json};

use crate::error::{Error, Result, ensure, error};
use crate::graph::{decode_tensor, encode_tensor};
use crate::proto::serving::{
    GetModelMetadataResponse, GetModelStatusResponse, ModelVersionStatus, SignatureDefMap,
    StatusProto,
};
use crate::proto::{Any, SignatureDef, TensorInfo, TensorProto, TensorShapeProto, schema};
use crate::repository::{Repository, ServedModel, Version, VersionState, VersionStatus, inference};

const SIGNATURE_DEF: &str = "signature_def";

/// The status of the version that is named, or else of every version.
pub fn statuses(
    repository: &Repository,
    name: &str,
    version: &Version,
) -> Result<Vec<VersionStatus>> {
    let number = match version {
        Version::Latest => return repository.status(name),
        Version::Number(number) => *number,
        Version::Label(_) => repository.get(name, version)?.version(),
    };
    let found = repository.status(name).into_iter().flatten().find(|it| it.version == number);
    found.map(|status| vec![status]).ok_or_else(|| {
        error!(NotFound, "Could not find version {number} of model {}", name.escape_debug())
            .disclosed()
    })
}

/// The state's name and number in `ModelVersionStatus`.
fn state(state: VersionState) -> (&'static str, i32) {
    match state {
        VersionState::Waiting => ("START", 10),
        VersionState::Loading => ("LOADING", 20),
        VersionState::Available => ("AVAILABLE", 30),
        VersionState::Ended => ("END", 50),
    }
}

fn status_proto(error: Option<&Error>) -> StatusProto {
    let convert = |error: &Error| StatusProto {
        error_code: error.code() as i32,
        error_message: error.reason().to_owned(),
    };
    error.map(convert).unwrap_or_default()
}

pub fn status_message(statuses: &[VersionStatus]) -> GetModelStatusResponse {
    let convert = |status: &VersionStatus| ModelVersionStatus {
        version: status.version as i64,
        state: state(status.state).1,
        status: Some(status_proto(status.error.as_ref())),
    };
    GetModelStatusResponse { model_version_status: statuses.iter().map(convert).collect() }
}

pub fn status_json(statuses: &[VersionStatus]) -> Vec<u8> {
    let convert = |status: &VersionStatus| {
        let (code, message) =
            status.error.as_ref().map_or(("OK", ""), |it| (it.code().name(), it.reason()));
        json!({
            "version": status.version.to_string(),
            "state": state(status.state).0,
            "status": {"error_code": code, "error_message": message},
        })
    };
    pretty(&json!({"model_version_status": Value::from_iter(statuses.iter().map(convert))}))
}

fn pretty(value: &Value) -> Vec<u8> {
    format!("{value:#}\n").into_bytes()
}

pub fn metadata_message(
    model: &ServedModel,
    fields: &[String],
) -> Result<GetModelMetadataResponse> {
    ensure!(
        !fields.is_empty() && fields.iter().all(|field| field == SIGNATURE_DEF),
        "the metadata_field must be {SIGNATURE_DEF:?}"
    );
    let signatures = SignatureDefMap { signature_def: model.model().info().signature_defs.clone() };
    let type_url = "type.googleapis.com/tensorflow.serving.SignatureDefMap".to_owned();
    Ok(GetModelMetadataResponse {
        model_spec: Some(inference::model_spec(model, "")),
        metadata: [(SIGNATURE_DEF.to_owned(), Any { type_url, value: signatures.encode_to_vec() })]
            .into(),
    })
}

pub fn metadata_json(model: &ServedModel) -> Result<Vec<u8>> {
    let signatures = object(&model.model().info().signature_defs, |encoded| {
        let signature =
            SignatureDef::decode(&encoded[..]).map_err(|cause| error!(Internal, "{cause}"))?;
        Ok(json!({
            "inputs": object(&signature.inputs, |info| Ok(tensor_info(info)))?,
            "outputs": object(&signature.outputs, |info| Ok(tensor_info(info)))?,
            "method_name": signature.method_name,
            "defaults": object(&signature.defaults, tensor)?,
        }))
    })?;
    Ok(pretty(&json!({
        "model_spec": {"name": model.name(), "signature_name": "", "version": model.version().to_string()},
        "metadata": {SIGNATURE_DEF: {SIGNATURE_DEF: signatures}},
    })))
}

fn object<T>(
    map: &BTreeMap<String, T>,
    convert: impl Fn(&T) -> Result<Value>,
) -> Result<Map<String, Value>> {
    map.iter().map(|(key, value)| Ok((key.clone(), convert(value)?))).collect()
}

fn typed(dtype: i32, shape: Option<&TensorShapeProto>) -> Value {
    let mut fields =
        json!({"dtype": schema::data_type_name(dtype).map_or(json!(dtype), Value::from)});
    if let Some(TensorShapeProto { dim, unknown_rank }) = shape {
        let dims = dim.iter().map(|dim| json!({"size": dim.size.to_string(), "name": ""}));
        fields["tensor_shape"] =
            json!({"dim": Value::from_iter(dims), "unknown_rank": unknown_rank});
    }
    fields
}

fn tensor_info(info: &TensorInfo) -> Value {
    let mut fields = typed(info.dtype, info.tensor_shape.as_ref());
    fields["name"] = json!(info.name);
    fields
}

fn tensor(proto: &TensorProto) -> Result<Value> {
    let packed = encode_tensor(&decode_tensor(proto)?)?;
    let mut fields = typed(packed.dtype, packed.tensor_shape.as_ref());
    fields["tensor_content"] = json!(STANDARD.encode(&packed.tensor_content));
    fields["string_val"] = packed.string_val.iter().map(|bytes| STANDARD.encode(bytes)).collect();
    Ok(fields)
}
