//! The pair of `_Send` and `_Recv` functions that copy a tensor from one worker to another.
//!
//! As an op by itself, `_Recv` holds a thread of the pool with which a stock worker also serves its
//! peers, so workers that fetch from each other can run out of threads. Inside a function, `_Recv`
//! holds no thread.

use std::collections::HashMap;
use std::sync::Arc;

use prost::Message;
use tokio::sync::Mutex;

use super::value::typed;
use super::{FUNCTION_PREFIX, Session};
use crate::error::Result;
use crate::graph::encode_dtype;
use crate::proto::eager::*;
use crate::proto::{ArgDef, AttrKind, AttrValue, FunctionDef, NodeDef, OpDef};
use crate::tensor::DType;

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub enum CopyEnd {
    Sender,
    Receiver,
}

/// Identifies a copy function on one worker.
#[derive(PartialEq, Eq, Hash)]
struct CopyKey {
    end: CopyEnd,
    peer_device: String,
    dtype: DType,
}

struct CopyFunction {
    name: String,
    /// The incarnation of the sending device, which the function's attributes spell out.
    sender_incarnation: u64,
}

/// The copy functions that are registered on a worker.
#[derive(Default)]
pub struct CopyFunctions(Mutex<HashMap<CopyKey, CopyFunction>>);

/// One copy of a tensor between two workers. The step id tells it from other copies on the same
/// route.
pub struct TensorCopy<'a> {
    pub from: &'a Arc<Session>,
    pub to: &'a Arc<Session>,
    pub dtype: DType,
    pub step: i64,
}

impl TensorCopy<'_> {
    /// Runs one end's function as the operation `id`.
    pub async fn run(&self, end: CopyEnd, id: i64, op_inputs: Vec<Input>) -> Result<()> {
        let (session, _) = self.sessions(end);
        let operation = Operation {
            id,
            name: self.function(end).await?,
            device: session.host_cpu.name.clone(),
            is_component_function: true,
            is_function: true,
            func_step_id: self.step,
            op_inputs,
            attrs: Default::default(),
        };
        let (context_id, operation) = (session.cluster.context, Some(operation));
        let output_num = Vec::from_iter((end == CopyEnd::Receiver).then_some(0));
        let request = RunComponentRequest { context_id, operation, output_num };
        session.run_component(request).await.map(drop)
    }

    /// Returns the session of this end, and the session of the other end.
    fn sessions(&self, end: CopyEnd) -> (&Arc<Session>, &Arc<Session>) {
        if end == CopyEnd::Sender { (self.from, self.to) } else { (self.to, self.from) }
    }

    /// Returns the name of one end's function, and registers the function unless the worker has it.
    async fn function(&self, end: CopyEnd) -> Result<String> {
        let ((session, other), incarnation) = (self.sessions(end), self.from.host_cpu.incarnation);
        let key = CopyKey { end, peer_device: other.host_cpu.name.clone(), dtype: self.dtype };
        let mut known = session.routes.copy_functions.0.lock().await;
        if let Some(function) =
            known.get(&key).filter(|known| known.sender_incarnation == incarnation)
        {
            return Ok(function.name.clone());
        }
        let name = format!("{FUNCTION_PREFIX}{}", session.cluster.new_id());
        let function_def = self.define(end, &name).encode_to_vec().into();
        let item = RegisterFunctionOp { function_def, is_component_function: true, library: None };
        session.enqueue(vec![Item::RegisterFunction(item)]).await?;
        let function = CopyFunction { name: name.clone(), sender_incarnation: incarnation };
        if let Some(CopyFunction { name: function_name, .. }) = known.insert(key, function) {
            session.clean_up_if_present(vec![Item::RemoveFunction(RemoveFunctionOp {
                function_name,
            })]);
        }
        Ok(name)
    }

    fn define(&self, end: CopyEnd, name: &str) -> FunctionDef {
        let (sender, text) = (&self.from.host_cpu, |text: &str| AttrKind::Bytes(text.into()));
        let (op, dtype_name) =
            if end == CopyEnd::Sender { ("_Send", "T") } else { ("_Recv", "tensor_type") };
        let attrs = [
            (dtype_name, typed(self.dtype)),
            ("tensor_name", text("copy")),
            ("send_device", text(&sender.name)),
            ("send_device_incarnation", AttrKind::Int(sender.incarnation as i64)),
            ("recv_device", text(&self.to.host_cpu.name)),
            ("client_terminated", AttrKind::Bool(false)),
        ];
        let attr =
            attrs.map(|(name, value)| (name.into(), AttrValue { value: Some(value) })).into();
        let mut node = NodeDef { name: "carry".into(), op: op.into(), attr, ..NodeDef::default() };
        let mut signature = OpDef { name: name.into(), is_stateful: true, ..OpDef::default() };
        let mut function = FunctionDef::default();
        let arg = ArgDef { name: "x".into(), dtype: encode_dtype(self.dtype), ..ArgDef::default() };
        if end == CopyEnd::Sender {
            node.input.push(arg.name.clone());
            signature.input_arg.push(arg);
            signature.control_output.push(node.name.clone());
            function.control_ret.insert(node.name.clone(), node.name.clone());
        } else {
            function.ret.insert(arg.name.clone(), format!("{}:tensor:0", node.name));
            signature.output_arg.push(arg);
        }
        FunctionDef { signature: Some(signature), node_def: vec![node], ..function }
    }
}
