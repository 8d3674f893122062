//! Work that a part waits for from a worker or a plugin. The part is parked meanwhile, and holds no
//! thread.

use std::sync::{Arc, Weak};
use std::task::{Context, Poll, Wake, Waker};
use std::time::Instant;

use futures::FutureExt;

use super::Run;
use super::rendezvous::RecvOutcome;
use crate::actors::device::DeviceShared;
use crate::device::{DeviceBuffer, Pending};
use crate::error::Result;
use crate::partition::ScriptStep;
use crate::tensor::Tensor;
use crate::trace::Activity;

pub struct DeferredWork {
    pub kind: DeferredKind,
    values: Pending<Vec<Tensor>>,
    waker: Waker,
    /// When the work began, if the run is traced.
    began: Option<Instant>,
}

pub enum DeferredKind {
    /// The work gives the results of the part's current segment.
    Segment,
    /// The work brings the values of these slots to the host.
    Fetch(Vec<usize>),
}

/// Resumes a parked part, on the thread that completes its deferred work.
struct ResumeWaker {
    run: Weak<Run>,
    part_index: usize,
}

impl Wake for ResumeWaker {
    fn wake(self: Arc<Self>) {
        let (Some(run), part_index) = (self.run.upgrade(), self.part_index) else { return };
        let channel = run.executable.parts[part_index].script.wake_channel();
        if let RecvOutcome::Arrived(part, _) = run.deliver(part_index, channel, Tensor::default()) {
            part.proceed(None, None);
        }
    }
}

impl DeferredWork {
    pub fn new(
        kind: DeferredKind,
        values: Pending<Vec<Tensor>>,
        run: &Arc<Run>,
        part_index: usize,
    ) -> Self {
        run.expect_delay(part_index);
        run.watch_for_cancel();
        let began = run.tracer.as_ref().map(|_| run.device_shared(part_index).host().now());
        Self {
            kind,
            values,
            began,
            waker: Arc::new(ResumeWaker { run: Arc::downgrade(run), part_index }).into(),
        }
    }

    /// Starts to fetch the device buffers that a step needs on the host, if there are any.
    #[inline]
    pub fn fetch_operands(
        step: &ScriptStep,
        slots: &[Tensor],
        run: &Arc<Run>,
        part_index: usize,
    ) -> Option<Self> {
        let device = &run.device_shared(part_index).device;
        let (operands, may_stay_on_device) = match step {
            ScriptStep::RunSegment { inputs, on_host, .. } => (&inputs[..], !on_host),
            ScriptStep::Branch { selector, .. } => (std::slice::from_ref(selector), false),
            ScriptStep::Return(results) => (&results[..], run.keeps_results),
            _ => return None,
        };
        // A worker fetches by itself what another worker holds.
        let is_for_worker =
            matches!(step, ScriptStep::RunSegment { .. }) && !device.info().is_local();
        let is_reachable = |value: &Arc<dyn DeviceBuffer>| {
            value.is_colocated_with(device) || (is_for_worker && !value.is_local())
        };
        let must_fetch = |&slot: &usize| {
            slots[slot]
                .device_buffer()
                .is_some_and(|value| !(may_stay_on_device && is_reachable(value)))
        };
        let mut wanted: Vec<_> =
            operands.iter().filter_map(|operand| operand.slot()).filter(must_fetch).collect();
        if wanted.is_empty() {
            return None;
        }
        wanted.sort_unstable();
        wanted.dedup();
        // Each fetch begins at once, so the fetches overlap although they are awaited one by one.
        let fetches: Vec<_> = wanted
            .iter()
            .filter_map(|&slot| Some(slots[slot].device_buffer()?.clone().fetch()))
            .collect();
        let values = async move {
            let mut values = Vec::new();
            for fetch in fetches {
                values.push(fetch.await?.unwrap_or_default());
            }
            Ok(values)
        };
        Some(Self::new(DeferredKind::Fetch(wanted), values.boxed(), run, part_index))
    }

    pub fn poll(&mut self, run: &Run, shared: &DeviceShared) -> Result<Option<Vec<Tensor>>> {
        match self.values.poll_unpin(&mut Context::from_waker(&self.waker)) {
            Poll::Ready(values) => {
                if let Some((tracer, began)) = run.tracer.as_ref().zip(self.began) {
                    tracer.record(shared, began, || Activity::Turn);
                }
                shared.guard(|| values).map(Some)
            }
            Poll::Pending => Ok(None),
        }
    }
}
