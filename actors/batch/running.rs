//! A batch that has been launched: one run for all its calls, and smaller runs if that fails.

use std::sync::Arc;
use std::task::{Wake, Waker};

use super::BatcherShared;
use super::key::BatchKey;
use super::rows::{concat, split};
use crate::actors::admission::QueuePolicy;
use crate::actors::done::{CallHandle, CallOutput};
use crate::actors::request::{CallRequest, KeepAlive};
use crate::actors::simulator::{CallOrigin, RunEvent};
use crate::device::Argument;
use crate::error::{Code, Error, Result};
use crate::rows::RowsPerOutput;
use crate::tensor::Tensor;

/// A larger batch takes too long to copy on an actor's thread.
const MAX_INLINE_BYTES: usize = 1 << 20;

pub struct BatchMember {
    pub request: CallRequest,
    rows: usize,
}

impl BatchMember {
    pub fn new(mut request: CallRequest, rows: usize) -> Self {
        // The call has been accepted, so no gate may refuse it.
        request.queue_policy = QueuePolicy::Unbounded;
        request.call_handle().on_cancel(Waker::noop());
        Self { request, rows }
    }

    /// The length of the call's padded inputs.
    pub(super) fn length(&self, shared: &BatcherShared) -> Option<usize> {
        shared.padding.length_of(&self.request.arguments)
    }

    fn tensor(&self, input: usize) -> &Tensor {
        self.request.arguments[input].tensor().expect("a call with a handle has no class")
    }
}

impl BatcherShared {
    /// Whether there is nothing to join, and no row to add.
    pub(super) fn runs_as_it_is(&self, members: &[BatchMember], compiles_shapes: bool) -> bool {
        match members {
            [] => true,
            [only] => self.options.rows_to_run(only.rows, compiles_shapes) == only.rows,
            _ => false,
        }
    }
}

pub struct RunningBatch {
    pub shared: Arc<BatcherShared>,
    pub key: BatchKey,
    /// How the results are split. Without a layout, the calls run one by one.
    pub layout: Option<Arc<RowsPerOutput>>,
    pub members: Vec<BatchMember>,
    /// What the target said as the batch was launched.
    pub compiles_shapes: bool,
    pub keep_alive: KeepAlive,
}

/// Each call holds a reference until it is cancelled. Dropping the last one cancels the batch.
struct BatchCanceller {
    _batch: CallHandle,
}

impl Wake for BatchCanceller {
    fn wake(self: Arc<Self>) {}
}

/// The second half of a batch, which is launched when the first half has ended and freed its
/// memory.
struct SecondHalf(Option<RunningBatch>);

impl Drop for SecondHalf {
    fn drop(&mut self) {
        self.0.take().into_iter().for_each(RunningBatch::launch);
    }
}

impl RunningBatch {
    pub fn launch(mut self) {
        let has_ended = |member: &mut BatchMember| member.request.call_handle().check().is_err();
        self.members.extract_if(.., has_ended).for_each(|member| member.request.reroute());
        if self.shared.runs_as_it_is(&self.members, self.compiles_shapes) || self.layout.is_none() {
            return self.run_separately(None);
        }
        let host = self.shared.host.clone();
        self.members.iter_mut().for_each(|member| member.request.set_alarm(&host));
        let tensors = self.members.iter().flat_map(|member| &member.request.arguments);
        let bytes: usize = tensors.filter_map(Argument::tensor).map(Tensor::footprint).sum();
        if bytes <= MAX_INLINE_BYTES {
            return self.run();
        }
        host.spawn_blocking(move || self.run());
    }

    /// Runs each call by itself, just as if there were no batching.
    fn run_separately(self, crash: Option<&Error>) {
        for BatchMember { mut request, rows } in self.members {
            request.keep_alive = Some(self.keep_alive.clone());
            request.call_handle().meter().inspect(|meter| meter.count_as_batch(rows));
            match crash {
                Some(crash) => request.retry(crash.clone()),
                None => request.reroute(),
            }
        }
    }

    /// The rows of the calls.
    fn rows(&self) -> usize {
        self.members.iter().map(|member| member.rows).sum()
    }

    fn run(self) {
        let rows = self.rows();
        let rows_to_run = self.shared.options.rows_to_run(rows, self.compiles_shapes);
        let join = |(input, &has_rows): (usize, &bool)| {
            if !has_rows {
                return Ok(self.members[0].request.arguments[input].clone());
            }
            let part = |member: &BatchMember| match self.key.length {
                Some(length) => self.shared.padding.pad(input, member.tensor(input), length),
                None => Ok(member.tensor(input).clone()),
            };
            let parts = self.members.iter().map(part).collect::<Result<Vec<_>>>()?;
            concat(&parts, rows_to_run).map(Argument::Tensor)
        };
        let Ok(arguments) = self.key.has_rows.iter().enumerate().map(join).collect::<Result<_>>()
        else {
            return self.run_separately(None);
        };
        let calls = Vec::from_iter(self.members.iter().map(|member| member.request.call_handle()));
        let spans = Vec::from_iter(self.members.iter().map(|member| member.request.span.clone()));
        let (shared, meter) = (self.shared.clone(), calls[0].meter().map(|it| it.of_batch(rows)));
        let batch_meter = meter.clone();
        let finish = Box::new(move |result| {
            for (member, batch) in self.members.iter().zip(batch_meter.iter().cycle()) {
                member.request.call_handle().meter().inspect(|own| own.copy_timing_from(batch));
            }
            self.finish(result);
        });
        // The batch has no deadline of its own: it stops when the last of its calls has given up.
        let (router, name) = (shared.target.clone(), (&*shared.name, CallOrigin::Batch));
        let batch = spans[0]
            .in_scope(|| shared.system.internal_request(name, arguments, finish, router, meter));
        let batch_id = batch.call_handle().simulated_id();
        calls.iter().for_each(|call| call.record(RunEvent::Batched(batch_id)));
        spans[1..].iter().for_each(|span| _ = batch.span.follows_from(span));
        let canceller =
            Waker::from(Arc::new(BatchCanceller { _batch: batch.call_handle().cancel_on_drop() }));
        for call in calls {
            call.on_cancel(&canceller);
            if call.is_cancelled() {
                call.on_cancel(Waker::noop());
            }
        }
        drop(canceller);
        batch.reroute();
    }

    fn finish(mut self, result: Result<CallOutput>) {
        let CallOutput { results, placement } = match result {
            Ok(answer) => answer,
            // Halving would let a call that crashes devices crash them over and over.
            Err(error) if error.is_fatal() => {
                return self.run_separately(Some(&Error::new(Code::Unavailable, error.message())));
            }
            Err(error) if matches!(error.code(), Code::Unavailable | Code::Cancelled) => {
                return self.run_separately(None);
            }
            Err(_) if self.members.len() == 1 => return self.run_separately(None),
            Err(_) => {
                let members = self.members.split_off(self.members.len() / 2);
                let (shared, key, layout) =
                    (self.shared.clone(), self.key.clone(), self.layout.clone());
                let Self { compiles_shapes, keep_alive, .. } = self;
                let second = Self { shared, key, layout, members, compiles_shapes, keep_alive };
                return Self { keep_alive: Arc::new(SecondHalf(Some(second))), ..self }.launch();
            }
        };
        let mut columns = match self.split_results(&results) {
            Ok(columns) => Vec::from_iter(columns.into_iter().map(Vec::into_iter)),
            Err(error) => {
                tracing::warn!(function = self.shared.name, %error, "a batch's calls run one by one");
                return self.run_separately(None);
            }
        };
        drop((results, self.keep_alive));
        for BatchMember { request, .. } in self.members {
            let results = columns.iter_mut().filter_map(Iterator::next).map(Argument::Tensor);
            request.finish(Ok(CallOutput {
                results: results.collect(),
                placement: placement.clone(),
            }));
        }
    }

    /// Returns, for each output, each call's part of that output.
    fn split_results(&self, results: &[Argument]) -> Result<Vec<Vec<Tensor>>> {
        let shares = self.layout.iter().flat_map(|layout| layout.iter());
        let rows = self.shared.options.rows_to_run(self.rows(), self.compiles_shapes);
        let parts = |(output, (whole, share)): (usize, (&Tensor, &Option<usize>))| {
            let parts = match share {
                Some(share) => {
                    split(whole, rows * share, self.members.iter().map(|it| it.rows * share))?
                }
                None => vec![whole.clone(); self.members.len()],
            };
            let Some(length) = self.key.length else { return Ok(parts) };
            let cut = |(part, member): (_, &BatchMember)| {
                let excess = length - member.length(&self.shared).unwrap_or(length);
                self.shared.padding.cut(output, part, excess)
            };
            parts.into_iter().zip(&self.members).map(cut).collect()
        };
        results.iter().filter_map(Argument::tensor).zip(shares).enumerate().map(parts).collect()
    }
}
