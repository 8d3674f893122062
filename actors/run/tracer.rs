//! Writes one run's events to the trace that its caller asked for.

use std::time::Instant;

use crate::actors::device::DeviceShared;
use crate::tensor::Tensor;
use crate::trace::{Activity, Trace, TracedEdge};

pub struct RunTracer {
    trace: Trace,
    /// The address of this allocation tells the run from others in the trace.
    identity: Box<u8>,
}

impl RunTracer {
    pub fn new(trace: Trace) -> Self {
        Self { trace, identity: Box::default() }
    }

    fn run(&self) -> usize {
        std::ptr::from_ref(&*self.identity).addr()
    }

    /// Records an activity that began at `start` and ends now.
    pub fn record(
        &self,
        shared: &DeviceShared,
        start: Instant,
        activity: impl FnOnce() -> Activity,
    ) {
        let end = shared.host().now();
        self.trace.record(activity(), &shared.device, start, end);
    }

    pub fn sent(&self, shared: &DeviceShared, to: usize, channel: usize) {
        self.trace.sent(
            TracedEdge { run: self.run(), to, channel },
            &shared.device,
            shared.host().now(),
        );
    }

    pub fn received(
        &self,
        shared: &DeviceShared,
        part_index: usize,
        channel: usize,
        tensor: &Tensor,
    ) {
        let edge = TracedEdge { run: self.run(), to: part_index, channel };
        self.trace.received(edge, &shared.device, tensor.footprint(), shared.host().now());
    }
}

impl Drop for RunTracer {
    fn drop(&mut self) {
        self.trace.end_run(self.run());
    }
}
