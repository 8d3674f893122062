//! The versions that are served, as requests find them.

use std::collections::BTreeMap;
use std::fmt;
use std::sync::Arc;

use parking_lot::RwLock;

use crate::error::{Error, Result, error};
use crate::runtime::{Function, Model};

/// The version that a request asks for.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Version {
    /// The highest that is served.
    #[default]
    Latest,
    /// The one with this number.
    Number(u64),
    /// The one with this [label](super::ModelConfig::label).
    Label(String),
}

/// One version of a model, ready for calls. Clones share it.
#[derive(Clone)]
pub struct ServedModel(Arc<Served>);

struct Served {
    name: String,
    version: u64,
    model: Model,
    /// The functions that take the place of the model's own.
    functions: BTreeMap<String, Function>,
}

impl ServedModel {
    pub(super) fn new(
        name: &str,
        version: u64,
        model: Model,
        functions: BTreeMap<String, Function>,
    ) -> Self {
        Self(Arc::new(Served { name: name.to_owned(), version, model, functions }))
    }

    /// The model's name in the repository.
    pub fn name(&self) -> &str {
        &self.0.name
    }

    /// The version's number.
    pub fn version(&self) -> u64 {
        self.0.version
    }

    /// The model, whose own functions are not batched.
    pub fn model(&self) -> &Model {
        &self.0.model
    }

    /// Like [`Model::signature`], with the repository's batching.
    pub fn signature(&self, name: &str) -> Result<Function> {
        self.0.functions.get(name).cloned().map_or_else(|| self.0.model.signature(name), Ok)
    }

    fn awaits_worker(&self) -> bool {
        let signatures = self.0.model.info().signatures().iter();
        signatures.flat_map(|it| self.0.model.signature(it.name())).all(|it| it.awaits_worker())
    }

    /// Like [`Model::default_signature`], with the repository's batching.
    pub fn default_signature(&self) -> Result<Function> {
        self.signature(self.0.model.default_signature_name())
    }
}

impl fmt::Debug for ServedModel {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("ServedModel")
            .field("name", &self.name())
            .field("version", &self.version())
            .finish()
    }
}

/// Where a version is in its life.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum VersionState {
    /// Its files may still be being copied.
    Waiting,
    /// It is being loaded or warmed up.
    Loading,
    /// It is served.
    Available,
    /// It is no longer served, or has failed to load.
    Ended,
}

/// What has become of a version.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct VersionStatus {
    /// The version's number.
    pub version: u64,
    /// Its state.
    pub state: VersionState,
    /// Why it failed to load.
    pub error: Option<Error>,
}

/// What requests see of one model.
#[derive(Default)]
pub struct CatalogEntry {
    pub served: BTreeMap<u64, ServedModel>,
    pub labels: BTreeMap<String, u64>,
    pub statuses: Vec<VersionStatus>,
}

#[derive(Default)]
pub struct Catalog(RwLock<BTreeMap<String, CatalogEntry>>);

impl Catalog {
    pub fn publish(&self, name: &str, entry: CatalogEntry) {
        let latest = entry.served.keys().next_back().copied().unwrap_or(0);
        metrics::gauge!("tensorcast_model_version", "model" => name.to_owned()).set(latest as f64);
        self.0.write().insert(name.to_owned(), entry);
    }

    pub fn remove(&self, name: &str) {
        self.publish(name, CatalogEntry::default());
        self.0.write().remove(name);
    }

    /// The errors have TensorFlow Serving's words, which clients look for.
    pub fn get(&self, name: &str, version: &Version) -> Result<ServedModel> {
        let catalog = self.0.read();
        let (entry, shown) = (catalog.get(name), name.escape_debug());
        let number = match version {
            Version::Latest => None,
            Version::Number(number) => Some(number),
            Version::Label(label) => {
                Some(entry.and_then(|it| it.labels.get(label)).ok_or_else(|| {
                    error!(
                        InvalidArgument,
                        "Unrecognized servable version label: {}",
                        label.escape_debug()
                    )
                })?)
            }
        };
        let served = entry.and_then(|CatalogEntry { served, .. }| match number {
            Some(number) => served.get(number),
            None => served.values().next_back(),
        });
        served.cloned().ok_or_else(|| {
            let request =
                number.map_or(format!("Latest({shown})"), |it| format!("Specific({shown}, {it})"));
            error!(NotFound, "Servable not found for request: {request}").disclosed()
        })
    }

    pub fn names(&self) -> Vec<String> {
        self.0.read().keys().cloned().collect()
    }

    pub fn status(&self, name: &str) -> Result<Vec<VersionStatus>> {
        let statuses = self.0.read().get(name).map(|entry| entry.statuses.clone());
        statuses.filter(|statuses| !statuses.is_empty()).ok_or_else(|| {
            error!(NotFound, "Could not find any versions of model {}", name.escape_debug())
                .disclosed()
        })
    }

    pub fn is_ready(&self) -> bool {
        let catalog = self.0.read();
        let mut served = catalog.values().flat_map(|entry| entry.served.values());
        catalog.is_empty() || served.any(|model| !model.awaits_worker())
    }
}
