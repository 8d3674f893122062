//! A library of functions, as templates to instantiate.

use std::collections::{BTreeMap, HashMap};
use std::fmt;
use std::sync::{Arc, Weak};

use bytes::Bytes;
use parking_lot::Mutex;
use prost::Message;

use super::Variables;
use super::function::{Function, FunctionInner};
use super::instantiate::{InstanceKey, Instantiate};
use super::variable_store::VariableStore;
use crate::builder::Definition;
use crate::error::{Result, ensure, error};
use crate::graph::{self, Flow};
use crate::proto::FunctionDefLibrary;
use crate::tensor::Tensor;

/// Encoded definitions, by name.
pub(super) type EncodedFunctions = Arc<BTreeMap<String, Bytes>>;

/// Functions that can call one another, and the variables that they share. Clones refer to the
/// same library.
///
/// It comes from [`Runtime::new_library`](crate::Runtime::new_library) or
/// [`Model::library`](crate::Model::library). A function never changes once it has been added.
#[derive(Clone)]
pub struct Library(Arc<LibraryInner>);

struct LibraryInner {
    variable_store: Arc<VariableStore>,
    functions: Mutex<EncodedFunctions>,
    instances: Mutex<HashMap<InstanceKey, Weak<FunctionInner>>>,
}

impl Library {
    pub(super) fn new(
        variable_store: Arc<VariableStore>,
        functions: BTreeMap<String, Bytes>,
    ) -> Self {
        let functions = Mutex::new(Arc::new(functions));
        Self(Arc::new(LibraryInner { variable_store, functions, instances: Mutex::default() }))
    }

    /// Adds a function that was [written in Rust](crate::builder). A different one of the same name
    /// is [`Code::AlreadyExists`](crate::Code::AlreadyExists).
    pub fn add(&self, definition: Definition) -> Result<()> {
        let function =
            definition.functions.iter().map(|function| function.encode_to_vec().into()).collect();
        self.add_all(&FunctionDefLibrary { function }, &definition.variables)
    }

    /// Adds all the functions of a serialized `FunctionDefLibrary`, or none.
    pub fn add_proto(&self, library: &[u8]) -> Result<()> {
        let library = FunctionDefLibrary::decode(library);
        self.add_all(
            &library.map_err(|cause| {
                error!(DataLoss, "the bytes are not a FunctionDefLibrary: {cause}")
            })?,
            &[],
        )
    }

    fn add_all(&self, library: &FunctionDefLibrary, variables: &[(String, Tensor)]) -> Result<()> {
        let (mut functions, mut added) = (self.0.functions.lock(), BTreeMap::new());
        for entry in graph::Library::entries(library) {
            let (name, bytes) = entry?;
            let is_op = self.variable_store().runtime.cpu.ops.get(&name).is_some()
                || Flow::of(&name).is_some();
            ensure!(
                !name.is_empty() && !is_op,
                "a function cannot be named {name:?}: that is an op, or no name"
            );
            let known = functions.get(&name).or(added.get(&name));
            ensure!(
                known.is_none_or(|known| graph::Library::define_the_same(known, &bytes)),
                AlreadyExists,
                "the library has another function named {name:?} already"
            );
            added.insert(name, bytes);
        }
        self.variable_store().define(variables)?;
        Arc::make_mut(&mut functions).extend(added);
        Ok(())
    }

    /// The functions' names, in order. The bodies of loops and branches are functions too.
    pub fn names(&self) -> Vec<String> {
        self.functions().keys().cloned().collect()
    }

    /// The variables of its functions.
    pub fn variables(&self) -> Variables {
        Variables(self.variable_store().clone())
    }

    /// Begins to make a function callable. Set any attributes and options, then await it.
    ///
    /// While a [`Function`] from the same name, attributes and options exists, it is returned again.
    pub fn instantiate(&self, name: &str) -> Instantiate {
        Instantiate::new(self.clone(), name)
    }

    pub(super) fn variable_store(&self) -> &Arc<VariableStore> {
        &self.0.variable_store
    }

    pub(super) fn functions(&self) -> EncodedFunctions {
        self.0.functions.lock().clone()
    }

    pub(super) fn cached(&self, key: &InstanceKey) -> Option<Function> {
        self.0.instances.lock().get(key)?.upgrade().map(Function)
    }

    /// Of two instantiations that race, both get the first to finish.
    pub(super) fn cache(&self, key: InstanceKey, function: Function) -> Function {
        let mut instances = self.0.instances.lock();
        if instances.len() == instances.capacity() {
            instances.retain(|_, instance| instance.strong_count() > 0);
        }
        let entry = instances.entry(key).or_default();
        let first = entry.upgrade().map_or(function, Function);
        *entry = Arc::downgrade(&first.0);
        first
    }
}

impl fmt::Debug for Library {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Library").field(&self.names()).finish()
    }
}
