//! Which versions of a model are served, and from where.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use super::folder;
use crate::actors::Batching;
use crate::error::{Result, ensure};

/// One model of a [`Repository`](super::Repository).
#[derive(Clone, Debug, PartialEq, Eq)]
#[must_use]
pub struct ModelConfig {
    pub(super) name: String,
    pub(super) base_path: PathBuf,
    pub(super) policy: VersionPolicy,
    pub(super) labels: BTreeMap<String, u64>,
    pub(super) batching: Option<Batching>,
}

/// Which of the versions in a model's folder are served.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum VersionPolicy {
    /// This many of the highest versions that load.
    Latest(usize),
    /// Every version.
    All,
    /// These versions.
    Specific(Vec<u64>),
}

impl VersionPolicy {
    pub(super) fn admits(&self, version: u64) -> bool {
        if let Self::Specific(versions) = self { versions.contains(&version) } else { true }
    }

    pub(super) fn limit(&self) -> usize {
        if let Self::Latest(count) = self { *count } else { usize::MAX }
    }
}

impl ModelConfig {
    /// Serves the latest version in `base_path`, whose folders are named by their numbers.
    ///
    /// `base_path` may also be one SavedModel or frozen graph. That is version 1, unless its name is
    /// a number.
    pub fn new(name: impl Into<String>, base_path: impl Into<PathBuf>) -> Self {
        let (name, base_path, policy) = (name.into(), base_path.into(), VersionPolicy::Latest(1));
        Self { name, base_path, policy, labels: BTreeMap::new(), batching: None }
    }

    /// Chooses the versions.
    pub fn versions(self, policy: VersionPolicy) -> Self {
        Self { policy, ..self }
    }

    /// Lets requests ask for a version by a label, such as `stable`. A label that is moved stays
    /// with its old version until the new one is served.
    pub fn label(mut self, label: impl Into<String>, version: u64) -> Self {
        self.labels.insert(label.into(), version);
        self
    }

    /// Batches this model's signatures with these options, instead of
    /// [the repository's](super::RepositoryBuilder::batching).
    pub fn batching(self, batching: Batching) -> Self {
        Self { batching: Some(batching), ..self }
    }

    /// The name that requests know the model by.
    pub fn name(&self) -> &str {
        &self.name
    }

    /// The folder of versions.
    pub fn base_path(&self) -> &Path {
        &self.base_path
    }

    /// This reads the folder, so it blocks.
    pub(super) fn validate(&self) -> Result<()> {
        ensure!(!self.name.is_empty(), "a model must have a name");
        ensure!(!self.base_path.as_os_str().is_empty(), "it has no base_path");
        ensure!(
            !self.base_path.to_string_lossy().contains("://"),
            Unimplemented,
            "its base_path is a URL, and only folders are read; mount the bucket, or copy the \
             versions to a folder"
        );
        let is_empty =
            self.policy.limit() == 0 || self.policy == VersionPolicy::Specific(Vec::new());
        ensure!(!is_empty, "its version policy allows no version");
        let versions = folder::versions(&self.base_path);
        versions.map(drop).map_err(|error| error.with_reason("a model's base_path cannot be read"))
    }
}
