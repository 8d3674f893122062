//! Writes one run's events to the trace that its caller asked for.

use std::time::Instant;

use crate::actors::device::Site;
use crate::tensor::Tensor;
use crate::trace::{Activity, Trace};

pub struct Tracer {
    trace: Trace,
    /// Its address tells this run from others in the trace.
    identity: Box<u8>,
}

impl Tracer {
    pub fn new(trace: Trace) -> Self {
        Self { trace, identity: Box::default() }
    }

    fn run(&self) -> usize {
        std::ptr::from_ref(&*self.identity).addr()
    }

    /// Something that ends now.
    pub fn record(&self, site: &Site, start: Instant, activity: impl FnOnce() -> Activity) {
        let end = site.spawner.host.now();
        self.trace.record(activity(), &site.device, start, end);
    }

    pub fn sent(&self, site: &Site, to: usize, channel: usize) {
        self.trace.sent((self.run(), to, channel), &site.device, site.spawner.host.now());
    }

    pub fn received(&self, site: &Site, seat: usize, channel: usize, tensor: &Tensor) {
        let (channel, now) = ((self.run(), seat, channel), site.spawner.host.now());
        self.trace.received(channel, &site.device, tensor.footprint(), now);
    }
}

impl Drop for Tracer {
    fn drop(&mut self) {
        self.trace.end_run(self.run());
    }
}
