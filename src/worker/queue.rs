//! The methods that bring work: queues of items, streams of them, and components.

use std::sync::Arc;

use futures::{StreamExt, TryStreamExt, stream};
use prost::Message;
use tokio::sync::{OwnedSemaphorePermit, Semaphore, mpsc};

use super::admission::{RequestPermit, SMALL_BYTES};
use super::context::ClientContext;
use super::operation;
use super::requests::Messages;
use super::service::Service;
use crate::error::{Result, bail, error};
use crate::proto::eager::*;
use crate::remote::wire::ensure_fits;
use crate::tensor::Reservation;

/// An upper bound on the bytes that a shared stream adds to a reply.
const ENVELOPE_BYTES: usize = 32;

/// How far a stream is read ahead of the request that is running.
const READ_AHEAD_BYTES: usize = 64 << 20;

pub async fn enqueue(service: &Service, request: EnqueueRequest) -> Result<EnqueueResponse> {
    let context = service.context(request.context_id)?;
    let mut queue_response = Vec::with_capacity(request.queue.len());
    for item in request.queue {
        queue_response.push(match item.item {
            Some(Item::Operation(operation)) => {
                service.work(&context, operation::run(&context, operation, &[])).await?
            }
            other => apply(&context, other).map(|()| Results::default())?,
        });
    }
    Ok(EnqueueResponse { queue_response })
}

fn apply(context: &ClientContext, item: Option<Item>) -> Result<()> {
    match item {
        Some(Item::Release(handle)) => context.release(&handle),
        Some(Item::SendTensor(SendTensorOp { op_id, tensors, device_name })) => {
            let device = context.device(&device_name)?;
            let decoded = tensors
                .iter()
                .map(|proto| context.decode(proto, &device))
                .collect::<Result<Vec<_>>>()?;
            context.keep(
                op_id,
                (0..).zip(decoded.into_iter().map(|(tensor, _)| tensor)),
                &device,
            )?;
        }
        Some(Item::RegisterFunction(function)) => {
            context.functions.lock().register(function, &context.device("")?)?
        }
        Some(Item::RemoveFunction(RemoveFunctionOp { function_name })) => {
            if context.functions.lock().remove(&function_name) {
                context.instances.forget(&function_name);
            }
        }
        Some(Item::CleanupFunction(CleanupFunctionOp { step_id })) => {
            context.env.rendezvous.forget(context.id, Some(step_id));
        }
        // Every item before this one has finished.
        Some(Item::Sync(_)) => {}
        Some(Item::SendPackedHandle(_)) => {
            bail!(
                Unimplemented,
                "packed handles, which tf.distribute's mirrored variables use, are not supported"
            )
        }
        Some(Item::Operation(_)) | None => {
            bail!(Unimplemented, "a queue item is of an unknown kind")
        }
    }
    Ok(())
}

pub async fn run_component(service: &Service, request: RunComponentRequest) -> Result<Results> {
    let context = service.context(request.context_id)?;
    let operation =
        request.operation.ok_or_else(|| error!(InvalidArgument, "the operation is missing"))?;
    let step = operation.func_step_id;
    let run = async {
        if !context.is_tensorcast {
            catch_up(&context).await;
        }
        operation::run(&context, operation, &request.output_num).await
    };
    let results = service.work(&context, run).await;
    let results = results.inspect_err(|error| context.env.rendezvous.abort(step, error))?;
    // An oversized reply that is found here fails only this call, and not a stream that other calls
    // share.
    ensure_fits("a reply", results.encoded_len() + ENVELOPE_BYTES).map(|()| results)
}

/// Waits for the ops that the client has streamed so far. Python calls a component after those ops,
/// so the component should see their writes. The wait ends if the stream blocks on a tensor, which
/// may come from that very component.
async fn catch_up(context: &ClientContext) {
    // Lets the stream's reader take what came before this request.
    tokio::task::yield_now().await;
    let received = context.backlog.borrow().received;
    drop(
        context
            .backlog
            .subscribe()
            .wait_for(|backlog| backlog.finished >= received || backlog.blocked > 0)
            .await,
    );
}

pub async fn wait_until_done(
    service: &Service,
    WaitQueueDoneRequest { context_id }: WaitQueueDoneRequest,
) -> Result<Empty> {
    let mut backlog = service.context(context_id)?.backlog.subscribe();
    let received = backlog.borrow().received;
    drop(backlog.wait_for(|backlog| backlog.finished >= received).await);
    Ok(Empty {})
}

/// A streamed request, from when it is read until it has run or been dropped.
struct Queued {
    context: Arc<ClientContext>,
    permit: RequestPermit,
    _place: OwnedSemaphorePermit,
    _charge: Option<Reservation>,
}

impl Drop for Queued {
    fn drop(&mut self) {
        self.context.backlog.send_modify(|backlog| backlog.finished += 1);
    }
}

/// Runs the requests in order. An error ends the stream, and drops the requests behind it.
pub fn stream(
    service: Arc<Service>,
    requests: Messages<(EnqueueRequest, RequestPermit)>,
) -> Messages<EnqueueResponse> {
    let (sender, queue) = mpsc::unbounded_channel();
    let reader = service.clone();
    tokio::spawn(async move {
        let read = reader.stopped.run_until_cancelled(read_ahead(&reader, requests, &sender));
        tokio::select! {
            outcome = read => outcome.and_then(Result::err).into_iter().for_each(|error| drop(sender.send(Err(error)))),
            () = sender.closed() => {}
        }
    });
    let run_next = |(service, mut queue): (Arc<Service>, mpsc::UnboundedReceiver<QueueEntry>)| async move {
        let Some((request, mut queued)) = queue.recv().await.transpose()? else { return Ok(None) };
        queued.permit.release_tensor_memory();
        Ok(Some((enqueue(&service, request).await?, (service, queue))))
    };
    stream::try_unfold((service, queue), run_next).boxed()
}

type QueueEntry = Result<(EnqueueRequest, Queued)>;

async fn read_ahead(
    service: &Service,
    mut requests: Messages<(EnqueueRequest, RequestPermit)>,
    queue: &mpsc::UnboundedSender<QueueEntry>,
) -> Result<()> {
    let (places, budget) =
        (Arc::new(Semaphore::new(READ_AHEAD_BYTES)), service.env.devices.budget());
    while let Some((request, permit)) = requests.try_next().await? {
        let length = request.encoded_len();
        // A large request has been counted already. A small request that does not fit the budget
        // waits for the requests before it.
        let charge =
            budget.reserve(1024 + if length <= SMALL_BYTES { length as u64 } else { 0 }).ok();
        let bytes = if charge.is_some() { length + 1024 } else { READ_AHEAD_BYTES };
        let place = places.clone().acquire_many_owned(bytes.min(READ_AHEAD_BYTES) as u32);
        let _place = place.await.expect("it is never closed");
        let context = service.context(request.context_id)?;
        context.backlog.send_modify(|backlog| backlog.received += 1);
        drop(queue.send(Ok((request, Queued { context, permit, _place, _charge: charge }))));
    }
    Ok(())
}
