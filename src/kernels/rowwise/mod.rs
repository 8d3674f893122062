//! Consecutive ops on `f32` that keep rows apart, computed together a block of rows at a time.
//!
//! A row runs along the last axis. Elementwise ops, reductions and softmax along it, and cuts across
//! it make up activations, normalisations, masks and recurrent gates, however they are spelled.
//! Each op runs the same loop as on its own, but what passes between them stays in the cache.

mod evaluate;
mod plan;

use std::borrow::Cow;
use std::sync::OnceLock;

pub use plan::{RowwisePlan, TinyValues};

use super::base::{Args, Setup};
use super::math::{ADD, Activation, Binary, FloatLoop, MUL, Reduction, SUB};
use super::nn::{DEFAULT_EPSILON, channel_axis};
use crate::graph::{Graph, Node, Port};
use crate::tensor::{DType, Tensor};

/// How many sets of input shapes keep their plan. Any others are planned on each call.
const REMEMBERED: usize = 4;
/// With smaller inputs, planning on each call would take longer than fusion saves.
const WORTH_A_PLAN: usize = 2048;

/// The position of a [`Term`], which stands for its value.
type Value = usize;

enum Term {
    Input(usize),
    Constant(Tensor),
    Unary(Activation, Value),
    Binary(FloatLoop, [Value; 2], Broadcast),
    /// A reduction that keeps its axis, which must turn out to be the last one.
    Reduce(Reduction, Value, i64),
    Softmax(Value),
    Columns(Cut, Value),
}

#[derive(Clone, Copy)]
enum Broadcast {
    Any,
    /// The right operand has a value for each column, and the left operand's rank is limited.
    Channels {
        min_rank: usize,
        max_rank: usize,
    },
}

#[derive(Clone, Copy)]
enum Cut {
    Part {
        axis: i64,
        index: usize,
        of: usize,
    },
    /// A strided slice. Without an ellipsis it applies only to tensors of one rank.
    Slice {
        rank: Option<usize>,
        begin: i64,
        end: i64,
    },
}

impl Term {
    fn operands(&self) -> &[Value] {
        match self {
            Self::Input(_) | Self::Constant(_) => &[],
            Self::Binary(_, operands, _) => operands,
            Self::Unary(_, x) | Self::Reduce(_, x, _) | Self::Softmax(x) | Self::Columns(_, x) => {
                std::slice::from_ref(x)
            }
        }
    }
}

#[derive(Default)]
pub struct FusedRowwise {
    terms: Vec<Term>,
    /// The graph's values that the fused ops read or compute.
    ports: Vec<(Port, Value)>,
    pub inputs: Vec<Port>,
    results: Vec<Value>,
    plans: [OnceLock<RowwisePlan>; REMEMBERED],
}

impl FusedRowwise {
    /// Fuses one more node, or returns `None` and changes nothing.
    pub fn extend(&mut self, graph: &Graph, id: usize) -> Option<()> {
        let node = &graph.nodes[id];
        node.attrs.get("T").ok().filter(|dtype: &DType| *dtype == DType::F32)?;
        let integers = |input: usize| graph.constant(node.inputs[input])?.integers().ok();
        let only = |input: usize| integers(input).filter(|all| all.len() == 1).map(|all| all[0]);
        let term = match (node.op.as_str(), &node.inputs[..]) {
            ("Softmax", &[x]) => Term::Softmax(self.read(x)),
            ("Sum" | "Mean" | "Prod" | "Max" | "Min", &[x, _])
                if node.attrs.get("keep_dims").ok()? =>
            {
                let (axis, how) = (only(1)?, Reduction::named(&node.op)?);
                Term::Reduce(how, self.read(x), axis)
            }
            ("BiasAdd", &[x, bias]) if channel_axis(&Setup::new(node)).ok()? == -1 => {
                let operands = [self.read(x), self.read(bias)];
                Term::Binary(
                    ADD.float_loop()?,
                    operands,
                    Broadcast::Channels { min_rank: 2, max_rank: usize::MAX },
                )
            }
            ("FusedBatchNorm" | "FusedBatchNormV2" | "FusedBatchNormV3", &[x, _, _, _, _]) => {
                self.normalize(x, batch_norm_steps(graph, node)?)
            }
            ("Split", &[_, x]) if (1..=8).contains(&node.outputs) => {
                let (axis, x, of) = (only(0)?, self.read(x), node.outputs);
                for index in 0..of {
                    let part = Term::Columns(Cut::Part { axis, index, of }, x);
                    self.define(Port { node: id, index }, part);
                }
                return Some(());
            }
            ("StridedSlice", &[x, _, _, _]) => {
                let cut = last_axis_slice(node, [&integers(1)?, &integers(2)?, &integers(3)?])?;
                Term::Columns(cut, self.read(x))
            }
            (_, &[x]) => Term::Unary(Activation::of(node)?, self.read(x)),
            (op, &[left, right]) => {
                let run = Binary::named(op, graph.constant(right))?.float_loop()?;
                Term::Binary(run, [self.read(left), self.read(right)], Broadcast::Any)
            }
            _ => return None,
        };
        self.define(Port::first(id), term);
        Some(())
    }

    /// Makes a value one of the results, if the fused ops compute it.
    pub fn give(&mut self, port: Port) -> Option<()> {
        self.find(port).map(|value| self.results.push(value))
    }

    /// Returns the plan for these inputs. With `None`, the ops have to run one by one.
    #[inline]
    pub fn plan(&self, args: &Args) -> Option<Cow<'_, RowwisePlan>> {
        let mut known = self.plans.iter().map_while(OnceLock::get);
        let plan = match known.find(|plan| plan.is_for(args)) {
            Some(plan) => Cow::Borrowed(plan),
            None => Cow::Owned(self.make_plan(args)?),
        };
        plan.is_usable().then_some(plan)
    }

    #[cold]
    fn make_plan(&self, args: &Args) -> Option<RowwisePlan> {
        let room = self.plans.iter().find(|place| place.get().is_none());
        let repays = room.is_some() || args.iter().any(|input| input.len() >= WORTH_A_PLAN);
        let plan = repays.then(|| RowwisePlan::new(self, args))?;
        room.map(|room| room.set(plan.clone()));
        Some(plan)
    }

    fn find(&self, port: Port) -> Option<Value> {
        self.ports.iter().find(|(known, _)| *known == port).map(|&(_, value)| value)
    }

    fn read(&mut self, port: Port) -> Value {
        self.find(port).unwrap_or_else(|| {
            self.inputs.push(port);
            self.define(port, Term::Input(self.inputs.len() - 1))
        })
    }

    fn define(&mut self, port: Port, term: Term) -> Value {
        self.ports.push((port, self.terms.len()));
        self.add(term)
    }

    fn add(&mut self, term: Term) -> Value {
        self.terms.push(term);
        self.terms.len() - 1
    }

    /// Adds all the steps but the last, which it returns.
    fn normalize(&mut self, x: Port, steps: [(FloatLoop, Tensor); 3]) -> Term {
        let mut value = self.read(x);
        let [first, second, last] = steps.map(|(run, it)| (run, self.add(Term::Constant(it))));
        let term = |x, (run, channels)| {
            Term::Binary(run, [x, channels], Broadcast::Channels { min_rank: 4, max_rank: 5 })
        };
        for step in [first, second] {
            value = self.add(term(value, step));
        }
        term(value, last)
    }
}

/// What a batch normalisation with constant statistics subtracts, multiplies by and adds.
fn batch_norm_steps(graph: &Graph, node: &Node) -> Option<[(FloatLoop, Tensor); 3]> {
    let setup = Setup::new(node);
    let is_plain = channel_axis(&setup).ok()? == -1 && !setup.get_or("is_training", true).ok()?;
    let epsilon = setup.get_or("epsilon", DEFAULT_EPSILON).ok().filter(|_| is_plain)?;
    let constant = |input: usize| graph.constant(node.inputs[input]);
    let (scale, variance) = (constant(1)?, constant(4)?);
    let pairs = scale.as_slice::<f32>().ok()?.iter().zip(variance.as_slice::<f32>().ok()?);
    let factors = Tensor::from(Vec::from_iter(pairs.map(|(a, b)| a / (b + epsilon).sqrt())));
    let steps = [
        (SUB.float_loop()?, constant(3)?.clone()),
        (MUL.float_loop()?, factors),
        (ADD.float_loop()?, constant(2)?.clone()),
    ];
    (scale.rank() == 1 && scale.shape() == variance.shape()).then_some(steps)
}

/// The slice, if it is `[:, :, a:b]` or `[..., a:b]`.
fn last_axis_slice(node: &Node, [begin, end, steps]: [&[i64]; 3]) -> Option<Cut> {
    let mask = |name| node.attrs.optional::<i64>(name).ok().map(Option::unwrap_or_default);
    let last = begin.len().checked_sub(1).filter(|&last| last < 8)?;
    let (open_begin, open_end, before) = (mask("begin_mask")?, mask("end_mask")?, (1 << last) - 1);
    let rank = match (mask("ellipsis_mask")?, last) {
        (0, _) if open_begin & open_end & before == before => Some(last + 1),
        (1, 1) => None,
        _ => return None,
    };
    let is_plain = (mask("new_axis_mask")?, mask("shrink_axis_mask")?) == (0, 0)
        && (end.len(), steps.len()) == (begin.len(), begin.len())
        && steps.iter().all(|&step| step == 1);
    let bound = |open: i64, at: &[i64], limit| if open >> last & 1 == 1 { limit } else { at[last] };
    is_plain.then(|| Cut::Slice {
        rank,
        begin: bound(open_begin, begin, 0),
        end: bound(open_end, end, i64::MAX),
    })
}
