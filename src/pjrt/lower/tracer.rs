//! The walk over a block's nodes.

use std::cell::{Cell, RefCell};
use std::collections::HashMap;
use std::ops::Range;
use std::rc::Rc;
use std::sync::Arc;

use super::array::Array;
use super::lists;
use super::module::{Module, ensure_numeric};
use super::rules::{self, Op};
use super::trace::{Feed, Guard, TraceResult, ValueSource};
use super::value::{Example, Value, is_size_like};
use crate::error::{Result, bail, ensure, error};
use crate::graph::{Flow, Node, NodeId, Port};
use crate::pjrt::block::{Block, Frame};
use crate::pjrt::engine::RunValue;
use crate::pjrt::ffi::Type;
use crate::pjrt::host::Host;
use crate::tensor::{DType, Tensor};

/// The text of a module, and the types of its results.
type Lowered = (String, Vec<Type>);

/// The values of one block's nodes.
pub type Values<'m> = HashMap<Port, Value<'m>>;

pub struct Tracer<'m> {
    pub module: &'m Module,
    pub frame: &'m Frame,
    host: &'m Host,
    pub trace: RefCell<TraceResult>,
    /// The parameters so far, by the value or the address of the weight that each is for.
    parameters: RefCell<HashMap<Result<Port, usize>, Array<'m>>>,
    /// The lowest number of a check that has failed, if there has been one to make.
    pub fault: Cell<Option<Array<'m>>>,
    /// How many loops the walk is in.
    pub depth: Cell<usize>,
}

/// A module that any working plugin compiles.
pub fn least_module() -> Lowered {
    let module = Module::default();
    let x = module.parameter(Type::new(DType::F32, &[2]));
    module.finish(&[x + x])
}

/// Lowers some nodes of a block, as far as it can. With none, the first has to run by itself.
pub fn cluster(
    host: &Host,
    block: &Block,
    Range { start, end: limit }: Range<NodeId>,
    frame: &Frame,
) -> Result<(TraceResult, Option<Lowered>)> {
    let module = &Module::default();
    let (trace, parameters, fault, depth) = Default::default();
    let tracer = Tracer { module, frame, host, trace, parameters, fault, depth };
    let mut values: Values = frame.keys().map(|&port| (port, Value::Live(port))).collect();
    let (nodes, mut end, mut is_stuck) = (&block.graph.nodes, start, limit == start);
    while end < limit {
        let (fault, checks) = (tracer.fault.get(), tracer.trace.borrow().checks.len());
        if let Err(reason) = tracer.step(block, end, &mut values) {
            tracing::debug!(%reason, "{} is not lowered", nodes[end].describe());
            tracer.fault.set(fault);
            tracer.trace.borrow_mut().checks.truncate(checks);
            is_stuck = true;
            break;
        }
        end += 1;
    }

    let is_new = |port: &Port| !frame.contains_key(port) && block.is_needed_from(end, *port);
    let mut needed = Vec::from_iter(values.into_iter().filter(|(port, _)| is_new(port)));
    needed.sort_by_key(|(port, _)| (port.node, port.index));
    let (mut trace, mut results) =
        (TraceResult { end, is_stuck, ..tracer.trace.take() }, Vec::new());
    let mut result = |array| {
        results.push(array);
        results.len() - 1
    };
    for (port, value) in needed {
        let origin = match value {
            Value::Known(tensor) => ValueSource::Fixed(RunValue::Host(tensor)),
            Value::Weight(weight) => ValueSource::Fixed(RunValue::Device(weight)),
            Value::Live(port) => ValueSource::Live(port),
            Value::Array(array, _) => ValueSource::Result(result(array)),
            Value::List(list) => ValueSource::List(list.recipe(&mut result)),
        };
        trace.values.push((port, origin));
    }
    results.extend(tracer.fault.get().filter(|_| !trace.checks.is_empty()));
    Ok((trace, (!results.is_empty()).then(|| module.finish(&results))))
}

pub fn read<'m>(block: &Block, values: &Values<'m>, port: Port) -> Result<Value<'m>> {
    let value = block.constant(port).map(Value::from).or_else(|| values.get(&port).cloned());
    value.ok_or_else(|| error!(Internal, "a node has fewer outputs than are read"))
}

impl<'m> Tracer<'m> {
    /// Lowers a whole body.
    pub fn walk(&self, block: &Block, arguments: &[Value<'m>]) -> Result<Values<'m>> {
        let parameters = block.graph.parameters.iter().copied().map(Port::first);
        let mut values = parameters.zip(arguments.iter().cloned()).collect();
        (0..block.graph.nodes.len()).try_for_each(|id| self.step(block, id, &mut values))?;
        Ok(values)
    }

    fn step(&self, block: &Block, id: NodeId, values: &mut Values<'m>) -> Result<()> {
        let node = &block.graph.nodes[id];
        if node.op == Node::PARAMETER || block.constant(Port::first(id)).is_some() {
            return Ok(());
        }
        let inputs = node.inputs.iter().map(|&port| read(block, values, port));
        let inputs = inputs.collect::<Result<Vec<_>>>()?;
        let outputs = match Flow::of(&node.op) {
            Some(flow) => self.flow(flow, block.bodies(id), inputs)?,
            None if node.traits.forwards_inputs => inputs,
            None if node.op == "Assert" => self.assert(node, &inputs).map(|()| Vec::new())?,
            None if lists::OPS.contains(&&node.op[..]) => vec![self.list_op(node, &inputs)?],
            None => self.apply(block, node, inputs)?,
        };
        values.extend((0..).map(|index| Port { node: id, index }).zip(outputs));
        Ok(())
    }

    fn apply(
        &self,
        block: &Block,
        node: &Node,
        mut inputs: Vec<Value<'m>>,
    ) -> Result<Vec<Value<'m>>> {
        let rule = rules::find(&node.op).ok_or_else(|| error!(Unimplemented, "it has no rule"))?;
        for index in block.graph.size_inputs(node) {
            inputs[index] = Value::Known(self.known(&inputs[index])?);
        }
        let known = |tensors: Vec<Tensor>| tensors.into_iter().map(Value::Known).collect();
        let examples = inputs.iter().map(|input| self.example(input)).collect::<Option<Vec<_>>>();
        let mut sources =
            Vec::from_iter(examples.iter().flatten().flat_map(|it| it.sources.clone()));
        sources.sort_unstable_by_key(|port| (port.node, port.index));
        sources.dedup();
        let values = examples.map(|all| all.iter().map(|example| example.value.clone()).collect());
        let folded = match values.and_then(|values| self.host.fold(node, values).ok()) {
            Some(outputs) if sources.is_empty() => return Ok(known(outputs)),
            folded => folded.unwrap_or_default(),
        };

        let stand_ins =
            inputs.iter().enumerate().map(|(index, input)| self.stand_in(node, index, input));
        let estimated = self.host.dry_run(node, stand_ins.collect::<Result<_>>()?)?;
        if node.traits.reads_only_shapes {
            return Ok(known(estimated));
        }
        let outputs = Vec::from_iter(estimated.iter().map(Type::of));
        if estimated.iter().all(Tensor::is_empty) {
            return Ok(known(estimated));
        }
        drop(estimated);
        outputs.iter().try_for_each(|output| ensure_numeric(output.dtype))?;
        let arrays = rule(&Op { tracer: self, node, inputs: &inputs, outputs: &outputs })?;
        let lowered =
            arrays.into_iter().zip(&outputs).enumerate().map(|(index, (array, wanted))| {
                ensure!(
                    array.count() == wanted.shape.iter().product::<usize>(),
                    Internal,
                    "its rule is wrong"
                );
                let example = folded
                    .get(index)
                    .map(|value| Example { value: value.clone(), sources: sources.clone() });
                Ok(Value::Array(
                    array.convert(wanted.dtype).reshape(&wanted.shape),
                    example.map(Rc::new),
                ))
            });
        lowered.collect()
    }

    /// Any index or divisor that a run may give is checked by the program, so this must be valid.
    fn stand_in(&self, node: &Node, index: usize, input: &Value<'m>) -> Result<Tensor> {
        if let Value::Known(tensor) = input {
            return Ok(tensor.clone());
        }
        let Type { dtype, shape } = self.type_of(input)?;
        if dtype.is_integer() && index == 1 && node.traits.is_elementwise() {
            return Tensor::from_vec(&shape, vec![true; shape.iter().product()])?.cast(dtype);
        }
        Tensor::zeros(dtype, shape)
    }

    fn assert(&self, node: &Node, inputs: &[Value<'m>]) -> Result<()> {
        if let Value::Known(holds) = &inputs[0] {
            ensure!(holds.as_slice().is_ok_and(|it: &[bool]| it == [true]), "it does not hold");
            return Ok(());
        }
        let holds = self.array(&inputs[0])?;
        ensure!(holds.dtype() == DType::Bool && holds.count() == 1, "the condition is no scalar");
        let texts = inputs.iter().filter_map(|input| match input {
            Value::Known(data) => {
                Some(String::from_utf8_lossy(data.as_slice::<Vec<u8>>().ok()?.first()?))
            }
            _ => None,
        });
        self.check(node, holds, &format!("assertion failed: {}", Vec::from_iter(texts).join(" ")));
        Ok(())
    }

    /// Fails the run unless every element is true.
    pub fn check(&self, node: &Node, holds: Array<'m>, message: &str) {
        let checks = &mut self.trace.borrow_mut().checks;
        let (fault, number) = (self.fault_so_far(), checks.len() as f64);
        checks.push(format!("{}: {message}", node.describe()));
        self.fault.set(Some(holds.all().select(fault, fault.min(number))));
    }

    pub fn fault_so_far(&self) -> Array<'m> {
        self.fault.get().unwrap_or_else(|| self.module.scalar(DType::I32, f64::INFINITY))
    }

    pub fn guard(&self, port: Port, guard: Guard) {
        let (guards, guard) = (&mut self.trace.borrow_mut().guards, (port, guard));
        if !guards.contains(&guard) {
            guards.push(guard);
        }
    }

    pub fn type_of(&self, value: &Value<'m>) -> Result<Type> {
        Ok(match value {
            Value::Known(tensor) => Type::of(tensor),
            Value::Weight(weight) => weight.array_type.clone(),
            Value::Live(port) => {
                let found = self.frame[port].array_type();
                self.guard(*port, Guard::Type(found.clone()));
                found
            }
            Value::Array(array, _) => array.array_type(),
            Value::List(_) => bail!(Unimplemented, "it takes a list"),
        })
    }

    pub fn array(&self, value: &Value<'m>) -> Result<Array<'m>> {
        let found = self.type_of(value)?;
        ensure_numeric(found.dtype)?;
        Ok(match value {
            Value::Known(tensor) => self.module.constant(tensor)?,
            Value::Weight(weight) => {
                let feed = Feed::Fixed(RunValue::Device(weight.clone()));
                self.parameter(Err(Arc::as_ptr(weight).addr()), feed, found)
            }
            Value::Live(port) => self.parameter(Ok(*port), Feed::Live(*port), found),
            Value::Array(array, _) => *array,
            Value::List(_) => unreachable!("a list has no type"),
        })
    }

    pub fn parameter(&self, key: Result<Port, usize>, feed: Feed, array_type: Type) -> Array<'m> {
        *self.parameters.borrow_mut().entry(key).or_insert_with(|| {
            self.trace.borrow_mut().feeds.push(feed);
            self.module.parameter(array_type)
        })
    }

    fn example(&self, value: &Value<'m>) -> Option<Rc<Example>> {
        let (value, sources) = match value {
            Value::Known(tensor) => (tensor, Vec::new()),
            Value::Live(port) => {
                let tensor = self.frame[port].on_host();
                (tensor.filter(|it| is_size_like(it.dtype(), it.shape()))?, vec![*port])
            }
            Value::Array(_, example) => return example.clone(),
            Value::Weight(_) | Value::List(_) => return None,
        };
        Some(Rc::new(Example { value: value.clone(), sources }))
    }

    /// The value itself. The program is then only for runs in which it is the same.
    pub fn known(&self, value: &Value<'m>) -> Result<Tensor> {
        let example =
            self.example(value).ok_or_else(|| error!(Unimplemented, "a shape depends on data"))?;
        for port in &example.sources {
            let given = self.frame[port].on_host().expect("an example's sources are on the host");
            self.guard(*port, Guard::Value(given.clone()));
        }
        Ok(example.value.clone())
    }
}
