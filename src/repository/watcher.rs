//! Keeps the served versions of one model in step with its folder.

use std::collections::{BTreeMap, BTreeSet};
use std::path::PathBuf;
use std::time::Instant;

use super::assets::AssetEndings;
use super::copying::CopyProgress;
use super::folder;
use super::served::{Catalog, CatalogEntry};
use super::staging::Stager;
use super::{ModelConfig, ServedModel, VersionPolicy, VersionState, VersionStatus};
use crate::error::{Code, Error, Result};

const MAX_ENDED_VERSIONS: usize = 16;

pub struct Watcher {
    config: ModelConfig,
    /// The versions in the folder, or `None` before it is first read.
    candidates: Option<BTreeMap<u64, Candidate>>,
    served: BTreeMap<u64, ServedModel>,
    /// The version that each label leads to now, which may not yet be the configured one.
    labels: BTreeMap<String, u64>,
    statuses: BTreeMap<u64, VersionStatus>,
    /// The assets of the version that was loaded last.
    assets: AssetEndings,
    /// The last warning about the folder, which is not repeated at every poll.
    warning: Option<String>,
}

/// A version in the folder.
struct Candidate {
    path: PathBuf,
    appeared: Option<Instant>,
    copy: Option<CopyProgress>,
    /// What came of loading the files as they are now.
    outcome: Option<Outcome>,
}

enum Outcome {
    Loaded,
    /// An asset seems to be cut short. The version waits until it changes or its folder is sealed.
    Doubted(Error),
    Failed {
        error: Error,
        attempts: u32,
        at: Instant,
    },
}

/// How a model stands after its folder has been looked at.
#[derive(Default)]
pub struct Progress {
    pub is_serving: bool,
    /// Whether a version that is wanted may still be being copied.
    pub is_waiting: bool,
    /// Whether the policy names its versions, so that no other will do in their place.
    pub is_specific: bool,
    /// Why the highest version that has failed did so.
    pub failure: Option<Error>,
}

impl Watcher {
    pub fn new(config: ModelConfig) -> Self {
        let (candidates, served, labels, statuses, assets, warning) = Default::default();
        Self { config, candidates, served, labels, statuses, assets, warning }
    }

    pub fn configure(&mut self, config: ModelConfig) {
        if (&config.base_path, &config.batching) != (&self.config.base_path, &self.config.batching)
        {
            self.candidates = None;
        }
        self.config = config;
    }

    pub async fn refresh(&mut self, stager: &Stager, catalog: &Catalog) -> Progress {
        let (mut progress, base_path) = (Progress::default(), self.config.base_path.clone());
        match stager.runtime.system().blocking(move || folder::versions(&base_path)).await {
            Ok(found) => {
                self.update_candidates(found, stager.now());
                let wanted = self.load_wanted(stager, catalog, &mut progress).await;
                self.retire_all_but(wanted, stager, catalog);
                self.warn(self.missing());
            }
            // The folder may be on a file server that is away for a moment.
            Err(error) => {
                self.publish(catalog);
                self.warn(Some(error.message().to_owned()));
                progress.failure = Some(error);
            }
        }
        let is_specific = matches!(self.config.policy, VersionPolicy::Specific(_));
        Progress { is_serving: !self.served.is_empty(), is_specific, ..progress }
    }

    fn update_candidates(&mut self, found: BTreeMap<u64, PathBuf>, now: Instant) {
        let appeared = self.candidates.is_some().then_some(now);
        let mut known = self.candidates.take().unwrap_or_default();
        let candidate = |(number, path)| {
            let same = known.remove(&number).filter(|it| it.path == path);
            (number, same.unwrap_or(Candidate { path, appeared, copy: None, outcome: None }))
        };
        self.candidates = Some(found.into_iter().map(candidate).collect());
    }

    fn candidates(&self) -> impl DoubleEndedIterator<Item = u64> {
        self.candidates.iter().flat_map(BTreeMap::keys).copied()
    }

    fn candidate(&mut self, number: u64) -> &mut Candidate {
        self.candidates.as_mut().and_then(|it| it.get_mut(&number)).expect("the version was listed")
    }

    /// Returns the versions that the policy wants, among those that can be served.
    async fn load_wanted(
        &mut self,
        stager: &Stager,
        catalog: &Catalog,
        progress: &mut Progress,
    ) -> BTreeSet<u64> {
        let (mut wanted, mut examined) = (BTreeSet::new(), BTreeSet::new());
        for number in
            Vec::from_iter(self.candidates().rev().filter(|&it| self.config.policy.admits(it)))
        {
            if wanted.len() == self.config.policy.limit() {
                break;
            }
            if self.is_due(number, stager).await {
                self.load(number, stager, catalog).await;
            }
            let Candidate { copy, outcome, .. } = self.candidate(number);
            match outcome {
                None => progress.is_waiting = true,
                Some(Outcome::Loaded) => {}
                Some(Outcome::Failed { error, .. } | Outcome::Doubted(error)) => {
                    let may_be_partial =
                        matches!(error.code(), Code::NotFound | Code::DataLoss | Code::Aborted);
                    let has_ended =
                        copy.as_ref().is_some_and(|it| it.has_ended(stager.options.settle_time));
                    progress.is_waiting |= may_be_partial && !has_ended;
                    progress.failure.get_or_insert_with(|| error.clone());
                }
            }
            examined.insert(number);
            wanted.extend(self.served.contains_key(&number).then_some(number));
        }
        self.statuses.retain(|number, status| {
            examined.contains(number)
                || matches!(status.state, VersionState::Available | VersionState::Ended)
        });
        wanted
    }

    /// Looks at a version's files, and returns whether to load them now.
    async fn is_due(&mut self, number: u64, stager: &Stager) -> bool {
        let is_served = self.served.contains_key(&number);
        let candidate = self.candidate(number);
        let Ok(listing) = stager.list(&candidate.path).await else { return false };
        let (now, options) = (stager.now(), &stager.options);
        let copy = candidate
            .copy
            .get_or_insert_with(|| CopyProgress::new(listing.clone(), candidate.appeared, now));
        if copy.observe(listing.clone(), now) {
            candidate.outcome = None;
        }
        match &candidate.outcome {
            Some(Outcome::Loaded) => {
                copy.finish();
                return false;
            }
            Some(Outcome::Failed { attempts, at, .. }) => {
                return *attempts <= options.retries && now - *at >= options.retry_interval;
            }
            Some(Outcome::Doubted(_)) => return listing.is_sealed,
            None => {}
        }
        if copy.has_settled(options.settle_time) {
            let open = stager.runtime.system().blocking(move || Ok(listing.open_for_writing()));
            let Ok(Some(file)) = open.await else { return true };
            if !std::mem::replace(&mut copy.is_held_open, true) {
                tracing::warn!(
                    ?file,
                    "waiting for a process to close a file that it has open for writing"
                );
            }
        }
        if !is_served && self.set_state(number, VersionState::Waiting, None) {
            tracing::info!(model = ?self.config.name, version = number, "waiting for the version's files to stop changing");
        }
        false
    }

    /// Fails if an asset seems to be cut short. A user with no settle time vouches for every copy.
    async fn inspect_assets(&mut self, number: u64, stager: &Stager) -> Result<AssetEndings> {
        let (earlier, is_trusted) = (self.assets.clone(), stager.options.settle_time.is_zero());
        // An older version may rightly have the start of a newer one's vocabulary.
        let is_older = self.served.keys().any(|&served| served > number);
        let earlier = if is_older { AssetEndings::default() } else { earlier };
        let Candidate { path, copy, .. } = self.candidate(number);
        let (path, listing) =
            (path.clone(), copy.as_ref().map(|it| it.listing.clone()).unwrap_or_default());
        let inspect = move || {
            let assets = AssetEndings::of(&path, &listing);
            assets.doubt(&listing, &earlier).filter(|_| !is_trusted).map_or(Ok(assets), Err)
        };
        stager.runtime.system().blocking(inspect).await
    }

    async fn load(&mut self, number: u64, stager: &Stager, catalog: &Catalog) {
        let is_new = !self.served.contains_key(&number);
        let assets = match self.inspect_assets(number, stager).await {
            Ok(assets) => assets,
            Err(doubt) => {
                tracing::warn!(model = ?self.config.name, version = number, why = ?doubt.message(), "the version is held back");
                if is_new {
                    self.set_state(number, VersionState::Waiting, Some(doubt.clone()));
                }
                return self.candidate(number).outcome = Some(Outcome::Doubted(doubt));
            }
        };
        if is_new {
            self.set_state(number, VersionState::Loading, None);
            self.publish(catalog);
        }
        let (path, latest) =
            (self.candidate(number).path.clone(), self.served.values().next_back().cloned());
        let staged = stager.stage(&self.config, number, &path, latest).await;
        let listing = stager.list(&path).await.ok();
        let (name, candidate) = (self.config.name.clone(), self.candidate(number));
        if listing.as_ref() != candidate.copy.as_ref().map(|copy| &copy.listing) {
            // The copy has gone on meanwhile, so the load says nothing about the version.
            candidate.outcome = None;
            return stager.free(staged);
        }
        count_load(&name, &staged);
        match staged {
            Ok(model) => {
                tracing::info!(model = ?name, version = number, "serving the version");
                candidate.outcome = Some(Outcome::Loaded);
                candidate.copy.iter_mut().for_each(CopyProgress::finish);
                self.assets = assets;
                let replaced = self.served.insert(number, model);
                self.set_state(number, VersionState::Available, None);
                self.publish(catalog);
                stager.free(replaced);
            }
            Err(error) => {
                tracing::warn!(model = ?name, version = number, error = ?error.to_string(), "cannot load the version");
                let attempts = match candidate.outcome {
                    Some(Outcome::Failed { attempts, .. }) => attempts.saturating_add(1),
                    _ => 1,
                };
                candidate.outcome =
                    Some(Outcome::Failed { error: error.clone(), attempts, at: stager.now() });
                if is_new {
                    self.set_state(number, VersionState::Ended, Some(error));
                }
            }
        }
    }

    fn retire_all_but(&mut self, mut wanted: BTreeSet<u64>, stager: &Stager, catalog: &Catalog) {
        if wanted.is_empty() && self.candidates().next().is_some() {
            // No version can take over.
            wanted.extend(self.served.keys());
        }
        self.move_labels();
        let unmoved = self.labels.iter().filter(|(label, at)| self.config.labels[*label] != **at);
        wanted.extend(unmoved.map(|(_, at)| at));
        let retired =
            Vec::from_iter(self.served.extract_if(.., |number, _| !wanted.contains(number)));
        for &(number, _) in &retired {
            tracing::info!(model = ?self.config.name, version = number, "the version is no longer served");
            self.set_state(number, VersionState::Ended, None);
            if let Some(candidate) = self.candidates.as_mut().and_then(|it| it.get_mut(&number)) {
                (candidate.copy, candidate.outcome) = (None, None);
            }
        }
        self.publish(catalog);
        stager.free(retired);
    }

    fn move_labels(&mut self) {
        let target = |(label, configured): (&String, &u64)| {
            let mut choices = [configured].into_iter().chain(self.labels.get(label));
            (label.clone(), *choices.find(|it| self.served.contains_key(it)).unwrap_or(configured))
        };
        self.labels = self.config.labels.iter().map(target).collect();
    }

    /// Returns whether the state is a new one.
    fn set_state(&mut self, version: u64, state: VersionState, error: Option<Error>) -> bool {
        let before = self.statuses.insert(version, VersionStatus { version, state, error });
        before.is_none_or(|before| before.state != state)
    }

    fn publish(&mut self, catalog: &Catalog) {
        let ended = self.statuses.values().rev().filter(|it| it.state == VersionState::Ended);
        for forgotten in Vec::from_iter(ended.skip(MAX_ENDED_VERSIONS).map(|it| it.version)) {
            self.statuses.remove(&forgotten);
        }
        self.move_labels();
        let statuses = self.statuses.values().rev().cloned().collect();
        let entry =
            CatalogEntry { served: self.served.clone(), labels: self.labels.clone(), statuses };
        catalog.publish(&self.config.name, entry);
    }

    /// Says what the configuration asks for that the folder does not have.
    fn missing(&self) -> Option<String> {
        let ModelConfig { base_path, policy, labels, .. } = &self.config;
        let admitted = BTreeSet::from_iter(self.candidates().filter(|&it| policy.admits(it)));
        if admitted.is_empty() {
            return Some(format!(
                "{} has no numbered folder of a version to serve",
                base_path.display()
            ));
        }
        let is_coming =
            |number| self.statuses.get(number).is_some_and(|it| it.state != VersionState::Ended);
        let (label, number) = labels.iter().find(|(_, number)| !is_coming(number))?;
        Some(format!("the label {label:?} is for version {number}, which is not served"))
    }

    fn warn(&mut self, warning: Option<String>) {
        if let Some(new) = warning.as_ref().filter(|_| warning != self.warning) {
            tracing::warn!(model = ?self.config.name, "{}", new.replace(char::is_control, " "));
        }
        self.warning = warning;
    }
}

fn count_load(model: &str, outcome: &Result<ServedModel>) {
    let code = outcome.as_ref().map_or_else(|error| error.code().name(), |_| "OK");
    metrics::counter!("tensorcast_model_loads_total", "model" => model.to_owned(), "code" => code)
        .increment(1);
}
