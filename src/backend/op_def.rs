//! The declaration of a user's op.

use crate::graph::RowRule;
use crate::kernels::Registry;

/// An op that tensorcast does not have. Give it to
/// [`RuntimeBuilder::op`](crate::RuntimeBuilder::op), along with a kernel or a backend for it.
///
/// The op takes any inputs and attributes. Inputs that are lists reach the kernel one after another.
#[derive(Clone, Debug)]
#[must_use]
pub struct OpDef {
    pub(super) name: String,
    /// Each output's name, and the attribute that gives its length or else `""`.
    outputs: Option<Vec<(String, String)>>,
    is_stateful: bool,
    rows: Option<RowRule>,
}

impl OpDef {
    /// An op with one output, which depends on its inputs and attributes alone.
    pub fn new(name: impl Into<String>) -> Self {
        Self { name: name.into(), outputs: None, is_stateful: false, rows: None }
    }

    /// Names the outputs, as TensorFlow's definition of the op does. Each is a single tensor.
    pub fn outputs<S: Into<String>>(self, names: impl IntoIterator<Item = S>) -> Self {
        let outputs = names.into_iter().map(|name| (name.into(), String::new()));
        Self { outputs: Some(outputs.collect()), ..self }
    }

    /// Adds an output that is a single tensor, after those that have been named so far.
    pub fn output(self, name: impl Into<String>) -> Self {
        self.output_list(name, "")
    }

    /// Adds an output that is a list of tensors, after those that have been named so far. The
    /// attribute `length` is either their number or a list of their types.
    pub fn output_list(mut self, name: impl Into<String>, length: impl Into<String>) -> Self {
        self.outputs.get_or_insert_default().push((name.into(), length.into()));
        self
    }

    /// The op has effects, or remembers. It then always runs, and a function that uses it is neither
    /// spread nor retried. Its kernel is made again if any device of the function goes.
    pub fn stateful(self) -> Self {
        Self { is_stateful: true, ..self }
    }

    /// Promises that each element of the result comes from the same place in the inputs, which
    /// broadcast as in NumPy. A function with the op can then be [batched](crate::Function::batched).
    pub fn elementwise(self) -> Self {
        Self { rows: Some(RowRule::Elementwise), ..self }
    }

    /// Promises that row `i` of each output comes from row `i` of the first `row_inputs` inputs and
    /// from the other inputs as a whole, and that the shape of a row does not depend on the data.
    /// A function with the op can then be [batched](crate::Function::batched).
    ///
    /// Pass `usize::MAX` if all inputs have rows.
    pub fn keeps_rows_apart(self, row_inputs: usize) -> Self {
        let inputs = row_inputs.max(1).try_into().unwrap_or(u8::MAX);
        Self { rows: Some(RowRule::batch_of(inputs)), ..self }
    }

    pub(super) fn declare_in(&self, registry: &mut Registry) {
        let op = registry.declare(&self.name);
        (op.stateful, op.has_effects, op.has_hidden_state) =
            (self.is_stateful, self.is_stateful, self.is_stateful);
        op.traits.rows = self.rows;
        if let Some(outputs) = &self.outputs {
            op.output_lists(&Vec::from_iter(outputs.iter().map(|(name, attr)| (&**name, &**attr))));
        }
    }
}
