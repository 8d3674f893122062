//! Datasets as they exist while a graph is rewritten.

use std::rc::Rc;

use super::writer::{Value, Writer};
use crate::error::{Result, bail, ensure, error};
use crate::graph::{Attr, Node, ResourceUse, Stage};
use crate::tensor::{DType, Tensor};

/// The limit on the stages of a pipeline. A stage counts each time that it is used.
pub const MAX_STAGES: usize = 200;

/// The attributes that describe types, or that change only how fast elements come. `preserve_cardinality`
/// is read where it matters.
const HINTS: &str = "N algorithm buffer_size_min cardinality_options container cpu_budget deterministic \
    f force_synchronous is_files legacy_autotune metadata output_shapes output_types parallel_copy \
    predicate preserve_cardinality ram_budget replicate_on_split serialized_options shared_name \
    slack_period sloppy Targuments Toutput_types Tstate use_default_device use_inter_op_parallelism \
    use_unbounded_threadpool";

/// What an edge of the original graph carries.
#[derive(Clone)]
pub enum Item<'a> {
    Tensor(Value),
    Dataset(Rc<Dataset<'a>>),
    /// An index into the writer's iterators.
    Iterator(usize),
}

impl Item<'_> {
    pub fn tensor(&self) -> Option<Value> {
        if let Self::Tensor(value) = self { Some(*value) } else { None }
    }

    pub fn is(&self, other: &Self) -> bool {
        match (self, other) {
            (Self::Dataset(left), Self::Dataset(right)) => Rc::ptr_eq(left, right),
            (Self::Iterator(left), Self::Iterator(right)) => left == right,
            _ => false,
        }
    }
}

/// The items as tensors. `action` says what is done with them, for the error.
pub fn tensors(items: &[Item], action: &str) -> Result<Vec<Value>> {
    let values = items.iter().map(Item::tensor).collect::<Option<_>>();
    values
        .ok_or_else(|| error!(Unimplemented, "{action} a dataset or an iterator is not supported"))
}

pub fn items<'a>(values: &[Value]) -> Vec<Item<'a>> {
    values.iter().copied().map(Item::Tensor).collect()
}

pub fn check_attributes(node: &Node) -> Result<()> {
    for (name, attr) in node.attrs.iter() {
        let is_off = (name, attr) == ("require_non_empty", &Attr::Bool(false));
        let is_known = is_off || HINTS.split(' ').any(|hint| hint == name);
        ensure!(is_known, Unimplemented, "attribute {name:?} of {} is not supported", node.op);
    }
    Ok(())
}

/// The length of an attribute that is a list.
pub fn length(node: &Node, attr: &str) -> usize {
    node.attrs.get(attr).map_or(0, <[Attr]>::len)
}

#[derive(Clone)]
pub struct Dataset<'a> {
    pub stage: Stage,
    pub node: &'a Node,
    pub sources: Vec<Rc<Self>>,
    /// The tensors that the stage takes: components, sizes, flags or a first state.
    pub settings: Vec<Value>,
    /// The last arguments of the stage's function.
    pub captured: Vec<Item<'a>>,
    /// The dtypes of an element's components.
    pub types: Vec<DType>,
}

impl<'a> Dataset<'a> {
    pub fn new(writer: &Writer, stage: Stage, node: &'a Node, inputs: &[Item<'a>]) -> Result<Self> {
        use Stage::*;
        let declared = if node.attrs.raw("Toutput_types").is_some() {
            "Toutput_types"
        } else {
            "output_types"
        };
        let types: Vec<DType> = node.attrs.get(declared)?;
        ensure!(!types.contains(&DType::Resource), Unimplemented, "elements cannot be resources");
        let (sources, settings) = match (stage, node.op.as_str()) {
            (Tensors | Slices | Listed, _) => (0, types.len()),
            (Range, _) => (0, 3),
            (Map | Filter | TakeWhile | FlatMap | Unbatch, _) => (1, 0),
            (Scan, _) => (1, length(node, "Tstate")),
            (Batch, "BatchDataset") | (Take | Skip | Repeat, _) => (1, 1),
            (Batch, "ParallelBatchDataset") => (1, 3),
            (Batch | Shard, _) => (1, 2),
            (PaddedBatch, op) => (1, 1 + 2 * types.len() + usize::from(op.ends_with("V2"))),
            (Window, _) => (1, 4),
            (Zip, _) => (inputs.len().max(1), 0),
            (Concatenate, _) => (2, 0),
        };
        let end = sources + settings + length(node, "Targuments");
        ensure!(
            end <= inputs.len() && !types.is_empty(),
            "{} lacks inputs or types",
            node.describe()
        );
        let captured = inputs[sources + settings..end].to_vec();
        ensure!(
            !captured.iter().any(|item| matches!(item, Item::Iterator(_))),
            Unimplemented,
            "the function of {} cannot use an iterator from outside",
            node.op
        );
        let dataset = Self {
            stage,
            node,
            sources: inputs[..sources]
                .iter()
                .map(|it| writer.dataset(it))
                .collect::<Result<_>>()?,
            settings: tensors(&inputs[sources..][..settings], &format!("giving {}", node.op))?,
            captured,
            types,
        };
        let mut stages = 0;
        dataset.visit(&mut |_| stages += 1);
        ensure!(stages <= MAX_STAGES, Unimplemented, "it has more than {MAX_STAGES} stages");
        let is_window_whole =
            stage != Window || dataset.source().types.len() == dataset.types.len();
        let keeps_types = !matches!(stage, Map | Scan | FlatMap | Zip | Window);
        ensure!(
            is_window_whole
                && (!keeps_types
                    || dataset.sources.iter().all(|source| source.types == dataset.types)),
            "{} declares other types than its input has",
            node.describe()
        );
        Ok(dataset)
    }

    pub fn source(&self) -> &Self {
        &self.sources[0]
    }

    /// Visits this dataset and all that it reads.
    pub fn visit(&self, visitor: &mut dyn FnMut(&Self)) {
        visitor(self);
        self.sources.iter().for_each(|source| source.visit(visitor));
        for item in &self.captured {
            if let Item::Dataset(dataset) = item {
                dataset.visit(visitor);
            }
        }
    }

    /// The same dataset, made of other tensors.
    pub fn map_values(&self, f: &mut dyn FnMut(Value) -> Value) -> Self {
        let sources = self.sources.iter().map(|source| Rc::new(source.map_values(f))).collect();
        let settings = self.settings.iter().map(|&value| f(value)).collect();
        let captured = self.captured.iter().map(|item| match item {
            Item::Tensor(value) => Item::Tensor(f(*value)),
            Item::Dataset(dataset) => Item::Dataset(Rc::new(dataset.map_values(f))),
            Item::Iterator(_) => item.clone(),
        });
        Self { sources, settings, captured: captured.collect(), ..self.clone() }
    }
}

impl Writer<'_> {
    pub fn dataset<'a>(&self, item: &Item<'a>) -> Result<Rc<Dataset<'a>>> {
        match (item, item.tensor().and_then(|value| self.producer(value))) {
            (Item::Dataset(dataset), _) => Ok(dataset.clone()),
            (_, Some(node)) if node.op != Node::PARAMETER => {
                bail!(Unimplemented, "a dataset from {} is not supported", node.op.escape_debug())
            }
            _ => bail!(Unimplemented, "a dataset that is fed or computed is not supported"),
        }
    }

    /// Checks that a cache would give the same elements as its input does each time.
    pub fn check_cache(&self, dataset: &Dataset, file: Option<&Item>) -> Result<()> {
        let file = file.and_then(|item| self.producer(item.tensor()?)?.value());
        let is_in_memory = file.is_some_and(|name| *name == Tensor::scalar(Vec::<u8>::new()));
        ensure!(is_in_memory, Unimplemented, "a cache in a file is not supported");
        let varies = |node: &Node| {
            node.traits.resource_use == ResourceUse::Other
                || self.ops.get(&node.op).is_some_and(|op| op.is_random)
        };
        let mut is_fixed = true;
        dataset.visit(&mut |stage| {
            is_fixed &= !stage.node.bodies.iter().any(|body| body.any(&varies))
        });
        ensure!(
            is_fixed,
            Unimplemented,
            "a cache after a function that draws or writes is not supported"
        );
        Ok(())
    }
}
