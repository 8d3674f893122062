//! How an op declares its [`OpTraits`](crate::graph::OpTraits) as it is registered.

use super::registry::Op;
use crate::graph::{
    BufferUse, ListRule, OutputShape, RaggedRule, ResourceUse, RowRule, SizeInputs,
};

impl Op {
    pub fn keeps_rows_apart(&mut self, rule: RowRule) -> &mut Self {
        self.traits.rows = Some(rule);
        self
    }

    /// Each element of the result comes from the same place in the broadcast inputs.
    pub fn elementwise(&mut self) -> &mut Self {
        self.keeps_rows_apart(RowRule::Elementwise)
    }

    pub fn keeps_ragged_rows_apart(&mut self, rule: RaggedRule) -> &mut Self {
        self.keeps_rows_apart(RowRule::Ragged(rule))
    }

    #[cfg(feature = "text")]
    pub fn keeps_text_rows_apart(&mut self, rule: crate::graph::TextRule) -> &mut Self {
        self.keeps_ragged_rows_apart(RaggedRule::Text(rule))
    }

    pub fn keeps_list_rows_apart(&mut self, rule: ListRule) -> &mut Self {
        self.keeps_rows_apart(RowRule::List(rule))
    }

    pub fn forwards_inputs(&mut self) -> &mut Self {
        self.traits.forwards_inputs = true;
        self.uses_buffer(BufferUse::Reshapes)
    }

    pub fn reads_only_shapes(&mut self) -> &mut Self {
        self.traits.reads_only_shapes = true;
        self
    }

    pub fn heavy(&mut self) -> &mut Self {
        self.traits.is_heavy = true;
        self
    }

    pub fn statistic(&mut self) -> &mut Self {
        self.traits.is_statistic = true;
        self
    }

    pub fn appends(&mut self) -> &mut Self {
        self.traits.appends = true;
        self
    }

    pub fn reads_assets(&mut self) -> &mut Self {
        self.traits.reads_assets = true;
        self
    }

    #[cfg(feature = "text")]
    pub fn holds_constant(&mut self) -> &mut Self {
        self.traits.holds_constant = true;
        self
    }

    pub fn takes_sizes(&mut self, inputs: SizeInputs) -> &mut Self {
        self.traits.size_inputs = inputs;
        self
    }

    pub fn data_dependent_shape(&mut self) -> &mut Self {
        self.traits.output_shape = OutputShape::DataDependent;
        self
    }

    /// The result usually has one shape whatever the input's is.
    pub fn fixed_shape(&mut self) -> &mut Self {
        self.traits.output_shape = OutputShape::Fixed;
        self
    }

    pub fn uses_buffer(&mut self, buffer_use: BufferUse) -> &mut Self {
        self.traits.buffer_use = buffer_use;
        self
    }

    pub fn uses_resource(&mut self, resource_use: ResourceUse) -> &mut Self {
        self.traits.resource_use = resource_use;
        self.reads_state()
    }

    pub fn adds_to_variable(&mut self, adds: bool) -> &mut Self {
        self.traits.adds_to_variable = adds;
        self
    }

    pub fn writes_sparsely(&mut self, is_sparse: bool) -> &mut Self {
        self.traits.writes_sparsely = is_sparse;
        self
    }

    pub fn nondeterministic(&mut self) -> &mut Self {
        self.traits.is_nondeterministic = true;
        self.reads_state()
    }

    /// The op only reads a variable or table, as the op `on_value` reads a constant.
    pub fn reads_resource(&mut self, on_value: &'static str) -> &mut Self {
        self.reads_resource_at(0, on_value)
    }

    /// Like [`Self::reads_resource`], for a resource that is not the first input.
    pub fn reads_resource_at(&mut self, input: u8, on_value: &'static str) -> &mut Self {
        self.uses_resource(ResourceUse::Reads { input, on_value })
    }
}
