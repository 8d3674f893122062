//! Translates the StableHLO module of a JAX export into TensorFlow's ops, so that no later stage and
//! no backend meets it.
//!
//! A value is an [`Array`]: a view of a tensor, whose sizes are polynomials in the sizes that are
//! open. So one graph serves every batch size, and what StableHLO spells out, such as broadcasts and
//! arithmetic on shapes, mostly leaves no node behind.

mod array;
mod batch_norm;
mod complex;
mod convolution;
mod custom;
mod dot;
mod elementwise;
mod elimination;
mod emit;
mod flow;
mod fourier;
#[cfg(fuzzing)]
pub mod fuzzing;
mod gather;
mod householder;
mod idioms;
mod instruction;
mod integers;
mod lapack;
mod layout;
mod matrices;
mod pools;
mod precision;
mod random;
mod reduce;
mod region;
mod scatter;
mod select_scatter;
mod size;
mod slices;
mod sort;
mod symbolic;
mod windows;

use std::collections::{BTreeSet, HashMap, HashSet};

use array::Array;
use size::{Size, Symbol};

use super::writer::{Value, Writer};
use crate::error::{Code, Result, bail, ensure, error};
use crate::graph::{Attr, Graph, Node};
use crate::kernels::Registry;
use crate::stablehlo::{self, Module, ValueId};
use crate::tensor::{DType, Memory, Reservation};

/// The newest version of `XlaCallModule`'s calling convention.
const NEWEST_VERSION: i64 = 10;

type Translator<'a> = Writer<'a, Translation<'a>>;

struct Translation<'a> {
    module: &'a Module,
    /// What each of the module's values is, in the latest call of its function.
    values: Vec<Option<Array>>,
    tuples: HashMap<ValueId, Vec<ValueId>>,
    /// The op and the inputs of each tensor that has been written.
    definitions: HashMap<Value, (&'static str, Vec<Value>)>,
    /// The tensors that follow from constants and variables alone.
    weights: HashSet<Value>,
    /// The elements of the integer tensors that are followed as sizes.
    elements: HashMap<Value, Vec<Size>>,
    equal_sizes: HashMap<Symbol, Size>,
    checks_shapes: bool,
    /// Whether a region on scalars is being applied to whole arrays.
    is_vectorizing: bool,
    current_op: &'a str,
    depth: usize,
    ops_seen: usize,
    refusals: BTreeSet<String>,
}

/// Returns a graph that computes what an `XlaCallModule` does, with a parameter for each input.
/// `are_weights` marks the inputs that are constants or variables. An `Unimplemented` error lists
/// what the module needs.
pub fn translate(
    ops: &Registry,
    node: &Node,
    are_weights: &[bool],
    budget: &Memory,
    reservation: &mut Reservation,
) -> Result<Graph> {
    let Some(Attr::Bytes(bytes)) = node.attrs.raw("module") else {
        bail!(InvalidArgument, "it holds no module; export the model again")
    };
    let version: i64 = node.attrs.get("version")?;
    ensure!(
        version <= NEWEST_VERSION,
        Unimplemented,
        "calling convention {version}; export it with JAX_EXPORT_CALLING_CONVENTION_VERSION={NEWEST_VERSION}"
    );
    let module = stablehlo::read(bytes, budget)?;
    let state = Translation {
        module: &module,
        values: vec![None; module.types.len()],
        tuples: HashMap::new(),
        definitions: HashMap::new(),
        weights: HashSet::new(),
        elements: HashMap::new(),
        equal_sizes: HashMap::new(),
        checks_shapes: !strings(node, "disabled_checks")?.contains(&"shape_assertions"),
        is_vectorizing: false,
        current_op: "input",
        depth: 0,
        ops_seen: 0,
        refusals: BTreeSet::new(),
    };
    let mut translator = Translator::new(ops, reservation, state);
    translator.origin = Some(node);
    let outcome = translator.main(node, are_weights);
    let mut refusals = std::mem::take(&mut translator.state.refusals);
    match outcome {
        Ok(results) if refusals.is_empty() => return translator.finish(&results),
        Err(error) if error.code() == Code::Unimplemented => {
            refusals.insert(error.message().to_owned());
        }
        // Once an op is refused, its stand-in may cause other errors.
        Err(error) if refusals.is_empty() => return Err(error),
        _ => {}
    }
    bail!(Unimplemented, "{}", Vec::from_iter(refusals).join("; "))
}

fn strings<'a>(node: &'a Node, name: &str) -> Result<Vec<&'a str>> {
    node.attrs.optional(name).map(Option::unwrap_or_default)
}

impl Translator<'_> {
    fn main(&mut self, node: &Node, are_weights: &[bool]) -> Result<Vec<Value>> {
        let main = self.state.module.functions.get("main");
        let main =
            main.ok_or_else(|| error!(InvalidArgument, "its module has no function \"main\""))?;
        let has_token = main.argument_attrs.iter().any(|attrs| attrs.get("jax.token").is_some())
            || node.attrs.optional("has_token_input_output")? == Some(true);
        ensure!(!has_token, Unimplemented, "{}", region::HAS_EFFECTS);

        // The arguments are the platform if there are several, any sizes, and then the inputs.
        let (platforms, sizes) = (strings(node, "platforms")?, strings(node, "dim_args_spec")?);
        let hidden = usize::from(platforms.len() > 1) + sizes.len();
        let (expected, given) = (main.body.arguments.len(), hidden + node.inputs.len());
        ensure!(expected == given, "its module takes {expected} arguments, not {given}");
        let (mut inputs, mut unchecked) = (Vec::new(), HashMap::new());
        for (&id, &is_weight) in main.body.arguments[hidden..].iter().zip(are_weights) {
            let (dtype, shape) = self.declared(id)?;
            let parameter = self.parameter(Node::new("", Node::PARAMETER, &[]));
            self.state.weights.extend(is_weight.then_some(parameter));
            let input = self.checked(parameter, dtype, shape);
            unchecked.insert(input.value, parameter);
            inputs.push(input);
        }
        let dtypes = Vec::from_iter(inputs.iter().map(|input| input.dtype));
        ensure!(
            node.attrs.get::<Vec<DType>>("Tin")? == dtypes,
            "its module takes the dtypes {dtypes:?}"
        );

        let mut arguments = Vec::new();
        if platforms.len() > 1 {
            let cpu = platforms.iter().position(|name| name.eq_ignore_ascii_case("cpu"));
            let dtype = self.declared(main.body.arguments[0])?.0;
            arguments.push(self.int(dtype, cpu.unwrap_or(0) as i64));
        }
        for spec in sizes {
            let size = spec.split_once('.').and_then(|(input, axis)| {
                inputs.get(input.parse::<usize>().ok()?)?.dims.get(axis.parse::<usize>().ok()?)
            });
            let size =
                size.ok_or_else(|| error!(InvalidArgument, "{spec:?} names no axis of an input"))?;
            let dtype = self.declared(main.body.arguments[arguments.len()])?.0;
            arguments.push(self.size_array(size, dtype));
        }
        arguments.extend(inputs);

        let results = self.region(&main.body, arguments)?;
        self.state.current_op = "output";
        // Keras passes its statistics through, and only the input itself shows that they are unchanged.
        let tensor = |result| {
            let value = self.tensor(result);
            unchecked.get(&value).copied().unwrap_or(value)
        };
        Ok(results.iter().map(tensor).collect())
    }
}
