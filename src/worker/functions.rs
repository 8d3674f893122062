//! The functions that a client has registered. They are checked only when they are called, since
//! Python registers many that it will run itself.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;

use bytes::Bytes;
use prost::Message;

use super::context::charge;
use crate::device::Device;
use crate::error::{Result, ensure, error};
use crate::graph::Library;
use crate::proto::eager::{CONSTANT_ARGUMENTS, RegisterFunctionOp};
use crate::proto::{AttrKind, AttrValue, FunctionDef, FunctionDefLibrary, NodeDef};
use crate::tensor::Reservation;

#[derive(Default)]
pub struct Functions(HashMap<String, FunctionEntry>);

struct FunctionEntry {
    function: Arc<RegisteredFunction>,
    registrations: usize,
}

pub struct RegisteredFunction {
    /// The function itself, and the library that came with it.
    definitions: HashMap<String, Bytes>,
    /// How many of the function's last arguments never change.
    pub constants: usize,
    _reservation: Reservation,
}

fn decode(name: &str, bytes: &Bytes) -> Result<FunctionDef> {
    FunctionDef::decode(bytes.clone())
        .map_err(|cause| error!(InvalidArgument, "function {name:?} is damaged: {cause}"))
}

impl Functions {
    pub fn len(&self) -> usize {
        self.0.len()
    }

    pub fn get(&self, name: &str) -> Option<&Arc<RegisteredFunction>> {
        self.0.get(name).map(|entry| &entry.function)
    }

    /// Registers a function. Registrations are counted, so each needs its own removal.
    pub fn register(&mut self, request: RegisterFunctionOp, device: &Device) -> Result<()> {
        let mut all = request.library.unwrap_or_default().function;
        all.push(request.function_def);
        let reservation = charge(device, all.iter().map(|bytes| bytes.len() + 128).sum())?;
        // The definitions are copied, so that they do not keep the connection's buffers alive.
        let library = FunctionDefLibrary {
            function: all.iter().map(|bytes| Bytes::copy_from_slice(bytes)).collect(),
        };
        let entries = Library::entries(&library).collect::<Result<Vec<_>>>()?;
        let (name, own) = entries.last().cloned().expect("it was just added");
        if let Some(FunctionEntry { function: known, registrations: count }) = self.0.get_mut(&name)
        {
            ensure!(
                Library::define_the_same(&known.definitions[&name], &own),
                "another function is named {name:?} already"
            );
            *count += 1;
            return Ok(());
        }
        let constants = match decode(&name, &own)?.attr.get(CONSTANT_ARGUMENTS) {
            Some(AttrValue { value: Some(AttrKind::Int(count)) }) => {
                usize::try_from(*count).unwrap_or(0)
            }
            _ => 0,
        };
        let function = Arc::new(RegisteredFunction {
            definitions: entries.into_iter().collect(),
            constants,
            _reservation: reservation,
        });
        self.0.insert(name, FunctionEntry { function, registrations: 1 });
        Ok(())
    }

    /// Removes one registration, and returns whether it was the function's last.
    pub fn remove(&mut self, name: &str) -> bool {
        let Some(entry) = self.0.get_mut(name) else { return false };
        entry.registrations -= 1;
        entry.registrations == 0 && self.0.remove(name).is_some()
    }

    /// Returns every function that a node calls, directly or not.
    pub fn called_by(&self, node: &NodeDef) -> Result<BTreeMap<String, FunctionDef>> {
        let (mut found, mut wanted, mut brought) = (BTreeMap::new(), Vec::new(), HashMap::new());
        mentions(node, &mut wanted);
        while let Some(name) = wanted.pop() {
            if found.contains_key(&name) {
                continue;
            }
            if let Some(registered) = self.get(&name).filter(|_| !brought.contains_key(&name)) {
                brought.extend(&registered.definitions);
            }
            if let Some(bytes) = brought.get(&name) {
                let function = decode(&name, bytes)?;
                function.node_def.iter().for_each(|node| mentions(node, &mut wanted));
                found.insert(name, function);
            }
        }
        Ok(found)
    }
}

/// Adds each name in a node that may refer to a function.
pub fn mentions(node: &NodeDef, names: &mut Vec<String>) {
    fn in_attrs(attrs: &BTreeMap<String, AttrValue>, names: &mut Vec<String>) {
        // Hints can name a function that is never called, such as a gradient.
        for (_, attr) in attrs.iter().filter(|(name, _)| !name.starts_with('_')) {
            let functions = match &attr.value {
                Some(AttrKind::Func(function)) => std::slice::from_ref(function),
                Some(AttrKind::List(list)) => &list.func,
                _ => &[],
            };
            for function in functions {
                names.push(function.name.clone());
                in_attrs(&function.attr, names);
            }
        }
    }
    names.push(node.op.clone());
    in_attrs(&node.attr, names);
}
