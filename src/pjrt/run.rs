//! One run of a segment: its compiled clusters, and between them any node that has to run by
//! itself.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use futures::FutureExt;
use futures::future::{BoxFuture, join, join_all, try_join_all};

use super::block::{Block, Frame};
use super::cluster::{ClusterCache, CompiledCluster};
use super::engine::{Engine, RunValue};
use super::ffi::Type;
use super::lower::{Feed, ValueSource, is_size_like, stack_items};
use super::thread::CallerWatch;
use crate::error::{Error, Result, bail, ensure};
use crate::graph::{Flow, Node, NodeId, Port, is_true};
use crate::tensor::Tensor;

pub struct SegmentRun {
    pub engine: Arc<Engine>,
    pub cache: Arc<ClusterCache>,
    pub caller: CallerWatch,
}

/// Which of a block's results the host will want.
#[derive(Clone, Copy)]
enum Fetch {
    All,
    /// A later segment may need small integers on the host to know its shapes.
    Sizes,
    Nothing,
}

impl Fetch {
    fn includes(self, Type { dtype, shape }: &Type) -> bool {
        match self {
            Self::All => true,
            Self::Sizes => is_size_like(*dtype, shape),
            Self::Nothing => false,
        }
    }
}

impl SegmentRun {
    pub async fn segment(
        self,
        block: Arc<Block>,
        arguments: Vec<Tensor>,
        keeps_results: bool,
    ) -> Result<Vec<Tensor>> {
        let (arguments, fetch) = (
            arguments.into_iter().map(RunValue::of).collect(),
            if keeps_results { Fetch::Sizes } else { Fetch::All },
        );
        let results = self.block(&block, arguments, fetch).await?;
        let present = |result: RunValue| async move {
            let stays = !fetch.includes(&result.array_type());
            if stays { Ok(result.into_tensor()) } else { result.into_host().await }
        };
        try_join_all(results.into_iter().map(present)).await
    }

    fn block<'a>(
        &'a self,
        block: &'a Arc<Block>,
        arguments: Vec<RunValue>,
        fetch: Fetch,
    ) -> BoxFuture<'a, Result<Vec<RunValue>>> {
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
                next = cluster.trace.end;
                // A result that a later node reads stays, since that node may run on the device.
                let is_wanted = |port: Port, array_type: &Type| {
                    next == graph.nodes.len()
                        && graph.results.contains(&port)
                        && fetch.includes(array_type)
                };
                self.execute(&cluster, &mut frame, &is_wanted).await?;
                if cluster.trace.is_stuck {
                    self.run_alone(block, next, &mut frame).await?;
                    next += 1;
                }
                frame.retain(|&port, _| block.is_needed_from(next, port));
            }
            Ok(graph.results.iter().map(|&port| read(block, &frame, port)).collect())
        };
        run.boxed()
    }

    /// The copies of the wanted values are asked for with the program, so the host waits only once.
    async fn execute(
        &self,
        CompiledCluster { trace, program }: &CompiledCluster,
        frame: &mut Frame,
        is_wanted: &(dyn Fn(Port, &Type) -> bool + Sync),
    ) -> Result<()> {
        let (engine, mut results) = (&self.engine, Vec::new());
        if let Some(program) = program {
            let _permit = engine.execution_permits.acquire().await;
            self.caller.check()?;
            let feed = |feed: &Feed| match feed {
                Feed::Fixed(operand) => engine.place(operand),
                Feed::Live(port) => engine.place(&frame[port]),
                Feed::Items(port) => engine.upload(&stack_items(&frame[port])?),
            };
            let arguments = trace.feeds.iter().map(feed).collect::<Result<Vec<_>>>()?;
            let (arrays, done) = engine.launch(program, &arguments)?;
            let mut wanted = vec![false; arrays.len()];
            for (port, source) in &trace.values {
                match *source {
                    ValueSource::Result(at) => {
                        wanted[at] = is_wanted(*port, &arrays[at].array_type)
                    }
                    ValueSource::List(ref recipe) => {
                        recipe.items.into_iter().for_each(|at| wanted[at] = true)
                    }
                    ValueSource::Fixed(_) | ValueSource::Live(_) => {}
                }
            }
            wanted.last_mut().into_iter().for_each(|fault| *fault |= !trace.checks.is_empty());
            let copy = |(array, is_wanted)| async move {
                let value = RunValue::Device(array);
                if is_wanted { value.into_host().await.map(RunValue::Host) } else { Ok(value) }
            };
            let (copies, done) =
                join(join_all(arrays.into_iter().zip(wanted).map(copy)), done).await;
            results = done.and_then(|()| copies.into_iter().collect())?;
        }
        if let Some(fault) = results.pop_if(|_| !trace.checks.is_empty())
            && let Some(message) = trace.checks.get(fault.into_host().await?.integer()? as usize)
        {
            bail!(InvalidArgument, "{message}");
        }
        for (port, origin) in &trace.values {
            let value = match origin {
                ValueSource::Fixed(operand) => operand.clone(),
                ValueSource::Live(port) => frame[port].clone(),
                ValueSource::Result(index) => results[*index].clone(),
                ValueSource::List(recipe) => {
                    let items = match recipe.items {
                        Some(index) => Some(results[index].clone().into_host().await?),
                        None => None,
                    };
                    let (node, inputs) = recipe.instructions(items);
                    RunValue::Host(
                        engine.host.run(node, inputs, self.caller.clone()).await?.remove(0),
                    )
                }
            };
            frame.insert(*port, value);
        }
        Ok(())
    }

    /// Runs a node that could not be lowered for these inputs. If the inputs are invalid, the
    /// node's kernel reports the error.
    async fn run_alone(&self, block: &Block, id: NodeId, frame: &mut Frame) -> Result<()> {
        let node = &block.graph.nodes[id];
        let inputs = Vec::from_iter(node.inputs.iter().map(|&port| read(block, frame, port)));
        // A list that nothing else holds is changed in place.
        frame.retain(|&port, _| block.is_needed_from(id + 1, port));
        let outputs = match Flow::of(&node.op) {
            Some(flow) => self.run_flow(flow, node, block.bodies(id), inputs).await?,
            None => self.on_host(node, inputs).await?,
        };
        frame.extend((0..).map(|index| Port { node: id, index }).zip(outputs));
        Ok(())
    }

    async fn on_host(&self, node: &Node, inputs: Vec<RunValue>) -> Result<Vec<RunValue>> {
        self.engine.counters.host_ops.fetch_add(1, Relaxed);
        let types = Vec::from_iter(inputs.iter().map(RunValue::array_type));
        let inputs = try_join_all(inputs.into_iter().map(RunValue::into_host)).await?;
        let outputs = self.engine.host.run(node.clone(), inputs, self.caller.clone());
        let outputs = outputs.await.map_err(|error| {
            let types = Vec::from_iter(types.iter().map(|input| format!("{input:?}")));
            error.within(format_args!("{}, with inputs {}", node.describe(), types.join(", ")))
        })?;
        Ok(outputs.into_iter().map(RunValue::Host).collect())
    }

    /// Runs a loop, branch or call from the host. Each body is a program of its own, so shapes may
    /// change, and the run can stop at any iteration.
    async fn run_flow(
        &self,
        flow: Flow,
        node: &Node,
        bodies: &[Arc<Block>],
        mut values: Vec<RunValue>,
    ) -> Result<Vec<RunValue>> {
        let locate = |error: Error| error.within(node.describe());
        let body = match flow {
            Flow::Call => 0,
            Flow::If | Flow::Case => {
                flow.choose(&values.remove(0).into_host().await?, bodies.len()).map_err(locate)?
            }
            Flow::While => loop {
                let predicate = self.block(&bodies[0], values.clone(), Fetch::All).await?.remove(0);
                if !is_true(&predicate.into_host().await?).map_err(locate)? {
                    return Ok(values);
                }
                values = self.block(&bodies[1], values, Fetch::Nothing).await?;
                // Short programs end without waiting, and other runs share this thread.
                tokio::task::yield_now().await;
            },
        };
        self.block(&bodies[body], values, Fetch::Nothing).await
    }
}

fn read(block: &Block, frame: &Frame, port: Port) -> RunValue {
    block.constant(port).unwrap_or_else(|| frame[&port].clone())
}
