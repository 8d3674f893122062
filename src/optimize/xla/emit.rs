//! Adds TensorFlow's ops to the graph, and turns views into tensors.

use super::Translator;
use super::array::{Array, Layout, known, row_major};
use super::size::{Size, Symbol};
use crate::graph::{Attr, Node, Signature, encode_dtype};
use crate::optimize::writer::Value;
use crate::tensor::{DType, PartialShape, Tensor};

pub type NamedAttrs<'a> = &'a [(&'a str, Attr)];

pub fn type_attr(dtype: DType) -> Attr {
    Attr::Type(encode_dtype(dtype))
}

pub fn text_attr(text: &str) -> Attr {
    Attr::Bytes(text.into())
}

pub fn list_attr(numbers: impl IntoIterator<Item = i64>) -> Attr {
    Attr::List(numbers.into_iter().map(Attr::Int).collect())
}

impl Translator<'_> {
    /// A node that is named after the module and the op that it is a part of.
    pub fn named_node(&self, op: &str) -> Node {
        let mut node = self.node(op);
        node.name = format!("{}/{}", node.name, self.state.current_op);
        node
    }

    /// Adds a stateless op with several outputs. `dtype` is its attribute `T`, if it has one.
    pub fn emit_all(
        &mut self,
        op: &'static str,
        dtype: DType,
        inputs: &[Value],
        attrs: NamedAttrs,
        outputs: usize,
    ) -> Vec<Value> {
        let mut node = Node { outputs, ..self.named_node(op) };
        if Signature::of(op).is_some_and(|signature| signature.has_type_attr("T")) {
            node.attrs.set("T", type_attr(dtype));
        }
        attrs.iter().for_each(|(name, attr)| node.attrs.set(name, attr.clone()));
        let values = self.add_pure(node, inputs);
        if inputs.iter().all(|input| self.state.weights.contains(input)) {
            self.state.weights.extend(&values);
        }
        if let [value] = values[..] {
            self.state.definitions.insert(value, (op, inputs.into()));
        }
        values
    }

    pub fn emit(
        &mut self,
        op: &'static str,
        dtype: DType,
        inputs: &[Value],
        attrs: NamedAttrs,
    ) -> Value {
        self.emit_all(op, dtype, inputs, attrs, 1)[0]
    }

    /// The inputs of the node that gives a value, if the node has this op.
    pub fn inputs_of<const N: usize>(&self, value: Value, op: &str) -> Option<[Value; N]> {
        let (own, inputs) = self.state.definitions.get(&value)?;
        inputs[..].try_into().ok().filter(|_| *own == op)
    }

    pub fn literal(&mut self, tensor: Tensor) -> Value {
        let attrs = [("dtype", type_attr(tensor.dtype())), ("value", Attr::Tensor(tensor))];
        self.emit("Const", DType::Bool, &[], &attrs)
    }

    pub fn literal_of(&self, value: Value) -> Option<&Tensor> {
        self.producer(value)?.value()
    }

    /// The value of a constant that is one real number.
    pub fn number_of(&self, value: Value) -> Option<f64> {
        let scalar =
            self.literal_of(value).filter(|it| it.rank() == 0 && !it.dtype().is_complex())?;
        Some(scalar.cast(DType::F64).ok()?.words()[0])
    }

    pub fn float(&mut self, dtype: DType, number: f64) -> Array {
        self.cast_scalar(Tensor::scalar(number), dtype)
    }

    /// A scalar of any dtype. A narrow integer takes the number's low bits.
    pub fn int(&mut self, dtype: DType, number: i64) -> Array {
        self.cast_scalar(Tensor::scalar(number), dtype)
    }

    fn cast_scalar(&mut self, scalar: Tensor, dtype: DType) -> Array {
        let value = self.literal(scalar.cast(dtype).unwrap_or(scalar));
        Array::plain(value, dtype, Vec::new())
    }

    pub fn zeros(&mut self, dtype: DType, dims: &[Size]) -> Array {
        self.int(dtype, 0).broadcast(dims)
    }

    /// A constant vector of sizes or axes.
    pub fn integers(&mut self, numbers: &[i64]) -> Value {
        let narrow: Result<Vec<i32>, _> = numbers.iter().map(|&it| it.try_into()).collect();
        self.literal(narrow.map_or_else(|_| numbers.to_vec().into(), Tensor::from))
    }

    pub fn axes(&mut self, axes: &[usize]) -> Value {
        self.integers(&Vec::from_iter(axes.iter().map(|&axis| axis as i64)))
    }

    pub fn axis(&mut self, axis: usize) -> Value {
        self.int(DType::I32, axis as i64).value
    }

    /// Computes a size, as a scalar of an integer dtype.
    pub fn evaluate(&mut self, size: &Size, dtype: DType) -> Array {
        let mut sum = None;
        for (symbols, factor) in size.terms().rev() {
            let mut product =
                (factor != 1 || symbols.is_empty()).then(|| self.int(dtype, factor).value);
            for symbol in symbols {
                let next = self.cast(symbol.value, symbol.dtype, dtype);
                product =
                    Some(product.map_or(next, |it| self.emit("Mul", dtype, &[it, next], &[])));
            }
            sum = match (sum, product) {
                (Some(sum), Some(term)) => Some(self.emit("AddV2", dtype, &[sum, term], &[])),
                _ => product,
            };
        }
        let value = sum.unwrap_or_else(|| self.int(dtype, 0).value);
        Array::plain(value, dtype, Vec::new())
    }

    /// Computes a vector of sizes.
    pub fn vector(&mut self, sizes: &[Size]) -> Value {
        if let Some(numbers) = known(sizes) {
            return self.integers(&numbers);
        }
        let scalars =
            Vec::from_iter(sizes.iter().map(|size| self.evaluate(size, DType::I32).value));
        self.emit("Pack", DType::I32, &scalars, &[("N", Attr::Int(sizes.len() as i64))])
    }

    pub fn cast(&mut self, value: Value, from: DType, to: DType) -> Value {
        if from == to {
            return value;
        }
        let scalar = self.literal_of(value).filter(|it| it.rank() == 0);
        match scalar.and_then(|scalar| scalar.cast(to).ok()) {
            Some(scalar) => self.literal(scalar),
            None => self.emit(
                "Cast",
                from,
                &[value],
                &[("SrcT", type_attr(from)), ("DstT", type_attr(to))],
            ),
        }
    }

    /// The array that is a tensor of this shape. Its open sizes are measured when it is there.
    pub fn measured(&mut self, value: Value, dtype: DType, shape: &[Option<usize>]) -> Array {
        let size = |(axis, size): (usize, &Option<usize>)| match size {
            Some(size) => Size::from(*size as i64),
            None => {
                let all = self.emit("Shape", dtype, &[value], &[]);
                let inputs = [all, self.axis(axis), self.axis(0)];
                let value = self.emit("GatherV2", DType::I32, &inputs, &[]);
                Symbol { value, dtype: DType::I32, is_dimension: true }.into()
            }
        };
        let dims = shape.iter().enumerate().map(size).collect();
        Array::plain(value, dtype, dims)
    }

    /// Like [`Self::measured`], and fails the run if the tensor has another shape.
    pub fn checked(&mut self, value: Value, dtype: DType, shape: &[Option<usize>]) -> Array {
        let expected =
            PartialShape::from_sizes(shape.iter().map(|it| it.map_or(-1, |it| it as i64)));
        let value = self.emit("EnsureShape", dtype, &[value], &[("shape", Attr::Shape(expected))]);
        self.measured(value, dtype, shape)
    }

    /// The array as a tensor of its own shape.
    pub fn tensor(&mut self, x: &Array) -> Value {
        self.arrange(x, &row_major(x.rank()))
    }

    /// The array as a tensor with these axes, which must include all that it stores.
    pub fn arrange(&mut self, x: &Array, layout: &[Option<usize>]) -> Value {
        let stored =
            Layout::from_iter(layout.iter().map(|it| it.filter(|&it| x.position(it).is_some())));
        let (compact, full) = (x.shape_in(&stored), x.shape_in(layout));
        let (mut value, shape) = self.in_order(x, &stored);
        // A broadcast adds leading axes by itself.
        if shape != compact && (compact == full || !has_leading_ones(&compact, &shape)) {
            value = self.reshape_tensor(value, x.dtype, &compact);
        }
        if compact == full {
            return value;
        }
        let full = self.vector(&full);
        self.emit("BroadcastTo", x.dtype, &[value, full], &[])
    }

    /// A tensor that NumPy's broadcasting makes into the array with these axes.
    pub fn align(&mut self, x: &Array, layout: &[Option<usize>]) -> Value {
        let stored =
            Layout::from_iter(layout.iter().map(|it| it.filter(|&it| x.position(it).is_some())));
        let ((value, shape), wanted) = (self.in_order(x, &stored), x.shape_in(&stored));
        if has_leading_ones(&wanted, &shape) {
            value
        } else {
            self.reshape_tensor(value, x.dtype, &wanted)
        }
    }

    /// The tensor with its long axes in the order of `layout`, and the shape that it then has.
    fn in_order(&mut self, x: &Array, layout: &[Option<usize>]) -> (Value, Vec<Size>) {
        if x.stored().eq(layout.iter().flatten().copied()) {
            return (x.value, x.shape_in(&x.layout));
        }
        // The axes of size 1 go where they are wanted, as far as there are enough.
        let mut ones = (0..x.layout.len()).filter(|&at| x.layout[at].is_none());
        let source =
            |axis: &Option<usize>| axis.map_or_else(|| ones.next(), |axis| x.position(axis));
        let mut order = Vec::from_iter(layout.iter().filter_map(source));
        order.extend(ones);
        let moved = Layout::from_iter(order.iter().map(|&at| x.layout[at]));
        let order = self.axes(&order);
        (self.emit("Transpose", x.dtype, &[x.value, order], &[]), x.shape_in(&moved))
    }

    pub fn reshape_tensor(&mut self, value: Value, dtype: DType, shape: &[Size]) -> Value {
        let value = self.inputs_of(value, "Reshape").map_or(value, |[source, _]| source);
        let open = shape.iter().filter(|size| size.known().is_none()).count();
        let shape = match open == 1 && !shape.iter().any(|size| size.is(0)) {
            true => self.integers(&Vec::from_iter(shape.iter().map(|it| it.known().unwrap_or(-1)))),
            false => self.vector(shape),
        };
        self.emit("Reshape", dtype, &[value, shape], &[])
    }

    /// The array's own layout if that has all these axes, and otherwise one that does.
    pub fn layout_with(x: &Array, axes: &[usize]) -> Layout {
        let has_all = axes.iter().all(|&axis| x.position(axis).is_some());
        if has_all { x.layout.clone() } else { row_major(x.rank()) }
    }

    /// A layout that has these axes and repeats along none, as near to the array's own as can be.
    pub fn dense_layout(x: &Array, axes: &[usize]) -> Layout {
        let long = (0..x.rank()).filter(|&axis| !x.dims[axis].is(1));
        Self::layout_with(x, &Vec::from_iter(long.chain(axes.iter().copied())))
    }
}

/// Whether `long` is `short` with ones before it.
fn has_leading_ones(long: &[Size], short: &[Size]) -> bool {
    long.strip_suffix(short).is_some_and(|rest| rest.iter().all(|size| size.is(1)))
}
