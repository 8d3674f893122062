//! Saving and restoring variables, under the keys that TensorFlow uses for the model.

use std::collections::BTreeMap;
use std::path::Path;

use super::variable_store::{VariableStore, VariableValues, is_same_value};
use crate::error::{Result, ensure};
use crate::saved_model::{Bundle, write_bundle};
use crate::tensor::{DType, Tensor};

/// Writes a checkpoint. Whatever else the model's own checkpoint holds is carried over, such as the
/// object graph that `tf.train.Checkpoint` needs. A variable that the model's checkpoint lacks is
/// saved under its name.
pub fn save(variable_store: &VariableStore, snapshot: VariableValues, prefix: &Path) -> Result<()> {
    let source = variable_store.source.as_deref();
    let original = source.and_then(|source| source.bundle());
    let mut changes: BTreeMap<Vec<u8>, Vec<(&str, Tensor)>> =
        original.into_iter().flat_map(Bundle::keys).map(|key| (key.to_vec(), Vec::new())).collect();
    for (name, value) in variable_store.with_initial_values(snapshot)? {
        match source.and_then(|source| source.saved(&name)) {
            Some(saved) => {
                for (part, tensor) in saved.stored(value)? {
                    changes.entry(part.key.clone()).or_default().push((&part.slice, tensor));
                }
            }
            None if value.dtype() == DType::Resource => {}
            None => {
                let is_new = !name.is_empty()
                    && changes.insert(name.clone().into(), vec![("", value)]).is_none();
                ensure!(
                    is_new,
                    AlreadyExists,
                    "the checkpoint has another use for the key {name:?}"
                );
            }
        }
    }
    let whole = |(key, parts): (Vec<u8>, Vec<(&str, Tensor)>)| {
        let tensor = match (&parts[..], original) {
            ([("", whole)], _) | ([(_, whole)], None) => whole.clone(),
            (_, original) => original.expect("a key has a value or an original").read_with(
                &key,
                &parts,
                variable_store.budget(),
            )?,
        };
        Ok((key, tensor))
    };
    write_bundle(prefix, original, changes.into_iter().map(whole))
}

/// Reads and checks the values that a restore sets.
pub fn read(variable_store: &VariableStore, prefix: &Path) -> Result<Vec<(String, Tensor)>> {
    let (bundle, source) = (Bundle::find(prefix)?, variable_store.source.as_deref());
    let mut values = Vec::new();
    for name in variable_store.names() {
        let value = match source.and_then(|source| Some((source, source.saved(&name)?))) {
            Some((source, saved)) => source.read_saved(saved, &bundle)?,
            None if source.is_some() && !bundle.keys().any(|key| key == name.as_bytes()) => {
                continue;
            }
            None => bundle.read(name.as_bytes(), "", variable_store.budget())?,
        };
        match source.filter(|source| source.is_frozen(&name)) {
            None => values.push((name, value)),
            Some(source) => ensure!(
                is_same_value(&source.read(&name)?, &value),
                FailedPrecondition,
                "{} has another value for {name:?}, which was compiled in as a constant; \
                 load the model with `checkpoint` or `constant_variables(false)`",
                prefix.display()
            ),
        }
    }
    Ok(values)
}
