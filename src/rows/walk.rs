//! Follows a graph as a run would, through its branches and every turn of its loops.

use std::rc::Rc;

use super::axes::Application;
use super::fact::{Fact, Form};
use super::rules::{self, Rule};
use super::{lists, sizes};
use crate::cpu::CpuContext;
use crate::error::{Error, Result, ensure, error};
use crate::graph::{Flow, Graph, Node, Port, is_true};
use crate::kernels::{Context, DryRun};
use crate::tensor::{Arena, DType, PartialShape, Tensor};

/// The op of a constant whose value has been left out.
pub const WEIGHT: &str = "_Weight";
const MAX_STEPS: usize = 1 << 18;
const WORK_PER_KERNEL: usize = 64 << 20;
const PASS_ON: &str = "GuaranteeConst Identity IdentityN NoOp PlaceholderWithDefault \
    PreventGradient ReadVariableOp Snapshot StopGradient";

type Facts = Vec<Rc<Fact>>;

fn refusal(node: &Node, why: &str) -> Error {
    error!(FailedPrecondition, "{} {why}", node.describe())
}

pub struct Walker<'a> {
    cpu: &'a CpuContext,
    steps: usize,
}

impl<'a> Walker<'a> {
    pub fn new(cpu: &'a CpuContext) -> Self {
        Self { cpu, steps: 0 }
    }

    pub fn walk(&mut self, graph: &Graph, arguments: Facts) -> Result<Facts> {
        // An output that mixes rows does no harm until something reads it.
        let mut outputs: Vec<Vec<Option<Rc<Fact>>>> = vec![Vec::new(); graph.nodes.len()];
        let read = |outputs: &[Vec<Option<Rc<Fact>>>], port: &Port| {
            let fact = outputs[port.node].get(port.index).cloned().flatten();
            fact.ok_or_else(|| refusal(&graph.nodes[port.node], "works across the rows"))
        };
        for (&node, argument) in graph.parameters.iter().zip(arguments) {
            outputs[node] = vec![Some(argument)];
        }
        for (id, node) in graph.nodes.iter().enumerate() {
            self.steps += 1;
            ensure!(
                self.steps < MAX_STEPS,
                FailedPrecondition,
                "it takes too many steps to follow"
            );
            if node.op != Node::PARAMETER {
                let inputs = node.inputs.iter().map(|port| read(&outputs, port));
                outputs[id] = self.step(node, inputs.collect::<Result<_>>()?)?;
            }
        }
        graph.results.iter().map(|port| read(&outputs, port)).collect()
    }

    fn step(&mut self, node: &Node, inputs: Facts) -> Result<Vec<Option<Rc<Fact>>>> {
        let (op, all) = (node.op.as_str(), |facts: Facts| facts.into_iter().map(Some).collect());
        let unknown = || refusal(node, "is not known to treat each row by itself");
        if let Some(flow) = Flow::of(op) {
            return self.follow(flow, node, inputs).map(all);
        }
        if node.lacks_kernel || self.cpu.custom.has_any(node) {
            return Err(unknown());
        }
        let is_constant = inputs.iter().all(|input| input.constant().is_some())
            && self.cpu.ops.get(op).is_some_and(|op| !op.stateful);
        let facts = match (op, &inputs[..]) {
            ("Const", _) => Vec::from_iter(node.value().cloned().map(Fact::known)),
            // A variable stands for its value.
            (WEIGHT | "VarHandleOp", _) => {
                let shape = node.attrs.get("shape").ok().and_then(PartialShape::known);
                let (dtype, shape) = node.attrs.get("dtype").ok().zip(shape).ok_or_else(unknown)?;
                vec![Fact::new(dtype, &shape, Form::Shared)]
            }
            ("ResourceGather", [table, indices])
                if node.attrs.get("batch_dims").unwrap_or(0i64) == 0
                    && table.rank() > 0
                    && table.is_shared()
                    && indices.is_data() =>
            {
                let shape = [&indices.shape, &table.shape[1..]].concat();
                vec![Fact::new(table.dtype, &shape, indices.form.clone())]
            }
            ("Assert", [condition, ..]) if condition.is_shared() => Vec::new(),
            _ if rules::is_among(op, PASS_ON) => inputs,
            _ if is_constant => {
                self.run(node, &inputs, true)?.into_iter().map(Fact::known).collect()
            }
            ("Rank" | "Shape" | "ShapeN" | "Size", _)
                if inputs
                    .iter()
                    .all(|it| matches!(it.form, Form::Shared | Form::Rows(_) | Form::Sizes(_))) =>
            {
                let results = inputs.iter().zip(self.run(node, &inputs, true)?);
                return Ok(results
                    .map(|(input, value)| sizes::measure(op, input, value))
                    .collect());
            }
            _ if op.starts_with("TensorList") => {
                let inputs = Vec::from_iter(inputs.into_iter().map(|it| self.opened(it)));
                vec![lists::follow(node, &inputs).ok_or_else(unknown)?]
            }
            _ if inputs.is_empty() => return Err(unknown()),
            _ if let Some(sizes) = self.on_sizes(node, &inputs) => sizes,
            _ => return self.by_rule(Rule::of(op).ok_or_else(unknown)?, node, &inputs),
        };
        Ok(all(facts))
    }

    fn on_sizes(&self, node: &Node, inputs: &[Rc<Fact>]) -> Option<Facts> {
        inputs.iter().find(|input| matches!(input.form, Form::Sizes(_)))?;
        sizes::follow(node, inputs, &|node, inputs| self.call(node, inputs, true).ok())
    }

    fn by_rule(
        &self,
        rule: Rule,
        node: &Node,
        inputs: &[Rc<Fact>],
    ) -> Result<Vec<Option<Rc<Fact>>>> {
        if let Some(why) = rule.objection(inputs) {
            return Err(refusal(node, why));
        }
        let application = Application { rule, node, inputs };
        let fact = |(output, result): (usize, Tensor)| {
            let form = application.form(output, result.shape())?;
            Some(Fact::new(result.dtype(), result.shape(), form))
        };
        Ok(self.run(node, inputs, false)?.into_iter().enumerate().map(fact).collect())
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

    /// Calls the node's kernel for one row. Unless `is_real`, it does no arithmetic.
    fn run(&self, node: &Node, inputs: &[Rc<Fact>], is_real: bool) -> Result<Vec<Tensor>> {
        self.call(
            node,
            inputs.iter().map(|input| input.stand_in()).collect::<Result<_>>()?,
            is_real,
        )
    }

    fn call(&self, node: &Node, inputs: Vec<Tensor>, is_real: bool) -> Result<Vec<Tensor>> {
        let CpuContext { ops, simd, pool, .. } = self.cpu;
        let kernel = ops.get(&node.op).and_then(|op| op.build(node, None).ok());
        let kernel = kernel.ok_or_else(|| refusal(node, "has no kernel here"))?;
        let (mut arena, dry_run) = (Arena::default(), DryRun::new(!is_real));
        let cx = Context::new(*simd, pool, &mut arena).with_allowance(WORK_PER_KERNEL);
        match cx.with_dry_run(&dry_run).call(&kernel, inputs) {
            Ok(outputs) => Ok(outputs.into_vec()),
            Err(error) => Err(error!(Aborted, "{}: {}", node.describe(), error.message())),
        }
    }

    fn follow(&mut self, flow: Flow, node: &Node, mut inputs: Facts) -> Result<Facts> {
        let selector = |fact: Option<&Rc<Fact>>| {
            let known = fact.and_then(|fact| fact.constant().cloned());
            known.ok_or_else(|| refusal(node, "may go another way for each call"))
        };
        match flow {
            Flow::Call => self.walk(&node.bodies[0], inputs),
            Flow::If | Flow::Case => {
                let way = flow.choose(&selector(inputs.first())?, node.bodies.len())?;
                self.walk(&node.bodies[way], inputs.split_off(1))
            }
            Flow::While => {
                while is_true(&selector(self.walk(&node.bodies[0], inputs.clone())?.first())?)? {
                    inputs = self.walk(&node.bodies[1], inputs)?;
                }
                Ok(inputs)
            }
        }
    }
}
