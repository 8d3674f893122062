//! Runs the StableHLO module that a JAX export holds.

use super::block::{Block, Frame};
use super::engine::{CompiledProgram, Engine, RunValue};
use super::ffi::Type;
use super::lower::{Feed, Guard, TraceResult, ValueSource};
use crate::error::{Error, Result, choices, ensure, error};
use crate::graph::{JaxModule, Node, NodeId, Port};
use crate::tensor::Tensor;

pub fn is_module(node: &Node) -> bool {
    node.op == JaxModule::OP
}

pub fn supports(node: &Node) -> bool {
    is_module(node) && JaxModule::of(node).is_ok()
}

pub fn check_platform(engine: &Engine, node: &Node) -> Result<()> {
    if is_module(node) {
        let module = JaxModule::of(node)?;
        platform_argument(engine, &module).map_err(|error| error.within(node.describe()))?;
    }
    Ok(())
}

/// A module for several platforms takes the current platform's index as its first argument.
fn platform_argument(engine: &Engine, module: &JaxModule) -> Result<Option<Tensor>> {
    let (platform, all) = (&engine.platform, &module.platforms);
    let index = all.iter().position(|known| known.eq_ignore_ascii_case(platform));
    let index = index.or((!module.checks_platform || all.is_empty()).then_some(0)).ok_or_else(|| {
        error!(
            FailedPrecondition,
            "it was exported for {}, and this plugin's platform is {platform:?}; export it again \
             with that in `native_serialization_platforms`",
            choices(all)
        )
    })?;
    Ok((all.len() > 1).then(|| Tensor::scalar(index as i32)))
}

pub fn compile(
    engine: &Engine,
    block: &Block,
    id: NodeId,
    frame: &Frame,
) -> Result<(TraceResult, CompiledProgram)> {
    let node = &block.graph.nodes[id];
    let module = JaxModule::of(node)?;
    let mut trace = TraceResult { end: id + 1, ..TraceResult::default() };
    let fixed = |operand: RunValue| {
        let uploaded = operand.on_host().map(|tensor| engine.weight(tensor)).transpose()?;
        Ok::<_, Error>(Feed::Fixed(uploaded.map_or(operand, RunValue::Device)))
    };
    let mut given = Vec::new();
    if let Some(platform) = platform_argument(engine, &module)? {
        given.push(Type::of(&platform));
        trace.feeds.push(fixed(RunValue::Host(platform))?);
    }
    for (index, (&port, &dtype)) in node.inputs.iter().zip(&module.inputs).enumerate() {
        let constant = block.constant(port);
        let found = constant.as_ref().unwrap_or_else(|| &frame[&port]).array_type();
        ensure!(found.dtype == dtype, "input {index} must be {dtype}, not {found:?}");
        trace.guards.extend(constant.is_none().then(|| (port, Guard::Type(found.clone()))));
        trace.feeds.push(constant.map_or(Ok(Feed::Live(port)), fixed)?);
        given.push(found);
    }
    let results =
        Vec::from_iter(module.results.iter().map(|(dtype, shape)| Type::new(*dtype, shape)));
    trace.values.extend(
        (0..results.len()).map(|index| (Port { node: id, index }, ValueSource::Result(index))),
    );
    let program = engine.compile(module.bytecode, results)?;
    // A plugin may check no more than each argument's size in bytes.
    if let Some(wanted) = program.executable.parameters() {
        let wanted = Vec::from_iter(wanted.into_iter().map(|shape| shape.dimensions));
        let given = Vec::from_iter(
            given.iter().map(|it| Vec::from_iter(it.shape.iter().map(|&size| size as i64))),
        );
        ensure!(given == wanted, "it was exported for the shapes {wanted:?}, not {given:?}");
    }
    Ok((trace, program))
}
