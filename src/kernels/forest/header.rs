//! What a forest's headers say: where its trees are, and what their leaves mean.

use prost::Message;

use super::files::{Folder, damaged, ensure_sound, read_message};
use super::model::Link;
use super::proto::{
    BoostedHeader, Categorical, DataSpec, IsolationForestHeader, Item, ModelHeader,
    RandomForestHeader,
};
use crate::error::{Result, bail, ensure};
use crate::kernels::base::Context;

const MAX_CLASSES: i64 = 1 << 16;

const CLASSIFICATION: i32 = 1;
const REGRESSION: i32 = 2;
const RANKING: i32 = 3;
const CATEGORICAL_UPLIFT: i32 = 4;
const NUMERICAL_UPLIFT: i32 = 5;
const ANOMALY_DETECTION: i32 = 6;
const SURVIVAL_ANALYSIS: i32 = 7;

/// What a leaf adds to a row's sums.
#[derive(Clone, Copy, PartialEq)]
pub enum LeafKind {
    /// Its value, to the columns from `first` on by turns from tree to tree.
    Boosted {
        first: usize,
    },
    /// The others are averaged over the trees.
    Vote,
    Distribution,
    Value,
    Uplift,
    Depth,
}

pub struct Header {
    pub shards: i32,
    pub trees: i64,
    pub leaf_kind: LeafKind,
    pub columns: Vec<Vec<u8>>,
    pub biases: Vec<f32>,
    pub link: Link,
    pub is_binary: bool,
    /// Boosted trees may ask for their link to be left out.
    pub gives_logits: bool,
}

impl Header {
    pub fn read(
        folder: &Folder,
        model: &ModelHeader,
        spec: &DataSpec,
        cx: &Context,
    ) -> Result<Self> {
        let columns = match model.task {
            CLASSIFICATION => class_names(spec.column(model.label_column)?.categorical, model)?,
            _ => vec![Vec::new()],
        };
        let plain = Self {
            shards: 0,
            trees: 0,
            leaf_kind: LeafKind::Value,
            biases: Vec::new(),
            link: Link::Identity,
            is_binary: columns.len() == 2,
            columns,
            gives_logits: false,
        };
        let (header, node_format) = match (model.name.as_str(), model.task) {
            ("GRADIENT_BOOSTED_TREES", _) => {
                let (mut own, _charge): (BoostedHeader, _) =
                    read_message(folder, "gradient_boosted_trees_header.pb", cx)?;
                let node_format = own.node_format.take();
                (plain.boosted(own, model.task)?, node_format)
            }
            ("RANDOM_FOREST", task) => {
                let (own, _charge): (RandomForestHeader, _) =
                    read_message(folder, "random_forest_header.pb", cx)?;
                let (leaf_kind, link) = match task {
                    CLASSIFICATION if own.winner_takes_all() => (LeafKind::Vote, Link::Clamp),
                    CLASSIFICATION => (LeafKind::Distribution, Link::Clamp),
                    REGRESSION => (LeafKind::Value, Link::Identity),
                    CATEGORICAL_UPLIFT | NUMERICAL_UPLIFT => (LeafKind::Uplift, Link::Identity),
                    _ => bail!(Unimplemented, "a random forest for task {task} is not supported"),
                };
                let (shards, trees) = (own.shards, own.trees);
                (Self { shards, trees, leaf_kind, link, ..plain }, own.node_format)
            }
            ("ISOLATION_FOREST", ANOMALY_DETECTION) => {
                let (own, _charge): (IsolationForestHeader, _) =
                    read_message(folder, "isolation_forest_header.pb", cx)?;
                let link = Link::Isolation(expected_depth(own.examples_per_tree));
                let (shards, trees) = (own.shards, own.trees);
                (Self { shards, trees, leaf_kind: LeafKind::Depth, link, ..plain }, own.node_format)
            }
            (name, task) => {
                bail!(Unimplemented, "a {name:.60?} model for task {task} is not supported")
            }
        };
        let node_format = node_format.as_deref().unwrap_or("TFE_RECORDIO");
        ensure!(
            matches!(node_format, "BLOB_SEQUENCE" | "BLOB_SEQUENCE_GZIP"),
            Unimplemented,
            "the node format {node_format:.60?} is not supported; save the forest as BLOB_SEQUENCE"
        );
        ensure_sound!(
            header.shards > 0 && header.trees >= 0,
            "its header counts no files of nodes"
        );
        Ok(header)
    }

    fn boosted(self, own: BoostedHeader, task: i32) -> Result<Self> {
        let width = self.columns.len();
        // The numbers are those of YDF's enum `Loss`.
        let (link, sums) = match (task, own.loss) {
            (CLASSIFICATION, 1 | 6) if width <= 2 => (Link::Sigmoid, 1),
            (CLASSIFICATION, 3) => (Link::Softmax, width),
            (REGRESSION, 7) => (Link::Exp, 1),
            (REGRESSION, 2 | 8) | (RANKING, 2 | 4 | 5 | 8 | 9) | (SURVIVAL_ANALYSIS, 10) => {
                (Link::Identity, 1)
            }
            (_, loss) => {
                bail!(
                    Unimplemented,
                    "boosted trees with loss {loss} for task {task} are not supported"
                )
            }
        };
        ensure_sound!(
            own.initial_predictions.len() == sums
                && own.trees_per_iteration() as usize == sums
                && own.trees % sums as i64 == 0,
            "it does not have the same number of trees for each of {sums} outputs"
        );
        let first = width - sums;
        Ok(Self {
            shards: own.shards,
            trees: own.trees,
            leaf_kind: LeafKind::Boosted { first },
            biases: [vec![0.0; first], own.initial_predictions].concat(),
            link,
            is_binary: first == 1,
            gives_logits: own.gives_logits && task == CLASSIFICATION,
            ..self
        })
    }
}

/// The mean depth at which a random tree isolates one of this many examples.
pub fn expected_depth(examples: i64) -> f32 {
    const EULER_GAMMA: f32 = 0.577_215_7;
    let others = examples as f32 - 1.0;
    match examples {
        ..2 => 0.0,
        2 => 1.0,
        _ => 2.0 * (others.ln() + EULER_GAMMA) - 2.0 * others / examples as f32,
    }
}

fn class_names(label: Categorical, model: &ModelHeader) -> Result<Vec<Vec<u8>>> {
    let classes = label.count.saturating_sub(1);
    ensure_sound!(classes > 0, "its label has no classes");
    ensure!(classes <= MAX_CLASSES, "{classes} classes are more than the limit of {MAX_CLASSES}");
    if classes == 2 && !model.gives_probabilities() {
        return Ok(vec![b"logit".to_vec()]);
    }
    if label.is_integerized {
        return Ok((1..=classes).map(|class| class.to_string().into()).collect());
    }
    let mut names = Vec::from_iter((1..=classes).map(|class| format!("NA({class})").into_bytes()));
    for item in label.items {
        let Item { name, value } = Item::decode(item).map_err(damaged)?;
        if (1..=classes).contains(&value.value) {
            names[value.value as usize - 1] = name;
        }
    }
    Ok(names)
}
