//! From a library's function, with attributes and options, to a handle.

use std::collections::BTreeMap;
use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};
use std::sync::Arc;

use futures::future::BoxFuture;
use prost::Message;
use tracing::Instrument;

use super::analysis::ModelSource;
use super::context::RuntimeContext;
use super::function::Function;
use super::function_source::FunctionOptions;
use super::info::TensorSpec;
use super::interface::Interface;
use super::library::{EncodedFunctions, Library};
use super::planning::sample::{Examples, examples};
use super::prepare::ensure_supported;
use super::replicas::{PreparedFunction, ReplicaSet};
use crate::builder::Attribute;
use crate::device::DeviceName;
use crate::error::{Error, Result, bail, choices, ensure, error};
use crate::graph::{self, Attrs, FunctionRef, Graph, Node, decode_dtype};
use crate::optimize::Optimizer;
use crate::place::Policy;
use crate::proto::{ArgDef, NameAttrList, OpDef};
use crate::tensor::{DType, Tensor};

/// All that tells one instance of a library's functions from another.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub(super) struct InstanceKey {
    /// The function's name and attributes, encoded.
    function: Vec<u8>,
    policy: Policy,
    optimizer: Optimizer,
    /// The variable for each resource argument.
    variables: BTreeMap<String, String>,
    state_handle: String,
    /// The names and shapes of the sample inputs.
    samples: Vec<(String, Vec<usize>)>,
}

/// A function that is about to be instantiated. Set any options, then await it.
#[derive(Debug)]
#[must_use = "nothing is compiled until this is awaited"]
pub struct Instantiate {
    library: Library,
    name: String,
    attributes: BTreeMap<String, Attribute>,
    examples: Examples,
    /// The options so far, or the first mistake in them.
    key: Result<InstanceKey>,
}

/// Parses devices, each by its full name or by its local name in this process. The empty name gives
/// `None`.
fn exact_devices<S: AsRef<str>>(
    names: impl IntoIterator<Item = S>,
) -> Result<Vec<Option<DeviceName>>> {
    let exact = |text: &str| {
        let name = text.parse::<DeviceName>()?.or(&DeviceName::localhost());
        ensure!(
            name.is_fully_specified(),
            "{text:?} does not name one device: it must set the type and id"
        );
        Ok(name)
    };
    names
        .into_iter()
        .map(|name| Some(name.as_ref()).filter(|name| !name.is_empty()).map(exact).transpose())
        .collect()
}

impl Instantiate {
    pub(super) fn new(library: Library, name: &str) -> Self {
        Self {
            library,
            name: name.to_owned(),
            attributes: BTreeMap::new(),
            examples: Examples::default(),
            key: Ok(InstanceKey::default()),
        }
    }

    fn with<T>(mut self, value: Result<T>, set: impl FnOnce(&mut InstanceKey, T)) -> Self {
        self.key = self.key.and_then(|mut key| {
            set(&mut key, value?);
            Ok(key)
        });
        self
    }

    /// Gives one of the function's attributes. Every attribute that the function declares must be
    /// given.
    pub fn attr(mut self, name: &str, value: impl Into<Attribute>) -> Self {
        self.attributes.insert(name.to_owned(), value.into());
        self
    }

    /// Passes one of the library's variables for a resource argument, which is then not an input.
    pub fn variable(self, argument: &str, variable: &str) -> Self {
        self.with(Ok(variable.to_owned()), |key, variable| {
            drop(key.variables.insert(argument.to_owned(), variable))
        })
    }

    /// The target: where nodes that name no device run. See [`Load::device`](crate::Load::device).
    pub fn device(self, pattern: &str) -> Self {
        self.with(pattern.parse(), |key, pattern| key.policy.pattern = pattern)
    }

    /// See [`Load::soft_placement`](crate::Load::soft_placement). It is on by default.
    pub fn soft_placement(self, on: bool) -> Self {
        self.with(Ok(on), |key, on| key.policy.is_soft = on)
    }

    /// Runs every node on the target, whatever device it asks for.
    pub fn single_device(self) -> Self {
        self.with(Ok(true), |key, on| key.policy.is_single_device = on)
    }

    /// For each input, the device that takes it from the caller, or `""` for every device that
    /// reads it. Soft placement never changes these.
    pub fn input_devices<S: AsRef<str>>(self, names: impl IntoIterator<Item = S>) -> Self {
        self.with(exact_devices(names), |key, names| key.policy.inputs = names)
    }

    /// For each output, the device that returns or [keeps](crate::Call::keep_on_device) it, or `""`
    /// for the one that makes it. Soft placement never changes these.
    pub fn output_devices<S: AsRef<str>>(self, names: impl IntoIterator<Item = S>) -> Self {
        self.with(exact_devices(names), |key, names| key.policy.outputs = names)
    }

    /// Chooses the optimizations, instead of all of them.
    pub fn optimizer(self, optimizer: Optimizer) -> Self {
        self.with(Ok(optimizer), |key, optimizer| key.optimizer = optimizer)
    }

    /// Instances with different state handles have kernels of their own, even if all else is equal.
    /// They still share the library's variables.
    pub fn state_handle(self, name: &str) -> Self {
        self.with(Ok(name.to_owned()), |key, name| key.state_handle = name)
    }

    /// Typical inputs, for [automatic placement](crate::RuntimeBuilder::auto_place) to size the
    /// work by. A function declares no shapes, so without them only its weights count.
    pub fn sample_inputs<K: AsRef<str>>(
        self,
        inputs: impl IntoIterator<Item = (K, Tensor)>,
    ) -> Self {
        let examples = examples(inputs);
        let shapes =
            examples.iter().map(|(name, it)| (name.clone(), it.shape().to_vec())).collect();
        Self { examples, ..self }.with(Ok(shapes), |key, shapes| key.samples = shapes)
    }

    async fn run(self) -> Result<Function> {
        let Self { library, name, attributes, examples, key } = self;
        let function = NameAttrList { name, attr: Attribute::encode(attributes)? };
        let key = InstanceKey { function: function.encode_to_vec(), ..key? };
        if let Some(function) = library.cached(&key) {
            return Ok(function);
        }
        let variable_store = library.variable_store().clone();
        variable_store.runtime.ensure_device_matches(&key.policy.pattern)?;
        let attrs = Attrs::decode(&function.attr, &Attrs::default());
        let function = FunctionRef { name: function.name, attrs };
        let (runtime, source) = (variable_store.runtime.clone(), variable_store.source.clone());
        let template = Template {
            functions: library.functions(),
            function,
            key: key.clone(),
            runtime,
            source,
        };
        let prepare = move || {
            let (interface, mut graph) = template.import()?;
            let identity = BuildHasherDefault::<DefaultHasher>::new().hash_one(&template.key);
            let options = FunctionOptions {
                name: template.function.name.clone(),
                policy: template.key.policy.clone(),
                fuses: template.key.optimizer.fuses,
                reload: Box::new(move || template.import().map(|(_, graph)| graph)),
            };
            let mut prepared = PreparedFunction::new(variable_store, &mut graph, options, identity);
            prepared.plan_for(&graph, &interface, &examples)?;
            Ok((interface, prepared, graph))
        };
        let (interface, prepared, graph) =
            library.variable_store().runtime.system.blocking(prepare).await?;
        let replica_set = ReplicaSet::compile(prepared, Some(graph)).await?;
        let function = Function::of_model(Arc::new(interface), replica_set);
        Ok(library.cache(key, function))
    }
}

impl IntoFuture for Instantiate {
    type Output = Result<Function>;
    type IntoFuture = BoxFuture<'static, Result<Function>>;

    fn into_future(self) -> Self::IntoFuture {
        let (name, span) =
            (self.name.clone(), tracing::info_span!("instantiate", function = self.name));
        let locate = move |error: Error| error.within(format_args!("cannot instantiate {name:?}"));
        Box::pin(async { self.run().await.map_err(locate) }.instrument(span))
    }
}

struct Template {
    functions: EncodedFunctions,
    function: FunctionRef,
    key: InstanceKey,
    runtime: Arc<RuntimeContext>,
    source: Option<Arc<ModelSource>>,
}

impl Template {
    fn import(&self) -> Result<(Interface, Graph)> {
        let name = &self.function.name;
        ensure!(
            self.functions.contains_key(name),
            NotFound,
            "the library's functions are {}",
            choices(self.functions.keys())
        );
        let library = graph::Library::from_iter(BTreeMap::clone(&self.functions));
        let (interface, arguments) = self.interface(library.signature(name)?)?;
        let (runtime, optimizer) = (&self.runtime, self.key.optimizer);
        let (graph, missing) = runtime.import_graph(&library, optimizer, |inliner| {
            inliner.function(&self.function, &arguments)
        })?;
        ensure_supported(&missing)?;
        let graph = match &self.source {
            Some(source) => source.freeze(graph, optimizer)?,
            None => graph,
        };
        Ok((interface, graph))
    }

    /// A `VarHandleOp` for a variable: the model's own if it has one.
    fn handle(&self, name: &str) -> Node {
        self.source.as_ref().and_then(|source| source.handle(name)).map_or_else(
            || Node::handle(name),
            |handle| Node { after: Vec::new(), ..handle.clone() },
        )
    }

    /// Returns the function's interface, and a node for each argument.
    fn interface(&self, signature: &OpDef) -> Result<(Interface, Vec<Node>)> {
        let (attrs, InstanceKey { policy, variables, .. }) = (&self.function.attrs, &self.key);
        if let Some(missing) = signature.attr.iter().find(|attr| attrs.raw(&attr.name).is_none()) {
            bail!(NotFound, "the function needs a value for the attribute {:?}", missing.name);
        }
        let spec = |arg: &ArgDef| {
            let dtype = if arg.type_attr.is_empty() {
                decode_dtype(arg.dtype)
            } else {
                attrs.get(&arg.type_attr)
            };
            let dtype =
                dtype.map_err(|error| error.within(format_args!("argument {:?}", arg.name)))?;
            Ok(TensorSpec { name: arg.name.clone(), dtype: Some(dtype), shape: Default::default() })
        };
        let is_variable = |spec: &TensorSpec| spec.dtype == Some(DType::Resource);
        let specs = |args: &[ArgDef]| args.iter().map(spec).collect::<Result<Vec<_>>>();
        let (mut inputs, outputs) = (specs(&signature.input_arg)?, specs(&signature.output_arg)?);
        ensure!(
            !outputs.iter().any(is_variable),
            Unimplemented,
            "a variable's handle cannot be returned to the caller"
        );
        let resources: Vec<_> =
            inputs.iter().filter(|spec| is_variable(spec)).map(|spec| &spec.name).collect();
        if let Some(unknown) = variables.keys().find(|argument| !resources.contains(argument)) {
            bail!(
                InvalidArgument,
                "the function has no resource argument {unknown:?}, only {}",
                choices(resources)
            );
        }
        let argument = |spec: &TensorSpec| match variables.get(&spec.name) {
            Some(variable) => Ok(self.handle(variable)),
            None if is_variable(spec) => Err(error!(
                InvalidArgument,
                "argument {:?} needs a variable; name one with `variable`", spec.name
            )),
            None => Ok(Node::new(&spec.name, Node::PARAMETER, &[])),
        };
        let arguments = inputs.iter().map(argument).collect::<Result<_>>()?;
        inputs.retain(|spec| !is_variable(spec));
        for (side, devices, specs) in
            [("input", &policy.inputs, &inputs), ("output", &policy.outputs, &outputs)]
        {
            let (given, wanted) = (devices.len(), specs.len());
            ensure!(
                given == 0 || given == wanted,
                "the function has {wanted} {side}s, but {given} {side} devices were given"
            );
        }
        Ok((Interface::of_function(&self.function.name, inputs, outputs), arguments))
    }
}
