//! The pair of functions that carry a tensor from one worker to another.
//!
//! As an op by itself, `_Recv` holds a thread of the pool with which a stock worker also serves its peers,
//! so workers that fetch from each other can run out of them. In a function it holds none.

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
pub enum End {
    Sender,
    Receiver,
}

/// The end, the name of the device at the other one, and what they carry.
type Key = (End, String, DType);

/// The functions that a worker has: each one's name, with the sender's incarnation that it spells out.
#[derive(Default)]
pub struct Couriers(Mutex<HashMap<Key, (u64, String)>>);

/// The way of a tensor. Its step tells it from all others that go the same way.
pub struct Trip<'a> {
    pub from: &'a Arc<Session>,
    pub to: &'a Arc<Session>,
    pub dtype: DType,
    pub step: i64,
}

impl Trip<'_> {
    /// Runs one end's function as the operation `id`.
    pub async fn run(&self, end: End, id: i64, op_inputs: Vec<Input>) -> Result<()> {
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
        let (context_id, operation) = (session.roster.context, Some(operation));
        let output_num = Vec::from_iter((end == End::Receiver).then_some(0));
        let request = RunComponentRequest { context_id, operation, output_num };
        session.run_component(request).await.map(drop)
    }

    /// That of this end, and that of the other.
    fn sessions(&self, end: End) -> (&Arc<Session>, &Arc<Session>) {
        if end == End::Sender { (self.from, self.to) } else { (self.to, self.from) }
    }

    /// Registers it, unless the worker has it.
    async fn function(&self, end: End) -> Result<String> {
        let ((session, other), incarnation) = (self.sessions(end), self.from.host_cpu.incarnation);
        let key = (end, other.host_cpu.name.clone(), self.dtype);
        let mut known = session.routes.couriers.0.lock().await;
        if let Some((_, name)) = known.get(&key).filter(|(sender, _)| *sender == incarnation) {
            return Ok(name.clone());
        }
        let name = format!("{FUNCTION_PREFIX}{}", session.roster.new_id());
        let function_def = self.define(end, &name).encode_to_vec().into();
        let item = RegisterFunctionOp { function_def, is_component_function: true, library: None };
        session.enqueue(vec![Item::RegisterFunction(item)]).await?;
        if let Some((_, function_name)) = known.insert(key, (incarnation, name.clone())) {
            session.tidy_if_there(vec![Item::RemoveFunction(RemoveFunctionOp { function_name })]);
        }
        Ok(name)
    }

    fn define(&self, end: End, name: &str) -> FunctionDef {
        let (sender, text) = (&self.from.host_cpu, |text: &str| AttrKind::Bytes(text.into()));
        let (op, dtype_name) =
            if end == End::Sender { ("_Send", "T") } else { ("_Recv", "tensor_type") };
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
        if end == End::Sender {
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
