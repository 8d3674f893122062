//! Where a run's tensors meet the parts that receive them. Whichever comes first waits here.

use std::collections::VecDeque;

use super::part::Part;
use super::{ParkedPart, Run};
use crate::tensor::Tensor;

/// What a part gets when it asks for a tensor.
pub enum RecvOutcome {
    Arrived(Box<Part>, Tensor),
    Parked,
}

impl Run {
    /// Takes a tensor for a part, or else keeps the part until one comes.
    pub fn receive(&self, part: Box<Part>, channel: usize) -> RecvOutcome {
        let mut state = self.state.lock();
        if state.failure.is_some() {
            drop(state);
            return RecvOutcome::Parked;
        }
        let part_state = &mut state.parts[part.part_index];
        if let Some(tensor) = part_state.inbox.get_mut(channel).and_then(VecDeque::pop_front) {
            return RecvOutcome::Arrived(part, tensor);
        }
        part_state.parked = Some(ParkedPart { part, channel });
        RecvOutcome::Parked
    }

    /// Hands over a tensor that has reached its device. Returns the part if it was waiting for this
    /// tensor.
    pub fn deliver(&self, to: usize, channel: usize, tensor: Tensor) -> RecvOutcome {
        let mut state = self.state.lock();
        if state.failure.is_none()
            && let Some(part_state) = state.parts.get_mut(to)
        {
            if let Some(ParkedPart { part, .. }) =
                part_state.parked.take_if(|parked| parked.channel == channel)
            {
                return RecvOutcome::Arrived(part, tensor);
            }
            let channels = self.executable.parts[to].script.wake_channel() + 1;
            part_state.inbox.resize_with(channels, VecDeque::new);
            part_state.inbox[channel].push_back(tensor);
        }
        RecvOutcome::Parked
    }
}
