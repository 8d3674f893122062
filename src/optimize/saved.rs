//! Where a model's checkpoint keeps each variable and table.

use std::collections::BTreeMap;

use crate::error::{Result, bail, ensure};
use crate::graph::{Graph, Node, Port};
use crate::kernels::Table;
use crate::saved_model::{Bundle, Part};
use crate::tensor::{Memory, PartialShape, Tensor};

/// Where the restore function gets a variable's value.
pub struct Saved {
    /// The node that declares the dtype and shape.
    pub handle: Node,
    /// One part for a variable, or the keys and the values for a table. The error is the name of
    /// the op that computes the value instead.
    parts: Result<Vec<Part>, String>,
}

impl Saved {
    pub fn parts(&self) -> Result<&[Part]> {
        match &self.parts {
            Ok(parts) => Ok(parts),
            Err(op) => bail!(
                Unimplemented,
                "variable {:?} is restored through {op}, which is not supported",
                self.name()
            ),
        }
    }

    fn name(&self) -> String {
        self.handle.variable().unwrap_or_default()
    }

    pub fn read(&self, bundle: &Bundle, budget: &Memory) -> Result<Tensor> {
        let values = self.parts()?.iter().map(|part| bundle.read(&part.key, &part.slice, budget));
        let mut values = values.collect::<Result<Vec<_>>>()?;
        if let [keys, values] = &values[..] {
            let mut table = Table::of(&self.handle)?;
            table
                .import(keys, values, &|bytes| budget.reserve(bytes as u64))
                .map_err(|error| error.within(self.name()))?;
            table.is_filled = true;
            return Ok(table.into_tensor());
        }
        let (value, attrs) = (values.remove(0), &self.handle.attrs);
        let fits = attrs.get("dtype").is_ok_and(|dtype| value.dtype() == dtype)
            && attrs
                .optional::<&PartialShape>("shape")?
                .is_none_or(|shape| shape.accepts(value.shape()));
        ensure!(
            fits,
            "the checkpoint has {} for variable {:?}; do the graph and variables come from one export?",
            value.summary(),
            self.name()
        );
        Ok(value)
    }

    /// The opposite of [`Self::read`]: returns what to store of a value, part by part.
    pub fn stored(&self, value: Tensor) -> Result<Vec<(&Part, Tensor)>> {
        let tensors = match value.opaque::<Table>() {
            Some(table) => table.export_as_saved(|_| Ok(()))?.into(),
            None => vec![value],
        };
        Ok(self.parts()?.iter().zip(tensors).collect())
    }
}

/// Reads the folded restore function rather than running it. Each value then stays in the
/// checkpoint until a function needs it, and only that function's packed form stays in memory.
pub fn saved_variables(restore: &Graph) -> BTreeMap<String, Saved> {
    let part = |&port: &Port| {
        let Port { node, index } = restore.source(port);
        let node = &restore.nodes[node];
        let text = |input: usize| {
            restore
                .constant(*node.inputs.get(input)?)?
                .as_slice::<Vec<u8>>()
                .ok()?
                .get(index)
                .cloned()
        };
        let part = text(1).zip(text(2).and_then(|slice| String::from_utf8(slice).ok()));
        part.filter(|_| node.op == "RestoreV2")
            .map(|(key, slice)| Part { key, slice })
            .ok_or_else(|| node.op.clone())
    };
    let assignment = |node: &Node| {
        let handle = restore.nodes[restore.source(*node.inputs.first()?).node].clone();
        let is_restored = match (node.op.as_str(), node.inputs.len()) {
            ("AssignVariableOp", 2) => !handle.is_table(),
            ("LookupTableImportV2", 3) => handle.is_table(),
            _ => false,
        };
        let name = handle.variable().filter(|_| is_restored)?;
        Some((name, Saved { handle, parts: node.inputs[1..].iter().map(part).collect() }))
    };
    restore.nodes.iter().filter_map(assignment).collect()
}
