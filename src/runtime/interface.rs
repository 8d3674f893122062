//! A function's inputs and outputs, by the names that callers use and those that the graph uses.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};

use super::info::{SignatureInfo, TensorSpec};
use super::inside::Selection;
use crate::device::Argument;
use crate::error::{Error, Result, bail, choices, ensure, error};
use crate::graph::{
    Attrs, decode_dtype, decode_shape, decode_weights, dtype_name, encode_dtype, encode_shape,
    split_tensor_name,
};
use crate::kernels::Registry;
use crate::optimize::Boundary;
use crate::proto::{NodeDef, SignatureDef, TensorInfo};
use crate::saved_model::MetaGraph;
use crate::tensor::{Memory, PartialShape, Tensor};

pub const DEFAULT_SIGNATURE: &str = "serving_default";

#[derive(Clone)]
pub struct Interface {
    pub info: SignatureInfo,
    /// The number of the model's version.
    pub version: Option<u64>,
    /// The graph's name for each input and output.
    pub feeds: Vec<String>,
    fetches: Vec<String>,
    /// Each input that names the same tensor as an earlier one, after that one.
    pub aliases: Vec<[usize; 2]>,
    /// For each input, the value that it has if a call leaves it out.
    pub defaults: Vec<Option<Tensor>>,
    /// For a function between values inside a signature. `feeds` and `fetches` are then the signature's.
    pub selection: Option<Selection>,
}

impl Interface {
    pub fn of_signature(
        model: &MetaGraph,
        name: &str,
        signature: &SignatureDef,
        budget: &Memory,
    ) -> Result<Self> {
        let mut unsupported = Vec::new();
        let mut side = |tensors: &BTreeMap<String, TensorInfo>| -> (Vec<_>, Vec<_>) {
            let describe = |(key, info): (&String, &TensorInfo)| {
                let dtype = decode_dtype(info.dtype).ok();
                if info.name.is_empty() {
                    unsupported.push(format!("the sparse or ragged tensor {key:?}"));
                } else if dtype.is_none() {
                    unsupported.push(format!("the {} tensor {key:?}", dtype_name(info.dtype)));
                }
                let shape = declared(model, decode_shape(info.tensor_shape.as_ref()));
                (TensorSpec { name: key.clone(), dtype, shape }, info.name.clone())
            };
            tensors.iter().map(describe).unzip()
        };
        let ((inputs, feeds), (outputs, fetches)) =
            (side(&signature.inputs), side(&signature.outputs));
        let defaults = signature.inputs.keys().map(|key| {
            signature.defaults.get(key).map(|it| decode_weights(it, budget)).transpose()
        });
        let info = SignatureInfo { name: name.to_owned(), inputs, outputs, unsupported };
        Ok(Self {
            info,
            version: None,
            selection: None,
            aliases: aliases(&feeds),
            feeds,
            fetches,
            defaults: defaults.collect::<Result<_>>()?,
        })
    }

    /// The interface of a library's function, which is not part of a graph.
    pub fn of_function(name: &str, inputs: Vec<TensorSpec>, outputs: Vec<TensorSpec>) -> Self {
        let defaults = vec![None; inputs.len()];
        let info =
            SignatureInfo { name: name.to_owned(), inputs, outputs, unsupported: Vec::new() };
        Self {
            info,
            version: None,
            selection: None,
            feeds: Vec::new(),
            fetches: Vec::new(),
            aliases: Vec::new(),
            defaults,
        }
    }

    /// The interface of a function whose inputs and outputs have no names, and accept any tensor.
    pub fn positional(name: &str, inputs: usize, outputs: usize) -> Self {
        let any = TensorSpec { name: String::new(), dtype: None, shape: PartialShape::default() };
        Self::of_function(name, vec![any.clone(); inputs], vec![any; outputs])
    }

    /// A number that tells the function from the others of its model.
    pub fn identity(&self) -> u64 {
        BuildHasherDefault::<DefaultHasher>::new().hash_one((
            &self.info.name,
            &self.feeds,
            &self.fetches,
        ))
    }

    /// The interface between any tensors of the graph, which callers know by those same names.
    pub fn of_tensors(
        model: &MetaGraph,
        name: &str,
        feeds: Vec<String>,
        fetches: Vec<String>,
    ) -> Self {
        let placeholders: HashMap<&str, &NodeDef> = model
            .graph
            .node
            .iter()
            .filter(|node| node.op.starts_with("Placeholder"))
            .map(|node| (node.name.as_str(), node))
            .collect();
        let describe = |tensor: &String| {
            let node = placeholders.get(split_tensor_name(tensor).0);
            let attrs =
                node.map(|node| Attrs::decode(&node.attr, &Attrs::default())).unwrap_or_default();
            let shape = attrs.get::<&PartialShape>("shape").cloned().unwrap_or_default();
            TensorSpec {
                name: tensor.clone(),
                dtype: attrs.get("dtype").ok(),
                shape: declared(model, shape),
            }
        };
        let (inputs, outputs) =
            (feeds.iter().map(describe).collect(), fetches.iter().map(describe).collect());
        let info =
            SignatureInfo { name: name.to_owned(), inputs, outputs, unsupported: Vec::new() };
        Self {
            info,
            version: None,
            selection: None,
            defaults: vec![None; feeds.len()],
            aliases: aliases(&feeds),
            feeds,
            fetches,
        }
    }

    /// The interface from a frozen graph's placeholders to the tensors that nothing reads.
    pub fn of_whole_graph(model: &MetaGraph, ops: &Registry) -> Self {
        let nodes = &model.graph.node;
        let read: HashSet<&str> = nodes
            .iter()
            .flat_map(|node| &node.input)
            .map(|input| split_tensor_name(input.trim_start_matches('^')).0)
            .collect();
        let has_outputs = |node: &NodeDef| {
            ops.get(&node.op)
                .is_none_or(|op| !matches!(op.output_count(&Attrs::default(), 1), Ok(0)))
        };
        let is_result = |node: &&NodeDef| {
            !read.contains(node.name.as_str()) && !node.input.is_empty() && has_outputs(node)
        };
        let first_output = |node: &NodeDef| format!("{}:0", node.name);
        let feeds = nodes
            .iter()
            .filter(|node| node.op == "Placeholder" && read.contains(node.name.as_str()))
            .map(first_output);
        Self::of_tensors(
            model,
            DEFAULT_SIGNATURE,
            feeds.collect(),
            nodes.iter().filter(is_result).map(first_output).collect(),
        )
    }

    /// Describes the interface as a SavedModel would.
    pub fn signature_def(&self) -> SignatureDef {
        let side = |specs: &[TensorSpec], tensors: &[String]| {
            let describe = |(spec, name): (&TensorSpec, &String)| {
                let (dtype, shape) =
                    (spec.dtype.map_or(0, encode_dtype), encode_shape(&spec.shape));
                let info = TensorInfo {
                    name: name.clone(),
                    dtype,
                    tensor_shape: Some(shape),
                    ..TensorInfo::default()
                };
                (spec.name.clone(), info)
            };
            specs.iter().zip(tensors).map(describe).collect()
        };
        SignatureDef {
            inputs: side(&self.info.inputs, &self.feeds),
            outputs: side(&self.info.outputs, &self.fetches),
            method_name: "tensorflow/serving/predict".to_owned(),
            ..SignatureDef::default()
        }
    }

    /// Names the function in an error.
    pub fn locate(&self, error: Error) -> Error {
        error.within(format_args!("{:?}", self.info.name))
    }

    pub fn boundary(&self) -> Boundary<'_> {
        let [feeds, fetches] =
            [&self.feeds, &self.fetches].map(|names| names.iter().map(String::as_str).collect());
        Boundary { feeds, fetches, targets: Vec::new() }
    }

    /// Checks a call's inputs, and puts them in the order of the graph's parameters.
    pub fn bind<K: AsRef<str>>(
        &self,
        given: impl IntoIterator<Item = (K, Argument)>,
    ) -> Result<Vec<Argument>> {
        let mut bound = vec![None; self.defaults.len()];
        for (name, argument) in given {
            self.bind_one(&mut bound, name.as_ref(), argument)?;
        }
        self.complete(bound)
    }

    /// Like [`bind`](Self::bind), but the error for a wrong shape is only left in `misfit`.
    pub fn bind_any_shapes(
        &self,
        given: impl Iterator<Item = (String, Argument)>,
        misfit: &mut Option<Error>,
    ) -> Result<Vec<Argument>> {
        let mut bound = vec![None; self.defaults.len()];
        for (name, argument) in given {
            let index = input_position(&self.info.inputs, &name)?;
            check_dtype(&self.info.inputs[index], &argument)?;
            *misfit = misfit.take().or(check_shape(&self.info.inputs[index], &argument).err());
            ensure!(bound[index].replace(argument).is_none(), "input {name:?} is given twice");
        }
        self.complete(bound)
    }

    /// Like [`bind`](Self::bind), where any input may be left out.
    pub fn bind_some(&self, given: &[(String, Tensor)]) -> Result<Vec<Option<Tensor>>> {
        let mut bound = vec![None; self.defaults.len()];
        for (name, tensor) in given {
            self.bind_one(&mut bound, name, tensor.clone().into())?;
        }
        let given = bound.iter().map(|argument| argument.as_ref()?.tensor());
        Ok(given
            .zip(&self.defaults)
            .map(|(it, default)| it.or(default.as_ref()).cloned())
            .collect())
    }

    /// Like [`bind`](Self::bind), for inputs by position. Inputs at the end may
    /// be left out if they have defaults.
    pub fn bind_in_order(&self, given: Vec<Argument>) -> Result<Vec<Argument>> {
        let count = self.defaults.len();
        ensure!(
            given.len() <= count,
            "{} inputs were given; the inputs are {}",
            given.len(),
            list(&self.info.inputs)
        );
        self.info
            .inputs
            .iter()
            .zip(&given)
            .try_for_each(|(spec, argument)| check(spec, argument))?;
        self.complete(
            given.into_iter().map(Some).chain(std::iter::repeat(None)).take(count).collect(),
        )
    }

    fn bind_one(
        &self,
        bound: &mut [Option<Argument>],
        name: &str,
        argument: Argument,
    ) -> Result<()> {
        let index = input_position(&self.info.inputs, name)?;
        check(&self.info.inputs[index], &argument)?;
        ensure!(bound[index].replace(argument).is_none(), "input {name:?} is given twice");
        Ok(())
    }

    fn complete(&self, mut bound: Vec<Option<Argument>>) -> Result<Vec<Argument>> {
        for &[first, alias] in &self.aliases {
            if let (Some(a), Some(b)) = (&bound[first], &bound[alias]) {
                ensure!(
                    a.tensor().zip(b.tensor()).is_some_and(|(a, b)| a.is_identical(b)),
                    "inputs {:?} and {:?} are both the tensor {:?}; give one of them, or equal tensors",
                    self.info.inputs[first].name,
                    self.info.inputs[alias].name,
                    self.feeds[first]
                );
            }
            bound[first] = bound[first].take().or_else(|| bound[alias].clone());
        }
        for &[first, alias] in &self.aliases {
            bound[alias] = bound[first].clone();
        }
        for (value, default) in
            bound.iter_mut().zip(&self.defaults).filter(|(value, _)| value.is_none())
        {
            *value = default.clone().map(Argument::Tensor);
        }
        if bound.iter().any(Option::is_none) {
            let missing = bound
                .iter()
                .zip(&self.info.inputs)
                .filter(|(value, _)| value.is_none())
                .map(|(_, spec)| &spec.name);
            bail!(
                InvalidArgument,
                "no value was given for {}; the inputs are {}",
                choices(missing),
                list(&self.info.inputs)
            );
        }
        Ok(bound.into_iter().map(|value| value.expect("none is missing")).collect())
    }
}

fn aliases(feeds: &[String]) -> Vec<[usize; 2]> {
    let mut firsts = HashMap::new();
    let pairs = feeds
        .iter()
        .enumerate()
        .map(|(index, feed)| [*firsts.entry(split_tensor_name(feed)).or_insert(index), index]);
    pairs.filter(|[first, index]| first != index).collect()
}

fn list(inputs: &[TensorSpec]) -> String {
    let inputs: Vec<_> = inputs.iter().map(TensorSpec::to_string).collect();
    if inputs.is_empty() { "none".to_owned() } else { inputs.join(", ") }
}

fn check(spec: &TensorSpec, argument: &Argument) -> Result<()> {
    check_dtype(spec, argument).and_then(|()| check_shape(spec, argument))
}

fn check_dtype(TensorSpec { name, dtype, .. }: &TensorSpec, argument: &Argument) -> Result<()> {
    let (given_dtype, _) = argument.dtype_and_shape();
    if let Some(dtype) = dtype.filter(|&dtype| dtype != given_dtype) {
        bail!(InvalidArgument, "input {name:?} must have dtype {dtype}, not {given_dtype}");
    }
    Ok(())
}

fn check_shape(TensorSpec { name, shape, .. }: &TensorSpec, argument: &Argument) -> Result<()> {
    let (_, given_shape) = argument.dtype_and_shape();
    ensure!(
        shape.accepts(given_shape),
        "input {name:?} must have shape {shape}, not {given_shape:?}"
    );
    Ok(())
}

/// Finds a tensor by name. As in TensorFlow, `x` and `x:0` are the same.
pub fn position(specs: &[TensorSpec], name: &str) -> Option<usize> {
    let exact = specs.iter().position(|spec| spec.name == name);
    exact.or_else(|| {
        specs.iter().position(|spec| split_tensor_name(&spec.name) == split_tensor_name(name))
    })
}

/// Like [`position`], with an error that lists the inputs.
pub fn input_position(inputs: &[TensorSpec], name: &str) -> Result<usize> {
    position(inputs, name).ok_or_else(|| {
        error!(InvalidArgument, "there is no input {name:?}; the inputs are {}", list(inputs))
    })
}

fn declared(model: &MetaGraph, shape: PartialShape) -> PartialShape {
    if model.has_legacy_shapes() && shape.dims() == Some(&[]) {
        PartialShape::default()
    } else {
        shape
    }
}
