//! The memory that a schedule needs on each device.

use super::schedule::Schedule;
use super::workload::{Role, Weight};
use crate::graph::Port;

/// Bytes on a device, from one position in the schedule's order to another.
struct LiveRange {
    device: usize,
    bytes: u64,
    first: usize,
    last: usize,
}

impl Schedule<'_> {
    /// Returns the bytes of weights on each device, leaving out the weights that `has` says the
    /// device holds already.
    pub fn weights(&self, has: impl Fn(&Weight, usize) -> bool) -> Vec<u64> {
        let mut totals = vec![0; self.problem.hardware.count()];
        let mut latest = vec![usize::MAX; totals.len()];
        for (index, weight) in self.problem.workload.weights.iter().enumerate() {
            for device in weight.readers.iter().map(|&reader| self.placed[reader]) {
                if std::mem::replace(&mut latest[device], index) != index && !has(weight, device) {
                    totals[device] += weight.bytes;
                }
            }
        }
        totals
    }

    /// Returns, for each device, the most bytes of values that one call has there at a time.
    pub fn values(&self) -> Vec<u64> {
        let mut changes = Vec::new();
        for LiveRange { device, bytes, first, last } in self.buffers() {
            if bytes > 0 && device < self.problem.hardware.count() {
                changes.extend([(first, false, device, bytes), (last, true, device, bytes)]);
            }
        }
        changes.sort_unstable();
        let mut levels = vec![(0u64, 0); self.problem.hardware.count()];
        for (_, is_freed, device, bytes) in changes {
            let (used, peak) = &mut levels[device];
            *used = if is_freed { used.saturating_sub(bytes) } else { used.saturating_add(bytes) };
            *peak = (*used).max(*peak);
        }
        levels.into_iter().map(|(_, peak)| peak).collect()
    }

    /// Returns a buffer for each task's results, for each value received, and for each task's
    /// scratch memory.
    fn buffers(&self) -> Vec<LiveRange> {
        let (workload, hardware) = (self.problem.workload, self.problem.hardware);
        let (tasks, end) = (&workload.tasks, self.order.len());
        let unused = |&device| LiveRange { device, bytes: 0, first: 0, last: 0 };
        let mut buffers: Vec<_> = self.placed.iter().map(unused).collect();
        buffers.extend(self.crossings.iter().map(|crossing| LiveRange {
            device: crossing.to,
            // A call's inputs are the caller's, unless they have had to be copied.
            bytes: match crossing.from == hardware.caller() && hardware.is_callers(crossing.to) {
                true => 0,
                false => crossing.bytes,
            },
            first: end,
            last: end,
        }));
        // The buffer that each task's results are in.
        let mut homes = Vec::from_iter(0..tasks.len());
        let find = |homes: &[usize], port: Port, device: usize| {
            let is_foreign = self.placed[port.node] != device || !tasks[port.node].is_scheduled();
            let received = is_foreign.then(|| self.received.get(&(port, device))).flatten();
            received.map_or(homes[port.node], |&index| tasks.len() + index)
        };
        for (position, &id) in self.order.iter().enumerate() {
            let (task, device, timing) = (&tasks[id], self.placed[id], self.timings[id]);
            let inside = task.inside.clone().filter(|&inner| tasks[inner].is_scheduled()).count();
            let last = position + inside;
            for &port in &task.inputs {
                let buffer = &mut buffers[find(&homes, port, device)];
                if buffer.first == end {
                    (buffer.first, buffer.last) =
                        (self.segments[timing.segment].first.min(position), 0);
                }
                buffer.last = buffer.last.max(last);
            }
            let bytes = match task.role {
                Role::Absorbed(_) if timing.is_unfused => task.outputs.iter().sum(),
                _ => task.kept,
            };
            buffers[id] = LiveRange { device, bytes, first: position, last };
            if let Some(source) = task.borrows.filter(|_| bytes == 0) {
                homes[id] = find(&homes, source, device);
            }
            buffers.push(LiveRange {
                device,
                bytes: task.scratch,
                first: position,
                last: position,
            });
        }
        // A sender may run ahead, and pays for a value until it has been taken.
        let sent = self.crossings.iter().map(|crossing| &crossing.port);
        sent.chain(&workload.top.results).for_each(|port| buffers[homes[port.node]].last = end);
        buffers
    }
}
