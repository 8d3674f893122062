//! The stages that make a dataset of each element of their source.

use std::rc::Rc;

use indexmap::IndexMap;

use super::dataset::Dataset;
use super::steps::Step;
use super::writer::{Value, Writer};
use crate::error::{Result, bail, error};
use crate::graph::{Attr, Node, Stage, encode_dtype};
use crate::tensor::{DType, PartialShape};

/// The dataset of one element.
struct Inner<'a> {
    dataset: Rc<Dataset<'a>>,
    /// Those of its tensors that come from the element, and so must be kept with its state.
    kept: IndexMap<Value, DType>,
}

impl<'a> Writer<'a> {
    /// The state is whether an inner dataset is under way, and an optional that wraps its tensors. Their
    /// number and dtypes are not known until the function has been written.
    pub fn next_nested(&mut self, dataset: &Dataset<'a>, state: &[Value]) -> Result<Step> {
        let starts = self.scalar(true);
        self.step_until(starts, (dataset, state), &mut |writer, last| {
            let (first_frame, mut inner) = (writer.frames_opened, None);
            let needs_another = writer.not(last.state[0]);
            let state = writer.branch(needs_another, &last.state, &mut |writer| {
                let step = writer.next(dataset.source(), &last.state[2..])?;
                let wrapped = writer.branch(step.found, &last.state[1..2], &mut |writer| {
                    let dataset = writer.inner(dataset, &step.element)?;
                    let mut kept = IndexMap::new();
                    dataset.map_values(&mut |value, dtype| {
                        kept.extend((value.frame >= first_frame).then_some((value, dtype)));
                        value
                    })?;
                    let values =
                        Vec::from_iter(kept.keys().copied().chain(writer.start(&dataset)?));
                    inner = Some(Inner { dataset, kept });
                    Ok(vec![writer.op("OptionalFromValue", &values)])
                })?;
                Ok([vec![step.found], wrapped, step.state].concat())
            })?;
            let inner = inner.ok_or_else(|| error!(Internal, "a branch was not written"))?;
            let step = writer.step_if(state[0], (dataset, &state), &mut |writer| {
                let step = writer.next_wrapped(&inner, state[1])?;
                Ok(Step { state: [&[step.found], &step.state[..], &state[2..]].concat(), ..step })
            })?;
            Ok((writer.op("NotEqual", &[state[0], step.found]), step))
        })
    }

    fn inner(&mut self, dataset: &Dataset<'a>, element: &[Value]) -> Result<Rc<Dataset<'a>>> {
        // An element may be a part of the source's state, which moves on. A copy is kept instead.
        let element = Vec::from_iter(element.iter().map(|&value| self.op("Identity", &[value])));
        if dataset.stage == Stage::Unbatch {
            return Ok(dataset.parts(Stage::Slices, element, dataset.types.clone()));
        }
        let arguments = [dataset.source().items(&element), dataset.captured.clone()].concat();
        match &self.copy(&dataset.node.bodies[0], arguments)?[..] {
            [result] => self.dataset(result),
            _ => bail!(
                InvalidArgument,
                "the function of {} must give one dataset",
                dataset.node.describe()
            ),
        }
    }

    /// Takes a step whose state is wrapped before and after.
    fn next_wrapped(&mut self, inner: &Inner<'a>, wrapped: Value) -> Result<Step> {
        let dtypes = inner.kept.values().copied().chain(inner.dataset.state());
        let dtypes = Vec::from_iter(dtypes.map(|dtype| Attr::Type(encode_dtype(dtype))));
        let mut unwrap = Node { outputs: dtypes.len(), ..self.node("OptionalGetValue") };
        let shapes = vec![Attr::Shape(PartialShape::default()); dtypes.len()];
        unwrap.attrs.set("output_types", Attr::List(dtypes));
        unwrap.attrs.set("output_shapes", Attr::List(shapes));
        let (_, values) = self.add(unwrap, &[wrapped]);
        let (kept, state) = values.split_at(inner.kept.len());
        let restore = &mut |value, _| inner.kept.get_index_of(&value).map_or(value, |at| kept[at]);
        let step = self.next(&inner.dataset.map_values(restore)?, state)?;
        Ok(Step {
            state: vec![self.op("OptionalFromValue", &[kept, &step.state].concat())],
            ..step
        })
    }
}
