//! Follows a graph as a run would, through its branches and every iteration of its loops.

use std::cell::Cell;
use std::rc::Rc;

use super::axes::Application;
use super::fact::{Fact, Form, RowPartition, Space, common_space};
use super::idioms::{self, Idiom};
use super::{UserKernels, conditions, lists, map_loop, positions, ragged, roles, sizes};
use crate::cpu::CpuContext;
use crate::error::{Code, Error, Result, ensure, error};
use crate::graph::{Flow, Graph, Node, Port, ResourceUse, RowRule, is_true};
use crate::kernels::DryRun;
use crate::tensor::{Arena, DType, PartialShape, Tensor};

const MAX_STEPS: usize = 1 << 18;
const WORK_PER_KERNEL: usize = 64 << 20;

type Facts = Vec<Rc<Fact>>;
/// An output that mixes the rows holds the reason. It does no harm unless a result or an effect
/// depends on it.
type Outputs = Vec<Result<Rc<Fact>>>;

fn refusal(node: &Node, why: &str) -> Error {
    error!(FailedPrecondition, "{} {why}", node.describe())
}

fn unknown(node: &Node) -> Error {
    refusal(node, "is not known to treat each row by itself")
}

fn or_mixed(node: &Node, facts: impl IntoIterator<Item = Option<Rc<Fact>>>) -> Outputs {
    facts.into_iter().map(|it| it.ok_or_else(|| refusal(node, "works across the rows"))).collect()
}

pub struct Walker<'a> {
    cpu: &'a CpuContext,
    user_kernels: &'a UserKernels<'a>,
    steps: Cell<usize>,
    /// The latest id of a space or a partition.
    last_id: Cell<usize>,
}

impl<'a> Walker<'a> {
    pub fn new(cpu: &'a CpuContext, user_kernels: &'a UserKernels<'a>) -> Self {
        Self { cpu, user_kernels, steps: Cell::new(0), last_id: Cell::new(0) }
    }

    pub fn new_space(&self) -> Space {
        self.last_id.update(|id| id + 1);
        Space { id: self.last_id.get(), is_deduplicated: false }
    }

    pub fn new_partition(&self, target: Space) -> RowPartition {
        RowPartition { id: self.new_space().id, target }
    }

    pub fn walk(&self, graph: &Graph, arguments: Facts) -> Result<Facts> {
        self.walk_lazily(graph, arguments.into_iter().map(Ok).collect())
    }

    fn walk_lazily(&self, graph: &Graph, arguments: Outputs) -> Result<Facts> {
        let mut values = vec![Outputs::new(); graph.nodes.len()];
        let read = |values: &[Outputs], port: &Port| {
            let fact = values[port.node].get(port.index).cloned();
            fact.unwrap_or_else(|| Err(unknown(&graph.nodes[port.node])))
        };
        for (&node, argument) in graph.parameters.iter().zip(arguments) {
            values[node] = vec![argument];
        }
        for (id, node) in graph.nodes.iter().enumerate().filter(|it| it.1.op != Node::PARAMETER) {
            self.steps.update(|steps| steps + 1);
            let is_short = self.steps.get() < MAX_STEPS;
            ensure!(is_short, FailedPrecondition, "it takes too many steps to follow");
            let outputs = match idioms::recognize(graph, node) {
                Some(idiom) => self.follow_idiom(idiom, node, &|port| read(&values, &port)),
                None => self.step(node, node.inputs.iter().map(|it| read(&values, it)).collect()),
            };
            values[id] = match outputs {
                Err(error) if error.code() == Code::FailedPrecondition && !node.has_effects => {
                    vec![Err(error); node.outputs]
                }
                outputs => outputs?,
            };
        }
        graph.results.iter().map(|port| read(&values, port)).collect()
    }

    fn follow_idiom(
        &self,
        idiom: Idiom,
        node: &Node,
        read: &dyn Fn(Port) -> Result<Rc<Fact>>,
    ) -> Result<Outputs> {
        Ok(match idiom {
            Idiom::Same(port) => vec![read(port)],
            Idiom::Repeat { values, counts } => {
                or_mixed(node, [positions::repeat(self, &*read(values)?, &*read(counts)?)])
            }
            Idiom::Interleave { parts, rows } => {
                let parts =
                    parts.into_iter().map(|[splits, values]| Ok([read(splits)?, read(values)?]));
                let parts = parts.collect::<Result<Vec<_>>>()?;
                let outputs = positions::interleave(self, &parts, &*read(rows)?);
                outputs.ok_or_else(|| unknown(node))?.map(Ok).into()
            }
        })
    }

    fn step(&self, node: &Node, inputs: Outputs) -> Result<Outputs> {
        let all = |facts: Facts| facts.into_iter().map(Ok).collect();
        if let Some(flow) = Flow::of(&node.op) {
            return self.follow_flow(flow, node, inputs).map(all);
        }
        let op = self.cpu.ops.get(&node.op).ok_or_else(|| unknown(node))?;
        // A user's kernel for one of our ops need not do what ours does.
        if !op.is_declared && (node.lacks_kernel || self.cpu.custom.has_any(node)) {
            return Err(unknown(node));
        }
        // A batch fails if any of its calls would, and is then divided. So the data of a message is
        // never seen.
        if node.traits.rows == Some(RowRule::Assert) {
            let condition = inputs.into_iter().next().ok_or_else(|| unknown(node))??;
            let is_fine = matches!(condition.form, Form::Shared | Form::Conjunction);
            return if is_fine { Ok(Vec::new()) } else { Err(unknown(node)) };
        }
        if node.traits.forwards_inputs || node.traits.rows == Some(RowRule::Print) {
            return Ok(inputs);
        }
        let mut inputs = inputs.into_iter().collect::<Result<Facts>>()?;
        if let Some((mut on_value, axis)) = node.on_value().filter(|it| it.0.op != node.op) {
            self.cpu.ops.resolve(&mut on_value);
            inputs.extend(axis.map(Fact::known));
            return self.step(&on_value, inputs.into_iter().map(Ok).collect());
        }
        // A table that is a constant cannot change, so reading it is as good as stateless.
        let is_repeatable = !op.stateful || node.on_value().is_some();
        let facts = match node.traits.rows {
            _ if let Some(value) = node.value() => vec![Fact::known(value.clone())],
            // A weight has lost its value, and a variable stands for its own.
            _ if node.op == "Const"
                || node.traits.resource_use == ResourceUse::DeclaresVariable =>
            {
                let shape = node.attrs.get("shape").ok().and_then(PartialShape::known);
                let spec = node.attrs.get("dtype").ok().zip(shape);
                vec![spec.map(|(dtype, shape)| Fact::shared(dtype, &shape)).ok_or(unknown(node))?]
            }
            _ if is_repeatable && inputs.iter().all(|input| input.constant().is_some()) => {
                self.run(node, &inputs, true)?.into_iter().map(Fact::known).collect()
            }
            Some(rule @ (RowRule::Shape | RowRule::Size | RowRule::Rank)) => {
                let results = inputs.iter().zip(self.run(node, &inputs, true)?);
                return Ok(or_mixed(
                    node,
                    results.map(|(x, value)| sizes::measure(rule, x, value)),
                ));
            }
            Some(RowRule::List(rule)) => {
                let inputs = Vec::from_iter(inputs.into_iter().map(|it| self.opened(it)));
                vec![lists::follow(rule, node, &inputs).ok_or_else(|| unknown(node))?]
            }
            Some(RowRule::Ragged(rule)) if !node.lacks_kernel => {
                let outputs = ragged::follow(self, rule, node, &inputs)?;
                return outputs.map(|outputs| or_mixed(node, outputs)).ok_or_else(|| unknown(node));
            }
            _ if let Some(fact) = conditions::follow(node, &inputs) => vec![fact],
            _ if let Some(fact) = positions::follow(self, node, &inputs) => vec![fact],
            _ if let Some(sizes) = sizes::follow(node, &inputs, &|node, inputs| {
                self.call(node, inputs, true).ok()
            }) =>
            {
                sizes
            }
            _ => return self.apply_rule(node, &inputs),
        };
        Ok(all(facts))
    }

    /// Follows an op whose rule only says where the axis with the rows goes.
    pub fn apply_rule(&self, node: &Node, inputs: &[Rc<Fact>]) -> Result<Outputs> {
        let rule = node.traits.rows.filter(|_| !inputs.is_empty()).ok_or_else(|| unknown(node))?;
        if let Some(why) = roles::objection(rule, inputs) {
            return Err(refusal(node, why));
        }
        let space = common_space(inputs)
            .ok_or_else(|| refusal(node, "takes inputs whose rows may have different lengths"))?;
        let results = match (rule, inputs[0].axis()) {
            // A stand-in may not parse.
            (RowRule::EachElement, Some(_)) => self.run_without_rows(node, inputs)?,
            // A solver refuses matrices of zeros.
            (RowRule::InnerAxes { axes: 2, .. }, _) if let Some(eye) = inputs[0].identities() => {
                self.run(node, &[&[eye], &inputs[1..]].concat(), false)?
            }
            _ => self.run(node, inputs, false)?,
        };
        let application = Application { rule, node, inputs };
        let fact = |(output, result): (usize, Tensor)| {
            let mut shape = result.shape().to_vec();
            if let (RowRule::EachElement, Some(axis)) = (rule, inputs[0].axis()) {
                *shape.get_mut(axis).filter(|size| **size == 0)? = inputs[0].shape[axis];
            }
            Some(Fact::new(result.dtype(), &shape, application.form(output, &shape)?, space))
        };
        Ok(or_mixed(node, results.into_iter().enumerate().map(fact)))
    }

    /// A constant list as one whose items can be set.
    fn opened(&self, fact: Rc<Fact>) -> Rc<Fact> {
        let length = || {
            fact.constant().filter(|value| value.dtype() == DType::Variant)?;
            let node = Node::new("length", "TensorListLength", &[Port::first(0)]);
            let lengths = self.run(&node, std::slice::from_ref(&fact), true).ok()?;
            lengths.first()?.integer().ok()
        };
        length().and_then(|length| lists::blank(length as usize)).unwrap_or(fact)
    }

    /// Calls the node's kernel for one row. Unless `is_real`, the kernel does no arithmetic.
    pub fn run(&self, node: &Node, inputs: &[Rc<Fact>], is_real: bool) -> Result<Vec<Tensor>> {
        let inputs = inputs.iter().map(|input| input.stand_in()).collect::<Result<_>>()?;
        self.call(node, inputs, is_real)
    }

    /// Calls the node's kernel with no rows in its first input.
    pub fn run_without_rows(&self, node: &Node, inputs: &[Rc<Fact>]) -> Result<Vec<Tensor>> {
        let mut empty = Fact { value: None, ..Fact::clone(&inputs[0]) };
        empty.shape[inputs[0].axis().unwrap_or(0)] = 0;
        self.run(node, &[&[Rc::new(empty)], &inputs[1..]].concat(), true)
    }

    fn call(&self, node: &Node, inputs: Vec<Tensor>, is_real: bool) -> Result<Vec<Tensor>> {
        let (arena, dry_run) =
            (Arena::for_dry_runs(self.cpu.budget.clone()), DryRun::new(!is_real));
        let mut evaluator =
            self.cpu.evaluator(arena).with_allowance(WORK_PER_KERNEL).with_dry_run(&dry_run);
        let outputs = match self.cpu.ops.find(&node.op)?.is_declared {
            true => {
                let kernel = (self.user_kernels)(node);
                evaluator.call(&kernel.ok_or_else(|| refusal(node, "has no kernel here"))??, inputs)
            }
            false => evaluator.evaluate(node, inputs),
        };
        outputs.map_err(|error| error!(Aborted, "{}: {}", node.describe(), error.message()))
    }

    fn follow_flow(&self, flow: Flow, node: &Node, mut inputs: Outputs) -> Result<Facts> {
        let selector = |fact: Option<Rc<Fact>>| {
            let known = fact.and_then(|fact| fact.constant().cloned());
            known.ok_or_else(|| refusal(node, "may go another way for each call"))
        };
        match flow {
            Flow::Call => self.walk_lazily(&node.bodies[0], inputs),
            Flow::If | Flow::Case => {
                let choice = inputs.first().cloned().transpose()?;
                let is_guard = flow == Flow::If
                    && choice.as_ref().is_some_and(|it| matches!(it.form, Form::Conjunction))
                    && fails_if_false(node);
                let branch =
                    if is_guard { 0 } else { flow.choose(&selector(choice)?, node.bodies.len())? };
                self.walk_lazily(&node.bodies[branch], inputs.split_off(1))
            }
            Flow::While => {
                let mut inputs = inputs.into_iter().collect::<Result<Facts>>()?;
                let is_repeatable =
                    |node: &Node| self.cpu.ops.get(&node.op).is_none_or(|op| !op.is_random);
                if let Some(results) = map_loop::follow(node, &inputs, &is_repeatable) {
                    return Ok(results);
                }
                while is_true(&selector(self.walk(&node.bodies[0], inputs.clone())?.pop())?)? {
                    inputs = self.walk(&node.bodies[1], inputs)?;
                }
                Ok(inputs)
            }
        }
    }
}

/// Whether an `If` asserts its own condition in its second branch, as `tf.debugging` has it do.
fn fails_if_false(node: &Node) -> bool {
    let body = &node.bodies[1];
    let is_condition = |port: &Port| {
        let parameter = body.parameters.iter().position(|&it| it == body.source(*port).node);
        parameter.is_some_and(|at| node.inputs[at + 1] == node.inputs[0])
    };
    let mut asserts = body.nodes.iter().filter(|it| it.traits.rows == Some(RowRule::Assert));
    asserts.any(|assert| assert.inputs.first().is_some_and(is_condition))
}
