//! Starts an iterator over a dataset, and takes one element from it.
//!
//! A stage's state is its own tensors, then the states of its sources. Each stage writes the step of a
//! source only once, so the graph grows with the number of stages. A stage that has ended stays ended.

use super::dataset::{Dataset, MAX_STAGES, items};
use super::writer::{Iteration, Value, Writer};
use crate::error::{Result, ensure};
use crate::graph::Stage;
use crate::tensor::{DType, Tensor};

/// The outcome of asking for one element.
#[derive(Clone)]
pub struct Step {
    pub found: Value,
    /// If none was found, these are stand-ins of the right dtypes.
    pub element: Vec<Value>,
    pub state: Vec<Value>,
}

impl Step {
    pub fn values(&self) -> Vec<Value> {
        [&[self.found], &self.element[..], &self.state].concat()
    }

    /// A step like this one, made of other values.
    fn with_values(&self, values: &[Value]) -> Self {
        let (element, state) = values[1..].split_at(self.element.len());
        Self { found: values[0], element: element.to_vec(), state: state.to_vec() }
    }

    /// Puts a stage's own state before that of its source.
    pub fn under(self, own: &[Value]) -> Self {
        Self { state: [own, &self.state].concat(), ..self }
    }
}

impl<'a> Writer<'a> {
    pub fn start(&mut self, dataset: &Dataset<'a>) -> Result<Vec<Value>> {
        let (outer, settings) = (self.origin.replace(dataset.node), &dataset.settings);
        let mut state = match dataset.stage {
            Stage::Map | Stage::Filter | Stage::Zip => Vec::new(),
            Stage::Scan | Stage::Take | Stage::Skip => settings.clone(),
            Stage::Tensors | Stage::TakeWhile | Stage::Concatenate => vec![self.scalar(true)],
            Stage::Slices => self.start_slices(dataset),
            Stage::Listed => {
                vec![self.scalar(0), self.op("TensorListLength", settings), settings[0]]
            }
            Stage::Window => self.start_windows(dataset),
            Stage::Range => {
                let moves = self.with("NotEqual", settings[2], 0);
                self.require(moves, "the step of a range must not be zero");
                vec![settings[0]]
            }
            Stage::Batch | Stage::PaddedBatch => {
                let is_positive = self.with("Greater", settings[0], 0);
                self.require(is_positive, "the size of a batch must be positive");
                vec![is_positive]
            }
            Stage::Shard => {
                let above = self.with("GreaterEqual", settings[1], 0);
                let below = self.op("Less", &[settings[1], settings[0]]);
                let is_inside = self.and(above, below);
                self.require(is_inside, "the index of a shard must be below the number of shards");
                vec![settings[1]]
            }
            Stage::Repeat => vec![settings[0], self.scalar(false)],
            Stage::FlatMap | Stage::Unbatch => {
                vec![self.scalar(false), self.op("OptionalNone", &[])]
            }
        };
        for source in &dataset.sources {
            state.extend(self.start(source)?);
        }
        self.origin = outer;
        Ok(state)
    }

    /// The state is the next index, the number of slices, and a list of them for each component.
    fn start_slices(&mut self, dataset: &Dataset) -> Vec<Value> {
        let (any_shape, components) =
            (self.scalar(-1), dataset.settings.iter().zip(&dataset.types));
        let list =
            |(&tensor, &dtype)| self.list_op("TensorListFromTensor", dtype, &[tensor, any_shape]);
        let lists = Vec::from_iter(components.map(list));
        let len = self.op("TensorListLength", &lists[..1]);
        for &list in &lists[1..] {
            let other = self.op("TensorListLength", &[list]);
            let is_same = self.op("Equal", &[len, other]);
            self.require(is_same, "all components must have the same size along their first axis");
        }
        [vec![self.scalar(0), len], lists].concat()
    }

    pub fn stand_ins(&mut self, types: &[DType]) -> Result<Vec<Value>> {
        let stand_in = |&dtype: &DType| match dtype {
            DType::Variant => Ok(self.op("OptionalNone", &[])),
            _ => Ok(self.constant(Tensor::zeros(dtype, [])?)),
        };
        types.iter().map(stand_in).collect()
    }

    /// A step that finds nothing.
    pub fn ended(&mut self, dataset: &Dataset, state: &[Value]) -> Result<Step> {
        let element = self.stand_ins(&dataset.types)?;
        Ok(Step { found: self.scalar(false), element, state: state.to_vec() })
    }

    /// Takes the step that `then` writes if the condition holds, and otherwise finds nothing.
    pub fn step_if(
        &mut self,
        condition: Value,
        (dataset, state): (&Dataset, &[Value]),
        then: &mut dyn FnMut(&mut Self) -> Result<Step>,
    ) -> Result<Step> {
        let ended = self.ended(dataset, state)?;
        let values =
            self.branch(condition, &ended.values(), &mut |writer| Ok(then(writer)?.values()))?;
        Ok(ended.with_values(&values))
    }

    /// Takes steps if `starts` holds, until the iteration is content with one.
    pub fn step_until(
        &mut self,
        starts: Value,
        (dataset, state): (&Dataset, &[Value]),
        iteration: &mut Iteration<'_, 'a, Step>,
    ) -> Result<Step> {
        let ended = self.ended(dataset, state)?;
        let values = self.repeat(starts, &ended.values(), &mut |writer, values| {
            let (again, step) = iteration(writer, ended.with_values(&values))?;
            Ok((again, step.values()))
        })?;
        Ok(ended.with_values(&values))
    }

    pub fn next(&mut self, dataset: &Dataset<'a>, state: &[Value]) -> Result<Step> {
        self.check()?;
        ensure!(
            self.state.stages < MAX_STAGES,
            Unimplemented,
            "it has more than {MAX_STAGES} stages"
        );
        let outer = self.origin.replace(dataset.node);
        self.state.stages += 1;
        let (own, rest) = state.split_at(dataset.own_state().len());
        let step = match dataset.stage {
            Stage::Tensors => {
                let state = vec![self.scalar(false)];
                Ok(Step { found: own[0], element: dataset.settings.clone(), state })
            }
            Stage::Slices | Stage::Listed => self.next_slice(dataset, state),
            Stage::Window => self.next_window(dataset, own, rest),
            Stage::Range => Ok(self.next_number(dataset, own[0])),
            Stage::Map | Stage::Scan => self.next_mapped(dataset, own, rest),
            Stage::Filter => self.next_filtered(dataset, state),
            Stage::TakeWhile => self.step_if(own[0], (dataset, state), &mut |writer| {
                let step = writer.next(dataset.source(), rest)?;
                let found = writer.passes(dataset, &step)?;
                Ok(Step { found, ..step }.under(&[found]))
            }),
            // A negative count never comes down to zero, and so takes all.
            Stage::Take => {
                let wants_more = self.with("NotEqual", own[0], 0);
                self.step_if(wants_more, (dataset, state), &mut |writer| {
                    Ok(writer.next(dataset.source(), rest)?.under(&[writer.with("Sub", own[0], 1)]))
                })
            }
            Stage::Skip | Stage::Shard => self.next_after_skipping(dataset, state),
            Stage::Repeat => self.next_repeated(dataset, state),
            Stage::Zip => self.next_zipped(dataset, rest),
            Stage::Concatenate => self.next_concatenated(dataset, own[0], rest),
            Stage::Batch | Stage::PaddedBatch => self.next_batch(dataset, own[0], rest),
            Stage::FlatMap | Stage::Unbatch => self.next_nested(dataset, state),
        }?;
        (self.origin, self.state.stages) = (outer, self.state.stages - 1);
        let fits = step.element.len() == dataset.types.len();
        ensure!(
            fits,
            "{} gives another number of tensors than it declares",
            dataset.node.describe()
        );
        Ok(step)
    }

    fn next_slice(&mut self, dataset: &Dataset, state: &[Value]) -> Result<Step> {
        let (index, found) = (state[0], self.op("Less", &state[..2]));
        let stand_ins = self.stand_ins(&dataset.types)?;
        let mut element =
            self.branch(found, &[stand_ins, vec![index]].concat(), &mut |writer| {
                let (any_shape, one) = (writer.scalar(-1), writer.scalar(1));
                let following = writer.op("AddV2", &[index, one]);
                let item = |(&list, &dtype)| {
                    writer.list_op("TensorListGetItem", dtype, &[list, index, any_shape])
                };
                Ok(state[2..].iter().zip(&dataset.types).map(item).chain([following]).collect())
            })?;
        let state = [&element.split_off(dataset.types.len()), &state[1..]].concat();
        Ok(Step { found, element, state })
    }

    fn next_number(&mut self, dataset: &Dataset, number: Value) -> Step {
        let (stop, step) = (dataset.settings[1], dataset.settings[2]);
        let rises = self.with("Greater", step, 0);
        let is_before = |writer: &mut Self, pair: [Value; 2]| {
            let [less, greater] = ["Less", "Greater"].map(|op| writer.op(op, &pair));
            writer.select(rises, less, greater)
        };
        let (found, following) =
            (is_before(self, [number, stop]), self.op("AddV2", &[number, step]));
        // A sum that wraps around is past any end.
        let has_advanced = is_before(self, [number, following]);
        let goes_on = self.and(found, has_advanced);
        let state = vec![self.select(goes_on, following, stop)];
        let element = match dataset.types[0] {
            DType::I64 => number,
            dtype => self.cast(number, DType::I64, dtype),
        };
        Step { found, element: vec![element], state }
    }

    /// A map is a scan without a state.
    fn next_mapped(
        &mut self,
        dataset: &Dataset<'a>,
        own: &[Value],
        rest: &[Value],
    ) -> Result<Step> {
        let Step { found, element, state } = self.next(dataset.source(), rest)?;
        let unchanged = [own, &self.stand_ins(&dataset.types)?].concat();
        let mut results = self.branch(found, &unchanged, &mut |writer| {
            let arguments = [&items(own)[..], &dataset.source().items(&element), &dataset.captured];
            writer.compute(dataset.node, &arguments, unchanged.len())
        })?;
        Ok(Step { found, element: results.split_off(own.len()), state }.under(&results))
    }

    /// Whether a step found an element for which the stage's predicate holds.
    fn passes(&mut self, dataset: &Dataset<'a>, step: &Step) -> Result<Value> {
        let test = &mut |writer: &mut Self| {
            writer.compute(dataset.node, &[&dataset.items(&step.element), &dataset.captured], 1)
        };
        Ok(self.branch(step.found, &[step.found], test)?[0])
    }

    fn next_filtered(&mut self, dataset: &Dataset<'a>, state: &[Value]) -> Result<Step> {
        let starts = self.scalar(true);
        self.step_until(starts, (dataset, state), &mut |writer, last| {
            let step = writer.next(dataset.source(), &last.state)?;
            let passes = writer.passes(dataset, &step)?;
            Ok((writer.op("NotEqual", &[step.found, passes]), step))
        })
    }

    /// The state is how many elements to skip before the next. A negative count skips all.
    fn next_after_skipping(&mut self, dataset: &Dataset<'a>, state: &[Value]) -> Result<Step> {
        let gap = match dataset.stage {
            Stage::Shard => self.with("Sub", dataset.settings[0], 1),
            _ => self.scalar(0i64),
        };
        let starts = self.with("GreaterEqual", state[0], 0);
        self.step_until(starts, (dataset, state), &mut |writer, last| {
            let step = writer.next(dataset.source(), &last.state[1..])?;
            let (skips, fewer) =
                (writer.with("Greater", last.state[0], 0), writer.with("Sub", last.state[0], 1));
            Ok((writer.and(step.found, skips), step.under(&[writer.select(skips, fewer, gap)])))
        })
    }

    /// The state is the passes that are left, this one included, and whether this one has had an element.
    fn next_repeated(&mut self, dataset: &Dataset<'a>, state: &[Value]) -> Result<Step> {
        let starts = self.with("NotEqual", state[0], 0);
        self.step_until(starts, (dataset, state), &mut |writer, last| {
            let (left, has_given) = (last.state[0], last.state[1]);
            let step = writer.next(dataset.source(), &last.state[2..])?;
            // Repeating without end stops at a pass that has nothing.
            let (is_endless, has_more) =
                (writer.with("Less", left, 0), writer.with("Greater", left, 1));
            let (goes_on, has_ended) =
                (writer.select(is_endless, has_given, has_more), writer.not(step.found));
            let restarts = writer.and(has_ended, goes_on);
            let kept = [&[left, step.found], &step.state[..]].concat();
            let state = writer.branch(restarts, &kept, &mut |writer| {
                let fewer = writer.with("Sub", left, 1);
                Ok([vec![fewer, step.found], writer.start(dataset.source())?].concat())
            })?;
            Ok((restarts, Step { state, ..step }))
        })
    }

    fn next_zipped(&mut self, dataset: &Dataset<'a>, mut rest: &[Value]) -> Result<Step> {
        let mut all = Step { found: self.scalar(true), element: Vec::new(), state: Vec::new() };
        for source in &dataset.sources {
            let state;
            (state, rest) = rest.split_at(source.state().len());
            let step = self.next(source, state)?;
            all.found = self.and(all.found, step.found);
            all.element.extend(step.element);
            all.state.extend(step.state);
        }
        Ok(all)
    }

    fn next_concatenated(
        &mut self,
        dataset: &Dataset<'a>,
        is_in_first: Value,
        rest: &[Value],
    ) -> Result<Step> {
        let (first, second) = (&*dataset.sources[0], &*dataset.sources[1]);
        let (early, late) = rest.split_at(first.state().len());
        let step =
            self.step_if(is_in_first, (first, early), &mut |writer| writer.next(first, early))?;
        let (is_in_second, kept) =
            (self.not(step.found), Step { state: late.to_vec(), ..step.clone() });
        let values = self.branch(is_in_second, &kept.values(), &mut |writer| {
            Ok(writer.next(second, late)?.values())
        })?;
        Ok(kept.with_values(&values).under(&step.state).under(&[step.found]))
    }
}
