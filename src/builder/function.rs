//! The builder of a function, and the definition that it finishes as.

use std::collections::{BTreeMap, HashSet};
use std::fmt;

use uuid::Uuid;

use super::value::{Source, Value};
use crate::device::DeviceName;
use crate::error::{Error, Result, error};
use crate::graph::encode_dtype;
use crate::proto::{ArgDef, AttrDef, FunctionDef, OpDef};
use crate::tensor::{DType, Element, Tensor};

/// Writes a function, one op at a time. The [module](super) has an example.
///
/// Reads and writes of variables, and calls, happen in the order in which they are written. The
/// first mistake is kept for [`finish`](Self::finish) to report.
pub struct FunctionBuilder {
    pub(super) id: Uuid,
    pub(super) definition: Definition,
    /// The function, then the loop and branch bodies that are open.
    pub(super) bodies: Vec<Body>,
    pub(super) bodies_begun: usize,
    pub(super) nodes: Vec<NodeName>,
    pub(super) device: DeviceName,
    names: HashSet<String>,
    error: Option<Error>,
}

/// A finished function, for [`Library::add`](crate::Library::add).
#[derive(Clone)]
pub struct Definition {
    pub(super) name: String,
    /// The function, and the bodies of its loops and branches.
    pub(crate) functions: Vec<FunctionDef>,
    pub(crate) variables: Vec<(String, Tensor)>,
}

/// A node or a parameter.
pub(super) struct NodeName {
    pub name: String,
    /// The name of the body that the node is in.
    pub body: String,
    pub is_parameter: bool,
}

#[derive(Default)]
pub(super) struct Body {
    pub signature: OpDef,
    pub def: FunctionDef,
    /// The values that this body uses from the bodies around it.
    pub captures: BTreeMap<Source, DType>,
    pub last_write: Option<String>,
    pub reads_since: Vec<String>,
}

fn argument(name: &str, dtype: DType) -> ArgDef {
    ArgDef { name: name.to_owned(), dtype: encode_dtype(dtype), ..ArgDef::default() }
}

pub(super) fn capture_name(source: Source) -> String {
    format!("captured.{}.{}", source.node, source.output)
}

impl Body {
    pub fn named(name: String) -> Self {
        Self { signature: OpDef { name, ..OpDef::default() }, ..Self::default() }
    }

    pub fn take(&mut self, name: &str, dtype: DType) {
        self.signature.input_arg.push(argument(name, dtype));
    }

    pub fn give(&mut self, name: &str, value: String, dtype: DType) {
        self.signature.output_arg.push(argument(name, dtype));
        self.def.ret.insert(name.to_owned(), value);
    }

    pub fn finish(self) -> FunctionDef {
        // The last write and the reads after it follow every other use of state, so a caller that
        // waits for them waits for all.
        let last = self.last_write.into_iter().chain(self.reads_since);
        let control_ret = last.map(|node| (node.clone(), node)).collect();
        FunctionDef { signature: Some(self.signature), control_ret, ..self.def }
    }
}

impl FunctionBuilder {
    /// Begins a function. Names consist of letters, digits, `_`, `-` and `/`.
    pub fn new(name: &str) -> Self {
        let mut builder = Self {
            id: Uuid::new_v4(),
            definition: Definition {
                name: name.to_owned(),
                functions: Vec::new(),
                variables: Vec::new(),
            },
            bodies: vec![Body::named(name.to_owned())],
            bodies_begun: 0,
            nodes: Vec::new(),
            device: DeviceName::default(),
            names: HashSet::new(),
            error: None,
        };
        builder.check_name(name);
        builder
    }

    /// Adds an input. A positional call takes the inputs in the order in which they were added.
    pub fn input<T: Element>(&mut self, name: &str) -> Value<T> {
        self.check_outermost(name);
        self.check_name(name);
        Value::new(self.parameter(name.to_owned(), T::DTYPE))
    }

    /// Adds an output.
    pub fn output<T: Element>(&mut self, name: &str, value: Value<T>) {
        self.check_outermost(name);
        if self.body().def.ret.contains_key(name) {
            self.refuse(format_args!("two outputs are named {name:?}"));
        }
        let value = self.input_name(value.0, T::DTYPE);
        self.body().give(name, value, T::DTYPE);
    }

    /// Declares an attribute that every instantiation or call must give, for
    /// [placeholders](super::Attribute::placeholder) to stand for.
    pub fn attr(&mut self, name: &str) {
        self.bodies[0].signature.attr.push(AttrDef { name: name.to_owned() });
    }

    /// Makes the nodes that `write` adds ask for a device, such as `CPU:1` or `/device:NPU`. The
    /// parts that the name leaves unset come from the enclosing scope.
    pub fn on<R>(&mut self, device: &str, write: impl FnOnce(&mut Self) -> R) -> R {
        let inner = device.parse::<DeviceName>().map(|device| device.or(&self.device));
        let inner = self.or_default(inner);
        let outer = std::mem::replace(&mut self.device, inner);
        let written = write(self);
        self.device = outer;
        written
    }

    /// Ends the function, or reports the first mistake in it.
    pub fn finish(mut self) -> Result<Definition> {
        if let Some(error) = self.error {
            return Err(error.within(format_args!("function {:?}", self.definition.name)));
        }
        self.definition.functions.push(self.bodies.remove(0).finish());
        Ok(self.definition)
    }

    pub(super) fn body(&mut self) -> &mut Body {
        self.bodies.last_mut().expect("the function itself stays open")
    }

    pub(super) fn refuse(&mut self, error: impl fmt::Display) {
        self.error.get_or_insert_with(|| error!(InvalidArgument, "{error}"));
    }

    pub(super) fn or_default<T: Default>(&mut self, outcome: Result<T>) -> T {
        outcome.unwrap_or_else(|error| {
            self.error.get_or_insert(error);
            T::default()
        })
    }

    /// The names that the builder makes up have a dot, so they never clash with a user's names.
    pub(super) fn check_name(&mut self, name: &str) {
        if name.is_empty() || !name.chars().all(|c| c.is_alphanumeric() || "_-/".contains(c)) {
            self.refuse(format_args!("{name:?} is not a name: use letters, digits, _, - and /"));
        }
    }

    fn check_outermost(&mut self, name: &str) {
        if self.bodies.len() > 1 {
            self.refuse(format_args!(
                "{name:?} cannot be an input or output inside a loop or branch"
            ));
        }
    }

    pub(super) fn register(&mut self, name: String, is_parameter: bool) -> Source {
        if !self.names.insert(name.clone()) {
            self.refuse(format_args!("two nodes or inputs are named {name:?}"));
        }
        let body = self.body().signature.name.clone();
        self.nodes.push(NodeName { name, body, is_parameter });
        Source { builder: self.id, node: self.nodes.len() - 1, output: 0 }
    }

    pub(super) fn parameter(&mut self, name: String, dtype: DType) -> Source {
        self.body().take(&name, dtype);
        self.register(name, true)
    }

    /// Returns a value's name in the current body, and captures the value if it is from an outer
    /// body.
    pub(super) fn input_name(&mut self, source: Source, dtype: DType) -> String {
        let node = self.nodes.get(source.node).filter(|_| source.builder == self.id);
        let depth = node
            .and_then(|node| self.bodies.iter().position(|body| body.signature.name == node.body));
        match node.zip(depth.map(|depth| depth + 1 == self.bodies.len())) {
            Some((node, true)) if node.is_parameter => return node.name.clone(),
            Some((node, true)) => return format!("{}:{}", node.name, source.output),
            Some((_, false)) => drop(self.body().captures.insert(source, dtype)),
            None => {
                self.refuse("a value is used outside the function, loop or branch that made it")
            }
        }
        capture_name(source)
    }
}

impl fmt::Debug for FunctionBuilder {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("FunctionBuilder").field(&self.definition.name).finish()
    }
}

impl fmt::Debug for Definition {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Definition").field(&self.name).finish()
    }
}
