//! Stores the weights of matrix multiplications and convolutions in fewer bits.
//!
//! The graph stays one of TensorFlow ops: the weights become a narrow constant, a `Cast` and for `int8` a
//! `Mul` by their scales. The CPU backend packs the constant as it is, and any other computes the three.

use std::cmp::Reverse;
use std::collections::hash_map::Entry;
use std::collections::{HashMap, HashSet};
use std::fmt;
use std::ops::Range;
use std::str::FromStr;

use crate::error::{Error, Result, bail};
use crate::graph::{Attr, Graph, Node, NodeId, Port, encode_dtype};
use crate::kernels::{Context, FusedContraction, MatMul, Quantized, Setup, Weights, quantize};
use crate::tensor::{DType, PartialShape, Shape, Tensor, element_count};

/// A layer with fewer weights gains next to nothing.
const MIN_WEIGHTS: usize = 512;
/// With fewer terms to a result, quantizing the other operand takes as long as `int8` saves.
const MIN_INT8_DEPTH: usize = 64;
/// With more, a sum could overflow 32 bits.
const MAX_INT8_DEPTH: usize = 1 << 16;
/// Weights that would be [coarser](Quantized::coarseness) than this as `int8` become `bfloat16`.
const MAX_COARSENESS: f32 = 0.15;

/// The number format of a model's matrix multiplications and convolutions.
///
/// Sums, softmax and normalizations are in `float32` at every precision, and so are a model's inputs
/// and outputs.
///
/// ```
/// use tensorcast::Precision;
///
/// assert_eq!("bf16".parse::<Precision>().unwrap(), Precision::Bfloat16);
/// ```
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Precision {
    /// The model runs as it was exported, and gives TensorFlow's answers.
    #[default]
    Float32,
    /// A plugin's device may round operands to 11 significant bits, as NVIDIA's tensor cores do. On a
    /// CPU this is the same as [`Float32`](Self::Float32).
    TensorFloat32,
    /// Weights and activations are rounded to 8 significant bits.
    Bfloat16,
    /// Weights are rounded to 255 levels for each channel, and activations for each row.
    Int8,
}

impl FromStr for Precision {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        Ok(match text.to_ascii_lowercase().as_str() {
            "f32" | "fp32" | "float32" => Self::Float32,
            "tf32" => Self::TensorFloat32,
            "bf16" | "bfloat16" => Self::Bfloat16,
            "i8" | "int8" => Self::Int8,
            _ => bail!(InvalidArgument, "{text:?} is not a precision; use f32, tf32, bf16 or int8"),
        })
    }
}

impl fmt::Display for Precision {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Float32 => "f32",
            Self::TensorFloat32 => "tf32",
            Self::Bfloat16 => "bf16",
            Self::Int8 => "int8",
        })
    }
}

/// Lets a plugin multiply by narrow weights in `bfloat16`, and compute other products in TF32.
pub fn relax_products(graph: &mut Graph) {
    for id in 0..graph.nodes.len() {
        let node = &graph.nodes[id];
        let is_product = MatMul::implements(&node.op)
            || matches!(
                &*node.op,
                "Einsum" | "Conv2D" | "Conv3D" | "Conv2DBackpropInput" | "Conv3DBackpropInputV2"
            );
        if let Some(weights) = node.inputs.get(FusedContraction::WEIGHTS).filter(|_| is_product) {
            let format =
                if graph.nodes[weights.node].is_narrow_weights() { "bf16" } else { "tf32" };
            graph.nodes[id].attrs.set(Node::PRECISION, Attr::Bytes(format.into()));
        }
        graph.nodes[id].bodies.iter_mut().for_each(relax_products);
    }
}

/// Where weights come from.
#[derive(Clone, PartialEq, Eq, Hash)]
enum Source {
    Variable(String),
    /// The address and the length of a constant.
    Constant(usize, usize),
}

/// Weights that have one narrow form, whatever their shape.
#[derive(Clone, PartialEq, Eq, Hash)]
struct Key {
    source: Source,
    channels: usize,
    is_channels_last: bool,
}

/// A node whose weights are to be narrow.
struct Layer {
    key: Key,
    constant: Option<Tensor>,
    shape: Shape,
    /// The axes that number the channels.
    axes: Range<usize>,
}

/// Narrows the weights of one function.
///
/// It goes over the graph before the variables are folded in, so that it holds only one as `f32` at a
/// time, and again afterwards for the weights that folding computes.
pub struct Narrower<'a, 'run> {
    pub cx: &'a Context<'run>,
    pub precision: Precision,
    /// Whether a variable is one that nothing writes, and its value if so.
    pub is_frozen: &'a dyn Fn(&str) -> bool,
    pub read: &'a dyn Fn(&str) -> Result<Tensor>,
    pub has_custom_kernel: &'a dyn Fn(&Node) -> bool,
}

type Narrowed = HashMap<Key, Weights>;

impl Narrower<'_, '_> {
    pub fn narrow(&self, graph: &mut Graph) -> Result<()> {
        let (mut layers, mut narrowed) = (Vec::new(), Narrowed::new());
        graph.visit(&mut |graph, node| layers.extend(self.layer(graph, node)));
        // The largest is read while the least is held.
        layers.sort_by_key(|layer| Reverse(layer.shape.iter().product::<usize>()));
        for layer in layers {
            if let Entry::Vacant(entry) = narrowed.entry(layer.key.clone()) {
                entry.insert(self.round(layer)?);
            }
        }
        self.rewrite(graph, &narrowed);
        Ok(())
    }

    /// The unwritten `f32` variable whose handle this is, with its shape.
    fn variable(&self, graph: &Graph, handle: Port) -> Option<(Source, Shape)> {
        let handle = &graph.nodes[graph.source(handle).node];
        let name = handle.variable().filter(|name| (self.is_frozen)(name))?;
        let shape = handle.attrs.get::<&PartialShape>("shape").ok()?.known()?;
        (DType::F32 == handle.attrs.get("dtype").ok()?).then_some((Source::Variable(name), shape))
    }

    /// The variable that a port has the elements of, in their order, and the port's shape.
    fn reading(&self, graph: &Graph, port: Port) -> Option<(Source, Shape)> {
        let maker = |port: Port| &graph.nodes[graph.source(port).node];
        let read = |node: &Node| {
            self.variable(graph, *node.inputs.first().filter(|_| node.op == "ReadVariableOp")?)
        };
        let node = Some(maker(port)).filter(|node| !(self.has_custom_kernel)(node))?;
        match (node.op.as_str(), &node.inputs[..]) {
            ("Pack", &[only]) if node.attrs.optional::<i64>("axis").ok()?.unwrap_or(0) == 0 => {
                read(maker(only))
                    .map(|(source, shape)| (source, [&[1], &shape[..]].concat().into()))
            }
            ("Reshape", &[x, sizes]) => {
                let ((source, own), sizes) =
                    (read(maker(x))?, maker(sizes).value()?.integers().ok()?);
                let shape = sizes
                    .into_iter()
                    .map(|size| size.try_into().ok())
                    .collect::<Option<Shape>>()?;
                (element_count(&shape).ok()? == element_count(&own).ok()?)
                    .then_some((source, shape))
            }
            _ => read(node),
        }
    }

    fn layer(&self, graph: &Graph, node: &Node) -> Option<Layer> {
        let port = graph.source(*node.inputs.get(FusedContraction::WEIGHTS)?);
        let (source, shape) = match graph.constant(port) {
            Some(value) => {
                let address = value.as_slice::<f32>().ok()?.as_ptr().addr();
                (Source::Constant(address, value.len()), value.shape().into())
            }
            None => self.reading(graph, port)?,
        };
        let is_wanted =
            element_count(&shape).ok()? >= MIN_WEIGHTS && !(self.has_custom_kernel)(node);
        let product =
            is_wanted.then(|| FusedContraction::parse(&Setup::new(node), DType::F32, &shape))??;
        let axes = product.narrowable_axes()?;
        let key =
            Key { source, channels: product.channels, is_channels_last: axes.end == shape.len() };
        Some(Layer { key, constant: graph.constant(port).cloned(), shape, axes })
    }

    fn round(&self, Layer { key, constant, shape, axes }: Layer) -> Result<Weights> {
        let wide = match &key.source {
            Source::Variable(name) => (self.read)(name)?.reshape(shape)?,
            Source::Constant(..) => constant.unwrap_or_default(),
        };
        let depth = wide.as_slice::<f32>()?.len() / key.channels;
        if self.precision == Precision::Int8 && (MIN_INT8_DEPTH..=MAX_INT8_DEPTH).contains(&depth) {
            let Quantized { values, scales, coarseness } = quantize(self.cx, &wide, axes)?;
            if coarseness <= MAX_COARSENESS {
                return Ok(Weights { values, scales: Some(scales) });
            }
        }
        // The clone keeps the wide buffer out of the arena, which would hold on to it.
        Ok(Weights { values: self.cx.cast(wide.clone(), DType::BF16)?, scales: None })
    }

    fn rewrite(&self, graph: &mut Graph, narrowed: &Narrowed) {
        let (count, mut places) = (graph.nodes.len(), Vec::new());
        for id in 0..count {
            graph.nodes[id].bodies.iter_mut().for_each(|body| self.rewrite(body, narrowed));
            let narrow = |Layer { key, shape, axes, .. }| {
                let Weights { values, scales } = narrowed.get(&key)?.clone();
                let size = |axis: usize| if axes.contains(&axis) { shape[axis] } else { 1 };
                let scales =
                    scales.map(|it| it.reshape(Shape::from_iter((0..shape.len()).map(size))));
                Some(Weights {
                    values: values.reshape(&shape).ok()?,
                    scales: scales.transpose().ok()?,
                })
            };
            if let Some(weights) = self.layer(graph, &graph.nodes[id]).and_then(narrow) {
                Writer { graph, reader: id }.give_weights(&weights);
            } else if let Some(table) = self.table(graph, &graph.nodes[id]).and_then(narrow) {
                Writer { graph, reader: id }.gather_from(&table);
            }
            places.resize(graph.nodes.len() - count, id);
        }
        graph.insert_last(&places);
        graph.prune();

        // A read that is only waited for would still bring the wide weights in.
        let inputs = graph.nodes.iter().filter(|it| it.op != "Identity").flat_map(|it| &it.inputs);
        let used =
            HashSet::<_>::from_iter(inputs.chain(&graph.results).map(|&it| graph.source(it).node));
        for id in (0..graph.nodes.len()).filter(|id| !used.contains(id)) {
            if graph.nodes[id].op == "ReadVariableOp"
                && self.reading(graph, Port::first(id)).is_some()
            {
                graph.nodes[id] = Node::constant(&graph.nodes[id].name, Tensor::default());
            }
        }
    }

    /// The table that a node gathers rows of, as the layer that would have it as its weights. A language
    /// model's embeddings are often those of its last layer.
    fn table(&self, graph: &Graph, node: &Node) -> Option<Layer> {
        let is_plain = node.op == "ResourceGather"
            && node.inputs.len() == 2
            && node.attrs.optional::<i64>("batch_dims").is_ok_and(|it| it.unwrap_or(0) == 0)
            && !(self.has_custom_kernel)(node);
        let (source, shape) = self.variable(graph, *node.inputs.first().filter(|_| is_plain)?)?;
        let key = Key { source, channels: *shape.first()?, is_channels_last: false };
        Some(Layer { key, constant: None, shape, axes: 0..1 })
    }
}

/// Adds the nodes that one node needs. They are named and placed as it is.
struct Writer<'a> {
    graph: &'a mut Graph,
    reader: NodeId,
}

impl Writer<'_> {
    fn add(&mut self, node: Node) -> Port {
        let Node { name, function, constraint, .. } = &self.graph.nodes[self.reader];
        let name = format!("{name}/{}_{}", node.op, self.graph.nodes.len());
        let node =
            Node { name, function: function.clone(), constraint: constraint.clone(), ..node };
        Port::first(self.graph.add(node))
    }

    fn constant(&mut self, value: &Tensor) -> Port {
        self.add(Node::constant("", value.clone()))
    }

    fn give_weights(mut self, Weights { values, scales }: &Weights) {
        let mut node = Node::cast("", self.constant(values), values.dtype(), DType::F32);
        // Waiting for the other operand keeps these nodes in the product's segment.
        node.after.push(self.graph.nodes[self.reader].inputs[0].node);
        node.attrs.set(Node::NARROW_WEIGHTS, Attr::Bool(true));
        if let Some(scales) = scales {
            node = product([self.add(node), self.constant(scales)]);
            node.attrs.set(Node::NARROW_WEIGHTS, Attr::Bool(true));
        }
        self.graph.nodes[self.reader].inputs[FusedContraction::WEIGHTS] = self.add(node);
    }

    fn gather_from(mut self, Weights { values, scales }: &Weights) {
        let Node { inputs, attrs, .. } = self.graph.nodes[self.reader].clone();
        let mut rows_of = |table: &Tensor| {
            let inputs = [self.constant(table), inputs[1], self.constant(&Tensor::scalar(0i32))];
            let mut node = Node::new("", "GatherV2", &inputs);
            for (attr, dtype) in [("Tparams", table.dtype()), ("Taxis", DType::I32)] {
                node.attrs.set(attr, Attr::Type(encode_dtype(dtype)));
            }
            attrs.raw("Tindices").inspect(|&dtype| node.attrs.set("Tindices", dtype.clone()));
            self.add(node)
        };
        let (rows, scales) = (rows_of(values), scales.as_ref().map(rows_of));
        let mut node = Node::cast("", rows, values.dtype(), DType::F32);
        if let Some(scales) = scales {
            node = product([self.add(node), scales]);
        }
        let Node { op, inputs, attrs, traits, .. } = node;
        let reader = &mut self.graph.nodes[self.reader];
        (reader.op, reader.inputs, reader.attrs, reader.traits) = (op, inputs, attrs, traits);
    }
}

fn product(factors: [Port; 2]) -> Node {
    let mut node = Node::new("", "Mul", &factors);
    node.attrs.set("T", Attr::Type(encode_dtype(DType::F32)));
    node
}
