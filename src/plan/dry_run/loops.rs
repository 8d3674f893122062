//! Makes a dry run of a loop: iteration by iteration at first, and then by extrapolating the loop's
//! counters.

use super::kernel::Value;
use super::stage::Stage;
use super::{Values, Walker};
use crate::graph::{Port, is_true};
use crate::plan::workload::TaskId;
use crate::tensor::Tensor;

/// How many iterations are followed before the rest are extrapolated.
const ITERATIONS_FOLLOWED: u64 = 128;
/// After this many nodes, loops are followed no further than it takes to see their counters move,
/// and after twice as many, hardly at all.
const STEPS: usize = 50_000;
/// A loop with more iterations than 2 to this power counts as endless.
const MAX_DOUBLINGS: u32 = 40;

/// A loop's task, with its condition and its body.
type Repeated<'a> = (TaskId, &'a [Stage]);

/// For each variable of a loop, what an iteration adds to the variable if it is a counter.
type Strides = Vec<Option<i64>>;

#[derive(Clone, Copy, PartialEq)]
enum Verdict {
    Stop,
    Go,
    /// The loop goes on unless an unknown value stops it.
    MayGo,
    Unknown,
}

fn verdict(condition: &Stage, values: &Values, port: Port) -> Verdict {
    if let Some(holds) = values.get(&port).and_then(Value::exact).and_then(|it| is_true(it).ok()) {
        return if holds { Verdict::Go } else { Verdict::Stop };
    }
    // TensorFlow's loops compare their counter with a limit, and join that to the user's condition.
    let node = &condition.graph.nodes[port.node];
    let known = |input: &Port| is_true(values.get(input)?.exact()?).ok();
    let terms = node.inputs.iter().flat_map(|input| {
        let inner = &condition.graph.nodes[input.node];
        inner.inputs.iter().filter(|_| inner.op == "LogicalAnd").chain([input])
    });
    match terms.filter_map(known).min().filter(|_| node.op == "LogicalAnd") {
        Some(true) => Verdict::MayGo,
        Some(false) => Verdict::Stop,
        None => Verdict::Unknown,
    }
}

fn counter(value: &Value) -> Option<i64> {
    value.exact().filter(|tensor| tensor.rank() == 0)?.integer().ok()
}

/// The variables after that many more iterations, or `None` if a counter would overflow.
fn advanced(variables: &[Value], strides: &Strides, iterations: u64) -> Option<Vec<Value>> {
    let each = |(value, stride): (&Value, &Option<i64>)| {
        let Some(((now, stride), like)) = counter(value).zip(*stride).zip(value.tensor()) else {
            return Some(value.clone().into_shape_only());
        };
        let later = now.checked_add(stride.checked_mul(iterations as i64)?)?;
        let tensor = Tensor::scalar(later).cast(like.dtype()).ok()?;
        (tensor.integer().ok()? == later).then_some(Value::Exact(tensor))
    };
    variables.iter().zip(strides).map(each).collect()
}

impl Walker<'_> {
    pub fn repeat(&mut self, it: Repeated, mut variables: Vec<Value>, times: f64) -> Vec<Value> {
        const UNKNOWN: &str = "how many iterations it takes is not known";
        let (task, mut iterations, mut strides) = (it.0, 0, Strides::new());
        let (mut is_steady, mut may_end_sooner) = (false, false);
        loop {
            match self.test(it, variables.clone(), times) {
                Verdict::Stop => break,
                Verdict::Go => {}
                Verdict::MayGo => may_end_sooner = true,
                Verdict::Unknown => {
                    self.doubt(task, format!("{UNKNOWN}; it counts as {}", iterations + 1));
                    let last = self.iterate(it, variables, times);
                    return last.into_iter().map(Value::into_shape_only).collect();
                }
            }
            let is_tired = iterations >= if self.steps < STEPS { ITERATIONS_FOLLOWED } else { 2 };
            let is_exhausted = iterations >= 2 && self.steps > 2 * STEPS;
            if (is_tired && is_steady) || is_exhausted {
                let Some(left) = self.iterations_left(it, &variables, &strides) else {
                    self.doubt(task, format!("{UNKNOWN}; it counts as {iterations}"));
                    return variables.into_iter().map(Value::into_shape_only).collect();
                };
                if !is_steady {
                    self.doubt(
                        task,
                        format!("its iterations differ, and all after {iterations} count alike"),
                    );
                }
                iterations += left;
                let last = advanced(&variables, &strides, left - 1).unwrap_or(variables);
                self.test(it, last.clone(), times * left as f64);
                variables = self.iterate(it, last, times * left as f64);
                break;
            }
            let outline =
                |value: &Value| (counter(value), value.tensor().map(|it| it.shape().to_vec()));
            let before: Vec<_> = variables.iter().map(outline).collect();
            (variables, iterations) = (self.iterate(it, variables, times), iterations + 1);
            let after: Vec<_> = variables.iter().map(outline).collect();
            let pairs = || before.iter().zip(&after);
            let latest = pairs().map(|(before, after)| after.0?.checked_sub(before.0?));
            let keep = |(index, stride)| {
                strides.get(index).is_none_or(|known| *known == stride).then_some(stride)?
            };
            strides = latest.enumerate().map(keep).collect();
            is_steady = pairs().all(|(before, after)| before.1 == after.1);
        }
        if may_end_sooner {
            self.doubt(
                task,
                format!("it may end before its limit; it counts as all {iterations} iterations"),
            );
            return variables.into_iter().map(Value::into_shape_only).collect();
        }
        variables
    }

    fn test(&mut self, it: Repeated, variables: Vec<Value>, times: f64) -> Verdict {
        let (values, condition) = (self.enter(it, 0, variables, times), &it.1[0]);
        verdict(condition, &values, condition.graph.results[0])
    }

    fn iterate(&mut self, it: Repeated, variables: Vec<Value>, times: f64) -> Vec<Value> {
        it.1[1].results(self.enter(it, 1, variables, times))
    }

    /// Searches for the first iteration at which the condition fails. The condition holds now.
    fn iterations_left(
        &mut self,
        it: Repeated,
        variables: &[Value],
        strides: &Strides,
    ) -> Option<u64> {
        // These trials are no part of a run, and must not count in the workload.
        let inside = self.workload.tasks[it.0].inside.clone();
        let saved = self.workload.tasks[inside.clone()].to_vec();
        let mut ask =
            |iterations| Some(self.test(it, advanced(variables, strides, iterations)?, 0.0));
        let goes = |verdict| matches!(verdict, Some(Verdict::Go | Verdict::MayGo));
        let beyond = (0..=MAX_DOUBLINGS)
            .map(|power| 1u64 << power)
            .find(|&iterations| !goes(ask(iterations)));
        let left = beyond.and_then(|mut beyond| {
            let mut within = beyond / 2;
            while beyond - within > 1 {
                let middle = within.midpoint(beyond);
                *(if goes(ask(middle)) { &mut within } else { &mut beyond }) = middle;
            }
            (ask(beyond) == Some(Verdict::Stop)).then_some(beyond)
        });
        self.workload.tasks[inside].clone_from_slice(&saved);
        left
    }
}
