//! Work that a part waits for from a worker or a plugin. The part is parked meanwhile, and holds no
//! thread.

use std::sync::{Arc, Weak};
use std::task::{Context, Poll, Wake, Waker};
use std::time::Instant;

use futures::FutureExt;

use super::Run;
use super::rendezvous::Receipt;
use crate::actors::device::Site;
use crate::device::{DeviceBuffer, Pending};
use crate::error::Result;
use crate::partition::Step;
use crate::tensor::Tensor;
use crate::trace::Activity;

pub struct DeferredWork {
    pub purpose: Purpose,
    values: Pending<Vec<Tensor>>,
    waker: Waker,
    /// Only in a run that is traced.
    began: Option<Instant>,
}

pub enum Purpose {
    /// The results of the segment that the part is at.
    Segment,
    /// The values of these slots.
    Fetch(Vec<usize>),
}

/// Goes on with a parked part, on the thread that has the news for it.
struct Resume(Weak<Run>, usize);

impl Wake for Resume {
    fn wake(self: Arc<Self>) {
        let (Some(run), seat) = (self.0.upgrade(), self.1) else { return };
        let channel = run.plan.instances[seat].script.wake_channel();
        if let Receipt::Arrived(part, _) = run.deliver(seat, channel, Tensor::default()) {
            part.proceed(None, None);
        }
    }
}

impl DeferredWork {
    pub fn new(
        purpose: Purpose,
        values: Pending<Vec<Tensor>>,
        run: &Arc<Run>,
        seat: usize,
    ) -> Self {
        run.expect_delay(seat);
        run.watch_for_cancel();
        let began = run.tracer.as_ref().map(|_| run.site(seat).spawner.host.now());
        Self { purpose, values, began, waker: Arc::new(Resume(Arc::downgrade(run), seat)).into() }
    }

    /// Fetches the distant values that a step needs on the host, if there are any.
    #[inline]
    pub fn before(step: &Step, slots: &[Tensor], run: &Arc<Run>, seat: usize) -> Option<Self> {
        let device = &run.site(seat).device;
        let (operands, may_stay) = match step {
            Step::Run { inputs, on_host, .. } => (&inputs[..], !on_host),
            Step::Branch { selector, .. } => (std::slice::from_ref(selector), false),
            Step::Return(results) => (&results[..], run.keeps_results),
            _ => return None,
        };
        // A worker gets what another worker holds by itself.
        let is_for_worker = matches!(step, Step::Run { .. }) && !device.info().is_local();
        let is_in_reach = |value: &Arc<dyn DeviceBuffer>| {
            value.is_beside(device) || (is_for_worker && !value.is_local())
        };
        let must_come = |&slot: &usize| {
            slots[slot].device_buffer().is_some_and(|value| !(may_stay && is_in_reach(value)))
        };
        let mut wanted: Vec<_> =
            operands.iter().filter_map(|operand| operand.slot()).filter(must_come).collect();
        if wanted.is_empty() {
            return None;
        }
        wanted.sort_unstable();
        wanted.dedup();
        // Each fetch begins at once, so they overlap although they are awaited in turn.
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
        Some(Self::new(Purpose::Fetch(wanted), values.boxed(), run, seat))
    }

    pub fn poll(&mut self, run: &Run, site: &Site) -> Result<Option<Vec<Tensor>>> {
        match self.values.poll_unpin(&mut Context::from_waker(&self.waker)) {
            Poll::Ready(values) => {
                if let Some((tracer, began)) = run.tracer.as_ref().zip(self.began) {
                    tracer.record(site, began, || Activity::Turn);
                }
                site.guard(|| values).map(Some)
            }
            Poll::Pending => Ok(None),
        }
    }
}
