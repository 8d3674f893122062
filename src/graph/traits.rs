//! What the compiler knows of an op besides its kernel.
//!
//! Each op declares its traits where it is registered, in `kernels/`, and import copies them onto its
//! nodes. The default is the cautious answer to every question.

use std::ops::Range;

use super::{Graph, Node, PipelineOp, RowRule};
use crate::tensor::Tensor;

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct OpTraits {
    /// Each output is the input at the same position.
    pub forwards_inputs: bool,
    /// The results depend on the inputs' shapes, and not on their elements.
    pub reads_only_shapes: bool,
    /// The op does enough arithmetic to pay for a transfer to an accelerator.
    pub is_heavy: bool,
    /// The result is a statistic of the input's elements, and so varies with the data even when it
    /// is used as a size.
    pub is_statistic: bool,
    /// The result is longer than an input, so a loop that feeds it back changes shape as it goes.
    pub appends: bool,
    /// The kernel reads a file of the model's.
    pub reads_assets: bool,
    /// The op has no inputs, and makes a value of its attributes that is worth making only once.
    pub holds_constant: bool,
    /// The op is built in, and is not among those that may be sent to a worker.
    pub stays_on_client: bool,
    /// The op only adds to a variable, so that its order among others like it matters only for rounding.
    pub adds_to_variable: bool,
    /// The op changes some rows of a variable or some entries of a table, and not the whole.
    pub writes_sparsely: bool,
    /// The results come from a clock or from a generator that is in no variable.
    pub is_nondeterministic: bool,
    pub monotonic: Option<Monotonic>,
    pub size_inputs: SizeInputs,
    pub output_shape: OutputShape,
    pub buffer_use: BufferUse,
    pub resource_use: ResourceUse,
    /// How the op keeps the rows of a batch apart. An op without a rule is taken to mix them.
    pub rows: Option<RowRule>,
    /// The op's part in a tf.data pipeline.
    pub pipeline: Option<PipelineOp>,
}

/// How a function of one input keeps the order of its arguments, in the view of TensorFlow's
/// optimizer, whose rewrites we follow.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Monotonic {
    pub reverses: bool,
    /// The function gives NaN for some numbers.
    pub is_partial: bool,
    /// TensorFlow trusts the function not to make ties, and so drops it before `ArgMax`.
    pub is_strict: bool,
}

impl Monotonic {
    pub const RISING: Self = Self { reverses: false, is_partial: false, is_strict: false };
    pub const FALLING: Self = Self { reverses: true, ..Self::RISING };

    pub const fn partial(self) -> Self {
        Self { is_partial: true, ..self }
    }

    pub const fn strict(self) -> Self {
        Self { is_strict: true, ..self }
    }
}

/// The inputs whose values are sizes or axes, which a compiler for fixed shapes must know.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub enum SizeInputs {
    #[default]
    None,
    At(u8),
    From(u8),
    Last,
    /// The begin, end and strides of a strided slice. An index that only picks may vary.
    SliceBounds,
}

/// What decides the shapes of an op's results.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub enum OutputShape {
    /// The inputs' shapes decide, together with the [`SizeInputs`].
    #[default]
    Static,
    /// The inputs' elements decide, as with `Where`.
    DataDependent,
    /// The result usually has one shape whatever the input's is, as a resized image or a sum by
    /// segments has.
    Fixed,
}

/// What an op does with the buffer of its first input.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub enum BufferUse {
    #[default]
    ReadsAll,
    /// The op copies out some elements.
    Gathers,
    /// The result may be a view of a part of the buffer.
    Slices,
    /// The result is the same buffer in another shape.
    Reshapes,
    /// The result is the input with some elements changed, in place if nothing shares the buffer.
    Updates,
}

/// What an op does with the runtime's own resources.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub enum ResourceUse {
    #[default]
    None,
    DeclaresVariable,
    /// A forest counts as a table, since the init op fills it in the same way.
    DeclaresTable,
    /// The op only reads the variable or table that is this input. `on_value` is the op that does
    /// the same to a constant.
    Reads {
        input: u8,
        on_value: &'static str,
    },
    /// The op uses a variable, table, stack or tensor array in any other way.
    Other,
}

impl OpTraits {
    /// Whether the op gives the handle of a variable. A table counts as one.
    pub fn is_handle(&self) -> bool {
        matches!(self.resource_use, ResourceUse::DeclaresVariable | ResourceUse::DeclaresTable)
    }

    /// Whether each element of the result comes from the same place in the broadcast inputs.
    #[cfg(feature = "pjrt")]
    pub fn is_elementwise(&self) -> bool {
        self.rows == Some(RowRule::Elementwise)
    }
}

impl Node {
    /// Whether no worker can be asked for this built-in op's result. The protocol cannot ask for
    /// XLA's result of one op.
    pub fn stays_on_client(&self) -> bool {
        self.traits.stays_on_client || self.attrs.raw(Self::UNDER_XLA).is_some()
    }

    /// For a node that only reads a variable, the node that does the same with the variable's value.
    /// That node still has to be resolved, and may take one more input, which comes with it.
    pub fn on_value(&self) -> Option<(Self, Option<Tensor>)> {
        let ResourceUse::Reads { on_value, .. } = self.traits.resource_use else { return None };
        let mut node = Self { op: on_value.to_owned(), ..self.clone() };
        node.attrs.remove("dtype");
        node.attrs.remove("validate_indices");
        let batch_dims = || Tensor::scalar(node.attrs.get("batch_dims").unwrap_or(0i64));
        let axis = (on_value == "GatherV2").then(batch_dims);
        Some((node, axis))
    }
}

impl Graph {
    /// The positions of a node's [`SizeInputs`].
    pub fn size_inputs(&self, node: &Node) -> Range<usize> {
        let count = node.inputs.len();
        let inputs = match node.traits.size_inputs {
            SizeInputs::None => 0..0,
            SizeInputs::At(index) => index.into()..usize::from(index) + 1,
            SizeInputs::From(index) => index.into()..count,
            SizeInputs::Last => count.saturating_sub(1)..count,
            SizeInputs::SliceBounds if self.only_indexes(node) => 3..count,
            SizeInputs::SliceBounds => 1..count,
        };
        inputs.start.min(count)..inputs.end.min(count)
    }

    /// Whether each term of a strided slice is one index or has no bounds, as in `x[:, i]`.
    fn only_indexes(&self, node: &Node) -> bool {
        let mask = |name| node.attrs.get::<i64>(name).unwrap_or(0);
        let unbounded = mask("begin_mask") & mask("end_mask");
        let free =
            unbounded | mask("shrink_axis_mask") | mask("ellipsis_mask") | mask("new_axis_mask");
        let steps = node.inputs.get(3).and_then(|&steps| self.constant(steps));
        steps.is_some_and(|steps| free.trailing_ones() as usize >= steps.len())
    }
}
