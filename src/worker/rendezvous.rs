//! Passes tensors between tasks. The sender leaves a tensor here, and the receiver comes for it.

use std::collections::{BTreeMap, VecDeque};
use std::sync::Arc;
use std::time::Duration;

use indexmap::IndexSet;
use parking_lot::Mutex;
use tokio::sync::oneshot;

use super::context::{ClientContext, charge, held_bytes};
use crate::device::{Device, DeviceName};
use crate::error::{Error, Result, ensure, error};
use crate::graph::Attrs;
use crate::proto::AttrValue;
use crate::proto::eager::RecvTensorRequest;
use crate::tensor::{Reservation, Tensor};

/// How many requests' ids are remembered, at the least.
const RECENT_REQUESTS: usize = 1 << 14;
/// How long a peer may be silent when our client asks for its tensor, and can relay the tensor
/// itself instead.
const SILENCE_TIMEOUT: Duration = Duration::from_secs(4);
/// How long a peer may be silent when a stock client, which cannot relay, asks for its tensor.
const STOCK_SILENCE_TIMEOUT: Duration = Duration::from_secs(60);

/// `None` is a dead tensor: one from a branch that was not taken.
pub type Value = Option<Tensor>;

/// A step id, and a rendezvous key within that step.
type RendezvousKey = (i64, String);

#[derive(Default)]
pub struct Rendezvous {
    slots: Mutex<BTreeMap<RendezvousKey, RendezvousQueue>>,
    recent: Mutex<IndexSet<i64>>,
}

/// At most one of the two queues has any entries.
#[derive(Default)]
struct RendezvousQueue {
    sent: VecDeque<Sent>,
    waiting: VecDeque<oneshot::Sender<Result<Value>>>,
}

/// A tensor that waits for its receiver.
struct Sent {
    context_id: u64,
    value: Value,
    _charge: Reservation,
}

impl RendezvousQueue {
    fn is_empty(&self) -> bool {
        self.sent.is_empty() && self.waiting.is_empty()
    }
}

/// Takes a receiver that has given up out of its slot.
struct ReceiveGuard<'a> {
    rendezvous: &'a Rendezvous,
    key: RendezvousKey,
    receiver: oneshot::Receiver<Result<Value>>,
}

impl Drop for ReceiveGuard<'_> {
    fn drop(&mut self) {
        self.receiver.close();
        self.rendezvous
            .with(self.key.clone(), |slot| slot.waiting.retain(|waiter| !waiter.is_closed()));
    }
}

impl Rendezvous {
    fn with<T>(&self, key: RendezvousKey, change: impl FnOnce(&mut RendezvousQueue) -> T) -> T {
        let mut slots = self.slots.lock();
        let mut slot = slots.remove(&key).unwrap_or_default();
        let outcome = change(&mut slot);
        slots.extend((!slot.is_empty()).then_some((key, slot)));
        outcome
    }

    /// Whether no tensor is waiting for its receiver.
    pub fn is_empty(&self) -> bool {
        self.slots.lock().values().all(|slot| slot.sent.is_empty())
    }

    /// Refuses a request id that has been seen before. A request that gRPC has repeated would wait
    /// for ever for a tensor that the first request took.
    pub fn ensure_new(&self, request: i64) -> Result<()> {
        let mut recent = self.recent.lock();
        if recent.len() == 2 * RECENT_REQUESTS {
            recent.drain(..RECENT_REQUESTS);
        }
        ensure!(
            request == 0 || recent.insert(request),
            Aborted,
            "request {request} has been made before"
        );
        Ok(())
    }

    pub async fn receive(&self, step: i64, key: String) -> Result<Value> {
        let (sender, receiver) = oneshot::channel();
        let take = |slot: &mut RendezvousQueue| {
            slot.sent.pop_front().ok_or_else(|| slot.waiting.push_back(sender))
        };
        if let Ok(Sent { value, .. }) = self.with((step, key.clone()), take) {
            return Ok(value);
        }
        let mut waiter = ReceiveGuard { rendezvous: self, key: (step, key), receiver };
        (&mut waiter.receiver).await.map_err(|_| error!(Aborted, "the step has ended"))?
    }

    /// Fails the receivers that are waiting for a tensor of this step.
    pub fn abort(&self, step: i64, error: &Error) {
        let mut slots = self.slots.lock();
        let of_step = slots.range_mut((step, String::new())..).take_while(|(key, _)| key.0 == step);
        of_step
            .flat_map(|(_, slot)| slot.waiting.drain(..))
            .for_each(|waiter| drop(waiter.send(Err(error.clone()))));
    }

    /// Frees what a context has sent and nobody has taken, in one step or in all.
    pub fn forget(&self, context: u64, step: Option<i64>) {
        self.slots.lock().retain(|key, slot| {
            slot.sent.retain(|sent| {
                sent.context_id != context || step.is_some_and(|step| step != key.0)
            });
            !slot.is_empty()
        });
    }
}

/// What a `_Send` and its `_Recv` have in common.
pub struct Edge {
    name: String,
    from: DeviceName,
}

/// The id of a loop's frame, and the iteration. Outside loops both are 0.
#[derive(Clone, Copy, Default)]
pub struct FrameAndIter {
    pub frame_id: u64,
    pub iteration: u64,
}

impl Edge {
    pub fn of(attrs: &BTreeMap<String, AttrValue>) -> Result<Self> {
        let attrs = Attrs::decode(attrs, &Attrs::default());
        let (from, incarnation) =
            (attrs.get("send_device")?, attrs.get::<i64>("send_device_incarnation")?);
        let (to, tensor): (&str, &str) = (attrs.get("recv_device")?, attrs.get("tensor_name")?);
        let name = format!("{from};{:016x};{to};{tensor}", incarnation as u64);
        Ok(Self { name, from: DeviceName::parse_full(from)? })
    }

    fn key(&self, FrameAndIter { frame_id, iteration }: FrameAndIter) -> String {
        format!("{};{frame_id}:{iteration}", self.name)
    }

    pub fn send(
        &self,
        context: &ClientContext,
        device: &Device,
        step: i64,
        frame_iter: FrameAndIter,
        value: Value,
    ) -> Result<()> {
        let reservation = charge(device, self.name.len() + value.as_ref().map_or(0, held_bytes))?;
        context.env.rendezvous.with((step, self.key(frame_iter)), |slot| {
            match slot.waiting.pop_front() {
                Some(waiter) => drop(waiter.send(Ok(value))),
                None => slot.sent.push_back(Sent {
                    context_id: context.id,
                    value,
                    _charge: reservation,
                }),
            }
        });
        Ok(())
    }

    pub async fn receive(
        &self,
        context: &ClientContext,
        device: &Device,
        step: i64,
        frame_iter: FrameAndIter,
    ) -> Result<Value> {
        let env = &context.env;
        if context.task.matches(&self.from) {
            return env.rendezvous.receive(step, self.key(frame_iter)).await;
        }
        let request = RecvTensorRequest {
            step_id: step,
            rendezvous_key: self.key(frame_iter),
            request_id: 0,
        };
        let silence_timeout =
            if context.is_tensorcast { SILENCE_TIMEOUT } else { STOCK_SILENCE_TIMEOUT };
        // One reservation is for the message, and the other for the tensor until the tensor is made
        // and counted.
        let (message, tensor_memory) =
            (Arc::new(env.devices.budget().reserve(0)?), Arc::new(device.memory().reserve(0)?));
        let (peer, charges) =
            (context.peer(&self.from)?, vec![message.clone(), tensor_memory.clone()]);
        let reply = env.peers.recv_tensor(&peer, request, silence_timeout, charges).await?;
        tensor_memory.give_back();
        if reply.is_dead {
            return Ok(None);
        }
        let tensor =
            reply.tensor.ok_or_else(|| error!(Internal, "{} sent no tensor", self.from))?;
        Ok(Some(context.decode(&tensor, device)?.0))
    }
}
