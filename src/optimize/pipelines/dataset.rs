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
    setting_types: Vec<DType>,
    /// The last arguments of the stage's function.
    pub captured: Vec<Item<'a>>,
    /// The dtypes of an element's components.
    pub types: Vec<DType>,
}

impl<'a> Dataset<'a> {
    pub fn new(writer: &Writer, stage: Stage, node: &'a Node, inputs: &[Item<'a>]) -> Result<Self> {
        use DType::{Bool, I64};
        use Stage::*;
        let declared = if node.attrs.raw("Toutput_types").is_some() {
            "Toutput_types"
        } else {
            "output_types"
        };
        let types: Vec<DType> = node.attrs.get(declared)?;
        ensure!(!types.contains(&DType::Resource), Unimplemented, "elements cannot be resources");
        let (sources, setting_types) = match (stage, node.op.as_str()) {
            (Tensors | Slices | Listed, _) => (0, types.clone()),
            (Range, _) => (0, vec![I64; 3]),
            (Map | Filter | TakeWhile | FlatMap | Unbatch, _) => (1, Vec::new()),
            (Scan, _) => (1, node.attrs.get("Tstate")?),
            (Batch, "BatchDataset") | (Take | Skip | Repeat, _) => (1, vec![I64]),
            (Batch, "ParallelBatchDataset") => (1, vec![I64, I64, Bool]),
            (Batch, _) => (1, vec![I64, Bool]),
            (Shard, _) => (1, vec![I64; 2]),
            (PaddedBatch, op) => {
                let flag = Vec::from_iter(op.ends_with("V2").then_some(Bool));
                (1, [vec![I64; 1 + types.len()], types.clone(), flag].concat())
            }
            (Window, _) => (1, vec![I64, I64, I64, Bool]),
            (Zip, _) => (inputs.len().max(1), Vec::new()),
            (Concatenate, _) => (2, Vec::new()),
        };
        let settings = setting_types.len();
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
            setting_types,
            captured,
            types,
        };
        let mut stages = 0;
        dataset.visit(&mut |_| stages += 1);
        ensure!(stages <= MAX_STAGES, Unimplemented, "it has more than {MAX_STAGES} stages");
        let fits = |source: &Rc<Self>| match stage {
            Map | Scan | FlatMap | Zip => true,
            Window => source.types.len() == dataset.types.len(),
            _ => source.types == dataset.types,
        };
        let are_same = dataset.sources.iter().all(fits);
        ensure!(are_same, "{} declares other types than its input has", node.describe());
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

    /// The dtypes of the stage's own part of an iterator's state.
    pub fn own_state(&self) -> Vec<DType> {
        use {DType::*, Stage::*};
        let lists = || vec![Variant; self.types.len()];
        match self.stage {
            Map | Filter | Zip => Vec::new(),
            Tensors | TakeWhile | Batch | PaddedBatch | Concatenate => vec![Bool],
            Range | Take | Skip | Shard => vec![I64],
            FlatMap | Unbatch => vec![Bool, Variant],
            Repeat => vec![I64, Bool],
            Slices | Listed => [vec![I32, I32], lists()].concat(),
            Window => [vec![Bool, I64], lists()].concat(),
            Scan => self.setting_types.clone(),
        }
    }

    pub fn state(&self) -> Vec<DType> {
        self.own_state().into_iter().chain(self.sources.iter().flat_map(|it| it.state())).collect()
    }

    /// The same dataset, made of other tensors. `f` is given each tensor and its dtype.
    pub fn map_values(&self, f: &mut dyn FnMut(Value, DType) -> Value) -> Result<Self> {
        let mut mapped = self.clone();
        for source in &mut mapped.sources {
            *source = Rc::new(source.map_values(f)?);
        }
        for (value, &dtype) in mapped.settings.iter_mut().zip(&self.setting_types) {
            *value = f(*value, dtype);
        }
        let dtypes: Vec<DType> = self.node.attrs.optional("Targuments")?.unwrap_or_default();
        for (item, dtype) in mapped.captured.iter_mut().zip(dtypes) {
            match item {
                Item::Tensor(value) => *value = f(*value, dtype),
                Item::Dataset(dataset) => *dataset = Rc::new(dataset.map_values(f)?),
                Item::Iterator(_) => {}
            }
        }
        Ok(mapped)
    }

    /// The slices of some tensors, or the items of a list, under this dataset's name.
    pub fn parts(&self, stage: Stage, settings: Vec<Value>, types: Vec<DType>) -> Rc<Self> {
        let setting_types =
            if stage == Stage::Listed { vec![DType::Variant] } else { types.clone() };
        let (sources, captured) = Default::default();
        Rc::new(Self { stage, node: self.node, sources, settings, setting_types, captured, types })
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
