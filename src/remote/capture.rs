//! Captures: the variables, tables and weights of a segment, which live on the worker between runs.
//! Each capture becomes one more argument of the segment's function.

use std::collections::HashMap;
use std::sync::Arc;

use futures::executor::block_on;
use uuid::Uuid;

use super::Session;
use super::value::RemoteValue;
use crate::device::Device;
use crate::error::{Result, error};
use crate::graph::{Attr, Graph, Node};
use crate::tensor::{DType, Tensor, Variable};

/// A smaller constant stays in its function, where the worker can fold it.
const MIN_UPLOAD_BYTES: usize = 1 << 10;
const OP: &str = "_Capture";

pub enum Capture {
    /// The cell gets a new handle each time that the variable is set.
    Variable(Arc<Variable>),
    Constant(Arc<RemoteValue>),
}

impl Capture {
    pub fn value(&self) -> Result<Arc<RemoteValue>> {
        match self {
            Self::Constant(value) => Ok(value.clone()),
            Self::Variable(cell) => {
                cell.get().as_ref().and_then(RemoteValue::of).ok_or_else(|| {
                    error!(FailedPrecondition, "variable {:?} has no value", cell.name)
                })
            }
        }
    }

    pub fn dtype(&self) -> DType {
        if let Self::Constant(value) = self { value.dtype } else { DType::Resource }
    }
}

/// Returns the index of the capture that a node stands for.
pub fn index_of(node: &Node) -> Option<usize> {
    if node.op == OP { node.attrs.get("index").ok() } else { None }
}

/// Takes the variables, tables and weights out of a graph, in that order. This blocks while they are
/// sent.
pub fn take_captures(
    graph: &mut Graph,
    session: &Arc<Session>,
    device: &Device,
    model: Uuid,
) -> Result<Vec<Capture>> {
    let (mut captures, mut positions, mut outcome) = (Vec::new(), HashMap::new(), Ok(()));
    let name = Arc::from(device.info().full_name());
    for takes_resources in [true, false] {
        let mut take = |node: &mut Node| {
            let is_wanted = |value: &&Tensor| match value.dtype() {
                DType::Resource => takes_resources,
                _ => !takes_resources && value.footprint() >= MIN_UPLOAD_BYTES,
            };
            let (address, capture) = if let Some(variable) = node.variable() {
                let cell = device.resources().variable(node.container(), &variable, model)?;
                (Arc::as_ptr(&cell).addr(), Capture::Variable(cell))
            } else if let Some(value) = node.value().filter(is_wanted) {
                let value = block_on(session.constant(&name, value));
                let value = value.map_err(|error| error.within(node.describe()))?;
                (Arc::as_ptr(&value).addr(), Capture::Constant(value))
            } else {
                return Ok(());
            };
            let index = *positions.entry(address).or_insert_with(|| {
                captures.push(capture);
                captures.len() - 1
            });
            *node =
                Node { after: std::mem::take(&mut node.after), ..Node::new(&node.name, OP, &[]) };
            node.attrs.set("index", Attr::Int(index as i64));
            Ok(())
        };
        graph.visit_mut(&mut |node| outcome = outcome.clone().and_then(|()| take(node)));
    }
    outcome.map(|()| captures)
}
