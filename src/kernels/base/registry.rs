//! The table of ops: what each takes and gives, and how its kernel is built.

use std::cell::RefCell;
use std::collections::HashMap;
use std::ops::{Range, RangeInclusive};
use std::sync::Arc;

use smallvec::SmallVec;

use super::{Args, Context};
use crate::error::{Result, bail, ensure, error};
use crate::graph::{
    Attr, Attrs, CodedType, FromAttr, Node, OpTraits, ResourceUse, Signature, limit_outputs,
};
use crate::tensor::{DType, Tensor, Variable};

/// Finds a variable by container and name, as a kernel is built.
pub type Variables<'a> = dyn Fn(&str, &str) -> Result<Arc<Variable>> + 'a;

pub type Outputs = SmallVec<[Tensor; 1]>;

/// An op with its attributes parsed.
pub type Kernel = Box<dyn Fn(&mut Args, &Context) -> Result<Outputs> + Send + Sync>;

/// The kernel of an op with one output.
pub fn kernel(
    run: impl Fn(&mut Args, &Context) -> Result<Tensor> + Send + Sync + 'static,
) -> Result<Kernel> {
    kernel_with_outputs(move |args, cx| run(args, cx).map(|output| Outputs::from_buf([output])))
}

pub fn kernel_with_outputs(
    run: impl Fn(&mut Args, &Context) -> Result<Outputs> + Send + Sync + 'static,
) -> Result<Kernel> {
    Ok(Box::new(run))
}

/// No upper bound on an op's inputs.
pub const ANY: usize = usize::MAX;

pub const COMPLEX: &[DType] = &[DType::Complex64, DType::Complex128];

pub struct Arity(RangeInclusive<usize>);

impl From<usize> for Arity {
    fn from(count: usize) -> Self {
        Self(count..=count)
    }
}

impl From<RangeInclusive<usize>> for Arity {
    fn from(range: RangeInclusive<usize>) -> Self {
        Self(range)
    }
}

enum OutputLayout {
    One,
    /// A list whose length is an integer attribute.
    Counted(&'static str),
    OnePerInput,
    /// Each output's name in function bodies, and the attribute that gives its length or else `""`.
    Named(Vec<(String, String)>),
}

fn total_length(lists: &[(String, String)], attrs: &Attrs) -> Result<usize> {
    lists.iter().try_fold(0usize, |total, (_, attr)| {
        Ok(total.saturating_add(match attrs.raw(attr) {
            None => usize::from(attr.is_empty()),
            Some(Attr::List(items)) => items.len(),
            Some(_) => attrs.get(attr)?,
        }))
    })
}

pub type Build = Arc<dyn Fn(&Setup) -> Result<Kernel> + Send + Sync>;

/// For which [coded types](CodedType) an op does the same to the integers that carry them.
#[derive(Clone, Copy, PartialEq)]
pub enum Carries {
    Nothing,
    Quantized,
    All,
}

pub struct Op {
    inputs: Arity,
    outputs: OutputLayout,
    hints: &'static [&'static str],
    output_types: &'static [(usize, &'static str)],
    /// The dtypes for which TensorFlow has a kernel and we have none.
    lacking_dtypes: &'static [DType],
    /// The op's results depend on more than its inputs, so it is never folded.
    pub stateful: bool,
    /// The op runs even if nothing reads its outputs.
    pub has_effects: bool,
    /// The op's kernel keeps state that the runtime cannot see, so no run can be repeated and no
    /// second kernel can stand in for the first.
    pub has_hidden_state: bool,
    /// A user declared the op, and brings its kernels.
    pub is_declared: bool,
    pub is_random: bool,
    /// In a function that XLA compiles, import gives the node the attribute [`Node::UNDER_XLA`].
    pub differs_under_xla: bool,
    /// How many of the op's first inputs are variables that it writes.
    pub written_variables: usize,
    pub traits: OpTraits,
    pub carries: Carries,

    #[cfg_attr(not(test), expect(dead_code))]
    family: &'static str,
    build: Build,
}

impl Op {
    pub fn outputs(&mut self, names: &[&str]) -> &mut Self {
        self.output_lists(&Vec::from_iter(names.iter().map(|&name| (name, ""))))
    }

    pub fn outputs_counted_by(&mut self, attr: &'static str) -> &mut Self {
        self.outputs = OutputLayout::Counted(attr);
        self
    }

    /// Each output's name, with the number or list attribute that gives its length, or `""` for a
    /// single tensor.
    pub fn output_lists(&mut self, lists: &[(&str, &str)]) -> &mut Self {
        let owned = lists.iter().map(|&(name, attr)| (name.to_owned(), attr.to_owned()));
        self.outputs = OutputLayout::Named(owned.collect());
        self
    }

    pub fn output_per_input(&mut self) -> &mut Self {
        self.outputs = OutputLayout::OnePerInput;
        self
    }

    /// Lists the attributes that cannot change the result. Any other attribute that the kernel does
    /// not read is refused.
    pub fn hints(&mut self, names: &'static [&'static str]) -> &mut Self {
        self.hints = names;
        self
    }

    /// Outputs whose dtype the kernel finds for itself, each with the attribute that declares it.
    /// A call fails if the two disagree.
    pub fn output_types(&mut self, attrs: &'static [(usize, &'static str)]) -> &mut Self {
        self.output_types = attrs;
        self
    }

    pub fn reads_state(&mut self) -> &mut Self {
        self.stateful = true;
        self
    }

    /// The op's kernel continues one sequence of numbers if the attribute `seed` or `seed2` is set.
    pub fn draws_random_numbers(&mut self) -> &mut Self {
        self.is_random = true;
        self.nondeterministic()
    }

    /// Whether a second kernel for the node would repeat the first one's numbers.
    pub fn is_seeded(&self, node: &Node) -> bool {
        self.is_random
            && ["seed", "seed2"]
                .iter()
                .any(|seed| node.attrs.get(seed).is_ok_and(|seed: i64| seed != 0))
    }

    /// XLA gives other results than TensorFlow's kernel, so the kernel asks [`Setup::is_under_xla`].
    pub fn differs_under_xla(&mut self) -> &mut Self {
        self.differs_under_xla = true;
        self
    }

    pub fn with_effects(&mut self) -> &mut Self {
        self.has_effects = true;
        self
    }

    pub fn writes_variables(&mut self, count: usize) -> &mut Self {
        self.written_variables = count;
        self.with_effects().uses_resource(ResourceUse::Other)
    }

    pub fn output_count(&self, attrs: &Attrs, inputs: usize) -> Result<usize> {
        limit_outputs(match self.outputs {
            OutputLayout::One => 1,
            OutputLayout::Counted(attr) => attrs.get(attr)?,
            OutputLayout::OnePerInput => inputs,
            OutputLayout::Named(ref lists) => total_length(lists, attrs)?,
        })
    }

    /// The flat indices of what a function body calls `node:name`.
    pub fn outputs_named(&self, name: &str, node: &Node) -> Option<Range<usize>> {
        match &self.outputs {
            OutputLayout::Named(lists) => {
                let at = lists.iter().position(|(known, _)| known == name)?;
                let start = total_length(&lists[..at], &node.attrs).ok()?;
                Some(start..start + total_length(&lists[at..=at], &node.attrs).ok()?)
            }
            _ => Some(0..node.outputs),
        }
    }

    /// Without `variables`, the kernel is good for checking or folding but has no state to use.
    pub fn build(&self, node: &Node, variables: Option<&Variables>) -> Result<Kernel> {
        ensure!(
            self.inputs.0.contains(&node.inputs.len()),
            "it cannot take {} inputs",
            node.inputs.len()
        );
        let dtype = node.attrs.get("T").ok().filter(|dtype| self.lacking_dtypes.contains(dtype));
        if let Some(dtype) = dtype {
            bail!(Unimplemented, "dtype {dtype} is not supported by this op");
        }
        let setup = Setup { variables, ..Setup::new(node) };
        let kernel = (self.build)(&setup)?;
        let read = setup.read.borrow();
        for (name, attr) in node.attrs.iter() {
            // Types and `N` describe the inputs, which the kernel sees for itself.
            let accounted_for = (read.contains(&name) && CodedType::of_attr(attr).is_some())
                || describes_types(attr)?
                || [Node::NARROW_WEIGHTS, Node::PRECISION, "N"].contains(&name)
                || self.hints.contains(&name)
                || read.contains(&name);
            ensure!(accounted_for, Unimplemented, "attribute {name:?} is not supported");
        }
        self.output_types.iter().try_fold(kernel, |kernel, &(index, attr)| {
            let Some(declared) = node.attrs.optional::<DType>(attr)? else { return Ok(kernel) };
            kernel_with_outputs(move |args, cx| {
                let outputs = kernel(args, cx)?;
                let found = outputs[index].dtype();
                ensure!(found == declared, "it gives {found}, but its {attr} is {declared}");
                Ok(outputs)
            })
        })
    }
}

fn describes_types(attr: &Attr) -> Result<bool> {
    match attr {
        Attr::Type(_) => DType::from_attr(attr).map(|_| true),
        Attr::List(items) => {
            items.iter().try_fold(true, |all, item| Ok(all && describes_types(item)?))
        }
        _ => Ok(false),
    }
}

/// What a kernel is built from. It records the attributes that were read.
pub struct Setup<'a> {
    pub node: &'a Node,
    variables: Option<&'a Variables<'a>>,
    read: RefCell<Vec<&'static str>>,
}

impl<'a> Setup<'a> {
    pub fn new(node: &'a Node) -> Self {
        Self { node, variables: None, read: RefCell::default() }
    }

    pub fn variable(&self, container: &str, name: &str) -> Result<Arc<Variable>> {
        self.variables.map_or_else(|| Ok(Variable::unassigned(name)), |find| find(container, name))
    }

    pub fn get<T: FromAttr<'a>>(&self, name: &'static str) -> Result<T> {
        self.read.borrow_mut().push(name);
        self.node.attrs.get(name)
    }

    pub fn get_or<T: FromAttr<'a>>(&self, name: &'static str, default: T) -> Result<T> {
        self.read.borrow_mut().push(name);
        Ok(self.node.attrs.optional(name)?.unwrap_or(default))
    }

    /// An attribute that is a coded type, for a kernel that converts such values.
    pub fn coded_type(&self, name: &'static str) -> Option<CodedType> {
        CodedType::of_attr(self.node.attrs.raw(name)?)
            .inspect(|_| self.read.borrow_mut().push(name))
    }

    pub fn is_under_xla(&self) -> Result<bool> {
        self.get_or(Node::UNDER_XLA, false)
    }

    /// A string attribute that selects one of `options`, of which the first is the default.
    pub fn choice<T: Copy>(&self, name: &'static str, options: &[(&'static str, T)]) -> Result<T> {
        let value = self.get_or(name, options[0].0)?;
        match options.iter().find(|(option, _)| *option == value) {
            Some((_, chosen)) => Ok(*chosen),
            None => bail!(Unimplemented, "{name}={value:?} is not supported"),
        }
    }
}

#[derive(Default)]
pub struct Registry {
    ops: HashMap<String, Op>,
    /// The op that each older name stands for.
    aliases: HashMap<&'static str, String>,
    /// The family of the ops that are being added.
    family: &'static str,
}

impl Registry {
    /// Adds an op with one output, whose kernel `build` makes from the node's attributes.
    pub fn add(
        &mut self,
        name: &'static str,
        inputs: impl Into<Arity>,
        build: impl Fn(&Setup) -> Result<Kernel> + Send + Sync + 'static,
    ) -> &mut Op {
        self.insert(name, inputs.into(), Arc::new(build))
    }

    /// Adds an op with one output and no attributes to read.
    pub fn add_plain(
        &mut self,
        name: &'static str,
        inputs: impl Into<Arity>,
        run: fn(&mut Args, &Context) -> Result<Tensor>,
    ) -> &mut Op {
        self.add(name, inputs, move |_| kernel(run))
    }

    /// Adds an op that has no built-in kernel.
    pub fn declare(&mut self, name: &str) -> &mut Op {
        let refuse = |_: &Setup| bail!(Unimplemented, "it has no kernel for this type of device");
        let op = self.insert(name, Arity(0..=ANY), Arc::new(refuse));
        op.is_declared = true;
        op
    }

    fn insert(&mut self, name: &str, inputs: Arity, build: Build) -> &mut Op {
        let op = Op {
            inputs,
            outputs: OutputLayout::One,
            hints: &[],
            output_types: &[],
            lacking_dtypes: &[],
            stateful: false,
            has_effects: false,
            has_hidden_state: false,
            is_declared: false,
            is_random: false,
            differs_under_xla: false,
            written_variables: 0,
            traits: OpTraits::default(),
            carries: Carries::Nothing,
            family: self.family,
            build,
        };
        self.ops.entry(name.to_owned()).insert_entry(op).into_mut()
    }

    /// How the kernel of a built-in op is made, for another op to build on.
    pub fn builder(&self, name: &str) -> Build {
        self.ops[name].build.clone()
    }

    /// A built-in op that has been added, to declare more of it.
    pub fn registered(&mut self, name: &str) -> &mut Op {
        self.ops.get_mut(name).unwrap_or_else(|| panic!("{name} has not been added"))
    }

    /// Refuses these ops as a model loads if their attribute `T` is one of `dtypes`.
    pub fn lack_dtypes(&mut self, dtypes: &'static [DType], names: &[&str]) {
        for &name in names {
            self.registered(name).lacking_dtypes = dtypes;
        }
    }

    /// Marks each op so far that has no [`Signature`], and so cannot be written for a worker.
    pub fn keep_unsendable_ops_on_client(&mut self) {
        for (name, op) in &mut self.ops {
            op.traits.stays_on_client = Signature::of(name).is_none();
        }
    }

    pub fn alias(&mut self, old: &'static str, current: &str) {
        self.aliases.insert(old, current.to_owned());
    }

    pub fn current_name<'a>(&'a self, name: &'a str) -> &'a str {
        self.aliases.get(name).map_or(name, String::as_str)
    }

    pub fn get(&self, name: &str) -> Option<&Op> {
        self.ops.get(self.current_name(name))
    }

    pub fn find(&self, name: &str) -> Result<&Op> {
        self.get(name).ok_or_else(|| error!(Unimplemented, "the op is not supported"))
    }

    /// Gives the node the traits of its op.
    pub fn resolve(&self, node: &mut Node) {
        node.traits = self.get(&node.op).map(|op| op.traits).unwrap_or_default();
    }

    /// The names of the ops that read a model's assets, older names included.
    pub fn asset_readers(&self) -> Vec<&str> {
        let names = self.ops.keys().map(String::as_str).chain(self.aliases.keys().copied());
        names.filter(|name| self.get(name).is_some_and(|op| op.traits.reads_assets)).collect()
    }

    /// Lists the ops that follow under this heading in the docs.
    pub fn begin_family(&mut self, family: &'static str) {
        self.family = family;
    }

    /// Each op's family and name.
    #[cfg(test)]
    pub fn names(&self) -> impl Iterator<Item = (&str, &str)> {
        self.ops.iter().map(|(name, op)| (op.family, name.as_str()))
    }

    pub fn build(&self, node: &Node, variables: &Variables) -> Result<Kernel> {
        self.find(&node.op)?.build(node, Some(variables))
    }
}
