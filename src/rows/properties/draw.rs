//! Draws random graphs that end in a given op.

use fastrand::Rng;

use super::evaluate;
use crate::cpu::CpuContext;
use crate::graph::{Attr, Graph, Node, Port, RowRule, encode_dtype};
use crate::kernels::Table;
use crate::tensor::{DType, Memory, PartialShape, Tensor};

/// These come first, so that the op meets rows on any axis and in any number.
const SHUFFLES: [&str; 8] =
    ["Transpose", "Transpose", "Reshape", "ExpandDims", "Fill", "AddV2", "Sum", "StridedSlice"];

/// Quarters from 0 to 2, which make small indices too.
pub fn tensor(rng: &mut Rng, shape: &[usize]) -> Tensor {
    let values = (0..shape.iter().product()).map(|_| f32::from(rng.u8(..8)) / 4.0);
    Tensor::from_vec(shape, values.collect()).unwrap()
}

pub struct Drawing<'a> {
    cpu: &'a CpuContext,
    rng: Rng,
    graph: Graph,
    row_shapes: Vec<Vec<usize>>,
    /// Each node's outputs for one row.
    values: Vec<Vec<Tensor>>,
    /// The floats that later nodes may read.
    pool: Vec<Port>,
}

type Attrs = Vec<(&'static str, Attr)>;

fn text(text: &str) -> Attr {
    Attr::Bytes(text.into())
}

fn list(items: impl IntoIterator<Item = i64>) -> Attr {
    Attr::List(items.into_iter().map(Attr::Int).collect())
}

impl<'a> Drawing<'a> {
    pub fn new(cpu: &'a CpuContext, mut rng: Rng) -> Self {
        let (largest, rank) = (rng.usize(2..=4), rng.usize(..5));
        let mut shape = |rank: usize| Vec::from_iter((0..rank).map(|_| rng.usize(1..=largest)));
        let row_shapes = vec![shape(rank), shape(rank.saturating_sub(1))];
        let (graph, values, pool) = Default::default();
        let mut drawing = Self { cpu, rng, graph, row_shapes, values, pool };
        for row in &drawing.row_shapes {
            drawing.pool.push(drawing.graph.add_parameter("x"));
            drawing.values.push(vec![tensor(&mut drawing.rng, &[&[1], &row[..]].concat())]);
        }
        for _ in 0..drawing.rng.usize(..4) {
            let op = drawing.one_of(&SHUFFLES);
            let result = drawing.try_op(op);
            drawing.pool.extend(result);
        }
        drawing
    }

    /// Adds nothing if some kernel refuses what was drawn.
    pub fn try_op(&mut self, op: &str) -> Option<Port> {
        let before = self.graph.nodes.len();
        let result = self.draw(op).filter(|&port| self.shape(port).iter().product::<usize>() < 500);
        if result.is_none() {
            self.graph.nodes.truncate(before);
            self.values.truncate(before);
        }
        result
    }

    /// A graph for each axis of the result, which has that axis first.
    pub fn finish(mut self, result: Port) -> Vec<(Graph, Vec<Vec<usize>>)> {
        let rank = self.shape(result).len() as i64;
        let fronts = (0..rank.max(1)).map(|axis| {
            let order = self.ints((0..rank).map(|at| (at + axis) % rank));
            self.graph.results = vec![self.add("Transpose", &[result, order], vec![]).unwrap()];
            let mut graph = self.graph.clone();
            graph.prune();
            (graph, self.row_shapes.clone())
        });
        fronts.collect()
    }

    fn add(&mut self, op: &str, inputs: &[Port], attrs: Attrs) -> Option<Port> {
        let mut node = Node::new(op, op, inputs);
        attrs.into_iter().for_each(|(name, attr)| node.attrs.set(name, attr));
        node.outputs = self.cpu.ops.get(op)?.output_count(&node.attrs, inputs.len()).ok()?;
        self.cpu.ops.resolve(&mut node);
        let node = self.graph.add(node);
        evaluate(self.cpu, &self.graph, &mut self.values).ok()?;
        let outputs = self.values[node].len();
        (outputs > 0).then(|| Port { node, index: self.rng.usize(..outputs) })
    }

    fn shape(&self, port: Port) -> Vec<usize> {
        self.values[port.node][port.index].shape().to_vec()
    }

    fn one_of<T: Copy>(&mut self, options: &[T]) -> T {
        options[self.rng.usize(..options.len())]
    }

    fn flag(&mut self, name: &'static str) -> (&'static str, Attr) {
        (name, Attr::Bool(self.rng.bool()))
    }

    fn constant(&mut self, value: Tensor) -> Port {
        self.add("Const", &[], vec![("value", Attr::Tensor(value))]).unwrap()
    }

    fn ints(&mut self, values: impl IntoIterator<Item = i64>) -> Port {
        self.constant(Vec::from_iter(values.into_iter().map(|it| it as i32)).into())
    }

    fn some_ints(&mut self, len: usize, options: &[i64]) -> Port {
        let values = Vec::from_iter((0..len).map(|_| self.one_of(options)));
        self.ints(values)
    }

    fn int(&mut self, value: i64) -> Port {
        self.constant(Tensor::scalar(value as i32))
    }

    fn weights(&mut self, shape: &[usize]) -> Port {
        let value = tensor(&mut self.rng, shape);
        self.constant(value)
    }

    fn pairs(&mut self, len: usize, options: &[i64]) -> Option<Port> {
        let (flat, shape) = (self.some_ints(2 * len, options), self.ints([-1, 2]));
        self.add("Reshape", &[flat, shape], vec![])
    }

    fn any(&mut self) -> Port {
        self.one_of(&self.pool.clone())
    }

    /// A second operand: any value, the first again, or a constant that may pass for it.
    fn beside(&mut self, x: Port) -> Port {
        let shape = self.shape(x);
        let (first, end) = (self.rng.usize(..=shape.len()), self.rng.usize(..=shape.len()));
        match self.rng.u8(..7) {
            0 | 1 => x,
            2 => self.weights(&shape[first..]),
            3 => self.weights(&shape[..end]),
            _ => self.any(),
        }
    }

    fn cast(&mut self, x: Port, dtype: DType) -> Option<Port> {
        if dtype == DType::String {
            return self.add("AsString", &[x], vec![]);
        }
        let from = self.values[x.node][x.index].dtype();
        let [from, to] = [from, dtype].map(|it| Attr::Type(encode_dtype(it)));
        self.add("Cast", &[x], vec![("SrcT", from), ("DstT", to)])
    }

    /// Sizes that are measured, multiplied or constant. Most are those of `x`.
    fn sizes(&mut self, x: Port) -> Option<Port> {
        let rank = self.shape(x).len();
        let measured = if self.rng.u8(..4) == 0 { self.any() } else { x };
        let shape = self.add("Shape", &[measured], vec![])?;
        match self.rng.u8(..5) {
            0 => Some(self.some_ints(rank, &[-1, -1, 1, 1, 2, 3])),
            1 => Some(shape),
            2 => {
                let factors = self.some_ints(rank, &[1, 1, 2]);
                self.add("Mul", &[shape, factors], vec![])
            }
            _ => {
                let mut parts = Vec::new();
                for _ in 0..self.one_of(&[rank, rank, rank + 1, 2]).max(1) {
                    let (len, zero) = (self.rng.usize(..3), self.int(0));
                    let picks = self.some_ints(len, &[0, 0, 1, rank as i64 - 1]);
                    let picked = self.add("GatherV2", &[shape, picks, zero], vec![])?;
                    parts.push(match self.rng.u8(..8) {
                        0 => self.int(-1),
                        1 => self.add("Size", &[measured], vec![])?,
                        _ => self.add("Prod", &[picked, zero], vec![])?,
                    });
                }
                self.add("Pack", &parts, vec![])
            }
        }
    }

    fn draw(&mut self, op: &str) -> Option<Port> {
        let x = self.any();
        let (shape, y) = (self.shape(x), self.beside(x));
        let rank = shape.len();
        let axis = self.rng.i64(-(rank as i64) - 1..=rank as i64);
        let rule = self.cpu.ops.get(op)?.traits.rows?;
        let mut attrs = Attrs::new();
        let inputs = match rule {
            RowRule::List(_) => return self.through_list(op, x, y),
            RowRule::Elementwise | RowRule::SameShape | RowRule::Select => {
                return self.elementwise(op, x, y);
            }
            RowRule::BiasAdd => {
                attrs.push(("data_format", text(self.one_of(&["NHWC", "NCHW"]))));
                let len = self.one_of(&[1, 2, 3, 4]);
                vec![x, if self.rng.bool() { y } else { self.weights(&[len]) }]
            }
            RowRule::MatMul => {
                let names = if op == "MatMul" {
                    ["transpose_a", "transpose_b"]
                } else {
                    ["adj_x", "adj_y"]
                };
                attrs.extend(names.map(|name| self.flag(name)));
                if self.rng.bool() { vec![x, y] } else { vec![y, x] }
            }
            RowRule::Einsum => {
                let mut term = |len: usize| {
                    let named = self.rng.usize(..=len);
                    let mut term = String::from_iter((0..named).map(|_| self.rng.char('a'..='d')));
                    term.insert_str(self.rng.usize(..=named), if named < len { "..." } else { "" });
                    term
                };
                let (other, len) =
                    (self.values[y.node][y.index].rank(), 1 + axis.unsigned_abs() as usize);
                let equation = format!("{},{}->{}", term(rank), term(other), term(len));
                attrs.push(("equation", text(&equation)));
                vec![x, y]
            }
            RowRule::Pack | RowRule::Unpack => {
                attrs.push(("axis", Attr::Int(axis)));
                attrs.extend(
                    (rule == RowRule::Unpack).then(|| ("num", Attr::Int(self.rng.i64(1..=4)))),
                );
                if rule == RowRule::Pack { vec![x, y] } else { vec![x] }
            }
            RowRule::Concat { is_axis_first: false } => vec![x, y, self.int(axis)],
            RowRule::Concat { is_axis_first: true } => vec![self.int(axis), x, y],
            _ if matches!(op, "Split" | "SplitV") => {
                let (parts, axis) = (self.rng.usize(1..=2), self.int(axis));
                attrs.push(("num_split", Attr::Int(parts as i64)));
                let sizes = self.some_ints(parts, &[-1, 0, 1, 2]);
                if rule == RowRule::Split { vec![axis, x] } else { vec![x, sizes, axis] }
            }
            RowRule::Reduce if op.starts_with("Arg") => vec![x, self.int(axis)],
            RowRule::Reduce => {
                attrs.push(self.flag("keep_dims"));
                let x = if matches!(op, "All" | "Any") { self.cast(x, DType::Bool)? } else { x };
                let len = self.rng.usize(..3);
                vec![x, self.some_ints(len, &[axis, axis, 0, -1])]
            }
            _ if op == "ReverseV2" => vec![x, self.ints([axis])],
            _ if op == "Roll" => vec![x, self.int(1), self.int(axis)],
            RowRule::AlongAxes { .. } | RowRule::ExpandDims => vec![x, self.int(axis)],
            _ if op == "TopKV2" => vec![x, self.int(1 + axis.rem_euclid(2))],
            RowRule::InnerAxes { inputs, .. } => vec![x, y, x, y][..inputs.into()].to_vec(),
            RowRule::MatrixDiag | RowRule::Shape | RowRule::Size | RowRule::Rank => {
                let measured = self.add(op, &[x], attrs)?;
                // Only a shape that gives something else its rows can be a result.
                let sizes = match rule {
                    RowRule::MatrixDiag => return Some(measured),
                    RowRule::Shape => measured,
                    _ => self.add("Pack", &[measured], vec![])?,
                };
                if rule == RowRule::Rank {
                    let rank = self.cast(sizes, DType::F32)?;
                    return self.add("AddV2", &[x, rank], vec![]);
                }
                let value = self.weights(&[]);
                return self.add("Fill", &[sizes, value], vec![]);
            }
            RowRule::BlockLstm => {
                let (&[steps, _, width], &[_, units]) = (&shape[..], &self.shape(y)[..]) else {
                    return None;
                };
                let (weights, bias) =
                    (self.weights(&[width + units, 4 * units]), self.weights(&[4 * units]));
                vec![self.int(steps as i64), x, y, y, weights, bias, bias, bias, bias]
            }
            RowRule::ApproxTopK => {
                attrs.extend([("k", Attr::Int(1)), ("reduction_dimension", Attr::Int(axis))]);
                vec![x]
            }
            RowRule::Ranges { .. } if op == "QuantizeAndDequantizeV4" => {
                attrs.extend([self.flag("range_given"), ("axis", Attr::Int(axis))]);
                let len = shape.get(axis as usize).copied();
                let bound = self.weights(len.as_slice());
                let high = self.add("Abs", &[bound], vec![])?;
                vec![x, self.add("Neg", &[high], vec![])?, high]
            }
            RowRule::GatherNd => vec![y, self.cast(x, DType::I32)?],
            RowRule::ReverseSequence => {
                attrs.extend(
                    ["seq_dim", "batch_dim"].map(|name| (name, Attr::Int(self.rng.i64(0..3)))),
                );
                vec![x, self.cast(y, DType::I32)?]
            }
            RowRule::Transpose => {
                let mut order = Vec::from_iter(0..rank as i64);
                self.rng.shuffle(&mut order);
                vec![x, self.ints(order)]
            }
            RowRule::EnsureShape => {
                let sizes = Vec::from_iter(shape.iter().map(|&it| self.one_of(&[-1, it as i64])));
                attrs.push(("shape", Attr::Shape(PartialShape::from_sizes(sizes))));
                vec![x]
            }
            RowRule::Squeeze => {
                attrs.push(("squeeze_dims", list(self.rng.bool().then_some(axis))));
                vec![x]
            }
            RowRule::Reshape | RowRule::BroadcastTo | RowRule::Tile => vec![y, self.sizes(x)?],
            _ if op == "Empty" => {
                attrs.push(("dtype", Attr::Type(encode_dtype(DType::F32))));
                vec![self.sizes(x)?]
            }
            RowRule::Fill => vec![self.sizes(x)?, self.weights(&[])],
            RowRule::Slice => vec![y, self.some_ints(rank, &[0, 0, 0, 1]), self.sizes(x)?],
            RowRule::UpdateSlice => vec![x, y, self.some_ints(rank, &[0, 1, 2, -1])],
            RowRule::Pad => {
                attrs.extend(op.starts_with("MirrorPad").then(|| ("mode", text("SYMMETRIC"))));
                let value = (op == "PadV2").then(|| self.weights(&[]));
                [x, self.pairs(rank, &[0, 0, 0, 1])?].into_iter().chain(value).collect()
            }
            RowRule::StridedSlice => {
                let len = self.rng.usize(1..=rank + 1);
                let mut bits = || self.rng.i64(..) & self.rng.i64(..) & ((1 << len) - 1);
                let (few, one) = (bits() & bits(), bits());
                let masks = [
                    ("begin_mask", !bits()),
                    ("end_mask", !bits()),
                    ("new_axis_mask", bits()),
                    ("shrink_axis_mask", few),
                    ("ellipsis_mask", one & -one),
                ];
                attrs.extend(masks.map(|(name, mask)| (name, Attr::Int(mask & ((1 << len) - 1)))));
                let [begin, end] =
                    [[0, 0, 1, -1], [1, 2, 3, -1]].map(|it| self.some_ints(len, &it));
                vec![x, begin, end, self.some_ints(len, &[1, 1, 1, 2, -1])]
            }
            _ if op == "Gather" => vec![x, self.cast(y, DType::I32)?],
            RowRule::Gather => {
                attrs.push(("batch_dims", Attr::Int(self.one_of(&[0, 0, 1, 2, -1]))));
                let (params, indices) = if self.rng.bool() { (x, y) } else { (y, x) };
                vec![params, self.cast(indices, DType::I32)?, self.int(axis)]
            }
            RowRule::OneHot => {
                attrs.push(("axis", Attr::Int(axis)));
                vec![self.cast(x, DType::I32)?, self.int(2), self.weights(&[]), self.weights(&[])]
            }
            RowRule::Lookup => vec![self.table(), self.cast(x, DType::I64)?, y],
            RowRule::SpaceToBatch | RowRule::BatchToSpace => {
                return self.through_blocks(x, op.ends_with("ND"));
            }
            _ => self.on_images(op, rule, x, &mut attrs)?,
        };
        self.add(op, &inputs, attrs)
    }

    fn elementwise(&mut self, op: &str, x: Port, y: Port) -> Option<Port> {
        use DType::*;
        let dtype = self.one_of(&[F32, F32, F32, I32, Bool, String, Complex64]);
        let mut inputs = vec![x, y, self.beside(x)];
        self.rng.shuffle(&mut inputs);
        inputs.truncate(self.rng.usize(1..=3));
        for (index, input) in inputs.iter_mut().enumerate() {
            let is_condition = index == 0 && op.starts_with("Select");
            *input = self.cast(*input, if is_condition { Bool } else { dtype })?;
        }
        let buckets = ("num_buckets", Attr::Int(5));
        let attrs = match op {
            "Cast" => return self.cast(x, dtype).filter(|_| dtype != String),
            "Bucketize" => vec![("boundaries", Attr::List(vec![Attr::Float(1.0)]))],
            "CheckNumerics" => vec![("message", text(""))],
            "StaticRegexFullMatch" => vec![("pattern", text("1.*"))],
            "StaticRegexReplace" => vec![("pattern", text("1")), ("rewrite", text("x"))],
            "StringToHashBucket" | "StringToHashBucketFast" => vec![buckets],
            "StringToHashBucketStrong" => vec![buckets, ("key", list([1, 2]))],
            _ => vec![],
        };
        self.add(op, &inputs, attrs)
    }

    fn on_images(
        &mut self,
        op: &str,
        rule: RowRule,
        x: Port,
        attrs: &mut Attrs,
    ) -> Option<Vec<Port>> {
        let shape = self.shape(x);
        let (rank, channels) = (shape.len(), *shape.last()?);
        let window = (0..rank).map(|at| if at == 1 { 2 } else { 1 });
        let (padding, strides) = (("padding", text("SAME")), ("strides", list(vec![1; rank])));
        let filter = [&vec![2; rank.saturating_sub(2)][..], &[channels, channels]].concat();
        Some(match rule {
            RowRule::Convolution => {
                attrs.extend([padding, strides]);
                vec![x, if self.rng.u8(..4) == 0 { self.any() } else { self.weights(&filter) }]
            }
            RowRule::TransposedConvolution => {
                attrs.extend([padding, strides]);
                let plane = self.ints(shape.iter().skip(1).take(2).map(|&size| size as i64));
                vec![if self.rng.bool() { plane } else { self.sizes(x)? }, self.weights(&filter), x]
            }
            RowRule::BatchNorm => {
                attrs.push(self.flag("is_training"));
                [x].into_iter().chain([(); 4].map(|()| self.weights(&[channels]))).collect()
            }
            _ if op.starts_with("Resize") => vec![x, self.some_ints(2, &[1, 2, 3])],
            _ if op == "MaxPoolV2" => {
                attrs.push(padding);
                vec![x, self.ints(window), self.ints(vec![1; rank])]
            }
            _ if op.contains("Pool") => {
                attrs.extend([padding, strides, ("ksize", list(window))]);
                vec![x]
            }
            _ => {
                attrs.extend((op != "LRN").then_some(("block_size", Attr::Int(2))));
                vec![x]
            }
        })
    }

    /// A dilated convolution as TensorFlow spells it, with any of its parts missing or mismatched.
    fn through_blocks(&mut self, mut x: Port, is_nd: bool) -> Option<Port> {
        let [there, back] = [(); 2].map(|()| self.some_ints(2, &[1, 2]));
        let side = || vec![("block_size", Attr::Int(2))];
        let (pads, crops) = (self.pairs(2, &[0, 1])?, self.pairs(2, &[0])?);
        if self.rng.u8(..4) > 0 {
            x = match is_nd {
                true => self.add("SpaceToBatchND", &[x, there, pads], vec![])?,
                false => self.add("SpaceToBatch", &[x, pads], side())?,
            };
        }
        if self.rng.bool() {
            let filter = self.weights(&[2, 2, *self.shape(x).last()?, 2]);
            let attrs = vec![("padding", text("SAME")), ("strides", list([1; 4]))];
            x = self.add("Conv2D", &[x, filter], attrs)?;
        }
        match self.rng.u8(..4) {
            0 => Some(x),
            _ if is_nd => self.add("BatchToSpaceND", &[x, back, crops], vec![]),
            _ => self.add("BatchToSpace", &[x, crops], side()),
        }
    }

    /// Cuts `x` into a list, sets one item to part of `y`, and reads it again.
    fn through_list(&mut self, op: &str, x: Port, y: Port) -> Option<Port> {
        let (any_shape, index) = (self.int(-1), self.rng.i64(0..2));
        let dtype = || vec![("element_dtype", Attr::Type(encode_dtype(DType::F32)))];
        let index = self.int(index);
        let list = self.add("TensorListFromTensor", &[x, any_shape], dtype())?;
        let other = self.add("TensorListFromTensor", &[y, any_shape], dtype())?;
        let item = self.add("TensorListGetItem", &[other, index, any_shape], dtype())?;
        let length = self.int(1);
        let list = match op {
            "TensorListReserve" => self.add(op, &[any_shape, length], dtype())?,
            _ => list,
        };
        let list = self.add("TensorListSetItem", &[list, index, item], dtype())?;
        if op == "TensorListGetItem" {
            Some(item)
        } else {
            self.add("TensorListStack", &[list, any_shape], dtype())
        }
    }

    /// It maps 1 to 7.5.
    fn table(&mut self) -> Port {
        let mut node = Node::new("table", "HashTableV2", &[]);
        node.attrs.set("key_dtype", Attr::Type(encode_dtype(DType::I64)));
        node.attrs.set("value_dtype", Attr::Type(encode_dtype(DType::F32)));
        let (mut table, memory) = (Table::of(&node).unwrap(), Memory::new(String::new(), None));
        let reserve = |bytes: usize| memory.reserve(bytes as u64);
        table.insert(&vec![1i64].into(), &vec![7.5f32].into(), &reserve).unwrap();
        table.is_filled = true;
        self.constant(table.into_tensor())
    }
}
