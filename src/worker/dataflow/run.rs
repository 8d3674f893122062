//! One run of a dataflow graph.

use futures::stream::FuturesUnordered;
use futures::{FutureExt, StreamExt};

use super::frames::{Completed, Frames, Ready};
use super::{Dataflow, VertexKind};
use crate::device::Device;
use crate::error::{Error, Result, ensure, error};
use crate::graph::Flow;
use crate::tensor::{DType, Tensor};
use crate::worker::context::ClientContext;
use crate::worker::rendezvous::Value;

impl Dataflow {
    pub async fn run(
        &self,
        context: &ClientContext,
        device: &Device,
        step: i64,
        arguments: Vec<Tensor>,
    ) -> Result<Vec<Tensor>> {
        let given = arguments.len();
        ensure!(given == self.arguments, "it takes {} arguments, not {given}", self.arguments);
        let (mut frames, mut running) = (Frames::new(self), FuturesUnordered::new());
        let mut results = vec![None; self.results];
        loop {
            // A loop whose nodes all run here would otherwise never let go of the thread.
            tokio::task::coop::consume_budget().await;
            let Some(Ready { vertex, at, mut inputs, is_dead }) = frames.ready.pop_front() else {
                let Some((at, completed)) = running.next().await.transpose()? else { break };
                frames.finish(at, completed)?;
                continue;
            };
            let (kind, frame_iter) = (&self.vertices[vertex].kind, frames.frame_iter(at));
            let locate = move |error: Error| {
                error.within(format_args!("node {:?}", self.vertices[vertex].name))
            };
            let is_dead = is_dead && !matches!(kind, VertexKind::Trigger);
            let completed = move |outputs: Vec<Value>| (at, Completed { vertex, outputs, is_dead });
            let outputs = match kind {
                // Both ends of an edge run even when dead, which is how the other task learns that
                // the value is dead.
                VertexKind::Send(edge) => {
                    edge.send(
                        context,
                        device,
                        step,
                        frame_iter,
                        inputs.remove(0).filter(|_| !is_dead),
                    )
                    .map_err(locate)?;
                    Vec::new()
                }
                VertexKind::Receive(edge) => {
                    let value = edge.receive(context, device, step, frame_iter);
                    running.push(
                        value
                            .map(move |value| {
                                value.map(|value| completed(vec![value])).map_err(locate)
                            })
                            .boxed(),
                    );
                    continue;
                }
                _ if is_dead => Vec::new(),
                VertexKind::Compute(function) => {
                    let call = function.call_positional(inputs.into_iter().flatten());
                    running.push(
                        call.map(move |outputs| {
                            Ok(completed(outputs?.into_vec().into_iter().map(Some).collect()))
                        })
                        .boxed(),
                    );
                    continue;
                }
                VertexKind::Argument(index) => vec![Some(arguments[*index].clone())],
                VertexKind::Result(index) => {
                    results[*index] = inputs.pop().flatten();
                    Vec::new()
                }
                VertexKind::Constant(value) => vec![Some(value.clone())],
                VertexKind::Switch(count) => switch(inputs, *count).map_err(locate)?,
                VertexKind::Merge => {
                    let live = inputs.iter().position(Option::is_some).unwrap_or(0);
                    vec![inputs.swap_remove(live), Some(Tensor::scalar(live as i32))]
                }
                VertexKind::Forward
                | VertexKind::Trigger
                | VertexKind::Enter(_)
                | VertexKind::Exit
                | VertexKind::NextIteration => inputs,
            };
            frames.finish(at, completed(outputs).1)?;
        }
        let missing = |index| {
            error!(
                InvalidArgument,
                "result {index} was never computed, or is on a branch that was not taken"
            )
        };
        results
            .into_iter()
            .enumerate()
            .map(|(index, result)| result.ok_or_else(|| missing(index)))
            .collect()
    }
}

/// Sends a value one of `count` ways, by a predicate or an index. The other outputs are dead.
fn switch(mut inputs: Vec<Value>, count: usize) -> Result<Vec<Value>> {
    let selector = inputs.pop().flatten().unwrap_or_default();
    ensure!(selector.rank() == 0, "the predicate must be a scalar, not {}", selector.summary());
    let way = match selector.dtype() {
        DType::Bool => usize::from(selector.words::<bool>()[0]),
        _ => Flow::Case.choose(&selector, count)?,
    };
    Ok((0..count).map(|output| if output == way { inputs.pop().flatten() } else { None }).collect())
}
