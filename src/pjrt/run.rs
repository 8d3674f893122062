//! One run of a segment: its stretches, and between them any node that has to run by itself.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use futures::FutureExt;
use futures::future::{BoxFuture, try_join_all};

use super::block::{Block, Frame};
use super::cluster::{Cache, CompiledCluster};
use super::engine::{Datum, Engine};
use super::lane::Caller;
use super::lower::{Feed, Origin, is_size_like, stack_items};
use crate::error::{Error, Result, bail, ensure};
use crate::graph::{Flow, Node, NodeId, Port, is_true};
use crate::tensor::Tensor;

pub struct Run {
    pub engine: Arc<Engine>,
    pub cache: Arc<Cache>,
    pub caller: Caller,
}

impl Run {
    pub async fn segment(
        self,
        block: Arc<Block>,
        arguments: Vec<Tensor>,
        keeps_results: bool,
    ) -> Result<Vec<Tensor>> {
        let results = self.block(&block, arguments.into_iter().map(Datum::of).collect()).await?;
        let present = |result: Datum| async move {
            let (dtype, shape) = result.dtype_and_shape();
            // A later segment may need these to know its shapes.
            let stays = keeps_results && !is_size_like(dtype, shape);
            if stays { Ok(result.into_tensor()) } else { result.bring().await }
        };
        try_join_all(results.into_iter().map(present)).await
    }

    fn block<'a>(
        &'a self,
        block: &'a Arc<Block>,
        arguments: Vec<Datum>,
    ) -> BoxFuture<'a, Result<Vec<Datum>>> {
        let graph = &block.graph;
        let run = async move {
            let (given, wanted) = (arguments.len(), graph.parameters.len());
            ensure!(given == wanted, "expected {wanted} arguments, got {given}");
            let mut frame: Frame =
                graph.parameters.iter().copied().map(Port::first).zip(arguments).collect();
            let mut next = 0;
            while next < graph.nodes.len() {
                self.caller.check()?;
                let cluster =
                    self.cache.cluster(&self.engine, &self.caller, block, next, &frame).await?;
                self.execute(&cluster, &mut frame).await?;
                next = cluster.trace.end;
                if cluster.trace.is_stuck {
                    self.alone(block, next, &mut frame).await?;
                    next += 1;
                }
                frame.retain(|&port, _| block.is_needed_from(next, port));
            }
            Ok(graph.results.iter().map(|&port| read(block, &frame, port)).collect())
        };
        run.boxed()
    }

    async fn execute(
        &self,
        CompiledCluster { trace, program }: &CompiledCluster,
        frame: &mut Frame,
    ) -> Result<()> {
        let (engine, mut results) = (&self.engine, Vec::new());
        if let Some(program) = program {
            let _turn = engine.turns.acquire().await;
            self.caller.check()?;
            let feed = |feed: &Feed| match feed {
                Feed::Fixed(datum) => engine.place(datum),
                Feed::Live(port) => engine.place(&frame[port]),
                Feed::Items(port) => engine.upload(&stack_items(&frame[port])?),
            };
            let arguments = trace.feeds.iter().map(feed).collect::<Result<Vec<_>>>()?;
            results
                .extend(engine.execute(program, &arguments).await?.into_iter().map(Datum::Device));
        }
        if let Some(fault) = results.pop_if(|_| !trace.checks.is_empty())
            && let Some(message) = trace.checks.get(fault.bring().await?.integer()? as usize)
        {
            bail!(InvalidArgument, "{message}");
        }
        for (port, origin) in &trace.values {
            let value = match origin {
                Origin::Fixed(datum) => datum.clone(),
                Origin::Live(port) => frame[port].clone(),
                Origin::Result(index) => results[*index].clone(),
                Origin::List(recipe) => {
                    let items = match recipe.items {
                        Some(index) => Some(results[index].clone().bring().await?),
                        None => None,
                    };
                    let (node, inputs) = recipe.instructions(items);
                    Datum::Host(engine.host.run(node, inputs, self.caller.clone()).await?.remove(0))
                }
            };
            frame.insert(*port, value);
        }
        Ok(())
    }

    /// Runs a node that could not be lowered for these inputs. If they are wrong, this finds out.
    async fn alone(&self, block: &Block, id: NodeId, frame: &mut Frame) -> Result<()> {
        let node = &block.graph.nodes[id];
        let inputs = Vec::from_iter(node.inputs.iter().map(|&port| read(block, frame, port)));
        // A list that nothing else holds is changed in place.
        frame.retain(|&port, _| block.is_needed_from(id + 1, port));
        let outputs = match Flow::of(&node.op) {
            Some(flow) => self.follow(flow, node, block.bodies(id), inputs).await?,
            None => self.on_host(node, inputs).await?,
        };
        frame.extend((0..).map(|index| Port { node: id, index }).zip(outputs));
        Ok(())
    }

    async fn on_host(&self, node: &Node, inputs: Vec<Datum>) -> Result<Vec<Datum>> {
        self.engine.counters.host_ops.fetch_add(1, Relaxed);
        let types = Vec::from_iter(inputs.iter().map(Datum::array_type));
        let inputs = try_join_all(inputs.into_iter().map(Datum::bring)).await?;
        let outputs = self.engine.host.run(node.clone(), inputs, self.caller.clone());
        let outputs = outputs.await.map_err(|error| {
            let types = Vec::from_iter(types.iter().map(|input| format!("{input:?}")));
            error.within(format_args!("{}, with inputs {}", node.describe(), types.join(", ")))
        })?;
        Ok(outputs.into_iter().map(Datum::Host).collect())
    }

    /// Each body is a program of its own, so shapes may change, and the run can stop at any turn.
    async fn follow(
        &self,
        flow: Flow,
        node: &Node,
        bodies: &[Arc<Block>],
        mut values: Vec<Datum>,
    ) -> Result<Vec<Datum>> {
        let locate = |error: Error| error.within(node.describe());
        let body = match flow {
            Flow::Call => 0,
            Flow::If | Flow::Case => {
                flow.choose(&values.remove(0).bring().await?, bodies.len()).map_err(locate)?
            }
            Flow::While => loop {
                let verdict = self.block(&bodies[0], values.clone()).await?.remove(0);
                if !is_true(&verdict.bring().await?).map_err(locate)? {
                    return Ok(values);
                }
                values = self.block(&bodies[1], values).await?;
                // Short programs end without waiting, and other runs share this thread.
                tokio::task::yield_now().await;
            },
        };
        self.block(&bodies[body], values).await
    }
}

fn read(block: &Block, frame: &Frame, port: Port) -> Datum {
    block.constant(port).unwrap_or_else(|| frame[&port].clone())
}
